"""Evaluate the requests of `search.smooth.point` for a multinomial model.

A row's loss is the log-sum-exp of its linear predictors, minus that of its observed level. Its
conjugate is the entropy of the probabilities p. Assign each level a curvature h = w p, with w <= 1,
and let m = h / sum(h). A step Delta changes the probabilities to p + t h (Delta - m'Delta), which
still sum to 1, and along that line the conjugate's curvature is

    sum of h w (Delta - m'Delta)^2 / (1 + t w (Delta - m'Delta)).

So the curvature bound holds with decay rate w for each level of each row, with steps centred at
their mean under m. Downweighting lowers w. An unobserved level of negligible probability is dropped
from the row's sum as separated, which lowers the loss everywhere.

Each column has consecutive parameters, one for each level except the first.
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
    multiply,
    scale,
    sum_values,
)
from cmcformula.kernels.elementary import clip, exp, log, maximum, where
from cmcformula.kernels.structs import Matrix, Vector
from cmcformula.likelihoods.categorical import kernels
from cmcformula.likelihoods.categorical.kernels import (
    CategoricalKernelState,
    get_level_rows,
)
from cmcformula.search.smooth.downweighting import choose_leverage_cap, downweight_rows
from cmcformula.search.smooth.point import CURVATURE, EVALUATE, SCALED_STEP

# The maximum probability of a level that is dropped as separated, at any row weight.
_MAX_DROPPED_PROBABILITY = 1e-3


class MultinomialKernelState(CategoricalKernelState):
    """Matrices have shape (levels, rows), and level k has predictor k - 1.

    `negative_gradient` is each level's weighted probability, and 0 for the observed level.
    """

    weight: Vector
    curvature: Matrix
    mean: Matrix  # m: each level's fraction of the row's total curvature
    decay_rate: Matrix
    first_buffer: Matrix
    second_buffer: Matrix


@entry_point
def evaluate_request(state: MultinomialKernelState) -> None:
    request = state.point.request
    if request["has_new_columns"]:
        kernels.select_columns(state)
    request["work_units"] += 4 * state.shift.size
    if request["operation"] == EVALUATE:
        _evaluate_loss(state)
    elif request["operation"] == SCALED_STEP:
        _find_max_scaled_step(state)
    elif request["operation"] == CURVATURE:
        _write_hessian(state)
    else:
        _find_leverage(state)


@vectorise_entries
def _update_max(i: Any, arrays: Any) -> None:
    max_eta, eta = arrays
    max_eta[i] = maximum(max_eta[i], eta[i])


@vectorise_entries
def _accumulate_odds(i: Any, arrays: Any) -> None:
    odds, eta, max_eta, total = arrays
    deficit = max_eta[i] - eta[i]
    odds[i] = where(deficit < 700.0, exp(-clip(deficit, 0.0, 700.0)), 0.0)
    total[i] += odds[i]


@vectorise_entries
def _compute_row_loss(i: Any, arrays: Any) -> None:
    max_eta, eta, total = arrays
    max_eta[i] = max_eta[i] - eta[i] + log(total[i])


@vectorise_entries
def _drop_separated_level(i: Any, arrays: Any) -> None:
    odds, is_active, total, dropped, w, tolerance = arrays
    is_improbable = odds[i] < _MAX_DROPPED_PROBABILITY * total[i]
    is_negligible = is_improbable & (w[i] * odds[i] < tolerance * total[i])
    dropped[i] += where(is_negligible, odds[i], 0.0)
    is_active[i] = where(is_negligible, 0.0, 1.0)
    odds[i] *= is_active[i]


@vectorise_entries
def _divide_values(i: Any, arrays: Any) -> None:
    out, numerator, denominator = arrays
    out[i] = numerator[i] / denominator[i]


@vectorise_entries
def _add_product(i: Any, arrays: Any) -> None:
    out, a, b = arrays
    out[i] += a[i] * b[i]


@kernel
def _sum_levels(values: Matrix, excluded: int, out: Vector) -> None:
    fill(out, 0.0)
    for k in range(len(values)):
        if k != excluded:
            add_multiple(values[k], 1.0, out)


@kernel
def _find_probabilities(state: MultinomialKernelState) -> None:
    """Compute the loss, its derivatives and decay rates from the predictors in `first_buffer`."""
    request, w, n = state.point.request, state.weight, len(state.weight)
    eta, odds = state.first_buffer, state.second_buffer
    max_eta, total, dropped = state.row_buffers[0], state.row_buffers[1], state.row_buffers[2]
    copy(eta[0], max_eta)
    fill(total, 0.0)
    fill(dropped, 0.0)
    for k in range(1, len(eta)):
        _update_max((max_eta, eta[k]))
    for k in range(len(eta)):
        _accumulate_odds((odds[k], eta[k], max_eta, total))
    n_active = 0.0
    for k in range(len(eta)):
        start, stop = state.level_start[k], state.level_start[k + 1]
        decay_rate = state.decay_rate[k]
        _compute_row_loss((max_eta[start:stop], eta[k, start:stop], total[start:stop]))
        fill(decay_rate[start:stop], 1.0)
        for rows in (slice(0, start), slice(stop, n)):
            tolerance = request["separation_tol"]
            _drop_separated_level(
                (odds[k][rows], decay_rate[rows], total[rows], dropped[rows], w[rows], tolerance)
            )
        n_active += sum_values(decay_rate)
    _sum_levels(odds, -1, total)
    _divide_values((dropped, dropped, total))
    # ln(1 + x) <= x, so `separated_loss` bounds the decrease due to the dropped levels.
    request["loss"], request["separated_loss"] = 2 * dot(w, max_eta), 2 * dot(w, dropped)
    request["is_separated"] = n_active < eta.size
    for k in range(len(eta)):
        _divide_values((state.mean[k], odds[k], total))
        copy(state.mean[k], state.curvature[k])
        multiply(w, state.curvature[k])
        copy(state.curvature[k], state.negative_gradient[k])
        fill(state.negative_gradient[k, get_level_rows(state, k)], 0.0)


@kernel
def _evaluate_loss(state: MultinomialKernelState) -> None:
    point, request = state.point, state.point.request
    slope, other_total = state.row_buffers[0], state.row_buffers[1]
    for k in range(len(state.shift)):
        scale(state.shift[k], -1.0, state.first_buffer[k])
        if k:
            kernels.add_predictor(state, point.coef, k - 1, state.first_buffer[k])
    _find_probabilities(state)
    _sum_levels(state.negative_gradient, -1, other_total)
    for k in range(1, len(state.shift)):
        rows = get_level_rows(state, k)
        copy(state.negative_gradient[k], slope)
        scale(other_total[rows], -1.0, slope[rows])
        kernels.write_gradient(state, slope, k - 1, point.gradient)
    if request["needs_hessian"]:
        _write_hessian(state)


@kernel
def _write_hessian(state: MultinomialKernelState) -> None:
    weights = state.row_buffers[0]
    for k in range(1, len(state.shift)):
        for m in range(1, k + 1):
            # Summing the other levels' probabilities avoids the cancellation in 1 - m.
            if m == k:
                _sum_levels(state.mean, k, weights)
            else:
                scale(state.mean[m], -1.0, weights)
            multiply(state.curvature[k], weights)
            kernels.write_hessian_block(state, weights, k - 1, m - 1)


@kernel
def _find_max_scaled_step(state: MultinomialKernelState) -> None:
    steps, mean, max_step = state.first_buffer, state.row_buffers[0], 0.0
    fill(steps[0], 0.0)
    fill(mean, 0.0)
    for k in range(1, len(steps)):
        fill(steps[k], 0.0)
        kernels.add_predictor(state, state.point.step, k - 1, steps[k])
        _add_product((mean, state.mean[k], steps[k]))
    for k in range(len(steps)):
        add_multiple(mean, -1.0, steps[k])
        max_step = np.maximum(max_step, find_max_product(steps[k], state.decay_rate[k]))
    state.point.request["max_norm"] = max_step


@vectorise_entries
def _compute_row_leverage(i: Any, arrays: Any) -> None:
    variance, mean_cov, mean_var, decay_rate = arrays
    # The relative term guards against underestimation by cancellation.
    centred = abs(variance[i] - 2 * mean_cov[i] + mean_var[i]) + 1e-15 * variance[i]
    variance[i] = decay_rate[i] * decay_rate[i] * centred


@kernel
def _find_leverages(state: MultinomialKernelState) -> None:
    """Write decay_rate^2 times each centred predictor's variance to `first_buffer`."""
    variance, mean_cov = state.first_buffer, state.second_buffer
    pair, mean_var = state.row_buffers[0], state.row_buffers[1]
    fill(variance[0], 0.0)
    fill(mean_cov[0], 0.0)
    for k in range(1, len(variance)):
        fill(mean_cov[k], 0.0)
        for m in range(1, k + 1):
            kernels.compute_covariances(state, k - 1, m - 1, pair)
            _add_product((mean_cov[k], state.mean[m], pair))
            if m < k:
                _add_product((mean_cov[m], state.mean[k], pair))
        copy(pair, variance[k])
    fill(mean_var, 0.0)
    for k in range(1, len(variance)):
        _add_product((mean_var, state.mean[k], mean_cov[k]))
    for k in range(len(variance)):
        _compute_row_leverage((variance[k], mean_cov[k], mean_var, state.decay_rate[k]))


@kernel
def _find_leverage(state: MultinomialKernelState) -> None:
    request, h = state.point.request, state.curvature
    leverage, total = state.first_buffer, state.row_buffers[0]
    _find_leverages(state)
    largest = weighted = 0.0
    for k in range(len(h)):
        largest = np.maximum(largest, find_max_product(leverage[k], leverage[k]) ** 0.5)
        weighted += dot(h[k], leverage[k])
    request["max_norm"] = largest
    cap = choose_leverage_cap(largest, weighted / sum_values(state.weight))
    if request["can_downweight"] and cap > 0:
        for k in range(len(h)):
            downweight_rows(leverage[k], cap, h[k], state.decay_rate[k])
        _sum_levels(h, -1, total)
        for k in range(len(h)):
            _divide_values((state.mean[k], h[k], total))
        _write_hessian(state)
        request["is_downweighted"] = True
