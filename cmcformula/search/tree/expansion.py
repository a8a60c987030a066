"""Node expansion: orders the children, and prunes the sizes that the node cannot improve."""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import MAX_RANKED, copy, count_values_below, fill, sum_values
from cmcformula.kernels.structs import Indices, Matrix, Vector
from cmcformula.search.tree.clauses import is_unconstrained, propagate_trail
from cmcformula.search.tree.incumbents import can_win_tie, compute_tie_tolerance
from cmcformula.search.tree.lookahead import compute_lookahead_costs
from cmcformula.search.tree.perspective import (
    bound_children,
    initialise_diagonal,
    maximise_dual_bound,
    tighten_diagonal,
)
from cmcformula.search.tree.state import AT_LEAST_ONE_OUT, FREE, OUT, PRUNED, TreeState
from cmcformula.search.tree.wald import compute_cutoff_slack

# The minimum counts of free columns and active sizes for `tighten_diagonal` to save time.
_TUNING_COLUMNS, _TUNING_SIZES = 16, 6
# Larger scores would overflow the float32 keys of `rank_scores`.
_MAX_RANKED_SCORE = 1e20
_MAX_DEPENDANTS = 24
# An infinite cost is reserved for a unit that the constraints forbid dropping.
_MAX_FINITE_COST = 1e300


@kernel
def _compute_joint_cost(
    cov: Matrix, coef: Vector, columns: Indices, factor: Matrix, z: Vector
) -> float:
    """Return b_S' inv(V_SS) b_S, for the longest prefix S of `columns` with positive pivots."""
    cost = 0.0
    for a in range(len(columns)):
        remainder, pivot = coef[columns[a]], cov[columns[a], columns[a]]
        for c in range(a):
            entry = cov[columns[a], columns[c]]
            for i in range(c):
                entry -= factor[a, i] * factor[c, i]
            factor[a, c] = entry * factor[c, c]
            remainder -= factor[a, c] * z[c]
            pivot -= factor[a, c] ** 2
        if not pivot > 0:
            break
        factor[a, a] = 1 / math.sqrt(pivot)
        z[a] = remainder * factor[a, a]
        cost += z[a] ** 2
    return cost


@kernel
def _list_free_units(tree: TreeState, depth: int) -> int:
    """Write `units` and, by unit, `first_column` and `width`. Return the free unit count."""
    stack, workspace, frame = tree.stack, tree.workspace, tree.stack.frame[depth]
    units, first_column, width, count = workspace.units, workspace.first_column, workspace.width, 0
    status, cov = stack.status[depth], stack.cov[depth]
    if frame["has_empty"]:
        for unit in range(len(status)):
            first_column[unit] = width[unit] = 0
    for c in range(frame["n_free"]):
        stack.variance[depth, c] = cov[c, c]
        unit = tree.design.unit[stack.column[depth, c]]
        if count == 0 or unit != units[count - 1]:
            units[count], first_column[unit], width[unit] = unit, c, 0
            count += 1
        width[unit] += 1
    if frame["has_empty"]:
        nonempty_count = count
        for unit in range(len(status)):
            if status[unit] >= FREE and width[unit] == 0:
                units[count] = unit
                count += 1
        frame["has_empty"] = count > nonempty_count
    return count


@kernel
def _compute_drop_cost(tree: TreeState, depth: int, unit: int) -> float:
    """Return the Wald cost of dropping `unit` and its dependants, and set its `min_dropped`."""
    workspace, status = tree.workspace, tree.stack.status[depth]
    trail, dropped_columns, n_dropped = workspace.trail, workspace.dropped, 0
    trail[0], status[unit] = unit, OUT
    is_feasible, trail_length = propagate_trail(tree.clauses, status, trail, 1)
    for other in trail[:trail_length]:
        if status[other] == OUT:
            for c in range(workspace.width[other]):
                dropped_columns[n_dropped] = workspace.first_column[other] + c
                n_dropped += 1
        status[other] = FREE
    workspace.min_dropped[unit] = n_dropped
    # The cost of a subset of the dependants is a lower bound, and much cheaper to compute.
    counted = dropped_columns[: min(n_dropped, workspace.width[unit] + _MAX_DEPENDANTS)]
    tree.progress["work_units"] += 20 + 10 * trail_length + len(counted) ** 3 / 8
    if not is_feasible:
        return math.inf
    cov, coef = tree.stack.cov[depth], tree.stack.coef[depth]
    cost = _compute_joint_cost(cov, coef, counted, workspace.matrix_buffers[0], workspace.buffer)
    return min(cost, _MAX_FINITE_COST)


