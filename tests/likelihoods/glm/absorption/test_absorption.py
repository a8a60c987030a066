"""Absorbing a forced factor matches dummy coding, in `glm` and in a brute force."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.checks import OracleChecker, run_selection
from oracle.refits import refit_subsets
from oracle.subsets import Problem
from scipy import special

from cmcformula import cmc, glm, load
from cmcformula.likelihoods.glm.absorption import results, solver

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
FAMILIES = ["gaussian", "binomial", "poisson", "quasipoisson", "Gamma(link='log')"]


def make_panel_data(family, seed=0, n=600, levels=45):
    """Return a panel with single-row and zero-event levels; `u` is constant within levels."""
    rng = np.random.default_rng(seed)
    g = np.r_[np.arange(levels), rng.choice(levels, n - levels, p=rng.dirichlet([0.7] * levels))]
    a, b, c = rng.normal(size=(3, n))
    eta = 0.5 * a + 0.15 * b + rng.normal(size=levels)[g] - 0.5
    y = {
        "ga": eta + rng.normal(size=n),
        "bi": 1.0 * (rng.random(n) < special.expit(eta)),
        "Ga": rng.gamma(2, np.exp(eta)),
    }.get(family[:2], 1.0 * rng.poisson(np.exp(eta)))
    columns = {"a": a, "b": b, "c": c + b, "f": rng.choice(list("pqr"), n), "u": np.cos(g)}
    return pd.DataFrame(columns).assign(g=[f"g{level:02}" for level in g], y=y)


@pytest.mark.parametrize(
    "family", ["gaussian(link='identity')", "binomial(link='logit')", "poisson(link='log')"]
)
@pytest.mark.parametrize("seed", range(4))
def test_absorbed_selection_matches_brute_force(either_engine, monkeypatch, family, seed):
    monkeypatch.setattr(solver, "MIN_ABSORBED_LEVELS", 5)
    problem = Problem(
        make_panel_data(family, seed, 90, 12), list("gabcfu"), family, True, {"keep": ["g"]}
    )
    selection, checker = run_selection(problem, keep=["g"]), OracleChecker(problem)
    assert isinstance(selection._selector.selection_loss.solver, solver.AbsorbingSolver)
    assert selection.ml_set.proven.all()
    checker.check_ml_set(selection.ml_set, finished=True)
    assert checker.result.differences == []


@pytest.mark.parametrize("family", FAMILIES)
def test_selected_model_matches_dummy_coded_glm(family, tmp_path):
    data = make_panel_data(family)
    sel = cmc("y ~ a + b + g + c + f", data, family, keep=["g"])
    assert isinstance(sel._selector.selection_loss.solver, solver.AbsorbingSolver)
    assert sel.df == 6
    fit = sel.select(terms=["a", "b", "g", "f"])
    dummy_fit = glm(fit.formula, data, family)
    is_finite = np.diag(dummy_fit.vcov) < 1e3
    assert_allclose([fit.deviance, fit.rank], [dummy_fit.deviance, dummy_fit.rank], 1e-7)
    assert_allclose(fit.coef[is_finite], dummy_fit.coef[is_finite], 1e-3, 1e-3)
    assert_allclose(np.diag(fit.vcov)[is_finite], np.diag(dummy_fit.vcov)[is_finite], 2e-3)
    assert_allclose(fit.fitted, dummy_fit.fitted, 1e-3, 1e-5)
    assert_allclose(fit.residuals("pearson"), dummy_fit.residuals("pearson"), 1e-3, 2e-3)
    assert_allclose(fit.drop1(test="Rao"), dummy_fit.drop1(test="Rao"), 1e-2, 1e-6)
    assert_allclose(fit.anova()["Deviance"], dummy_fit.anova()["Deviance"], 1e-5)
    new = data[data.g.map(data.groupby("g").y.std()) > 0]
    assert_allclose(fit.predict(new, se_fit=True), dummy_fit.predict(new, se_fit=True), 2e-3, 1e-3)
    saved = load(fit.save(tmp_path / "m.json", data_values=True))
    assert_allclose(saved.predict(new), fit.predict(new), 1e-9)
    assert_allclose(fit.to_statsmodels().bse["a"], fit.vcov.loc["a", "a"] ** 0.5, 1e-3)

    fits = refit_subsets(glm, "y ~ g", "abcf", data, family=family)
    deviances = [fit.deviance for fit in fits.values()]
    assert_allclose(sorted(sel.top(16, "aic")["deviance"]), sorted(deviances), 1e-6)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_profile_intervals_match_glm(family, monkeypatch):
    # `confint` profiles every level's coefficient, which is slow under separation.
    monkeypatch.setattr(solver, "MIN_ABSORBED_LEVELS", 5)
    data = make_panel_data(family, n=120, levels=8)
    assert family != "binomial" or (data.groupby("g").y.nunique() == 1).any()
    sel = cmc("y ~ a + b + g + c", data, family, keep=["g"], criteria="aic")
    fit, slopes = sel.select("aic"), list({"a", "b"} & set(sel.select("aic").terms))
    assert slopes and isinstance(sel._selector.selection_loss.solver, solver.AbsorbingSolver)
    expected = glm(fit.formula, data, family).confint().loc[slopes]
    assert_allclose(fit.confint().loc[slopes], expected, atol=1e-4)
    monkeypatch.setattr(results, "_MAX_PROFILED_LEVELS", 0)
    assert_allclose(fit.confint().loc[slopes], expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_average_resampling_and_report_support_absorbed_factor(family, tmp_path):
    sel = cmc(
        "y ~ a + b + g + c", make_panel_data(family, levels=40), family, keep=["g"], criteria="aic"
    )
    assert sel.average("aic").importance["a"] > 0.99
    resampled, validated = sel.bootstrap(4, seed=0), sel.cross_validate(3, seed=0)
    assert resampled.terms.loc["g"].min() == 1 and validated.scores["mean_size"].min() > 30
    report_path = sel.report(
        tmp_path / "page.html", bootstrap=resampled, cross_validation=validated
    )
    assert "gg17" not in report_path.read_text() + str(sel.summary())
