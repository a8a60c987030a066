"""The table of built-in model classes, which resolves family= and the tag of a saved model."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any, NamedTuple

from cmcformula.aliases import MODEL_RULES, translate_arguments
from cmcformula.arguments import validate_flag, validate_option
from cmcformula.errors import CmcError, suggest_spelling
from cmcformula.formula import Design, DesignSpec
from cmcformula.json_values import JsonObject
from cmcformula.likelihoods.binding import ROBUST_FEATURES, bind_design
from cmcformula.likelihoods.cases import get_frequency_weights
from cmcformula.likelihoods.categorical.multinomial.likelihood import Multinomial
from cmcformula.likelihoods.categorical.ordinal.likelihood import Ordinal
from cmcformula.likelihoods.categorical.prediction import MultinomialPrediction, OrdinalPrediction
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.external.likelihood import ExternalEstimator
from cmcformula.likelihoods.glm.families.parsing import (
    FAMILY_NAMES,
    build_unknown_family_error,
    is_unknown_family,
    resolve_family,
)
from cmcformula.likelihoods.glm.firth.likelihood import FirthGLM
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.glm.prediction import GlmPrediction
from cmcformula.likelihoods.interfaces.prediction_model import Extras, PredictionModel
from cmcformula.likelihoods.least_squares.likelihood import LeastSquares, LinearModel
from cmcformula.likelihoods.least_squares.prediction import LmPrediction
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import describe_model
from cmcformula.likelihoods.mixed.likelihood import Mixed
from cmcformula.likelihoods.mixed.prediction import MixedPrediction
from cmcformula.likelihoods.negative_binomial.likelihood import NegativeBinomial
from cmcformula.likelihoods.sandwich import SupportsScores
from cmcformula.likelihoods.survival.clogit.likelihood import Clogit
from cmcformula.likelihoods.survival.cox.likelihood import Cox
from cmcformula.likelihoods.survival.cox.prediction import CoxPrediction
from cmcformula.likelihoods.survival.prediction import ClogitPrediction


class _ModelClass(NamedTuple):
    """A class is selected by one of its `names`, or else by the kind of a GLM family.

    It requires all of its design `features`, and the match with the most features wins. `tag` is
    the value of "class" in a saved file, and must never change.
    """

    likelihood: Callable[..., Likelihood]
    tag: str
    prediction: type[PredictionModel]
    names: tuple[str, ...] = ()
    family_kinds: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()


_DEFAULT_FAMILY = "gaussian"
_FAMILY_KINDS = ("glm", "least_squares", "estimated_theta")
_MODEL_CLASSES = (
    _ModelClass(GLM, "glm", GlmPrediction, family_kinds=("glm",)),
    _ModelClass(LeastSquares, "glm", GlmPrediction, family_kinds=("least_squares",)),
    _ModelClass(NegativeBinomial, "glm", GlmPrediction, family_kinds=("estimated_theta",)),
    _ModelClass(FirthGLM, "glm", GlmPrediction),
    _ModelClass(ExternalEstimator, "glm", GlmPrediction),
    _ModelClass(LinearModel, "lm", LmPrediction),
    _ModelClass(Mixed, "mixed", MixedPrediction, (), _FAMILY_KINDS, frozenset({"random"})),
    _ModelClass(Cox, "cox", CoxPrediction, ("cox", "coxph")),
    _ModelClass(Cox, "cox", CoxPrediction, (_DEFAULT_FAMILY,), features=frozenset({"survival"})),
    _ModelClass(Clogit, "clogit", ClogitPrediction, ("clogit", "conditional_logistic")),
    _ModelClass(Ordinal, "ordinal", OrdinalPrediction, ("ordinal",)),
    _ModelClass(Multinomial, "multinomial", MultinomialPrediction, ("multinomial",)),
)


def resolve_likelihood(
    family: Any, design: Design | None = None, arguments: Iterable[str] = (), /, **options: Any
) -> Likelihood:
    """Return the likelihood for `family` and `options`, bound to `design` unless that is None.

    `arguments` names the caller's other parameters, to suggest for a misspelled option.
    """
    weight_type = options.pop("weight_type", None)
    likelihood, unused = _build_likelihood(family, design, options)
    if unused:
        classes = reversed(type(likelihood).__mro__)
        rules = {**MODEL_RULES.get(base.__name__, {}) for base in classes}
        if str(unused.get("cov_type")) == "cluster" and not (design and design.clusters):
            raise CmcError("cov_type='cluster' needs cov_kwds={'groups': ...} or cluster=")
        names = {name.replace(".", "_") for name in unused} & rules.keys()
        options = translate_arguments(options, {name: rules[name] for name in names})
        likelihood, unused = _build_likelihood(family, design, options)
    if unused:
        name = min(unused)
        hint = suggest_spelling(name, arguments) or "; it is not supported"
        raise CmcError(f"{describe_model(likelihood)} has no argument {name!r}{hint}")
    if design is None:
        return likelihood
    if "exposure" in design.arguments:
        _validate_exposure(likelihood)
    likelihood = bind_design(likelihood, design, bool(options.get("robust")))
    if weight_type is not None:
        _validate_weight_type(likelihood, weight_type)
    return likelihood


def bind_for_selection(likelihood: Likelihood, design: Design) -> Likelihood:
    """Bind a fit's `likelihood` to `design`, without the options that only a single fit has."""
    if isinstance(likelihood, Mixed):
        likelihood = replace(likelihood, reml=False)
    elif isinstance(likelihood, Cox):
        likelihood = replace(likelihood, sandwich=False)
    return bind_design(likelihood, design)


