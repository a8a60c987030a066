"""A DataFrame of estimates or tests that prints with notes."""

import pandas as pd

from cmcformula.report.document import Paragraph, Summary, SummaryMixin, Table
from cmcformula.report.formatting.annotated import AnnotatedFrame
from cmcformula.report.formatting.numbers import format_number, format_numbers, format_p_values
from cmcformula.report.plots.effects import format_value


class EstimateTable(SummaryMixin, AnnotatedFrame):
    """A DataFrame whose printout ends with its `notes`.

    pandas operations on it return a base DataFrame.
    """

    _metadata = ["notes"]  # noqa: RUF012
    notes: tuple[str, ...] = ()

    def summary(self) -> Summary:
        """Return the formatted table, which converts to Markdown, LaTeX and HTML."""
        frame = self.reset_index(drop=self.index.name is None)
        if "p_value" in frame and frame["p_value"].notna().all():
            frame = frame.dropna(axis="columns", how="all")  # statistics that no test has
        rows = list(zip(*(_format_column(column) for _, column in frame.items()), strict=True))
        align = "".join("r" if dtype.kind in "fi" else "l" for dtype in frame.dtypes)
        tables = [Table(list(map(str, frame.columns)), rows, align)] if rows else []
        return Summary([*tables, *map(Paragraph, self.notes)])


def _format_column(column: pd.Series) -> list[str]:
    if column.name == "p_value":
        return [format_p_values([value], 3, na="NaN")[0] for value in column]
    if column.name == "df":
        return [format_number(round(value, 1), na="NaN") for value in column]
    if column.dtype.kind == "f":
        return format_numbers(column, 4, na="NaN")
    return list(map(format_value, column))
