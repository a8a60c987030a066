"""Serializes a DesignSpec to JSON values and back. Deserialization executes no stored code.

Expressions are stored as text and read by the formula parser. Saved models use this layout, so any
change to it, or to a function's `state` entries, must remain backward compatible.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding import encoding
from cmcformula.formula.coding.contrasts import CONTRAST_NAMES, Contrast
from cmcformula.formula.coding.encoding import Variable
from cmcformula.formula.coding.polynomials import OrthogonalPolynomials
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import UnseenLevelsError, Vector, VectorKind
from cmcformula.formula.design.columns import ColumnSpec, build_term
from cmcformula.formula.design.groups import Grouping, Groups, RandomEffectsSpec
from cmcformula.formula.design.spec import DesignSpec, ResponseKind
from cmcformula.formula.evaluation.bases import TransformState
from cmcformula.formula.evaluation.frame import EvaluationFrame, list_subexpressions
from cmcformula.formula.evaluation.row_dependence import validate_row_independence
from cmcformula.formula.evaluation.rows import RowArgument
from cmcformula.formula.evaluation.timezones import format_timezone, parse_timezone
from cmcformula.formula.parsing.syntax import Node, deparse_node, parse_expression
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_finite_numbers,
    read_numbers,
    read_strings,
    read_unique_strings,
    translate_read_errors,
    validate_member,
    validate_type,
    write_numbers,
)
from cmcformula.numerics.linalg import Floats

_FACTORS = ("factor", "ordered", "C")


def serialize_spec(spec: DesignSpec) -> JsonObject:
    """Serialize `spec` as dicts, lists, strings, finite numbers, booleans and None.

    The result includes level and group names, and the states of stateful transforms: knots,
    centres and breaks, and for ``rank`` and ``unique`` the column's values in another order.
    """
    frame, parts = spec.frame, list_subexpressions(spec.iter_nodes())
    names = dict.fromkeys(part.value for part in parts if part.kind == "name")
    constants = {
        name: frame.functions[name]
        for name in names
        if name not in frame.keys and isinstance(frame.functions.get(name), Vector)
    }
    if per_row := [name for name, value in constants.items() if frame.is_per_row(value)]:
        raise CmcError(
            f"functions= gives {format_items(per_row)} a value for each row, which a saved model "
            "cannot store; make it a column of the data, and refit"
        )
    _, *predictors = spec.iter_nodes()
    validate_row_independence(frame, predictors)
    return {
        "formula": spec.formula,
        "response": deparse_node(spec.response),
        "response_kind": spec.response_kind,
        "response_levels": spec.response_levels and list(spec.response_levels),
        "columns": {
            name: _write_column_type(frame.get_column(name)) for name in names if name in frame.keys
        },
        "functions": sorted({part.value for part in parts if _is_user_function(part, frame)}),
        "constants": {name: _write_vector(value) for name, value in constants.items()},
        "states": _write_states(frame, parts),
        "fixed": _write_columns(spec.fixed),
        "offsets": [
            {"label": offset.label, "expression": offset.node and deparse_node(offset.node)}
            for offset in spec.offsets
        ],
        "strata": spec.strata and _write_grouping(spec.strata),
        "random": [
            {
                "label": effects.label,
                "columns": _write_columns(effects.columns),
                "grouping": _write_grouping(effects.grouping),
            }
            for effects in spec.random
        ],
    }


def find_calls_storing_data(spec: DesignSpec) -> list[str]:
    """List the calls, such as ``rank(x)``, whose state contains a column's data values."""
    frame, parts = spec.frame, list_subexpressions(spec.iter_nodes())
    # Values that define a factor's levels are stored as those levels regardless.
    levels = {o.text for p in parts if p.kind == "call" and p.value in _FACTORS for o in p.operands}

    def stores_values(call: Node) -> bool:
        state = frame.states.get(call.text, {})
        if not call.is_call("unique") or "value" not in state or call.text in levels:
            return "sorted" in state
        return not state["value"].is_categorical and any(map(is_per_row, call.operands))

    def is_per_row(node: Node) -> bool:
        if node.kind == "name":
            return node.value in frame.keys
        is_summary = "value" in frame.states.get(node.text, {})
        return not is_summary and any(map(is_per_row, node.operands))

    return list(dict.fromkeys(part.text for part in parts if stores_values(part)))


