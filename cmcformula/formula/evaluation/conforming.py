"""Converts a column of new data to the type that it had in the fitted data."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.matching import match_labels, parse_levels, parse_number
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import Vector, build_factor
from cmcformula.formula.evaluation.data import decode_dictionary, read_column, to_dates

# The format in which pandas writes a duration to a CSV file.
_DURATION = re.compile(r"-?\d{1,5} days?( \+?\d\d:\d\d:\d\d(\.\d+)?)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def conform_column(
    column: pd.Series, fitted: Vector, name: str, fitted_labels: Collection[str], is_label: bool
) -> Vector:
    """Convert `column` to the type and levels of `fitted`, or raise CmcError.

    `fitted_labels` substitutes for the levels of a text column, which a saved model omits.
    `is_label` is whether the formula uses the column's values only as level or group labels.
    """
    column = decode_dictionary(column)
    new = read_column(column, name)
    if new.is_missing().all():
        return fitted.copy_type(np.full(len(new.values), np.nan))
    values = new
    if is_categorical := isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.remove_unused_categories()
        categories = read_column(pd.Series(column.cat.categories), name)
        codes = column.array.codes
        values = replace(categories, values=np.where(codes < 0, np.nan, categories.values[codes]))
    if fitted.is_labelled:
        labels = fitted.levels or fitted_labels
        if labels and not values.is_labelled:
            _validate_time_labels(values, labels, name)
        # Unlike floats, categories keep the digits of large integers and the unit of durations.
        if column.dtype.kind in "ium":
            new = read_column(pd.Series(pd.Categorical(column.astype(object))), name)
        new = match_labels(new.to_factor(), labels, name, values.is_labelled)
        if fitted.kind == "text":
            return build_factor(new.values, new.levels, "text")
        return fitted.copy_type(new.match_levels(fitted.levels, name).values)
    if values.is_labelled:
        if is_label and fitted.kind == "number" and not fitted.is_duration:
            return build_factor(values.values, [*map(_reformat_number, values.levels)], "text")
        values = _parse_text(values, fitted, is_categorical)
    _validate_type(values, fitted, name)
    return fitted.copy_type(values.values)


def _validate_time_labels(new: Vector, labels: Collection[str], name: str) -> None:
    """Raise if exactly one of `new` and the fitted `labels` is temporal, so no label can match."""
    if new.kind == "date":
        parsed = pd.to_datetime(list(labels), format="ISO8601", errors="coerce", utc=True)
        is_mismatch = bool(parsed.isna().all())
    elif new.is_duration:
        is_mismatch = not any(map(_DURATION.fullmatch, labels))
    else:
        is_mismatch = all(_DURATION.fullmatch(label) or _DATE.match(label) for label in labels)
    if is_mismatch:
        type_name = "dates" if new.kind == "date" else "durations" if new.is_duration else "numbers"
        expected = f"the labels {format_items(list(labels), 3)}"
        remedy = "convert them to the fitted form, as with .dt.strftime()"
        raise _build_type_error(name, expected, type_name, remedy)


def _reformat_number(label: str) -> str:
    """Reformat a numeric `label` as `Vector.to_factor` formats numbers."""
    return label if (number := parse_number(label)) is None else format_level(float(number))


def _parse_text(text: Vector, fitted: Vector, is_categorical: bool) -> Vector:
    """Parse `text` as the type of `fitted` if that is unambiguous; otherwise return it as is."""
    if fitted.kind == "date":
        return to_dates(text)
    if fitted.is_duration:
        if not all(map(_DURATION.fullmatch, text.levels)):
            return text
        days = pd.to_timedelta(list(text.levels)) / pd.Timedelta(days=1)
        return Vector(text.map_levels(days), is_duration=True)
    # In "1.234" the point may separate thousands, so only integer codes are converted.
    are_codes = is_categorical and not any("." in label for label in text.levels)
    numbers = parse_levels(text) if are_codes or fitted.kind == "logical" else None
    return numbers or text


def _validate_type(new: Vector, fitted: Vector, name: str) -> None:
    expected = {"number": "numbers", "date": "dates", "logical": "True or False"}[fitted.kind]
    if fitted.is_duration and not new.is_duration:
        remedy = "specify their unit with pandas.to_timedelta(values, unit=...)"
        raise _build_type_error(name, "durations", new, remedy)
    if new.is_duration and fitted.is_duration is False:
        remedy = "convert the column to the fitted unit, as with values / pandas.Timedelta(hours=1)"
        raise _build_type_error(name, expected, "durations", remedy)
    if (
        new.is_labelled
        or (new.kind == "date") != (fitted.kind == "date")
        or (fitted.kind == "logical" and not np.isin(new.values[~new.is_missing()], (0, 1)).all())
    ):
        raise _build_type_error(name, expected, new, "convert the column")
    if (is_aware := fitted.has_timezone) not in (None, new.has_timezone):
        old, other = ("aware", "naive") if is_aware else ("naive", "aware")
        remedy = f"convert them with .dt.tz_localize({'<timezone>' if is_aware else None})"
        raise _build_type_error(name, f"timezone-{old} times", f"timezone-{other} ones", remedy)


def _build_type_error(name: str, expected: str, actual: str | Vector, remedy: str) -> CmcError:
    if isinstance(actual, Vector):
        actual = format_items(actual.to_factor().find_used_levels(), 3)
    return CmcError(
        f"{name} contained {expected} when the model was fitted, but the new data have {actual}; "
        f"{remedy}"
    )
