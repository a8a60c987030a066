"""Checks on variables before encoding: invalid text, constant columns and data warnings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from cmcformula.formula.coding.encoding import RowIndexer
from cmcformula.formula.coding.text_checks import (
    find_level_warnings,
    find_text_warnings,
    validate_not_identifier,
)
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.parsing.syntax import Node
from cmcformula.numerics.linalg import Floats

_ROW_LABELS = re.compile(r"Unnamed: 0(\.\d+)?|rownames|index|level_0|")


def find_constant_columns(
    frame: EvaluationFrame, dot_variables: Sequence[Node], rows: RowIndexer, intercept: bool
) -> list[str]:
    """List the `dot_variables` that are all missing or constant on `rows`."""
    names = []
    first_two = slice(2) if isinstance(rows, slice) else rows[:2]
    for node in dot_variables:
        vector = frame.get_column(node.value)
        start = vector.values[first_two].tolist()
        if abs(start[0] - start[-1]) > 0:
            continue
        values = vector.values[rows]
        values = values[~np.isnan(values)]
        # Without an intercept, a non-zero constant column acts as one, so it is retained.
        is_intercept = not intercept and not vector.is_categorical and values.any()
        if (values == values[:1]).all() and not is_intercept:
            names.append(node.value)
    return names


def validate_text_columns(
    frame: EvaluationFrame, nodes: Iterable[Node], dot_variables: Sequence[Node]
) -> None:
    for node in nodes:
        if node.kind == "name" or node.is_call("I"):
            frame.get_variable(node).validate_text(node.text)
    for node in dot_variables:
        if (vector := frame.get_column(node.value)).kind == "text":
            validate_not_identifier(node.text, vector.levels, vector.count_levels())


def find_data_warnings(
    frame: EvaluationFrame, nodes: Sequence[Node], dot_variables: Sequence[Node], rows: RowIndexer
) -> Iterator[str]:
    """Yield warnings about probable data entry and file import errors."""
    columns = {name: frame.get_column(name) for node in nodes for name in frame.find_columns(node)}
    yield from find_label_warnings(columns.items())
    for node in nodes:
        if node.kind == "name" and (vector := frame.get_variable(node)).kind == "text":
            yield from find_text_warnings(node.text, vector.levels, vector.count_levels())
    for node in dot_variables:
        if _ROW_LABELS.fullmatch(node.value) and _is_row_index(columns[node.value]):
            yield (
                f"'.' includes {node.text}, which looks like row numbers; exclude it with '. - "
                f"{node.text}', or read the file with index_col=0"
            )
    if _has_totals_row((v.values for v in columns.values() if v.kind == "number"), rows):
        yield "the last row looks like the totals of the others; if so, remove it"
    if _has_shifted_columns(frame.table):
        yield (
            f"the last column, {frame.table.columns[-1]}, is empty; if the file's rows end with a "
            "separator, every column is shifted by one, so read it with index_col=False"
        )


def find_label_warnings(variables: Iterable[tuple[str, Vector]]) -> Iterator[str]:
    for label, vector in variables:
        if vector.is_labelled:
            yield from find_level_warnings(label, vector.find_used_levels())


def _has_shifted_columns(table: pd.DataFrame) -> bool:
    """Detect rows one field longer than the header: read_csv uses the first as the index."""
    if table.empty or table.index.name is not None or table.index.equals(pd.RangeIndex(len(table))):
        return False
    last = table.iloc[:, -1]
    return last.dtype == float and last.isna().all() and not str(last.name).startswith("Unnamed")


def _is_row_index(vector: Vector) -> bool:
    values = vector.values[~vector.is_missing()]
    return bool((values == np.floor(values)).all()) and len(np.unique(values)) == len(values)


def _has_totals_row(columns: Iterable[Floats], rows: RowIndexer) -> bool:
    """Return whether the last row is the sum in the first two `columns` where it is non-zero."""
    tested = list(islice((column for column in columns if column[-1] != 0), 2))
    if len(tested) < 2 or (row_count := len(tested[0])) < 6:
        return False
    with np.errstate(all="ignore"):
        is_total = all(abs(np.nansum(c[:-1]) - c[-1]) <= 1e-4 * abs(c[-1]) for c in tested)
    return is_total and (isinstance(rows, slice) or rows[-1] == row_count - 1)
