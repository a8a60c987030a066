"""Scores of relative risks, and of absolute risks at given times under right censoring."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from scipy import optimize

from cmcformula.errors import CmcError, emit_warning
from cmcformula.likelihoods.estimate import Estimate, Parameters
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.scoring.calibration import CRITICAL_VALUE, assign_bins
from cmcformula.likelihoods.scoring.scorer import Predictions, Scorer, Scores
from cmcformula.likelihoods.survival.concordance import compute_concordance_index
from cmcformula.likelihoods.survival.cox import curves
from cmcformula.likelihoods.survival.cox.prediction import compute_centred_predictor
from cmcformula.numerics.linalg import Floats, Ints

# The bound on the logarithm of a relative risk, which keeps it finite under separation.
_MAX_LOG_RISK = 300.0


class RelativeRiskScorer(Scorer):
    """Compares rows within strata. Start-stop rows have no absolute risk, so they use this."""

    def _fit_slope(self, x: Floats) -> Estimate:
        return self.likelihood.fit(x, start=np.ones(1))

    def _find_constant(self, parameters: Parameters, x: Floats) -> Floats | None:
        return np.eye(x.shape[1])[0] if self.likelihood.obs.intercept else None

    def _predict_values(self, parameters: Parameters, x: Floats) -> Floats:
        obs = self.likelihood.obs
        eta = parameters.compute_linear_predictor(x) + obs.offset
        codes = np.unique(obs.strata, return_inverse=True)[1]
        eta -= (np.bincount(codes, obs.weights * eta) / np.bincount(codes, obs.weights))[codes]
        return np.exp(eta.clip(-_MAX_LOG_RISK, _MAX_LOG_RISK))[:, None]

    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        obs = self.likelihood.obs
        return {"c_index": compute_concordance_index(obs, predictions.eta[:, 0] + obs.offset)}


class MatchedSetScorer(RelativeRiskScorer):
    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        """Add the Brier score of being a case, in the sets that have a case and a control."""
        clogit, obs = self.likelihood, self.likelihood.obs
        errors = obs.y[:, -1] - clogit.compute_expected_events(predictions.eta[:, 0])
        brier = np.average(errors**2, weights=obs.weights * (clogit.blocks >= 0))
        return super()._compute_accuracy(predictions) | {"brier": float(brier)}


@dataclass(frozen=True)
class AbsoluteRiskScorer(RelativeRiskScorer):
    """`Predictions.values` has the risk of an event by each of `times`. Censoring is assumed to be
    independent of the event times and of the predictors."""

    quantity, is_ratio = "risk", False

    @classmethod
    def from_times(cls, likelihood: Any, times: Any) -> Self:
        """Validate `times`, whose default is the median event time."""
        obs = likelihood.obs
        if times is None:
            weights = obs.weights * obs.is_event
            times = np.quantile(obs.y[:, 0], 0.5, method="inverted_cdf", weights=weights)
        values = tuple(dict.fromkeys(curves.validate_times(times).astype(float).tolist()))
        last = obs.y[obs.weights > 0, 0].max()
        if not values or max(values) > last or not np.isfinite(values).all():
            raise CmcError(
                "times must have one or more values within the follow-up of the scored rows, "
                f"which ends at {last:g}, not {times!r}; check the unit of times"
            )
        return cls(likelihood, values)

    def build_parameters(self, x: Floats, intercept: bool, estimate: Estimate) -> Parameters:
        parameters = super().build_parameters(x, intercept, estimate)
        return replace(parameters, extras=self.likelihood.compute_extras(x, estimate))

    def find_predictable_rows(self, x: Floats, estimate: Estimate, training: Mask) -> Mask:
        strata = self.likelihood.obs.strata
        has_baseline = np.isin(strata, strata[training])
        return super().find_predictable_rows(x, estimate, training) & has_baseline

    def validate_new_rows(self, parameters: Parameters, fitted: Likelihood | None) -> None:
        """A saved model does not record the end of its follow-up, so it can only warn."""
        baseline, time = parameters.extras["baseline"], max(self.times)
        if fitted is None or (fitted.obs.y[:, 0] >= 0).all():
            curves.validate_new_response(baseline, self.likelihood.obs.y)
        if fitted is not None and time > (end := fitted.obs.y[fitted.obs.weights > 0, 0].max()):
            raise CmcError(
                f"the model predicts no risk at time {time:g}, because the follow-up of its fitted "
                f"rows ends at {end:g}; pass earlier times="
            )
        if fitted is None and time > (end := baseline["time"].max(initial=-np.inf)):
            emit_warning(
                f"The saved baseline hazard ends at time {end:g}, so the risk at {time:g} assumes "
                "no later events. It is too low if the fitted rows' follow-up ended before then; "
                "pass earlier times=."
            )

    def _predict_values(self, parameters: Parameters, x: Floats) -> Floats:
        obs, baseline = self.likelihood.obs, parameters.extras["baseline"]
        eta = compute_centred_predictor(parameters, x, obs.strata) + obs.offset
        hazards = curves.compute_hazard_curves(baseline, obs.strata, eta, np.array(self.times))
        return -np.expm1(-hazards)

    def adopt_average(
        self, predictions: Predictions, predict: Callable[..., Floats]
    ) -> Predictions:
        return predictions._replace(values=1 - predict("survival", times=self.times))

    @cached_property
    def _weighted_outcomes(self) -> tuple[Mask, Floats]:
        """Whether each row has an event by each time, and its normalised inverse probability of
        censoring weight. Those are NaN at a time that the follow-up does not reach."""
        obs, times = self.likelihood.obs, np.array(self.times)
        time, is_event = obs.y[:, :1], obs.is_event[:, None]
        distinct, at_risk, events, exits = _tabulate_exits(obs.y, obs.weights)
        # Events precede the censorings that they tie with.
        hazards = np.divide(exits - events, at_risk - events, out=0 * exits, where=exits > events)
        uncensored = np.r_[1, np.cumprod(1 - hazards)]  # just before each distinct time
        has_event = is_event & (time <= times)
        is_known = has_event | (time >= times)
        probabilities = uncensored[np.searchsorted(distinct, np.minimum(time, times))]
        weights = obs.weights[:, None] * is_known / probabilities / obs.weights.sum()
        return has_event, np.where(np.isclose(weights.sum(axis=0), 1), weights, np.nan)

    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        has_event, weights = self._weighted_outcomes
        brier = (weights * (has_event - predictions.values) ** 2).sum(axis=0)
        return super()._compute_accuracy(predictions) | self._label_by_time(brier=brier)

    def compute_mean_calibration(self, predictions: Predictions) -> Scores:
        has_event, weights = self._weighted_outcomes
        observed, prior = (weights * has_event).sum(axis=0), self.likelihood.obs.weights
        pairs = zip(predictions.values.T, observed, strict=True)
        return self._label_by_time(
            observed=observed,
            predicted=np.average(predictions.values, axis=0, weights=prior),
            in_the_large=np.array([_solve_hazard_shift(*pair, prior) for pair in pairs]),
        )

    def _label_by_time(self, **scores: Floats) -> Scores:
        suffixes = [f"_{time:.12g}" * (len(self.times) > 1) for time in self.times]
        return {
            name + suffix: float(value)
            for name, values in scores.items()
            for suffix, value in zip(suffixes, values, strict=True)
        }

    def build_calibration_table(
        self, values: Floats, counts: Ints, bins: int, shrunken: Floats | None = None
    ) -> pd.DataFrame:
        obs, records = self.likelihood.obs, []
        for column, time in enumerate(self.times):
            groups = assign_bins(values[:, column], obs.weights, bins)
            for group in range(groups.max() + 1):
                rows = np.flatnonzero(groups == group)
                weights, record = obs.weights[rows], {"time": time, "n": counts[rows].sum()}
                record["predicted"] = np.average(values[rows, column], weights=weights)
                record |= _estimate_risk(obs.y[rows], weights, time)
                if shrunken is not None:
                    record["shrunken"] = np.average(shrunken[rows, column], weights=weights)
                records.append(record)
        return pd.DataFrame(records)


def _tabulate_exits(y: Floats, weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the distinct times, and at each the weights at risk, with events, and exiting."""
    distinct, codes = np.unique(y[:, 0], return_inverse=True)
    exits = np.bincount(codes, weights)
    return distinct, exits[::-1].cumsum()[::-1], np.bincount(codes, weights * y[:, 1]), exits


