"""A tree worker: owns the kernels' arrays, and calls `explore_tree` on them."""

import time
from dataclasses import dataclass, field

import numpy as np

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_record
from cmcformula.numerics.linalg import Bools, Floats, Ints
from cmcformula.search.fitters import make_fitter
from cmcformula.search.layout import TreeLayout
from cmcformula.search.solver import allocation
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.solver.nodes import OpenNodes
from cmcformula.search.tree.descent import bound_child_cost
from cmcformula.search.tree.explore import explore_tree
from cmcformula.search.tree.state import (
    AT_LEAST_ONE_OUT,
    FINISHED,
    IN,
    OUT,
    PAUSED,
    PROGRESS,
    STATUS,
    Clauses,
    IncumbentState,
    NodeQueue,
    SolutionBuffer,
    TreeState,
)
from cmcformula.search.tree.wald import compute_lower_bound

# The work limit per kernel call, which bounds the latency of time-limit checks and Ctrl-C.
_WORK_PER_CALL, _INTERPRETED_WORK_PER_CALL = 5e6, 1e5
# On fewer free columns the perspective bound costs more than it saves.
_MIN_DUAL_COLUMNS, _INTERPRETED_MIN_DUAL_COLUMNS = 6, 14


@dataclass(frozen=True)
class WorkerOptions:
    """Options for `explore_nodes`; `tree.state` documents the first five."""

    is_approximate: bool = False
    resolves_ties: bool = True
    enumerates: bool = False
    cutoff_factor: float = 1.0
    cutoff_margin: float = 0.0
    splits_children: bool = False  # return each unexplored child as a separate node
    time_limit: float = np.inf
    work_limit: float = np.inf
    max_solutions: int = 1 << 16


@dataclass(frozen=True)
class WorkerInputs:
    """The inputs that the workers of one interval share. They do not modify `start`."""

    clauses: Clauses
    start: Incumbents
    options: WorkerOptions
    branching_bias: Floats | None = None
    # Once set, workers that share memory stop after one eighth of options.time_limit.
    stop_flag: Bools = field(default_factory=lambda: np.zeros(1, dtype=bool))


@dataclass(frozen=True)
class WorkerResult:
    """The open nodes, and the solutions with their losses (lower bounds unless `is_exact`)."""

    open_nodes: OpenNodes
    work_units: float
    status: Ints
    size: Ints
    loss: Floats
    is_exact: Bools


