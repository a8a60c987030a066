"""A Python interface to the graph kernel on one model's columns, for fits and diagnostics."""

import numpy as np

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_record
from cmcformula.likelihoods.survival.kernel import scans
from cmcformula.likelihoods.survival.kernel.derivatives import (
    LOSS,
    allocate_workspace,
    evaluate_graph,
)
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph
from cmcformula.numerics.linalg import Floats
from cmcformula.search.smooth.point import EVALUATE, REQUEST, SCALED_STEP, EvaluationPoint


class CoxObjectiveFunction:
    """The loss of `graph` in the coefficients of `x`. `compute_derivatives` sets `point`."""

    def __init__(self, graph: RiskSetGraph, x: Floats) -> None:
        (self.n_rows, k), self.graph = x.shape, graph
        vector, square = np.zeros((3, k)), np.zeros((2, k, k))
        self.point = EvaluationPoint(
            allocate_record(REQUEST), np.arange(k), vector[0], vector[1], square[0], vector[2],
            square[1],
        )  # fmt: skip
        self.point.request["count"], self.workspace = k, allocate_workspace(graph, self.point, k)
        for column, out in zip(x.T, self.workspace.columns.x, strict=True):
            scans.gather_by_node((graph.row, column, out))
        self._routine = Routine(evaluate_graph, self.workspace)

    def _evaluate_request(self, operation: int, field: str) -> float:
        self.point.request["operation"] = operation
        self._routine()
        return float(self.point.request[field])

    def compute_loss(self, coef: Floats) -> float:
        self.point.coef[:] = coef
        return self._evaluate_request(LOSS, "loss")

    def compute_derivatives(self, coef: Floats, negligible: float = 0.0) -> None:
        """Evaluate at `coef`, removing unobserved edges with probability below `negligible`."""
        self.point.coef[:], self.point.request["separation_tol"] = coef, negligible
        self._evaluate_request(EVALUATE, "loss")

    def bound_scaled_step(self, step: Floats) -> float:
        """Bound the change that `step` causes in any path's score, relative to its root's mean."""
        self.point.step[:] = step
        return self._evaluate_request(SCALED_STEP, "max_norm")

    @property
    def differences(self) -> Floats:
        """Each node's mean path via its source edge minus via its link; shape (nodes, columns)."""
        return self.workspace.columns.differences[:, : len(self.graph.row)].T

    @property
    def means(self) -> Floats:
        return self.workspace.columns.means[:, : len(self.graph.row)].T

    def compute_flow(self, root_weights: Floats) -> Floats:
        flow = np.empty(len(self.graph.row))
        scans.propagate_flow(self.graph, self.workspace.p, self.workspace.q, root_weights, flow)
        return flow

    def compute_expected_counts(self, root_weights: Floats) -> Floats:
        """Return each row's selection probability, summed over the roots with `root_weights`."""
        chosen = self.compute_flow(root_weights) * self.workspace.p
        return np.bincount(self.graph.row + 1, chosen, self.n_rows + 1)[1:]

    def compute_information(self, root_weights: Floats) -> Floats:
        """Return the covariance of each root's paths, summed with `root_weights`."""
        curvature = self.compute_flow(root_weights) * self.workspace.p * self.workspace.q
        return self.differences.T * curvature @ self.differences
