"""Link functions, under R's names."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cmcformula.numerics.linalg import Floats

EPS = float(np.finfo(float).eps)
# Prevents underflow of mu^2. R's lower limit of EPS would bias fits to tiny responses.
MIN_LOG_MEAN = -150.0
_MAX_LOG_HAZARD = 300.0
_POWERS = {"identity": 1.0, "log": 0.0, "inverse": -1.0, "sqrt": 0.5, "1/mu^2": -2.0}


@dataclass(frozen=True)
class Link:
    """A link function, like the result of R's ``make.link``.

    As in R, `linkinv` and `mu_eta` are clipped to stay a rounding error away from 0 and 1.

    Attributes
    ----------
    name : str
    power : float or None
        The link is mu^power, with 0 for the logarithm; None for the links of probabilities.
    """

    name: str
    power: float | None = None

    def linkfun(self, mu: Floats) -> Floats:
        """Return the linear predictor for the means `mu`."""
        if self.power is not None:
            return mu**self.power if self.power else np.log(mu)
        if self.name == "logit":
            return np.log(mu / (1 - mu))
        if self.name == "cloglog":
            return np.log(-np.log1p(-mu))
        return special.ndtri(mu) if self.name == "probit" else np.tan(np.pi * (mu - 0.5))

    def linkinv(self, eta: Floats) -> Floats:
        """Return the means for the linear predictor `eta`."""
        if self.power is not None:
            return eta ** (1 / self.power) if self.power else np.exp(np.maximum(eta, MIN_LOG_MEAN))
        if self.name == "logit":
            odds = _compute_odds(eta)
            return odds / (1 + odds)
        if self.name == "cloglog":
            mu = -np.expm1(-np.exp(np.minimum(eta, _MAX_LOG_HAZARD)))
        else:
            mu = special.ndtr(eta) if self.name == "probit" else np.arctan2(1, -eta) / np.pi
        return np.clip(mu, EPS, 1 - EPS)

    def mu_eta(self, eta: Floats) -> Floats:
        """Return the derivative of the mean with respect to `eta`."""
        if self.power is not None:
            return eta ** (1 / self.power - 1) / self.power if self.power else self.linkinv(eta)
        if self.name == "logit":
            odds = _compute_odds(eta)
            return odds / (1 + odds) ** 2
        if self.name == "cloglog":
            hazard = np.exp(np.minimum(eta, _MAX_LOG_HAZARD))
            return np.maximum(hazard * np.exp(-hazard), EPS)
        if self.name == "probit":
            return np.maximum(np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), EPS)
        return np.maximum(1 / (np.pi * (1 + eta**2)), EPS)


def _compute_odds(eta: Floats) -> Floats:
    if (is_extreme := np.abs(eta) > 30).any():
        eta = np.where(is_extreme, np.copysign(np.log(EPS), eta), eta)
    return np.exp(eta)


LINKS = {name: Link(name, power) for name, power in _POWERS.items()}
LINKS |= {name: Link(name) for name in ("logit", "probit", "cauchit", "cloglog")}


def make_power_link(power: float) -> Link:
    """Return the link mu^power, under its R name if it has one."""
    named = (link for link in LINKS.values() if link.power == power)
    return next(named, Link(f"mu^{power:g}", power))
