"""Validates that the labels of a binary response identify the successes unambiguously."""

from collections.abc import Sequence

from cmcformula.errors import CmcError
from cmcformula.formula.coding.levels import sort_levels
from cmcformula.formula.coding.text_checks import format_items, normalize_label

_MISSING_VALUE_LABELS = frozenset({"", "?", "??", ".", "na", "n/a", "#n/a", "<na>", "nan", "null"})


def find_stray_labels(labels: Sequence[str]) -> list[str]:
    """List the labels that are missing-value markers, or duplicates up to case and spaces."""
    keys = [normalize_label(label) for label in labels]
    return [
        label
        for label, key in zip(labels, keys, strict=True)
        if key in _MISSING_VALUE_LABELS or keys.count(key) > 1
    ]


def count_distinct_labels(labels: Sequence[str]) -> int:
    """Count the labels after dropping missing-value markers and merging variants."""
    return len(set(map(normalize_label, labels)) - _MISSING_VALUE_LABELS)


def validate_binary_labels(name: str, labels: Sequence[str], kind: str) -> None:
    """Raise CmcError unless ``labels[0]`` is unambiguously the only failure label.

    More than two labels are accepted only if `kind` is "ordered", as in R's examples.
    """
    if len(labels) == 2:
        first, second = map(normalize_label, labels)
        # A leading space sorts " yes" before "no".
        is_reversed = labels[0] != labels[0].lstrip() and sort_levels([first, second])[0] != first
        is_valid = first != second and not is_reversed
    else:
        is_valid = len(labels) < 2 or (kind == "ordered" and not find_stray_labels(labels))
    if not is_valid:
        raise CmcError(
            f"a binary response needs exactly two distinct labels, but {name} has "
            f"{format_items(labels, 6)}. Replace markers of missing values with NaN, as with "
            "read_csv's na_values=, and clean variants with .str.strip().str.lower(); or specify "
            f"the success label, as in I({name} == <label>)"
        )
