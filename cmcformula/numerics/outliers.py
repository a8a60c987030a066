"""A measure of column spread that is robust to outliers."""

import numpy as np

from cmcformula.numerics.linalg import Floats

# The spread uses a sample of _SAMPLE_SIZE rows, if that has _MIN_DISTINCT_VALUES distinct values.
_SAMPLE_SIZE, _MIN_DISTINCT_VALUES = 2000, 100
# Values with a smaller relative difference are not distinct.
_TIE_TOLERANCE = 1e-12


def compute_max_scaled_range(x: Floats) -> float:
    """Return the largest ratio of a column's range to its robust spread."""
    if not 1 < len(x) < _SAMPLE_SIZE:
        return max((np.ptp(each) / estimate_robust_spread(each)[1] for each in x.T), default=0.0)
    # This is `estimate_robust_spread` for all columns at once, which resampling calls often.
    values = np.sort(x.T)
    gaps = np.diff(values)
    is_distinct = gaps > _TIE_TOLERANCE * np.abs(values[:, 1:])
    counts, gaps = is_distinct.sum(axis=1), np.sort(np.where(is_distinct, gaps, np.inf))
    spreads = gaps[np.arange(len(gaps)), counts // 8] * counts.clip(1)
    return float(((values[:, -1] - values[:, 0]) / spreads).max(initial=0))


def estimate_robust_spread(column: Floats) -> tuple[float, float]:
    """Return a value in a dense region, and the range of the distinct values at that density."""
    values = np.unique(column[:: len(column) // _SAMPLE_SIZE + 1])
    if len(values) < _MIN_DISTINCT_VALUES and len(column) >= _SAMPLE_SIZE:
        values = np.unique(column)
    gaps = np.diff(values)
    indices = np.flatnonzero(gaps > _TIE_TOLERANCE * np.abs(values[1:]))
    if not len(indices):
        return 0.0, np.inf
    index = indices[np.argsort(gaps[indices])[len(indices) // 8]]
    return values[index], gaps[index] * len(indices)
