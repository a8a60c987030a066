"""The maximum of a categorical likelihood, or its limit under separation.

The derivatives and the convergence test come from the search's kernel: a Newton step whose scaled
norm is below 1 bounds the remaining decrease (see `search.smooth.certificate`).

If that test fails, some margins have nearly zero gradients, and `numerics.separation` finds those
that can grow without bound while no other margin shrinks. Setting margins to infinity lowers the
loss everywhere. So the fit ends with the minimum of that relaxation, and a point at which the true
loss is as low.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from cmcformula.kernels.structs import allocate_record
from cmcformula.likelihoods.categorical.kernels import INFINITE_MARGIN
from cmcformula.likelihoods.categorical.loss import CategoricalLoss
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, compute_r_factor, solve_upper
from cmcformula.numerics.newton import (
    STRICT_OPTIONS,
    NewtonResult,
    NewtonStep,
    compute_newton_step,
    minimize_loss,
)
from cmcformula.numerics.separation import (
    RecessionConstraints,
    ReducedFit,
    Reduction,
    Separation,
    fit_limit,
)
from cmcformula.numerics.sparse_matrix import HybridMatrix
from cmcformula.search.preprocessing.basis import RecodedBasis
from cmcformula.search.smooth.columns import ColumnView, allocate_view, store_columns
from cmcformula.search.smooth.point import EVALUATE, REQUEST, SCALED_STEP, EvaluationPoint

_FAST_OPTIONS = replace(STRICT_OPTIONS, max_iterations=60)
_STABLE_OPTIONS = replace(STRICT_OPTIONS, max_iterations=150)
# Thresholds on a margin's gradient per unit row weight, near the maximum. A margin is not separated
# above _POSSIBLY_SEPARATED, negligible below _NEGLIGIBLE_GRADIENT, and underflows below _UNDERFLOW.
_POSSIBLY_SEPARATED, _NEGLIGIBLE_GRADIENT, _UNDERFLOW = 1e-4, 1e-10, 1e-100
_MAX_SCALED_STEP = 0.5
# Below this reciprocal condition number, the Hessian's Cholesky factor is inaccurate.
_MIN_RCOND = 1e-9
_RIDGE = 1e-14
_BLOCK_ENTRIES = 1 << 20


class CategoricalOptimum(NamedTuple):
    """`is_separated` has an entry per margin, and `is_infinite` an entry per parameter."""

    coef: Floats
    loss: float
    converged: bool
    iterations: int
    is_separated: Mask
    is_infinite: Mask


class _CategoricalIterate(NamedTuple):
    coef: Floats
    loss: float
    find_step: Callable[[Floats], NewtonStep]

    def compute_step(self, damping: float, /) -> NewtonStep:
        return self.find_step(self.coef)


class CategoricalObjectiveFunction:
    """A loss over the parameters of the full-rank columns `x`."""

    def __init__(self, loss: CategoricalLoss, x: Floats) -> None:
        self._loss, self._x = loss, x
        self.n_parameters = k = loss.n_extra + loss.stride * x.shape[1]
        request = allocate_record(REQUEST)
        request["count"], request["has_new_columns"] = k, True
        request["separation_tol"] = _UNDERFLOW
        arrays = map(np.zeros, (k, k, (k, k), k, (k, k)))
        self._point = EvaluationPoint(request, np.arange(k), *arrays)
        self._routine = loss.build_routine(_build_identity_view(x), self._point)

    def compute_loss(self, coef: Floats, *, hessian: bool = False) -> float:
        self._point.coef[:], self._point.request["needs_hessian"] = coef, hessian
        self._evaluate_request(EVALUATE)
        return float(self._point.request["loss"])

    def _evaluate_request(self, operation: int) -> None:
        self._point.request["operation"] = operation
        self._routine()
        self._point.request["has_new_columns"] = False

    @np.errstate(all="ignore")
    def maximise_likelihood(
        self, start: Floats, fixed_index: int | None = None
    ) -> CategoricalOptimum:
        """Fit from a `start` with a finite loss. Parameter `fixed_index` keeps its start value."""
        free = np.arange(self.n_parameters) != fixed_index
        initial = self._run_newton(start, free, stable=False)
        coef, loss = initial.last.coef, self.compute_loss(initial.last.coef, hessian=True)
        no_margins, is_infinite = np.zeros_like(self._loss.has_margin), np.zeros_like(free)
        best = CategoricalOptimum(coef, loss, False, initial.iterations, no_margins, is_infinite)
        if not np.isfinite(loss):
            return best
        gradient = self._routine.state.negative_gradient / self._loss.weight
        factor = self._try_cholesky(free) if initial.converged else None
        if factor is not None and not (step := self._solve_step(factor, free)).blocks_convergence:
            # The final step is already computed, and doubles the correct digits.
            return best._replace(coef=coef + step.direction, converged=True)
        for is_candidate, is_negligible in (
            (gradient < _POSSIBLY_SEPARATED, gradient < _NEGLIGIBLE_GRADIENT),
            (~no_margins, no_margins),
        ):
            result = self._fit_separated(coef, free, is_candidate, is_negligible)
            result = result._replace(iterations=best.iterations + result.iterations)
            if result.converged:
                return result
            best = result if result.loss < best.loss else best
        return best

    def _run_newton(self, start: Floats, free: Mask, *, stable: bool) -> NewtonResult:
        def find_step(coef: Floats) -> NewtonStep:
            self.compute_loss(coef, hessian=True)
            if stable:
                return self._solve_step(self._factorise_hessian(free), free)
            gradient, hessian = self._point.gradient[free], self._point.hessian[np.ix_(free, free)]
            step, direction = compute_newton_step(2 * gradient, 2 * hessian), np.zeros(len(free))
            direction[free] = step.direction
            return NewtonStep(direction, step.predicted_decrease)

        def evaluate_iterate(coef: Floats) -> _CategoricalIterate:
            return _CategoricalIterate(coef, self.compute_loss(coef), find_step)

        options = _STABLE_OPTIONS if stable else _FAST_OPTIONS
        return minimize_loss(evaluate_iterate, evaluate_iterate(start), options)

    def _solve_step(self, factor: Floats, free: Mask) -> NewtonStep:
        whitened = solve_upper(factor, self._point.gradient[free], transposed=True)
        direction = self._point.step
        direction[:] = 0
        direction[free] = -solve_upper(factor, whitened)
        self._evaluate_request(SCALED_STEP)
        is_long = not self._point.request["max_norm"] < _MAX_SCALED_STEP
        return NewtonStep(direction.copy(), float(whitened @ whitened), blocks_convergence=is_long)

    def _try_cholesky(self, free: Mask) -> Floats | None:
        """Return the Cholesky factor of the Hessian's `free` block; None if ill-conditioned."""
        hessian = self._point.hessian[np.ix_(free, free)]
        scales = np.sqrt(hessian.diagonal())
        if not (hessian.size and (scales > 0).all()):
            return None if hessian.size else hessian
        factor, failed = lapack.dpotrf(hessian / scales / scales[:, None])
        is_well_conditioned = not failed and lapack.dpocon(factor, 1.0)[0] > _MIN_RCOND
        return factor * scales if is_well_conditioned else None

    def _factorise_hessian(self, free: Mask) -> Floats:
        """Return the Hessian's factor, by QR of its row square roots if it is ill-conditioned."""
        if (factor := self._try_cholesky(free)) is not None:
            return factor
        factor = np.diag(_RIDGE * np.sqrt(self._point.hessian.diagonal()[free]) + _UNDERFLOW**0.5)
        for rows, margins in self._iter_jacobian_blocks():
            roots = self._loss.compute_hessian_roots(self._routine.state, margins, rows)
            factor = compute_r_factor([np.vstack([factor, np.concat(roots)[:, free]])])
        return factor

    @np.errstate(all="ignore")
    def compute_covariance_root(self, coef: Floats) -> Floats:
        """Return a matrix whose product with its transpose is the parameters' covariance."""
        self.compute_loss(coef, hessian=True)
        factor = self._factorise_hessian(np.ones(self.n_parameters, dtype=bool))
        return solve_upper(factor, np.eye(self.n_parameters)) / np.sqrt(self._loss.scale)

    @np.errstate(all="ignore")
    def compute_derivatives(self, coef: Floats) -> tuple[Floats, Floats]:
        """Return a triangular factor of the information, and the gradient of -loglik."""
        self.compute_loss(coef, hessian=True)
        factor = self._factorise_hessian(np.ones(self.n_parameters, dtype=bool))
        return factor * np.sqrt(self._loss.scale), self._point.gradient * self._loss.scale

    @np.errstate(all="ignore")
    def compute_scores(self, coef: Floats) -> Floats:
        """Return each row's contribution to the gradient of the log-likelihood."""
        self.compute_loss(coef)
        slopes = self._routine.state.negative_gradient * self._loss.scale
        blocks = self._iter_jacobian_blocks()
        return np.vstack([np.einsum("mi,mik->ik", slopes[:, rows], j) for rows, j in blocks])

    def _iter_jacobian_blocks(self) -> Iterator[tuple[slice, Floats]]:
        n_margins, n = self._loss.has_margin.shape
        k = self.n_parameters
        step = max(_BLOCK_ENTRIES // (n_margins * k), 4 * k // n_margins, 1)
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            yield rows, self._loss.build_margin_jacobian(self._x, rows)

    def _fit_separated(
        self, start: Floats, free: Mask, is_candidate: Mask, is_negligible: Mask
    ) -> CategoricalOptimum:
        """Fit with the candidate margins that are separated or negligible set to infinity."""
        is_candidate = is_candidate & self._loss.has_margin
        constraints = self._build_recession_constraints(is_candidate, free)
        is_margin, options = ~constraints.not_separated, _STABLE_OPTIONS

        def expand_rows(rows: Mask) -> Mask:
            margins = np.zeros_like(is_candidate)
            margins.T[is_candidate.T] = rows[is_margin]
            return margins

        def expand_coef(values: Floats) -> Floats:
            coef = start.copy()
            coef[free] = values
            return coef

        def fit_reduced(_: Separation | None, reduction: Reduction | None) -> ReducedFit:
            shift, is_estimable = self._routine.state.shift, free.copy()
            original_shift = shift.copy()
            if reduction:
                shift[expand_rows(reduction.is_removed)] = INFINITE_MARGIN
                is_estimable[free] = reduction.is_estimable
            result = self._run_newton(start, is_estimable, stable=True)
            shift[:], loss = original_shift, result.last.loss
            cutoff = loss + 10 * options.tolerance * options.compute_loss_scale(loss) + 1e-10
            return ReducedFit(
                result,
                result.last.coef[free],
                (0.0, *2.0 ** np.arange(-8, 40)),
                lambda values: self.compute_loss(expand_coef(values)) <= cutoff,
            )

        negligible_rows = is_margin.copy()
        negligible_rows[is_margin] = is_negligible.T[is_candidate.T]
        result, values, separation, reached_limit = fit_limit(
            constraints, start[free], fit_reduced, negligible_rows
        )
        is_separated, is_infinite = np.zeros_like(is_candidate), np.zeros_like(free)
        if separation:
            is_separated, is_infinite[free] = expand_rows(separation.rows), separation.columns
        coef = expand_coef(values) if reached_limit else start
        loss = result.last.loss if reached_limit else self.compute_loss(start)
        converged, iterations = reached_limit and result.converged, result.iterations
        return CategoricalOptimum(coef, loss, converged, iterations, is_separated, is_infinite)

    def _build_recession_constraints(self, is_candidate: Mask, free: Mask) -> RecessionConstraints:
        """Stack the R factor of the other margins' Jacobian on the candidates' Jacobian rows."""
        factor, blocks = np.zeros((0, free.sum())), []
        for rows, jacobian in self._iter_jacobian_blocks():
            others = jacobian[self._loss.has_margin[:, rows] & ~is_candidate[:, rows]]
            factor = compute_r_factor([np.vstack([factor, others[:, free]])])
            blocks.append(jacobian.transpose(1, 0, 2)[is_candidate[:, rows].T][:, free])
        x = HybridMatrix(np.vstack([factor, *blocks]))
        is_margin = np.arange(x.n) >= len(factor)
        return RecessionConstraints(x, is_margin.astype(float), ~is_margin)


def _build_identity_view(x: Floats) -> ColumnView:
    """Return `x` as the search's `ColumnView`, with no recoding."""
    p = x.shape[1]
    index, ones = np.arange(p), np.ones(p)
    basis = RecodedBasis(np.eye(p), ones, index, np.arange(p + 1), index, 0 * ones, ones, [], 1.0)
    return allocate_view(store_columns(basis, x), p)
