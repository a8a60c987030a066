"""Shared plotting utilities: figures, axes, colours and scales."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import AutoLocator, LogLocator, NullLocator

from cmcformula.errors import CmcError
from cmcformula.report.escaping import escape_mathtext

# Axes to draw on, an empty figure to size and fill, or None for a new pyplot figure.
type Canvas = Axes | Figure | None
type Floats = NDArray[np.float64]

# The colours differ in lightness, and each is redundant with a marker shape or a position.
PRIMARY, ACCENT, MUTED, GRID_COLOUR = "#1b2a41", "#c8501e", "#8b97a6", "#e4e8ed"
SERIES_COLOURS = (PRIMARY, ACCENT, "#2f7fb8", "#3c8a5a", "#8a5aa8")
MARKERS = "osD^vP*X<>ph"
DASHES = ("--", ":", "-.", (0, (8, 2, 1, 2, 1, 2)))
WIDTH, HEIGHT = 7.5, 4.4
MAX_LABEL_LENGTH = 42
# The maximum plotted ratio: exp() of a separated coefficient would overflow the axis range.
MAX_RATIO = 1e6


def prepare_figure(figure: Figure | None, height: float) -> Figure:
    """Size the empty `figure`, or a new one, to WIDTH by `height` inches, and return it."""
    if figure is None:
        require_matplotlib()
        figure = pyplot.figure()
    figure.set_size_inches(WIDTH, height)
    figure.set_layout_engine("constrained")
    return figure


def require_matplotlib() -> None:
    """Raise CmcError with installation instructions if matplotlib is missing."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise CmcError("plots need matplotlib; run: pip install matplotlib") from error


def prepare_axes(canvas: Canvas, rows: int | None = None) -> Axes:
    """Return the Axes to draw on. A new Axes is tall enough for `rows` labelled rows."""
    require_matplotlib()
    if isinstance(canvas, Axes):
        return canvas
    if not (canvas is None or isinstance(canvas, Figure)):
        raise CmcError(f"ax must be one matplotlib Axes, not {type(canvas).__name__}")
    height = HEIGHT if rows is None else 1.4 + max(0.16 * rows, min(0.34 * rows, 4.0), 1.0)
    ax = prepare_figure(canvas, height).add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def prepare_panels(axes: Any, rows: int) -> NDArray[Any]:
    """Return `axes` as an array of 2 * `rows` Axes, creating them if it is a Figure or None."""
    require_matplotlib()
    if axes is None or isinstance(axes, Figure):
        axes = prepare_figure(axes, 3.2 * rows).subplots(rows, 2)
    panels = np.asarray(axes, dtype=object)
    n_axes = sum(isinstance(ax, Axes) for ax in panels.flat)
    if not n_axes == panels.size == 2 * rows:
        raise CmcError(
            f"the diagnostics need {2 * rows} Axes, as from plt.subplots({rows}, 2), not {n_axes}"
        )
    for ax in panels.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return panels


def truncate_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Escape `text` as a label, with an ellipsis in the middle if it exceeds `max_length`."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - max_length // 2 :]}"
    return escape_mathtext(text)


def label_rows(ax: Axes, names: Iterable[str]) -> None:
    """Label rows 0, 1, ... from the top, with a font size that fits the Axes."""
    labels = [truncate_label(name) for name in names]
    points = 72 * ax.bbox.height / ax.figure.dpi / max(len(labels), 1)
    ax.set_yticks(range(len(labels)), labels, fontsize=np.clip(0.85 * points, 4, 9.5))
    ax.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def label_axes(ax: Axes, title: str, **properties: Any) -> Axes:
    """Set the left-aligned `title` and the `properties`, such as xlabel, and return `ax`."""
    ax.set(**properties)
    ax.set_title(title, loc="left")
    return ax


def label_sizes(ax: Axes, title: str, **properties: Any) -> Axes:
    """Call `label_axes` with the model size on the horizontal axis, which has integer ticks."""
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    xlabel = "Model size (coefficients besides the intercept)"
    return label_axes(ax, title, xlabel=xlabel, **properties)


def set_asinh_scale(ax: Axes, threshold: float, top: float) -> None:
    """Scale the y axis from 0 to `top`: linear up to about `threshold`, logarithmic above it."""
    if top > 5 * threshold:
        ax.set_yscale("asinh", linear_width=threshold / 2)
        steps = (1, 2, 5) if top < 1e3 * threshold else (1,)
        ticks = np.outer(10.0 ** np.arange(np.ceil(np.log10(top)) + 1), steps).ravel()
        ticks = np.append(0, ticks[(ticks > threshold / 6) & (ticks <= top)])
        ax.set_yticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        ax.set_yticks([], minor=True)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color=GRID_COLOUR)


def set_log_ticks(axis: Axis, span: float) -> None:
    """Set decimal tick labels on a logarithmic axis whose limits have the ratio `span`."""
    multiples = (1, 2, 5) if span < 1e3 else (1,)
    axis.set_major_locator(AutoLocator() if span < 8 else LogLocator(subs=multiples))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def add_side_legend(ax: Axes) -> None:
    """Add a legend to the right of `ax`, outside the data area."""
    location: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    ax.legend(**location, borderaxespad=0, frameon=False, fontsize=8.5, labelspacing=0.7)
