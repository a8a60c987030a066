"""Evaluates expressions on data. A formula can access only columns and registered functions."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError, suggest_name, suggest_spelling
from cmcformula.formula.coding.contrasts import read_contrast_node
from cmcformula.formula.coding.encoding import RowIndexer
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import FALSE, NA, TRUE, Vector, make_constant, make_string
from cmcformula.formula.evaluation.bases import TransformState
from cmcformula.formula.evaluation.conforming import conform_column
from cmcformula.formula.evaluation.data import (
    align_to_index,
    has_same_values,
    read_array,
    read_column,
    read_float_columns,
    to_dataframe,
)
from cmcformula.formula.evaluation.functions import FUNCTIONS, UNSUPPORTED_HINTS, bind_columns
from cmcformula.formula.evaluation.operators import apply_infix, apply_prefix
from cmcformula.formula.evaluation.summaries import STATISTICS
from cmcformula.formula.evaluation.timezones import to_local_times
from cmcformula.formula.parsing.syntax import (
    Node,
    make_branch_node,
    make_name_node,
    parse_expression,
)

_CONSTANTS = {
    **{"TRUE": TRUE, "FALSE": FALSE, "NA": NA},
    **{"NaN": make_constant(np.nan), "Inf": make_constant(np.inf)},
}
# Unlike _CONSTANTS, these are shadowed by a column of the same name.
_PREDEFINED = {"T": TRUE, "F": FALSE, "pi": make_constant(np.pi)}
_get_signature = cache(inspect.signature)
# pandas' copy-on-write does not cover writes to the underlying array, so the data are copied:
# eagerly up to this many cells, and otherwise column by column on first use.
_MAX_EAGER_COPY_CELLS = 5_000_000


class EvaluationFrame:
    """A data table with a cache of evaluated expressions; `fitted` is set for new data."""

    def __init__(
        self, data: Any, functions: Mapping[str, Any] | None, fitted: EvaluationFrame | None = None
    ) -> None:
        if not isinstance(functions, Mapping | None):
            raise CmcError("functions must be a dict from names to functions")
        self.table = to_dataframe(data)
        self._is_shared = not fitted and self.table.size > _MAX_EAGER_COPY_CELLS
        if not fitted and not self._is_shared:
            self.table = self.table.copy()
        self._copies: dict[str, pd.Series] = {}
        self.is_pruned = False
        self.n_rows = len(self.table)
        self.keys = {str(key): key for key in self.table.columns.tolist()}
        counts = Counter(map(str, self.table.columns.tolist()))
        self.duplicate_names = {name for name, count in counts.items() if count > 1}
        self.functions = {k: self._read_user_value(k, v) for k, v in (functions or {}).items()}
        self.fitted = fitted
        self.states: dict[str, TransformState] = fitted.states if fitted else {}
        self._columns = {} if fitted or self.duplicate_names else read_float_columns(self.table)
        self._variables: dict[str, Vector] = {}
        # Cached probe results: expression text -> whether it depends on other rows.
        self.row_dependence: dict[str, bool] = {}
        # Set only for new data; see `conform_column`.
        self.label_columns: Collection[str] = ()
        self.fitted_labels: Mapping[str, Collection[str]] = {}

    @classmethod
    def from_schema(
        cls,
        columns: dict[str, Vector],
        functions: Mapping[str, Any],
        states: dict[str, TransformState],
    ) -> EvaluationFrame:
        """Build an empty frame that has only the fitted column types and transform states."""
        frame = cls({name: [] for name in columns}, functions)
        frame._columns, frame.states = columns, states
        return frame

    def is_stateful(self, node: Node) -> bool:
        """Return whether `node` is a call that stores parameters from the fitted data."""
        function = FUNCTIONS.get(node.value)
        has_state = function is not None and "state" in _get_signature(function).parameters
        return node.kind == "call" and (has_state or callable(self.functions.get(node.value)))

    def bind_new_data(self, data: Any) -> EvaluationFrame:
        return EvaluationFrame(data, self.functions, self)

    def take_new_rows(self, rows: RowIndexer) -> EvaluationFrame:
        """Return the frame of `rows`; `self` must be a frame of new data."""
        subset = EvaluationFrame(self.table.iloc[rows], self.functions, self.fitted)
        subset.label_columns, subset.fitted_labels = self.label_columns, self.fitted_labels
        return subset

    def set_columns(self, columns: Mapping[str, Vector]) -> None:
        """Register `columns` that are already converted to vectors."""
        self._columns.update(columns)
        self.keys.update({name: name for name in columns})

    def prune_columns(self, nodes: Iterable[Node]) -> EvaluationFrame:
        """Return a copy with only the columns, states and cached values that `nodes` use."""
        parts = list_subexpressions(nodes)
        names, texts = {p.value for p in parts if p.kind == "name"}, {p.text for p in parts}
        pruned = copy.copy(self)
        pruned.keys = {name: key for name, key in self.keys.items() if name in names}
        pruned.table = self.get_original_table()[list(pruned.keys.values())]
        pruned.table.attrs = {}
        if isinstance(columns := pruned.table.columns, pd.MultiIndex):
            pruned.table.columns = columns.remove_unused_levels()
        pruned.functions = {
            name: value
            for name, value in self.functions.items()
            if name in names or not self.is_per_row(value)
        }
        pruned.states = {text: state for text, state in self.states.items() if text in texts}
        pruned._variables = {text: v for text, v in self._variables.items() if text in texts}
        pruned._columns, pruned._copies, pruned.duplicate_names = {}, {}, set()
        pruned._is_shared, pruned.is_pruned = False, True
        return pruned

    def merge_columns(self, data: Any, rows: RowIndexer, names: Collection[str]) -> EvaluationFrame:
        """Return a frame of `data`, which must equal this one in columns `names` on `rows`."""
        table, index = to_dataframe(data), self.table.index
        if not table.index.equals(index):
            if table.index.is_unique and index[rows].isin(table.index).all():
                table = table.reindex(index)
            elif len(table) == self.n_rows:
                table = table.set_axis(index)
            else:
                raise CmcError(
                    f"data= has {len(table)} rows, and lacks some that the model was fitted to; "
                    f"pass the data of the fit, which had {self.n_rows}"
                )
        merged = EvaluationFrame(table, None)
        for name in names:
            old, new = self.get_column(name), merged.get_column(name)
            if not has_same_values(old.take_rows(rows), new.take_rows(rows)):
                raise CmcError(
                    f"{name} in data= has changed since the model was fitted; pass the data of "
                    "the fit, or refit the model"
                )
            merged.table[merged.keys[name]] = self.get_series(name).array
            merged._copies[name], merged._columns[name] = self.get_series(name), old
        verified = set(names)
        merged.functions = self.functions
        # Discard states computed from unverified columns, whose values may have changed.
        merged.states = {
            text: state
            for text, state in self.states.items()
            if verified.issuperset(self.find_columns(parse_expression(text)))
        }
        return merged

    def get_original_table(self) -> pd.DataFrame:
        """Return the data table, with each used column restored to its value when first read."""
        table = self.table.copy(deep=False)
        for name, series in self._copies.items():
            table[self.keys[name]] = series.array
        return table

    def is_per_row(self, value: Any) -> bool:
        """Return whether `value`, an entry of functions=, has one element per row."""
        return isinstance(value, Vector) and len(value.values) == self.n_rows > 0

    def get_variable(self, node: Node) -> Vector:
        """Evaluate and cache `node`, which must have one value per row."""
        if node.text not in self._variables:
            value = self.evaluate_node(node)
            if len(value.values) != self.n_rows:
                raise CmcError(
                    f"{node.text} has length {len(value.values)}, but the data have "
                    f"{self.n_rows} rows; a term needs one value for each row"
                )
            self._variables[node.text] = value
        return self._variables[node.text]

    def evaluate_node(self, node: Node) -> Vector:
        if node.kind == "name":
            return self._resolve_name(node)
        with np.errstate(all="ignore"):
            return self._evaluate_subtree(node)

    def find_columns(self, node: Node) -> list[str]:
        return [name for name in dict.fromkeys(node.iter_names()) if name in self.keys]

    def get_series(self, name: str) -> pd.Series:
        if name not in self.keys:
            raise self.build_column_error(name)
        if name in self.duplicate_names:
            raise CmcError(f"the data have several columns named {name!r}; rename them")
        if self._is_shared and name not in self._copies:
            self._copies[name] = self.table[self.keys[name]].copy()
        return self._copies[name] if name in self._copies else self.table[self.keys[name]]

    def get_column(self, name: str) -> Vector:
        if name not in self._columns:
            series = self.get_series(name)
            if self.fitted:
                labels, is_label = self.fitted_labels.get(name, ()), name in self.label_columns
                fitted = self.fitted.get_column(name)
                self._columns[name] = conform_column(series, fitted, name, labels, is_label)
            else:
                self._columns[name] = read_column(series, name)
        return self._columns[name]

    def build_column_error(self, name: str) -> CmcError:
        if self.is_pruned:
            return CmcError(
                f"no column {name!r} in this reloaded model, which keeps only the columns that it "
                "uses; pass the data again as data="
            )
        names = list(self.keys)
        hint = suggest_name(name, [make_name_node(known).text for known in names])
        if name in self.table.index.names:
            hint = "; it is in the index, so use data.reset_index()"
        elif len(names) == 1 and any(separator in names[0] for separator in ";\t|, "):
            hint = f", whose only column is {names[0]!r}; check read_csv's sep= and skiprows="
        elif not hint and "Unnamed: 1" in names:
            hint = "; its columns are unnamed, so check read_csv's header= and skiprows="
        elif not hint:
            hint = f"; its columns are {format_items(names, 8) or 'none'}"
        return CmcError(f"no column {name!r} in the {'new ' if self.fitted else ''}data{hint}")

    def _read_user_value(self, name: str, value: Any) -> Any:
        """Convert an entry of functions=: a callable, a constant, or a per-row array."""
        if callable(value) or isinstance(value, Vector):
            return value
        if getattr(value, "shape", ())[:1] == (self.n_rows,):
            value = align_to_index(value, self.table.index, name)
        return read_array(value, name)

    def _resolve_name(self, node: Node) -> Vector:
        if node.value not in (self.fitted or self).keys:
            value = self.functions.get(node.value, _PREDEFINED.get(node.value))
            if isinstance(value, Vector):
                return value
        return self.get_column(node.value)

    def _evaluate_subtree(self, node: Node) -> Vector:
        if node.kind == "name":
            return self._resolve_name(node)
        if node.kind == "number":
            return make_constant(node.value)
        if node.kind == "string":
            return make_string(node.value)
        if node.kind == "group":
            return self._evaluate_subtree(node.operands[0])
        if node.kind == "constant" and node.value in _CONSTANTS:
            return _CONSTANTS[node.value]
        if node.kind in ("dot", "constant"):
            raise CmcError(f"{node.text!r} has no value here; name a column instead")
        if node.is_call("C") and "C" not in self.functions:
            return self._evaluate_contrast_call(node)
        if node.kind == "call":
            self._validate_function_name(node.value)
            arguments = [self._evaluate_argument(node.value, *pair) for pair in node.arguments]
            with _add_error_context(node):
                return self._call_function(node, arguments)
        result, *others = (self._evaluate_subtree(operand) for operand in node.operands)
        with _add_error_context(node):
            if node.kind == "prefix":
                return apply_prefix(node.tags[0], result)
            for operator, other in zip(node.tags, others, strict=True):
                result = apply_infix(operator, result, other)
        return result

    def _evaluate_argument(self, function: str, tag: str, node: Node) -> Vector | None:
        is_column = node.value in (self.fitted or self).keys
        if function == "reorder" and node.text in STATISTICS and (tag or not is_column):
            return make_string(node.text)
        return None if tag and node.text == "NULL" else self._evaluate_subtree(node)

    def _validate_function_name(self, function: str) -> None:
        if function in (*FUNCTIONS, "cbind") or callable(self.functions.get(function)):
            return
        known = [str(name) for name in (*FUNCTIONS, "cbind", *self.functions)]
        remedy = UNSUPPORTED_HINTS.get(function)
        hint = f"; {remedy}." if remedy else suggest_spelling(function, known) or "."
        raise CmcError(
            f"unknown function {function!r}{hint} Otherwise compute the term as a column, "
            f"or pass a user-defined function as functions={{{function!r}: ...}}"
        )

    def _call_function(self, node: Node, arguments: list[Vector | None]) -> Vector:
        """Call the function of `node`; an argument is None where it was set to NULL."""
        if callable(user_function := self.functions.get(node.value)):
            return self._call_user_function(user_function, node, arguments)
        if node.value == "cbind":
            names = [tag or (n.value if n.kind == "name" else "") for tag, n in node.arguments]
            return bind_columns([(name, v) for name, v in zip(names, arguments, strict=True) if v])
        function = FUNCTIONS[node.value]
        signature, pairs = _get_signature(function), list(zip(node.tags, arguments, strict=True))
        named = {_match_parameter(tag, signature): value for tag, value in pairs if tag}
        unnamed: list[Any] = [value for tag, value in pairs if not tag]
        if len(named) + len(unnamed) < len(pairs):
            raise CmcError("an argument is given twice")
        # NULL selects the default, except that exclude = NULL excludes nothing.
        named = {k: value for k, value in named.items() if value is not None or k == "exclude"}
        if "state" in signature.parameters:
            unnamed.insert(0, self.states.setdefault(node.text, {}))
        # As in R, positional arguments fill the parameters that named arguments leave unbound.
        unbound = [p for p in signature.parameters.values() if p.name not in named]
        positional = [p.name for p in unbound if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(unnamed) <= len(positional) and all(p.kind is not p.VAR_POSITIONAL for p in unbound):
            named, unnamed = named | dict(zip(positional, unnamed, strict=False)), []
        try:
            signature.bind(*unnamed, **named)
        except TypeError as error:
            raise CmcError(str(error)) from None
        return function(*unnamed, **named)

    def _call_user_function(
        self, function: Callable[..., Any], node: Node, values: list[Vector | None]
    ) -> Vector:
        # In one-row new data a scalar looks like a column, so classify on the fitted data.
        are_columns = [
            bool(value and self.find_columns(operand) and len(value.values) == self.n_rows)
            for operand, value in zip(node.operands, values, strict=True)
        ]
        are_columns = self.states.setdefault(node.text, {}).setdefault("columns", are_columns)
        arguments = [
            (tag, value and _to_python(value, is_column))
            for tag, value, is_column in zip(node.tags, values, are_columns, strict=True)
        ]
        named = {tag: value for tag, value in arguments if tag}
        try:
            result = function(*(value for tag, value in arguments if not tag), **named)
        except Exception as error:
            raise CmcError(f"the function raised {type(error).__name__}: {error}") from error
        return read_array(result, "its result")

    def _evaluate_contrast_call(self, node: Node) -> Vector:
        """Evaluate C(x, contrast), whose second argument names a coding and is not evaluated."""
        arguments, unnamed = dict(node.arguments), [n for tag, n in node.arguments if not tag]
        if not 1 <= len(unnamed) <= 2 or arguments.keys() - {"", "contr", "base", "levels"}:
            raise CmcError(f"in {node.text}: C() takes a factor, contrasts, base= and levels=")
        vector = self._evaluate_subtree(_to_factor_call(node))
        coding = unnamed[1] if len(unnamed) == 2 else arguments.get("contr")
        if coding is None and "base" not in arguments:
            return vector
        coding = coding or make_name_node("treatment")
        return replace(vector, contrast=read_contrast_node(coding, arguments.get("base"), True))


def _to_factor_call(call: Node) -> Node:
    """Return the factor() call equivalent to C(x, ..., levels = )."""
    operands = [n for tag, n in call.arguments if not tag][:1]
    operands += [n for tag, n in call.arguments if tag == "levels"]
    return make_branch_node("call", operands, [""] * len(operands), "factor")


def list_subexpressions(nodes: Iterable[Node]) -> list[Node]:
    """List all subexpressions of `nodes`, including the factor() call implied by each C()."""
    parts = [part for node in nodes for part in node.walk_tree()]
    return parts + [_to_factor_call(part) for part in parts if part.is_call("C")]


@contextmanager
def _add_error_context(node: Node) -> Iterator[None]:
    try:
        yield
    except CmcError as error:
        error.args = (f"in {node.text}: {error}",)
        raise


def _match_parameter(tag: str, signature: inspect.Signature) -> str:
    """Return the parameter that `tag` names; as in R, a unique prefix matches."""
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.name != "state" and p.kind is not p.VAR_POSITIONAL]
    prefix = tag.lower().replace(".", "_")
    matches = [prefix] if prefix in names else [name for name in names if name.startswith(prefix)]
    if len(matches) != 1:
        known = ", ".join(name.strip("_").replace("_", ".") for name in names)
        raise CmcError(f"there is no argument {tag!r}; the arguments are {known}")
    return matches[0]


def _to_python(vector: Vector, is_column: bool) -> Any:
    """Convert an argument for a user-defined function: to an array, Series, list or scalar."""
    if vector.names:
        return vector.values.copy()
    if vector.is_labelled:
        codes = np.where(vector.is_missing(), -1, vector.values).astype(int)
        labels = pd.Categorical.from_codes(codes, vector.levels, vector.kind == "ordered")
        series = pd.Series(labels).astype(object) if vector.kind == "text" else pd.Series(labels)
    elif vector.kind == "date":
        series = pd.Series(to_local_times(vector))
    else:
        series = pd.Series(vector.values, copy=True)
        if vector.kind == "logical":
            series = series.astype("boolean" if series.hasnans else bool)
    if is_column:
        return series
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in series.tolist()]
    return values[0] if len(values) == 1 else values
