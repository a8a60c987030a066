"""The time limit, workers and progress bar of one search call."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np

from cmcformula.progress import PROGRESS_DELAY, make_progress_bar
from cmcformula.search.fitters import TreeFitter
from cmcformula.search.objective import NestedObjective, Objective
from cmcformula.search.problem import SearchProblem
from cmcformula.search.solver.parallel import count_workers
from cmcformula.search.solver.worker import TreeWorker

# Seconds between synchronisations of the workers' incumbents and progress bar updates.
_SYNC_INTERVAL, _FITS_PER_INTERVAL = 0.4, 20
# The approximate runtime in seconds after which a task is parallelised.
_MIN_PARALLEL_SECONDS = 0.05


class TimeBudget(AbstractContextManager):
    def __init__(
        self, problem: SearchProblem, time_limit: float | None, n_jobs: int | None,
        progress: bool | None, format_status: Callable[[], str],
    ) -> None:  # fmt: skip
        self.problem, self._start_time = problem, time.perf_counter()
        self.time_limit = np.inf if time_limit is None else time_limit
        self._n_jobs, self._progress, self._format_status = n_jobs, progress, format_status
        self.get_worker = lru_cache(3)(lambda objective: TreeWorker(problem.get_layout(objective)))
        self._bar: Any = None

    def __exit__(self, *exc_info: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def get_fitter(self, objective: Objective) -> TreeFitter:
        return self.get_worker(objective).fitter

    @property
    def fitter(self) -> TreeFitter:
        """The fitter of the nearest relaxation, which the primal heuristics use."""
        return self.get_fitter(self.problem.nearest_objective)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def remaining(self) -> float:
        return self.time_limit - self.elapsed

    @property
    def min_interval(self) -> float:
        """The minimum interval duration in seconds, to amortise refitting the stack on resuming."""
        return _FITS_PER_INTERVAL * 1e-9 * self.problem.fit_work

    def plan_interval(
        self, worker: TreeWorker, work_done: float, work_limit: float
    ) -> tuple[float, int]:
        """Return the next synchronisation interval's duration in seconds, and its worker count."""
        min_interval = self.min_interval
        # Interpreted kernels and a NestedObjective hold the GIL, so they use one worker.
        holds_gil = type(worker.layout.objective) is NestedObjective
        if self._n_jobs == 1 or work_limit <= 1e8 or (worker.is_compiled and holds_gil):
            return max(_SYNC_INTERVAL, min_interval), 1
        if not worker.is_compiled:
            seconds = _MIN_PARALLEL_SECONDS if self.elapsed < _SYNC_INTERVAL else _SYNC_INTERVAL
            return max(seconds, min_interval), 1
        if 1e-9 * work_done < max(_MIN_PARALLEL_SECONDS / 2, min_interval):
            return max(_MIN_PARALLEL_SECONDS, min_interval), 1
        return max(_SYNC_INTERVAL, min_interval), count_workers(self._n_jobs)

    def show_progress(self) -> None:
        if self._progress is False or self.elapsed < (0 if self._progress else PROGRESS_DELAY):
            return
        if self._bar is None:
            has_limit = np.isfinite(self.time_limit)
            suffix = " |{bar}| {n:.0f} of {total:.0f} s" if has_limit else ", {n:.0f} s"
            total = self.time_limit if has_limit else None
            self._bar = make_progress_bar(
                self._progress, total=total, bar_format="{desc}" + suffix, delay=0
            )
        self._bar.n = min(self.elapsed, self.time_limit)
        self._bar.set_description_str(self._format_status())
