"""Cumulative hazards and survival curves from a baseline hazard, as in R's ``survfit``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.design.redaction import MIN_ROW_COUNT
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.survival.cox.time_ties import snap_to_events
from cmcformula.likelihoods.survival.kernel import scans
from cmcformula.likelihoods.survival.kernel.graph import is_same_as_previous
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats

type Baseline = Mapping[str, Any]

MAX_CELLS = 100_000_000


def validate_times(times: Any) -> Floats:
    values = np.atleast_1d(times)
    if values.dtype.kind not in "fiu" or values.ndim > 1 or np.isnan(values).any():
        raise CmcError(
            f"times must be numbers in the response's units, such as [180, 365], not {times!r}"
        )
    return values


def validate_new_response(baseline: Baseline, y: Floats) -> None:
    """Raise if a right-censored time in `y` is negative and the fitted times are positive."""
    if y.shape[1] == 2 and (y[:, 0] < 0).any() and np.max(baseline["time"], initial=0) > 0:
        raise CmcError(
            f"newdata has the negative time {np.nanmin(y[:, 0]):g}, and the fitted times are not "
            "negative; replace a missing-value code with NaN"
        )


def check_size(rows: int, times: int) -> None:
    if rows * times > MAX_CELLS:
        raise CmcError(
            f"curves of {rows:,} rows at {times:,} times would have over {MAX_CELLS:,} values; "
            "pass fewer rows, or fewer times="
        )


def accumulate_log_sums(logs: Floats, strata: Codes) -> Floats:
    """Return the log of the cumulative sum of exp(logs) within each stratum."""
    linked, (max_log, sums) = is_same_as_previous(strata).astype(float), np.empty((2, len(logs)))
    scans.compute_running_max(linked, logs, max_log)
    decay = linked * np.exp(np.minimum(-np.diff(max_log, prepend=0), 0))
    scans.solve_recurrence(decay, np.exp(logs - max_log), sums)
    return max_log + np.log(sums)


def find_latest_entry(set_strata: Codes, set_times: Floats, strata: Codes, times: Floats) -> Codes:
    """Return the index of the stratum's last entry at or before each time, or -1."""
    keys = np.empty(np.broadcast_shapes(strata.shape, times.shape), complex)
    keys.real, keys.imag = strata, times  # numpy orders complex numbers lexicographically
    indices = np.searchsorted(set_strata + 1j * set_times, keys, "right") - 1
    return np.where(set_strata[indices] == strata, indices, -1)


def coarsen_baseline(baseline: Baseline, obs: EventRows, saved_strata: Codes) -> Baseline:
    """Return the baseline of `saved_strata` on a grid with `MIN_ROW_COUNT` events per interval.

    An exact step reveals a risk set's total risk, so two steps reveal the risk of the exiting row.
    Rounding the logarithm prevents recovering the summands from a sum of several risks. A stratum's
    hazard is zero up to its "start_time", which is NaN if it has too few events for one interval.
    """
    event_strata, event_times = obs.strata[obs.is_event], obs.y[obs.is_event, -2]
    spacing = _choose_grid_spacing(event_times)
    order = np.lexsort((event_times, event_strata))
    event_strata, event_times = event_strata[order], event_times[order]
    cells = np.ceil(np.round(event_times / spacing, 6))
    steps = find_latest_entry(baseline["stratum"], baseline["time"], event_strata, event_times)
    log_hazards = baseline["log_hazard"][steps].round(3)
    points, start_cells = [], np.zeros(len(saved_strata))
    for index, stratum in enumerate(saved_strata):
        start, stop = np.searchsorted(event_strata, [stratum, stratum + 1])
        if stop - start < MIN_ROW_COUNT:
            start_cells[index] = np.nan if stop > start else 0
            continue
        start_cells[index] = cells[start] - 1
        for end in start + 1 + np.flatnonzero(np.diff(cells[start:stop], append=np.inf)):
            if end == stop or min(end - start, stop - end) >= MIN_ROW_COUNT:
                points.append((index, cells[end - 1], log_hazards[end - 1]))
                start = end
    strata, grid, values = np.reshape(points, (-1, 3)).T
    coarse = {"stratum": strata.astype(np.intp), "time": grid * spacing, "log_hazard": values}
    return coarse | {"start_time": start_cells * spacing}


def _choose_grid_spacing(times: Floats) -> float:
    """Return 1, 2 or 5 times a power of ten, at most 1/20 of the interquartile range."""
    # The fallbacks for tied quartiles must not grow with the time origin.
    spread = np.ptp(np.quantile(times, [0.25, 0.75])) or np.ptp(times) or min(abs(times[0]), 1) or 1
    power = 10 ** np.floor(np.log10(spread / 20))
    return float(power * max(m for m in (1, 2, 5) if m == 1 or m * power <= spread / 20))


@np.errstate(divide="ignore", invalid="ignore")
def _interpolate_log_hazard(baseline: Baseline, strata: Codes, times: Floats) -> Floats:
    """Interpolate the cumulative hazard linearly, and hold it constant after the last point."""
    start_times = baseline["start_time"]
    all_strata = np.arange(len(start_times))
    first_indices = np.searchsorted(baseline["stratum"], all_strata)
    point_strata = np.insert(baseline["stratum"], first_indices, all_strata)
    grid = np.insert(baseline["time"], first_indices, np.nan_to_num(start_times))
    logs = np.insert(baseline["log_hazard"], first_indices, -np.inf)
    left = find_latest_entry(point_strata, grid, strata, times)
    right = np.minimum(left + 1, len(grid) - 1)
    is_interior = (right > left) & (point_strata[right] == strata)
    fraction = np.where(is_interior, (times - grid[left]) / (grid[right] - grid[left]), 0)
    upper = np.where(is_interior, logs[right] + np.log(fraction), -np.inf)
    values = np.where(left < 0, -np.inf, np.logaddexp(logs[left] + np.log1p(-fraction), upper))
    return np.where(np.isnan(times + start_times[strata]), np.nan, values)


def _get_log_baseline(baseline: Baseline, strata: Codes, times: Floats) -> Floats:
    if "start_time" in baseline:  # a coarsened baseline is continuous, and needs no tolerance
        return _interpolate_log_hazard(baseline, strata, times)
    # A requested time may differ from the matching event time by rounding error. The tolerance is
    # relative to the time since the first event.
    origin = baseline["time"].min()
    times = snap_to_events(times, baseline["time"]) - origin
    times = np.nextafter(times + 1e-12 * np.abs(np.nan_to_num(times, neginf=0)), np.inf)
    indices = find_latest_entry(baseline["stratum"], baseline["time"] - origin, strata, times)
    return np.where(np.isnan(times), np.nan, np.append(baseline["log_hazard"], -np.inf)[indices])


@np.errstate(over="ignore")
def compute_hazard_curves(baseline: Baseline, strata: Codes, eta: Floats, times: Floats) -> Floats:
    """Return the cumulative hazard of each row at each time."""
    check_size(len(eta), len(times))
    present, inverse = np.unique(strata, return_inverse=True)
    return np.exp(eta[:, None] + _get_log_baseline(baseline, present[:, None], times)[inverse])


@np.errstate(all="ignore")
def compute_interval_hazard(baseline: Baseline, strata: Codes, eta: Floats, y: Floats) -> Floats:
    """Return each row's cumulative hazard up to its time, or over its (start, stop] interval."""
    *start, stop = (_get_log_baseline(baseline, strata, times) for times in y.T[:-1])
    fraction = np.where(stop == -np.inf, 0, -np.expm1(start[0] - stop)) if start else 1.0
    return np.exp(eta + stop + np.log(fraction))
