"""Each GLM's row loss (half the unit deviance), as formulas that run in numpy and compiled.

A formula returns the loss, its first and second derivatives g and h, and a curvature decay rate c:
as the argument changes and the first derivative becomes u, the second stays above h - c |u - g|.
That is all the search needs to turn a Wald cost into a bound on the deviance (see `search.smooth`).
As a function of u, the second derivative is either convex, and its tangent gives c, or concave, and
the chord to the end of the range of u does.

`saturated` is the binomial's saturated log-likelihood, and `log_y` is 0 where y is. In numpy, the
formulas keep their relative accuracy for any count, and for means arbitrarily close to 0 or 1.
`residual` is ln(mu / y); where y is 0, it is any value for which `refine_expm1` keeps its estimate.
The `assemble_*` formulas take `error` = mu - y, whose absolute rounding error enters the loss.
The formulas in `log_mu` share a signature, whose last parameter is theta or the variance power.
"""

import math
from typing import Any

import numpy as np

from cmcformula.kernels.decorators import inline
from cmcformula.kernels.elementary import (
    log,
    log1p,
    maximum,
    minimum,
    refine_expm1,
    refine_log1p,
    saturating_exp,
    saturating_expm1,
    where,
)

SQRT_TWO_PI = math.sqrt(math.tau)


@inline
def _reflect_response(y: Any, eta: Any) -> Any:
    """Return the sign of `eta`, and the proportion of trials with the less probable outcome."""
    sign = np.copysign(1.0, eta)
    return sign, (0.5 + 0.5 * sign) - sign * y


@inline
def _compute_log(x: Any, x_minus_one: Any) -> Any:
    """Return ln x. `x_minus_one` corrects the rounding error of an `x` near 1."""
    return log(x) + where(x < 2, x_minus_one - (x - 1.0), 0.0)


@inline
def _compute_count_mean(y: Any, log_y: Any, log_mu: Any) -> Any:
    """Return mu, mu - y without cancellation, and `residual`."""
    mu, residual = saturating_exp(log_mu), where(y > 0, log_mu - log_y, 1.0)
    return mu, refine_expm1(y, residual, mu - y), residual


@inline
def compute_logit_loss(y: Any, saturated: Any, eta: Any, odds: Any) -> Any:
    """Return the logit loss, its two derivatives and its decay rate. `odds` is exp(-|eta|)."""
    (sign, y_tail), z = _reflect_response(y, eta), abs(eta)
    p_max = 1.0 / (1.0 + odds)
    p_min = odds * p_max
    return log1p(odds) + y_tail * z + saturated, sign * (y_tail - p_min), p_min * p_max, p_max


@inline
def compute_probit_loss(y: Any, saturated: Any, eta: Any, tail: Any, tail_hazard: Any) -> Any:
    """`tail` is the normal probability beyond |eta|, and `tail_hazard` is density / `tail`."""
    (sign, y_tail), z = _reflect_response(y, eta), abs(eta)
    odds, y_body = tail / (1.0 - tail), 1.0 - y_tail
    body_hazard = odds * tail_hazard
    loss = y_tail * log(SQRT_TWO_PI * tail_hazard) + 0.5 * y_tail * z * z + y_body * log1p(odds)
    tail_slope, body_slope = y_tail * tail_hazard, y_body * body_hazard
    tail_rate, body_rate = tail_hazard - z, body_hazard + z
    h = tail_slope * tail_rate + body_slope * body_rate
    c = where(y_tail < 1, body_rate, tail_rate)
    return loss + saturated, sign * (tail_slope - body_slope), h, c


@inline
def compute_cloglog_loss(y: Any, saturated: Any, eta: Any) -> Any:
    hazard = saturating_exp(minimum(eta, 300.0))
    survival, mu = saturating_exp(-hazard), -saturating_expm1(-hazard)
    log_mu = where(eta < -40, eta, _compute_log(mu, -survival))
    slope = where(eta < -40, 1.0, hazard * survival / mu)
    rate = where(hazard < 1e-6, 0.5 * hazard, hazard + slope - 1.0)
    failure, c = (1.0 - y) * hazard, where(y > 0, minimum(maximum(rate, 1.0), 700.0), 1.0)
    return failure - y * log_mu + saturated, failure - y * slope, failure + y * slope * rate, c


@inline
def compute_log_binomial_loss(y: Any, saturated: Any, log_mu: Any, _: float = 0.0) -> Any:
    """c omits the term that depends on the distance to the boundary at `log_mu` = 0."""
    mu, complement = saturating_exp(log_mu), 0.0 - saturating_expm1(log_mu)
    failure = where(y < 1, (1.0 - y) * _compute_log(complement, -mu), 0.0)
    odds = mu / complement
    loss = saturated - where(y > 0, y * log_mu, 0.0) - failure
    return loss, (1.0 - y) * odds - y, (1.0 - y) * odds * (1.0 + odds), 1.0


@inline
def compute_poisson_loss(y: Any, log_y: Any, log_mu: Any, _: float = 0.0) -> Any:
    mu, error, residual = _compute_count_mean(y, log_y, log_mu)
    return assemble_poisson_loss(y, mu, error, residual)


@inline
def assemble_poisson_loss(y: Any, mu: Any, error: Any, residual: Any) -> Any:
    return error - y * residual, error, mu, 1.0


@inline
def compute_gamma_loss(y: Any, log_y: Any, log_mu: Any, _: float = 0.0) -> Any:
    log_ratio = log_y - log_mu
    ratio = saturating_exp(log_ratio)
    return saturating_expm1(log_ratio) - log_ratio, 1.0 - ratio, ratio, 1.0


@inline
def compute_tweedie_loss(y: Any, log_y: Any, log_mu: Any, power: float) -> Any:
    """The variance is mu^power, for a `power` other than 1 or 2. c holds for 1 < power < 2."""
    # The loss is a sum of two exponentials in log_mu, which are equal where mu = y.
    a, b = 2.0 - power, 1.0 - power
    residual = where(y > 0, log_mu - log_y, 1 / min(abs(a), abs(b)))
    expected, saturated = saturating_exp(a * log_mu), (y > 0) * saturating_exp(a * log_y)
    observed = y * saturating_exp(where(y == 0, 0.0, b * log_mu))
    first = refine_expm1(saturated, a * residual, expected - saturated)
    second = refine_expm1(saturated, b * residual, observed - saturated)
    loss = first * (1 / a) - second * (1 / b)
    return loss, expected - observed, a * expected - b * observed, max(a, -b)


@inline
def compute_negbin_loss(y: Any, log_y: Any, log_mu: Any, theta: float) -> Any:
    mu, error, residual = _compute_count_mean(y, log_y, log_mu)
    return assemble_negbin_loss(y, mu, error, residual, theta)


@inline
def assemble_negbin_loss(y: Any, mu: Any, error: Any, residual: Any, theta: float) -> Any:
    total, inverse = y + theta, 1.0 / (mu + theta)
    excess, ratio = error * (1.0 / total), (mu + theta) * (1.0 / total)
    growth = _compute_log(ratio, excess)
    # growth - residual cancels if y is much greater than theta.
    loss = theta * growth + y * refine_log1p(-theta * excess / mu, growth - residual)
    p, q = theta * inverse, mu * inverse
    return loss, error * p, total * p * q, maximum(p, q)


@inline
def apply_power_link(g: Any, h: Any, eta: Any, exponent: float) -> Any:
    """Convert derivatives in log(mu) to derivatives in `eta`, where mu = eta^exponent."""
    inverse = 1.0 / eta
    return exponent * inverse * g, exponent * inverse * (exponent * h - g) * inverse
