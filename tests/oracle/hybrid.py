"""Hybrid intervals by brute force: every rival, and a grid over the shift of the estimate.

A matrix of statistics has a row for each model and a column for each shift t of GRID.
"""

import numpy as np
from scipy import optimize, stats

GRID = np.arange(-12000, 12000) / 1000 + 0.0005


def choose_models(statistic, sizes, penalties=None, cutoff=None):
    """Return the index of the choice in each column: by `penalties`, or else by CMC's `cutoff`."""
    if penalties is not None:
        return np.argmin(statistic + penalties[:, None], axis=0)
    ranks = np.where(statistic <= cutoff, sizes[:, None] + statistic / (2 * cutoff), np.inf)
    return np.argmin(ranks, axis=0)


def compute_residual_squares(matrices, y, direction):
    """Return each matrix's residual sum of squares for ``y + t * direction``, at each t."""
    targets, rows = np.column_stack([y, direction]), []
    for x in matrices:
        residuals = targets - x @ np.linalg.lstsq(x, targets, rcond=1e-10)[0]
        (a, b), (_, c) = residuals.T @ residuals
        rows.append(a + 2 * b * GRID + c * GRID**2)
    return np.array(rows)


class GridInference:
    """Inference in standard errors from the estimate, given where on GRID the choice stands."""

    def __init__(self, is_unchanged, df, residual_df=1e9):
        self.t, self.df, self.residual_df = GRID[is_unchanged], df, residual_df

    def compute_radius(self, alpha):
        return np.sqrt(self.df * stats.f.isf(alpha / 10, self.df, self.residual_df))

    def compute_upper_tail(self, mean, radius, dimension=1):
        """Return P(t > 0). With a `dimension` over 1, ``t - mean`` is the norm of a t vector."""
        x, nu = self.t - mean, self.residual_df
        density = x ** (dimension - 1) * np.exp(-(nu + dimension) / 2 * np.log1p(x**2 / nu))
        density *= (np.abs(x) <= radius) & ((x > 0) | (dimension == 1))
        return density[self.t > 0].sum() / density.sum()

    def compute_limits(self, alpha):
        radius, level = self.compute_radius(alpha), 0.9 * alpha / (1 - alpha / 10)
        return [
            optimize.brentq(
                lambda mean, tail: self.compute_upper_tail(mean, radius) - tail,
                -radius, radius, args=(tail,), xtol=1e-4,
            )
            for tail in (level / 2, 1 - level / 2)
        ]  # fmt: skip

    def compute_p_value(self, statistic, dimension=1):
        def compute_excess(log_alpha):
            alpha = np.exp(log_alpha)
            if (radius := self.compute_radius(alpha)) <= abs(statistic):
                return -1
            tail = self.compute_upper_tail(-statistic, radius, dimension)
            tail = 2 * min(tail, 1 - tail) if dimension == 1 else tail
            return tail - 0.9 * alpha / (1 - alpha / 10)

        return np.exp(optimize.brentq(compute_excess, -25, 0, xtol=1e-4))
