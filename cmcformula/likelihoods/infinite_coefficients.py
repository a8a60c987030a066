"""The coefficients that separation leaves without a finite estimate, for any model class."""

import numpy as np

from cmcformula.likelihoods.categorical.likelihood import CategoricalEstimate
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.mixed.likelihood import Mixed
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.survival.fitter import GraphEstimate


def find_infinite_coefficients(model: Fitted) -> Mask:
    """Return the mask of the coefficients that the rows that are not separated do not determine.

    If the model class does not identify them, every estimable coefficient is marked.
    """
    if imputations := getattr(model, "imputations", ()):
        return np.any([find_infinite_coefficients(each) for each in imputations], axis=0)
    estimate, is_infinite = model.estimate, model.is_estimable & model.estimate.unbounded
    if estimate.unbounded and isinstance(model.likelihood, Mixed):
        estimate = model.likelihood.conditional_glm.fit(model.matrix.values)
    if isinstance(estimate, GlmEstimate) and estimate.separation:
        is_infinite &= estimate.separation.columns
    elif isinstance(estimate, CategoricalEstimate):
        is_infinite &= estimate.infinite
    elif isinstance(estimate, GraphEstimate) and estimate.unbounded and estimate.limit:
        null_basis = estimate.limit.find_null_space(np.ones(estimate.rank, dtype=bool))
        is_infinite[model.is_estimable] = null_basis.any(axis=1)
    return is_infinite
