"""Creates a child node by updating its parent's covariance, without a pass over the data."""

import math
from typing import Any

from cmcformula.kernels.decorators import inline, kernel
from cmcformula.kernels.dense import copy, count_values_below, eliminate_column
from cmcformula.kernels.elementary import maximum, where
from cmcformula.kernels.structs import Indices
from cmcformula.search.tree.clauses import propagate_trail
from cmcformula.search.tree.forward_bound import can_reach_cutoff
from cmcformula.search.tree.state import FREE, IN, OUT, PRUNED, Record, TreeState
from cmcformula.search.tree.wald import compute_lower_bound


@inline
def bound_child_cost(child: Record, t: int, perspective: Any) -> Any:
    """Return a lower bound on the Wald cost of dropping t columns in `child` (one or an array)."""
    is_in_range = (child["min_dropped"] <= t) & (t <= child["max_dropped"])
    return where(is_in_range, maximum(perspective, child["cost"]), math.inf)


@kernel
def _compute_pair_costs(tree: TreeState, depth: int, i: int) -> None:
    """Write the Wald cost of dropping each later column together with child i's first column."""
    stack, frame, child = tree.stack, tree.stack.frame[depth], tree.stack.child[depth, i]
    coef, variance, child_index = stack.coef[depth], stack.variance[depth], stack.child_index[depth]
    has_cost, j = child["width"] > 0 and frame["kappa"] < math.inf, child["first_column"]
    row, reciprocal = stack.cov[depth, j], 1 / variance[j] if has_cost else 0.0
    ratio, pair = coef[j] * reciprocal, tree.workspace.pair_cost
    single_cost = coef[j] * ratio
    for c in range(frame["n_free"]):
        remainder = coef[c] - row[c] * ratio
        residual_variance = max(variance[c] - row[c] * row[c] * reciprocal, 1e-14 * variance[c])
        joint_cost = single_cost + remainder * remainder / residual_variance if has_cost else 0.0
        pair[c] = joint_cost if child_index[c] > i else math.inf
    tree.progress["work_units"] += 20 + frame["n_free"]


@kernel
def select_next_child(tree: TreeState, depth: int) -> int:
    """Return the next child with an active size, or -1. Write its sizes and its `pair_cost`."""
    stack, frame = tree.stack, tree.stack.frame[depth]
    slack, child_slack = stack.cutoff_slack[depth], stack.cutoff_slack[depth + 1]
    pair, cutoff = tree.workspace.pair_cost, tree.incumbents.cutoff
    has_dual, costs = stack.has_dual[depth], stack.child_cost[depth]
    sequence, rank = stack.sequence[depth], frame["size"] + tree.design.n_leading
    for i in range(frame["next_child"], -1, -1):
        child = stack.child[depth, i]
        min_size, max_size, has_pair_costs = frame["size"] + 1, -1, False
        first_size = max(frame["min_size"], frame["size"] - child["max_dropped"])
        for size in range(first_size, frame["max_size"] + 1):
            child_slack[size], t = PRUNED, frame["size"] - size
            if bound_child_cost(child, t, costs[t, i] if has_dual[size] else 0.0) >= slack[size]:
                continue
            if not has_pair_costs:
                _compute_pair_costs(tree, depth, i)
                has_pair_costs = True
            # The child's order-statistic bound, computed before its covariance is formed.
            if count_values_below(pair[: frame["n_free"]], slack[size]) < t - child["width"]:
                continue
            fixed, to_add = rank - child["max_dropped"], child["max_dropped"] - t
            if to_add <= 2 and fixed < len(tree.workspace.swept):
                candidates = sequence[fixed + child["width"] : rank]
                if not can_reach_cutoff(tree, sequence[:fixed], candidates, to_add, cutoff[size]):
                    continue
            child_slack[size], min_size, max_size = slack[size], min(min_size, size), size
        if min_size <= max_size:
            # The child starts with its parent's fields, and so inherits the bounds of the last fit.
            frame["next_child"], stack.frame[depth + 1] = i - 1, frame
            child_frame = stack.frame[depth + 1]
            child_frame["min_size"], child_frame["max_size"] = min_size, max_size
            return i
    return -1


@kernel
def _drop_columns(
    tree: TreeState, depth: int, retained: Indices, m: int, dropped: Indices
) -> float:
    """Write the coefficients and covariance of `retained` (m are free); return the Wald cost."""
    stack, workspace = tree.stack, tree.workspace
    cov, coef, result = stack.cov[depth], stack.coef[depth], stack.coef[depth + 1]
    order, cost, last = workspace.order, 0.0, max(len(dropped) - 1, 0)
    # The columns still to be dropped are stored between the free and the fixed ones.
    for c in range(len(retained)):
        order[c if c < m else c + last] = retained[c]
    for c in range(last):
        order[m + c] = dropped[c]
    for n_pending in range(last, -1, -1):
        columns = order[: len(retained) + n_pending]
        if n_pending < last:
            for c in range(len(columns)):
                columns[c] = c + (c >= m + n_pending)
        j = m + n_pending if n_pending < last else dropped[last] if len(dropped) else 0
        reciprocal = ratio = 0.0
        if len(dropped) > 0 and cov[j, j] > 0:
            reciprocal = 1 / cov[j, j]
            ratio = coef[j] * reciprocal
            cost += coef[j] * ratio
        for c in range(len(columns)):
            result[c] = coef[columns[c]] - cov[j, columns[c]] * ratio
        target = workspace.matrix_buffers[n_pending % 2] if n_pending else stack.cov[depth + 1]
        eliminate_column(cov, j, reciprocal, columns, m + n_pending, workspace.buffer, target)
        cov, coef = target, result
    tree.progress["work_units"] += 50 + len(dropped) * (m + len(dropped)) * len(retained) / 2
    return cost


