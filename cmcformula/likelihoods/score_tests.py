"""Score tests of parameters that extend a fitted model, with ordinary or robust variances."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.inference.wald import compute_wald_statistic
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.rows import Codes, Mask, RobustSpec
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

# An eigenvalue of a correlation-scaled covariance below this has no degree of freedom.
_RANK_TOLERANCE = 1e-9
_SINGULAR_ADVICE = "There are too few events or clusters for the coefficients that it tests."


def run_score_test(
    model: Fitted,
    name: str,
    score: Floats,
    information: Floats,
    term_indices: Codes,
    row_scores: Floats | None,
    advice: str,
) -> AssumptionTest:
    """Test the trailing parameters, which belong to the terms `term_indices`, given the others.

    `row_scores` sum to `score`; if given, their sandwich replaces the `information` as its
    variance. `advice` has the field {terms}, for the terms that fail most clearly.
    """
    is_tested = np.arange(len(score)) >= len(score) - len(term_indices)
    scales = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1))
    information = information / np.outer(scales, scales)
    # The efficient score is the residual of the tested scores' regression on the others.
    projection = np.eye(len(score))[:, is_tested]
    blocks = information[~is_tested][:, ~is_tested], information[~is_tested][:, is_tested]
    projection[~is_tested] = -np.linalg.lstsq(*blocks)[0]
    efficient, covariance = score / scales @ projection, projection.T @ information @ projection
    whitener = _compute_whitener(covariance)
    if row_scores is not None:
        obs = replace(model.obs, robust=model.obs.robust or RobustSpec())
        estimator = SandwichEstimator(replace(model.likelihood, obs=obs))
        whitened = row_scores @ (projection / scales[:, None] @ whitener)
        whitened -= np.outer(obs.weights / obs.weights.sum(), whitened.sum(axis=0))
        sandwich = estimator.build_sandwich(
            whitened, np.eye(whitener.shape[1]), model.estimate.rank
        )

    def test_subset(mask: Mask) -> tuple[float, int, float]:
        coding = _compute_whitener(covariance[mask][:, mask]).T
        df, deviates = len(coding), coding @ efficient[mask]
        if row_scores is None:
            statistic = float(deviates @ deviates) if df else np.nan
            return statistic, df, float(special.chdtrc(df, statistic))
        # Hotelling's F allows for the estimated variance. Report its chi-squared equivalent.
        subset = sandwich._replace(bread=coding @ covariance[mask] @ whitener)
        wald, count = compute_wald_statistic(deviates, subset), estimator.n_clusters
        if not 0 < df < count:
            return np.nan, df, np.nan
        p_value = float(special.fdtrc(df, count - df, wald * (count - df) / (df * (count - 1))))
        return float(special.chdtri(df, p_value)) if p_value else wald, df, p_value

    statistic, df, p_value = test_subset(np.ones(len(efficient), bool))
    labels = model.layout.term_labels
    by_term = {labels[i]: test_subset(term_indices == i)[2] for i in np.unique(term_indices)}
    advice = (
        _SINGULAR_ADVICE if np.isnan(p_value) else advice.format(terms=_list_failed_terms(by_term))
    )
    return AssumptionTest(name, statistic, df, p_value, advice)


def _compute_whitener(covariance: Floats) -> Floats:
    """Return A such that A' covariance A is the identity, of the numerical rank."""
    values, vectors = np.linalg.eigh(covariance)
    is_positive = values > _RANK_TOLERANCE
    return vectors[:, is_positive] / np.sqrt(values[is_positive])


def _list_failed_terms(p_values: Mapping[str, float]) -> str:
    """List the terms that fail at a Bonferroni level of 0.05, or else the one that is nearest."""
    ordered = sorted(p_values, key=lambda term: np.nan_to_num(p_values[term], nan=1))
    return format_names([t for t in ordered if p_values[t] < 0.05 / len(ordered)] or ordered[:1])
