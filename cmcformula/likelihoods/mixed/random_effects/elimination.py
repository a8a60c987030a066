"""Block elimination of the random-effects system I + Λ'Z'WZΛ, one grouping factor at a time.

A *cell* is a combination of levels, one per grouping factor. All rows of a cell involve the same K
random effects, so the system is the identity plus a K x K block per cell. Cells or effects are on
the last axis of each array.

A factor with one cell per level (the only factor, or one nested in the others) is eliminated
without fill-in, and its Schur complement has the same form. With crossed factors the largest is
eliminated, and the Schur complement is factorised by LAPACK or SuperLU.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from cmcformula.numerics.linalg import Floats, Ints

_MAX_DENSE_ENTRIES = 50_000  # below this size, dense algebra is faster at any sparsity
_CHUNK_ENTRIES = 1 << 22

# `logdet` is NaN if the factorisation failed numerically. `solve_system` takes right-hand sides of
# shape (..., effects), and `compute_inverse_blocks` returns each cell's K x K block of the inverse.
type FactorisedSystem = _BlockDiagonalSystem | _NestedSystem | _CrossedSystem


class EffectLayout:
    """Maps cells to effect indices, given each factor's `levels` by cell and its column count.

    Factors are ordered finest first, cells are sorted with the last factor as primary key, and
    levels are numbered by first occurrence. `segments` has each column's effects, one per level.
    """

    def __init__(self, levels: Sequence[Ints], widths: Sequence[int]) -> None:
        self._levels, self._widths = levels, widths
        counts = np.repeat([codes.max() + 1 for codes in levels], widths)
        ends = np.append(0, np.cumsum(counts))
        self.segments = [slice(*pair) for pair in pairwise(ends)]
        self.positions = np.repeat(levels, widths, axis=0) + ends[:-1, None]
        self.size, self.counts = int(ends[-1]), counts
        self.is_first_nested = counts[0] == len(levels[0])
        self.is_single_factor = self.is_first_nested and len(levels) == 1

    def factorise_system(self, blocks: Floats) -> FactorisedSystem:
        """Factorise the identity plus the cells' `blocks`."""
        if self.is_single_factor:
            return _BlockDiagonalSystem(blocks)
        return _NestedSystem(self, blocks) if self.is_first_nested else _CrossedSystem(self, blocks)

    def sum_by_effect(self, values: Floats) -> Floats:
        """Sum `values`, of shape (..., K, cells), by effect."""
        batch = values.shape[:-2]
        if self.is_single_factor:
            return values.reshape(*batch, self.size)
        if not batch:
            return np.bincount(self.positions.ravel(), values.ravel()).astype(float)
        sums = self._sum_matrix @ values.reshape(-1, self.positions.size).T
        return sums.T.reshape(*batch, self.size)

    def gather_by_cell(self, effects: Floats) -> Floats:
        """Return each cell's effects, with shape (..., K, cells)."""
        if self.is_single_factor:
            return effects.reshape(*effects.shape[:-1], *self.positions.shape)
        return effects.take(self.positions, axis=-1)

    @cached_property
    def _sum_matrix(self) -> sparse.csr_array:
        count = self.positions.size
        return sparse.csr_array((np.ones(count), (self.positions.ravel(), np.arange(count))))

    @cached_property
    def first_factor(self) -> EffectLayout:
        return EffectLayout(self._levels[:1], self._widths[:1])

    @cached_property
    def other_factors(self) -> EffectLayout:
        return EffectLayout(self._levels[1:], self._widths[1:])

    @cached_property
    def merged_cells(self) -> tuple[Ints, Ints, EffectLayout]:
        """The start indices, lengths and layout of the cells of `other_factors`."""
        starts = find_run_starts(self._levels[1:])
        layout = EffectLayout([codes[starts] for codes in self._levels[1:]], self._widths[1:])
        return starts, np.diff(starts, append=len(self._levels[0])), layout


def find_run_starts(keys: Sequence[Ints]) -> Ints:
    """Return the indices at which any of `keys` changes value."""
    return np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))


