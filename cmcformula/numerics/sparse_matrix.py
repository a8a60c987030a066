"""A model matrix whose products and factorisations exploit sparse columns."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import lapack
lazy from scipy import sparse

from cmcformula.numerics.linalg import Bools, Floats, Ints, compute_r_factor, solve_upper

# Below this row count, searching for sparse columns or duplicate rows costs more than it saves.
MIN_TALL_ROWS = 2000
_BLOCK_ENTRIES = 1 << 16
# Sparse storage is used if at least this many columns have at most this fraction of nonzeros.
_MIN_SPARSE_COLUMNS, _MAX_SPARSE_DENSITY = 16, 1 / 8
# The maximum condition number for using the Gram matrix, which squares it; about ten digits remain.
_MAX_CONDITION = 1e3
# Duplicate rows are merged only if at most this fraction of the rows is distinct.
_MAX_DISTINCT_FRACTION = 0.8


class HybridMatrix:
    """The matrix `values`, whose mostly zero columns are also stored as a sparse array."""

    def __init__(self, values: Floats) -> None:
        self.values, (self.n, self.p) = values, values.shape
        self._sparse: Any = None
        self._dense, self._is_sparse = values, np.zeros(self.p, dtype=bool)
        if self.n < MIN_TALL_ROWS or self.p < _MIN_SPARSE_COLUMNS:
            return
        sample = values[np.random.default_rng(0).integers(self.n, size=MIN_TALL_ROWS // 4)]
        is_sparse = np.count_nonzero(sample, axis=0) <= _MAX_SPARSE_DENSITY * len(sample)
        if is_sparse.sum() >= _MIN_SPARSE_COLUMNS:
            self._is_sparse, self._dense = is_sparse, np.asfortranarray(values[:, ~is_sparse])
            self._sparse = _build_sparse_columns(values, np.flatnonzero(is_sparse))

    def take(self, rows: Bools, columns: Bools) -> Self:
        return type(self)(np.asfortranarray(self.values.T[np.ix_(columns, rows)].T))

    def matvec(self, coef: Floats) -> Floats:
        """Return X coef."""
        if self._sparse is None:
            return self.values @ coef
        return self._sparse @ coef[self._is_sparse] + self._dense @ coef[~self._is_sparse]

    def rmatvec(self, v: Floats) -> Floats:
        """Return X'v."""
        if self._sparse is None:
            return self.values.T @ v
        sums = np.empty((self.p, *v.shape[1:]))
        sums[self._is_sparse], sums[~self._is_sparse] = self._by_column @ v, self._dense.T @ v
        return sums

    @cached_property
    def _by_column(self) -> Any:
        return self._sparse.T.tocsr()

    @cached_property
    def _by_row(self) -> Floats:
        return np.ascontiguousarray(self._dense)

    def compute_gram(self, weights: Floats) -> Floats:
        """Return X'WX, for `weights` of either sign."""
        dense = _compute_gram(self._dense, weights)
        if self._sparse is None:
            return dense
        is_sparse, weighted = self._is_sparse, self._by_column.copy()
        weighted.data *= weights[weighted.indices]
        gram, cross = np.empty((self.p, self.p)), weighted @ self._by_row
        gram[np.ix_(~is_sparse, ~is_sparse)] = dense
        gram[np.ix_(is_sparse, is_sparse)] = (weighted @ self._sparse).toarray()
        gram[np.ix_(is_sparse, ~is_sparse)], gram[np.ix_(~is_sparse, is_sparse)] = cross, cross.T
        return gram

    def factorize_regression(self, weights: Floats, z: Floats) -> tuple[Floats, Floats]:
        """Return R and Q'z of the weighted regression of `z`; its solution is R^-1 Q'z."""
        if (factor := try_cholesky(gram := self.compute_gram(weights))) is not None:
            return factor, solve_upper(factor, self.rmatvec(weights * z), transposed=True)
        factor = self._compute_accurate_factor(gram, weights, z[:, None])
        return factor[: self.p, : self.p], factor[: self.p, self.p]

    def compute_factor(self, weights: Floats) -> Floats:
        """Return R of the QR decomposition of X, with rows scaled by sqrt(weights)."""
        if (factor := try_cholesky(gram := self.compute_gram(weights))) is not None:
            return factor
        return self._compute_accurate_factor(gram, weights, np.empty((self.n, 0)))

    def _compute_accurate_factor(self, gram: Floats, weights: Floats, z: Floats) -> Floats:
        """Return R of [X, z] when `gram` is too ill-conditioned for a Cholesky factorisation.

        A pivoted Cholesky factor covers a well-conditioned subset of the columns. The residuals of
        the other columns on that subset are computed from the rows, and factorised by QR.
        """
        norms = np.sqrt(gram.diagonal())
        if self.n < max(MIN_TALL_ROWS, 2 * self.p) or not (norms.any() and np.isfinite(gram).all()):
            return compute_r_factor([self.values, z], weights)
        nonzero = np.flatnonzero(norms)
        scaled = gram[np.ix_(nonzero, nonzero)] / np.outer(norms[nonzero], norms[nonzero])
        pivoted, order, rank, _ = lapack.dpstrf(scaled, tol=10 / _MAX_CONDITION**2)
        basic, others = nonzero[order[:rank] - 1], nonzero[order[rank:] - 1]
        if 4 * len(others) > self.p:
            return compute_r_factor([self.values, z], weights)
        basic_factor = np.triu(pivoted[:rank, :rank]) * norms[basic]
        residuals = np.column_stack([self.values[:, others], z])
        coef, projection = (np.zeros((count, residuals.shape[1])) for count in (self.p, rank))
        for _ in range(2):
            products = self.rmatvec(weights[:, None] * residuals)[basic]
            rotated = solve_upper(basic_factor, products, transposed=True)
            coef[basic], projection = solve_upper(basic_factor, rotated), projection + rotated
            residuals -= self.matvec(coef)
        factor = np.zeros((self.p + z.shape[1],) * 2)
        trailing = np.r_[others, self.p : len(factor)]
        factor[:rank, basic], factor[:rank, trailing] = basic_factor, projection
        factor[rank : rank + len(trailing), trailing] = compute_r_factor([residuals], weights)
        return compute_r_factor([factor])


