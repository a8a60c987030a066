"""Prediction and serialization for ``lm``."""

from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.arguments import validate_fraction, validate_option
from cmcformula.formula import DesignSpec, NewData
from cmcformula.json_values import JsonObject, read_number, write_number
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.prediction import GlmPrediction
from cmcformula.likelihoods.interfaces.prediction_model import Extras, Prediction

_EXTRA_KEYS = ("variance", "df")


class LmPrediction(GlmPrediction):
    def predict(
        self,
        parameters: Parameters,
        rows: NewData,
        kind: str,
        se_fit: bool,
        interval: str = "none",
        level: float = 0.95,
    ) -> Prediction:
        """Predict as ``predict.lm``. A "prediction" interval is for a new response of weight 1."""
        interval = validate_option("interval", interval, ("none", "confidence", "prediction"))
        level = validate_fraction("level", level)
        if interval == "none":
            return super().predict(parameters, rows, kind, se_fit)
        table = pd.DataFrame(super().predict(parameters, rows, kind, True))
        residual_variance = parameters.extras["variance"] if interval == "prediction" else 0
        quantile = special.stdtrit(parameters.extras["df"], (1 + level) / 2)
        half_width = quantile * np.sqrt(table["se_fit"] ** 2 + residual_variance)
        table = table.assign(lwr=table["fit"] - half_width, upr=table["fit"] + half_width)
        return table[["fit", "lwr", "upr", *["se_fit"] * se_fit]]

    def to_dict(self, extras: Extras) -> JsonObject:
        return {f"residual_{key}": write_number(extras[key]) for key in _EXTRA_KEYS}

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        extras = {key: read_number(stored[f"residual_{key}"]) for key in _EXTRA_KEYS}
        return cls("gaussian", resolve_family("gaussian")), extras
