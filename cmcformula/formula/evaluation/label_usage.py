"""Finds the columns that a formula uses as labels, and their fitted labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cmcformula.formula.evaluation.frame import EvaluationFrame, list_subexpressions
from cmcformula.formula.parsing.syntax import Node

# Functions that treat a numeric column as level labels.
LABEL_FUNCTIONS = frozenset(
    {"factor", "as.factor", "ordered", "as.ordered", "C", "relevel", "droplevels", "addNA"}
    | {"interaction", "paste", "paste0", "as.character", "reorder"}
)


def find_label_columns(
    frame: EvaluationFrame, value_nodes: Sequence[Node], group_nodes: Sequence[Node]
) -> set[str]:
    """Return the columns used only as grouping factors, or as factors in `LABEL_FUNCTIONS`."""
    label_functions = LABEL_FUNCTIONS.difference(frame.functions)

    def find_value_columns(node: Node, is_label: bool) -> Iterator[str]:
        if node.kind == "name" and not is_label:
            yield node.value
        takes_labels = node.kind == "call" and node.value in label_functions
        for index, operand in enumerate(node.operands):
            is_score = node.is_call("reorder") and index > 0
            yield from find_value_columns(operand, takes_labels and not is_score)

    names = {name for node in (*value_nodes, *group_nodes) for name in node.iter_names()}
    for nodes, is_label in ((value_nodes, False), (group_nodes, True)):
        names.difference_update(*(find_value_columns(node, is_label) for node in nodes))
    return names


def collect_labels(
    frame: EvaluationFrame, variables: Iterable[tuple[Node, Sequence[str]]]
) -> dict[str, list[str]]:
    """Collect each column's fitted labels from `variables`, which are (expression, levels) pairs.

    These are the column's levels, and the string literals and stored levels of its expressions.
    """
    labels: dict[str, set[str]] = defaultdict(set)
    for node, levels in variables:
        known_labels = set(levels if node.kind == "name" else ())
        for part in list_subexpressions([node]):
            if part.kind == "string":
                known_labels.add(part.value)
            elif part.kind == "name":
                known_labels.update(getattr(frame.functions.get(part.value), "levels", ()))
            state = frame.states.get(part.text, {})
            for index, operand in enumerate(part.operands):
                # interaction() has one state per operand; other states describe the first operand.
                operand_state = state.get(index, state if index == 0 else {})
                for name in frame.find_columns(operand):
                    labels[name].update(operand_state.get("levels", ()))
        for name in frame.find_columns(node):
            labels[name] |= known_labels
    return {name: sorted(known_labels) for name, known_labels in labels.items()}
