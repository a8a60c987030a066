"""Parallel execution of selections as joblib tasks, and collection of their warnings."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from joblib import Parallel, delayed
lazy from joblib.parallel import get_active_backend
lazy from threadpoolctl import threadpool_limits

from cmcformula.criteria import Criterion, make_unique_label
from cmcformula.errors import (
    CmcError,
    ResamplingWarning,
    TimeLimitWarning,
    UnprovenWarning,
    emit_warning,
)
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.progress import make_progress_bar
from cmcformula.search.solver.parallel import count_workers
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions

TIME_LIMIT = 10.0
_BLAS_LIMITED = threading.Lock()


def make_random_generator(seed: Any) -> np.random.Generator:
    """Convert the `seed` argument to a numpy Generator."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**31)  # RandomState does not support spawn()
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise CmcError(
            f"seed must be a non-negative integer or a numpy Generator, not {seed!r}"
        ) from error


def run_tasks[Result](
    task: Callable[[Any], Result], inputs: Sequence[Any], name: str, options: SearchOptions
) -> list[Result]:
    """Apply `task` to `inputs` in parallel and return the results in order.

    Threads are the default because the search releases the GIL and they have no startup cost;
    ``joblib.parallel_config`` overrides the backend, and `n_jobs` if it is None.
    """
    supports_generator = get_active_backend(prefer="threads")[0].supports_return_generator
    return_as = "generator" if supports_generator else "list"
    parallel = Parallel(count_workers(options.n_jobs), prefer="threads", return_as=return_as)
    with ExitStack() as stack:
        # Limit BLAS to one thread, unless a concurrent call already does. A second limiter would
        # record 1 as the original limit, and could restore it after the first.
        if _BLAS_LIMITED.acquire(blocking=False):
            stack.callback(_BLAS_LIMITED.release)
            stack.enter_context(threadpool_limits(1, "blas"))
        results = parallel(delayed(task)(item) for item in inputs)
        return list(
            make_progress_bar(options.progress, iterable=results, desc=name, total=len(inputs))
        )


class RunResult(NamedTuple):
    """The result of one selection: each criterion's size and units, or None if it has no choice."""

    sizes: tuple[int | None, ...]
    units: tuple[tuple[int, ...] | None, ...]
    lost_level: bool = False
    separated: bool = False
    unproven: bool = False
    timed_out: bool = False
    failure: str = ""


def run_selection(
    make_selector: Callable[[], Selector],
    original: Selector,
    time_limit: float | None,
    only_goals: bool,
    checks_separation: bool = True,
    max_sizes: Sequence[int] = (),
) -> RunResult:
    """Run the selection on a variant of `original`. A CmcError is recorded in `failure`.

    With `max_sizes`, the choices are the largest models of the ML set within those sizes.
    """
    try:
        selector = make_selector()
        selector.run_search(SearchOptions(time_limit, 1, progress=False), only_goals=only_goals)
        choices = [selector.choose_model(criterion) for criterion in selector.criteria]
        sizes = tuple(choice.size for choice in choices)
        if max_sizes:
            found = np.flatnonzero(np.isfinite(selector.ml_set.loss)).tolist()
            sizes = tuple(
                max((k for k in found if k <= limit), default=None) for limit in max_sizes
            )
        models = tuple(get_units(selector, size) for size in sizes)
        distinct = [units for units in dict.fromkeys(models) if units is not None]
        # Separation persists in any larger model, so one fit of the union usually rules it out.
        separated = (
            checks_separation
            and selector.likelihood.make_fold_scorer().can_be_unbounded
            and selector.fit_units(sorted(set().union(*distinct))).unbounded
            and any(selector.fit_units(units).unbounded for units in distinct)
        )
    except CmcError as error:
        no_choices = (None,) * len(max_sizes or original.criteria)
        return RunResult(no_choices, no_choices, failure=str(error))
    proven = all(c.proven for c in choices) and (only_goals or selector.ml_set.proven.all())
    saturated = original.sizes.rank >= original.obs.n
    lost_level = not saturated and selector.sizes.rank < original.sizes.rank
    timed_out = not proven and selector.timed_out
    return RunResult(sizes, models, lost_level, separated, not proven, timed_out)


def get_units(selector: Selector, size: int | None) -> tuple[int, ...] | None:
    """Return the units of the best model of `size`, or None if `size` is None."""
    return None if size is None else tuple(np.flatnonzero(selector.search.units[size]).tolist())


def build_warning_table(runs: Sequence[RunResult], name: str) -> pd.DataFrame:
    """Tabulate the flags of `runs`. Raise if all failed; warn if any failed or is unproven."""
    failures = [run.failure for run in runs if run.failure]
    if len(failures) == len(runs):
        raise CmcError(f"the selection failed in every {name}: {failures[0]}")
    flags = ("lost_level", "separated", "unproven")
    table = pd.DataFrame({flag: [bool(getattr(run, flag)) for run in runs] for flag in flags})
    table["failed"] = [bool(run.failure) for run in runs]
    total = f"of {len(runs)} {name}s"
    if failures:
        message = f"the selection failed in {len(failures)} {total}: {failures[0]}"
        emit_warning(message, ResamplingWarning)
    if n_timed_out := sum(run.timed_out for run in runs):
        emit_warning(
            f"the search reached its time limit in {n_timed_out} {total} and used the best models "
            "found, which can depend on the machine's speed; raise time_limit",
            TimeLimitWarning,
        )
    if n_unreliable := table["unproven"].sum() - n_timed_out:
        emit_warning(
            f"some models could not be fitted reliably in {n_unreliable} {total}, so the choices "
            "there are not proven; another link may help",
            UnprovenWarning,
        )
    return table.rename_axis(name)


def build_criterion_index(criteria: Sequence[Criterion], likelihood: Likelihood) -> pd.Index:
    if not criteria:
        raise CmcError("criteria is empty; pass at least one, such as 'bic'")
    prefix = likelihood.wording.criterion_prefix
    return pd.Index([make_unique_label(c, criteria, prefix) for c in criteria], name="criterion")
