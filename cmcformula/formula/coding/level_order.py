"""Decides whether a factor's level order is meaningful or only a default sort of its labels."""

import re
from collections.abc import Sequence
from itertools import pairwise

from cmcformula.errors import CmcError
from cmcformula.formula.coding.levels import sort_levels
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import Vector

_NUMBER = re.compile(r"(?:^\s*-)?\d+(?:\.\d+)?")
_ENUMERATION = re.compile(r"\d+ ?[.):=_-] ?[^\d\s]")
_COMMON_SCALES = [
    scale.split()
    for scale in (
        "none low medium mid middle moderate high",
        "small medium large",
        "poor fair average good excellent",
        "never rarely sometimes often always",
        "disagree neutral agree",
        "none mild moderate severe",
    )
]


def has_meaningful_order(vector: Vector) -> bool:
    """Return whether the user declared the order of the levels, or their labels imply it."""
    if not vector.is_labelled:
        return True
    if vector.is_order_declared is not None:
        return vector.is_order_declared or _is_order_implied(vector.find_used_levels())
    levels = vector.find_used_levels()
    if vector.kind == "ordered":
        # pandas.Categorical(values, ordered=True) sorts the categories.
        return not (_is_alphabetical(levels) and _contradicts_common_scale(levels))
    if vector.kind == "text" or _is_alphabetical(levels):
        return _is_order_implied(levels)
    # Some conversions, such as polars' to_pandas, list categories in order of first appearance.
    return not _contradicts_common_scale(levels)


def build_order_error(name: str | None, levels: Sequence[str], alternative: str = "") -> CmcError:
    """Build the error for an unordered column. Its example must not imply an order of `levels`."""
    return CmcError(
        f"the levels{f' of {name}' if name else ''} have no order but the default one, "
        f"{format_items(levels, 6)}. List them from lowest to highest, as in "
        f"ordered({name or '<column>'}, levels = c(<lowest>, ..., <highest>)) or "
        f"pandas.Categorical(values, categories=[...], ordered=True){alternative}"
    )


def _is_alphabetical(levels: tuple[str, ...]) -> bool:
    folded = [level.casefold() for level in levels]
    return folded == sorted(folded) or levels in (tuple(sorted(levels)), sort_levels(levels))


def _is_order_implied(levels: tuple[str, ...]) -> bool:
    """Return whether `levels` are consecutive letters, or increasing numbers with one unit."""
    if len(levels) < 2 or levels == ("FALSE", "TRUE"):
        return True
    if len(levels) > 2 and all(len(level) == 1 and level.isalpha() for level in levels):
        return all(ord(b) == ord(a) + 1 for a, b in pairwise(levels))
    numbers = [float(match[0]) for level in levels if (match := _NUMBER.search(level))]
    units = {"".join(filter(str.isalpha, level)) for level in levels}
    return (
        len(numbers) == len(levels)
        and all(a < b for a, b in pairwise(numbers))
        and (len(units) == 1 or all(map(_ENUMERATION.match, levels)))
    )


def _contradicts_common_scale(levels: Sequence[str]) -> bool:
    for scale in _COMMON_SCALES:
        ranks = [scale.index(word) for level in levels if (word := level.casefold()) in scale]
        if ranks not in (sorted(ranks), sorted(ranks, reverse=True)):
            return True
    return False
