import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.paths import load_fixture

import cmcformula
from cmcformula import CmcWarning, cmc, coxph, step

R = load_fixture("survival")
DATA, NEW = pd.DataFrame(R["data"]), pd.DataFrame(R["new"])
CASES = R["cases"]


def fit_case(name):
    case = CASES[name]
    return case, getattr(cmcformula, case["fitter"])(case["formula"], DATA, **dict(case["options"]))


def parametrize_cases_with(key):
    return pytest.mark.parametrize("name", [name for name in CASES if key in CASES[name]])


def assert_close(actual, expected):
    assert_allclose(actual, np.array(expected, dtype=float), rtol=1e-6, atol=1e-7)


@parametrize_cases_with("coef")
def test_estimates_match_r(name):
    case, fit = fit_case(name)
    assert list(fit.coef.index) == case["names"] and fit.nobs == case["nobs"]
    assert_close(fit.coef, case["coef"])
    assert_close(fit.vcov, case["vcov"])
    assert_close(fit.confint(), case["confint"])
    assert_close([-fit.null_deviance / 2, fit.loglik], case["loglik"])
    assert_close([fit.aic, fit.bic], [case["aic"], case["bic"]])
    assert_close([fit.concordance, fit.concordance_se], case["concordance"])
    assert_close(fit.predict(NEW, se_fit=True).T, case["lp"])


@parametrize_cases_with("summary")
def test_summary_numbers_match_r(name):
    case, fit = fit_case(name)

    def extract_numbers(text):
        text = text[text.index(" coef ") :]
        text = text[: text.index("Score")] + text[text.index("Score") :].splitlines()[0]
        return re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", text)

    assert extract_numbers(str(fit.summary())) == extract_numbers("\n".join(case["summary"]))


@parametrize_cases_with("residuals")
@pytest.mark.parametrize("kind", CASES["efron"]["residuals"])
def test_residuals_match_r(name, kind):
    case, fit = fit_case(name)
    size = np.abs(case["residuals"][kind]).max(axis=0)
    assert_close(fit.residuals(kind) / size, case["residuals"][kind] / size)


@parametrize_cases_with("zph")
@pytest.mark.parametrize("transform", CASES["efron"]["zph"])
def test_cox_zph_matches_r(name, transform):
    case, fit = fit_case(name)
    assert_close(fit.cox_zph(transform), case["zph"][transform])


@parametrize_cases_with("curves")
def test_predictions_and_curves_match_r(name):
    case, fit = fit_case(name)
    assert_close(fit.predict(NEW, "risk"), case["risk"])
    assert_close(fit.predict(NEW, "terms"), case["terms"])
    assert_close(fit.predict(NEW, "expected"), case["expected"])
    curves = fit.survfit(NEW, R["times"])[["surv", "std_error", "conf_low", "conf_high"]]
    assert_close(curves.T, list(case["curves"].values()))
    assert_close(fit.predict(NEW, "survival", times=R["times"]).to_numpy().ravel(), curves["surv"])


@parametrize_cases_with("step")
def test_anova_drop1_and_step_match_r(name):
    case, fit = fit_case(name)
    if "anova" in case:
        assert_close(fit.anova()["Chisq"].iloc[1:], case["anova"])
    assert_close(fit.drop1()["AIC"], case["drop1"])
    assert list(step(fit, trace=False).terms) == [t for t in case["step"] if "strata" not in t]


def test_concordance_and_curve_errors_are_cluster_robust():
    fit = coxph("Surv(time, status) ~ x + f", DATA, cluster="set")
    assert_close([fit.concordance, fit.concordance_se], R["clustered"]["concordance"])
    assert_close(fit.survfit(NEW, R["times"])["std_error"], R["clustered"]["errors"])


def test_single_model_average_matches_model_predictions():
    selection = cmc("Surv(time, status) ~ x + f + z", DATA)
    for options in ({}, {"times": R["times"]}):
        averaged = selection.average("aic", n=1).predict(NEW, "survival", **options)
        assert_close(averaged, selection.select("aic").predict(NEW, "survival", **options))


@pytest.mark.parametrize(
    ("formula", "family"), [("Surv(time, status) ~ x", "cox"), ("f ~ x", "multinomial")]
)
def test_selection_warns_of_non_integer_weights(formula, family):
    with pytest.warns(CmcWarning, match="survey_weights="):
        selection = cmc(formula, DATA, family, weights="1.5 * u / mean(u)")
    assert "taken as counts" in " ".join(str(selection.summary()).split())
    assert "taken as counts" not in str(cmc(formula, DATA, family, weights="w").summary())
