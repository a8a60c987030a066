"""Products with the selected columns X, for likelihood kernels. Each returns its work units."""

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import (
    copy,
    fill,
    multiply_matvec,
    multiply_sparse,
    orthonormalise_rows,
    transpose,
)
from cmcformula.kernels.structs import Indices, Matrix, Vector
from cmcformula.search.smooth import loops
from cmcformula.search.smooth.columns import ColumnView


@kernel
def select_columns(view: ColumnView, selected: Indices) -> None:
    """Set X to the `selected` recoded columns, in that order."""
    columns, counts, active = view.columns, view.counts, view.active
    counts["selected"] = counts["dense"] = counts["stored"] = len(selected)
    if len(columns.mixing) == 0:
        copy(selected, active[: len(selected)])
        return
    loops.find_active(columns, selected, view)
    dense, count, counts["nonzeros"] = len(columns.dense), counts["stored"], 0
    for column in active[counts["dense"] : count]:
        j = column - dense
        counts["nonzeros"] += columns.sparse.indptr[j + 1] - columns.sparse.indptr[j]
    for a in range(len(selected)):
        mixing_row, row = columns.mixing_row[selected[a]], view.mixing[a, :count]
        if mixing_row < 0:
            fill(row, 0.0)
            row[view.active_index[columns.storage_index[selected[a]]]] = 1.0
        else:
            loops.gather_values(columns.mixing[mixing_row], active, row)
    if counts["is_whitened"]:
        orthonormalise_rows(view.mixing, len(selected), count, view.whitening)
    transpose(view.mixing, len(selected), count, view.unmixing)


@kernel
def _estimate_pass_work(view: ColumnView) -> float:
    return 0.12 * view.columns.n_rows * (2 + view.counts["dense"]) + view.counts["nonzeros"]


@kernel
def _estimate_gram_work(view: ColumnView) -> float:
    dense, stored = view.counts["dense"], view.counts["stored"]
    nonzeros = view.counts["nonzeros"]
    products = 0.02 * view.columns.n_rows * dense * dense + 0.3 * nonzeros * (10 + 0.3 * dense)
    return _estimate_pass_work(view) + products + (4 * stored * stored if nonzeros else 0)


@kernel
def add_predictor(view: ColumnView, coef: Vector, out: Vector) -> float:
    """Add X @ `coef` to `out`, and return the work units."""
    columns, dense, count = view.columns, view.counts["dense"], view.counts["stored"]
    weights = view.vector[:count]
    if len(columns.mixing):
        multiply_matvec(view.unmixing, coef[: view.counts["selected"]], weights)
    else:
        copy(coef[:count], weights)
    if count > dense:
        loops.add_sparse(view, weights, out)
    loops.add_dense(columns.dense, view.active, weights[:dense], out)
    return _estimate_pass_work(view)


@kernel
def multiply_transpose(view: ColumnView, slopes: Vector, out: Vector) -> float:
    """Write X' @ `slopes` to `out`, and return the work units."""
    columns, dense, count = view.columns, view.counts["dense"], view.counts["stored"]
    sums, out = view.vector[:count], out[: view.counts["selected"]]
    loops.compute_dense_sums(columns.dense, view.active, slopes, sums[:dense])
    if count > dense:
        loops.compute_sparse_sums(view, slopes, sums)
    if len(columns.mixing):
        multiply_matvec(view.mixing, sums, out)
    else:
        copy(sums, out)
    return _estimate_pass_work(view)


@kernel
def compute_gram(view: ColumnView, weights: Vector, out: Matrix) -> float:
    """Write both triangles of X' diag(`weights`) X to `out`. `weights` may have either sign."""
    columns, dense, count = view.columns, view.counts["dense"], view.counts["stored"]
    k, square, buffer = view.counts["selected"], view.square_buffers[0], view.square_buffers[1]
    for j in range(count + 3):
        fill(square[j, : count + 3], 0.0)
    loops.add_dense_gram(columns.dense, view.active[:dense], weights, view.block, square)
    if count > dense:
        loops.compute_sparse_gram(view, weights, square)
    loops.mirror_triangle(square, count)
    if len(columns.mixing):
        _apply_congruence(view.mixing, k, count, square, buffer, out)
    else:
        for j in range(k):
            copy(square[j, :k], out[j, :k])
    return _estimate_gram_work(view)


@kernel
def add_quadratic(view: ColumnView, cov: Matrix, out: Vector) -> float:
    """Add x' `cov` x to `out` for each row x of X. `cov` must be symmetric."""
    columns, dense, count = view.columns, view.counts["dense"], view.counts["stored"]
    k, square, buffer = view.counts["selected"], view.square_buffers[0], view.square_buffers[1]
    for j in range(k):
        copy(cov[j, :k], square[j, :k])
    if len(columns.mixing):
        _apply_congruence(view.unmixing, count, k, square, buffer, square)
    if count > dense:
        loops.add_sparse_quadratic(view, square, out)
    loops.add_dense_quadratic(columns.dense, view.active[:dense], square, buffer, out)
    return _estimate_gram_work(view)


@kernel
def _apply_congruence(
    mixing: Matrix, k: int, count: int, square: Matrix, workspace: Matrix, out: Matrix
) -> None:
    """Write mixing @ square @ mixing' to `out`, for `k` rows of `mixing`. Overwrites `square`."""
    multiply_sparse(mixing, k, count, square, count, workspace)
    transpose(workspace, k, count, square)
    multiply_sparse(mixing, k, count, square, k, workspace)
    for j in range(k):
        copy(workspace[j, :k], out[j, :k])
