"""Lookahead branching scores: each column's Wald cost after the cheapest columns are dropped.

They affect only the child order. A collinear column has a low cost while its substitutes remain.
Branching early on one that backward elimination retains raises the costs of the others, which
tightens every bound in the subtree.
"""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import add_multiple, add_outer, copy, fill
from cmcformula.search.tree.clauses import is_unconstrained
from cmcformula.search.tree.state import PRUNED, TreeState

# The minimum counts of unconstrained columns and active sizes for lookahead to save time.
_MIN_COLUMNS, _MIN_ACTIVE_SIZES = 16, 6
# The weight of the lookahead cost relative to the column's current Wald cost.
_LOOKAHEAD_WEIGHT = 3.0


@kernel
def _count_lookahead_steps(tree: TreeState, depth: int) -> int:
    """Return the columns to drop to reach the middle active size, or 0 to skip the lookahead."""
    frame, slack = tree.stack.frame[depth], tree.stack.cutoff_slack[depth]
    # For other likelihoods the current Wald cost is the better score, because it avoids fits.
    if not tree.design.is_least_squares or frame["n_free"] < _MIN_COLUMNS:
        return 0
    low = max(frame["min_size"], frame["size"] - frame["n_free"])
    high = min(frame["max_size"], frame["size"])
    n_active = n_unconstrained = 0
    for size in range(low, high + 1):
        n_active += slack[size] != PRUNED
    if n_active < _MIN_ACTIVE_SIZES:
        return 0
    for column in tree.stack.column[depth, : frame["n_free"]]:
        n_unconstrained += is_unconstrained(tree.clauses, tree.design.unit[column])
    return frame["size"] - (low + high) // 2 if n_unconstrained >= _MIN_COLUMNS else 0


@kernel
def compute_lookahead_costs(tree: TreeState, depth: int) -> bool:
    """Write each free column's `lookahead_cost`, from its mean cost in backward elimination."""
    steps, m = _count_lookahead_steps(tree, depth), tree.stack.frame[depth]["n_free"]
    workspace = tree.workspace
    if steps == 0:
        return False
    tree.progress["work_units"] += 0.2 * steps * m * m
    cov, coef, pivot = workspace.matrix_buffers[0], workspace.score[:m], workspace.buffer[:m]
    mean_cost, weight = workspace.lookahead_cost[:m], _LOOKAHEAD_WEIGHT / steps
    for c in range(m):
        copy(tree.stack.cov[depth, c, :m], cov[c, :m])
    copy(tree.stack.coef[depth, :m], coef)
    fill(mean_cost, 0.0)
    for _ in range(steps):
        j, min_cost = -1, math.inf
        for c in range(m):
            if cov[c, c] > 0:
                cost = coef[c] * coef[c] / cov[c, c]
                mean_cost[c] += weight * cost
                if cost < min_cost:
                    j, min_cost = c, cost
        if j < 0:
            break
        copy(cov[j, :m], pivot)
        add_multiple(pivot, -coef[j] / pivot[j], coef)
        add_outer(cov, pivot, -1 / pivot[j])
        cov[j, j] = 0.0
    return True
