"""Plots of one fitted model: its coefficients, and R's four diagnostic panels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from statsmodels.nonparametric.smoothers_lowess import lowess

from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import (
    ACCENT,
    GRID_COLOUR,
    MAX_RATIO,
    MUTED,
    PRIMARY,
    Canvas,
    Floats,
)

_LABELLED_POINTS = 3
# The size of a point label's characters, as fractions of a diagnostic panel.
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.025, 0.06
_MAX_SMOOTHED_POINTS = 5000
_MAX_VECTOR_POINTS = 1000
_QUANTILE_LABEL = "Quantile residual"


def plot_coefficients(
    table: pd.DataFrame, name: str, level: float, ratios: bool, ax: Canvas = None
) -> Axes:
    """Plot the columns term, estimate, conf_low and conf_high of a `tidy` table.

    If `ratios`, the axis is logarithmic around 1. An arrow marks an interval that exceeds the axis.
    A column `status` gives the reason that a row has no finite estimate; by default, aliasing.
    """
    ax = canvas.prepare_axes(ax, len(table))
    neutral = float(ratios)
    values = table[["estimate", "conf_low", "conf_high"]].to_numpy(dtype=float, copy=True)
    statuses = table.get("status", np.where(np.isnan(values[:, 0]), "aliased", ""))
    drawable = (values > 1 / MAX_RATIO) & (values < MAX_RATIO) if ratios else np.isfinite(values)
    if ratios:
        ax.set_xscale("log")
    ax.update_datalim([(x, 0) for x in (neutral, *values[drawable])])
    ax.autoscale_view()
    left, right = ax.set_xlim()
    indices = np.flatnonzero(~np.isnan(values[:, 0]))
    estimate, low, high = values[indices].T
    ax.axvline(neutral, color=ACCENT, linestyle="--", linewidth=1)
    ax.hlines(indices, low.clip(left, right), high.clip(left, right), color=PRIMARY, linewidth=1.2)
    is_inside = drawable[indices, 0]
    ax.plot(estimate[is_inside], indices[is_inside], "o", color=PRIMARY, markersize=4.5)
    for is_outside, edge, arrow in ((low < left, left, "<"), (high > right, right, ">")):
        if is_outside.any():
            rows = indices[is_outside]
            ax.plot(np.full(len(rows), edge), rows, arrow, color=PRIMARY, clip_on=False)
    if ratios:
        canvas.set_log_ticks(ax.xaxis, right / left)
    names = zip(table["term"], statuses, strict=True)
    canvas.label_rows(ax, (f"{term} ({status})" if status else term for term, status in names))
    ax.set_axisbelow(True)
    ax.grid(axis="y", color=GRID_COLOUR)
    ax.set_xlabel(f"{name}, with {100 * level:g}% interval")
    return ax


def plot_diagnostics(
    rows: pd.DataFrame,
    rank: int,
    axes: Sequence[Axes] | NDArray[Any] | Figure | None = None,
    cases: pd.DataFrame | None = None,
) -> NDArray[Any]:
    """Draw the four panels of R's ``plot.lm`` on four Axes.

    `rows` has one row per observation, and the columns linear_predictor, pearson, std_pearson,
    std_deviance, hat and cooks_distance. As in R, the three most extreme points are labelled, and
    points of leverage 1, which have no standardized residual, appear in the first panel only.
    If given, the columns linear_predictor and quantile of `cases` replace the first three panels'.
    """
    panels = canvas.prepare_panels(axes, 2)
    residuals, quantiles, scale_location, leverage = panels.flat

    is_standardized = np.isfinite(rows["std_deviance"]) & np.isfinite(rows["std_pearson"])
    if cases is None:
        raw = rows["linear_predictor"], rows["pearson"]
        eta, values = (rows[name][is_standardized] for name in ("linear_predictor", "std_deviance"))
        raw_label, label = "Pearson residual", "Std. deviance residual"
    else:
        eta, values = raw = cases["linear_predictor"], cases["quantile"]
        raw_label = label = _QUANTILE_LABEL
    rows = rows[is_standardized]
    draw_scatter(residuals, *raw, raw[1].abs())
    residuals.set(xlabel="Linear predictor", ylabel=raw_label)
    _draw_qq_plot(quantiles, values, label)
    draw_scatter(scale_location, eta, np.sqrt(values.abs()), values.abs())
    scale_location.set(xlabel="Linear predictor", ylabel=f"\N{SQUARE ROOT}|{label}|")
    scale_location.set_ylim(bottom=0)
    draw_scatter(leverage, rows["hat"], rows["std_pearson"], rows["cooks_distance"])
    leverage.set(xlabel="Leverage", ylabel="Std. Pearson residual")
    _draw_cook_contours(leverage, rank, rows["hat"].to_numpy().max(initial=0))

    titles = ("Residuals vs fitted", "Normal Q-Q", "Scale-location", "Residuals vs leverage")
    for ax, title in zip(panels.flat, titles, strict=True):
        ax.set_title(title, loc="left")
        ax.locator_params(axis="x", nbins=5)
    for ax in (residuals, leverage):
        ax.axhline(0, color=MUTED, linestyle=":", linewidth=1)
    return panels


def plot_category_diagnostics(expected: pd.Series, residuals: pd.Series, axes: Any) -> NDArray[Any]:
    """Draw quantile `residuals` against the `expected` category number and normal quantiles."""
    scatter, quantiles = (panels := canvas.prepare_panels(axes, 1)).flat
    draw_scatter(scatter, expected, residuals, residuals.abs())
    scatter.axhline(0, color=MUTED, linestyle=":", linewidth=1)
    labels = {"xlabel": "Expected category number", "ylabel": _QUANTILE_LABEL}
    canvas.label_axes(scatter, "Residuals vs fitted", **labels)
    _draw_qq_plot(quantiles, residuals, _QUANTILE_LABEL)
    canvas.label_axes(quantiles, "Normal Q-Q")
    return panels


def draw_scatter(
    ax: Axes, x: pd.Series, y: pd.Series, extremity: pd.Series, smooth: bool = True
) -> None:
    is_dense = len(x) > _MAX_VECTOR_POINTS
    marker, size, fill = (".", 2, MUTED) if is_dense else ("o", 3.5, "none")
    ax.plot(x.to_numpy(), y.to_numpy(), marker, color=MUTED, ms=size, mfc=fill, rasterized=is_dense)
    if x.empty:
        return
    _label_extremes(ax, x, y, extremity)
    if smooth and np.ptp(x.to_numpy()) > 1e-8 * x.abs().max():
        ax.plot(*_compute_lowess(x.to_numpy(), y.to_numpy()).T, color=PRIMARY, linewidth=1.4)


def _label_extremes(ax: Axes, x: pd.Series, y: pd.Series, extremity: pd.Series) -> None:
    points = np.c_[x, y]
    spans = np.ptp(points, axis=0)
    has_range = spans > 1e-8 * abs(points).max(axis=0)
    scaled = (points - points.min(axis=0)) / np.where(has_range, spans, np.inf)
    indices = np.argsort(-extremity.to_numpy(), kind="stable")[:_LABELLED_POINTS]
    occupied: list[tuple[float, float, float]] = []  # left, right and height, as panel fractions
    # Colliding labels move towards the middle of the panel, so that they stay inside it.
    for i in sorted(indices, key=lambda i: -abs(scaled[i, 1] - 0.5)):
        (x_pos, y_pos), label = scaled[i], canvas.truncate_label(str(x.index[i]))
        width, height = _CHARACTER_WIDTH * (len(label) + 2), y_pos
        left, step = x_pos - width * (x_pos > 0.5), np.copysign(_LINE_HEIGHT, 0.5 - y_pos)
        for other_left, other_right, other in sorted(occupied, key=lambda box: step * box[2]):
            if left < other_right and other_left < left + width and abs(height - other) < abs(step):
                height = other + step
        occupied.append((left, left + width, height))
        shift, align = (-4, "right") if x_pos > 0.5 else (4, "left")
        offset = (shift, 160 * (height - y_pos))
        text = ax.annotate(label, tuple(points[i]), offset, textcoords="offset points")
        text.set(ha=align, va="center", fontsize=7.5)


def _compute_lowess(x: Floats, y: Floats) -> Floats:
    """Compute the LOWESS curve without robustness iterations, as R does for a glm."""
    with np.errstate(invalid="ignore", divide="ignore"):
        curve = lowess(y, x, it=0, delta=0.01 * np.ptp(x))
    return curve[:: 1 + len(curve) // _MAX_SMOOTHED_POINTS]


def _draw_qq_plot(ax: Axes, residuals: pd.Series, label: str) -> None:
    ordered, n = residuals.sort_values(), len(residuals)
    shift = 3 / 8 if n <= 10 else 1 / 2
    expected = ndtri((np.arange(1, n + 1) - shift) / (n + 1 - 2 * shift))
    draw_scatter(ax, pd.Series(expected, ordered.index), ordered, ordered.abs(), smooth=False)
    if n:
        # Quantile residuals are standard normal, so a line through their quartiles would hide
        # overdispersion.
        lower, upper = (
            ndtri([0.25, 0.75]) if label == _QUANTILE_LABEL else ordered.quantile([0.25, 0.75])
        )
        slope = (upper - lower) / (2 * ndtri(0.75))
        ax.axline((0, (lower + upper) / 2), slope=slope, color=ACCENT, linestyle="--", linewidth=1)
    ax.set(xlabel="Normal quantile", ylabel=label)


def _draw_cook_contours(ax: Axes, rank: int, largest_hat: float) -> None:
    _, right = ax.set_xlim(0, 1.1 * largest_hat or 1)
    bottom, top = ax.set_ylim()
    hat = np.linspace(right / 200, min(right, 1), 100)
    for distance, dashes in ((0.5, "--"), (1, "-.")):
        height = np.sqrt(distance * rank * (1 - hat) / hat)
        if rank and height[-1] < max(top, -bottom):
            style: dict[str, Any] = {"color": PRIMARY, "linestyle": dashes, "linewidth": 0.8}
            ax.plot(hat, height, label=f"Cook's distance {distance}", **style)
            ax.plot(hat, -height, **style)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="lower left", fontsize=7.5, framealpha=0.6, edgecolor="none")
