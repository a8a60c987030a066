"""Bounds on linear mixed models from least-squares problems at a grid of variance ratios.

Let V = I + Σ ratio_k Z_k Z_k', for independent effects. Choose shifts d_k such that
V0 = I - Σ d_k Z_k Z_k' is positive semidefinite, and let c_k = 1 / (ratio_k + d_k). For any model,

    RSS(c) = min over β and b of  |y - Xβ - Zb|² under V0  +  Σ c_k |b_k|²

is a minimum of functions linear in c, so it and its logarithm are concave. ln|V| is independent of
the model and convex in c, so any tangent plane bounds it below. On a box of c values, n ln RSS plus
that plane is concave, with its minimum at a corner. A model's -2 loglik on the box is thus at least
the minimum over the corners of -2 loglik minus the corner's *gap* between ln|V| and the plane.
Gaps are quadratic in the box width, and the boxes include zero variances.
"""

import itertools
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from cmcformula.likelihoods.mixed.fitting.linear import LinearMixedFitter
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.objective import (
    FitterFactory,
    LeastSquaresObjective,
    ProfiledObjective,
    Relaxation,
)

# The maximum ratio of a random effect's variance to that of a level's mean residual. Beyond it,
# rounding error dominates the likelihood.
_MAX_RATIO = 1e12
# These affect only the runtime: smaller gaps require more searches, and larger gaps more refits
# after each search. _MIN_GAP and _MIN_COLUMNS are keyed by the number of variances.
_MIN_GAP = frozendict({1: 0.05, 2: 0.5})
_EXCESS_FRACTION, _LOSS_FRACTION = 0.001, 0.6
_CHAIN_LENGTH = 32
_MIN_COLUMNS = frozendict({1: 0, 2: 10})  # with fewer columns, NestedObjective is faster

type Corner = tuple[float, ...]  # ln(ratio + shift) for each variance ratio


@dataclass(frozen=True, eq=False)
class GridObjective(ProfiledObjective):
    model: LinearMixedFitter = field(kw_only=True)

    def build_relaxations(self, fitters: FitterFactory) -> list[Relaxation]:
        return build_grid(self.model, self.has_intercept)[::-1]


def has_grid(model: LinearMixedFitter) -> bool:
    """Return whether the effects are independent, few enough for a grid, and within its range."""
    width = model.structure.width
    is_correlated = model.structure.n_theta > width
    if is_correlated or model.response_index < _MIN_COLUMNS.get(width, np.inf):
        return False
    return bool((model.full_fit.point**2 * model.compute_max_weights() < 1e-3 * _MAX_RATIO).all())


def build_grid(model: LinearMixedFitter, intercept: bool) -> list[Relaxation]:
    """Build the least-squares relaxation at each corner, by ascending full-model loss."""
    shifts = 1 / (model.structure.width * model.compute_max_weights())
    order = _compute_forward_order(model, intercept)
    sizes = np.unique(np.linspace(int(intercept), len(order), _CHAIN_LENGTH).round().astype(int))
    chain = np.array([model.minimise_loss(order[:size]).value for size in sizes])
    min_gaps = _MIN_GAP[len(shifts)] + _EXCESS_FRACTION * (chain - chain.min())

    def to_theta(corner: Corner | Floats) -> Floats:
        return np.sqrt(np.maximum(np.exp(corner) - shifts, 0))

    @cache
    def evaluate_corner(corner: Corner) -> tuple[Floats, float, Floats]:
        """Return the factor, ln|V| and the loss of each model in `chain`, the full model last."""
        factor, logdet = model.whiten_columns(to_theta(corner))
        projection = np.linalg.qr(factor[:, [*order, -1]], mode="r")[:, -1]
        rss = np.cumsum(projection[::-1] ** 2)[::-1][sizes]
        return factor, logdet, model.compute_profiled_loss(np.log(rss + 1e-300)[:, None], logdet)

    gaps: dict[Corner, float] = {}
    boxes = [(np.log(shifts), np.log(shifts * _MAX_RATIO))]
    while boxes:
        low, high = boxes.pop()
        corners = list(itertools.product(*zip(low, high, strict=True)))
        # At the logarithmic mean of c, the gaps at both ends are approximately equal.
        centre = low - np.log(-np.expm1(low - high) / (high - low))
        logdet, slopes = model.differentiate_logdet(to_theta(centre))
        slopes = slopes * np.exp(centre)
        planes = logdet - np.expm1(centre - np.array(corners)) @ slopes
        losses = np.array([evaluate_corner(corner)[2] for corner in corners])
        gap = np.array([evaluate_corner(corner)[1] for corner in corners]) - planes
        # Discard a box whose bound exceeds the smallest model's loss: it contains no optimum.
        if (losses[:, -1] - gap).min() > chain[0] + 1e-6 * (1 + abs(chain[0])):
            continue
        max_gap = (min_gaps + _LOSS_FRACTION * np.abs(losses - chain)).min(axis=1)
        if (gap <= max_gap).all():
            for corner, corner_gap in zip(corners, gap, strict=True):
                gaps[corner] = max(corner_gap, gaps.get(corner, 0.0))
            continue
        is_split = np.arange(len(low)) == np.argmax(slopes * (high - low) ** 2)
        middle = (low + high) / 2
        boxes += [(low, np.where(is_split, middle, high)), (np.where(is_split, middle, low), high)]
    points = []
    for corner in sorted(gaps, key=lambda corner: evaluate_corner(corner)[2][-1]):
        factor, logdet, _ = evaluate_corner(corner)
        constant = float(model.compute_profiled_loss(np.zeros(1), logdet)) - gaps[corner]
        objective = LeastSquaresObjective(factor, intercept, model.n)
        points.append(Relaxation(objective, constant, gaps[corner], log_scale=model.n))
    return points


def _compute_forward_order(model: LinearMixedFitter, n_forced: int) -> Ints:
    """Return the independent columns in the order of forward selection.

    The nested models in this order indicate the likely optimal ratios for each size.
    """
    independent = model.independent_columns
    residuals = model.whiten_columns(model.full_fit.point)[0][:, [*independent, -1]]
    order: list[int] = []
    remaining = list(range(len(independent)))
    while remaining:
        norms = np.linalg.norm(residuals[:, remaining], axis=0) + 1e-300
        scores = np.abs(residuals[:, -1] @ residuals[:, remaining]) / norms
        best = 0 if len(order) < n_forced else np.argmax(scores)
        order.append(remaining.pop(best))
        direction = residuals[:, order[-1]] / norms[best]
        residuals -= np.outer(direction, direction @ residuals)
    return independent[order]
