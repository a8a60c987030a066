"""Unit propagation, connected components and cliques of clauses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cmcformula.space.rules import CardinalityLimit, Clause, Rules


class Assignment:
    """A partial assignment with unit propagation and a trail for backtracking.

    The unit clauses are propagated on construction; `is_feasible` is False if they conflict.
    Cardinality limits are checked for violation, but not propagated.
    """

    def __init__(self, clauses: Sequence[Clause], limits: Sequence[CardinalityLimit] = ()) -> None:
        self.clauses = clauses
        self.true_literals: set[int] = set()
        self.trail: list[int] = []
        self._occurrences: dict[int, list[Clause]] = defaultdict(list)
        for clause in clauses:
            for literal in clause:
                self._occurrences[-literal].append(clause)
        self._slack = [max_count for max_count, _ in limits]
        self._limits_by_literal: dict[int, list[int]] = defaultdict(list)
        for index, (_, units) in enumerate(limits):
            for unit in units:
                self._limits_by_literal[unit + 1].append(index)
        self.is_feasible = self.assume_literals(clause[0] for clause in clauses if len(clause) == 1)

    def assume_literals(self, literals: Iterable[int]) -> bool:
        """Assign and propagate `literals`. Return False if a clause or limit is violated."""
        true, pending = self.true_literals, list(literals)
        while pending:
            literal = pending.pop()
            if literal in true:
                continue
            if -literal in true:
                return False
            true.add(literal)
            self.trail.append(literal)
            if literal in self._limits_by_literal and not self._update_slack(literal, 1):
                return False
            for clause in self._occurrences.get(literal, ()):
                if true.isdisjoint(clause):
                    unassigned = [other for other in clause if -other not in true]
                    if not unassigned:
                        return False
                    if len(unassigned) == 1:
                        pending.append(unassigned[0])
        return True

    def _update_slack(self, literal: int, amount: int) -> bool:
        for limit in self._limits_by_literal[literal]:
            self._slack[limit] -= amount
        return all(self._slack[limit] >= 0 for limit in self._limits_by_literal[literal])

    def backtrack_to(self, length: int) -> None:
        """Undo assignments until the trail has `length` literals."""
        for literal in self._limits_by_literal.keys() & self.trail[length:] if self._slack else ():
            self._update_slack(literal, -1)
        self.true_literals.difference_update(self.trail[length:])
        del self.trail[length:]

    def probe_literal(self, literal: int) -> list[int]:
        """Return the trail that assuming `literal` would give, or [] on a conflict."""
        length = len(self.trail)
        implied = self.trail.copy() if self.assume_literals([literal]) else []
        self.backtrack_to(length)
        return implied

    def list_included_units(self) -> list[int]:
        return sorted([literal - 1 for literal in self.trail if literal > 0])

    def is_unassigned(self, literal: int) -> bool:
        return literal not in self.true_literals and -literal not in self.true_literals

    def list_open_clauses(self) -> list[Clause]:
        """Return the unsatisfied clauses, without their false literals."""
        true = self.true_literals
        return [
            tuple([literal for literal in clause if -literal not in true])
            for clause in self.clauses
            if true.isdisjoint(clause)
        ]

    def branch_on_positive_clause(self) -> Iterator[None] | None:
        """Return an iterator that assumes, in turn, each branch of an open all-positive clause.

        Return None if there is none: excluding every unassigned unit then satisfies all clauses.
        """
        for clause in self.list_open_clauses():
            if min(clause) > 0:
                negated = [-literal for literal in clause]
                return self.iter_branches([lit, *negated[:i]] for i, lit in enumerate(clause))
        return None

    def iter_branches(self, branches: Iterable[list[int]]) -> Iterator[None]:
        """Assume the literals of each branch in turn, and yield unless they conflict."""
        length = len(self.trail)
        for literals in branches:
            if self.assume_literals(literals):
                yield
            self.backtrack_to(length)

    def is_satisfiable(self) -> bool:
        """Search for a solution, given `is_feasible`. On success, the trail is not restored."""
        branches = self.branch_on_positive_clause()
        return branches is None or any(self.is_satisfiable() for _ in branches)


def is_consistent(rules: Rules, literals: Iterable[int], size: int) -> bool:
    """Return whether `size` is within max_size and `literals` propagate without conflict."""
    state = Assignment(rules.clauses, rules.limits)
    is_within_size = rules.max_size is None or size <= rules.max_size
    return is_within_size and state.is_feasible and state.assume_literals(literals)


class UnionFind:
    """Disjoint sets of positive literals."""

    def __init__(self) -> None:
        self._parent: dict[int, int] = {}

    def find_root(self, item: int) -> int:
        parent = self._parent
        while (next_item := parent.get(item, item)) != item:
            parent[item] = item = parent.get(next_item, next_item)
        return item

    def merge_sets(self, literals: Sequence[int]) -> None:
        first = self.find_root(abs(literals[0]))
        for literal in literals[1:]:
            self._parent[self.find_root(abs(literal))] = first


def find_components(edges: Sequence[Clause]) -> list[list[Clause]]:
    """Group `edges` (tuples of literals) into connected components, which share no unit."""
    partition = UnionFind()
    for edge in edges:
        partition.merge_sets(edge)
    components = defaultdict(list)
    for edge in edges:
        components[partition.find_root(abs(edge[0]))].append(edge)
    return list(components.values())


def find_cliques(clauses: Iterable[Clause]) -> list[list[int]]:
    """Greedily find disjoint cliques of three or more mutually exclusive positive literals."""
    conflicts: dict[int, set[int]] = defaultdict(set)
    for clause in clauses:
        if len(clause) == 2 and max(clause) < 0:
            conflicts[-clause[0]].add(-clause[1])
            conflicts[-clause[1]].add(-clause[0])
    cliques, remaining = [], set(conflicts)
    for unit in sorted(conflicts):
        members, candidates = [], remaining & {unit}
        while candidates:
            members.append(min(candidates))
            candidates = (remaining if len(members) == 1 else candidates) & conflicts[members[-1]]
        if len(members) > 2:
            cliques.append(members)
            remaining.difference_update(members)
    return cliques
