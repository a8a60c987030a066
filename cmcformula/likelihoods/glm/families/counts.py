"""Saturated log-likelihoods of counts, accurate for arbitrarily large counts and theta."""

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.numerics.linalg import Floats

# Above this, differences of log-gamma functions cancel, and Stirling's series has full precision.
MIN_STIRLING_ARGUMENT = 50.0


def compute_saturated_nbinom_loglik(y: Floats, theta: float) -> Floats:
    """Return the negative binomial log probability of `y` at mean `y`."""
    count, shape, total = map(compute_saturated_poisson_loglik, (y, np.array(theta), y + theta))
    return count + shape - total - np.log1p(y / theta)


def aggregate_counts(y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the distinct values of `y`, and the total weight of each."""
    codes, values = pd.factorize(y)
    return values, np.bincount(codes, weights).astype(float)


def compute_saturated_poisson_loglik(count: Floats) -> Floats:
    """Return the Poisson log probability of `count` at mean `count`.

    Every saturated likelihood of counts is a sum of these.
    """
    small = np.minimum(count, MIN_STIRLING_ARGUMENT)
    large = np.maximum(count, MIN_STIRLING_ARGUMENT)
    direct = special.xlogy(small, small) - small - special.gammaln(small + 1)
    series = (1 / 12 - (1 / 360 - 1 / (1260 * large**2)) / large**2) / large
    return np.where(count < MIN_STIRLING_ARGUMENT, direct, -np.log(2 * np.pi * large) / 2 - series)
