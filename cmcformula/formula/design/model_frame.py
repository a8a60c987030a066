"""Resolves a model's terms and complete rows, as R's model.frame does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula.coding import encoding
from cmcformula.formula.coding.contrasts import Contrast
from cmcformula.formula.coding.encoding import RowIndexer, Variable
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.clusters import ClusterArgument, get_name
from cmcformula.formula.design.columns import ColumnSpec, build_term
from cmcformula.formula.design.groups import Grouping, Groups, RandomEffectsSpec
from cmcformula.formula.design.spec import ResponseKind
from cmcformula.formula.design.survey import build_survey_design
from cmcformula.formula.evaluation import screening
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import (
    DroppedRows,
    Positions,
    RowArgument,
    UsedVariable,
    describe_excess_missing,
    find_complete_rows,
    ignore_missing_columns,
    validate_observed,
)
from cmcformula.formula.evaluation.survival import check_intervals
from cmcformula.formula.parsing.random_terms import expand_random_terms
from cmcformula.formula.parsing.syntax import Node
from cmcformula.formula.parsing.terms import (
    TermExpansion,
    expand_terms,
    find_grouping_columns,
    is_random_term,
)
from cmcformula.inference.strata import SurveyStrata
from cmcformula.numerics.linalg import Floats

SURVEY_ARGUMENTS = ("cluster", "survey_weights", "survey_strata")
ROW_ARGUMENTS = ("weights", "offset", "subset", *SURVEY_ARGUMENTS, "exposure")


@dataclass(frozen=True, eq=False)
class DesignInputs:
    """The data and arguments of a design, excluding its formula."""

    frame: EvaluationFrame
    contrasts: Mapping[str, Contrast]
    na_error_hint: str | None  # if set, a missing value raises CmcError with this remedy
    pads_dropped: bool  # whether per-row results have NaN for dropped rows (na.exclude)
    keeps_incomplete: bool = False  # whether rows that lack only predictors are kept, to impute
    weights: RowArgument | None = None
    offset: RowArgument | None = None
    subset: RowArgument | None = None
    cluster: ClusterArgument | None = None
    survey_weights: RowArgument | None = None
    survey_strata: ClusterArgument | None = None
    exposure: RowArgument | None = None
    split_weights: Floats | None = None  # overrides `weights` after a holdout splits rows' cases
    weight_type: str | None = None  # set by freq_weights= and var_weights=
    subset_rows: Positions | None = None  # None for all rows
    warned: set[str] = field(default_factory=set)

    @property
    def arguments(self) -> dict[str, RowArgument]:
        return {name: argument for name in ROW_ARGUMENTS if (argument := getattr(self, name))}

    @property
    def is_survey(self) -> bool:
        return bool(self.survey_weights or self.survey_strata)

    @property
    def subset_indexer(self) -> RowIndexer:
        return slice(None) if self.subset_rows is None else self.subset_rows

    def replace_arguments(self, **changes: Any) -> DesignInputs:
        """Return a copy with the data or `arguments` in `changes`; None removes an argument."""
        inputs = self
        if "weights" in changes:
            inputs = replace(inputs, split_weights=None, weight_type=None)
        if "data" in changes:
            for name, argument in self.arguments.items():
                if argument.node is None and name not in changes:
                    raise CmcError(f"{name} was an array, so pass {name}= again with the new data")
            if not isinstance(frame := changes["data"], EvaluationFrame):
                frame = EvaluationFrame(frame, self.frame.functions)
            inputs = replace(inputs, frame=frame, split_weights=None, warned=set())
        if not inputs.frame.n_rows:
            raise CmcError("the data have no rows")
        arguments = {name: value for name, value in changes.items() if name != "data"}
        for name, value in arguments.items():
            kind = ClusterArgument if name in ("cluster", "survey_strata") else RowArgument
            arguments[name] = None if value is None else kind.from_value(name, value, inputs.frame)
        inputs = replace(inputs, **arguments)
        if inputs.weights and inputs.survey_weights:
            raise CmcError(
                "pass weights or survey_weights, not both; for grouped binomial data, write "
                "cbind(successes, failures)"
            )
        if inputs.weights and inputs.survey_strata:
            raise CmcError("with survey_strata, pass the weights as survey_weights=, not weights=")
        if changes.keys().isdisjoint(("data", "subset")):
            return inputs
        subset_rows = inputs.subset.to_row_indices(inputs.frame) if inputs.subset else None
        if subset_rows is not None and not len(subset_rows):
            raise CmcError("no rows are left: subset is true for none of them")
        return replace(inputs, subset_rows=subset_rows)

    def warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                emit_warning(message)

    def list_offsets(self, offset_nodes: Sequence[Node]) -> list[RowArgument]:
        arguments = [RowArgument(node.text, node) for node in offset_nodes]
        log_exposure = self.exposure and self.exposure.take_logarithm(self.frame)
        return [*arguments, *filter(None, (self.offset, log_exposure))]

    def check_names(self, removed: Iterable[Node]) -> None:
        """Validate `removed`: a misspelt name after "-" would silently leave its column in."""
        for node in removed:
            if node.kind != "name":
                self.frame.evaluate_node(node)
            elif node.value not in self.frame.keys:
                raise self.frame.build_column_error(node.value)


class ModelFrame:
    """The variables of a formula, restricted to the complete cases."""

    def __init__(self, inputs: DesignInputs, response: Node, right: Node) -> None:
        self.source, self.frame, self.response, self._right = inputs, inputs.frame, response, right
        self.rows: RowIndexer = inputs.subset_indexer
        self.constant_columns: list[str] = []
        self.frame.get_variable(response)
        self._dot_exclusions = {*response.iter_names(), *find_grouping_columns(right)}
        for argument in (
            inputs.cluster,
            inputs.survey_weights,
            inputs.survey_strata,
            inputs.exposure,
        ):
            if argument and argument.node:
                self._dot_exclusions.update(argument.node.iter_names())
        self._expand_rhs()
        grouping_terms = self.expansion.grouping_terms
        self.strata = [node for node in grouping_terms if not is_random_term(node)]
        self._strata_variables = [node for call in self.strata for node in call.operands]
        self._random_specs = expand_random_terms(filter(is_random_term, grouping_terms))
        self._drop_constant_columns()
        self._drop_incomplete_rows()
        # Dropping rows can make a column constant, and removing that column can restore rows.
        while self.dropped.count and self._drop_constant_columns():
            self._drop_incomplete_rows()
        self.fixed = self._build_column_spec(self.expansion)

    def build_response(self) -> tuple[Vector, ResponseKind]:
        label, vector = self.response.text, self.frame.get_variable(self.response)
        is_survival = self.response.is_call("Surv")
        if vector.width > 2 and not is_survival:
            raise CmcError(
                f"the response {label} has {vector.width} columns; "
                "it must have one, or two as in cbind(successes, failures)"
            )
        vector = vector.drop_unused_levels(self.rows) if vector.is_labelled else vector
        values = vector.values if vector.width > 1 else vector.values.ravel()
        values = np.array(values[self.rows])
        encoding.check_magnitudes(values.reshape(self.n_rows, -1), lambda _: label)
        kind: str = vector.kind
        if is_survival:
            check_intervals(label, values, self.frame.table.index[self.rows])
            kind = "survival"
        elif vector.width > 1:
            kind = "matrix"
        elif not vector.is_categorical:
            kind = "whole" if kind == "number" and (values == values.round()).all() else "number"
        return replace(vector, values=values), cast(ResponseKind, kind)

    def build_weights(self, argument: RowArgument) -> Floats:
        split = self.source.split_weights
        weights = np.array((self._numbers[argument] if split is None else split)[self.rows])
        if (weights < 0).any() or not weights.any():
            raise CmcError(f"{argument.label} must not be negative, nor all zero")
        encoding.check_magnitudes(weights[:, None], lambda _: argument.label)
        return weights

    def build_offset(self) -> Floats:
        weights = (self.source.weights, self.source.survey_weights)
        parts = (v[self.rows] for argument, v in self._numbers.items() if argument not in weights)
        return sum(parts, np.zeros(self.n_rows))

    def build_clusters(self) -> tuple[tuple[Groups, ...], SurveyStrata | None]:
        """Return the clusters of each dimension, and the strata if the rows are a survey."""
        inputs = self.source
        if inputs.is_survey:
            return build_survey_design(self.frame, self.rows, inputs.cluster, inputs.survey_strata)
        return inputs.cluster.build_groups(self.frame, self.rows) if inputs.cluster else (), None

    def iter_random_effects(self) -> Iterator[RandomEffectsSpec]:
        for spec in self._random_specs:
            columns = self._build_column_spec(spec.left)
            vectors = [self.frame.get_variable(node) for node in spec.factors]
            grouping = Grouping.from_vectors(spec.group, vectors, self.rows, spec.factors)
            yield RandomEffectsSpec(spec.label, columns, grouping)

    def collect_notes(self) -> tuple[str, ...]:
        """Return the data notes for summaries, and emit each data warning once."""
        frame, nodes, dot = self.frame, self._list_variables(), self.expansion.dot_variables
        messages = list(screening.find_data_warnings(frame, nodes, dot, self.rows))
        groups = [(label, vector) for label, _, vector in self._list_group_labels()]
        strata = [(node.text, frame.get_variable(node)) for node in self._strata_variables]
        messages += screening.find_label_warnings([*groups, *strata])
        if self.expansion.has_response:
            messages.append(f"the response {self.response.text} is dropped from the right side")
        undefined = [
            f"{label} is undefined in {format_row_count(count)}, dropped as missing; "
            "change the transformation to include those rows"
            for label, count in self.dropped.undefined.items()
        ]
        unlabelled = [
            f"the group label {label} is missing in {format_row_count(count)}, dropped; "
            "impute the label to include those rows"
            for label, vector in groups
            if (count := int(vector.is_missing()[self.source.subset_indexer].sum()))
        ]
        self.source.warn_once([*messages, *undefined, *unlabelled])
        return tuple(f"{note}." for note in [*self._iter_data_notes(), *messages])

    def _iter_data_notes(self) -> Iterable[str]:
        """Yield notes on valid but possibly unexpected interpretations of the data."""
        if self.dropped.note:
            yield self.dropped.note
        if self.constant_columns:
            yield f"Left out of '.' as constant or empty: {', '.join(self.constant_columns)}"
        for label, variable in self.fixed.variables.items():
            if variable.vector.kind == "date":
                yield f"{label} is counted in days since 1970-01-01"
            if variable.vector.kind == "text" and all(map(str.isdigit, variable.vector.levels)):
                yield f"{label} holds digits as text and is used as a factor"
        if self.source.weights and self.source.weights.node in self.expansion.dot_variables:
            yield f"'.' also makes the {self.source.weights.label} a predictor"
        for node in self.expansion.removed:
            if node.kind == "name":
                is_missing = self.frame.table[self.frame.keys[node.value]].isna().to_numpy()
                if n := int(is_missing[self.rows].sum()):
                    yield f"{format_row_count(n)} kept that R would drop for missing {node.text}"

    def _expand_rhs(self) -> None:
        excluded = {*self._dot_exclusions, *self.constant_columns}
        dot_columns = [name for name in self.frame.keys if name not in excluded]
        self.expansion = expand_terms(self._right, self.response, dot_columns)
        self.source.check_names(self.expansion.removed)

    def _drop_constant_columns(self) -> bool:
        nodes, intercept = self.expansion.dot_variables, self.expansion.intercept
        if names := screening.find_constant_columns(self.frame, nodes, self.rows, intercept):
            for name in names if self.source.keeps_incomplete else ():
                validate_observed(name, self.frame.get_column(name).is_missing()[self.rows])
            self.constant_columns += names
            self._expand_rhs()
        return bool(names)

    def _list_variables(self) -> list[Node]:
        """List the response, and the variables of the fixed terms and the random slopes."""
        slopes = [node for spec in self._random_specs for node in spec.left.variables]
        return [self.response, *self.expansion.variables, *slopes]

    def _list_group_labels(self) -> list[tuple[str, Node | None, Vector]]:
        """List the grouping factors of the random terms, and the cluster and stratum variables."""
        nodes = {node.text: node for spec in self._random_specs for node in spec.factors}
        arguments = filter(None, (self.source.cluster, self.source.survey_strata))
        clusters = [*argument.variables for argument in arguments]
        return [
            *((label, node, self.frame.get_variable(node)) for label, node in nodes.items()),
            *((get_name(v), v.node, v.to_labels(self.frame)) for v in clusters),
        ]

    def _drop_incomplete_rows(self) -> None:
        inputs, frame, nodes = self.source, self.frame, self._list_variables()
        if misplaced := next((node for node in nodes[1:] if node.is_call("Surv")), None):
            raise CmcError(f"{misplaced.text} is a response; put it on the left of the ~")
        screening.validate_text_columns(frame, nodes, self.expansion.dot_variables)
        predictors = slice(1, len(nodes))
        nodes += self._strata_variables
        offsets = inputs.list_offsets(self.expansion.offsets)
        arguments = [*offsets, inputs.weights, inputs.survey_weights]
        self._numbers = {argument: argument.to_numeric(frame) for argument in arguments if argument}
        used: list[UsedVariable] = [
            *((node.text, node, frame.get_variable(node).values) for node in nodes),
            *((argument.label, argument.node, v) for argument, v in self._numbers.items()),
            *((label, node, vector.values) for label, node, vector in self._list_group_labels()),
        ]
        known_rows = subset_rows = np.arange(frame.n_rows)[inputs.subset_indexer]
        if (subset := inputs.subset) and (mask := subset.to_vector(frame)).kind == "logical":
            used.append((subset.label, subset.node, mask.values))
            known_rows = subset_rows[~mask.is_missing()[subset_rows]]
        if inputs.keeps_incomplete:
            used[predictors] = [
                ignore_missing_columns(frame, known_rows, entry) for entry in used[predictors]
            ]
        complete_rows, missing, undefined = find_complete_rows(frame, inputs.subset_rows, used)
        self.n_rows = len(subset_rows if complete_rows is None else complete_rows)
        self.rows = slice(None) if complete_rows is None else complete_rows
        excess = None
        if 2 * self.n_rows < len(subset_rows) and not inputs.keeps_incomplete:
            excess = describe_excess_missing(frame, known_rows, used[0][2], used[1 : len(nodes)])
        self.dropped = DroppedRows(len(subset_rows) - self.n_rows, missing, undefined, excess)
        if self.dropped.count and inputs.na_error_hint:
            raise CmcError(f"there are {self.dropped.causes}; {inputs.na_error_hint}")
        if not self.n_rows:
            raise CmcError(
                f"no rows are left, for {self.dropped.causes}; "
                "remove the variables with the most missing values"
            )

    def _build_column_spec(self, expansion: TermExpansion) -> ColumnSpec:
        variables = {node.text: self._build_variable(node) for node in expansion.variables}
        terms = tuple(build_term(nodes, self.frame.get_variable) for nodes in expansion.terms)
        encoding.check_design_size(terms, variables, self.n_rows, expansion.intercept)
        return ColumnSpec(terms, expansion.intercept, variables)

    def _build_variable(self, node: Node) -> Variable:
        vector = self.frame.get_variable(node)
        if vector.is_labelled:
            vector = vector.drop_unused_levels(self.rows)
            if len(vector.levels) < 2:
                raise CmcError(
                    f"{node.text} has only the level {format_items(vector.levels)} in the rows in "
                    "use; a factor needs two levels, so remove it from the formula"
                )
        if vector.is_categorical and node.text in self.source.contrasts:
            vector = replace(vector, contrast=self.source.contrasts[node.text])
        variable = Variable(node.text, vector)
        if vector.contrast:
            encoding.check_size(len(vector.levels), len(vector.levels))
            variable.list_column_names(reduced=True)  # validates the contrast against the levels
        return variable
