"""DesignSpec, which encodes new rows as model matrix columns without the training data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula.coding.vectors import UnseenLevelsError
from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.design.groups import Grouping, RandomEffectsSpec, RandomTerm
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.label_usage import collect_labels, find_label_columns
from cmcformula.formula.evaluation.row_dependence import validate_row_independence
from cmcformula.formula.evaluation.rows import (
    Positions,
    RowArgument,
    UsedVariable,
    describe_dropped_rows,
    find_complete_rows,
)
from cmcformula.formula.parsing.syntax import Node
from cmcformula.numerics.linalg import Floats

type ResponseKind = Literal[
    "number", "whole", "logical", "text", "factor", "ordered", "matrix", "survival"
]


class NewData(NamedTuple):
    """The model matrix and offset of new rows; both are NaN in rows with a missing value.

    `strata` holds each row's index into the fitted strata, or -1 in those rows. `random` holds
    the random terms on the new rows. `response` is set only if the prediction needs it.
    """

    values: Floats
    offset: Floats
    index: pd.Index
    strata: Positions | None = None
    random: tuple[RandomTerm, ...] = ()
    response: Floats | None = None


@dataclass(frozen=True, eq=False, repr=False)
class DesignSpec:
    """The part of a `Design` that prediction needs; `serialize_spec` serializes it."""

    formula: str  # as in `Design`, like `response_kind` and `response_levels`
    response: Node
    response_kind: ResponseKind
    response_levels: tuple[str, ...] | None
    fixed: ColumnSpec  # the terms and intercept, and the names and assign of the model matrix
    offsets: tuple[RowArgument, ...]
    strata: Grouping | None
    random: tuple[RandomEffectsSpec, ...]
    frame: EvaluationFrame  # the fitted column types, user-defined functions and transform states

    def __repr__(self) -> str:
        return f"<DesignSpec {self.formula}>"

    def __getstate__(self) -> dict[str, Any]:
        frame = self.frame.prune_columns(self.iter_nodes()) if self.frame.n_rows else self.frame
        return vars(self) | {"frame": frame}

    def iter_nodes(self) -> Iterator[Node]:
        """Yield every expression in use, starting with the response."""
        yield self.response
        yield from self.fixed.nodes.values()
        yield from (offset.node for offset in self.offsets if offset.node)
        yield from self.strata.nodes if self.strata else ()
        for effects in self.random:
            yield from (*effects.columns.nodes.values(), *effects.grouping.nodes)

    @property
    def column_specs(self) -> list[ColumnSpec]:
        """The columns of the fixed effects, followed by those of each random term."""
        return [self.fixed, *(effects.columns for effects in self.random)]

    @property
    def data_columns(self) -> list[str]:
        """The names of the data columns that prediction reads."""
        _, *nodes = self.iter_nodes()
        return list(dict.fromkeys(name for node in nodes for name in self.frame.find_columns(node)))

    def replace_exposure(self, exposure: Any, newdata: Any) -> DesignSpec:
        """Return a spec for `newdata` in which `exposure` replaces the fitted exposure=."""
        others = tuple(offset for offset in self.offsets if not offset.is_log_exposure)
        if len(others) == len(self.offsets):
            raise CmcError(
                "exposure= is for a model fitted with exposure=; offsets are read from newdata"
            )
        frame = EvaluationFrame(newdata, None)
        log_exposure = RowArgument.from_value("exposure", exposure, frame).take_logarithm(frame)
        return replace(self, offsets=(*others, replace(log_exposure, is_for_new_data=True)))

    def drop_grouping_terms(self) -> DesignSpec:
        return replace(self, strata=None, random=())

    def read_new_frame(self, newdata: Any) -> EvaluationFrame:
        """Return `newdata` as a frame that conforms each column to its fitted type."""
        frame = self.frame.bind_new_data(newdata)
        groupings = [e.grouping for e in self.random] + ([self.strata] if self.strata else [])
        group_levels = [pair for g in groupings for pair in zip(g.nodes, g.levels, strict=True)]
        value_levels = [(self.response, self.response_levels or ())]
        value_levels += [(offset.node, ()) for offset in self.offsets if offset.node]
        for columns in self.column_specs:
            for label, node in columns.nodes.items():
                value_levels.append((node, columns.variables[label].vector.levels))
        frame.label_columns = find_label_columns(
            self.frame, [node for node, _ in value_levels], [node for node, _ in group_levels]
        )
        if not self.frame.n_rows:
            frame.fitted_labels = collect_labels(self.frame, value_levels + group_levels)
        return frame

    def encode_new_data(self, newdata: Any, unseen: str = "error") -> NewData:
        """Return the model matrix, offset, strata and random terms of `newdata`.

        An unseen factor level or stratum raises CmcError, or gives a NaN row if ``unseen="nan"``.
        An unseen group of a random term gets code -1.
        """
        frame = self.read_new_frame(newdata)
        if validate_option("unseen", unseen, ("error", "nan")) == "nan":
            seen_rows, (used, strata), subset = _evaluate_seen_rows(frame, self._evaluate_variables)
        else:
            seen_rows, subset = np.arange(frame.n_rows), frame
            used, strata = self._evaluate_variables(frame)
        rows, _, undefined = find_complete_rows(subset, None, used)
        if undefined:
            emit_warning(f"predictions are NaN for {describe_dropped_rows({}, undefined)}")
        complete_rows = np.arange(subset.n_rows) if rows is None else rows

        def scatter_rows(values: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
            return _scatter_rows(values, seen_rows[complete_rows], frame.n_rows, fill_value)

        def build_matrix(columns: ColumnSpec) -> Floats:
            return scatter_rows(columns.build_new_matrix(subset, complete_rows))

        offsets = (values[complete_rows] for _, _, values in used[: len(self.offsets)])
        return NewData(
            build_matrix(self.fixed),
            scatter_rows(sum(offsets, np.zeros(len(complete_rows)))),
            frame.table.index,
            None if strata is None else scatter_rows(strata[complete_rows], -1),
            tuple(
                e.build_term(_encode_groups(frame, e.grouping), build_matrix(e.columns))
                for e in self.random
            ),
        )

    def encode_new_response(self, newdata: Any) -> Floats:
        """Encode the response of `newdata` like the fitted one, with NaN for missing values."""
        frame = self.read_new_frame(newdata)
        validate_row_independence(frame, [self.response])
        vector = frame.get_variable(self.response)
        if self.response_levels:
            vector = vector.to_factor().match_levels(self.response_levels, self.response.text)
        return np.array(vector.values if vector.width > 1 else vector.values.ravel())

    def _evaluate_variables(
        self, frame: EvaluationFrame
    ) -> tuple[list[UsedVariable], Positions | None]:
        """Return the variables that must be non-missing (offsets first), and the stratum codes."""
        _, *nodes = replace(self, random=()).iter_nodes()
        slopes = (node for effects in self.random for node in effects.columns.nodes.values())
        validate_row_independence(frame, [*nodes, *slopes])
        used: list[UsedVariable] = [(o.label, o.node, o.to_numeric(frame)) for o in self.offsets]
        for columns in self.column_specs:
            for label, node in columns.nodes.items():
                used.append((label, node, columns.evaluate_new_values(frame, label)))
        if not self.strata:
            return used, None
        codes = self.strata.encode_new_rows(frame)
        unseen = codes < 0
        for node in self.strata.nodes:
            used.append((node.text, node, frame.get_variable(node).values))
            unseen &= ~frame.get_variable(node).is_missing()
        if unseen.any():
            first = frame.table.index[unseen].tolist()[0]
            name, levels, _ = self.strata.groups
            message = f"{name} has a new stratum at index {first!r}"
            raise UnseenLevelsError.from_rows(unseen, message, levels)
        return used, codes


def _evaluate_seen_rows[T](
    frame: EvaluationFrame, evaluate: Callable[[EvaluationFrame], T]
) -> tuple[Positions, T, EvaluationFrame]:
    """Apply `evaluate` to the rows without unseen levels; return (rows, result, their frame)."""
    seen_rows, subset = np.arange(frame.n_rows), frame
    while True:
        try:
            return seen_rows, evaluate(subset), subset
        except UnseenLevelsError as error:
            if len(error.rows) != len(seen_rows):
                raise
            seen_rows = seen_rows[~error.rows]
            subset = frame.take_new_rows(seen_rows)


def _encode_groups(frame: EvaluationFrame, grouping: Grouping) -> Positions:
    def compute_codes(subset: EvaluationFrame) -> Positions:
        validate_row_independence(subset, grouping.nodes)
        return grouping.encode_new_rows(subset)

    seen_rows, codes, _ = _evaluate_seen_rows(frame, compute_codes)
    return _scatter_rows(codes, seen_rows, frame.n_rows, -1)


def _scatter_rows(
    values: np.ndarray, rows: Positions, n_rows: int, fill_value: float
) -> np.ndarray:
    """Return `n_rows` rows with `values` at the increasing `rows` and `fill_value` elsewhere."""
    if len(rows) == n_rows:
        return values
    result = np.full((n_rows, *values.shape[1:]), fill_value, values.dtype, order="F")
    result[rows] = values
    return result
