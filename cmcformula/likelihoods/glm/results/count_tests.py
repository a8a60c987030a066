"""Tests of dispersion and of excess zeros, for Poisson, binomial and negative binomial counts.

Each sums a function of a count that is uncorrelated with the count, so estimating the means has no
first-order effect on it. The leverages remove the second-order bias, exactly in a one-way layout.
The sum's variance and skewness are those of the fitted distribution, as small means require.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from cmcformula.numerics.linalg import Floats

# Above this theta, its score is lost to rounding, and the counts are tested as Poisson counts.
_MAX_THETA = 1e5
_EPSILON = 1e-12
# The moments are computed once for each interval of this width in ln(mean), on this many counts.
_BIN_WIDTH, _SUPPORT_SIZE = 0.02, 400


class CountSample(NamedTuple):
    """Each row represents `frequencies` cases, each of which has this count, mean and leverage.

    `trials` is infinite unless the counts are binomial.
    """

    counts: Floats
    means: Floats
    trials: Floats
    leverages: Floats
    frequencies: Floats

    @classmethod
    def from_rows(
        cls,
        y: Floats,
        mu: Floats,
        sizes: Floats,
        is_binomial: bool,
        hat: Floats,
        frequencies: Floats,
    ) -> Self:
        """Convert the proportions or rates `y` of the rows with positive `frequencies`."""
        y, mu, sizes, hat, frequencies = (
            v[frequencies > 0] for v in (y, mu, sizes, hat, frequencies)
        )
        trials = sizes if is_binomial else np.full(len(y), np.inf)
        leverages = np.nan_to_num(hat / frequencies).clip(_EPSILON, 1)
        return cls(
            np.rint(y * sizes), np.maximum(mu * sizes, _EPSILON), trials, leverages, frequencies
        )


class Moments(NamedTuple):
    """A statistic minus its null mean, with its null variance and third cumulant."""

    total: float
    variance: float
    third_cumulant: float


def compute_dispersion_moments(sample: CountSample) -> Moments:
    """Sum the squared residuals, with Farrington's (1996) correction, over 1 + their variance.

    So this is Pearson's statistic for large means. For small ones it is Dean's (1992) score
    statistic, in which one count of 2 at a mean of 0.001 does not dominate.
    """
    counts, means, trials, leverages, frequencies = sample
    variances, skew, residuals = (
        means * (1 - means / trials),
        1 - 2 * means / trials,
        counts - means,
    )
    pair_fraction, weights = 1 - 1 / trials, 1 / (1 + variances)
    shrinkage = leverages * pair_fraction / np.maximum(1 - leverages / trials, _EPSILON)
    excess = residuals * (residuals - skew) - variances * (1 - shrinkage)
    second = 2 * (weights * variances) ** 2 * pair_fraction * (1 - leverages)
    third = second * weights * (2 * skew**2 + 4 * variances * (1 - 2 / trials))
    return Moments(*(float(frequencies @ values) for values in (weights * excess, second, third)))


def compute_zero_probabilities(means: Floats, theta: float | None) -> Floats:
    return np.exp(-means if theta is None else -theta * np.log1p(means / theta))


def compute_zero_moments(
    sample: CountSample, theta: float | None, estimates_theta: bool
) -> Moments:
    """Sum the observed minus the expected zeros, less their regression on the counts."""
    if theta and theta < _MAX_THETA:
        return _compute_negative_binomial_zero_moments(sample, theta, estimates_theta)
    counts, means, _, leverages, frequencies = sample
    p = np.exp(-means)
    # Given the total of a group of 1 / leverage cases, a count is binomial.
    expected = np.exp(special.xlog1py(means / leverages, -leverages))
    total = frequencies @ ((counts == 0) - expected + p * (counts - means))
    at_zero, weights = -p * (1 + means), frequencies * (1 - leverages)
    third = p * (1 + 3 * at_zero * (1 + at_zero) - p**2 * (1 + 2 * means))
    return Moments(float(total), float(weights @ (p * (1 + at_zero))), float(weights @ third))


def _compute_negative_binomial_zero_moments(
    sample: CountSample, theta: float, estimates_theta: bool
) -> Moments:
    """If `estimates_theta`, also remove the regression on theta's score, whose sum is 0."""
    counts, means, _, leverages, frequencies = sample

    def compute_residuals(y: Floats, mu: Floats) -> Floats:
        return (y == 0) - compute_zero_probabilities(mu, theta) * (1 - (y - mu) / (1 + mu / theta))

    bins = np.unique(np.rint(np.log(means) / _BIN_WIDTH), return_inverse=True)[1]
    case_counts, leverage_sums = (np.bincount(bins, frequencies * v) for v in (1, leverages))
    mu = np.bincount(bins, frequencies * means) / case_counts
    y, mass = _tabulate_distribution(mu, theta)
    residuals = compute_residuals(y, mu)
    if estimates_theta:
        score = special.digamma(y + theta) - (y - mu) / (mu + theta)
        score -= (mass * score).sum(axis=0)
        weighted = mass * score * case_counts
        residuals -= np.vdot(weighted, residuals) / np.vdot(weighted, score) * score
    curvatures = (mass * residuals * (y - mu) ** 2).sum(axis=0) / (mu + mu**2 / theta)
    total = frequencies @ compute_residuals(counts, means) + leverage_sums @ curvatures / 2
    weights = mass * (case_counts - leverage_sums) * residuals**2
    return Moments(float(total), weights.sum(), (weights * residuals).sum())


def _tabulate_distribution(mu: Floats, theta: float) -> tuple[Floats, Floats]:
    """Return negative binomial counts and their quadrature weights, with a column for each `mu`.

    The counts start as consecutive integers, and spread out to cover the upper tail.
    """
    inflation, index = 1 + mu / theta, np.arange(_SUPPORT_SIZE)[:, None]
    half_width = 8 * np.sqrt(mu * inflation)
    start = np.floor(np.maximum(mu - half_width, 0))
    extra_width = np.maximum(mu + half_width + 30 * inflation - start - _SUPPORT_SIZE, 0)
    y = start + index + np.rint(extra_width * (index / _SUPPORT_SIZE) ** 5)
    log_mass = y * np.log(mu / (mu + theta)) - special.betaln(y + 1, theta) - np.log(y + theta)
    mass = np.exp(log_mass - log_mass.max(axis=0)) * np.gradient(y, axis=0)
    return y, mass / mass.sum(axis=0)
