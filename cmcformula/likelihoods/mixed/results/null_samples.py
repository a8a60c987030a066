"""Counts that are simulated from a GLMM, with the conditional modes solved again for each.

The leverages correct a statistic of the conditional residuals only to first order, which is not
enough with small groups. These samples measure the bias that remains.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cmcformula.likelihoods.glm.families.case_weights import split_weights
from cmcformula.likelihoods.glm.results.count_tests import CountSample
from cmcformula.likelihoods.mixed.fitting.laplace import LaplaceFitter
from cmcformula.likelihoods.quantile_residuals import make_fixed_generator
from cmcformula.likelihoods.rows import Rows

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted

# The samples have about this many cases in all, within these bounds on their number.
_TARGET_CASE_COUNT, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 100_000, 2, 30
# Frequency weights are scaled down to at most this mean, at which a case has little leverage.
_MAX_MEAN_FREQUENCY = 50


def iterate_null_samples(model: MixedFitted) -> Iterator[CountSample]:
    """Yield reproducible samples at the estimated coefficients and covariances."""
    family, rng, (frequencies, sizes) = (
        model.likelihood.family,
        make_fixed_generator(),
        split_weights(model),
    )
    frequencies = frequencies * min(1, _MAX_MEAN_FREQUENCY / frequencies.mean())
    cases = np.repeat(np.arange(len(sizes)), np.ceil(frequencies.round(6)).astype(np.intp))
    fixed = model.parameters.compute_linear_predictor(model.matrix.values) + model.obs.offset
    # Unlike `MixedRows.take`, this keeps the repeats of a row in its groups.
    obs = Rows.take(replace(model.obs, weights=sizes, offset=fixed), cases)
    fitter = LaplaceFitter(np.empty((len(cases), 0)), obs, family.link, 0.0)
    structure, sizes = fitter.structure, fitter.weights
    theta = structure.to_theta([each.covariance for each in model.estimate.solution.components])
    is_binomial, lam = family.distribution == "binomial", structure.build_lambda(theta)
    for _ in range(np.clip(_TARGET_CASE_COUNT // len(cases), _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)):
        effects = structure.apply_z_lambda(lam, rng.normal(size=structure.layout.size))
        mu = family.link.linkinv(fitter.offset + effects)
        if is_binomial:
            counts = rng.binomial(np.rint(sizes).astype(np.int64), mu)
        else:
            counts = rng.poisson(np.minimum(mu * sizes, 1e15))
        if (result := fitter.refit_effects(counts / sizes, theta)) is not None:
            eta, leverages = result
            yield CountSample.from_rows(
                counts / sizes,
                family.link.linkinv(eta),
                sizes,
                is_binomial,
                leverages,
                np.ones(len(mu)),
            )
