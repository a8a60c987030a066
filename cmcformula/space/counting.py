"""Computes m(k), the number of admissible models of each size, without enumeration.

Units that share no clause and no linear dependency have independent generating functions, which
are multiplied. A connected component is split by branching on its units of highest degree. If these
are interchangeable, only the number included matters; isomorphic components are cached. Model
counting is #P-hard, so beyond WORK_BUDGET some rules are relaxed, which gives upper bounds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from cmcformula.numerics.linalg import Floats
from cmcformula.space.cardinality import ActiveLimits, ActivitySlots, CountFactor, unpack_digits
from cmcformula.space.logic import Assignment, UnionFind, find_cliques, find_components
from cmcformula.space.polynomials import multiply_powers
from cmcformula.space.rules import Clause, Rules
from cmcformula.space.sizes import ModelSizes

# One work unit takes about a microsecond. Counting work units, not time, keeps results repeatable.
WORK_BUDGET = 1_000_000
_MAX_DEPTH = 200
_MAX_ACTIVITY_BITS = 1 << 25
_MAX_ENUMERATED_MODELS = 1024


@dataclass(frozen=True)
class ModelCounts:
    """The number of admissible models of each size from 0 up."""

    by_size: tuple[int, ...]  # m(k), up to the largest size that has a model
    is_upper_bound: bool = False  # True if the exact count exceeded the work budget
    is_by_columns: bool = False  # True if sizes are column counts, capped at the full model's size

    @property
    def total(self) -> int:
        return sum(self.by_size)

    @property
    def is_exact(self) -> bool:
        return not (self.is_upper_bound or self.is_by_columns)

    @cached_property
    def log_counts(self) -> Floats:
        """ln m(k), or 0 where there is no model."""
        return np.array([math.log(count or 1) for count in self.by_size])


def iter_admissible_models(rules: Rules, sizes: ModelSizes) -> Iterator[list[int]]:
    """Yield the unit indices of each admissible model."""
    # This also prunes partial models, since no superset of a model has a smaller size.
    is_allowed = partial(sizes.is_within_size, rules.max_size)
    state, n_units = Assignment(rules.clauses, rules.limits), rules.n_units
    is_feasible = state.is_feasible
    open_branches: list[tuple[int, int]] = []
    literal = 1
    while True:
        if is_feasible:
            while literal <= n_units and not state.is_unassigned(literal):
                literal += 1
            if literal <= n_units:
                open_branches.append((literal, len(state.trail)))
                is_feasible = state.assume_literals([-literal])
                continue
            if is_allowed(units := state.list_included_units()):
                yield units
        if not open_branches:
            return
        literal, length = open_branches.pop()
        state.backtrack_to(length)
        is_feasible = state.assume_literals([literal]) and is_allowed(state.list_included_units())


def count_models(rules: Rules, sizes: ModelSizes) -> ModelCounts:
    """Count the models that satisfy `rules`, by model size."""
    max_size = sizes.full_size if rules.max_size is None else min(rules.max_size, sizes.full_size)
    if not sizes.is_wide:
        return _count_with_fallback(rules, sizes, max_size)
    max_width = sum(sizes.widths) if max_size == sizes.full_size else max_size
    counts = _count_with_fallback(rules, sizes, max_width)
    if counts.total <= _MAX_ENUMERATED_MODELS:
        models = list(islice(iter_admissible_models(rules, sizes), _MAX_ENUMERATED_MODELS + 1))
        if len(models) <= _MAX_ENUMERATED_MODELS:
            return ModelCounts(tuple(np.bincount(list(map(sizes.compute_size, models))).tolist()))
    by_size = (*counts.by_size[:max_size], sum(counts.by_size[max_size:]))
    return ModelCounts(_trim_zeros(by_size), counts.is_upper_bound, is_by_columns=True)


def find_min_size(rules: Rules, sizes: ModelSizes, counts: ModelCounts) -> int:
    """Return k0, the size of the smallest admissible model."""
    if counts.is_exact:
        return next(size for size, count in enumerate(counts.by_size) if count)
    state = Assignment(rules.clauses, rules.limits)

    def minimise_size(best: int) -> int:
        size = sizes.compute_size(literal - 1 for literal in state.trail if literal > 0)
        if size >= best or (branches := state.branch_on_positive_clause()) is None:
            return min(size, best)
        for _ in branches:
            best = minimise_size(best)
        return best

    return minimise_size(sizes.full_size)


def _trim_zeros(counts: Sequence[int]) -> tuple[int, ...]:
    return tuple(counts[: max((k + 1 for k, count in enumerate(counts) if count), default=0)])


def _count_with_fallback(rules: Rules, sizes: ModelSizes, max_size: int) -> ModelCounts:
    """Count under `rules.limits`. On `_WorkLimitError`, retry with the longest limit, then none."""
    longest = sorted(rules.limits, key=lambda limit: len(limit[1]))[-1:]
    for limits in dict.fromkeys([rules.limits, tuple(longest), ()]):
        with suppress(_WorkLimitError):
            counts = _count_under_limits(replace(rules, limits=limits), sizes, max_size)
            break
    if limits == rules.limits:
        return counts
    # A limit admits `count` of its units, so at most the `count` largest widths contribute.
    max_width = sum(sizes.widths) - max(
        sum(sorted((sizes.widths[unit] for unit in units), reverse=True)[count:])
        for count, units in rules.limits
    )
    return replace(counts, by_size=counts.by_size[: max_width + 1], is_upper_bound=True)


def _count_under_limits(rules: Rules, sizes: ModelSizes, max_size: int) -> ModelCounts:
    state = Assignment(rules.clauses, rules.limits)
    if not state.is_feasible:
        return ModelCounts(())
    dependent_sets = [] if sizes.is_wide else sizes.dependent_sets
    limits = ActiveLimits(rules.limits, state)
    limited_factors: list[CountFactor] = []
    widths = [0, *sizes.widths]
    factors: Counter[tuple[int, ...]] = Counter()
    isolated = set(range(1, rules.n_units + 1))
    budget, is_relaxed = _WorkBudget(), False
    # Distinguish dependent sets from clauses by identity, since they may have equal literals.
    dependent_ids = set(map(id, dependent_sets))
    for edges in sorted(find_components([*state.list_open_clauses(), *dependent_sets]), key=len):
        clauses = [edge for edge in edges if id(edge) not in dependent_ids]
        units = sorted({abs(literal) for edge in edges for literal in edge})
        isolated.difference_update(units)
        clauses += [(lit,) for u in units for lit in (u, -u) if lit in state.true_literals]
        dependent = [unit for edge in edges if id(edge) in dependent_ids for unit in edge]
        slots = ActivitySlots(limits, units)
        counter = _ComponentCounter(units, dependent, sizes, max_size, budget, slots)
        factor = counter.count_models(clauses)
        is_relaxed |= counter.is_relaxed
        if not factor.counts:
            return ModelCounts(())
        if factor.limits:
            limited_factors.append(factor)
        else:
            factors[tuple(factor.counts[()])] += 1
    free = filter(state.is_unassigned, isolated)
    classes = Counter((limits.limits_by_unit[unit], widths[unit]) for unit in free)
    for (unit_limits, width), repeats in classes.items():
        if unit_limits:
            limited_factors.append(limits.build_free_factor(unit_limits, width, repeats))
        else:
            factors[(1, *[0] * (width - 1), 1) if width else (2,)] += repeats
    if limited_factors:
        combined = limits.combine_factors(limited_factors, max_size, _WorkBudget().consume_work)
        if not any(combined):
            return ModelCounts(())
        factors[_trim_zeros(combined)] += 1
    factors[(*[0] * sum(widths[unit] for unit in isolated & state.true_literals), 1)] += 1
    return ModelCounts(_trim_zeros(multiply_powers(factors, max_size)), is_upper_bound=is_relaxed)


class _WorkLimitError(Exception):
    pass


class _WorkBudget:
    def __init__(self) -> None:
        self._remaining = WORK_BUDGET

    def consume_work(self, work: int, depth: int = 0) -> None:
        self._remaining -= work
        if self._remaining < 0 or depth > _MAX_DEPTH:
            raise _WorkLimitError


@dataclass
class _ComponentCounter:
    """Counts the models of one connected component. Units are identified by positive literal.

    A generating function is stored as its value at a large power of two (Kronecker substitution),
    so one integer operation replaces a loop over coefficients. Each width has `slots.count` digits.
    """

    _units: list[int]
    _dependent: list[int]
    _sizes: ModelSizes
    _max_size: int
    _budget: _WorkBudget
    _slots: ActivitySlots
    is_relaxed: bool = False

    def __post_init__(self) -> None:
        units, slots, dependent = self._units, self._slots, [u - 1 for u in self._dependent]
        self._widths = widths = {unit: self._sizes.widths[unit - 1] for unit in units}
        self._max_deficiency = self._sizes.compute_rank_deficiency(dependent) if dependent else 0
        max_width = slots.compute_max_width(widths)
        self._max_width = min(self._max_size + self._max_deficiency, max_width)
        n_zero_width = sum(widths[unit] == 0 for unit in units)
        digit_bits = min(len(units), n_zero_width + self._max_width * len(units).bit_length())
        self._bytes = digit_bits // 8 + 1
        self._bits = 8 * self._bytes * slots.count
        if slots.limits and self._bits * (self._max_width + 1) > _MAX_ACTIVITY_BITS:
            raise _WorkLimitError
        # The bit shift for including each unit. Units with equal shifts are equivalent.
        self._shifts = {
            u: widths[u] * self._bits + 8 * self._bytes * slots.get_offset(u) for u in units
        }
        self._unit_by_shift = {shift: unit for unit, shift in self._shifts.items()}
        digits = {slot: 256**self._bytes - 1 for _, slot in slots.iter_activities()}
        row = self._pack_digits(digits).to_bytes(self._bits // 8, "little")
        self._mask = int.from_bytes(row * (self._max_width + 1), "little")
        self._cache: dict[Hashable, int] = {}

    def count_models(self, clauses: list[Clause]) -> CountFactor:
        """Count exactly, or else relax to cliques if they cover most units, or to a forest."""
        with suppress(_WorkLimitError):
            by_width = self._branch_on_dependent(Assignment(clauses), self._dependent, 0)
            return self._to_factor(by_width, 0)
        self.is_relaxed = True
        cliques = find_cliques(clauses)
        if 2 * sum(map(len, cliques)) <= len(self._units):
            by_width = self._count_spanning_forest(clauses)
        else:
            by_width = self._count_unconstrained(set(self._units).difference(*cliques))
            for clique in cliques:
                by_width += sum(by_width << self._shifts[unit] for unit in clique)
                by_width &= self._mask
        # A model's size is its width minus a rank deficiency between 0 and _max_deficiency.
        return self._to_factor(by_width, self._max_deficiency)

    def _count_unconstrained(self, units: Iterable[int]) -> int:
        free = Counter(self._shifts[unit] for unit in units)
        return self._multiply_free_units(1, free, lambda work: None)

    def _count_spanning_forest(self, clauses: list[Clause]) -> int:
        partition, forest = UnionFind(), []
        for clause in sorted(clauses, key=len):
            if len({partition.find_root(abs(literal)) for literal in clause}) == len(clause):
                partition.merge_sets(clause)
                forest.append(clause)
        self._budget = _WorkBudget()
        try:
            return self._count_completions(Assignment(forest), self._units, 0)
        except _WorkLimitError:
            return self._count_unconstrained(self._units)

    def _to_factor(self, value: int, deficiency: int) -> CountFactor:
        """Unpack `value`, counting a model of width w at each size from w - `deficiency` to w."""
        digits, counts = unpack_digits(value, self._bytes), {}
        for activity, slot in self._slots.iter_activities():
            by_width = digits[slot :: self._slots.count]
            sizes = range(min(len(by_width), self._max_size + 1))
            by_size = [sum(by_width[k : k + deficiency + 1]) for k in sizes]
            if any(by_size):
                counts[activity] = _trim_zeros(by_size)
        return CountFactor(self._slots.limits, counts)

    def _pack_digits(self, digits: dict[int, int]) -> int:
        size = self._bytes
        data = bytearray(size * (max(digits) + 1))
        for slot, digit in digits.items():
            data[slot * size : (slot + 1) * size] = digit.to_bytes(size, "little")
        return int.from_bytes(data, "little")

    def _get_max_entering(self, unit: int, repeats: int) -> int:
        """Return how many of `repeats` units equivalent to `unit` a model can include."""
        width = self._widths[unit]
        by_width = self._max_width // width if width else repeats
        return min(repeats, by_width, *self._slots.list_slacks(unit))

    def _multiply_free_units(
        self, value: int, free: Counter[int], consume_work: Callable[[int], None]
    ) -> int:
        """Multiply `value` by the generating function of `free`: unconstrained units, by shift."""
        for shift, repeats in free.most_common():
            if value == 1 and shift:
                entering = range(self._get_max_entering(self._unit_by_shift[shift], repeats) + 1)
                step = shift // (8 * self._bytes)
                value = self._pack_digits({j * step: math.comb(repeats, j) for j in entering})
                consume_work(len(entering) + value.bit_length() // 20_000)
                continue
            for _ in range(repeats):
                value = (value + (value << shift)) & self._mask
                consume_work(1 + value.bit_length() // 20_000)
        return value

    def _branch_on_dependent(self, state: Assignment, candidates: list[int], depth: int) -> int:
        """Branch on dependent units until all completions have the same rank deficiency."""
        possible = [unit for unit in self._dependent if -unit not in state.true_literals]
        deficiency = self._compute_deficiency(possible, depth) if possible else 0
        for i, unit in enumerate(candidates if deficiency else ()):
            others = [other for other in possible if other != unit]
            if state.is_unassigned(unit) and self._compute_deficiency(others, depth) < deficiency:
                return sum(
                    self._branch_on_dependent(state, candidates[i + 1 :], depth + 1)
                    for _ in state.iter_branches([[unit], [-unit]])
                )
        return self._count_completions(state, self._units, depth) >> deficiency * self._bits

    def _compute_deficiency(self, units: list[int], depth: int) -> int:
        self._budget.consume_work(100 + 20 * sum(self._widths[unit] for unit in units), depth)
        return self._sizes.compute_rank_deficiency([unit - 1 for unit in units])

    def _count_completions(self, state: Assignment, units: list[int], depth: int) -> int:
        """Return the generating function of the completions of `state` over `units`."""
        shifts = self._shifts
        self._budget.consume_work(len(state.clauses) // 2 + len(units) // 4 + 5, depth)
        included = [literal for literal in state.trail if literal > 0]
        shift = sum([shifts[unit] for unit in included])
        is_over_limit = self._slots.limits and not self._slots.is_feasible(included)
        if is_over_limit or shift // self._bits > self._max_width:
            return 0
        clauses = state.list_open_clauses()
        constrained = {abs(literal) for literals in (*clauses, state.trail) for literal in literals}
        free = Counter([shifts[unit] for unit in units if unit not in constrained])
        value = 1
        for component in find_components(clauses):
            factor = self._count_component(component, depth + 1)
            short, long = sorted((value.bit_length(), factor.bit_length()))
            self._budget.consume_work(int(long * short**0.585) // 40_000)
            value = value * factor & self._mask
        value = self._multiply_free_units(value, free, self._budget.consume_work)
        return (value << shift) & self._mask

    def _count_component(self, clauses: list[Clause], depth: int) -> int:
        occurrences = defaultdict(list)
        for clause in clauses:
            for literal in clause:
                occurrences[abs(literal)].append(clause)
        units, classes = list(occurrences), defaultdict(list)
        for unit in units:
            classes[-len(occurrences[unit]), self._shifts[unit]].append(unit)
        max_degree, *rest = (classes[signature] for signature in sorted(classes))
        build_key = partial(self._build_cache_key, clauses, occurrences)
        if (key := build_key([max_degree, *rest])) not in self._cache:
            # A rotation and a swap generate every permutation.
            orders = max_degree[1:] + max_degree[:1], max_degree[1::-1] + max_degree[2:]
            interchangeable = len(max_degree) > 1 and all(
                build_key([order, *rest]) == key for order in orders
            )
            # Branching on the middle unit bisects a chain.
            branch = max_degree if interchangeable else [max_degree[len(max_degree) // 2]]
            state, total = Assignment(clauses), 0
            for k in range(self._get_max_entering(max_degree[0], len(branch)) + 1):
                if state.assume_literals([*branch[:k], *(-unit for unit in branch[k:])]):
                    completions = self._count_completions(state, units, depth)
                    total += math.comb(len(branch), k) * completions
                self._budget.consume_work(len(state.trail))
                state.backtrack_to(0)
            self._cache[key] = total
        return self._cache[key]

    def _build_cache_key(
        self, clauses: list[Clause], occurrences: dict[int, list[Clause]], groups: list[list[int]]
    ) -> Hashable:
        """Return the component with its units relabelled: `groups[0]`, then the rest by adjacency.

        Equal keys imply equal counts under any labelling; this one makes cache hits likely.
        """
        self._budget.consume_work(10 + 3 * len(clauses))
        labels: dict[int, int] = {}

        def list_neighbours(unit: int) -> list[list[int]]:
            return sorted([sorted([labels.get(lit, 0) for lit in c]) for c in occurrences[unit]])

        shifts = []
        for group in groups:
            for unit in group if group is groups[0] else sorted(group, key=list_neighbours):
                shifts.append(self._shifts[unit])
                labels[unit], labels[-unit] = len(shifts), -len(shifts)
        return tuple(shifts), frozenset([frozenset(map(labels.get, c)) for c in clauses])
