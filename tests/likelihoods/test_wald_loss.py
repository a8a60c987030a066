"""A `WaldLoss` requires only an estimate and a covariance for selection."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.wald import compute_min_wald_statistics

from cmcformula.criteria import BIC
from cmcformula.formula import build_design
from cmcformula.inference.covariance import Sandwich
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.wald.selection_loss import WaldLoss
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions
from cmcformula.space import Constraints, build_space

NAMES = ["intercept", *"abcde"]
RNG = np.random.default_rng(0)
COEF, ROOT = RNG.normal(size=6), 0.3 * RNG.normal(size=(6, 9))


class UnfittableLikelihood(Likelihood):
    name = "unfittable"

    def fit(self, x, start=None):
        raise AssertionError("the search must not fit any model")

    covariance = fit


class FixedEstimateLoss(WaldLoss):
    def estimate_full_model(self, fitter, columns, n_tested):
        indices = fitter.get_column_indices(columns)
        return COEF[indices], Sandwich(ROOT[indices], np.eye(ROOT.shape[1]))


@pytest.mark.parametrize("keep", [[], ["d"]])
def test_the_ml_set_has_the_minimum_wald_statistics(keep):
    data = pd.DataFrame(np.random.default_rng(1).normal(size=(40, 6)), columns=["y", *NAMES[1:]])
    design = build_design("y ~ .", data)
    loss = FixedEstimateLoss(bind_design(UnfittableLikelihood(), design))
    blocks = design.build_blocks()
    space = build_space(design, blocks, Constraints(keep=keep))
    selector = Selector(blocks.values, loss, space, [BIC()])
    selector.run_search(SearchOptions(None, n_jobs=1))
    expected = compute_min_wald_statistics(
        pd.Series(COEF, NAMES),
        pd.DataFrame(ROOT @ ROOT.T, NAMES, NAMES),
        [name for name in NAMES[1:] if name not in keep],
    )
    assert_allclose(selector.ml_set.lr[len(keep) :], expected, atol=1e-10)
    bic = expected + np.log(40) * np.arange(len(expected))
    assert selector.choose_model(BIC()).size == len(keep) + bic.argmin()
