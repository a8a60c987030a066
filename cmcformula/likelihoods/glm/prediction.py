"""Prediction and serialization for generalized linear models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.json_values import JsonObject, read_number, validate_member, validate_type
from cmcformula.likelihoods.estimate import Ensemble, Parameters
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.parsing import FAMILY_NAMES, resolve_family
from cmcformula.likelihoods.interfaces.prediction_model import (
    Extras,
    Prediction,
    PredictionModel,
    build_prediction,
)
from cmcformula.likelihoods.rows import is_whole
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

_BATCH_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class GlmPrediction(PredictionModel):
    types = ("link", "response", "terms")
    averaged_types = ("link", "response")

    family: Family

    @np.errstate(all="ignore")
    def predict(self, parameters: Parameters, rows: NewData, kind: str, se_fit: bool) -> Prediction:
        if kind == "link":
            return super().predict(parameters, rows, kind, se_fit)
        link, eta = self.family.link, parameters.compute_linear_predictor(rows.values) + rows.offset
        errors = parameters.compute_std_errors(rows.values) if se_fit else None
        errors = None if errors is None else errors * np.abs(link.mu_eta(eta))
        return build_prediction(link.linkinv(eta), errors, rows.index)

    def average_predictions(
        self, models: Ensemble, weights: Floats, rows: NewData, kind: str, **options: Any
    ) -> Prediction:
        x, offset, link = rows.values, rows.offset, self.family.link
        means = x @ (weights @ models.coef) + offset
        if kind == "response" and link.name != "identity":
            batch_size = max(_BATCH_ELEMENTS // len(weights), 1)
            for start in range(0, len(x), batch_size):
                batch = slice(start, start + batch_size)
                with np.errstate(all="ignore"):
                    means[batch] = weights @ link.linkinv(models.coef @ x[batch].T + offset[batch])
        return build_prediction(means, None, rows.index)

    def get_event_label(self, design: Design) -> str | None:
        return design.event

    def to_dict(self, extras: Extras) -> JsonObject:
        family, link = self.family, self.family.link
        link_name = f"mu^{float(link.power or 0)!r}" if link.name.startswith("mu^") else link.name
        stored: JsonObject = {"family": family.name, "link": link_name}
        if family.name == "tweedie":
            stored["power"] = float(family.power)
        return stored if family.theta is None else stored | {"theta": float(family.theta)}

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        family = read_family(stored)
        return cls(family.name, family), {}

    @property
    def has_trial_weights(self) -> bool:
        return self.family.distribution == "binomial"

    def count_outcomes(self, model: Fitted, case_counts: Floats) -> Floats | None:
        y = model.obs.y
        if self.has_trial_weights and is_whole(counts := case_counts * np.array([y, 1 - y])):
            return np.rint(counts).sum(axis=1)
        return None


def read_family(stored: JsonObject) -> Family:
    options = (f"{key}={read_number(stored[key])!r}" for key in ("power", "theta") if key in stored)
    call = f"{validate_member(stored['family'], FAMILY_NAMES)}({', '.join(options)})"
    return resolve_family(call, validate_type(stored["link"], str))