def try_cholesky(gram: Floats) -> Floats | None:
    """Return the upper Cholesky factor of `gram`, or None if it is ill-conditioned."""
    if not gram.size:
        return gram
    norms = np.sqrt(gram.diagonal())
    factor, failed = lapack.dpotrf(gram / norms / norms[:, None])
    if failed or not lapack.dlange("F", lapack.dtrtri(factor)[0]) < _MAX_CONDITION:
        return None
    return factor * norms


def _compute_gram(x: Floats, weights: Floats) -> Floats:
    n, p = x.shape
    if n * p <= _BLOCK_ENTRIES:
        return (x.T * weights) @ x
    # Blocks stay in cache, and a symmetric product (syrk) takes half the time.
    gram, step, signed = np.zeros((p, p)), max(_BLOCK_ENTRIES // p, 256), weights.min() < 0
    scales = weights if signed else np.sqrt(weights)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        block = x[rows].T * scales[rows]
        gram += block @ (x[rows] if signed else block.T)
    return gram


def _build_sparse_columns(x: Floats, columns: Ints) -> Any:
    rows = [np.flatnonzero(x[:, j] != 0) for j in columns]
    data = np.concatenate([x[indices, j] for indices, j in zip(rows, columns, strict=True)])
    parts = data, np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    return sparse.csc_array(parts, shape=(len(x), len(columns))).tocsr()


def find_duplicate_rows(*parts: Floats) -> tuple[Ints, Ints] | None:
    """Return one row index per distinct row, and each row's group; None if few are duplicates."""
    n, rng = len(parts[0]), np.random.default_rng(0)
    columns = [column for part in parts for column in np.atleast_2d(part.T)]
    # If merging is worthwhile, a sample of this size is expected to contain a dozen equal pairs.
    sample = rng.choice(n, min(n, int(8 * np.sqrt(n))), replace=False)
    sampled = np.column_stack([part[sample] for part in parts])
    spread = np.ptp(sampled, axis=0)
    multipliers = rng.random(len(columns)) / np.where(spread > 0, spread, 1)
    if len(np.unique((sampled * multipliers).sum(axis=1))) == len(sample):
        return None
    group, keys = pd.factorize(
        sum(column * multiplier for column, multiplier in zip(columns, multipliers, strict=True))
    )
    if len(keys) > _MAX_DISTINCT_FRACTION * n:
        return None
    representatives = np.empty(len(keys), dtype=np.intp)
    representatives[group] = np.arange(n)
    if all(np.array_equal(column, column[representatives][group]) for column in columns):
        return representatives, group
    return None