def _build_likelihood(
    family: Any, design: Design | None, options: dict[str, Any]
) -> tuple[Likelihood, dict[str, Any]]:
    """Return the likelihood for `family` and `options`, and the options that it did not use."""
    unused = {name: value for name, value in options.items() if value is not None}
    features = design.features if design else frozenset()
    if (isinstance(family, GLM) and "random" in features) or (
        isinstance(family, Mixed) and "link" in unused
    ):
        family = family.family
    if not isinstance(family, Likelihood):
        family = _look_up_family(family, features, unused)
    if names := unused.keys() & {field.name for field in fields(family)} - {"obs"}:
        family = replace(family, **{name: unused.pop(name) for name in names})
    robust = validate_flag("robust", unused.pop("robust", False))
    if validate_flag("firth", unused.pop("firth", False)):
        family = FirthGLM.from_likelihood(family, robust or bool(features & ROBUST_FEATURES))
    if (robust or features & ROBUST_FEATURES) and not isinstance(family, SupportsScores):
        argument = (
            f"{min(features & ROBUST_FEATURES)}=" if features & ROBUST_FEATURES else "robust=True"
        )
        raise CmcError(
            f"{family.wording.model} does not take {argument}; robust errors are for GLMs and "
            "Cox, ordinal and multinomial models without random effects"
        )
    return family, unused


def _look_up_family(family: Any, features: frozenset[str], options: dict[str, Any]) -> Likelihood:
    """Instantiate the class of `family`. A GLM family removes "link" from `options`."""
    entries = [entry for entry in _MODEL_CLASSES if entry.features <= features]
    entries.sort(key=lambda entry: -len(entry.features))
    if isinstance(family, str):
        for entry in entries:
            # Design features replace only the default family, in its exact spelling.
            if (family if entry.features else family.strip().lower()) in entry.names:
                return entry.likelihood()
        if is_unknown_family(family):
            names = [name for entry in entries if not entry.features for name in entry.names]
            raise build_unknown_family_error(family, [*FAMILY_NAMES, *names])
    family = resolve_family(family, options.pop("link", None))
    kind = "least_squares" if family.is_least_squares else "glm"
    kind = "estimated_theta" if family.estimates_theta else kind
    return next(entry for entry in entries if kind in entry.family_kinds).likelihood(family)


def serialize_prediction_model(likelihood: Likelihood, extras: Extras) -> JsonObject:
    """Return the "model" object of a saved file, or raise for a user-defined class."""
    tags = {entry.likelihood: entry.tag for entry in _MODEL_CLASSES}
    if (tag := tags.get(type(likelihood))) is None:
        raise CmcError(
            f"{describe_model(likelihood)} is a user-defined class, and a saved model stores no "
            "code; use pickle"
        )
    stored = {"class": tag} | likelihood.make_prediction_model().to_dict(extras)
    if likelihood.obs.robust:
        errors = "robust" if likelihood.obs.groups is None else "cluster-robust"
        stored["errors"] = "design-based" if likelihood.obs.robust.is_survey else errors
    return stored


def deserialize_prediction_model(
    stored: JsonObject, spec: DesignSpec, parameters: Parameters
) -> tuple[PredictionModel, Extras]:
    """Read the result of `serialize_prediction_model`."""
    for entry in _MODEL_CLASSES:
        if entry.tag == stored["class"]:
            return entry.prediction.from_dict(stored, spec, parameters)
    raise ValueError(f"{stored['class']!r} is not a known model class")


def _validate_exposure(model: Likelihood) -> None:
    has_rate_link = isinstance(model, GLM | Mixed) and model.family.link.name in ("log", "cloglog")
    if not (has_rate_link or isinstance(model, Cox | Clogit | ExternalEstimator)):
        raise CmcError(
            "exposure= adds its logarithm as an offset, which needs a log or cloglog link, as in "
            "family='poisson'; pass any other offset as offset=, and a predictor in the formula"
        )


def _validate_weight_type(likelihood: Likelihood, weight_type: Any) -> None:
    """Reject freq_weights= or var_weights= if the likelihood has another type of weights."""
    if validate_option("weight_type", weight_type, ("frequency", "variance")) == "variance":
        if not isinstance(likelihood, GLM | Mixed):
            raise CmcError(
                f"var_weights= is not supported by {describe_model(likelihood)}, whose weights "
                "count cases; pass counts as freq_weights="
            )
    elif get_frequency_weights(likelihood) is None:
        raise CmcError(
            "freq_weights= is not supported with an estimated dispersion, robust errors, or a "
            "rate or proportion as the response; repeat each row, as in "
            "data.loc[data.index.repeat(counts)]"
        )
