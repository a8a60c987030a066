"""Selection over imputations, against a brute force that shares no code with the package."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.wald import fit_cox, fit_glm
from scipy import special
from simulations.pooled_selection import simulate_rates
from support.imputations import make_every_class_frames

from cmcformula import CMC, CmcError, cmc, glm
from cmcformula.inference.pooling import RubinPool

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.errors.DispersionWarning")

TERMS = ("a", "b", "c", "f")
COLUMNS = {"a": [1], "b": [2], "c": [3], "f": [4, 5]}


@pytest.fixture(scope="module")
def frames():
    return make_every_class_frames()


def build_matrix(frame):
    dummies = pd.get_dummies(frame["f"], drop_first=True)
    return np.column_stack([np.ones(len(frame)), frame[["a", "b", "c"]], dummies])


def fit_frame(frame, family, response, is_clustered):
    """Return the slopes and their covariance."""
    x = build_matrix(frame)
    if family == "cox":
        coef, bread, scores = fit_cox(
            x[:, 1:], frame["time"].to_numpy(), frame["event"].to_numpy() > 0
        )
    else:
        coef, bread, scores = fit_glm(x, frame[response].to_numpy(), np.ones(len(x)), family)
    if is_clustered:
        sums = pd.DataFrame(scores).groupby(frame["group"]).sum().to_numpy()
        bread = bread @ sums.T @ sums @ bread * 30 / 29
    elif family == "gaussian":
        bread = bread * np.sum((frame[response] - x @ coef) ** 2) / (len(x) - 6)
    return coef[-5:], bread[-5:, -5:]


def enumerate_statistics(coef, cov, term_indices, keep=()):
    """Return the Wald statistic of every subset of TERMS that contains `keep`."""
    statistics = {}
    for terms in (s for size in range(5) for s in combinations(TERMS, size) if {*keep} <= {*s}):
        dropped = [i for term in TERMS if term not in terms for i in term_indices[term]]
        statistics[terms] = coef[dropped] @ np.linalg.solve(
            cov[np.ix_(dropped, dropped)], coef[dropped]
        )
    return statistics


def assert_matches_brute_force(selection, statistics):
    for size, row in selection.ml_set.iterrows():
        models = {t: w for t, w in statistics.items() if len(t) + ("f" in t) == size}
        assert row["terms"] == min(models, key=models.get)
        assert row["lr"] == pytest.approx(min(models.values()), rel=1e-6, abs=1e-9)
        assert row["proven"]


@pytest.mark.parametrize(
    ("family", "response", "options"),
    [
        ("gaussian", "y", {}),
        ("binomial", "event", {"keep": ["c"]}),
        ("poisson", "count", {"cluster": "group"}),
        ("cox", "Surv(time, event)", {}),
    ],
)
def test_selection_matches_brute_force(frames, family, response, options):
    is_clustered = "cluster" in options
    coefs, covs = zip(*(fit_frame(f, family, response, is_clustered) for f in frames), strict=True)
    total = np.mean(covs, axis=0) + (1 + 1 / 4) * np.cov(np.transpose(coefs))
    indices = {term: np.subtract(columns, 1) for term, columns in COLUMNS.items()}
    statistics = enumerate_statistics(np.mean(coefs, 0), total, indices, options.get("keep", ()))
    selection = cmc(f"{response} ~ a + b + c + f", frames, family, **options)
    df, cutoff = selection.df, special.chdtri(selection.df, 0.5)
    n = 30 if is_clustered else frames[0]["event"].sum() if family == "cox" else 150
    if is_clustered:
        statistics = {terms: w * (30 - df) / 29 for terms, w in statistics.items()}
        cutoff = df * special.fdtri(df, 30 - df, 0.5)
    assert_matches_brute_force(selection, statistics)
    ml_set = selection.ml_set
    assert selection.model.terms == ml_set["terms"][ml_set["lr"] <= cutoff].iloc[0]
    scores = pd.Series([w + np.log(n) * (len(t) + ("f" in t)) for t, w in statistics.items()])
    assert_allclose(selection.top(5, "bic")["delta"], scores.nsmallest(5) - scores.min(), atol=1e-4)
    refit = glm(selection.model.formula, frames, family, cluster=options.get("cluster"))
    pd.testing.assert_frame_equal(selection.model.tidy(), refit.tidy())
    assert ml_set["deviance"][refit.size] == pytest.approx(refit.deviance)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("grade ~ a + b + c + f", {"family": "ordinal"}),
        ("grade ~ a + b + c + f", {"family": "multinomial"}),
        ("count ~ a + b + c + f", {"family": "negative_binomial"}),
        ("event ~ a + b + c + f + strata(group)", {"family": "clogit"}),
        ("y ~ a + b + c + f + (1 | group)", {}),
        ("I(y * 1e12) ~ a + b + c + f", {}),
        ("I(y / 1e12) ~ a + b + c + f", {}),
    ],
)
def test_selection_uses_the_pooled_full_model(frames, formula, options):
    selection, full = cmc(formula, frames, **options), glm(formula, frames, **options)
    names = full.tidy()["term"].replace({"fq": "f", "fr": "f"})
    indices = {term: np.flatnonzero(names == term) for term in TERMS}
    statistics = enumerate_statistics(full.coef.to_numpy(), full.vcov.to_numpy(), indices)
    assert_matches_brute_force(selection, statistics)


@pytest.mark.parametrize(
    "options",
    [{"cluster": "group"}, {"cluster": "group + row"}, {"survey_weights": "time"}],
)
def test_identical_frames_give_the_robust_selection(frames, options):
    data = frames[0].assign(row=np.arange(150) % 25)
    actual, expected = (cmc("y ~ a + b + c + f", d, **options) for d in ([data] * 3, data))
    pd.testing.assert_frame_equal(actual.ml_set, expected.ml_set)
    pd.testing.assert_frame_equal(actual.selections, expected.selections)


def test_aliased_and_separated_kept_terms_leave_the_statistics_unchanged(frames):
    frames = [
        f.assign(rare=(f.index < 40) & (f["event"] == 1) & (f.index % 9 == 0)) for f in frames
    ]
    expected = cmc("event ~ a + b + c", frames, "binomial", subset="!rare").ml_set["lr"]
    with pytest.warns(UserWarning) as caught:
        selection = cmc("event ~ rare + a + b + c + I(2 * a)", frames, "binomial", keep="rare")
    assert {type(w.message).__name__ for w in caught} == {"AliasingWarning", "SeparationWarning"}
    assert_allclose(selection.ml_set["lr"], expected, rtol=1e-5, atol=1e-8)
    with pytest.warns(UserWarning), pytest.raises(CmcError, match="infinite coefficients"):
        cmc("event ~ rare + a", frames, "binomial")


def test_more_columns_than_rows_raise_cmc_error(frames):
    with pytest.raises(CmcError, match="as many columns as its 5 rows"):
        cmc("y ~ a + b + c + time + count + I(a^2)", [frame.iloc[:5] for frame in frames])


@pytest.mark.parametrize(("column_count", "imputation_count"), [(3, 10), (12, 2), (25, 5)])
def test_inflation_estimates_the_mean_null_statistic(column_count, imputation_count):
    rng, statistics, estimates = np.random.default_rng(0), [], []
    deviations = np.sqrt(np.linspace(0.1, 2, column_count))
    for _ in range(300):
        coefs = rng.normal(size=(imputation_count, column_count)) * deviations
        coefs += rng.normal(size=column_count) * np.hypot(1, deviations)
        pool = RubinPool.from_estimates(coefs, [np.eye(column_count)] * imputation_count)
        total = np.eye(column_count) + (1 + 1 / imputation_count) * np.cov(coefs.T)
        statistics.append(pool.coef @ np.linalg.solve(total, pool.coef) / column_count)
        estimates.append(pool.estimate_wald_inflation())
    assert np.mean(estimates) == pytest.approx(np.mean(statistics), rel=0.12)


def test_few_imputations_hold_the_level():
    noise_rates = simulate_rates(200, 14, 2, replicate_count=30)["noise"]
    assert noise_rates["CMC"] <= 0.15 < 0.3 <= noise_rates["Uncorrected CMC"]


def test_small_sample_factor_applies_to_every_criterion_and_is_reported():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(200, 13))).add_prefix("x")
    noise = rng.normal(size=(2, 200))
    selection = cmc("y ~ .", [data.assign(y=data["x0"] + each) for each in noise])
    ml_set = selection.ml_set
    factor = ml_set["lr"][0] / (ml_set["aic"][0] - ml_set["aic"].iloc[-1] + 2 * 13)
    assert factor > 1.5
    assert_allclose(ml_set["max_alpha"][:-1], special.chdtrc(14, ml_set["lr"][:-1] / factor))
    for region in ("lr", "wald", "f"):
        expected = ml_set.index[ml_set["max_alpha"] >= 0.95][0]
        assert selection.select(CMC(0.95, region=region)).size == expected
    for text in (str(selection.summary()), selection.methods()):
        assert f"times {factor:.2f}" in " ".join(text.split())


def test_max_correlation_uses_the_imputed_values_and_not_their_mean(frames):
    signs = (1, -1, 1, -1)
    frames = [f.assign(z=f["b"] + 2 * sign * f["y"]) for f, sign in zip(frames, signs, strict=True)]
    assert ("b", "z") in set(cmc("count ~ b + z", frames, max_correlation=0.9).models())


def test_average_weights_pooled_fits(frames):
    selection = cmc("Surv(time, event) ~ a + b + I(f == 'q')", frames)
    average, new = selection.average("aic", n=4), frames[0].head(3)
    weights = average.models["weight"]
    fits = [selection.select(terms=terms) for terms in average.models["terms"]]
    coefs = pd.DataFrame([fit.coef for fit in fits], columns=average.coef.index).fillna(0)
    assert_allclose(average.coef, weights @ coefs.to_numpy(), atol=1e-8)
    for options in ({"type": "lp"}, {"type": "survival", "times": [0.5]}):
        expected = sum(
            w * fit.predict(new, **options) for w, fit in zip(weights, fits, strict=True)
        )
        assert_allclose(average.predict(new, **options), expected, atol=1e-8)
    best = selection.average("aic", n=1)
    assert_allclose(best.predict(se_fit=True), fits[0].predict(se_fit=True), atol=1e-8)


def test_holdout_splits_every_frame_alike(frames):
    selection = cmc("y ~ a + b + f", frames, holdout=0.4, seed=1)
    fit = selection.select(size=4)
    held_out = fit.fitted.index
    expected = glm("y ~ a + b + f", [frame.loc[held_out] for frame in frames])
    pd.testing.assert_frame_equal(fit.tidy(), expected.tidy())
    expected = cmc("y ~ a + b + f", [frame.drop(held_out) for frame in frames])
    assert_allclose(selection.ml_set["lr"], expected.ml_set["lr"], atol=1e-9)


def test_resample_takes_the_same_rows_from_each_frame(frames):
    rows = np.random.default_rng(0).integers(150, size=150)
    formula, frames = (
        "y ~ a + b + f",
        [f.assign(y=f["y"] + i * (f.index < 9)) for i, f in enumerate(frames)],
    )
    selection = cmc(formula, frames)
    resample = selection._selector.take_rows(rows)
    resample.run_search(replace(selection._options, time_limit=None))
    expected = cmc(formula, [frame.iloc[rows] for frame in frames])
    assert_allclose(resample.ml_set.lr, expected.ml_set["lr"], atol=1e-9)
    assert not selection.bootstrap(3, seed=1).trouble.any(axis=None)


def test_cross_validation_scores_every_frame_and_no_imputed_response(frames):
    frames = [f.assign(y=f["y"] + i * (f.index >= 140)) for i, f in enumerate(frames)]
    result = cmc("y ~ a + b + f", frames).cross_validate("half", criteria="aic")
    for half, row in result.folds.iterrows():
        fit = cmc("y ~ a + b + f", frames, subset=f"half != {half}").select("aic")
        tests = [frame[frame["half"] == half].loc[:139] for frame in frames]
        predictions = [fit.predict(test) for test in tests]
        squares = [np.sum((t["y"] - p) ** 2) for t, p in zip(tests, predictions, strict=True)]
        assert (row["terms"], row["n"]) == (fit.terms, 70)
        assert row["deviance"] == pytest.approx(np.mean(squares))
        assert_allclose(result.predictions["AIC"][tests[0].index], np.mean(predictions, axis=0))
    assert result.trouble["unscored"].sum() == 10


def test_average_fits_fewer_negligible_models_with_more_imputations():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(80, 11))).add_prefix("x")
    data["y"] = data.sum(axis=1) + rng.normal(size=80)
    imputed = [data.assign(x0=data["x0"] + rng.normal(size=80) / 10) for _ in range(32)]
    average = cmc("y ~ .", imputed).average()
    assert len(average.models) == 1024 // 32 and average.left_out < 1e-6
