"""Selection among generalized linear models."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cmcformula.likelihoods.glm.absorption.fitter import fit_absorbed
from cmcformula.likelihoods.glm.absorption.objective import build_absorbed_objective
from cmcformula.likelihoods.glm.absorption.solver import AbsorbingSolver
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.objective import GlmRows
from cmcformula.likelihoods.glm.scale import GammaScale, PearsonScale, ProfiledScale, QuasiScale
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import LossTraits, SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)
from cmcformula.search import Objective

type EstimateGetter = Callable[[], GlmEstimate]

SCALE_BY_POWER: dict[float | None, type[ProfiledScale]] = {2: GammaScale, 3: PearsonScale}


class GlmSubmodelFitter(SubmodelFitter):
    """Warm-starts from the full model, and refits from the default start if that misses `loss`."""

    @property
    def _is_absorbed(self) -> bool:
        return isinstance(self.solver, AbsorbingSolver)

    def fit(self, columns: Sequence[int], loss: float | None = None) -> GlmEstimate:
        x = self.build_matrix(columns)
        if loss is not None and not self._is_absorbed:
            estimate = self._fit_from_start(x, self._compute_start(columns))
            max_loss = loss + 1e-8 * abs(loss)
            if estimate.converged and self.selection_loss.compute_loss(estimate) <= max_loss:
                return estimate
        return self.solver.fit(x)

    def _fit_from_start(self, x: Floats, start: Floats | None) -> GlmEstimate:
        return self.likelihood.fit(x, start)

    def _compute_start(self, columns: Sequence[int]) -> Floats | None:
        """Minimise the full model's quadratic approximation over the submodel's coefficients."""
        if self._quadratic_factor is None:
            return None
        indices = self.get_column_indices(columns)
        factor = compute_r_factor([self._quadratic_factor[:, [*indices, -1]]])
        if not find_independent_columns(factor[:, :-1]).all():
            return None
        return solve_upper(factor[: len(indices), :-1], factor[: len(indices), -1])

    @cached_property
    def _quadratic_factor(self) -> Floats | None:
        """The R factor of the full model's last scoring step, with its response as a column."""
        obs = self.likelihood.obs
        if self.x.shape[1] >= obs.n - 1:
            return None
        if (full := self.get_full_estimate()).separation or full.on_boundary:
            return None
        ones = np.ones((len(self.x), int(self.intercept)))
        return compute_r_factor([ones, self.x, full.eta - obs.offset], full.working_weights)

    @np.errstate(invalid="ignore")
    def compute_covariance_root(self, columns: Sequence[int], estimate: GlmEstimate) -> Floats:
        return estimate.root * np.sqrt(estimate.dispersion)

    def compute_extras(self, columns: Sequence[int], estimate: GlmEstimate) -> dict[str, Any]:
        return {}

    def build_recoding(self, coding: Floats) -> Floats:
        return coding

    def compute_fold_sort_key(self) -> Floats:
        if not self.get_full_estimate().separation:
            return self.get_full_estimate().eta
        # A separated fit has tied fitted values, so use those of least squares.
        obs, gaussian = self.likelihood.obs, resolve_family("gaussian")
        if self._is_absorbed:
            return fit_absorbed(self.x, obs, gaussian).eta
        return fit_glm(self.build_matrix(range(self.x.shape[1])), obs, gaussian).eta

    def compute_wald_distance(self, columns: Sequence[int], loss: float) -> float:
        """Compute the Wald distance from `eta`, which does not depend on the column coding."""
        full = self.get_full_estimate()
        return float(full.working_weights @ (self.fit(columns).eta - full.eta) ** 2)


class GlmLoss(SelectionLoss):
    """The `SelectionLoss` of a GLM, which is its deviance."""

    fitter_class = GlmSubmodelFitter

    @property
    def traits(self) -> LossTraits:
        return LossTraits(
            has_constant_variance=self.likelihood.family.is_gaussian,
            requires_kept_terms=isinstance(self.solver, AbsorbingSolver),
        )

    def compute_loss(self, estimate: GlmEstimate) -> float:
        return estimate.deviance

    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        obs, family, start = self.likelihood.obs, self.likelihood.family, int(fitter.intercept)
        if isinstance(self.solver, AbsorbingSolver):
            return build_absorbed_objective(fitter.x, obs, family, fitter.factor[start:, start:-1])
        rows = GlmRows.from_fitter(fitter, family)
        build = rows.build_objective if rows.supports_kernel else rows.build_nested_objective
        return build(family)

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: EstimateGetter
    ) -> LossScale:
        obs, family = self.likelihood.obs, self.likelihood.family
        if not family.estimates_dispersion:
            return LossScale(full_loss, -2 * float(family.compute_loglik(obs, 0.0)))
        scale_type = QuasiScale if family.quasi else SCALE_BY_POWER.get(family.power, ProfiledScale)
        return scale_type(self, full_loss, rank, get_full_estimate)

    def check_region(self, region: str) -> None:
        if not self.likelihood.family.estimates_dispersion:
            super().check_region(region)

    def compute_variance_ratio(self, estimate: GlmEstimate) -> float:
        variances = estimate.family.variance(estimate.mu[self.likelihood.obs.weights > 0])
        return float(variances.max() / max(variances.min(), 1e-16 * variances.max()))
