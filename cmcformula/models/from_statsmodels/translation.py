"""Builds the design and likelihood of a statsmodels result, and verifies them against it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design, build_design
from cmcformula.likelihoods.fitting import fit_model
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.registry import resolve_likelihood
from cmcformula.models.entry_points.arguments import DESIGN_PARAMETERS, select_arguments
from cmcformula.models.from_statsmodels.data import ResultData
from cmcformula.models.from_statsmodels.families import (
    WITHOUT_INTERCEPT,
    ModelSpecification,
    translate_model,
)
from cmcformula.models.from_statsmodels.formula import FormulaTranslator
from cmcformula.models.from_statsmodels.options import iterate_fit_options, specify_external_model
from cmcformula.models.from_statsmodels.verification import Comparison, has_stopped_early

# Relative differences in standard errors: the first ends the search for unrecorded options, and
# the second allows for the convergence tolerances of statsmodels' optimisers.
_EXACT_MISMATCH, _MAX_MISMATCH = 1e-5, 1e-2
_STOPPED_EARLY_NOTE = (
    "statsmodels' optimiser stopped short of the maximum likelihood, so the full model's "
    "coefficients here differ from the result's."
)


def translate_result(result: Any, namespace: Mapping[str, Any]) -> tuple[Design, Likelihood]:
    """Return the design and bound likelihood. `namespace` has the caller's functions."""
    result = getattr(result, "_results", result)
    _validate_result(result)
    model, data = result.model, ResultData(result.model)
    native = translate_model(result, data)
    specification = native or specify_external_model(result, data)
    adds_intercept = type(model).__name__ in WITHOUT_INTERCEPT
    design = _build_design(model, data, specification, namespace, adds_intercept)
    options = select_arguments(
        specification.arguments, {*specification.arguments} - {*DESIGN_PARAMETERS}
    )
    design = design.declare_weight_type(options.get("weight_type"))
    full = fit_model(resolve_likelihood(specification.family, design, **options), design)
    exog = np.asarray(model.data.orig_exog, dtype=float)
    comparison = Comparison(full, exog[data.indices.searchsorted(design.positions)], adds_intercept)
    indices = np.arange(exog.shape[1])
    if native is None:
        names = list(model.data.param_names)
        indices = np.array([names.index(name) for name in model.data.orig_exog.columns])
        covariance = np.asarray(result.cov_params())[np.ix_(indices, indices)]
        full = _match_covariance(full, comparison, covariance)
    if not comparison.has_same_coefficients(full, np.asarray(result.params)[indices]):
        if not (native and has_stopped_early(result, full)):
            raise CmcError(
                f"refitting {design.formula} does not reproduce the result's fitted values. It may "
                "be regularized or constrained, which cmc does not support, or may not have "
                "converged, or its data may have changed. Refit it with a larger maxiter or "
                "method='bfgs', or call cmc(formula, data)"
            )
        design = replace(design, notes=(*design.notes, _STOPPED_EARLY_NOTE))
    return design, full.likelihood


def _validate_result(result: Any) -> None:
    model = result.model
    if not hasattr(model.data, "frame"):
        raise CmcError(
            "this statsmodels result was made from arrays, so it has no terms to select; fit it "
            "from a formula, as in statsmodels.formula.api.ols('y ~ x + z', data), or call "
            "cmc('y ~ x + z', data)"
        )
    if model.exog is None or model.data.frame is None:
        raise CmcError("this statsmodels result has no data, as after remove_data(); refit it")
    is_constrained = (
        hasattr(result, "constraints") or getattr(model, "constraint", None) is not None
    )
    is_regularized = (
        type(result).__name__.startswith(("Regularized", "L1"))
        or getattr(result, "regularized", False)
        or any(getattr(model, name, None) is not None for name in ("fe_pen", "cov_pen"))
    )
    if is_constrained or is_regularized:
        raise CmcError(
            "this statsmodels result is regularized or constrained, so its submodels are not "
            "defined; pass the result of fit() without constraints"
        )
    if len(model.exog) != len(model.data.orig_exog) or type(model).__name__.endswith("alGEE"):
        raise CmcError(
            f"{type(model).__name__} expands each row into several, which cmc does not support; "
            "call cmc(formula, data, 'ordinal' or 'multinomial', cluster=...)"
        )


def _build_design(
    model: Any,
    data: ResultData,
    specification: ModelSpecification,
    namespace: Mapping[str, Any],
    adds_intercept: bool,
) -> Design:
    translator = FormulaTranslator(model, data, namespace)
    response = translator.translate_response(specification.family == "ordinal")
    terms = [*translator.translate_terms(adds_intercept), *specification.grouping_terms]
    formula = f"{specification.response.replace('{}', response, 1)} ~ {' + '.join(terms)}"
    arguments = select_arguments(specification.arguments, DESIGN_PARAMETERS)
    arguments |= {"functions": translator.functions, "contrasts": translator.contrasts}
    design = build_design(formula, data.table, **arguments)
    if len(extra_rows := np.setdiff1d(design.positions, data.indices)):
        subset = np.isin(np.arange(len(data.table)), extra_rows, invert=True)
        design = build_design(formula, data.table, subset=subset, **arguments)
    if len(design.positions) != len(data.indices):
        raise CmcError(
            f"{formula} has {len(design.positions)} complete rows, but statsmodels used "
            f"{len(data.indices)}; refit the result on the current data, or call cmc(formula, data)"
        )
    if specification.repeats is not None:
        design = design.take_rows(np.repeat(np.arange(len(data.indices)), specification.repeats))
    return replace(design, notes=(*design.notes, *specification.notes))


def _match_covariance(full: Any, comparison: Comparison, covariance: Any) -> Any:
    """Return the fit whose options best reproduce `covariance`. `full` has the default options."""
    best, min_mismatch = full, comparison.compute_error_mismatch(full, covariance)
    for likelihood in iterate_fit_options(full.likelihood):
        if min_mismatch <= _EXACT_MISMATCH:
            break
        model = fit_model(likelihood, full.design)
        if (mismatch := comparison.compute_error_mismatch(model, covariance)) < min_mismatch:
            best, min_mismatch = model, mismatch
    if min_mismatch > _MAX_MISMATCH:
        raise CmcError(
            f"refitting by {full.likelihood.name} does not reproduce the result's standard errors, "
            "so it has options that the result does not record, or its data have changed; refit "
            "it with the default options of fit()"
        )
    return best
