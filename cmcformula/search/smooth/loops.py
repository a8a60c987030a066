"""The row loops used by `products`, each in a numpy form and a loop form for numba."""

from typing import Any

import numpy as np
lazy from scipy import sparse as scipy_sparse

from cmcformula.kernels.decorators import inline, register_loop_form
from cmcformula.kernels.dense import add_rows, dot, fill
from cmcformula.kernels.structs import Indices, Matrix, Vector
from cmcformula.search.smooth.columns import (
    BLOCK_ROWS,
    LANES,
    ColumnStorage,
    ColumnView,
    SparseColumns,
)

# The numpy forms process this many rows at a time, to avoid copying a tall design.
_NUMPY_BLOCK = 16384


def _iterate_blocks(dense: Matrix, active: Indices, n: int) -> Any:
    for start in range(0, n, _NUMPY_BLOCK):
        rows = slice(start, min(start + _NUMPY_BLOCK, n))
        yield rows, dense[active, rows]


def _to_csr(sparse: SparseColumns, n: int) -> Any:
    shape = len(sparse.indptr) - 1, n
    return scipy_sparse.csr_array((sparse.value, sparse.row, sparse.indptr), shape)


def _split_active_columns(view: ColumnView) -> tuple[Indices, Indices, slice]:
    """Return the active columns' dense indices, sparse indices, and sparse slice of `active`."""
    dense, count = view.counts["dense"], view.counts["stored"]
    sparse = view.active[dense:count] - len(view.columns.dense)
    return view.active[:dense], sparse, slice(dense, count)


def gather_values(source: Vector, indices: Indices, out: Vector) -> None:
    out[:] = source[indices[: len(out)]]


@register_loop_form(gather_values)
def _gather_values(source: Vector, indices: Indices, out: Vector) -> None:
    for i in range(len(out)):
        out[i] = source[np.uint64(indices[i])]


def mirror_triangle(square: Matrix, k: int) -> None:
    """Copy the lower triangle to the upper."""
    square[:k, :k] = np.tril(square[:k, :k]) + np.tril(square[:k, :k], -1).T


@register_loop_form(mirror_triangle)
def _mirror_triangle(square: Matrix, k: int) -> None:
    for a in range(k):
        for c in range(a):
            square[c, a] = square[a, c]


def find_active(columns: ColumnStorage, selected: Indices, view: ColumnView) -> None:
    """Write to `view.active` the stored columns that the `selected` columns are combinations of."""
    mixing_rows, dense = columns.mixing_row[selected], len(columns.dense)
    is_needed = columns.mixing[mixing_rows[mixing_rows >= 0]].any(axis=0)
    is_needed[columns.storage_index[selected]] = True
    view.counts["dense"], view.counts["stored"] = is_needed[:dense].sum(), is_needed.sum()
    view.active[: is_needed.sum()] = np.flatnonzero(is_needed)
    view.active_index[:] = np.where(is_needed, is_needed.cumsum() - 1, -1)


@register_loop_form(find_active)
def _find_active(columns: ColumnStorage, selected: Indices, view: ColumnView) -> None:
    index, dense, count = view.active_index, len(columns.dense), 0
    view.counts["dense"] = 0
    fill(index, 0)
    for column in selected:
        index[columns.storage_index[column]] = 1
        if columns.mixing_row[column] >= 0:
            weights = columns.mixing[columns.mixing_row[column]]
            for c in range(len(index)):
                index[c] |= weights[c] != 0
    for c in range(len(index)):
        view.active[count], index[c] = c, count if index[c] else -1
        count += index[c] >= 0
        if c < dense:
            view.counts["dense"] = count
    view.counts["stored"] = count


def add_dense(dense: Matrix, active: Indices, weights: Vector, out: Vector) -> None:
    for rows, block in _iterate_blocks(dense, active[: len(weights)], len(out)):
        out[rows] += weights @ block


