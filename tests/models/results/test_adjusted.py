"""Adjusted intervals for every class of model and criterion, and on hard data."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from simulations.interval_coverage import simulate_class, summarise_records
from support.every_class import build_every_class_data

from cmcformula import CMC, RIC, CmcError, Estimate, Likelihood, Penalty, cmc
from cmcformula.likelihoods.glm.absorption import solver
from cmcformula.selection import rivals

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

RESULTS = ["p_value", "conf_low", "conf_high"]
RIGHT = "a + b + c + f"
# name: the formula up to the candidate terms, and other arguments
CLASSES = {
    "gaussian": ("y ~", {}),
    "no intercept": ("y ~ 0 +", {}),
    "probit": ("event ~", {"family": "binomial(link='probit')"}),
    "quasi": ("count ~", {"family": "quasipoisson"}),
    "negative binomial": ("count ~", {"family": "negative_binomial"}),
    "Gamma": ("time ~", {"family": "Gamma(link='log')"}),
    "cox": ("Surv(time, event) ~ strata(half) +", {}),
    "clogit": ("event ~ strata(group) +", {"family": "clogit"}),
    "ordinal": ("grade ~", {"family": "ordinal"}),
    "multinomial": ("grade ~", {"family": "multinomial"}),
    "lmer": ("y ~ (1 | group) +", {}),
    "clustered": ("count ~", {"family": "poisson", "cluster": "group"}),
    "clustered ordinal": ("grade ~", {"family": "ordinal", "cluster": "group"}),
    "robust multinomial": ("grade ~", {"family": "multinomial", "robust": True}),
    "survey": ("y ~", {"survey_weights": "half + 1"}),
}


@pytest.fixture(scope="module")
def data():
    return build_every_class_data()


def run_selection(name, data, right=RIGHT, **options):
    left, arguments = CLASSES[name]
    return cmc(f"{left} {right}", data, criteria=["aic"], **arguments, **options)


def assert_limits_close(actual, expected, tolerance):
    """Compare two tables' limits, to within `tolerance` standard errors."""
    for limit in ("conf_low", "conf_high"):
        differences = (actual[limit].to_numpy() - expected[limit]) / expected["std_error"]
        assert_allclose(differences, 0, atol=tolerance)


@pytest.mark.parametrize("name", CLASSES)
def test_results_agree_with_each_other_and_with_any_contrasts(name, data):
    selection = run_selection(name, data, keep=["f"])
    table, fit, tests = selection.tidy(), selection.model, selection.test_terms()
    assert_frame_equal(table.iloc[:, :-3], fit.tidy().iloc[:, :-2])
    assert list(table.columns[-3:]) == RESULTS and np.isfinite(table[RESULTS]).all(axis=None)
    assert_allclose(selection.confint(), table[RESULTS[1:]])
    index = table["p_value"].where(table["p_value"] < 0.9).idxmax()
    limits = selection.confint(level=1 - table["p_value"][index]).iloc[index]
    assert limits.abs().min() < 1e-5 * table["std_error"][index]
    assert tuple(tests.index) == fit.terms and tests["df"].sum() == fit.rank - sum(
        table["term"].str.contains(r"Intercept|\|")
    )
    recoded = run_selection(name, data, keep=["f"], contrasts={"f": "contr.sum"})
    assert_frame_equal(recoded.test_terms(), tests, rtol=2e-3)
    assert "account for the selection" in str(selection.summary())


@pytest.mark.parametrize("name", ["gaussian", "ordinal", "clustered ordinal"])
def test_contrast_equals_coefficient_in_another_coding(name, data):
    adjusted = run_selection(name, data, keep=["f"])._get_adjusted(None)
    expected = run_selection(name, data, keep=["f"], contrasts={"f": "contr.sum"}).tidy()
    names = pd.Index(adjusted.model.layout.names)
    # Under sum contrasts, the intercept is the mean of the levels' intercepts.
    constant, sign = ("(Intercept)", 1) if name == "gaussian" else ("lo|mid", -1)
    contrast = (names == constant) + sign * names.isin(["fq", "fr"]) / 3
    actual = adjusted.compute_contrasts(contrast[None])
    assert_limits_close(actual, expected[expected["term"] == constant], 2e-3)