def multiply_block_vectors(blocks: Floats, vectors: Floats) -> Floats:
    """Return the matrix-vector products for each cell."""
    if blocks.shape[1] == 1:
        return blocks[:, 0] * vectors
    return np.einsum("ijc,...jc->...ic", blocks, vectors)


def multiply_blocks(left: Floats, right: Floats) -> Floats:
    """Return the matrix product for each cell."""
    return np.einsum("ijc,jkc->ikc", left, right)


class _BlockDiagonalSystem:
    """A system whose cells share no effect, inverted by vectorised Gauss-Jordan elimination."""

    def __init__(self, blocks: Floats) -> None:
        if len(blocks) == 1:
            self.logdet, self._inverse = float(np.log1p(blocks).sum()), 1 / (1 + blocks)
            return
        work, self.logdet = blocks + np.eye(len(blocks))[:, :, None], 0.0
        for j in range(len(blocks)):
            pivot = work[j, j].copy()
            row = work[j] / pivot
            work -= work[:, j, None] * row
            work[j] = work[:, j] = row
            work[j, j] = -1 / pivot
            self.logdet += float(np.log(pivot).sum())
        self._inverse = -work

    def solve_system(self, rhs: Floats) -> Floats:
        by_cell = rhs.reshape(*rhs.shape[:-1], *self._inverse.shape[1:])
        return multiply_block_vectors(self._inverse, by_cell).reshape(rhs.shape)

    def compute_inverse_blocks(self) -> Floats:
        return self._inverse


class _NestedSystem:
    def __init__(self, layout: EffectLayout, blocks: Floats) -> None:
        self._layout, width = layout, len(layout.first_factor.segments)
        self._leading = _BlockDiagonalSystem(blocks[:width, :width])
        inverse = self._leading.compute_inverse_blocks()
        self._multiplier = multiply_blocks(inverse, blocks[:width, width:])
        schur = blocks[width:, width:] - multiply_blocks(blocks[width:, :width], self._multiplier)
        self._transposed = self._multiplier.swapaxes(0, 1)
        starts, self._counts, merged = layout.merged_cells
        self._schur = merged.factorise_system(np.add.reduceat(schur, starts, axis=-1))
        self.logdet: float = self._leading.logdet + self._schur.logdet

    def solve_system(self, rhs: Floats) -> Floats:
        first, others = self._layout.first_factor, self._layout.other_factors
        leading, trailing = rhs[..., : first.size], rhs[..., first.size :]
        update = multiply_block_vectors(self._transposed, first.gather_by_cell(leading))
        trailing = self._schur.solve_system(trailing - others.sum_by_effect(update))
        update = multiply_block_vectors(self._multiplier, others.gather_by_cell(trailing))
        leading = self._leading.solve_system(leading) - first.sum_by_effect(update)
        return np.concatenate([leading, trailing], axis=-1)

    def compute_inverse_blocks(self) -> Floats:
        trailing = np.repeat(self._schur.compute_inverse_blocks(), self._counts, axis=-1)
        coupling = -multiply_blocks(self._multiplier, trailing)
        update = multiply_blocks(coupling, self._transposed)
        return _assemble_blocks(self._leading.compute_inverse_blocks() - update, coupling, trailing)


