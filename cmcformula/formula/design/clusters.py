"""Parses cluster=, survey_strata= and a Cox formula's cluster() into clustering dimensions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.encoding import RowIndexer
from cmcformula.formula.design.groups import Grouping, Groups
from cmcformula.formula.evaluation.data import to_dataframe
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import RowArgument
from cmcformula.formula.parsing.syntax import (
    Node,
    deparse_node,
    make_branch_node,
    make_name_node,
    parse_expression,
    parse_formula,
)

# The covariance has a term for each subset of the dimensions.
_MAX_DIMENSIONS = 8
_COMPARISONS = {"==", "!=", "<", "<=", ">", ">="}


@dataclass(frozen=True, eq=False)
class ClusterArgument(RowArgument):
    """In each of the `dimensions`, a cluster is a combination of the values of its variables."""

    dimensions: tuple[tuple[RowArgument, ...], ...] = ()

    @classmethod
    def from_value(cls, name: str, value: Any, frame: EvaluationFrame) -> ClusterArgument:
        if (node := _parse_names(name, value, frame)) is not None:
            dimensions = tuple(
                tuple(RowArgument(f"{name} ({v.text})", v) for v in _split_interaction(name, term))
                for term in _split_operands(node, "+")
            )
        else:
            columns = _split_columns(value)
            dimensions = tuple((RowArgument.from_value(name, v, frame),) for v in columns)
        if not 1 <= len(dimensions) <= _MAX_DIMENSIONS:
            raise CmcError(
                f"{name} has {len(dimensions)} dimensions, and must have 1 to {_MAX_DIMENSIONS}; "
                "pass one column of labels for each"
            )
        return cls(name, node, dimensions=dimensions)

    @property
    def variables(self) -> list[RowArgument]:
        return [variable for dimension in self.dimensions for variable in dimension]

    def build_groups(self, frame: EvaluationFrame, rows: RowIndexer) -> tuple[Groups, ...]:
        """Return the clusters of each dimension on `rows`, which must have no missing label."""
        names = (":".join(map(get_name, dimension)) for dimension in self.dimensions)
        return tuple(
            Grouping.from_vectors(name, [v.to_labels(frame) for v in dimension], rows).groups
            for name, dimension in zip(names, self.dimensions, strict=True)
        )


def get_name(variable: RowArgument) -> str:
    return variable.node.text if variable.node else variable.label


def move_cluster_terms(
    right: Node, arguments: dict[str, Any], current: str | None = None
) -> tuple[Node, dict[str, Any]]:
    """Move cluster() terms from `right` to ``arguments["cluster"]``, as coxph does.

    `current` is the text of cluster= in the model being updated, if any.
    """
    if not any(node.is_call("cluster") for node in right.walk_tree()):
        return right, arguments
    is_sum = right.kind == "infix" and right.tags[0] in ("+", "-")
    terms = zip(("+", *right.tags), right.operands, strict=True) if is_sum else [("+", right)]
    other_terms, added = [], []
    for sign, term in terms:
        if not (term.is_call("cluster") and len(term.operands) == 1):
            other_terms.append(f"{sign} {deparse_node(term)}")
        elif sign == "+":
            added.append(deparse_node(term.operands[0]))
        elif term.operands[0].text == current:
            arguments = {"cluster": None} | arguments
    if added:
        if arguments.get("cluster") is not None:
            raise CmcError("specify cluster() in the formula or the argument cluster=, not both")
        arguments = arguments | {"cluster": f"~{' + '.join(added)}"}
    return parse_expression(" ".join(other_terms).removeprefix("+ ") or "1"), arguments


def _parse_names(argument: str, value: Any, frame: EvaluationFrame) -> Node | None:
    """Parse a string or a list of column names; return None if `value` holds labels."""
    if isinstance(value, str):
        if value in frame.keys:
            return make_name_node(value)
        left, right = parse_formula(value)
        if left is not None:
            raise CmcError(f"{argument} must be a one-sided formula such as '~firm', not {value!r}")
        return right
    if not (isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)):
        return None
    if len(value) == frame.n_rows or frame.keys.keys().isdisjoint(value):
        return None
    names = [make_name_node(name) for name in value]
    return make_branch_node("infix", names, ["+"] * (len(names) - 1)) if names[1:] else names[0]


def _split_columns(value: Any) -> list[Any]:
    """Return the columns of a table, matrix or list of arrays; otherwise ``[value]``."""
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if isinstance(value, pd.MultiIndex):
        return [value.get_level_values(level) for level in range(value.nlevels)]
    if isinstance(value, Mapping):
        return list(value.values())
    if hasattr(value, "columns"):
        return [column.array for _, column in to_dataframe(value).items()]
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return list(value.T)
    is_nested = isinstance(value, list | tuple) and value and pd.api.types.is_list_like(value[0])
    if is_nested and len(value) <= _MAX_DIMENSIONS:
        return list(value)
    return [value]


def _split_operands(node: Node, operator: str) -> list[Node]:
    node = node.strip_parentheses()
    if node.kind == "infix" and set(node.tags) == {operator}:
        return [*_split_operands(operand, operator) for operand in node.operands]
    return [node]


def _split_interaction(argument: str, term: Node) -> Iterator[Node]:
    for node in _split_operands(term, ":"):
        is_interaction = node.is_call("interaction") and node.operands and not any(node.tags)
        for variable in node.operands if is_interaction else (node,):
            if not any(variable.iter_names()):
                raise CmcError(
                    f"in {argument}, {variable.text} names no column; pass one as in "
                    f"{argument}='region', or omit {argument}="
                )
            _validate_no_arithmetic(argument, variable)
            yield variable


def _validate_no_arithmetic(argument: str, node: Node) -> None:
    """Reject arithmetic on several id columns outside I(): it can merge unrelated clusters."""
    if node.is_call("I"):
        return
    names = [make_name_node(name).text for name in dict.fromkeys(node.iter_names())]
    if node.kind == "infix" and len(names) > 1 and not _COMPARISONS.issuperset(node.tags):
        raise CmcError(
            f"in {argument}, {node.text} would be arithmetic on the labels. Write "
            f"{' + '.join(names)!r} for multi-way clustering, or {':'.join(names)!r} for a cluster "
            f"for each combination; if the arithmetic is intended, write I({node.text})"
        )
    for operand in node.operands:
        _validate_no_arithmetic(argument, operand)
