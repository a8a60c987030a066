"""The `Likelihood` of negative binomial models with an estimated theta."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cmcformula.arguments import is_number
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.glm.families.simulation import GlmSimulator
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.fold_scorer import GlmFoldScorer
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.glm.selection_loss import EstimateGetter, GlmLoss, GlmSubmodelFitter
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.negative_binomial.fitter import fit_with_theta
from cmcformula.likelihoods.negative_binomial.objective import build_theta_objective
from cmcformula.likelihoods.negative_binomial.results import NegativeBinomialFitted
from cmcformula.numerics.linalg import Floats
from cmcformula.search import Objective


@dataclass(frozen=True)
class NegativeBinomial(GLM):
    fitted_class = NegativeBinomialFitted

    def fit(self, x: Floats, start: Floats | None = None) -> GlmEstimate:
        return fit_with_theta(x, self.obs, self.family, start)

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        return _NegativeBinomialLoss(self)

    def make_fold_scorer(self) -> GlmFoldScorer:
        return _ThetaFoldScorer(self)

    def make_simulator(self, dispersion: Any, theta: Any) -> GlmSimulator:
        simulator = GlmSimulator(self.family, dispersion)
        if not (is_number(theta) and theta > 0):
            raise CmcError(
                f"theta, the true shape, must be a positive number, such as theta=2, not {theta!r}"
            )
        return replace(simulator, family=replace(self.family, theta=float(theta)))


class _ThetaFoldScorer(GlmFoldScorer):
    def fix_nuisance_parameters(self, get_full_estimate: EstimateGetter) -> GLM:
        return GLM(get_full_estimate().family, obs=self.likelihood.obs)


class _ThetaSubmodelFitter(GlmSubmodelFitter):
    def _fit_from_start(self, x: Floats, start: Floats | None) -> GlmEstimate:
        glm = self.likelihood
        return fit_with_theta(x, glm.obs, glm.family, start, self.get_full_estimate().theta)


class _NegativeBinomialLoss(GlmLoss):
    """-2 loglik, because deviances at different values of theta are not comparable."""

    fitter_class = _ThetaSubmodelFitter

    def compute_loss(self, estimate: GlmEstimate) -> float:
        return -2 * estimate.loglik

    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        return build_theta_objective(fitter)

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: EstimateGetter
    ) -> LossScale:
        return _ThetaProfiledScale(full_loss)


class _ThetaProfiledScale(LossScale):
    @property
    def notes(self) -> list[str]:
        return [
            "Each model has its own theta, so deviances cannot be compared between models; "
            "LR, AIC and BIC can."
        ]

    def compute_deviance(self, loss: Floats) -> None:
        return None
