"""Firth's penalized deviance, D(b) - log det X'W(b)X: its minima, and their profile limits.

A coefficient is tested or profiled by constraining it in the model that has it, so the penalty
always uses every column (Heinze and Schemper).
"""

from functools import cached_property, partial

import numpy as np
from scipy import special

from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate, GlmProblem
from cmcformula.likelihoods.glm.results.intervals import solve_profile_limit
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, solve_upper
from cmcformula.numerics.newton import (
    STRICT_OPTIONS,
    NewtonResult,
    NewtonStep,
    compute_newton_step,
    minimize_loss,
)
from cmcformula.numerics.sparse_matrix import MIN_TALL_ROWS, HybridMatrix

# The maximum of rows * columns^3 for the exact Hessian and for several starting points.
_MAX_SMALL_COST = 2e7
# Up to this row count, profiles also restart at these distances, in standard errors.
_MAX_RESTARTED_ROWS, _RESTARTED_AXIS_COUNT, _RESTART_DISTANCES = 100, 3, (-2, 2)
# The estimated error of a profile limit, in standard errors, at which its iteration stops.
_LIMIT_TOLERANCE, _MAX_LIMIT_ITERATIONS = 1e-4, 12
# Below this leverage in every row, a large problem omits the penalty's part of the Hessian.
_SMALL_LEVERAGE = 1e-3
_BLOCK_ROW_COUNT = 2048
# The decrease in a profile's loss that counts as a different local minimum.
_LOSS_TOLERANCE = 1e-4


class FirthProblem:
    """A logistic problem in the coordinates ``factor @ coef``, whose columns are orthonormal."""

    def __init__(self, problem: GlmProblem) -> None:
        self.obs, x = problem.obs, problem.x
        self.factor = x.compute_factor(self.obs.weights)
        self.inverse = solve_upper(self.factor, np.eye(x.p))
        self.x = HybridMatrix((self.inverse.T @ x.values.T).T)
        self.is_small = x.n <= MIN_TALL_ROWS and x.n * x.p**3 <= _MAX_SMALL_COST
        y = self.obs.y
        self.saturated_loss = 2 * float(self.obs.weights @ (special.entr(y) + special.entr(1 - y)))

    def minimize_from(self, origin: Floats, basis: Floats) -> NewtonResult[FirthPoint]:
        """Minimise the loss from `origin`, along the orthonormal columns of `basis`."""
        evaluate = partial(FirthPoint, self, origin, basis)
        return minimize_loss(evaluate, evaluate(np.zeros(basis.shape[1])), STRICT_OPTIONS)

    def evaluate_at(self, coordinates: Floats) -> FirthPoint:
        return FirthPoint(self, coordinates, np.eye(len(coordinates)), 0 * coordinates)

    def compute_profile(self, optimum: FirthPoint, is_fixed: Mask, value: float = 0.0) -> float:
        """Compute the minimum loss increase over `optimum` with `is_fixed` set to `value`.

        The loss is not convex, so a small problem takes the best of several local minima.
        """
        constraints, basis = self.inverse[is_fixed], np.linalg.qr(self.factor[:, ~is_fixed])[0]
        directions = np.linalg.solve(optimum.information, constraints.T)
        shift = np.linalg.solve(constraints @ directions, value - constraints @ optimum.coordinates)
        best = self.minimize_from(optimum.coordinates + directions @ shift, basis).last
        loss, coef = best.loss, self.inverse @ optimum.coordinates
        if self.is_small or not np.isfinite(loss):
            starts = [self.factor @ np.where(is_fixed, value, free) for free in (0, coef)]
            if self.x.n <= _MAX_RESTARTED_ROWS and np.isfinite(loss):
                # Restart at a fixed distance along the least determined principal axes.
                values, axes = np.linalg.eigh(basis.T @ best.information @ basis)
                steps = (basis @ axes / np.sqrt(values.clip(1e-12))).T[:_RESTARTED_AXIS_COUNT]
                starts += [best.coordinates + d * s for d in _RESTART_DISTANCES for s in steps]
            loss = min(loss, *(self.minimize_from(start, basis).last.loss for start in starts))
        return max(loss - optimum.loss, 0.0)

    def solve_limit(self, optimum: FirthPoint, index: int, root: float) -> float:
        """Solve for the value of coefficient `index` whose signed root loss increase is `root`."""
        row, is_fixed = self.inverse[index], np.arange(self.x.p) == index
        centre, limit = row @ optimum.coordinates, self._iterate_to_limit(optimum, row, root)
        compute_increase = partial(self.compute_profile, optimum, is_fixed)
        if (limit - centre) * root > 0 and not (
            self.is_small and compute_increase(limit) < root**2 - _LOSS_TOLERANCE
        ):
            return limit
        step = root * np.sqrt(row @ np.linalg.solve(optimum.information, row))
        return solve_profile_limit(
            lambda value: np.sqrt(min(compute_increase(value), 1e12)), centre, step, abs(root)
        )

    @np.errstate(all="ignore")
    def _iterate_to_limit(self, optimum: FirthPoint, row: Floats, root: float) -> float:
        """Run Venzon and Moolgavkar's iteration for ``row @ coordinates``; NaN if it fails."""
        point = optimum
        for _ in range(_MAX_LIMIT_ITERATIONS):
            # Step to the extreme of `row` on the contour of the local quadratic model.
            newton = compute_newton_step(point.gradient, point.hessian)
            direction = compute_newton_step(-row, point.hessian).direction
            slack = optimum.loss + root**2 - point.loss + newton.predicted_decrease
            if not slack > 0:
                break
            length = np.copysign(np.sqrt(2 * slack / (row @ direction)), root)
            step = newton.direction + length * direction
            # The convergence is quadratic, or linear at a rate of at most the largest leverage.
            norm = np.sqrt(step @ point.information @ step)
            if norm * max(norm, point.leverage.max()) < _LIMIT_TOLERANCE:
                return float(row @ (point.coordinates + step))
            if not np.isfinite((point := self.evaluate_at(point.coordinates + step)).loss):
                break
        return np.nan


