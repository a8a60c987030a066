"""Scores of the predicted probabilities of ordered and unordered categories."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.scoring.scorer import Predictions, Scorer, Scores
from cmcformula.likelihoods.survival.clogit.likelihood import Clogit
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats


class CategoryScorer(Scorer):
    def adopt_average(
        self, predictions: Predictions, predict: Callable[..., Floats]
    ) -> Predictions:
        return predictions._replace(values=predict("probs"))

    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        # Rounding keeps the ties between equal rows, which summation order can break.
        values = predictions.values.round(13)
        scores = self.outcome.compute_scores(values, np.ones(len(values), bool))
        return {"c_index": scores["auc"], "brier": scores["brier"]}


class OrdinalScorer(CategoryScorer):
    def _compute_slope(self, predictions: Predictions) -> float:
        obs = self.likelihood.obs.drop_empty_levels()
        scorer = Scorer(replace(self.likelihood, obs=obs))
        return scorer._compute_slope(predictions) if len(obs.levels) > 1 else np.nan


class MultinomialScorer(CategoryScorer):
    """One slope is shared by all log odds, so it does not depend on the baseline level."""

    def _get_y_levels(self) -> tuple[str | None, ...]:
        return self.likelihood.obs.levels[1:]

    def _compute_slope(self, predictions: Predictions) -> float:
        if np.count_nonzero(self.likelihood.obs.level_weights) < 2:
            return np.nan
        estimate = self._fit_choices(predictions.eta, predictions.has_intercept, has_slope=True)
        return float(estimate.coef[-1]) if estimate.converged and not estimate.unbounded else np.nan

    def _fit_intercepts(self, eta: Floats, intercept: bool) -> Estimate:
        return self._fit_choices(eta, intercept, has_slope=False)

    def _fit_choices(self, eta: Floats, intercept: bool, has_slope: bool) -> Estimate:
        """Fit a conditional logit, with a matched set for each row and a member for each level."""
        obs = self.likelihood.obs
        levels = np.flatnonzero(obs.level_weights) if intercept else np.arange(len(obs.levels))
        rows, members = np.divmod(np.arange(len(eta) * len(levels)), len(levels))
        log_odds = np.pad(eta, ((0, 0), (1, 0)))[:, levels].ravel()
        offset = obs.offset[rows] * (levels[members] > 0) + log_odds * (not has_slope)
        y = np.column_stack([np.ones(len(rows)), obs.codes[rows] == levels[members]])
        choices = EventRows(y, obs.weights[rows], offset, rows, False, groups=rows)
        dummies = [members == k for k in range(1, len(levels))] * intercept
        columns = np.array([*dummies, *[log_odds] * has_slope], float).reshape(-1, len(rows))
        return Clogit(obs=choices).fit(columns.T)
