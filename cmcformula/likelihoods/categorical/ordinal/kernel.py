"""Evaluate the requests of `search.smooth.point` for an ordinal model; `links` derives the bounds.

Rows are sorted by level. Each threshold is a constant, plus a parameter for the last `n_extra`
thresholds. The search fixes the first threshold, because its models have an intercept.
"""

from typing import Any

import numpy as np

from cmcformula.kernels.decorators import entry_point, kernel, vectorise_entries
from cmcformula.kernels.dense import (
    add_multiple,
    copy,
    dot,
    fill,
    find_max_product,
    scale,
    sum_values,
)
from cmcformula.kernels.elementary import maximum, where
from cmcformula.kernels.routine import Routine, run_routine
from cmcformula.kernels.structs import Indices, Matrix, Vector
from cmcformula.likelihoods.categorical import kernels
from cmcformula.likelihoods.categorical.kernels import (
    INFINITE_MARGIN,
    CategoricalKernelState,
    get_level_rows,
)
from cmcformula.likelihoods.categorical.ordinal.links import GAP, LOWER, UPPER, MarginState
from cmcformula.search.smooth.downweighting import choose_leverage_cap, downweight_rows
from cmcformula.search.smooth.point import EVALUATE, SCALED_STEP


class OrdinalKernelState(CategoricalKernelState):
    margins: MarginState
    link: Routine  # evaluates `margins`
    threshold_index: Indices  # each threshold's parameter index in `point`; -1 if it is fixed


@entry_point
def evaluate_request(state: OrdinalKernelState) -> None:
    request = state.point.request
    if request["has_new_columns"]:
        kernels.select_columns(state)
    if request["operation"] == EVALUATE:
        _evaluate_loss(state)
    elif request["operation"] == SCALED_STEP:
        _find_max_scaled_step(state)
    else:
        _find_leverage(state)


@kernel
def _find_margins(state: OrdinalKernelState, coef: Vector, out: Matrix) -> None:
    """Write the contribution of `coef` to each row's margins to `out`."""
    upper, lower, eta = out[UPPER], out[LOWER], state.row_buffers[0]
    fill(upper, 0.0)
    fill(lower, 0.0)
    for k, index in enumerate(state.threshold_index):
        if index >= 0:
            fill(upper[get_level_rows(state, k)], coef[index])
            fill(lower[get_level_rows(state, k + 1)], -coef[index])
    fill(eta, 0.0)
    kernels.add_predictor(state, coef, 0, eta)
    add_multiple(eta, -1.0, upper)
    add_multiple(eta, 1.0, lower)


@vectorise_entries
def _mark_separated(i: Any, arrays: Any) -> None:
    margin, slope, curvature, separated, tolerance = arrays
    is_negligible = (
        (slope[i] < tolerance) & (curvature[i] < tolerance) & (margin[i] < 0.5 * INFINITE_MARGIN)
    )
    separated[i] = where(is_negligible, 1.0, 0.0)
    margin[i] = where(is_negligible, INFINITE_MARGIN, margin[i])


@kernel
def _evaluate_loss(state: OrdinalKernelState) -> None:
    point, request, margins = state.point, state.point.request, state.margins
    slopes, buffer = state.negative_gradient, state.row_buffers[0]
    _find_margins(state, point.coef, margins.margin)
    for side in (UPPER, LOWER):
        add_multiple(state.shift[side], 1.0, margins.margin[side])
    run_routine(state.link)
    request["loss"], separated = 2 * sum_values(margins.loss), 0.0
    request["work_units"] += 12 * len(buffer)
    if not request["loss"] < np.inf:
        return
    for side in (UPPER, LOWER):
        margin, tolerance = margins.margin[side], request["separation_tol"]
        _mark_separated((margin, slopes[side], margins.curvature[side], buffer, tolerance))
        separated += sum_values(buffer)
    request["separated_loss"], request["is_separated"] = 0.0, separated > 0
    if separated:
        run_routine(state.link)
        request["separated_loss"] = max(request["loss"] - 2 * sum_values(margins.loss), 0.0)
    copy(slopes[UPPER], buffer)
    add_multiple(slopes[LOWER], -1.0, buffer)
    kernels.write_gradient(state, buffer, 0, point.gradient)
    for k, index in enumerate(state.threshold_index):
        if index >= 0:
            below = slopes[UPPER][get_level_rows(state, k)]
            above = slopes[LOWER][get_level_rows(state, k + 1)]
            point.gradient[index] = sum_values(above) - sum_values(below)
    if request["needs_hessian"]:
        _write_hessian(state)


