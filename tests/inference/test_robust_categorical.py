"""Robust errors and selection for ordinal and multinomial models."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from support.paths import load_fixture
from support.survey_data import load_survey_data

from cmcformula import CmcError, CmcWarning, cmc, glm, load, polr

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.errors.ClusterWarning")
DATA = load_survey_data().assign(g=lambda data: data["id"] % 50)
SMALL = DATA[:400].assign(count=lambda data: data["id"] % 3)
DISTRIBUTIONS = {"logit": special.expit, "probit": special.ndtr}
DISTRIBUTIONS["cloglog"] = lambda z: -np.expm1(-np.exp(z))


def compute_log_probabilities(coef, x, y, link):
    if link is None:
        odds = np.column_stack([np.zeros(len(x)), x @ coef.reshape(3, -1).T])
        return special.log_softmax(odds, axis=1)[np.arange(len(y)), y]
    eta, thresholds = x[:, 1:] @ coef[:-3], np.r_[-40, coef[-3:], 40]
    return np.log(
        DISTRIBUTIONS[link](thresholds[y + 1] - eta) - DISTRIBUTIONS[link](thresholds[y] - eta)
    )


def test_clustered_polr_matches_sandwich_package():
    expected = load_fixture("survey")["polr_cluster"]
    fit = polr("ordered(score) ~ gender + education", DATA, cluster="g")
    assert_allclose(fit.coef, expected["coef"], atol=1e-5)
    assert_allclose(fit.vcov, expected["vcov"], atol=1e-5)


@pytest.mark.parametrize("link", [None, *DISTRIBUTIONS])
@pytest.mark.parametrize(
    "options",
    [
        {"robust": True},
        {"cluster": "g", "weights": "count"},
        {"cluster": "g", "survey_weights": "weight"},
    ],
    ids=["robust", "weights", "survey"],
)
def test_covariance_matches_numerical_sandwich(link, options):
    family = "multinomial" if link is None else "ordinal"
    fit = glm("score ~ gender + scale(time)", SMALL, family, link=link, **options)
    x, y, coef = fit.model_matrix().to_numpy(), SMALL["score"].to_numpy() - 1, fit.coef.to_numpy()
    name = options.get("weights") or options.get("survey_weights")
    weights = SMALL[name].to_numpy() if name else np.ones(len(x))
    scores = approx_fprime(coef, compute_log_probabilities, args=(x, y, link), centered=True)
    bread = np.linalg.inv(
        approx_hess(coef, lambda b: weights @ compute_log_probabilities(b, x, y, link))
    )
    labels = SMALL["g"].to_numpy() if "cluster" in options else np.arange(len(x))
    totals = np.array(
        [weights[labels == g] @ scores[labels == g] for g in set(labels[weights > 0])]
    )
    expected = bread @ totals.T @ totals @ bread * len(totals) / (len(totals) - 1)
    assert_allclose(fit.vcov, expected, atol=1e-5)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
@pytest.mark.parametrize("keep", [[], ["time"]])
def test_selection_matches_enumeration_of_wald_statistics(family, keep):
    terms = ["gender", "education", "time", "opposed"]
    formula = f"score ~ {' + '.join(terms)}"
    selection, fit = (
        cmc(formula, DATA, family, cluster="g", keep=keep),
        glm(formula, DATA, family, cluster="g"),
    )
    names, coef, covariance = fit.tidy()["term"], fit.coef.to_numpy(), fit.vcov.to_numpy()
    stride, expected = 3 if family == "multinomial" else 1, {}
    assert selection.df == stride * (8 - len(keep)) + 1
    candidates = [term for term in terms if term not in keep]
    for dropped in (*combinations(candidates, k) for k in range(5)):
        mask = np.array([name.startswith(dropped) for name in names])
        wald = coef[mask] @ np.linalg.solve(covariance[np.ix_(mask, mask)], coef[mask])
        size = 8 - mask.sum() // stride
        expected[size] = min(expected.get(size, np.inf), wald * (50 - selection.df) / 49)
        if len(dropped) == 1:
            assert_allclose(fit.drop1().loc[dropped[0], ["Df", "Chisq"]], [mask.sum(), wald])
    assert_allclose(
        selection.ml_set["lr"], [expected[size] for size in sorted(expected)], atol=1e-6
    )
    assert selection.ml_set["proven"].all()
    chosen = selection.model
    assert_allclose(chosen.vcov, glm(chosen.formula, DATA, family, cluster="g").vcov)
    assert f"Wald of {selection.ml_set['lr'][chosen.size]:.3f}" in str(
        selection.select(terms=chosen.terms)
    )
    assert np.isfinite(selection.tidy()["conf_low"]).all()


def test_multinomial_selection_allows_aliased_columns():
    expected = cmc("score ~ time + opposed", DATA, "multinomial", robust=True).ml_set["lr"]
    with pytest.warns(CmcWarning, match="Aliased"):
        selection = cmc(
            "score ~ time + opposed + I(2 * time + 1)", DATA, "multinomial", robust=True
        )
    assert_allclose(selection.ml_set["lr"], expected)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_survey_selection_ignores_the_scale_of_weights(family, tmp_path):
    formula, design = "score ~ gender + opposed + time", {"survey_strata": "stratum"}
    selection = cmc(formula, DATA, family, survey_weights="weight", **design)
    rescaled = cmc(formula, DATA, family, survey_weights="weight / 1000", **design)
    assert_allclose(selection.ml_set["lr"], rescaled.ml_set["lr"])
    assert selection.model.nobs == len(DATA)
    assert "Design-based" in str(selection.summary())
    assert not selection.bootstrap(2, seed=0, n_jobs=1).trouble["failed"].any()
    saved = load(selection.model.save(tmp_path / "fit.json"))
    assert_allclose(saved.tidy()["p_value"], selection.model.tidy()["p_value"])


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_separation_by_a_kept_term_leaves_the_wald_statistics_of_the_other_rows(family):
    data = SMALL.assign(rare=(SMALL["score"] == SMALL["score"].min()) & (SMALL["count"] == 0))
    formula, options = "score ~ gender + time", {"family": family, "cluster": "g"}
    actual = cmc(f"{formula} + rare", data, keep=["rare"], **options)
    expected = cmc(formula, data[~data["rare"]], **options)
    assert_allclose(actual.ml_set["lr"], expected.ml_set["lr"], rtol=1e-4, atol=1e-9)
    assert_allclose(actual.full.drop1()["Chisq"][1:3], expected.full.drop1()["Chisq"][1:], 1e-4)
    with pytest.raises(CmcError, match="separation"):
        cmc(f"{formula} + rare", data, **options)
