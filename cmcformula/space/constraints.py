"""Validation and normalisation of the constraint arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cmcformula.arguments import is_number, validate_integer
from cmcformula.errors import CmcError, suggest_spelling

HIERARCHIES = ("strong", "weak", "none")
type TermNames = tuple[str, ...]


class Constraints:
    """The constraint arguments of `cmc`, as tuples. Term names are not yet resolved."""

    def __init__(
        self,
        *,
        hierarchy: str = "strong",
        keep: Any = None,
        groups: Any = None,
        ordered: Any = None,
        requires: Any = None,
        exclusive: Any = None,
        max_size: int | None = None,
        max_terms: int | None = None,
        at_most: Any = None,
        max_correlation: float | None = None,
    ) -> None:
        if not isinstance(hierarchy, str) or hierarchy not in HIERARCHIES:
            raise CmcError(
                f"hierarchy must be 'strong', 'weak' or 'none', not {hierarchy!r}"
                + suggest_spelling(str(hierarchy), HIERARCHIES)
            )
        if requires is not None and not isinstance(requires, Mapping):
            raise CmcError(
                "requires must map each term to the terms that it needs, as in "
                f"requires={{'b': ['a']}}, not {requires!r}"
            )
        if not (
            max_correlation is None or (is_number(max_correlation) and 0 <= max_correlation <= 1)
        ):
            raise CmcError(f"max_correlation must be a number from 0 to 1, not {max_correlation!r}")
        self.hierarchy = hierarchy
        self.keep = _parse_names("keep", keep)
        self.groups = _parse_name_lists("groups", groups)
        is_flag = isinstance(ordered, bool | np.bool_)
        self.ordered = bool(ordered) if is_flag else _parse_name_lists("ordered", ordered)
        self.requires = tuple(
            (_parse_names("requires", [term])[0], _parse_names("requires", required))
            for term, required in (requires or {}).items()
        )
        self.exclusive = _parse_name_lists("exclusive", exclusive)
        self.max_size = _parse_count("max_size", max_size)
        self.max_terms = _parse_count("max_terms", max_terms)
        self.at_most = () if at_most is None else _parse_limits(at_most)
        self.max_correlation = None if max_correlation is None else float(max_correlation)


def _parse_count(argument: str, value: Any) -> int | None:
    return None if value is None else validate_integer(argument, value, minimum=0)


def _parse_names(argument: str, value: Any) -> TermNames:
    if value is None:
        return ()
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    names = tuple(value) if is_sequence else (value,)
    if not all(isinstance(name, str) for name in names):
        raise CmcError(f"{argument} requires term names as strings, such as 'age', not {value!r}")
    return tuple(map(str, names))


def _parse_limits(value: Any) -> tuple[tuple[int, TermNames], ...]:
    """Parse `at_most`, one (count, names) pair or several, into a tuple of pairs."""

    def is_pair(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 2 and is_number(item[0])

    pairs = list(value) if isinstance(value, Iterable) and not is_pair(value) else [value]
    if not all(map(is_pair, pairs)):
        raise CmcError(
            "at_most takes pairs of a number and a list of term names, as in "
            f"at_most=[(2, ['a', 'b', 'c'])], not {value!r}"
        )
    return tuple(
        (validate_integer("a number in at_most", count, minimum=0), _parse_names("at_most", names))
        for count, names in pairs
    )


def _parse_name_lists(argument: str, value: Any) -> tuple[TermNames, ...]:
    """Parse lists of term names. A flat list of names is treated as one list."""
    if value is None:
        return ()
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise CmcError(
            f"{argument} takes lists of term names, as in {argument}=[['a', 'b']], not {value!r}"
        )
    items = list(value)
    if argument == "ordered" and any(isinstance(item, set) for item in (value, *items)):
        raise CmcError("ordered takes lists of term names, since a set has no order")
    if items and all(isinstance(item, str) for item in items):
        return (_parse_names(argument, items),)
    return tuple(_parse_names(argument, item) for item in items)
