"""Scans over the nodes of a `RiskSetGraph`, each in a numpy form and a loop form for numba.

The numpy forms solve each recurrence as a bidiagonal system with LAPACK.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from cmcformula.kernels.decorators import inline, register_loop_form, vectorise_entries
from cmcformula.kernels.dense import fill
from cmcformula.kernels.elementary import where
from cmcformula.kernels.structs import Matrix, RowIndices, Vector
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph

# The numpy forms process columns in blocks of about this many entries, which fit in cache.
_BLOCK_ENTRIES = 1 << 16


def _build_band(decay: Vector) -> Matrix:
    band = np.zeros((2, len(decay)), order="F")
    np.negative(decay[1:], out=band[1, :-1])
    return band


def _solve_bidiagonal(band: Matrix, values: Any, trans: str = "N") -> Any:
    return lapack.dtbtrs(band, values, uplo="L", trans=trans, diag="U")[0]


def solve_recurrence(decay: Vector, values: Vector, out: Vector) -> None:
    """Solve out[i] = decay[i] out[i - 1] + values[i]."""
    out[:] = _solve_bidiagonal(_build_band(decay), values)


@register_loop_form(solve_recurrence, reorder_sums=False)
def _solve_recurrence(decay: Vector, values: Vector, out: Vector) -> None:
    total = 0.0
    for i in range(len(out)):
        out[i] = total = decay[i] * total + values[i]


def compute_running_max(linked: Vector, values: Vector, out: Vector) -> None:
    """Compute the cumulative maximum of `values` within each run of linked nodes."""
    pairs = np.empty(len(out), complex)  # numpy orders complex numbers lexicographically
    pairs.real, pairs.imag = np.cumsum(1 - linked), values
    out[:] = np.maximum.accumulate(pairs).imag


@register_loop_form(compute_running_max, reorder_sums=False)
def _compute_running_max(linked: Vector, values: Vector, out: Vector) -> None:
    maximum = 0.0
    for i in range(len(out)):
        out[i] = maximum = max(maximum, values[i]) if linked[i] else values[i]


@vectorise_entries
def add_gathered(i: Any, arrays: Any) -> None:
    values, node_values, source, out = arrays
    out[i] = values[i] + node_values[source[i]]


@vectorise_entries
def gather_by_node(i: Any, arrays: Any) -> None:
    """Gather the value of each node's row, or 0 for `NO_ROW`."""
    row, values, out = arrays
    out[i] = where(row[i] >= 0, values[row[i]], 0.0)


def propagate_flow(
    graph: RiskSetGraph, p: Vector, q: Vector, weights: Vector, flow: Vector
) -> None:
    """Propagate the roots' `weights` along source edges with probability p and links with q."""
    flow[:] = 0.0
    flow[graph.roots] = weights
    for stage in reversed(range(len(graph.stages) - 1)):
        nodes = slice(graph.stages[stage], graph.stages[stage + 1])
        flow[nodes] = _solve_bidiagonal(_build_band(q[nodes]), flow[nodes], "T")
        if stage:
            np.add.at(flow, graph.source[nodes], flow[nodes] * p[nodes])
    flow[0] = 0.0


@register_loop_form(propagate_flow, reorder_sums=False)
def _propagate_flow(
    graph: RiskSetGraph, p: Vector, q: Vector, weights: Vector, flow: Vector
) -> None:
    fill(flow, 0.0)
    for i in range(len(weights)):
        flow[graph.roots[i]] = weights[i]
    carry, sources = 0.0, graph.source
    for back in range(1, len(flow)):
        i = np.uint64(len(flow) - back)  # type: ignore[assignment]
        flow[i] = total = flow[i] + carry
        carry = total * q[i]
        if sources[i]:
            flow[sources[i]] += total * p[i]


def merge_means(
    graph: RiskSetGraph, p: Vector, q: Vector, x: Matrix, means: Matrix, differences: Matrix
) -> None:
    """Compute each node's mean path, and the mean via its source edge minus that via its link.

    The matrices have shape (design columns, nodes).
    """
    for stage in range(len(graph.stages) - 1):
        start, stop = graph.stages[stage : stage + 2]
        band, step = _build_band(q[start:stop]), _BLOCK_ENTRIES // (stop - start) + 1
        for first in range(0, len(x), step):
            group = slice(first, min(first + step, len(x)))
            edge_mean = x[group, start:stop]
            if stage:
                edge_mean = edge_mean + means[group].take(graph.source[start:stop], axis=1)
            means[group, start:stop] = _solve_bidiagonal(band, (edge_mean * p[start:stop]).T).T
            link_mean = means[group, start - 1 : stop - 1]
            np.subtract(edge_mean, link_mean, out=differences[group, start:stop])


@inline
def _load_four_rows(matrix: Matrix, first: int, last: int) -> Any:
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return matrix[first], matrix[second], matrix[third], matrix[fourth]


@register_loop_form(merge_means, reorder_sums=False)
def _merge_means(
    graph: RiskSetGraph, p: Vector, q: Vector, x: Matrix, means: Matrix, differences: Matrix
) -> None:
    # Interleaving four columns hides the latency of the loop-carried dependency.
    sources, last = graph.source, len(x) - 1
    for first in range(0, len(x), 4):
        xa, xb, xc, xd = _load_four_rows(x, first, last)
        ma, mb, mc, md = _load_four_rows(means, first, last)
        ga, gb, gc, gd = _load_four_rows(differences, first, last)
        a = b = c = d = 0.0
        for node in range(1, len(p)):
            i = np.uint64(node)
            s, edge, link = sources[i], p[i], q[i]
            ea, eb, ec, ed = xa[i] + ma[s], xb[i] + mb[s], xc[i] + mc[s], xd[i] + md[s]
            ga[i], gb[i], gc[i], gd[i] = ea - a, eb - b, ec - c, ed - d
            a, b = link * a + edge * ea, link * b + edge * eb
            c, d = link * c + edge * ec, link * d + edge * ed
            ma[i], mb[i], mc[i], md[i] = a, b, c, d


def find_anchors(linked: Vector, anchor: RowIndices) -> None:
    """Write the last node of each node's run to `anchor`."""
    last = np.flatnonzero(np.append(linked[1:], 0) == 0)
    anchor[:] = np.repeat(last, np.diff(last, prepend=-1))


@register_loop_form(find_anchors)
def _find_anchors(linked: Vector, anchor: RowIndices) -> None:
    last = len(anchor) - 1
    for i in range(len(anchor) - 1, -1, -1):
        anchor[i] = last
        last = last if linked[i] else i - 1


@vectorise_entries
def compute_edge_vectors(i: Any, arrays: Any) -> None:
    """Compute each node's row, plus the mean at its source's anchor, minus that at its anchor."""
    anchor, source, x, mean, out = arrays
    out[i] = x[i] + mean[anchor[source[i]]] - mean[anchor[i]]


@vectorise_entries
def compute_root_vectors(i: Any, arrays: Any) -> None:
    """Compute each root's mean minus the mean at its anchor."""
    roots, anchor, mean, out = arrays
    out[i] = mean[roots[i]] - mean[anchor[roots[i]]]
