"""Neighbourhoods for local search: subproblems around a model that are likely to improve it."""

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.fitters import QuadraticModel, SubmodelFit, TreeFitter
from cmcformula.search.solver.incumbents import Incumbents
from cmcformula.search.tree.clauses import propagate_all
from cmcformula.search.tree.state import FREE, IN, OUT, Clauses

# How many included units are freed, and how many excluded units are freed by each score. If nodes
# require Newton fits, many small neighbourhoods are more efficient than a few large ones.
_LEAST_SQUARES_MOVES, _SMOOTH_MOVES = (14, 5), (5, 3)


def build_neighbourhood(
    fitter: TreeFitter, clauses: Clauses, root: Ints, incumbents: Incumbents, model: Ints,
    size: int, rng: np.random.Generator | None = None, scale: float = 1.0,
) -> Ints:  # fmt: skip
    """Return nodes that free the top-scoring units to drop or add, and some of nearby incumbents.

    `rng` randomises the rankings. `scale` multiplies the numbers of units freed.
    """
    design, fitted = fitter.layout.design, fitter.fit_model(model)
    if (quadratic := fitter.build_quadratic(fitted)) is None:
        return list_single_moves(clauses, model, root)
    moves = _LEAST_SQUARES_MOVES if design.is_least_squares else _SMOOTH_MOVES
    drop_count, add_count = (round(scale * count) for count in moves)
    drop_cost, add_gain, swap_gain = _compute_move_scores(fitted, quadratic, design.n_leading)
    status = np.where(model == IN, IN, OUT).astype(model.dtype)
    included, excluded = np.flatnonzero(model == IN), np.flatnonzero((model != IN) & (root != OUT))

    def select_top_units(scores: Floats, candidates: Ints, count: int) -> Ints:
        by_unit = np.full(len(model), -np.inf)
        np.fmax.at(by_unit, design.unit[design.n_leading :], scores[design.n_leading :])
        ranked = candidates[np.argsort(-by_unit[candidates], kind="stable")]
        if rng is not None:
            keys = (count + np.arange(len(ranked))) ** 2 * rng.exponential(size=len(ranked))
            ranked = ranked[np.argsort(keys)]
        return ranked[:count]

    status[select_top_units(-drop_cost, included, drop_count)] = FREE
    for scores in (add_gain, swap_gain):
        status[select_top_units(scores, excluded[status[excluded] == OUT], add_count)] = FREE
    neighbours = incumbents.status[incumbents.known_sizes[abs(incumbents.known_sizes - size) <= 2]]
    others = np.flatnonzero((neighbours == IN).any(axis=0) & (status == OUT))
    status[select_top_units(swap_gain, others, add_count)] = FREE
    _unfix_required_units(clauses, status)
    return np.where(root == FREE, status, root)[None]


def list_single_moves(clauses: Clauses, model: Ints, root: Ints) -> Ints:
    """Return `model`, and each model that flips one unit and the units implied by propagation."""
    moves, trail = [np.where(model == IN, IN, OUT)], np.empty(len(model), np.int64)
    for unit in np.flatnonzero(root == FREE):
        status = root.copy()
        status[unit] = OUT if model[unit] == IN else IN
        if propagate_all(clauses, status, trail):
            moves.append(np.where(status == FREE, moves[0], status))
    return np.array(moves[::-1], dtype=model.dtype)


def compute_fit_covariance(fitted: SubmodelFit, quadratic: QuadraticModel) -> Floats:
    ridge = 1e-10 * quadratic.diagonal[fitted.columns] + 1e-300
    return np.linalg.inv(quadratic.hessian_rows[:, fitted.columns] + np.diag(ridge))


def _compute_move_scores(
    fitted: SubmodelFit, quadratic: QuadraticModel, n_leading: int
) -> tuple[Floats, Floats, Floats]:
    """Return, by column, the net cost of dropping it and the gains of adding and of swapping it."""
    columns, products, diagonal = fitted.columns, quadratic.hessian_rows, quadratic.diagonal
    with np.errstate(all="ignore"):
        cov = compute_fit_covariance(fitted, quadratic)
        regressions, deviations = cov @ products, np.sqrt(np.abs(np.diag(cov)))
        explained = (regressions * products).sum(axis=0)
        residual_variance = np.maximum(diagonal - explained, 1e-9 * diagonal)
        negative_gradient, z = quadratic.negative_gradient, fitted.coef / deviations
        coupling = regressions / deviations[:, None]
        swap_gradient = negative_gradient + coupling * z[:, None]
        swaps = swap_gradient**2 / (residual_variance + coupling**2) - z[:, None] ** 2
        swaps[:, columns] = swaps[:n_leading] = -np.inf
        drop_cost = np.zeros(len(diagonal))
        drop_cost[columns] = -np.maximum(swaps.max(axis=1, initial=-np.inf), -(z**2))
        add_gain = negative_gradient**2 / residual_variance
        return drop_cost, add_gain, swaps.max(axis=0, initial=-np.inf)


def _unfix_required_units(clauses: Clauses, status: Ints) -> None:
    """Free the fixed units that prevent a free unit from being included."""
    literal, first = clauses.literal, clauses.first_literal
    clause = np.repeat(np.arange(len(first) - 1), np.diff(first))
    unit, is_positive = literal >> 1, literal & 1 == IN
    while True:
        state = status[unit]
        can_be_true = np.where(is_positive, state != OUT, state == OUT)
        is_violated = np.bincount(clause, can_be_true, len(first) - 1) < clauses.min_true
        blocking_units = unit[is_violated[clause] & (state < FREE)]
        if not len(blocking_units):
            return
        status[blocking_units] = FREE
