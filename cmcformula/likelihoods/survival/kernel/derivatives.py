"""Evaluate the requests of `search.smooth.point` for the loss of a `RiskSetGraph`.

*Derivatives.* Each node is a binary logit between its source edge, with probability p, and its
link, with probability q. The loss is -2 times the log probability of the observed paths. With d the
difference between the two edges' mean paths and F the expected flow into the node, the gradient is
the sum of (link_weight p - edge_weight q) d, and the Hessian that of F p q d d' (the law of total
variance). Sums are scaled by their largest term and never subtracted, so outliers lose no digits.

*Separation.* Removing an edge that no observed choice uses deletes terms from sums, which lowers
the loss at any coefficients. An edge with negligible probability is therefore removed, and the
derivatives are exactly those of the remaining graph.

*Curvature decay.* Each root is a loss term over its paths z. The certificate needs a bound on
c |z - m|, where m is the mean path. Let a node's anchor a be the mean at the end of its run of
links. Then z - a is the sum, over the source edges of z, of (row + the source's a - the node's a).
By the triangle inequality, |z - m| is at most the largest such sum of lengths, plus |m - a|.

*Downweighting.* Multiply each path's probability by w <= 1, the product of the decay rates of its
edges and root. The dual point becomes probability (1 + tau w (z - m)' Delta), with m the reweighted
mean. It sums to 1, has the Hessian of the reweighted graph, and has c = w. As w is at most each of
its factors, every length above may be multiplied by its edge's or root's decay rate.
"""

import math
from typing import Any

import numpy as np

from cmcformula.kernels.decorators import (
    entry_point,
    kernel,
    register_loop_form,
    vectorise_entries,
    vectorise_rows,
)
from cmcformula.kernels.dense import copy, dot, fill, find_max_product, sum_values
from cmcformula.kernels.elementary import exp, log, maximum, where
from cmcformula.kernels.structs import Indices, Matrix, RowIndices, Struct, Vector, allocate_aligned
from cmcformula.likelihoods.survival.kernel import scans
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph
from cmcformula.search.smooth import loops
from cmcformula.search.smooth.columns import BLOCK_ROWS, LANES
from cmcformula.search.smooth.point import EVALUATE, LEVERAGE, SCALED_STEP, EvaluationPoint

# An additional operation code, which computes only the loss.
LOSS = -1
# The score of a removed edge. Unlike -inf, it can be multiplied by zero.
_REMOVED_SCORE = -1e300
# Probabilities below exp(-_MAX_EXPONENT) are flushed to zero, so that products do not underflow.
_MAX_EXPONENT = 300.0
# Multiples of the mean squared length: the threshold that triggers downweighting, and the caps
# that it applies to edges and to roots.
_OUTLIER_RATIO, _EDGE_TARGET_RATIO, _ROOT_TARGET_RATIO = 8.0, 2.0, 0.25
# The minimum leverage for downweighting. A smaller one barely weakens the bounds.
_NEGLIGIBLE_LEVERAGE = 0.01


class NodeColumns(Struct):
    """Matrices of shape (design columns, nodes)."""

    x: Matrix
    means: Matrix
    differences: Matrix  # from `scans.merge_means`; overwritten by `_bound_path_distance`


class GraphWorkspace(Struct):
    """One worker's arrays. Vectors are indexed by node, and those named root_* by root."""

    graph: RiskSetGraph
    point: EvaluationPoint
    columns: NodeColumns
    step_columns: NodeColumns  # `NodeColumns` with one row, for the Newton step
    entry_weight: Vector  # the observed weight that enters a node other than by a link
    score: Vector
    linked: Vector  # 0 if the link is removed
    decay_rate: Vector  # 0 if the source edge is removed
    log_mass: Vector
    p: Vector
    q: Vector
    flow: Vector
    curvature: Vector
    length: Vector
    root_decay_rate: Vector
    root_length: Vector
    root_buffer: Vector
    anchor: RowIndices
    index_range: Indices
    buffers: Matrix
    square: Matrix
    block: Matrix


