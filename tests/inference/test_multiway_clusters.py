"""Multi-way clustering and the accepted formats of cluster=; see fixtures/clusters.R."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.wald import compute_min_wald_statistics
from scipy import stats
from support.paths import load_fixture

from cmcformula import CmcError, cmc, coxph, glm, lm, load, step
from cmcformula.errors import ClusterWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::cmcformula.errors.ClusterWarning", "error::RuntimeWarning"
)
R = load_fixture("clusters")
DATA = pd.DataFrame(R["data"])
COX_FORMULA = "Surv(time, status) ~ x + z"


@pytest.mark.parametrize("case", R["cases"].values(), ids=R["cases"])
def test_covariance_matches_vcovcl(case, tmp_path):
    fit = glm(case["formula"], DATA, case["family"], cluster=case["cluster"])
    size, variances = len(case["vcov"]), np.array(case["variances"])
    assert_allclose(fit.vcov.iloc[:size, :size], case["vcov"], rtol=1e-5, atol=1e-9)
    assert_allclose(fit.tidy()["std_error"] ** 2, np.where(variances < 0, np.nan, variances), 1e-5)
    assert "crossed clusters" in str(fit.summary())
    saved = load(fit.save(tmp_path / "model.json", data_values=True))
    assert_allclose(saved.tidy()["std_error"], fit.tidy()["std_error"])
    assert_allclose(saved.predict(DATA[:3], se_fit=True), fit.predict(DATA[:3], se_fit=True))
    assert str(saved)


@pytest.mark.parametrize(
    "cluster",
    [
        "firm + year",
        "~ (year + firm)",
        "factor(firm) + year + firm:year",
        ["firm", "year"],
        [DATA.firm, DATA.year.to_numpy()],
        DATA[["firm", "year"]].astype(str)[::-1],
        DATA[["firm", "year"]].to_numpy(),
        pd.MultiIndex.from_frame(DATA[["firm", "year"]]),
    ],
    ids=range(8),
)
def test_two_way_cluster_formats_are_equivalent(cluster):
    fit = lm("y ~ x", DATA, cluster=cluster).update(". ~ . + z")
    assert_allclose(pickle.loads(pickle.dumps(fit)).vcov, R["cases"]["gaussian"]["vcov"], 1e-6)
    table = fit.tidy()
    assert_allclose(table["p_value"], 2 * stats.t.sf(table["statistic"].abs(), 7))


@pytest.mark.parametrize(
    ("cluster", "labels"),
    [
        ("~firm", DATA.firm),
        (["firm"], DATA.firm),
        ("firm + firm:year", DATA.firm),
        ("firm:year", 100 * DATA.firm + DATA.year),
        ("~interaction(firm, year)", 100 * DATA.firm + DATA.year),
        ("I(year - firm)", DATA.year - DATA.firm),
    ],
    ids=range(6),
)
def test_one_way_cluster_formats_are_equivalent(cluster, labels):
    assert_allclose(lm("y ~ x", DATA, cluster=cluster).vcov, lm("y ~ x", DATA, cluster=labels).vcov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"cluster": text}, "arithmetic on the labels")
            for text in ("firm * year", "~firm/year", "firm - year", "factor(firm + year)")
        ),
        ({"cluster": ["firm", "yaer"]}, "did you mean"),
        ({"cluster": "~1"}, "names no column"),
        ({"cluster": "y ~ firm"}, "one-sided"),
        ({"cluster": "firm + year", "survey_weights": "w"}, "first stage"),
        ({"weights": "~w + z"}, "one variable"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(CmcError, match=message):
        lm("y ~ x", DATA, **options)


@pytest.mark.parametrize("argument", ["weights", "survey_weights"])
def test_weights_accept_one_sided_formulas(argument):
    actual, expected = (lm("y ~ x", DATA, **{argument: text}) for text in ("~w", "w"))
    assert_allclose(actual.vcov, expected.vcov)


def test_dot_and_missing_labels_apply_to_every_cluster_dimension():
    data = DATA[["y", "x", "firm", "year"]].assign(year=DATA.year.where(DATA.index > 4))
    with pytest.warns(match="group label year is missing in 5 rows"):
        fit = lm("y ~ .", data, cluster="firm + year")
    assert_allclose(fit.vcov, lm("y ~ x", DATA[5:], cluster="firm + year").vcov)


def test_cox_cluster_term_matches_r():
    expected = np.array(R["cluster_term"]) * 42 / 41
    fit = coxph("Surv(time, status) ~ cluster(firm) + x + z", DATA)
    assert_allclose(fit.vcov, expected, rtol=1e-5)
    assert "~ x + z, cluster = firm" in str(fit)
    assert_allclose(cmc(f"{COX_FORMULA} + cluster(firm)", DATA).full.vcov, expected, rtol=1e-5)
    base = coxph(COX_FORMULA, DATA)
    assert_allclose(base.update(". ~ . + cluster(firm)").vcov, expected, rtol=1e-5)
    assert_allclose(fit.update(". ~ . - cluster(firm)").vcov, base.vcov)
    assert np.isfinite(fit.predict(DATA[["x", "z"]])).all()
    with pytest.raises(CmcError, match="not both"):
        coxph(f"{COX_FORMULA} + cluster(firm)", DATA, cluster="year")


def test_two_way_concordance_error_is_inclusion_exclusion():
    two_way, firm, year, cell = (
        coxph(COX_FORMULA, DATA, cluster=cluster).concordance_se ** 2
        for cluster in ("firm + year", "firm", "year", "firm:year")
    )
    assert_allclose(two_way, firm + year - cell)


@pytest.mark.parametrize(
    ("formula", "family", "keep"),
    [
        ("y ~ x + z", "gaussian", []),
        (COX_FORMULA, "cox", []),
        ("y ~ x + z + factor(firm)", "gaussian", ["factor(firm)"]),
        ("time ~ x + z + factor(firm)", "poisson", ["factor(firm)"]),
    ],
)
def test_selection_uses_the_two_way_wald_statistic(formula, family, keep):
    full = glm(formula, DATA, family, cluster="firm + year")
    selection = cmc(formula, DATA, family, cluster="firm + year", keep=keep)
    expected = (
        compute_min_wald_statistics(full.coef, full.vcov, ["x", "z"]) * (8 - selection.df) / 7
    )
    assert_allclose(selection.ml_set["lr"], expected, rtol=1e-5, atol=1e-8)
    assert_allclose(selection.full.tidy()["std_error"], full.tidy()["std_error"], rtol=1e-5)
    assert_allclose(selection.full.vcov, full.vcov, rtol=1e-5, atol=1e-8)
    predictions = (fit.predict(DATA[:3], se_fit=True) for fit in (selection.full, full))
    assert_allclose(*predictions, rtol=1e-5)
    assert "8 and 42 crossed clusters" in str(selection.summary())


def test_indefinite_covariance_falls_back_to_the_sum_of_one_way_covariances():
    names = [f"x{j}" for j in range(6)]
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(len(DATA), 6)), columns=names)
    data, formula = DATA.join(noise), f"z ~ {' + '.join(names)}"
    with pytest.warns(ClusterWarning, match="not positive semidefinite"):
        selection = cmc(formula, data, cluster="firm + year")
    assert np.linalg.eigvalsh(selection.full.vcov.loc[names, names])[0] < 0
    cov = sum(lm(formula, data, cluster=name).vcov for name in ("firm", "year"))
    statistics = compute_min_wald_statistics(selection.full.coef, cov, names)
    expected = statistics * (8 - 7) / 7  # for 8 clusters and df = 7
    assert_allclose(selection.ml_set["lr"], expected, rtol=1e-6, atol=1e-8)
    assert np.isfinite(selection.average("aic").std_error).all()


def test_cluster_effects_have_no_wald_test():
    table = lm("y ~ x + factor(year)", DATA, cluster="firm + year").drop1()
    assert np.isnan(table.loc["factor(year)", "F"]) and table.loc["x", "F"] > 0


def test_arithmetic_on_strata_labels_raises():
    with pytest.raises(CmcError, match=r"Write strata\(firm, year\)"):
        coxph(f"{COX_FORMULA} + strata(firm + year)", DATA)


def test_crossed_clusters_are_not_resampled():
    selection = cmc("y ~ x + z", DATA, cluster="firm + year")
    for call in (
        lambda: selection.bootstrap(2, seed=0),
        lambda: selection.cross_validate(2, seed=0),
        lambda: selection.cross_validate(DATA.year.to_numpy()),
        lambda: cmc("y ~ x + z", DATA, cluster="firm + year", holdout=0.5),
    ):
        with pytest.raises(CmcError, match="crossed"):
            call()
    with pytest.raises(CmcError, match="use cmc"):
        step(selection.full)


def test_nested_clusters_resample_the_outer_dimension():
    actual, expected = (
        cmc("y ~ x + z", DATA, cluster=cluster, criteria="bic").cross_validate(3, seed=0)
        for cluster in ("firm:year + firm", "firm")
    )
    assert actual.scores.equals(expected.scores)


def test_degrees_of_freedom_differ_from_the_default_of_coeftest():
    table = lm("y ~ x + z", DATA, cluster="year").tidy()
    assert_allclose(table["p_value"], R["p_values"]["cluster_df"], rtol=1e-6)
    assert_allclose(2 * stats.t.sf(table["statistic"].abs(), 297), R["p_values"]["default"], 1e-6)


@pytest.mark.parametrize(("name", "subset"), [("all", None), ("subset", "w > 3")])
def test_survey_deviance_with_missing_rows_matches_svyglm(name, subset):
    fit = glm("y ~ x + incomplete", DATA, cluster="~firm", survey_weights="~w", subset=subset)
    assert_allclose([fit.deviance, fit.null_deviance], R["deviances"][name], rtol=1e-8)