@kernel
def _fix_child_units(tree: TreeState, depth: int, i: int) -> bool:
    """Write child i's status after cost-based fixing and propagation; False on a conflict."""
    stack, trail, pair = tree.stack, tree.workspace.trail, tree.workspace.pair_cost
    frame, child_frame, children = stack.frame[depth], stack.frame[depth + 1], stack.child[depth]
    status = stack.status[depth + 1]
    copy(stack.status[depth], status)
    max_slack, count = 0.0, 0
    for size in range(child_frame["min_size"], child_frame["max_size"] + 1):
        if frame["size"] - size > children[i]["width"]:
            max_slack = max(max_slack, stack.cutoff_slack[depth + 1, size])
    drop_all = frame["size"] - child_frame["max_size"] == children[i]["max_dropped"]
    for other in range(frame["n_children"]):
        child, has_columns = children[other], children[other]["width"] > 0
        too_costly = has_columns and max(child["cost"], pair[child["first_column"]]) >= max_slack
        if other == i or (other > i and drop_all and has_columns):
            status[child["unit"]] = OUT
        elif other < i or too_costly:
            status[child["unit"]] = IN
        else:
            continue
        trail[count] = child["unit"]
        count += 1
    return len(tree.clauses.literal) == 0 or propagate_trail(tree.clauses, status, trail, count)[0]


@kernel
def create_child(tree: TreeState, depth: int, i: int) -> bool:
    """Write child i at depth + 1; return False if it is infeasible or has no active size."""
    if not _fix_child_units(tree, depth, i):
        return False
    stack, frame, child_frame = tree.stack, tree.stack.frame[depth], tree.stack.frame[depth + 1]
    children, status = stack.child[depth], stack.status[depth + 1]
    retained, dropped, m, t = tree.workspace.retained, tree.workspace.dropped, 0, 0
    sequence = stack.sequence[depth + 1]
    fixed = frame["size"] + tree.design.n_leading - frame["n_free"]
    copy(stack.sequence[depth, :fixed], sequence[:fixed])
    for other in range(frame["n_children"]):
        child = children[other]
        for c in range(child["first_column"], child["first_column"] + child["width"]):
            if status[child["unit"]] >= FREE:
                retained[m], m = c, m + 1
            elif status[child["unit"]] == OUT:
                dropped[t], t = c, t + 1
            else:
                sequence[fixed], fixed = stack.column[depth, c], fixed + 1
    k = m
    if not tree.design.is_least_squares:
        # Retain the fixed columns too, in FitRequest order, as the warm start of a later fit.
        for c in range(frame["n_free"], frame["n_columns"]):
            retained[k], k = c, k + 1
        for c in range(frame["n_free"]):
            if status[children[stack.child_index[depth, c]]["unit"]] == IN:
                retained[k], k = c, k + 1
    cost = _drop_columns(tree, depth, retained[:k], m, dropped[:t])
    for c in range(k):
        stack.column[depth + 1, c] = stack.column[depth, retained[c]]
    for c in range(m):
        stack.fit_variance[depth + 1, c] = stack.fit_variance[depth, retained[c]]

    relaxation_size = frame["size"] - t
    child_frame["size"], child_frame["n_free"], child_frame["n_columns"] = relaxation_size, m, k
    child_frame["min_size"] = max(child_frame["min_size"], relaxation_size - m)
    child_frame["max_size"] = min(child_frame["max_size"], relaxation_size)
    child_frame["path_cost"] += cost
    child_frame["lower_bound"] = compute_lower_bound(frame, cost)
    child_frame["entry_work"] = tree.progress["work_units"]
    _inherit_duals(tree, depth, retained[:m])
    return child_frame["min_size"] <= child_frame["max_size"]


@kernel
def _inherit_duals(tree: TreeState, depth: int, retained: Indices) -> None:
    stack, frame, child_frame = tree.stack, tree.stack.frame[depth], tree.stack.frame[depth + 1]
    if frame["has_diagonal"]:
        for c in range(len(retained)):
            stack.diagonal[depth + 1, c] = stack.diagonal[depth, retained[c]]
    slack = tree.stack.cutoff_slack[depth + 1]
    for size in range(child_frame["min_size"], child_frame["max_size"] + 1):
        has_dual = slack[size] != PRUNED and stack.has_dual[depth, size]
        stack.has_dual[depth + 1, size] = has_dual
        if has_dual:
            source = stack.dual[depth, frame["size"] - size]
            dual = stack.dual[depth + 1, child_frame["size"] - size]
            for c in range(len(retained)):
                dual[c] = source[retained[c]]
