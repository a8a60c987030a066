"""Plots of a model average."""

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.report.escaping import escape_mathtext
from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import GRID_COLOUR, MUTED, PRIMARY, Canvas

_MAX_TERMS, _MAX_MODELS = 60, 20


def plot_importance(importance: pd.Series, criterion: str, ax: Canvas = None) -> Axes:
    """Plot each term's summed weight as a bar, largest first."""
    ranked = importance.sort_values(ascending=False, kind="stable").head(_MAX_TERMS)
    ax = canvas.prepare_axes(ax, len(ranked))
    ax.barh(np.arange(len(ranked)), ranked, 0.7, color=MUTED)
    canvas.label_rows(ax, ranked.index)
    ax.set_axisbelow(True)
    ax.grid(axis="x", color=GRID_COLOUR)
    suffix = f" (top {len(ranked)} of {len(importance):,})" * (len(ranked) < len(importance))
    xlabel = escape_mathtext(f"Summed {criterion} weight of the models with the term")
    return canvas.label_axes(ax, f"Importance{suffix}", xlim=(0, 1), xlabel=xlabel)


def plot_ranked_models(models: pd.DataFrame, criterion: str, ax: Canvas = None) -> Axes:
    """Plot the terms of the best `models`: a column for each model, as wide as its weight."""
    best = models.head(_MAX_MODELS)
    has_term = best["terms"].map(list).explode().dropna()
    totals = best["weight"][has_term.index].groupby(has_term.to_numpy(), sort=False).sum()
    terms = totals.sort_values(ascending=False, kind="stable").index[:_MAX_TERMS]
    ax, ends = canvas.prepare_axes(ax, len(terms)), best["cumulative_weight"]
    for row, term in enumerate(terms):
        rows = has_term.index[has_term == term]
        weights = best["weight"][rows]
        ax.barh(row, weights, 0.8, left=ends[rows] - weights, color=PRIMARY)
    ax.vlines(ends, -0.5, len(terms) - 0.5, color=MUTED, linewidth=0.7)
    canvas.label_rows(ax, terms)
    xlabel = escape_mathtext(f"Cumulative {criterion} weight (a column for each model, best first)")
    title = f"Terms of the best {len(best)} of {len(models):,} models"
    return canvas.label_axes(ax, title, xlim=(0, ends.iloc[-1]), xlabel=xlabel)