def deserialize_spec(stored: Any, functions: Mapping[str, Any] | None = None) -> DesignSpec:
    """Invert `serialize_spec`; raise CmcError if `stored` is corrupt.

    `functions` must supply the user-defined functions that the formula calls. They are not called
    until the spec is used. Constants are read from `stored`.
    """
    if not isinstance(functions, Mapping | None):
        raise CmcError("functions must be a dict from names to functions")
    with translate_read_errors():
        required = {name: (functions or {}).get(name) for name in read_strings(stored["functions"])}
        if not (missing := [name for name, value in required.items() if not callable(value)]):
            spec = _read_spec(stored, required)
            _validate_spec(spec)
            return spec
    raise CmcError(
        f"the formula calls user-defined {format_items(missing)}, and a saved model stores no "
        f"code; load it with functions={{{missing[0]!r}: ...}}"
    )


def _read_spec(stored: JsonObject, user_functions: Mapping[str, Any]) -> DesignSpec:
    constants = {name: _read_vector(value) for name, value in stored["constants"].items()}
    frame = EvaluationFrame.from_schema(
        {name: _read_column_type(column) for name, column in stored["columns"].items()},
        {**constants, **user_functions},
        {text: _read_state(state) for text, state in stored["states"].items()},
    )
    offsets, random = [], []
    for entry in validate_type(stored["offsets"], list):
        node = None if entry["expression"] is None else _read_node(entry["expression"])
        offsets.append(RowArgument(validate_type(entry["label"], str), node))
    for entry in validate_type(stored["random"], list):
        label, columns = validate_type(entry["label"], str), _read_columns(entry["columns"])
        random.append(RandomEffectsSpec(label, columns, _read_grouping(entry["grouping"])))
    return DesignSpec(
        validate_type(stored["formula"], str),
        _read_node(stored["response"]),
        validate_member(stored["response_kind"], get_args(ResponseKind.__value__)),
        None if (levels := stored["response_levels"]) is None else read_unique_strings(levels),
        _read_columns(stored["fixed"]),
        tuple(offsets),
        None if stored["strata"] is None else _read_grouping(stored["strata"]),
        tuple(random),
        frame,
    )


def _validate_spec(spec: DesignSpec) -> None:
    """Evaluate `spec` on a row of NaN to detect missing states, which new data would refit."""
    frame, parts = spec.frame, list_subexpressions(spec.iter_nodes())
    states = _write_states(frame, parts)
    na_frame = frame.bind_new_data({name: [np.nan] for name in frame.keys} or [{}])
    widths = {k: v.vector.width for c in spec.column_specs for k, v in c.variables.items()}
    for node in spec.iter_nodes():
        if user_calls := [part for part in node.walk_tree() if _is_user_function(part, frame)]:
            stateful = {part.text for part in node.walk_tree() if frame.is_stateful(part)}
            check_condition(stateful <= states.keys(), f"{node.text} has lost its parameters")
            for call in user_calls:
                is_complete = len(frame.states[call.text]["columns"]) == len(call.operands)
                check_condition(is_complete, f"{call.text} has other arguments")
            continue
        try:
            width = na_frame.evaluate_node(node).width
        except UnseenLevelsError:
            continue  # a missing value can be a level
        check_condition(width == widths.get(node.text, width), f"{node.text} has other columns")
    check_condition(_write_states(frame, parts) == states, "a function has lost its parameters")


def _is_user_function(node: Node, frame: EvaluationFrame) -> bool:
    return node.kind == "call" and callable(frame.functions.get(node.value))


