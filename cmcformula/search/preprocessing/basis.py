"""Recodes the design to improve its conditioning, preserving every admissible model's span.

Each unit is centred, orthogonalised against the units that it requires, and orthogonalised
internally. Raw powers become orthogonal polynomials, and an interaction's empty cells are removed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Bools,
    Floats,
    Ints,
    compute_r_factor,
    find_independent_columns,
)
from cmcformula.space.rules import Rules

# The maximum number of columns against which a unit is orthogonalised, to limit the cost.
_MAX_PROJECTED_COLUMNS = 400

# (targets, sources, weights): replaces the columns `targets` by `weights` @ the columns `sources`.
type RecodingStep = tuple[Ints, Ints, Floats]


@dataclass(frozen=True)
class RecodedBasis:
    """The recoded columns, the intercept first. Each has a weighted mean square of 1."""

    factor: Floats  # a row for each column, in the coordinates of the objective's factor
    norm: Floats  # the norm before centring, which scales the aliasing tolerance
    unit: Ints
    unit_start: Ints  # unit u has columns unit_start[u] to unit_start[u + 1] - 1
    source: Ints  # by column: its original index in the objective's factor
    means: Floats
    scales: Floats
    steps: Sequence[RecodingStep]  # applied in order, after centring and scaling
    max_vif: float  # the largest variance inflation factor; infinite with aliasing

    @property
    def n_leading(self) -> int:
        return int(self.unit_start[0])

    def recode_rows(self, x: Floats, is_selected: Bools, out: Floats) -> None:
        """Write the selected recoded columns, evaluated on the rows of `x`, as rows of `out`."""
        is_needed = is_selected.copy()
        for targets, sources, _ in reversed(self.steps):
            is_needed[sources] |= is_needed[targets].any()
        is_in_place = np.array_equal(is_needed, is_selected)
        rows = out if is_in_place else np.empty((is_needed.sum(), len(x)))
        index = is_needed.cumsum() - 1
        rows[: self.n_leading] = 1.0
        for j in np.flatnonzero(is_needed)[self.n_leading :]:
            np.subtract(x[:, self.source[j] - self.n_leading], self.means[j], out=rows[index[j]])
            rows[index[j]] *= self.scales[j]
        for targets, sources, weights in self.steps:
            if is_needed[targets].any():
                rows[index[targets]] = weights @ rows[index[sources]]
        if rows is not out:
            out[:] = rows[index[is_selected]]

    def build_mixing_matrix(self, is_selected: Bools) -> Floats:
        """Express the selected columns in their scaled originals and the other recoded columns."""
        if not is_selected.any():
            return np.zeros((0, len(is_selected)))
        rows = np.eye(len(is_selected))
        rows[is_selected, : self.n_leading] = -(self.means * self.scales)[is_selected, None]
        for targets, sources, weights in self.steps:
            if is_selected[targets].any():
                rows[targets] = weights @ rows[sources]
        return rows[is_selected]


def recode_design(
    factor: Floats, columns: Sequence[Sequence[int]], intercept: bool, rules: Rules, n: int
) -> RecodedBasis:
    """Recode the units' columns of an objective's factor."""
    n_leading = int(intercept)
    indices = [c + n_leading for unit in columns for c in unit]
    source = np.array([0] * n_leading + indices, dtype=np.int64)
    widths = np.array([len(unit) for unit in columns], dtype=np.int64)
    unit_start = n_leading + np.concatenate([[0], np.cumsum(widths)])
    original = factor[:, source] * (np.sqrt(n) / abs(factor[0, 0]) if intercept else 1.0)
    recoded = original.T.copy()
    norm, means = np.linalg.norm(recoded, axis=1), np.zeros(len(source))
    if intercept:
        means[1:] = recoded[1:, 0] / recoded[0, 0]
        recoded[1:, 0] = 0.0
    length = np.linalg.norm(recoded, axis=1)
    is_estimable = length > ALIAS_TOLERANCE * norm
    scales = np.sqrt(n) / np.where(is_estimable, length, np.inf)
    recoded *= scales[:, None]
    norm *= scales

    steps = []
    for unit, required in _find_required_units(rules, widths).items():
        targets = np.arange(unit_start[unit], unit_start[unit + 1])
        indices = [c for v in required for c in range(unit_start[v], unit_start[v + 1])]
        required_columns = np.array([c for c in indices if is_estimable[c]], dtype=int)
        required_columns = required_columns[-_MAX_PROJECTED_COLUMNS:]
        block = np.concatenate([required_columns, targets])
        # Detect aliasing on the original columns, for consistency with the final fit.
        with_intercept = original[:, np.append(np.arange(n_leading), block)]
        independent = find_independent_columns(with_intercept)[n_leading:]
        is_estimable[targets] &= independent[len(required_columns) :]
        block, targets = block[independent & is_estimable[block]], targets[is_estimable[targets]]
        if len(targets):
            triangle = compute_r_factor([recoded[block].T])
            rhs = np.eye(len(block))[:, -len(targets) :] * np.sqrt(n)
            weights = solve_triangular(triangle, rhs, check_finite=False).T
            recoded[targets] = weights @ recoded[block]
            norm[targets] *= np.abs(np.diag(weights[:, -len(targets) :]))
            steps.append((targets, block, weights))

    column_unit = np.repeat(np.arange(len(widths)), widths)
    column_unit = np.concatenate([np.zeros(n_leading, int), column_unit])[is_estimable]
    widths = np.bincount(column_unit[n_leading:], minlength=len(widths))
    unit_start = n_leading + np.concatenate([[0], widths.cumsum()])
    recoded, norm, index = recoded[is_estimable], norm[is_estimable], is_estimable.cumsum() - 1
    steps = [(index[targets], index[sources], weights) for targets, sources, weights in steps]
    return RecodedBasis(
        recoded, norm, column_unit, unit_start, source[is_estimable], means[is_estimable],
        scales[is_estimable], steps, _compute_max_vif(recoded, norm, n),
    )  # fmt: skip


def _find_required_units(rules: Rules, widths: Ints) -> dict[int, list[int]]:
    """Map each unit that recoding can improve to the earlier units that it requires."""
    direct: dict[int, set[int]] = {unit: set() for unit in np.flatnonzero(widths > 1).tolist()}
    for clause in rules.clauses:
        if len(clause) == 2 and 0 < max(clause) < -min(clause):
            direct.setdefault(-min(clause) - 1, set()).add(max(clause) - 1)
    closure: dict[int, list[int]] = {}
    for unit in sorted(direct):
        required = direct[unit].union(*(closure.get(other, ()) for other in direct[unit]))
        closure[unit] = sorted(required)[-32:]
    return closure


def _compute_max_vif(predictors: Floats, norm: Floats, n: int) -> float:
    if len(predictors) > min(n, predictors.shape[1]):
        return np.inf
    if not len(predictors):
        return 1.0
    inverse, singular = lapack.dtrtri(compute_r_factor([predictors.T]))
    if singular or not np.abs(inverse * norm[:, None]).max() * ALIAS_TOLERANCE < 0.1:
        return np.inf
    return n * float((inverse**2).sum(axis=1).max())
