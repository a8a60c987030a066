"""The admissible models, their counts and the ML set against a filter over all subsets."""

from collections import Counter
from itertools import islice, product
from math import comb

import numpy as np
import pandas as pd
import pytest
from oracle.constrained import FACTORS, draw_case, draw_limited_case, make_model_key
from oracle.enumeration import count_subsets_by_rank

from cmcformula import CmcError, cmc, glm
from cmcformula.formula import build_design
from cmcformula.numerics.linalg import compute_r_factor
from cmcformula.space import Constraints, ModelSizes, build_space, count_models, counting

ignore_warnings = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@ignore_warnings
@pytest.mark.parametrize("draw", [draw_case, draw_limited_case])
@pytest.mark.parametrize("seed", range(80))
def test_random_constraints_match_brute_force_filter(seed, draw):
    case = draw(seed)
    models = case.fit_admissible()
    if not models:
        with pytest.raises(CmcError, match="contradict"):
            cmc(case.formula, case.data, **case.arguments)
        return
    sel = cmc(case.formula, case.data, **case.arguments)
    assert Counter(map(make_model_key, sel.models())) == Counter(
        make_model_key(model.terms) for model in models
    )
    assert sel.ml_set["n_models"].to_dict() == Counter(model.size for model in models)
    assert sel.n_models == len(models) and sel.n_models_exact
    full = case.fit(case.terms)
    for size, row in sel.ml_set.iterrows():
        candidates = [model for model in models if model.size == size]
        min_deviance = min(model.deviance for model in candidates)
        tied = [model for model in candidates if model.deviance < min_deviance * (1 + 1e-9)]
        best = min(tied, key=lambda m: (len(m.terms), [t not in m.terms for t in case.terms]))
        assert make_model_key(row.terms) == make_model_key(best.terms)
        expected = (best.deviance, best.loglik, 2 * (full.loglik - best.loglik))
        assert (row.deviance, row.loglik, row.lr) == pytest.approx(expected, 1e-6, 1e-5)
        assert row.proven
        refit = glm(sel.select(size=size).formula, case.data, case.family, weights="wt")
        assert (refit.size, refit.deviance) == (size, pytest.approx(row.deviance, 1e-6))


@ignore_warnings
@pytest.mark.parametrize("seed", range(100, 125))
def test_selection_is_invariant_to_contrasts_and_row_order(seed):
    case = (draw_case if seed % 2 else draw_limited_case)(seed)
    case.options.pop("keep", None)
    other = case.data.sample(frac=1, random_state=seed)
    for name in FACTORS:
        levels = sorted(set(other[name]), reverse=True)
        other[name] = pd.Categorical(other[name], levels, ordered=name == "a")
    expected, actual = (cmc(case.formula, data, **case.arguments) for data in (case.data, other))
    pd.testing.assert_frame_equal(expected.ml_set, actual.ml_set, atol=1e-5)
    pd.testing.assert_frame_equal(expected.selections, actual.selections, atol=1e-5)


def compute_counts(formula, data, **constraints):
    """Return the model counts without running the search, which would take much longer."""
    design = build_design(formula, data)
    blocks = design.build_blocks()
    space = build_space(design, blocks, Constraints(**constraints))
    # Any factor of full rank gives the same counts.
    columns = blocks.values.shape[1] + 1
    factor = compute_r_factor([np.eye(columns)]) if columns < 1000 else np.eye(columns)
    return count_models(space.rules, ModelSizes(space, factor, columns + 1))


def build_noise_data(columns, n=30, seed=0):
    values = np.random.default_rng(seed).normal(size=(n, columns + 1))
    return pd.DataFrame(values, columns=["y", *(f"x{j}" for j in range(columns))])


@pytest.mark.parametrize("hierarchy", ["strong", "weak"])
def test_counts_of_pairwise_interactions_match_closed_form(hierarchy):
    expected = Counter()
    for main_count in range(21):
        pairs = comb(main_count, 2) + main_count * (20 - main_count) * (hierarchy == "weak")
        expected.update(
            {main_count + j: comb(20, main_count) * comb(pairs, j) for j in range(pairs + 1)}
        )
    counts = compute_counts("y ~ .^2", build_noise_data(20), hierarchy=hierarchy)
    assert counts.is_exact and counts.by_size == tuple(expected[k] for k in range(211))


