"""Moves nodes between the queue of open nodes and the stack."""

import math

from cmcformula.kernels.decorators import inline, kernel
from cmcformula.kernels.dense import copy
from cmcformula.search.tree.clauses import propagate_all
from cmcformula.search.tree.state import AT_LEAST_ONE_IN, FREE, IN, OUT, PRUNED, Status, TreeState

# The next action for a node.
NO_ACTION, BOUNDS, FIT, FORWARD, SPLIT = range(5)


@inline
def is_active_size(tree: TreeState, depth: int, size: int) -> bool:
    frame, slack = tree.stack.frame[depth], tree.stack.cutoff_slack[depth]
    return frame["min_size"] <= size <= frame["max_size"] and slack[size] != PRUNED


@kernel
def _push_node(tree: TreeState, depth: int, unit: int, decision: int) -> None:
    queue, index = tree.queue, tree.progress["n_open"]
    frame, status = tree.stack.frame[depth], tree.stack.status[depth]
    for other in range(len(status)):
        stays_candidate = status[other] == AT_LEAST_ONE_IN and decision == OUT
        queue.status[index, other] = status[other] if stays_candidate else min(status[other], FREE)
    queue.status[index, unit] = decision
    for size in range(len(queue.root_bound)):
        bound = max(queue.root_bound[size], frame["lower_bound"])
        queue.lower_bound[index, size] = bound if is_active_size(tree, depth, size) else math.inf
    tree.progress["n_open"] += 1
    tree.progress["work_units"] += 50 + len(status) + len(queue.root_bound)


@kernel
def split_node(tree: TreeState, depth: int, unit: int) -> None:
    """Branch on `unit`: push one node with it OUT and one with it IN."""
    status, candidate_count = tree.stack.status[depth], 0
    for other in range(len(status)):
        candidate_count += status[other] == AT_LEAST_ONE_IN
    # The last push is explored first: IN for a candidate unit, and OUT for an aliased one.
    if status[unit] == AT_LEAST_ONE_IN and candidate_count > 1:
        _push_node(tree, depth, unit, OUT)
    _push_node(tree, depth, unit, IN)
    if status[unit] != AT_LEAST_ONE_IN:
        _push_node(tree, depth, unit, OUT)


@kernel
def find_first_candidate(status: Status) -> int:
    for unit in range(len(status)):
        if status[unit] == AT_LEAST_ONE_IN:
            return unit
    return -1


@kernel
def pop_node(tree: TreeState) -> int:
    """Move the last open node to depth 0 of the stack, and return its next action."""
    queue, cutoff, slack = tree.queue, tree.incumbents.cutoff, tree.stack.cutoff_slack[0]
    tree.progress["n_open"] -= 1
    frame, status, index = tree.stack.frame[0], tree.stack.status[0], tree.progress["n_open"]
    tree.progress["work_units"] += 200 + 2 * len(status) + 2 * len(cutoff)
    copy(queue.status[index], status)
    copy(queue.lower_bound[index], queue.root_bound)
    frame["min_size"], frame["max_size"], frame["lower_bound"] = len(cutoff), -1, math.inf
    for size in range(len(cutoff)):
        slack[size] = PRUNED
        if queue.root_bound[size] < cutoff[size]:
            slack[size] = math.inf
            frame["lower_bound"] = min(frame["lower_bound"], queue.root_bound[size])
            frame["min_size"], frame["max_size"] = min(frame["min_size"], size), size
    if frame["max_size"] < 0:
        return NO_ACTION
    if find_first_candidate(status) >= 0:
        return SPLIT
    if not propagate_all(tree.clauses, status, tree.workspace.trail):
        return NO_ACTION
    for unit in range(len(status)):
        # Propagation may have satisfied the AT_LEAST_ONE_OUT condition.
        if queue.status[index, unit] > AT_LEAST_ONE_IN and status[unit] == OUT:
            for other in range(len(status)):
                status[other] = min(status[other], FREE)
    return FORWARD if _should_expand_forward(tree, status, frame["max_size"]) else FIT


@kernel
def _should_expand_forward(tree: TreeState, status: Status, max_size: int) -> bool:
    """Return whether the relaxation is too large to fit, or to bound the active sizes usefully."""
    design, fixed, free = tree.design, 0, 0
    for unit in range(len(status)):
        width = design.unit_start[unit + 1] - design.unit_start[unit]
        fixed, free = fixed + width * (status[unit] == IN), free + width * (status[unit] >= FREE)
    if free == 0:
        return False
    if fixed + free + design.n_leading > design.n_rows or free >= tree.stack.cov.shape[1]:
        return True
    to_add = max_size - fixed
    if not design.is_least_squares:
        return to_add <= 2 and 4 * (fixed + free) > design.n_rows
    return len(design.gram) > 0 and (to_add <= 2 or (to_add <= 4 and free > 64))
