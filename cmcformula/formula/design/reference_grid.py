"""Reference grids: synthetic rows that vary some columns and fix the others at reference values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.model_design import Design
from cmcformula.formula.evaluation.frame import EvaluationFrame, list_subexpressions
from cmcformula.formula.evaluation.label_usage import LABEL_FUNCTIONS
from cmcformula.formula.parsing.syntax import Node
from cmcformula.numerics.linalg import Floats

_MAX_DISCRETE_VALUES = 5
_GRID_POINTS = 100
_LEVEL_FUNCTIONS = LABEL_FUNCTIONS | {"strata"}


@dataclass(frozen=True, eq=False)
class DataColumn:
    """A data column on the rows of positive weight. Values are coded as in a `Vector`."""

    name: str
    vector: Vector
    weights: Floats
    is_categorical: bool
    is_offset: bool = False  # whether only offsets use it

    @cached_property
    def _value_counts(self) -> tuple[Floats, np.ndarray]:
        """The sorted distinct values (NaN last) and the total weight of each."""
        values = self.vector.values
        if self.weights.min() == self.weights.max():
            return np.unique(values, return_counts=True)
        distinct, inverse = np.unique(values, return_inverse=True)
        return distinct, np.bincount(inverse, self.weights)

    @cached_property
    def _finite_counts(self) -> tuple[Floats, Floats]:
        is_finite = np.isfinite(self._value_counts[0])
        return self._value_counts[0][is_finite], self._value_counts[1][is_finite]

    @property
    def is_discrete(self) -> bool:
        return self.is_categorical or len(self._finite_counts[0]) <= _MAX_DISCRETE_VALUES

    @property
    def distinct_values(self) -> Floats:
        return self._value_counts[0]

    @property
    def n_values(self) -> int:
        return len(self._value_counts[0])

    def compute_quantiles(self, probabilities: Any) -> Floats:
        """Compute quantiles that are observed values, so every transform is defined at them."""
        values, weights = self._finite_counts
        return np.unique(np.quantile(values, probabilities, method="inverted_cdf", weights=weights))

    @property
    def reference_value(self) -> float:
        """The mode of a categorical column, or else the median."""
        if self.is_categorical or not len(self._finite_counts[0]):
            return self._value_counts[0][self._value_counts[1].argmax()]
        return self.compute_quantiles(0.5)[0]

    def find_most_frequent(self, max_count: int) -> Floats:
        values, weights = self._value_counts
        return values[np.sort(np.argsort(-weights, kind="stable")[:max_count])]

    def build_grid(self) -> Floats:
        """Return a grid over the column's range, refined where the data are dense."""
        values = self._finite_counts[0]
        if len(values) <= _GRID_POINTS and values[-1] - values[0] == len(values) - 1:
            return values
        uniform = np.linspace(values[0], values[-1], _GRID_POINTS)
        return np.union1d(uniform, self.compute_quantiles(np.linspace(0, 1, _GRID_POINTS // 4)))

    def build_rug(self, max_count: int) -> pd.Index:
        """Return at most `max_count` distinct values, evenly spaced by rank."""
        values = self._finite_counts[0]
        indices = np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)
        return self.decode_values(values[indices])

    def build_new_column(self, values: Floats) -> pd.Index:
        """Decode `values` to the fitted duration or timezone type, as prediction requires."""
        if self.vector.has_timezone:
            return pd.DatetimeIndex(self.decode_values(values), tz="UTC")
        if not self.vector.is_duration:
            return self.decode_values(values)
        # Nanoseconds overflow after 106,751 days.
        unit, per_day = ("us", 86400e6) if (np.abs(values) > 1e5).any() else ("ns", 86400e9)
        return pd.Index(np.round(values * per_day).astype(f"timedelta64[{unit}]"))

    def decode_values(self, values: Floats) -> pd.Index:
        """Convert float-coded `values` to dates, numbers, booleans or labels."""
        kind, levels = self.vector.kind, self.vector.levels
        if kind == "date":
            return pd.to_datetime(np.round(values * 86400e6), unit="us").rename(self.name)
        if kind == "number":
            return pd.Index(values, name=self.name)
        table = np.array([False, True, None] if kind == "logical" else [*levels, None], object)
        return pd.Index(table[np.nan_to_num(values, nan=-1).astype(int)], object, name=self.name)


def collect_data_columns(design: Design, weights: Floats) -> dict[str, DataColumn]:
    """Return the data columns that the terms and offsets use, with any imputations stacked."""
    spec, has_weight = design.spec.drop_grouping_terms(), weights > 0
    frames = [each.spec.frame for each in design.imputations or (design,)]
    rows = design.positions[has_weight]
    nodes = list_subexpressions(spec.iter_nodes())
    calls = (node for node in nodes if node.kind == "call" and node.value in _LEVEL_FUNCTIONS)
    factors = {n.value for call in calls for n in _get_data_operands(call) if n.kind == "name"}
    in_terms = {c for node in spec.fixed.nodes.values() for c in spec.frame.find_columns(node)}
    columns, weights = {}, np.tile(weights[has_weight], len(frames))
    for name in spec.data_columns:
        vector, *others = parts = [frame.get_column(name).take_rows(rows) for frame in frames]
        if others:
            levels = tuple(dict.fromkeys(level for part in parts for level in part.levels))
            values = np.concatenate([part.recode_levels(levels).values for part in parts])
            vector = replace(vector, values=values, levels=levels)
        is_categorical = vector.is_categorical or name in factors
        columns[name] = DataColumn(name, vector, weights, is_categorical, name not in in_terms)
    return columns


def find_input_columns(frame: EvaluationFrame, node: Node) -> list[str]:
    """List the data columns on which the value of `node` depends."""
    parts = _get_data_operands(node) if node.kind == "call" else [node]
    return list(dict.fromkeys(name for part in parts for name in frame.find_columns(part)))


def _get_data_operands(call: Node) -> Sequence[Node]:
    """Return the operands of `call`, excluding those that only order its levels."""
    return call.operands[:1] if call.value == "reorder" else call.operands
