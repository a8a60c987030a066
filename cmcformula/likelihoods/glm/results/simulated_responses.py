"""Draws new responses from a fitted GLM or GLMM."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.families.case_weights import has_integer_counts, split_weights
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.simulation import GlmSimulator
from cmcformula.likelihoods.interfaces.diagnostics import validate_unit_frequencies
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats


def iterate_glm_responses(
    model: Fitted, family: Family, means: Iterable[Floats], rng: np.random.Generator
) -> Iterator[Any]:
    """Yield a response, coded as in the data, for each array of `means`."""
    design, obs, (frequencies, sizes) = model.design, model.obs, split_weights(model)
    dispersion = model.statistics.dispersion if family.estimates_dispersion else 1.0
    if family.distribution == "binomial":
        if not has_integer_counts(model):
            raise CmcError(
                "simulate needs integer numbers of successes and trials; pass a proportion's "
                "trials as weights"
            )
        # As in R, the weights of a numeric 0/1 response are trials.
        if (
            design.response.ndim == 1
            and not design.response_levels
            and (obs.weights % 1 == 0).all()
        ):
            frequencies, sizes = np.ones(len(sizes)), np.maximum(obs.weights, 1)
        dispersion = dispersion if (sizes > 1).any() else 1.0
    elif family.name == "poisson":  # a quasi family's weights are exposures, as `sizes` are
        family = replace(family, name="quasipoisson", quasi=True)
    elif family.theta and (sizes != 1).any():
        raise CmcError("simulate needs counts, not rates; pass the exposures as exposure=")
    validate_unit_frequencies(frequencies)
    if not dispersion > 0:
        raise CmcError("simulate needs a positive dispersion, and this model fits perfectly")
    simulator, levels = GlmSimulator(family, dispersion), design.response_levels
    for mu in means:
        y = simulator.draw_response(Rows(mu, sizes, obs.offset), rng).y
        if design.response.ndim == 2:
            yield np.rint(y * sizes) * (obs.weights > 0)
        elif family.distribution == "binomial" and levels and len(levels) == 2:
            is_logical = design.response_kind == "logical"
            yield y > 0 if is_logical else pd.Categorical.from_codes(y.astype(int), list(levels))
        else:
            yield y
