"""Each row's half deviance as a function of its linear predictor, with no clipping of means."""

import re

import numpy as np
from scipy import special, stats

LINK_POWERS = {"identity": 1, "log": 0, "inverse": -1, "sqrt": 0.5, "1/mu^2": -2}
_VARIANCE_POWERS = {"gaussian": 0, "poisson": 1, "Gamma": 2, "inverse.gaussian": 3}
_QUANTILES = {
    "logit": special.logit,
    "probit": special.ndtri,
    "cauchit": stats.cauchy.ppf,
    "cloglog": lambda mu: np.log(-np.log1p(-mu)),
}


class Family:
    """A family parsed from text such as `tweedie(1.5, link='log')`; the link is required."""

    def __init__(self, text):
        name, number, self.link = re.fullmatch(r"(.+)\((?:(.+), )?link='(.+)'\)", text).groups()
        self.quasi = name.startswith("quasi") or name == "tweedie"
        self.name = name.removeprefix("quasi")
        self.power = float(number) if name == "tweedie" else _VARIANCE_POWERS.get(self.name)
        self.theta = float(number) if name == "negative_binomial" and number else None
        self.estimates_theta = name == "negative_binomial" and not number
        self.link_power = LINK_POWERS.get(self.link)
        # Whether every linear predictor gives a valid mean.
        self.unbounded = (
            self.link in _QUANTILES
            or (self.link == "log" and self.name != "binomial")
            or (self.name, self.link) == ("gaussian", "identity")
        )
        if self.name == "binomial":
            self.concave = self.link != "cauchit"
        elif self.name == "negative_binomial":
            self.concave = self.link == "log"
        else:
            self.concave = 1 <= self.power + self.link_power <= 2

    def apply_link(self, mu):
        if self.link in _QUANTILES:
            return _QUANTILES[self.link](mu)
        return mu**self.link_power if self.link_power else np.log(mu)

    def compute_mean(self, eta):
        if self.name == "gaussian":
            return self._compute_gaussian_mean(eta)[0]
        return np.exp(self._compute_log_mean(eta, False)[0])

    def compute_r_start(self, y, weights):
        """Return the initial means of R's glm."""
        if self.name == "binomial":
            return (weights * y + 0.5) / (weights + 1)
        return y + (y == 0) / 6 if self.name == "negative_binomial" else y + 0.1 * (self.power == 1)

    def find_boundaries(self, y):
        """Return (rows, side, boundary) tuples: these rows' loss is finite as eta -> boundary."""
        if self.unbounded or self.name == "gaussian":
            candidates = []
        elif self.name == "binomial":
            candidates = [
                (y == 1, -1, self.link_power),
                ((y == 0) & (self.link == "identity"), 1, 0),
            ]
        else:
            candidates = [((y == 0) | (self.link_power < 0 and self.power > 2), 1, 0)]
        return [boundary for boundary in candidates if boundary[0].any()]

    def compute_loss(self, y, eta, theta=None):
        """Return each row's half deviance; NaN or inf where the mean is outside its domain."""
        if self.name == "gaussian":
            return (y - self.compute_mean(eta)) ** 2 / 2
        log_mu, log_y = self._compute_log_mean(eta, False)[0], np.log(np.where(y > 0, y, 1))
        if self.name == "binomial":
            log_complement = self._compute_log_complement(eta, False)[0]
            loss = _multiply_if_positive(y, log_y - log_mu) + _multiply_if_positive(
                1 - y, np.log1p(-y) - log_complement
            )
            return np.where(np.isnan(log_mu + log_complement), np.nan, loss)
        if self.name == "negative_binomial":
            theta = self.theta or theta
            log_ratio = np.log1p(np.exp(log_mu) / theta) - np.log1p(y / theta)
            return y * (log_y - log_mu) + (y + theta) * log_ratio
        ratio, a = log_mu - log_y, 2 - self.power
        mean_term = np.expm1(a * ratio) / a if a else ratio
        response_term = np.expm1((a - 1) * ratio) / (a - 1) if a != 1 else ratio
        return np.where(y > 0, y**a * (mean_term - response_term), mean_term + 1 / a if a else 0)

    def compute_derivatives(self, y, eta, theta=None):
        """Return the loss's first and second derivatives, and the expectation of the second."""
        if self.name == "gaussian":
            mu, first, second = self._compute_gaussian_mean(eta)
            return (mu - y) * first, first**2 + (mu - y) * second, first**2
        log_mu, first, second = self._compute_log_mean(eta, True)
        if self.name == "binomial":
            _, complement_first, complement_second = self._compute_log_complement(eta, True)
            slope = -_multiply_if_positive(y, first) - _multiply_if_positive(
                1 - y, complement_first
            )
            return (
                slope,
                -_multiply_if_positive(y, second) - _multiply_if_positive(1 - y, complement_second),
                -first * complement_first,
            )
        if self.name == "negative_binomial":
            theta, mu = self.theta or theta, np.exp(log_mu)
            fraction = theta / (theta + mu)
            slope, expected = (mu - y) * fraction, mu * fraction
            curvature = expected * (theta + y) / (theta + mu)
        else:
            a = 2 - self.power
            expected, response_term = (
                np.exp(a * log_mu),
                _multiply_if_positive(y, np.exp((a - 1) * log_mu)),
            )
            slope, curvature = expected - response_term, a * expected - (a - 1) * response_term
        return slope * first, curvature * first**2 + slope * second, expected * first**2

    def _compute_gaussian_mean(self, eta):
        if self.link == "log":
            return (np.exp(eta),) * 3
        k = 1 / self.link_power
        if k == 1:
            return eta, np.ones_like(eta), 0
        eta = eta if k == -1 else np.where(eta > 0, eta, np.nan)
        mu = eta**k
        return mu, k * mu / eta, k * (k - 1) * mu / eta**2

    def _compute_log_mean(self, eta, with_derivatives):
        """Return log(mu), and its first two derivatives if `with_derivatives`."""
        if self.link == "log":
            return eta, 1, 0
        if self.link == "logit":
            value = np.minimum(eta, 0) - np.log1p(np.exp(-np.abs(eta)))
            first = -np.expm1(value) if with_derivatives else 0
            return value, first, with_derivatives and -first * np.exp(value)
        if self.link == "probit":
            first = with_derivatives and np.sqrt(2 / np.pi) / special.erfcx(-eta / np.sqrt(2))
            return 0 if with_derivatives else special.log_ndtr(eta), first, -first * (first + eta)
        if self.link == "cauchit":
            angle = np.arctan2(1, -eta)
            first = 1 / (1 + eta**2) / angle
            return np.log(angle / np.pi), first, -first * (first + 2 * eta / (1 + eta**2))
        if self.link == "cloglog":
            hazard = np.exp(np.clip(eta, -50, 6.5))
            first = hazard / np.expm1(hazard)
            value = np.log(-np.expm1(-hazard)) + np.minimum(eta + 50, 0)
            return value, first, first * (1 - hazard - first)
        k = 1 / self.link_power
        return k * np.log(np.where(eta > 0, eta, np.nan)), k / eta, -k / eta**2

    def _compute_log_complement(self, eta, with_derivatives):
        """Return log(1 - mu), and its first two derivatives if `with_derivatives`."""
        if self.link == "cloglog":
            return (-np.exp(np.minimum(eta, 500)),) * 3
        if self.link == "log":
            complement = np.where(eta < 0, -np.expm1(eta), np.nan)
            odds = np.exp(eta) / complement
            return np.log(complement), -odds, -odds / complement
        value, first, second = self._compute_log_mean(
            (self.link == "identity") - eta, with_derivatives
        )
        return value, -first, second


def _multiply_if_positive(factor, values):
    return np.where(factor > 0, factor * values, 0)
