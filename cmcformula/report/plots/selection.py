"""Plots of a maximum likelihood set. `ml_set` is the DataFrame of ``Selection.ml_set``."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import ListedColormap

from cmcformula.report.escaping import escape_mathtext
from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import ACCENT, GRID_COLOUR, MUTED, PRIMARY, Canvas
from cmcformula.report.summaries.selection_summary import SelectionOverview, compare_terms

_LEGEND_CHARACTERS = 26
_MAX_MAP_ROWS = 120
_MIN_GRID_PIXELS = 6
_MIN_ALPHA_STEP = 1e-3
_CHOSEN_STYLE: dict[str, Any] = {"ms": 9, "color": ACCENT, "mfc": ACCENT, "zorder": 4}
_ALTERNATIVE_STYLE: dict[str, Any] = {"ms": 7, "color": PRIMARY, "mfc": "white", "zorder": 3}


def plot_ml_set(ml_set: pd.DataFrame, view: SelectionOverview, ax: Canvas = None) -> Axes:
    """Plot the likelihood ratio by size, with the cutoffs and the choices in `view`.

    If the ratio against the full model is undefined, the deviance is plotted instead.
    """
    rows = (view.primary, *view.choices)
    cutoffs = {row.label: row.cutoff for row in rows if row.region == "lr" and row.cutoff > 0}
    choices = {row.label: row.size for row in rows if row.size is not None}
    ax = canvas.prepare_axes(ax)
    has_ratio = ml_set["max_alpha"].notna().any() and np.isfinite(ml_set["lr"]).all()
    heights = ml_set["lr" if has_ratio else "deviance"]
    ax.plot(heights.index, heights, color=MUTED, marker="o", markersize=3, zorder=2)
    unproven = ~ml_set["proven"].to_numpy(dtype=bool)
    if unproven.any():
        sizes = heights.index[unproven]
        ax.plot(sizes, heights[unproven], "x", color=MUTED, markersize=6, label="Not proven best")
        if has_ratio:
            bounds = ml_set["lr_bound"][unproven].clip(lower=0)
            ax.vlines(sizes, bounds, heights[unproven], color=GRID_COLOUR, zorder=1)
    cutoffs = cutoffs if has_ratio else {}
    by_height = sorted(cutoffs.items(), key=lambda item: -item[1])
    for (name, cutoff), dashes in zip(by_height, cycle(canvas.DASHES)):
        ax.axhline(cutoff, color=PRIMARY, linestyle=dashes, linewidth=1, label=f"{name} cutoff")
    for size, marker in zip(sorted(set(choices.values())), cycle(canvas.MARKERS)):
        names = [name for name, choice in choices.items() if choice == size]
        label = _format_legend_label(f"Size {size}:", names)
        style = _CHOSEN_STYLE if size == view.primary.size else _ALTERNATIVE_STYLE
        ax.plot(size, heights.loc[size], marker, label=label, **style)
    top = heights.max()
    canvas.set_asinh_scale(ax, max(cutoffs.values(), default=top), top)
    if choices or cutoffs or unproven.any():
        canvas.add_side_legend(ax)
    ylabel = view.wording.statistic_axis if has_ratio else "Deviance"
    return canvas.label_sizes(ax, "Best model of each size", ylabel=ylabel)


def _format_legend_label(prefix: str, names: Sequence[str]) -> str:
    lines = [prefix]
    for name in [f"{name}," for name in names[:-1]] + [names[-1]]:
        if len(lines[-1]) + len(name) < _LEGEND_CHARACTERS:
            lines[-1] += f" {name}"
        else:
            lines.append(name)
    return escape_mathtext("\n".join(lines))


def plot_term_map(
    ml_set: pd.DataFrame, terms: Sequence[str], chosen: int | None, ax: Canvas = None
) -> Axes:
    """Plot the terms of the best model of each size, as R's ``plot.regsubsets`` does.

    Rows are ordered by first inclusion. The `terms` that are in no model are last, unless the row
    count would then exceed _MAX_MAP_ROWS.
    """
    used = dict.fromkeys(term for model in ml_set["terms"] for term in model)
    all_terms = list(used | dict.fromkeys(terms))
    rows = all_terms if len(all_terms) <= _MAX_MAP_ROWS else list(used)[:_MAX_MAP_ROWS]
    ax = canvas.prepare_axes(ax, len(rows))
    sizes = ml_set.index.to_numpy()
    shades = np.zeros((max(len(rows), 1), len(sizes)))
    for column, (size, model) in enumerate(zip(sizes, map(set, ml_set["terms"]), strict=True)):
        indices = [i for i, term in enumerate(rows) if term in model]
        shades[indices, column] = 2 if size == chosen else 1
    # One column per model, not per size: with a many-level factor, most sizes have no model.
    columns, lines = np.arange(len(sizes) + 1) - 0.5, np.arange(len(shades) + 1) - 0.5
    colours = ListedColormap(["#f3f5f7", MUTED, PRIMARY])
    ax.pcolormesh(columns, lines, shades, cmap=colours, vmin=0, vmax=2)
    width = 0.3 if max(shades.shape) > 25 else 1
    ax.hlines(lines, columns[0], columns[-1], color="white", linewidth=width)
    if ax.bbox.width / len(sizes) >= _MIN_GRID_PIXELS:
        ax.vlines(columns, lines[0], lines[-1], color="white", linewidth=width)
    else:  # Grid lines would hide the cells, and the chosen column may be narrower than a pixel.
        row, column = np.nonzero(shades == 2)
        ax.vlines(column, row - 0.5, row + 0.5, color=PRIMARY, linewidth=1.5)
    ax.set_xlim(columns[0], columns[-1])
    names: dict[float, str] = dict(enumerate(map(str, sizes)))
    ax.xaxis.set_major_formatter(lambda i, _: names.get(i, ""))
    canvas.label_rows(ax, rows)
    notes = [] if chosen is None else ["dark: chosen"]
    unproven = np.flatnonzero(~ml_set["proven"].to_numpy(dtype=bool))
    if len(unproven):
        ax.plot(unproven, np.full(len(unproven), -0.5), "v", color=ACCENT, ms=4, clip_on=False)
        notes.append("\N{BLACK DOWN-POINTING TRIANGLE} not proven")
    if len(rows) < len(all_terms):
        notes.append(f"{len(rows)} of {len(all_terms):,} terms")
    suffix = f" ({'; '.join(notes)})" if notes else ""
    return canvas.label_sizes(ax, f"Terms in the best models{suffix}")


def plot_alpha_path(ml_set: pd.DataFrame, alpha: float | None, ax: Canvas = None) -> Axes:
    """Plot CMC's choice against alpha, labelling each model by its change from the previous."""
    upper = ml_set["max_alpha"].fillna(0).cummax().to_numpy()
    lower = np.append(0, upper[:-1])
    current = (lower < alpha) & (alpha <= upper) if alpha else np.zeros(len(upper), dtype=bool)
    shown = (upper - lower >= _MIN_ALPHA_STEP) | current
    path, lower, upper = ml_set["terms"][shown], lower[shown], upper[shown]
    ax = canvas.prepare_axes(ax, len(path))
    colours = [PRIMARY if flag else MUTED for flag in current[shown]]
    ax.barh(range(len(path)), upper - lower, left=lower, height=0.55, color=colours, zorder=2)
    steps = zip([(), *path], path, path.index, strict=False)
    canvas.label_rows(ax, (f"{_format_term_change(old, new)}  [{k}]" for old, new, k in steps))
    if alpha is not None:
        ax.axvline(alpha, color=ACCENT, linestyle="--", linewidth=1, zorder=3)
    ax.grid(axis="y", color=GRID_COLOUR)
    title, ylabel = "CMC's choice at every alpha", "Change in the model [size]"
    return canvas.label_axes(ax, title, xlim=(0, 1), xlabel="alpha", ylabel=ylabel)


