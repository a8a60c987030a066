"""Top models and confidence sets against brute force."""

import numpy as np
import pandas as pd
import pytest
from oracle.constrained import make_model_key
from scipy import stats
from support.selections import (
    build_regression_data,
    compute_akaike_weights,
    select_constrained_case,
)

from cmcformula import RIC, CmcError, CmcWarning, cmc, glm
from cmcformula.models.results import selection_tables
from cmcformula.search import enumeration
from cmcformula.search.problem import SearchProblem
from cmcformula.selection import ranking
from cmcformula.selection.ml_search import MLSearch

ignore_warnings = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@pytest.fixture
def data():
    return build_regression_data()


@ignore_warnings
@pytest.mark.parametrize("seed", range(300, 335))
def test_top_matches_brute_force_ranking(seed):
    _, models, sel = select_constrained_case(seed)
    for criterion, penalty, n in (
        ("bic", np.log(60), 3),
        ("aic", 2, 12),
        ("bic", np.log(60), 10**4),
    ):
        values = {
            make_model_key(m.terms): penalty * m.parameter_count - 2 * m.loglik for m in models
        }
        top, expected = sel.top(n, criterion), sorted(values.values())[:n]
        assert list(top["value"]) == pytest.approx(expected, abs=1e-4)
        assert [values[make_model_key(terms)] for terms in top["terms"]] == pytest.approx(
            expected, abs=1e-4
        )
        assert top["terms"].is_unique and top["proven"].all()
        assert list(top["weight"]) == pytest.approx(compute_akaike_weights(expected), abs=1e-5)
        assert top["terms"].iloc[0] == sel.select(criterion).terms
        delta = {3: 0, 12: 5}.get(n, 40)
        within = {model for model, value in values.items() if value <= expected[0] + delta + 1e-6}
        assert (
            set(map(make_model_key, sel.top(criterion=criterion, delta=delta)["terms"])) == within
        )
        assert len(sel.top(2, criterion, delta=delta)) == min(2, len(within))


@ignore_warnings
@pytest.mark.parametrize("seed", range(400, 435))
def test_confidence_set_contains_minimal_models_in_region(seed):
    case, models, sel = select_constrained_case(seed)
    full = case.fit(case.terms)

    def expand_terms(terms):
        degree = next((int(term[-2]) for term in terms if term.startswith("poly")), 0)
        return make_model_key([*terms, *(f"poly(w, {j})" for j in range(1, degree))])

    for alpha in (0.01, 0.5, 0.95):
        cutoff = stats.chi2.isf(alpha, full.size - min(m.size for m in models) + case.intercept)
        accepted = [expand_terms(m.terms) for m in models if 2 * (full.loglik - m.loglik) <= cutoff]
        minimal = {model for model in accepted if not any(other < model for other in accepted)}
        actual = sel.confidence_set(alpha)
        assert len(actual) == len(minimal) and set(map(expand_terms, actual["terms"])) == minimal
        assert expand_terms(actual.common_terms) == (
            frozenset.intersection(*minimal) if minimal else set()
        )
        assert actual["size"].is_monotonic_increasing and "common to all" in repr(actual)


def test_delta_is_inclusive_and_raises_above_max_models(data, monkeypatch):
    sel = cmc("y ~ .", data)
    expected = sel.top(30, "aic")
    pd.testing.assert_frame_equal(sel.top(None, "aic", delta=expected["delta"].max()), expected)
    monkeypatch.setattr(ranking, "MAX_MODELS", 20)
    with pytest.raises(CmcError, match="limit of 20 models"):
        sel.top(delta=1000)


def test_top_matches_refits_for_gamma_and_quasi_families(data):
    data = data.assign(y=np.exp(data.y))
    for family in ("Gamma(link='log')", "quasipoisson", "inverse.gaussian(link='log')"):
        sel = cmc("y ~ . - g", data, family)
        fits = [glm("y ~ " + " + ".join(["1", *terms]), data, family) for terms in sel.models()]
        quasi = [fit.deviance / sel.full.dispersion + 2 * fit.size for fit in fits]
        order = np.argsort(quasi if family == "quasipoisson" else [fit.aic for fit in fits])
        assert list(sel.top(6, "aic")["terms"]) == [fits[index].terms for index in order[:6]]


def test_term_tables_note_that_polynomial_counts_at_any_degree(data):
    for formula, expected in (("y ~ poly(a, 3) + b", True), ("y ~ a + b", False)):
        sel = cmc(formula, data, n_jobs=1)
        for result in (sel.average(), sel.bootstrap(2, seed=1)):
            assert ("at any degree" in " ".join(str(result).split())) == expected


