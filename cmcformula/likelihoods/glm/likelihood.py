"""The `Likelihood` of generalized linear models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.formula.coding.binary_response import validate_binary_labels
from cmcformula.likelihoods.glm.absorption.fitter import AbsorbedEstimate
from cmcformula.likelihoods.glm.absorption.solver import choose_solver
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.families.simulation import GlmSimulator
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.fold_scorer import GlmFoldScorer
from cmcformula.likelihoods.glm.prediction import GlmPrediction
from cmcformula.likelihoods.glm.results.fitted import GlmFitted
from cmcformula.likelihoods.glm.selection_loss import SCALE_BY_POWER, GlmLoss
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Rows
from cmcformula.likelihoods.sandwich import compute_eta_scores
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording

_PROVED_CONCAVE = {("binomial", "logit"), ("binomial", "probit"), ("poisson", "log")}
_PEARSON_WORDING = {
    "statistic": "excess deviance over the full model, divided by that model's Pearson dispersion,",
}
_QUASI_WORDING = _PEARSON_WORDING | {"best": "the lowest deviance", "criterion_prefix": "Q"}


@dataclass(frozen=True)
class GLM(Likelihood[Observations, GlmEstimate]):
    """A family whose only unknown parameters are the coefficients and a dispersion."""

    fitted_class: ClassVar[type[GlmFitted]] = GlmFitted

    family: Family

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def family_argument(self) -> Family:
        return self.family

    @cached_property
    def wording(self) -> Wording:
        family = self.family
        name = family.name.replace("_", " ")
        name += f" (power {family.power:g})" * (family.name == "tweedie")
        name += f" (theta {family.theta:g})" if family.theta else ""
        model = f"a generalized linear model ({name} family, {family.link.name} link)"
        overrides: dict[str, Any] = {}
        if family.quasi or family.power in SCALE_BY_POWER:
            overrides = _QUASI_WORDING if family.quasi else _PEARSON_WORDING
        return Wording(model=model, family=str(family), ratio=_get_ratio_name(family), **overrides)

    def rows(self, design: Design) -> Observations:
        if self.family.distribution == "binomial" and design.response_levels:
            label, kind = design.response_label, design.response_kind
            validate_binary_labels(label, design.response_levels, kind)
        rows = Rows(design.response, design.weights, design.offset)
        return self.family.build_observations(rows, design.response_levels, design.response_label)

    def fit(self, x: Floats, start: Floats | None = None) -> GlmEstimate:
        return fit_glm(x, self.obs, self.family, start)

    def covariance(self, x: Floats, estimate: GlmEstimate) -> Floats:
        root = estimate.root
        with np.errstate(over="ignore", invalid="ignore"):
            return root @ root.T * estimate.dispersion

    def compute_scores(self, x: Floats, estimate: GlmEstimate) -> Floats:
        """Compute the row scores at dispersion 1, with any absorbed effects eliminated."""
        obs: Any = self.obs
        x = x[:, ~np.isnan(estimate.coef)]
        if isinstance(estimate, AbsorbedEstimate):
            x = obs.demean_columns(x, estimate.working_weights, estimate.means)
        return x * compute_eta_scores(obs, estimate)[:, None]

    @property
    def extra_parameters(self) -> int:
        return self.family.quasi or self.family.extra_parameters

    def _build_response_column(self) -> Floats:
        return self.obs.y - self.obs.offset

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        # A user's subclass may override `fit`, which an absorbing solver would bypass.
        solver = choose_solver(self, design, keep) if design and type(self) is GLM else Solver(self)
        return GlmLoss(solver.likelihood, solver)

    @property
    def has_one_maximum(self) -> bool:
        return (self.name.removeprefix("quasi"), self.family.link.name) in _PROVED_CONCAVE

    def make_fold_scorer(self) -> GlmFoldScorer:
        return GlmFoldScorer(self)

    def make_simulator(self, dispersion: Any, theta: Any) -> GlmSimulator:
        if theta is not None:
            raise CmcError("theta is only for family='negative_binomial'; omit it")
        return GlmSimulator(self.family, dispersion)

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> GlmFitted:
        return self.fitted_class(self, design, matrix, estimate)

    def make_prediction_model(self) -> GlmPrediction:
        return GlmPrediction(self.name, self.family)


def _get_ratio_name(family: Family) -> str:
    if family.link.name != "log":
        return "Odds ratio" * (family.link.name == "logit")
    if family.distribution == "binomial":
        return "Risk ratio"
    is_count = family.distribution == "negative_binomial" or family.power == 1
    return "Rate ratio" if is_count else "Ratio of means"