@kernel
def _write_hessian(state: OrdinalKernelState) -> None:
    hessian, h, buffer = state.point.hessian, state.margins.curvature, state.row_buffers[0]
    copy(h[UPPER], buffer)
    add_multiple(h[LOWER], 1.0, buffer)
    kernels.write_hessian_block(state, buffer, 0, 0)
    count = state.point.request["count"]
    for k, index in enumerate(state.threshold_index):
        if index < 0:
            continue
        fill(buffer, 0.0)
        for side in (UPPER, LOWER):
            rows = get_level_rows(state, k + side)
            scale(h[side][rows], -1.0, buffer[rows])
        fill(hessian[index, :count], 0.0)
        kernels.write_gradient(state, buffer, 0, hessian[index])
        copy(hessian[index, state.n_extra : count], hessian[state.n_extra : count, index])
        below = sum_values(h[GAP][get_level_rows(state, k)])
        above = sum_values(h[GAP][get_level_rows(state, k + 1)])
        hessian[index, index] = -sum_values(buffer) + below + above
        if k > 0 and state.threshold_index[k - 1] >= 0:
            previous = state.threshold_index[k - 1]
            hessian[index, previous] = hessian[previous, index] = -below


@vectorise_entries
def _compute_scaled_step(i: Any, arrays: Any) -> None:
    out, upper, lower, c_a, c_b, c_d = arrays
    margin_step = maximum(c_a[i] * abs(upper[i]), c_b[i] * abs(lower[i]))
    out[i] = margin_step + c_d[i] * abs(upper[i] + lower[i])


@kernel
def _find_max_scaled_step(state: OrdinalKernelState) -> None:
    steps, c, scaled_step = state.margins.workspace, state.margins.decay_rate, state.row_buffers[0]
    _find_margins(state, state.point.step, steps)
    _compute_scaled_step((scaled_step, steps[UPPER], steps[LOWER], c[UPPER], c[LOWER], c[GAP]))
    state.point.request["max_norm"] = find_max_product(scaled_step, scaled_step) ** 0.5


@vectorise_entries
def _compute_margin_variance(i: Any, arrays: Any) -> None:
    out, eta_var, covariance, threshold_var = arrays
    out[i] = maximum(eta_var[i] - 2 * covariance[i] + threshold_var, 0.0)


@vectorise_entries
def _compute_row_leverage(i: Any, arrays: Any) -> None:
    out, upper, lower, gap, c_a, c_b, c_d = arrays
    margin_leverage = maximum(c_a[i] * c_a[i] * upper[i], c_b[i] * c_b[i] * lower[i])
    out[i] = (np.sqrt(margin_leverage) + c_d[i] * gap[i]) ** 2


@kernel
def _find_variances(state: OrdinalKernelState) -> None:
    """Write the margins' variances and the gap's standard error to `margins.workspace`."""
    vcov, out = state.point.covariance, state.margins.workspace
    eta_var, covariance = state.row_buffers[0], state.row_buffers[1]
    kernels.compute_covariances(state, 0, 0, eta_var)
    for side in (UPPER, LOWER, GAP):
        fill(out[side], 0.0)
    previous = -1
    for k, index in enumerate(state.threshold_index):
        variance = gap = 0.0
        fill(covariance, 0.0)
        if index >= 0:
            kernels.add_predictor(state, vcov[index], 0, covariance)
            variance = gap = vcov[index, index]
        if previous >= 0:
            gap += vcov[previous, previous] - 2 * vcov[previous, index]
        # The relative term guards against underestimating a narrow gap's error by cancellation.
        fill(out[GAP][get_level_rows(state, k)], (abs(gap) + 1e-15 * variance) ** 0.5)
        for side in (UPPER, LOWER):
            rows = get_level_rows(state, k + side)
            _compute_margin_variance((out[side][rows], eta_var[rows], covariance[rows], variance))
        previous = index


@kernel
def _find_leverage(state: OrdinalKernelState) -> None:
    request, leverage = state.point.request, state.row_buffers[0]
    v, h, c = state.margins.workspace, state.margins.curvature, state.margins.decay_rate
    _find_variances(state)
    _compute_row_leverage((leverage, v[UPPER], v[LOWER], v[GAP], c[UPPER], c[LOWER], c[GAP]))
    request["max_norm"] = find_max_product(leverage, leverage) ** 0.5
    weighted = dot(h[UPPER], leverage) + dot(h[LOWER], leverage)
    total_curvature = sum_values(h[UPPER]) + sum_values(h[LOWER])
    cap = choose_leverage_cap(request["max_norm"], weighted / total_curvature)
    if request["can_downweight"] and cap > 0:
        for side in (UPPER, LOWER, GAP):
            downweight_rows(leverage, cap, h[side], c[side])
        _write_hessian(state)
        request["is_downweighted"] = True
