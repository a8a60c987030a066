"""The perspective bound on the cost of dropping t of a node's free columns.

Dropping the set S costs b_S' inv(V_SS) b_S. Take a diagonal L with R = L - V positive
semidefinite. For any vector a, every S of t columns costs at least

    (sum of the t smallest scores (b_j + (R a)_j)^2 / L_j)  -  a' R a.

The bound is concave in a, and a few subgradient steps increase it. The scores then also bound each
child, which must drop its branching unit and cannot drop the earlier ones. A child inherits both a
and L, since dropping or fixing columns only decreases V in the semidefinite order.
"""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import (
    RANKING_ERROR,
    add_outer,
    add_rows,
    compute_covariance_rows,
    copy,
    fill,
    invert_cholesky,
    rank_scores,
    scale,
)
from cmcformula.kernels.structs import Indices, Vector
from cmcformula.search.tree.scores import (
    EXCLUDED_SCORE,
    compute_dual_slope,
    score_columns,
    sort_targets,
    sum_smallest_scores,
    update_dual,
)
from cmcformula.search.tree.state import TreeState

# Reducing one L_j by its entire slack would leave none for the others.
_SWEEPS, _SLACK_FRACTION = 2, 0.1
_MAX_SUBGRADIENT_STEPS = 12


@kernel
def initialise_diagonal(tree: TreeState, depth: int) -> None:
    """Initialise L from the row sums of the absolute correlations (Gershgorin's bound)."""
    m, cov = tree.stack.frame[depth]["n_free"], tree.stack.cov[depth]
    diagonal, buffer = tree.stack.diagonal[depth, :m], tree.workspace.buffer
    fill(diagonal, 0.0)
    for a in range(m):
        buffer[a] = weight = 1 / math.sqrt(cov[a, a])
        for c in range(m):
            diagonal[c] += abs(cov[a, c]) * weight
    for c in range(m):
        diagonal[c] *= 1.001 / buffer[c]


@kernel
def tighten_diagonal(tree: TreeState, depth: int) -> None:
    """Reduce each L_j in turn, nearly to the point where L - V stops being positive definite."""
    m, cov = tree.stack.frame[depth]["n_free"], tree.stack.cov[depth]
    diagonal, buffer = tree.stack.diagonal[depth], tree.workspace.buffer
    inverse, factor = tree.workspace.matrix_buffers[0], tree.workspace.matrix_buffers[1]
    tree.progress["work_units"] += 0.8 * m**3
    for a in range(m):
        scale(cov[a, :m], -1.0, inverse[a, :m])
        inverse[a, a] += diagonal[a]
    if not invert_cholesky(inverse, m, factor):
        return
    compute_covariance_rows(factor, tree.design.index_range[:m], m, buffer, inverse)
    for step in range(_SWEEPS * m):
        # L - V becomes singular when L_j decreases by `slack`.
        j = step % m
        slack = 1 / inverse[j, j]
        change = _SLACK_FRACTION * diagonal[j] - slack
        copy(inverse[j, :m], buffer[:m])
        add_outer(inverse, buffer[:m], -change * slack / (change + slack))
        diagonal[j] += change


@kernel
def maximise_dual_bound(
    tree: TreeState, depth: int, t: int, cutoff_slack: float, dual: Vector
) -> tuple[float, float]:
    """Update `dual` until its bound reaches `cutoff_slack`, or is unlikely to.

    Return the bound and a' R a. The scores and their ranks remain in the workspace.
    """
    m, workspace, cov = len(dual), tree.workspace, tree.stack.cov[depth]
    coef, diagonal = tree.stack.coef[depth], tree.stack.diagonal[depth]
    cost, reciprocal = workspace.column_cost, workspace.reciprocal
    score, cov_dual = workspace.score[:m], workspace.cov_dual[:m]
    cov_target = workspace.cov_target[:m]
    for j in range(m):
        reciprocal[j] = 1 / diagonal[j]
        dual[j] = dual[j] if cost[j] < cutoff_slack else 0.0
    fill(cov_dual, 0.0)
    add_rows(cov, tree.design.index_range, dual, 0, cov_dual)
    bound = penalty = 0.0
    for step in range(_MAX_SUBGRADIENT_STEPS + 1):
        tree.progress["work_units"] += 60 + 0.2 * m * m
        score_columns(workspace, coef, diagonal, dual, cutoff_slack)
        if tree.design.has_groups:
            _average_unit_scores(score, tree.stack.child_index[depth])
        rank_scores(score, workspace.keys, workspace.rank)
        selected, penalty = sum_smallest_scores(workspace, t, diagonal, dual)
        bound = selected * (1 - RANKING_ERROR) - penalty
        if bound >= cutoff_slack or step == _MAX_SUBGRADIENT_STEPS:
            break
        sort_targets(workspace, m)
        fill(cov_target, 0.0)
        add_rows(cov, workspace.by_rank, workspace.weights[:t], 0, cov_target)
        slope = compute_dual_slope(workspace, diagonal, dual)
        # Polyak's step, over-relaxed since the bound is concave. Stop if it is 2 or longer.
        step_length = (cutoff_slack - bound) / slope if slope > 0 else math.inf
        if not step_length < 2:
            break
        update_dual(workspace, min(1.5 * step_length, 0.6), dual)
    return bound, penalty


@kernel
def _average_unit_scores(score: Vector, child_index: Indices) -> None:
    """Replace scores by their mean within each unit, whose columns are dropped together."""
    start = 0
    while start < len(score):
        stop, total = start, 0.0
        while stop < len(score) and child_index[stop] == child_index[start]:
            stop, total = stop + 1, total + score[stop]
        fill(score[start:stop], total / (stop - start))
        start = stop


@kernel
def bound_children(tree: TreeState, depth: int, t: int, penalty: float) -> None:
    """Bound `stack.child_cost` by each child's unit scores and the smallest of later units."""
    frame, workspace = tree.stack.frame[depth], tree.workspace
    score, rank, by_rank = workspace.score, workspace.rank, workspace.by_rank
    children = tree.stack.child[depth, : frame["n_children"]]
    out = tree.stack.child_cost[depth, t, : len(children)]
    m, selected, last = frame["n_free"], 0.0, t - 1
    for j in range(m):
        by_rank[rank[j]] = j
        selected += score[j] if rank[j] < t else 0.0
    fill(out, math.inf)
    for i in range(len(children)):
        first_column, width = children[i]["first_column"], children[i]["width"]
        excess = max(score[first_column] - score[by_rank[last]], 0.0) if width else 0.0
        out[i] = (selected + min(width, t) * excess) * (1 - 2 * RANKING_ERROR) - penalty
        for j in range(first_column, first_column + width):
            if rank[j] > last:
                by_rank[rank[j]] = -1
                continue
            last += 1
            while last < m and by_rank[last] < 0:
                last += 1
            if last == m or score[by_rank[last]] >= 0.5 * EXCLUDED_SCORE:
                return
            selected += score[by_rank[last]] - score[j]
