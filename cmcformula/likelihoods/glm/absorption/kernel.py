"""The search's requests for a GLM with level effects, in terms of its other coefficients.

The bounds of `search.smooth.certificate` apply to the whole model, in which the effects are
parameters that no submodel drops. Their block of the Hessian is diagonal. Eliminating it centres
the columns within levels, weighted by the curvatures. So the gradient, the Hessian and each row's
leverage are those of the centred columns, and a Newton step changes a row's eta by its centred
predictor plus its level's step. The effects are solved at every evaluation, so those steps are
negligible; their predicted decrease is added to `separated_loss`. Rows are sorted by level.
"""

import math
from typing import Any

import numpy as np

from cmcformula.kernels.decorators import entry_point, kernel, register_loop_form, vectorise_rows
from cmcformula.kernels.dense import add_multiple, copy, dot, fill, find_max_product, sum_values
from cmcformula.kernels.elementary import where
from cmcformula.kernels.routine import run_routine
from cmcformula.kernels.structs import Indices, Matrix, Struct, Vector
from cmcformula.likelihoods.glm.kernel.derivatives import (
    GlmKernelState,
    compute_leverage,
    record_loss,
)
from cmcformula.search.smooth import products
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.downweighting import choose_leverage_cap, downweight_rows
from cmcformula.search.smooth.point import EVALUATE, SCALED_STEP

# The certificate divides twice the predicted decrease by a fraction that is at least 1e-4.
_DECREASE_PENALTY = 2e4
# The effects have converged below this predicted decrease, which is scaled by _DECREASE_PENALTY.
_DECREASE_TOLERANCE, _MAX_PASSES = 1e-15, 60


class LevelEffectState(Struct):
    """Level l has rows level_start[l]:level_start[l + 1]. Other vectors have an entry per level."""

    level_start: Indices
    start: Vector
    effect: Vector
    slope: Vector
    curvature: Vector
    step: Vector
    low: Vector  # low and high bracket the step to the optimal effect
    high: Vector
    max_step: Vector  # the length that replaces a long Newton step; it grows with each use


class AbsorbedKernelState(Struct):
    model: GlmKernelState
    levels: LevelEffectState
    centred: ColumnView  # shares every array except the dense columns with `model`'s view
    has_infinite_effects: bool  # whether rows were omitted because their level's effect is infinite


@entry_point
def evaluate_request(absorbed: AbsorbedKernelState) -> None:
    model, levels = absorbed.model, absorbed.levels
    point, request, rows = model.point, model.point.request, model.rows
    if request["has_new_columns"]:
        products.select_columns(model.x_view, point.column[: request["count"]])
    if request["operation"] == EVALUATE:
        _evaluate_loss(absorbed)
    elif request["operation"] == SCALED_STEP:
        fill(rows.workspace, 0.0)
        _add_by_level(levels.level_start, levels.step, rows.workspace)
        work_units = products.add_predictor(absorbed.centred, point.step, rows.workspace)
        request["work_units"] += work_units
        request["max_norm"] = find_max_product(rows.workspace, rows.decay_rate)
    else:
        _find_leverage(absorbed)


@kernel
def _evaluate_loss(absorbed: AbsorbedKernelState) -> None:
    model, request, rows = absorbed.model, absorbed.model.point.request, absorbed.model.rows
    copy(model.offset, rows.eta)
    request["work_units"] += products.add_predictor(model.x_view, model.point.coef, rows.eta)
    if not _solve_effects(model, absorbed.levels):
        copy(absorbed.levels.start, absorbed.levels.effect)
        request["loss"] = math.inf
        return
    record_loss(model)
    request["is_separated"] |= absorbed.has_infinite_effects
    _eliminate_effects(absorbed)


@kernel
def _solve_effects(model: GlmKernelState, levels: LevelEffectState) -> bool:
    """Add the optimal effects to the linear predictors, by bracketed Newton iteration."""
    rows = model.rows
    fill(levels.low, -math.inf)
    fill(levels.high, math.inf)
    fill(levels.max_step, 1.0)
    _add_by_level(levels.level_start, levels.effect, rows.eta)
    for _ in range(_MAX_PASSES):
        run_routine(model.row_losses)
        model.point.request["work_units"] += 4 * len(rows.eta)
        if _compute_level_steps(model, levels) < _DECREASE_TOLERANCE:
            return True
        inputs = levels.slope, levels.step, levels.low, levels.high, levels.max_step
        _safeguard_steps(inputs, 0.0, inputs[1:])
        add_multiple(levels.step, 1.0, levels.effect)
        _add_by_level(levels.level_start, levels.step, rows.eta)
    return False


