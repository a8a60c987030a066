"""The row loss of each link, with its derivatives and curvature decay rates.

A row of level k has an upper margin a = threshold[k] - eta and a lower one -b, where
b = threshold[k - 1] - eta. Its loss -ln P, with P = F(a) - F(b), is convex. The slopes in the two
margins are -A and -B, where A = f(a) / P and B = f(b) / P. With the gap d = a - b, the Hessian is

    H = h_a da^2 + h_b db^2 + A B dd^2,    h_a = A e_a,  h_b = B e_b,

where e_a = psi(a) - mu and e_b = mu - psi(b) for psi = -f'/f, whose mean over (b, a) is mu = B - A.
A margin is *open* if it is infinite, as at the first and last levels.

**Curvature bound.** `search.smooth.certificate` moves the row's slopes along g + t H Delta. It
requires the conjugate's curvature on that line to be at most Delta' H Delta / (1 - t s), where s is
the scaled step. That holds if the Hessian at those slopes is at least (1 - t s) H. Here

    s = max(c_a |Delta a|, c_b |Delta b|) + c_d |Delta d|.

*Logit.* P = F(a) (1 - F(b)) (1 - exp(-d)), so the loss is a sum of three functions of one variable,
each with a GLM row's decay rate. Two are binary logits, with c = max(F, 1 - F). The third has
slope -r and curvature r (1 + r), where r = 1 / (exp(d) - 1), so its tangent gives c_d = 1 + 2r.

*Cloglog.* The loss is exp(b) + L(x), where x = a + ln(1 - exp(-d)) and L is a binary cloglog's
loss for a success, with slope -rho, curvature rho e_a and decay rate max(1, e_a). So c_b = 1. On
the line, rho changes by a fraction of at most t u, with u = e_a |Delta x|, and Delta x = Delta a +
r Delta d. The gap enters as rho times the logit's third function. The conjugate of that is a
perspective, whose curvature grows by at most 1 / (m^2 (m - t (1 + 2r) |Delta d|)), where
m >= 1 - t u. Hence c_a = max(1, 3 e_a) and c_d = c_a r + 1 + 2r, or max(1, e_a) and 0 if b is open.

*Probit.* Along the line, A and B change by fractions of at most t u, where u is the larger of
|e_a Delta a + B Delta d| and |e_b Delta b - A Delta d|. Let v be the variance of the normal on
(b, a), and D = e_a e_b + A e_a + B e_b = 1 + e_a e_b - v. Differentiating gives

    d ln h_a = (1 - p) d ln A - q d ln B,
    p = (v (e_b + A) + B e_b^2) / (D e_a),    q = B (e_a e_b - v) / (D e_a).

A variance on an interval has v <= e_a e_b, so D >= 1 and 0 <= q <= 1; a log-concave one also has
v <= e_a^2. Then p + q <= 1 + B e_b d / (D e_a) <= 3: if B <= A, the density is at least B
throughout and so B d^2 <= 2 e_a, and otherwise d <= 2 e_a. Therefore |1 - p| + q <= 2, and h_a
stays above (1 - t u)^2 of itself. So does h_b by symmetry, and so does A B. Hence c_a = 2 e_a,
c_b = 2 e_b and c_d = 2 max(A, B). If b is open, then q = 0 and p <= 1, so c_a = e_a.

**Separation.** A separated margin is set to infinity. That lowers the loss everywhere and leaves a
row of the same form, so the bounds remain valid.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from cmcformula.kernels.decorators import (
    entry_point,
    inline,
    kernel,
    register_loop_form,
    vectorise_entries,
)
from cmcformula.kernels.elementary import clip, exp, log, maximum, where
from cmcformula.kernels.structs import Indices, Matrix, Struct, Vector
from cmcformula.likelihoods.categorical.kernels import INFINITE_MARGIN

UPPER, LOWER, GAP = range(3)
_TINY = 1e-300
_SQRT_TWO_PI = math.sqrt(math.tau)
# Above this argument, Mills' ratio is computed from its asymptotic series.
_ASYMPTOTIC_THRESHOLD = 30.0


class MarginState(Struct):
    """Each row's margins and weighted derivatives. Matrix rows are UPPER, LOWER and GAP."""

    weight: Vector
    margin: Matrix
    loss: Vector
    negative_gradient: Matrix  # A = f(a) / P and B = f(b) / P
    curvature: Matrix
    decay_rate: Matrix
    workspace: Matrix


