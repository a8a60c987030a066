"""scikit-learn estimators that select a model in ``fit``. They require the ``sklearn`` extra."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from cmcformula.arguments import validate_option
from cmcformula.criteria import EBIC, Criterion
from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula.coding.binary_response import count_distinct_labels, find_stray_labels
from cmcformula.formula.coding.level_order import has_meaningful_order
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.coding.vectors import UnseenLevelsError, Vector
from cmcformula.formula.design.reference_grid import DataColumn, collect_data_columns
from cmcformula.formula.evaluation.conforming import conform_column
from cmcformula.formula.evaluation.data import convert_column, read_array, to_dataframe
from cmcformula.formula.evaluation.rows import read_na_action
from cmcformula.formula.parsing.syntax import make_name_node, parse_formula
from cmcformula.likelihoods.interfaces.outcomes import ProbabilityOutcome
from cmcformula.models.entry_points.cmc import cmc
from cmcformula.numerics.linalg import Floats

__all__ = ["CMCClassifier", "CMCRegressor"]

_ESTIMATOR_PARAMETERS = ("formula", "family", "criterion", "unseen", "options")


@dataclass(eq=False, repr=False)
class _BaseSelector(BaseEstimator):
    formula: str | None = None
    _: KW_ONLY
    family: Any = None
    link: str | None = None
    criterion: str | Criterion | None = None
    alpha: float = 0.5
    hierarchy: str = "strong"
    keep: Sequence[str] | None = None
    groups: Sequence[Sequence[str]] | None = None
    ordered: Sequence[Sequence[str]] | bool | None = None
    requires: Mapping[str, Sequence[str]] | None = None
    exclusive: Sequence[Sequence[str]] | None = None
    max_size: int | None = None
    max_terms: int | None = None
    at_most: Sequence[tuple[int, Sequence[str]]] | None = None
    max_correlation: float | None = None
    contrasts: Mapping[str, Any] | None = None
    functions: Mapping[str, Callable[..., Any]] | None = None
    na_action: str = "fail"
    unseen: str = "error"
    time_limit: float | None = 60
    n_jobs: int | None = None
    options: Mapping[str, Any] | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.na_action != "fail"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _validate_features(self, X: Any, fitting: bool) -> pd.DataFrame:
        """Return X as a DataFrame with feature names and a positional index."""
        if hasattr(X, "columns"):
            validate_data(self, X, reset=fitting, skip_check_array=True)
            table = to_dataframe(X).reset_index(drop=True)
        else:
            finite = read_na_action(self.na_action) == "fail" or "allow-nan"
            checks = {"ensure_all_finite": finite, "ensure_min_samples": 1 + fitting}
            table = pd.DataFrame(validate_data(self, X, reset=fitting, **checks))
        default_names = [f"x{number}" for number in range(table.shape[1])]
        return table.set_axis(getattr(self, "feature_names_in_", default_names), axis=1)

    def _validate_target(self, y: Any, **checks: Any) -> np.ndarray:
        if y is None:
            name = type(self).__name__
            raise CmcError(f"{name} requires y to be passed, but the target y is None")
        y = _convert_target(y)
        return column_or_1d(check_array(y, ensure_2d=False, input_name="y", **checks), warn=True)

    def _select_model(self, table: pd.DataFrame, y: Any, weights: Any, family: Any) -> Self:
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
        check_consistent_length(table, y, weights)
        left, right = parse_formula("." if self.formula is None else self.formula)
        if left is not None and (left.kind != "name" or left.value in table.columns):
            raise CmcError(
                f"formula cannot have the response {left.text}, because the response is fit's y; "
                "exclude it from X, and write only the right side, as in '~ a + b'"
            )
        response = "y" if left is None else left.value
        while response in table.columns:
            response += "_"
        parameters = self.get_params(deep=False).items()
        for name in (self.options or {}).keys() & {"weights", "criteria", *dict(parameters)}:
            replacement = {"weights": "sample_weight= to fit", "criteria": "criterion="}.get(name)
            raise CmcError(
                f"options cannot contain {name!r}; pass {replacement or name + '='} instead"
            )
        selection = cmc(
            f"{make_name_node(response).text} ~ {right.text}",
            table.assign(**{response: y}),
            family if self.family is None else self.family,
            criteria=["cmc", "bic", "ebic"] if self.criterion is None else [self.criterion, "cmc"],
            weights=weights,
            **{name: value for name, value in parameters if name not in _ESTIMATOR_PARAMETERS},
            **{"progress": False, **(self.options or {})},
        )
        if self.criterion is None and pd.isna(selection.selections["size"].iloc[0]):
            emit_warning(
                "CMC selects no model on these data, so EBIC chose the model. Specify criterion."
            )
            selection._set_primary(EBIC())
        model = selection.model
        design = model._model.design
        used = design.spec.data_columns
        self.selection_, self.model_, self.terms_ = selection, model, model.terms
        self.support_ = np.array([name in used for name in table.columns])
        self._levels = {}
        if validate_option("unseen", self.unseen, ("error", "commonest")) == "commonest":
            for name, column in collect_data_columns(design, np.ones(len(design.index))).items():
                if column.is_categorical and column.vector.kind != "logical":
                    values = column.find_most_frequent(column.n_values)
                    vector = replace(column.vector, values=values)
                    self._levels[name] = vector, column.reference_value
        return self

    def _predict_values(self, X: Any, kind: str) -> Any:
        check_is_fitted(self)
        table = self._validate_features(X, fitting=False)
        for name, (fitted, most_frequent) in self._levels.items():
            table[name] = _replace_unseen(table[name], name, fitted, most_frequent)
        try:
            predicted = self.model_.predict(table, kind)
        except UnseenLevelsError as error:
            message = str(error).replace("predict with unseen='nan'", "fit with unseen='commonest'")
            raise CmcError(message) from None
        if read_na_action(self.na_action) == "fail":
            _validate_predictions(predicted.to_numpy())
        return predicted


def _convert_target(y: Any) -> Any:
    """Convert a polars or Arrow `y` to a Series, or a one-column table to a DataFrame."""
    if hasattr(y, "columns") and y.shape[1] == 1 and not isinstance(y, pd.DataFrame):
        return to_dataframe(y)
    converted = convert_column(y)
    if isinstance(converted, pd.arrays.ArrowExtensionArray) and converted.dtype.kind in "iub":
        return np.asarray(converted)  # check_array would convert these labels to floats
    return y if converted is y else pd.Series(converted)


def _apply_declared_order(response: pd.Categorical, y: Any) -> pd.Categorical:
    """Return `response` with the category order of `y`, if `y` declares one."""
    y = _convert_target(y)
    y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y
    if not isinstance(y, pd.Series | pd.Categorical):
        return response
    vector = read_array(y, "y")
    is_unordered_number = response.ordered and vector.kind == "factor"
    is_labelled = vector.is_labelled and vector.kind != "text"
    if not is_labelled or is_unordered_number or not has_meaningful_order(vector):
        return response
    return response.set_categories(vector.find_used_levels(), ordered=True)


def _replace_unseen(column: pd.Series, name: str, fitted: Vector, most_frequent: float) -> pd.Index:
    """Return `column` with values that are absent from `fitted` replaced by `most_frequent`."""
    template = replace(fitted, kind="text") if fitted.is_labelled else fitted
    new = conform_column(column, template, name, (), is_label=True)
    values = new.values
    if new.is_labelled:
        by_label = dict(zip(fitted.to_strings(), fitted.values[~fitted.is_missing()], strict=True))
        values = new.map_levels(by_label.get(label, most_frequent) for label in new.levels)
    values = np.where(np.isin(values, fitted.values) | np.isnan(values), values, most_frequent)
    return DataColumn(name, fitted, np.ones(len(fitted.values)), True).build_new_column(values)


def _validate_predictions(predicted: Floats) -> None:
    if count := len(np.unique(np.nonzero(np.isnan(predicted))[0])):
        raise CmcError(
            f"X has NaN, or values at which a term is undefined, in {format_row_count(count)}; "
            "drop these rows, or add an imputer in a Pipeline"
        )


class CMCRegressor(RegressorMixin, _BaseSelector):
    """Regression on the exact best subset of the columns of X, or of a formula's terms.

    Parameters
    ----------
    formula : str, optional
        The right side of the full model, such as ``"~ . + age:smoke"``; by default, all the columns
        of X. The columns of an array are named x0, x1 and so on.
    family, link
        As for `cmc`; by default, least squares. Predictions are means.
    criterion : str or Criterion, optional
        By default CMC at `alpha`; if CMC is unavailable, EBIC with a warning.
    na_action : {"fail", "omit", "impute"}
        With "omit", rows with missing values in X are excluded from the fit, and their predicted
        means or probabilities are NaN. "impute" fits those rows too, but also predicts NaN for
        them; pass its seed in `options`.
    unseen : {"error", "commonest"}
        Whether a level absent from the training data raises, or maps to the most frequent level.
    options : dict, optional
        Any further arguments of `cmc`, such as ``{"offset": "log(years)"}``.
    alpha, hierarchy, keep, groups, ordered, requires, exclusive, max_size, max_terms, at_most
        As for `cmc`.
    max_correlation, contrasts, functions, time_limit, n_jobs
        As for `cmc`.

    Attributes
    ----------
    selection_ : Selection
    model_ : Fit
        The chosen model.
    terms_ : tuple of str
    support_ : ndarray of bool
        The mask of the columns of X that the chosen model uses.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select and fit a model. `sample_weight` is passed to `cmc` as `weights`."""
        table, y = self._validate_features(X, fitting=True), self._validate_target(y, dtype=float)
        return self._select_model(table, y, sample_weight, "gaussian")

    def predict(self, X: Any) -> Floats:
        """Return the predicted means."""
        return self._predict_values(X, "response").to_numpy(copy=True)


class CMCClassifier(ClassifierMixin, _BaseSelector):
    """Classification by the exact best subset of the columns of X, or of a formula's terms.

    It has the parameters and attributes of `CMCRegressor`, and `classes_`. The default family is
    binomial for two classes and multinomial for more. "ordinal" uses the order of an ordered
    categorical, or numeric order.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select and fit a model. `sample_weight` is passed to `cmc` as `weights`."""
        table = self._validate_features(X, fitting=True)
        labels = self._validate_target(y, dtype=None)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise CmcError(f"y has one class, {classes.tolist()[0]!r}; a classifier needs two")
        names = [format_level(label) for label in classes]
        is_binary = count_distinct_labels(names) <= 2
        if self.family is None and len(names) > 2 and is_binary:
            raise CmcError(
                f"y looks binary but has stray labels {format_items(find_stray_labels(names))}; "
                "correct them or drop their rows, or pass family='multinomial' if they are classes"
            )
        response = pd.Categorical.from_codes(codes, names, ordered=labels.dtype.kind in "fiub")
        # A binomial model's success class is classes_[1], regardless of the order that y declares.
        if len(names) > 2 or self.family == "ordinal":
            response = _apply_declared_order(response, y)
        default_family = "multinomial" if len(names) > 2 else "binomial"
        self._select_model(table, response, sample_weight, default_family)
        outcome = self.model_._model.likelihood.make_fold_scorer().outcome
        if not (outcome.levels or (isinstance(outcome, ProbabilityOutcome) and len(names) == 2)):
            del self.model_
            raise CmcError(
                f"family={self.family!r} gives no probabilities for {len(names)} classes; use "
                "'binomial' for two, and 'multinomial' or 'ordinal' for more"
            )
        self.classes_, self._class_labels = classes, names if outcome.levels else None
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the class probabilities, with columns in the order of `classes_`."""
        check_is_fitted(self)
        if self._class_labels:
            table = self._predict_values(X, "probs")
            return table.reindex(columns=self._class_labels, fill_value=0.0).to_numpy(copy=True)
        positive = self._predict_values(X, "response").to_numpy().clip(0, 1)
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class."""
        probabilities = self.predict_proba(X)
        _validate_predictions(probabilities)
        return self.classes_[probabilities.argmax(axis=1)]