@register_loop_form(add_dense)
def _add_dense(dense: Matrix, active: Indices, weights: Vector, out: Vector) -> None:
    for start in range(0, len(out), 4 * BLOCK_ROWS):
        add_rows(dense, active, weights, start, out[start : start + 4 * BLOCK_ROWS])


def compute_dense_sums(dense: Matrix, active: Indices, slopes: Vector, out: Vector) -> None:
    blocks = _iterate_blocks(dense, active[: len(out)], len(slopes))
    out[:] = sum(block @ slopes[rows] for rows, block in blocks)


@register_loop_form(compute_dense_sums)
def _compute_dense_sums(dense: Matrix, active: Indices, slopes: Vector, out: Vector) -> None:
    fill(out, 0.0)
    for start in range(0, len(slopes), 4 * BLOCK_ROWS):
        for a in range(len(out)):
            out[a] += dot(slopes[start : start + 4 * BLOCK_ROWS], dense[active[a], start:])


def add_dense_gram(
    dense: Matrix, active: Indices, h: Vector, workspace: Matrix, out: Matrix
) -> None:
    """Add X' diag(h) X to the lower triangle of `out`, which needs two extra rows and columns."""
    for rows, block in _iterate_blocks(dense, active, len(h)):
        out[: len(active), : len(active)] += (block * h[rows]) @ block.T


@register_loop_form(add_dense_gram)
def _add_dense_gram(
    dense: Matrix, active: Indices, h: Vector, workspace: Matrix, out: Matrix
) -> None:
    # Tiles of 3 x 3 sums stay in registers. Zero padding avoids remainder loops.
    k, u, v, w = len(active), workspace[0], workspace[1], workspace[2]
    for start in range(0, len(h), BLOCK_ROWS):
        weights = h[start : start + BLOCK_ROWS]
        n = (len(weights) + LANES - 1) // LANES * LANES
        for j in range(0, k, 3):
            for r in range(3):
                source, weighted = dense[active[min(j + r, k - 1)], start:], workspace[r]
                for i in range(len(weights)):
                    weighted[i] = source[i] * weights[i]
                fill(weighted[len(weights) : n], 0.0)
            for m in range(0, j + 1, 3):
                a = dense[active[m], start:]
                b = dense[active[min(m + 1, k - 1)], start:]
                c = dense[active[min(m + 2, k - 1)], start:]
                ua = ub = uc = va = vb = vc = wa = wb = wc = 0.0
                for i in range(n):
                    ua, ub, uc = ua + u[i] * a[i], ub + u[i] * b[i], uc + u[i] * c[i]
                    va, vb, vc = va + v[i] * a[i], vb + v[i] * b[i], vc + v[i] * c[i]
                    wa, wb, wc = wa + w[i] * a[i], wb + w[i] * b[i], wc + w[i] * c[i]
                _add_triple(out[j], m, ua, ub, uc)
                _add_triple(out[j + 1], m, va, vb, vc)
                _add_triple(out[j + 2], m, wa, wb, wc)


@inline
def _add_triple(row: Vector, offset: int, a: float, b: float, c: float) -> None:
    row[offset], row[offset + 1] = row[offset] + a, row[offset + 1] + b
    row[offset + 2] = row[offset + 2] + c


def add_dense_quadratic(
    dense: Matrix, active: Indices, cov: Matrix, workspace: Matrix, out: Vector
) -> None:
    for rows, block in _iterate_blocks(dense, active, len(out)):
        out[rows] += np.einsum("ji,ji->i", cov[: len(active), : len(active)] @ block, block)


