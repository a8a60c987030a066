"""Tree-size estimation by Chen's stratified variant of Knuth's random probing.

Open nodes are stratified by their number of free units, and one sampled node represents each
stratum. It is explored under a work limit, and its open descendants join the lower strata with its
weight. The weighted work is an unbiased estimate, so by Markov's inequality it exceeds 100 times
the true value with probability at most 0.01.
"""

import numpy as np

from cmcformula.search.problem import SearchProblem
from cmcformula.search.solver.budget import TimeBudget
from cmcformula.search.solver.nodes import OpenNodes
from cmcformula.search.solver.proof import ProofTask
from cmcformula.search.solver.worker import WorkerOptions
from cmcformula.search.tree.state import FREE

# A probe's work limit per node. It includes an initial fit that the proof might not need.
_MIN_PROBE_WORK, _FITS_PER_PROBE = 4e5, 2
# Subtree size grows steeply with cutoff slack. The estimate is unbiased for any exponent.
_SLACK_EXPONENT = 3


def estimate_probing_work(problem: SearchProblem) -> float:
    """Return the approximate work units of one `estimate_remaining_work` call."""
    return problem.rules.n_units * _estimate_node_work(problem)


def _estimate_node_work(problem: SearchProblem) -> float:
    return _MIN_PROBE_WORK + _FITS_PER_PROBE * problem.fit_work


def estimate_remaining_work(budget: TimeBudget, proof: ProofTask) -> float:
    """Estimate the work units to finish `proof`, omitting strata not probed by the time limit."""
    rng, (relaxation, nodes) = np.random.default_rng(int(proof.work_units)), proof.open_nodes[-1]
    options = WorkerOptions(work_limit=_estimate_node_work(budget.problem), splits_children=True)
    inputs, worker = proof.prepare_worker_inputs(options), budget.get_worker(relaxation.objective)
    cutoff, work = inputs.start.cutoff / worker.layout.scale, 0.0
    # By stratum: a node sampled in proportion to weight * importance, with its importance, and the
    # sum of those products.
    samples: dict[int, tuple[OpenNodes, float]] = {}
    totals: dict[int, float] = {}

    def add_nodes(nodes: OpenNodes, weight: float) -> None:
        lower_bound = nodes.lower_bound / worker.layout.scale
        with np.errstate(invalid="ignore"):
            max_slack = np.where(lower_bound < cutoff, cutoff - lower_bound, 0.0).max(axis=1)
        importances = ((1 + np.minimum(max_slack, 1e6)) ** _SLACK_EXPONENT).tolist()
        strata = (nodes.status >= FREE).sum(axis=1).tolist()
        for index, (stratum, importance) in enumerate(zip(strata, importances, strict=True)):
            totals[stratum] = totals.get(stratum, 0.0) + weight * importance
            if rng.random() * totals[stratum] < weight * importance or stratum not in samples:
                samples[stratum] = nodes[index : index + 1], importance

    add_nodes(nodes, 1.0)
    while samples and budget.remaining > 0 and work < 1e200:
        node, importance = samples.pop(stratum := max(samples))
        weight, result = totals.pop(stratum) / importance, worker.explore_nodes(node, inputs)
        work += weight * result.work_units
        add_nodes(result.open_nodes.prune_nodes(inputs.start.cutoff), weight)
    return work
