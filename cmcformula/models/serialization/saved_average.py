"""The key "average" of a saved file, which holds the models of an Average."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.design.redaction import MIN_CASE_COUNT
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_matrix,
    validate_type,
    write_matrix,
    write_number,
    write_numbers,
)
from cmcformula.likelihoods.disclosure import (
    compute_equation_limit,
    count_cases,
    find_imputed_values,
)
from cmcformula.likelihoods.estimate import Ensemble, Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import Extras, RedactedModel
from cmcformula.likelihoods.registry import deserialize_prediction_model, serialize_prediction_model
from cmcformula.models.postestimation.averaged_prediction import AveragePredictor
from cmcformula.models.postestimation.prediction import Predictor
from cmcformula.numerics.linalg import compress_root


def replace_with_average(
    content: JsonObject, full: Fitted, predictor: AveragePredictor, data_values: bool
) -> JsonObject:
    """Replace the estimates in `content`, the serialized `full` model, by those of `predictor`.

    Each number of a model is an equation in the rows. Those of least squares follow from the full
    model's; for other classes, a default file holds fewer of them than may determine a row.
    """
    models, root, full = predictor.models, predictor.get_pooled_root(), copy.copy(full)
    roots = [] if predictor.iterate_roots is None else list(predictor.iterate_roots())
    withheld, counts = list(content["withheld"]), np.count_nonzero(models.coef, axis=1)
    if roots and not data_values:
        case_counts = count_cases(full)
        limit = compute_equation_limit(full, case_counts)
        if counts.sum() >= limit:
            raise CmcError(
                f"rows of the data could be recovered from the saved average: its {len(counts):,} "
                f"models have {counts.sum():,} coefficients, and {limit:,.0f} may determine a row. "
                "Average fewer models with n= or delta=, or save with data_values=True and protect "
                "the file as you do the data"
            )
        # A submodel's between-imputation covariance is a sum over its own columns' imputed rows.
        imputed_counts = case_counts @ find_imputed_values(full)
        has_rare_imputation = ((imputed_counts > 0) & (imputed_counts < MIN_CASE_COUNT)).any()
        if has_rare_imputation or counts @ (counts + 3) / 2 >= limit:
            roots, withheld = [], [*withheld, "model_covariances"]
    # A column that is aliased in the full model may be estimable in a submodel.
    full.is_estimable = models.coef.any(axis=0)
    entries: list[JsonObject] = [
        {"weight": write_number(weight), "coefficients": write_numbers(model.coef)}
        | ({"model": _serialize_extras(full, model.extras, data_values)} if model.extras else {})
        for model, weight in zip(models, predictor.weights, strict=True)
    ]
    # A triangular root holds no information about the rows beyond the covariance.
    for entry, model_root in zip(entries, roots, strict=False):
        entry["covariance_root"] = write_matrix(compress_root(model_root))
    estimates = zip(predictor.parameters.coef, np.linalg.norm(root, axis=1), strict=True)
    coefficients = [
        entry
        | {"estimate": write_number(estimate), "std_error": write_number(error)}
        | {"statistic": write_number(estimate / (error or np.nan)), "p_value": write_number(np.nan)}
        for entry, (estimate, error) in zip(content["coefficients"], estimates, strict=True)
    ]
    if pooling := content.get("imputations"):  # Its df and fmi are those of the full model.
        content = content | {"imputations": {"count": pooling["count"]}}
    return content | {
        "description": f"an average of {len(entries):,} models, each {content['description']}",
        "coefficients": coefficients,
        "test_df": None,
        "statistics": {"nobs": content["statistics"]["nobs"]},
        "withheld": withheld,
        "covariance": write_matrix(root @ root.T),
        "covariance_root": write_matrix(compress_root(root)),
        "average": entries,
    }


def _serialize_extras(full: Fitted, extras: Extras, data_values: bool) -> JsonObject:
    if not data_values:
        unredacted = RedactedModel(full.design.spec, extras, np.zeros(0), [])
        extras = full.likelihood.make_prediction_model().redact(full, unredacted).extras
    return serialize_prediction_model(full.likelihood, extras)


def read_average(stored: Sequence[Mapping[str, Any]], base: Predictor) -> AveragePredictor:
    """Read the key "average". `base` predicts from the file's averaged coefficients."""
    entries, layout, root = (
        validate_type(stored, list),
        base.parameters.layout,
        base.parameters.root,
    )
    weights = read_matrix([[entry["weight"] for entry in entries]], 1, None)[0]
    check_condition(abs(weights.sum() - 1) < 1e-6, "the weights of the models do not sum to 1")
    coef = read_matrix([entry["coefficients"] for entry in entries], None, len(layout))
    extras = [
        deserialize_prediction_model(entry["model"], base.spec, Parameters(layout, values))[1]
        if "model" in entry
        else {}
        for entry, values in zip(entries, coef, strict=True)
    ]
    roots = None
    if "covariance_root" in entries[0]:
        roots = [read_matrix(entry["covariance_root"], len(layout), None) for entry in entries]
    assert root is not None
    return AveragePredictor(
        **vars(base),
        models=Ensemble(layout, coef, extras),
        weights=weights,
        get_pooled_root=root.copy,
        iterate_roots=None if roots is None else roots.copy,
    )
