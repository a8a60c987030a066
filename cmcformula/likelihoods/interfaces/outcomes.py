"""The quantity that a model class predicts, with its confidence bands and accuracy scores.

Effect plots and cross-validation get an `Outcome` from `FoldScorer.outcome`. A prediction has a
row for each observation and a column for each of the `levels`, or one column if there are none.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.errors import CmcError
from cmcformula.formula import NewData
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.glm.families.links import Link
from cmcformula.likelihoods.rows import Mask, Rows
from cmcformula.numerics.linalg import Floats

type Band = tuple[Floats, Floats, Floats]  # estimates, lower limits and upper limits


@dataclass(frozen=True)
class Outcome:
    """The linear predictor of the rows `obs`, which is the default for every model class."""

    # Whether effects are ratios to a reference row, and so are plotted on a logarithmic axis.
    is_ratio: ClassVar[bool] = False
    # The name of a prediction in calibration plots; "" if calibration is not defined.
    quantity: ClassVar[str] = ""

    obs: Rows
    levels: tuple[str, ...] = field(default=(), kw_only=True)

    def format_label(self, response: str, event: str | None) -> str:
        return "Linear predictor"

    def predict(self, parameters: Parameters, rows: NewData) -> Floats:
        return (parameters.compute_linear_predictor(rows.values) + rows.offset)[:, None]

    def predict_held_out(self, parameters: Parameters, x: Floats, scored: Mask) -> Floats:
        """Predict the `scored` rows of `obs`. `x` has a row for every row of `obs`."""
        index = pd.RangeIndex(np.count_nonzero(scored))
        return self.predict(parameters, NewData(x[scored], self.obs.offset[scored], index))

    def compute_band(self, parameters: Parameters, rows: NewData, critical_value: float) -> Band:
        """Predict with limits at `critical_value` standard errors. Row 0 is the reference row."""
        eta = Outcome.predict(self, parameters, rows)
        half_width = critical_value * parameters.compute_std_errors(rows.values)[:, None]
        return eta, eta - half_width, eta + half_width

    def compute_scores(self, predicted: Floats, scored: Mask) -> dict[str, float]:
        """Compute the accuracy scores of the predictions of the `scored` rows."""
        return {}

    def get_calibration_data(
        self, predicted: Floats, scored: Mask
    ) -> tuple[Floats, Floats, Floats]:
        """Return the predictions, observed values and weights of the `scored` rows."""
        raise CmcError("calibration is not defined for this class of model; compare deviances")

    def compute_interval(self, mean: Floats, weight: Floats, error: Floats, z: float) -> Floats:
        """Compute the limits of a weighted `mean` with standard `error`, at critical value `z`."""
        return mean + np.outer([-z, z], error)


@dataclass(frozen=True)
class MeanOutcome(Outcome):
    """The response's mean, which is valid where the linear predictor is in `eta_range`."""

    quantity = "mean"

    link: Link
    eta_range: tuple[float, float]

    def format_label(self, response: str, event: str | None) -> str:
        return f"Mean of {response}"

    @np.errstate(all="ignore")
    def predict(self, parameters: Parameters, rows: NewData) -> Floats:
        return self.link.linkinv(super().predict(parameters, rows))

    @np.errstate(all="ignore")
    def compute_band(self, parameters: Parameters, rows: NewData, critical_value: float) -> Band:
        band = super().compute_band(parameters, rows, critical_value)
        return invert_band(self.link, self.eta_range, band)

    def get_calibration_data(
        self, predicted: Floats, scored: Mask
    ) -> tuple[Floats, Floats, Floats]:
        return predicted[scored], self.obs.y[scored, None], self.obs.weights[scored]

    @np.errstate(over="ignore")
    def compute_scores(self, predicted: Floats, scored: Mask) -> dict[str, float]:
        predicted, y, weights = self.get_calibration_data(predicted, scored)
        return {"rmse": float(np.average((y - predicted)[:, 0] ** 2, weights=weights) ** 0.5)}


@np.errstate(all="ignore")
def invert_band(link: Link, eta_range: tuple[float, float], band: Band) -> Band:
    """Transform a `band` of the linear predictor, which is valid in `eta_range`, to means."""
    (eta, *ends), (min_eta, max_eta) = band, eta_range
    is_valid, fit = (min_eta <= eta) & (eta <= max_eta), link.linkinv(eta)
    limits = link.linkinv(np.where(is_valid, np.clip(ends, min_eta, max_eta), ends))
    low, high = limits.min(axis=0), limits.max(axis=0)
    # An interval that contains the pole of the inverse link is unbounded.
    crosses_pole = (fit < low) | (fit > high)
    return fit, np.where(crosses_pole, -np.inf, low), np.where(crosses_pole, np.inf, high)


