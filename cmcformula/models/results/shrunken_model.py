"""A selected model whose slopes are shrunk by its optimism-corrected calibration slope."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.aliases import PREDICT_RULES, accept_aliases
from cmcformula.arguments import validate_flag
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import Prediction
from cmcformula.likelihoods.layout import build_label_columns
from cmcformula.likelihoods.scoring.factory import make_scorer
from cmcformula.models.postestimation.data_scores import DataScores, FittedWeights, score_new_data
from cmcformula.models.postestimation.prediction import Predictor, get_training_rows
from cmcformula.models.serialization.model_file import write_model_file
from cmcformula.models.serialization.saved_model import remove_inference, serialize_model
from cmcformula.report.document import Paragraph, Preformatted, Summary, SummaryMixin
from cmcformula.report.summaries.validation_summary import build_shrinkage_block


class ShrunkenModel(SummaryMixin):
    """The model of `Validation.shrunken_model`. It has no standard errors, tests or intervals.

    Attributes
    ----------
    formula, terms, nobs, notes
        As in `Fit`.
    shrinkage : float
        The factor that multiplies every slope.
    """

    def __init__(self, model: Fitted, shrinkage: float, selection_note: str) -> None:
        self._model, self.shrinkage = model, shrinkage
        self._parameters = _shrink_parameters(model, shrinkage)
        self.formula, self.terms = model.design.formula, model.layout.term_labels
        self.nobs = model.likelihood.nobs
        note = (
            f"The slopes were shrunk by a factor of {shrinkage:.3f}, and any intercept, thresholds "
            "or baseline hazard were estimated again. The shrunken coefficients have no standard "
            "errors."
        )
        self.notes = (selection_note, note, *map(str, model.warnings))

    @property
    def _predictor(self) -> Predictor:
        return replace(Predictor.from_fitted(self._model), parameters=self._parameters)

    @property
    def coef(self) -> pd.Series:
        """The shrunken coefficients; NaN where a column is aliased."""
        names = self._model.layout.names
        return pd.Series(self._parameters.coef, names, name="estimate", copy=True)

    def tidy(self) -> pd.DataFrame:
        """Return a table of each coefficient's `term` and `estimate`."""
        labels = build_label_columns(self._parameters.layout)
        return pd.DataFrame(labels | {"estimate": self._parameters.coef.copy()})

    @accept_aliases(PREDICT_RULES)
    def predict(
        self,
        newdata: Any = None,
        type: str | None = None,
        se_fit: bool = False,
        *,
        unseen: str = "error",
        **options: Any,
    ) -> Prediction:
        """Compute predictions; see `Fit.predict`. `se_fit` and intervals raise CmcError."""
        predictor, design = self._predictor, self._model.design
        if newdata is not None:
            rows = predictor.build_new_rows(newdata, type, unseen, options)
            return predictor.predict(rows, type, se_fit, options)
        rows = get_training_rows(design, self._model.matrix.values, options)
        table: Any = predictor.predict(rows, type, se_fit, options)
        return design.pad_dropped_rows(table)

    def score_data(
        self,
        newdata: Any,
        times: Any = None,
        *,
        weights: Any = None,
        unseen: str = "error",
        **options: Any,
    ) -> DataScores:
        """Score the predictions for `newdata`; see `Fit.score_data`."""
        model, arguments = self._model, (newdata, times, weights, unseen, options)
        fitted_weights = FittedWeights.from_design(model.design)
        return score_new_data(
            self._predictor, fitted_weights, *arguments, likelihood=model.likelihood
        )

    def save(self, path: str | PathLike[str], *, data_values: bool = False) -> Path:
        """Write the model to a JSON file that `load` reads; see `Fit.save`."""
        model = copy.copy(self._model)
        model.parameters = replace(self._parameters, root=self._model.parameters.root)
        content = serialize_model(model, self.notes, validate_flag("data_values", data_values))
        return write_model_file(path, remove_inference(content, self._parameters, self.shrinkage))

    def summary(self) -> Summary:
        """Return the formula, and the coefficients before and after shrinkage."""
        layout, coef = self._model.layout, (self._model.estimate.coef, self._parameters.coef)
        table = pd.DataFrame(dict(zip(("Fitted", "Shrunken"), coef, strict=True)), layout.names)
        block = build_shrinkage_block(table[layout.is_displayed], layout.omission_note)
        return Summary([Preformatted(self.formula, "Formula"), block, *map(Paragraph, self.notes)])


def _shrink_parameters(model: Fitted, factor: float) -> Parameters:
    """Shrink `model`, or else shrink its fit to each imputation and pool the results."""
    shrunken = [
        make_scorer(each.likelihood, None).shrink_parameters(
            each.parameters, each.matrix.values, each.estimate, factor
        )
        for each in model.imputations or (model,)
    ]
    if not model.imputations:
        return shrunken[0]
    extras = model.likelihood.make_prediction_model().pool_extras(shrunken)
    return replace(shrunken[0], coef=np.mean([each.coef for each in shrunken], 0), extras=extras)
