"""Predictions of a model average, shared by Average and its saved form."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cmcformula.arguments import validate_flag
from cmcformula.errors import AliasingWarning, emit_warning
from cmcformula.formula import NewData
from cmcformula.likelihoods.estimate import Ensemble
from cmcformula.likelihoods.interfaces.prediction_model import Prediction
from cmcformula.models.postestimation.prediction import (
    Predictor,
    build_prediction_rows,
    resolve_prediction_type,
    validate_model_options,
)
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class AveragePredictor(Predictor):
    """The weighted mean of the predictions of `models`. `parameters` has their mean coefficients.

    `get_pooled_root` returns a root of the unconditional covariance. `iterate_roots` yields each
    model's covariance root; if it is None, every standard error comes from the pooled root, which
    is exact only for predictions that are linear in the coefficients.
    """

    models: Ensemble
    weights: Floats
    get_pooled_root: Callable[[], Floats]
    iterate_roots: Callable[[], Iterable[Floats]] | None

    def build_new_rows(
        self, newdata: Any, type: str | None, unseen: str, options: Mapping[str, Any]
    ) -> NewData:
        kind = resolve_prediction_type(type, self.model.averaged_types)
        rows = build_prediction_rows(self.spec, self.model, newdata, kind, unseen, options)
        if self.find_undetermined_rows(rows.values).any():
            emit_warning(
                "Some models have aliased columns, and some new rows violate their linear "
                "dependency, as an empty cell does, so their predictions may be arbitrary. "
                "Remove those rows or the aliased terms.",
                AliasingWarning,
            )
        return rows

    def predict(
        self, rows: NewData, type: str | None, se_fit: bool, options: Mapping[str, Any]
    ) -> Prediction:
        model, se_fit = self.model, validate_flag("se_fit", se_fit)
        kind = resolve_prediction_type(type, model.averaged_types)
        options = validate_model_options(model, options)
        mean: Any = model.average_predictions(self.models, self.weights, rows, kind, **options)
        if not se_fit:
            return mean
        if self.iterate_roots is None or (kind == "link" and not any(self.models.extras)):
            pooled = replace(self.parameters, root=self.get_pooled_root())
            errors = model.predict(pooled, rows, kind, True, **options)["se_fit"]
        else:
            variance: Any = 0
            for each, weight, root in zip(
                self.models, self.weights, self.iterate_roots(), strict=True
            ):
                table = model.predict(replace(each, root=root), rows, kind, True, **options)
                variance += weight * (table["se_fit"] ** 2 + (table["fit"] - mean) ** 2)
            errors = variance**0.5
        return pd.concat({"fit": mean, "se_fit": errors}, axis=1)