class TreeWorker:
    """Explores open nodes. Arguments and results use model sizes and the objective's units."""

    def __init__(self, layout: TreeLayout) -> None:
        self.layout, self.fitter = layout, make_fitter(layout)
        self._arrays = allocation.allocate_arrays(layout)
        self._progress = allocate_record(PROGRESS)
        self.is_compiled = False

    def explore_nodes(self, nodes: OpenNodes, inputs: WorkerInputs) -> WorkerResult:
        """Explore `nodes` until finished or at a limit in `inputs.options`."""
        progress, layout, start_time = self._progress, self.layout, time.perf_counter()
        start, options, units = inputs.start, inputs.options, nodes.status.shape[1]
        incumbents = IncumbentState(
            self._to_tree_losses(start.loss, np.inf), self._to_tree_sizes(start.status, 0),
            self._to_tree_losses(start.cutoff, -np.inf), layout.ties, options.is_approximate,
            options.resolves_ties, options.cutoff_factor, options.cutoff_margin / layout.scale,
        )  # fmt: skip
        progress["work_units"] = progress["n_solutions"] = 0
        bias = np.zeros(units) if inputs.branching_bias is None else inputs.branching_bias
        buffers = np.empty((0, units), STATUS), np.empty(0, int), np.empty(0), np.empty(0, bool)
        is_done = False
        while not is_done:
            # Each iteration enlarges the queue and the solution buffer, and empties the stack.
            capacity = 2 * progress["n_solutions"] + 64
            status, size, loss, is_exact = (np.resize(a, (capacity, *a.shape[1:])) for a in buffers)
            buffers = status, size, loss, is_exact
            tree = TreeState(
                progress, layout.design, inputs.clauses, bias, incumbents, self._build_queue(nodes),
                SolutionBuffer(*buffers, options.enumerates), *self._arrays,
                self.fitter.request, self.fitter.routine,
            )  # fmt: skip
            is_done = self._run_kernel(tree, inputs, start_time)
            splits_children = is_done and options.splits_children
            nodes = self._collect_open_nodes(tree, len(start.loss), splits_children)
        return self._build_result(tree, start, nodes)

    def _run_kernel(self, tree: TreeState, inputs: WorkerInputs, start_time: float) -> bool:
        """Return True when finished or at a limit, or False when an array of `tree` is full."""
        progress, options, routine = tree.progress, inputs.options, Routine(explore_tree, tree)
        while True:
            self.is_compiled = compiled = routine.is_compiled
            min_columns = _MIN_DUAL_COLUMNS if compiled else _INTERPRETED_MIN_DUAL_COLUMNS
            quantum = _WORK_PER_CALL if compiled else _INTERPRETED_WORK_PER_CALL
            work_limit = min(progress["work_units"] + quantum, max(options.work_limit, 1))
            progress["min_dual_columns"], progress["work_limit"] = min_columns, work_limit
            routine()
            time_limit = options.time_limit / (8 if inputs.stop_flag[0] else 1)
            is_done = (
                progress["stop_reason"] == FINISHED
                or progress["work_units"] >= options.work_limit
                or progress["n_solutions"] >= options.max_solutions
                or time.perf_counter() - start_time >= time_limit
            )
            if is_done or progress["stop_reason"] != PAUSED:
                return is_done

    def _to_tree_sizes(self, values: np.ndarray, fill: float) -> np.ndarray:
        padded = np.full((self.layout.size_count, *values.shape[1:]), fill, dtype=values.dtype)
        padded[:: self.layout.stride][: len(values)] = values[: len(padded[:: self.layout.stride])]
        return padded

    def _to_tree_losses(self, losses: Floats, fill: float) -> Floats:
        return self._to_tree_sizes(losses / self.layout.scale, fill)

    def _build_queue(self, nodes: OpenNodes) -> NodeQueue:
        """Return a queue of `nodes` with spare capacity, and empty the stack."""
        count, sizes = len(nodes), self.layout.size_count
        self._progress["n_open"], self._progress["depth"], capacity = count, 0, 2 * count + 32
        status = np.empty((capacity, nodes.status.shape[1]), STATUS)
        queue = NodeQueue(status, np.empty((capacity, sizes)), np.empty(sizes))
        queue.status[:count] = nodes.status
        queue.lower_bound[:count] = self._to_tree_losses(nodes.lower_bound.T, np.inf).T
        return queue

    def _build_result(self, tree: TreeState, start: Incumbents, nodes: OpenNodes) -> WorkerResult:
        layout, incumbents, solutions = self.layout, tree.incumbents, tree.solutions
        count = self._progress["n_solutions"]
        changed = (incumbents.status != self._to_tree_sizes(start.status, 0)).any(axis=1)
        changed |= np.isinf(self._to_tree_losses(start.loss, np.inf))
        new = np.flatnonzero(changed & np.isfinite(incumbents.loss) & (not solutions.enumerates))
        return WorkerResult(
            nodes,
            self._progress["work_units"],
            np.concatenate([incumbents.status[new], solutions.status[:count]]),
            np.concatenate([new, solutions.size[:count]]) // layout.stride,
            np.concatenate([incumbents.loss[new], solutions.loss[:count]]) * layout.scale,
            np.concatenate([np.ones(len(new), bool), solutions.is_exact[:count]]),
        )

    def _collect_open_nodes(
        self, tree: TreeState, size_count: int, splits_children: bool
    ) -> OpenNodes:
        """Return the queued nodes, and nodes for the unexplored children of each stack frame."""
        count, stack = self._progress["n_open"], tree.stack
        parts = [OpenNodes(tree.queue.status[:count], tree.queue.lower_bound[:count])]
        for level, frame in enumerate(stack.frame[: self._progress["depth"]]):
            units = stack.child[level, : frame["next_child"] + 1]["unit"]
            lower_bound = self._compute_child_bounds(tree, level)
            status = stack.status[level][None].repeat(len(units) if splits_children else 1, axis=0)
            order = np.arange(len(units))
            if splits_children:
                status[:, units] = np.where(order < order[:, None], IN, status[:, units])
                status[order, units] = OUT
            else:
                lower_bound = lower_bound.min(axis=0, initial=np.inf, keepdims=True)
                status[0, units] = AT_LEAST_ONE_OUT + order
            parts.append(OpenNodes(status, lower_bound))
        nodes = OpenNodes.from_parts(parts)
        strided = nodes.lower_bound[:, :: self.layout.stride][:, :size_count]
        lower_bound = np.full((len(nodes), size_count), np.inf)
        lower_bound[:, : strided.shape[1]] = strided * self.layout.scale
        return OpenNodes(nodes.status, lower_bound)

    def _compute_child_bounds(self, tree: TreeState, level: int) -> Floats:
        """Return the dual bounds of a frame's unexplored children by size; inf where pruned."""
        frame, stack = tree.stack.frame[level], tree.stack
        children = tree.stack.child[level, : frame["next_child"] + 1, None]
        active_sizes = np.arange(frame["min_size"], frame["max_size"] + 1)
        t = frame["size"] - active_sizes
        lower_bound = np.full((len(children), self.layout.size_count), np.inf)
        perspective = stack.child_cost[level, t, : len(children)].T
        perspective = np.where(stack.has_dual[level, active_sizes], perspective, 0.0)
        cost = bound_child_cost(children, t, perspective)
        is_active = cost < tree.stack.cutoff_slack[level, active_sizes]
        bound = compute_lower_bound(frame, np.where(is_active, cost, 0.0))
        bound = np.maximum(bound, tree.queue.root_bound[active_sizes])
        lower_bound[:, active_sizes] = np.where(is_active, bound, np.inf)
        return lower_bound
