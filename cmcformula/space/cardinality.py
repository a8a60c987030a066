"""Generating functions that track each cardinality limit's activity: its number of included units.

A limit is tracked only from the first component that contains one of its units to the last, so the
work grows with the number of overlapping limits, not with the total number of limits.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from cmcformula.space.logic import Assignment
from cmcformula.space.rules import CardinalityLimit

type Activity = tuple[int, ...]


@dataclass(frozen=True)
class CountFactor:
    """A component's model counts by size, for each activity of `limits` (limit indices)."""

    limits: tuple[int, ...]
    counts: Mapping[Activity, Sequence[int]]


class ActiveLimits:
    """The limits that can still bind under `state`, shortest first. Units are positive literals.

    `slack` is the number of further units that each limit allows; negative if `state` violates it.
    `limits_by_unit` has the indices of the limits that contain each unassigned unit.
    """

    def __init__(self, limits: Iterable[CardinalityLimit], state: Assignment) -> None:
        self.slack: list[int] = []
        self.limits_by_unit: dict[int, tuple[int, ...]] = defaultdict(tuple)
        for max_count, units in sorted(limits, key=lambda limit: len(limit[1])):
            slack = max_count - sum(unit + 1 in state.true_literals for unit in units)
            literals = [unit + 1 for unit in units if state.is_unassigned(unit + 1)]
            if slack < len(literals):
                for literal in literals:
                    self.limits_by_unit[literal] += (len(self.slack),)
                self.slack.append(slack)

    def build_free_factor(self, limits: tuple[int, ...], width: int, repeats: int) -> CountFactor:
        """Return the factor of `repeats` units in no clause, with equal `width` and `limits`."""
        entering = range(min(repeats, *(self.slack[limit] for limit in limits)) + 1)
        counts = {(j,) * len(limits): (*[0] * (j * width), math.comb(repeats, j)) for j in entering}
        return CountFactor(limits, counts)

    def combine_factors(
        self, factors: Sequence[CountFactor], degree: int, consume_work: Callable[[int], None]
    ) -> tuple[int, ...]:
        """Return the counts by size, up to `degree`, of the product of `factors` within limits."""
        factors = sorted(factors, key=lambda factor: factor.limits)
        last_factor = {limit: i for i, factor in enumerate(factors) for limit in factor.limits}
        # Each polynomial in the size is stored as its value at a power of two.
        total = math.prod(sum(map(sum, factor.counts.values())) for factor in factors)
        n_bytes = total.bit_length() // 8 + 1
        bits, states = 8 * n_bytes, {(0,) * len(self.slack): 1}
        mask = (1 << bits * (degree + 1)) - 1
        for i, factor in enumerate(factors):
            next_states: dict[Activity, int] = defaultdict(int)
            pairs = product(states.items(), factor.counts.items())
            for (before, value), (activity, counts) in pairs:
                consume_work(2 + len(before) // 20)
                after = list(before)
                for limit, n_included in zip(factor.limits, activity, strict=True):
                    if after[limit] + n_included > self.slack[limit]:
                        break
                    after[limit] = (after[limit] + n_included) * (last_factor[limit] > i)
                else:
                    terms = [value * count << k * bits for k, count in enumerate(counts) if count]
                    consume_work(len(terms) * (1 + value.bit_length() // 20_000))
                    next_states[tuple(after)] += sum(terms) & mask
            states = next_states
        return tuple(unpack_digits(sum(states.values()), n_bytes))


def unpack_digits(value: int, n_bytes: int) -> list[int]:
    """Return the digits of `value` in base 256**n_bytes, least significant first."""
    data = value.to_bytes(value.bit_length() // 8 + 1, "little")
    return [int.from_bytes(data[i : i + n_bytes], "little") for i in range(0, len(data), n_bytes)]


class ActivitySlots:
    """The slot of each activity vector among the digits that represent one size.

    The strides accommodate the sum of two feasible activities, so a product cannot overflow into
    the slot of another activity before it is masked.
    """

    def __init__(self, limits: ActiveLimits, units: Sequence[int]) -> None:
        members = Counter(limit for unit in units for limit in limits.limits_by_unit[unit])
        self.limits, self._limits_by_unit = tuple(sorted(members)), limits.limits_by_unit
        self._slack = {limit: min(limits.slack[limit], members[limit]) for limit in self.limits}
        self._strides, self.count = {}, 1
        for limit, slack in self._slack.items():
            self._strides[limit] = self.count
            self.count *= min(max(2 * slack, 1), members[limit]) + 1

    def get_offset(self, unit: int) -> int:
        """Return the slot offset for including `unit`."""
        return sum(self._strides[limit] for limit in self._limits_by_unit[unit])

    def list_slacks(self, unit: int) -> list[int]:
        return [self._slack[limit] for limit in self._limits_by_unit[unit]]

    def is_feasible(self, units: Iterable[int]) -> bool:
        activity = Counter(limit for unit in units for limit in self._limits_by_unit[unit])
        return all(count <= self._slack[limit] for limit, count in activity.items())

    def compute_max_width(self, widths: Mapping[int, int]) -> int:
        """Return an upper bound on the total width of a feasible subset of the units."""
        excluded = [0]
        for limit, slack in self._slack.items():
            limited = (widths[unit] for unit in widths if limit in self._limits_by_unit[unit])
            excluded.append(sum(sorted(limited, reverse=True)[slack:]))
        return sum(widths.values()) - max(excluded)

    def iter_activities(self) -> Iterator[tuple[Activity, int]]:
        """Yield each feasible activity vector with its slot."""
        for activity in product(*(range(slack + 1) for slack in self._slack.values())):
            yield activity, math.sumprod(activity, self._strides.values())  # type: ignore[misc]
