"""ImputedDesign: one formula on several completed versions of a data set."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cmcformula.errors import CmcError, CmcWarning
from cmcformula.formula.coding.encoding import BlockMatrix, ModelMatrix
from cmcformula.formula.design.groups import RandomTerm
from cmcformula.formula.design.imputed_checks import read_frames, validate_designs
from cmcformula.formula.design.incomplete import evaluate_columns
from cmcformula.formula.design.model_design import Design
from cmcformula.formula.evaluation.data import is_frame_list
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import Flags, Positions
from cmcformula.formula.evaluation.shared_states import share_transform_states
from cmcformula.formula.parsing.syntax import Node, parse_expression, parse_formula
from cmcformula.numerics.averaging import average_arrays
from cmcformula.numerics.linalg import Floats, Ints


class Imputer(Protocol):
    """Imputes the rows of a resample again."""

    @property
    def seed(self) -> int:
        """The random seed, which is drawn at random if the user gave none."""

    @property
    def description(self) -> str:
        """A sentence for the methods paragraph."""

    def impute_rows(
        self, positions: Positions, counts: Ints, held_out: Flags | None
    ) -> Sequence[pd.DataFrame]:
        """Return completed frames with one row for each of `positions` in the input data.

        `counts` replace any frequency weights. The rows flagged in `held_out` must not inform the
        imputation models, and their response must not be used. If all are flagged, they are imputed
        from each other's predictors. The result must be a deterministic function of the arguments.
        """

    def build_design(self, parts: Sequence[Ints] = ()) -> Design:
        """Impute the design again, with each of `parts` imputed without the others.

        A part is a case count for each row. A row in several parts has the values of the last.
        """

    def update_design(
        self, design: ImputedDesign, formula: str, same_rows: bool, changes: Mapping[str, Any]
    ) -> Design | None:
        """Impute the result of `update_formula` again; None if the imputations still suit it."""


@dataclass(frozen=True, eq=False, repr=False)
class ImputedDesign(Design):
    """The `imputations` have the same rows, levels, bases, weights and groups.

    The matrices, offset and random slopes are means over the imputations: they have the common
    rank, and give the pooled linear predictor, but must not be fitted. Other values, including
    `response`, are those of the first imputation.
    """

    imputer: Imputer | None = None

    def build_matrix(self, without: str | None = None) -> ModelMatrix:
        matrix = super().build_matrix(without)
        values = (design.build_matrix(without).values for design in self.imputations)
        return matrix._replace(values=average_arrays(values))

    def build_blocks(self, without: str | None = None) -> BlockMatrix:
        blocks = super().build_blocks(without)
        values = (design.build_blocks(without).values for design in self.imputations)
        return blocks._replace(values=average_arrays(values))

    @property
    def random(self) -> tuple[RandomTerm, ...]:
        by_term = zip(*(design.random for design in self.imputations), strict=True)
        return tuple(t[0]._replace(values=average_arrays(e.values for e in t)) for t in by_term)

    def encode_rows(self, data: pd.DataFrame) -> tuple[Floats, Floats]:
        """Return the values of `build_blocks`, and of the random terms, for completed `data`."""
        frame, rows, count = self.spec.read_new_frame(data), slice(None), len(data)
        fixed, *random = (evaluate_columns(spec, frame, rows) for spec in self.spec.column_specs)
        slopes = [columns.build_matrix(rows, count, None).values for columns in random]
        blocks = fixed.build_blocks(rows, count, None).values
        return blocks, np.hstack([np.empty((count, 0)), *slopes])

    def select_terms(self, labels: Iterable[str]) -> Design:
        labels = tuple(labels)
        lower_degrees = set(labels) - {term.label for term in self.terms}
        self._share_states(parse_expression(label) for label in lower_degrees)
        designs = tuple(design.select_terms(labels) for design in self.imputations)
        return replace(self, _fixed=designs[0]._fixed, _updated_rhs=None, imputations=designs)

    def take_rows(self, positions: ArrayLike, name: str = "these rows") -> Design:
        return self._map_designs(lambda design: design.take_rows(positions, name))

    def declare_weight_type(self, weight_type: str | None) -> Design:
        if weight_type is None:
            return self
        return self._map_designs(lambda design: design.declare_weight_type(weight_type))

    def replace_weights(self, weights: Floats) -> Design:
        return self._map_designs(lambda design: design.replace_weights(weights))

    def attach_data(self, data: Any) -> Design:
        frames = read_frames(data) if is_frame_list(data) else [None]
        if len(frames) != len(self.imputations):
            raise CmcError(f"data= must be the list of {len(self.imputations)} frames of the fit")
        pairs = zip(self.imputations, frames, strict=True)
        return self._replace_imputations([design.attach_data(frame) for design, frame in pairs])

    def update_formula(self, formula: str, same_rows: bool = False, **changes: Any) -> Design:
        imputer = None if isinstance(changes.get("data"), EvaluationFrame) else self.imputer
        if imputer and (updated := imputer.update_design(self, formula, same_rows, changes)):
            return updated
        if "data" not in changes:
            self._share_states(parse_formula(formula))
            return self._map_designs(lambda d: d.update_formula(formula, same_rows, **changes))
        if same_rows:
            return self.attach_data(changes.pop("data")).update_formula(formula, True, **changes)
        return self.imputations[0].update_formula(formula, **changes)

    def _share_states(self, nodes: Iterable[Node | None]) -> None:
        share_transform_states([design._source.frame for design in self.imputations], nodes)

    def _map_designs(self, transform: Callable[[Design], Design]) -> ImputedDesign:
        return self._replace_imputations(_map_imputations(transform, self.imputations))

    def _replace_imputations(self, designs: Sequence[Design]) -> ImputedDesign:
        """Combine `designs`, which derive from `imputations`; keep the imputer and added notes."""
        combined = combine_designs(designs)
        added = (note for note in self.notes if note not in self.imputations[0].notes)
        return replace(combined, imputer=self.imputer, notes=(*added, *combined.notes))


def build_from_frames(
    data: Sequence[Any],
    functions: Mapping[str, Any] | None,
    nodes: Iterable[Node | None],
    build: Callable[[EvaluationFrame], Design],
) -> ImputedDesign:
    """Apply `build` to each frame of `data`, with the same bases for the calls in `nodes`."""
    frames = [EvaluationFrame(table, functions) for table in read_frames(data)]
    share_transform_states(frames, nodes)
    return combine_designs(_map_imputations(build, frames))


def update_design(design: Design, formula: str, same_rows: bool, **changes: Any) -> Design:
    """Call `Design.update_formula`, where the data in `changes` may be a list of frames."""
    if same_rows or not is_frame_list(changes.get("data")):
        return design.update_formula(formula, same_rows, **changes)
    return build_from_frames(
        changes.pop("data"),
        design._source.frame.functions,
        [*design._nodes, *parse_formula(formula)],
        lambda frame: design.update_formula(formula, data=frame, **changes),
    )


def _map_imputations[T](function: Callable[[T], Design], items: Sequence[T]) -> list[Design]:
    """Apply `function` to `items`. After the first, errors name their frame and warnings, which
    would repeat, are ignored."""
    designs = [function(items[0])]
    for index, item in enumerate(items[1:], 1):
        try:
            with warnings.catch_warnings(action="ignore", category=CmcWarning):
                designs.append(function(item))
        except CmcError as error:
            error.args = (f"in data[{index}]: {error}",)
            raise
    return designs


def combine_designs(designs: Sequence[Design]) -> ImputedDesign:
    """Validate that `designs` are imputations of the same rows, and combine them."""
    validate_designs(designs)
    values = {field.name: getattr(designs[0], field.name) for field in fields(Design)}
    values.update(offset=average_arrays(d.offset for d in designs), imputations=tuple(designs))
    return ImputedDesign(**values)
