"""A summary as a list of blocks, each of which renders in every output format.

Blocks hold plain text, never markup, so that every string is escaped exactly once, here.
"""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

lazy from tabulate import simple_separated_format, tabulate

from cmcformula.report.escaping import (
    escape_html,
    escape_latex,
    escape_markdown,
    escape_unprintable,
)

WIDTH = 100
_ALIGNMENTS = {"l": "left", "c": "center", "r": "right"}
# LaTeX tables use no packages, so they are split into page-sized chunks, and the font size depends
# on the table width: (maximum characters per line in the article class, size command).
_LATEX_LINES_PER_PAGE = 34
_LATEX_SIZES = ((70, r"\small"), (77, r"\footnotesize"), (86, r"\scriptsize"))
_MIN_LATEX_SIZE = r"\tiny"

type Block = Paragraph | Preformatted | Table


def wrap_text(text: str, width: int = WIDTH, indent: str = "") -> list[str]:
    """Wrap `text` to `width` characters, prefixing continuation lines with `indent`."""
    if len(text) <= width and "\n" not in text:
        return [text]
    return textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False) or [""]


@dataclass(frozen=True)
class Paragraph:
    """A block of prose."""

    text: str

    def to_text(self) -> str:
        return "\n".join(wrap_text(escape_unprintable(self.text)))

    def to_markdown(self) -> str:
        return escape_markdown(self.text)

    def to_latex(self) -> str:
        return r"\noindent " + escape_latex(self.text)

    def to_html(self) -> str:
        return f"<p>{escape_html(self.text)}</p>"


