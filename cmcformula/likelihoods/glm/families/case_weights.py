"""The two roles of a discrete family's prior weights."""

from typing import Any, NamedTuple

import numpy as np

from cmcformula.likelihoods.fitted import Fitted
from cmcformula.numerics.linalg import Floats


class CaseWeights(NamedTuple):
    """A row is `frequencies` cases, each with `sizes` trials, exposure or precision."""

    frequencies: Floats
    sizes: Floats


def split_weights(model: Fitted) -> CaseWeights:
    """Factor the prior weights of a GLM. Survey weights are frequencies with a mean near 1."""
    obs: Any = model.obs
    if model.design.survey_weights is not None:
        sizes = np.where(obs.trials > 0, obs.trials, 1.0)
    elif (frequencies := model.likelihood.make_fold_scorer().frequency_weights) is None:
        sizes = np.where(obs.weights > 0, obs.weights, 1.0)
    else:
        sizes = np.divide(obs.weights, frequencies, out=np.ones(len(obs.y)), where=obs.weights > 0)
    return CaseWeights(obs.weights / sizes, sizes)


def has_integer_counts(model: Fitted) -> bool:
    """Return whether each case of a count or binomial model has an integer count, and trials."""
    sizes, is_used = split_weights(model).sizes, model.obs.weights > 0
    is_binomial = model.likelihood.family.distribution == "binomial"
    counts = np.array([model.obs.y * sizes, sizes * is_binomial])[:, is_used]
    # A proportion or rate is often stored rounded.
    return bool(np.abs(counts - np.rint(counts)).max() < 1e-3)
