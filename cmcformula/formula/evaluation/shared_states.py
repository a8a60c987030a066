"""Transform states, such as knots and levels, that are common to several imputations."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.evaluation.data import has_same_values
from cmcformula.formula.evaluation.frame import EvaluationFrame, list_subexpressions
from cmcformula.formula.parsing.syntax import Node

# The stateful functions whose values are proportional to the row count.
_EXTENSIVE_FUNCTIONS = ("sum", "rank")


def share_transform_states(frames: Sequence[EvaluationFrame], nodes: Iterable[Node | None]) -> None:
    """Give all `frames` one state for each stateful call in `nodes`.

    A call on imputed columns is fitted to the rows of all the frames, so that its state covers
    their range and does not depend on their order. Any other has the state of a single frame.
    """
    first = frames[0]
    for node in reversed(list_subexpressions(filter(None, nodes))):  # operands before their calls
        if (
            not first.is_stateful(node)
            or node.value in first.functions
            or node.text in first.states
        ):
            continue
        names, source = first.find_columns(node), first
        if not all(_is_complete(frames, name) for name in names):
            if node.value in _EXTENSIVE_FUNCTIONS:
                raise CmcError(
                    f"{node.text} has no common definition over the imputations; add it to each "
                    "frame as a column"
                )
            columns = {n: pd.concat([f.get_series(n) for f in frames]).array for n in names}
            source = EvaluationFrame(columns, first.functions)
            source.states = first.states
        with suppress(CmcError):  # evaluating the formula raises it again
            source.evaluate_node(node)
    for frame in frames[1:]:
        frame.states.update(first.states)


def _is_complete(frames: Sequence[EvaluationFrame], name: str) -> bool:
    """Return whether the column `name` is the same in all `frames`."""
    first = frames[0].get_column(name)
    return all(has_same_values(first, frame.get_column(name)) for frame in frames[1:])
