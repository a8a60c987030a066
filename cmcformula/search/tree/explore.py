"""Depth-first branch and bound over the tree of admissible models.

A node has units fixed in, units dropped, and free units. Its *relaxation* is the model with all
fixed and free units; no model of the node has a lower loss. Child i fixes the free units before the
i-th, drops the i-th, and leaves the rest free, so the relaxation and the children partition the
node's models. A size is pruned at a node when its dual bound reaches the size's cutoff bound, and
the node is pruned when all its sizes are. Every dual bound is a valid lower bound on the loss, so
no model below its cutoff bound is discarded.

Children inherit bounds from the node's covariance, and are fitted only if `_should_refit` or
`_try_inherited_bounds` requires it. A node with linearly dependent free units, or whose relaxation
is too large, is instead split on one unit, and both subproblems are pushed on the queue.

`explore_tree` returns at a work limit with its entire state in arrays. The time limit, interrupts,
progress reports, dual bounds on unproven sizes and parallel search all rely on this.
"""

import math

from cmcformula.kernels.decorators import entry_point, kernel
from cmcformula.kernels.dense import count_values_below
from cmcformula.search.tree.clauses import complete_assignment
from cmcformula.search.tree.descent import create_child, select_next_child
from cmcformula.search.tree.expansion import expand_node
from cmcformula.search.tree.fitting import (
    fit_requested_columns,
    list_columns,
    list_inherited_columns,
    store_fit,
)
from cmcformula.search.tree.forward_branching import mark_candidates
from cmcformula.search.tree.incumbents import is_same_model, record_solution, update_incumbent
from cmcformula.search.tree.queue import (
    BOUNDS,
    FIT,
    FORWARD,
    NO_ACTION,
    SPLIT,
    find_first_candidate,
    is_active_size,
    pop_node,
    split_node,
)
from cmcformula.search.tree.state import (
    AT_LEAST_ONE_OUT,
    BUFFERS_FULL,
    FINISHED,
    FREE,
    PAUSED,
    PRUNED,
    STACK_FULL,
    TreeState,
)
from cmcformula.search.tree.wald import to_wald_cost

# Below this ratio of updated to fitted variance, the variance inflation weakens the bounds.
_MIN_VARIANCE_RATIO = 1e-8
# Refit a node if its cutoff slack would fall by _MIN_SLACK_REDUCTION, or after it has used
# _REFIT_WORK_RATIO times the work units of a fit.
_MIN_SLACK_REDUCTION, _REFIT_WORK_RATIO = 20.0, 0.6


@entry_point
def explore_tree(tree: TreeState) -> None:
    """Explore the stack, then the queue, until `work_limit`; set `stop_reason` on return."""
    progress = tree.progress
    progress["stop_reason"] = _get_stop_reason(tree)
    while progress["stop_reason"] < 0:
        action = _select_node(tree)
        depth = progress["depth"]
        if action == BOUNDS:
            action = _try_inherited_bounds(tree, depth)
        elif action == FORWARD:
            action = _expand_node_forward(tree)
        if action == FIT:
            _solve_relaxation(tree, depth)
        elif action == SPLIT and find_first_candidate(tree.stack.status[0]) >= 0:
            split_node(tree, 0, find_first_candidate(tree.stack.status[0]))
        progress["stop_reason"] = _get_stop_reason(tree)


@kernel
def _get_stop_reason(tree: TreeState) -> int:
    progress = tree.progress
    if progress["depth"] == 0 and progress["n_open"] == 0:
        return FINISHED
    is_queue_full = progress["n_open"] + 2 > len(tree.queue.status)
    if is_queue_full or progress["n_solutions"] == len(tree.solutions.size):
        return BUFFERS_FULL
    if progress["depth"] == len(tree.stack.frame):
        return STACK_FULL
    return PAUSED if progress["work_units"] >= progress["work_limit"] else -1


@kernel
def _select_node(tree: TreeState) -> int:
    """Put the next node on the stack at progress["depth"], and return its next action."""
    parent = tree.progress["depth"] - 1
    if parent < 0:
        return pop_node(tree)
    frame = tree.stack.frame[parent]
    if _should_refit(tree, parent):
        for i in range(frame["next_child"] + 1):
            tree.stack.status[parent, tree.stack.child[parent, i]["unit"]] = AT_LEAST_ONE_OUT
        tree.progress["depth"] = parent
        return FIT
    i = select_next_child(tree, parent)
    if i < 0:
        tree.progress["depth"] = parent
    return BOUNDS if i >= 0 and create_child(tree, parent, i) else NO_ACTION


@kernel
def _should_refit(tree: TreeState, depth: int) -> bool:
    """Return whether a node with inherited bounds should be fitted for its remaining children."""
    frame, progress = tree.stack.frame[depth], tree.progress
    if frame["kappa"] == 0 or frame["n_free"] == frame["free_at_fit"] or frame["next_child"] < 0:
        return False
    if progress["work_units"] - frame["entry_work"] > _REFIT_WORK_RATIO * progress["fit_work"]:
        return True
    # Leverage is roughly proportional to the number of free columns.
    kappa = frame["kappa"] * math.sqrt(frame["n_free"] / frame["free_at_fit"])
    increase = tree.incumbents.cutoff[frame["min_size"]] - frame["base"] - frame["path_cost"]
    refit_slack = to_wald_cost(increase, kappa) if increase > 0 else 0.0
    return tree.stack.cutoff_slack[depth, frame["min_size"]] - refit_slack > _MIN_SLACK_REDUCTION


