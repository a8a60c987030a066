"""Plots of bootstrap, cross-validation and calibration results."""

from collections.abc import Collection
from itertools import cycle

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.report.escaping import escape_mathtext
from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import ACCENT, GRID_COLOUR, MUTED, PRIMARY, Canvas
from cmcformula.report.summaries.resampling_summary import find_best_sizes

_MAX_ROWS = 60


def plot_frequencies(frequencies: pd.DataFrame, chosen: Collection[str], ax: Canvas = None) -> Axes:
    """Plot each term's selection frequency: bars for the first criterion, markers for the others.

    The bars of the `chosen` terms are dark.
    """
    first, *others = frequencies.columns
    ranked = frequencies.sort_values([first, *others], ascending=False).head(_MAX_ROWS)
    ax = canvas.prepare_axes(ax, len(ranked))
    y, is_chosen = np.arange(len(ranked)), ranked.index.isin(list(chosen))
    for rows, colour, relation in ((is_chosen, MUTED, "in"), (~is_chosen, GRID_COLOUR, "not in")):
        if rows.any():
            label = escape_mathtext(f"{first}, term\n{relation} its model")
            ax.barh(y[rows], ranked[first][rows], 0.7, color=colour, ec=MUTED, lw=0.5, label=label)
    for name, marker, colour in zip(others, cycle(canvas.MARKERS), cycle(canvas.SERIES_COLOURS)):
        label = escape_mathtext(name)
        ax.plot(ranked[name], y, marker, color=colour, mfc="none", ms=5, clip_on=False, label=label)
    canvas.label_rows(ax, ranked.index)
    if len(ranked):
        canvas.add_side_legend(ax)
    suffix = f" (top {len(ranked)} of {len(frequencies):,})" * (len(ranked) < len(frequencies))
    ax.set(xlim=(0, 1), xlabel="Share of resamples in which the term is chosen")
    return canvas.label_axes(ax, f"Bootstrap selection frequencies{suffix}")


def plot_cross_validation(scores: pd.DataFrame, ax: Canvas = None) -> Axes:
    """Plot each criterion's out-of-sample deviance, with difference_se as error bars."""
    ranked = scores[np.isfinite(scores["deviance"])].sort_values("deviance", kind="stable")
    ax = canvas.prepare_axes(ax, len(ranked))
    y = np.arange(len(ranked))
    ax.errorbar(ranked["deviance"], y, xerr=ranked["difference_se"], fmt="o", color=PRIMARY, lw=1)
    ax.axvline(ranked["deviance"].min(), color=ACCENT, linestyle="--", linewidth=1, zorder=1)
    canvas.label_rows(ax, (f"{name}  [{size:.1f}]" for name, size in ranked["mean_size"].items()))
    ax.grid(axis="y", color=GRID_COLOUR)
    ax.set_xlabel(
        "Out-of-sample deviance per observation\n"
        "(bars: one standard error of the difference from the best)"
    )
    title = "Cross-validation of the whole selection"
    return canvas.label_axes(ax, title, ylabel="Criterion [mean size]")


def plot_deviance_by_size(scores: pd.DataFrame, ax: Canvas = None) -> Axes:
    """Plot each size's out-of-sample deviance, and mark the sizes of `find_best_sizes`."""
    ax, finite = canvas.prepare_axes(ax), scores[np.isfinite(scores["deviance"])]
    deviance, (best, smallest) = finite["deviance"], find_best_sizes(scores)
    ax.errorbar(
        finite.index, deviance, finite["difference_se"], fmt="o-", color=PRIMARY, lw=1, ms=4
    )
    label = f"Lowest: size {best}"
    ax.axhline(deviance[best], color=ACCENT, linestyle="--", linewidth=1, zorder=1, label=label)
    label = f"Smallest within one standard error: size {smallest}"
    ax.plot(smallest, deviance[smallest], "o", color=ACCENT, mfc="none", ms=12, label=label)
    ax.legend(frameon=False, fontsize=8.5)
    ylabel = "Out-of-sample deviance per observation\n(bars: standard error of the difference)"
    return canvas.label_sizes(ax, "Cross-validation of the best model of each size", ylabel=ylabel)


def plot_calibration(
    table: pd.DataFrame, title: str, quantity: str, is_ratio: bool, ax: Canvas = None
) -> Axes:
    """Plot observed against predicted values by bin, with a series for each level or time."""
    ax = canvas.prepare_axes(ax)
    key = next((name for name in ("level", "time") if name in table), None)
    series = list(table.groupby(key, sort=False)) if key else [("", table)]
    styles = zip(series, cycle(canvas.SERIES_COLOURS), cycle(canvas.MARKERS))
    lines, names = [], []
    for (value, group), colour, marker in styles:
        x = group["predicted"]
        lines += ax.plot(x, group["observed"], marker=marker, color=colour, lw=0.8, ms=5)
        names.append(f"By time {value:g}" if key == "time" else str(value) or "Observed")
        ax.vlines(x, group["conf_low"], group["conf_high"], color=colour, lw=1, alpha=0.6)
        if "shrunken" in table:
            ax.plot(x, group["shrunken"], ":", color=colour, lw=2)
    if "shrunken" in table:
        lines += ax.plot([], [], ":", color=PRIMARY, lw=2)
        names.append("Expected in new data")
    if is_ratio:
        ax.set(xscale="log", yscale="log")
    limits = [*ax.get_xlim(), *ax.get_ylim()]
    limits = [min(limits), max(limits)]
    ax.plot(limits, limits, color=MUTED, linestyle="--", linewidth=1, zorder=1)
    ax.set(xlim=limits, ylim=limits, box_aspect=1)
    for axis in (ax.xaxis, ax.yaxis) * is_ratio:
        canvas.set_log_ticks(axis, limits[1] / limits[0])
    ax.set_xlabel(f"Predicted {quantity}")
    ax.set_ylabel(f"Observed {quantity.replace('probability', 'share')}, with 95% interval")
    if key or "shrunken" in table:
        names = list(map(canvas.truncate_label, names))
        ax.legend(lines, names, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return canvas.label_axes(ax, escape_mathtext(title))
