"""Recovers the constructor's and fit's options from a statsmodels result."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.likelihoods.external.call import StatsmodelsCall
from cmcformula.likelihoods.external.likelihood import ExternalEstimator
from cmcformula.models.from_statsmodels.data import ResultData
from cmcformula.models.from_statsmodels.families import (
    ModelSpecification,
    find_mean_family,
    read_offsets,
)

# Constructor arguments that the design replaces, or that the constructor derives.
_REPLACED_OPTIONS = (
    *("formula", "model_spec", "missing_idx", "hasconst", "offset", "exposure"),
    *("n_trials", "cholsigmainv"),
)
_COVARIANCE_OPTIONS = (
    *("groups", "time", "maxlags", "weights_func", "use_correction"),
    *("scaling_factor", "scale"),
)
_MIN_ITERATION_LIMIT = 200


def specify_external_model(result: Any, data: ResultData) -> ModelSpecification:
    """Specify a model that statsmodels fits, with the first of `iterate_fit_options`."""
    model, row_count = result.model, len(data.indices)
    options = model._get_init_kwds()
    takes_offset, arguments = "offset" in options, read_offsets(model, data)
    weights_name = next((name for name in ("var_weights", "weights") if name in options), None)
    if (weights := options.pop(weights_name, None)) is not None and np.any(weights != 1):
        arguments["weights"] = data.make_argument(weights)
    options = {k: v for k, v in options.items() if v is not None and k not in _REPLACED_OPTIONS}
    if np.all(options.get("freq_weights", 0) == 1):
        del options["freq_weights"]
    if hasattr(options.get("family"), "n"):  # a binomial family stores its last model's trials
        options["family"] = copy.copy(options["family"])
        options["family"].n = 1
    if hasattr(model, "M"):
        options["M"] = model.M
    if "cov_struct" in options:
        options["cov_struct"] = _detach_structure(model.cov_struct)
        # Without time=, GEE stores each group's row numbers in the order of the groups.
        is_default = all(np.array_equal(t[:, 0], np.arange(len(t))) for t in model.time_li)
        if is_default and model.time.dtype.kind == "f":
            del options["time"]
    fit_options, covariance_arrays = _read_fit_options(result), {}
    if "cov_kwds" in fit_options:
        covariance_arrays = _pop_arrays(fit_options["cov_kwds"], row_count)
    is_serial = fit_options.get("cov_type", "").lower().startswith("hac") or "sigma" in options
    is_resamplable = not is_serial and np.ndim(covariance_arrays.get("groups", ())) < 2
    endog = np.asarray(model.data.orig_endog, dtype=float).reshape(row_count, -1)
    # A categorical response has a column for each level, and the first is the event.
    is_categorical = str(np.ravel(model.data.ynames)[0]).endswith("]")
    response = pd.DataFrame(endog[:, :1] if is_categorical else endog, data.indices, copy=True)
    arrays = _pop_arrays(options, row_count)
    call = StatsmodelsCall(
        type(model), copy.deepcopy(options), fit_options, response, arrays, covariance_arrays,
        weights_name, takes_offset, is_resamplable,
    )  # fmt: skip
    family = find_mean_family(model)
    has_deviance = not (family is None or family.estimates_theta or hasattr(model, "M"))
    return ModelSpecification(ExternalEstimator(call, family, has_deviance), arguments)


def iterate_fit_options(likelihood: ExternalEstimator) -> Iterator[ExternalEstimator]:
    """Yield `likelihood` with each setting of the options that its results do not record."""
    call, choices = likelihood.call, dict[str, tuple[Any, ...]]()
    if "q" in call.fit_options:
        choices = {
            "bandwidth": ("hsheather", "bofinger", "chamberlain"),
            "kernel": ("epa", "gau", "biw", "cos", "par"),
            "vcov": ("robust", "iid"),
        }
    elif "scale_est" in call.fit_options:
        choices = {"update_scale": (True, False)}
    for values in product(*choices.values()):
        options = {**call.fit_options, **dict(zip(choices, values, strict=True))}
        yield replace(likelihood, call=replace(call, fit_options=options))


def _detach_structure(structure: Any) -> Any:
    """Copy a GEE covariance structure without its model and its caches of that model's rows."""
    structure = copy.copy(structure)
    structure.model, structure.cov_adjust = None, []
    if hasattr(structure, "designx"):
        structure.designx = None
    return structure


def _pop_arrays(options: dict[str, Any], row_count: int) -> dict[str, Any]:
    """Move the entries of `options` that have a value for each row to a new dict."""
    names = [k for k, v in options.items() if np.shape(v)[:1] == (row_count,) and k != "sigma"]
    return {name: np.array(options.pop(name)) for name in names}


def _read_fit_options(result: Any) -> dict[str, Any]:
    model = result.model
    if hasattr(result, "q"):
        return {"q": result.q}
    if hasattr(result, "fit_options"):
        return {name: result.fit_options[name] for name in ("cov", "scale_est", "conv")}
    if hasattr(model, "cov_struct"):
        names = ("cov_type", "maxiter", "ctol", "params_niter", "first_dep_update")
        ddof = None if model.ddof_scale == model.exog.shape[1] else model.ddof_scale
        options = {"scale": model.scaletype, "scaling_factor": model.scaling_factor}
        return {name: getattr(result, name) for name in names} | options | {"ddof_scale": ddof}
    options = {"scale": model.scaletype} if hasattr(model, "scaletype") else {}
    if settings := getattr(result, "mle_settings", None):
        if "maxiter" in settings:
            options["maxiter"] = max(settings["maxiter"], _MIN_ITERATION_LIMIT)
        options |= {"method": settings["optimizer"], "disp": False}
    if getattr(result, "cov_type", "nonrobust") != "nonrobust":
        given = {name: result.cov_kwds.get(name) for name in _COVARIANCE_OPTIONS}
        keywords = {name: value for name, value in given.items() if value is not None}
        if "groups" in keywords and not result.cov_kwds["adjust_df"]:
            keywords["df_correction"] = False
        options |= {"cov_type": result.cov_type, "cov_kwds": keywords, "use_t": result.use_t}
    return options