@inline
def _compute_exp_decay(x: Any) -> Any:
    """Return exp(-x) for x >= 0, flushed to 0 for x >= 700."""
    return where(x < 700.0, exp(-clip(x, 0.0, 700.0)), 0.0)


@inline
def _compute_exp_complement(x: Any, decay: Any) -> Any:
    """Return 1 - exp(-x) without cancellation, given `decay` = exp(-x)."""
    series = x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5 * (1 - x / 6)))))
    return maximum(where(x < 0.01, series, 1.0 - decay), _TINY)


@inline
def _is_infinite(margin: Any) -> Any:
    return margin > 0.5 * INFINITE_MARGIN


@kernel
def _get_arrays(state: MarginState) -> Any:
    margin, slope, h, c = state.margin, state.negative_gradient, state.curvature, state.decay_rate
    outputs = state.loss, slope[0], slope[1], h[0], h[1], h[2], c[0], c[1], c[2]
    return state.weight, margin[0], margin[1], state.workspace[0], state.workspace[1], outputs


@inline
def _store_row(i: Any, arrays: Any, loss: Any, slopes: Any, curvatures: Any, rates: Any) -> None:
    w, upper, lower, out = arrays[0][i], arrays[1][i], arrays[2][i], arrays[5]
    out[0][i] = where(upper + lower > 0, w * loss, math.inf)
    out[1][i], out[2][i] = w * slopes[0], w * slopes[1]
    out[3][i], out[4][i] = w * curvatures[0], w * curvatures[1]
    out[5][i] = w * slopes[0] * slopes[1]
    out[6][i] = where(_is_infinite(upper), 0.0, rates[0])
    out[7][i] = where(_is_infinite(lower), 0.0, rates[1])
    out[8][i] = where(_is_infinite(maximum(upper, lower)), 0.0, rates[2])


@vectorise_entries
def _compute_logit_loss(i: Any, arrays: Any) -> None:
    upper, lower = arrays[1][i], arrays[2][i]
    odds_a, odds_b = _compute_exp_decay(abs(upper)), _compute_exp_decay(abs(lower))
    gap_decay = _compute_exp_decay(upper + lower)
    p_max_a, p_max_b = 1.0 / (1.0 + odds_a), 1.0 / (1.0 + odds_b)
    gap_mass = _compute_exp_complement(upper + lower, gap_decay)
    r = gap_decay / gap_mass
    loss = maximum(-upper, 0.0) + maximum(-lower, 0.0) - log(p_max_a * p_max_b * gap_mass)
    tail_a = p_max_a * where(upper > 0, odds_a, 1.0)
    tail_b = p_max_b * where(lower > 0, odds_b, 1.0)
    # The product of the slopes is the gap's curvature, r (1 + r).
    curvatures = odds_a * p_max_a * p_max_a, odds_b * p_max_b * p_max_b
    rates = p_max_a, p_max_b, 1.0 + 2.0 * r
    _store_row(i, arrays, loss, (tail_a + r, tail_b + r), curvatures, rates)


@vectorise_entries
def _compute_cloglog_loss(i: Any, arrays: Any) -> None:
    upper, lower = arrays[1][i], arrays[2][i]
    gap_decay = _compute_exp_decay(upper + lower)
    gap_mass = _compute_exp_complement(upper + lower, gap_decay)
    r, x = gap_decay / gap_mass, upper + log(gap_mass)
    lower_hazard = where(lower < 700.0, exp(clip(-lower, -700.0, 600.0)), 0.0)
    hazard = exp(clip(x, -600.0, 10.0))
    survival = _compute_exp_decay(hazard)
    probability = _compute_exp_complement(hazard, survival)
    rho = hazard * survival / probability
    loss = lower_hazard - log(probability) + maximum(-600.0 - x, 0.0)
    loss = where(lower > -600.0, loss, math.inf)
    half, twelfth = hazard / 2, hazard * hazard / 12
    e_a = where(hazard < 1e-4, half + twelfth, hazard + rho - 1.0)
    e_b = where(hazard < 1e-4, half - twelfth, 1.0 - rho)
    slope_a, slope_b = rho * (1.0 + r), lower_hazard + rho * r
    c_a = maximum(where(_is_infinite(lower), e_a, 3.0 * e_a), 1.0)
    rates = c_a, 1.0, (c_a + 2.0) * r + 1.0
    _store_row(i, arrays, loss, (slope_a, slope_b), (slope_a * e_a, slope_b * e_b), rates)


