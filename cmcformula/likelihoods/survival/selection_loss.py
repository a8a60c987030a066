"""Selection by a partial or conditional likelihood; `kernel.derivatives` derives its bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.kernels.decorators import entry_point, kernel
from cmcformula.kernels.dense import fill
from cmcformula.kernels.routine import Routine, run_routine
from cmcformula.kernels.structs import Struct, Vector
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.survival.kernel.derivatives import (
    GraphWorkspace,
    allocate_workspace,
    evaluate_graph,
)
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph, rescale_weights
from cmcformula.likelihoods.survival.kernel.scans import gather_by_node
from cmcformula.numerics.linalg import Floats
from cmcformula.numerics.outliers import compute_max_scaled_range
from cmcformula.search.objective import (
    NestedObjective,
    Objective,
    SmoothObjective,
    round_to_power_of_two,
)
from cmcformula.search.smooth import products
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EVALUATE, EvaluationPoint

# The search scales a column by all its rows, so a larger `compute_max_scaled_range` would cost
# the other rows too much precision. Submodels are then fitted outside the kernels.
_MAX_SCALED_RANGE = 1e7


class CoxKernelState(Struct):
    workspace: GraphWorkspace
    x_view: ColumnView
    graph_routine: Routine
    has_intercept: bool
    event_weight: float
    column: Vector
    unit_vector: Vector


@entry_point
def evaluate_request(state: CoxKernelState) -> None:
    point, request = state.workspace.point, state.workspace.point.request
    if request["has_new_columns"]:
        _load_columns(state)
    run_routine(state.graph_routine)
    # The intercept is selected so that rank tests match other models. Its column is loaded as
    # zeros, and a positive Hessian diagonal fixes its coefficient at zero.
    if state.has_intercept and (request["operation"] == EVALUATE or request["is_downweighted"]):
        for a in range(request["count"]):
            if point.column[a] == 0:
                point.hessian[a, a] = state.event_weight


@kernel
def _load_columns(state: CoxKernelState) -> None:
    workspace, view, request = state.workspace, state.x_view, state.workspace.point.request
    k, rows = request["count"], workspace.graph.row
    products.select_columns(view, workspace.point.column[:k])
    for a in range(k):
        if state.has_intercept and workspace.point.column[a] == 0:
            fill(workspace.columns.x[a], 0.0)
        elif len(view.columns.mixing):
            fill(state.column, 0.0)
            state.unit_vector[a] = 1.0
            request["work_units"] += products.add_predictor(view, state.unit_vector, state.column)
            state.unit_vector[a] = 0.0
            gather_by_node((rows, state.column, workspace.columns.x[a]))
        else:
            gather_by_node((rows, view.columns.dense[view.active[a]], workspace.columns.x[a]))
    request["work_units"] += 0.4 * k * len(rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphObjective(SmoothObjective):
    graph: RiskSetGraph

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        graph = rescale_weights(self.graph, self.scale)
        workspace = allocate_workspace(graph, point, len(point.coef))
        buffers = np.zeros(len(self.x)), np.zeros(len(point.coef))
        events = float(graph.root_weight.sum()) or 1.0
        routine = Routine(evaluate_graph, workspace)
        state = CoxKernelState(workspace, view, routine, self.has_intercept, events, *buffers)
        return Routine(evaluate_request, state)


class _PartialLikelihoodScale(LossScale):
    def compute_deviance(self, loss: Floats) -> Floats:
        return loss + self._constant


class ConditionalLoss(SelectionLoss):
    """-2 loglik minus the constant of the risk set graph."""

    def compute_loss(self, estimate: Any) -> float:
        return max(estimate.deviance - self.likelihood.graph.constant, 0.0)

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        return _PartialLikelihoodScale(full_loss, self.likelihood.graph.constant)

    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        likelihood, factor, intercept = self.likelihood, fitter.factor, fitter.intercept
        if not likelihood.nobs:
            raise CmcError("these rows have no events")
        obs, graph, fit = likelihood.obs, likelihood.graph, fitter.compute_loss
        scale = round_to_power_of_two(min(1.0, obs.weights[obs.weights > 0].mean()))
        x = likelihood.shift_columns(fitter.x)
        if (scaled_range := compute_max_scaled_range(x)) > _MAX_SCALED_RANGE:
            return NestedObjective(factor, intercept, obs.n, fit, scale=scale)
        # The search reads the column means from the intercept's row of `factor`.
        x = likelihood.centre_columns(x) + (factor[0, 1:-1] / factor[0, 0] if intercept else 0)
        magnitude = graph.edge_weight.sum() * (np.log(len(x)) + scaled_range / len(x))
        return GraphObjective(
            factor, intercept, obs.n, fit, scale=scale, x=x, graph=graph,
            start=np.zeros(int(intercept)), rounding_error=1e-15 * magnitude / scale,
        )  # fmt: skip
