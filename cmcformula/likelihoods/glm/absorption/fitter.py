"""A GLM with an effect for each level. Newton's method eliminates their diagonal block."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cmcformula.likelihoods.glm.absorption.levels import LevelRows
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, compute_r_factor, solve_upper
from cmcformula.numerics.newton import STRICT_OPTIONS, NewtonStep, minimize_loss
from cmcformula.numerics.separation import Separation

# The distance of the means from 0 or 1 in a level with an infinite effect.
_LIMIT_TOLERANCE = 1e-12
# A row with less than this fraction of the deviance may be separated.
_NEGLIGIBLE_DEVIANCE = 1e-9
# Without this limit, a level with an extreme eta would force the line search to shorten every step.
_MAX_LEVEL_STEP = 5.0
_MIN_CURVATURE = 1e-200


@dataclass(frozen=True, kw_only=True)
class AbsorbedEstimate(GlmEstimate):
    """`coef` is NaN for columns that the levels span. `factor` is the R factor of the other columns
    minus their level `means`, under the working weights.

    `effects` is NaN for a level with zero weight. `is_infinite` marks the separated levels.
    """

    effects: Floats
    means: Floats
    is_infinite: Mask

    @property
    def rank(self) -> int:
        return super().rank + int(np.count_nonzero(~np.isnan(self.effects)))


def find_level_recession_signs(obs: LevelRows, family: Family) -> Floats:
    """Return each level's recession sign: -1 or 1 if all its rows have that sign, otherwise 0."""
    has_weight = obs.weights > 0
    sign_sums = obs.sum_by_level(family.compute_recession_signs(obs) * has_weight)
    return np.sign(sign_sums) * (np.abs(sign_sums) == obs.sum_by_level(has_weight.astype(float)))


class AbsorbedNewtonSolver:
    """Newton's method for independent columns and rows with positive weights.

    The coefficient vector holds the level effects, followed by the columns' coefficients.
    """

    def __init__(self, x: Floats, obs: LevelRows, family: Family) -> None:
        self.x, self.obs, self.family = x, obs, family
        self.half_deviance = family.make_half_deviance(obs.y)

    def solve_step(
        self, slopes: Floats, curvatures: Floats, max_step: float = np.inf
    ) -> NewtonStep:
        """Return the step that minimises a quadratic in the linear predictors."""
        obs, means = self.obs, self.obs.compute_level_means(self.x, curvatures)
        centred = obs.demean_columns(self.x, curvatures, means)
        factor = compute_r_factor([centred], curvatures)
        whitened = solve_upper(factor, slopes @ centred, transposed=True)
        direction = -solve_upper(factor, whitened)
        g, h = obs.sum_by_level(slopes), obs.sum_by_level(curvatures)
        level_steps = np.clip(-g / np.where(h > 0, h, 1), -max_step, max_step)
        decrease = float(whitened @ whitened - g @ level_steps)
        return NewtonStep(np.r_[level_steps - means @ direction, direction], decrease)

    def compute_start(self) -> Floats:
        """Return R's first scoring iterate, which is the solution for least squares."""
        obs, mu = self.obs, self.family.compute_starting_means(self.obs)
        eta = self.family.link.linkfun(mu)
        residuals, weights = self.family.compute_working_values(obs, eta, mu)
        return self.solve_step(-weights * (eta - obs.offset + residuals), weights).direction

    def run_newton(self, start: Floats | None = None) -> tuple[_AbsorbedIterate, int, bool]:
        """Return the optimum, the iteration count, and whether the iteration converged."""
        if self.family.is_least_squares:
            first = _AbsorbedIterate(self, self.compute_start())
            return _AbsorbedIterate(self, first.coef + first.compute_step(0.0).direction), 2, True
        loss_offset = 1e9 * self.family.compute_rounding_level(self.obs)
        options = replace(STRICT_OPTIONS, loss_offset=loss_offset)
        first = _AbsorbedIterate(self, self.compute_start() if start is None else start)
        result = minimize_loss(lambda coef: _AbsorbedIterate(self, coef), first, options)
        # The final step is below the tolerance, but still doubles the coefficients' correct digits.
        last = result.last
        refined = _AbsorbedIterate(self, last.coef + last.compute_step(0.0).direction)
        cutoff = last.loss + options.tolerance * options.compute_loss_scale(last.loss)
        return refined if refined.loss <= cutoff else last, result.iterations + 1, result.converged


