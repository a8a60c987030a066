"""Detection of times that differ only by rounding error, invariant to the time origin."""

import numpy as np

from cmcformula.numerics.linalg import Floats

# The tolerance of R's coxph, which is relative to the times' spread here, not to their mean.
_SPREAD_TOLERANCE = 2.0**-26
# Skewed times are dense on a scale far below their spread, so a gap must also be negligible
# relative to the range of the `_WINDOW` distinct times on each side.
_LOCAL_TOLERANCE, _WINDOW = 1e-5, 16
# The rounding error of times with a large origin, in units in the last place.
_ULP_COUNT = 2


def compute_tolerances(distinct: Floats) -> Floats:
    """Return the tie tolerance at each of the sorted `distinct` times."""
    spread = 2 * np.median(np.abs(distinct - np.median(distinct)))
    padded = np.pad(distinct, _WINDOW, mode="edge")
    local_range = padded[2 * _WINDOW :] - padded[: -2 * _WINDOW]
    tolerances = np.minimum(_SPREAD_TOLERANCE * max(spread, 1), _LOCAL_TOLERANCE * local_range)
    return np.maximum(tolerances, _ULP_COUNT * np.spacing(np.abs(distinct)))


def restore_ties(y: Floats) -> Floats:
    """Return `y` with times that differ only by rounding error made equal, as coxph does."""
    distinct, inverse = np.unique(y[:, :-1], return_inverse=True)
    is_new = np.r_[True, np.diff(distinct) > compute_tolerances(distinct)[1:]]
    times = distinct[is_new][np.cumsum(is_new) - 1][inverse]
    if times.shape[1] == 2 and (times[:, 0] == times[:, 1]).any():
        return y
    return np.column_stack([times, y[:, -1]])


def snap_to_events(times: Floats, event_times: Floats) -> Floats:
    """Round each of `times` up to the next event time, if that is within the tie tolerance."""
    distinct = np.unique(event_times)
    following = np.searchsorted(distinct, times).clip(max=len(distinct) - 1)
    distances, limits = np.abs(distinct[following] - times), np.abs(distinct[[0, -1]])
    # No tolerance exceeds this bound, so most calls need not compute them.
    bound = _SPREAD_TOLERANCE * max(4 * limits.max(), 1)
    if not ((distances > 0) & (distances <= bound)).any():
        return times.astype(float)
    is_tied = distances <= compute_tolerances(distinct)[following]
    return np.where(is_tied, distinct[following], times)
