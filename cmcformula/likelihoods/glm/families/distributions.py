"""The distribution functions of the families."""

import numpy as np
from scipy import special

from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.quantile_residuals import TailProbabilities
from cmcformula.numerics.linalg import Floats


def is_discrete(family: Family) -> bool:
    return not (family.quasi or family.estimates_dispersion)


def has_distribution(family: Family) -> bool:
    """Return whether `compute_tail_probabilities` supports `family`."""
    if family.name == "tweedie":
        return family.power in (0, 2, 3) or 1 < family.power < 2
    return not family.quasi


@np.errstate(all="ignore")
def compute_tail_probabilities(
    family: Family, y: Floats, mu: Floats, sizes: Floats, dispersion: float
) -> TailProbabilities:
    """Evaluate the distribution with mean `mu` and variance ``dispersion * V(mu) / sizes``.

    For a discrete family, ``y * sizes`` must be integers, and `dispersion` is not used.
    """
    if is_discrete(family):
        counts = np.rint(y * sizes)
        below, at_least = np.where(counts > 0, _split_counts(family, counts, mu, sizes), [[0], [1]])
        at_most, above = _split_counts(family, counts + 1, mu, sizes)
        return TailProbabilities(
            below, np.where(below < above, at_most - below, at_least - above), above
        )
    scale = dispersion / sizes
    if family.power == 0:
        deviate = (y - mu) / np.sqrt(scale)
        below, above = special.ndtr(deviate), special.ndtr(-deviate)
    elif family.power == 2:
        below, above = (f(1 / scale, y / mu / scale) for f in (special.gammainc, special.gammaincc))
    elif family.power == 3:
        minus, plus = ((y / mu + sign) / np.sqrt(y * scale) for sign in (-1, 1))
        reflected = np.exp(2 / (mu * scale) + special.log_ndtr(-plus))
        below, above = special.ndtr(minus) + reflected, special.ndtr(-minus) - reflected
    else:
        return _compute_tweedie_tails(y, mu, scale, family.power)
    return TailProbabilities(below, np.zeros(len(y)), above)


def _split_counts(
    family: Family, counts: Floats, mu: Floats, sizes: Floats
) -> tuple[Floats, Floats]:
    """Return P(count < `counts`) and P(count >= `counts`), for `counts` of 1 or more."""
    if family.distribution == "binomial":
        remaining = np.rint(sizes) - counts + 1
        below, above = (
            special.betainc(remaining, counts, 1 - mu),
            special.betainc(counts, remaining, mu),
        )
        return np.where(remaining > 0, below, 1), np.where(remaining > 0, above, 0)
    if family.theta:
        shape, total = family.theta * sizes, mu + family.theta
        return special.betainc(shape, counts, family.theta / total), special.betainc(
            counts, shape, mu / total
        )
    return special.gammaincc(counts, mu * sizes), special.gammainc(counts, mu * sizes)


def _compute_tweedie_tails(y: Floats, mu: Floats, scale: Floats, power: float) -> TailProbabilities:
    """Sum the gamma distribution over a Poisson number of events."""
    rate, is_positive = mu ** (2 - power) / (scale * (2 - power)), y > 0
    tails = np.array(
        [np.exp(-rate) * is_positive, np.exp(-rate) * ~is_positive, -np.expm1(-rate) * ~is_positive]
    )
    rows, scaled = np.flatnonzero(is_positive), y / (scale * (power - 1) * mu ** (power - 1))
    # The summand is smooth in the event count, so a large `rate` allows a coarse stride.
    deviation, shape = np.sqrt(rate), (2 - power) / (power - 1)
    stride = np.maximum(np.floor(deviation * np.sqrt(power - 1) / 2), 1)
    count = np.maximum(np.floor(rate - 8 * deviation), 1)
    while len(rows):
        k, mean = count[rows], rate[rows]
        mass = stride[rows] * np.exp(special.xlogy(k, mean) - mean - special.gammaln(k + 1))
        upper = special.gammaincc(k * shape, scaled[rows])
        tails[0, rows] += mass * (1 - upper)
        tails[2, rows] += mass * upper
        count[rows] += stride[rows]
        rows = rows[(k < mean) | (mass > 1e-10 * tails[2, rows])]
    return TailProbabilities(*tails)