def test_invalid_ranking_requests_raise_cmc_error(data):
    sel = cmc("y ~ .", data)
    with pytest.raises(CmcError, match="confidence_set"):
        sel.top(3, "cmc")
    with pytest.raises(CmcError, match="must be an integer"):
        sel.top(0)
    for delta in (-1, "2", np.nan, True):
        with pytest.raises(CmcError, match="delta must be a non-negative number"):
            sel.average(delta=delta)
    with pytest.raises(CmcError, match="between 0 and 1"):
        sel.confidence_set(95)
    with pytest.raises(CmcError, match="confidence set is unavailable"):
        cmc("y ~ . - g", data.head(4)).confidence_set()


def test_top_warns_on_timeout():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 61))).add_prefix("x")
    with pytest.warns(CmcWarning, match="time limit"):
        sel = cmc("x0 ~ .", data, time_limit=0)
    with pytest.warns(CmcWarning, match="better models may be missing"):
        top = sel.top(500, "aic", time_limit=0)
    assert len(top) and not top["proven"].any()


@pytest.fixture
def counts(data):
    return data.assign(y=np.exp(data.y).round())


def test_failed_fit_is_not_reported_as_timeout_and_truncates_nothing(counts, monkeypatch):
    sel = cmc("y ~ .", counts, "negative_binomial")
    calls = [lambda: sel.top(20, "aic"), lambda: sel.confidence_set(0.95)]
    expected, refit = [list(call()["terms"]) for call in calls], SearchProblem.refit_model
    monkeypatch.setattr(SearchProblem, "refit_model", lambda *args: (refit(*args)[0], False))
    for call, terms in zip(calls, expected, strict=True):
        with pytest.warns(CmcWarning, match="could not be fitted reliably"):
            actual = call()
        assert list(actual["terms"]) == terms and not actual["proven"].any()
    with pytest.warns(CmcWarning, match="could not be fitted reliably"):
        assert "time" not in sel.average("aic", n=5).coverage
    with pytest.warns(CmcWarning, match="could not be fitted reliably in 2 of 2"):
        sel.bootstrap(2, seed=1, n_jobs=1, time_limit=None)


def test_negative_binomial_refits_only_for_deviance_tables(counts, monkeypatch):
    refitted, fit = [], MLSearch.fit_units
    monkeypatch.setattr(MLSearch, "fit_units", lambda *args: refitted.append(1) or fit(*args))
    sel = cmc("y ~ .", counts, "negative_binomial")
    assert "proven" in repr(sel) and sel.selections["proven"].all() and not refitted
    assert len(sel.ml_set) == len(sel.ml_set) == len(refitted)
    monkeypatch.setattr(selection_tables, "_GRACE_SECONDS", -1e9)
    with pytest.warns(CmcWarning, match="allowed only the first 1;"):
        top = sel.top(5)
    assert top["deviance"].count() == 1 and top["proven"].all() and top["loglik"].count() == 5


def test_timed_out_folds_are_unproven_until_resumed(data):
    with pytest.warns(CmcWarning, match="time limit"):
        sel = cmc("y ~ .", data, criteria=RIC(c="cv"), time_limit=0)
    assert not sel.selections["proven"].any()
    expected = cmc("y ~ .", data, criteria=RIC(c="cv")).selections
    pd.testing.assert_frame_equal(sel.resume().selections, expected)


def test_enumeration_scores_each_model_once(counts):
    selector, scored = cmc("y ~ .", counts, "negative_binomial")._selector, []

    def record_loss(loss, size):
        scored.extend(loss)
        return loss

    cutoffs, penalty = np.full(8, np.inf), (record_loss, lambda value, size: value)
    actual = enumeration.enumerate_models(
        selector.problem, cutoffs, time_limit=None, max_models=20, penalty=penalty
    )
    assert len(actual.loss) == 20 and len(scored) <= selector.counts.total


def test_enumeration_uses_n_jobs_and_progress_from_cmc(data, monkeypatch):
    sel, recorded_options, budget_class = (
        cmc("y ~ .", data, n_jobs=1, progress=False),
        set(),
        enumeration.TimeBudget,
    )
    monkeypatch.setattr(
        enumeration,
        "TimeBudget",
        lambda *args: recorded_options.add(args[2:4]) or budget_class(*args),
    )
    sel.top(3), sel.confidence_set(), sel.average()
    assert recorded_options == {(1, False)}


@pytest.mark.parametrize("criterion", ["bridge", RIC(c="cv")])
def test_top_is_not_proven_while_its_penalty_can_change(criterion):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 61))).add_prefix("x")
    data["x0"] += 3 * data.x1
    with pytest.warns(CmcWarning, match="time limit"):
        sel = cmc("x0 ~ .", data, criteria=criterion, time_limit=0)
    with pytest.warns(CmcWarning, match="ranking is not proven. Call resume"):
        assert not sel.top(1, criterion, time_limit=0.1)["proven"].any()
