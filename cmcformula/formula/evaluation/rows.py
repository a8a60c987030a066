"""Row selection: the subset, weights and offset arguments, and missing values."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.evaluation.data import align_to_index, read_array
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.parsing.syntax import Node, deparse_node, make_name_node, parse_expression
from cmcformula.formula.parsing.terms import is_operation
from cmcformula.numerics.linalg import Floats

type Positions = NDArray[np.intp]
type Flags = NDArray[np.bool_]
# (label, expression or None, values on all rows of the data)
type UsedVariable = tuple[str, Node | None, Floats]
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True, eq=False)
class RowArgument:
    """An argument such as weights=, or an offset() term: an expression, or else an array."""

    label: str
    node: Node | None
    array: Vector | None = None
    is_for_new_data: bool = False  # whether `array` has a value for each row to predict

    @property
    def is_log_exposure(self) -> bool:
        """Derived from `label`, which is what saved models store."""
        return self.label.startswith("log of exposure")

    @classmethod
    def from_value(cls, name: str, value: Any, frame: EvaluationFrame) -> RowArgument:
        if isinstance(value, str):
            node = make_name_node(value) if value in frame.keys else _parse_expression(name, value)
            return cls(f"{name} ({node.text})", node)
        if isinstance(value, int | float) and name != "subset":
            return cls.from_value(name, repr(read_array(value, name).values.item()), frame)
        return cls(name, None, read_array(align_to_index(value, frame.table.index, name), name))

    def to_vector(self, frame: EvaluationFrame) -> Vector:
        if self.node is not None:
            return frame.evaluate_node(self.node)
        if self.array is None or (frame.fitted and not self.is_for_new_data):
            raise CmcError(
                f"the {self.label} was passed as an array, so it is unknown for new data; fit the "
                "model with a column name or with offset() in the formula"
            )
        return self.array

    def to_numeric(self, frame: EvaluationFrame) -> Floats:
        vector = self.to_vector(frame)
        vector.validate_text(self.label)
        if vector.is_labelled or vector.width > 1:
            raise CmcError(f"{self.label} must be one column of numbers")
        if len(vector.values) == 1 and self.node is not None:
            return np.broadcast_to(vector.to_numeric(), frame.n_rows)
        return self._validate_length(vector, frame).to_numeric()

    def take_logarithm(self, frame: EvaluationFrame) -> RowArgument:
        """Return the logarithm of this exposure, as an offset argument."""
        if self.node is not None:
            node = parse_expression(f"log({deparse_node(self.node)})")
            return RowArgument(f"log of {self.label}", node)
        with np.errstate(divide="ignore", invalid="ignore"):
            return RowArgument(f"log of {self.label}", None, Vector(np.log(self.to_numeric(frame))))

    def to_labels(self, frame: EvaluationFrame) -> Vector:
        """Evaluate the argument as one column of any type."""
        vector = self.to_vector(frame)
        if vector.width > 1:
            raise CmcError(f"{self.label} must be one column; combine several with interaction()")
        return self._validate_length(vector, frame)

    def to_row_indices(self, frame: EvaluationFrame) -> Positions:
        """Return the rows that this subset selects, plus its NA rows, which count as dropped."""
        vector = self.to_vector(frame)
        if vector.kind == "logical":
            return np.flatnonzero(self._validate_length(vector, frame).values != 0)
        if self.node is None or frame.find_columns(self.node) or vector.kind != "number":
            raise CmcError(
                f"{self.label} must be True or False for each row, such as 'age > 40' or "
                "data.index.isin(labels), or R's row numbers as text, such as '-c(1, 5)'"
            )
        numbers, row_numbers = vector.to_numeric(), np.arange(1, frame.n_rows + 1)
        if np.isin(numbers, row_numbers).all():
            return numbers.astype(np.intp) - 1
        if np.isin(-numbers, row_numbers).all():
            return np.flatnonzero(~np.isin(row_numbers, -numbers))
        raise CmcError(
            f"{self.label} must be row numbers from 1 to {frame.n_rows}, all of one sign"
        )

    def _validate_length(self, vector: Vector, frame: EvaluationFrame) -> Vector:
        if len(vector.values) != frame.n_rows:
            raise CmcError(
                f"{self.label} has length {len(vector.values)}, but the data have {frame.n_rows} "
                "rows; pass one value for each row"
            )
        return vector


def _parse_expression(name: str, text: str) -> Node:
    """Parse the `text` of argument `name`, which may be a one-sided formula such as "~w"."""
    node = parse_expression(text)
    if (node.kind, node.tags) != ("prefix", ("~",)):
        return node
    if is_operation(variable := node.operands[0].strip_parentheses()):
        raise CmcError(
            f"{name}={text!r} must name one variable; for arithmetic write '~I({variable.text})'"
        )
    return variable


@dataclass(frozen=True)
class DroppedRows:
    """The rows dropped for missing values."""

    count: int
    missing: dict[str, int]  # the dropped row count for each incomplete column
    undefined: dict[str, int]  # the dropped row count for each undefined expression
    excess_message: str | None  # from `describe_excess_missing`

    @property
    def causes(self) -> str:
        return describe_dropped_rows(self.missing, self.undefined)

    @property
    def note(self) -> str | None:
        return f"{format_row_count(self.count)} dropped for {self.causes}" if self.count else None


def read_na_action(na_action: object) -> str:
    """Normalize R's or formulaic's name for `na_action`."""
    name = str(na_action).removeprefix("na.")
    name = {"drop": "omit", "raise": "fail"}.get(name, name)
    if name not in ("omit", "exclude", "fail", "impute"):
        raise CmcError(
            f"na_action must be 'omit', 'exclude', 'fail' or 'impute', not {na_action!r}"
        )
    return name


def find_complete_rows(
    frame: EvaluationFrame, subset_rows: Positions | None, used: Sequence[UsedVariable]
) -> tuple[Positions | None, dict[str, int], dict[str, int]]:
    """Return the `subset_rows` (None for all rows) in which no variable in `used` is missing.

    Also return the dropped row counts by incomplete column and by undefined expression.
    """
    non_finite = [entry for entry in used if not np.isfinite(entry[2]).all()]
    if not non_finite:
        return subset_rows, {}, {}
    positions = np.arange(frame.n_rows) if subset_rows is None else subset_rows
    missing, undefined = _find_missing_causes(frame, positions, non_finite)
    is_dropped = sum([*missing.values(), *undefined.values()], np.zeros(len(positions), bool))
    complete = positions[~is_dropped]
    for label, _, values in non_finite:
        if len(infinite := complete[_to_row_mask(np.isinf(values[complete]))]):
            raise CmcError(
                f"{label} is infinite in {format_row_count(len(infinite))}, first at index "
                f"{frame.table.index[infinite[:1]].tolist()[0]!r}; correct the values, change the "
                "transformation or exclude those rows with subset="
            )
    return complete, _count_flags(missing), _count_flags(undefined)


def ignore_missing_columns(
    frame: EvaluationFrame, rows: Positions, variable: UsedVariable
) -> UsedVariable:
    """Return `variable` with zeros where it is NaN for lack of a column, which can be imputed."""
    label, node, values = variable
    is_undefined, values = _to_row_mask(np.isnan(values)), values.copy()
    for name in frame.find_columns(node) if node and is_undefined[rows].any() else ():
        is_missing = frame.get_column(name).is_missing()
        validate_observed(name, is_missing[rows])
        values[is_missing & is_undefined] = 0
    return label, node, values


def validate_observed(name: str, is_missing: Flags) -> None:
    if is_missing.all():
        raise CmcError(
            f"{name} is missing in all {format_row_count(len(is_missing))} in use, so it cannot be "
            "imputed; remove the column"
        )


def _find_missing_causes(
    frame: EvaluationFrame, positions: Positions, used: Iterable[UsedVariable]
) -> tuple[dict[str, Flags], dict[str, Flags]]:
    """Return masks over `positions` for each incomplete column and each undefined expression."""
    missing_by_column: dict[str, Flags] = {}
    undefined: dict[str, Flags] = {}
    for label, node, values in used:
        missing = unexplained = _to_row_mask(np.isnan(values))[positions]
        if not missing.any():
            continue
        for name in frame.find_columns(node) if node else ():
            if (is_missing := frame.get_column(name).is_missing()[positions] & missing).any():
                missing_by_column[name] = missing_by_column.get(name, False) | is_missing
                unexplained = unexplained & ~is_missing
        if unexplained.any():
            (undefined if node else missing_by_column)[label] = unexplained
    return missing_by_column, undefined


def _count_flags(causes: Mapping[str, Flags]) -> dict[str, int]:
    return {name: int(flags.sum()) for name, flags in causes.items()}


def describe_excess_missing(
    frame: EvaluationFrame,
    subset_rows: Positions,
    response: Floats,
    predictors: Sequence[UsedVariable],
) -> str | None:
    """Return an error message if predictors are missing in over half the rows with a response."""
    rows = subset_rows[~_to_row_mask(np.isnan(response))[subset_rows]]
    missing, undefined = _find_missing_causes(frame, rows, predictors)
    causes = missing | undefined
    n_causes = sum(causes.values(), np.zeros(len(rows), dtype=np.intp))
    if 2 * (n_dropped := int(np.count_nonzero(n_causes))) <= len(rows):
        return None
    counts = _count_flags(causes)
    recovered = _count_flags({name: flags & (n_causes == 1) for name, flags in causes.items()})
    names = sorted(causes, key=lambda name: (-counts[name], -recovered[name]))
    lines = [
        f"  {name} is missing in {counts[name]}; removing it recovers "
        f"{format_row_count(recovered[name])}"
        for name in names[:_MAX_LISTED_NAMES]
    ]
    if len(names) > _MAX_LISTED_NAMES:
        lines.append(f"  and {len(names) - _MAX_LISTED_NAMES} more")
    # Columns with the same missing rows recover none singly, so find a set to remove together.
    for count, name in enumerate(names, 1):
        n_causes -= causes[name]
        if 2 * (n_complete := len(rows) - int(np.count_nonzero(n_causes))) >= len(rows):
            removed = format_items(names[:count], 20)
            lines.append(f"Without {removed}, {format_row_count(n_complete)} would remain.")
            break
    return "\n".join([
        f"missing predictors exclude {n_dropped} of the {len(rows)} rows that have a response:",
        *lines,
        "Pass na_action='impute' to keep these rows by multiple imputation. Otherwise remove "
        "columns from the formula, make missing a level with addNA(x), or pass "
        f"na_action='omit' to continue with {format_row_count(len(rows) - n_dropped)}",
    ])  # fmt: skip


def _to_row_mask(flags: Flags) -> Flags:
    return flags if flags.ndim == 1 else np.logical_or.reduce(flags, axis=1)


def describe_dropped_rows(missing: Mapping[str, int], undefined: Mapping[str, int]) -> str:
    descriptions = []
    for cause, counts in (("missing values in", missing), ("undefined values of", undefined)):
        if items := [f"{name} ({count})" for name, count in Counter(counts).most_common()]:
            descriptions.append(f"{cause} {format_items(items, _MAX_LISTED_NAMES, quoted=False)}")
    return " and ".join(descriptions)
