"""A design that keeps the rows whose predictors are missing, and its completed versions."""

from dataclasses import replace

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.encoding import RowIndexer, Variable
from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.design.model_design import Design
from cmcformula.formula.design.model_frame import ModelFrame
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.parsing.syntax import parse_formula

_MISSINGNESS_FUNCTIONS = ("is.na", "addNA")


def find_imputed_columns(design: Design) -> dict[str, int]:
    """Return the missing count of each column that makes a predictor missing in `design`."""
    frame, rows, counts = design.spec.frame, design.positions, {}
    for columns in design.spec.column_specs:
        for node in columns.nodes.values():
            is_undefined = frame.get_variable(node).is_missing()[rows]
            for name in frame.find_columns(node) if is_undefined.any() else ():
                if ((is_missing := frame.get_column(name).is_missing()[rows]) & is_undefined).any():
                    counts[name] = int(is_missing.sum())
    for node in (part for root in design._nodes for part in root.walk_tree()):
        is_test = any(map(node.is_call, _MISSINGNESS_FUNCTIONS))
        if is_test and (names := sorted(counts.keys() & set(node.iter_names()))):
            raise CmcError(
                f"{node.text} depends on whether {names[0]} is missing, but na_action='impute' "
                f"fills in {names[0]}; remove {node.text}, or compute it as a column"
            )
    return counts


def count_recoverable_rows(design: Design) -> int:
    """Count the dropped rows that are complete in the variables that `design` still has."""
    if not design.n_dropped:
        return 0
    inputs = replace(design._source, na_error_hint=None)
    try:
        row_count = ModelFrame(inputs, design._response, parse_formula(design.formula)[1]).n_rows
    except CmcError:  # as when a variable is infinite in one of those rows
        return 0
    return row_count - len(design.response)


def fill_placeholders(design: Design) -> Design:
    """Return `design` with zeros for missing random slopes, so that a likelihood can bind it."""

    def fill_columns(columns: ColumnSpec) -> ColumnSpec:
        variables = {
            label: Variable(label, replace(v.vector, values=np.nan_to_num(v.vector.values)))
            for label, v in columns.variables.items()
        }
        return replace(columns, variables=variables)

    random = tuple(replace(spec, columns=fill_columns(spec.columns)) for spec in design._random)
    return replace(design, _random=random)


def complete_design(design: Design, table: pd.DataFrame) -> Design:
    """Return `design` on `table`, a completed version of its data, in the same levels and bases."""
    original = design._source.frame
    frame = EvaluationFrame(table, original.functions)
    frame.states, frame.is_pruned = original.states, original.is_pruned
    rows = design.positions
    return replace(
        design,
        _source=replace(design._source, frame=frame, keeps_incomplete=False),
        _fixed=evaluate_columns(design._fixed, frame, rows),
        _random=tuple(
            replace(spec, columns=evaluate_columns(spec.columns, frame, rows))
            for spec in design._random
        ),
    )


def restore_incomplete(completed: Design, incomplete: Design) -> Design:
    """Return `completed` with the data of `incomplete`, as the start of an `update_formula`."""
    source = replace(completed._source, frame=incomplete._source.frame, keeps_incomplete=True)
    return replace(completed, _source=source)


def evaluate_columns(columns: ColumnSpec, frame: EvaluationFrame, rows: RowIndexer) -> ColumnSpec:
    """Return `columns` with the values of `frame`, which must be defined in `rows`."""
    variables = {}
    for label, variable in columns.variables.items():
        vector = frame.get_variable(columns.nodes[label])
        if variable.vector.is_categorical:
            vector = vector.to_factor().recode_levels(variable.vector.levels)
        if not np.isfinite(vector.values[rows]).all():
            raise CmcError(
                f"{label} is undefined at some imputed values; compute it as a column, so that it "
                "is imputed directly"
            )
        variables[label] = Variable(label, replace(variable.vector, values=vector.values))
    return replace(columns, variables=variables)
