"""Newton's method on the exact deviance, for fits in which Fisher scoring misses the maximum.

If a row's deviance is finite at the boundary of the link's domain (a zero count under the identity
link, a success under the log link), the maximum can lie on that boundary. A logarithmic barrier
whose weight tends to 0 finds it.

A small predicted decrease does not imply convergence. An outlier that is fitted almost exactly can
contribute nearly all the curvature and none of the deviance, which masks the decrease available in
the other rows. Such a row is detected because each step removes most of its gradient.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
lazy from scipy.optimize import linprog

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.fitting.problem import (
    GlmEstimate,
    GlmOptimum,
    GlmProblem,
    TrialPoint,
)
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, solve_upper
from cmcformula.numerics.newton import GLM_FIT_OPTIONS, STRICT_OPTIONS, NewtonStep, minimize_loss
from cmcformula.numerics.sparse_matrix import HybridMatrix, try_cholesky

# A weight that keeps a factor nonsingular, and is negligible relative to any valid weight.
TINY = 1e-300
_BARRIERS = 10.0 ** np.arange(-1, -12, -2)
# An iterate within this fraction of the mean deviance of a known optimum would converge to it.
_OPTIMUM_TOLERANCE = 0.01


def maximize_likelihood(
    problem: GlmProblem, start: Floats | None, known: GlmEstimate | None = None
) -> GlmOptimum:
    """Find a local maximum from `start`, or from a constant mean. The columns must be independent.

    The iteration may stop early if it approaches the `known` optimum.
    """
    sides = find_boundary_sides(problem)
    first = _find_feasible_start(problem)
    if start is not None and (trial := TrialPoint(problem, start)).deviance <= first.deviance:
        # Newton's method converges slowly from a start on the domain boundary.
        first = TrialPoint(problem, 0.99 * start + 0.01 * first.coef) if sides.any() else trial
    if not sides.any():
        result = _minimize_with_barrier(problem, first.coef, None, known)
        if not problem.family.is_gaussian or ((y := problem.obs.y) > 0).all():
            return result
        # At the boundary, some coefficient is determined only by gaussian means that tend to 0.
        is_nonzero = np.abs(TrialPoint(problem, result.coef).mu) > 1e-5 * np.abs(y).max()
        return replace(result, on_boundary=not problem.has_full_rank(is_nonzero))
    scale, coef = first.deviance + problem.deviance_offset, first.coef
    iterations, gaps, converged = 0, [], False
    for barrier in _BARRIERS:
        result = _minimize_with_barrier(problem, coef, sides * barrier * scale / len(sides), None)
        coef, iterations = result.coef, iterations + result.iterations
        if known and _is_near_optimum(known, coef, result.deviance):
            return replace(result, converged=False)
        # The smallest barriers can fail from rounding error, but change the deviance negligibly.
        converged |= result.converged and barrier < 2e-7
        scale = min(scale, result.deviance + 1e-3 * scale)
        eta = problem.x.matvec(coef) + problem.obs.offset
        gaps.append(_compute_boundary_gaps(problem.family, eta, sides))
    # A gap that shrinks with the barrier weight belongs to an active constraint.
    on_boundary = bool((gaps[-1] < gaps[-3] / 10).any())
    return GlmOptimum(result.coef, result.deviance, iterations, bool(converged), on_boundary)


def refine_optimum(problem: GlmProblem, coef: Floats) -> Floats:
    """Take one Newton step, which doubles the correct digits of a nearly optimal `coef`."""
    evaluate = partial(_BarrierIterate, problem, None, None)
    options = replace(GLM_FIT_OPTIONS, acceptance="monotone", tolerance=1e-13, max_iterations=1)
    return minimize_loss(evaluate, evaluate(coef), options).last.coef


def _is_near_optimum(optimum: GlmEstimate, coef: Floats, deviance: float) -> bool:
    """Return whether `coef` is near `optimum`. Test `deviance` too, as a plateau is nearly flat."""
    distance, excess = optimum.factor @ (coef - optimum.coef), deviance - optimum.deviance
    tolerance = _OPTIMUM_TOLERANCE * optimum.deviance / len(optimum.eta)
    return bool(distance @ distance < tolerance and 0 <= excess < 10 * tolerance)


def find_boundary_sides(problem: GlmProblem) -> Floats:
    """Return 1 or -1 for rows with a finite loss at the lower or upper domain boundary, else 0."""
    y, family, (lower, upper) = problem.obs.y, problem.family, problem.family.eta_range
    is_increasing = (family.link.power or 0) > 0
    is_finite_at_lower = (y == 0) | family.is_gaussian if is_increasing else family.power > 2
    return np.where(np.isfinite(upper) & (y == 1), -1.0, np.isfinite(lower) & is_finite_at_lower)


def _compute_boundary_gaps(family: Family, eta: Floats, sides: Floats) -> Floats:
    lower, upper = family.eta_range
    return np.where(sides > 0, eta - lower, np.where(sides < 0, upper - eta, 1))


def _minimize_with_barrier(
    problem: GlmProblem, coef: Floats, barrier: Floats | None, known: GlmEstimate | None
) -> GlmOptimum:
    """Minimise deviance - 2 |barrier| log(gap). The sign of `barrier` selects the boundary."""
    evaluate = partial(_BarrierIterate, problem, barrier, known)
    # At large |eta|, the deviance under a log or logit link is nearly linear, so the undamped
    # Newton step is unbounded.
    damping = 0.0 if problem.family.link.power else 1.0
    options = replace(STRICT_OPTIONS, loss_offset=problem.deviance_offset, damping=damping)
    result = minimize_loss(evaluate, evaluate(coef), options)
    return GlmOptimum(result.last.coef, result.last.deviance, result.iterations, result.converged)


class _BarrierIterate(TrialPoint):
    def __init__(
        self, problem: GlmProblem, barrier: Floats | None, known: GlmEstimate | None, coef: Floats
    ) -> None:
        super().__init__(problem, coef)
        self.barrier, self.known = barrier, known
        if barrier is not None:
            self.gaps = _compute_boundary_gaps(problem.family, self.eta, barrier)
            self.loss -= 2 * np.abs(barrier) @ np.log(self.gaps)

    @cached_property
    def _slopes(self) -> tuple[Floats, ...]:
        return tuple(self.derivatives)

    def compute_step(self, damping: float, /) -> NewtonStep:
        if self.known and _is_near_optimum(self.known, self.coef, self.deviance):
            return NewtonStep(0 * self.coef, 0.0)
        x, eta, signs = self.problem.x, self.eta, self.problem.recession_signs
        (first, second), can_separate = self._slopes, signs != 0
        slope, curvature = self.problem.obs.weights * first, self.problem.obs.weights * second
        if damping:
            ridge = damping * np.abs(slope) / (1 + np.abs(eta))
            curvature += ridge + 1e-3 * ridge.sum() / x.n / (1 + can_separate * eta**2)
        if self.barrier is not None:
            slope -= self.barrier / self.gaps
            curvature += np.abs(self.barrier) / self.gaps**2
        gradient = x.rmatvec(slope)
        direction = _solve_newton_system(x, gradient, curvature, can_separate)
        max_decrease = self.deviance if self.barrier is None else np.inf
        decrease = float(np.fmin(-gradient @ direction, max_decrease))
        if not can_separate.any():
            return NewtonStep(direction, decrease)
        eta_step = x.matvec(direction)
        masks_decrease = bool((can_separate & (eta_step * second / first < -0.5)).any())
        # Limit the step, or a row with negligible curvature would overshoot to the opposite tail.
        is_reversed = (np.abs(first) < 1e-4) & (signs * eta > 1) & (signs * eta_step < 0)
        max_fraction = (-0.5 * eta[is_reversed] / eta_step[is_reversed]).min(initial=1.0)
        return NewtonStep(direction, decrease, max_fraction, masks_decrease)


def _solve_newton_system(
    x: HybridMatrix, gradient: Floats, curvature: Floats, can_separate: Mask
) -> Floats:
    """Solve for the Newton direction, with the Hessian's negative eigenvalues made positive."""
    size, ridge = np.abs(curvature), np.zeros(1)
    if not size.min() > 1e-10 * size.max():
        typical = np.median(size[size > 0]) if size.any() else 1e14
        ridge = np.where(can_separate, TINY, 1e-14 * typical)
    if (factor := try_cholesky(x.compute_gram(curvature + ridge))) is not None:
        return -solve_upper(factor, solve_upper(factor, gradient, transposed=True))
    factor, concave = x.compute_factor(size + ridge), curvature < 0
    rotated = solve_upper(factor, gradient, transposed=True)
    if concave.any() and np.isfinite(rotated).all():
        rows = solve_upper(factor, x.values[concave].T * np.sqrt(size[concave]), transposed=True)
        values, vectors = np.linalg.eigh(np.eye(len(factor)) - 2 * rows @ rows.T)
        rotated = vectors @ (rotated @ vectors / np.maximum(np.abs(values), 1e-6))
    return -solve_upper(factor, rotated)