@pytest.mark.parametrize("name", ["probit", "cox", "clogit", "ordinal", "multinomial", "lmer"])
def test_quadratic_approximates_refitted_losses(name, data, monkeypatch):
    def compute_margins():
        selection = run_selection(name, data.assign(c=data.c - 2 * data.b), keep=["a"])
        return selection._get_adjusted(None)._approximation[1]._margin

    monkeypatch.setattr(rivals.Rivals, "_choose_refits", lambda _, models: np.arange(len(models)))
    expected = compute_margins()
    monkeypatch.setattr(rivals.Rivals, "_choose_refits", lambda _, models: [])
    assert len(expected) > 0
    assert_allclose(compute_margins(), expected, rtol=0.4, atol=0.1)


class UserPoisson(Likelihood):
    name = "user poisson"

    def fit(self, x, start=None):
        result = sm.Poisson(self.obs.y, x).fit(disp=0)
        return Estimate(coef=result.params, loglik=result.llf)

    def covariance(self, x, estimate):
        return np.linalg.inv(x.T * np.exp(x @ estimate.coef) @ x)


def test_user_defined_class_approximates_built_in_class(data):
    actual, expected = (
        cmc("count ~ a + b + c", data, f).tidy() for f in (UserPoisson(), "poisson")
    )
    assert_limits_close(actual, expected, 0.1)


def test_identical_imputations_approximate_wald_selection(data):
    actual = cmc(f"y ~ {RIGHT}", [data, data.assign(c=data.c + 1e-9 * data.a)], criteria=["aic"])
    assert_limits_close(actual.tidy(), cmc(f"y ~ {RIGHT}", data).tidy("cp"), 0.05)


def test_frequency_weights_equal_repeated_rows(data):
    counts = np.arange(len(data)) % 3
    actual = cmc(f"event ~ {RIGHT}", data, "binomial", weights=counts).tidy("aic")
    expected = cmc(f"event ~ {RIGHT}", data.loc[data.index.repeat(counts)], "binomial").tidy("aic")
    assert_frame_equal(actual, expected, rtol=1e-3)


def test_every_criterion_depends_only_on_its_thresholds(data):
    selection = cmc(f"count ~ {RIGHT} + a:f", data, "quasipoisson")
    criteria = [CMC(gamma=0.4), CMC(region="wald"), CMC(region="f"), RIC(c="theory"), "bridge"]
    for criterion in [*criteria, "aicc", "hq", "ebic", "minimax", "structural"]:
        table = selection.tidy(criterion)
        assert (table["conf_low"] < table["conf_high"]).all() and table["p_value"].le(1).all()
    assert_frame_equal(selection.tidy(Penalty(lambda k: 2 * k)), selection.tidy("aic"))
    least_squares = cmc(f"y ~ {RIGHT}", data)
    cutoff = CMC().compute_cutoff(least_squares._selector.dimensions)
    same_region = CMC(gamma=np.log(cutoff) / np.log(len(data)))
    assert_frame_equal(least_squares.tidy(same_region), least_squares.tidy())


@pytest.mark.parametrize(
    ("response", "options"),
    [("y", {}), ("count", {"family": "poisson"}), ("y", {"cluster": "group"})],
)
def test_absorbed_factor_equals_dummy_columns(response, options, data, monkeypatch):
    data = data.assign(g=pd.Categorical(np.arange(len(data)) % 12))

    def compute_table():
        selection = cmc(f"{response} ~ g + {RIGHT}", data, keep=["g"], criteria=["aic"], **options)
        assert "g is kept in every model" in str(selection.summary())
        return selection.tidy()

    expected = compute_table()
    monkeypatch.setattr(solver, "MIN_ABSORBED_LEVELS", 5)
    # Robust level effects are taken to be independent of the slopes.
    rows = slice(12 if "cluster" in options else 0, None)
    assert_limits_close(
        compute_table()[rows], expected[rows], 0.1 if "cluster" in options else 0.01
    )


@pytest.mark.parametrize("name", ["probit", "quasi", "cox", "ordinal", "multinomial", "glmer"])
def test_separation_by_unchosen_term_removes_no_interval(name, data):
    left, options = CLASSES.get(name, ("event ~ (1 | group) +", {"family": "binomial"}))
    is_extreme = (data["event"] == 0) & (data["count"] == 0) & (data["grade"] == "lo")
    data = data.assign(rare=1.0 * (data.index == data["a"][is_extreme].idxmin()))
    options = options | {"criteria": ["bic"]}
    selection = cmc(f"{left} a + b + rare", data, **options)
    assert selection.full._model.estimate.unbounded and "rare" not in selection.model.terms
    assert_limits_close(selection.tidy(), cmc(f"{left} a + b", data, **options).tidy(), 0.2)