@pytest.mark.parametrize("hierarchy", ["strong", "weak"])
def test_counts_of_limited_pairwise_interactions_match_closed_form(hierarchy):
    expected, first = Counter(), [f"x{j}" for j in range(8)]
    for listed, others in product(range(3), range(13)):
        main_count, subset_count = listed + others, comb(8, listed) * comb(12, others)
        pairs = comb(main_count, 2) + main_count * (20 - main_count) * (hierarchy == "weak")
        expected.update(
            {main_count + j: subset_count * comb(pairs, j) for j in range(13 - main_count)}
        )
    limits = {"max_terms": 12, "at_most": [(2, first)]}
    counts = compute_counts("y ~ .^2", build_noise_data(20), hierarchy=hierarchy, **limits)
    assert counts.is_exact and counts.by_size == tuple(expected[k] for k in range(13))


def test_counts_under_disjoint_limits_match_closed_form():
    lists = [(2, [f"x{j}" for j in range(start, start + 30)]) for start in range(0, 600, 30)]
    expected = np.polynomial.polynomial.polypow(np.array([1, 30, 435], dtype=object), 20)
    assert compute_counts("y ~ .", build_noise_data(600), at_most=lists).by_size == tuple(expected)
    assert compute_counts(
        "y ~ .", build_noise_data(600), at_most=lists, max_terms=9
    ).by_size == tuple(expected[:10])


def test_heavily_overlapping_limits_give_upper_bounds():
    rng = np.random.default_rng(0)
    lists = [(5, [f"x{j}" for j in rng.permutation(60)[:30]]) for _ in range(20)]
    counts = compute_counts("y ~ .", build_noise_data(60), at_most=lists, max_terms=8)
    assert counts.is_upper_bound and counts.by_size == tuple(comb(60, k) for k in range(9))


@pytest.mark.parametrize("limits", [{}, {"max_terms": 2}])
def test_count_bounds_under_max_correlation_are_tight(limits, monkeypatch):
    data = build_noise_data(30, n=200).cumsum(axis=1)
    exact = compute_counts("y ~ .", data, max_correlation=0.8, **limits)
    monkeypatch.setattr(counting, "WORK_BUDGET", 0)
    bounds = compute_counts("y ~ .", data, max_correlation=0.8, **limits)
    assert exact.is_exact and bounds.is_upper_bound
    assert len(exact.by_size) <= len(bounds.by_size) <= len(exact.by_size) + 2
    assert all(map(int.__le__, exact.by_size, bounds.by_size, strict=False))


def test_counts_of_long_chains_match_closed_form():
    names = [f"x{j}" for j in range(600)]
    assert compute_counts("y ~ .", build_noise_data(600), ordered=True).by_size == (1,) * 601
    counts = compute_counts("y ~ .", build_noise_data(600), ordered=[names[::2], names[:0:-2]])
    assert counts.by_size == tuple(min(k, 600 - k) + 1 for k in range(601))


def test_thousands_of_free_terms_are_counted_and_summarised():
    sel = cmc("y ~ .", build_noise_data(5000, n=20), max_size=1)
    assert list(sel.ml_set["n_models"]) == [1, 5000]
    assert list(islice(sel.models(), 2)) == [(), ("x4999",)]
    assert max(map(len, str(sel.summary()).splitlines())) <= 100


@ignore_warnings
@pytest.mark.parametrize("budget", [0, 60])
@pytest.mark.parametrize("seed", range(200, 215))
def test_counts_over_work_budget_are_labelled_upper_bounds(seed, budget, monkeypatch):
    case = (draw_case if seed % 2 else draw_limited_case)(seed)
    case.options.pop("keep", None)
    exact = cmc(case.formula, case.data, **case.arguments).ml_set
    monkeypatch.setattr(counting, "WORK_BUDGET", budget)
    sel = cmc(case.formula, case.data, **case.arguments)
    assert list(sel.ml_set["terms"]) == list(exact["terms"])
    assert (sel.ml_set["n_models"] >= exact["n_models"]).all()
    if sel.n_models_exact:
        assert sel.n_models == exact["n_models"].sum()
    else:
        assert "at most" in repr(sel) and "upper bounds" in str(sel.summary())


@ignore_warnings
def test_dummies_that_sum_to_one_are_counted_by_rank():
    data = pd.get_dummies(pd.Series(np.arange(60) % 12), prefix="d", dtype=float)
    sel = cmc("y ~ .", data.assign(y=build_noise_data(0, 60).y))
    assert list(sel.ml_set["n_models"]) == [*(comb(12, k) for k in range(11)), 13]


@ignore_warnings
def test_small_wide_designs_are_counted_by_rank():
    data = build_noise_data(7, n=6).assign(x6=lambda d: d.x0 - d.x1)
    ranks = count_subsets_by_rank(data.drop(columns="y").to_numpy())
    sel = cmc("y ~ .", data)
    assert sel.ml_set["n_models"].to_dict() == {k: ranks[k] for k in range(4)}