class _ProbabilityScores(Outcome):
    """Scores of probabilities. A row of weight w counts as w trials."""

    quantity = "probability"

    def compute_scores(self, predicted: Floats, scored: Mask) -> dict[str, float]:
        p, y, weights = self.get_calibration_data(predicted, scored)
        squares = np.average(y * (1 - p) ** 2 + (1 - y) * p**2, axis=0, weights=weights)
        # Two categories have the score of a binary response.
        brier = squares.mean() if len(squares) == 2 else squares.sum()
        return {"auc": self.compute_auc(p, y, weights), "brier": float(brier)}

    def compute_auc(self, predicted: Floats, y: Floats, weights: Floats) -> float:
        """Compute the mean one-versus-rest AUC of the categories."""
        pairs = zip(predicted.T, y.T, strict=True)
        areas = [_compute_concordance(p, (1 - events, events), weights) for p, events in pairs]
        return float(pd.Series(areas).mean())

    def compute_interval(self, mean: Floats, weight: Floats, error: Floats, z: float) -> Floats:
        """Compute Wilson's interval, which has positive width even if a group has no events."""
        prior_ratio = z**2 / weight
        half_width = np.sqrt(prior_ratio * (mean * (1 - mean) + prior_ratio / 4))
        return (mean + prior_ratio / 2 + np.outer([-1, 1], half_width)) / (1 + prior_ratio)


class ProbabilityOutcome(_ProbabilityScores, MeanOutcome):
    """The probability of a success."""

    def format_label(self, response: str, event: str | None) -> str:
        return f"Probability of {event or response}"


@dataclass(frozen=True)
class CategoricalOutcome(_ProbabilityScores):
    """The probability of each category. The response holds indices into `levels`."""

    levels: tuple[str, ...] = field()  # required and positional, unlike in the base class
    probabilities: Callable[[Parameters, NewData], Floats]

    def format_label(self, response: str, event: str | None) -> str:
        return f"Probability of each {response}"

    def predict(self, parameters: Parameters, rows: NewData) -> Floats:
        return self.probabilities(replace(parameters, extras={"levels": self.levels}), rows)

    @np.errstate(all="ignore")
    def compute_band(self, parameters: Parameters, rows: NewData, critical_value: float) -> Band:
        """Use the delta method on the logit scale, as in R's effects package."""
        assert parameters.root is not None
        is_estimable, step = ~np.isnan(parameters.coef), 1e-5

        def predict_shifted(shift: Floats) -> Floats:
            coef = parameters.coef.copy()
            coef[is_estimable] += shift
            return self.predict(replace(parameters, coef=coef), rows)

        fit = self.predict(parameters, rows)
        # The root's columns are independent directions, each one standard error long.
        changes = (predict_shifted(v) - predict_shifted(-v) for v in step * parameters.root.T)
        error = np.sqrt(sum((change / (2 * step)) ** 2 for change in changes))
        logit, half_width = special.logit(fit), critical_value * error / (fit * (1 - fit))
        return fit, special.expit(logit - half_width), special.expit(logit + half_width)

    def get_calibration_data(
        self, predicted: Floats, scored: Mask
    ) -> tuple[Floats, Floats, Floats]:
        y = self.obs.y[scored, None] == np.arange(len(self.levels))
        return predicted[scored], y.astype(float), self.obs.weights[scored]


class OrderedCategories(CategoricalOutcome):
    """Categories whose `levels` are in increasing order."""

    def compute_auc(self, predicted: Floats, y: Floats, weights: Floats) -> float:
        """Compute the concordance index of the expected category index."""
        expected_index = (predicted * np.arange(len(self.levels))).sum(axis=1)
        return _compute_concordance(expected_index, y.T, weights)


def _compute_concordance(scores: Floats, categories: Iterable[Floats], weights: Floats) -> float:
    """Compute the fraction of pairs of cases in different `categories` in which the higher category
    has the higher score. Ties count 0.5. A category is each row's fraction of cases in it."""
    ranks = np.unique(scores, return_inverse=True)[1]
    # totals[k, r] is the weight of category k at rank r; `lower` sums it over categories <= k.
    totals = np.array([np.bincount(ranks, weights * fraction) for fraction in categories])
    lower, higher = totals[:-1].cumsum(axis=0), totals[1:]
    pair_count = higher.sum(axis=1) @ lower.sum(axis=1)
    concordant_count = np.vdot(higher, lower.cumsum(axis=1) - lower / 2)
    return float(concordant_count / pair_count) if pair_count else np.nan
