"""Stepwise selection: a primal heuristic for goals that minimise a penalised loss.

The quadratic approximation at the current model ranks the moves, and only the best are fitted.
"""

from collections.abc import Callable, Iterator

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.fitters import QuadraticModel, SubmodelFit, TreeFitter
from cmcformula.search.heuristics.neighbourhoods import compute_fit_covariance
from cmcformula.search.tree.state import FREE, IN, OUT, Clauses

# A move is fitted if its predicted score is within this of the best, on the -2 loglik scale.
_SCORE_TOLERANCE, _MAX_FITS = 0.3, 12
# A column adds no rank if its residual variance is below this fraction of its variance.
_RANK_TOLERANCE = 1e-8
# The minimum squared coefficient for a column to count in an aliased column's relation.
_DEPENDENCY_TOLERANCE = 1e-6

# Maps losses and sizes to a score on the -2 loglik scale; lower is better.
type ScoreFunction = Callable[[Floats, Ints], Floats]


def iterate_stepwise_path(
    fitter: TreeFitter, clauses: Clauses, root: Ints, model: Ints, score: ScoreFunction
) -> Iterator[tuple[Ints, SubmodelFit]]:
    """Yield (model, fit) along a descent by single flips from an admissible `model`."""
    fitted = fitter.fit_model(model)
    errors = np.zeros(len(model))  # by unit: the prediction error when its move was last fitted

    def compute_score(fit: SubmodelFit) -> float:
        return float(score(np.array(fit.loss), np.array(fit.size)))

    while quadratic := fitter.build_quadratic(fitted):
        yield model, fitted
        units = np.flatnonzero(_find_flippable_units(clauses, model) & (root == FREE))
        loss_change, rank_change = _predict_moves(fitter, fitted, quadratic, model, units)
        sizes = fitted.size + rank_change // fitter.layout.stride
        predicted = score(fitted.loss + loss_change, sizes)
        best_move, best_score = None, compute_score(fitted) - 1e-6
        for index in np.argsort(predicted + errors[units])[:_MAX_FITS].tolist():
            unit, trial_model = units[index], model.copy()
            if not predicted[index] + errors[unit] < best_score + _SCORE_TOLERANCE:
                break
            trial_model[unit] = OUT if model[unit] == IN else IN
            trial = fitter.fit_model(trial_model, fitted)
            errors[unit] = np.nan_to_num(compute_score(trial) - predicted[index])
            if compute_score(trial) < best_score:
                best_move, best_score = (unit, trial_model, trial), compute_score(trial)
        if best_move is None:
            return
        unit, model, fitted = best_move
        errors *= 0.9
        errors[unit] = 0.0


def _find_flippable_units(clauses: Clauses, model: Ints) -> Ints:
    """Return a mask of the units that can be flipped individually without violating a clause."""
    first, unit = clauses.first_literal, clauses.literal >> 1
    clause = np.repeat(np.arange(len(first) - 1), np.diff(first))
    is_true = model[unit] == clauses.literal & 1
    is_tight = np.bincount(clause, is_true, len(first) - 1) <= clauses.min_true
    return np.bincount(unit, is_true & is_tight[clause], len(model)) == 0


@np.errstate(all="ignore")
def _predict_moves(
    fitter: TreeFitter, fitted: SubmodelFit, quadratic: QuadraticModel, model: Ints, units: Ints
) -> tuple[Floats, Ints]:
    """Return the predicted change in loss and in rank from flipping each of `units`."""
    design, cov = fitter.layout.design, compute_fit_covariance(fitted, quadratic)
    products, diagonal, hessian = quadratic.hessian_rows, quadratic.diagonal, quadratic.hessian
    regressions, fit_index = cov @ products, np.full(len(diagonal), -1)
    fit_index[fitted.columns] = np.arange(len(fitted.columns))
    aliased = (fit_index < 0) & (model[design.unit] == IN)
    loss_change, rank_change = np.zeros(len(units)), np.zeros(len(units), dtype=int)
    # Vectorised case: single-column units for which no aliased column can substitute.
    column = np.minimum(design.unit_start[units], len(diagonal) - 1)
    has_substitutes = (regressions[:, aliased] ** 2 > _DEPENDENCY_TOLERANCE).any(axis=1)
    is_single, row = np.diff(design.unit_start)[units] == 1, fit_index[column]
    is_dropped, is_added = is_single & (row >= 0), is_single & (model[units] != IN)
    is_dropped[is_dropped] = ~has_substitutes[row[is_dropped]]
    loss_change[is_dropped] = (fitted.coef**2 / cov.diagonal())[row[is_dropped]]
    rank_change[is_dropped] = -1
    residual_variance = (diagonal - (regressions * products).sum(axis=0))[column]
    adds_rank = is_added & (residual_variance > _RANK_TOLERANCE * diagonal[column])
    gains = quadratic.negative_gradient[column] ** 2 / residual_variance
    loss_change[adds_rank], rank_change[adds_rank] = -gains[adds_rank], 1
    for index in np.flatnonzero(~is_dropped & ~is_added).tolist():
        unit = units[index]
        columns = np.arange(design.unit_start[unit], design.unit_start[unit + 1])
        if model[unit] == IN:
            # Aliased columns of other units replace the directions that they span.
            rows = fit_index[columns][fit_index[columns] >= 0]
            substitutes = regressions[rows][:, aliased & (design.unit != unit)]
            values, vectors = np.linalg.eigh(np.nan_to_num(substitutes @ substitutes.T))
            null_basis = vectors[:, ~(values > _DEPENDENCY_TOLERANCE)]
            coef = fitted.coef[rows] @ null_basis
            null_cov = null_basis.T @ cov[np.ix_(rows, rows)] @ null_basis
            cost, rank = _compute_quadratic_form(null_cov, coef, 0.0)
            loss_change[index], rank_change[index] = cost, -rank
        else:
            explained = products[:, columns].T @ regressions[:, columns]
            # Without the full Hessian, use its diagonal: a recoded unit's block is nearly diagonal.
            block = hessian[columns][:, columns] if len(hessian) else np.diag(diagonal[columns])
            tolerance = _RANK_TOLERANCE * diagonal[columns].sum()
            gradient = quadratic.negative_gradient[columns]
            gain, rank = _compute_quadratic_form(block - explained, gradient, tolerance)
            loss_change[index], rank_change[index] = -gain, rank
    return loss_change * fitter.layout.scale, rank_change


def _compute_quadratic_form(matrix: Floats, vector: Floats, tolerance: float) -> tuple[float, int]:
    """Return vector' pinv(matrix) vector, and the rank of `matrix`."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    coordinates = vector @ (vectors[:, values > tolerance] / np.sqrt(values[values > tolerance]))
    return float(coordinates @ coordinates), len(coordinates)
