"""Prediction and serialization for Cox models, with their baseline hazard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import DesignSpec, NewData
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_matrix,
    validate_type,
    write_numbers,
)
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import (
    Extras,
    Prediction,
    RedactedModel,
    build_prediction,
)
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.survival.cox import curves
from cmcformula.likelihoods.survival.prediction import RiskPrediction, read_reference_rows
from cmcformula.numerics.linalg import Floats

TIE_METHODS = ("efron", "breslow")


def compute_centred_predictor(parameters: Parameters, x: Floats, strata: Codes) -> Floats:
    """Compute the linear predictor relative to the row of each stratum's baseline hazard."""
    means = np.asarray(parameters.extras["strata_means"])
    return parameters.compute_linear_predictor(x - means[strata])


@dataclass(frozen=True)
class CoxPrediction(RiskPrediction):
    types = ("lp", "risk", "expected", "survival", "terms")
    averaged_types = ("lp", "risk", "expected", "survival")

    ties: str

    def list_required_inputs(self, kind: str, options: Mapping[str, Any]) -> tuple[str, ...]:
        reads_response = kind in ("expected", "survival") and options.get("times") is None
        return (*super().list_required_inputs(kind, options), *["response"] * reads_response)

    def predict(
        self,
        parameters: Parameters,
        rows: NewData,
        kind: str,
        se_fit: bool,
        reference: str = "strata",
        times: Any = None,
    ) -> Prediction:
        if kind not in ("expected", "survival"):
            if times is not None:
                raise CmcError("times= is for type='survival' or type='expected'")
            return super().predict(parameters, rows, kind, se_fit, reference)
        if reference != "strata":
            raise CmcError(f"type={kind!r} does not depend on reference=; omit it")
        if se_fit:
            raise CmcError(f"type={kind!r} has no se_fit; survfit(newdata, times) gives errors")
        strata = np.zeros(len(rows.index), np.intp) if rows.strata is None else rows.strata
        eta = compute_centred_predictor(parameters, rows.values, strata) + rows.offset
        baseline = parameters.extras["baseline"]
        if times is None:
            assert rows.response is not None
            curves.validate_new_response(baseline, rows.response)
            hazard = curves.compute_interval_hazard(baseline, strata, eta, rows.response)
        else:
            times = curves.validate_times(times)
            hazard = curves.compute_hazard_curves(baseline, strata, eta, times)
        values = hazard if kind == "expected" else np.exp(-hazard)
        if times is None:
            return build_prediction(values, None, rows.index)
        return pd.DataFrame(values, rows.index, pd.Index(times, name="time"))

    def pool_extras(self, imputations: Sequence[Parameters]) -> Extras:
        """Average the log cumulative hazards, each moved to the pooled mean row of its stratum."""
        extras = super().pool_extras(imputations)
        baseline, means = extras["baseline"], extras["strata_means"]
        shifts = [p.compute_linear_predictor(means - p.extras["strata_means"]) for p in imputations]
        log_hazard = baseline["log_hazard"] + np.mean(shifts, axis=0)[baseline["stratum"]]
        return {**extras, "baseline": baseline | {"log_hazard": log_hazard}}

    def to_dict(self, extras: Extras) -> JsonObject:
        baseline = extras["baseline"]
        counts = np.bincount(baseline["stratum"], minlength=len(extras["strata_means"])).tolist()
        keys = (key for key in ("time", "log_hazard", "start_time") if key in baseline)
        stored = {"counts": counts} | {key: write_numbers(baseline[key]) for key in keys}
        return {"ties": self.ties, "baseline": stored} | super().to_dict(extras)

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        extras = read_reference_rows(stored, spec, parameters)
        baseline = _read_baseline(stored["baseline"], len(extras["strata_means"]))
        ties = validate_option("ties", validate_type(stored["ties"], str), TIE_METHODS)
        return cls("Cox", ties), {**extras, "baseline": baseline}

    def redact(self, model: Fitted, saved: RedactedModel) -> RedactedModel:
        """Omit small strata, and coarsen the baseline hazard."""
        saved = super().redact(model, saved)
        strata = saved.extras["saved_strata"]
        baseline = curves.coarsen_baseline(saved.extras["baseline"], model.obs, strata)
        extras = {**saved.extras, "baseline": baseline}
        return saved._replace(extras=extras, withheld=[*saved.withheld, "baseline"])


def _read_baseline(stored: JsonObject, stratum_count: int) -> Extras:
    counts = [validate_type(count, int) for count in validate_type(stored["counts"], list)]
    check_condition(len(counts) == stratum_count, "the baseline does not match the strata")
    time, log_hazard = read_matrix([stored["time"], stored["log_hazard"]], 2, sum(counts))
    stratum = np.repeat(np.arange(stratum_count), counts)
    is_sorted = bool(((np.diff(time) > 0) | (np.diff(stratum) > 0)).all())
    check_condition(is_sorted, "times are out of order")
    baseline = {"stratum": stratum, "time": time, "log_hazard": log_hazard}
    if "start_time" in stored:
        baseline["start_time"] = read_matrix([stored["start_time"]], 1, stratum_count)[0]
    return baseline
