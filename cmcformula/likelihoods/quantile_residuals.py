"""Dunn and Smyth's (1996) randomised quantile residuals, for any distribution function."""

from typing import NamedTuple

import numpy as np
from scipy import special

from cmcformula.likelihoods.rows import Codes
from cmcformula.numerics.linalg import Floats

# Rows with frequency weights are plotted as at most this many cases, or as the row count.
_MAX_PLOTTED_CASES = 5000


class TailProbabilities(NamedTuple):
    """P(Y < y), P(Y = y) and P(Y > y) for each row. Both tails are kept for their precision."""

    below: Floats
    equal: Floats
    above: Floats

    def draw_residuals(self, rng: np.random.Generator, rows: Codes | slice = slice(None)) -> Floats:
        """Draw the normal quantile of a uniform point in the probability mass of each of `rows`."""
        below, equal, above = (values[rows] for values in self)
        fraction = rng.random(len(below))
        lower, upper = below + fraction * equal, above + (1 - fraction) * equal
        tail = np.maximum(np.minimum(lower, upper), np.finfo(float).tiny)
        return np.where(lower < upper, 1, -1) * special.ndtri(tail)


def list_plotted_cases(frequencies: Floats) -> Codes:
    """Return row indices that repeat in proportion to `frequencies`, by systematic sampling."""
    total, row_count = frequencies.sum(), np.count_nonzero(frequencies)
    count = max(int(row_count), min(round(total), _MAX_PLOTTED_CASES))
    return np.searchsorted(frequencies.cumsum(), (np.arange(count) + 0.5) * total / count)


def make_fixed_generator() -> np.random.Generator:
    """Return the generator of ``residuals("quantile", seed=0)``, for reproducible results."""
    return np.random.default_rng(0).spawn(1)[0]
