"""The score test of proportional odds: that each column has one slope at all the thresholds."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import block_diag

from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.glm.families.links import LINKS
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.score_tests import run_score_test
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

# Adjacent categories are merged to these limits, down to three. That preserves the model.
_MIN_CATEGORY_CASES, _MAX_CATEGORIES = 20, 8
_MIN_PROBABILITY = 1e-12
_ADVICE = (
    "The effect of {terms} differs between the thresholds, so one coefficient misstates it; use "
    "family='multinomial', or try another link."
)


def run_proportional_odds_test(model: Fitted) -> AssumptionTest:
    """Test a model with slopes and three or more categories, using the expected information."""
    obs, link, is_used = model.obs, LINKS[model.likelihood.link], model.obs.weights > 0
    is_slope = model.layout.is_term_coefficient & model.is_estimable
    x = model.matrix.values[:, 1 + np.flatnonzero(is_slope)]
    z = np.c_[np.ones(len(x)), x - np.average(x, axis=0, weights=obs.weights)]
    row_counts = np.bincount(obs.codes[is_used]).astype(float)
    cuts = _choose_thresholds(row_counts if obs.robust else obs.level_weights)
    thresholds = model.estimate.coef[~model.layout.is_term_coefficient][cuts]
    margins = thresholds[:, None] - x @ model.estimate.coef[is_slope] - obs.offset
    densities = link.mu_eta(margins)
    probabilities = np.diff(link.linkinv(margins), axis=0, prepend=0, append=1).clip(
        _MIN_PROBABILITY
    )

    # With separate coefficients of z at each threshold, the information is block tridiagonal.
    count, width = len(cuts), z.shape[1]
    ratios = (np.searchsorted(cuts, obs.codes) == np.c_[: count + 1]) / probabilities
    margin_scores = obs.weights * densities * (ratios[:-1] - ratios[1:])
    diagonal = obs.weights * densities**2 * (1 / probabilities[:-1] + 1 / probabilities[1:])
    adjacent = -obs.weights * densities[:-1] * densities[1:] / probabilities[1:-1]
    upper = np.pad(block_diag(*(z.T * w @ z for w in adjacent)), ((0, width), (width, 0)))
    information = block_diag(*(z.T * w @ z for w in diagonal)) + upper + upper.T

    # Reparametrise as the thresholds, the common slopes, and the later thresholds' deviations.
    by_threshold, slopes = np.eye(count), np.eye(width)[:, 1:]
    parts = (
        (by_threshold, np.eye(width, 1)),
        (np.ones((count, 1)), slopes),
        (by_threshold[:, 1:], slopes),
    )
    coding = np.hstack([np.kron(*part) for part in parts])
    row_scores = np.hstack([z * s[:, None] for s in margin_scores]) @ coding if obs.robust else None
    return run_score_test(
        model,
        "proportional odds" if link.name == "logit" else "parallel slopes",
        (margin_scores @ z).ravel() @ coding,
        coding.T @ information @ coding,
        np.tile(model.layout.term_indices[is_slope], count - 1),
        row_scores,
        _ADVICE,
    )


def _choose_thresholds(case_counts: Floats) -> Codes:
    """Return the indices of the thresholds that remain after merging the rarest categories."""
    cuts, cumulative = np.arange(len(case_counts) - 1), case_counts.cumsum()
    while len(cuts) > 2:
        counts = np.diff(cumulative[cuts], prepend=0, append=cumulative[-1])
        if counts.min() >= _MIN_CATEGORY_CASES and len(counts) <= _MAX_CATEGORIES:
            break
        # Merge the rarest category with its less frequent neighbour, by deleting their threshold.
        order = np.lexsort((counts[:-1] + counts[1:], np.minimum(counts[:-1], counts[1:])))
        cuts = np.delete(cuts, order[0])
    return cuts
