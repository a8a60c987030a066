"""Resampling for generalized linear models."""

from dataclasses import replace
from typing import Any

import numpy as np

from cmcformula.likelihoods.glm.absorption.fitter import AbsorbedEstimate
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.outcomes import MeanOutcome, Outcome, ProbabilityOutcome
from cmcformula.likelihoods.rows import Mask, is_whole
from cmcformula.numerics.linalg import Floats


class GlmFoldScorer(FoldScorer):
    """The scorer of any likelihood that has a GLM `family`."""

    @property
    def frequency_weights(self) -> Floats | None:
        obs, family = self.likelihood.obs, self.likelihood.family
        if family.estimates_dispersion:
            return None
        if (obs.trials != 1).any():
            return obs.weights / np.where(obs.trials > 0, obs.trials, 1)
        if is_whole(obs.y[obs.weights > 0]):
            return obs.weights
        # The weights of a rate are exposures, and integer weights of a proportion are trials.
        is_binomial = family.distribution == "binomial"
        return obs.weights if is_binomial and not is_whole(obs.weights) else None

    @property
    def can_be_unbounded(self) -> bool:
        return bool(self.likelihood.family.compute_recession_signs(self.likelihood.obs).any())

    @property
    def outcome(self) -> Outcome:
        family = self.likelihood.family
        outcome_class = ProbabilityOutcome if family.distribution == "binomial" else MeanOutcome
        return outcome_class(self.likelihood.obs, family.link, family.eta_range)

    def fix_level_effects(self, estimate: Any) -> Any:
        if not isinstance(estimate, AbsorbedEstimate):
            return self.likelihood
        obs = self.likelihood.obs
        offset = obs.offset + np.nan_to_num(estimate.effects)[obs.level]
        return replace(self.likelihood, obs=replace(obs, offset=offset))

    def find_predictable_rows(self, x: Floats, estimate: Any, training: Mask, rows: Mask) -> Mask:
        if not isinstance(estimate, AbsorbedEstimate):
            return super().find_predictable_rows(x, estimate, training, rows)
        obs = self.likelihood.obs
        weights = obs.weights * training
        rows = rows & (obs.sum_by_level(weights) > 0)[obs.level]
        null = obs.factorize(x, weights).null_basis
        residuals, scales = obs.demean_columns(x @ null, weights), np.abs(x) @ np.abs(null)
        mean_scales = obs.compute_level_means(scales, weights)[obs.level]
        return rows & ~(np.abs(residuals) > 1e-7 * (scales + mean_scales)).any(axis=1)

    def compute_held_out_deviance(
        self, x: Floats, estimate: Any, training: Mask, scored: Mask
    ) -> float:
        obs = self.fix_level_effects(estimate).obs.take(scored)
        eta = x[scored] @ np.nan_to_num(estimate.coef) + obs.offset
        return self.likelihood.family.compute_deviance(obs, eta)
