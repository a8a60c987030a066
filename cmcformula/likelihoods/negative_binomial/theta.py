"""The negative binomial likelihood as a function of theta, accurate up to the Poisson limit."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special
lazy from scipy.optimize import brentq

from cmcformula.likelihoods.glm.families.counts import (
    MIN_STIRLING_ARGUMENT,
    aggregate_counts,
    compute_saturated_nbinom_loglik,
)
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.numerics.linalg import Floats

MIN_THETA = 1e-8
# A theta within this relative distance of a known maximum is assumed to converge to it.
THETA_TOLERANCE = 0.05
_MAX_ITERATIONS = 200


class ThetaLikelihood:
    """The likelihood of weighted counts as a function of theta, at fixed means.

    `max_theta` represents infinity: its likelihood equals the Poisson likelihood to about 1e-3.
    """

    def __init__(self, obs: Observations) -> None:
        self.y, self.weights = obs.y, obs.weights
        self._values, self._totals = aggregate_counts(obs.y, obs.weights)
        self.max_theta = float(10 ** np.ceil(np.log10(max(1e8, 1e3 * float(obs.weights @ obs.y)))))

    def compute_saturated_loss(self, theta: float) -> float:
        """Return -2 loglik of the saturated model."""
        return -2 * float(self._totals @ compute_saturated_nbinom_loglik(self._values, theta))

    def compute_score(self, mu: Floats, theta: float) -> float:
        """Return the derivative of the log-likelihood with respect to theta."""
        total, excess = self._values + theta, (self.y - mu) / (mu + theta)
        if theta < MIN_STIRLING_ARGUMENT:
            by_count = special.digamma(total) - special.digamma(theta)
            return float(self._totals @ by_count - self.weights @ (np.log1p(mu / theta) + excess))
        series = (
            self._values / (2 * theta * total)
            + (theta**-2 - total**-2) / 12
            - (theta**-4 - total**-4) / 120
            + (theta**-6 - total**-6) / 252
        )
        remainder = np.where(
            np.abs(excess) < 1e-5, excess**2 * (excess / 3 - 0.5), np.log1p(excess) - excess
        )
        return float(self._totals @ series + self.weights @ remainder)

    def estimate_theta(self, mu: Floats, start: float) -> float:
        """Return the local maximum in theta that ascent from `start` reaches."""

        @cache
        def compute_score_at(log_theta: float) -> float:
            return self.compute_score(mu, np.exp(log_theta))

        current, bounds = float(np.log(start)), np.log([MIN_THETA, self.max_theta]).tolist()
        direction = 1.0 if compute_score_at(current) > 0 else -1.0
        while direction * (bounds[direction > 0] - current) > 0:
            candidate = min(max(current + direction, bounds[0]), bounds[1])
            if direction * compute_score_at(candidate) <= 0:
                return float(np.exp(brentq(compute_score_at, current, candidate, xtol=1e-11)))
            current = candidate
        return self.max_theta if direction > 0 else MIN_THETA

    def compute_std_error(self, mu: Floats, theta: float) -> float:
        """Return theta's standard error from the observed information, like ``MASS::theta.ml``."""
        if not MIN_THETA < theta < self.max_theta:
            return np.nan
        step = 1e-4 * theta
        decrease = self.compute_score(mu, theta - step) - self.compute_score(mu, theta + step)
        information = decrease / (2 * step)
        return information**-0.5 if information > 0 else np.nan


class FixedThetaFit(NamedTuple):
    """A model's `fit` at one theta, with its -2 loglik, which is infinite if the fit failed."""

    theta: float
    loss: float
    fit: Any


def maximize_profile(
    counts: ThetaLikelihood,
    refit: Callable[[float, Any], tuple[float, Floats, Any]],
    theta: float,
    tolerance: float,
    information: float = np.nan,
    known: float = np.nan,
) -> tuple[FixedThetaFit, bool]:
    """Maximise the profile likelihood locally from `theta`; return the fit and a convergence flag.

    `refit` maps a theta and the previous fit to the deviance, means and fit. Iteration stops when
    the predicted decrease is below `tolerance`, or near the `known` maximum. `information`
    approximates that of ln(theta).
    """
    last, last_score, is_secant = None, np.nan, False
    for _ in range(_MAX_ITERATIONS):
        deviance, mu, fit = refit(theta, last and last.fit)
        current = FixedThetaFit(theta, deviance + counts.compute_saturated_loss(theta), fit)
        if current.loss == np.inf:
            break
        score = theta * counts.compute_score(mu, theta)
        improved = last is None or current.loss < last.loss
        if last:
            log_step = np.log(theta / last.theta)
            information = (last_score - score) / log_step if abs(log_step) < 1 else np.nan
            if score**2 < tolerance * information or not (improved or is_secant):
                return current, True
        # Secant steps in ln(theta) are cheap, and safe while short. An `estimate_theta` step is
        # monotone, so if it gives no improvement, the iteration has converged to rounding error.
        if is_secant := improved and abs(score) < 0.1 * information:
            theta = float(np.clip(theta * np.exp(score / information), MIN_THETA, counts.max_theta))
        else:
            theta = counts.estimate_theta(mu, theta)
        if abs(theta / current.theta - 1) < 1e-8:
            return current, True
        if abs(theta / known - 1) < THETA_TOLERANCE:
            break
        last, last_score = current, score
    return current, False