class _AbsorbedIterate:
    def __init__(self, solver: AbsorbedNewtonSolver, coef: Floats) -> None:
        self.solver, self.coef, obs = solver, coef, solver.obs
        eta = coef[obs.level] + solver.x @ coef[obs.n_levels :] + obs.offset
        self._curve = solver.half_deviance(solver.family.link, eta)
        self.losses = 2 * obs.weights * next(self._curve)
        self.loss = float(self.losses.sum())

    def compute_step(self, damping: float, /) -> NewtonStep:
        return self._step

    @cached_property
    def _step(self) -> NewtonStep:
        slopes, curvatures = (self.solver.obs.weights * values for values in self._curve)
        max_step = np.inf if self.solver.family.is_least_squares else _MAX_LEVEL_STEP
        return self.solver.solve_step(slopes, np.maximum(curvatures, _MIN_CURVATURE), max_step)


@np.errstate(all="ignore")
def fit_absorbed(x: Floats, obs: LevelRows, family: Family) -> AbsorbedEstimate:
    """Fit like `fit_glm` on `x` and level dummies, for a convex deviance and an unbounded link."""
    keep = free = obs.factorize(x, obs.weights).is_estimable
    signs, has_weight = find_level_recession_signs(obs, family), obs.weights > 0
    is_active, is_undetermined = has_weight & (signs[obs.level] == 0), np.zeros_like(keep)
    if signs.any():
        free = keep.copy()
        free[keep] = obs.factorize(x[:, keep], obs.weights * is_active).is_estimable
    coef, effects = np.where(keep, 0.0, np.nan), np.zeros(obs.n_levels)
    deviance, iterations, converged, is_negligible = 0.0, 0, True, has_weight & ~is_active
    if is_active.any():
        active_x = np.asfortranarray(x[:, free][is_active])
        solver = AbsorbedNewtonSolver(active_x, obs.take(is_active), family)
        best, iterations, converged = solver.run_newton()
        (effects, coef[free]), deviance = np.split(best.coef, [obs.n_levels]), best.loss
        is_fitted_exactly = best.losses < _NEGLIGIBLE_DEVIANCE * (deviance + 1)
        can_separate = family.compute_recession_signs(solver.obs) != 0
        is_negligible[is_active] = can_separate & is_fitted_exactly
    if is_negligible.any():
        null_basis = obs.factorize(x[:, keep], obs.weights * ~is_negligible).null_basis
        is_undetermined[keep] = null_basis.any(axis=1)
    partial_eta = x[:, keep] @ coef[keep] + obs.offset
    # An infinite effect is represented by one that puts each mean of its level at the limit.
    min_margin = np.full(obs.n_levels, np.inf)
    np.minimum.at(min_margin, obs.level[has_weight], (signs[obs.level] * partial_eta)[has_weight])
    low, high = family.link.linkfun(np.array([_LIMIT_TOLERANCE, 1 - _LIMIT_TOLERANCE]))
    effects = np.where(signs == 0, effects, np.where(signs > 0, high, low) - signs * min_margin)
    eta = partial_eta + effects[obs.level]
    mu = family.link.linkinv(eta)
    rank = int(keep.sum() + np.count_nonzero(obs.sum_by_level(obs.weights)))
    residuals, weights = np.where(has_weight, family.compute_working_values(obs, eta, mu), 0)
    means = obs.compute_level_means(x[:, keep], weights)
    separation = None
    if is_undetermined.any() or signs.any():
        rows = is_negligible if is_undetermined.any() else has_weight & ~is_active
        separation = Separation(rows, np.nan_to_num(coef) * is_undetermined, is_undetermined)
    pearson = float(weights @ residuals**2) / (obs.n - rank) if obs.n > rank else np.nan
    return AbsorbedEstimate(
        coef=coef,
        effects=np.where(obs.sum_by_level(obs.weights) > 0, effects, np.nan),
        is_infinite=signs != 0,
        means=means,
        deviance=deviance,
        loglik=float(family.compute_loglik(obs.drop_zero_weights(), deviance)),
        eta=eta,
        mu=mu,
        factor=compute_r_factor([obs.demean_columns(x[:, keep], weights, means)], weights),
        working_weights=weights,
        dispersion=pearson if family.has_t_tests else 1.0,
        family=family,
        converged=converged,
        iterations=iterations,
        separation=separation,
    )
