"""The layout of the table that `make_table` returns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pandas as pd

from cmcformula.report.document import WIDTH, Block, Paragraph, Summary, Table

_ABBREVIATIONS = {"Odds ratio": "OR", "Hazard ratio": "HR", "Risk ratio": "RR"}
_MIN_P_VALUE = 0.001


@dataclass(frozen=True)
class TableStyle:
    """`measure` names the estimates, and `baseline` a multinomial model's reference category."""

    measure: str
    is_ratio: bool
    level: float
    is_rating: bool
    response: str
    baseline: str
    events_heading: str


class PublicationTable(Summary):
    """A model's table for a paper. It prints and converts as any `Summary` does.

    Attributes
    ----------
    data : DataFrame
        The unrounded values, with a row for each level of each term: `term`, `label`, `level`, any
        `y_level`, `n`, any of `events`, `exposure` and `weight`, `estimate`, `conf_low`,
        `conf_high`, the term's `p_value`, and `status`, which is empty or the reason that a row
        has no estimate. Crude fits add the last five columns with the prefix ``crude_``. An
        average's table has `importance` in place of `p_value`.
    notes : tuple of str
        The sentences of the footnote.
    """

    def __init__(
        self, data: pd.DataFrame, totals: pd.Series, style: TableStyle, notes: Sequence[str]
    ) -> None:
        self.data, self.notes, self._style = data, tuple(notes), style
        headings = {"n": "N", "events": style.events_heading}
        self._counts = {
            k: headings.get(k, k.title())
            for k in ("n", "events", "exposure", "weight")
            if k in data
        }
        summary = "; ".join(
            f"{self._counts[str(k)]}: {_format_amount(v)}" for k, v in totals.items()
        )
        # Beside crude columns, the heading "Rate ratio" would make the table too wide.
        abbreviations = _ABBREVIATIONS | ({"Rate ratio": "RR"} if "crude_estimate" in data else {})
        abbreviation = abbreviations.get(style.measure)
        self._measure = abbreviation or style.measure
        legend = [f"{abbreviation}: {style.measure.lower()}."] * bool(abbreviation)
        self._note = " ".join([f"{summary}.", *legend, *notes])
        prefixes = ["crude_", ""] if "crude_estimate" in data else [""]
        super().__init__(self._build_blocks([prefixes]))
        # The crude and adjusted columns as separate tables, for a page that is too narrow.
        self._stacked = Summary(self._build_blocks([[prefix] for prefix in prefixes]))

    def __str__(self) -> str:
        text = super().__str__()
        return str(self._stacked) if max(map(len, text.splitlines())) > WIDTH else text

    __repr__ = __str__

    def to_latex(self) -> str:
        r"""Return a LaTeX fragment for ``\input``. It requires no packages."""
        is_wide = any(isinstance(b, Table) and b.is_too_wide_for_latex for b in self.blocks)
        return self._stacked.to_latex() if is_wide else super().to_latex()

    def _build_blocks(self, panels: Sequence[Sequence[str]]) -> Iterator[Block]:
        """Yield a table for each response category and each list of column prefixes in `panels`."""
        style, data = self._style, self.data
        if data.empty:
            yield Paragraph(f"The model of {style.response} has no terms. {self._note}")
            return
        categories = data.groupby("y_level", sort=False) if "y_level" in data else [(None, data)]
        tables = [(y_level, rows, panel) for y_level, rows in categories for panel in panels]
        for index, (y_level, rows, prefixes) in enumerate(tables, 1):
            title = (
                "" if y_level is None else f"{style.response}: {y_level} against {style.baseline}"
            )
            yield self._build_table(rows, prefixes, title, self._note * (index == len(tables)))

    def _build_table(
        self, data: pd.DataFrame, prefixes: Sequence[str], title: str, note: str
    ) -> Table:
        style, header = self._style, ["Term", *self._counts.values()]
        measure, is_average = self._measure, "importance" in data
        heading = "Importance" if is_average else "p"
        for prefix in prefixes:
            name = measure
            if "crude_estimate" in data:
                name = measure if measure.isupper() else measure.lower()
                name = f"{'Crude' if prefix else 'Adjusted'} {name}"
            header += [f"{name} ({100 * style.level:g}% CI)", heading]
        rows: list[list[str]] = []
        indented = []
        for _, group in groupby(data.to_dict("records"), key=lambda record: record["term"]):
            first, *others = records = list(group)
            p_values = [
                f"{first['importance']:.2f}"
                if is_average
                else _format_p_value(first[f"{prefix}p_value"])
                for prefix in prefixes
            ]
            if not (others or first["level"]):
                rows.append([first["label"], *self._format_cells(first, prefixes, p_values)])
                continue
            blanks = [""] * len(self._counts)
            rows.append([first["label"], *blanks, *(*("", p) for p in p_values)])
            for record in records:
                indented.append(len(rows))
                rows.append(
                    [record["level"], *self._format_cells(record, prefixes, [""] * len(prefixes))]
                )
        align = "w" + "r" * (len(header) - 1)
        return Table(header, rows, align, title, note, indented=indented, min_wrapped_width=16)

    def _format_cells(
        self, record: Any, prefixes: Sequence[str], p_values: Sequence[str]
    ) -> list[str]:
        cells = [_format_amount(record[name]) for name in self._counts]
        for prefix, p_value in zip(prefixes, p_values, strict=True):
            values = (
                record[prefix + name] for name in ("estimate", "conf_low", "conf_high", "status")
            )
            cells += [self._format_estimate(*values), p_value]
        return cells

    def _format_estimate(self, estimate: float, low: float, high: float, status: str) -> str:
        style = self._style
        if status == "reference":
            return f"{estimate:.0f} ({'base' if style.is_rating else 'reference'})"
        if status == "separated" and not math.isnan(estimate):
            sign, limit = (">", low) if estimate == math.inf else ("<", high)
            return f"separated ({sign} {_format_value(limit, 2, True)})"
        if status:
            return "not shown" if status == "omitted" else status
        # Use enough decimals to show the interval's width to two digits.
        width = high - low if 0 < high - low < math.inf else abs(estimate) or 1
        decimals = 1 - math.floor(math.log10(width)) if math.isfinite(width) else 0
        decimals = max(decimals, 2 + style.is_rating) if style.is_ratio else max(decimals + 1, 0)
        texts = [_format_value(value, decimals, style.is_ratio) for value in (estimate, low, high)]
        return f"{texts[0]} (no interval)" if math.isnan(low) else "{} ({}, {})".format(*texts)


def _format_value(value: float, decimals: int, is_ratio: bool) -> str:
    if not math.isfinite(value):
        return "NA" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    is_small = is_ratio and 0 < value < 10.0 ** (1 - decimals)
    if is_small or abs(value) >= 1e7 or (decimals > 6 and abs(value) < 1e-3):
        return f"{value:#.2g}" if is_small else f"{value:.2e}"
    return f"{value:z.{0 if is_ratio and decimals < 4 and value >= 100 else decimals}f}"


def _format_amount(value: float) -> str:
    is_integer = value >= 1000 or abs(value - round(value)) < 1e-6 * value or not value
    return f"{value:,.0f}" if is_integer else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _format_p_value(value: float) -> str:
    return (
        "" if math.isnan(value) else f"<{_MIN_P_VALUE}" if value < _MIN_P_VALUE else f"{value:.3f}"
    )