def allocate_workspace(
    graph: RiskSetGraph, point: EvaluationPoint, capacity: int
) -> GraphWorkspace:
    """Allocate a workspace for `capacity` columns, which the caller writes to `columns.x`."""
    nodes, roots = len(graph.row), len(graph.roots)
    columns, step_columns = (NodeColumns(*np.zeros((3, k, nodes + LANES))) for k in (capacity, 1))
    entry_weight = graph.edge_weight + graph.link_weight - np.append(graph.link_weight[1:], 0)
    buffers: list[Any] = [np.zeros(nodes, np.uint32), np.arange(capacity + 1), np.zeros((7, nodes))]
    buffers += [np.zeros((capacity + 4, capacity + 4)), allocate_aligned(3, BLOCK_ROWS)]
    vectors = *np.zeros((9, nodes)), *np.zeros((3, roots))
    return GraphWorkspace(graph, point, columns, step_columns, entry_weight, *vectors, *buffers)


@entry_point
def evaluate_graph(ws: GraphWorkspace) -> None:
    point, request, graph = ws.point, ws.point.request, ws.graph
    k, nodes = request["count"], len(ws.p)
    if request["operation"] == SCALED_STEP:
        step = ws.step_columns
        fill(step.x[0], 0.0)
        loops.add_dense(ws.columns.x, ws.index_range, point.step[:k], step.x[0, :nodes])
        scans.merge_means(graph, ws.p, ws.q, step.x, step.means, step.differences)
        ws.block[0, 0] = 1.0
        request["max_norm"] = _bound_path_distance(ws, step, 1, ws.block[:1])
        request["work_units"] += nodes * (12 + 0.12 * k)
    elif request["operation"] == LEVERAGE:
        _find_leverage(ws)
    else:
        copy(graph.shift, ws.score)
        copy(graph.linked, ws.linked)
        loops.add_dense(ws.columns.x, ws.index_range, point.coef[:k], ws.score)
        request["loss"] = _run_forward_pass(ws)
        if request["operation"] == EVALUATE and request["loss"] < math.inf:
            _compute_derivatives(ws)


@vectorise_rows
def _rescale_terms(
    edge_score: Any, max_score: Any, linked: Any, w_edge: Any, w_link: Any, _: float
) -> Any:
    """Return the edge's term, the link's scale factor, their loss and the score difference."""
    diff = where(linked > 0, edge_score - max_score, -_REMOVED_SCORE)
    size = abs(diff)
    ratio = where(size > _MAX_EXPONENT, 0.0, exp(-where(size > _MAX_EXPONENT, 0.0, size)))
    loss = size * where(diff > 0, w_link, w_edge)
    return where(diff > 0, 1.0, ratio), where(diff > 0, ratio, 1.0), loss, diff


@vectorise_rows
def _find_probabilities(
    edge: Any, decay: Any, previous: Any, mass: Any, max_score: Any, _: float
) -> Any:
    logarithm = log(mass)
    return edge / mass, decay * previous / mass, max_score + logarithm, logarithm


@vectorise_rows
def _find_slopes(p: Any, q: Any, flow: Any, w_edge: Any, w_link: Any, _: float) -> Any:
    """Return the node's slope and curvature, and the expected flows on its two edges."""
    return w_link * p - w_edge * q, flow * p * q, flow * p, flow * q


@kernel
def _run_forward_pass(ws: GraphWorkspace) -> float:
    """Compute each node's log mass and probabilities from the scores, and return the loss."""
    graph, buffers, loss = ws.graph, ws.buffers, 0.0
    for stage in range(len(graph.stages) - 1):
        start, stop = graph.stages[stage], graph.stages[stage + 1]
        span, previous = slice(start, stop), slice(start - 1, stop - 1)
        edge_score, max_score = buffers[0, span], buffers[1, span]
        edge, decay = buffers[2, span], buffers[3, span]
        mass, part, linked = buffers[4, span], buffers[5, span], ws.linked[span]
        scans.add_gathered((ws.score[span], ws.log_mass, graph.source[span], edge_score))
        scans.compute_running_max(linked, edge_score, max_score)
        w_edge, w_link = graph.edge_weight[span], graph.link_weight[span]
        inputs = edge_score, buffers[1, previous], linked, w_edge, w_link
        _rescale_terms(inputs, 0.0, (edge, decay, part, buffers[6, span]))
        loss += sum_values(part)
        scans.solve_recurrence(decay, edge, mass)
        buffers[4, start - 1] = 0.0
        outputs = ws.p[span], ws.q[span], ws.log_mass[span], part
        _find_probabilities((edge, decay, buffers[4, previous], mass, max_score), 0.0, outputs)
        loss += dot(part, ws.entry_weight[span])
    ws.point.request["work_units"] += 8 * len(ws.p)
    return 2 * loss if loss < math.inf else math.inf


