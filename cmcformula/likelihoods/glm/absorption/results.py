"""The results of a fit with an absorbed factor. They equal those of the formula with dummies.

The summary, the report and the residuals never build the dense dummies.
"""

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from cmcformula.formula import Design
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.absorption.coding import recode_estimate
from cmcformula.likelihoods.glm.absorption.fitter import AbsorbedNewtonSolver
from cmcformula.likelihoods.glm.absorption.sandwich import AbsorbedWaldInference
from cmcformula.likelihoods.glm.absorption.solver import AbsorbedMatrix, AbsorbingSolver
from cmcformula.likelihoods.glm.results.diagnostics import GlmDiagnostics
from cmcformula.likelihoods.glm.results.inference import GlmInference
from cmcformula.likelihoods.interfaces.inference import compute_critical_value
from cmcformula.likelihoods.rounded_copies import project_rounded_copies
from cmcformula.likelihoods.wald.formatter import use_wald_inference
from cmcformula.numerics.linalg import Bools, Floats

# The absolute tolerance on a profile limit's signed root deviance, and the iteration limit.
_LIMIT_TOLERANCE, _MAX_ITERATIONS = 1e-3, 8
# The maximum level count for profile intervals of level coefficients; more would take minutes.
_MAX_PROFILED_LEVELS = 300


def fit_absorbed_model(solver: AbsorbingSolver, design: Design) -> Fitted:
    matrix: Any = AbsorbedMatrix(solver, design)
    estimate = recode_estimate(matrix.estimate, matrix.x, solver.obs, matrix.is_dummy)
    model = solver.likelihood.make_fitted(design, matrix, estimate)
    model.components = model.components._replace(
        inference=AbsorbedInference, diagnostics=AbsorbedDiagnostics
    )
    if solver.obs.robust:
        use_wald_inference(model, AbsorbedWaldInference)
    return model


class AbsorbedDiagnostics(GlmDiagnostics):
    model: Any

    def _find_rounded_copies(self) -> list[str]:
        matrix, obs = self.model.matrix, self.model.obs
        projected = project_rounded_copies(matrix.x, obs.weights > 0, obs.level)
        names = compress(matrix.names, ~matrix.is_dummy)
        return list(compress(names, (projected != matrix.x).any(axis=0)))

    def _compute_leverage(self) -> Floats:
        matrix, obs, fit = self.model.matrix, self.model.obs, self.model.matrix.estimate
        whitened = matrix.demean_columns() @ fit.root
        weights = fit.working_weights
        totals = obs.sum_by_level(weights)[obs.level]
        return weights * (1 / np.where(totals > 0, totals, 1) + np.vecdot(whitened, whitened))


class AbsorbedInference(GlmInference):
    model: Any

    def _compute_variances(self) -> Floats:
        estimate = self.model.estimate
        return estimate.sparse_root.power(2).sum(axis=1) * estimate.dispersion

    def compute_block(self, mask: Bools) -> Floats:
        root = self.model.estimate.sparse_root[mask]
        return (root @ root.T).toarray() * self.model.estimate.dispersion

    def compute_intervals(self, level: float, method: str) -> Floats:
        if method != "profile" or self.model.family.is_least_squares:
            return super().compute_intervals(level, method)
        if self.model.matrix.is_dummy.sum() <= _MAX_PROFILED_LEVELS:
            return self._dense_model.inference.compute_intervals(level, method)
        return self.compute_displayed_intervals(level)

    @cached_property
    def _dense_model(self) -> Fitted:
        likelihood, matrix = self.model.likelihood, self.model.matrix
        return likelihood.make_fitted(self.model.design, matrix, likelihood.fit(matrix.values))

    def compute_displayed_intervals(self, level: float) -> Floats:
        """Compute profile intervals for the slopes; Wald ones for the levels and the intercept."""
        model, fit, is_dummy = self.model, self.model.matrix.estimate, self.model.matrix.is_dummy
        if model.family.is_least_squares:
            return super().compute_displayed_intervals(level)
        is_slope = model.layout.is_term_coefficient & ~is_dummy
        columns, is_estimable = np.flatnonzero(is_slope[~is_dummy]), ~np.isnan(fit.coef)
        # Use `_dense_model` if a slope is infinite or aliased with the levels.
        is_same = np.array_equal(model.estimate.coef[is_slope], fit.coef[columns], equal_nan=True)
        if not is_same or (fit.separation and fit.separation.columns.any()):
            return self._dense_model.inference.compute_intervals(level, "profile")
        cutoff, limits = compute_critical_value(level), super().compute_intervals(level, "wald")
        for row, column in zip(np.flatnonzero(is_slope), columns, strict=True):
            if is_estimable[column]:
                j = int(is_estimable[:column].sum())
                limits[row] = [self._solve_profile_limit(j, sign * cutoff) for sign in (-1, 1)]
        return limits

    def _solve_profile_limit(self, j: int, target: float) -> float:
        """Solve for the estimable slope `j` whose signed root deviance is `target`, by secants."""
        model, fit = self.model, self.model.matrix.estimate
        is_estimable = ~np.isnan(fit.coef)
        is_active = (model.obs.weights > 0) & ~fit.is_infinite[model.obs.level]
        obs, coef = model.obs.take(is_active), fit.coef[is_estimable]
        x = np.asfortranarray(model.matrix.x[:, is_estimable][is_active])
        is_free, direction = np.arange(len(coef)) != j, fit.root @ fit.root[j]
        shift, previous = target * np.sqrt(direction[j] * fit.dispersion), (0.0, 0.0)
        for _ in range(_MAX_ITERATIONS):
            delta = shift * direction / direction[j]
            start = np.r_[np.nan_to_num(fit.effects) - fit.means @ delta, (coef + delta)[is_free]]
            shifted = replace(obs, offset=obs.offset + (coef[j] + shift) * x[:, j])
            with np.errstate(all="ignore"):
                solver = AbsorbedNewtonSolver(x[:, is_free], shifted, model.family)
                increase = solver.run_newton(start)[0].loss - fit.deviance
                root = np.copysign(np.sqrt(max(increase, 0) / fit.dispersion), target)
                step = (target - root) * (shift - previous[0]) / (root - previous[1])
            shift, previous = shift + np.clip(step, *sorted((-shift / 2, shift))), (shift, root)
            if not abs(root - target) > _LIMIT_TOLERANCE:
                break
        return float(coef[j] + shift)