def _compute_normal_tail(margin: Vector, out: Vector) -> None:
    out[:] = special.ndtr(-np.minimum(np.abs(margin), _ASYMPTOTIC_THRESHOLD))


@register_loop_form(_compute_normal_tail)
def _compute_normal_tail_by_row(margin: Vector, out: Vector) -> None:
    for i in range(len(margin)):
        z = abs(margin[i])
        out[i] = 0.5 * math.erfc(z * math.sqrt(0.5)) if z < _ASYMPTOTIC_THRESHOLD else 0.0


@inline
def _compute_mills_ratio(z: Any, tail: Any, density: Any) -> Any:
    """Return the normal tail probability beyond |z| divided by the density at z."""
    inverse = 1.0 / maximum(abs(z), _ASYMPTOTIC_THRESHOLD)
    x = inverse * inverse
    series = 1 - x * (1 - 3 * x * (1 - 5 * x * (1 - 7 * x * (1 - 9 * x * (1 - 11 * x)))))
    return where(abs(z) < _ASYMPTOTIC_THRESHOLD, tail / maximum(density, _TINY), inverse * series)


@vectorise_entries
def _compute_probit_loss(i: Any, arrays: Any) -> None:
    upper, lower, tail_a, tail_b = arrays[1][i], arrays[2][i], arrays[3][i], arrays[4][i]
    # By symmetry the interval is (u, v), with v >= |u|.
    flipped = upper < lower
    u, v = -where(flipped, upper, lower), where(flipped, lower, upper)
    log_ratio = 0.5 * (v - u) * (v + u)
    density, ratio = _compute_exp_decay(0.5 * u * u) / _SQRT_TWO_PI, _compute_exp_decay(log_ratio)
    mills_u = _compute_mills_ratio(u, where(flipped, tail_a, tail_b), density)
    mills_v = ratio * _compute_mills_ratio(v, where(flipped, tail_b, tail_a), density * ratio)
    # If u > 0, the probability is divided by the density at u, which prevents underflow.
    probability = where(u > 0, mills_u - mills_v, 1.0 - density * (mills_u + mills_v))
    probability = maximum(probability, _TINY)
    loss = where(u > 0, 0.5 * u * u + math.log(_SQRT_TWO_PI), 0.0) - log(probability)
    slope_u = where(u > 0, 1.0, density) / probability
    slope_v, mean = slope_u * ratio, slope_u * _compute_exp_complement(log_ratio, ratio)
    e_u, e_v = maximum(mean - u, 0.0), maximum(v - mean, 0.0)
    slope_a, slope_b = where(flipped, slope_u, slope_v), where(flipped, slope_v, slope_u)
    e_a, e_b = where(flipped, e_u, e_v), where(flipped, e_v, e_u)
    factor = where(_is_infinite(v), 1.0, 2.0)
    rates = factor * e_a, factor * e_b, 2.0 * slope_u
    _store_row(i, arrays, loss, (slope_a, slope_b), (slope_a * e_a, slope_b * e_b), rates)


@entry_point
def evaluate_logit(state: MarginState) -> None:
    _compute_logit_loss(_get_arrays(state))


@entry_point
def evaluate_cloglog(state: MarginState) -> None:
    _compute_cloglog_loss(_get_arrays(state))


@entry_point
def evaluate_probit(state: MarginState) -> None:
    # erfc runs in separate loops, because it would prevent vectorisation of the main loop.
    for side in (UPPER, LOWER):
        _compute_normal_tail(state.margin[side], state.workspace[side])
    _compute_probit_loss(_get_arrays(state))


def allocate_margin_state(weight: Vector) -> MarginState:
    n = len(weight)
    (margin, slope), (curvature, decay_rate, workspace) = np.zeros((2, 2, n)), np.zeros((3, 3, n))
    return MarginState(weight, margin, np.zeros(n), slope, curvature, decay_rate, workspace)


def compute_margins(thresholds: Vector, codes: Indices, eta: Vector) -> Matrix:
    """Return the upper and lower margins of rows whose levels are `codes`."""
    bounds = np.r_[-INFINITE_MARGIN, thresholds, INFINITE_MARGIN]
    return np.array([bounds[codes + 1] - eta, eta - bounds[codes]])


# Each link's kernel, and its quantile function.
LINKS: frozendict[str, Any] = frozendict(
    logit=(evaluate_logit, special.logit),
    probit=(evaluate_probit, special.ndtri),
    cloglog=(evaluate_cloglog, lambda p: np.log(-np.log1p(-p))),
)
