"""Local search: a primal heuristic for searches whose proof is slow or intractable."""

from dataclasses import dataclass, field, replace

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.heuristics.neighbourhoods import build_neighbourhood, compute_fit_covariance
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.solver.nodes import OpenNodes
from cmcformula.search.solver.proof import ProofTask
from cmcformula.search.solver.worker import WorkerInputs, WorkerOptions
from cmcformula.search.tree.state import FREE, IN, OUT, Clauses

# The work limit for one neighbourhood, in addition to that of a few fits.
NEIGHBOURHOOD_WORK = 2e6
# The work limit for the search on the quadratic approximation, which need not finish.
_APPROXIMATION_WORK, _APPROXIMATION_FITS = 3e7, 10
# Sizes within this distance of a neighbourhood's centre have a separate work limit.
_SIZE_RADIUS = 3
# The time limit in seconds for finding a feasible model of each size, even past the deadline.
_GRACE_SECONDS = 0.3
# An incumbent whose loss is within this tolerance of the full model's cannot be improved.
_PERFECT_FIT_TOLERANCE = 1e-7


@dataclass(eq=False)
class LocalSearch:
    """Improves `incumbents` with models that satisfy `clauses` and the fixed statuses in `root`."""

    clauses: Clauses
    root: Ints
    incumbents: Incumbents
    visited: set[bytes] = field(default_factory=set)  # models whose neighbourhood was searched
    _restart_count: int = 0

    def search_approximation(self, budget: TimeBudget) -> None:
        """Fit the best models under the quadratic approximation of the loss at the full model."""
        worker = budget.get_worker(budget.problem.nearest_objective)
        work_limit = _APPROXIMATION_WORK + _APPROXIMATION_FITS * budget.problem.fit_work
        options = WorkerOptions(resolves_ties=False, time_limit=budget.remaining)
        options = replace(options, is_approximate=True, work_limit=work_limit)
        nodes = OpenNodes.from_status(self.root[None], len(self.incumbents.loss))
        inputs = WorkerInputs(self.clauses, self.incumbents.copy_empty(), options)
        models = worker.explore_nodes(nodes, inputs).status
        self.search_nodes(budget, models, self.incumbents.cutoff, budget.remaining)

    def search_nodes(
        self, budget: TimeBudget, nodes: Ints, cutoff: Floats, seconds: float, work: float = np.inf
    ) -> bool:
        """Search `nodes` for improving models below `cutoff`; return whether it finished."""
        cutoff = cutoff - 2 * self.incumbents.compute_tolerance(self.incumbents.loss)
        proof = ProofTask(budget.problem, self.clauses, nodes, self.incumbents, cutoff)
        # Searching only the nearest relaxation finds models, but gives no valid bound.
        del proof.open_nodes[:-1]
        options = WorkerOptions(resolves_ties=False, time_limit=seconds, work_limit=work)
        proof.run_interval(budget, options)
        return not proof.open_nodes

    def improve_incumbents(self, budget: TimeBudget, deadline: float) -> None:
        """Search each incumbent's neighbourhood, cycling by size, until all are visited."""
        incumbents = self.incumbents
        smallest = np.where(self.root == IN, IN, OUT).astype(self.root.dtype)
        grace_deadline, size = max(deadline, budget.elapsed + _GRACE_SECONDS), -2
        while True:
            sizes, is_missing = incumbents.known_sizes, np.isposinf(incumbents.cutoff)
            is_improvable = _is_improvable(budget, np.append(np.inf, incumbents.loss[sizes])[:-1])
            sizes = sizes[is_missing.any() | is_improvable]
            models = {-1: smallest} | {k: incumbents.status[k] for k in sizes.tolist()}
            unvisited = [k for k, model in models.items() if model.tobytes() not in self.visited]
            stop_time = grace_deadline if is_missing.any() else deadline
            if not unvisited or budget.elapsed > stop_time:
                return
            # If a size has no incumbent, start from the largest unvisited size below it.
            missing_size = is_missing.argmax() if is_missing.any() and size > -2 else -1
            next_size = min(unvisited, key=lambda k: (k <= size, k))
            size = max((k for k in unvisited if k < missing_size), default=next_size)
            self.search_neighbourhood(budget, models[size].copy(), size, stop_time)

    def search_neighbourhood(
        self, budget: TimeBudget, model: Ints, size: int, deadline: float
    ) -> None:
        """Search the subproblem that `build_neighbourhood` defines around `model`."""
        problem, incumbents = budget.problem, self.incumbents
        self.visited.add(model.tobytes())
        nodes = build_neighbourhood(budget.fitter, self.clauses, self.root, incumbents, model, size)
        fit_work = 0.0 if problem.is_wide else 3 * problem.fit_work
        work_limit = NEIGHBOURHOOD_WORK + fit_work if len(nodes) == 1 else np.inf
        distance = np.arange(len(incumbents.loss)) - size
        is_nearby = abs(distance) <= _SIZE_RADIUS
        for is_searched in (~is_nearby & ((distance > 0) | np.isinf(incumbents.loss)), is_nearby):
            time_limit = max(deadline - budget.elapsed, 0.05)
            cutoff = np.where(is_searched, incumbents.cutoff, -np.inf)
            self.search_nodes(budget, nodes, cutoff, time_limit, work_limit)
        budget.show_progress()

    def restart_search(self, budget: TimeBudget, deadline: float) -> None:
        """Restart from the root with some incumbent units excluded, then with none excluded."""
        self._restart_count += 1
        rng = np.random.default_rng(self._restart_count)
        root, incumbents = self.root, self.incumbents
        is_improvable = np.isfinite(incumbents.loss) & _is_improvable(budget, incumbents.loss)
        is_used = (incumbents.status[is_improvable] == IN).any(axis=0)
        is_excluded = is_used & (root == FREE) & (rng.random(len(is_used)) < rng.uniform(0.1, 0.6))
        restarted = incumbents.copy_empty()
        restricted_root = np.where(is_excluded, OUT, root).astype(root.dtype)
        LocalSearch(self.clauses, restricted_root, restarted).improve_incumbents(budget, deadline)
        unrestricted = LocalSearch(self.clauses, root, restarted, self.visited.copy())
        unrestricted.improve_incumbents(budget, deadline)
        sizes = restarted.known_sizes
        incumbents.add_solutions(restarted.status[sizes], sizes, restarted.loss[sizes])
        self.improve_incumbents(budget, deadline)