@kernel
def _compute_derivatives(ws: GraphWorkspace) -> None:
    point, request, graph = ws.point, ws.point.request, ws.graph
    fill(ws.decay_rate, 1.0)
    fill(ws.root_decay_rate, 1.0)
    _run_backward_pass(ws, graph.root_weight)
    request["separated_loss"] = 0.0
    request["is_separated"] = remove_negligible_edges(ws, request["separation_tol"])
    if request["is_separated"]:
        request["separated_loss"] = max(request["loss"] - _run_forward_pass(ws), 0.0)
        _run_backward_pass(ws, graph.root_weight)
    _find_hessian(ws)
    slope = ws.buffers[0]
    gradient = point.gradient[: request["count"]]
    loops.compute_dense_sums(ws.columns.differences, ws.index_range, slope, gradient)


@kernel
def _run_backward_pass(ws: GraphWorkspace, root_weight: Vector) -> None:
    """Compute flows and curvatures, and write the slopes and edge flows to `buffers[:3]`."""
    graph, buffers = ws.graph, ws.buffers
    scans.propagate_flow(graph, ws.p, ws.q, root_weight, ws.flow)
    inputs = ws.p, ws.q, ws.flow, graph.edge_weight, graph.link_weight
    _find_slopes(inputs, 0.0, (buffers[0], ws.curvature, buffers[1], buffers[2]))


@kernel
def _find_hessian(ws: GraphWorkspace) -> None:
    columns, square, k = ws.columns, ws.square, ws.point.request["count"]
    scans.merge_means(ws.graph, ws.p, ws.q, columns.x[:k], columns.means, columns.differences)
    for j in range(k + 3):
        fill(square[j, : k + 3], 0.0)
    loops.add_dense_gram(columns.differences, ws.index_range[:k], ws.curvature, ws.block, square)
    loops.mirror_triangle(square, k)
    for j in range(k):
        copy(square[j, :k], ws.point.hessian[j, :k])
    ws.point.request["work_units"] += len(ws.p) * (4 + k * (0.9 + 0.02 * k))


def remove_negligible_edges(ws: GraphWorkspace, tolerance: float) -> bool:
    """Remove unobserved edges with probability and flow below `tolerance`; return True if any."""
    graph, linked = ws.graph, ws.linked > 0
    edge = linked & (np.maximum(ws.p, ws.buffers[1]) < tolerance) & (graph.edge_weight == 0)
    link = linked & (np.maximum(ws.q, ws.buffers[2]) < tolerance) & (graph.link_weight == 0)
    ws.score[edge], ws.decay_rate[edge], ws.linked[link] = _REMOVED_SCORE, 0.0, 0.0
    return bool(edge.any() or link.any())


@register_loop_form(remove_negligible_edges)
def _remove_negligible_edges(ws: GraphWorkspace, tolerance: float) -> bool:
    graph, p, q, found = ws.graph, ws.p, ws.q, False
    for i in range(len(p)):
        if min(p[i], q[i]) < tolerance and ws.linked[i]:
            if max(p[i], ws.buffers[1, i]) < tolerance and graph.edge_weight[i] == 0:
                ws.score[i], ws.decay_rate[i], found = _REMOVED_SCORE, 0.0, True
            elif max(q[i], ws.buffers[2, i]) < tolerance and graph.link_weight[i] == 0:
                ws.linked[i], found = 0.0, True
    return found


