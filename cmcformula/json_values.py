"""Conversion of numbers and arrays to strict JSON, and validation when reading them.

Readers raise built-in exceptions, which `translate_read_errors` converts to CmcError.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.numerics.linalg import Floats

type JsonObject = dict[str, Any]

_NOT_FINITE = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}


def make_corruption_error(cause: object) -> CmcError:
    return CmcError(
        f"the saved model is damaged ({cause}); restore a copy, or fit and save it again"
    )


@contextmanager
def translate_read_errors() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise make_corruption_error(f"missing key {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise make_corruption_error(error) from error


def write_number(value: Any) -> float | str:
    return float(value) if math.isfinite(value) else _NOT_FINITE[str(float(value))]


def write_numbers(values: Any) -> list[float | str]:
    return list(map(write_number, np.asarray(values, dtype=float).tolist()))


def write_matrix(values: Floats) -> list[list[float | str]]:
    return list(map(write_numbers, values))


def read_number(value: Any) -> float:
    return float(value if value in _NOT_FINITE.values() else validate_type(value, float, int))


def read_numbers(value: Any) -> Floats:
    return np.fromiter(map(read_number, validate_type(value, list)), float)


def read_matrix(value: Any, n_rows: int | None, n_columns: int | None) -> Floats:
    """Read a list of rows. If `n_rows` or `n_columns` is None, any count is accepted."""
    rows = list(map(read_numbers, validate_type(value, list)))
    n_columns = max(map(len, rows), default=0) if n_columns is None else n_columns
    is_valid = n_rows in (None, len(rows)) and all(len(row) == n_columns for row in rows)
    check_condition(is_valid, "a matrix has the wrong shape")
    return np.reshape(rows, (len(rows), n_columns))


def read_finite_numbers(value: Any) -> Floats:
    return np.asarray_chkfinite(read_numbers(value))


def validate_type(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {types[0].__name__}, not {type(value).__name__}")
    return value


def validate_member(value: Any, options: tuple[str, ...]) -> Any:
    check_condition(value in options, f"{value!r} is not one of {', '.join(map(repr, options))}")
    return value


def read_strings(value: Any) -> tuple[str, ...]:
    return tuple(validate_type(text, str) for text in validate_type(value, list))


def read_unique_strings(value: Any) -> tuple[str, ...]:
    names = read_strings(value)
    check_condition(len(set(names)) == len(names), "a name is repeated")
    return names


def check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
