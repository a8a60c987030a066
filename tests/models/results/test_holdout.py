"""Selection on the training partition and inference on the holdout partition."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support.selections import build_regression_data

from cmcformula import CmcError, cmc, glm

ignore_cmc_warnings = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@pytest.fixture
def data():
    return build_regression_data()


def test_holdout_selects_on_training_rows_and_fits_on_held_out_rows(data):
    sel = cmc("y ~ .", data, holdout=0.25, seed=4)
    held_out = sel.model.fitted.index
    assert (sel.nobs, len(held_out)) == (60, 20)
    pd.testing.assert_frame_equal(sel.ml_set, cmc("y ~ .", data.drop(held_out)).ml_set)
    for fit in (sel.model, sel.select("aic"), sel.select(size=3)):
        pd.testing.assert_frame_equal(fit.tidy(), glm(fit.formula, data.loc[held_out]).tidy())
    assert cmc("y ~ .", data, holdout=0.25, seed=4).model.fitted.index.equals(held_out)
    text = str(sel.summary())
    assert "20 observations held out" in text and "do not account" not in text
    with pytest.raises(CmcError, match="each part requires"):
        cmc("y ~ .", data, holdout=0.001)


def test_factor_levels_are_determined_per_partition(data):
    held_out = cmc("y ~ a", data, holdout=0.5, seed=1).model.fitted.index
    partitions = {"held out": held_out, "that select": data.index.difference(held_out)}
    for name, other in zip(partitions, reversed(partitions), strict=True):
        # Only the other partition contains the baseline level.
        rare = data.assign(g=data.g.mask(data.index.isin(partitions[other][:3]), "first"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sel = cmc("y ~ a + g", rare, keep=["a", "g"], holdout=0.5, seed=1)
            fit = sel.model if name == "held out" else sel.full
        assert len(caught) == (name == "held out")
        pd.testing.assert_frame_equal(
            fit.tidy(), glm(fit.formula, rare.loc[partitions[name]]).tidy()
        )
        pd.testing.assert_series_equal(sel.average().coef, sel.full.coef)
        text = " ".join(str(sel.summary()).split())
        assert f"absent from the rows {name}" in text
        assert "g lacks 'first' (its baseline is 'p')" in text


@pytest.fixture
def split_indices(data):
    """The row labels of the training and holdout partitions for holdout=0.5 and seed=1."""
    held_out = cmc("y ~ a", data, holdout=0.5, seed=1).model.fitted.index
    return data.index.difference(held_out), held_out


@ignore_cmc_warnings
@pytest.mark.parametrize("partition", [0, 1])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    ("rhs", "reduced_rhs"), [("a + h", "a"), ("h * a * g", "a * g"), ("g + h:g + h:a", "g + a")]
)
def test_single_level_factor_in_partition_has_no_coefficients(
    data, split_indices, partition, ordered, rhs, reduced_rhs
):
    data["h"] = pd.Categorical(["w"] * 80, ["u", "v", "w"], ordered)
    data.loc[split_indices[1 - partition][:20], "h"] = ["u", "v"] * 10
    terms = glm(f"y ~ {rhs}", data).terms
    sel = cmc(f"y ~ {rhs}", data, keep=terms, holdout=0.5, seed=1)
    fit, expected = (
        (sel.full, sel.model)[partition],
        glm(f"y ~ {reduced_rhs}", data.loc[split_indices[partition]]),
    )
    assert fit.coef.to_numpy() == pytest.approx(expected.coef.to_numpy())
    assert fit.anova()["Resid. Dev"].iloc[-1] == pytest.approx(expected.deviance)
    assert "results are for 'w' alone" in " ".join(str(sel.summary()).split())
    with pytest.raises(CmcError, match="new levels"):
        fit.predict(data)


def test_single_level_factor_in_training_rows_is_not_selected(data, split_indices):
    data["h"] = np.where(data.index.isin(split_indices[1][:3]), "u", "v")
    sel = cmc("y ~ h * a + h * g + b", data, holdout=0.5, seed=1)
    expected = cmc("y ~ a + g + b", data.loc[split_indices[0]])
    assert list(sel.ml_set["terms"]) == list(expected.ml_set["terms"])
    assert list(sel.ml_set["lr"]) == pytest.approx(list(expected.ml_set["lr"]))


@ignore_cmc_warnings
def test_missing_level_preserves_labels_and_drops_incompatible_contrasts(data, split_indices):
    data.loc[split_indices[1][:3], "g"] = "first"
    matrix = np.tri(data.g.nunique())[:, 1:]
    for contrast, expected_contrasts in (("contr.sum", {"g": "contr.sum"}), (matrix, None)):
        formula = "y ~ a:g + g + a"
        sel = cmc(formula, data, keep="a:g", contrasts={"g": contrast}, holdout=0.5, seed=1)
        expected = glm(formula, data.loc[split_indices[0]], contrasts=expected_contrasts)
        assert sel.full.terms == sel.model.terms == expected.terms == ("g", "a", "a:g")
        pd.testing.assert_frame_equal(sel.full.tidy(), expected.tidy())
        assert ("default contrasts" in " ".join(str(sel.summary()).split())) == (
            expected_contrasts is None
        )


def test_holdout_intervals_have_nominal_coverage_unlike_naive_intervals():
    rng = np.random.default_rng(3)
    covered = {None: [], 0.5: []}
    for seed in range(200):
        data = pd.DataFrame(rng.normal(size=(40, 7)), columns=list("yabcdef"))
        for holdout, outcomes in covered.items():
            sel = cmc("y ~ .", data, holdout=holdout, seed=seed, max_size=1, criteria=[])
            outcomes.append(sel.select(size=1).tidy()["p_value"].iloc[1] > 0.2)
    # Allow 3 standard errors around the nominal 80%. Naive coverage for the best of six null terms
    # is 26%.
    assert np.mean(covered[0.5]) == pytest.approx(0.8, abs=0.085)
    assert np.mean(covered[None]) < 0.4
