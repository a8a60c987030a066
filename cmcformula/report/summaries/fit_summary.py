"""Shared blocks of the printouts of a fitted model, in R's layout."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pandas as pd

from cmcformula.report.document import WIDTH, Block, Paragraph, Preformatted, Table
from cmcformula.report.formatting.numbers import format_coefficient_table, format_numbers

_TIDY_COLUMNS = ("estimate", "std_error", "statistic", "p_value")


def build_coefficient_block(
    names: Sequence[str], tidy: pd.DataFrame, letter: str, title: str
) -> Block:
    """Build R's coefficient table with t or z tests, from the result of ``Fit.tidy``."""
    if not names:
        return Paragraph("No Coefficients")
    if aliased := int(tidy["estimate"].isna().sum()):
        title += f" ({aliased} not defined because of singularities)"
    header = ["Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)"]
    columns = [tidy[name].to_numpy() for name in _TIDY_COLUMNS if name in tidy]
    count = len(columns)
    return format_coefficient_table(header[:count], names, columns, "eetp"[:count], title=title)


def build_estimate_block(
    names: Sequence[str], coef: Iterable[float], title: str = "Coefficients"
) -> Block:
    """Build a block of coefficient estimates, without standard errors."""
    if not names:
        return Paragraph("No coefficients")
    return Preformatted(format_named_values(names, format_numbers(coef, 4)), title)


def append_note(block: Block, note: str) -> Block:
    """Return the coefficient `block` with `note` directly below it."""
    if not note:
        return block
    if isinstance(block, Table):
        return replace(block, note=f"{note}\n{block.note}".strip())
    if isinstance(block, Preformatted):
        return replace(block, text=f"{block.text}\n{note}")
    return Paragraph(note)


def format_named_values(names: Sequence[str], cells: Sequence[str]) -> str:
    """Format `cells` below their `names`, wrapped to the page width."""
    width = max(map(len, [*names, *cells]))
    n_columns = max(WIDTH // (width + 2), 1)
    return "\n".join(
        "  ".join(text.rjust(width) for text in line[start : start + n_columns])
        for start in range(0, len(names), n_columns)
        for line in (names, cells)
    )


def format_dropped_rows(count: int) -> list[str]:
    rows = "1 observation" if count == 1 else f"{count} observations"
    return [f"  ({rows} deleted due to missingness)"] if count else []
