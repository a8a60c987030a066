"""The response of the analysis, as a predictor and as the response of a working model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cmcformula.formula import Design
from cmcformula.imputation.responses import (
    BreslowHazard,
    CategoryResponse,
    CountResponse,
    EventResponse,
    NormalResponse,
    WorkingResponse,
)
from cmcformula.imputation.scaling import standardize_columns
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import is_whole
from cmcformula.numerics.linalg import Floats, Ints

_MAX_CATEGORIES = 12
# At this mean, the variance mu + alpha mu ** 2 of a count approximates that of a gamma variable.
_CONTINUOUS_MEAN = 1000.0


class ModelTraits(NamedTuple):
    """The properties of the model class that determine the working model."""

    distribution: str | None  # that of a GLM family
    has_log_link: bool
    has_frequency_weights: bool

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood) -> ModelTraits:
        family = getattr(likelihood, "family", None)
        link = getattr(getattr(family, "link", None), "name", None)
        has_repeats = likelihood.obs.groups is None and Cases(likelihood).has_repeats
        return cls(getattr(family, "distribution", None), link == "log", has_repeats)


@dataclass(frozen=True, eq=False)
class NumberOutcome:
    """A normal response. In every outcome, the arrays have a value for each row of the data."""

    values: Floats
    offset: Floats
    weights: Floats  # precisions, or sampling weights

    is_conditional = False
    min_sweep_count = 1
    is_nonlinear = False

    def build_features(self, rows: Ints) -> Floats:
        """The weights modify the response's slope: precisions do, and sampling weights may."""
        features = self._encode_values(rows)
        if np.ptp(logs := np.log(self.weights[rows])) == 0:
            return features
        centred = features - features.mean(axis=1, keepdims=True)
        return np.vstack([features, centred * (logs - logs.mean())])

    def _encode_values(self, rows: Ints) -> Floats:
        return self.values[None, rows]

    def make_response(self, rows: Ints) -> WorkingResponse:
        values = standardize_columns((self.values - self.offset)[None, rows], np.arange(len(rows)))
        return NormalResponse(values, self.weights[rows])


class CountOutcome(NumberOutcome):
    """A non-negative response with a log link."""

    is_nonlinear = True
    min_sweep_count = 25  # a few large counts can hold most of the information

    def _encode_values(self, rows: Ints) -> Floats:
        return np.array([self.values[rows], np.log1p(self.values[rows])])

    def make_response(self, rows: Ints) -> WorkingResponse:
        return CountResponse(self.values[rows], self.offset[rows])


class CategoryOutcome(NumberOutcome):
    """`values` has a column of counts for each category."""

    @property
    def is_nonlinear(self) -> bool:  # type: ignore[override]
        return bool((self.values.sum(axis=1) > 1 + 1e-9).any())

    def _encode_values(self, rows: Ints) -> Floats:
        counts = self.values[rows].T
        return counts[1:] / np.maximum(counts.sum(axis=0), 1e-9)

    def make_response(self, rows: Ints) -> WorkingResponse:
        return CategoryResponse(self.values[rows].T[None], self.offset[rows])


@dataclass(frozen=True, eq=False)
class EventOutcome(NumberOutcome):
    """`values` has the columns of Surv(). In a matched set, all times are equal."""

    strata: Ints
    is_conditional: bool

    is_nonlinear = True

    def _encode_values(self, rows: Ints) -> Floats:
        """Return the status and the Nelson-Aalen cumulative hazard."""
        risk_sets = BreslowHazard(self.values[rows], self.strata[rows])
        if self.is_conditional:
            return risk_sets.events[None]
        return np.array([risk_sets.events, risk_sets.compute_hazards(np.ones(len(rows)))])

    def make_response(self, rows: Ints) -> WorkingResponse:
        return EventResponse(BreslowHazard(self.values[rows], self.strata[rows]), self.offset[rows])


def scatter_rows(design: Design, values: np.ndarray) -> np.ndarray:
    """Return `values` in the rows of the data that `design` uses, and zeros in the others."""
    result = np.zeros((design.n_input_rows, *values.shape[1:]), values.dtype)
    result[design.positions] = values
    return result


def get_row_weights(design: Design) -> Floats:
    return design.weights if design.survey_weights is None else design.survey_weights


def make_outcome(design: Design, traits: ModelTraits) -> NumberOutcome:
    """Return the working model that is closest to the model class."""
    y, weights = design.response, get_row_weights(design)
    weights = np.where((weights > 0) & (not traits.has_frequency_weights), weights, 1)
    kind: type[NumberOutcome] = NumberOutcome
    extras: list[Any] = []
    distinct = np.unique(y)
    is_discrete = design.response_kind == "whole" and len(distinct) <= _MAX_CATEGORIES
    if design.response_kind == "survival" or design.strata:
        is_matched = design.response_kind != "survival"
        strata = design.strata.codes if design.strata else np.zeros(len(y), np.intp)
        kind, extras = EventOutcome, [scatter_rows(design, strata), is_matched]
        y = np.column_stack([np.ones(len(y)), y > y.min()]) if is_matched else y
    elif len(distinct) == 1 and y.ndim == 1:
        y = np.zeros(len(y))
    elif y.ndim == 2:
        kind, y = CategoryOutcome, y[:, ::-1]
    elif design.response_levels or (is_discrete and traits.distribution in (None, "binomial")):
        kind, y = CategoryOutcome, 1.0 * (y[:, None] == distinct)
    elif traits.distribution == "binomial":
        kind, y = CategoryOutcome, np.column_stack([1 - y, y]) * design.weights[:, None]
        weights = weights if design.survey_weights is not None else np.ones(len(y))
    elif traits.has_log_link and y.min() >= 0:
        kind, y = CountOutcome, y if is_whole(y) else y * _CONTINUOUS_MEAN / y.mean()
    return kind(*(scatter_rows(design, v) for v in (y, design.offset, weights)), *extras)
