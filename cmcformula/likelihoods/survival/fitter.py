"""The maximum of the likelihood of a `RiskSetGraph`, or its limit if the likelihood is monotone.

A fit has converged only if the search's certificate holds: the Newton step predicts a negligible
decrease, and changes no path's predictor much relative to its root's mean. Edges with negligible
probabilities are removed first. If the remaining edges do not determine every coefficient,
`numerics.separation` tests whether some direction sends removed edges' probabilities to zero and
changes nothing else.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack

from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph, rescale_weights
from cmcformula.likelihoods.survival.objective_function import CoxObjectiveFunction
from cmcformula.numerics.aliasing import compute_null_basis
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)
from cmcformula.numerics.newton import STRICT_OPTIONS, NewtonStep, minimize_loss
from cmcformula.numerics.separation import solve_recession_cone
from cmcformula.search.objective import round_to_power_of_two

_NEGLIGIBLE_PROBABILITY = 1e-11
_NEWTON_OPTIONS = replace(STRICT_OPTIONS, max_iterations=150)
# The scaled step is bounded only once the predicted decrease is below this, plus rounding error.
_SMALL_DECREASE = 1e-3
# A scaled step below _CERTIFIED_STEP satisfies the certificate with a margin; one below _FINAL_STEP
# means that the coefficients have converged.
_CERTIFIED_STEP, _FINAL_STEP = 0.5, 1e-6
# Below this pivot, the Cholesky factor of a Hessian with a unit diagonal is less accurate than QR.
_MIN_PIVOT = 1e-3


class MonotoneLimit:
    """The graph that remains at the limit of a monotone likelihood.

    `factor` is R of its edges' covariate differences, and `norms` the column norms before
    differencing. `constraints` has a row per removed edge, which is positive if it is separated.
    """

    def __init__(self, objective: CoxObjectiveFunction, is_active: Mask) -> None:
        workspace, differences = objective.workspace, objective.differences
        signs = objective.graph.linked - workspace.linked - (workspace.decay_rate == 0)
        signs *= workspace.flow > 0
        self.constraints = differences[signs != 0] * signs[signs != 0, None]
        self.factor = compute_r_factor([differences], is_active.astype(float))
        self.norms = np.linalg.norm(self.factor, axis=0)
        self.norms += np.linalg.norm(objective.means[is_active], axis=0)

    def find_null_space(self, columns: Mask) -> Floats:
        """Return a basis of the directions in `columns` that change no remaining edge."""
        keep = find_independent_columns(self.factor[:, columns], self.norms[columns])
        return compute_null_basis(keep, self.factor[:, columns])

    def count_separated_edges(self, columns: Mask) -> int:
        """Count the removed edges whose probability `columns` can send to zero."""
        null_basis = self.find_null_space(columns)
        return int(solve_recession_cone(self.constraints[:, columns], null_basis)[0].sum())


@dataclass(frozen=True, kw_only=True)
class GraphEstimate(Estimate):
    """`cov` and `limit` cover only the estimable coefficients."""

    cov: Floats
    limit: MonotoneLimit | None = None


class _CoxNewtonStep:
    """The Newton step on the columns that the graph determines, and their triangular `root`."""

    def __init__(self, objective: CoxObjectiveFunction, loss: float) -> None:
        gradient, hessian = objective.point.gradient, objective.point.hessian
        keep, limit, direction = np.ones(len(gradient), dtype=bool), None, np.zeros(len(gradient))
        root, failed = lapack.dpotrf(hessian) if hessian.size else (hessian, False)
        min_pivots = _MIN_PIVOT * np.sqrt(hessian.diagonal())
        is_precise = not failed and bool((root.diagonal() > min_pivots).all())
        if (has_removed_edges := objective.point.request["is_separated"]) or not is_precise:
            # An observed edge whose probability has underflowed has a gradient but no curvature.
            slopes = np.abs(objective.workspace.buffers[0])
            weights = np.maximum(objective.workspace.curvature, 1e-30 * slopes)
            if has_removed_edges:
                limit = MonotoneLimit(objective, weights > 0)
                keep = find_independent_columns(limit.factor, limit.norms)
            root = compute_r_factor([objective.differences[:, keep]], weights)
        self.is_estimable, self.root, self.limit = keep, root, None if keep.all() else limit
        whitened = solve_upper(root, gradient[keep], transposed=True)
        direction[keep], decrease = -solve_upper(root, whitened), float(whitened @ whitened)
        is_small = decrease < _SMALL_DECREASE + 1e-7 * loss
        self.max_scaled_step = objective.bound_scaled_step(direction) if is_small else np.inf
        is_final = self.max_scaled_step < (_FINAL_STEP if is_precise else 1e3 * _FINAL_STEP)
        self.proposal = NewtonStep(direction, decrease, blocks_convergence=not is_final)
        is_negligible = decrease < 1e-8 + 1e-12 * loss
        self.is_certified = self.max_scaled_step < _CERTIFIED_STEP and is_negligible

    def compute_covariance(self) -> Floats:
        """Return the covariance; 1 / _NEGLIGIBLE_PROBABILITY along directions of removed edges."""
        root = np.zeros((len(self.is_estimable), len(self.root)))
        root[self.is_estimable] = solve_upper(self.root, np.eye(len(self.root)))
        if self.limit:
            null_basis = compute_null_basis(self.is_estimable, self.limit.factor)
            sizes = np.abs(self.limit.constraints @ null_basis).max(axis=0, initial=0)
            scales = np.where(sizes > 0, sizes, 1) * _NEGLIGIBLE_PROBABILITY**0.5
            root = np.hstack([root, null_basis / scales])
        return root @ root.T


class _CoxIterate:
    def __init__(self, objective: CoxObjectiveFunction, tolerance: float, coef: Floats) -> None:
        self.objective, self.separation_tol, self.coef = objective, tolerance, coef
        self.loss = objective.compute_loss(coef)

    @cached_property
    def newton_step(self) -> _CoxNewtonStep:
        self.objective.compute_derivatives(self.coef, self.separation_tol)
        return _CoxNewtonStep(self.objective, self.loss)

    def compute_step(self, damping: float, /) -> NewtonStep:
        return self.newton_step.proposal

    @property
    def is_certified(self) -> bool:
        return bool(np.isfinite(self.loss)) and self.newton_step.is_certified


@np.errstate(all="ignore")
def maximise_likelihood(
    graph: RiskSetGraph, x: Floats, keep: Mask, start: Floats | None
) -> GraphEstimate:
    """Fit the independent columns `x`, which are the columns `keep` of the model matrix."""
    unit = round_to_power_of_two(graph.root_weight.min()) if len(graph.roots) else 1.0
    objective, iterations = CoxObjectiveFunction(rescale_weights(graph, unit), x), 0
    point = _CoxIterate(objective, _NEGLIGIBLE_PROBABILITY, np.zeros(x.shape[1]))
    if start is not None:
        initial = _CoxIterate(objective, _NEGLIGIBLE_PROBABILITY, np.nan_to_num(start[keep]))
        point = initial if initial.loss < point.loss else point
    # The line search can fail on a probability just above `separation_tol`, so a larger tolerance
    # is tried, and then 0, because an outlier's negligible probability can determine a coefficient.
    for separation_tol in (_NEGLIGIBLE_PROBABILITY, 100 * _NEGLIGIBLE_PROBABILITY, 0.0):
        evaluate = partial(_CoxIterate, objective, separation_tol)
        initial = evaluate(point.coef) if iterations else point
        result = minimize_loss(evaluate, initial, _NEWTON_OPTIONS)
        iterations += result.iterations
        if separation_tol or result.last.is_certified:
            point = result.last
        if point.is_certified:
            break
    step, coef = point.newton_step, np.full(len(keep), np.nan)
    coef[keep] = point.coef + (step.proposal.direction if step.max_scaled_step < _FINAL_STEP else 0)
    limit = step.limit if step.limit and step.limit.count_separated_edges(keep[keep]) else None
    return GraphEstimate(
        coef=coef, loglik=-(point.loss * unit + graph.constant) / 2, converged=point.is_certified,
        iterations=iterations, unbounded=limit is not None, cov=step.compute_covariance() / unit,
        limit=limit,
    )  # fmt: skip
