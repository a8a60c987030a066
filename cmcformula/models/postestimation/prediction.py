"""Predictions for the training rows or for new data."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_flag, validate_option
from cmcformula.errors import AliasingWarning, CmcError, emit_warning
from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.inference.pooling import pool_scalars
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import Prediction, PredictionModel
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.aliasing import find_undetermined_rows
from cmcformula.numerics.linalg import Floats


def resolve_prediction_type(name: str | None, types: tuple[str, ...]) -> str:
    """Validate the argument type= against `types`, whose first element is the default."""
    return types[0] if name is None else validate_option("type", name, types)


def get_training_rows(design: Design, x: Floats, options: Mapping[str, Any]) -> NewData:
    """Return the training rows, whose model matrix is `x`, as NewData."""
    if "exposure" in options:
        raise CmcError("exposure= requires newdata; pass the fitted data to predict for those rows")
    strata = None if design.strata is None else design.strata.codes
    return NewData(x, design.offset, design.index, strata, design.random, design.response)


def predict_training_rows(
    design: Design, x: Floats, options: Mapping[str, Any], predict: Callable[[NewData], Any]
) -> Any:
    """Apply `predict` to the training rows, whose model matrix is `x`.

    With imputations, `x` is their mean, and standard errors add the variance between them.
    """
    if design.imputations and options.get("interval", "none") != "none":
        raise CmcError("with imputations, interval= requires newdata; se_fit=True does not")
    table = predict(get_training_rows(design, x, options))
    if (
        design.imputations
        and table.ndim > 1
        and {"fit", "se_fit"} <= {*table.columns.get_level_values(0)}
    ):
        rows = (get_training_rows(d, d.build_matrix().values, options) for d in design.imputations)
        tables = list(map(predict, rows))
        fits, errors = (np.array([each[name] for each in tables]) for name in ("fit", "se_fit"))
        table["se_fit"] = pool_scalars(fits, errors)[1]
    return table


def build_prediction_rows(
    spec: DesignSpec,
    model: PredictionModel,
    newdata: Any,
    kind: str,
    unseen: str,
    options: Mapping[str, Any],
) -> NewData:
    """Encode `newdata`, requiring only the columns that the prediction type `kind` uses."""
    if "exposure" in options:
        spec = spec.replace_exposure(options["exposure"], newdata)
    inputs = () if kind == "terms" else model.list_required_inputs(kind, options)
    strata = spec.strata if "strata" in inputs else None
    reduced = replace(spec, strata=strata, random=spec.random * ("random" in inputs))
    rows = reduced.encode_new_data(newdata, unseen)
    if "response" in inputs:
        return rows._replace(response=spec.encode_new_response(newdata))
    return rows


def validate_model_options(model: PredictionModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` except `exposure`, and raise if `model.predict` does not accept one."""
    options = {name: value for name, value in options.items() if name != "exposure"}
    for name in options.keys() - list(inspect.signature(model.predict).parameters)[4:]:
        raise_unsupported(model, f"predict's argument {name!r}")
    return options


@dataclass(frozen=True)
class Predictor:
    """The state needed for prediction, shared by Fit and SavedModel.

    `column_means` returns the means of the training model matrix. `find_undetermined_rows` flags
    the rows of a new matrix that violate the linear dependencies among the aliased columns.
    """

    spec: DesignSpec
    model: PredictionModel
    parameters: Parameters
    column_means: Callable[[], Floats]
    find_undetermined_rows: Callable[[Floats], Mask]

    @classmethod
    def from_fitted(cls, model: Fitted) -> Predictor:
        x, prediction = model.matrix.values, model.likelihood.make_prediction_model()
        undetermined = partial(find_undetermined_rows, x, model.obs.weights)
        spec, parameters = model.design.spec, model.parameters
        return cls(spec, prediction, parameters, lambda: x.mean(axis=0), undetermined)

    def build_new_rows(
        self, newdata: Any, type: str | None, unseen: str, options: Mapping[str, Any]
    ) -> NewData:
        """Encode `newdata` for `predict`, and warn if aliasing leaves some rows undetermined."""
        kind = resolve_prediction_type(type, self.model.types)
        rows = build_prediction_rows(self.spec, self.model, newdata, kind, unseen, options)
        aliased = np.isnan(self.parameters.coef).any()
        if aliased and (count := int(self.find_undetermined_rows(rows.values).sum())):
            emit_warning(
                f"The model has aliased columns, and {count} of the new rows violate their linear "
                "dependency, so those predictions are arbitrary: they treat the undefined "
                "coefficients as 0. Refit without the aliased terms.",
                AliasingWarning,
            )
        return rows

    def predict(
        self, rows: NewData, type: str | None, se_fit: bool, options: Mapping[str, Any]
    ) -> Prediction:
        """Predict as R's ``predict`` does. `options` are specific to the model class."""
        model, se_fit = self.model, validate_flag("se_fit", se_fit)
        kind = resolve_prediction_type(type, model.types)
        options = validate_model_options(model, options)
        if self.parameters.root is None and (se_fit or options.get("interval", "none") != "none"):
            raise CmcError(
                "a shrunken model has no standard errors, so it takes neither se_fit nor interval; "
                "the selected model has both"
            )
        if kind != "terms":
            return model.predict(self.parameters, rows, kind, se_fit, **options)
        if options:
            raise CmcError(f"type='terms' does not support {min(options)}=; use another type")
        return self._predict_terms(rows.values, rows.index, se_fit)

    def _predict_terms(self, x: Floats, index: pd.Index, se_fit: bool) -> pd.DataFrame:
        """Compute each term's contribution to eta, centred if the model has an intercept."""
        parameters, columns = self.parameters, self.spec.fixed
        centre = self.model.get_term_centre(parameters, self.column_means() * columns.intercept)
        contributions, errors, centred = {}, {}, np.zeros(x.shape, order="F")
        for term_index, term in enumerate(columns.terms):
            in_term = columns.assign == term_index
            centred[:, in_term] = x[:, in_term] - centre[in_term]
            contributions[term.label] = parameters.compute_linear_predictor(centred)
            if se_fit:
                errors[term.label] = parameters.compute_std_errors(centred)
            centred[:, in_term] = 0
        table = pd.DataFrame(contributions, index)
        if se_fit:
            table = pd.concat({"fit": table, "se_fit": pd.DataFrame(errors, index)}, axis=1)
        table.attrs["constant"] = float(parameters.compute_linear_predictor(centre[None])[0])
        return table
