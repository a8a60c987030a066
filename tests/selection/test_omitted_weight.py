"""The weight that an average with `n` or `delta` omits, against enumeration."""

import numpy as np
import pandas as pd
import pytest
from oracle.enumeration import compute_least_squares_weights, list_subsets
from oracle.refits import refit_subsets
from oracle.wald import compute_wald_statistic
from scipy import special

from cmcformula import cmc, glm
from cmcformula.selection import model_weights

TRUNCATIONS = [{"delta": 4}, {"delta": 0}, {"n": 3}, {"n": 5, "delta": 2}]


def build_data(term_count):
    rng = np.random.default_rng(term_count)
    x = rng.normal(size=(80, term_count))
    y = x[:, 0] + 0.4 * x[:, 1] + rng.normal(size=80)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def compute_aic_weights(data):
    """Return the AIC weight of every least-squares model, in decreasing order."""
    x, y = data.drop(columns="y").to_numpy(), data["y"].to_numpy()
    return np.sort(compute_least_squares_weights(x, y, penalty=2)[1])[::-1]


@pytest.mark.parametrize("term_count", [6, 11])
def test_omitted_weight_is_exact_for_few_models(term_count):
    data = build_data(term_count)
    selection, weights = cmc("y ~ .", data), compute_aic_weights(data)
    for truncation in TRUNCATIONS:
        average = selection.average("aic", **truncation, time_limit=None)
        expected = weights[len(average.models) :].sum()
        assert average.left_out == pytest.approx(expected, abs=1e-6)
        assert f"at most {np.ceil(expected * 1e4) / 100:g}%" in average.coverage


def test_omitted_weight_is_exact_for_glm():
    data = build_data(4).assign(y=lambda frame: frame["y"] > 0)
    selection = cmc("y ~ .", data, "binomial")
    fits = refit_subsets(glm, "y ~ 1", data.columns.drop("y"), data, family="binomial")
    weights = special.softmax(-np.sort([fit.aic for fit in fits.values()]) / 2)
    average = selection.average("aic", delta=2, time_limit=None)
    assert average.left_out == pytest.approx(weights[len(average.models) :].sum(), abs=1e-5)


def test_partial_enumeration_gives_upper_bound(monkeypatch):
    monkeypatch.setattr(model_weights, "_MAX_LEAST_SQUARES_MODELS", 128)
    data = build_data(9)
    selection, weights = cmc("y ~ .", data), compute_aic_weights(data)
    for truncation in TRUNCATIONS:
        average = selection.average("aic", **truncation, time_limit=None)
        expected = weights[len(average.models) :].sum()
        assert expected - 1e-9 <= average.left_out < expected + 0.05


def test_omitted_weight_with_robust_errors_is_upper_bound(monkeypatch):
    monkeypatch.setattr(model_weights, "_MIN_MODELS", 8)
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 7))
    y = 0.15 * x[:, :4].sum(axis=1) + rng.normal(size=300)
    selection = cmc("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y), robust=True)
    # HC1, and the factor (G - df) / (G - 1) of the scaled Wald statistic.
    x = np.c_[np.ones(300), x]
    bread = np.linalg.pinv(x)
    coef = bread @ y
    covariance = (bread * (y - x @ coef) ** 2) @ bread.T * 300 / 292
    scores = [
        compute_wald_statistic(coef, covariance, np.eye(8)[list(dropped)]) * 292 / 299
        - 2 * len(dropped)
        for dropped in list_subsets(range(1, 8))
    ]
    weights = special.softmax(-np.sort(scores) / 2)
    average = selection.average("aic", time_limit=None)
    assert 0 < weights[len(average.models) :].sum() <= average.left_out < 0.01
