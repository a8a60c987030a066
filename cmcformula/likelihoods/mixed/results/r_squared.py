"""Nakagawa, Johnson and Schielzeth's (2017) R-squared, as the first row of MuMIn's table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cmcformula.likelihoods.glm.families.case_weights import split_weights
from cmcformula.likelihoods.mixed.random_effects.structure import VarianceComponent
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.likelihood import MixedEstimate
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted

# The variance of the latent error of a binomial link.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def compute_r_squared(model: MixedFitted) -> Floats:
    """Divide the fixed, and the fixed and random, variance of the linear predictor by the total."""
    obs, likelihood, (frequencies, sizes) = model.obs, model.likelihood, split_weights(model)

    def compute_random_variance(components: Sequence[VarianceComponent]) -> float:
        pairs = zip(obs.terms, components, strict=True)
        by_row = sum(np.vecdot(term.values @ c.covariance, term.values) for term, c in pairs)
        return float(np.average(by_row, weights=frequencies))

    eta = model.parameters.compute_linear_predictor(model.matrix.values)
    squares = frequencies @ (eta - np.average(eta, weights=frequencies)) ** 2
    fixed = squares / (frequencies.sum() - 1)
    explained = fixed + compute_random_variance(model.estimate.solution.components)
    mean_size = np.average(sizes, weights=frequencies)
    if likelihood.is_linear:
        residual = model.sigma**2 * np.average(1 / sizes, weights=frequencies)
    elif likelihood.family.distribution == "binomial":
        residual = _LATENT_VARIANCES[likelihood.family.link.name] / mean_size
    else:
        # The delta method gives 1 / the mean count, which the model with no fixed term estimates.
        null = _fit_null_model(model)
        log_mean = null.coef[0] + compute_random_variance(null.solution.components) / 2
        residual = np.exp(-log_mean) / mean_size
    return np.array([fixed, explained]) / (explained + residual)


def _fit_null_model(model: MixedFitted) -> MixedEstimate:
    """Fit an intercept and the random terms, to the totals of rows with equal random terms."""
    obs = model.obs.drop_zero_weights()
    keys = pd.DataFrame(np.c_[obs.codes, obs.slopes])
    cells = keys.groupby(list(keys)).ngroup().to_numpy()
    weights, totals = np.bincount(cells, obs.weights), np.bincount(cells, obs.weights * obs.y)
    first_rows = obs.take(np.unique(cells, return_index=True)[1])
    merged = replace(first_rows, y=totals / weights, weights=weights, offset=0 * weights)
    return replace(model.likelihood, obs=merged).fit(np.ones((len(weights), 1)))
