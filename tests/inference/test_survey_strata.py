"""Stratified surveys, against R's survey package and an independent covariance."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simulations.survey_level import simulate_rejection_rates
from support.paths import load_fixture
from support.survey_data import load_survey_data

from cmcformula import CmcError, cmc, coxph, glm, load
from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.cases import Cases

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.errors.ClusterWarning")
CASES, DATA = load_fixture("survey")["cases"], load_survey_data()
DESIGN = {"survey_weights": "weight", "survey_strata": "stratum", "cluster": "psu"}
UNIT_COUNT, STRATUM_COUNT = DATA.groupby(["stratum", "psu"]).ngroups, DATA["stratum"].nunique()
# Two units in each of 25 strata, as in NHANES.
PAIRED = DATA.assign(stratum=DATA["id"] % 25, psu=DATA["id"] // 25 % 2)


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_survey_package(name):
    case = CASES[name]
    fit = glm(case["formula"], DATA, case["family"], **case["options"])
    # svyolr differentiates numerically.
    tolerance = 2e-4 if case["family"] == "ordinal" else 2e-6
    expected = np.array(case["vcov"])
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert_allclose(fit.coef, case["coef"], atol=tolerance)
    assert_allclose(fit.vcov / scale, expected / scale, atol=tolerance)
    if "test_df" in case:
        assert f"t tests on {case['test_df']} df" in str(fit.summary())
    if "p_value" in case:
        assert_allclose(fit.tidy()["p_value"], case["p_value"], rtol=1e-4)
        assert_allclose(fit.confint(), case["confint"], atol=1e-5)
        assert_allclose(fit.drop1().loc["education", "Pr(>F)"], case["education_p"], rtol=1e-4)


def test_coxph_takes_strata():
    fit = coxph(CASES["cox"]["formula"], DATA, **DESIGN)
    assert_allclose(fit.vcov, CASES["cox"]["vcov"], atol=1e-7)


def test_selection_uses_units_less_strata():
    case = CASES["binomial"]
    selection = cmc(case["formula"], DATA, "binomial", **DESIGN)
    coef, covariance = np.array(case["coef"]), np.array(case["vcov"])
    columns = {"gender": [1], "score": [2], "education": [3, 4, 5, 6, 7]}
    count, df, expected = UNIT_COUNT - STRATUM_COUNT + 1, 8, {}
    for terms in (*combinations(columns, k) for k in range(4)):
        dropped = [*indices for term, indices in columns.items() if term not in terms]
        wald = coef[dropped] @ np.linalg.solve(covariance[np.ix_(dropped, dropped)], coef[dropped])
        size = 7 - len(dropped)
        expected[size] = min(expected.get(size, np.inf), wald * (count - df) / (count - 1))
    lr = pd.Series(expected).sort_index()
    assert_allclose(selection.ml_set["lr"], lr, rtol=1e-5)
    assert_allclose(selection.ml_set["max_alpha"], stats.f.sf(lr / df, df, count - df), rtol=1e-4)
    assert selection.select("bic").size == (lr + np.log(count) * lr.index).idxmin()
    assert f"{UNIT_COUNT} sampling units in {STRATUM_COUNT} strata" in str(selection.methods())


def test_strata_accept_arrays_interactions_and_are_excluded_from_dot():
    expected = glm("score ~ gender", DATA, **DESIGN).vcov
    for strata in (DATA["stratum"].to_numpy(), "~stratum", "province:urban"):
        assert_allclose(
            glm("score ~ gender", DATA, **DESIGN | {"survey_strata": strata}).vcov, expected
        )
    narrow = DATA[["score", "gender", "weight", "stratum", "psu"]]
    assert glm("score ~ .", narrow, **DESIGN).terms == ("gender",)


def test_update_pickle_and_save_keep_strata(tmp_path):
    case = CASES["binomial"]
    fit = pickle.loads(pickle.dumps(glm(f"{case['formula']} + time", DATA, "binomial", **DESIGN)))
    fit = fit.update(". ~ . - time")
    assert_allclose(fit.vcov, case["vcov"], atol=1e-7)
    unstratified = fit.update(survey_strata=None, cluster="stratum:psu")
    assert not np.allclose(unstratified.vcov, fit.vcov, rtol=0.01)
    assert_allclose(unstratified.update(survey_strata="stratum").vcov, fit.vcov)
    assert_allclose(load(fit.save(tmp_path / "fit.json")).tidy()["p_value"], case["p_value"], 1e-4)
    with pytest.raises(CmcError, match="strata"):
        fit.anova(unstratified.update(". ~ . - gender"))


@pytest.mark.parametrize("cluster", ["psu", None])
def test_absorbed_factor_has_the_covariance_of_its_dummies(cluster):
    data, design = DATA.assign(g=pd.Categorical(DATA["id"] % 41)), DESIGN | {"cluster": cluster}
    selection = cmc("score ~ opposed + gender + g", data, keep=["g"], subset="id > 300", **design)
    expected = glm("score ~ opposed + gender + g", data, subset="id > 300", **design)
    assert_allclose(selection.full.vcov, expected.vcov, atol=1e-12)
    z_squared = expected.tidy()["statistic"][1:3] ** 2
    count = UNIT_COUNT if cluster else expected.nobs
    factor = (count - STRATUM_COUNT - 2) / (count - STRATUM_COUNT)
    assert_allclose(selection.ml_set["lr"].iloc[1], z_squared.min() * factor)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster": "I(psu * (stratum != 'PE rural'))"}, "only one sampling unit.*PE rural"),
        ({"survey_strata": "id", "cluster": None}, "only one sampling unit"),
        ({"subset": "psu == 0"}, "one in each"),
        ({"survey_strata": "province + urban"}, "2 dimensions"),
        ({"survey_weights": None, "weights": "weight"}, "as survey_weights="),
    ],
)
def test_invalid_designs_raise_cmc_error(changes, message):
    with pytest.raises(CmcError, match=message):
        glm("score ~ gender", DATA, **DESIGN | changes)


def test_bootstrap_replicates_preserve_the_variance_of_the_estimate():
    model = glm("time ~ 1", PAIRED, **DESIGN)._model
    cases, rng, estimates, variances = Cases(model.likelihood), np.random.default_rng(0), [], []
    for _ in range(150):
        rows, weights, _ = cases.draw_resample(rng, None)
        assert (PAIRED.iloc[rows].groupby("stratum")["psu"].nunique() == [1] * 25).all()
        likelihood, x = take_rows(model.likelihood, rows, weights), np.ones((len(rows), 1))
        estimate = likelihood.fit(x)
        estimator = type(model.inference.estimator)(likelihood)
        estimates.append(estimate.coef[0])
        variances.append(estimator.compute_sandwich(x, estimate).covariance[0, 0])
    expected = model.inference.covariance[0, 0]
    assert_allclose(np.var(estimates), expected, rtol=0.25)
    assert 0.7 * expected < np.mean(variances) < 1.5 * expected


def test_resampling_divides_each_stratum():
    formula = "opposed ~ score + gender + time"
    selection = cmc(formula, PAIRED, "binomial", **DESIGN)
    folds = PAIRED.assign(fold=selection.cross_validate(5, seed=0, n_jobs=1).assignment)
    assert (folds.groupby("stratum")["fold"].nunique() == 2).all()
    assert (folds.groupby(["stratum", "psu"])["fold"].nunique() == 1).all()
    for subsample in (None, 0.7):
        bootstrap = selection.bootstrap(4, seed=0, subsample=subsample, n_jobs=1)
        assert (bootstrap.terms.loc["score"].iloc[0], bootstrap.trouble["failed"].sum()) == (1, 0)
    fit = cmc(formula, PAIRED, "binomial", holdout=0.5, seed=0, **DESIGN).model
    held_out = PAIRED.loc[fit.fitted.index]
    assert_array_equal(held_out.groupby("stratum")["psu"].nunique(), [1] * 25)
    collapsed = glm(fit.formula, held_out, "binomial", survey_weights="weight", cluster="stratum")
    assert_allclose(fit.vcov, collapsed.vcov)
    assert_allclose(fit.update(". ~ .").vcov, collapsed.vcov)


def test_cmc_holds_its_level_under_stratification():
    rates = simulate_rejection_rates(40, ["gaussian"])
    assert 0.25 < rates.loc["gaussian", "CMC(0.5)"] < 0.65
    assert rates.loc["gaussian", "CMC(0.1)"] < 0.2


# Stratum 0 and stratum 1 each have a unit with no row in this subpopulation.
DOMAIN = "!(stratum < 2 & psu == 0) & id < 1200"


def test_bootstrap_of_a_subpopulation_draws_its_empty_units():
    data = PAIRED.assign(weight=PAIRED["weight"].mask(PAIRED["id"] % 50 == 7, 0))
    likelihood = glm("time ~ 1", data, subset=DOMAIN, **DESIGN)._model.likelihood
    likelihood = take_rows(likelihood, likelihood.obs.weights > 0)
    assert_array_equal(likelihood.obs.survey_strata.unit_counts, [2] * 25)
    cases, rng = Cases(likelihood), np.random.default_rng(0)
    copies = np.mean([cases.draw_resample(rng, None)[2] for _ in range(400)], axis=0)
    assert_allclose(copies, 0.5, atol=0.1)


@pytest.mark.parametrize("is_replicate", [False, True])
def test_treatment_selection_has_the_survey_design(is_replicate):
    options = DESIGN | {"subset": DOMAIN}
    double = cmc("time ~ opposed + score + gender", PAIRED, treatment="opposed", **options)
    direct = cmc("opposed ~ score + gender", PAIRED, "binomial", **options)
    actual, expected = double._refits.selector, direct._refits.selector
    if is_replicate:
        rows, weights, _ = Cases(actual.likelihood).draw_resample(np.random.default_rng(0), None)
        actual, expected = actual.take_rows(rows, weights), expected.take_rows(rows, weights)
    actual = actual.treatment.bind_weights(actual.likelihood)
    assert_allclose(actual.compute_loss([]), expected.compute_loss([]))
