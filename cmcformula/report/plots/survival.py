"""Diagnostic plots of Cox and conditional logistic models."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from cmcformula.report.formatting.numbers import format_number, format_p_values
from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import ACCENT, MUTED, SERIES_COLOURS, Floats, label_axes
from cmcformula.report.plots.fit import draw_scatter

_MAX_CURVES = 100


def plot_cox(
    points: pd.DataFrame, curves: pd.DataFrame, schoenfeld: pd.DataFrame, scale: Floats, axes: Any
) -> NDArray[Any]:
    """Plot residuals, survival `curves`, and up to two columns of scaled Schoenfeld residuals.

    `schoenfeld` is indexed by time, with p-values in ``attrs["p"]``. `scale` has its x coordinates.
    """
    panels = canvas.prepare_panels(axes, 2)
    residuals, survival, *trends = panels.flat
    _draw_residuals(residuals, points)
    _draw_survival_curves(survival, curves)
    for ax in trends[schoenfeld.shape[1] :]:
        ax.set_axis_off()
    for ax, (name, values) in zip(trends, schoenfeld.items(), strict=False):
        times = values.index.to_numpy()
        values.index = pd.Index([f"t = {format_number(time, 3)}" for time in times])
        draw_scatter(ax, pd.Series(scale, values.index), values, (values - values.mean()).abs())
        ax.axhline(values.mean(), color=ACCENT, linestyle="--", linewidth=1)
        targets = np.linspace(scale.min(), scale.max(), 6)[1:-1, None]
        ticks = np.unique(np.abs(scale - targets).argmin(axis=1))
        ax.set_xticks(scale[ticks], [format_number(time, 3) for time in times[ticks]])
        ax.set(xlabel="Time (Kaplan-Meier scale)", ylabel=canvas.truncate_label(str(name)))
        p = format_p_values([schoenfeld.attrs["p"][name]], 2)[0]
        ax.set_title(f"Coefficient over time, p {p if '<' in p else '= ' + p}", loc="left")
    return panels


def plot_matched_sets(points: pd.DataFrame, distances: pd.Series, axes: Any) -> NDArray[Any]:
    """Plot the residuals and each matched set's Cook's distance."""
    panels = canvas.prepare_panels(axes, 1)
    residuals, influence = panels.flat
    _draw_residuals(residuals, points)
    positions = pd.Series(np.arange(1.0, len(distances) + 1), distances.index)
    draw_scatter(influence, positions, distances, distances, smooth=False)
    influence.set(xlabel="Matched set, in order", ylabel="Cook's distance")
    influence.set_title("Influence of each set", loc="left")
    return panels


def _draw_residuals(ax: Axes, points: pd.DataFrame) -> None:
    draw_scatter(ax, points["lp"], points["deviance"], points["deviance"].abs())
    ax.axhline(0, color=MUTED, linestyle=":", linewidth=1)
    label_axes(ax, "Residuals vs fitted", xlabel="Linear predictor", ylabel="Deviance residual")


def _draw_survival_curves(ax: Axes, curves: pd.DataFrame) -> None:
    """Draw the curves, with a legend if each has a colour, and a confidence band if only one."""
    names = curves["curve"].unique()
    is_coloured, origin = len(names) <= len(SERIES_COLOURS), min(0, curves["time"].min())
    for index, name in enumerate(names[:_MAX_CURVES]):
        curve = curves[curves["curve"] == name]
        times = np.r_[origin, curve["time"]]
        colour = SERIES_COLOURS[index] if is_coloured else MUTED
        label, survival = canvas.truncate_label(str(name)), np.r_[1, curve["surv"]]
        ax.plot(times, survival, drawstyle="steps-post", color=colour, linewidth=1.2, label=label)
        if len(names) == 1:
            low, high = np.r_[1, curve["conf_low"]], np.r_[1, curve["conf_high"]]
            ax.fill_between(times, low, high, step="post", color=MUTED, alpha=0.3, linewidth=0)
    if is_coloured and len(names) > 1:
        ax.legend(handles=ax.lines, frameon=False, fontsize=7.5)
    ax.set(xlabel="Time", ylabel="Survival", ylim=(0, 1.02))
    ax.set_title("Survival of the reference row", loc="left")
