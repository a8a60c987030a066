"""Outlying rows that a GLM can fit almost exactly, such as those with a missing-value code.

Such a row contributes nothing to the likelihood, so it must not set a column's centre and scale:
the other rows would then differ only in digits that the kernel's Hessian loses. A submodel can fit
a row in this way only if the full model can, so one fit finds them all.
"""

from contextlib import suppress

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns
from cmcformula.numerics.outliers import estimate_robust_spread

# The outlier threshold, in units of `estimate_robust_spread`. The kernel is accurate far beyond it.
_OUTLIER_DISTANCE = 1e6


def downweight_outliers(
    factor: Floats, x: Floats, intercept: bool, obs: Observations, family: Family
) -> tuple[Floats, float]:
    """Return `factor` with the outlying rows downweighted, and their maximum scaled distance.

    `factor` is the R factor of [ones, x], and all weights must be positive.
    """
    distance, can_separate = np.zeros(len(x)), family.compute_recession_signs(obs) != 0
    for column in x.T if can_separate.any() else ():
        centre, spread = estimate_robust_spread(column)
        if np.ptp(column) > _OUTLIER_DISTANCE * spread:
            distance = np.maximum(distance, np.abs(column - centre) / spread)
    distance[~can_separate | (distance < _OUTLIER_DISTANCE)] = 0
    if not distance.any():
        return factor, 0.0
    design = np.column_stack([np.ones((len(x), int(intercept))), x])
    with suppress(CmcError):  # no coefficients give valid means
        unit_deviance = family.compute_unit_deviance(obs.y, fit_glm(design, obs, family).mu)
        distance[unit_deviance > 0.02 * unit_deviance.mean() + 1e-3] = 0
    downweighted = compute_r_factor([design], obs.weights / (1 + distance**2))
    # Downweighting must not change which columns are aliased.
    is_same = find_independent_columns(downweighted) == find_independent_columns(factor)
    return downweighted if distance.any() and is_same.all() else factor, distance.max()
