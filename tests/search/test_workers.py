"""A parallel search gives the same result as a serial one."""

import os
import signal
import threading

import joblib
import pytest
from distributed import Client, LocalCluster, get_task_stream
from oracle.checks import run_selection
from oracle.free import build_free_problem

from cmcformula.search.solver import budget, parallel, proof
from cmcformula.search.solver.parallel import count_workers

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@pytest.fixture
def worker_counts(compiled, monkeypatch):
    """The worker count of each parallel round, with zero startup delay and sync interval."""
    counts = []

    def explore_and_record(*arguments):
        counts.append(arguments[-1])
        return parallel.explore_in_parallel(*arguments)

    monkeypatch.setattr(proof, "explore_in_parallel", explore_and_record)
    monkeypatch.setattr(budget, "_MIN_PARALLEL_SECONDS", 0.0)
    monkeypatch.setattr(budget, "_SYNC_INTERVAL", 0.0)
    return counts


def find_best_terms(problem, n_jobs):
    table = run_selection(problem, n_jobs=n_jobs, time_limit=None).ml_set
    assert table.proven.all()
    return table.terms.tolist()


@pytest.mark.parametrize(("family", "p"), [("gaussian", 45), ("binomial", 32)])
def test_result_is_independent_of_thread_count(worker_counts, family, p):
    problem = build_free_problem(14, family, p, 0.85, n=200)
    problem.frame["x5"] = problem.frame.x2
    assert find_best_terms(problem, 1) == find_best_terms(problem, 2) == find_best_terms(problem, 5)
    assert {2, 5} <= set(worker_counts)


def test_dask_result_is_unchanged_by_worker_failure(worker_counts, monkeypatch):
    problem = build_free_problem(15, "gaussian", 50, 0.85, n=200)
    expected, explore = find_best_terms(problem, 1), proof.explore_in_parallel
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        killed_pid = next(iter(client.run(os.getpid).values()))

        def explore_and_kill(*arguments):
            if len(worker_counts) == 3:
                threading.Timer(0.005, os.kill, (killed_pid, signal.SIGTERM)).start()
            return explore(*arguments)

        monkeypatch.setattr(proof, "explore_in_parallel", explore_and_kill)
        with get_task_stream() as stream, joblib.parallel_config(backend="dask"):
            assert find_best_terms(problem, None) == expected
        assert len(worker_counts) >= 4
        assert len({task["worker"] for task in stream.data}) >= 2
        assert killed_pid not in client.run(os.getpid).values()


def test_default_worker_count_is_cpu_count_or_joblib_config():
    assert count_workers(None) == joblib.cpu_count()
    with joblib.parallel_config(n_jobs=3):
        assert (count_workers(None), count_workers(5)) == (3, 5)
