"""Surv(), the response of a survival model, with R's conventions."""

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.matching import parse_levels
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.coding.vectors import Vector, broadcast_values, make_constant, make_matrix
from cmcformula.formula.evaluation.bases import TransformState
from cmcformula.numerics.linalg import Floats

_ZERO, _ONE = make_constant(0), make_constant(1)
# -9, -99, -98, -97, -88, -77, -999 and so on. -1 is a common start for events at time 0.
_MISSING_VALUE_CODES = [
    -9,
    *(1 - 10**digits + step for digits in range(2, 10) for step in range(3)),
    *(-int(digit * count) for digit in "678" for count in range(2, 10)),
]


def evaluate_surv(
    state: TransformState,
    time: Vector,
    time2: Vector | None = None,
    event: Vector | None = None,
    type: Vector | None = None,
    origin: Vector = _ZERO,
) -> Vector:
    """Return the columns (time, status) or (start, stop, status); status is 1 for an event."""
    times = [time, time2] if time2 and event else [time]
    kind = "counting" if len(times) == 2 else "right"
    if type and not kind.startswith("".join(type.to_strings())):
        raise CmcError(
            "only Surv(time, status), of type 'right', and Surv(start, stop, event), of type "
            "'counting', are supported"
        )
    durations = [_read_durations(vector) - origin.to_scalar("origin") for vector in times]
    columns = broadcast_values(*durations, _read_status(state, event or time2 or _ONE))
    names = ("start", "stop") if kind == "counting" else ("time",)
    return make_matrix(np.column_stack(columns), (*names, "status"))


def _read_durations(time: Vector) -> Floats:
    time.validate_text("the time")
    if time.kind != "number":
        description = "dates" if time.kind == "date" else format_items(time.levels, 3)
        raise CmcError(
            f"times must be numbers, not {description}; pass the time from the start of "
            "follow-up, as in Surv(exit - entry, status) for two columns of dates"
        )
    return time.to_numeric()


def _read_status(state: TransformState, status: Vector) -> Floats:
    if status.is_labelled:
        status = parse_levels(status.recode_levels(status.find_used_levels())) or status
    if not status.is_labelled:
        codes = status.to_numeric()
        # The coding is 1/2 if any code is 2, and otherwise 0/1. New data reuse the fitted coding.
        events = codes - state.setdefault("censored", float((codes == 2).any()))
        if ((events == 0) | (events == 1) | np.isnan(events)).all():
            return events
    raise CmcError(
        f"the status has the values {format_items(status.to_factor().find_used_levels())}, but "
        "must be 0/1, 1/2 or False/True for censored/event; specify the event value, as in "
        "Surv(time, status == 1) or Surv(time, status == 'dead')"
    )


def check_intervals(label: str, response: Floats, index: pd.Index) -> None:
    _validate_negative_times(label, response[:, :-1], index)
    if response.shape[1] == 3 and (empty := response[:, 1] <= response[:, 0]).any():
        raise CmcError(
            f"in {label}, the stop is not after the start in {format_row_count(int(empty.sum()))}, "
            f"first at index {index[empty].tolist()[0]!r}; correct the times or exclude those rows "
            "with subset="
        )


def _validate_negative_times(label: str, times: Floats, index: pd.Index) -> None:
    """Raise for negative times that are probably missing-value codes, not due to the origin.

    These are `_MISSING_VALUE_CODES` far below every other time and, in right-censored data that
    also have non-negative times, any negative time.
    """
    is_invalid = times < 0
    if is_invalid.any() and (times.shape[1] > 1 or is_invalid.all()):
        is_code = np.isin(times, _MISSING_VALUE_CODES)
        if (times[:, 0] == times[0, 0]).all():  # a constant start time is the time origin
            is_code[:, 0] = False
        is_invalid = is_code & (times < 2 * times[~is_code].min(initial=0))
    if (invalid_rows := is_invalid.any(axis=1)).any():
        values = [f"{value:g}" for value in np.unique(times[is_invalid])]
        raise CmcError(
            f"in {label}, a time is negative ({format_items(values, 3)}) in "
            f"{format_row_count(int(invalid_rows.sum()))}, first at index "
            f"{index[invalid_rows].tolist()[0]!r}. Replace a missing-value code with NaN, or "
            "exclude those rows with subset=; if the times are correct, pass an earlier origin, "
            f"as in Surv(..., origin = {np.floor(times.min()):.0f})"
        )
