"""na_action="impute" in fits and selections, and the messages about dropped rows."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from simulations.imputation_bias import run_scenario
from support.every_class import build_every_class_data

from cmcformula import CmcError, cmc, coxph, glm, lm, lmer, load

OPTIONS = {"na_action": "impute", "seed": 1, "m": 3}


@pytest.fixture(scope="module")
def data():
    rng, complete = np.random.default_rng(0), build_every_class_data()
    columns = {name: complete[name].mask(rng.random(150) < 0.15) for name in ("a", "f")}
    return complete.assign(**columns, w=rng.uniform(1, 3, 150), unused=np.nan)


def collect_column(fit, name):
    return np.array([each.augment()[name] for each in fit.imputations])


@pytest.mark.parametrize(
    ("name", "term", "tolerance"),
    [
        ("linear", "fb", 0.08),
        ("interaction", "x:fb", 0.08),
        ("cox", "x", 0.03),
        ("linear", "x", 0.03),
    ],
)
def test_imputation_removes_the_bias_of_complete_cases(name, term, tolerance):
    bias = run_scenario(name, 1, row_count=8000, m=2).loc[term, "bias"].abs()
    assert bias["imputed"] < tolerance < bias["complete"]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ ns(a, 3) + b + f", {"weights": "w"}),
        ("y ~ 0 + f + poly(a, 2) + I(a * b)", {"cluster": "group"}),
        ("event ~ a * f", {"family": "binomial", "survey_weights": "w"}),
        ("cbind(count, 3) ~ a + f", {"family": "quasibinomial"}),
        ("count ~ a + f + offset(log(w))", {"family": "negative_binomial"}),
        ("time ~ cut(a, 3) + f", {"family": "Gamma", "link": "log"}),
        ("grade ~ a + f", {"family": "ordinal", "weights": "1 + half"}),
        ("grade ~ a + f", {"family": "multinomial"}),
        ("Surv(0 * w, time, event) ~ a + f + strata(half)", {}),
        ("event ~ a + f + strata(group)", {"family": "clogit"}),
    ],
)
def test_every_class_uses_all_rows_and_stays_near_the_complete_fit(data, formula, options):
    fit = glm(formula, data, **options, **OPTIONS)
    expected = glm(formula, build_every_class_data().assign(w=data.w), **options)
    assert fit.nobs == expected.nobs
    assert len(fit.imputations) == 3
    errors = np.sqrt(np.diag(expected.vcov))
    assert (abs(fit.coef.to_numpy() - expected.coef.to_numpy()) < 2 * errors).all()


def test_selection_reports_the_imputation_and_its_seed(data):
    selection = cmc("y ~ a + b + f", data, na_action="impute")
    summary = " ".join(str(selection.summary()).split())
    counts, seed = data[["a", "f"]].isna(), int(summary.split("(seed=")[1].split(")")[0])
    assert selection.nobs == 150
    assert "Imputed 20 times" in summary
    assert f"in {counts.any(axis=1).sum()} of 150 rows" in summary
    assert f"a ({counts.a.sum()})" in str(selection.methods())
    expected = lm("y ~ a + b + f", data, na_action="impute", seed=seed)
    np.testing.assert_allclose(selection.full.coef, expected.coef)


def test_rows_without_response_weight_or_stratum_are_dropped(data):
    data = data.assign(
        time=data.time.mask(data.index < 3),
        w=data.w.mask(data.index == 3),
        half=data.half.mask(data.index == 4),
    )
    formula = "Surv(time, event) ~ a + f + strata(half)"
    fit = coxph(formula, data, survey_weights="w", **OPTIONS)
    assert fit.fitted.index.tolist() == list(range(5, 150))
    assert "5 rows dropped" in str(fit.summary())


@pytest.mark.parametrize("options", [{"subset": "half == 1"}, {"weights": "half"}])
def test_excluded_rows_do_not_affect_the_imputations(data, options):
    is_changed = (data.half == 0) & data.a.notna()
    changed = data.assign(**{n: data[n].mask(is_changed, 9 - data[n]) for n in ("a", "y")})
    first, second = (lm("y ~ a + b", each, **options, **OPTIONS) for each in (data, changed))
    np.testing.assert_allclose(first.coef, second.coef)


def test_complete_data_give_the_ordinary_fit(data):
    fit = lm("y ~ b + c", data, **OPTIONS)
    assert not fit.imputations
    assert fit.aic == lm("y ~ b + c", data).aic


def test_polars_input_and_pickling_give_the_same_imputations(data):
    fit = lm("y ~ a + f", data, **OPTIONS)
    other = lm("y ~ a + f", pl.from_pandas(data), **OPTIONS)
    pd.testing.assert_series_equal(other.coef, fit.coef)
    content = pickle.dumps(fit)
    assert b"unused" not in content
    actual = pickle.loads(content).update(". ~ a * f")
    pd.testing.assert_series_equal(actual.coef, lm("y ~ a * f", data, **OPTIONS).coef)


def test_saved_model_predicts_as_the_fit(data, tmp_path):
    fit = lm("y ~ scale(a) + f", data, **OPTIONS)
    fit.save(tmp_path / "model.json")
    np.testing.assert_allclose(load(tmp_path / "model.json").predict(data), fit.predict(data))


def test_update_imputes_again_only_for_new_terms_or_rows(data):
    fit = lm("y ~ a + b", data, **OPTIONS)
    np.testing.assert_equal(collect_column(fit.update(". ~ a"), "a"), collect_column(fit, "a"))
    expected = lm("y ~ a + b + f", data, **OPTIONS)
    pd.testing.assert_series_equal(fit.update(". ~ . + f").coef, expected.coef)
    expected = lm("y ~ a + b", data[:90], **OPTIONS)
    pd.testing.assert_series_equal(fit.update(data=data[:90]).coef, expected.coef)


def test_curved_predictor_is_imputed_outside_its_observed_range():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = x**2 + rng.normal(size=1000)
    fit = lm("y ~ x + I(x^2)", {"x": np.where(y > 5, np.nan, x), "y": y}, **OPTIONS)
    largest = np.abs(collect_column(fit, "x")).max(axis=1)
    assert (largest > np.abs(x[y <= 5]).max()).all()


def test_add1_tests_only_the_added_term(data):
    actual = lm("y ~ a", data, **OPTIONS).add1("~ . + f").loc["f"]
    expected = lm("y ~ a + f", data, **OPTIONS).drop1().loc["f"]
    assert actual["Df"] == 2
    pd.testing.assert_series_equal(actual, expected)


def test_group_level_predictor_is_constant_within_groups(data):
    size = pd.Series(np.sqrt(data.group)).mask((data.group < 4) | (data.index % 7 == 0))
    fit = lmer("y ~ size + b + (1 | group)", data.assign(size=size), **OPTIONS)
    sizes = collect_column(fit, "size").reshape(3, 30, 5)
    assert not np.ptp(sizes, axis=2).any()
    assert (sizes[:, 4:, 0] == np.sqrt(np.arange(4, 30))).all()


def test_missing_level_is_not_imputed(data):
    fit = lm("y ~ a + addNA(f)", data, **OPTIONS)
    assert "addNA(f)NA" in fit.coef.index
    assert fit.nobs == 150


@pytest.mark.parametrize("formula", ["y ~ a + b + f", "y ~ a + (0 + a | group)"])
def test_held_out_response_does_not_affect_its_prediction(data, formula):
    data, options = data[:80], OPTIONS | {"m": 2}
    folds = data.group % 2
    changed = data.assign(y=data.y.where(folds == 1, -3 * data.y))
    predictions = [
        cmc(formula, each, keep=["a"], criteria="bic", **options).cross_validate(folds).predictions
        for each in (data, changed)
    ]
    assert predictions[0].notna().all(axis=None)
    np.testing.assert_allclose(predictions[0][folds == 0], predictions[1][folds == 0])


def test_scores_count_only_what_the_observed_predictors_explain():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    data = pd.DataFrame(
        {"x": np.where(np.arange(400) % 2, x, np.nan), "y": x + rng.normal(0, 0.2, 400)}
    )
    selection = cmc("y ~ x", data, criteria="bic", na_action="impute", seed=1, m=12)
    errors = data.y - data.x.fillna(0)
    actual = selection.cross_validate(2, seed=1).scores.deviance.iloc[0]
    assert actual == pytest.approx(np.mean(errors**2), rel=0.15)
    corrected = selection.validate(4, seed=1).scores.corrected
    assert corrected["r_squared"] == pytest.approx(1 - errors.var() / data.y.var(), abs=0.08)
    assert corrected["slope"] == pytest.approx(1, abs=0.12)


def test_bootstrap_imputes_each_resample(data, monkeypatch):
    selection, calls = cmc("y ~ a + b + f", data, **OPTIONS), []
    imputer = type(selection._design.imputer)
    impute_rows = imputer.impute_rows
    monkeypatch.setattr(imputer, "impute_rows", lambda *a: calls.append(a[1]) or impute_rows(*a))
    assert not selection.bootstrap(3, seed=1, n_jobs=1).trouble.failed.any()
    assert len({tuple(rows) for rows in calls if len(set(rows)) < 150}) == 3


def test_holdout_parts_are_imputed_separately(data):
    def select_model(frame):
        return cmc("y ~ a + b + f", frame, holdout=0.4, keep=["a"], **OPTIONS)

    first = select_model(data)
    is_held_out = data.index.isin(first.model.fitted.index)
    second = select_model(data.assign(y=data.y.mask(is_held_out, -data.y)))
    np.testing.assert_allclose(first.ml_set.lr, second.ml_set.lr)
    third = select_model(data.assign(y=data.y.where(is_held_out, -data.y)))
    np.testing.assert_allclose(first.select(size=4).coef, third.select(size=4).coef)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a + unused", OPTIONS, "unused is missing in all 150 rows"),
        ("y ~ .", OPTIONS, "unused is missing in all 150 rows"),
        ("y ~ a + is.na(a)", OPTIONS, r"is.na\(a\) depends on whether a is missing"),
        ("y ~ a + b + total", OPTIONS, "total cannot be imputed.*collinear"),
        ("y ~ a", OPTIONS | {"m": 1}, "m must be an integer, 2 or more"),
        ("y ~ a", OPTIONS | {"seed": -1}, "seed must be"),
        ("y ~ a", {"seed": 1}, "seed= applies only with na_action='impute'"),
    ],
)
def test_invalid_call_names_the_cause(data, formula, options, message):
    with pytest.raises(CmcError, match=message):
        lm(formula, data.assign(total=data.a + data.b), **options)


def test_incomplete_cell_of_a_frequency_table_raises():
    table = {"y": [0, 1] * 3, "x": ["a", "a", "b", "b", None, None], "n": [30, 9, 8, 40, 20, 25]}
    with pytest.raises(CmcError, match="counts 25 of the 132 cases"):
        glm("y ~ x", table, "binomial", weights="n", **OPTIONS)


def test_heavy_loss_of_rows_offers_imputation(data):
    data = data.assign(c=data.c.where(data.index < 60))
    with pytest.raises(CmcError, match="na_action='impute'"):
        cmc("y ~ a + b + c", data)
    assert cmc("y ~ a + b + c", data, **OPTIONS).nobs == 150


def test_summary_counts_the_rows_that_the_chosen_model_could_use(data):
    data = data.assign(noise=pd.Series(np.sin(data.index)).where(data.index >= 20))
    selection = cmc("y ~ a + noise", data, criteria="bic")
    assert selection.model.terms == ("a",)
    assert f"could use {data.a[:20].count()} more rows" in str(selection.summary())
    assert "could use" not in str(cmc("y ~ a + b", data, keep=["a"]).summary())


def test_reported_seed_reproduces_imputations_and_holdout(data):
    options = {"na_action": "impute", "m": 2, "holdout": 0.5}
    first = cmc("y ~ a + b", data, **options)
    [seed] = set(re.findall(r"seed=(\d+)", str(first.summary())))
    second = cmc("y ~ a + b", data, seed=int(seed), **options)
    pd.testing.assert_series_equal(first.select(size=2).coef, second.select(size=2).coef)
