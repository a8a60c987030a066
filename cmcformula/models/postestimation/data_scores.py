"""The scores and calibration of a model's predictions for new data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.arguments import validate_integer
from cmcformula.errors import CmcError
from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.formula.coding.vectors import UnseenLevelsError
from cmcformula.formula.design.groups import Grouping, Groups
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import RowArgument
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.scoring import factory
from cmcformula.likelihoods.scoring.scorer import Predictions, Scorer
from cmcformula.models.postestimation.averaged_prediction import AveragePredictor
from cmcformula.models.postestimation.prediction import Predictor, validate_model_options
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.report.document import Summary, SummaryMixin
from cmcformula.report.plots.resampling import plot_calibration
from cmcformula.report.summaries.validation_summary import format_scores, summarize_data_scores
lazy from cmcformula.report.plots.canvas import Canvas

# Called with newdata, type, unseen and the options of predict.
type RowEncoder = Callable[[Any, str, str, Mapping[str, Any]], NewData]


class FittedWeights(NamedTuple):
    """The weights of a fit. `expression` is None if there were none, or they were an array."""

    expression: str | None = None
    is_array: bool = False
    is_survey: bool = False

    @classmethod
    def from_design(cls, design: Design) -> FittedWeights:
        arguments = design.arguments
        text = arguments.get("weights") or arguments.get("survey_weights")
        is_array = text == "<array>"
        return cls(None if is_array else text, is_array, "survey_weights" in arguments)


@dataclass(frozen=True, repr=False, eq=False)
class DataScores(SummaryMixin):
    """How well a model predicts new data, returned by `Fit.score_data`.

    Attributes
    ----------
    scores : Series
        `c_index`, the calibration `slope`, and `brier` or `r_squared`. Then the `observed` and
        `predicted` means, and `in_the_large`: the constant to add to the linear predictor, which
        is positive if the predictions are too low. With several `times`, the scores of absolute
        risk have the time as a suffix, as in ``brier_365``. ``result["slope"]`` reads one score.
    nobs : int
        The number of rows scored.
    n_dropped : int
        The number of rows with a missing value or no prediction.
    times : tuple of float
        The times of a Cox model's absolute risks.
    """

    scores: pd.Series
    nobs: int
    n_dropped: int
    times: tuple[float, ...]
    _scorer: Scorer
    _values: Floats
    _counts: Ints
    _weights_label: str | None

    def __getitem__(self, name: str) -> float:
        return float(self.scores[name])

    def calibration(self, *, bins: int = 10) -> pd.DataFrame:
        """Compare observed with predicted means, in `bins` quantile bins of the predictions.

        The columns are those of `CrossValidation.calibration`. For a Cox model, each `time` has
        its own bins, and `observed` is the Kaplan-Meier risk. ``bins=1`` compares overall means.
        """
        bins = validate_integer("bins", bins, minimum=1)
        return self._scorer.build_calibration_table(self._values, self._counts, bins)

    def plot(self, *, bins: int = 10, ax: Canvas = None) -> Axes:
        """Draw the `calibration` with matplotlib, on `ax` if given, and return the Axes."""
        scorer, title = self._scorer, f"Calibration on new data\n{format_scores(self.scores)}"
        table = self.calibration(bins=bins)
        return plot_calibration(table, title, scorer.quantity, scorer.is_ratio, ax)

    def summary(self) -> Summary:
        """Return the scores and the calibration table."""
        # A table of ten bins for each of many levels is too long for the summary.
        bins = 1 if self._values.shape[1] > 3 else 10
        table = self.calibration(bins=bins) if self._scorer.quantity else None
        sample = self.nobs, self.n_dropped, self._weights_label
        return summarize_data_scores(self.scores, table, self.times, *sample)


def score_new_data(
    predictor: Predictor,
    fitted_weights: FittedWeights,
    newdata: Any,
    times: Any,
    weights: Any,
    unseen: str,
    options: Mapping[str, Any],
    *,
    encode_rows: RowEncoder | None = None,
    likelihood: Likelihood | None = None,
) -> DataScores:
    """Implement `Fit.score_data`. A user-defined class needs its `likelihood`."""
    if newdata is None:
        raise CmcError("newdata is required; to score the fitted rows, use Selection.validate")
    spec, model, parameters = predictor.spec, predictor.model, predictor.parameters
    if unknown := validate_model_options(model, options).keys() - {"random"}:
        raise CmcError(f"score_data has no argument {min(unknown)!r}")
    response = spec.encode_new_response(newdata)
    kind, defaults = factory.get_scored_prediction(model, response)
    rows = (encode_rows or predictor.build_new_rows)(newdata, kind, unseen, {**defaults, **options})
    offset = rows.offset
    if rows.random:  # the random effects are a known part of the prediction
        without_terms = rows._replace(values=np.zeros_like(rows.values))
        offset = np.asarray(predictor.predict(without_terms, "link", False, {}))
    prior, weights_label = _read_weights(spec, fitted_weights, weights, newdata)
    strata = _encode_new_strata(spec, newdata) if rows.strata is None else rows.strata
    values = np.column_stack([response, prior, offset, rows.values])
    is_complete = ~np.isnan(values).any(axis=1) & (strata >= 0)
    if len(infinite := rows.index[is_complete & np.isinf(values).any(axis=1)]):
        raise CmcError(
            f"the response or weight is infinite at index {infinite.tolist()[0]!r} of newdata; "
            "correct the value or exclude the row"
        )

    def predict_rows(is_used: Mask) -> tuple[Scorer, Predictions]:
        if not is_used.any():
            raise CmcError("newdata has no complete row of positive weight, so nothing is scored")
        groups = Groups(spec.strata.groups.name, (), strata[is_used]) if spec.strata else None
        columns = response[is_used], prior[is_used], offset[is_used], groups
        bound = factory.bind_new_rows(model, parameters.extras, spec, columns, likelihood)
        scorer = factory.make_scorer(bound, times)
        predictions = scorer.predict(parameters, rows.values[is_used])

        def predict_average(kind: str, **extra: Any) -> Floats:
            return np.asarray(predictor.predict(rows, kind, False, {**options, **extra}))[is_used]

        if isinstance(predictor, AveragePredictor):
            predictions = scorer.adopt_average(predictions, predict_average)
        return scorer, predictions

    is_used = is_complete & (prior > 0)
    scorer, predictions = predict_rows(is_used)
    # A saved baseline hazard can omit a stratum, and a cbind response can have no trials.
    is_predicted = ~np.isnan(predictions.values).any(axis=1)
    if not (is_scored := is_predicted & (scorer.likelihood.obs.weights > 0)).all():
        is_complete[is_used], is_used[is_used.copy()] = is_predicted, is_scored
        scorer, predictions = predict_rows(is_used)
    scorer.validate_new_rows(parameters, likelihood)
    scores = scorer.compute_scores(predictions) | scorer.compute_mean_calibration(predictions)
    counts = Cases(scorer.likelihood).counts
    if fitted_weights.is_survey:
        scorer, counts = scorer.rescale_survey_weights(), np.ones_like(counts)
    return DataScores(
        pd.Series(scores, name="value").rename_axis("score"),
        int(is_used.sum()),
        int((~is_complete).sum()),
        scorer.times,
        scorer,
        predictions.values,
        counts,
        weights_label,
    )


def _read_weights(
    spec: DesignSpec, fitted: FittedWeights, weights: Any, newdata: Any
) -> tuple[Floats, str | None]:
    """Evaluate `weights`, or else the fitted expression, on `newdata`; also return a label."""
    frame = EvaluationFrame(newdata, spec.frame.functions)
    remedy = "pass the weights of newdata as weights=, or weights=1 for equal weights"
    if weights is None and fitted.is_array:
        raise CmcError(f"the model was fitted with weights that are unknown for newdata; {remedy}")
    if (source := fitted.expression if weights is None else weights) is None:
        return np.ones(frame.n_rows), None
    try:
        argument = RowArgument.from_value("weights", source, frame)
        values = argument.to_numeric(frame)
    except CmcError as error:
        if weights is not None:
            raise
        raise CmcError(
            f"the model was fitted with the weights {source}: {error}; {remedy}"
        ) from None
    if (values < 0).any():
        raise CmcError(f"{argument.label} must not be negative")
    label = argument.node.text if argument.node else "the given array"
    return values, None if (values == 1).all() else label


def _encode_new_strata(spec: DesignSpec, newdata: Any) -> Codes:
    """Number the strata of `newdata`, which need not be fitted ones; -1 if a value is missing."""
    frame = spec.read_new_frame(newdata)
    codes = np.zeros(frame.n_rows, np.intp)
    if not spec.strata:
        return codes
    try:
        vectors = [frame.get_variable(node) for node in spec.strata.nodes]
    except UnseenLevelsError:
        frame = EvaluationFrame(newdata, spec.frame.functions)
        vectors = [frame.get_variable(node) for node in spec.strata.nodes]
    is_missing = np.any([vector.is_missing() for vector in vectors], axis=0)
    codes[is_missing], rows = -1, np.flatnonzero(~is_missing)
    codes[rows] = Grouping.from_vectors("", vectors, rows).groups.codes
    return codes
