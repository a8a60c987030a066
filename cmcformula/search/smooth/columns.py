"""Storage of the recoded design, such that the cost of a product is proportional to its nonzeros.

Dense columns are stored recoded. Recoding would cause fill-in in a factor's dummies, so those are
stored unrecoded. A nearly aliased column is stored as its residual on the columns that it depends
on. `mixing` expresses both kinds as linear combinations of stored columns.
"""

from typing import Annotated, Any

import numpy as np
lazy from scipy import sparse as scipy_sparse

from cmcformula.kernels.structs import (
    ArrayType,
    IndexMatrix,
    Indices,
    Matrix,
    RowIndices,
    Struct,
    Vector,
    allocate_aligned,
    allocate_record,
    make_record_type,
)
from cmcformula.numerics.linalg import (
    Bools,
    Floats,
    Ints,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)
from cmcformula.search.preprocessing.basis import RecodedBasis

# The SIMD width in values, and the row count of a cache block.
LANES, BLOCK_ROWS = 8, 512
# A nonzero costs about five dense entries. Sparse storage gains nothing on a small design.
_MAX_DENSITY, _MIN_SPARSE_COLUMNS, _MIN_SPARSE_ROWS = 0.2, 6, 200
# Larger mixing weights would cause cancellation error in the Hessian.
_MAX_MIXING_WEIGHT = 30.0
# A column is nearly aliased if its residual is below this fraction of the relation's largest term.
_NEAR_ALIAS_TOLERANCE = 1e-4

VIEW_COUNTS = make_record_type(selected=int, dense=int, stored=int, nonzeros=int, is_whitened=bool)


class SparseColumns(Struct):
    """CSC storage: the nonzeros of column j are at indptr[j] to indptr[j + 1] - 1."""

    indptr: Indices
    row: RowIndices
    value: Vector


class ColumnStorage(Struct):
    """Stored columns are numbered with the dense ones first."""

    n_rows: int
    dense: Matrix  # a row for each column, padded to a multiple of LANES
    by_row: Matrix  # its transpose, padded likewise; empty if no column is sparse
    sparse: SparseColumns
    products: SparseColumns  # elementwise, of each pair of overlapping sparse columns, with squares
    pairs: IndexMatrix  # the storage indices of each pair
    storage_index: Indices  # the storage index of each recoded column
    mixing_row: Indices  # by recoded column: its row of `mixing`, or -1 if stored directly
    mixing: Matrix
    is_ill_conditioned: bool  # some column is nearly aliased


class ColumnView(Struct):
    """One worker's view of the columns chosen by `products.select_columns`."""

    columns: ColumnStorage
    counts: Annotated[Any, ArrayType(VIEW_COUNTS, 0)]
    active: Indices  # the stored columns that the selected ones need, dense ones first
    active_index: Indices  # by stored column: its index in `active`, or -1
    mixing: Matrix  # from the active columns to the selected ones
    unmixing: Matrix  # its transpose
    whitening: Matrix  # lower triangular, from the selected columns to X, if `is_whitened`
    square_buffers: Annotated[Any, ArrayType(np.float64, 3)]
    vector: Vector
    dense_buffer: Vector
    block: Matrix


def allocate_view(columns: ColumnStorage, max_columns: int) -> ColumnView:
    """Allocate a view with capacity for `max_columns` selected columns."""
    stored_count = len(columns.storage_index)
    capacity = (stored_count if len(columns.mixing) else max_columns) + 4
    mixing_size = capacity * bool(len(columns.mixing))
    return ColumnView(
        columns,
        allocate_record(VIEW_COUNTS),
        np.zeros(capacity, np.int64),
        np.full(stored_count, -1),
        np.empty((mixing_size, mixing_size)),
        np.empty((mixing_size, mixing_size)),
        np.empty((mixing_size, mixing_size) if columns.is_ill_conditioned else (0, 0)),
        np.empty((2, capacity, capacity)),
        np.empty(capacity),
        allocate_aligned(columns.by_row.shape[1]),
        allocate_aligned(3, BLOCK_ROWS),
    )


def store_columns(basis: RecodedBasis, x: Floats) -> ColumnStorage:
    """Store the columns of `basis`, evaluated on the rows of `x`, which has no intercept."""
    n, p = len(x), len(basis.source)
    is_sparse, nearly_aliased = _find_sparse_columns(basis, x), _find_nearly_aliased(basis, n)
    for column, others in nearly_aliased.items():
        is_sparse &= ~np.isin(basis.unit, basis.unit[[column, *others]])
    mixing = basis.build_mixing_matrix(is_sparse)
    while (has_large_weight := np.abs(mixing).max(axis=1, initial=0) > _MAX_MIXING_WEIGHT).any():
        is_sparse &= ~np.isin(basis.unit, basis.unit[is_sparse][has_large_weight])
        mixing = basis.build_mixing_matrix(is_sparse)
    order = np.argsort(is_sparse, kind="stable")
    dense = allocate_aligned(p - len(mixing), _round_up_to_lanes(n) + LANES * (n % BLOCK_ROWS == 0))
    dense[:, n:] = 0
    basis.recode_rows(x, ~is_sparse, dense[:, :n])
    storage_index = np.argsort(order)
    relations = _store_residuals(basis.factor, nearly_aliased, storage_index, dense)
    by_row = allocate_aligned(n * bool(len(mixing)), _round_up_to_lanes(len(dense)))
    if len(mixing):
        by_row[:, : len(dense)], by_row[:, len(dense) :] = dense[:, :n].T, 0
    sparse = _build_sparse(basis, x, is_sparse)
    products, pairs = _build_pair_products(sparse, n)

    residualised, mixing = storage_index[list(nearly_aliased)], mixing[:, order]
    residual_weights, mixing[:, residualised] = mixing[:, residualised], 0.0
    mixing = np.ascontiguousarray(np.vstack([mixing + residual_weights @ relations, relations]))
    mixing_row = np.full(p, -1)
    mixing_row[[*order[len(dense) :], *nearly_aliased]] = np.arange(len(mixing))
    pairs += len(dense)
    return ColumnStorage(
        n, dense, by_row, sparse, products, pairs, storage_index, mixing_row, mixing,
        is_ill_conditioned=len(residualised) > 0,
    )  # fmt: skip


