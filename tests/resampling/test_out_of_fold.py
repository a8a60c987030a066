"""Compare out-of-fold predictions with training-fold selections, and scores with scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from cmcformula import CMC, CmcError, cmc

CRITERIA = {"CMC(alpha=0.5)": "cmc", "AIC": "aic"}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(8)
    frame = pd.DataFrame(rng.normal(size=(150, 3)), range(300, 150, -1), ["a", "b", "c"])
    frame["g"], frame["w"] = rng.choice(list("uvw"), 150), rng.integers(1, 5, 150)
    probability = 1 / (1 + np.exp(-frame.a - 0.3 * frame.b))
    frame["hits"], frame["event"] = (
        rng.binomial(frame.w, probability),
        rng.random(150) < probability,
    )
    return frame.assign(fold=np.arange(150) % 3)


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("event", "binomial", {}),
        ("cbind(hits, w - hits)", "binomial", {}),
        ("hits", "poisson", {"offset": "log(w)"}),
        ("hits", "gaussian", {"weights": "w"}),
        ("hits", "gaussian", {"robust": True}),
    ],
)
def test_predictions_match_selection_on_training_folds(data, response, family, options):
    def run_selection(rows):
        return cmc(
            f"{response} ~ a * g + b + c", rows, family, criteria=CRITERIA.values(), **options
        )

    actual = run_selection(data).cross_validate("fold").predictions
    assert actual.index.equals(data.index) and list(actual) == list(CRITERIA)
    for fold, rows in data.groupby("fold"):
        selection = run_selection(data[data.fold != fold])
        for label, name in CRITERIA.items():
            expected = selection.select(name).predict(rows, "response")
            assert_allclose(actual.loc[rows.index, label], expected, rtol=1e-5)


def test_auc_and_brier_count_each_trial(data):
    validation = cmc("cbind(hits, w - hits) ~ g + I(a > 0)", data, "binomial").cross_validate(
        "fold"
    )
    y, trials = np.repeat([1, 0], 150), np.r_[data.hits, data.w - data.hits]
    for label, p in validation.predictions.items():
        options = {"y_true": y, "sample_weight": trials}
        auc = metrics.roc_auc_score(y_score=np.tile(p, 2), **options)
        brier = metrics.brier_score_loss(y_proba=np.tile(p, 2), **options)
        assert_allclose(validation.scores.loc[label, ["auc", "brier"]], [auc, brier])
    assert "AUC" in str(validation) and "rmse" not in validation.scores


def test_rmse_excludes_rows_without_weight_or_prediction(data):
    data = data.assign(g=data.g.mask(data.index == 200, "rare"), w=data.w * (data.index != 201))
    selection = cmc("hits ~ a + b + g", data, weights="w", keep=["g"], criteria="bic")
    validation = selection.cross_validate("fold")
    p = validation.predictions["BIC"]
    assert 201 not in p.index and list(p.index[p.isna()]) == [200]
    rows = data.loc[p.dropna().index]
    expected = metrics.root_mean_squared_error(rows.hits, p.dropna(), sample_weight=rows.w)
    assert validation.scores.rmse["BIC"] == pytest.approx(expected)
    [calibration_bin] = validation.calibration(bins=1).itertuples()
    assert (calibration_bin.n, calibration_bin.observed) == (
        148,
        pytest.approx(np.average(rows.hits, weights=rows.w)),
    )


def test_calibration_bins_by_prediction_quantile(data):
    selection = cmc("event ~ a + b + c", data, "binomial")
    validation = pickle.loads(pickle.dumps(selection.cross_validate("fold")))
    p, table = validation.predictions["BIC"], validation.calibration("bic", bins=5)
    groups = pd.DataFrame({"p": p, "y": data.event}).groupby(pd.qcut(p, 5))
    assert_allclose(table[["predicted", "observed"]], groups.mean())
    limits = proportion_confint(groups.y.sum(), groups.size(), method="wilson")
    assert_allclose(table[["conf_low", "conf_high"]].T, limits)
    ax = validation.plot("calibration", criterion="BIC", bins=5, ax=Figure())
    assert_allclose(ax.lines[0].get_xydata(), groups.mean())
    assert "CMC(alpha=0.1)" in validation.plot(
        "calibration", criterion=CMC(0.1), ax=Figure()
    ).get_title("left")
    with pytest.raises(CmcError, match="was not cross-validated"):
        validation.calibration(CMC(0.3))


def test_undefined_criterion_has_nan_scores():
    rng = np.random.default_rng(0)
    wide = (
        pd.DataFrame(rng.normal(size=(12, 10)))
        .add_prefix("x")
        .assign(y=lambda d: d.x0 + rng.normal(size=12))
    )
    validation = cmc("y ~ .", wide, criteria=["cmc", "ebic"]).cross_validate(3, seed=0)
    assert validation.scores.rmse.isna().tolist() == [True, False]
    assert validation.predictions.isna().all().tolist() == [True, False]
    assert validation.calibration().equals(validation.calibration("ebic"))
    with pytest.raises(CmcError, match="selected no model"):
        validation.calibration("cmc")


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_categorical_predictions_have_one_column_per_level(data, family):
    def run_selection(rows):
        return cmc("pmin(hits, 2) ~ a + b + c", rows, family, criteria="aic")

    validation = run_selection(data).cross_validate("fold", criteria="aic")
    p, y = validation.predictions["AIC"], data.hits.clip(upper=2)
    held_out = data[data.fold == 1]
    expected = run_selection(data[data.fold != 1]).select("aic").predict(held_out, "probs")
    assert_allclose(p.loc[held_out.index], expected, rtol=1e-5)
    scores = [metrics.roc_auc_score(y, p, multi_class="ovr"), metrics.brier_score_loss(y, p)]
    if family == "ordinal":
        expected_index = p.to_numpy() @ np.arange(3)
        is_higher = np.greater.outer(y.to_numpy(), y.to_numpy())
        signs = np.sign(np.subtract.outer(expected_index, expected_index))
        scores[0] = (1 + signs[is_higher].mean()) / 2
    assert_allclose(validation.scores.loc["AIC", ["auc", "brier"]], scores)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("Surv(time, event) ~ a + b + strata(g)", "cox"), ("event ~ a + b + strata(g)", "clogit")],
)
def test_relative_risks_are_scored_by_concordance(data, formula, family):
    is_matched = family == "clogit"
    time = 1 if is_matched else np.random.default_rng(1).exponential(np.exp(-data.a))
    data = data.assign(time=time, g=np.arange(150) % 30 if is_matched else data.g)
    selection = cmc(formula, data, family, criteria="aic")
    validation = pickle.loads(pickle.dumps(selection.cross_validate("fold", criteria="aic")))
    risk, held_out = validation.predictions["AIC"], data[data.fold == 1]
    fit = cmc(formula, data[data.fold != 1], family).select("aic")
    if is_matched:
        eta = fit.predict(held_out, reference="zero")
        expected = np.exp(eta - eta.groupby(held_out.g).transform("mean"))
    else:
        expected = fit.predict(held_out, "risk")
    assert_allclose(risk[held_out.index], expected, rtol=1e-5)

    pairs = data.assign(risk=risk).pipe(lambda d: d[d.event].merge(d, on="g"))
    pairs = pairs[~pairs.event_y if is_matched else pairs.time_y > pairs.time_x]
    assert validation.scores.concordance["AIC"] == pytest.approx(
        np.mean(np.sign(pairs.risk_x - pairs.risk_y) + 1) / 2
    )
    # The baseline is scaled so that expected and observed event totals are equal.
    [calibration_bin] = validation.calibration(bins=1).itertuples()
    assert (
        calibration_bin.conf_low
        < calibration_bin.observed
        == pytest.approx(calibration_bin.predicted)
    )
    assert validation.plot("calibration", ax=Figure()).get_xscale() == "log"
