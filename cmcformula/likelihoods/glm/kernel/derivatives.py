"""The GLM implementation of the requests that `search.smooth.point` defines."""

from cmcformula.kernels.decorators import entry_point, kernel, register_loop_form
from cmcformula.kernels.dense import copy, fill, find_max_product, multiply, sum_values
from cmcformula.kernels.routine import Routine, run_routine
from cmcformula.kernels.structs import Struct, Vector
from cmcformula.likelihoods.glm.kernel.losses import GlmRowState
from cmcformula.search.smooth import products
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.downweighting import (
    DownweightCache,
    apply_cached_downweights,
    downweight_rows,
    reset_downweights,
    update_downweights,
)
from cmcformula.search.smooth.point import CURVATURE, EVALUATE, SCALED_STEP, EvaluationPoint


class GlmKernelState(Struct):
    point: EvaluationPoint
    x_view: ColumnView
    rows: GlmRowState
    offset: Vector
    constant: float  # the deviance within merged rows
    row_losses: Routine
    downweights: DownweightCache


@entry_point
def evaluate_request(state: GlmKernelState) -> None:
    point, request, rows = state.point, state.point.request, state.rows
    if request["has_new_columns"]:
        products.select_columns(state.x_view, point.column[: request["count"]])
    if request["operation"] == EVALUATE:
        _evaluate_loss(state)
    elif request["operation"] == SCALED_STEP:
        fill(rows.workspace, 0.0)
        request["work_units"] += products.add_predictor(state.x_view, point.step, rows.workspace)
        request["max_norm"] = find_max_product(rows.workspace, rows.decay_rate)
    elif request["operation"] == CURVATURE:
        if request["can_downweight"]:
            request["is_downweighted"] = apply_cached_downweights(
                state.downweights, request["n_free"], rows.curvature, rows.decay_rate
            )
        request["work_units"] += products.compute_gram(state.x_view, rows.curvature, point.hessian)
    else:
        _find_leverage(state)


@kernel
def _evaluate_loss(state: GlmKernelState) -> None:
    point, request, rows = state.point, state.point.request, state.rows
    copy(state.offset, rows.eta)
    work_units = products.add_predictor(state.x_view, point.coef, rows.eta)
    run_routine(state.row_losses)
    record_loss(state)
    work_units += 2 * len(rows.eta)
    work_units += products.multiply_transpose(state.x_view, rows.slope, point.gradient)
    if request["needs_hessian"]:
        work_units += products.compute_gram(state.x_view, rows.curvature, point.hessian)
    request["work_units"] += work_units
    reset_downweights(state.downweights)


@kernel
def record_loss(state: GlmKernelState) -> None:
    """Write the total loss to the request, and exclude the separated rows from the derivatives."""
    request, rows = state.point.request, state.rows
    request["loss"] = 2 * sum_values(rows.loss) + state.constant
    separated_loss, count = drop_separated_rows(
        rows.loss, rows.slope, rows.curvature, rows.decay_rate, request["separation_tol"]
    )
    request["separated_loss"], request["is_separated"] = 2 * separated_loss, count > 0


@kernel
def compute_leverage(state: GlmKernelState, view: ColumnView) -> None:
    """Write leverage times squared decay rate to the workspace, and record the largest norm."""
    point, leverage = state.point, state.rows.workspace
    fill(leverage, 0.0)
    point.request["work_units"] += products.add_quadratic(view, point.covariance, leverage)
    for _ in range(2):
        multiply(state.rows.decay_rate, leverage)
    point.request["max_norm"] = find_max_product(leverage, leverage) ** 0.5


@kernel
def _find_leverage(state: GlmKernelState) -> None:
    point, request, rows, view = state.point, state.point.request, state.rows, state.x_view
    compute_leverage(state, view)
    if request["can_downweight"]:
        leverage = rows.workspace
        cap = update_downweights(
            state.downweights, request["n_free"], request["max_norm"], leverage, rows.curvature
        )
        if cap > 0:
            downweight_rows(leverage, cap, rows.curvature, rows.decay_rate)
            request["work_units"] += products.compute_gram(view, rows.curvature, point.hessian)
            request["is_downweighted"] = True


def drop_separated_rows(
    loss: Vector, g: Vector, h: Vector, c: Vector, tolerance: float
) -> tuple[float, int]:
    """Zero the derivatives of the separated rows, and return their total loss and their count."""
    separated = (loss < tolerance) & (h < tolerance)
    g[separated] = h[separated] = c[separated] = 0.0
    return loss[separated].sum(), int(separated.sum())


@register_loop_form(drop_separated_rows)
def _drop_separated_rows(
    loss: Vector, g: Vector, h: Vector, c: Vector, tolerance: float
) -> tuple[float, int]:
    separated_loss, count = 0.0, 0
    for i in range(len(loss)):
        separated = (loss[i] < tolerance) & (h[i] < tolerance)
        separated_loss, count = separated_loss + (loss[i] if separated else 0.0), count + separated
    for i in range(len(loss) if count else 0):
        if (loss[i] < tolerance) & (h[i] < tolerance):
            g[i] = h[i] = c[i] = 0.0
    return separated_loss, count
