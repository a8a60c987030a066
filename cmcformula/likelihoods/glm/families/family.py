"""Exponential families: variance, deviance and R's log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.families import losses
from cmcformula.likelihoods.glm.families.counts import (
    aggregate_counts,
    compute_saturated_nbinom_loglik,
    compute_saturated_poisson_loglik,
)
from cmcformula.likelihoods.glm.families.deviance import (
    HalfDeviance,
    compute_saturated_term,
    iterate_gaussian_derivatives,
    iterate_loss_derivatives,
)
from cmcformula.likelihoods.glm.families.links import LINKS, Link
from cmcformula.likelihoods.glm.families.observations import (
    Observations,
    convert_to_proportions,
    validate_response_range,
)
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats

type Distribution = Literal["power", "binomial", "negative_binomial"]

_LOSS_BY_POWER = {1.0: losses.compute_poisson_loss, 2.0: losses.compute_gamma_loss}


@dataclass(frozen=True)
class Family:
    """A response distribution with its link, like R's ``family`` objects.

    Attributes
    ----------
    name : str
        R's name, or "negative_binomial" or "tweedie".
    link : Link
    distribution : {"power", "binomial", "negative_binomial"}
    power : float
        The variance is mu^power when `distribution` is "power".
    theta : float or None
        The negative binomial's shape; None if each model estimates its own.
    quasi : bool
        Whether only the mean and variance are specified, so that there is no likelihood.
    """

    name: str
    link: Link
    distribution: Distribution = "power"
    power: float = 1.0
    theta: float | None = None
    quasi: bool = False

    def __str__(self) -> str:
        """Return text that `resolve_family` parses back to this family."""
        arguments = [f"{self.power:g}"] if self.name == "tweedie" else []
        arguments += [] if self.theta is None else [f"{self.theta:g}"]
        arguments.append(f'link = "{self.link.name}"')
        return f"{self.name}({', '.join(arguments)})"

    @property
    def estimates_theta(self) -> bool:
        """Whether this is the negative binomial of ``MASS::glm.nb``."""
        return self.distribution == "negative_binomial" and self.theta is None

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the variance has a free scale."""
        return self.name not in ("binomial", "poisson", "negative_binomial")

    @property
    def has_t_tests(self) -> bool:
        """Whether R's summary estimates a dispersion, as it also does when theta is given."""
        return self.estimates_dispersion or self.theta is not None

    @property
    def extra_parameters(self) -> int:
        """The number of parameters that AIC counts besides the coefficients."""
        return int(self.name in ("gaussian", "Gamma", "inverse.gaussian") or self.estimates_theta)

    @property
    def is_gaussian(self) -> bool:
        """Whether the variance is constant."""
        return self.distribution == "power" and self.power == 0

    @property
    def is_least_squares(self) -> bool:
        """Whether the variance is constant and the link is the identity."""
        return self.is_gaussian and self.link.power == 1

    @property
    def is_logistic(self) -> bool:
        """Whether this is the binomial family with the logit link."""
        return (self.name, self.link.name) == ("binomial", "logit")

    @property
    def is_convex(self) -> bool:
        """Whether the deviance is convex in eta, so that every local optimum is global."""
        power = self.link.power
        if power is None or self.distribution == "binomial":
            return self.link.name != "cauchit"
        if self.distribution == "negative_binomial":
            return power == 0
        return 1 - 1e-12 <= power + self.power <= 2 + 1e-12

    @property
    def eta_range(self) -> tuple[float, float]:
        """The open interval of linear predictors that give a valid mean."""
        power = self.link.power
        if self.distribution == "binomial" and power is not None:
            return (-np.inf, 0.0) if power == 0 else (0.0, 1.0)
        if not power or (self.is_gaussian and abs(power) == 1):
            return -np.inf, np.inf
        return 0.0, np.inf

    def variance(self, mu: Floats) -> Floats:
        """Return the variance function at `mu`."""
        if self.distribution == "binomial":
            return mu * (1 - mu)
        if self.distribution == "negative_binomial":
            return mu + mu**2 / self._known_theta
        return mu**self.power

    def compute_starting_means(self, obs: Observations) -> Floats:
        """Return R's ``mustart``."""
        y = obs.y
        if self.distribution == "binomial":
            trials = obs.trials if (obs.trials != 1).any() else obs.weights
            return (trials * y + 0.5) / (trials + 1)
        if self.distribution == "negative_binomial":
            return y + (y == 0) / 6
        if self.name.endswith("poisson"):
            return y + 0.1
        return y if self.is_gaussian else y + 0.1 * (y == 0)

    def compute_working_values(self, obs: Rows, eta: Floats, mu: Floats) -> tuple[Floats, Floats]:
        """Return the working residuals and working weights of Fisher scoring."""
        if self.is_least_squares:
            return obs.y - mu, obs.weights
        slope = mu if self.link.power == 0 else self.link.mu_eta(eta)
        return (obs.y - mu) / slope, obs.weights * slope**2 / self.variance(mu)

    def compute_recession_signs(self, obs: Rows) -> Floats:
        """Return -1 or 1 for each row whose loss is minimal at eta = -inf or inf, else 0."""
        power = self.link.power
        if power is None:
            return (obs.y == 1) * 1.0 - (obs.y == 0)
        if power > 0 or self.is_gaussian:
            return np.zeros(len(obs.y))
        return (obs.y == 0) * (1.0 if power else -1.0)

    def make_half_deviance(self, y: Floats) -> HalfDeviance:
        """Return half the deviance of `y`, as a function of a link and the linear predictors."""
        if self.is_gaussian:
            return partial(iterate_gaussian_derivatives, y)
        formula: Callable[..., Any] = losses.compute_log_binomial_loss
        if self.distribution == "negative_binomial":
            formula = partial(losses.compute_negbin_loss, theta=self._known_theta)
        elif self.distribution == "power":
            tweedie = partial(losses.compute_tweedie_loss, power=self.power)
            formula = _LOSS_BY_POWER.get(self.power, tweedie)
        saturated = compute_saturated_term(y, self.distribution == "binomial")
        return partial(iterate_loss_derivatives, formula, y, saturated)

    @np.errstate(all="ignore")
    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        """Return each row's deviance at weight 1; infinite or NaN where `mu` is invalid."""
        return 2 * next(self.make_half_deviance(y)(LINKS["identity"], mu))

    @np.errstate(all="ignore")
    def compute_deviance(self, obs: Rows, eta: Floats) -> float:
        """Return the deviance at the linear predictor `eta`; infinite if any mean is invalid."""
        rows = obs.weights > 0
        unit_deviance = self.compute_unit_deviance(obs.y[rows], self.link.linkinv(eta[rows]))
        total = float(obs.weights[rows] @ unit_deviance)
        return np.inf if np.isnan(total) else total

    def build_observations(
        self, rows: Rows, levels: tuple[str, ...] | None = None, label: str = "the response"
    ) -> Observations:
        """Validate the response of `rows` for this family, and convert it to standard form."""
        if self.distribution == "binomial":
            obs = convert_to_proportions(rows, levels, label)
        else:
            self._check_numeric(rows.y, levels, label)
            obs = Observations(rows.y, rows.weights, rows.offset, np.ones(len(rows.y)))
        if obs.n == 0:
            raise CmcError("no rows are left to fit: every row has zero weight or zero trials")
        return obs

    def compute_loglik(self, obs: Observations, deviance: ArrayLike) -> Floats:
        """Return R's ``logLik`` for each `deviance`; NaN for a quasi family."""
        deviance = np.asarray(deviance, dtype=float)
        if self.quasi:
            return np.full_like(deviance, np.nan)
        obs = obs.drop_zero_weights()
        if self.name not in ("gaussian", "Gamma", "inverse.gaussian"):
            return self._compute_saturated_loglik(obs) - deviance / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.name == "gaussian":
                neg2_loglik = obs.n * (np.log(2 * np.pi * deviance / obs.n) + 1)
                return (np.log(obs.weights).sum() - neg2_loglik) / 2
            total, log_y = obs.weights.sum(), obs.weights @ np.log(obs.y)
            if self.name == "inverse.gaussian":
                return -(total * (np.log(2 * np.pi * deviance / total) + 1) + 3 * log_y) / 2
            shape = total / deviance
            saturated = compute_saturated_poisson_loglik(shape) + np.log(shape)
            return total * (np.where(shape == np.inf, np.inf, saturated) - 0.5) - log_y

    def compute_rounding_level(self, obs: Observations) -> float:
        """Return the deviance below which a fit is numerically indistinguishable from exact."""
        y, weights = obs.y, obs.weights
        if self.is_gaussian:
            total_ss = weights @ (y - np.average(y, weights=weights)) ** 2
            level = 1e-20 * total_ss + 1e-29 * (weights @ y**2)
        else:
            # These deviances are differences of terms of magnitude y^(2 - power).
            level = 1e-14 * (weights[y > 0] @ y[y > 0] ** (2 - self.power))
        return float(level) or 1e-100

    @property
    def _known_theta(self) -> float:
        if self.theta is None:
            raise CmcError("theta is not known before a fit; use the fitted model's family")
        return self.theta

    def _compute_saturated_loglik(self, obs: Observations) -> float:
        y, weights = obs.y, obs.weights
        if self.distribution != "binomial":
            y, weights = aggregate_counts(y, weights)
            if self.distribution == "power":
                return float(weights @ compute_saturated_poisson_loglik(y))
            return float(weights @ compute_saturated_nbinom_loglik(y, self._known_theta))
        is_fractional = (y > 0) & (y < 1)
        trials = (obs.trials if (obs.trials > 1).any() else weights)[is_fractional]
        y, weights = y[is_fractional], weights[is_fractional]
        counts = trials * y, trials * (1 - y), trials
        successes, failures, total = map(compute_saturated_poisson_loglik, counts)
        return float(weights @ ((successes + failures - total) / trials))

    def _check_numeric(self, y: Floats, levels: tuple[str, ...] | None, label: str) -> None:
        if y.ndim == 2:
            raise CmcError(
                f"a two-column response such as {label} needs family='binomial' or "
                f"'quasibinomial', not {self.name}"
            )
        if levels is not None and not set(levels) <= {"FALSE", "TRUE"}:
            names = ", ".join(map(repr, levels[:4])) + ", ..." * (len(levels) > 4)
            raise CmcError(
                f"the response {label} is categorical ({names}), but the {self.name} family needs "
                "numbers; use family='binomial' for two categories, or convert the column"
            )
        if self.power >= 2:
            remedy = "use family='tweedie(1.5)' if zeros are real, or exclude those rows"
            requirement = f"the {self.name} family needs a positive response"
            validate_response_range(y <= 0, y, label, requirement, remedy)
        elif self.power > 0:
            remedy = "check for missing-value codes, or use family='gaussian'"
            requirement = f"the {self.name} family needs a non-negative response"
            validate_response_range(y < 0, y, label, requirement, remedy)
