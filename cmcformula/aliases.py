"""Translation of the argument names of R and statsmodels.

A table maps a name to a rule. A rule takes the name and its value, and either returns the
equivalent arguments or raises a CmcError that names the supported alternative.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import numpy as np

from cmcformula.arguments import is_number, validate_fraction
from cmcformula.errors import CmcError

type Arguments = Mapping[str, Any]
type Rule = Callable[[str, Any], Arguments]
type Rules = Mapping[str, Rule]


def _ignore_value(name: str, value: Any) -> Arguments:
    """Discard an argument that does not affect the result."""
    return {}


def _rename_to(target: str, **implied: Any) -> Rule:
    return lambda name, value: {target: value, **implied}


def _reject_with(remedy: str) -> Rule:
    return _map_values({}, remedy)


def _accept_only(*values: Any, remedy: str) -> Rule:
    """Return a rule that accepts only `values`, which match the default behaviour."""
    return _map_values({value: {} for value in values}, remedy)


def _map_values(translations: Mapping[Any, Arguments], remedy: str) -> Rule:
    def translate_value(name: str, value: Any) -> Arguments:
        is_scalar = np.isscalar(value)
        key = value.casefold() if isinstance(value, str) else value
        if is_scalar and key in translations:
            return translations[key]
        raise CmcError(f"{name}={repr(value) if is_scalar else ''} is not supported; {remedy}")

    return translate_value


def _translate_cov_kwds(name: str, value: Any) -> Arguments:
    if not isinstance(value, Mapping) or value.keys() != {"groups"}:
        raise CmcError("cov_kwds supports only {'groups': ...}, which is the same as cluster=")
    return {"cluster": value["groups"]}


def _translate_re_form(name: str, value: Any) -> Arguments:
    text = str(value).replace(" ", "").casefold()
    if text not in ("na", "nan", "<na>", "~0"):
        raise CmcError(f"{name} supports only NA or '~0', which are the same as random=False")
    return {"random": False}


def _validate_iteration_limit(name: str, value: Any) -> Arguments:
    if is_number(value) and value >= _MIN_ITERATION_LIMIT:
        return {}
    raise CmcError(f"{name}={value!r} is not supported; fits always iterate to convergence")


# A limit below coxph's default may be intended to stop a fit before convergence.
_MIN_ITERATION_LIMIT = 20
_OUTPUT_FLAG = _accept_only(True, False, remedy="variables are named in the formula")
_NO_CONTROL = _reject_with("fits iterate to the maximum, and have no convergence settings")
_PENALTY_REMEDY = "penalized estimates are not available"
_ROBUST_REMEDY = "use robust=True or cluster=, whose small-sample factors are those of R's vcovCL"
_OPTIMIZERS = ("glm.fit", "irls", "newton", "bfgs", "lbfgs", "qr", "pinv")
_OPTIMIZER = _accept_only(*_OPTIMIZERS, remedy="only maximum likelihood estimates are available")

# Applied only to options that the model class does not consume, so they shadow no user's option.
_UNUSED_OPTION_RULES: Rules = {
    **dict.fromkeys(("model", "x", "y", "qr", "Hess", "full_output"), _OUTPUT_FLAG),
    **dict.fromkeys(("trace", "verbose", "disp", "MaxNWts", "init_theta"), _ignore_value),
    **dict.fromkeys(("maxit", "maxiter", "iter_max"), _validate_iteration_limit),
    **dict.fromkeys(("control", "epsilon", "eps", "tol", "reltol", "abstol"), _NO_CONTROL),
    **dict.fromkeys(("etastart", "mustart"), _reject_with("pass coefficients as start=")),
    **dict.fromkeys(("L1_wt", "penalizer", "l1_ratio"), _reject_with(_PENALTY_REMEDY)),
    **dict.fromkeys(
        ("reml", "REML"), _accept_only(False, remedy="REML is only for linear mixed models")
    ),
    "cov_type": _accept_only("nonrobust", remedy=_ROBUST_REMEDY),
    "groups": _reject_with("pass cluster=, or write + (1 | group) or + strata(set)"),
    "singular_ok": _accept_only(True, remedy="aliased coefficients are NaN, with a warning"),
    "decay": _accept_only(0, remedy=_PENALTY_REMEDY),
    "strata": _reject_with(
        "for a Cox or conditional logistic model, write + strata(variable) in the formula; for "
        "a survey, pass survey_strata="
    ),
    "id": _reject_with("for standard errors with several rows per subject, pass cluster="),
    "entry": _reject_with("write the response as Surv(entry, time, status)"),
    "status": _reject_with("write the response as Surv(time, status)"),
    "tt": _reject_with("split the follow-up into rows, as in Surv(start, stop, event)"),
    **dict.fromkeys(
        ("random", "re_formula", "vc_formula"),
        _reject_with("write random effects in the formula, as in + (x | group)"),
    ),
    "design": _reject_with(
        "pass the survey design as survey_weights=, survey_strata= and cluster="
    ),
    "theta": _reject_with("specify a fixed theta in the family, as in 'negative_binomial(2)'"),
    "vcov": _reject_with(_ROBUST_REMEDY),
}
# The alias tables, by entry point. Dots in argument names are read as underscores.
FIT_RULES: Rules = {
    **dict.fromkeys(("init", "start_params"), _rename_to("start")),
    "na_action": _rename_to("na_action"),
    "missing": _map_values(
        {"drop": {"na_action": "omit"}, "raise": {"na_action": "fail"}},
        "na_action= takes 'omit', 'exclude' or 'fail'",
    ),
    "freq_weights": _rename_to("weights", weight_type="frequency"),
    "var_weights": _rename_to("weights", weight_type="variance"),
    "cov_kwds": _translate_cov_kwds,
}
SELECTION_RULES: Rules = {
    **FIT_RULES,
    **dict.fromkeys(("criterion", "IC", "rank"), _reject_with("name it in criteria=")),
    "nvmax": _reject_with("max_size= limits the columns, and max_terms= the terms"),
    "nbest": _reject_with("call top(n) on the result"),
    "really_big": _ignore_value,
    **dict.fromkeys(("force_in", "fixed"), _reject_with("name the terms in keep=")),
    "force_out": _reject_with("subtract the terms in the formula, as in 'y ~ . - x'"),
    "direction": _reject_with("cmc searches all models; step() is the stepwise search"),
    "method": lambda name, value: {} if str(value) == "exhaustive" else {name: value},
}
STEP_RULES: Rules = {
    "scale": _accept_only(0, remedy="for Mallows' Cp, use cmc(...).select('cp')"),
    "keep": _reject_with("to keep terms in every model, pass scope={'lower': '~ x', ...}"),
    "use_start": _ignore_value,
}
PREDICT_RULES: Rules = {
    "se_fit": _rename_to("se_fit"),
    "exog": _rename_to("newdata"),
    "which": _map_values(
        {"mean": {"type": "response"}, "linear": {"type": "link"}}, "choose the scale with type="
    ),
    "linear": _map_values(
        {True: {"type": "link"}, False: {"type": "response"}}, "choose the scale with type="
    ),
    "re_form": _translate_re_form,
    "allow_new_levels": _accept_only(True, remedy="an unseen group has a random effect of zero"),
    "na_action": _accept_only("na.pass", "pass", remedy="an incomplete row is predicted as NaN"),
    "exposure": _rename_to("exposure"),
    "offset": _reject_with("fit with a column name, and put the new values in newdata's column"),
}
INTERVAL_RULES: Rules = {
    "conf_int": _rename_to("conf_int"),
    "conf_level": _rename_to("level"),
    "alpha": lambda name, value: {"level": 1 - validate_fraction(name, value)},
}

# Rules for the options that a class of model does not consume, by the class's name. A class
# inherits those of its base classes.
MODEL_RULES: Mapping[str, Rules] = {
    "Likelihood": _UNUSED_OPTION_RULES,
    "GLM": {"method": _OPTIMIZER},
    "LeastSquares": {
        # statsmodels' HC1 and clustered covariance are exactly vcovCL's for least squares only.
        "cov_type": _map_values(
            {"nonrobust": {}, "hc1": {"robust": True}, "cluster": {"robust": True}}, _ROBUST_REMEDY
        ),
    },
    "Cox": {
        "method": _rename_to("ties"),
        "timefix": _accept_only(True, remedy="times that differ by rounding are always tied"),
    },
    "Clogit": dict.fromkeys(
        ("method", "ties"),
        _accept_only(
            "exact",
            remedy="clogit has only the exact likelihood; for an approximation, fit coxph with "
            "Surv(time, case) at a constant time, and ties='efron' or 'breslow'",
        ),
    ),
    "Ordinal": dict.fromkeys(("method", "distr"), _rename_to("link")),
    "Multinomial": {"method": _OPTIMIZER},
    "Mixed": {
        "REML": _rename_to("reml"),
        "nAGQ": _accept_only(1, remedy="only Laplace's approximation (nAGQ=1) is available"),
        "method": _map_values(
            {"ml": {"reml": False}, "reml": {"reml": True}, "laplace": {}},
            "reml= chooses between REML and maximum likelihood",
        ),
    },
}


def translate_arguments(arguments: Arguments, rules: Rules) -> dict[str, Any]:
    """Return `arguments` with aliases translated by `rules`. Aliases set to None are dropped."""
    translated, aliases = {}, {}
    for name, value in arguments.items():
        rule = rules.get(name.replace(".", "_"))
        if rule is None:
            translated[name] = value
        elif value is not None:
            aliases[name] = rule(name, value)
    for name, equivalents in aliases.items():
        for target, value in equivalents.items():
            if translated.get(target) is not None:
                raise CmcError(f"{name}= sets {target}=, which is also specified; pass only one")
            translated[target] = value
    return translated


def accept_aliases[**P, R](rules: Rules) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that translates a function's keyword arguments by `rules`."""

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call_translated(*args: Any, **kwargs: Any) -> R:
            return function(*args, **translate_arguments(kwargs, rules))

        return call_translated

    return decorate_function
