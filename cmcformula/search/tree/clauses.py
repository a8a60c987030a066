"""Unit propagation and feasibility checks for the constraint clauses."""

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.structs import Indices
from cmcformula.search.tree.state import FREE, IN, OUT, Clauses, Status


@kernel
def propagate_trail(
    clauses: Clauses, status: Status, trail: Indices, count: int
) -> tuple[bool, int]:
    """Assign the free units implied by the `count` assigned units on `trail`.

    Return whether propagation found no conflict, and the new length of the trail.
    """
    head, first_occurrence = 0, clauses.first_occurrence
    while head < count:
        assigned = 2 * trail[head] + status[trail[head]]
        head += 1
        for occurrence in range(first_occurrence[assigned], first_occurrence[assigned + 1]):
            clause = clauses.occurrences[occurrence]
            first, stop = clauses.first_literal[clause], clauses.first_literal[clause + 1]
            # A clause with more than min_true non-false literals implies nothing.
            slack, i = -clauses.min_true[clause], first
            while i < stop and slack <= 0:
                state = status[clauses.literal[i] >> 1]
                slack, i = slack + (state != (clauses.literal[i] & 1) ^ 1), i + 1
            if slack < 0:
                return False, count
            if slack == 0:
                for literal in clauses.literal[first:stop]:
                    if status[literal >> 1] >= FREE:
                        status[literal >> 1], trail[count] = literal & 1, literal >> 1
                        count += 1
    return True, count


@kernel
def propagate_all(clauses: Clauses, status: Status, trail: Indices) -> bool:
    """Propagate from every assigned unit; return False on a conflict."""
    count = 0
    if len(clauses.literal):
        for unit in range(len(status)):
            if status[unit] < FREE:
                trail[count] = unit
                count += 1
    return propagate_trail(clauses, status, trail, count)[0]


@kernel
def complete_assignment(clauses: Clauses, status: Status, with_free: bool, model: Status) -> bool:
    """Copy `status` to `model`, with free units IN iff `with_free`; return whether admissible."""
    for unit in range(len(status)):
        model[unit] = IN if status[unit] == IN or (with_free and status[unit] != OUT) else OUT
    for clause in range(len(clauses.first_literal) - 1):
        true_count = 0
        for i in range(clauses.first_literal[clause], clauses.first_literal[clause + 1]):
            true_count += model[clauses.literal[i] >> 1] == clauses.literal[i] & 1
        if true_count < clauses.min_true[clause]:
            return False
    return True


@kernel
def is_unconstrained(clauses: Clauses, unit: int) -> bool:
    return clauses.first_occurrence[2 * unit] == clauses.first_occurrence[2 * unit + 2]