@pytest.fixture(scope="module")
def data():
    return build_noise_data(4, n=40).assign(a=list("pqrs") * 10)


def test_polynomials_are_selected_by_degree(data):
    def list_models(formula, **constraints):
        return {" + ".join(terms) for terms in cmc(formula, data, **constraints).models()}

    full_poly = "poly(x0, 3)"
    assert list_models("y ~ poly(x0, 3)") == {"", "poly(x0, 1)", "poly(x0, 2)", full_poly}
    assert list_models("y ~ poly(x0, 3)", groups=[["poly(x0,3)"]]) == {"", full_poly}
    assert list_models("y ~ poly(x0, 3)", keep=[full_poly]) == {full_poly}
    assert list_models("y ~ poly(x0, 3)", keep="poly(x0,2)") == {"poly(x0, 2)", full_poly}
    assert not any("poly(x0, 1)" in model for model in list_models("y ~ poly(x0, 3) * x1"))


def test_constraints_accept_respelled_names_and_flat_lists(data):
    sel = cmc("y ~ x0 * x1 + I(x2^2) + x3", data, keep="x1 : x0", groups=["I(x2 ^ 2)", "x3"])
    assert set(sel.models()) == {("x0", "x1", "x0:x1"), ("x0", "x1", "I(x2^2)", "x3", "x0:x1")}


def test_summary_states_the_constraints(data):
    options = {"keep": ["x0"], "exclusive": [["x0", "x1"]], "requires": {"x2": "x3"}, "max_size": 3}
    text = " ".join(str(cmc("y ~ . + x2:x3", data, hierarchy="weak", **options).summary()).split())
    for phrase in ("weak hierarchy", "keep x0 in every model", "at most one of x0 and x1"):
        assert phrase in text
    for phrase in ("x2 requires x3", "x1 can never enter", "size at most 3"):
        assert phrase in text


def test_limits_exempt_forced_and_required_terms(data):
    data = data.assign(x1=data.x0 + data.x1 / 10, x2=data.x2 + 9)
    sel = cmc("y ~ x0 + x1 + x2 + I(x2^2)", data, max_correlation=0.7)
    assert sel.n_models == 9 and ("x2", "I(x2^2)") in sel.models()
    assert "above 0.7, which rules out x0 with x1" in " ".join(str(sel.summary()).split())
    sel = cmc("y ~ x0 * x1 + x3 + a", data, keep="x0:x1", max_terms=1, max_correlation=0.7)
    assert sel.ml_set["n_models"].to_dict() == {3: 1, 4: 1, 6: 1}
    assert "at most 1 term besides those kept" in " ".join(str(sel.summary()).split())


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"keep": ["x00"]}, "did you mean 'x0'"),
        ({"keep": [1]}, "term names"),
        ({"hierarchy": "week"}, "did you mean 'weak'"),
        ({"hierarchy": False}, "'none'"),
        ({"groups": "x0"}, "lists of term names"),
        ({"ordered": [{"x0", "x1"}]}, "no order"),
        ({"ordered": [["x0", "x1", "x0"]]}, "twice"),
        ({"requires": ["x0"]}, "must map"),
        ({"max_terms": -1}, "max_terms must be an integer"),
        ({"at_most": [["x0", "x1"]]}, "pairs of a number and a list"),
        ({"at_most": 2}, "pairs of a number and a list"),
        ({"at_most": [(1.5, ["x0", "x1"])]}, "must be an integer"),
        ({"at_most": [(1, ["x0", "x11"])]}, "did you mean 'x1'"),
        ({"at_most": (1, ["x0", "x1"]), "keep": "x0:x1"}, "keep x0:x1.*at most 1 of x0 and x1"),
        ({"max_correlation": 70}, "from 0 to 1"),
        ({"max_size": -1}, "must be an integer"),
        ({"max_size": 2.5}, "must be an integer"),
        ({"keep": ["a"], "max_size": 2}, "max_size=2 contradicts.*keep a"),
        (
            {"keep": ["x0:x1"], "groups": [["x2", "x3"]], "exclusive": [["x0", "x1"]]},
            r"each other: strong hierarchy[^;]*; keep x0:x1[^;]*; exclusive[^;]*x0 and x1\.",
        ),
    ],
)
def test_invalid_constraints_raise_cmc_error(data, constraints, message):
    with pytest.raises(CmcError, match=message):
        cmc("y ~ . + x0:x1", data, **constraints)
