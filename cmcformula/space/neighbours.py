"""Changes of a model's units, with the further changes that the constraints require."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from cmcformula.numerics.linalg import Bools, Ints
from cmcformula.space.rules import Clause, Rules
from cmcformula.space.sizes import ModelSizes

# The zero-based units that are added to a model or dropped from it.
type Move = frozenset[int]


class Neighbourhood:
    """The moves from the admissible model `units` that satisfy the clauses of `rules`."""

    def __init__(self, rules: Rules, units: Bools) -> None:
        self._units, self._is_included = units, units.tolist()
        # By unit: the clauses that its current value satisfies.
        self._clauses: dict[int, list[Clause]] = defaultdict(list)
        for clause in rules.clauses:
            for literal in clause:
                if (literal > 0) == self._is_included[abs(literal) - 1]:
                    self._clauses[abs(literal) - 1].append(clause)

    def complete_move(self, move: Iterable[int], prefers_drop: bool = True) -> Move:
        """Change further units until every clause holds; return no units if that fails.

        If several units can satisfy a clause, `prefers_drop` chooses between dropping and adding.
        """
        changed, included = set(move), self._is_included
        pending = sorted(changed & self._clauses.keys())
        while pending:
            for clause in self._clauses.get(pending.pop(), ()):
                for literal in clause:
                    if (literal > 0) == (included[unit := abs(literal) - 1] != (unit in changed)):
                        break
                else:
                    if not (free := [each for each in clause if abs(each) - 1 not in changed]):
                        return frozenset()
                    pending.append(abs(min(free) if prefers_drop else max(free)) - 1)
                    changed.add(pending[-1])
        return frozenset(changed)

    def list_single_moves(self) -> list[Move]:
        """List the distinct completions of a change of one unit."""
        units = range(len(self._units))
        moves = (self.complete_move([unit], drop) for unit in units for drop in (True, False))
        return list(filter(None, dict.fromkeys(moves)))

    def apply_moves(self, moves: Collection[Move]) -> Bools:
        """Return the unit mask of the model that each move gives."""
        is_changed = np.zeros((len(moves), len(self._units)), dtype=bool)
        rows = np.repeat(np.arange(len(moves)), [len(move) for move in moves])
        is_changed[rows, [unit for move in moves for unit in move]] = True
        return is_changed ^ self._units


def compute_model_sizes(sizes: ModelSizes, models: Bools) -> Ints:
    """Return the size of each row of `models`, a matrix of unit masks."""
    result = models @ np.array(sizes.widths, dtype=np.intp)
    for literals in sizes.dependent_sets:
        units, deficiencies = np.array(literals) - 1, {}
        for index, mask in enumerate(models[:, units]):
            if (key := mask.tobytes()) not in deficiencies:
                deficiencies[key] = sizes.compute_rank_deficiency(units[mask].tolist())
            result[index] -= deficiencies[key]
    return result


def mask_within_limits(rules: Rules, models: Bools, sizes: Ints) -> Bools:
    """Return the mask of the `models` within max_size and the cardinality limits of `rules`."""
    is_allowed = sizes <= (np.inf if rules.max_size is None else rules.max_size)
    for max_count, units in rules.limits:
        is_allowed &= models[:, list(units)].sum(axis=1) <= max_count
    return is_allowed
