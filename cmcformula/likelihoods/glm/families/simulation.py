"""Random responses from a family."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cmcformula.arguments import is_number
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats

# numpy cannot sample counts with a mean much above exp(40).
_MAX_LOG_MEAN = 40.0


@dataclass(frozen=True)
class GlmSimulator:
    """The `Simulator` of a family whose parameters are all known."""

    family: Family
    dispersion: float

    def __post_init__(self) -> None:
        name, dispersion = self.family.name, self.dispersion
        if not (is_number(dispersion) and dispersion > 0):
            raise CmcError(f"dispersion must be a positive number, not {dispersion!r}")
        if dispersion != 1 and not self.family.estimates_dispersion:
            raise CmcError(
                f"the {name} family has no dispersion to set; for extra variation use a quasi "
                "family, or 'negative_binomial' with theta="
            )
        if dispersion < 1 and name in ("quasipoisson", "quasibinomial"):
            raise CmcError(f"a {name} response can be drawn only with a dispersion of 1 or more")

    def compute_true_means(self, design: Design, eta: Floats) -> Rows:
        design.validate_features("simulate()")
        family = self.family
        # As in R's simulate, the trial counts of a cbind response are fixed.
        weights = design.weights * (design.response.sum(axis=1) if design.response.ndim == 2 else 1)
        if family.name in ("poisson", "negative_binomial") and not np.isin(weights, (0, 1)).all():
            raise CmcError(
                f"weights do not define a {family.name} response; pass exposures as an offset, "
                "such as offset='log(t)'"
            )
        low, high = family.eta_range
        if family.link.power == 0:
            high = min(high, _MAX_LOG_MEAN)
        if not ((low < eta) & (eta < high)).all():
            raise CmcError(
                f"the true linear predictor ranges from {eta.min():.4g} to {eta.max():.4g}, but "
                f"{family} needs it between {low:g} and {high:g}; change the intercept, the "
                "coefficients or the link"
            )
        if family.distribution == "binomial" and not np.allclose(np.rint(weights), weights):
            raise CmcError("a binomial response can be drawn only for integer numbers of trials")
        return Rows(family.link.linkinv(eta), weights, design.offset)

    def compute_divergence(self, truth: Rows, estimate: Any) -> float:
        """Return the Kullback-Leibler divergence: half the scaled deviance of the true means."""
        return self.family.compute_deviance(truth, estimate.eta) / (2 * self.dispersion)

    def draw_response(self, truth: Rows, rng: np.random.Generator) -> Observations:
        y = self._draw_values(truth.y, np.where(truth.weights > 0, truth.weights, 1), rng)
        return self.family.build_observations(replace(truth, y=y))

    def _draw_values(self, mu: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
        """Draw values with mean `mu` and variance ``dispersion * family.variance(mu) / weights``.

        Binomial responses are proportions of `weights` trials. The Poisson and negative binomial
        ignore weights, as R's ``simulate`` does. A quasi-Poisson response is negative binomial and
        a quasi-binomial one beta-binomial; for those, a dispersion below 1 is taken as 1.
        """
        family, dispersion = self.family, self.dispersion
        scale, power = dispersion / weights, family.power
        if family.distribution == "binomial":
            trials = np.rint(weights)
            if dispersion > 1:
                correlation = np.minimum((dispersion - 1) / np.maximum(trials - 1, 1), 1 - 1e-6)
                total = 1 / correlation - 1
                mu = rng.beta(mu * total, (1 - mu) * total)
            return rng.binomial(trials.astype(np.int64), mu) / trials
        if family.theta:
            return rng.poisson(rng.gamma(family.theta, mu / family.theta)).astype(float)
        if power == 1:
            counts = weights if family.quasi else 1.0
            rate = mu * counts
            if dispersion > 1:
                rate = rng.gamma(rate / (dispersion - 1), dispersion - 1)
            return rng.poisson(rate) / counts
        if power == 0:
            return rng.normal(mu, np.sqrt(scale))
        if power < 2:
            event_count = rng.poisson(mu ** (2 - power) / (scale * (2 - power)))
            shape = event_count * (2 - power) / (power - 1)
            return rng.gamma(shape, scale * (power - 1) * mu ** (power - 1))
        if power == 3:
            return rng.wald(mu, 1 / scale)
        # Exact for the Gamma; for other Tweedie powers it has the right mean and variance.
        shape = mu ** (2 - power) / scale
        return np.maximum(rng.gamma(shape, mu / shape), np.finfo(float).tiny)
