"""Effect plots: one panel of predictions per term, with a confidence band and a rug."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
lazy from matplotlib.figure import Figure

from cmcformula.errors import CmcError
from cmcformula.report.escaping import escape_mathtext
from cmcformula.report.plots import canvas
from cmcformula.report.plots.canvas import GRID_COLOUR, MAX_RATIO, MUTED, PRIMARY, Floats

_MAX_PANELS = 24
_COLOURS = (*canvas.SERIES_COLOURS, "#a88a1c")
_LINE_STYLES = ("-", *canvas.DASHES)
_ROW_HEIGHT = 2.5
_MAX_HELD_VALUES = 30
_LEGEND_STYLE = {"fontsize": 7.5, "title_fontsize": 8.5, "alignment": "left", "frameon": False}
_LEGEND_SPACING = {"labelspacing": 0.25, "columnspacing": 1, "handletextpad": 0.4}


@dataclass(frozen=True)
class TermEffect:
    """A `table` of fit, conf_low and conf_high at every combination of the values in `axes`.

    `axes[0]` is the horizontal axis, with a `rug` unless it is discrete. `level_totals` has the
    total level count of each column that is truncated to its most frequent levels.
    """

    table: pd.DataFrame
    axes: Sequence[pd.Index]
    rug: pd.Index | None
    level_totals: Mapping[str, int]


@dataclass(frozen=True)
class ModelEffects:
    """A model's effects, with the `reference_values` at which the other columns are fixed.

    If `is_by_category`, the last of each effect's axes is the response category.
    """

    by_term: Mapping[str, TermEffect]
    reference_values: Mapping[str, Any]
    scale: str
    level: float
    is_ratio: bool
    is_by_category: bool
    has_random_effects: bool

    def format_axis_label(self) -> str:
        """Return the `scale` label, noting for a mixed model that the random effects are zero."""
        condition = "\nwith random effects at zero" * self.has_random_effects
        return canvas.truncate_label(self.scale) + condition

    def describe_held_values(self, effects: Iterable[TermEffect]) -> str:
        """Return a sentence with the values that are fixed in any of `effects`; "" if none is."""
        varied = [{axis.name for axis in effect.axes} for effect in effects]
        # A ratio is relative to the reference row, so even the varied columns' values matter.
        always_varied = set() if self.is_ratio else set.intersection(*varied)
        held = {k: v for k, v in self.reference_values.items() if k not in always_varied}
        prefix = (
            "Unless varied, held at" if any(names & held.keys() for names in varied) else "Held at"
        )
        prefix = "Relative to, and otherwise held at," if self.is_ratio else prefix
        return f"{prefix} {format_held_values(held)}." if held else ""


class _Panel(NamedTuple):
    effect: TermEffect
    values: Floats  # shape (points, lines, 3): fit, conf_low, conf_high
    lines: pd.Index | None
    title: str


def plot_effects(effects: ModelEffects, axes: Any = None) -> NDArray[Any]:
    """Draw each panel on one of `axes`, or on new Axes that share their vertical scale."""
    canvas.require_matplotlib()
    groups = [list(_split_panels(e, effects.is_by_category)) for e in effects.by_term.values()]
    if is_new := axes is None or isinstance(axes, Figure):
        panels = [panel for group in _select_largest_effects(groups) for panel in group]
        targets = _create_axes(axes, effects, panels, sum(map(len, groups)))
    else:
        panels, targets = [p for group in groups for p in group], np.asarray(axes, object).ravel()
        n_axes = sum(isinstance(ax, Axes) for ax in targets)
        if not n_axes == len(targets) == len(panels):
            raise CmcError(
                f"these effects need {len(panels)} Axes, not {n_axes}; choose fewer with terms=, "
                "or omit ax="
            )
        targets[0].set_ylabel(effects.format_axis_label())
    values = np.concatenate([panel.values.reshape(-1, 3) for panel in panels])
    limits = _compute_y_limits(values, effects.is_ratio)
    is_shared = effects.is_by_category and is_new
    for ax, panel in zip(targets, panels, strict=True):
        _draw_panel(ax, panel, limits, effects.is_ratio)
        if panel.lines is not None and (ax is targets[0] or not is_shared):
            _draw_legend(ax, panel, is_shared)
        if not is_new and (held := effects.describe_held_values([panel.effect])):
            text = _wrap_note(held, max(int(16 * ax.bbox.width / ax.figure.dpi), 20))
            location: dict[str, Any] = {"xycoords": ax.xaxis.label, "textcoords": "offset points"}
            ax.annotate(text, (0.5, 0), (0, -3), ha="center", va="top", fontsize=7.5, **location)
    return targets


def _split_panels(effect: TermEffect, by_category: bool) -> Iterator[_Panel]:
    """Yield panels with one line per response category, or else per value of the second column.

    Each combination of values of the remaining columns is one panel.
    """
    _, *others = effect.axes
    values = effect.table.to_numpy().reshape(*map(len, effect.axes), 3)
    if not others:
        yield _Panel(effect, values[:, None], None, "")
        return
    index = len(others) - 1 if by_category else 0
    lines, values = others.pop(index), np.moveaxis(values, 1 + index, -2)
    for cell in product(*(range(len(axis)) for axis in others)):
        labels = (f"{a.name} = {format_value(a[i])}" for a, i in zip(others, cell, strict=True))
        yield _Panel(effect, values[:, *cell], lines, ", ".join(labels))


def _select_largest_effects(groups: list[list[_Panel]]) -> list[list[_Panel]]:
    """Select the effects with the largest fitted range, up to _MAX_PANELS, preserving order."""
    fits = [group[0].effect.table["fit"] for group in groups]
    ranges = np.nan_to_num([fit.max() - fit.min() for fit in fits])
    order = np.argsort(-ranges, kind="stable")
    count = np.searchsorted(np.cumsum([len(groups[i]) for i in order]), _MAX_PANELS, "right")
    return [groups[i] for i in sorted(order[: max(int(count), 1)])]


def _create_axes(
    figure: Figure | None, effects: ModelEffects, panels: Sequence[_Panel], total: int
) -> NDArray[Any]:
    count = len(panels)
    has_legends = not effects.is_by_category and any(panel.lines is not None for panel in panels)
    n_cols = min(count, 2 if count == 4 or has_legends else 3)
    n_rows, height = ceil(count / n_cols), _ROW_HEIGHT + 0.7 * has_legends
    figure = canvas.prepare_figure(figure, max(height * n_rows + 0.5, 4 if count < 3 else 3.3))
    grid = figure.add_gridspec(n_rows, n_cols)
    targets = np.array([figure.add_subplot(grid[i]) for i in range(count)], dtype=object)
    for i, ax in enumerate(targets):
        ax.tick_params(labelleft=i % n_cols == 0, which="both")
    figure.supylabel(effects.format_axis_label(), fontsize=10)
    notes = [f"Fitted effects, with {100 * effects.level:g}% intervals."]
    if count < total:
        notes.append(f"The strongest {count} of {total} panels.")
    notes.append(effects.describe_held_values(panel.effect for panel in panels))
    title = _wrap_note(" ".join(notes).strip(), 105)
    figure.suptitle(title, x=0.01, ha="left", fontsize=9)
    return targets


def _wrap_note(text: str, width: int) -> str:
    """Escape `text` and wrap it to `width` characters, keeping each "name = value" on one line."""
    joined = text.replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}")
    lines = textwrap.fill(joined, width, break_on_hyphens=False)
    return escape_mathtext(lines.replace("\N{NO-BREAK SPACE}", " "))


def _compute_y_limits(values: Floats, is_ratio: bool) -> tuple[float, float]:
    """Return y limits that cover all estimates, and the intervals unless they are much wider."""
    if is_ratio:
        values = np.log(values.clip(1 / MAX_RATIO, MAX_RATIO))
    fit, finite = values[:, 0][np.isfinite(values[:, 0])], values[np.isfinite(values)]
    low, high = (fit.min(), fit.max()) if len(fit) else (0.0, 1.0)
    if len(fit):
        widths = values[:, 2] - values[:, 1]
        median = np.median(widths[np.isfinite(widths)]) if np.isfinite(widths).any() else 0
        padding = max(high - low, min(2 * median, 10 * max(high - low, abs(high), abs(low))))
        low, high = max(finite.min(), low - padding), min(finite.max(), high + padding)
    margin = 0.05 * (high - low) or 0.05 * abs(high) or 0.5
    low, high = low - 1.5 * margin, high + margin
    return (np.exp(low), np.exp(high)) if is_ratio else (low, high)


def _draw_panel(ax: Axes, panel: _Panel, limits: tuple[float, float], is_ratio: bool) -> None:
    effect, count = panel.effect, panel.values.shape[1]
    x_values = effect.axes[0]
    if is_ratio:
        ax.set_yscale("log")
        canvas.set_log_ticks(ax.yaxis, limits[1] / limits[0])
        ax.axhline(1, color=MUTED, linestyle=":", linewidth=1)
    ax.set_ylim(limits)
    styles = zip(range(count), cycle(_COLOURS), cycle(_LINE_STYLES), cycle(canvas.MARKERS))
    for i, colour, line, marker in styles:
        fit, (low, high) = panel.values[:, i, 0], panel.values[:, i, 1:].T.clip(*limits)
        if effect.rug is None:
            x = np.arange(len(x_values)) + (i - (count - 1) / 2) * min(0.12, 0.7 / count)
            ax.vlines(x, low, high, color=colour, linewidth=1.2)
            ax.plot(x, fit, marker=marker, ls=line, lw=0.6, color=colour, ms=4.5, gid="fit")
        else:
            ax.fill_between(x_values, low, high, color=colour, alpha=0.15, linewidth=0)
            ax.plot(x_values, fit, linestyle=line, color=colour, linewidth=1.6, gid="fit")
    if effect.rug is None:
        _label_levels(ax, [format_value(value) for value in x_values])
    else:
        _draw_rug(ax, effect.rug)
    if np.isnan(panel.values[..., 0]).all():
        text = "Not estimable:\naliased with other terms"
        ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", fontsize=8.5)
    ax.set_xlabel(_format_axis_label(effect, x_values), fontsize=9.5)
    title = escape_mathtext(textwrap.fill(panel.title, 34, max_lines=3))
    ax.set_title(title, loc="left", fontsize=8.5)
    ax.tick_params(axis="y", labelsize=8.5)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color=GRID_COLOUR)


def _format_axis_label(effect: TermEffect, axis: pd.Index) -> str:
    total = effect.level_totals.get(axis.name)
    name = canvas.truncate_label(axis.name, 28)
    return f"{name}\n({len(axis)} commonest of {total:,})" if total else name


def _draw_rug(ax: Axes, values: pd.Index) -> None:
    heights = np.zeros(len(values)) + 0.02
    style: dict[str, Any] = {"color": PRIMARY, "ms": 5, "mew": 0.5, "alpha": 0.6}
    ax.plot(values, heights, "|", transform=ax.get_xaxis_transform(), **style)
    if isinstance(values, pd.DatetimeIndex):
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        ax.locator_params(axis="x", nbins=4)
    ax.tick_params(axis="x", labelsize=8.5)


def _label_levels(ax: Axes, names: list[str]) -> None:
    points = 72 * ax.bbox.width / ax.figure.dpi / len(names)
    # A long name wraps at its spaces if two lines suffice and fit; otherwise it is truncated.
    wrapped = [textwrap.wrap(n, 16, break_long_words=False) if points > 30 else [] for n in names]
    lines = [
        [canvas.truncate_label(line, 16) for line in (parts if len(parts) == 2 else [name])]
        for name, parts in zip(names, wrapped, strict=True)
    ]
    labels = ["\n".join(parts) for parts in lines]
    style: dict[str, Any] = {"fontsize": np.clip(0.9 * points, 4, 8.5)}
    if 5.5 * max(len(line) for parts in lines for line in parts) > points:
        style |= {"rotation": 45 if points > 14 else 90, "ha": "right", "va": "center"}
    ax.set_xticks(range(len(names)), labels, rotation_mode="anchor", **style)
    ax.set_xlim(-0.5, len(names) - 0.5)


def _draw_legend(ax: Axes, panel: _Panel, is_shared: bool) -> None:
    """Draw the legend outside the data area: above the panel, or below the figure if shared."""
    assert panel.lines is not None
    names = [canvas.truncate_label(format_value(value), 20) for value in panel.lines]
    title = _format_axis_label(panel.effect, panel.lines).replace("\n", " ")
    owner: Any = ax.figure if is_shared else ax
    location: dict[str, Any] = {"loc": "outside lower center"}
    if not is_shared:
        location = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        title = f"{ax.get_title('left')}\n{title}".strip()
        ax.set_title("", loc="left")
    points = 72 * owner.bbox.width / ax.figure.dpi
    handles = [line for line in ax.lines if line.get_gid() == "fit"]
    column_count = max(int(points // (30 + 4.2 * max(map(len, names)))), 1)
    style = _LEGEND_STYLE | _LEGEND_SPACING | location
    owner.legend(handles, names, title=title, ncols=column_count, **style)


def format_held_values(values: Mapping[str, Any]) -> str:
    """Format column values as "age = 50, sex = F"."""
    items = [f"{name} = {format_value(value)}" for name, value in values.items()]
    suffix = f" and {len(items) - _MAX_HELD_VALUES} more" * (len(items) > _MAX_HELD_VALUES)
    return ", ".join(items[:_MAX_HELD_VALUES]) + suffix


def format_value(value: Any) -> str:
    if pd.isna(value):
        return "NA"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() or abs(value) > 1e3 else f"{value:.4g}"
    return str(value).removesuffix(" 00:00:00")
