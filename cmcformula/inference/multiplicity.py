"""Adjustments of p-values and critical values for a family of pairwise comparisons."""

from functools import lru_cache

import numpy as np
from scipy import special
lazy from scipy.interpolate import CubicSpline
lazy from scipy.optimize.elementwise import find_root
lazy from statsmodels.stats.multitest import multipletests

from cmcformula.numerics.linalg import Floats

# R's names of the stepwise methods, and statsmodels'. Their intervals are Bonferroni's.
STEPWISE_METHODS = frozendict(
    holm="holm", hochberg="simes-hochberg", hommel="hommel", fdr="fdr_bh", BH="fdr_bh", BY="fdr_by"
)
ADJUSTMENTS = ("tukey", "bonferroni", "sidak", "scheffe", *STEPWISE_METHODS, "none")
# Above this df, t is normal to 6 digits, and scipy's F and chi-squared quantiles lose precision.
_MAX_DF = 1e8
# The tail probability of the normal range underflows beyond this value.
_MAX_RANGE = 50.0


def adjust_comparisons(
    statistic: Floats, df: Floats, method: str, level: float
) -> tuple[Floats, Floats]:
    """Return the two-sided p-values and critical values of one family of t statistics.

    The family is taken as all the pairs of k means, where k need not be an integer.
    """
    count, size, alpha = len(statistic), np.abs(statistic), 1 - level
    p_values, mean_count = 2 * special.stdtr(df, -size), (1 + np.sqrt(1 + 8 * count)) / 2
    if count < 2 or method == "none":
        pass
    elif method == "tukey":
        return _adjust_by_range(size, np.minimum(df, _MAX_DF), mean_count, alpha)
    elif method == "scheffe":
        rank, df = np.ceil(mean_count) - 1, np.minimum(df, _MAX_DF)
        critical_values = np.sqrt(rank * special.fdtri(rank, df, level))
        return special.fdtrc(rank, df, size**2 / rank), critical_values
    elif method == "sidak":
        p_values, alpha = -np.expm1(special.xlog1py(count, -p_values)), 1 - level ** (1 / count)
    else:
        p_values = multipletests(p_values, method=STEPWISE_METHODS.get(method, method))[1]
        alpha /= count
    return p_values, -special.stdtrit(df, alpha / 2)


def _adjust_by_range(
    size: Floats, df: Floats, mean_count: float, alpha: float
) -> tuple[Floats, Floats]:
    distinct_df, inverse = np.unique(df, return_inverse=True)
    bracket = [-special.stdtrit(distinct_df, tail) for tail in (alpha / 2, alpha / mean_count**2)]
    critical_values = find_root(
        lambda t, df: compute_tukey_tail(t, df, mean_count) - alpha, bracket, args=(distinct_df,)
    ).x
    return compute_tukey_tail(size, df, mean_count), critical_values[inverse]


def compute_tukey_tail(size: Floats, df: Floats, mean_count: float) -> Floats:
    """Compute the probability that the largest pairwise |t| of `mean_count` means exceeds `size`.

    ``scipy.stats.studentized_range`` integrates each value adaptively, at about 10 ms a value.
    This applies the trapezoidal rule in the logarithm of s^2, the estimated variance ratio.
    """
    half_df = df / 2
    low, high = special.gammaincinv(half_df, 1e-30), special.gammainccinv(half_df, 1e-16)
    log_ratio = np.linspace(np.log(low / half_df), np.log(high / half_df), 600)
    density = np.exp(half_df * (log_ratio - np.expm1(log_ratio)))
    ranges = np.minimum(np.sqrt(2) * size * np.exp(log_ratio / 2), _MAX_RANGE)
    tails = np.exp(_interpolate_log_range_tail(mean_count)(ranges))
    return np.minimum((density * tails).sum(axis=0) / density.sum(axis=0), 1)


@lru_cache(8)
def _interpolate_log_range_tail(count: float) -> CubicSpline:
    """Interpolate the log probability that the range of `count` standard normals exceeds w."""
    ranges = _MAX_RANGE * np.linspace(0, 1, 600) ** 2
    # Integrate over the maximum z, whose conditional density is centred near w / 2.
    z = ranges[:, None] / 2 + np.linspace(-9, 9, 181)
    below = special.ndtr(z)
    density = count * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) * below ** (count - 1)
    exceeds = -np.expm1(special.xlog1py(count - 1, -special.ndtr(z - ranges[:, None]) / below))
    return CubicSpline(ranges, np.log(np.trapezoid(density * exceeds, z)))