@kernel
def _list_children(tree: TreeState, depth: int) -> None:
    """Create one child per free unit: AT_LEAST_ONE_OUT units first, then by decreasing cost."""
    stack, workspace, frame = tree.stack, tree.workspace, tree.stack.frame[depth]
    status, coef, variance = stack.status[depth], stack.coef[depth], stack.variance[depth]
    units, order, priority = workspace.units, workspace.order, workspace.priority
    count, n_pending = _list_free_units(tree, depth), 0
    for i in range(count):
        if status[units[i]] >= AT_LEAST_ONE_OUT:
            status[units[i]] = FREE
            units[i], units[n_pending] = units[n_pending], units[i]
            n_pending += 1
    tie_tolerance = compute_tie_tolerance(tree.incumbents.ties, frame["base"])
    first_occurrence = tree.clauses.first_occurrence
    has_lookahead = compute_lookahead_costs(tree, depth)
    for i in range(count):
        unit = units[i]
        first_column, width = workspace.first_column[unit], workspace.width[unit]
        has_dependants = first_occurrence[2 * unit + OUT] < first_occurrence[2 * unit + OUT + 1]
        if width == 1 and not has_dependants:
            workspace.min_dropped[unit] = 1
            cost = min(coef[first_column] ** 2 / variance[first_column], _MAX_FINITE_COST)
        else:
            cost = _compute_drop_cost(tree, depth, unit)
        workspace.unit_cost[unit] = cost if cost > 0 else 0.0
        cost += tree.branching_bias[unit]
        if has_lookahead and is_unconstrained(tree.clauses, unit):
            cost += sum_values(workspace.lookahead_cost[first_column : first_column + width])
        # Units of zero cost stay in formula order, so that the winner of a tie is found first.
        key, j = cost if cost > tie_tolerance else -unit, i
        start = n_pending if i >= n_pending else 0
        while j > start and priority[j - 1] < key:
            priority[j], order[j] = priority[j - 1], order[j - 1]
            j -= 1
        priority[j], order[j] = key, unit

    max_dropped, rank = 0, frame["size"] + tree.design.n_leading
    for i in range(count - 1, -1, -1):
        child, unit = stack.child[depth, i], order[i]
        first_column, width = workspace.first_column[unit], workspace.width[unit]
        max_dropped += width
        child["unit"], child["first_column"], child["width"] = unit, first_column, width
        child["max_dropped"] = max_dropped
        child["cost"], child["min_dropped"] = workspace.unit_cost[unit], workspace.min_dropped[unit]
        for c in range(first_column, first_column + width):
            stack.child_index[depth, c], workspace.column_cost[c] = i, child["cost"]
            stack.sequence[depth, rank - max_dropped + c - first_column] = stack.column[depth, c]
    frame["n_children"], frame["next_child"] = count, (n_pending if n_pending else count) - 1


@kernel
def _apply_order_statistic(tree: TreeState, depth: int) -> int:
    """Prune each size with too few columns of cost < its slack; return the active size count."""
    frame, slack = tree.stack.frame[depth], tree.stack.cutoff_slack[depth]
    incumbents, status = tree.incumbents, tree.stack.status[depth]
    cost, n_active = tree.workspace.column_cost[: frame["n_free"]], 0
    for size in range(frame["min_size"], frame["max_size"] + 1):
        if slack[size] == PRUNED:
            continue
        t, size_slack = frame["size"] - size, compute_cutoff_slack(frame, incumbents.cutoff[size])
        is_active = size_slack > 0 and count_values_below(cost, size_slack) >= t
        is_active = is_active and (t > 0 or frame["has_empty"])
        loss = incumbents.loss[size]
        if is_active and not tree.solutions.enumerates and loss < math.inf:
            only_ties = frame["lower_bound"] >= loss - compute_tie_tolerance(incumbents.ties, loss)
            is_active = not only_ties or can_win_tie(incumbents, size, status, frame["n_free"] - t)
        slack[size], n_active = size_slack if is_active else PRUNED, n_active + is_active
    return n_active


@kernel
def expand_node(tree: TreeState, depth: int) -> bool:
    """Bound every active size of the node; return whether any child remains to be explored."""
    frame, slack, stack = tree.stack.frame[depth], tree.stack.cutoff_slack[depth], tree.stack
    m, relaxation_size, has_dual = frame["n_free"], frame["size"], stack.has_dual[depth]
    tree.progress["work_units"] += 300 + 2 * m * m
    _list_children(tree, depth)
    first = frame["min_size"] = max(frame["min_size"], relaxation_size - m)
    last = frame["max_size"] = min(frame["max_size"], relaxation_size)
    n_active = _apply_order_statistic(tree, depth)

    uses_perspective = n_active > 0 and tree.progress["min_dual_columns"] <= m <= MAX_RANKED
    uses_perspective = uses_perspective and frame["kappa"] < math.inf
    if uses_perspective and not frame["has_diagonal"]:
        initialise_diagonal(tree, depth)
        frame["has_diagonal"] = True
    if uses_perspective and m >= _TUNING_COLUMNS and n_active >= _TUNING_SIZES:
        tighten_diagonal(tree, depth)
    frame["min_size"], frame["max_size"] = relaxation_size + 1, -1
    for size in range(first, last + 1):
        t, inherited = relaxation_size - size, has_dual[size]
        has_dual[size] = uses_perspective and t > 1 and PRUNED < slack[size] < _MAX_RANKED_SCORE
        if has_dual[size]:
            dual = stack.dual[depth, t, :m]
            if not inherited and size > first and has_dual[size - 1]:
                copy(stack.dual[depth, t + 1, :m], dual)
            elif not inherited:
                fill(dual, 0.0)
            bound, penalty = maximise_dual_bound(tree, depth, t, slack[size], dual)
            if bound >= slack[size]:
                slack[size] = PRUNED
            else:
                bound_children(tree, depth, t, penalty)
        if slack[size] != PRUNED:
            frame["min_size"], frame["max_size"] = min(frame["min_size"], size), size
    return frame["min_size"] <= frame["max_size"] and frame["n_children"] > 0
