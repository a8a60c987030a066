"""Prediction and serialization for ordinal and multinomial models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.formula import DesignSpec, NewData
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_unique_strings,
    validate_member,
    validate_type,
)
from cmcformula.likelihoods.categorical.ordinal.links import (
    LINKS,
    allocate_margin_state,
    compute_margins,
)
from cmcformula.likelihoods.estimate import Ensemble, Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import Extras, Prediction, PredictionModel
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class CategoricalPrediction(PredictionModel, ABC):
    types: ClassVar[tuple[str, ...]] = ("class", "probs", "response", "link")
    averaged_types = types
    has_standard_errors = False
    is_ordered: ClassVar[bool]

    link: str

    @abstractmethod
    def compute_log_probabilities(
        self, parameters: Parameters, x: Floats, offset: Floats
    ) -> Floats:
        """Return a matrix with a column for each level."""

    def compute_probabilities(self, parameters: Parameters, rows: NewData) -> Floats:
        values = np.exp(self.compute_log_probabilities(parameters, rows.values, rows.offset))
        # NaN would not propagate through a model without predictors.
        values[np.isnan(rows.values).any(axis=1) | np.isnan(rows.offset)] = np.nan
        return values

    def predict(self, parameters: Parameters, rows: NewData, kind: str, se_fit: bool) -> Prediction:
        if kind == "link":
            return super().predict(parameters, rows, kind, se_fit)
        if se_fit:
            remedy = "use type='link', or plot('effects')"
            raise_unsupported(self, f"se_fit with type={kind!r}", remedy)
        levels = list(parameters.extras["levels"])
        table = pd.DataFrame(self.compute_probabilities(parameters, rows), rows.index, levels)
        return self._predict_class(table, parameters.extras) if kind == "class" else table

    def average_predictions(
        self, models: Ensemble, weights: Floats, rows: NewData, kind: str, **options: Any
    ) -> Prediction:
        if kind != "class":
            return super().average_predictions(models, weights, rows, kind)
        probabilities = super().average_predictions(models, weights, rows, "probs")
        return self._predict_class(probabilities, models.extras[0])

    def _predict_class(self, probabilities: Prediction, extras: Extras) -> pd.Series:
        """Return the most probable level; of levels that tie within rounding error, the first."""
        values = probabilities.to_numpy().round(12)
        codes = np.where(np.isnan(values).any(axis=1), -1, values.argmax(axis=1))
        classes = pd.Categorical.from_codes(codes, list(extras["classes"]), self.is_ordered)
        return pd.Series(classes, probabilities.index, name="fit")

    def to_dict(self, extras: Extras) -> JsonObject:
        return {"link": self.link} | {key: list(extras[key]) for key in ("levels", "classes")}

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        levels, labels = read_unique_strings(stored["levels"]), stored["classes"]
        classes = [validate_type(c, str, int, float, bool) for c in validate_type(labels, list)]
        is_consistent = 1 < len(levels) == len(classes) == len(set(classes))
        check_condition(is_consistent, "the classes are not the levels")
        extras = {"levels": list(levels), "classes": classes}
        if cls.is_ordered:
            count = sum(c.column is None for c in parameters.layout)
            check_condition(count == len(levels) - 1, "the thresholds do not match the levels")
            return cls("ordinal", validate_member(stored["link"], tuple(LINKS))), extras
        is_consistent = {c.y_level for c in parameters.layout} in (set(), set(levels[1:]))
        check_condition(is_consistent, "the coefficients have other levels")
        return cls("multinomial", validate_member(stored["link"], ("logit",))), extras

    def count_outcomes(self, model: Fitted, case_counts: Floats) -> Floats:
        return np.bincount(model.design.categories.codes, case_counts).astype(float)


class OrdinalPrediction(CategoricalPrediction):
    types = (*CategoricalPrediction.types, "terms")
    is_ordered = True

    @np.errstate(all="ignore")
    def compute_log_probabilities(
        self, parameters: Parameters, x: Floats, offset: Floats
    ) -> Floats:
        eta = parameters.compute_linear_predictor(x) + offset
        thresholds = parameters.coef[[each.column is None for each in parameters.layout]]
        state = allocate_margin_state(np.ones(len(eta)))
        log_probabilities = np.empty((len(eta), len(thresholds) + 1))
        for level, column in enumerate(log_probabilities.T):
            state.margin[:] = compute_margins(thresholds, np.full(len(eta), level), eta)
            LINKS[self.link][0](state)
            column[:] = -state.loss
        return log_probabilities


class MultinomialPrediction(CategoricalPrediction):
    is_ordered = False

    def _compute_log_odds(self, parameters: Parameters, x: Floats, offset: Floats) -> Floats:
        levels = parameters.extras["levels"][1:]
        return np.column_stack([parameters.compute_linear_predictor(x, k) + offset for k in levels])

    @np.errstate(invalid="ignore")
    def compute_log_probabilities(
        self, parameters: Parameters, x: Floats, offset: Floats
    ) -> Floats:
        odds = np.column_stack([np.zeros(len(x)), self._compute_log_odds(parameters, x, offset)])
        return special.log_softmax(odds, axis=1) if len(x) else odds

    def predict(self, parameters: Parameters, rows: NewData, kind: str, se_fit: bool) -> Prediction:
        """For type="link", predict the log odds of each level against the first."""
        if kind != "link":
            return super().predict(parameters, rows, kind, se_fit)
        x, levels = rows.values, list(parameters.extras["levels"][1:])
        fit = pd.DataFrame(self._compute_log_odds(parameters, x, rows.offset), rows.index, levels)
        if not se_fit:
            return fit
        errors = np.column_stack([parameters.compute_std_errors(x, level) for level in levels])
        return pd.concat({"fit": fit, "se_fit": 0 * fit.abs() + errors}, axis=1)
