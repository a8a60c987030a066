import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.paths import load_fixture

from cmcformula import CmcError, glm, lm, step
from cmcformula.errors import ClusterWarning

R = load_fixture("robust")
DATA = pd.DataFrame(R["data"])
SURVEYS = [name for name, case in R["cases"].items() if "p_value" in case]


def fit_case(name):
    case = R["cases"][name]
    return case, glm(case["formula"], DATA, case["family"], **case["options"])


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize("name", R["cases"])
def test_covariance_and_wald_test_match_r(name):
    case, fit = fit_case(name)
    assert_allclose(fit.coef[case["names"]], case["coef"], rtol=1e-6, atol=1e-7)
    expected = np.array(case["vcov"])
    names, errors = case["names"][: len(expected)], np.sqrt(expected.diagonal())
    scale = np.outer(errors, errors)
    assert_allclose(fit.vcov.loc[names, names] / scale, expected / scale, atol=5e-6)
    assert_allclose(fit.tidy().set_index("term")["std_error"][names], errors, rtol=5e-6)
    assert_allclose(fit.drop1(test="Chisq").loc["f", "Chisq"], case["wald_f"], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize("name", SURVEYS)
def test_survey_tests_intervals_and_predictions_match_r(name):
    case, fit = fit_case(name)
    assert_allclose(fit.tidy()["p_value"], case["p_value"], rtol=1e-4)
    assert_allclose(fit.confint(), case["confint"], rtol=1e-5, atol=1e-6)
    assert_allclose(fit.drop1().loc["f", "Pr(>F)"], case["p_f"], rtol=1e-5)
    assert_allclose(fit.predict(DATA[:3], "response", True)["se_fit"], case["se_fit"], rtol=1e-5)
    assert_allclose(fit.deviance, case["deviance"], rtol=1e-7)
    assert np.isnan(fit.aic)


def test_clustered_lm_uses_cluster_df_and_omits_classical_f_statistic():
    case, fit = R["cases"]["gaussian cluster"], lm("y ~ x + z + f", DATA, cluster=DATA["id"])
    coef, cov = np.array(case["coef"]), np.array(case["vcov"])
    errors, critical_value = np.sqrt(cov.diagonal()), stats.t.ppf(0.975, 39)
    assert_allclose(fit.tidy()["p_value"], 2 * stats.t.sf(np.abs(coef / errors), 39))
    assert_allclose(fit.confint().iloc[:, 1], coef + critical_value * errors)
    row = fit.model_matrix().iloc[0].to_numpy()
    upper = fit.predict(DATA[:1], interval="confidence")["upr"]
    assert_allclose(upper, row @ coef + critical_value * np.sqrt(row @ cov @ row))
    f_statistic = coef[1:] @ np.linalg.solve(cov[1:, 1:], coef[1:]) / 4
    assert f"F = {f_statistic:.4g} on 4 and 39 df" in str(fit.summary())
    assert "40 clusters" in str(fit)
    assert fit.r_squared == lm("y ~ x + z + f", DATA).r_squared
    assert not hasattr(fit, "f_statistic")
    assert_allclose(fit.to_statsmodels().bse, errors)
    assert_allclose(fit.to_statsmodels().pvalues, fit.tidy()["p_value"])
    assert_allclose(pickle.loads(pickle.dumps(fit)).vcov, cov)


def test_anova_and_add1_use_wald_test_of_larger_model():
    case, fit = fit_case("binomial cluster")
    smaller = fit.update(". ~ . - f")
    tables = fit.anova(), smaller.anova(fit), fit.anova(smaller), smaller.add1("~ . + f")
    assert_allclose([table["Chisq"].iloc[-1] for table in tables], case["wald_f"], rtol=1e-6)
    assert_allclose(fit.anova().loc["z", "Chisq"], smaller.tidy()["statistic"].iloc[-1] ** 2)
    with pytest.raises(CmcError, match="nested"):
        smaller.anova(fit.update(". ~ . - x"))
    with pytest.raises(CmcError, match="clusters"):
        fit.anova(smaller.update(cluster="id %/% 1.5"))


def test_update_preserves_or_overrides_covariance_type():
    robust = glm("y ~ x", DATA, robust=True).update("count ~ x + z + f", family="poisson")
    assert_allclose(robust.vcov, R["cases"]["poisson robust"]["vcov"], rtol=1e-5)
    assert_allclose(robust.update(cluster="id").vcov, fit_case("poisson cluster")[1].vcov)
    classical_vcov = glm("y ~ x", DATA).vcov
    assert_allclose(glm("y ~ x", DATA, robust=True).update(robust=False).vcov, classical_vcov)
    assert_allclose(glm("y ~ x", DATA, cluster="id").update(cluster=None).vcov, classical_vcov)


def test_zero_weight_rows_do_not_affect_covariance():
    is_used = DATA["id"] > 5
    weighted = glm("y ~ x", DATA, cluster="id", weights=is_used * 1.0)
    assert_allclose(weighted.vcov, glm("y ~ x", DATA[is_used], cluster="id").vcov)


@pytest.mark.parametrize(
    ("formula", "cluster", "message"),
    [
        ("y ~ x", "id %% 5", "only 5 clusters for 2"),
        ("y ~ x + I(id == 3)", "id", "only one cluster"),
        ("y ~ x + I(id != 3)", "id", "only one cluster"),
    ],
)
def test_too_few_clusters_warns(formula, cluster, message):
    with pytest.warns(ClusterWarning, match=message):
        glm(formula, DATA, cluster=cluster)


@pytest.mark.filterwarnings("error")
def test_robust_fits_omit_dispersion_and_weight_warnings():
    assert glm("count ~ 1", DATA, "poisson", cluster="id").notes == ()
    assert glm("hit ~ x", DATA, "binomial", survey_weights="w").notes == ()
    assert "nested" in str(glm("y ~ x + factor(id)", DATA, cluster="id"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: glm("y ~ x", DATA, cluster="id > 0"), "two or more clusters"),
        (lambda: glm("y ~ x", DATA, robust="yes"), "robust"),
        (lambda: glm("y ~ x + (1 | f)", DATA, cluster="id"), "without random effects"),
        (lambda: step(glm("y ~ x", DATA, robust=True)), "use cmc"),
        (lambda: glm("y ~ x", DATA, robust=True).drop1(test="Rao"), "Wald"),
    ],
)
def test_unsupported_robust_options_raise_cmc_error(call, message):
    with pytest.raises(CmcError, match=message):
        call()
