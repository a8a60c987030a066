"""The diagnostics of a fit with an absorbed factor equal those of statsmodels with dummies."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from cmcformula import cmc

FAMILIES = {"gaussian": sm.families.Gaussian(), "poisson": sm.families.Poisson()}


def fit_panel(family, **options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=400), "b": rng.normal(size=400)})
    data["g"] = [f"g{row % 40:02}" for row in range(400)]
    data["y"] = rng.poisson(np.exp(1.5 + 0.3 * data["a"]))
    selection = cmc("y ~ a + b + g", data, family, keep=["g"], **options)
    return data, selection.select(terms=["a", "g"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"cluster": "g"}])
def test_leverage_includes_the_absorbed_levels(family, options):
    data, fit = fit_panel(family, **options)
    x = np.c_[pd.get_dummies(data["g"], dtype=float), data["a"]]
    expected = sm.GLM(data["y"], x, FAMILIES[family]).fit(tol=1e-12).get_influence(observed=False)
    actual = fit.augment()
    assert_allclose(actual[".hat"], expected.hat_matrix_diag, 1e-4)
    assert_allclose(actual[".cooksd"], expected.cooks_distance[0], 1e-3, 1e-9)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}])
def test_summary_and_residuals_build_no_dummies(options):
    fit = fit_panel("poisson", **options)[1]
    assert "gg17" not in str(fit.summary()) and len(fit.residuals()) == 400
    assert "values" not in vars(fit._model.matrix)


def test_a_fit_is_freed_without_garbage_collection():
    fit = fit_panel("poisson", cluster="g")[1].update()
    fit.summary(), fit.augment()
    reference = weakref.ref(fit._model)
    gc.disable()
    try:
        del fit
        assert reference() is None
    finally:
        gc.enable()