class FirthPoint:
    """The penalized deviance at ``origin + basis @ coef``, with lazy derivatives."""

    @np.errstate(all="ignore")
    def __init__(self, problem: FirthProblem, origin: Floats, basis: Floats, coef: Floats) -> None:
        self._problem, self._basis, self.coef, obs = problem, basis, coef, problem.obs
        self.coordinates = origin + basis @ coef
        self.eta = eta = problem.x.matvec(self.coordinates) + obs.offset
        odds = np.exp(-np.abs(eta))  # of the less probable outcome
        is_positive, probability = eta > 0, 1 / (1 + odds)  # of the more probable outcome
        self._mu = np.maximum(is_positive, odds) * probability
        self._variance = odds * probability * probability
        losses = (is_positive - obs.y) * eta - np.log(probability)
        self.deviance = 2 * float(obs.weights @ losses) - problem.saturated_loss
        self.working_weights = obs.weights * self._variance
        self._factor = problem.x.compute_factor(self.working_weights)
        loss = self.deviance - 2 * float(np.log(np.abs(self._factor.diagonal())).sum())
        self.loss = loss if np.isfinite(loss) else np.inf

    @cached_property
    def information(self) -> Floats:
        return self._factor.T @ self._factor

    @cached_property
    def _whitener(self) -> Floats:
        return solve_upper(self._factor, np.eye(len(self._factor))).T

    @cached_property
    def leverage(self) -> Floats:
        x = self._problem.x.values
        starts = range(0, len(x), _BLOCK_ROW_COUNT)
        blocks = (self._whitener @ x[start : start + _BLOCK_ROW_COUNT].T for start in starts)
        return self.working_weights * np.hstack([np.einsum("ij,ij->j", b, b) for b in blocks])

    @cached_property
    def gradient(self) -> Floats:
        obs, mu = self._problem.obs, self._mu
        return -2 * self._problem.x.rmatvec(obs.weights * (obs.y - mu) + self.leverage * (0.5 - mu))

    @cached_property
    def hessian(self) -> Floats:
        """Exact for a small problem; otherwise the penalty's part is exact only if saturated."""
        x, leverage = self._problem.x, self.leverage
        if not self._problem.is_small:
            if leverage.max() < _SMALL_LEVERAGE:
                return 2 * self.information
            return 2 * x.compute_gram(self.working_weights + leverage * self._variance)
        whitened, slopes = self._whitener @ x.values.T, self.working_weights * (1 - 2 * self._mu)
        products = (whitened[:, None] * whitened).reshape(x.p**2, x.n)
        derivatives = products @ (slopes[:, None] * x.values)
        weights = 2 * self.working_weights - leverage * (1 - 6 * self._variance)
        return x.compute_gram(weights) + derivatives.T @ derivatives

    def compute_step(self, damping: float, /) -> NewtonStep:
        basis = self._basis
        return compute_newton_step(self.gradient @ basis, basis.T @ self.hessian @ basis)


def solve_firth(problem: GlmProblem, start: Floats | None) -> GlmEstimate:
    """Fit independent columns; a `solver` for `fit_glm`. The deviance is not penalized."""
    firth, identity = FirthProblem(problem), np.eye(problem.x.p)
    # The least-squares start cancels any offset, which could otherwise underflow the weights.
    target = special.logit(problem.mustart) - problem.obs.offset
    origin = firth.x.rmatvec(problem.obs.weights * target)
    result = firth.minimize_from(origin if start is None else firth.factor @ start, identity)
    point = result.last
    if result.converged:  # The line search stops one step short of full precision.
        point = firth.evaluate_at(point.coordinates + point.compute_step(0.0).direction)
    weights, family = point.working_weights, problem.family
    return GlmEstimate(
        family,
        point.eta,
        family.link.linkinv(point.eta),
        problem.x.compute_factor(weights),
        weights,
        coef=firth.inverse @ point.coordinates,
        deviance=max(point.deviance, 0.0),
        converged=result.converged,
        iterations=result.iterations,
    )
