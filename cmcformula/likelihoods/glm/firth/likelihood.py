"""The `Likelihood` of ``glm(..., firth=True)``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.firth.fitter import solve_firth
from cmcformula.likelihoods.glm.firth.results import FirthFitted
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording


@dataclass(frozen=True)
class FirthGLM(GLM):
    """Logistic regression with Jeffreys' prior as a penalty, whose estimates are always finite."""

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood, is_robust: bool) -> Self:
        """Return the penalized form of `likelihood`, or raise CmcError if it has none."""
        if type(likelihood) is not GLM or not likelihood.family.is_logistic:
            raise CmcError(
                "firth=True requires family='binomial' with the logit link and no random effects, "
                f"but this is {likelihood.wording.model}; pass firth=False"
            )
        if is_robust:
            raise CmcError(
                "firth=True assumes independent rows, so it cannot be combined with cluster=, "
                "robust= or survey_weights=; pass firth=False, and merge any separated levels"
            )
        return cls(likelihood.family)

    @cached_property
    def wording(self) -> Wording:
        model = "logistic regression with Firth's penalized likelihood"
        return replace(super().wording, model=model, family=f"{self.family}, firth = TRUE")

    def rows(self, design: Design) -> Observations:
        if design.imputations:
            raise CmcError(
                "firth=True cannot be pooled over imputations: Rubin's rules assume normal "
                "estimates, which sparse levels violate; fit each completed data set separately"
            )
        return super().rows(design)

    def fit(self, x: Floats, start: Floats | None = None) -> GlmEstimate:
        return fit_glm(x, self.obs, self.family, start, solve_firth)

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        raise CmcError(
            "firth=True is not for a selection: penalized likelihoods of different models are not "
            "comparable, and the search's likelihood ratios are valid under separation. Select "
            "without it, and then use sel.model.update(firth=True)"
        )

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> FirthFitted:
        return FirthFitted(self, design, matrix, estimate)
