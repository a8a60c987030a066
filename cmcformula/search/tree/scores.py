"""The column loops of a `perspective` subgradient step, each in a numpy form and a loop form."""

import numpy as np

from cmcformula.kernels.decorators import register_loop_form
from cmcformula.kernels.structs import Vector
from cmcformula.search.tree.state import TreeWorkspace

# The score of a column whose individual Wald cost reaches the cutoff slack.
EXCLUDED_SCORE = 1e30


def score_columns(
    s: TreeWorkspace, coef: Vector, diagonal: Vector, dual: Vector, cutoff_slack: float
) -> None:
    """Write each column's `score` and `target`, given `cov_dual` = V a."""
    m = len(dual)
    shifted = coef[:m] - s.cov_dual[:m] + diagonal[:m] * dual
    s.target[:m] = shifted * s.reciprocal[:m]
    s.score[:m] = np.where(s.column_cost[:m] < cutoff_slack, shifted * s.target[:m], EXCLUDED_SCORE)


@register_loop_form(score_columns)
def _score_columns(
    s: TreeWorkspace, coef: Vector, diagonal: Vector, dual: Vector, cutoff_slack: float
) -> None:
    score, target, cov_dual = s.score, s.target, s.cov_dual
    reciprocal, cost = s.reciprocal, s.column_cost
    for j in range(len(dual)):
        shifted = coef[j] - cov_dual[j] + diagonal[j] * dual[j]
        target[j] = shifted * reciprocal[j]
        score[j] = shifted * target[j] if cost[j] < cutoff_slack else EXCLUDED_SCORE


def sum_smallest_scores(
    s: TreeWorkspace, t: int, diagonal: Vector, dual: Vector
) -> tuple[float, float]:
    """Return the sum of the t smallest scores, and a' R a. Set the other columns' targets to 0."""
    m = len(dual)
    is_selected = s.rank[:m] < t
    s.target[:m] *= is_selected
    return s.score[:m].dot(is_selected), dual.dot(diagonal[:m] * dual - s.cov_dual[:m])


@register_loop_form(sum_smallest_scores)
def _sum_smallest_scores(
    s: TreeWorkspace, t: int, diagonal: Vector, dual: Vector
) -> tuple[float, float]:
    score, rank, target = s.score, s.rank, s.target
    cov_dual, selected, penalty = s.cov_dual, 0.0, 0.0
    for j in range(len(dual)):
        is_selected = 1.0 if rank[j] < t else 0.0
        selected += is_selected * score[j]
        target[j] *= is_selected
        penalty += dual[j] * (diagonal[j] * dual[j] - cov_dual[j])
    return selected, penalty


def sort_targets(s: TreeWorkspace, m: int) -> None:
    """Write the columns in rank order to `by_rank`, and their targets to `weights`."""
    s.by_rank[s.rank[:m]], s.weights[s.rank[:m]] = np.arange(m), s.target[:m]


@register_loop_form(sort_targets)
def _sort_targets(s: TreeWorkspace, m: int) -> None:
    by_rank, weights, rank, target = s.by_rank, s.weights, s.rank, s.target
    for j in range(m):
        by_rank[rank[j]], weights[rank[j]] = j, target[j]


def compute_dual_slope(s: TreeWorkspace, diagonal: Vector, dual: Vector) -> float:
    """Return the bound's directional derivative along target - dual; `cov_target` is V target."""
    m = len(dual)
    direction = s.target[:m] - dual
    return 2 * direction.dot(diagonal[:m] * direction - s.cov_target[:m] + s.cov_dual[:m])


@register_loop_form(compute_dual_slope)
def _compute_dual_slope(s: TreeWorkspace, diagonal: Vector, dual: Vector) -> float:
    target, cov_target, cov_dual, slope = s.target, s.cov_target, s.cov_dual, 0.0
    for j in range(len(dual)):
        direction = target[j] - dual[j]
        slope += direction * (diagonal[j] * direction - cov_target[j] + cov_dual[j])
    return 2 * slope


def update_dual(s: TreeWorkspace, step_length: float, dual: Vector) -> None:
    m = len(dual)
    dual += step_length * (s.target[:m] - dual)
    s.cov_dual[:m] += step_length * (s.cov_target[:m] - s.cov_dual[:m])


@register_loop_form(update_dual)
def _update_dual(s: TreeWorkspace, step_length: float, dual: Vector) -> None:
    target, cov_target, cov_dual = s.target, s.cov_target, s.cov_dual
    for j in range(len(dual)):
        dual[j] += step_length * (target[j] - dual[j])
        cov_dual[j] += step_length * (cov_target[j] - cov_dual[j])
