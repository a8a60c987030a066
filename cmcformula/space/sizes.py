"""Model sizes (ranks), computed as sums of unit widths where possible.

A column that is linearly dependent on its unit and the units that it requires (an empty cell of an
interaction) is aliased in every admissible model, so it only reduces the unit's width. The other
dependencies group units into *dependent sets*. A model's size is the sum of its units' widths minus
its rank deficiency in each dependent set.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
from scipy.linalg import lapack, solve_triangular

from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    compute_r_factor,
    find_independent_columns,
)
from cmcformula.space.logic import Assignment, find_components
from cmcformula.space.units import ModelSpace


class ModelSizes:
    """The ranks of the models of `space` on one data set.

    `factor` has the same Gram matrix as the weighted design, with any intercept first. `rank` is
    the full model's rank with its intercept, and `full_size` its size.
    """

    def __init__(self, space: ModelSpace, factor: Floats, nobs: int) -> None:
        self._space, self._factor, self._nobs = space, factor, nobs
        self._n_leading = int(space.intercept)
        self.rank = int(find_independent_columns(factor).sum())
        self.full_size = self.rank - self._n_leading

    def _to_factor_indices(self, columns: Sequence[int]) -> list[int]:
        return [*range(self._n_leading), *(column + self._n_leading for column in columns)]

    def _find_independent(self, columns: Sequence[int]) -> np.ndarray:
        indices = self._to_factor_indices(columns)
        return find_independent_columns(self._factor[:, indices])[self._n_leading :]

    @cached_property
    def _columns(self) -> list[Sequence[int]]:
        """Each unit's columns, excluding those aliased in every admissible model."""
        columns: list[Sequence[int]] = list(self._space.columns)
        if self.rank == self._factor.shape[1]:
            return columns
        centred_norms = np.linalg.norm(self._factor[self._n_leading :, self._n_leading :], axis=0)
        norms = np.linalg.norm(self._factor, axis=0)[self._n_leading :]
        is_constant = centred_norms <= ALIAS_TOLERANCE * norms
        is_very_wide = len(is_constant) > 2 * self._nobs
        state = Assignment(self._space.rules.clauses)
        for unit, block in enumerate(columns):
            if len(block) == 1 and (is_constant[block[0]] or is_very_wide):
                columns[unit] = () if is_constant[block[0]] else block
                continue
            required = [lit - 1 for lit in state.probe_literal(unit + 1) if lit > 0]
            earlier = [column for other in required if other != unit for column in columns[other]]
            if len(earlier) + len(block) > 1:
                independent = self._find_independent([*earlier, *block])[len(earlier) :]
                columns[unit] = list(compress(block, independent))
        return columns

    @cached_property
    def widths(self) -> list[int]:
        """Each unit's contribution to a model's size, ignoring `dependent_sets`."""
        return [len(columns) for columns in self._columns]

    @cached_property
    def is_wide(self) -> bool:
        """Whether the columns outnumber the rows, so that all units form one dependent set."""
        return sum(self.widths) + self._n_leading > self._nobs

    @cached_property
    def dependent_sets(self) -> list[tuple[int, ...]]:
        """Disjoint sets of units (as literals) that contain all remaining linear dependencies."""
        if sum(self.widths) == self.full_size:
            return []
        columns = np.array([column for block in self._columns for column in block], dtype=int)
        literals = np.repeat(np.arange(1, len(self.widths) + 1), self.widths)
        basic = self._find_independent(columns.tolist())
        order = np.concatenate([columns[basic], columns[~basic]]) + self._n_leading
        scaled = self._factor[:, [*range(self._n_leading), *order]]
        r_factor = compute_r_factor([scaled / np.linalg.norm(scaled, axis=0)])
        rank = self._n_leading + int(basic.sum())
        relations = np.abs(solve_triangular(r_factor[:rank, :rank], r_factor[:rank, rank:]))
        # Rounding error may enlarge a set, which affects only the runtime.
        involved = relations > ALIAS_TOLERANCE / 100 * relations.max(axis=0, initial=1.0)
        circuits = [
            (int(aliased), *literals[basic][mask].tolist())
            for aliased, mask in zip(literals[~basic], involved[self._n_leading :].T, strict=True)
        ]
        return [tuple(sorted(set().union(*component))) for component in find_components(circuits)]

    def compute_size(self, units: Iterable[int]) -> int:
        """Return the rank of an admissible model's zero-based `units`, excluding the intercept."""
        columns = [column for unit in units for column in self._columns[unit]]
        vectors = self._unit_vectors[self._to_factor_indices(columns)]
        # For a Gram matrix of unit vectors, determinant <= e * smallest eigenvalue.
        if vectors.size and lapack.dgetrf(vectors @ vectors.T)[0].diagonal().prod() ** 2 > 1e-16:
            return len(columns)
        return self.compute_rank(columns)

    def compute_rank(self, columns: Sequence[int]) -> int:
        """Return the rank of `columns` and the intercept, minus the intercept's rank."""
        return int(self._find_independent(columns).sum())

    @cached_property
    def _unit_vectors(self) -> Floats:
        norms = np.linalg.norm(self._factor, axis=0)
        return np.ascontiguousarray((self._factor / np.where(norms > 0, norms, 1)).T)

    def compute_rank_deficiency(self, units: Sequence[int]) -> int:
        """Return the sum of the widths of `units` minus their size."""
        return sum(self.widths[unit] for unit in units) - self.compute_size(units)

    def is_within_size(self, max_size: int | None, units: Sequence[int]) -> bool:
        """Return whether the size of `units` is at most `max_size`."""
        if max_size is None or sum(self.widths[unit] for unit in units) <= max_size:
            return True
        return sum(self.widths) > self.full_size and self.compute_size(units) <= max_size
