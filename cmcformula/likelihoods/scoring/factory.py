"""Chooses the scorer of a model class, and binds the class of a `PredictionModel` to new rows."""

from dataclasses import replace
from typing import Any, NamedTuple

from cmcformula.errors import CmcError
from cmcformula.formula import DesignSpec
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.groups import Groups
from cmcformula.likelihoods.categorical.multinomial.likelihood import Multinomial
from cmcformula.likelihoods.categorical.ordinal.likelihood import Ordinal
from cmcformula.likelihoods.categorical.prediction import CategoricalPrediction
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.external.likelihood import ExternalEstimator
from cmcformula.likelihoods.glm.prediction import GlmPrediction
from cmcformula.likelihoods.interfaces import outcomes
from cmcformula.likelihoods.interfaces.prediction_model import Extras, PredictionModel
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import describe_model, raise_unsupported
from cmcformula.likelihoods.registry import resolve_likelihood
from cmcformula.likelihoods.scoring import categories, means, survival
from cmcformula.likelihoods.scoring.scorer import Scorer, SlopeScorer
from cmcformula.likelihoods.survival.clogit.likelihood import Clogit
from cmcformula.likelihoods.survival.cox.likelihood import Cox
from cmcformula.likelihoods.survival.cox.prediction import CoxPrediction
from cmcformula.likelihoods.survival.prediction import ClogitPrediction, RiskPrediction
from cmcformula.numerics.linalg import Floats

# The first match applies.
_SCORER_BY_OUTCOME = (
    (outcomes.OrderedCategories, categories.OrdinalScorer),
    (outcomes.CategoricalOutcome, categories.MultinomialScorer),
    (outcomes.ProbabilityOutcome, means.ProbabilityScorer),
    (outcomes.MeanOutcome, means.MeanScorer),
    (outcomes.Outcome, SlopeScorer),
)


def make_scorer(likelihood: Likelihood, times: Any) -> Scorer:
    """Return the scorer of a bound `likelihood`. `times` is the user's argument."""
    if isinstance(likelihood, Cox) and likelihood.obs.y.shape[1] == 2:
        return survival.AbsoluteRiskScorer.from_times(likelihood, times)
    if times is not None:
        raise CmcError(
            "times= needs a Surv(time, status) response: a start-stop row does not determine its "
            "subject's absolute risk. Omit times to score the relative risks"
            if isinstance(likelihood, Cox)
            else f"times= is for Cox models, not {describe_model(likelihood)}; omit it"
        )
    if isinstance(likelihood, Cox):
        return survival.RelativeRiskScorer(likelihood)
    if isinstance(likelihood, Clogit):
        return survival.MatchedSetScorer(likelihood)
    if isinstance(likelihood, ExternalEstimator):
        _validate_external(likelihood)
        if not likelihood.call.takes_offset:
            is_location = likelihood.mean_family and likelihood.mean_family.is_least_squares
            return (means.LocationScorer if is_location else SlopeScorer)(likelihood)
    outcome = likelihood.make_fold_scorer().outcome
    return next(cls for kind, cls in _SCORER_BY_OUTCOME if isinstance(outcome, kind))(likelihood)


def _validate_external(likelihood: ExternalEstimator) -> None:
    if likelihood.call.model_class.__name__ == "QuantReg":
        remedy = "it predicts a quantile, not a mean; cross_validate scores its check loss"
        raise_unsupported(likelihood, "calibration", remedy)
    if "freq_weights" in likelihood.call.model_arrays:
        raise_unsupported(likelihood, "calibration with freq_weights", "repeat the rows instead")


def get_scored_prediction(model: PredictionModel, response: Floats) -> tuple[str, dict[str, Any]]:
    """Return the type= and options of the prediction whose inputs the scores need."""
    if isinstance(model, CoxPrediction) and response.shape[1] == 2:
        return "expected", {}
    if isinstance(model, RiskPrediction):
        return "lp", {"reference": "zero"}
    return "link" if "link" in model.types else model.types[0], {}


class _NewDesign(NamedTuple):
    """The attributes of a `Design` that `Likelihood.rows` reads, for new rows."""

    response: Floats
    weights: Floats
    offset: Floats
    strata: Groups | None
    intercept: bool
    response_label: str
    response_kind: str
    response_levels: tuple[str, ...] | None


def bind_new_rows(
    model: PredictionModel,
    extras: Extras,
    spec: DesignSpec,
    columns: tuple[Floats, Floats, Floats, Groups | None],
    fitted: Likelihood | None,
) -> Likelihood:
    """Return the class of `model` on complete `columns`: response, weights, offset and strata.

    The response has the fitted coding. A user-defined class needs its `fitted` likelihood.
    """
    if isinstance(fitted, ExternalEstimator):
        _validate_external(fitted)
    label, levels = spec.response.text, spec.response_levels
    design: Any = _NewDesign(*columns, spec.fixed.intercept, label, spec.response_kind, levels)
    if isinstance(model, CategoricalPrediction):
        names, classes = tuple(extras["levels"]), tuple(extras["classes"])
        labels = Vector(design.response, "factor" if levels else "number", levels or ()).to_factor()
        y = labels.match_levels(names, label).values
        obs = CategoryRows(y, design.weights, design.offset, names, classes)
        return (Ordinal if model.is_ordered else Multinomial)(model.link, obs=obs)
    if isinstance(model, CoxPrediction):
        fitted = Cox(model.ties)
    elif isinstance(model, ClogitPrediction):
        fitted = Clogit()
    elif isinstance(model, GlmPrediction):
        fitted = resolve_likelihood(model.family)
    assert fitted is not None
    try:
        return replace(fitted, obs=fitted.rows(design))
    except AttributeError as error:
        if error.obj is not design:
            raise
        raise_unsupported(fitted, "score_data", f"its rows method reads design.{error.name}")
