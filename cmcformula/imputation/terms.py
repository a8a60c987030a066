"""The imputation problem of a formula: its terms are the predictors of the imputation models."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.formula.coding.encoding import (
    BlockSpec,
    Variable,
    encode_blocks,
    find_column_blocks,
)
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.design.groups import Groups
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.parsing.syntax import Node
from cmcformula.imputation.outcome import ModelTraits, get_row_weights, make_outcome, scatter_rows
from cmcformula.imputation.problem import (
    MAX_INDICATORS,
    FeatureBlock,
    ImputationProblem,
    RowGroups,
    Sources,
    describe_column,
    make_column_block,
    sort_groupings,
)
from cmcformula.likelihoods.rows import is_whole
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, find_independent_columns

_MIN_RESIDUAL_DF = 10
# An indicator with fewer rows at its rarer value can be aliased by chance.
_MIN_CASES = 10
_RANGE_STEPS = np.linspace(0.02, 0.4, 20)
_EXTRAPOLATING_CALLS = {"I", "poly", "ns", "scale", "center", "log", "log2", "log10", "sqrt"}


class TermEncoder:
    """Evaluates the terms of `design` at imputed values of the columns `names`."""

    def __init__(self, design: Design, names: Collection[str]) -> None:
        self.design, self.spec, self.names = design, design.spec, frozenset(names)
        self.frame, specs = self.spec.frame, self.spec.column_specs
        self.nodes = {label: node for spec in specs for label, node in spec.nodes.items()}
        self.variables = {label: v for spec in specs for label, v in spec.variables.items()}
        self.inputs = {label: self._read_inputs(node) for label, node in self.nodes.items()}
        #: For some columns, values outside the observed range. They follow the data's rows.
        self.extra_values: dict[str, Floats] = {}
        for name in names:
            self._extend_range(name)

    def _extend_range(self, name: str) -> None:
        """Let a continuous column that is not additive take values outside its observed range.

        Its extremes are often the rows that are missing, and truncating them inflates a curvature.
        """
        labels = [label for label, inputs in self.inputs.items() if name in inputs]
        calls = {
            node.value
            for label in labels
            for node in self.nodes[label].walk_tree()
            if node.kind == "call"
        }
        series, column = self.frame.get_series(name), self.frame.get_column(name)
        if series.dtype.kind != "f" or self._find_scale(name)[1] or calls - _EXTRAPOLATING_CALLS:
            return
        values = column.values[self.design.positions]
        if is_whole(values := values[~np.isnan(values)]):
            return
        low, high = values.min(), values.max()
        steps = (high - low) * _RANGE_STEPS
        # A column of one sign keeps it.
        extra = np.r_[
            (low - steps)[: len(steps) * (low < 0)], (high + steps)[: len(steps) * (high > 0)]
        ]
        self.extra_values[name] = extra
        for label in labels:
            self.inputs[label][name] = Vector(np.r_[column.values, extra])
            if len(self.inputs[label]) == 1:
                vector, added = (
                    self.variables[label].vector,
                    self._evaluate_node(label, {name: Vector(extra)}),
                )
                extended = replace(vector, values=np.concatenate([vector.values, added]))
                self.variables[label] = Variable(label, extended)

    def _read_inputs(self, node: Node) -> dict[str, Vector]:
        """Return the columns that `node` reads, including per-row arrays in functions=."""
        frame = self.frame
        arrays = {n: frame.functions[n] for n in node.iter_names() if n in frame.functions}
        inputs = {name: value for name, value in arrays.items() if frame.is_per_row(value)}
        return inputs | {name: frame.get_column(name) for name in frame.find_columns(node)}

    def build_problem(self, traits: ModelTraits) -> ImputationProblem:
        design, rows, outcome = (
            self.design,
            self.design.positions,
            make_outcome(self.design, traits),
        )
        blocks, groupings = [], list(self._iterate_groupings())
        for block, _ in find_column_blocks(self.spec.fixed.terms, True):
            label, vector = block[0][0], self.variables[block[0][0]].vector
            is_large = len(block) == 1 and len(vector.levels) > MAX_INDICATORS
            if is_large and self.names.isdisjoint(self.inputs[label]):
                groupings.append(RowGroups(label, np.nan_to_num(vector.values).astype(int), False))
            else:
                blocks.append(self._make_block(block))
        # A column that occurs only with others, as in I(a / b), is a predictor by itself too.
        sole_inputs = {
            name for inputs in self.inputs.values() if len(inputs) == 1 for name in inputs
        }
        for name in self.spec.data_columns:
            vectors = [inputs[name] for inputs in self.inputs.values() if name in inputs]
            if not vectors or name in sole_inputs:
                continue
            vector = vectors[0]
            if name in self.names or not vector.is_missing()[rows].any():
                blocks.append(make_column_block(vector, name if name in self.names else None))
        weights = get_row_weights(design)
        for values in (design.offset, np.log(np.where(weights > 0, weights, 1))):
            if np.ptp(values):
                blocks.append(make_column_block(Vector(scatter_rows(design, values))))
        groupings, columns = sort_groupings(groupings, rows), {}
        for name in filter(self.names.__contains__, self.spec.data_columns):
            vector, is_additive = self._find_scale(name)
            extra = self.frame.n_rows + np.flatnonzero(
                np.isfinite(vector.values[self.frame.n_rows :])
            )
            column = describe_column(name, vector, rows, groupings, is_additive)
            columns[name] = column._replace(extra_donors=extra.tolist())
        return ImputationProblem(columns, blocks, groupings, outcome)

    def validate_independence(self) -> None:
        """Raise CmcError if an incomplete column is aliased with others in the complete rows.

        Imputed values would satisfy the relation only approximately, so a fit would estimate its
        aliased coefficient from the approximation error.
        """
        used = dict.fromkeys(name for inputs in self.inputs.values() for name in inputs)
        names, rows = sorted(used, key=self.names.__contains__), self.design.positions
        vectors = {name: self._find_scale(name)[0] for name in names}
        for vector in vectors.values():
            rows = rows[~vector.is_missing()[rows]]
        columns = [
            (name, column)
            for name, vector in vectors.items()
            for column in _encode_main_effect(vector.take_rows(rows))
        ]
        if len(rows) <= len(columns) + _MIN_RESIDUAL_DF:
            return
        x = np.column_stack([np.ones(len(rows)), *(column for _, column in columns)])
        for name, column in compress(columns, ~find_independent_columns(compute_r_factor([x]))[1:]):
            counts = np.unique(column, return_counts=True)[1]
            if name in self.names and (len(counts) > 2 or len(rows) - counts.max() >= _MIN_CASES):
                raise CmcError(
                    f"{name} cannot be imputed, because where it is observed it is collinear with "
                    "the formula's other variables, as a total, a recoded copy or a nested factor "
                    "is; remove one of them from the formula, or write it in terms of the others, "
                    "as in I(a + b)"
                )

    def _find_scale(self, name: str) -> tuple[Vector, bool]:
        """Return column `name` as it is modelled, and whether it is only an additive main effect.

        A column that occurs in one transform, such as log(x) or factor(x), is on that scale.
        """
        label, *others = (label for label, inputs in self.inputs.items() if name in inputs)
        vector = self.variables[label].vector
        if others or len(self.inputs[label]) > 1 or vector.width > 1:
            return self.inputs[label][name], False
        is_slope = any(label in effects.columns.variables for effects in self.spec.random)
        terms = [term.label for term in self.spec.fixed.terms if label in term.variables]
        return vector, terms == [label] and not is_slope

    def _iterate_groupings(self) -> Iterator[RowGroups]:
        design, by_name = self.design, dict[str, RowGroups]()
        partitions: list[tuple[Groups, ColumnSpec | None]]
        partitions = [(groups, None) for groups in design.clusters]
        partitions += [(effects.grouping.groups, effects.columns) for effects in self.spec.random]
        for groups, columns in partitions:
            codes = scatter_rows(design, groups.codes)
            known = by_name.get(groups.name, RowGroups(groups.name, codes, True))
            by_name[groups.name] = known._replace(
                slopes=[*known.slopes, *self._list_slopes(columns)]
            )
        yield from by_name.values()
        if strata := design.strata:
            is_matched = design.response_kind != "survival"
            yield RowGroups(strata.name, scatter_rows(design, strata.codes), is_matched)

    def _list_slopes(self, columns: ColumnSpec | None) -> list[FeatureBlock]:
        blocks = find_column_blocks(columns.terms, True) if columns else []
        return [self._make_block(block) for block, _ in blocks]

    def _make_block(self, block: BlockSpec) -> FeatureBlock:
        names = self.names.intersection(name for label, _ in block for name in self.inputs[label])
        return FeatureBlock(names, partial(self._encode_block, block))

    def _encode_block(self, block: BlockSpec, rows: Ints, sources: Sources) -> Floats:
        """Encode `block`, with NaN in the rows where one of its variables is undefined."""
        values = {label: self._evaluate_variable(label, rows, sources) for label, _ in block}
        is_defined = np.isfinite(np.column_stack(list(values.values()))).all(axis=1)
        if not is_defined.all():
            values = {label: np.where(np.isfinite(v), v, 0) for label, v in values.items()}
        matrix, _ = encode_blocks([block], self.variables, values, slice(None), len(rows), True)
        matrix[~is_defined] = np.nan
        return matrix.T

    def _evaluate_variable(self, label: str, rows: Ints, sources: Sources) -> Floats:
        inputs, fitted = self.inputs[label], self.variables[label].vector
        if self.names.isdisjoint(inputs):
            return fitted.values[rows]
        if len(inputs) == 1:
            return fitted.values[sources[next(iter(inputs))]]
        columns = {
            name: vector.take_rows(sources[name] if name in self.names else rows)
            for name, vector in inputs.items()
        }
        return self._evaluate_node(label, columns)

    def _evaluate_node(self, label: str, columns: dict[str, Vector]) -> Floats:
        frame = EvaluationFrame.from_schema(columns, self.frame.functions, self.frame.states)
        frame.n_rows = len(next(iter(columns.values())).values)
        vector, fitted = frame.get_variable(self.nodes[label]), self.variables[label].vector
        if fitted.is_categorical:
            vector = vector.to_factor().recode_levels(fitted.levels)
        return vector.values


def _encode_main_effect(vector: Vector) -> list[Floats]:
    """Return the columns of a complete `vector`, scaled to at most 1; none for a large factor."""
    if vector.width > 1:
        return []
    values = vector.values.reshape(-1)
    if not vector.is_categorical:
        return [values / (np.abs(values).max(initial=0) or 1)]
    levels = np.unique(values)
    return [1.0 * (values == level) for level in levels[1:] if len(levels) <= MAX_INDICATORS]
