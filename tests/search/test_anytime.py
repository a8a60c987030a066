"""Stopping and resuming the search."""

import _thread
import io
import itertools
import pickle
import signal
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from oracle.checks import OracleChecker, run_selection
from oracle.free import build_free_problem, find_best_subsets
from oracle.problems import draw_problem, find_seed

from cmcformula import cmc, glm, step
from cmcformula.kernels import machine_code, routine
from cmcformula.search import Goal, Search
from cmcformula.search.scheduling import scheduler
from cmcformula.search.solver import budget, usage, worker

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

MIN_TIME_LIMIT = 1e-9


@pytest.fixture
def incremental_search(monkeypatch):
    """A generator function that yields the selection after each short run, until it is proven."""

    def iter_selections(problem):
        # The clock advances only when it is read, so the timeouts are deterministic.
        monkeypatch.setattr(time, "perf_counter", itertools.count(0, 1e-3).__next__)
        monkeypatch.setattr(worker, "_WORK_PER_CALL", 100)
        rng = np.random.default_rng(1)
        yield (
            selection := run_selection(problem, time_limit=MIN_TIME_LIMIT, **problem.constraints)
        )
        for run_index in range(60):
            if selection.ml_set.proven.all():
                return
            monkeypatch.setattr(worker, "_WORK_PER_CALL", 10 ** rng.uniform(2, 5))
            yield selection.resume(1e-3 * 1.3**run_index)

    return iter_selections


@pytest.mark.parametrize(
    "kind", ["collinear", "totals", "nested", "separated", "outliers", "scales"]
)
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "negative_binomial"])
def test_ml_set_is_valid_at_every_timeout(compiled, incremental_search, kind, family):
    problem = draw_problem(find_seed(kind, family))
    checker = OracleChecker(problem)
    for selection in incremental_search(problem):
        checker.check_ml_set(selection.ml_set)
    checker.check_ml_set(selection.ml_set, finished=True)
    assert selection.ml_set.proven.all()
    assert checker.result.differences == []


@pytest.mark.parametrize(("family", "p"), [("gaussian", 16), ("poisson", 10)])
def test_bounds_are_monotone_and_survive_pickling(compiled, incremental_search, family, p):
    problem = build_free_problem(12, family, p, 0.8)
    min_deviances, best = find_best_subsets(problem)
    lr = (
        len(problem.frame) * np.log(min_deviances / min_deviances[-1])
        if p == 16
        else min_deviances - min_deviances[-1]
    )
    previous_bounds, unfinished = np.zeros(p + 1), []
    for selection in incremental_search(problem):
        table = selection.ml_set
        assert (table.lr_bound <= lr[table.index] + 1e-7).all()
        assert (table.lr_bound >= previous_bounds[table.index] - 1e-7).all()
        assert all(terms == best[size] for size, terms in table.terms[table.proven].items())
        previous_bounds[table.index] = table.lr_bound
        unfinished += [pickle.dumps(selection)] * (not table.proven.all())
    assert len(unfinished) > 2
    assert pickle.loads(unfinished[-1]).resume(None).ml_set.terms.tolist() == best


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("calls", [1, 3, 6])
def test_switch_to_machine_code_during_search_preserves_result(
    compiled, monkeypatch, family, calls
):
    problem, countdown = build_free_problem(18, family, 9, 0.8), itertools.count(calls, -1)
    tree = machine_code.get_machine_code(worker.explore_tree)

    def ensure_loaded(codes):
        return codes[0] is tree and next(countdown) <= 0

    monkeypatch.setattr(worker, "_INTERPRETED_WORK_PER_CALL", 500)
    monkeypatch.setattr(routine, "ensure_loaded", ensure_loaded)
    table = run_selection(problem).ml_set
    assert next(countdown) < 0
    np.testing.assert_allclose(table.deviance, find_best_subsets(problem)[0], rtol=1e-9)


def build_search(problem):
    return Search(run_selection(problem, time_limit=MIN_TIME_LIMIT)._selector.problem)


