"""Centres and scales of columns, which are stored with shape (columns, rows)."""

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints


def standardize_columns(columns: Floats, rows: Ints) -> Floats:
    """Centre and scale `columns` by their values in `rows`. A constant column becomes 0."""
    magnitudes, means, deviations = _compute_relative_moments(columns[:, rows])
    return (columns / magnitudes - means) / np.where(deviations > 0, deviations, np.inf)


def compute_centres_and_scales(values: Floats) -> tuple[Floats, Floats]:
    """Return each column's centre and scale. An indicator's scale is 1, and a constant's is its
    magnitude or 1, whichever is larger."""
    magnitudes, means, deviations = _compute_relative_moments(values)
    is_indicator = ((values == 0) | (values == 1)).all(axis=1, keepdims=True)
    scales = np.where(deviations > 0, deviations * magnitudes, np.maximum(magnitudes, 1))
    return means * magnitudes, np.where(is_indicator, 1, scales)


def _compute_relative_moments(values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each column's maximum magnitude, and its mean and standard deviation in that unit,
    which prevents overflow. A standard deviation within rounding error is 0."""
    magnitudes = np.maximum(np.abs(values).max(axis=1, keepdims=True), np.finfo(float).tiny)
    relative = values / magnitudes
    means, deviations = relative.mean(axis=1, keepdims=True), relative.std(axis=1, keepdims=True)
    return magnitudes, means, np.where(deviations > 1e-14, deviations, 0)