@kernel
def _compute_level_steps(model: GlmKernelState, levels: LevelEffectState) -> float:
    """Compute each level's Newton step at fixed coefficients, and return the predicted decrease."""
    _sum_by_level(levels.level_start, model.rows.slope, levels.slope)
    _sum_by_level(levels.level_start, model.rows.curvature, levels.curvature)
    _compute_newton_steps(levels.slope, levels.curvature, levels.step)
    return -dot(levels.slope, levels.step)


@kernel
def _eliminate_effects(absorbed: AbsorbedKernelState) -> None:
    """Compute the gradient and Hessian of the centred columns at the current row curvatures."""
    model, levels, centred = absorbed.model, absorbed.levels, absorbed.centred
    point, request, rows = model.point, model.point.request, model.rows
    request["separated_loss"] += _DECREASE_PENALTY * _compute_level_steps(model, levels)
    columns = centred.active[: centred.counts["dense"]]
    source, target = model.x_view.columns.dense, centred.columns.dense
    _centre_by_level(levels.level_start, rows.curvature, levels.curvature, columns, source, target)
    work_units = 0.7 * len(columns) * len(rows.eta)
    work_units += products.multiply_transpose(centred, rows.slope, point.gradient)
    work_units += products.compute_gram(centred, rows.curvature, point.hessian)
    request["work_units"] += work_units


@kernel
def _find_leverage(absorbed: AbsorbedKernelState) -> None:
    request, rows = absorbed.model.point.request, absorbed.model.rows
    compute_leverage(absorbed.model, absorbed.centred)
    mean_leverage = dot(rows.curvature, rows.workspace) / sum_values(rows.curvature)
    cap = choose_leverage_cap(request["max_norm"], mean_leverage)
    if request["can_downweight"] and cap > 0:
        downweight_rows(rows.workspace, cap, rows.curvature, rows.decay_rate)
        _eliminate_effects(absorbed)
        request["is_downweighted"] = True


@vectorise_rows
def _safeguard_steps(g: Any, step: Any, low: Any, high: Any, max_step: Any, _: float) -> Any:
    """Update the brackets, and bisect if a step leaves them. Long steps grow geometrically."""
    low, high, is_long = where(g < 0, 0.0, low), where(g > 0, 0.0, high), abs(step) > 0.7
    step = where(is_long, np.copysign(max_step, step), step)
    step = where((step < low) | (step > high), (low + high) / 2, step)
    return step, low - step, high - step, where(is_long, 2.1 * max_step, max_step)


def _compute_newton_steps(slope: Vector, curvature: Vector, out: Vector) -> None:
    out[:] = -slope / np.maximum(curvature, 1e-200)


@register_loop_form(_compute_newton_steps)
def _compute_each_newton_step(slope: Vector, curvature: Vector, out: Vector) -> None:
    for j in range(len(out)):
        out[j] = -slope[j] / max(curvature[j], 1e-200)


def _sum_by_level(starts: Indices, values: Vector, out: Vector) -> None:
    out[:] = np.add.reduceat(values, starts[:-1])


@register_loop_form(_sum_by_level)
def _sum_each_level(starts: Indices, values: Vector, out: Vector) -> None:
    for j in range(len(out)):
        out[j] = sum_values(values[starts[j] : starts[j + 1]])


def _add_by_level(starts: Indices, values: Vector, out: Vector) -> None:
    out += np.repeat(values, np.diff(starts))


@register_loop_form(_add_by_level)
def _add_to_each_level(starts: Indices, values: Vector, out: Vector) -> None:
    for j in range(len(values)):
        level_rows, value = out[starts[j] : starts[j + 1]], values[j]
        for i in range(len(level_rows)):
            level_rows[i] += value


def _centre_by_level(
    starts: Indices, h: Vector, totals: Vector, columns: Indices, source: Matrix, target: Matrix
) -> None:
    """Write rows `columns` of `source`, minus their h-weighted level means, to `target`."""
    values = source[columns, : len(h)]
    means = np.add.reduceat(values * h, starts[:-1], axis=1) / np.maximum(totals, 1e-300)
    target[columns, : len(h)] = values - np.repeat(means, np.diff(starts), axis=1)


@register_loop_form(_centre_by_level)
def _centre_each_level(
    starts: Indices, h: Vector, totals: Vector, columns: Indices, source: Matrix, target: Matrix
) -> None:
    for column in columns:
        for j in range(len(totals)):
            start, stop = starts[j], starts[j + 1]
            values, weights = source[column, start:stop], h[start:stop]
            out, mean = target[column, start:stop], 0.0
            for i in range(len(values)):
                mean += values[i] * weights[i]
            mean /= max(totals[j], 1e-300)
            for i in range(len(values)):
                out[i] = values[i] - mean
