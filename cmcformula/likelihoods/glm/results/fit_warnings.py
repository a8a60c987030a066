"""The warning messages of a fitted GLM. Each function returns "" if there is no problem."""

import numpy as np
from scipy import special

from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.fitting.separation import build_recession_constraints
from cmcformula.likelihoods.interfaces.diagnostics import describe_infinite_coefficients
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.rows import is_whole
from cmcformula.numerics.separation import find_separating_terms, find_separation
from cmcformula.numerics.sparse_matrix import HybridMatrix

_MAX_DISPERSION, _SIGNIFICANCE_LEVEL = 1.2, 0.001
FIRTH_REMEDY = " Firth's fit is also finite: use update(firth=True) on the fit."


def _is_integer_valued(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < 1e-3)


def describe_response_problem(model: Fitted) -> str:
    family = model.likelihood.family
    obs, levels = model.obs.drop_zero_weights(), model.design.response_levels
    if family.distribution == "binomial" and levels and len(levels) > 2:
        return (
            f"The response has {len(levels)} levels. As in R, the first ({levels[0]!r}) is failure "
            "and every other is success; write the response as a comparison to choose otherwise."
        )
    if family.name == "binomial" and not _is_integer_valued(obs.y * obs.weights):
        return (
            "The numbers of successes are not integers, so the log-likelihood and AIC are only "
            "nominal. Pass a proportion's trials as weights, or use family='quasibinomial'."
        )
    if family.name in ("poisson", "negative_binomial") and not _is_integer_valued(obs.y):
        return (
            "The response has non-integer values, so the log-likelihood and AIC are only nominal. "
            "Model rates as counts with offset(log(exposure)), or use family='quasipoisson'."
        )
    return ""


def describe_separation(model: Fitted, estimate: GlmEstimate) -> str:
    """Describe any separation in `estimate`, a GLM fit to the columns of `model`."""
    if (separation := estimate.separation) is None:
        return ""
    count, assign = int(separation.rows.sum()), np.asarray(model.matrix.assign)

    @np.errstate(all="ignore")
    def preserves_separation(terms: list[int]) -> bool:
        columns = separation.columns & np.isin(assign, terms)
        x = HybridMatrix(model.matrix.values[model.obs.weights > 0][:, columns])
        constraints = build_recession_constraints(x, model.obs.drop_zero_weights(), estimate.family)
        reduced = find_separation(constraints, None)
        return bool(reduced and reduced.rows.sum() == count)

    cost = model.matrix.values.size
    terms = find_separating_terms(assign[separation.columns], cost, preserves_separation)
    labels = [model.layout.term_labels[term] for term in terms]
    source = format_names(labels) or "the intercept (the response never varies)"
    rows = "1 row" if count == 1 else f"{count} rows"
    if estimate.family.distribution == "binomial":
        kind = "Complete" if count == model.obs.n else "Quasi-complete"
        cause = f"{kind} separation by {source}: {rows} fitted with probability 0 or 1."
    else:
        cause = f"Zero-count cells (separation) in {source}: {rows} fitted with mean 0."
    has_firth = estimate.family.is_logistic and not (model.obs.robust or model.design.random)
    return describe_infinite_coefficients(cause) + FIRTH_REMEDY * has_firth


def describe_perfect_fit(model: Fitted) -> str:
    family, estimate = model.likelihood.family, model.estimate
    if model.statistics.df_residual == 0:
        # A saturated model is acceptable if the dispersion is known.
        return (
            "Perfect fit: the model has as many coefficients as rows, which leaves no residual "
            "degrees of freedom for the dispersion, standard errors or tests. Use fewer terms."
        ) * family.estimates_dispersion
    if estimate.separation or estimate.deviance > family.compute_rounding_level(model.obs):
        return ""
    return (
        "Perfect fit: the residuals are zero to rounding, so standard errors, tests and AIC are "
        "unreliable. Check whether a predictor was computed from the response."
    )


def describe_overdispersion(model: Fitted, df: float, remedy: str) -> str:
    """Return a warning with `remedy` if `model` is overdispersed.

    `df` is the residual degrees of freedom of the rows; integer frequency weights increase it.
    """
    family, obs = model.likelihood.family, model.obs
    name, mu = family.name, np.asarray(model.diagnostics.compute_fitted_values())
    if name not in ("poisson", "binomial"):
        return ""
    # The weights are frequencies if the response is integer-valued, and otherwise exposures.
    if name == "poisson":
        skew = np.ones_like(mu)
        sizes = skew if _is_integer_valued(obs.y) else obs.weights
    else:
        is_grouped = ((obs.y > 0) & (obs.y < 1)).any() and (obs.trials == 1).all()
        sizes, skew = (obs.weights if is_grouped else obs.trials), 1 - 2 * mu
        if sizes.max() <= 1:
            return ""
    with np.errstate(all="ignore"):
        # Farrington's correction reduces the variance of Pearson's statistic at small means.
        excess = (obs.y - mu) * (sizes * (obs.y - mu) - skew) / family.variance(mu)
        frequencies = obs.weights / sizes
    is_used = obs.weights > 0
    case_count = frequencies[is_used].sum() if is_whole(frequencies[is_used]) else obs.n
    if (df := df + case_count - obs.n) <= 0:
        return ""
    statistic = case_count * float(np.average(excess[is_used], weights=frequencies[is_used]))
    pearson = model.diagnostics.compute_residuals("pearson")
    dispersion = float(pearson @ pearson) / df
    is_small = min(statistic / df, dispersion) < _MAX_DISPERSION
    if is_small or special.chdtrc(df, statistic) > _SIGNIFICANCE_LEVEL:
        return ""
    return (
        f"Overdispersion: the Pearson dispersion is {dispersion:.3g}, where the {name} family "
        "assumes 1. Standard errors are too small and every criterion selects too many terms; "
        f"{remedy}."
    )
