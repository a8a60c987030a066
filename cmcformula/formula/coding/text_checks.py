"""Detects text columns that are probably numbers, dates or identifiers rather than factors."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError

# Up to this many distinct integers are treated as category codes; more are measurements.
_MAX_CODES = 10
_DIGITS = r"[-+\u2212\u2013]?[$€£¥]?\s*-?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?"
_NUMBER = re.compile(rf"[='\"(]*{_DIGITS}[-%$€£¥)\"]?")
_NUMBER_WITH_UNIT = re.compile(rf"([A-Z]{{3}} |[<>~])?{_DIGITS}[^\d]{{0,8}}")
_CODE = re.compile(r"-?\d+")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\3\d\d(\d\d)?"
    r"|[A-Za-z]{3,9}\.? \d\d?, \d{4})([ T]\d\d?:.*)?"
)
_MISSING_TOKEN = re.compile(
    r"[-\u2013\u2014.?*]*|n[./]?[ad]\.?|nan|null|none|missing|<na>|#.+", re.I
)


def format_items(items: Sequence[str], max_count: int = 5, quoted: bool = True) -> str:
    shown = ", ".join(map(repr if quoted else str, items[:max_count]))
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count} more"


def format_row_count(count: int) -> str:
    return f"{count} row{'' if count == 1 else 's'}"


def validate_text(label: str, levels: Sequence[str], counts: NDArray[np.intp]) -> None:
    """Raise CmcError for numbers stored as text, unless they are a few integer codes."""
    texts = [level.strip() for level in levels]
    pattern = _NUMBER_WITH_UNIT if len(texts) > 2 * _MAX_CODES else _NUMBER
    is_number = [
        bool(_NUMBER.fullmatch(text) or pattern.fullmatch(text)) and not _DATE.fullmatch(text)
        for text in texts
    ]
    numbers = list(compress(texts, is_number))
    non_numbers = [text for text, number in zip(texts, is_number, strict=True) if not number]
    na_tokens = [text for text in non_numbers if _MISSING_TOKEN.fullmatch(text)]
    if not numbers or (
        len(numbers) <= len(non_numbers) - len(na_tokens)
        and 2 * counts[is_number].sum() <= counts.sum()
    ):
        return
    non_codes = [text for text in numbers if not _CODE.fullmatch(text)]
    if non_codes or na_tokens or len(numbers) > _MAX_CODES:
        suffix = f", with {format_items(non_numbers, 3)} among them" if non_numbers else ""
        raise CmcError(
            f"{label} contains numbers stored as text "
            f"({format_items(non_codes or numbers, 3)}){suffix}. Convert it with "
            "pandas.to_numeric, or with read_csv's decimal=, thousands= and na_values=; if the "
            "values are categories, wrap it in factor()"
        )


def validate_not_identifier(label: str, levels: Sequence[str], counts: NDArray[np.intp]) -> None:
    """Raise CmcError if the text has so many distinct values that it is probably a row id."""
    n_distinct, n_rows = np.count_nonzero(counts), counts.sum()
    if (n_distinct > _MAX_CODES and 2 * n_distinct > n_rows) or n_distinct == n_rows > 3:
        hint = ", convert it with pandas.to_datetime" if _DATE.fullmatch(levels[0]) else ""
        raise CmcError(
            f"'.' includes the text column {label}, which looks like an identifier ({n_distinct} "
            f"different values in {n_rows} rows). Exclude it with '. - {label}'{hint}, or write "
            f"'. - {label} + factor({label})' if it is a factor"
        )


def find_text_warnings(
    label: str, levels: Sequence[str], counts: NDArray[np.intp]
) -> Iterator[str]:
    """Yield warnings for a text factor that is probably numeric or a date."""
    is_code = np.array([bool(_CODE.fullmatch(level.strip())) for level in levels], dtype=bool)
    if is_code.any() and counts[~is_code].sum() == 1:
        yield (
            f"{label} is used as a factor because of the one value "
            f"{levels[np.flatnonzero(~is_code)[0]]!r} among its numbers; correct that value, or "
            f"write factor({label})"
        )
    if len(levels) > 2 and all(_DATE.fullmatch(level.strip()) for level in levels):
        yield (
            f"{label} contains dates as text and is used as a factor; convert it with "
            f"pandas.to_datetime for a trend, or write factor({label})"
        )


def normalize_label(label: str) -> str:
    """Casefold `label`, and remove spaces and non-printable characters."""
    visible = filter(str.isprintable, unicodedata.normalize("NFKC", label).replace(" ", ""))
    return "".join(visible).casefold()


def find_level_warnings(label: str, levels: Sequence[str]) -> Iterator[str]:
    """Yield warnings for blank levels and for levels that differ only by case or spaces."""
    by_key = defaultdict(list)
    for level in levels:
        by_key[normalize_label(level)].append(level)
    if blank := by_key.pop("", None):
        yield (
            f"{label} has the blank level {format_items(blank)}, which counts as a category; "
            "replace it with NaN if it means missing"
        )
    if variants := [level for group in by_key.values() if len(group) > 1 for level in group]:
        yield (
            f"{label} has levels that differ only by case or spaces ({format_items(variants, 6)}) "
            "and count as different; if they are equal, clean them with .str.strip().str.lower()"
        )
