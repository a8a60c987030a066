"""Scores of predicted means and binomial probabilities."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.scoring.scorer import Predictions, Scorer, Scores
from cmcformula.likelihoods.survival.concordance import compute_ranks, compute_response_concordance
from cmcformula.numerics.linalg import Floats


class MeanScorer(Scorer):
    def adopt_average(
        self, predictions: Predictions, predict: Callable[..., Floats]
    ) -> Predictions:
        means = predict("response")
        eta = self.likelihood.family.link.linkfun(means) - self.likelihood.obs.offset
        return predictions._replace(eta=eta[:, None], values=means[:, None])

    @np.errstate(all="ignore")
    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        y, weights = self.likelihood.obs.y, self.likelihood.obs.weights
        means = predictions.values[:, 0]
        total = weights @ (y - np.average(y, weights=weights)) ** 2
        r_squared = float(1 - weights @ (y - means) ** 2 / total) if np.ptp(y) else np.nan
        is_finite = np.isfinite(means).all()
        c_index = compute_response_concordance(y, means, weights) if is_finite else np.nan
        return {"c_index": c_index, "r_squared": r_squared}

    def compute_mean_calibration(self, predictions: Predictions) -> Scores:
        obs = self.likelihood.obs
        try:
            null = self._fit_intercepts(predictions.eta, True)
            shift = np.nan if null.unbounded or not null.converged else float(null.coef[0])
        except CmcError:  # no shift gives valid means
            shift = np.nan
        return {
            "observed": float(np.average(obs.y, weights=obs.weights)),
            "predicted": float(np.average(predictions.values[:, 0], weights=obs.weights)),
            "in_the_large": shift,
        }


class LocationScorer(MeanScorer):
    """For an estimator with the identity link that takes no offset, such as statsmodels' RLM."""

    def _fit_intercepts(self, eta: Floats, intercept: bool) -> Estimate:
        obs = replace(self.likelihood.obs, y=self.likelihood.obs.y - eta[:, 0])
        return replace(self.likelihood, obs=obs).fit(np.ones((len(eta), int(intercept))))


class ProbabilityScorer(MeanScorer):
    def compute_mean_calibration(self, predictions: Predictions) -> Scores:
        scores = super().compute_mean_calibration(predictions)
        # If every outcome is predicted with certainty, the likelihood is flat in the shift.
        errors = np.abs(self.likelihood.obs.y - predictions.values[:, 0])
        is_certain = errors.max() < 1e-4 and np.isin(self.likelihood.obs.y, (0, 1)).all()
        return scores | {"in_the_large": np.nan} if is_certain else scores

    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        obs, outcome = self.likelihood.obs, self.outcome
        # Distinct values of eta can have equal probabilities in floating point.
        ranks = compute_ranks(predictions.eta[:, 0] + obs.offset)
        area = outcome.compute_auc(ranks[:, None], obs.y[:, None], obs.weights)  # type: ignore[attr-defined]
        p = predictions.values[:, 0]
        brier = np.average(obs.y * (1 - p) ** 2 + (1 - obs.y) * p**2, weights=obs.weights)
        return {"c_index": area, "brier": float(brier)}