def _format_term_change(old: Sequence[str], new: Sequence[str]) -> str:
    added, dropped = compare_terms(old, new)
    steps = [f"+ {term}" for term in added] + [f"\N{MINUS SIGN} {term}" for term in dropped]
    change = " ".join(steps) if old else " + ".join(new) or "no terms"
    if len(steps) > 1 and len(change) > canvas.MAX_LABEL_LENGTH - len("  [999]"):
        return f"{len(added)} added, {len(dropped)} dropped" if old else f"{len(new)} terms"
    return change


def plot_criteria(values: pd.DataFrame, ax: Canvas = None) -> Axes:
    """Plot each penalized criterion (a column of `values`, indexed by size) minus its minimum."""
    ax = canvas.prepare_axes(ax)
    finite = values.where(np.isfinite(values)).dropna(axis="columns", how="all")
    excess = finite - finite.min()
    styles = cycle(canvas.SERIES_COLOURS), cycle(("-", *canvas.DASHES[:3])), cycle(canvas.MARKERS)
    spacing = max(1, len(excess) // 12)
    for (name, curve), colour, dashes, marker in zip(excess.items(), *styles, strict=False):
        argmin = int(np.nanargmin(curve))
        label = escape_mathtext(f"{name}: size {curve.index[argmin]}")
        [line] = ax.plot(curve.index, curve, color=colour, ls=dashes, lw=1.1, label=label)
        line.set(marker=marker, ms=5, mfc="none", markevery=(argmin % spacing, spacing))
    canvas.set_asinh_scale(ax, 6, excess.max().max())
    canvas.add_side_legend(ax)
    title = "Penalized criteria over the best models"
    return canvas.label_sizes(ax, title, ylabel="Criterion less its minimum")