def _find_nearly_aliased(basis: RecodedBasis, n: int) -> dict[int, Ints]:
    """Map each nearly aliased column to the earlier columns that it depends on."""
    if basis.max_vif < _NEAR_ALIAS_TOLERANCE**-2 or len(basis.source) >= n:
        return {}
    basic = np.flatnonzero(find_independent_columns(basis.factor.T, basis.norm))
    triangle, dependencies = compute_r_factor([basis.factor[basic].T]) / np.sqrt(n), {}
    for j in range(1, len(basic)):
        # The regression coefficients on the earlier columns, divided by the residual norm.
        relation = np.abs(solve_upper(triangle[:j, :j], triangle[:j, j]) / triangle[j, j])
        if relation.max() * _NEAR_ALIAS_TOLERANCE > 1:
            others = np.flatnonzero(relation > 1)
            dependencies[int(basic[j])] = basic[others]
            # Without residualising, this column would inflate every later relation.
            _residualise_column(triangle.T, j, others)
    return dependencies


def _residualise_column(columns: Floats, j: int, others: Ints) -> tuple[Floats, float]:
    """Replace column j by its residual on `others`, rescaled to its original norm.

    Return the regression weights, and the ratio of the residual norm to the original norm.
    """
    weights, length = np.linalg.lstsq(columns[others].T, columns[j])[0], np.linalg.norm(columns[j])
    columns[j] -= weights @ columns[others]
    residual_fraction = float(np.linalg.norm(columns[j]) / length)
    columns[j] /= residual_fraction
    return weights, residual_fraction


def _store_residuals(
    factor: Floats, nearly_aliased: dict[int, Ints], storage_index: Ints, dense: Floats
) -> Floats:
    """Store the nearly aliased columns' residuals; return the mixing rows that restore them."""
    factor, relations = factor.copy(), np.zeros((len(nearly_aliased), len(storage_index)))
    for relation, (j, others) in zip(relations, nearly_aliased.items(), strict=True):
        weights, residual_fraction = _residualise_column(factor, j, others)
        residual = dense[storage_index[j]] - weights @ dense[storage_index[others]]
        dense[storage_index[j]] = residual / residual_fraction
        relation[storage_index[others]], relation[storage_index[j]] = weights, residual_fraction
    return relations


def _round_up_to_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


def _find_sparse_columns(basis: RecodedBasis, x: Floats) -> Bools:
    n, n_leading = len(x), basis.n_leading
    is_sparse = np.zeros(len(basis.source), dtype=bool)
    if len(is_sparse) < n and n >= _MIN_SPARSE_ROWS:
        units = basis.unit[n_leading:]
        nonzeros = np.count_nonzero(x, axis=0)[basis.source[n_leading:] - n_leading]
        is_sparse[n_leading:] = (np.bincount(units, nonzeros - _MAX_DENSITY * n) <= 0)[units]
    return is_sparse & (is_sparse.sum() >= _MIN_SPARSE_COLUMNS)


def _build_sparse(basis: RecodedBasis, x: Floats, is_sparse: Bools) -> SparseColumns:
    """Return the `is_sparse` columns of `x`, scaled but neither centred nor orthogonalised."""
    indices = np.flatnonzero(is_sparse).tolist()
    columns = [x[:, basis.source[j] - basis.n_leading] * basis.scales[j] for j in indices]
    rows, values = [np.flatnonzero(c) for c in columns], [c[c != 0] for c in columns]
    indptr, row = np.cumsum([0, *map(len, rows)]), np.concatenate([[], *rows]).astype(np.uint32)
    return SparseColumns(indptr, row, np.concatenate([[], *values]))


def _build_pair_products(sparse: SparseColumns, n: int) -> tuple[SparseColumns, Any]:
    count = len(sparse.indptr) - 1
    if not count:
        return sparse, np.empty((0, 2), np.int64)
    by_row = scipy_sparse.csc_array((sparse.value, sparse.row, sparse.indptr), (n, count)).tocsr()
    # Each nonzero is paired with itself and the earlier ones of its row.
    rows = np.repeat(np.arange(n), np.diff(by_row.indptr))
    pair_counts = np.arange(len(rows)) - by_row.indptr[rows] + 1
    left_index = np.repeat(np.arange(len(rows)), pair_counts)
    pair_start = np.repeat(np.cumsum(pair_counts) - pair_counts, pair_counts)
    right_index = left_index - (np.arange(len(left_index)) - pair_start)
    keys = by_row.indices[left_index].astype(np.int64) * count + by_row.indices[right_index]
    order = np.argsort(keys, kind="stable")
    pairs, indptr = np.unique(keys[order], return_index=True)
    values = (by_row.data[left_index] * by_row.data[right_index])[order]
    row = rows[left_index][order].astype(np.uint32)
    products = SparseColumns(np.append(indptr, len(keys)), row, values)
    return products, np.column_stack(divmod(pairs, count))
