"""Presolve: dominance clauses that exclude models which can only lose a tie for the ML set.

With aliased columns, several models have the same span. Let unit v lie in the span of the units S,
and let no rule require v. A model with S and v is then dominated by the same model without v. If an
earlier unit u of S, which no rule excludes, lies in the span of v and the rest of S, then a model
with those is dominated by the same model with u instead of v. The winner of every tie satisfies all
these clauses.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    Ints,
    compute_r_factor,
    find_independent_columns,
)
from cmcformula.search.objective import Objective
from cmcformula.space.rules import Rules

# Each dependent unit costs a few QR decompositions of the dependent columns.
_MAX_DEPENDENT_UNITS = 60


def exclude_dominated_models(
    objective: Objective, columns: Sequence[Sequence[int]], rules: Rules
) -> Rules:
    n_leading = int(objective.has_intercept)

    def build_matrix(units: Sequence[int]) -> tuple[Floats, Ints]:
        """Return the intercept and the columns of `units`, and each one's unit (-1: intercept)."""
        column_unit = [-1] * n_leading + [unit for unit in units for _ in columns[unit]]
        indices = [0] * n_leading + [c + n_leading for unit in units for c in columns[unit]]
        return objective.factor[:, indices], np.array(column_unit, dtype=np.int64)

    def compute_rank(units: Sequence[int]) -> int:
        return int(find_independent_columns(build_matrix(units)[0]).sum())

    dependent = _find_dependent_units(*build_matrix(range(rules.n_units)))
    literals = {*clause for clause in rules.clauses}
    dominated_sets = []
    for v in dependent if len(dependent) <= _MAX_DEPENDENT_UNITS else ():
        if v + 1 in literals or not rules.is_term[v]:
            continue
        others = [u for u in dependent if u != v]
        support = [u for u in _find_dependent_units(*build_matrix([*others, v]), v) if u != v]
        rank = compute_rank(support)
        if compute_rank([*support, v]) > rank:
            continue
        dominated_sets.append([*support, v])
        for u in support:
            swapped = [*(other for other in support if other != u), v]
            can_swap = u < v and rules.is_term[u] and -(u + 1) not in literals
            can_swap &= all(v in units for _, units in rules.limits if u in units)
            if can_swap and compute_rank(swapped) == rank:
                dominated_sets.append(swapped)
    clauses = [tuple(-(unit + 1) for unit in sorted(units)) for units in dominated_sets]
    return replace(rules, clauses=tuple(dict.fromkeys([*rules.clauses, *clauses])))


def _find_dependent_units(matrix: Floats, column_unit: Ints, unit: int | None = None) -> list[int]:
    """Return the units in the dependencies of all aliased columns, or of those of `unit`."""
    basic, norms = find_independent_columns(matrix), np.linalg.norm(matrix, axis=0)
    aliased = ~basic if unit is None else ~basic & (column_unit == unit)
    scaled, rank = matrix / np.where(norms > 0, norms, 1), int(basic.sum())
    if not (rank and aliased.any()):
        return sorted(set(column_unit[aliased].tolist()))
    triangle = compute_r_factor([scaled[:, basic], scaled[:, aliased]])
    relations = np.abs(solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:]))
    involved = (relations > ALIAS_TOLERANCE * relations.max(axis=0, initial=1.0)).any(axis=1)
    return sorted({*column_unit[aliased].tolist(), *column_unit[basic][involved].tolist()} - {-1})
