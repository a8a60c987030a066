"""A fitted GLM."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cmcformula.likelihoods.fitted import Components, FitStatistics, Fitted
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.results.diagnostics import GlmDiagnostics
from cmcformula.likelihoods.glm.results.formatter import GlmFormatter
from cmcformula.likelihoods.glm.results.inference import GlmInference
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.likelihood import GLM  # noqa: F401


class GlmFitted(Fitted["GLM", GlmEstimate]):
    components = Components(GlmInference, GlmDiagnostics, GlmFormatter)

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def x(self) -> Floats:
        """The columns that are not aliased."""
        x = self.matrix.values
        return x if self.is_estimable.all() else x[:, self.is_estimable]

    @cached_property
    def statistics(self) -> FitStatistics:
        estimate = self.estimate
        return super().statistics._replace(dispersion=estimate.dispersion, theta=estimate.theta)

    @cached_property
    def null_deviance(self) -> float:
        obs, family = self.obs.drop_zero_weights(), self.estimate.family
        if self.design.intercept and obs.offset.any():
            return fit_glm(np.ones((obs.n, 1)), obs, family).deviance
        with np.errstate(all="ignore"):
            if self.design.intercept:
                mu = np.full(obs.n, np.average(obs.y, weights=obs.weights))
            else:
                mu = family.link.linkinv(obs.offset)
            return float(obs.weights @ family.compute_unit_deviance(obs.y, mu))
