"""A resumable proof that every model below the cutoff bounds has been found."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.problem import SearchProblem
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.solver.nodes import OpenNodes
from cmcformula.search.solver.parallel import explore_in_parallel
from cmcformula.search.solver.worker import WorkerInputs, WorkerOptions, WorkerResult
from cmcformula.search.tree.state import Clauses

# The maximum number of candidates to refit per synchronisation interval.
_MAX_CANDIDATES = 500
# Exceeds any fit's convergence error, on the -2 loglik scale.
_REFIT_TOLERANCE = 0.01


class ProofTask:
    """The open nodes of each relaxation, under cutoff bounds that can only decrease."""

    def __init__(
        self, problem: SearchProblem, clauses: Clauses, roots: Ints, incumbents: Incumbents,
        cutoff: Floats,
    ) -> None:  # fmt: skip
        self._problem, self._clauses, self._incumbents = problem, clauses, incumbents
        self.cutoff, self.work_units = cutoff.copy(), 0.0
        self.branching_bias: Floats | None = None
        # Receives the statuses, sizes and losses of the admissible models that are found.
        self.add_solutions: Callable[[Ints, Ints, Floats], None] = incumbents.add_solutions
        start = OpenNodes.from_status(np.atleast_2d(roots), len(cutoff))
        self.open_nodes = [(relaxation, start) for relaxation in problem.relaxations]
        # By size: a lower bound on the models whose fit did not converge.
        self.failed_fit_bound = np.full(len(cutoff), np.inf)

    @property
    def lower_bound(self) -> Floats:
        """By size: every model below this loss has been found."""
        bounds = (each.to_bound(nodes.lower_bound.min(axis=0)) for each, nodes in self.open_nodes)
        return np.min([self.cutoff, *bounds], axis=0)

    def copy_open_nodes(self, other: ProofTask) -> None:
        """Start from the open nodes of `other`, whose cutoff bounds must be at least as high."""
        self.open_nodes = [
            (relaxation, remaining)
            for relaxation, nodes in other.open_nodes
            if (remaining := nodes.prune_nodes(relaxation.from_bound(self.cutoff)))
        ]

    def run_until_limit(self, budget: TimeBudget, options: WorkerOptions) -> None:
        """Run until the proof is complete, or the time or work limit in `options` is reached."""
        deadline = min(budget.elapsed + options.time_limit, budget.time_limit)
        work = options.work_limit
        while self.open_nodes:
            worker = budget.get_worker(self.open_nodes[-1][0].objective)
            interval, worker_count = budget.plan_interval(worker, self.work_units, work)
            time_limit = min(interval, deadline - budget.elapsed)
            interval_options = replace(options, time_limit=time_limit, work_limit=work)
            work -= self.run_interval(budget, interval_options, worker_count)
            budget.show_progress()
            deadline = min(deadline, budget.time_limit)
            if work <= 0 or budget.elapsed >= deadline:
                return

    def run_interval(self, budget: TimeBudget, options: WorkerOptions, n_workers: int = 1) -> float:
        """Explore for one interval, call `add_solutions`, and return the work units."""
        relaxation, nodes = self.open_nodes[-1]
        inputs = self.prepare_worker_inputs(options)
        worker = budget.get_worker(relaxation.objective)
        if n_workers > 1:
            results = explore_in_parallel(worker.layout, nodes, inputs, n_workers)
        else:
            results = [worker.explore_nodes(nodes, inputs)]
        unfitted = [self._submit_solutions(budget, result) for result in results]
        self.cutoff = np.minimum(self.cutoff, self._incumbents.cutoff)
        remaining = OpenNodes.from_parts([*(result.open_nodes for result in results), *unfitted])
        remaining = remaining.prune_nodes(relaxation.from_bound(self.cutoff))
        self.open_nodes[-1:] = [(relaxation, remaining)] if len(remaining) else []
        self.work_units += (work := sum(result.work_units for result in results))
        return work

    def prepare_worker_inputs(self, options: WorkerOptions) -> WorkerInputs:
        """Return the inputs for exploring the next relaxation."""
        relaxation, incumbents = self.open_nodes[-1][0], self._incumbents
        cutoff = np.minimum(self.cutoff, incumbents.cutoff)
        start = Incumbents(incumbents.ties, relaxation.from_bound(cutoff))
        if not self._problem.is_relaxed:
            start.loss, start.status = incumbents.loss, incumbents.status
        else:
            # Enumerate each model within `relaxation.gap` of the best of its size.
            gap = options.cutoff_margin + (relaxation.gap if options.resolves_ties else 0.0)
            factor = options.cutoff_factor
            if relaxation.log_scale and gap < np.inf:
                factor, gap = float(np.exp(min(gap / relaxation.log_scale, 300))), 0.0
            options = replace(options, enumerates=True, max_solutions=_MAX_CANDIDATES)
            options = replace(options, cutoff_factor=factor, cutoff_margin=gap)
        return WorkerInputs(self._clauses, start, options, self.branching_bias)

    def _submit_solutions(self, budget: TimeBudget, result: WorkerResult) -> OpenNodes:
        """Pass solutions to `add_solutions`, refitting those without a final loss, best first.

        Return, as open nodes, those not refitted within the time limit.
        """
        problem, relaxation, incumbents = self._problem, self.open_nodes[-1][0], self._incumbents
        status, sizes = result.status, result.size
        is_final = result.is_exact & (not problem.is_relaxed)
        if is_final.any():
            self.add_solutions(status[is_final], sizes[is_final], result.loss[is_final])
        pending = sorted(np.flatnonzero(~is_final), key=lambda i: -result.loss[i])
        has_refitted = False
        while pending and (budget.remaining > 0 or not has_refitted):
            i = pending.pop()
            size, lower_bound = sizes[i], relaxation.to_bound(result.loss[i])
            if lower_bound < min(self.cutoff[size], incumbents.cutoff[size]):
                loss, converged = problem.refit_model(status[i], relaxation, budget.get_fitter)
                has_refitted = True
                # A refit with loss > bound + gap converged to a local optimum.
                upper_bound = lower_bound + relaxation.gap + _REFIT_TOLERANCE * problem.loss_unit
                exceeds_bound = loss > upper_bound + incumbents.compute_tolerance(loss)
                if not converged or (result.is_exact[i] and exceeds_bound):
                    self.failed_fit_bound[size] = min(self.failed_fit_bound[size], lower_bound)
                if loss < np.inf:
                    self.add_solutions(status[[i]], sizes[[i]], np.array([loss]))
        is_model_size = np.arange(len(self.cutoff)) == sizes[pending, None]
        bounds = np.where(is_model_size, result.loss[pending, None], np.inf)
        return OpenNodes(status[pending], bounds)