def test_complete_separation_of_full_model_removes_no_interval(data):
    data = data.assign(z=data["a"] + data["b"] + data["c"] / 4 > 0)
    selection = cmc("z ~ a + b + c", data, "binomial", max_terms=2, criteria=["aic"])
    assert selection.full.deviance < 1e-6
    assert np.isfinite(selection.tidy()[RESULTS]).all(axis=None)


def test_complete_separation_does_not_suggest_holdout(data):
    note = cmc("I(a > 0) ~ a + b", data, "binomial").tidy().attrs["note"]
    assert note.startswith("Separation leaves no adjusted interval") and "holdout" not in note


def test_only_separated_coefficient_has_no_interval(data):
    data = data.assign(event=data["event"] * (data["f"] != "r"))
    selection = run_selection("probit", data)
    table = selection.tidy().set_index("term")
    assert list(table.index[table["p_value"].isna()]) == ["fr"]
    assert "Separation leaves no adjusted interval for fr" in str(selection.summary())
    assert selection.test_terms()["p_value"].isna().to_dict()["f"]


@pytest.mark.parametrize(
    ("row_count", "response", "reason"),
    [(5, "y", "5 predictor columns for 5 observations"), (150, "I(a + b)", "fits perfectly")],
)
def test_summary_explains_unavailable_intervals(row_count, response, reason, data):
    selection = cmc(f"{response} ~ a * b * c - a:b:c - b:c", data[:row_count], criteria=["ebic"])
    table = selection.tidy()
    assert table["estimate"].notna().all() and table[RESULTS].isna().all(axis=None)
    for text in (table.attrs["note"], selection.summary()):
        assert reason in " ".join(str(text).split()) and "holdout=0.5" in str(text)
    assert reason in selection.methods()


def test_unproven_choice_ignores_rivals_that_beat_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 60)) + rng.normal(size=(200, 1))
    data = (
        pd.DataFrame(x).add_prefix("x").assign(y=x[:, :30].sum(axis=1) / 9 + rng.normal(size=200))
    )
    selection = cmc("y ~ .", data, criteria=["aic"], time_limit=0)
    assert not selection.selections["proven"].any()
    selector, size = selection._selector, selection.model.size
    # Replace the choice with a worse model, as a search that stopped earlier could.
    status = selector.search._incumbents.status[size]
    status[:] = np.roll(status, 1)
    columns = selector.space.get_columns(selector.search.units[size])
    selector.search._incumbents.loss[:] = np.inf
    selector.search._incumbents.loss[size] = selector.compute_loss(columns)
    del selector.ml_set
    table = selection.tidy()
    assert (table["conf_low"] < table["conf_high"]).all() and table["p_value"].gt(0).all()


def test_strong_effect_has_tiny_positive_p_value():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(5000, 3)), columns=list("aby"))
    selection = cmc("y ~ a + b", data.assign(y=data.y + 0.55 * data.a), criteria=["bic"])
    actual, ordinary = selection.tidy()["p_value"][1], selection.model.tidy()["p_value"][1]
    assert 1e-305 < ordinary < actual < 1e4 * ordinary < 1e-250


def test_holdout_gives_ordinary_results(data):
    selection = run_selection("probit", data, holdout=0.5, seed=1)
    expected = selection.model.tidy(exponentiate=True, conf_int=True, level=0.9)
    actual = selection.tidy(exponentiate=True, level=0.9)
    assert_frame_equal(actual, expected.drop(columns="statistic"))


def test_fit_keeps_r_numbers_and_points_to_selection(data):
    selection = run_selection("gaussian", data)
    assert "selection's tidy() and confint() do" in " ".join(str(selection.model).split())
    assert "confint" not in str(selection.select(size=1))
    assert "hybrid" in selection.methods()
    table, restored = selection.tidy(), pickle.loads(pickle.dumps(selection))
    assert_frame_equal(restored.tidy(), table)
    assert_allclose(selection.tidy(exponentiate=True)["conf_low"], np.exp(table["conf_low"]))
    assert list(selection.confint(level=0.9).columns) == ["5 %", "95 %"]
    with pytest.raises(CmcError, match="level"):
        selection.confint(level=95)


def test_seeded_simulation_covers_chosen_noise_terms():
    summary = summarise_records(simulate_class("least squares", 15))
    assert summary["unadjusted"] < 75 and summary["noise"] > 88 and summary["active"] > 93
    assert summary["strong length"] < 1.3
