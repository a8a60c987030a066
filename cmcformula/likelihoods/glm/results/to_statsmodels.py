"""Convert a fitted GLM to statsmodels results."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM

from cmcformula.likelihoods.glm.families.family import Family

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.results.fitted import GlmFitted

# The statsmodels links whose names are not R's in title case.
_LINK_NAMES = {"inverse": "InversePower", "1/mu^2": "InverseSquared", "cloglog": "CLogLog"}
_LINK_NAMES["cauchit"] = "Cauchy"


def to_statsmodels(model: GlmFitted) -> Any:
    """Build GLMResults with this estimate, without zero-weight rows or aliased columns."""
    estimate, obs, rows = model.estimate, model.obs.drop_zero_weights(), model.obs.weights > 0
    index, names = model.design.index[rows], np.array(model.matrix.names)[model.is_estimable]
    exog = pd.DataFrame(model.x[rows], index, names)
    endog: Any = pd.Series(obs.y, index, name=model.design.response_label)
    weights, inference = obs.weights, model.inference
    if model.family.distribution == "binomial" and ((obs.y > 0) & (obs.y < 1)).any():
        # statsmodels' log-likelihood has the binomial coefficient only for counts.
        trials = obs.trials if (obs.trials > 1).any() else weights
        endog = pd.DataFrame({"successes": obs.y * trials, "failures": (1 - obs.y) * trials}, index)
        weights = weights / trials
    # statsmodels has no marginal effects for a model with an offset, even one of zeros.
    offset = obs.offset if obs.offset.any() else None
    with warnings.catch_warnings():
        # Suppress statsmodels' link and separation warnings, which `Fit` has already reported.
        warnings.simplefilter("ignore")
        glm = GLM(endog, exog, _convert_family(estimate.family), offset, var_weights=weights)
        # The scale is replaced below, because fit() raises for a dispersion of 0 or NaN.
        coef, use_t = estimate.coef[model.is_estimable], inference.test_df is not None
        results = glm.fit(coef, maxiter=0, scale=1.0, use_t=use_t)
    results._results.normalized_cov_params = estimate.root @ estimate.root.T
    glm.scale = glm.scaletype = results._results.scale = float(estimate.dispersion)
    results._results.converged = estimate.converged
    results.fit_history["iteration"] = estimate.iterations
    if obs.robust:
        covariance = inference.covariance[np.ix_(model.is_estimable, model.is_estimable)]
        results._results.cov_params_default, results._results.cov_type = covariance, "cluster"
        results._results.df_resid_inference = inference.test_df
    return results


def _convert_family(family: Family) -> Any:
    links, name = families.links, _LINK_NAMES.get(family.link.name, family.link.name.title())
    link = getattr(links, name)() if hasattr(links, name) else links.Power(family.link.power)
    if family.theta is not None:
        return families.NegativeBinomial(link, alpha=1 / family.theta, check_link=False)
    if family.name == "tweedie":
        return families.Tweedie(link, var_power=family.power, check_link=False)
    kind = family.name.removeprefix("quasi").title().replace(".", "")
    return getattr(families, kind)(link, check_link=False)
