"""Averages a model's predictions over a reference grid."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import NewData
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.models.postestimation.grid_encoder import Grid, GridEncoder, count_grid_rows
from cmcformula.numerics.aliasing import compute_null_basis
from cmcformula.numerics.linalg import Floats, find_independent_columns

_MAX_MATRIX_ELEMENTS = 10**8
# The change in the linear predictor in a central difference.
_DIFFERENCE_STEP = 1e-5


class GridMeans(NamedTuple):
    """Means, with their `gradients` in the estimable coefficients. The response category varies
    slowest. A linear combination of means is estimable if that of `null_products` is 0, relative
    to the magnitudes of its terms, `null_scales`."""

    values: Floats
    gradients: Floats
    null_products: Floats
    null_scales: Floats


def average_linear_predictor(
    model: Fitted, outcome: Outcome, encoder: GridEncoder, grid: Grid, axes: list[str]
) -> GridMeans:
    """Average over the columns of `grid` that are not `axes`, the last of which varies fastest.

    Each term is averaged over its own columns, so the cost is not that of the whole grid.
    """
    column_sets = [*encoder.term_columns, encoder.offset_columns]
    ordered = [*axes, *(name for name in grid if name not in axes)]
    subgrids = [{name: grid[name] for name in ordered if name in names} for names in column_sets]
    shape, assign = (
        [len(grid[name]) for name in axes],
        np.r_[model.matrix.assign, len(subgrids) - 1],
    )
    _validate_size(model, count_grid_rows({name: grid[name] for name in axes}))
    rows = _build_rows(model, encoder, grid, subgrids)
    encoded, means, start = np.c_[rows.values, rows.offset], np.ones((*shape, len(assign))), 1
    for index, subgrid in enumerate(subgrids):
        stop, in_term = start + count_grid_rows(subgrid), assign == index
        subshape = [len(subgrid[name]) if name in subgrid else 1 for name in axes]
        block = encoded[start:stop, in_term].reshape(*subshape, -1, in_term.sum())
        means[..., in_term], start = block.mean(axis=-2), stop
    means = means.reshape(-1, len(assign))
    x, offset = means[:, :-1], means[:, -1]
    if outcome.is_ratio:  # the baseline hazard or matched set absorbs the intercept
        x[:, : model.design.intercept] = 0

    coefficients = [
        c for c, e in zip(model.layout.coefficients, model.is_estimable, strict=True) if e
    ]
    is_threshold = np.array([c.column is None for c in coefficients], bool)
    gradients = x[:, [c.column or 0 for c in coefficients]] * ~is_threshold
    if any(c.y_level for c in model.layout.coefficients):
        # Each category's log odds against the geometric mean of all the categories.
        indicators = np.array([[c.y_level == k for c in coefficients] for k in outcome.levels])
        gradients = np.vstack((indicators - indicators.mean(axis=0))[:, None] * gradients)
        is_shifted = np.arange(len(outcome.levels)) > 0
        offset = np.outer(is_shifted - is_shifted.mean(), offset).ravel()
        x = np.tile(x, (len(outcome.levels), 1))
    elif outcome.levels:  # the latent variable, relative to the mean threshold
        gradients[:, is_threshold] = -1 / is_threshold.sum()
    values, null_basis = (
        gradients @ model.estimate.coef[model.is_estimable],
        _find_null_basis(model),
    )
    return GridMeans(values + offset, gradients, x @ null_basis, np.abs(x) @ np.abs(null_basis))


def average_probabilities(
    model: Fitted, outcome: Outcome, encoder: GridEncoder, grid: Grid, axes: list[str]
) -> GridMeans:
    """Average each category's probability as `average_linear_predictor` does."""
    rows = _build_rows(model, encoder, grid, [{name: grid[name] for name in axes} | grid])
    cell_count, parameters = count_grid_rows({name: grid[name] for name in axes}), model.parameters

    def average_rows(values: Floats) -> Floats:
        return values[1:].reshape(cell_count, len(values[1:]) // cell_count, -1).mean(axis=1)

    def predict_means(shift: Floats | float) -> Floats:
        shifted = replace(parameters, coef=parameters.coef + shift)
        return average_rows(outcome.predict(shifted, rows)).T.ravel()

    values, gradients = predict_means(0), []
    for index in np.flatnonzero(model.is_estimable):
        column = model.layout.coefficients[index].column
        scale = 1 if column is None else np.fmax.reduce(np.abs(rows.values[:, column]), initial=0)
        step = _DIFFERENCE_STEP / (scale or 1)
        shift = step * (np.arange(len(parameters.coef)) == index)
        gradients.append((predict_means(shift) - predict_means(-shift)) / (2 * step))
    null_basis = _find_null_basis(model)
    is_violated = np.abs(rows.values @ null_basis) > 1e-7 * np.abs(rows.values) @ np.abs(null_basis)
    is_undetermined = average_rows(is_violated.any(axis=1).astype(float))[:, 0] > 0
    values[np.tile(is_undetermined, len(outcome.levels))] = np.nan
    empty = np.zeros((len(values), 0))
    return GridMeans(values, np.reshape(gradients, (-1, len(values))).T, empty, empty)


def _build_rows(model: Fitted, encoder: GridEncoder, grid: Grid, subgrids: list[Grid]) -> NewData:
    _validate_size(model, sum(map(count_grid_rows, subgrids)))
    return encoder.build_rows({name: values[0] for name, values in grid.items()}, subgrids)


def _validate_size(model: Fitted, row_count: int) -> None:
    if row_count * len(model.is_estimable) > _MAX_MATRIX_ELEMENTS:
        raise CmcError(
            f"the reference grid has {row_count:,} rows for {len(model.is_estimable):,} "
            "coefficients, which is too large; choose fewer levels of some factors with at="
        )


def _find_null_basis(model: Fitted) -> Floats:
    """Find the combinations of the columns that the likelihood does not determine."""
    intercept = model.design.intercept
    if model.is_estimable.all():
        return np.zeros((len(model.matrix.names), 0))
    factor = model.likelihood.factor(model.matrix.values[:, intercept:], intercept)[:, :-1]
    return compute_null_basis(find_independent_columns(factor), factor)
