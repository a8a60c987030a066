"""Compare robust selection with a NumPy enumeration of every model's Wald statistic."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.wald import GLM_FAMILIES, enumerate_wald_models
from scipy import stats

from cmcformula import CMC, CmcError, cmc, glm

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


def make_clustered_data(seed, family="gaussian", clusters=30):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), rng.integers(8, 16, clusters))
    x = rng.normal(size=(3, len(g))) + rng.normal(size=(3, clusters))[:, g]
    data = pd.DataFrame({"a": x[0], "b": x[1], "c": x[2], "g": g})
    data["f"], data["w"] = rng.choice(list("pqr"), len(g)), rng.uniform(1, 9, len(g))
    data["sum"], data["level"] = data["a"] + data["b"], rng.normal(size=clusters)[g]
    eta = 0.4 * x[0] + 0.3 * (data["f"] == "q") + 0.5 * rng.normal(size=clusters)[g]
    mean = GLM_FAMILIES[family][0](eta)
    draws = {"gaussian": rng.normal, "poisson": rng.poisson}
    return data.assign(y=draws.get(family, lambda p: rng.binomial(1, p))(mean))


DESIGNS = {
    "plain": (["a", "b", "c", "f"], {}),
    "aliased": (["a", "b", "sum", "c", "f"], {}),
    "aliased with the kept": (["a", "b", "sum", "f"], {"keep": ["sum"]}),
    "nested": (["a", "level", "factor(g)", "b", "f"], {"keep": ["factor(g)"]}),
    "rows": (["a", "b", "f"], {"cluster": None}),
    "survey": (["a", "b", "level", "f"], {"survey": True}),
}


@pytest.mark.parametrize("family", GLM_FAMILIES)
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("seed", range(2))
def test_selection_matches_wald_enumeration(seed, design, family):
    data, (terms, setup) = make_clustered_data(seed, family), DESIGNS[design]
    models, count, df = enumerate_wald_models(data, family, terms, **setup)
    covariance_options = {"cluster": setup.get("cluster", "g"), "robust": True}
    covariance_options["survey_weights"] = "w" if "survey" in setup else None
    sel = cmc(
        "y ~ " + " + ".join(terms), data, family, keep=setup.get("keep"), **covariance_options
    )
    best, tolerances = models.groupby("size")["lr"].min(), {"rtol": 2e-4, "atol": 1e-6}
    assert (sel.nobs, sel.df, sel.n_models) == (len(data), df, len(models))
    assert list(sel.ml_set.index) == list(best.index)
    assert sel.ml_set["proven"].all()
    assert_allclose(sel.ml_set["lr"], best, **tolerances)
    assert_allclose(models["lr"][list(map(" ".join, sel.ml_set["terms"]))], best, **tolerances)
    assert_allclose(sel.ml_set["max_alpha"], stats.f.sf(best / df, df, count - df), atol=1e-4)
    for alpha in (0.1, 0.5, 0.9):
        sizes_in_region = best.index[best <= df * stats.f.isf(alpha, df, count - df)]
        sizes = {sel.select(CMC(alpha, region=region)).size for region in ("lr", "wald", "f")}
        assert sizes == {sizes_in_region[0]}
    bic = (models["lr"] + np.log(count) * models["size"]).sort_values()
    assert sel.select("bic").size == models["size"][bic.index[0]]
    assert_allclose(sel.top(5)["delta"], bic[:5] - bic.iloc[0], rtol=1e-3, atol=1e-3)
    refitted = glm(sel.model.formula, data, family, **covariance_options)
    assert_allclose(sel.model.tidy()["std_error"][:2], refitted.tidy()["std_error"][:2], rtol=1e-4)
    assert_allclose(sel.ml_set["deviance"][refitted.size], refitted.deviance)


@pytest.mark.parametrize("unit", [1e-13, 1e13])
def test_selection_is_invariant_to_scale_and_shift(unit):
    data, formula = make_clustered_data(3), "y ~ a + I(a^2) + b * f + sum + c"
    transformed = data.assign(y=data["y"] * unit, a=data["a"] + 2000, c=data["c"] / unit)
    actual, expected = (cmc(formula, rows, cluster="g").ml_set for rows in (transformed, data))
    assert_allclose(actual["lr"], expected["lr"], rtol=1e-5, atol=1e-6)
    assert list(actual["terms"]) == list(expected["terms"])


def test_constrained_selection_and_average_match_enumeration():
    data, terms = make_clustered_data(4), ["a", "b", "c", "f"]
    models, count, _ = enumerate_wald_models(data, "gaussian", terms)
    models = models[[not {"a", "f"} <= set(name.split()) for name in models.index]]
    sel = cmc("y ~ a + b + c + f", data, cluster="g", exclusive=[["a", "f"]])
    assert_allclose(sel.ml_set["lr"], models.groupby("size")["lr"].min())
    weights = np.exp(-(models["lr"] + np.log(count) * models["size"]) / 2)
    weights /= weights.sum()
    fits = [
        glm(f"y ~ {' + '.join(['1', *name.split()])}", data, cluster="g") for name in models.index
    ]
    coef = np.array([fit.coef.get("a", 0) for fit in fits])
    variance = np.array([fit.vcov["a"]["a"] if "a" in fit.terms else 0 for fit in fits])
    average, mean = sel.average(n=len(models)), weights @ coef
    assert_allclose(average.coef["a"], mean)
    assert_allclose(average.std_error["a"], np.sqrt(weights @ (variance + (coef - mean) ** 2)))


def test_resampling_and_holdout_split_by_cluster():
    data = make_clustered_data(5, clusters=40)
    sel = cmc("y ~ a + b + c", data, cluster="g", criteria=["bic"])
    assert sel.bootstrap(3, seed=1).drawn == "groups"
    validation = sel.cross_validate(4, seed=1, criteria=["bic"])
    assert (validation.assignment.groupby(data["g"]).nunique() == 1).all()
    training = cmc("y ~ a + b + c", data[validation.assignment != 0], cluster="g").select("bic")
    test = data[validation.assignment == 0]
    expected = ((test["y"] - training.predict(test)) ** 2).sum()
    assert_allclose(validation.folds["deviance"][0], expected)
    holdout_fit = cmc("y ~ a + b + c", data, cluster="g", holdout=0.5, seed=1).model
    rows = data["g"].isin(data["g"][holdout_fit.fitted.index])
    assert (rows.sum(), data["g"][rows].nunique()) == (holdout_fit.nobs, 20)
    assert_allclose(holdout_fit.vcov, glm(holdout_fit.formula, data[rows], cluster="g").vcov)


def test_summaries_name_the_statistic_and_omit_forced_factor_levels(tmp_path):
    sel = cmc("y ~ a + b + factor(g)", make_clustered_data(6), cluster="g", keep=["factor(g)"])
    page = sel.report(tmp_path / "report.html", plots=False).read_text()
    for text in (str(sel.summary()), page, str(sel.model), str(sel.model.summary())):
        assert "factor(g) is kept in every model (29 coefficients" in text
        assert "factor(g)7" not in text
        assert "30 clusters" in text
    assert "robust Wald statistic" in str(sel.summary())
    assert "cluster-robust" in sel.methods()
    assert "factor(g)7" in sel.model.coef


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ a + factor(g)", "gaussian", "31 degrees of freedom.*random effect"),
        ("y ~ I(g == 1) + I(g == 2)", "gaussian", "singular"),
        ("I(y > 0) ~ a + I(y > 2)", "binomial", "separation"),
        ("sum ~ a + b + c", "gaussian", "perfectly"),
    ],
)
def test_degenerate_robust_selection_raises_cmc_error(formula, family, message):
    with pytest.raises(CmcError, match=message):
        cmc(formula, make_clustered_data(7), family, cluster="g")
