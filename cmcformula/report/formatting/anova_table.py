"""Analysis of deviance tables: data frames that print as R's do."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from cmcformula.report.document import Preformatted, Summary, SummaryMixin
from cmcformula.report.formatting.annotated import AnnotatedFrame
from cmcformula.report.formatting.numbers import format_coefficient_table

_COLUMN_KINDS = {"F": "t", "F value": "t", "Cp": "t"}


class AnovaTable(SummaryMixin, AnnotatedFrame):
    """A DataFrame with R's column names that prints as R's ``anova`` objects do.

    pandas operations on it return a base DataFrame.
    """

    _metadata = ["heading", "digits"]  # noqa: RUF012
    heading = ""
    digits = 5

    def summary(self) -> Summary:
        """Return the formatted table, which converts to Markdown, LaTeX and HTML."""
        numbers = self.select_dtypes("number")
        header = [str(name) for name in numbers.columns]
        kinds = "".join("p" if h.startswith("Pr(") else _COLUMN_KINDS.get(h, "z") for h in header)
        names, columns = map(str, self.index), list(numbers.to_numpy(dtype=float).T)
        table = format_coefficient_table(header, names, columns, kinds, digits=self.digits, na="")
        return Summary([Preformatted(self.heading), table] if self.heading else [table])


def build_anova_table(
    columns: Mapping[str, ArrayLike], rows: Iterable[Any], heading: str
) -> AnovaTable:
    table = AnovaTable(columns, index=list(rows))
    table.heading = heading
    return table
