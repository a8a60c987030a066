"""The primal heuristics that a long search runs in time slices for its primary goals."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.heuristics.local_search import NEIGHBOURHOOD_WORK, LocalSearch
from cmcformula.search.heuristics.neighbourhoods import build_neighbourhood
from cmcformula.search.heuristics.stepwise import ScoreFunction, iterate_stepwise_path
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.usage import HeuristicUsage

# The work limit of large neighbourhood search (LNS), as a multiple of a regular neighbourhood's.
_LNS_WORK_FACTOR = 10
# Incumbents within this distance of a goal's cutoff, on the -2 loglik scale, have priority.
_CUTOFF_DISTANCE = 3.0
# Exceeds the score of any eligible size.
_INFEASIBLE_SCORE = 1e12
# The time slice of stepwise selection.
_STEPWISE_SECONDS = 0.2


@dataclass(eq=False)
class PrimalHeuristics(LocalSearch):
    """Runs stepwise selection from both ends, then local search, then randomised LNS."""

    usage: HeuristicUsage = field(default_factory=HeuristicUsage)
    _slice_count: int = 0
    _neighbourhood_scale: float = 1.5
    # By goal and end (0 or -1): the current model of the path, or None if it is complete.
    _paths: dict[tuple[Hashable, int], Ints | None] = field(default_factory=dict)

    def run_time_slice(
        self, budget: TimeBudget, cutoffs: list[Floats], scores: Mapping[Hashable, ScoreFunction]
    ) -> None:
        """Run one heuristic for the unproven goals, given their `cutoffs` and any `scores`."""
        loss = self.incumbents.loss
        previous_loss, start_time = loss.copy(), budget.elapsed
        max_cutoff = np.max(cutoffs or [loss], axis=0)
        self._slice_count += 1
        # A backward path is long, so unvisited incumbents near a cutoff are searched first.
        distance, size = self._find_nearest_unvisited(budget, max_cutoff)
        defers_backward = self._slice_count % 3 == 0 or distance <= _CUTOFF_DISTANCE / 3
        paths = [(name, end) for end in ((0,) if defers_backward else (0, -1)) for name in scores]
        paths = [path for path in paths if self._paths.get(path, loss) is not None]
        if paths and np.isfinite(loss).any():
            self._run_stepwise(budget, scores[paths[0][0]], paths[0])
        # Unvisited incumbents near a cutoff come first, and the others alternate with LNS.
        elif distance <= (np.inf if self._slice_count % 2 else _CUTOFF_DISTANCE):
            model = self.incumbents.status[size].copy()
            self.search_neighbourhood(budget, model, size, budget.time_limit)
        elif np.isfinite(loss).any():
            self._search_large_neighbourhood(budget, cutoffs)
        improved = loss < np.fmin(previous_loss, max_cutoff)
        usage, seconds = self.usage, budget.elapsed - start_time
        usage.runtime += seconds
        usage.stall_time = 0.0 if paths or improved.any() else usage.stall_time + seconds

    def _run_stepwise(
        self, budget: TimeBudget, score: ScoreFunction, path: tuple[Hashable, int]
    ) -> None:
        """Continue a stepwise path from the smallest or largest incumbent, minimising `score`."""
        incumbents, fitter, clauses, root = self.incumbents, budget.fitter, self.clauses, self.root
        relaxation, max_size = budget.problem.relaxations[-1], len(incumbents.loss) - 1

        def compute_score(loss: Floats, size: Ints) -> Floats:
            clipped_size = np.minimum(size, max_size) + budget.problem.offset
            value = score(relaxation.to_bound(loss), clipped_size)
            # The penalty grows with size, so that an oversized model moves to an eligible size.
            is_eligible = (size <= max_size) & np.isfinite(value)
            return np.where(is_eligible, value, _INFEASIBLE_SCORE * (1 + size))

        if (start := self._paths.get(path)) is None:
            start = incumbents.status[incumbents.known_sizes[path[1]]].copy()
        model, deadline = start, min(budget.elapsed + _STEPWISE_SECONDS, budget.time_limit)
        for model, fit in iterate_stepwise_path(fitter, clauses, root, start, compute_score):
            if fit.size <= max_size and fit.converged and not budget.problem.is_relaxed:
                incumbents.add_solutions(model[None], np.array([fit.size]), np.array([fit.loss]))
            if budget.elapsed > deadline and (model is not start or budget.remaining <= 0):
                self._paths[path] = model
                return
        self._paths[path] = None
        self.search_nodes(budget, model[None], incumbents.cutoff, budget.remaining)

    def _find_nearest_unvisited(self, budget: TimeBudget, cutoff: Floats) -> tuple[float, int]:
        """Return (distance, size) of the unvisited incumbent nearest `cutoff`, or (NaN, -1)."""
        incumbents, visited = self.incumbents, self.visited
        sizes = [k for k in incumbents.known_sizes if incumbents.status[k].tobytes() not in visited]
        distances = np.fmax((incumbents.loss[sizes] - cutoff[sizes]) / budget.problem.loss_unit, 0)
        return min(zip(distances.tolist(), sizes, strict=True), default=(np.nan, -1))

    def _search_large_neighbourhood(self, budget: TimeBudget, cutoffs: list[Floats]) -> None:
        """Run LNS under one goal's cutoff, which prunes enough for a large neighbourhood."""
        problem, incumbents, scale = budget.problem, self.incumbents, self._neighbourhood_scale
        rng, sizes = np.random.default_rng(self._slice_count), incumbents.known_sizes
        cutoff = rng.choice(np.array(cutoffs or [incumbents.loss]))
        cutoff = np.fmin(cutoff + _CUTOFF_DISTANCE * problem.loss_unit / 3, incumbents.cutoff)
        distance = (incumbents.loss - cutoff)[sizes] / problem.loss_unit
        size = sizes[np.argmin(distance / _CUTOFF_DISTANCE - rng.gumbel(size=len(sizes)))]
        fitter, clauses, root = budget.fitter, self.clauses, self.root
        model = incumbents.status[size].copy()
        nodes = build_neighbourhood(fitter, clauses, root, incumbents, model, size, rng, scale)
        work_limit = _LNS_WORK_FACTOR * (NEIGHBOURHOOD_WORK + problem.fit_work)
        finished = self.search_nodes(budget, nodes, cutoff, budget.remaining, work_limit)
        self._neighbourhood_scale = float(np.clip(scale * (1.1 if finished else 0.9), 1, 10))
