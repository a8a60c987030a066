"""QR factors and rank decisions, shared so that fits, parameter counts and the search agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

type Floats = NDArray[np.float64]
type Ints = NDArray[Any]
type Bools = NDArray[np.bool_]

# The relative residual below which a column is aliased: the rank tolerance of R's glm.fit.
ALIAS_TOLERANCE = 1e-11
_BLOCK_ENTRIES = 1 << 16


def compute_r_factor(parts: Sequence[Floats], weights: Floats | None = None) -> Floats:
    """Compute R of the QR decomposition of `parts` (matrices or vectors), stacked horizontally.

    Rows are scaled by sqrt(weights). R has min(n, columns) rows and the same Gram matrix as the
    data, so it can replace them in any least-squares problem. Rows are processed in blocks, which
    stay in cache and avoid a copy of the data.
    """
    n = len(parts[0])
    matrices = [part[:, None] if part.ndim == 1 else part for part in parts]
    width = sum(matrix.shape[1] for matrix in matrices)
    factor = np.zeros((0, width))
    if width == 0:
        return factor
    step = max(_BLOCK_ENTRIES // width, 8 * width)
    for start in range(0, n, step):
        rows = slice(start, min(start + step, n))
        stacked = np.empty((len(factor) + rows.stop - start, width), order="F")
        stacked[: len(factor)] = factor
        block = stacked[len(factor) :]
        np.concatenate([matrix[rows] for matrix in matrices], axis=1, out=block)
        if weights is not None:
            block *= np.sqrt(weights[rows])[:, None]
        packed = lapack.dgeqrt(min(8, *stacked.shape), stacked, overwrite_a=True)[0]
        factor = np.triu(packed[:width])
    return factor


def compress_root(root: Floats) -> Floats:
    """Return a lower triangular root of ``root @ root.T``. A non-finite row becomes NaN."""
    if not root.size:
        return root[:, : len(root)]
    is_finite = np.isfinite(root).all(axis=1, keepdims=True)
    return np.where(is_finite, np.linalg.qr(np.where(is_finite, root, 0).T, "r").T, np.nan)


def solve_upper(factor: Floats, rhs: Floats, *, transposed: bool = False) -> Floats:
    """Return R^-1 rhs, or R^-T rhs if `transposed`; NaN if R is singular."""
    if not rhs.size:
        return rhs
    solution, singular = lapack.dtrtrs(factor, rhs, trans=int(transposed))
    return np.full_like(rhs, np.nan) if singular else solution


def find_independent_columns(factor: Floats, norms: Floats | None = None) -> NDArray[np.bool_]:
    """Return a mask of the columns not aliased with earlier ones; `factor` is X or columns of R.

    A column is aliased if its residual on the earlier columns is negligible relative to the largest
    term of that dependency, so the rank depends on neither scaling nor column order. For centred or
    orthogonalised columns, pass their original `norms`.
    """
    n, p = factor.shape
    norms = np.linalg.norm(factor, axis=0) if norms is None else norms
    scaled = factor / np.where(norms > 0, norms, 1)
    if 0 < p <= n:
        inverse, singular = lapack.dtrtri(compute_r_factor([scaled]))
        if not singular and np.abs(inverse).max() * ALIAS_TOLERANCE < 1:
            return np.ones(p, dtype=bool)
    keep = np.zeros(p, dtype=bool)
    basis, inverse = np.zeros((min(n, p), n)), np.zeros((min(n, p), min(n, p)))
    rank = 0
    for j in range(p):
        if rank == n:
            break
        residual, projection = scaled[:, j].copy(), np.zeros(rank)
        for _ in range(2):
            step = basis[:rank] @ residual
            residual -= step @ basis[:rank]
            projection += step
        relation, length = inverse[:rank, :rank] @ projection, np.linalg.norm(residual)
        if length > ALIAS_TOLERANCE * np.abs(relation).max(initial=1.0):
            keep[j] = True
            basis[rank] = residual / length
            inverse[:rank, rank], inverse[rank, rank] = -relation / length, 1 / length
            rank += 1
    return keep
