"""Removes rare level names and data values from a serialized DesignSpec."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.design.serialization import (
    deserialize_spec,
    read_basis,
    serialize_spec,
    write_basis,
)
from cmcformula.formula.design.spec import DesignSpec
from cmcformula.formula.evaluation.frame import EvaluationFrame, list_subexpressions
from cmcformula.formula.evaluation.rows import Positions
from cmcformula.formula.parsing.syntax import Node
from cmcformula.json_values import JsonObject
from cmcformula.numerics.linalg import Floats

# Without data_values=True, a saved model omits groups and strata with fewer rows.
MIN_ROW_COUNT = 5
# A sum over 1 case is that case, and either of 2 cases can subtract itself to obtain the other.
MIN_CASE_COUNT = 3

_MOMENT_FUNCTIONS = ("scale", "center", "poly", "polym", "mean", "sum")


def redact_spec(
    spec: DesignSpec, rows: Positions, case_counts: Floats
) -> tuple[JsonObject, set[str], bool]:
    """Serialize `spec` without rare levels; `case_counts` belongs to the fitted `rows`.

    Also return the removed levels, and whether prediction for some fitted row needs one of them.
    """
    serialized = serialize_spec(spec)
    frame, parts = spec.frame, list_subexpressions(spec.iter_nodes())
    literals = {format_level(part.value) for part in parts if part.kind in ("string", "number")}
    operands = {operand.text for part in parts for operand in part.operands}
    variables = (spec.response, *(node for c in spec.column_specs for node in c.nodes.values()))
    variable_parts = {part.text for part in list_subexpressions(variables)}
    removed: set[str] = set()

    def redact_levels(entry: JsonObject, frequent: Collection[str], keeps_indices: bool) -> None:
        levels = []
        for index, level in enumerate(entry["levels"]):
            if level in frequent or level in literals:
                levels.append(level)
                continue
            removed.add(level)
            if keeps_indices:  # as.numeric(f), f > "b" and labels= depend on the indices
                levels.append(f"<withheld {index + 1}>")
        entry["levels"] = levels

    for part in {part.text: part for part in parts}.values():
        counts = case_counts if part.text in variable_parts else None
        column = serialized["columns"].get(part.value) if part.kind == "name" else None
        if column and column["kind"] in ("factor", "ordered"):
            frequent = _find_frequent_levels(frame, [part], rows, counts)
            redact_levels(column, frequent, part.text in operands)
        for entry in _iterate_dicts(serialized["states"].get(part.text, {})):
            if entry.get("levels") and entry.get("kind") != "logical":
                frequent = _find_frequent_levels(frame, [part, *part.operands], rows, counts)
                redact_levels(entry, frequent, True)
            if "basis" in entry:
                entry["basis"] = write_basis(read_basis(entry["basis"]).rebase_on_gauss_nodes())
    if serialized == serialize_spec(spec):
        return serialized, removed, False
    redacted = deserialize_spec(serialized, frame.functions)
    return serialized, removed, _compare_specs(spec, redacted, rows)


def _iterate_dicts(state: JsonObject) -> Iterator[JsonObject]:
    yield state
    for value in state.values():
        if isinstance(value, dict):
            yield from _iterate_dicts(value)


def _find_frequent_levels(
    frame: EvaluationFrame, nodes: list[Node], rows: Positions, case_counts: Floats | None
) -> set[str]:
    """Return the values of any of `nodes` that have at least MIN_CASE_COUNT cases in `rows`.

    `case_counts` is None for a grouping variable, whose values need MIN_ROW_COUNT rows.
    """
    min_count = MIN_ROW_COUNT if case_counts is None else MIN_CASE_COUNT
    frequent = set()
    for node in nodes:
        with suppress(CmcError):  # the operand is an option, such as labels=, not a column
            factor = frame.get_variable(node).to_factor()
            codes = np.nan_to_num(factor.values[rows], nan=-1).astype(np.intp)
            counts = np.bincount(codes + 1, case_counts)[1:]
            frequent |= {factor.levels[i] for i in np.flatnonzero(counts >= min_count)}
    return frequent


def _encode_as_matrix(spec: DesignSpec, data: pd.DataFrame) -> Floats:
    rows = spec.encode_new_data(data, "nan")
    random = (part for term in rows.random for part in (term.codes, term.values))
    strata = () if rows.strata is None else (rows.strata,)
    return np.column_stack([rows.offset, rows.values, *strata, *random])


def _compare_specs(spec: DesignSpec, redacted: DesignSpec, rows: Positions) -> bool:
    """Return whether `redacted` rejects rows that `spec` accepts; raise if any value differs."""
    data = spec.frame.get_original_table().iloc[rows]
    with warnings.catch_warnings(action="ignore"):
        expected, actual = _encode_as_matrix(spec, data), _encode_as_matrix(redacted, data)
    is_accepted = ~np.isnan(actual[:, 0])
    tolerance = 1e-9 * np.abs(expected[is_accepted]).max(axis=0, initial=0)
    if (np.abs(actual - expected)[is_accepted] > tolerance).any():
        raise CmcError(
            "the formula cannot be evaluated without rare levels or values of the data; compute "
            "its terms as columns and refit, or save with data_values=True"
        )
    return not np.isnan(expected[~is_accepted, 0]).all()


def find_disclosing_calls(spec: DesignSpec, rows: Positions, case_counts: Floats) -> Iterator[str]:
    """Describe each call whose parameters disclose rows, given the indices of the fitted `rows`."""
    frame, parts = spec.frame, list_subexpressions(spec.iter_nodes())
    calls = {part.text: part for part in parts if part.text in frame.states}
    differenced_calls: dict[tuple[str, ...], str] = {}
    for text, call in calls.items():
        state, columns = frame.states[text], frame.find_columns(call)
        if not columns:
            continue
        if call.is_call("unique") and not state["value"].is_categorical:
            if frame.is_per_row(frame.evaluate_node(call.operands[0])) and not (
                _find_frequent_levels(frame, [call.operands[0]], rows, case_counts)
                >= set(state["value"].to_strings())
            ):
                yield f"{text} has values that occur in under {MIN_CASE_COUNT} fitted rows"
            continue
        quantiles = state["value"].values if call.is_call("quantile") else state.get("inner", ())
        if len(quantiles) * MIN_CASE_COUNT > case_counts.sum():
            yield f"{text} has under {MIN_CASE_COUNT} rows for each knot or quantile"
        if call.value in _MOMENT_FUNCTIONS:
            # The call's mean is over all rows, and the model matrix's over the fitted ones.
            is_unfitted = ~np.any([frame.get_column(name).is_missing() for name in columns], axis=0)
            is_unfitted[rows] = False
            if 0 < is_unfitted.sum() < MIN_CASE_COUNT:
                differenced_calls[tuple(columns)] = text
    if len({name for columns in differenced_calls for name in columns}) > 1:
        yield (
            f"the means in {', '.join(differenced_calls.values())} include under {MIN_CASE_COUNT}"
            " rows that were not fitted (drop those rows from the data)"
        )
