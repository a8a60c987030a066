"""Each distribution's deviance as a function of the linear predictor, for a single fit.

The formulas are in `losses`, except the gaussian and cauchit ones, which the search never compiles.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from cmcformula.likelihoods.glm.families import losses
from cmcformula.likelihoods.glm.families.links import Link
from cmcformula.numerics.linalg import Floats

# The row count per block, small enough that the temporary arrays of `losses` fit in cache.
_BLOCK_ROWS = 4096

# Takes a link and eta. Yields half of each row's unit deviance, then its two derivatives in eta.
type HalfDeviance = Callable[[Link, Floats], Iterator[Floats]]


def iterate_loss_derivatives(
    formula: Callable[..., Any], y: Floats, saturated: Floats, link: Link, eta: Floats
) -> Iterator[Floats]:
    """The `HalfDeviance` of a `formula` in terms of log(mu)."""
    if link.name == "probit" and not saturated.any():
        # For a binary y, each value is computed on demand, because scoring needs only the loss.
        margin = (sign := 2 * y - 1) * eta
        yield -special.log_ndtr(margin)
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-margin * np.sqrt(0.5))
        yield from (-sign * hazard, hazard * (hazard + margin))
        return
    formula = partial(compute_binomial_loss, link) if link.power is None else formula
    argument = np.log(eta) / link.power if link.power else eta
    loss, g, h = np.empty((3, len(eta)))
    for start in range(0, len(eta), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        values = formula(y[rows], saturated[rows], argument[rows])
        loss[rows], g[rows], h[rows] = np.maximum(values[0], 0), values[1], values[2]
    yield loss
    yield from losses.apply_power_link(g, h, eta, 1 / link.power) if link.power else (g, h)


def iterate_gaussian_derivatives(y: Floats, link: Link, eta: Floats) -> Iterator[Floats]:
    """The gaussian `HalfDeviance`. It is not in terms of log(mu), as means can be negative."""
    error = link.linkinv(eta) - y
    yield error**2 / 2
    slope = link.mu_eta(eta)
    yield error * slope
    curvature = np.nan_to_num(slope * (1 / link.power - 1) / eta) if link.power else slope
    yield slope**2 + error * curvature


def compute_saturated_term(y: Floats, is_binomial: bool) -> Floats:
    """Return the saturated loglik if `is_binomial`; otherwise ln(y), or 0 where `y` is 0."""
    if not is_binomial:
        return np.log(np.where(y > 0, y, 1))
    return special.xlog1py(1 - y, -y) - special.entr(y) if (y * (1 - y)).any() else 0 * y


def compute_binomial_loss(link: Link, y: Floats, saturated: Floats, eta: Floats) -> Any:
    """Return the loss and its two derivatives under a link that is not a power of the mean."""
    if link.name == "logit":
        return losses.compute_logit_loss(y, saturated, eta, np.exp(-np.abs(eta)))[:3]
    if link.name == "cloglog":
        return losses.compute_cloglog_loss(y, saturated, eta)[:3]
    if link.name == "probit":
        scaled_tail = 0.5 * special.erfcx(np.abs(eta) * np.sqrt(0.5))
        tail, hazard = scaled_tail * np.exp(-0.5 * eta**2), 1 / losses.SQRT_TWO_PI / scaled_tail
        return losses.compute_probit_loss(y, saturated, eta, tail, hazard)[:3]
    # Cauchit: the probability of a success is angle / pi, and of a failure, complement / pi.
    angle, complement, slope = np.arctan2(1, -eta), np.arctan2(1, eta), 1 / (1 + eta**2)
    loss = saturated - y * np.log(angle / np.pi) - (1 - y) * np.log(complement / np.pi)
    success, failure = slope / angle, slope / complement
    g = (1 - y) * failure - y * success
    return loss, g, y * success**2 + (1 - y) * failure**2 - 2 * eta * slope * g
