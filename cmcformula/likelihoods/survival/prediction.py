"""Prediction and serialization of relative risks, for Cox and conditional logistic models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.formula.design.redaction import MIN_ROW_COUNT
from cmcformula.json_values import (
    JsonObject,
    read_matrix,
    read_number,
    write_matrix,
    write_number,
    write_numbers,
)
from cmcformula.likelihoods.disclosure import filter_groups, suppress_complements
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import (
    Extras,
    Prediction,
    PredictionModel,
    RedactedModel,
    build_prediction,
)
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats


class RiskPrediction(PredictionModel):
    types: ClassVar[tuple[str, ...]] = ("lp", "risk", "terms")
    averaged_types: ClassVar[tuple[str, ...]] = ("lp", "risk")

    def compute_coding_extras(self, obs: EventRows, x: Floats) -> Extras:
        """Compute the reference rows. As in R, columns of -1, 0 and 1 have a sample mean of 0."""
        is_uncentred = [(column == np.sign(column)).all() for column in x.T]
        # R's means of start-stop data are unweighted.
        weights = np.sign(obs.weights) if obs.y.shape[1] == 3 else obs.weights
        return {
            "strata_means": compute_group_means(obs.strata, x, obs.weights),
            "sample_means": np.where(is_uncentred, 0, weights @ x / weights.sum()),
        }

    def get_term_centre(self, parameters: Parameters, means: Floats) -> Floats:
        return np.asarray(parameters.extras["sample_means"])

    def list_required_inputs(self, kind: str, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("strata",) * (options.get("reference", "strata") == "strata")

    def predict(
        self,
        parameters: Parameters,
        rows: NewData,
        kind: str,
        se_fit: bool,
        reference: str = "strata",
    ) -> Prediction:
        reference = validate_option("reference", reference, ("strata", "sample", "zero"))
        x, extras = rows.values, parameters.extras
        if se_fit and reference == "strata" and extras.get("means_withheld"):
            raise CmcError(
                "some strata have under 10 rows, so the file does not store their means, which "
                "se_fit needs; predict with reference='sample', or save with data_values=True"
            )
        if reference == "strata" and rows.strata is not None:
            x = x - np.asarray(extras["strata_means"])[rows.strata]
        elif reference != "zero":
            x = x - np.asarray(extras["sample_means"])
        fit = parameters.compute_linear_predictor(x) + rows.offset - extras["mean_offset"]
        errors = parameters.compute_std_errors(x) if se_fit else None
        if kind == "risk":
            with np.errstate(over="ignore", invalid="ignore"):
                fit = np.exp(fit)
                errors = None if errors is None else errors * fit
        return build_prediction(fit, errors, rows.index)

    def to_dict(self, extras: Extras) -> JsonObject:
        return {
            "sample_means": write_numbers(extras["sample_means"]),
            "mean_offset": write_number(extras["mean_offset"]),
            "strata_means": write_matrix(np.asarray(extras["strata_means"])),
        }

    def count_outcomes(self, model: Fitted, case_counts: Floats) -> Floats:
        return case_counts[model.obs.is_event].sum(keepdims=True)

    def redact(self, model: Fitted, saved: RedactedModel) -> RedactedModel:
        """Omit the names and means of small strata."""
        obs, spec = model.obs, saved.spec
        # type="terms" reads "sample_means", so omitting the column means affects no prediction.
        withheld = [tag for tag in saved.withheld if tag != "column_means"]
        # No prediction reads the mean of an aliased column, which may be a stratum's exact value.
        is_estimable = np.append(np.zeros(int(model.design.intercept), bool), model.is_estimable)
        x = model.matrix.values[:, is_estimable]
        is_saved = _select_strata(x, obs.strata, obs.weights > 0)
        means = np.where(is_estimable, saved.extras["strata_means"][is_saved], 0)
        if spec.strata and not is_saved.all():
            spec = replace(spec, strata=filter_groups(spec.strata, is_saved))
            withheld.append("strata")
        extras = {**saved.extras, "strata_means": means, "saved_strata": np.flatnonzero(is_saved)}
        return saved._replace(spec=spec, extras=extras, withheld=withheld)


class ClogitPrediction(RiskPrediction):
    def get_event_label(self, design: Design) -> str | None:
        return design.event

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        return cls("conditional logistic"), read_reference_rows(stored, spec, parameters)


def read_reference_rows(stored: JsonObject, spec: DesignSpec, parameters: Parameters) -> Extras:
    """Read the extras that `RiskPrediction.to_dict` wrote."""
    width = len(spec.fixed.names)
    count = len(spec.strata.groups.levels) if spec.strata else 1
    extras = {
        "sample_means": read_matrix([stored["sample_means"]], 1, width)[0],
        "mean_offset": read_number(stored["mean_offset"]),
    }
    if "strata_means" in stored:
        return extras | {"strata_means": read_matrix(stored["strata_means"], count, width)}
    # Format 1 stores only "strata_centres". Any means with those linear predictors are equivalent.
    centres = read_matrix([stored["strata_centres"]], 1, count)[0]
    slopes, means = parameters.compute_linear_predictor(np.eye(width)), np.zeros((count, width))
    if slopes.any():
        pivot = np.abs(slopes).argmax()
        means[:, pivot] = centres / slopes[pivot]
    return extras | {"strata_means": means, "means_withheld": True}


def _select_strata(x: Floats, strata: Codes, is_used: Mask) -> Mask:
    """Return the strata whose names and means of `x` may be saved."""
    is_saved = np.bincount(strata, is_used) >= MIN_ROW_COUNT
    for column in x[is_used].T if len(is_saved) > 1 else ():
        if len(pd.unique(column)) > 2:
            # A constant measurement, as in one subject's start-stop rows, equals its mean.
            extremes = pd.Series(column).groupby(strata[is_used]).agg(["min", "max"])
            is_constant = (extremes["min"] == extremes["max"]) & (extremes["min"] != 0)
            is_saved[extremes.index[is_constant]] = False
    return suppress_complements(is_saved, strata, is_used, [])


def compute_group_means(codes: Codes, x: Floats, weights: Floats) -> Floats:
    """Compute the weighted mean row of each code; zeros for a code with no weight."""
    totals = np.bincount(codes, weights)
    sums = np.reshape([np.bincount(codes, weights * column) for column in x.T], (-1, len(totals)))
    return (sums / np.where(totals > 0, totals, 1)).T
