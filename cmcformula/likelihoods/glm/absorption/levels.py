"""The within transformation for a factor, at a cost independent of the number of levels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.aliasing import compute_null_basis
from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    compute_r_factor,
    find_independent_columns,
)


@dataclass(frozen=True)
class LevelRows(Observations):
    """Observations with a `level` code, which is unchanged in any subset of the rows."""

    level: Codes
    n_levels: int

    def sum_by_level(self, values: Floats) -> Floats:
        return np.bincount(self.level, values, self.n_levels)

    def compute_level_means(self, x: Floats, weights: Floats) -> Floats:
        """Return each column's weighted mean by level, or 0 for a level of zero weight."""
        totals = self.sum_by_level(weights)
        sums = np.reshape([self.sum_by_level(each * weights) for each in x.T], (-1, len(totals)))
        return (sums / np.where(totals > 0, totals, 1)).T

    def demean_columns(self, x: Floats, weights: Floats, means: Floats | None = None) -> Floats:
        means = self.compute_level_means(x, weights) if means is None else means
        centred = means.T.take(self.level, axis=1).T
        return np.subtract(x, centred, out=centred)

    def factorize(self, x: Floats, weights: Floats, last: Floats | None = None) -> WithinFactor:
        """Factorise `x` within levels. `last` is appended as a column, and is never aliased."""
        width = x.shape[1]
        extra = np.empty((len(x), 0)) if last is None else last[:, None]
        demeaned = [self.demean_columns(part, weights) for part in (x, extra)]
        factor = compute_r_factor(demeaned, weights)
        # Rounding error is relative to the column norms before demeaning.
        norms, leading = np.sqrt(np.einsum("i,ij,ij->j", weights, x, x)), factor[:, :width]
        leading[:, np.linalg.norm(leading, axis=0) <= ALIAS_TOLERANCE * norms] = 0
        is_estimable = find_independent_columns(leading, norms)
        is_full_rank = is_estimable.all()
        null = np.empty((width, 0)) if is_full_rank else compute_null_basis(is_estimable, leading)
        leading[:, ~is_estimable] = -leading[:, is_estimable] @ null[is_estimable]
        return WithinFactor(factor, is_estimable, null)


class WithinFactor(NamedTuple):
    """The factorization of columns after demeaning within levels.

    Attributes
    ----------
    factor
        Has the same Gram matrix, with numerical linear dependencies made exact.
    is_estimable
        The columns that are not aliased with the levels and earlier columns.
    null_basis
        For each aliased column, a linear combination that is constant within levels.
    """

    factor: Floats
    is_estimable: Mask
    null_basis: Floats
