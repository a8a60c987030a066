"""Matches labels in new data to fitted labels, allowing for reformatting by file formats."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from cmcformula.errors import CmcError
from cmcformula.formula.coding.text_checks import format_items, normalize_label
from cmcformula.formula.coding.vectors import Vector, build_factor

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_LOGICALS = {"true": Decimal(1), "false": Decimal(0)}
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
# Labels that read_csv parses as missing values.
_NA_LABELS = frozenset({"", "NA", "N/A", "n/a", "None", "NULL", "null", "NaN", "nan", "#N/A"})


def parse_number(label: str) -> Decimal | None:
    """Parse `label` as an exact number, with TRUE as 1 and FALSE as 0; otherwise return None."""
    text = label.strip().lower()
    return Decimal(text) if _NUMBER.fullmatch(text) else _LOGICALS.get(text)


def parse_levels(labels: Vector) -> Vector | None:
    """Convert `labels` to numbers; return None if any level is not a number."""
    numbers = [float(n) for level in labels.levels if (n := parse_number(level)) is not None]
    return Vector(labels.map_levels(numbers)) if len(numbers) == len(labels.levels) else None


def _parse_label(label: str) -> Hashable:
    """Parse `label` as a number or timestamp; otherwise return it unchanged."""
    if (number := parse_number(label)) is not None:
        return number
    if label[:4].isdigit():
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(label)
            return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return label


def _group_by_value(labels: Iterable[str]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for label in labels:
        groups[_parse_label(label)].append(label)
    return groups


def match_labels(new: Vector, fitted_labels: Collection[str], name: str, is_text: bool) -> Vector:
    """Rename each level of `new` to the fitted label of equal value, such as "1" to "001".

    `is_text` is whether the new column holds strings. An exact match of strings is final, whereas
    the number 1 is ambiguous between the fitted labels "1" and "01".
    """
    labels = new.find_used_levels()
    unresolved = set(labels).difference(fitted_labels if is_text else ())
    if not unresolved:
        return new
    fitted_groups, new_groups = _group_by_value(fitted_labels), _group_by_value(labels)
    # Codes such as "250.0" and "250.00" are distinct strings of equal value.
    is_spelling_significant = is_text and any(
        len(group) > 1 or (isinstance(value, Decimal) and value != value.to_integral_value())
        for value, group in fitted_groups.items()
    )
    replacements = {}
    for value, group in new_groups.items():
        candidates = fitted_groups.get(value)
        if not candidates or unresolved.isdisjoint(group):
            continue
        label = min(unresolved.intersection(group))
        if len(candidates) > 1 or len(group) > 1 or is_spelling_significant:
            raise CmcError(
                f"{label!r} in the new column {name} is ambiguous: it has the same value as the "
                f"fitted label(s) {format_items(candidates)}. Pass the labels exactly as fitted, "
                f"as with read_csv(dtype={{{name!r}: str}}), and rename any that is a new level"
            )
        replacements[label] = candidates[0]
    return build_factor(new.values, [replacements.get(v, v) for v in new.levels], "factor")


def validate_unseen_groups(new: Vector, fitted_labels: Collection[str], name: str) -> None:
    """Raise if an unseen or missing group in `new` is probably a misparsed fitted label."""
    labels = set(new.find_used_levels())
    if new.is_missing().any() and (na_labels := _NA_LABELS.intersection(fitted_labels) - labels):
        raise CmcError(
            f"{name} has missing values in the new data, and the fitted label {min(na_labels)!r}, "
            "which read_csv parses as missing; read the file with keep_default_na=False, and "
            "assign a new label to rows of unknown group"
        )
    if not (unseen := labels.difference(fitted_labels)):
        return
    by_key = {_normalize_group(label): label for label in fitted_labels}
    if len(by_key) < len(fitted_labels):
        return  # normalization would merge distinct fitted groups
    for label in sorted(unseen):
        if (similar := by_key.get(_normalize_group(label))) is not None:
            raise CmcError(
                f"{label!r} in the new {name} differs from the fitted label {similar!r} only by "
                "case, spaces, leading zeros or rounding; spell it as fitted, or rename it if it "
                "is new"
            )


def _normalize_group(label: str) -> str:
    if (number := parse_number(label)) is not None and number != number.to_integral_value():
        return f"{float(number):.6g}"  # the digits of a float32
    return " ".join(normalize_label(_LEADING_ZEROS.sub("", word)) for word in label.split())
