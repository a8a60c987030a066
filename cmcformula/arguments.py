"""Validation of the scalar arguments of public functions."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from cmcformula.errors import CmcError, suggest_spelling

# The upper bound on row, column and run counts; larger values exceed feasible memory or runtime.
MAX_COUNT = 10**9


def is_number(value: Any) -> bool:
    """Return whether `value` is a real number, other than a bool, that is finite as a float."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def validate_fraction(name: str, value: Any) -> float:
    """Return `value` as a float in the open interval (0, 1), or raise CmcError."""
    if not (is_number(value) and 0 < value < 1):
        raise CmcError(f"{name} must be a number strictly between 0 and 1, not {value!r}")
    return float(value)


def validate_integer(name: str, value: Any, *, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int within the inclusive bounds, or raise CmcError."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_integer or value < minimum:
        raise CmcError(f"{name} must be an integer, {minimum} or more, not {value!r}")
    if value > maximum:
        raise CmcError(f"{name} is too large; it must be at most {maximum:,}")
    return int(value)


def validate_option(name: str, value: object, options: Iterable[str]) -> str:
    """Return the element of `options` that equals `value`, ignoring case, or raise CmcError."""
    by_folded = {option.casefold(): option for option in options}
    if str(value).casefold() not in by_folded:
        listing = ", ".join(map(repr, by_folded.values()))
        hint = suggest_spelling(str(value), by_folded.values())
        raise CmcError(f"{name} must be one of {listing}, not {value!r}{hint}")
    return by_folded[str(value).casefold()]


def validate_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, or raise CmcError. As in R, integers are accepted."""
    if not isinstance(value, Integral | np.bool_):
        raise CmcError(f"{name} must be True or False, not {value!r}")
    return bool(value)
