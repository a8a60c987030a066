"""The likelihood of a response in categories, whether or not they are ordered."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cmcformula.formula import Design
from cmcformula.likelihoods.categorical.fitter import CategoricalObjectiveFunction
from cmcformula.likelihoods.categorical.loss import CategoricalLoss, CategoricalObjective
from cmcformula.likelihoods.categorical.prediction import CategoricalPrediction
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.estimate import Estimate, Parameters
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.outcomes import CategoricalOutcome, OrderedCategories
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, find_independent_columns
from cmcformula.numerics.outliers import compute_max_scaled_range
from cmcformula.search.objective import NestedObjective, Objective, round_to_power_of_two

# With a larger `compute_max_scaled_range`, an outlier would dominate the search's Hessian so that
# the other rows are lost to rounding.
_MAX_SCALED_RANGE = 1e10


@dataclass(frozen=True, kw_only=True)
class CategoricalEstimate(Estimate):
    """``root @ root.T`` is the covariance of the estimable coefficients.

    `separated` counts the margins that diverge to infinity, `separated_rows` counts their rows, and
    `infinite` marks the coefficients that the other margins do not determine.
    """

    root: Floats
    infinite: Mask
    separated: int = 0
    separated_rows: int = 0


type CategoricalProblem = tuple[CategoricalObjectiveFunction, Floats, Ints]


@dataclass(frozen=True)
class Categorical(Likelihood[CategoryRows, CategoricalEstimate]):
    """A row of weight w counts as w cases."""

    aliases_rounded_copies = has_one_maximum = has_survey_df = True
    loss_class: ClassVar[type[CategoricalLoss]]
    prediction_class: ClassVar[type[CategoricalPrediction]]

    link: str = "logit"

    @abstractmethod
    def build_problem(self, x: Floats) -> CategoricalProblem:
        """Return (objective, origin, source) for the columns `x`.

        The coefficients in R's order are ``origin + parameters[source]``; NaN if aliased.
        """

    def make_prediction_model(self) -> CategoricalPrediction:
        return self.prediction_class(self.name, self.link)

    @property
    def nobs(self) -> float:
        if self.obs.robust and self.obs.robust.is_survey:
            return self.obs.n
        cases = float(self.obs.weights.sum())
        return round(cases) if cases.is_integer() else cases

    @cached_property
    def _order(self) -> Codes:
        indices = np.flatnonzero(self.obs.weights)
        return indices[np.argsort(self.obs.codes[indices].astype(np.int8), kind="stable")]

    @cached_property
    def sorted_rows(self) -> CategoryRows:
        """The rows with positive weight, sorted by level."""
        return self.obs.take(self._order)

    @property
    def loss_scale(self) -> float:
        return round_to_power_of_two(self.sorted_rows.weights.mean())

    def find_independent_columns(self, x: Floats) -> tuple[Mask, Floats]:
        """Return the mask of the estimable columns, and their values in `sorted_rows`."""
        is_estimable = find_independent_columns(compute_r_factor([x], self.obs.weights))
        return is_estimable, x[:, is_estimable][self._order]

    def fit(self, x: Floats, start: Floats | None = None) -> CategoricalEstimate:
        objective, origin, source = self.build_problem(x)
        is_estimable, initial = ~np.isnan(origin), np.zeros(objective.n_parameters)
        if start is not None:
            proposed = initial.copy()
            proposed[source[is_estimable]] = np.nan_to_num(start - origin)[is_estimable]
            initial = min(initial, proposed, key=objective.compute_loss)
        result = objective.maximise_likelihood(initial)
        coef, infinite = origin.copy(), np.zeros_like(is_estimable)
        coef[is_estimable] += result.coef[source[is_estimable]]
        infinite[is_estimable] = result.is_infinite[source[is_estimable]]
        return CategoricalEstimate(
            coef=coef,
            loglik=-result.loss * self.loss_scale / 2,
            converged=result.converged,
            iterations=result.iterations,
            unbounded=bool(result.is_separated.any() or not self.obs.level_weights.all()),
            root=objective.compute_covariance_root(result.coef)[source[is_estimable]],
            infinite=infinite,
            separated=int(result.is_separated.sum()),
            separated_rows=int(result.is_separated.any(axis=0).sum()),
        )

    def covariance(self, x: Floats, estimate: CategoricalEstimate) -> Floats:
        return estimate.root @ estimate.root.T

    def compute_scores(self, x: Floats, estimate: CategoricalEstimate) -> Floats:
        objective, origin, source = self.build_problem(x)
        is_estimable, scores = ~np.isnan(origin), np.zeros((len(x), estimate.rank))
        if objective.n_parameters:
            parameters, indices = np.zeros(objective.n_parameters), source[is_estimable]
            parameters[indices] = (estimate.coef - origin)[is_estimable]
            scores[self._order] = objective.compute_scores(parameters)[:, indices]
        return scores

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        return _CategoricalSelectionLoss(self)

    def make_fold_scorer(self) -> FoldScorer:
        return _CategoricalFoldScorer(self)

    def compute_extras(self, x: Floats, estimate: CategoricalEstimate) -> Mapping[str, Any]:
        return {"levels": list(self.obs.levels), "classes": list(self.obs.classes)}


class _CategoricalFoldScorer(FoldScorer[Categorical]):
    @property
    def frequency_weights(self) -> Floats:
        return self.likelihood.obs.weights

    @property
    def stratification_values(self) -> Floats:
        return self.likelihood.obs.y

    @property
    def outcome(self) -> CategoricalOutcome:
        obs, model = self.likelihood.obs, self.likelihood.make_prediction_model()
        outcome_class = OrderedCategories if model.is_ordered else CategoricalOutcome
        return outcome_class(obs, obs.levels, model.compute_probabilities)

    def compute_deviance(self, x: Floats, estimate: CategoricalEstimate) -> float:
        likelihood, model = self.likelihood, self.likelihood.make_prediction_model()
        obs, is_used = likelihood.obs.drop_zero_weights(), likelihood.obs.weights > 0
        # Only a model without an intercept can have no columns.
        layout = likelihood.coefficients([""] * x.shape[1], x.shape[1] > 0)
        parameters = Parameters(layout, estimate.coef, None, likelihood.compute_extras(x, estimate))
        log_probabilities = model.compute_log_probabilities(parameters, x[is_used], obs.offset)
        return float(-2 * obs.weights @ log_probabilities[np.arange(obs.n), obs.codes])

    def compute_held_out_deviance(
        self, x: Floats, estimate: CategoricalEstimate, training: Mask, scored: Mask
    ) -> float:
        """Skip levels absent from the `training` rows, which have probability 0 in any model."""
        obs = self.likelihood.obs
        is_seen = np.isin(obs.y, obs.y[training & (obs.weights > 0)])
        return self._compute_subset_deviance(x, estimate, scored & is_seen)


class _CategoricalSelectionLoss(SelectionLoss[Categorical]):
    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        likelihood, factor, intercept = self.likelihood, fitter.factor, fitter.intercept
        obs, x = likelihood.sorted_rows.drop_empty_levels(), fitter.x[likelihood._order]
        fit, scale = fitter.compute_loss, min(1.0, likelihood.loss_scale)
        lacks_level = len(obs.levels) < len(likelihood.obs.levels) and not intercept
        if len(obs.levels) < 2 or lacks_level or compute_max_scaled_range(x) > _MAX_SCALED_RANGE:
            return NestedObjective(factor, intercept, obs.n, fit, scale=scale)
        loss = likelihood.loss_class(obs, scale, likelihood.link, intercept)
        return CategoricalObjective(
            factor, intercept, obs.n, fit, scale=scale, x=x, start=np.zeros(0), loss=loss,
            rounding_error=4e-15 * loss.weight.sum(), n_extra=loss.n_extra, stride=loss.stride,
            defers_hessian=loss.stride > 1,
        )  # fmt: skip
