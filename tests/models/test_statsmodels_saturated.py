"""to_statsmodels converts fits whose dispersion is NaN or 0."""

import numpy as np
import pytest

from cmcformula import glm, lm

DATA = {"x": [1.0, 2.0, 4.0], "y": [1.0, 3.0, 2.0]}
pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@pytest.mark.parametrize("family", [None, "gaussian", "Gamma", "quasipoisson"])
def test_saturated_fit_interpolates_with_nan_errors(family):
    formula = "y ~ x + I(x^2)"
    results = (glm(formula, DATA, family) if family else lm(formula, DATA)).to_statsmodels()
    np.testing.assert_allclose(results.fittedvalues, DATA["y"], rtol=1e-6)
    assert results.bse.isna().all()


def test_zero_dispersion_gives_zero_errors():
    results = lm("I(0 * y) ~ x", DATA).to_statsmodels()
    assert results.params.tolist() == results.bse.tolist() == [0, 0]