class _CrossedSystem:
    def __init__(self, layout: EffectLayout, blocks: Floats) -> None:
        self._first, self._others = first, others = layout.first_factor, layout.other_factors
        width, entries = len(first.segments), first.positions.size * len(others.segments)
        self._is_dense = first.size * others.size <= max(_MAX_DENSE_ENTRIES, 8 * entries)
        self._leading = _BlockDiagonalSystem(self._sum_by_level(blocks[:width, :width]))
        inverse = self._leading.compute_inverse_blocks().take(first.positions[0], axis=-1)
        self._cell_multiplier = multiply_blocks(inverse, blocks[:width, width:])
        self._multiplier = self._assemble_matrix(self._cell_multiplier, first)
        border = self._assemble_matrix(blocks[:width, width:], first)
        schur = self._assemble_matrix(blocks[width:, width:], others) - border.T @ self._multiplier
        is_sparse = not self._is_dense and others.size**2 > max(_MAX_DENSE_ENTRIES, 50 * schur.nnz)
        self._schur = _SparseFactor(schur) if is_sparse else _DenseFactor(schur)
        self.logdet = self._leading.logdet + self._schur.logdet

    def _sum_by_level(self, blocks: Floats) -> Floats:
        sums = np.array([self._first.sum_by_effect(row) for row in blocks])
        return sums.reshape(*blocks.shape[:2], -1)

    def _assemble_matrix(self, blocks: Floats, rows: EffectLayout) -> sparse.csr_array:
        """Sum `blocks` into a dense or sparse matrix with the other factors' effects as columns."""
        i, j = np.broadcast_arrays(rows.positions[:, None], self._others.positions)
        shape = rows.size, self._others.size
        if not self._is_dense:
            return sparse.csr_array((blocks.ravel(), (i.ravel(), j.ravel())), shape)
        flat = (i * shape[1] + j).ravel()
        return np.bincount(flat, blocks.ravel(), shape[0] * shape[1]).reshape(shape)

    def solve_system(self, rhs: Floats) -> Floats:
        leading, trailing = np.split(np.atleast_2d(rhs), [self._first.size], axis=1)
        trailing = self._schur.solve_system(trailing.T - self._multiplier.T @ leading.T)
        leading = self._leading.solve_system(leading) - (self._multiplier @ trailing).T
        return np.concatenate([leading, trailing.T], axis=1).reshape(rhs.shape)

    def compute_inverse_blocks(self) -> Floats:
        first, others = self._first.positions, self._others.positions
        coupling = np.empty_like(self._cell_multiplier)
        trailing = np.empty((len(others), *others.shape))
        size = self._others.size
        step = max(_CHUNK_ENTRIES // (self._first.size + size), 1)
        for start in range(0, size, step):
            columns = self._schur.get_inverse_columns(start, min(start + step, size))
            j, cell = np.nonzero((others >= start) & (others < start + step))
            column = others[j, cell] - start
            trailing[:, j, cell] = columns[others[:, cell], column]
            coupling[:, j, cell] = -(self._multiplier @ columns)[first[:, cell], column]
        update = self._sum_by_level(multiply_blocks(coupling, self._cell_multiplier.swapaxes(0, 1)))
        leading = (self._leading.compute_inverse_blocks() - update).take(first[0], axis=-1)
        return _assemble_blocks(leading, coupling, trailing)


class _DenseFactor:
    """The Cholesky factorisation of the identity plus a positive semidefinite matrix."""

    def __init__(self, matrix: Floats | sparse.csr_array) -> None:
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        self._root, info = lapack.dpotrf(matrix + np.eye(len(matrix)))
        self.logdet = np.nan if info else 2 * float(np.log(self._root.diagonal()).sum())

    def solve_system(self, rhs: Floats) -> Floats:
        return lapack.dpotrs(self._root, rhs)[0]

    def get_inverse_columns(self, start: int, stop: int) -> Floats:
        return self._inverse[:, start:stop]

    @cached_property
    def _inverse(self) -> Floats:
        upper = lapack.dpotri(self._root)[0]
        return upper + np.triu(upper, 1).T


class _SparseFactor:
    """The sparse LU factorisation of the identity plus a positive semidefinite matrix."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._size = matrix.shape[0]
        system = (matrix + sparse.eye_array(self._size)).tocsc()
        try:
            lu = splu(system, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
            self.solve_system, self.logdet = lu.solve, float(np.log(lu.U.diagonal()).sum())
        except RuntimeError:  # the matrix is singular, because an optimiser step overflowed
            self.solve_system, self.logdet = np.zeros_like, np.nan

    def get_inverse_columns(self, start: int, stop: int) -> Floats:
        return self.solve_system(np.eye(self._size, stop - start, -start))


def _assemble_blocks(leading: Floats, coupling: Floats, trailing: Floats) -> Floats:
    top, bottom = (leading, coupling), (coupling.swapaxes(0, 1), trailing)
    return np.concatenate([np.concatenate(top, axis=1), np.concatenate(bottom, axis=1)])
