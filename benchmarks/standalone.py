"""Benchmarks without a peer package."""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.measurement import (
    Table,
    format_agreement,
    format_proven_sizes,
    monitor_memory,
    time_call,
)
from benchmarks.problems import HARD_PROBLEMS, make_problem, simulate_family_responses
from cmcformula import CmcWarning, cmc

_SMALL = "gaussian-dense-200-8-0.5", "binomial-dense-200-8-0.5", "poisson-dense-200-8-0.5"
_FIRST_CALL = """
import sys, time
started = time.perf_counter()
from cmcformula import cmc
print(time.perf_counter() - started)
import pandas
data = pandas.read_pickle(sys.argv[1])
started = time.perf_counter()
for _ in range(2):
    str(cmc("y ~ .", data, sys.argv[2]).summary())
    print(time.perf_counter() - started)
    started = time.perf_counter()
"""


def run_hard_problems(seed: int) -> Table:
    """Time problems too large for the peers, 36 terms with interactions, and attrition."""
    cases = [(name, "y ~ .") for name in HARD_PROBLEMS]
    cases += [("binomial-dense-2000-8-0.5", "y ~ .^2"), ("binomial-attrition", "y ~ .")]
    rows = []
    for name, formula in cases:
        with warnings.catch_warnings(action="ignore", category=CmcWarning):
            seconds, selection = time_call(partial(cmc, formula, *make_problem(name, seed)))
        row = {"Problem": name, "Formula": f"`{formula}`", "cmc, s": seconds}
        rows.append(row | {"Sizes proven": format_proven_sizes(selection)})
    return Table("Hard problems, default threads", rows)


@threadpool_limits.wrap(1)
def run_families(seed: int) -> Table:
    """Time probit, cloglog, Gamma and negative binomial, against logit and Poisson."""
    rows = []
    for family, link, data in simulate_family_responses(seed):
        seconds, selection = time_call(partial(cmc, "y ~ .", data, family, link=link, n_jobs=1))
        if link == "logit" or family == "poisson":
            canonical = seconds
        row = {"Family": family, "Link": link, "cmc, s": seconds}
        ratio = {"Times logit or Poisson": seconds / canonical}
        rows.append(row | ratio | {"Sizes proven": format_proven_sizes(selection)})
    return Table("Families: n = 1,000, p = 20, one thread", rows)


def run_small_problems(seed: int) -> Table:
    """Time selection and summary with 8 terms and 200 rows."""
    rows = []
    for name in _SMALL:
        call = partial(cmc, "y ~ .", *make_problem(name, seed))
        seconds, _ = time_call(lambda call=call: str(call().summary()))
        rows.append({"Problem": name, "cmc and summary, ms": 1000 * seconds})
    return Table("Small problems, warm", rows)


def run_long_problems(seed: int) -> Table:
    """Measure time and memory of logistic selection on 100,000 and 1,000,000 rows."""
    rows, times = [], []
    for n in (100_000, 1_000_000):
        data, family = make_problem(f"binomial-dense-{n}-20-0.5", seed)
        with monitor_memory() as memory:
            seconds, selection = time_call(partial(cmc, "y ~ .", data, family), min_seconds=0)
        times.append(seconds)
        added = memory.peak - memory.before
        row = {"Rows": f"{n:,}", "cmc, s": seconds, "Peak memory added, MB": added}
        ratio = {"Times the design matrix": added / (n * 21 * 8 / 1e6)}
        rows.append(row | ratio | {"Sizes proven": format_proven_sizes(selection)})
    note = f"Ten times the rows take {times[1] / times[0]:.1f}x the time."
    return Table("Many rows: logistic, p = 20, default threads", rows, [note])


@threadpool_limits.wrap(1)
def run_threads_benchmark(seed: int) -> Table:
    """Compare two threads with one, on the smallest problem that takes at least 5 s."""
    for p in range(55, 105, 5):
        name = f"gaussian-dense-1000-{p}-0.5"
        call = partial(cmc, "y ~ .", *make_problem(name, seed), time_limit=None)
        serial_time, serial = time_call(partial(call, n_jobs=1), min_seconds=0)
        if serial_time >= 5:
            break
    parallel_time, parallel = time_call(partial(call, n_jobs=2), min_seconds=0)
    row = {"Problem": name, "One thread, s": serial_time, "Two threads, s": parallel_time}
    row["Ratio"] = serial_time / parallel_time
    row["Answers"] = format_agreement(serial.ml_set["terms"].equals(parallel.ml_set["terms"]))
    return Table("Threads", [row])


def run_bootstrap(seed: int) -> Table:
    """Time 200 bootstrap selections of a 15-term logistic model with n = 1,000."""
    selection = cmc("y ~ .", *make_problem("binomial-dense-1000-15-0.5", seed))
    rows = []
    for n_jobs in (1, None):
        seconds, _ = time_call(partial(selection.bootstrap, 200, seed=seed, n_jobs=n_jobs))
        rows.append({"Threads": n_jobs or "default", "200 resamples, s": seconds})
    return Table("Bootstrap: logistic, n = 1,000, 15 terms", rows)


def run_first_call(seed: int) -> Table:
    """Time the import and first call in a new process, with a cold and a warm kernel cache."""
    rows = []
    names = "gaussian-sparse-1000-50-0.5", "binomial-sparse-1000-25-0.5", "binomial-attrition"
    for name in (*_SMALL[:2], *names):
        data, family = make_problem(name, seed)
        with tempfile.TemporaryDirectory() as directory:
            data.to_pickle(file := Path(directory, "data.pickle"))
            command = [sys.executable, "-Wignore", "-c", _FIRST_CALL, str(file), family]
            (import_time, cold, _), (_, cached, warm) = (
                map(float, subprocess.check_output(command, env=environment).split())
                for environment in (os.environ | {"NUMBA_CACHE_DIR": directory}, os.environ)
            )
        row = {"Problem": name, "Import, s": import_time, "Empty cache, s": cold}
        rows.append(row | {"Code on disk, s": cached, "Second call, s": warm})
    return Table("First calls, with the summary", rows, ["Call times exclude the import."])