def _find_feasible_start(problem: GlmProblem) -> TrialPoint:
    """Find coefficients whose means are all valid, and approximately constant."""
    x, obs, family = problem.x, problem.obs, problem.family
    mean = np.array([obs.weights @ problem.mustart / obs.weights.sum()])
    if not np.isfinite(family.link.linkfun(mean)):
        mean[0] = np.abs(obs.y).mean() / 10 or 0.1
    constant_eta = family.link.linkfun(mean)[0]
    factor, rotated = x.factorize_regression(np.ones(x.n), constant_eta - obs.offset)
    if (trial := TrialPoint(problem, solve_upper(factor, rotated))).deviance < np.inf:
        return trial
    (lower, upper), unit = family.eta_range, abs(constant_eta)
    bounds = [(sign, bound) for sign, bound in ((-1, lower), (1, upper)) if np.isfinite(bound)]
    if x.p and bounds:
        # Maximise eta's distance from the domain boundary, up to `unit`.
        basis = solve_upper(factor, x.values.T, transposed=True).T
        result = linprog(
            np.r_[np.zeros(x.p), -1],
            np.vstack([np.c_[sign * basis, np.ones(x.n)] for sign, _ in bounds]),
            np.concatenate([sign * (bound - obs.offset) / unit for sign, bound in bounds]),
            bounds=[(None, None)] * x.p + [(None, 1)],
        )
        rotated = result.x[:-1] * unit if result.success else np.full(x.p, np.nan)
        if (trial := TrialPoint(problem, solve_upper(factor, rotated))).deviance < np.inf:
            return trial
    raise CmcError(
        f"no coefficients give every row a valid mean under {family}; "
        "add an intercept, check the offset, or use another link"
    )