def _write_columns(columns: ColumnSpec) -> JsonObject:
    return {
        "intercept": columns.intercept,
        "terms": [list(term.variables) for term in columns.terms],
        "variables": [
            {
                "expression": deparse_node(columns.nodes[label]),
                **_write_type(variable.vector),
                "contrast": _write_contrast(variable),
            }
            for label, variable in columns.variables.items()
        ],
        "names": list(columns.names),
    }


def _read_columns(stored: JsonObject) -> ColumnSpec:
    nodes, variables = {}, {}
    for entry in validate_type(stored["variables"], list):
        node = _read_node(entry["expression"])
        vector = replace(_read_type(entry), contrast=_read_contrast(entry["contrast"]))
        nodes[node.text], variables[node.text] = node, Variable(node.text, vector)
    terms = tuple(
        build_term(tuple(nodes[label] for label in labels), lambda n: variables[n.text].vector)
        for labels in map(read_unique_strings, validate_type(stored["terms"], list))
    )
    columns = ColumnSpec(terms, validate_type(stored["intercept"], bool), variables)
    encoding.check_design_size(terms, variables, 0, columns.intercept)
    check_condition(columns.nodes.keys() == nodes.keys(), "the variables do not match the terms")
    names = read_strings(stored["names"])
    check_condition(columns.names == names, "the columns do not match their names")
    return columns


def _write_contrast(variable: Variable) -> JsonObject | None:
    if (contrast := variable.vector.contrast) is None:
        return None
    if contrast.table is None:
        return {"name": contrast.name, "base": contrast.base, "numbered": contrast.is_numbered}
    values, suffixes = variable.contrasts
    return {"matrix": write_numbers(values.ravel()), "endings": suffixes}


def _read_contrast(stored: JsonObject | None) -> Contrast | None:
    if stored is None:
        return None
    if "matrix" not in stored:
        base = validate_type(stored["base"], str, int, type(None))
        name = validate_member(stored["name"], CONTRAST_NAMES)
        return Contrast(name, base, validate_type(stored["numbered"], bool))
    suffixes = read_strings(stored["endings"])
    values = read_finite_numbers(stored["matrix"]).reshape(-1, len(suffixes))
    return Contrast(table=pd.DataFrame(values, columns=list(suffixes)))


def _write_grouping(grouping: Grouping) -> JsonObject:
    variables = []
    for node, levels, codes in zip(grouping.nodes, grouping.levels, grouping.cells.T, strict=True):
        values = [levels[code] for code in codes.tolist()]
        variables.append({"expression": deparse_node(node), "values": values})
    name, labels, _ = grouping.groups
    return {"name": name, "levels": list(labels), "variables": variables}


def _read_grouping(stored: JsonObject) -> Grouping:
    variables = validate_type(stored["variables"], list)
    name, labels = validate_type(stored["name"], str), read_strings(stored["levels"])
    coded = [pd.factorize(np.array(read_strings(v["values"]), dtype=object)) for v in variables]
    cells = np.column_stack([codes for codes, _ in coded])
    n_distinct = len(np.unique(cells, axis=0))
    check_condition(n_distinct == len(cells) == len(labels), "the groups do not match their names")
    nodes = tuple(_read_node(variable["expression"]) for variable in variables)
    levels = tuple(tuple(values) for _, values in coded)
    return Grouping(nodes, levels, cells, Groups(name, labels, np.empty(0, np.intp)))


def _write_column_type(vector: Vector) -> JsonObject:
    # Omit the levels of text: new data define their own, and the fitted ones may be identifiers.
    stored = _write_type(replace(vector, levels=()) if vector.kind == "text" else vector)
    return stored | {"is_duration": vector.is_duration} if vector.kind == "number" else stored


def _read_column_type(stored: JsonObject) -> Vector:
    vector = _read_type(stored)
    # Format 1 does not record is_duration, so it accepts both durations and numbers.
    is_duration = stored.get("is_duration") if vector.kind == "number" else False
    return replace(vector, is_duration=validate_type(is_duration, bool, type(None)))


