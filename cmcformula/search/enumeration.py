"""Enumerates every admissible model up to a cutoff bound, with the branch-and-bound tree."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cmcformula.numerics.linalg import Bools, Floats, Ints
from cmcformula.search.layout import pack_rules
from cmcformula.search.problem import SearchProblem
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.solver.proof import ProofTask
from cmcformula.search.solver.worker import WorkerOptions
from cmcformula.search.tree.state import IN
from cmcformula.space.rules import Rules

_MAX_BATCH_SIZE = 1 << 16

# Maps (losses, sizes) to criterion values, or (criterion values, sizes) to losses.
type CriterionTransform = Callable[[Floats, Ints], Floats]


@dataclass(frozen=True)
class SolutionPool:
    """One model per row. The pool may be incomplete if `timed_out` or `has_failed_fit`."""

    units: Bools
    size: Ints
    loss: Floats
    timed_out: bool
    has_failed_fit: bool

    @property
    def is_complete(self) -> bool:
        return not (self.timed_out or self.has_failed_fit)


def enumerate_models(
    problem: SearchProblem,
    cutoffs: Floats,
    *,
    time_limit: float | None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    max_models: int | None = None,
    penalty: tuple[CriterionTransform, CriterionTransform] | None = None,
) -> SolutionPool:
    """Return every admissible model whose loss is at most the cutoff of its size.

    With `max_models` and `penalty`, a pair of transforms from losses to criterion values and back,
    return only the best `max_models` by that criterion, and their ties.
    """
    tree_cutoffs = cutoffs[problem.offset :][: problem.size_count]
    with TimeBudget(problem, time_limit, n_jobs, progress, lambda: "listing models") as budget:
        return _collect_solutions(budget, problem.rules, tree_cutoffs, max_models, penalty)


def enumerate_minimal_models(
    problem: SearchProblem,
    cutoff: float,
    *,
    time_limit: float | None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> SolutionPool:
    """Return the admissible models with loss <= `cutoff` that contain no other such model."""
    rules, parts, has_failed_fit = problem.rules, [], False
    widths = np.array([max(len(columns), 1) for columns in problem.columns], dtype=np.int64)
    with TimeBudget(problem, time_limit, n_jobs, progress, lambda: "listing models") as budget:
        for size in range(problem.size_count):
            cutoffs = np.where(np.arange(size + 1) == size, cutoff, -np.inf)
            pool = _collect_solutions(budget, rules, cutoffs)
            # With aliasing, a model can contain another of the same size.
            counts, is_minimal = pool.units.sum(axis=1), np.ones(len(pool.size), dtype=bool)
            for index in np.flatnonzero(pool.units @ widths > size).tolist():
                is_subset = ~pool.units[:, ~pool.units[index]].any(axis=1)
                is_minimal[index] = not (is_subset & (counts < counts[index])).any()
            units = pool.units[is_minimal]
            parts.append((units, pool.size[is_minimal], pool.loss[is_minimal]))
            has_failed_fit |= pool.has_failed_fit
            if pool.timed_out or (counts == 0).any():
                break
            # Excluding the supersets of these models prunes the larger sizes.
            exclusions = (tuple((-1 - np.flatnonzero(model)).tolist()) for model in units)
            rules = replace(rules, clauses=(*rules.clauses, *exclusions))
    units, sizes, loss = map(np.concatenate, zip(*parts, strict=True))
    return SolutionPool(units, sizes, loss, pool.timed_out, has_failed_fit)


def _collect_solutions(
    budget: TimeBudget,
    rules: Rules,
    cutoffs: Floats,
    max_models: int | None = None,
    penalty: tuple[CriterionTransform, CriterionTransform] | None = None,
) -> SolutionPool:
    incumbents = Incumbents(budget.problem.ties, np.full(len(cutoffs), np.inf))
    offset = budget.problem.offset
    sizes = np.arange(len(cutoffs)) + offset
    models: dict[bytes, tuple[Ints, int, float]] = {}
    top_values: list[float] = []  # a heap of the best `max_models` criterion values, negated

    def tighten_cutoffs(cutoffs: Floats) -> None:
        tolerance = incumbents.compute_tolerance(cutoffs)
        incumbents.cutoff[:] = np.minimum(incumbents.cutoff, cutoffs + tolerance)

    def add_solutions(status: Ints, size: Ints, loss: Floats) -> None:
        new_indices, start_time = [], budget.elapsed
        for index in np.flatnonzero(loss < incumbents.cutoff[size]).tolist():
            # Several relaxations can return the same model, which must be ranked only once.
            if (key := status[index].tobytes()) not in models:
                new_indices.append(index)
            elif loss[index] >= models[key][2]:
                continue
            models[key] = status[index], size[index], loss[index]
        if new_indices and max_models and penalty:
            for value in penalty[0](loss[new_indices], size[new_indices] + offset).tolist():
                push = heapq.heappush if len(top_values) < max_models else heapq.heappushpop
                push(top_values, -value)
            if len(top_values) == max_models:
                tighten_cutoffs(penalty[1](np.full(len(sizes), -top_values[0]), sizes))
        # Reserve an equal duration for the caller to rank and label these models.
        budget.time_limit -= budget.elapsed - start_time

    tighten_cutoffs(cutoffs)
    proof = ProofTask(budget.problem, *pack_rules(rules), incumbents, incumbents.cutoff)
    proof.add_solutions = add_solutions
    batch_size = min(2 * max_models + 64, _MAX_BATCH_SIZE) if max_models else _MAX_BATCH_SIZE
    options = WorkerOptions(enumerates=True, cutoff_margin=np.inf, max_solutions=batch_size)
    proof.run_until_limit(budget, options)
    accepted = [model for model in models.values() if model[2] < incumbents.cutoff[model[1]]]
    units = np.array([model[0] == IN for model in accepted], dtype=bool)
    return SolutionPool(
        units.reshape(len(accepted), rules.n_units),
        np.array([model[1] + offset for model in accepted], dtype=np.int64),
        np.array([model[2] for model in accepted], dtype=float),
        timed_out=bool(proof.open_nodes),
        has_failed_fit=bool((proof.failed_fit_bound < incumbents.cutoff).any()),
    )
