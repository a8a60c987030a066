"""Formats factor levels, and sorts them as R does under ICU collation."""

import unicodedata
from collections.abc import Collection
from functools import cache
from numbers import Integral, Real

import numpy as np
import pandas as pd

from cmcformula.formula.parsing.syntax import format_r_number

_PUNCTUATION = (
    "\t\n\v\f\r _-\u2010\u2012\u2013\u2014,;:!¡?¿.·'\u2018\u2019\"“”«»()[]{}§¶@*/\\&#%‰•`^°©®"
    "+±÷\u00d7<=>¬|¦~\u2212≤≥"
)
_CURRENCIES = "¤¢$£¥€"
_ACCENTS = "\u0301\u0300\u0306\u0302\u030c\u030a\u0308\u030b\u0303\u0307\u0338\u0327\u0328\u0304"
# Letters that Unicode does not decompose, but that collate as a base letter with an accent.
_LETTERS = {"æ": "a\u036fe", "œ": "o\u036fe", "ß": "s\u036fs", "ø": "o\u0338"}
_LETTERS |= {"ł": "l\u0335", "đ": "d\u0335", "ð": "d\u036f", "й": "\u0439"}


def format_level(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real):
        number = float(value)
        return str(int(value)) if number.is_integer() else format_r_number(number)  # type: ignore[call-overload]
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def sort_levels(levels: Collection[str]) -> tuple[str, ...]:
    """Sort by letters, then accents, then case, as in the Unicode collation algorithm."""
    weights = {ord(character): _get_collation_keys(character) for character in set("".join(levels))}
    tables = [{code: keys[i] for code, keys in weights.items()} for i in range(3)]
    return tuple(sorted(levels, key=lambda text: (*map(text.translate, tables), text)))


@cache
def _get_collation_keys(character: str) -> tuple[str, str, str]:
    """Return the primary (letter), secondary (accent) and tertiary (case) sort keys."""
    letters = accents = cases = ""
    lower = character.lower()
    for part in _LETTERS.get(lower) or unicodedata.normalize("NFKD", lower).lower():
        category = unicodedata.category(part)
        if unicodedata.combining(part):
            accents += chr(_ACCENTS.find(part) + 1 or ord(part))
            continue
        if part in _PUNCTUATION:
            letters += "0" + chr(_PUNCTUATION.index(part))
        elif category == "Sc":
            letters += "2" + chr(_CURRENCIES.find(part) + 1 or ord(part))
        elif category[0] == "C":
            continue
        else:
            letters += {"N": "3", "L": "4"}.get(category[0], "1") + part
        accents += "\0"
        cases += "1" if character.isupper() else "0"
    return letters, accents, cases