@np.errstate(all="ignore")
def _estimate_risk(y: Floats, weights: Floats, time: float) -> Scores:
    """Estimate the risk by Kaplan and Meier's method, with Greenwood's log-log limits.

    A risk of 0 or 1 has the exact binomial limit. All are NaN if the follow-up ends before `time`.
    """
    distinct, at_risk, events, _ = _tabulate_exits(y, weights)
    is_past, tail = distinct <= time, 0.025
    log_survival = np.log1p(-np.minimum(events / at_risk, 1))[is_past].sum()
    if log_survival == -np.inf:
        values = [1, tail ** (1 / events[is_past].sum()), 1]
    elif distinct[-1] < time:
        values = [np.nan] * 3
    elif log_survival == 0:
        values = [0, 0, 1 - tail ** (1 / at_risk[distinct >= time][0])]
    else:
        error = np.sqrt((events / (at_risk * (at_risk - events)))[is_past].sum()) / -log_survival
        values = list(-np.expm1(log_survival * np.exp(CRITICAL_VALUE * error * np.r_[0, -1, 1])))
    return dict(zip(("observed", "conf_low", "conf_high"), map(float, values), strict=True))


@np.errstate(divide="ignore")
def _solve_hazard_shift(risks: Floats, observed: float, weights: Floats) -> float:
    """Solve for the constant to add to the log hazard, so that the mean risk is `observed`."""
    log_survival = np.log1p(-risks)

    def compute_excess(shift: float) -> float:
        return -np.average(np.expm1(log_survival * np.exp(shift)), weights=weights) - observed

    if not (0 < observed < 1 - 1e-12 and compute_excess(-30) < 0 < compute_excess(30)):
        return np.nan
    return optimize.brentq(compute_excess, -30, 30)
