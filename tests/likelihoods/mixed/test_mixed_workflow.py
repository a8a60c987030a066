"""Mixed models through the public API."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.enumeration import list_subsets
from oracle.mixed import compute_two_variance_loss, draw_problem, find_differences
from oracle.refits import refit_subsets
from scipy import stats

from cmcformula import CMC, CmcError, CmcWarning, cmc, glm, glmer, lmer, step
from cmcformula.formula import build_design
from cmcformula.likelihoods.mixed.fitting.scan import VarianceScan
from cmcformula.likelihoods.registry import resolve_likelihood


@pytest.fixture(scope="module")
def pupils():
    rng = np.random.default_rng(3)
    n, school = 240, np.repeat(np.arange(20), 12)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd"), index=range(500, 500 + n))
    data = data.assign(school=school, room=np.arange(n) // 4 % 3, year=np.arange(n) % 5)
    data["b"] += rng.normal(size=20)[school]
    eta = 0.8 * data["a"] + 0.3 * data["b"] + rng.normal(size=20)[school]
    eta += 0.4 * rng.normal(size=5)[data["year"]]
    return data.assign(y=eta + rng.normal(size=n), passed=eta + rng.logistic(size=n) > 0)


@pytest.fixture(scope="module")
def selection(pupils):
    return cmc("y ~ a * b + c + (1 | school)", pupils)


@pytest.mark.parametrize("seed", [*range(1000, 1015), 231])
def test_selection_matches_brute_force(seed):
    assert find_differences(draw_problem(seed)) == []


@pytest.mark.parametrize("random", ["(1 | school)", "(1 | school) + (1 | year)"])
def test_grid_search_matches_exhaustive_refits(pupils, random):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(len(pupils), 9)) + rng.normal(size=(20, 9))[pupils["school"]]
    data = pupils.assign(**{f"x{j}": column for j, column in enumerate(noise.T)})
    names = ["a", "b", *(f"x{j}" for j in range(9))]
    sel = cmc(f"y ~ {' + '.join(names)} + {random}", data)
    assert sel.ml_set["proven"].all()
    for size in (1, 10) if "year" in random else (1, 2, 10):
        fits = refit_subsets(lmer, f"y ~ {random}", names, data, [size], reml=False)
        best = max(fit.loglik for fit in fits.values())
        assert sel.ml_set.loc[size, "loglik"] == pytest.approx(best, abs=1e-7)


def test_selected_model_matches_lmer_refit(selection, pupils):
    model = selection.model
    refitted = lmer(model.formula, pupils, REML=False)
    assert "(1 | school)" in model.formula and not model.reml
    assert_allclose(
        [model.aic, model.bic], selection.ml_set.loc[model.size, ["aic", "bic"]].tolist()
    )
    assert_allclose(model.vcov, refitted.vcov)
    assert model.update(reml=True).loglik == pytest.approx(lmer(model.formula, pupils).loglik)
    assert "Random effects" in str(selection.summary())
    assert "(1 | school) for 20 groups" in selection.methods()


def test_constrained_selection_matches_glmer_refits(pupils):
    formula = "passed ~ a + b + c + d + (1 | school)"
    sel = cmc(formula, pupils, "binomial", keep=["d"], exclusive=[["a", "b"]])
    assert sel.n_models == 6 and sel.df == 4
    fits = [
        glmer(f"passed ~ {' + '.join(t)} + (1 | school)", pupils, "binomial") for t in sel.models()
    ]
    assert sel.select("bic").terms == min(fits, key=lambda fit: fit.bic).terms
    assert sel.select(CMC(0.01, region="wald")).terms == ("a", "d")


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("passed", "binomial")])
def test_average_prediction_matches_weighted_refits(pupils, response, family):
    sel = cmc(f"{response} ~ a + b + (1 | school)", pupils, family)
    formulas = (f"{response} ~ {' + '.join(terms) or 1} + (1 | school)" for terms in sel.models())
    fits = [glm(formula, pupils, family) for formula in formulas]
    weights = np.exp(-np.array([fit.aic - sel.full.aic for fit in fits]) / 2)
    new = pupils[:30:10].assign(school=[0, 5, 99])
    expected = np.average([fit.predict(new, "response") for fit in fits], 0, weights)
    assert_allclose(sel.average("aic").predict(new, type="response"), expected, rtol=1e-3)


def test_resampling_splits_by_group(selection, pupils):
    folds = selection.cross_validate(4, seed=1).assignment
    assert (folds.groupby(pupils["school"]).nunique() == 1).all() and folds.nunique() == 4
    assert "groups" in str(selection.bootstrap(3, seed=1).summary())
    held_out = cmc("y ~ a + (1 | school/room)", pupils, holdout=0.5, seed=1).model.fitted.index
    assert pupils["school"][held_out].value_counts().tolist() == [12] * 10
    with pytest.raises(CmcError, match="rows of a group to one fold"):
        selection.cross_validate(np.arange(len(pupils)) % 2)


def test_resampling_relabels_repeated_groups_but_not_crossed_levels(pupils):
    design = build_design("y ~ a + (1 | school/room) + (1 | year)", pupils)
    obs = resolve_likelihood("gaussian", design).obs.take(np.repeat(np.arange(24), 2))
    assert [len(np.unique(codes)) for codes in obs.codes.T] == [12, 4, 5]
    assert len(np.unique(obs.groups)) == 4


def test_held_out_groups_are_scored_by_their_marginal_likelihood(pupils):
    folds = pupils["school"] % 2
    formula = "y ~ a + (a | school)"
    scored = cmc(formula, pupils, keep=["a"], criteria=["aic"]).cross_validate(folds).folds
    fit, held_out = lmer(formula, pupils[folds == 1], reml=False), pupils[folds == 0]
    intercept, slope, covariance, residual = fit.varcorr()["vcov"]
    z, same_group = (
        np.column_stack([np.ones(120), held_out["a"]]),
        np.equal.outer(*[held_out["school"].array] * 2),
    )
    cov = z @ [[intercept, covariance], [covariance, slope]] @ z.T * same_group + residual * np.eye(
        120
    )
    expected = -2 * stats.multivariate_normal(fit.predict(held_out), cov).logpdf(held_out["y"])
    assert scored["deviance"][0] == pytest.approx(expected)


def test_step_and_anova_compare_by_maximum_likelihood(pupils):
    fit = lmer("y ~ a + b + c + d + (1 | school)", pupils)
    chosen = step(fit, trace=False)
    assert chosen.reml and {"a", "b"} <= set(chosen.terms)
    assert chosen.path["AIC"].iloc[-1] == pytest.approx(chosen.update(reml=False).aic)
    fixed_fit = glm("y ~ a + b + c + d", pupils)
    ratio = 2 * (fit.update(reml=False).loglik - fixed_fit.loglik)
    assert fit.anova(fixed_fit)[["Chisq", "Df"]].iloc[1].tolist() == pytest.approx([ratio, 1])


def test_fit_is_invariant_to_labels_order_scale_and_zero_weight_rows(pupils):
    clean = lmer("y ~ a + (a | school)", pupils)
    reformatted = pupils.assign(school="s" + pupils["school"].astype(str), w=1.0).sample(
        frac=1, random_state=1
    )
    zero_weight_rows = reformatted[:9].assign(w=0.0, y=1e6, school="none").set_axis(range(9))
    fit = lmer(
        "y ~ a + (I(1000 * a + 2e6) | school)",
        pd.concat([zero_weight_rows, reformatted]),
        weights="w",
    )
    assert fit.loglik == pytest.approx(clean.loglik, abs=1e-6) and fit.nobs == clean.nobs
    assert_allclose(fit.fitted[pupils.index], clean.fitted, atol=1e-5)
    assert_allclose(
        pickle.loads(pickle.dumps(fit)).predict(reformatted), fit.fitted[reformatted.index]
    )


def test_aliasing_and_separation_are_reported(pupils):
    with pytest.warns(CmcWarning, match="Aliased"):
        fit = lmer("y ~ a + I(2 * a) + (1 | school)", pupils)
    assert fit.aic == pytest.approx(lmer("y ~ a + (1 | school)", pupils).aic)
    data = pupils.assign(rare=pupils["passed"] & (pupils["c"] > 1.5))
    with pytest.warns(CmcWarning, match="infinite"):
        fit = glmer("passed ~ a + rare + (1 | school)", data, "binomial")
    limit = glmer("passed ~ a + (1 | school)", data[~data["rare"]], "binomial")
    assert fit.loglik == pytest.approx(limit.loglik, abs=1e-6)


def test_prediction_standard_errors_are_population_level(selection, pupils):
    fit, new = selection.full, pupils[:2]
    x = fit.model_matrix()[:2].to_numpy()
    errors = np.sqrt(np.vecdot(x @ fit.vcov.to_numpy(), x))
    assert_allclose(fit.predict(new, se_fit=True, random=False)["se_fit"], errors)
    assert_allclose(fit.augment(new)[".fitted"], fit.fitted[:2])
    with pytest.raises(CmcError, match="random=False"):
        fit.predict(new, se_fit=True)
    population_options = {"newdata": new.drop(columns="school"), "se_fit": True, "random": False}
    averaged = selection.average("bic", n=1).predict(**population_options)
    assert_allclose(averaged, selection.select("bic").predict(**population_options), rtol=1e-5)


def test_summaries_omit_levels_of_large_forced_factor(pupils):
    data = pupils.assign(day=pd.Categorical(np.arange(len(pupils)) % 17))
    sel = cmc("y ~ a + c + day + (1 | school)", data, keep=["day"])
    for text in map(str, (sel.summary(), sel.model.summary(), sel.model)):
        assert "16 coefficients" in text and "day12" not in text


def test_multimodal_laplace_likelihood_disables_pruning():
    rng = np.random.default_rng(5)
    g = np.repeat(np.arange(60), 2)
    data = pd.DataFrame(rng.normal(size=(120, 3)), columns=list("abc")).assign(g=g)
    data["y"] = data["a"] + 3 * rng.normal(size=60)[g] + rng.logistic(size=120) > 2
    design = build_design("y ~ a + b + c + (1 | g)", data)
    likelihood, x = resolve_likelihood("binomial", design), design.build_matrix().values[:, 1:]
    loss = likelihood.make_selection_loss(design, ())
    assert not loss.build_objective(loss.fitter_class(loss, x, True)).is_monotone
    sel = cmc("y ~ a + b + c + (1 | g)", data, "binomial")
    for size in (1, 2):
        fits = refit_subsets(glmer, "y ~ (1 | g)", "abc", data, [size], family="binomial")
        best = max(fit.loglik for fit in fits.values())
        assert sel.ml_set.loc[size, "loglik"] == pytest.approx(best, abs=1e-6)


def test_plots_and_report_support_mixed_models(selection, tmp_path):
    assert selection.model.plot().size == 4
    html = selection.report(tmp_path / "report.html", plots=False).read_text()
    assert "Random effects" in html and "linear mixed model" in html


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a + (1 | school)", {"subset": "school == 3"}, "two or more groups.*school = 3"),
        ("y ~ a + (1 | school:year:room)", {}, "each level of school:year:room has one row"),
        ("y ~ a + (a + b + c | school:room)", {}, "240 random effects for 240 rows"),
        ("school ~ a + (1 | school:room)", {}, "does not vary within"),
        ("I(2 * a) ~ a + (1 | school)", {}, "fit the response exactly"),
        ("exp(y) ~ a + (1 | school)", {"family": "Gamma"}, "not supported for Gamma"),
        ("passed ~ a + (1 | school)", {"family": "binomial", "reml": True}, "only for linear"),
        ("y ~ a + (1 | school)", {"reml": True}, "REML likelihoods cannot be compared"),
    ],
)
def test_invalid_mixed_models_raise_cmc_error(pupils, formula, options, message):
    with pytest.raises(CmcError, match=message):
        cmc(formula, pupils, **options)


def test_missing_labels_warn_and_missing_random_term_raises(pupils):
    data = pupils.assign(school=pupils["school"].where(pupils["year"] > 0))
    with pytest.warns(CmcWarning, match="group label school is missing in 48 rows"):
        assert lmer("y ~ a + (1 | school)", data).nobs == 192
    with pytest.raises(CmcError, match="no random term"):
        lmer("y ~ a", pupils)


def make_calendar_year_panel(seed):
    """Return (data, rng): per-group slopes on `year`, which is nearly collinear with 1."""
    rng = np.random.default_rng(seed)
    g, time = np.repeat(np.arange(8), 8), np.tile(np.arange(8.0), 8) - 3.5
    data = pd.DataFrame({"g": g, "s": 2 * g + rng.integers(2, size=64), "year": 2000 + time})
    data = data.assign(one=1.0, a=rng.normal(size=64), b=rng.normal(size=64))
    return data.assign(eta=0.3 * data["a"] + rng.normal(size=8)[g] * time), rng


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize(("intercepts", "slopes"), ["gg", "sg", "gs"])
def test_lmer_finds_global_optimum_with_collinear_random_effects(intercepts, slopes):
    data, rng = make_calendar_year_panel(0)
    data["y"] = data["eta"] + 0.05 * rng.normal(size=len(data))
    random = f"(1 | {intercepts}) + (0 + year | {slopes})"
    effects = [(intercepts, "one"), (slopes, "year")]
    losses = {
        terms: compute_two_variance_loss(data, terms, effects) for terms in list_subsets("ab")
    }
    best = [min(losses[terms] for terms in losses if len(terms) == size) for size in range(3)]
    ml_set = cmc(f"y ~ a + b + {random}", data).ml_set
    assert ml_set["proven"].all()
    np.testing.assert_allclose(ml_set["deviance"], best, atol=1e-4)
    assert lmer(f"y ~ a + b + {random}", data, reml=False).deviance == pytest.approx(
        best[2], abs=1e-4
    )


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_poisson_glmer_avoids_local_optimum():
    data, rng = make_calendar_year_panel(1)
    data["y"] = rng.poisson(np.exp(3 + 0.5 * data["eta"]))
    intercept_fit, slope_fit = (
        glmer(f"y ~ a + {random_term}", data, "poisson")
        for random_term in ("(1 | g)", "(year || g)")
    )
    assert slope_fit.deviance < intercept_fit.deviance / 2


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_grid_does_not_prove_local_optimum(monkeypatch):
    data, rng = make_calendar_year_panel(0)
    data["y"] = data["eta"] + 0.05 * rng.normal(size=len(data))
    data["f"] = rng.permutation(len(data)) % 9
    formula = "y ~ a + factor(f) + (1 | g) + (0 + year | g)"
    best = cmc(formula, data).ml_set
    monkeypatch.setattr(VarianceScan, "find_candidate_starts", lambda *arguments: [])
    without_starts = cmc(formula, data).ml_set
    missed = without_starts["deviance"] > best["deviance"] + 1
    assert missed.any() and not without_starts["proven"][missed].any()