def _write_type(vector: Vector) -> JsonObject:
    stored = {"kind": vector.kind, "levels": list(vector.levels), "names": list(vector.names)}
    if vector.kind != "date":
        return stored
    timezone = vector.timezone and format_timezone(vector.timezone)
    return stored | {"has_timezone": vector.has_timezone, "timezone": timezone}


def _read_type(stored: JsonObject) -> Vector:
    kind = validate_member(stored["kind"], get_args(VectorKind.__value__))
    levels, names = read_unique_strings(stored["levels"]), read_strings(stored["names"])
    vector = Vector(np.empty(0), kind, levels, names)
    check_condition(vector.is_categorical or not vector.levels, "numbers have levels")
    # Format 1 records no timezone: it accepts naive and aware times, and computes in UTC.
    has_timezone = validate_type(stored.get("has_timezone"), bool, type(None))
    name = validate_type(stored.get("timezone"), str, type(None))
    timezone = None if name is None else parse_timezone(name)
    return replace(vector, has_timezone=has_timezone, timezone=timezone)


def _write_vector(vector: Vector) -> JsonObject:
    return _write_type(vector) | {"values": write_numbers(vector.values.ravel())}


def _read_vector(stored: JsonObject) -> Vector:
    vector, values = _read_type(stored), read_numbers(stored["values"])
    if vector.is_categorical:
        has_level = np.isin(values[~np.isnan(values)], range(len(vector.levels)))
        check_condition(bool(has_level.all()), "a code has no level")
    return replace(vector, values=values.reshape(-1, vector.width) if vector.names else values)


def write_basis(basis: OrthogonalPolynomials) -> JsonObject:
    arrays = {"roots": basis.roots, "scales": basis.scales, "factor": basis.factor.ravel()}
    return {name: write_numbers(values) for name, values in arrays.items()}


def read_basis(stored: JsonObject) -> OrthogonalPolynomials:
    roots, scales, factor = (read_finite_numbers(stored[k]) for k in ("roots", "scales", "factor"))
    factor = factor.reshape(len(roots) + 1, len(scales) + 1)
    check_condition(all(scales > 0) and all(factor.diagonal() > 0), "a polynomial is singular")
    return OrthogonalPolynomials(roots.tolist(), scales.tolist(), factor)


def _read_sorted_numbers(stored: Any) -> Floats:
    values = read_numbers(stored)
    check_condition(np.array_equal(values, np.sort(values)), "knots or breaks are out of order")
    return values


def _read_node(stored: Any) -> Node:
    return parse_expression(validate_type(stored, str))


def _write_states(frame: EvaluationFrame, parts: list[Node]) -> JsonObject:
    return {p.text: _write_state(frame.states[p.text]) for p in parts if p.text in frame.states}


def _write_state(state: TransformState) -> JsonObject:
    return {str(key): _get_codec(str(key))[0](value) for key, value in state.items()}


def _read_state(stored: JsonObject) -> TransformState:
    return {int(k) if k.isdigit() else k: _get_codec(k)[1](value) for k, value in stored.items()}


def _get_codec(key: str) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Return the (write, read) functions for the transform state entry `key`."""
    match key:
        case "levels":
            return list, read_unique_strings
        case "breaks" | "ends" | "inner" | "sorted":
            return write_numbers, _read_sorted_numbers
        case "middle" | "spread" | "censored":
            return float, lambda number: read_finite_numbers([number]).item()
        case "by position":
            return bool, lambda flag: validate_type(flag, bool)
        case "columns":
            return list, lambda flags: [validate_type(f, bool) for f in validate_type(flags, list)]
        case "value":
            return _write_vector, _read_vector
        case "basis":
            return write_basis, read_basis
    check_condition(key == "factor" or key.isdigit(), f"{key!r} is no parameter of a function")
    return _write_state, _read_state
