"""The ML set against a fit of every subset. `test_hard_data` covers small degenerate problems."""

from dataclasses import replace

import numpy as np
import pytest
from oracle.checks import OracleChecker, check_problem, run_selection
from oracle.free import build_free_problem, find_best_subsets
from oracle.problems import draw_problem, find_seed

from cmcformula.search import LeastSquaresObjective, Search, SearchProblem
from cmcformula.search.solver import allocation
from cmcformula.space.rules import Rules

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


def assert_exact(table, problem, max_size=None):
    min_deviances, best = find_best_subsets(problem, max_size)
    assert table.proven.all()
    assert table.terms.tolist() == best
    np.testing.assert_allclose(table.deviance, min_deviances, rtol=1e-9)


@pytest.mark.parametrize("rho", [0, 0.6, 0.9, 0.99])
@pytest.mark.parametrize(("family", "p"), [("gaussian", 16), ("binomial", 10), ("poisson", 10)])
def test_larger_problems_match_brute_force(compiled, family, p, rho):
    problem = build_free_problem(int(100 * rho), family, p, rho)
    assert_exact(run_selection(problem).ml_set, problem)


def test_interpreted_perspective_bound_is_exact(interpreted):
    problem = build_free_problem(1, "gaussian", 17, 0.5)
    assert_exact(run_selection(problem).ml_set, problem)


@pytest.mark.parametrize(
    "limit", [("_STACK_BYTES", 0), ("_MAX_FREE_COLUMNS", 5), ("_SWEPT_BYTES", 0)]
)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_memory_limits_do_not_change_result(compiled, monkeypatch, family, limit):
    problem = build_free_problem(2, family, 9, 0.7)
    monkeypatch.setattr(allocation, *limit)
    assert_exact(run_selection(problem).ml_set, problem)


@pytest.mark.parametrize("seed", range(3))
def test_small_sizes_are_proven_with_more_columns_than_rows(compiled, seed):
    problem = build_free_problem(seed, "gaussian", 40, 0.8, n=25)
    problem.frame["x7"] = problem.frame.x3
    distinct = replace(problem, terms=[term for term in problem.terms if term != "x7"])
    assert_exact(run_selection(problem, max_size=4).ml_set, distinct, max_size=4)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize(
    "constraints",
    [
        {"keep": ["x5"], "groups": [["x0", "x3"], ["x1", "x6"]]},
        {"requires": {"x0": ["x7"], "x2": ["x1", "x4"], "x7": ["x3"]}, "max_size": 5},
        {"exclusive": [["x0", "x1", "x2"], ["x2", "x5"]], "requires": {"x4": ["x2"]}},
    ],
    ids=lambda constraints: "-".join(constraints),
)
def test_constraints_with_aliased_columns_match_oracle(compiled, family, constraints):
    problem = replace(build_free_problem(3, family, 8, 0.6, n=50), constraints=constraints)
    frame = problem.frame = problem.frame.round(2)
    frame["x4"], frame["x7"] = (frame.x0 - 2 * frame.x6).round(2), (-3 * frame.x1).round(2)
    result = check_problem(problem, top=7)
    assert (result.differences, result.tolerated, result.unproven_count) == ([], [], 0)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_ill_conditioned_raw_powers_match_oracle(compiled, family):
    problem = build_free_problem(3, family, 6, 0.3)
    problem.frame[["x0", "x1", "x2"]] = (1950.0 + np.arange(120) % 60)[:, None] ** [1, 2, 3]
    result = check_problem(problem)
    assert (result.differences, result.tolerated, result.unproven_count) == ([], [], 0)


def test_ties_among_perfect_fits_select_earliest_terms(compiled):
    problem = build_free_problem(4, "gaussian", 40, 0.5)
    problem.frame["y"] = problem.frame.x20 - problem.frame.x35
    table = run_selection(problem).ml_set
    assert table.proven.all()
    assert table.terms[12] == tuple(f"x{j}" for j in [*range(10), 20, 35])


def test_contradictory_rules_give_no_feasible_model():
    frame = build_free_problem(5, "gaussian", 3, 0).frame
    objective = LeastSquaresObjective(np.linalg.qr(frame, mode="r"), False, len(frame))
    rules = Rules(3, ((1,), (-1, 2), (-1, -2)), (True,) * 3, None)
    search = Search(SearchProblem(objective, [[0], [1], [2]], rules))
    search.run(None, n_jobs=1)
    assert search.proven.all()
    assert np.isinf(search.loss).all()


@pytest.mark.parametrize("kind", ["totals", "scales", "outliers"])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "negative_binomial"])
def test_refitted_loss_matches_search_loss(compiled, kind, family):
    problem = draw_problem(find_seed(kind, family))
    checker, selection = OracleChecker(problem), run_selection(problem, **problem.constraints)
    for size, loss in checker.get_losses(selection.ml_set).items():
        refit_loss = checker.get_losses(selection.select(size=size))
        assert abs(refit_loss - loss) <= checker.compute_tolerance(loss)


def test_single_precision_dependencies_need_no_python_fits(compiled):
    problem = build_free_problem(3, "poisson", 9, 0.3, n=300)
    frame = problem.frame
    frame["x2"] = (100 - frame.x0 - frame.x1).astype("float32").astype(float)
    frame["x7"] = (frame.x4 + 3 * frame.x5 + frame.x2).astype("float32").astype(float)
    selection, checker = run_selection(problem), OracleChecker(problem)
    checker.check_ml_set(selection.ml_set, finished=True)
    assert selection.ml_set.proven.all() and checker.result.differences == []
    assert not selection._selector.problem.layout.python_fits