@kernel
def _bound_path_distance(
    ws: GraphWorkspace, columns: NodeColumns, k: int, covariance: Matrix
) -> float:
    """Bound c |z - m| over every root's paths, where |v|^2 = v' covariance v."""
    graph, active, edge, max_length = ws.graph, ws.index_range[:k], ws.buffers[3], ws.buffers[4]
    scans.find_anchors(ws.linked, ws.anchor)
    x, means, vectors = columns.x, columns.means, columns.differences
    for a in range(k):
        scans.compute_edge_vectors((ws.anchor, graph.source, x[a], means[a], vectors[a]))
    fill(ws.length, 0.0)
    loops.add_dense_quadratic(vectors, active, covariance, ws.square, ws.length)
    for a in range(k):
        scans.compute_root_vectors((graph.roots, ws.anchor, means[a], vectors[a]))
    fill(ws.root_length, 0.0)
    loops.add_dense_quadratic(vectors, active, covariance, ws.square, ws.root_length)
    if not sum_values(ws.length) + sum_values(ws.root_length) < math.inf:
        return math.inf
    _scale_lengths((ws.length, ws.decay_rate, edge))
    max_length[0] = 0.0
    for stage in range(len(graph.stages) - 1):
        span = slice(graph.stages[stage], graph.stages[stage + 1])
        scans.add_gathered((edge[span], max_length, graph.source[span], ws.buffers[5, span]))
        scans.compute_running_max(ws.linked[span], ws.buffers[5, span], max_length[span])
    _compute_root_distances((graph.roots, ws.root_length, max_length, ws.root_buffer))
    return find_max_product(ws.root_buffer, ws.root_decay_rate)


@vectorise_entries
def _scale_lengths(i: Any, arrays: Any) -> None:
    squares, decay_rate, out = arrays
    length = np.sqrt(maximum(squares[i], 0.0))
    out[i] = where(decay_rate[i] > 0, decay_rate[i] * length, _REMOVED_SCORE)


@vectorise_entries
def _compute_root_distances(i: Any, arrays: Any) -> None:
    roots, squares, max_length, out = arrays
    out[i] = np.sqrt(maximum(squares[i], 0.0)) + max_length[roots[i]]


@kernel
def _find_leverage(ws: GraphWorkspace) -> None:
    request, graph, k = ws.point.request, ws.graph, ws.point.request["count"]
    request["max_norm"] = _bound_path_distance(ws, ws.columns, k, ws.point.covariance) ** 2
    request["work_units"] += (len(ws.p) + len(graph.roots)) * (4 + k * (0.6 + 0.02 * k))
    mean_length = dot(ws.curvature, ws.length) / sum_values(ws.curvature)
    max_edge_length = find_max_product(ws.length, ws.decay_rate)
    max_length = max(max_edge_length, find_max_product(ws.root_length, ws.root_decay_rate))
    # A path of many typical edges is also long, but downweighting does not shorten it.
    has_outlier = min(request["max_norm"], 2 * max_length) > _OUTLIER_RATIO * mean_length > 0
    is_significant = _NEGLIGIBLE_LEVERAGE < request["max_norm"] < math.inf
    if not (request["can_downweight"] and has_outlier and is_significant):
        return
    _downweight_edges((ws.length, _EDGE_TARGET_RATIO * mean_length, ws.decay_rate, ws.score))
    # A root's weight is scaled by its decay rate and by the fraction of its mass that remains.
    loops.gather_values(ws.log_mass, graph.roots, ws.root_buffer)
    _run_forward_pass(ws)
    cap, decay_rate = _ROOT_TARGET_RATIO * mean_length, ws.root_decay_rate
    _downweight_roots((ws.root_length, cap, decay_rate, graph, ws.log_mass, ws.root_buffer))
    _run_backward_pass(ws, ws.root_buffer)
    _find_hessian(ws)
    request["is_downweighted"] = True


@vectorise_entries
def _downweight_edges(i: Any, arrays: Any) -> None:
    """Where `squares` > `cap`, scale `decay_rate` down and add the log factor to `score`."""
    squares, cap, decay_rate, score = arrays
    omega = np.sqrt(cap / maximum(squares[i], cap))
    decay_rate[i], score[i] = decay_rate[i] * omega, score[i] + log(omega)


@vectorise_entries
def _downweight_roots(i: Any, arrays: Any) -> None:
    """Overwrite `out`, the roots' log masses before downweighting, with their new weights."""
    squares, cap, decay_rate, graph, log_mass, out = arrays
    decay_rate[i] *= np.sqrt(cap / maximum(squares[i], cap))
    out[i] = graph.root_weight[i] * decay_rate[i] * np.exp(log_mass[graph.roots[i]] - out[i])
