"""Runs one synchronisation interval of the search on joblib workers."""

lazy import joblib

from cmcformula.search.layout import TreeLayout
from cmcformula.search.solver.nodes import OpenNodes
from cmcformula.search.solver.worker import TreeWorker, WorkerInputs, WorkerResult


def count_workers(n_jobs: int | None) -> int:
    """Resolve `n_jobs`. None uses the value in `joblib.parallel_config`, or else every core."""
    configured = joblib.parallel.get_active_backend()[1]
    return joblib.effective_n_jobs(n_jobs or configured or -1)


def explore_in_parallel(
    layout: TreeLayout, nodes: OpenNodes, inputs: WorkerInputs, worker_count: int
) -> list[WorkerResult]:
    """Explore `nodes` in parallel. Tasks are pure, so any backend can run or retry them."""
    task = joblib.delayed(_explore_partition)
    tasks = [task(layout, partition, inputs) for partition in nodes.partition_nodes(worker_count)]
    try:
        return joblib.Parallel(n_jobs=worker_count, prefer="threads", batch_size=1)(tasks)
    finally:
        inputs.stop_flag[0] = True


def _explore_partition(layout: TreeLayout, nodes: OpenNodes, inputs: WorkerInputs) -> WorkerResult:
    result = TreeWorker(layout).explore_nodes(nodes, inputs)
    # Stop the other workers, so that the nodes are repartitioned and none stays idle.
    if inputs.stop_flag.flags.writeable:
        inputs.stop_flag[0] = True
    return result
