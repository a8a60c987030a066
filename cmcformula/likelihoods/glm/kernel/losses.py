"""The search's entry points to the row losses of `families.losses`.

Each weights the rows, and replaces the loss by its second-order expansion beyond a limit on eta,
so that no value overflows. Links with a bounded domain also get a logarithmic barrier.
"""

import math
from typing import Annotated, Any

import numpy as np
from scipy import special

from cmcformula.kernels.decorators import (
    Function,
    entry_point,
    inline,
    kernel,
    register_loop_form,
    vectorise_rows,
)
from cmcformula.kernels.elementary import clip, exp, log, maximum, where
from cmcformula.kernels.structs import ArrayType, Struct, Vector
from cmcformula.likelihoods.glm.families import losses
from cmcformula.search.smooth.point import REQUEST

_MAX_ETA, _MAX_PROBIT_ETA = 230.0, 35.0


class FamilyConstants(Struct):
    """The constants of a family and its link."""

    is_binomial: bool
    power: float  # the variance function is mu ** power
    link_power: float  # mu = eta ** link_power, or 0 for the log link
    min_eta: float  # the linear predictor's domain is (min_eta, max_eta)
    max_eta: float
    boundary_decay: float  # the decay rate c times the distance to the domain boundary
    typical_eta: float
    typical_loss: float  # the unweighted loss of a typical row


class GlmRowState(Struct):
    """The observations, and each row's values at its linear predictor."""

    constants: FamilyConstants
    theta: Vector  # of length 1: the negative binomial's shape parameter
    request: Annotated[Any, ArrayType(REQUEST, 0)]
    y: Vector
    saturated_term: Vector  # ln y (0 where y is), or for the binomial the saturated loglik
    weight: Vector
    eta: Vector
    loss: Vector
    slope: Vector
    curvature: Vector
    decay_rate: Vector
    workspace: Vector


@kernel
def _get_inputs(rows: GlmRowState) -> Any:
    return rows.y, rows.saturated_term, rows.weight, rows.eta


@kernel
def _get_outputs(rows: GlmRowState) -> Any:
    return rows.loss, rows.slope, rows.curvature, rows.decay_rate


@inline
def _extrapolate_loss(w: Any, distance: Any, values: Any) -> Any:
    """Weight a formula's `values`, and extrapolate the loss quadratically by `distance` in eta."""
    loss, g, h, c = values
    return w * (loss + distance * (g + 0.5 * h * distance)), w * (g + h * distance), w * h, c


@vectorise_rows
def _compute_logit_rows(y: Any, saturated: Any, w: Any, eta: Any, constants: Any) -> Any:
    # The lower limit on the odds keeps the curvature positive.
    loss, g, h, c = losses.compute_logit_loss(y, saturated, eta, exp(maximum(-abs(eta), -700.0)))
    return w * loss, w * g, w * h, c


def _compute_normal_tail(eta: Vector, out: Vector) -> None:
    out[:] = special.ndtr(-np.minimum(np.abs(eta), _MAX_PROBIT_ETA))


@register_loop_form(_compute_normal_tail)
def _compute_normal_tail_by_row(eta: Vector, out: Vector) -> None:
    for i in range(len(eta)):
        out[i] = 0.5 * math.erfc(min(abs(eta[i]), _MAX_PROBIT_ETA) * math.sqrt(0.5))


@vectorise_rows
def _compute_probit_rows(y: Any, saturated: Any, w: Any, eta: Any, tail: Any, _: Any) -> Any:
    clipped = clip(eta, -_MAX_PROBIT_ETA, _MAX_PROBIT_ETA)
    z = abs(clipped)
    tail_hazard = exp(-0.5 * z * z) * (1.0 / (losses.SQRT_TWO_PI * tail))
    values = losses.compute_probit_loss(y, saturated, clipped, tail, tail_hazard)
    return _extrapolate_loss(w, eta - clipped, values)


@vectorise_rows
def _compute_cloglog_rows(y: Any, saturated: Any, w: Any, eta: Any, constants: Any) -> Any:
    clipped = clip(eta, -_MAX_ETA, _MAX_ETA)
    return _extrapolate_loss(w, eta - clipped, losses.compute_cloglog_loss(y, saturated, clipped))


@vectorise_rows
def _compute_poisson_rows(y: Any, log_y: Any, w: Any, eta: Any, constants: Any) -> Any:
    clipped = clip(eta, -_MAX_ETA, _MAX_ETA)
    # The search needs only absolute accuracy, so it omits the costly refinement of mu - y.
    mu = exp(clipped)
    values = losses.assemble_poisson_loss(y, mu, mu - y, clipped - log_y)
    return _extrapolate_loss(w, eta - clipped, values)


@vectorise_rows
def _compute_gamma_rows(y: Any, log_y: Any, w: Any, eta: Any, constants: Any) -> Any:
    clipped = clip(eta, -_MAX_ETA, _MAX_ETA)
    return _extrapolate_loss(w, eta - clipped, losses.compute_gamma_loss(y, log_y, clipped, 2.0))


