"""Translates the statsmodels classes whose likelihood this package has."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.rows import is_whole
from cmcformula.models.from_statsmodels.data import ResultData

# The classes that have no intercept column, and cannot be refitted as a single linear predictor.
WITHOUT_INTERCEPT = ("PHReg", "OrderedModel", "ConditionalLogit")
_FAMILIES = {
    **dict.fromkeys(("OLS", "WLS", "GLS", "RLM", "QuantReg"), "gaussian"),
    **dict.fromkeys(("NegativeBinomial", "NegativeBinomialP"), "negative_binomial"),
    **{"Logit": "binomial", "Probit": "binomial(link='probit')", "Poisson": "poisson"},
}
_ORDINAL_LINKS = {"logistic": "logit", "norm": "probit", "gumbel_l": "cloglog"}
_MAX_REPEATED_ROWS = 10_000_000


@dataclass
class ModelSpecification:
    """The parts of a formula call. `response` is a template for the response's text, and
    `repeats` has the number of copies of each row."""

    family: Any
    arguments: dict[str, Any] = field(default_factory=dict)
    response: str = "{}"
    grouping_terms: list[str] = field(default_factory=list)
    repeats: Any = None
    notes: tuple[str, ...] = ()


def find_mean_family(model: Any) -> Family | None:
    """Return the family that has the link of `model`, if there is one."""
    with suppress(CmcError):
        return resolve_family(_FAMILIES.get(type(model).__name__) or getattr(model, "family", None))
    return None


def read_offsets(model: Any, data: ResultData) -> dict[str, Any]:
    """Return the arguments offset= and exposure=."""
    arguments = {}
    offset, log_exposure = (vars(model).get(name, 0) for name in ("offset", "exposure"))
    if np.any(offset):
        arguments["offset"] = data.make_argument(np.broadcast_to(offset, len(data.indices)))
        with np.errstate(over="ignore"):
            if not isinstance(arguments["offset"], str) and (
                label := data.find_column(np.exp(offset))
            ):
                arguments["offset"] = f"log({label})"
    if np.any(log_exposure):
        arguments["exposure"] = data.make_argument(np.exp(log_exposure))
    return arguments


def translate_model(result: Any, data: ResultData) -> ModelSpecification | None:
    """Return the equivalent formula call, or None if statsmodels must fit the models."""
    model, name = result.model, type(result.model).__name__
    translate = (
        _TRANSLATORS.get(name) if type(model).__module__.startswith("statsmodels.") else None
    )
    if translate is None or (covariance := _translate_covariance(result, data)) is None:
        if translate not in (None, _translate_glm):
            raise _build_untranslatable_error(name, f"cov_type={result.cov_type!r}")
        return None
    if specification := translate(result, data):
        specification.arguments |= covariance | read_offsets(model, data)
        if covariance and not (name in ("OLS", "WLS") and result.cov_type.upper() != "HC0"):
            specification.notes = (
                f"cov_type={result.cov_type!r} is read as {next(iter(covariance))}=, so standard "
                "errors are those of R's vcovCL, which can differ slightly from statsmodels'.",
            )
    return specification


def _build_untranslatable_error(name: str, option: str) -> CmcError:
    return CmcError(
        f"a {name} result with {option} has no equivalent here; refit it without that option, or "
        "call cmc(formula, data)"
    )


def _translate_covariance(result: Any, data: ResultData) -> dict[str, Any] | None:
    kind = getattr(result, "cov_type", "nonrobust").lower()
    options = getattr(result, "cov_kwds", None) or {}
    if options.get("scaling_factor") is not None or not options.get("use_correction", True):
        return None
    if kind == "cluster":
        columns = list(np.asarray(options["groups"]).reshape(len(data.indices), -1).T)
        return {"cluster": " + ".join(data.make_variable("groups", each) for each in columns)}
    return {"nonrobust": {}, "hc0": {"robust": True}, "hc1": {"robust": True}}.get(kind)


def _translate_glm(result: Any, data: ResultData) -> ModelSpecification | None:
    model, is_robust = result.model, result.cov_type != "nonrobust"
    method = getattr(model, "loglike_method", f"nb{getattr(model, 'parameterization', 2)}")
    family = (
        resolve_family("negative_binomial(1)") if method == "geometric" else find_mean_family(model)
    )
    if family is None or method not in ("nb2", "geometric"):
        return None
    has_dispersion = family.name not in ("binomial", "poisson", "negative_binomial")
    if hasattr(model, "scaletype") and not is_robust and (has_dispersion or result.scale != 1):
        is_default = has_dispersion and model.scaletype is None
        is_pearson = is_default or str(model.scaletype).lower() == "x2"
        if not is_pearson or family.name == "negative_binomial":
            return None
        if not has_dispersion:
            family, has_dispersion = resolve_family(f"quasi{family.name}", family.link.name), True
    specification = ModelSpecification(family)
    weights = getattr(model, "var_weights", getattr(model, "weights", 1))
    if np.any(weights != 1):
        specification.arguments = {
            "weights": data.make_argument(weights),
            "weight_type": "variance",
        }
    if np.any((counts := getattr(model, "freq_weights", np.ones(1))) != 1):
        is_case_response = is_whole(np.asarray(model.data.orig_endog, dtype=float))
        if is_case_response and not (has_dispersion or is_robust or specification.arguments):
            specification.arguments = {
                "weights": data.make_argument(counts),
                "weight_type": "frequency",
            }
        elif is_whole(counts) and np.sum(counts) <= _MAX_REPEATED_ROWS:
            specification.repeats = np.rint(counts).astype(np.intp)
        else:
            return None
    return specification


def _translate_multinomial(result: Any, data: ResultData) -> ModelSpecification:
    is_coded = is_whole(np.asarray(result.model.data.orig_endog, dtype=float))
    return ModelSpecification("multinomial", response="{}" if is_coded else "factor({})")


def _translate_ordinal(result: Any, data: ResultData) -> ModelSpecification:
    if (name := getattr(result.model.distr, "name", None)) not in _ORDINAL_LINKS:
        raise _build_untranslatable_error("OrderedModel", f"distr={name!r}")
    is_coded = is_whole(np.asarray(result.model.data.orig_endog, dtype=float))
    response = "{}" if is_coded else "ordered({})"
    return ModelSpecification("ordinal", {"link": _ORDINAL_LINKS[name]}, response)


def _translate_cox(result: Any, data: ResultData) -> ModelSpecification:
    model, times = result.model, ["{}"]
    if model.entry is not None and (model.entry.any() or not model.endog.all()):
        # A row is at risk at its entry time in statsmodels, and only after it in R.
        is_tied = np.isin(model.entry, model.endog[model.status == 1]) | (
            model.entry == model.endog
        )
        gap = np.diff(np.unique([model.entry, model.endog])).min(initial=1)
        times.insert(0, data.make_variable("entry", model.entry - is_tied * gap / 2))
    response = f"Surv({', '.join(times)}, {data.make_variable('status', model.status)})"
    specification = ModelSpecification("cox", {"ties": model.ties}, response)
    if model.strata is not None:
        specification.grouping_terms = [f"strata({data.make_variable('strata', model.strata)})"]
    if model.groups is not None:
        specification.arguments["cluster"] = data.make_variable("groups", model.groups)
    return specification


def _translate_conditional_logit(result: Any, data: ResultData) -> ModelSpecification:
    label = data.make_variable("groups", result.model.groups)
    return ModelSpecification("clogit", grouping_terms=[f"strata({label})"])


def _translate_mixed(result: Any, data: ResultData) -> ModelSpecification:
    model, terms = result.model, []
    group = data.make_variable("groups", model.groups)
    if model.k_re:
        columns = zip(model.data.exog_re_names, model.exog_re.T, strict=True)
        effects = ["1" if (v == 1).all() else data.make_variable(name, v) for name, v in columns]
        is_diagonal = model.k_re > 1 and not np.tril(result.cov_re, -1).any()
        left = " + ".join(effects if "1" in effects else ["0", *effects])
        terms.append(f"({left} {'||' if is_diagonal else '|'} {group})")
    for name, matrices in zip(model.exog_vc.names, model.exog_vc.mats, strict=True):
        levels, slopes = np.zeros(len(model.groups), np.intp), np.zeros(len(model.groups))
        for label, matrix in zip(model.group_labels, matrices, strict=True):
            matrix, rows = (
                matrix.toarray() if hasattr(matrix, "toarray") else matrix,
                model.row_indices[label],
            )
            if (np.count_nonzero(matrix, axis=1) > 1).any():
                raise _build_untranslatable_error("MixedLM", f"the vc_formula of {name!r}")
            levels[rows], slopes[rows] = np.abs(matrix).argmax(axis=1), matrix.sum(axis=1)
        left = "1" if (slopes == 1).all() else f"0 + {data.make_variable(f'{name}_slope', slopes)}"
        nested = f":{data.make_variable(name, levels)}" if levels.any() else ""
        terms.append(f"({left} | {group}{nested})")
    return ModelSpecification("gaussian", {"reml": bool(result.reml)}, grouping_terms=terms)


_TRANSLATORS: dict[str, Callable[[Any, ResultData], ModelSpecification | None]] = {
    **dict.fromkeys(("OLS", "WLS", "GLM", "Logit", "Probit", "Poisson"), _translate_glm),
    **dict.fromkeys(("NegativeBinomial", "NegativeBinomialP"), _translate_glm),
    "MNLogit": _translate_multinomial,
    "OrderedModel": _translate_ordinal,
    "PHReg": _translate_cox,
    "ConditionalLogit": _translate_conditional_logit,
    "MixedLM": _translate_mixed,
}
