"""The search for the ML set: schedules the proofs, and tracks the primal and dual bounds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmcformula.numerics.linalg import Bools, Floats
from cmcformula.search.heuristics.local_search import compute_branching_bias
from cmcformula.search.heuristics.primal import PrimalHeuristics
from cmcformula.search.heuristics.stepwise import ScoreFunction
from cmcformula.search.layout import pack_rules
from cmcformula.search.objective import NestedObjective, SmoothObjective
from cmcformula.search.problem import SearchProblem
from cmcformula.search.scheduling.tree_size import estimate_probing_work, estimate_remaining_work
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.solver.proof import ProofTask
from cmcformula.search.solver.usage import TaskUsage
from cmcformula.search.solver.worker import WorkerOptions
from cmcformula.search.tree.state import IN


@dataclass(frozen=True)
class Goal:
    """A proof target: `cutoffs` maps incumbent losses to the dual bounds required, by size.

    If the goal is the model that minimises `score`, the primal heuristics minimise it too.
    """

    cutoffs: Callable[[Floats], Floats]
    score: ScoreFunction | None = None


# A goal's proof state and usage are stored under its key.
type Goals = Mapping[Hashable, Goal]

# The work limits of the initial phase, in which most searches finish without scheduling.
_INITIAL_WORK, _INITIAL_GOAL_WORK = 3e7, 1e7
# Added to the initial work limit: the approximate cost of the heuristics, in fits per size.
_FITS_PER_SIZE = 1
# The number of leading goals that get _PRIMARY_WEIGHT: they are the most used selections.
_PRIMARY_GOAL_COUNT = 3
# Scheduling weights: the relative runtime of each kind of task.
_PRIMARY_WEIGHT, _SECONDARY_WEIGHT = 1.0, 0.01
_SINGLE_SIZE_WEIGHT, _ALL_SIZES_WEIGHT, _HEURISTIC_WEIGHT = 0.06, 0.4, 0.9
# Seconds before goals are scheduled. A search that finishes sooner would not benefit.
_GOAL_DELAY = 1.0
# A goal is intractable if its estimate exceeds the remaining time by this factor.
_INTRACTABLE_RATIO = 100.0
# The maximum fraction of the elapsed time for an unscheduled tree-size estimate.
_ESTIMATE_FRACTION = 0.05
# The time limit of an estimate that is made only for reporting.
_ESTIMATE_SECONDS = 0.5
# Fractions of a wide search's time limit: for the initial proofs, and for local search.
_INITIAL_FRACTION, _HEURISTIC_FRACTION = 0.2, 0.35
# The restart count if columns outnumber rows, where most sizes are searched only heuristically.
_RESTARTS = 48
# A relative loss difference that exceeds any fit's convergence error.
_MONOTONICITY_TOLERANCE = 1e-6
_ALL_SIZES = "every size"


@dataclass(frozen=True)
class _ProofTarget:
    """A schedulable proof. `name` is a goal's key, a size or `_ALL_SIZES`."""

    name: object
    cutoff: Any = np.inf  # by size, or one float for all
    weight: float = 1.0


