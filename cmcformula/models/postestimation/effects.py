"""Predictions as the data columns of one term vary, with the other columns fixed."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_fraction
from cmcformula.errors import CmcError, suggest_name
from cmcformula.formula import NewData
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.inference import compute_critical_value
from cmcformula.likelihoods.layout import format_names
from cmcformula.models.postestimation.grid_encoder import Grid, GridEncoder
from cmcformula.numerics.aliasing import find_undetermined_rows
from cmcformula.report.plots.effects import ModelEffects, TermEffect

_MAX_AXIS_LEVELS, _MAX_LINES, _MAX_CURVES = 30, 6, 36
_LINE_QUANTILES = (0.1, 0.5, 0.9)
_MAX_RUG_POINTS = 1000
# Up to this many values of a numeric column are drawn as separate points, not as a curve.
_MAX_CHOSEN_POINTS = 5


def compute_effects(model: Fitted, terms: Any, level: float, at: Any = None) -> ModelEffects:
    """Compute one effect for each maximal set of columns in a term, or only for `terms`."""
    design, outcome = model.design, model.likelihood.make_fold_scorer().outcome
    level, encoder = validate_fraction("level", level), GridEncoder(model, at, True)
    columns, chosen = encoder.columns, encoder.chosen_values
    column_sets = _find_column_sets(model, encoder.term_columns, terms)
    listed = [name for name in chosen if pd.api.types.is_list_like(at[name])]
    # A column with several chosen values that no effect varies is added to every effect.
    added = [k for k in listed if len(chosen[k]) > 1 and not any(k in v for v in column_sets)]
    grids = []
    for names in column_sets:
        # A scalar in `at` does not reduce the column's own effect to a point, unless requested.
        is_whole_curve = terms is None and len(names) == 1 and names[0] not in listed
        values = {k: v for k, v in chosen.items() if not (is_whole_curve and k in names)}
        grids += _build_grids([*names, *added], encoder, values)
    reference = _choose_reference_values(model, encoder)
    rows = encoder.build_rows(reference, grids)
    critical_value = compute_critical_value(level, model.inference.test_df)
    band = np.stack(outcome.compute_band(model.parameters, rows, critical_value), axis=-1)
    band[_find_undetermined_rows(model, rows)] = np.nan

    effects, start = {}, 1
    for grid in grids:
        axes = [columns[name].decode_values(values) for name, values in grid.items()]
        stop, x_column = start + prod(map(len, axes)), columns[next(iter(grid))]
        if outcome.levels:
            axes.append(pd.Index(outcome.levels, name=design.response_label))
        index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else axes[0]
        estimates = band[start:stop].reshape(-1, 3)
        table = pd.DataFrame(estimates, index, ["fit", "conf_low", "conf_high"])
        truncated = {
            name: columns[name].n_values
            for name, values in grid.items()
            if columns[name].is_discrete and len(values) < columns[name].n_values
            if name not in chosen
        }
        x_values = grid[x_column.name]
        is_curve = len(x_values) > _MAX_CHOSEN_POINTS and (np.diff(x_values) > 0).all()
        rug = None if x_column.is_discrete or not is_curve else x_column.build_rug(_MAX_RUG_POINTS)
        effects[":".join(grid)], start = TermEffect(table, axes, rug, truncated), stop
    decoded = encoder.decode_values(reference)
    event = model.likelihood.make_prediction_model().get_event_label(design)
    label = outcome.format_label(design.response_label, event)
    return ModelEffects(
        effects, decoded, label, level, outcome.is_ratio, bool(outcome.levels), bool(design.random)
    )


def _find_column_sets(
    model: Fitted, term_columns: list[tuple[str, ...]], terms: Any
) -> list[tuple[str, ...]]:
    """Find the terms' maximal sets of data columns; if `terms` is given, those that contain it."""
    if not term_columns:
        raise CmcError("the model has no terms, so there are no effects to show")
    distinct = {frozenset(names): names for names in reversed(term_columns)}
    maximal = [v for key, v in reversed(distinct.items()) if not any(key < k for k in distinct)]
    if terms is None:
        return maximal
    requested = list(terms) if np.iterable(terms) and not isinstance(terms, str) else [terms]
    if not requested:
        raise CmcError("terms is empty; pass a term or column name, or omit terms")
    all_names, chosen = {name for names in term_columns for name in names}, []
    for name in requested:
        if not isinstance(name, str):
            raise CmcError(f"terms must be strings such as 'x' or 'a:b', not {name!r}")
        subset = (name,) if name in all_names else tuple(part.strip() for part in name.split(":"))
        if not all_names.issuperset(subset):
            try:
                subset = term_columns[model.design.find_term(name)]
            except CmcError:
                listing = f"; its columns are {format_names(sorted(all_names))}"
                hint = suggest_name(name, all_names) or listing
                raise CmcError(f"the model has no term or column {name!r}{hint}") from None
        supersets = [names for names in maximal if set(subset) <= set(names)] or [subset]
        chosen += [tuple(dict.fromkeys([*subset, *names])) for names in supersets]
    return list({frozenset(names): names for names in chosen}.values())


def _build_grids(names: Sequence[str], encoder: GridEncoder, chosen: Grid) -> list[Grid]:
    """Build one joint grid or, if it would exceed _MAX_CURVES curves, one grid per column.

    The first column of a grid is plotted on the x axis. `chosen` replaces the default values.
    """

    def get_axis_priority(name: str) -> float:
        if name in chosen:
            return len(chosen[name])
        column = encoder.columns[name]
        return np.inf if not column.is_discrete else max(column.n_values, _MAX_LINES)

    first, *others = map(
        encoder.columns.__getitem__, sorted(names, key=get_axis_priority, reverse=True)
    )
    axis = first.find_most_frequent(_MAX_AXIS_LEVELS) if first.is_discrete else first.build_grid()
    lines = {
        c.name: c.find_most_frequent(_MAX_LINES)
        if c.is_discrete
        else c.compute_quantiles(_LINE_QUANTILES)
        for c in others
    }
    if prod(len(values) for name, values in lines.items() if name not in chosen) > _MAX_CURVES:
        return [grid for name in names for grid in _build_grids([name], encoder, chosen)]
    return [{name: chosen.get(name, v) for name, v in ({first.name: axis} | lines).items()}]


def _choose_reference_values(model: Fitted, encoder: GridEncoder) -> dict[str, float]:
    """Return each column's `reference_value`, or a central row's values if not estimable.

    A unit exposure or a single chosen value replaces either.
    """
    columns = encoder.columns
    fixed = encoder.unit_exposures | {
        k: v[0] for k, v in encoder.chosen_values.items() if len(v) == 1
    }
    reference = {name: column.reference_value for name, column in columns.items()} | fixed
    row = encoder.build_rows(reference, [])
    if np.isfinite(row.values).all() and not _find_undetermined_rows(model, row).any():
        return reference
    x = model.matrix.values[model.obs.weights > 0]
    std = x.std(axis=0)
    central = (((x - x.mean(axis=0)) / np.where(std > 0, std, 1)) ** 2).sum(axis=1).argmin()
    return {name: column.vector.values[central] for name, column in columns.items()} | fixed


def _find_undetermined_rows(model: Fitted, rows: NewData) -> np.ndarray:
    if model.is_estimable.all():
        return np.zeros(len(rows.values), dtype=bool)
    return find_undetermined_rows(model.matrix.values, model.obs.weights, rows.values)