@register_loop_form(add_dense_quadratic)
def _add_dense_quadratic(
    dense: Matrix, active: Indices, cov: Matrix, workspace: Matrix, out: Vector
) -> None:
    # Tiles of 4 x 4 weights stay in registers; those below the diagonal count twice.
    k = len(active)
    for j in range(k + 3):
        for m in range(min(j // 4 * 4 + 4, k + 3)):
            workspace[j, m] = cov[j, m] * (1 + (m // 4 < j // 4)) if max(j, m) < k else 0.0
    for start in range(0, len(out), BLOCK_ROWS):
        part = out[start : start + BLOCK_ROWS]
        for j in range(0, k, 4):
            s, t, u, v = _load_four_columns(dense, active, j, start)
            for m in range(0, j + 1, 4):
                a, b, c, d = _load_four_columns(dense, active, m, start)
                by_s = _load_four_values(workspace[j], m)
                by_t = _load_four_values(workspace[j + 1], m)
                by_u = _load_four_values(workspace[j + 2], m)
                by_v = _load_four_values(workspace[j + 3], m)
                for i in range(len(part)):
                    x = a[i], b[i], c[i], d[i]
                    inner = _dot4(by_s, x), _dot4(by_t, x), _dot4(by_u, x), _dot4(by_v, x)
                    part[i] += _dot4(inner, (s[i], t[i], u[i], v[i]))


@inline
def _load_four_columns(dense: Matrix, active: Indices, offset: int, start: int) -> Any:
    last = len(active) - 1
    return (
        dense[active[offset], start:], dense[active[min(offset + 1, last)], start:],
        dense[active[min(offset + 2, last)], start:], dense[active[min(offset + 3, last)], start:],
    )  # fmt: skip


@inline
def _load_four_values(row: Vector, offset: int) -> Any:
    part = row[offset:]
    return part[0], part[1], part[2], part[3]


@inline
def _dot4(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@inline
def _get_nonzeros(sparse: SparseColumns, j: int) -> Any:
    start, stop = sparse.indptr[j], sparse.indptr[j + 1]
    return sparse.row[start:stop], sparse.value[start:stop]


@inline
def _scatter_column(sparse: SparseColumns, j: int, weight: float, out: Vector) -> None:
    rows, values = _get_nonzeros(sparse, j)
    for i in range(len(rows)):
        out[rows[i]] += weight * values[i]


@inline
def _dot_sparse_column(sparse: SparseColumns, j: int, weights: Vector) -> float:
    # Two accumulators hide the addition latency; vector gathers would be slower.
    (rows, values), even, odd = _get_nonzeros(sparse, j), 0.0, 0.0
    for i in range(len(rows)):
        even, odd = odd, even + values[i] * weights[rows[i]]
    return even + odd


def add_sparse(view: ColumnView, weights: Vector, out: Vector) -> None:
    _, sparse, sparse_slice = _split_active_columns(view)
    all_weights = np.zeros(len(view.columns.sparse.indptr) - 1)
    all_weights[sparse] = weights[sparse_slice]
    out += all_weights @ _to_csr(view.columns.sparse, len(out))


@register_loop_form(add_sparse, reorder_sums=False)
def _add_sparse(view: ColumnView, weights: Vector, out: Vector) -> None:
    columns = view.columns
    for a in range(view.counts["dense"], view.counts["stored"]):
        _scatter_column(columns.sparse, view.active[a] - len(columns.dense), weights[a], out)


def compute_sparse_sums(view: ColumnView, slopes: Vector, out: Vector) -> None:
    _, sparse, sparse_slice = _split_active_columns(view)
    out[sparse_slice] = (_to_csr(view.columns.sparse, len(slopes)) @ slopes)[sparse]


@register_loop_form(compute_sparse_sums, reorder_sums=False)
def _compute_sparse_sums(view: ColumnView, slopes: Vector, out: Vector) -> None:
    columns = view.columns
    for a in range(view.counts["dense"], view.counts["stored"]):
        out[a] = _dot_sparse_column(columns.sparse, view.active[a] - len(columns.dense), slopes)


def compute_sparse_gram(view: ColumnView, h: Vector, out: Matrix) -> None:
    """Write the sparse columns' rows of the lower triangle of X' diag(`h`) X to `out`."""
    columns, (dense, sparse, sparse_slice) = view.columns, _split_active_columns(view)
    weighted = _to_csr(columns.sparse, len(h))
    weighted.data = weighted.data * h[columns.sparse.row]
    out[sparse_slice] = 0
    out[sparse_slice, : len(dense)] = (weighted @ columns.by_row)[np.ix_(sparse, dense)]
    left, right = view.active_index[columns.pairs].T
    is_active = (left >= 0) & (right >= 0)
    out[left[is_active], right[is_active]] = (_to_csr(columns.products, len(h)) @ h)[is_active]


@register_loop_form(compute_sparse_gram, reorder_sums=False)
def _compute_sparse_gram(view: ColumnView, h: Vector, out: Matrix) -> None:
    columns, dense, sums = view.columns, view.counts["dense"], view.dense_buffer
    for a in range(dense, view.counts["stored"]):
        rows, values = _get_nonzeros(columns.sparse, view.active[a] - len(columns.dense))
        for offset in range(0, len(sums), LANES):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0.0
            for i in range(len(rows)):
                w, x = values[i] * h[rows[i]], columns.by_row[rows[i], offset : offset + LANES]
                s0, s1, s2, s3 = s0 + w * x[0], s1 + w * x[1], s2 + w * x[2], s3 + w * x[3]
                s4, s5, s6, s7 = s4 + w * x[4], s5 + w * x[5], s6 + w * x[6], s7 + w * x[7]
            part = sums[offset:]
            part[0], part[1], part[2], part[3] = s0, s1, s2, s3
            part[4], part[5], part[6], part[7] = s4, s5, s6, s7
        fill(out[a], 0.0)
        gather_values(sums, view.active, out[a, :dense])
    for pair in range(len(columns.pairs)):
        left = view.active_index[columns.pairs[pair, 0]]
        right = view.active_index[columns.pairs[pair, 1]]
        if left >= 0 and right >= 0:
            out[left, right] = _dot_sparse_column(columns.products, pair, h)


def add_sparse_quadratic(view: ColumnView, cov: Matrix, out: Vector) -> None:
    """Add to `out`, for each row x, the terms of x' `cov` x that involve a sparse column."""
    columns, (dense, sparse, sparse_slice) = view.columns, _split_active_columns(view)
    cross_terms = np.zeros((len(columns.sparse.indptr) - 1, columns.by_row.shape[1]))
    cross_terms[np.ix_(sparse, dense)] = cov[sparse_slice, : len(dense)]
    row_terms = _to_csr(columns.sparse, len(out)).T @ cross_terms
    out += 2 * np.einsum("ij,ij->i", row_terms, columns.by_row)
    left, right = view.active_index[columns.pairs].T
    weights = np.where((left >= 0) & (right >= 0), cov[left, right] * (1 + (left != right)), 0)
    out += weights @ _to_csr(columns.products, len(out))


@register_loop_form(add_sparse_quadratic)
def _add_sparse_quadratic(view: ColumnView, cov: Matrix, out: Vector) -> None:
    columns, dense, cross_terms = view.columns, view.counts["dense"], view.dense_buffer
    fill(cross_terms, 0.0)
    for a in range(dense, view.counts["stored"]):
        rows, values = _get_nonzeros(columns.sparse, view.active[a] - len(columns.dense))
        for c in range(dense):
            cross_terms[view.active[c]] = 2 * cov[a, c]
        for offset in range(0, len(cross_terms), LANES):
            low = _load_four_values(cross_terms, offset)
            high = _load_four_values(cross_terms, offset + 4)
            for i in range(len(rows)):
                x = columns.by_row[rows[i], offset : offset + LANES]
                x_low, x_high = _load_four_values(x, 0), _load_four_values(x, 4)
                out[rows[i]] += values[i] * (_dot4(low, x_low) + _dot4(high, x_high))
    for pair in range(len(columns.pairs)):
        left = view.active_index[columns.pairs[pair, 0]]
        right = view.active_index[columns.pairs[pair, 1]]
        if left >= 0 and right >= 0:
            _scatter_column(columns.products, pair, cov[left, right] * (1 + (left != right)), out)
