"""Kernel row losses match the oracle's and satisfy the curvature bound used in pruning."""

import numpy as np
import pytest
from oracle.losses import Family
from oracle.problems import FAMILIES

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_record
from cmcformula.likelihoods.glm import objective
from cmcformula.likelihoods.glm.families.deviance import compute_saturated_term
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.kernel.losses import GlmRowState
from cmcformula.search.smooth.point import REQUEST

CONCAVE = [
    text
    for text in dict.fromkeys(FAMILIES)
    if Family(text).concave and Family(text).name != "gaussian" and not Family(text).estimates_theta
]


def evaluate_rows(text, y, eta):
    family, ones = resolve_family(text), np.ones(len(y))
    obs, x = Observations(y, ones, 0 * ones, ones), np.arange(len(y), dtype=float)[:, None]
    glm_rows = objective.GlmRows(x, False, obs, np.ones((1, 1)), True)
    shape, theta = glm_rows.build_objective(family).shape, np.array([family.theta or 1.0])
    levels = compute_saturated_term(y, shape.is_binomial)
    rows = GlmRowState(
        shape, theta, allocate_record(REQUEST), y, levels, ones, eta, *np.empty((5, len(y)))
    )
    Routine(objective._get_row_kernel(family), rows)()
    return rows


@pytest.mark.parametrize("text", CONCAVE)
def test_row_losses_match_oracle_and_satisfy_curvature_bound(either_engine, text):
    oracle = Family(text)
    binomial = oracle.name == "binomial"
    mu = np.linspace(0.001, 0.999, 400) if binomial else np.geomspace(0.02, 50, 400)
    eta = oracle.apply_link(mu)
    for value in [0, 0.3, 1] if binomial else [0.4, 7] + [0] * ((oracle.power or 0) < 2):
        y = np.full(400, float(value))
        rows = evaluate_rows(text, y, eta)
        with np.errstate(all="ignore"):
            expected = oracle.compute_loss(y, eta), *oracle.compute_derivatives(y, eta)[:2]
        g, h, c = rows.slope, rows.curvature, rows.decay_rate
        np.testing.assert_allclose((rows.loss, g, h), expected, rtol=1e-9, atol=1e-11)
        min_curvature = h[:, None] - c[:, None] * np.abs(g - g[:, None])
        assert (h >= min_curvature - 1e-9 * (1 + h[:, None])).all()