def compute_branching_bias(budget: TimeBudget) -> Floats:
    """Return, by unit, the loss increase from dropping it from the full model minus its Wald cost.

    A separated level has a Wald cost of 0 whatever its effect, and should be branched on early.
    """
    fitter = budget.fitter
    design, model = fitter.layout.design, np.full_like(fitter.request.model, IN)
    bias, full = np.zeros(len(model)), fitter.fit_model(model)
    if (quadratic := fitter.build_quadratic(full)) is None:
        return bias
    cov, column_unit = compute_fit_covariance(full, quadratic), design.unit[full.columns]
    for unit in np.unique(column_unit[design.n_leading :]).tolist():
        indices = np.flatnonzero((column_unit == unit) & (full.columns >= design.n_leading))
        coef = full.coef[indices]
        wald = coef @ np.linalg.lstsq(cov[np.ix_(indices, indices)], coef)[0]
        if budget.remaining > 0:
            loss = fitter.fit_model(np.where(np.arange(len(model)) == unit, OUT, model), full).loss
            bias[unit] = (loss - full.loss) / fitter.layout.scale - wald
    return np.where(np.isfinite(bias), np.maximum(bias, 0), 0.0)


def _is_improvable(budget: TimeBudget, loss: np.ndarray) -> np.ndarray:
    problem = budget.problem
    return np.abs(loss - problem.full_loss) > _PERFECT_FIT_TOLERANCE * problem.layout.scale