@kernel
def _has_stale_bounds(tree: TreeState, depth: int) -> bool:
    stack, decayed = tree.stack, False
    if not tree.design.is_least_squares:
        return stack.frame[depth]["kappa"] == math.inf
    for c in range(stack.frame[depth]["n_free"]):
        decayed |= stack.variance[depth, c] < _MIN_VARIANCE_RATIO * stack.fit_variance[depth, c]
    return decayed


@kernel
def _needs_exact_loss(tree: TreeState, depth: int, with_free: bool) -> bool:
    """Return whether the largest or smallest model needs its exact loss; if so, request it."""
    frame, incumbents, model = tree.stack.frame[depth], tree.incumbents, tree.request.model
    size = frame["size"]
    return (
        is_active_size(tree, depth, size)
        and frame["lower_bound"] < incumbents.cutoff[size]
        and complete_assignment(tree.clauses, tree.stack.status[depth], with_free, model)
        and not (incumbents.loss[size] < math.inf and is_same_model(model, incumbents.status[size]))
    )


@kernel
def _accept_solution(tree: TreeState, size: int, loss: float) -> None:
    if loss < tree.incumbents.cutoff[size]:
        if tree.solutions.enumerates:
            record_solution(tree, size, loss, True)
        update_incumbent(tree.incumbents, tree.request.model, size, loss)


@kernel
def _try_inherited_bounds(tree: TreeState, depth: int) -> int:
    """Expand a child using inherited bounds; return FIT if it needs a fit, else NO_ACTION."""
    frame = tree.stack.frame[depth]
    size, needs_loss = frame["size"], _needs_exact_loss(tree, depth, True)
    has_children = expand_node(tree, depth)
    if needs_loss and not (tree.design.has_exact_costs or tree.incumbents.is_approximate):
        frame["min_size"], frame["max_size"] = min(frame["min_size"], size), size
        tree.stack.cutoff_slack[depth, size] = math.inf
        return FIT
    if needs_loss:
        _accept_solution(tree, size, frame["lower_bound"])
    if has_children and _has_stale_bounds(tree, depth):
        return FIT
    tree.progress["depth"] += has_children
    return NO_ACTION


@kernel
def _fit_model(tree: TreeState, depth: int, with_free: bool, needs_bounds: bool) -> None:
    """Fit the requested columns, and record their model if it may be below the cutoff bound."""
    frame, task = tree.stack.frame[depth], tree.request.task
    size, needs_loss = frame["size"], _needs_exact_loss(tree, depth, with_free)
    if not (needs_loss or with_free or tree.design.is_least_squares):
        return
    complete_assignment(tree.clauses, tree.stack.status[depth], with_free, tree.request.model)
    lower_bound = frame["lower_bound"]
    loss_cutoff = tree.incumbents.cutoff[size] if needs_loss else -math.inf
    fit_requested_columns(tree, depth, loss_cutoff, needs_bounds)
    if needs_loss and task["has_failed"]:
        record_solution(tree, size, max(lower_bound, tree.queue.root_bound[size]), False)
    elif needs_loss:
        _accept_solution(tree, size, task["loss"])


@kernel
def _solve_relaxation(tree: TreeState, depth: int) -> None:
    """Fit the node's relaxation, and then expand or split the node."""
    frame, status, task = tree.stack.frame[depth], tree.stack.status[depth], tree.request.task
    dependent_unit, n_leading = -1, tree.design.n_leading
    if depth > 0 and not tree.design.is_least_squares:
        list_inherited_columns(tree, depth)
    else:
        dependent_unit = list_columns(tree, status, True)
    frame["size"] = task["count"] - n_leading
    frame["min_size"] = max(frame["min_size"], task["n_fixed"] - n_leading)
    frame["max_size"] = min(frame["max_size"], frame["size"])
    if frame["min_size"] > frame["max_size"]:
        return
    has_free_units, free_sizes = count_values_below(status, FREE) < len(status), 0
    for size in range(frame["min_size"], frame["max_size"] + 1):
        free_sizes += tree.stack.cutoff_slack[depth, size] != PRUNED and size < frame["size"]
    _fit_model(tree, depth, True, dependent_unit < 0 and free_sizes > 0)
    if dependent_unit >= 0:
        split_node(tree, depth, dependent_unit)
    elif has_free_units:
        store_fit(tree, depth)
        if expand_node(tree, depth):
            progress = tree.progress
            progress["depth"] += 1
            if depth == 0:
                # Pausing before the first child is explored would repeat this fit on resumption.
                progress["work_limit"] = max(progress["work_limit"], progress["work_units"] + 1)


@kernel
def _expand_node_forward(tree: TreeState) -> int:
    """Fit the fixed model of the node at depth 0, and mark the units that could improve it."""
    frame, status = tree.stack.frame[0], tree.stack.status[0]
    list_columns(tree, status, False)
    frame["size"] = tree.request.task["count"] - tree.design.n_leading
    frame["min_size"], lower_bound = max(frame["min_size"], frame["size"]), frame["lower_bound"]
    if frame["min_size"] > frame["max_size"]:
        return NO_ACTION
    _fit_model(tree, 0, False, False)
    frame["lower_bound"] = lower_bound
    admissible = complete_assignment(tree.clauses, status, False, tree.request.model)
    mark_candidates(tree, admissible and not tree.solutions.enumerates)
    return SPLIT
