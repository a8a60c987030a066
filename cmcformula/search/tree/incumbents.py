"""Incumbent updates and tie-breaking."""

from typing import Any

import numpy as np

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import copy
from cmcformula.search.tree.state import FREE, IN, OUT, IncumbentState, Status, TieRule, TreeState


@kernel
def compute_tie_tolerance(ties: TieRule, loss: Any) -> Any:
    """Return the difference from a finite `loss` within which another loss is tied with it."""
    magnitude = abs(loss)
    return ties.absolute + ties.relative * magnitude + ties.sqrt_relative * np.sqrt(magnitude)


@kernel
def is_same_model(model: Status, other: Status) -> bool:
    differences = 0
    for unit in range(len(model)):
        differences += model[unit] != other[unit]
    return differences == 0


@kernel
def can_win_tie(incumbents: IncumbentState, size: int, status: Status, to_add: int) -> bool:
    """Return whether the fixed columns plus `to_add` free ones could win a tie at `size`.

    Ties are broken by fewer terms, then by earlier units. The result is exact if no unit is free.
    """
    ties, incumbent = incumbents.ties, incumbents.status[size]
    term_slack, max_width, is_term = 0, 1, ties.is_term
    for unit in range(len(status)):
        width = ties.unit_start[unit + 1] - ties.unit_start[unit]
        if is_term[unit]:
            term_slack += int(incumbent[unit] == IN) - int(status[unit] == IN)
        if status[unit] >= FREE and is_term[unit]:
            max_width = max(max_width, width)
        elif status[unit] >= FREE:
            to_add -= width
    min_terms = (max(to_add, 0) + max_width - 1) // max_width
    if min_terms != term_slack:
        return min_terms < term_slack
    for unit in range(len(status)):
        is_included = status[unit] != OUT
        if status[unit] >= FREE and is_term[unit]:
            is_included, term_slack = term_slack > 0, term_slack - 1
        if is_included != (incumbent[unit] == IN):
            return is_included
    return False


@kernel
def update_incumbent(incumbents: IncumbentState, model: Status, size: int, loss: float) -> None:
    """Make an admissible model the incumbent of its size if it is better."""
    tolerance, best_loss = compute_tie_tolerance(incumbents.ties, loss), incumbents.loss[size]
    is_better, is_no_worse = loss < best_loss - tolerance, loss <= best_loss + tolerance
    if is_better or (is_no_worse and can_win_tie(incumbents, size, model, 0)):
        incumbents.loss[size] = loss
        copy(model, incumbents.status[size])
        cutoff = incumbents.cutoff_factor * loss + incumbents.cutoff_margin
        cutoff += tolerance if incumbents.resolves_ties else -tolerance
        incumbents.cutoff[size] = min(incumbents.cutoff[size], cutoff)


@kernel
def record_solution(tree: TreeState, size: int, loss: float, is_exact: bool) -> None:
    """Append the request's model with its loss or, if its fit failed, with a lower bound."""
    solutions, index = tree.solutions, tree.progress["n_solutions"]
    copy(tree.request.model, solutions.status[index])
    solutions.size[index], solutions.loss[index], solutions.is_exact[index] = size, loss, is_exact
    tree.progress["n_solutions"] += 1