@vectorise_rows
def _compute_tweedie_rows(y: Any, log_y: Any, w: Any, eta: Any, power: float) -> Any:
    # The loss at y = 0 decays as exp((2 - power) eta), so its lower limit is scaled.
    clipped = clip(eta, where(y > 0, -_MAX_ETA, -_MAX_ETA / (2.0 - power)), _MAX_ETA)
    values = losses.compute_tweedie_loss(y, log_y, clipped, power)
    return _extrapolate_loss(w, eta - clipped, values)


@vectorise_rows
def _compute_negbin_rows(y: Any, log_y: Any, w: Any, eta: Any, theta: float) -> Any:
    clipped = clip(eta, -_MAX_ETA, _MAX_ETA)
    mu = exp(clipped)
    values = losses.assemble_negbin_loss(y, mu, mu - y, clipped - log_y, theta)
    return _extrapolate_loss(w, eta - clipped, values)


def _make_bounded_rows(formula: Function) -> Function:
    """Return the row kernel of a `formula` in log(mu), under a link with a bounded domain."""

    def compute_bounded_rows(y: Any, saturated: Any, w: Any, eta: Any, constants: Any) -> Any:
        family, strength = constants
        gap, exponent = max(1e-3 * strength, 1e-14) * family.typical_eta, family.link_power
        clipped = clip(eta, family.min_eta + gap, family.max_eta - gap)
        log_mu = exponent * log(clipped) if exponent else maximum(clipped, -_MAX_ETA)
        loss, g, h, _ = formula(y, saturated, log_mu, family.power)
        if exponent:
            g, h = losses.apply_power_link(g, h, clipped, exponent)
        below, above = 1 / (clipped - family.min_eta), 1 / (family.max_eta - clipped)
        h, c = maximum(h, 0.0), family.boundary_decay * maximum(below, above) + (exponent == 0)
        barrier = strength * family.typical_loss
        if barrier == 0:
            return _extrapolate_loss(w, 0.0, (where(eta == clipped, loss, math.inf), g, h, c))
        # With one boundary, a linear term keeps -ln(distance) bounded below on separated rows.
        sign = int(family.max_eta == math.inf) - int(family.min_eta == -math.inf)
        slope = sign / family.typical_eta
        inverse_gaps = where(below > 0, below, 1.0) * where(above > 0, above, 1.0)
        loss = loss + barrier * (log(inverse_gaps) + slope * clipped)
        g = g + barrier * (above - below + slope)
        h = h + barrier * (above * above + below * below)
        return _extrapolate_loss(w, eta - clipped, (loss, g, h, c))

    compute_bounded_rows.__name__ = f"bounded_{formula.__name__}"
    return vectorise_rows(compute_bounded_rows)


_compute_bounded_binomial_rows = _make_bounded_rows(losses.compute_log_binomial_loss)
_compute_bounded_poisson_rows = _make_bounded_rows(losses.compute_poisson_loss)
_compute_bounded_gamma_rows = _make_bounded_rows(losses.compute_gamma_loss)
_compute_bounded_tweedie_rows = _make_bounded_rows(losses.compute_tweedie_loss)


@entry_point
def evaluate_logit(rows: GlmRowState) -> None:
    _compute_logit_rows(_get_inputs(rows), rows.constants, _get_outputs(rows))


@entry_point
def evaluate_probit(rows: GlmRowState) -> None:
    # erfc has a separate loop, because it would prevent vectorisation of the main loop.
    _compute_normal_tail(rows.eta, rows.workspace)
    inputs = rows.y, rows.saturated_term, rows.weight, rows.eta, rows.workspace
    _compute_probit_rows(inputs, rows.constants, _get_outputs(rows))


@entry_point
def evaluate_cloglog(rows: GlmRowState) -> None:
    _compute_cloglog_rows(_get_inputs(rows), rows.constants, _get_outputs(rows))


@entry_point
def evaluate_poisson_log(rows: GlmRowState) -> None:
    _compute_poisson_rows(_get_inputs(rows), rows.constants, _get_outputs(rows))


@entry_point
def evaluate_power_log(rows: GlmRowState) -> None:
    if rows.constants.power == 2:
        _compute_gamma_rows(_get_inputs(rows), rows.constants, _get_outputs(rows))
    else:
        _compute_tweedie_rows(_get_inputs(rows), rows.constants.power, _get_outputs(rows))


@entry_point
def evaluate_negbin_log(rows: GlmRowState) -> None:
    _compute_negbin_rows(_get_inputs(rows), rows.theta[0], _get_outputs(rows))


@entry_point
def evaluate_bounded_link(rows: GlmRowState) -> None:
    # A branch inside a vectorised loop would evaluate every formula.
    inputs, outputs, family = _get_inputs(rows), _get_outputs(rows), rows.constants
    constants = family, rows.request["barrier"]
    if family.is_binomial:
        _compute_bounded_binomial_rows(inputs, constants, outputs)
    elif family.power == 1:
        _compute_bounded_poisson_rows(inputs, constants, outputs)
    elif family.power == 2:
        _compute_bounded_gamma_rows(inputs, constants, outputs)
    else:
        _compute_bounded_tweedie_rows(inputs, constants, outputs)
