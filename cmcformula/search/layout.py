"""Converts an objective and its rules to the arrays that the tree kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.linalg import block_diag

from cmcformula.numerics.linalg import Ints
from cmcformula.search.objective import (
    LeastSquaresObjective,
    NestedObjective,
    Objective,
    SmoothObjective,
    round_to_power_of_two,
)
from cmcformula.search.preprocessing.basis import RecodedBasis
from cmcformula.search.smooth.columns import ColumnStorage
from cmcformula.search.tree.state import FREE, IN, OUT, STATUS, Clauses, TieRule, TreeColumns
from cmcformula.space.rules import Rules

# Below this condition number, updated sums of squares are as accurate as refitted ones.
_MAX_CONDITION_NUMBER = 1e4
_MAX_GRAM_COLUMNS = 4000
# The absolute and relative convergence error of a fit in Python.
_PYTHON_TIE_TOLERANCES = 1e-7, 1e-11
_MAX_ROUNDING_ERROR = 1e-4


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """The data of an objective that are constant during its search.

    The tree's losses are the objective's divided by `scale`, so that a difference of 1 is
    statistically relevant whatever the units of the response. The tree's columns are parameters, so
    its sizes are `stride` times the model sizes.
    """

    objective: Objective
    columns: Sequence[Sequence[int]]  # the objective's columns, by unit
    design: TreeColumns
    ties: TieRule
    scale: float
    stride: int = 1
    storage: ColumnStorage | None = None  # for a SmoothObjective
    python_fits: dict[bytes, tuple[float, bool]] = field(default_factory=dict)

    @property
    def size_count(self) -> int:
        """One more than the maximum size in the tree."""
        return min(len(self.design.unit), self.design.n_rows) - self.design.n_leading + 1

    def fit_in_python(self, model: Ints) -> tuple[float, bool]:
        """Return the memoised `objective.fit` of `model`, an array of unit statuses."""
        assert isinstance(self.objective, NestedObjective)
        if (key := model.tobytes()) not in self.python_fits:
            units = np.flatnonzero(model == IN).tolist()
            columns = sorted(c for unit in units for c in self.columns[unit])
            self.python_fits[key] = self.objective.fit(columns)
        return self.python_fits[key]


def build_layout(
    objective: Objective, columns: Sequence[Sequence[int]], rules: Rules, basis: RecodedBasis
) -> TreeLayout:
    """Return the layout of `objective`, without its `storage`."""
    stride, n_extra = 1, 0
    if isinstance(objective, SmoothObjective):
        stride, n_extra = objective.stride, objective.n_extra
    factor, has_aliasing = basis.factor, basis.max_vif == np.inf
    if stride > 1 or n_extra:
        # For a SmoothObjective, `factor` is read only to detect aliasing.
        coordinates = factor if has_aliasing else factor[:, :1]
        factor = block_diag(np.eye(n_extra), np.kron(coordinates, np.eye(stride)))
    unit = np.concatenate([np.zeros(n_extra, np.int64), np.repeat(basis.unit, stride)])
    unit_start, n_rows = n_extra + stride * basis.unit_start, n_extra + stride * objective.n_rows
    design = TreeColumns(
        factor=np.vstack([factor, np.zeros(factor.shape[1])]),
        gram=np.zeros((0, 0)),
        norm=np.concatenate([np.ones(n_extra), np.repeat(basis.norm, stride)]),
        unit=unit,
        unit_start=unit_start,
        index_range=np.arange(max(len(unit), len(unit_start)) + 1),
        n_leading=int(unit_start[0]),
        n_rows=n_rows,
        has_groups=bool(np.diff(unit_start).max(initial=0) > 1),
        has_aliasing=has_aliasing,
    )
    ties = TieRule(*_PYTHON_TIE_TOLERANCES, 0.0, np.array(rules.is_term, dtype=bool), unit_start)
    if isinstance(objective, LeastSquaresObjective):
        return TreeLayout(objective, columns, *_attach_response(objective, basis, design, ties))
    if isinstance(objective, SmoothObjective):
        absolute = 1e-8 + 10 * min(objective.rounding_error, _MAX_ROUNDING_ERROR)
        ties = replace(ties, absolute=absolute, relative=1e-12)
    return TreeLayout(objective, columns, design, ties, objective.scale, stride)


def _attach_response(
    objective: LeastSquaresObjective, basis: RecodedBasis, design: TreeColumns, ties: TieRule
) -> tuple[TreeColumns, TieRule, float]:
    response, n, n_leading = objective.factor[:, -1], objective.n_rows, design.n_leading
    total_squares = float(response @ response)
    centred_squares = float(response[n_leading:] @ response[n_leading:])
    scale = round_to_power_of_two((max(centred_squares, 1e-30 * total_squares) or 1.0) / n)
    design.factor[-1] = response / np.sqrt(scale)
    p = len(design.unit)
    gram = basis.factor @ basis.factor.T if p <= _MAX_GRAM_COLUMNS else design.gram
    max_eigenvalue = np.abs(gram).sum(axis=1).max(initial=1.0) / n if len(gram) else p + 1
    has_exact_costs = bool(basis.max_vif * max_eigenvalue < _MAX_CONDITION_NUMBER)
    # The rounding error of a residual, from the response and from the fit.
    rounding = float(1e-15 * np.sqrt(total_squares / scale) + 1e-13 * np.sqrt(n))
    design = replace(design, gram=gram, is_least_squares=True, has_exact_costs=has_exact_costs)
    ties = replace(ties, absolute=rounding**2, sqrt_relative=2 * rounding, relative=1e-10)
    return design, ties, scale


def pack_rules(rules: Rules) -> tuple[Clauses, Ints]:
    """Return the rules as clause arrays, and the root status before propagation."""
    # "At most N of k units are in" is encoded as "at least k - N are out".
    clauses = [*rules.clauses, *([-unit - 1 for unit in units] for _, units in rules.limits)]
    min_excluded = [len(units) - max_count for max_count, units in rules.limits]
    min_true = np.array([1] * len(rules.clauses) + min_excluded, np.int64)
    signed = np.array([*clause for clause in clauses], dtype=np.int64)
    literal = 2 * (np.abs(signed) - 1) + np.where(signed > 0, IN, OUT)
    lengths = np.array([len(clause) for clause in clauses], dtype=np.int64)
    opposite = literal ^ 1
    occurrences = np.repeat(np.arange(len(lengths)), lengths)[np.argsort(opposite, kind="stable")]
    counts = np.bincount(opposite, minlength=2 * rules.n_units)
    first_literal, first_occurrence = np.append(0, lengths).cumsum(), np.append(0, counts).cumsum()
    root = np.full(rules.n_units, FREE, dtype=STATUS)
    forced = literal[np.repeat(lengths == min_true, lengths)]
    root[forced >> 1] = forced & 1
    return Clauses(literal, first_literal, min_true, occurrences, first_occurrence), root