@dataclass(frozen=True)
class Preformatted:
    """Monospaced lines with preserved spacing. Lines wider than the page wrap."""

    text: str
    title: str = ""

    def _wrap_lines(self, width: int = WIDTH) -> list[str]:
        lines = map(escape_unprintable, self.text.splitlines())
        return [part for line in lines for part in wrap_text(line, width, "    ")]

    def to_text(self) -> str:
        title = self.title and escape_unprintable(f"{self.title}:")
        return _join_nonempty("\n", title, "\n".join(self._wrap_lines()))

    def to_markdown(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        body = "\n".join([f"{fence}text", *self._wrap_lines(), fence])
        return _join_nonempty("\n\n", _format_markdown_title(self.title), body)

    def to_latex(self) -> str:
        escaped = (escape_latex(line).replace(" ", "~") for line in self._wrap_lines(80))
        lines = (rf"\mbox{{{line}}}" for line in escaped)
        body = "{\\footnotesize\\ttfamily\\noindent\n" + "\\\\\n".join(lines) + "\\par}"
        return _join_nonempty("\n", _format_latex_title(self.title), body)

    def to_html(self) -> str:
        return f"{_format_html_title(self.title)}<pre>{escape_html(self.text)}</pre>"


@dataclass(frozen=True)
class Table:
    """A table of preformatted cells.

    `align` has one letter per column: "l", "c", "r", or "w" for the one left-aligned column that
    wraps to fit the page. `gap` is the column spacing in plain text. `note` is printed below the
    table. `emphasis` has the indices of the rows that are bold, in formats that support it.
    `indented` has those of the rows whose first cell is indented.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    title: str = ""
    note: str = ""
    gap: int = 2
    emphasis: Sequence[int] = ()
    indented: Sequence[int] = ()
    min_wrapped_width: int = 24

    def _get_alignments(self) -> list[str]:
        return [_ALIGNMENTS[letter] for letter in self.align.replace("w", "l")]

    def _wrap_rows(self, width: int) -> list[list[Sequence[str]]]:
        """Return the wrapped lines of the header and of each row."""
        rows = [[escape_unprintable(cell) for cell in row] for row in (self.header, *self.rows)]
        for i in self.indented:
            rows[i + 1][0] = f"  {rows[i + 1][0]}"
        if "w" not in self.align:
            return [[row] for row in rows]
        index = self.align.index("w")
        widths = _compute_column_widths(rows)
        available = width - sum(widths) + widths[index] - self.gap * (len(widths) - 1)
        wrapped: list[list[Sequence[str]]] = []
        for row in rows:
            first, *rest = wrap_text(row[index], max(available, self.min_wrapped_width), "  ")
            continuation = [[""] * index + [part] + [""] * (len(row) - index - 1) for part in rest]
            wrapped.append([[*row[:index], first, *row[index + 1 :]], *continuation])
        return wrapped

    def to_text(self) -> str:
        # Pass the header as a row, because tabulate pads headers.
        body = tabulate(
            [line for lines in self._wrap_rows(WIDTH) for line in lines],
            tablefmt=simple_separated_format(" " * self.gap),
            colalign=self._get_alignments(),
            disable_numparse=True,
            preserve_whitespace=True,
        )
        title = [Paragraph(f"{self.title}:").to_text()] if self.title else []
        note = [Paragraph(line).to_text() for line in self.note.splitlines()]
        return "\n".join([*title, body, *note])

    def to_markdown(self) -> str:
        rows = [[escape_markdown(cell) for cell in row] for row in self.rows]
        for i in self.emphasis:
            rows[i] = [cell and f"**{cell}**" for cell in rows[i]]
        for i in self.indented:
            rows[i][0] = f"&emsp;{rows[i][0]}"
        body = tabulate(
            rows or [[""] * len(self.header)],
            [escape_markdown(cell) for cell in self.header],
            tablefmt="pipe",
            colalign=self._get_alignments(),
            disable_numparse=True,
        )
        note = escape_markdown(self._strip_note_rule())
        return _join_nonempty("\n\n", _format_markdown_title(self.title), body, note)

    def _wrap_latex_rows(self) -> list[list[Sequence[str]]]:
        """Wrap the rows. In a wide table, a heading such as "OR (95% CI)" takes two lines."""
        wrapped = self._wrap_rows(_LATEX_SIZES[1][0])
        if _choose_latex_size(wrapped) != _LATEX_SIZES[0][1]:
            parts = [cell.partition(" (") for cell in self.header]
            if any(rest for *_, rest in parts):
                wrapped = replace(self, header=[p[0] for p in parts])._wrap_rows(_LATEX_SIZES[1][0])
                wrapped[0].append([escape_unprintable(p[1] + p[2]) for p in parts])
        return wrapped

    @property
    def is_too_wide_for_latex(self) -> bool:
        return _choose_latex_size(self._wrap_latex_rows()) == _MIN_LATEX_SIZE

    def to_latex(self) -> str:
        wrapped = self._wrap_latex_rows()
        header, *rows = (
            [
                r"\quad " * (i in self.indented) + _format_latex_row(line, i in self.emphasis)
                for line in lines
            ]
            for i, lines in enumerate(wrapped, start=-1)
        )
        body = [*lines for lines in rows]
        begin = rf"\noindent\begin{{tabular}}{{@{{}}{self.align.replace('w', 'l')}@{{}}}}"
        style = "{" + _choose_latex_size(wrapped) + r"\tabcolsep=0.4em\def\arraystretch{1.1}"
        parts = [_format_latex_title(self.title), style]
        for start in range(0, max(len(body), 1), _LATEX_LINES_PER_PAGE):
            chunk = body[start : start + _LATEX_LINES_PER_PAGE]
            parts += [begin, r"\hline", *header, r"\hline", *chunk, r"\hline\end{tabular}\par"]
        note = self.note and rf"\smallskip\noindent {escape_latex(self._strip_note_rule())}\par"
        return _join_nonempty("\n", *parts, note, "}")

    def to_html(self) -> str:
        styles = [
            f"text-align:{alignment}" + ";white-space:nowrap" * (letter != "w")
            for alignment, letter in zip(self._get_alignments(), self.align, strict=True)
        ]

        def format_row(cells: Sequence[str], tag: str, index: int = -1) -> str:
            first = styles[0] + ";padding-left:1.6em" * (index in self.indented)
            content = "".join(
                f'<{tag} style="{style}">{escape_html(cell.strip())}</{tag}>'
                for cell, style in zip(cells, [first, *styles[1:]], strict=True)
            )
            bold = index in self.emphasis
            start = '<tr class="chosen" style="font-weight:bold">' if bold else "<tr>"
            return f"{start}{content}</tr>"

        rows = [format_row(row, "td", i) for i, row in enumerate(self.rows)]
        head = f"<thead>{format_row(self.header, 'th')}</thead>"
        body = ["<tbody>", *rows, "</tbody>"] if rows else []
        table = ['<div style="overflow-x:auto"><table>', head, *body, "</table></div>"]
        note = self.note and f"<p><small>{escape_html(self._strip_note_rule())}</small></p>"
        return _join_nonempty("\n", _format_html_title(self.title), *table, note)

    def _strip_note_rule(self) -> str:
        """Return `note` without the leading "---" line that R prints in plain text."""
        return self.note.removeprefix("---\n")


class Summary:
    """A formatted result.

    It prints as plain text, displays as HTML in Jupyter and Quarto, and converts to Markdown,
    LaTeX and HTML. Every format shows the same tables.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = tuple(blocks)

    def __str__(self) -> str:
        return "\n\n".join(block.to_text() for block in self.blocks)

    __repr__ = __str__

    def to_markdown(self) -> str:
        """Return Markdown with pipe tables, for GitHub, Pandoc, Quarto or MyST."""
        return "\n\n".join(block.to_markdown() for block in self.blocks) + "\n"

    def to_latex(self) -> str:
        r"""Return a LaTeX fragment for ``\input``. It requires no packages."""
        return "\n\n\\medskip\n".join(block.to_latex() for block in self.blocks) + "\n"

    def to_html(self) -> str:
        """Return an HTML fragment."""
        body = "\n".join(block.to_html() for block in self.blocks)
        # These classes stop MathJax from parsing dollar signs in names as math delimiters.
        return f'<div class="cmcformula tex2jax_ignore mathjax_ignore">\n{body}\n</div>\n'

    _repr_html_ = to_html


class SummaryMixin(ABC):
    """Uses `summary()` as the text and HTML representation of a result."""

    @abstractmethod
    def summary(self) -> Summary:
        """Return the formatted result."""

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def _join_nonempty(separator: str, *parts: str) -> str:
    return separator.join(part for part in parts if part)


def _compute_column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _choose_latex_size(wrapped: Sequence[Sequence[Sequence[str]]]) -> str:
    """Return the largest font size at which the lines of each row fit the text width."""
    columns = zip(*(line for lines in wrapped for line in lines), strict=True)
    width = sum(max(map(_estimate_latex_width, column)) + 1 for column in columns)
    return next((name for limit, name in _LATEX_SIZES if width <= limit), _MIN_LATEX_SIZE)


def _estimate_latex_width(text: str) -> float:
    """Estimate the width of `text` in a proportional font, in units of a digit's width."""
    return sum(
        0.65 if c in " .,:()il" else 1.5 if c.isupper() or c in "mw%<>=+" else 1 for c in text
    )


def _format_markdown_title(title: str) -> str:
    return title and f"**{escape_markdown(title)}**"


def _format_latex_title(title: str) -> str:
    return title and rf"\noindent\textbf{{{escape_latex(title)}}}\par\nopagebreak\smallskip"


def _format_html_title(title: str) -> str:
    return title and f"<h4>{escape_html(title)}</h4>"


def _format_latex_row(cells: Sequence[str], bold: bool) -> str:
    texts = (escape_latex(cell.strip()) for cell in cells)
    return " & ".join(rf"\textbf{{{text}}}" if bold and text else text for text in texts) + r" \\"
