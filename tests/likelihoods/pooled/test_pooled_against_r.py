"""Pooled fits against mice and mitools on the same frames; see tests/fixtures/pooled.R."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.imputations import load_frames
from support.paths import load_fixture

from cmcformula import clogit, coxph, glm, glmer, lm, lmer, multinom, polr

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

EXPECTED = load_fixture("pooled")
# The data set, the function and the relative tolerance, which reflects R's convergence.
CASES = {
    "lm": ("pbc", lm, 1e-8),
    "gamma": ("pbc", partial(glm, family="Gamma(link='log')"), 1e-3),
    "binomial": ("pbc", partial(glm, family="binomial"), 1e-4),
    "quasipoisson": ("quine", partial(glm, family="quasipoisson"), 1e-3),
    "negative_binomial": ("quine", partial(glm, family="negative_binomial"), 1e-3),
    "cox": ("pbc", coxph, 1e-6),
    "clogit": ("infert", clogit, 1e-6),
    "ordinal": ("pbc", polr, 1e-3),
    "multinomial": ("pbc", multinom, 1e-4),
    "lmer": ("sleepstudy", lmer, 1e-4),
    "glmer": ("cbpp", partial(glmer, family="binomial"), 2e-3),
}


@pytest.mark.parametrize("name", CASES)
def test_pooled_fit_matches_mice(name):
    (data_name, fit_formula, tolerance), expected = CASES[name], EXPECTED["cases"][name]
    fit = fit_formula(expected["formula"], list(load_frames(data_name)))
    table = fit.tidy(conf_int=True)
    assert table["term"].tolist() == expected["term"]
    for column in ("std_error", "df", "fmi"):
        assert_allclose(table[column], expected[column], rtol=tolerance, err_msg=column)
    for column in ("estimate", "conf_low"):
        assert_allclose((table[column] - expected[column]) / table["std_error"], 0, atol=tolerance)
    assert_allclose(table["p_value"], expected["p_value"], atol=tolerance)
    assert_allclose(np.sqrt(np.diag(fit.vcov)), table["std_error"])
    if "d1" in expected:
        smaller = fit.update(f". ~ . - {expected['dropped']}")
        tables = fit.drop1([expected["dropped"]]), smaller.anova(fit), smaller.add1(fit)
        for test in tables:
            actual = test.iloc[1][["F", "Df", "Den Df", "Pr(>F)"]].to_numpy(float)
            assert_allclose(actual, expected["d1"], rtol=10 * tolerance)
    if "r_squared" in expected:
        assert_allclose([fit.r_squared, fit.adj_r_squared], expected["r_squared"])


@pytest.mark.parametrize(
    ("name", "response", "options"),
    [
        ("cluster", "case", {"family": "binomial"}),
        ("survey", "parity", {"survey_weights": "age"}),
    ],
)
def test_within_covariance_is_the_sandwich(name, response, options):
    frames = list(load_frames("infert"))
    fit = glm(f"{response} ~ spontaneous + induced", frames, cluster="stratum", **options)
    assert_allclose(fit.coef, EXPECTED[name]["estimate"], rtol=1e-6)
    assert_allclose(fit.vcov, EXPECTED[name]["vcov"], rtol=1e-4)
    assert (fit.tidy()["df"] < frames[0]["stratum"].nunique()).all()


def test_survival_curves_are_pooled_on_the_log_hazard_scale():
    fit = coxph("Surv(time, status == 2) ~ copper + hepato + strata(sex)", load_frames("pbc"))
    new, times = {"copper": [40, 200], "hepato": [0, 1], "sex": ["f", "m"]}, [1000, 3000]
    curves, expected = fit.survfit(new, times), EXPECTED["curves"]
    assert_allclose(np.log(curves["cumhaz"]), expected["log_hazard"], rtol=1e-7)
    log_errors = curves["std_error"] / curves["surv"] / curves["cumhaz"]
    assert_allclose(log_errors**2, expected["variance"], rtol=1e-6)
    predicted = fit.predict(new, type="survival", times=times)
    assert_allclose(predicted.to_numpy().ravel(), curves["surv"], rtol=1e-10)


def test_proportional_hazards_tests_are_pooled_by_d2():
    fit = coxph("Surv(time, status == 2) ~ copper + factor(edema)", load_frames("pbc"))
    assert_allclose(fit.cox_zph()["p"], EXPECTED["zph"], rtol=1e-6)
