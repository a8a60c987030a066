"""The residual sums of squares of many models, as low-rank updates of one model's.

A rival's projection is the chosen model's, minus that on the directions that it drops, plus that
on the directions that it adds. Columns may be linearly dependent.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cmcformula.numerics.linalg import ALIAS_TOLERANCE, Bools, Floats, Ints

# The relative residual below which an updated direction is rounding error.
_UPDATE_TOLERANCE = 1e-8
_BATCH_ELEMENTS = 1 << 20


def normalize_columns(matrix: Floats) -> tuple[Floats, Floats]:
    """Return `matrix` with columns of norm 1 or 0, and the divisors."""
    norms = np.linalg.norm(matrix, axis=0)
    norms = np.where(norms > 0, norms, 1)
    return matrix / norms, norms


def compute_pseudoinverse(matrix: Floats) -> Floats:
    """Compute a generalized inverse whose rank does not depend on the scales of the columns."""
    scaled, norms = normalize_columns(matrix)
    return np.linalg.pinv(scaled, rtol=ALIAS_TOLERANCE / 100) / norms[:, None]


@dataclass(frozen=True)
class ProjectionUpdates:
    """The coordinates of some target vectors in each model's dropped and added directions.

    Model i has the rows of `coordinates` from ``starts[i]``, with `signs` of 1 if dropped and -1 if
    added. `residuals` are the targets' residuals in the chosen model.
    """

    coordinates: Floats
    signs: Floats
    starts: Ints
    residuals: Floats

    @classmethod
    def from_models(cls, factor: Floats, targets: Floats, chosen: Bools, models: Bools) -> Self:
        """Project the columns of `targets`. `chosen` and the rows of `models` are masks of the
        columns of `factor`, and no row equals `chosen`."""
        columns = normalize_columns(factor)[0].T
        left, values, right = np.linalg.svd(columns[chosen])
        rank = int((values > ALIAS_TOLERANCE / 100).sum())
        span = right[:rank]
        # A column's dual is orthogonal to the other chosen columns, unless it is aliased.
        duals, relations = np.zeros_like(columns), np.zeros((len(columns), len(left) - rank))
        duals[chosen], relations[chosen] = left[:, :rank] / values[:rank] @ span, left[:, rank:]
        outside = columns - columns @ span.T @ span
        is_dropped, is_added = chosen & ~models, models & ~chosen
        n_dropped, n_changed = is_dropped.sum(axis=1), (models != chosen).sum(axis=1)
        starts, shapes = n_changed.cumsum() - n_changed, n_changed * (len(chosen) + 1) + n_dropped
        coordinates = np.empty((n_changed.sum(), targets.shape[1]))
        signs = np.empty(len(coordinates))
        for shape in np.unique(shapes).tolist():
            (width, count), group = divmod(shape, len(chosen) + 1), np.flatnonzero(shapes == shape)
            step = max(_BATCH_ELEMENTS // (width * len(factor)), 1)
            for batch in (group[start : start + step] for start in range(0, len(group), step)):
                dropped = np.nonzero(is_dropped[batch])[1].reshape(len(batch), count)
                added = np.nonzero(is_added[batch])[1].reshape(len(batch), width - count)
                dropped_basis = duals[dropped]
                norms = np.linalg.norm(dropped_basis, axis=-1)
                if relations.size:
                    aliased = _orthonormalize_rows(relations[dropped].mT, np.ones(1))
                    dropped_basis -= aliased.mT @ (aliased @ dropped_basis)
                dropped_basis = _orthonormalize_rows(dropped_basis, norms)
                added_basis = outside[added] + columns[added] @ dropped_basis.mT @ dropped_basis
                directions = np.concat(
                    [dropped_basis, _orthonormalize_rows(added_basis, np.ones(1))], axis=1
                )
                rows = starts[batch, None] + np.arange(width)
                coordinates[rows.ravel()] = directions.reshape(-1, len(factor)) @ targets
                signs[rows] = np.where(np.arange(width) < count, 1, -1)
        return cls(coordinates, signs, starts, targets - span.T @ (span @ targets))

    def compute_changes(self, first: Floats, second: Floats) -> Floats:
        """Return each model's change in the inner product of two residuals, whose coordinates are
        along the last axes of `first` and `second`."""
        return np.add.reduceat(first * second * self.signs, self.starts, axis=-1)


def _orthonormalize_rows(stack: Floats, norms: Floats) -> Floats:
    """Apply Gram-Schmidt in place to each matrix of `stack`. A row becomes 0 if its residual is
    negligible relative to its entry of `norms`."""
    thresholds = np.broadcast_to(_UPDATE_TOLERANCE * norms, stack.shape[:2])
    for index in range(stack.shape[1]):
        row, earlier = stack[:, index], stack[:, :index]
        for _ in range(2 if index else 0):
            row -= np.vecmat(np.matvec(earlier, row), earlier)
        length = np.sqrt(np.vecdot(row, row))
        row /= np.where(length > thresholds[:, index], length, np.inf)[:, None]
    return stack
