"""Serialisation of a fit to JSON values, and SavedModel. The manual documents the format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.aliases import PREDICT_RULES, accept_aliases
from cmcformula.errors import CmcError, DisclosureWarning, emit_warning
from cmcformula.formula import NewData, deserialize_spec, find_calls_storing_data, serialize_spec
from cmcformula.formula.coding.vectors import UnseenLevelsError
from cmcformula.formula.design.redaction import MIN_ROW_COUNT, find_disclosing_calls, redact_spec
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_matrix,
    read_number,
    read_strings,
    translate_read_errors,
    validate_member,
    validate_type,
    write_matrix,
    write_number,
    write_numbers,
)
from cmcformula.likelihoods.disclosure import (
    count_cases,
    find_disclosures,
    find_pooling_disclosures,
    redact_model,
)
from cmcformula.likelihoods.estimate import Coefficient, Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.prediction_model import Prediction, RedactedModel
from cmcformula.likelihoods.layout import build_label_columns, format_names
from cmcformula.likelihoods.registry import deserialize_prediction_model, serialize_prediction_model
from cmcformula.models.postestimation.data_scores import DataScores, FittedWeights, score_new_data
from cmcformula.models.postestimation.prediction import Predictor, resolve_prediction_type
from cmcformula.models.serialization.model_file import read_model_file
from cmcformula.models.serialization.saved_average import read_average
from cmcformula.numerics.aliasing import compute_fitted_relations, find_violating_rows
from cmcformula.report.document import Paragraph, Preformatted, Summary, SummaryMixin
from cmcformula.report.summaries.fit_summary import build_coefficient_block

_STATISTIC_COLUMNS = ("estimate", "std_error", "statistic", "p_value")
_POOLED_COLUMNS = ("df", "fmi")

# For each tag of the key "withheld": what the file omits, and the effect on predictions.
_OMISSIONS = {
    "baseline": (
        f"the exact baseline hazard, which is pooled over at least {MIN_ROW_COUNT} events, so "
        "type='survival' and type='expected' are interpolated approximations, and NaN in a "
        f"stratum with under {MIN_ROW_COUNT} events"
    ),
    "strata": (
        f"the names and means of small strata (such as those under {MIN_ROW_COUNT} rows), so their "
        "rows can be predicted only with reference='sample' or reference='zero'"
    ),
    "random_effects": (
        f"the names and random effects of small groups (such as those under {MIN_ROW_COUNT} rows), "
        "so they are predicted as unseen groups, with effects of zero"
    ),
    "levels": "the names of rare or unfitted levels, so they are treated as unseen",
    "model_covariances": (
        "the covariance of each averaged model, so se_fit is a linear approximation, except for "
        "the type='link' of a GLM"
    ),
    "column_means": "the column means, so type='terms' is unavailable",
}


def _describe_omissions(tags: Sequence[str]) -> str:
    omissions = dict.fromkeys(_OMISSIONS[tag.partition(":")[0]] for tag in tags)
    return (
        f"To protect the fitted rows, the saved model omits {'; and '.join(omissions)}. "
        "Save with data_values=True to predict exactly as the fit does."
    )


def serialize_model(model: Fitted, notes: Sequence[str], data_values: bool) -> JsonObject:
    """Serialise `model` for `SavedModel`. The result is redacted unless `data_values` is True."""
    design, likelihood, parameters = model.design, model.likelihood, model.parameters
    spec, estimate = design.spec, model.estimate
    if any(offset.node is None for offset in spec.offsets):
        raise CmcError(
            "offset was passed as an array, so a saved model could not predict; fit the model "
            "with a column name or with offset() in the formula"
        )
    if not data_values and (calls := find_calls_storing_data(spec)):
        raise CmcError(
            f"to predict with {format_names(calls)}, the file would contain the values of that "
            "column; add it to data as a column and refit, or save with data_values=True"
        )
    # This raises for a class that cannot be saved, regardless of `data_values`.
    serialized_model = serialize_prediction_model(likelihood, parameters.extras)
    if data_values:
        saved = RedactedModel(spec, parameters.extras, model.matrix.values.mean(axis=0), [])
        serialized_spec = serialize_spec(spec)
    else:
        case_counts = count_cases(model)
        cases = design.positions[case_counts > 0], case_counts[case_counts > 0]
        causes = chain.from_iterable(
            chain(
                find_disclosures(each, case_counts), find_disclosing_calls(each.design.spec, *cases)
            )
            for each in model.imputations or (model,)
        )
        if cause := next(chain(causes, find_pooling_disclosures(model, case_counts)), None):
            raise CmcError(
                f"rows of the data could be recovered from the saved model: {cause}. Merge rare "
                "levels or simplify the formula and refit, or save with data_values=True and "
                "protect the file as you do the data"
            )
        saved = redact_model(model)
        serialized_model = serialize_prediction_model(likelihood, saved.extras)
        serialized_spec, removed_levels, rejects_rows = redact_spec(saved.spec, *cases)
        quoted = set(map(repr, removed_levels))
        notes = [note for note in notes if not any(name in note for name in quoted)]
        if omissions := saved.withheld + ["levels"] * rejects_rows:
            emit_warning(_describe_omissions(omissions), DisclosureWarning)
        saved.withheld.extend(["levels"] * bool(removed_levels))
    assert parameters.root is not None
    inference, theta = model.inference, model.statistics.theta
    table, pooling = inference.build_coefficient_table(), None
    records = table.reindex(columns=_STATISTIC_COLUMNS).map(write_number).to_dict("records")
    if count := len(model.imputations):
        pooling = {"count": count} | {key: write_numbers(table[key]) for key in _POOLED_COLUMNS}
    aliasing = []
    if not model.is_estimable.all():
        aliasing = write_matrix(compute_fitted_relations(model.matrix.values, model.obs.weights).T)
    statistics = {
        "nobs": likelihood.nobs,
        "loglik": estimate.loglik,
        "aic": inference.compute_information_criterion(2),
        "bic": inference.compute_information_criterion(float(np.log(likelihood.nobs))),
        "deviance": estimate.deviance,
        "dispersion": model.statistics.dispersion,
    } | ({} if theta is None else {"theta": theta})
    return {
        "description": likelihood.wording.model,
        "event": likelihood.make_prediction_model().get_event_label(design),
        "model": serialized_model,
        "coefficients": [
            {"term": c.term, "y_level": c.y_level, "column": c.column, **values}
            for c, values in zip(parameters.layout, records, strict=True)
        ],
        "test_df": None if inference.test_df is None else write_number(inference.test_df),
        "statistics": {name: write_number(value) for name, value in statistics.items()},
        **({"imputations": pooling} if pooling else {}),
        "notes": list(notes),
        "withheld": saved.withheld,
        "design": serialized_spec,
        "weights": FittedWeights.from_design(design)._asdict(),
        "column_means": write_numbers(saved.column_means),
        "aliasing": aliasing,
        "covariance": write_matrix(model.inference.covariance),
        "covariance_root": write_matrix(parameters.root),
    }


def remove_inference(content: JsonObject, parameters: Parameters, shrinkage: float) -> JsonObject:
    """Replace the estimates in `content` by shrunken `parameters`, which have no covariance."""
    missing, coef = dict.fromkeys(_STATISTIC_COLUMNS, write_number(np.nan)), parameters.coef
    pairs = zip(content["coefficients"], write_numbers(coef), strict=True)
    return {key: value for key, value in content.items() if key != "imputations"} | {
        "model": {key: value for key, value in content["model"].items() if key != "errors"},
        "coefficients": [entry | missing | {"estimate": value} for entry, value in pairs],
        "test_df": None,
        "statistics": {"nobs": content["statistics"]["nobs"]},
        "covariance": write_matrix(np.full((len(coef), len(coef)), np.nan)),
        "covariance_root": [[] for _ in content["covariance_root"]],
        "shrinkage": write_number(shrinkage),
    }


class SavedModel(SummaryMixin):
    """A model read by `load`. It stores no training data.

    Its predictions match the fit's. A prediction that needs a value that `Fit.save` omitted warns
    or raises.

    Attributes
    ----------
    formula, terms, coef, vcov, nobs, notes
        As in `Fit`. The notes also state how the model was selected.
    """

    def __init__(self, stored: JsonObject, functions: Mapping[str, Any] | None = None) -> None:
        with translate_read_errors():
            design = stored["design"]
        spec = deserialize_spec(design, functions)
        with translate_read_errors():
            width, entries = len(spec.fixed.names), validate_type(stored["coefficients"], list)
            layout = [_read_coefficient(entry, width) for entry in entries]
            rows = [[entry[key] for key in _STATISTIC_COLUMNS] for entry in entries]
            statistics = read_matrix(rows, None, 4)
            coef = statistics[:, 0].copy()
            table = dict(zip(_STATISTIC_COLUMNS, statistics.T, strict=True))
            self._imputation_count = 0
            if pooling := stored.get("imputations"):
                self._imputation_count = validate_type(pooling["count"], int)
                for key in _POOLED_COLUMNS if "average" not in stored else ():
                    table[key] = read_matrix([pooling[key]], 1, len(coef))[0]
            root = read_matrix(stored["covariance_root"], int(sum(~np.isnan(coef))), None)
            cov = read_matrix(stored["covariance"], len(coef), len(coef))
            means = read_matrix([stored["column_means"]], 1, width)[0]
            relations = read_matrix(stored["aliasing"], None, width).T
            self._is_shrunken = "shrinkage" in stored
            self._weights = _read_weights(stored["weights"]) if "weights" in stored else None
            parameters = Parameters(layout, coef, None if self._is_shrunken else root)
            model, extras = deserialize_prediction_model(stored["model"], spec, parameters)
            self._statistics = {k: read_number(v) for k, v in stored["statistics"].items()}
            nobs = self._statistics["nobs"]
            self._description = validate_type(stored["description"], str)
            self._event = validate_type(stored["event"], str, type(None))
            self._error_type = validate_type(stored["model"].get("errors", ""), str)
            self._statistic_name = "z" if stored["test_df"] is None else "t"
            self.notes = read_strings(stored["notes"])
            has_omissions = stored["format_version"] > 1
            self._withheld = read_strings(stored["withheld"]) if has_omissions else ()
            for tag in self._withheld:
                validate_member(tag.partition(":")[0], tuple(_OMISSIONS))
        parameters, names = replace(parameters, extras=extras), [c.label for c in layout]
        find_violations = partial(find_violating_rows, relations)
        self._predictor = Predictor(spec, model, parameters, means.copy, find_violations)
        if "average" in stored:
            with translate_read_errors():
                self._predictor = read_average(stored["average"], self._predictor)
        self._tidy = pd.DataFrame(build_label_columns(layout) | table)
        if self._is_shrunken:
            self._tidy = self._tidy.drop(columns=list(_STATISTIC_COLUMNS[1:]))
        self.formula, self.terms = spec.formula, tuple(t.label for t in spec.fixed.terms)
        self.nobs = int(nobs) if nobs.is_integer() else nobs
        self.coef = pd.Series(coef, names, name="estimate", copy=True)
        self.vcov = pd.DataFrame(cov, names, names)

    @accept_aliases(PREDICT_RULES)
    def predict(
        self,
        newdata: Any = None,
        type: str | None = None,
        se_fit: bool = False,
        *,
        unseen: str = "error",
        **options: Any,
    ) -> Prediction:
        """Compute predictions for `newdata`; see `Fit.predict`."""
        if newdata is None:
            raise CmcError("newdata is required: a SavedModel stores no training data")
        predictor = self._predictor
        kind = resolve_prediction_type(type, predictor.model.types)
        rows = self._encode_rows(newdata, kind, unseen, options)
        result = predictor.predict(rows, type, se_fit, options)
        self._warn_of_omissions(rows, kind, se_fit, unseen)
        return result

    def score_data(
        self,
        newdata: Any,
        times: Any = None,
        *,
        weights: Any = None,
        unseen: str = "error",
        **options: Any,
    ) -> DataScores:
        """Score the predictions for `newdata`; see `Fit.score_data`.

        Files of formats 1 and 2 do not record the weights, so they warn unless `weights` is given.
        """
        # Design-based errors imply survey weights.
        is_survey = self._error_type == "design-based"
        fitted_weights = self._weights or FittedWeights(None, is_survey, is_survey)

        def encode_rows(data: Any, kind: str, unseen: str, options: Mapping[str, Any]) -> NewData:
            rows = self._encode_rows(data, kind, unseen, options)
            self._warn_of_omissions(rows, kind, False, unseen)
            return rows

        arguments = newdata, times, weights, unseen, options
        scores = score_new_data(
            self._predictor, fitted_weights, *arguments, encode_rows=encode_rows
        )
        if self._weights is None and weights is None:
            emit_warning(
                "This file's format does not record whether the fit had weights, so every row has "
                "weight 1. Pass the weights of newdata as weights=, or weights=1 if there are none."
            )
        return scores

    def _warn_of_omissions(self, rows: NewData, kind: str, se_fit: bool, unseen: str) -> None:
        """Warn if a prediction of `rows` depends on a value that the file omits."""
        has_unseen = [(term.codes < 0).any() for term in rows.random]
        affected = [f"random_effects:{index}" for index in np.flatnonzero(has_unseen)]
        if kind in ("expected", "survival"):
            affected.append("baseline")
        if se_fit and (kind != "link" or self._predictor.parameters.extras):
            affected.append("model_covariances")
        if unseen == "nan" and np.isnan(rows.offset).any():
            affected += self._get_level_omissions(rows.strata is not None)
        if affected := [tag for tag in affected if tag in self._withheld]:
            emit_warning(_describe_omissions(affected), DisclosureWarning)

    def _get_level_omissions(self, uses_strata: bool) -> list[str]:
        """Return the tags of the omissions that cause a training level or stratum to be unseen."""
        return [tag for tag in self._withheld if tag in ("levels", *["strata"] * uses_strata)]

    def _encode_rows(
        self, newdata: Any, kind: str, unseen: str, options: Mapping[str, Any]
    ) -> NewData:
        """Evaluate `newdata`, or raise if the file omits what the prediction needs."""
        predictor, strata = self._predictor, self._predictor.spec.strata
        if kind == "terms" and "column_means" in self._withheld:
            raise CmcError(_describe_omissions(["column_means"]))
        inputs = () if kind == "terms" else predictor.model.list_required_inputs(kind, options)
        uses_strata = "strata" in inputs
        if uses_strata and strata and not strata.groups.levels:
            raise CmcError(_describe_omissions(["strata"]))
        try:
            return predictor.build_new_rows(newdata, kind, unseen, options)
        except UnseenLevelsError as error:
            if tags := self._get_level_omissions(uses_strata):
                error.args = (f"{error}. {_describe_omissions(tags)}",)
            raise

    def tidy(self) -> pd.DataFrame:
        """Return a table with one row per coefficient, as `Fit.tidy` does."""
        return self._tidy.copy()

    def glance(self) -> pd.DataFrame:
        """Return one row with nobs, loglik, aic, bic, deviance, dispersion and any theta."""
        return pd.DataFrame([self._statistics | {"nobs": self.nobs}])

    def summary(self) -> Summary:
        """Summarise the formula and the coefficients."""
        event = f", for the probability of {self._event}" if self._event else ""
        opening = f"This is {self._description}{event}, saved from a fit with n = {self.nobs:,}."
        opening += self._error_type and f" Its standard errors are {self._error_type}."
        if count := self._imputation_count:
            opening += f" It is pooled over {count} imputations by Rubin's rules."
        table, statistic_name = self._tidy, self._statistic_name
        if "p_value" in table and table["p_value"].isna().all():
            table, statistic_name = table.drop(columns="p_value"), "t"
        return Summary([
            Paragraph(opening),
            Preformatted(self.formula, "Formula"),
            build_coefficient_block(list(self.coef.index), table, statistic_name, "Coefficients"),
            *map(Paragraph, self.notes),
        ])  # fmt: skip


def _read_weights(stored: JsonObject) -> FittedWeights:
    flags = (validate_type(stored[key], bool) for key in ("is_array", "is_survey"))
    return FittedWeights(validate_type(stored["expression"], str, type(None)), *flags)


def _read_coefficient(stored: JsonObject, width: int) -> Coefficient:
    column = validate_type(stored["column"], int, type(None))
    check_condition(column is None or 0 <= column < width, "a coefficient has no column")
    term = validate_type(stored["term"], str)
    return Coefficient(term, column, validate_type(stored["y_level"], str, type(None)))


def load(
    path: str | PathLike[str], *, functions: Mapping[str, Callable[..., Any]] | None = None
) -> SavedModel:
    """Read a file from `Fit.save` or `Average.save`, of any release so far. It runs no code.

    Parameters
    ----------
    path
        The file to read. A corrupt file or a newer format version raises CmcError.
    functions
        The user-defined functions that the formula calls, if any.

    Returns
    -------
    SavedModel
    """
    return SavedModel(read_model_file(path), functions)
