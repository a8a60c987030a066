"""A self-contained HTML page, with no scripts or external resources."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

lazy from jinja2 import Environment, PackageLoader
lazy from matplotlib.figure import Figure

from cmcformula.report.document import Block
from cmcformula.report.plots.canvas import require_matplotlib

# A type alias is evaluated lazily; in a dataclass field, this type would import matplotlib.
type DrawFunction = Callable[[Figure], object]


@dataclass(frozen=True)
class PageFigure:
    """A captioned plot, which `draw` renders on an empty Figure."""

    draw: DrawFunction
    caption: str

    def to_data_url(self) -> str:
        require_matplotlib()
        # A Figure created without pyplot is not displayed in a window or a notebook.
        figure, image = Figure(), io.BytesIO()
        self.draw(figure)
        figure.savefig(image, format="png", dpi=170, facecolor="white")
        return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


@dataclass(frozen=True)
class Section:
    """A heading, followed by its blocks and then its figures."""

    heading: str
    blocks: Sequence[Block] = ()
    figures: Sequence[PageFigure] = ()


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return the HTML of the page."""
    templates = Environment(loader=PackageLoader("cmcformula.report", "."), autoescape=True)
    return templates.get_template("page.html").render(title=title, sections=sections)