class Search:
    """The incumbent and the dual bound of each model size.

    Arrays are indexed by size. `sizes` may list those for which an admissible model exists.
    """

    def __init__(self, problem: SearchProblem, sizes: Sequence[int] | None = None) -> None:
        self._problem, count = problem, problem.size_count
        all_sizes = np.arange(count) + problem.offset
        is_feasible = np.isin(all_sizes, all_sizes if sizes is None else sizes)
        self._incumbents = Incumbents(problem.ties, np.where(is_feasible, np.inf, -np.inf))
        self._clauses, self._root = pack_rules(problem.presolved_rules)
        self._heuristics = PrimalHeuristics(self._clauses, self._root, self._incumbents)
        self._lower_bound = np.where(is_feasible, -np.inf, np.inf)
        self._failed_fit_bound = np.full(count, np.inf)
        self._proofs: dict[object, ProofTask] = {}
        self._usage: defaultdict[object, TaskUsage] = defaultdict(TaskUsage)
        self._branching_bias: Floats | None = None
        self._is_first_run = True
        # Whether the last run left open targets, and whether it also ended before its time limit.
        self.is_incomplete = self.stopped_early = False

    @property
    def loss(self) -> Floats:
        """The incumbents' losses; infinite where none is known."""
        return self._pad_sizes(self._incumbents.loss, np.inf)

    def _pad_sizes(self, by_size: np.ndarray, fill: float) -> np.ndarray:
        """Prepend `problem.offset` rows of `fill`, for the sizes that have no model."""
        padding = np.full((self._problem.offset, *by_size.shape[1:]), fill, dtype=by_size.dtype)
        return np.concatenate([padding, by_size])

    @property
    def has_better_submodel(self) -> bool:
        """Whether a submodel has a lower loss than the full model, whose fit is then suboptimal."""
        min_loss = self._incumbents.loss.min()
        margin = _MONOTONICITY_TOLERANCE * (self._problem.layout.scale + abs(min_loss))
        margin += self._incumbents.compute_tolerance(min_loss)
        return bool(min_loss + margin < self._problem.full_loss)

    @property
    def is_monotone(self) -> bool:
        """Whether a model's loss bounds its submodels'. If not, every model must be fitted."""
        objective = self._problem.objective
        return not isinstance(objective, NestedObjective) or objective.is_monotone

    @property
    def _has_valid_bounds(self) -> bool:
        """False if the bounds assumed monotonicity and a submodel has violated it."""
        return not (self.has_better_submodel and self.is_monotone)

    @property
    def full_loss(self) -> float:
        """The minimum known loss of the full model, which includes those of its submodels."""
        min_loss = self._incumbents.loss.min()
        return float(min_loss if self.has_better_submodel else self._problem.full_loss)

    @property
    def units(self) -> Bools:
        return self._pad_sizes(self._incumbents.status == IN, False)

    @property
    def proven(self) -> Bools:
        """By size: whether the incumbent is proven optimal, or the size proven infeasible."""
        loss = self._incumbents.loss
        has_no_failure = self._failed_fit_bound >= loss - self._incumbents.compute_tolerance(loss)
        is_closed = self._lower_bound >= self._incumbents.cutoff
        return self._pad_sizes(is_closed & has_no_failure & self._has_valid_bounds, True)

    @property
    def bound(self) -> Floats:
        """By size: the dual bound on the loss of any admissible model; it may be -inf."""
        lower_bound = self._pad_sizes(np.minimum(self._lower_bound, self._failed_fit_bound), np.inf)
        lower_bound = lower_bound if self._has_valid_bounds else np.full_like(lower_bound, -np.inf)
        return np.where(self.proven, self.loss, np.minimum(lower_bound, self.loss))

    def run(
        self, time_limit: float | None, *, goals: Goals = frozendict(), only_goals: bool = False,
        n_jobs: int | None = None, progress: bool | None = None,
    ) -> None:  # fmt: skip
        """Search until all targets are proven or `time_limit` is reached; call again to resume.

        Earlier goals have higher weights, and `only_goals` omits all other targets. A first run
        stops early if all remaining targets are intractable.
        """
        only_goals &= self.is_monotone
        with TimeBudget(self._problem, time_limit, n_jobs, progress, self._format_status) as budget:
            if self._problem.is_wide:
                # With more columns than rows, relaxations give no bound: prove small sizes only.
                self._run_local_search(budget)
                self._prove_smallest_sizes(budget, min(_INITIAL_FRACTION * budget.time_limit, 1.0))
                self._run_local_search(budget, _RESTARTS)
                self._prove_smallest_sizes(budget)
            else:
                self._search_tall(budget, goals, only_goals)
            self.is_incomplete = bool(self._list_open_targets(goals, only_goals))
            self.stopped_early = self.is_incomplete and bool(budget.remaining > 0)
            self._is_first_run = False

    def estimate_remaining_time(self, name: Hashable = _ALL_SIZES) -> float:
        """Estimate the single-worker time in seconds to finish proof `name`; NaN if unknown."""
        usage = self._usage[_ALL_SIZES]
        if np.isnan(usage.estimated_total) and (proof := self._get_proof(_ProofTarget(_ALL_SIZES))):
            budget = TimeBudget(self._problem, _ESTIMATE_SECONDS, 1, False, self._format_status)
            self._update_estimate(budget, proof, usage)
        return float(np.minimum(self._usage[name].remaining_time, usage.remaining_time))

    def _search_tall(self, budget: TimeBudget, goals: Goals, only_goals: bool) -> None:
        if self._is_first_run and self._run_initial_phase(budget, only_goals):
            return
        heuristic_usage, next_check = self._heuristics.usage, 0.0 if self._is_first_run else np.inf
        while budget.remaining > 0 and (targets := self._list_open_targets(goals, only_goals)):
            if heuristic_usage.has_stalled and budget.elapsed > next_check:
                if self._is_intractable(budget, targets):
                    return
                next_check = 1.5 * budget.elapsed
            all_sizes = self._usage[_ALL_SIZES]
            if not only_goals and all_sizes.runtime < _GOAL_DELAY and not all_sizes.is_long_running:
                targets = [target for target in targets if target.name not in goals]
            target = min(targets, key=self._compute_weighted_runtime)
            # With no primary goal open, the heuristics get a weight near _SINGLE_SIZE_WEIGHT.
            has_primary = any(each.weight == _PRIMARY_WEIGHT for each in targets)
            weight = _HEURISTIC_WEIGHT if has_primary else _HEURISTIC_WEIGHT / 10
            if heuristic_usage.weighted_runtime / weight < self._compute_weighted_runtime(target):
                primary = self._list_open_goals(dict(list(goals.items())[:_PRIMARY_GOAL_COUNT]))
                scores = {each.name: score for each in primary if (score := goals[each.name].score)}
                self._heuristics.run_time_slice(budget, [each.cutoff for each in primary], scores)
                continue
            usage = self._usage[target.name]
            seconds = max(usage.time_slice, budget.min_interval)
            self._run_proof(budget, target, WorkerOptions(time_limit=seconds))
            proof = self._get_open_proof(target.name)
            if proof and usage.is_estimate_due(estimate_probing_work(self._problem)):
                self._update_estimate(budget, proof, usage)
            self._revise_estimates(budget, targets)

    def _revise_estimates(self, budget: TimeBudget, targets: Sequence[_ProofTarget]) -> None:
        """Repeat estimates whose cutoffs have decreased, as overestimates starve a proof."""
        for target in targets:
            usage, proof = self._usage[target.name], self._get_open_proof(target.name)
            if proof and usage.is_long_running and budget.elapsed > usage.next_revision:
                with np.errstate(invalid="ignore"):
                    decrease = usage.cutoff - self._compute_cutoff(target.cutoff)
                if (decrease > self._problem.loss_unit).any():
                    self._update_estimate(budget, proof, usage)

    def _compute_weighted_runtime(self, target: _ProofTarget) -> float:
        """Return the target's runtime divided by its weight. Single sizes share their runtime."""
        others = (a.runtime for name, a in self._usage.items() if isinstance(name, int))
        shared = sum(others) if isinstance(target.name, int) else 0.0
        return (self._usage[target.name].weighted_runtime + shared) / target.weight

    def _is_intractable(self, budget: TimeBudget, targets: Sequence[_ProofTarget]) -> bool:
        """Return whether new estimates show every target but the single sizes to be intractable."""
        targets = [target for target in targets if not isinstance(target.name, int)]

        def is_tractable(target: _ProofTarget) -> bool:
            return self._usage[target.name].remaining_time <= _INTRACTABLE_RATIO * budget.remaining

        cost = estimate_probing_work(self._problem) * self._seconds_per_work_unit
        if any(map(is_tractable, targets)) or not cost < _ESTIMATE_FRACTION * budget.elapsed:
            return False
        for target in targets:
            proof = self._get_proof(target)
            if not (proof and proof.open_nodes):
                return False
            self._update_estimate(budget, proof, self._usage[target.name])
            if is_tractable(target):
                return False
        return True

    def _run_initial_phase(self, budget: TimeBudget, only_goals: bool) -> bool:
        """Return whether a short run proves all sizes; if not, prepare for a long search."""
        problem = self._problem
        work = _INITIAL_GOAL_WORK if only_goals else _INITIAL_WORK
        is_smooth = isinstance(problem.nearest_objective, SmoothObjective)
        fit_work = problem.fit_work * (problem.size_count if is_smooth else 1)
        # If fits are expensive, get incumbents from the quadratic approximation to avoid some.
        approximates_first = is_smooth and fit_work > work and budget.remaining > 0
        if approximates_first:
            self._heuristics.search_approximation(budget)
        options = WorkerOptions(work_limit=work + _FITS_PER_SIZE * fit_work)
        if self._run_proof(budget, _ProofTarget(_ALL_SIZES), options):
            return True
        if is_smooth and budget.remaining > 0:
            if not approximates_first:
                self._heuristics.search_approximation(budget)
            self._branching_bias = compute_branching_bias(budget)
            # Restart, since the root ordered its children without the incumbents and the bias.
            self._proofs.clear()
            self._usage.clear()
        # This finds a feasible model of each size, even past the time limit.
        self._heuristics.improve_incumbents(budget, -np.inf)
        return False

    def _list_open_goals(self, goals: Goals) -> list[_ProofTarget]:
        targets = []
        for index, (name, goal) in enumerate(goals.items()):
            weight = _PRIMARY_WEIGHT if index < _PRIMARY_GOAL_COUNT else _SECONDARY_WEIGHT
            if not self._is_proven(cutoff := goal.cutoffs(self.loss)[self._problem.offset :]):
                targets.append(_ProofTarget(name, cutoff, weight))
        return targets

    def _list_open_targets(self, goals: Goals, only_goals: bool) -> list[_ProofTarget]:
        if self._is_proven(np.inf):
            return []
        targets = self._list_open_goals(goals)
        if only_goals:
            return targets
        has_primary = any(target.weight == _PRIMARY_WEIGHT for target in targets)
        weight = _ALL_SIZES_WEIGHT if has_primary else 4 * _ALL_SIZES_WEIGHT
        # The smallest and the largest sizes are the fastest to prove.
        ends = np.flatnonzero(self._lower_bound < self._incumbents.cutoff)[[0, -1]].tolist()
        targets += map(self._build_size_target, ends)
        return [_ProofTarget(_ALL_SIZES, np.inf, weight), *targets]

    def _build_size_target(self, size: int) -> _ProofTarget:
        """Return the target whose cutoffs prune every size except `size`."""
        cutoff = np.where(np.arange(self._problem.size_count) == size, np.inf, -np.inf)
        return _ProofTarget(size, cutoff, _SINGLE_SIZE_WEIGHT)

    def _update_estimate(self, budget: TimeBudget, proof: ProofTask, usage: TaskUsage) -> None:
        start_time = budget.elapsed
        seconds = estimate_remaining_work(budget, proof) * self._seconds_per_work_unit
        usage.estimated_total, usage.estimated_at = usage.runtime + seconds, usage.runtime
        usage.cutoff = np.minimum(proof.cutoff, self._incumbents.cutoff)
        delay = (budget.elapsed - start_time) / _ESTIMATE_FRACTION
        usage.next_revision = max(1.5 * start_time, start_time + delay)

    @property
    def _seconds_per_work_unit(self) -> float:
        usages = self._usage.values()
        work = sum(usage.work_units for usage in usages)
        return sum(usage.runtime for usage in usages) / work if work else np.nan

    def _format_status(self) -> str:
        may_exist = ~self.proven | np.isfinite(self.loss)
        return f"searching: {self.proven[may_exist].sum()} of {may_exist.sum()} sizes proven"

    def _compute_cutoff(self, target_cutoff: Floats | float) -> Floats:
        """Return min(target_cutoff + tie tolerance, the incumbents' cutoff), by size."""
        tolerance = self._incumbents.compute_tolerance(target_cutoff)
        return np.fmin(target_cutoff + tolerance, self._incumbents.cutoff)

    def _run_proof(self, budget: TimeBudget, target: _ProofTarget, options: WorkerOptions) -> bool:
        """Run `target`'s proof up to the limits in `options`; return whether it is complete."""
        if (proof := self._get_proof(target)) is None:
            return True
        usage, start_time, start_work = self._usage[target.name], budget.elapsed, proof.work_units
        try:
            proof.run_until_limit(budget, options)
        finally:
            self._lower_bound = np.maximum(self._lower_bound, proof.lower_bound)
            self._failed_fit_bound = np.minimum(self._failed_fit_bound, proof.failed_fit_bound)
            usage.runtime += budget.elapsed - start_time
            usage.work_units += proof.work_units - start_work
        return self._is_proven(target.cutoff)

    def _is_proven(self, target_cutoff: Floats | float) -> bool:
        return bool((self._lower_bound >= self._compute_cutoff(target_cutoff)).all())

    def _get_open_proof(self, name: object) -> ProofTask | None:
        proof = self._proofs.get(name)
        return proof if proof and proof.open_nodes else None

    def _get_proof(self, target: _ProofTarget) -> ProofTask | None:
        """Return the proof of `target`, created or with updated cutoffs; None if already proven."""
        cutoff = self._compute_cutoff(target.cutoff)
        cutoff[self._lower_bound >= cutoff] = -np.inf
        if np.isneginf(cutoff).all():
            return None
        if (proof := self._get_open_proof(target.name)) is None:
            proof = ProofTask(self._problem, self._clauses, self._root, self._incumbents, cutoff)
            proof.branching_bias = self._branching_bias
            if all_sizes := self._get_open_proof(_ALL_SIZES):
                proof.copy_open_nodes(all_sizes)
            self._proofs[target.name] = proof
        proof.cutoff = np.minimum(proof.cutoff, cutoff)
        return proof

    def _prove_smallest_sizes(self, budget: TimeBudget, seconds: float = np.inf) -> None:
        """Prove sizes in increasing order, until the next is predicted to exceed the time limit."""
        deadline = min(budget.elapsed + seconds, budget.time_limit)
        for size in np.flatnonzero(self._lower_bound < self._incumbents.cutoff).tolist():
            start_time, last_runtime = budget.elapsed, self._usage[size - 1].runtime * (size > 2)
            growth = (len(self._root) - size + 1) / max(size, 1)
            is_intractable = last_runtime > 0.05 and last_runtime * growth > budget.remaining
            if start_time >= deadline or is_intractable:
                return
            options = WorkerOptions(time_limit=deadline - start_time)
            if not self._run_proof(budget, self._build_size_target(size), options):
                return

    def _run_local_search(self, budget: TimeBudget, restarts: int = 0) -> None:
        deadline = budget.elapsed + _HEURISTIC_FRACTION * budget.remaining
        self._heuristics.improve_incumbents(budget, deadline)
        for _ in range(restarts):
            if budget.elapsed >= deadline or self.proven.all():
                return
            self._heuristics.restart_search(budget, deadline)
