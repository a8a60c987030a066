"""A GLM's recession constraints, for `numerics.separation`.

A 0 or 1 under the logit link has a nonzero recession sign, as does a zero count under the log link.
By Stiemke's lemma, no row of a set is separated if some r on that set has X'r = 0 and agrees with
every nonzero recession sign. The weighted residuals of a scoring step satisfy X'r = 0, so a fit
near its maximum excludes nearly every row from the linear programme.
"""

import numpy as np

from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.numerics.linalg import Floats, compute_r_factor, solve_upper
from cmcformula.numerics.separation import (
    SIGN_TOLERANCE,
    RecessionConstraints,
    find_independent_on_rows,
)
from cmcformula.numerics.sparse_matrix import HybridMatrix

# Below this fraction of the largest score, a row's score has an unreliable sign.
NEGLIGIBLE_SCORE = 100 * SIGN_TOLERANCE


def build_recession_constraints(
    x: HybridMatrix, obs: Observations, family: Family, coef: Floats | None = None
) -> RecessionConstraints:
    """Build the constraints for full-rank `x`. A nearly optimal `coef` only speeds up detection."""
    signs = family.compute_recession_signs(obs)
    if coef is None:
        return RecessionConstraints(x, signs, signs == 0)
    eta = x.matvec(coef) + obs.offset
    residuals, weights = family.compute_working_values(obs, eta, family.link.linkinv(eta))
    score = np.abs(weights * residuals)
    not_separated = (signs == 0) | (score > NEGLIGIBLE_SCORE * score.max())
    while (not_separated & (signs != 0)).any():
        keep = np.flatnonzero(find_independent_on_rows(x, not_separated)[0])
        factor, rotated = x.factorize_regression(weights * not_separated, residuals)
        factor = compute_r_factor([factor[:, keep], rotated])
        step = np.zeros(x.p)
        step[keep] = solve_upper(factor[: len(keep), : len(keep)], factor[: len(keep), -1])
        failed = not_separated & (signs != 0) & ~(x.matvec(step) / residuals < 0.5)
        if not failed.any():
            break
        not_separated &= ~failed
    return RecessionConstraints(x, signs, not_separated)
