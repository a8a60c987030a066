"""The estimators match `cmc` and conform to the scikit-learn API."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import is_regressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import cmcformula
from cmcformula import CMC, CmcError, CmcWarning, cmc
from cmcformula.sklearn import CMCClassifier, CMCRegressor

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "weights are R's: n counts rows, not weight"
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    X = pd.DataFrame(rng.normal(size=(120, 3)), np.arange(120) // 2, ["y", "body mass", "noise"])
    X["g"] = rng.choice(["a", "b", "c"], 120, p=[0.2, 0.6, 0.2])
    return X, (X.y + X["body mass"] + 2 * (X.g == "a")).to_numpy() + rng.normal(size=120)


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@parametrize_with_checks(
    [CMCRegressor(time_limit=1), CMCClassifier(time_limit=1)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES if is_regressor(estimator) else {},
    xfail_strict=True,
)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def test_regressor_matches_cmc_on_frames_with_strings(data):
    X, y = data
    original, weights = X.copy(), np.arange(120) % 3
    expected = cmc("out ~ .", X.assign(out=y), weights=weights).model
    for table in (X, pl.from_pandas(X)):
        model = cmcformula.sklearn.CMCRegressor().fit(table, pd.Series(y), weights)
        assert model.terms_ == expected.terms == ("y", "`body mass`", "g")
        assert list(model.feature_names_in_[model.support_]) == ["y", "body mass", "g"]
        assert_allclose(model.predict(table), expected.predict(X))
    assert X.equals(original)


def test_formula_family_and_constraints_are_passed_to_cmc(data):
    X, y = data
    options = {"keep": ["x2"], "max_terms": 1, "link": "log"}
    array = X.drop(columns="g").to_numpy()
    model = CMCRegressor("~ . + x0:x1", family="Gamma", criterion="bic", **options)
    frame = pd.DataFrame(array).add_prefix("x").assign(y=np.exp(y / 3))
    expected = cmc("y ~ . + x0:x1", frame, "Gamma", **options).select("bic")
    assert_allclose(model.fit(array, frame.y).predict(array), expected.fitted)
    with pytest.raises(CmcError, match="only the right side"):
        CMCRegressor("log(out) ~ noise").fit(X, y)


def test_cross_val_score_agrees_with_cross_validate(data):
    X, y = data
    folds = np.arange(120) % 4
    expected = cmc("out ~ .", X.assign(out=y), criteria="cmc").cross_validate(folds).scores.deviance
    scoring = {"cv": PredefinedSplit(folds), "scoring": "neg_mean_squared_error"}
    assert_allclose(-cross_val_score(CMCRegressor(), X, y, **scoring).mean(), expected)


def test_classifier_preserves_labels_in_pipeline_and_grid_search(data):
    X, y = data
    labels = np.where(y > 0, "Yes", "no")  # numpy and R sort these differently
    grid = {"criterion": ["bic", CMC(0.9)], "link": ["logit", "probit"]}
    search = GridSearchCV(CMCClassifier(), grid, scoring="roc_auc", cv=2).fit(X, labels)
    assert search.best_score_ > 0.8 and (search.predict(X) == labels).mean() > 0.75
    expected = cmc("out ~ .", X.assign(out=labels == "no"), "binomial").model.fitted
    assert_allclose(CMCClassifier().fit(X, labels).predict_proba(X)[:, 1], expected)
    numeric = X.drop(columns="g").to_numpy(copy=True)
    numeric[::9, 2] = np.nan
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), CMCClassifier())
    assert pipeline.fit(numeric, labels)[-1].terms_ == ("x0", "x1")


def test_missing_values_and_unseen_levels_raise_unless_configured(data):
    X, y = data
    with_missing, newdata = X.assign(y=X.y.mask(X.index == 0)), X.head(2).assign(g=["new", "b"])
    model = CMCRegressor().fit(X, y)
    for call, message in (
        (lambda: CMCRegressor().fit(with_missing, y), "na_action='omit'"),
        (lambda: model.predict(with_missing), "NaN.* 2 rows"),
        (lambda: model.predict(newdata), "unseen='commonest'"),
        (lambda: CMCClassifier(family="poisson").fit(X, y > 0), "no probabilities|response"),
    ):
        with pytest.raises(CmcError, match=message):
            call()
    assert (
        np.isnan(CMCRegressor(na_action="omit").fit(with_missing, y).predict(with_missing)).sum()
        == 2
    )
    imputing_model = CMCRegressor(unseen="commonest").fit(X, y)
    assert_allclose(imputing_model.predict(newdata), model.predict(newdata.assign(g="b")))


def test_ebic_fallback_applies_only_to_default_criterion():
    X = np.random.default_rng(0).normal(size=(12, 14))
    y = 5 * X[:, 3] + np.resize([0.1, -0.1], 12)
    with pytest.warns(CmcWarning, match="EBIC chose"):
        assert "x3" in CMCRegressor().fit(X, y).terms_
    with pytest.raises(CmcError, match="selects no model"):
        CMCRegressor(criterion="cmc").fit(X, y)


def test_unseen_numeric_level_maps_to_most_frequent_level(data):
    X, y = data[0].assign(code=data[0].g.map({"a": 1, "b": 2, "c": 3})), data[1]
    model = CMCRegressor("~ factor(code)", unseen="commonest").fit(X, y)
    assert_allclose(model.predict(X.assign(code=9)), y[X.code == 2].mean())


def test_weights_in_options_raise_error_naming_sample_weight(data):
    with pytest.raises(CmcError, match="sample_weight="):
        CMCRegressor(options={"weights": "noise"}).fit(*data)
