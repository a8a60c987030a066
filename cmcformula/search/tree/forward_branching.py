"""Forward branching, for nodes whose relaxation is too large to give a useful bound.

The node marks a set of units of which any improving model contains at least one, and branches on
each in turn. For least squares with one or two columns left to add, a scan of all columns and pairs
marks few units, and usually none.
"""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import add_rows, copy, dot, has_improving_pair, multiply_matvec
from cmcformula.search.tree.queue import is_active_size
from cmcformula.search.tree.state import AT_LEAST_ONE_IN, FREE, TreeState

# Inner products suffer cancellation near the span of the fixed columns, so those are always marked.
_NEAR_ALIAS_TOLERANCE = 1e-6


@kernel
def mark_candidates(tree: TreeState, skips_same_span: bool) -> None:
    """Mark AT_LEAST_ONE_IN units in the node at depth 0, directly after its `list_columns` call.

    `skips_same_span` means that models with the same span as the fixed model can be ignored.
    """
    design, frame, status = tree.design, tree.stack.frame[0], tree.stack.status[0]
    size, to_add = frame["size"], frame["max_size"] - frame["size"]
    if to_add == 0 and skips_same_span:
        return
    scan = to_add <= (1 + (len(design.gram) > 0) if design.is_least_squares else 0)
    for unit in range(len(status)):
        is_empty = design.unit_start[unit] == design.unit_start[unit + 1]
        if status[unit] >= FREE and (is_empty or not scan):
            status[unit] = AT_LEAST_ONE_IN
    if scan and (design.is_least_squares or design.has_aliasing):
        loss, cutoff = tree.request.task["loss"] * (1 - 1e-9), tree.incumbents.cutoff
        gain_one = loss - cutoff[size + 1] if is_active_size(tree, 0, size + 1) else math.inf
        gain_two = loss - cutoff[size + 2] if to_add == 2 else math.inf
        _mark_singles(tree, min(gain_one, gain_two))
        if gain_two < math.inf:
            _mark_pairs(tree, gain_two)


@kernel
def _mark_singles(tree: TreeState, threshold: float) -> None:
    """Mark the units that add no rank, or have a column that explains more than `threshold`.

    `workspace.basis` holds the basis of the fixed columns, followed by their residual.
    """
    design, workspace, status = tree.design, tree.workspace, tree.stack.status[0]
    k, scales, gains = tree.request.task["count"], workspace.scales, workspace.gains
    projection = workspace.projection[:k]
    for c in range(len(design.unit)):
        scales[c] = gains[c] = 0.0
        if c < design.n_leading or status[design.unit[c]] < FREE:
            continue
        column = design.factor[c]
        tree.progress["work_units"] += (k + 2) * (5 + len(column) / 8)
        multiply_matvec(workspace.basis, column, projection)
        squared_norm = dot(column, column)
        squared_residual = squared_norm - dot(projection, projection)
        if squared_residual > _NEAR_ALIAS_TOLERANCE * squared_norm and threshold < math.inf:
            scales[c] = 1 / math.sqrt(squared_residual)
            gains[c] = dot(column, workspace.basis[k]) * scales[c]
        if len(design.gram):
            for j in range(k):
                workspace.coordinates[j, c] = -projection[j]
        is_aliased = squared_residual <= _NEAR_ALIAS_TOLERANCE * squared_norm
        if is_aliased or gains[c] ** 2 * (1 + 1e-8) > threshold:
            status[design.unit[c]] = AT_LEAST_ONE_IN


@kernel
def _mark_pairs(tree: TreeState, threshold: float) -> None:
    """Mark the earlier unit of each column pair that could explain more than `threshold`."""
    design, workspace, status = tree.design, tree.workspace, tree.stack.status[0]
    p, k, start = len(design.unit), tree.request.task["count"], design.n_leading
    scales, gains, projection = workspace.scales[:p], workspace.gains[:p], workspace.projection
    coordinates, rows = workspace.coordinates, design.index_range[start:]
    for c in range(p - 1):
        if scales[c] == 0 or status[design.unit[c]] == AT_LEAST_ONE_IN:
            continue
        tree.progress["work_units"] += 30 + 0.5 * (p - c)
        products = workspace.buffer[: p - c - 1]
        copy(design.gram[c, c + 1 :], products)
        # Every column is already orthogonal to the intercept.
        for j in range(start, k):
            projection[j] = -coordinates[j, c]
        add_rows(coordinates, rows, projection[start:k], c + 1, products)
        later_scales, later_gains = scales[c + 1 :], gains[c + 1 :]
        if has_improving_pair(products, later_scales, later_gains, scales[c], gains[c], threshold):
            status[design.unit[c]] = AT_LEAST_ONE_IN