def test_goal_is_met_without_proving_every_size(compiled):
    problem, penalty = build_free_problem(13, "gaussian", 50, 0.8), 5.0 * np.arange(51)
    partial, complete = build_search(problem), build_search(problem)
    goals = {"penalized": Goal(lambda loss: (loss + penalty).min() - penalty)}
    partial.run(None, goals=goals, only_goals=True, n_jobs=1)
    complete.run(None, n_jobs=1)
    size = (complete.loss + penalty).argmin()
    assert not partial.proven.all()
    assert np.array_equal(partial.units[size], complete.units[size])
    assert (partial.bound + penalty >= (complete.loss + penalty)[size] - 1e-8).all()
    assert (partial.bound <= complete.loss * (1 + 1e-9)).all()


@pytest.fixture
def sigint_handler():
    """Install Python's SIGINT handler, since a shell's background process ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_keyboard_interrupt_stops_workers_and_preserves_results(
    compiled, sigint_handler, monkeypatch, n_jobs
):
    search = build_search(build_free_problem(16, "gaussian", 110, 0.9, n=150))
    explore, active, interrupt_lock = worker.TreeWorker.explore_nodes, set(), threading.Lock()

    def explore_and_interrupt(self, *arguments):
        active.add(threading.current_thread())
        is_due = len(active) > 1 if n_jobs > 1 else search.proven.any()
        if is_due and interrupt_lock.acquire(blocking=False):
            _thread.interrupt_main()
        return explore(self, *arguments)

    monkeypatch.setattr(worker.TreeWorker, "explore_nodes", explore_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        search.run(None, n_jobs=n_jobs)
    for thread in active - {threading.main_thread()}:
        thread.join(30)
        assert not thread.is_alive()
    assert np.isfinite(search.loss).any()
    assert (search.bound <= search.loss).all()
    assert not search.proven.all()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_bar_is_shown_only_in_terminal(compiled, monkeypatch, terminal):
    search, stream = build_search(build_free_problem(17, "gaussian", 10, 0.5)), io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(budget, "PROGRESS_DELAY", 0.0)
    search.run(60)
    assert ("sizes proven" in stream.getvalue()) == terminal


def build_intractable_data():
    """Return spectrum-like data: 120 nearly collinear columns, all with nonzero coefficients."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 120)).cumsum(axis=1)
    y = x @ np.resize([1, -1], 120) + 12 * rng.normal(size=200)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def test_unfinished_summary_reports_valid_criterion_bound(compiled, incremental_search):
    problem = build_free_problem(12, "gaussian", 16, 0.8)
    min_deviances, gap_count = find_best_subsets(problem)[0], 0
    n = len(problem.frame)
    best = (n * np.log(2 * np.pi * np.e * min_deviances / n) + 2 * (np.arange(17) + 2)).min()
    for selection in incremental_search(problem):
        if gap := selection._overview.choices[0].gap:
            assert gap.value <= best + 1e-9 <= selection.selections.value["AIC"] + 2e-9
            assert f"{gap.value:.2f}" in str(selection.summary()).partition("At best")[2]
            gap_count += 1
    assert gap_count and selection.selections.value["AIC"] == pytest.approx(best)


def test_intractable_search_stops_early_and_is_no_worse_than_step(compiled, monkeypatch):
    monkeypatch.setattr(
        usage.HeuristicUsage, "has_stalled", property(lambda self: self.runtime > 1)
    )
    data = build_intractable_data()
    selection = cmc("y ~ .", data, criteria="bic", time_limit=60, n_jobs=1)
    summary = " ".join(str(selection.summary()).split())
    assert "It ended early" in summary and "Proving every size may take" in summary
    forward = step(glm("y ~ 1", data), selection.full, k=np.log(200), trace=False)
    assert selection.selections.value["BIC"] <= forward.bic + 1e-6
    assert "It ended early" not in " ".join(str(selection.resume(0.5).summary()).split())


def test_goal_resumed_from_all_sizes_search_is_exact(compiled, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(0, 1e-3).__next__)
    monkeypatch.setattr(worker, "_WORK_PER_CALL", 300)
    monkeypatch.setattr(scheduler, "_INITIAL_WORK", 1)
    for seed, goal_delay in itertools.product(range(4), (0.02, 0.1)):
        monkeypatch.setattr(scheduler, "_GOAL_DELAY", goal_delay)
        problem = build_free_problem(seed, "gaussian", 14, 0.9)
        best = find_best_subsets(problem)[1]
        assert run_selection(problem, criteria=None, time_limit=None).ml_set.terms.tolist() == best
