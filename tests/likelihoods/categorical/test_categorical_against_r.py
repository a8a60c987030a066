import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.paths import load_fixture

import cmcformula
from cmcformula import step

R = load_fixture("categories")
DATA, NEW = pd.DataFrame(R["data"]), pd.DataFrame(R["new"])
DATA["grade"] = pd.Categorical(DATA["grade"], R["grades"], ordered=True)


@pytest.fixture(params=R["cases"])
def fitted_case(request):
    case = R["cases"][request.param]
    return case, getattr(cmcformula, case["fitter"])(case["formula"], DATA, **dict(case["options"]))


def test_estimates_match_r(fitted_case):
    case, fit = fitted_case
    assert list(fit.coef.index) == case["names"]
    assert_allclose(fit.coef, case["coef"], atol=2e-6)
    assert_allclose([fit.deviance, fit.aic], [case["deviance"], case["aic"]], 1e-9)
    # polr computes its Hessian by finite differences.
    assert_allclose(fit.vcov, case["vcov"], atol=1e-5 * np.max(case["vcov"]))
    assert fit.bic == pytest.approx(case["bic"], rel=1e-9)


def test_predictions_match_r(fitted_case):
    case, fit = fitted_case
    assert_allclose(fit.fitted.iloc[:5], case["fitted"], atol=1e-6)
    assert_allclose(fit.fitted + fit.residuals(), (fit.fitted + fit.residuals()).round(), 0, 1e-12)
    # predict.polr omits the offset, although polr's fitted values include it.
    if "probs" in case:
        assert_allclose(fit.predict(NEW, "probs"), case["probs"], atol=1e-6)
        assert fit.predict(DATA).tolist() == case["classes"]


def test_drop1_step_and_confint_match_r(fitted_case):
    case, fit = fitted_case
    assert_allclose(fit.drop1()["AIC"], case["drop1"], 1e-9)
    assert list(step(fit, trace=False).terms) == case["step"]
    if "confint" in case:
        # R interpolates its profile.
        assert_allclose(fit.confint().iloc[: len(case["confint"])], case["confint"], atol=2e-4)
