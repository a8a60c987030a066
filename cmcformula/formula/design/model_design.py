"""The Design class: a formula's terms, response, rows and column specification on a data set."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cmcformula.errors import CmcError
from cmcformula.formula.coding.encoding import BlockMatrix, ModelMatrix, RowIndexer, Variable
from cmcformula.formula.coding.level_order import has_meaningful_order
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.clusters import move_cluster_terms
from cmcformula.formula.design.columns import ColumnSpec, build_term
from cmcformula.formula.design.groups import Grouping, Groups, RandomEffectsSpec, RandomTerm
from cmcformula.formula.design.model_frame import SURVEY_ARGUMENTS, DesignInputs, ModelFrame
from cmcformula.formula.design.spec import DesignSpec, NewData, ResponseKind
from cmcformula.formula.design.term_lookup import TermLookup
from cmcformula.formula.evaluation.rows import DroppedRows
from cmcformula.formula.parsing.syntax import Node, make_name_node, parse_expression, parse_formula
from cmcformula.formula.parsing.terms import (
    Term,
    expand_terms,
    find_redundant_powers,
    format_grouping_terms,
    format_rhs,
    is_random_term,
    make_term,
)
from cmcformula.inference.strata import SurveyStrata
from cmcformula.numerics.linalg import Floats

_ROBUST_REMEDY = "robust errors are for models without random effects or matched sets"
# Features that only some model classes support: name -> (description, remedy).
_FEATURES = {
    "survival": ("a Surv() response", "use coxph(), or family='cox'"),
    "strata": ("strata()", "use factor(), or a Cox or conditional logistic model"),
    "random": (
        "random effects",
        "use lmer() or glmer() for gaussian, binomial and Poisson responses, or else cluster= or "
        "a factor. For a logical 'or', write I(a | b)",
    ),
    "cluster": ("cluster=", _ROBUST_REMEDY),
    "survey_weights": ("survey_weights=", _ROBUST_REMEDY),
    "survey_strata": ("survey_strata=", _ROBUST_REMEDY),
}


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """A formula applied to data, as returned by `build_design`.

    A design references all input columns, but pickles only those that it uses; `attach_data`
    restores the others.
    """

    # One value for each row in use, or two for cbind(). For Surv() the columns are (time, status)
    # or (start, stop, status), where the status is 1 for an event and otherwise 0.
    response: Floats
    response_kind: ResponseKind  # "whole" means all integers, and "matrix" two columns
    # The levels of a categorical or logical response; `response` then holds 0-based codes.
    response_levels: tuple[str, ...] | None
    weights: Floats  # ones by default
    offset: Floats  # zeros by default
    survey_weights: Floats | None  # not included in `weights`
    clusters: tuple[Groups, ...]  # one for each dimension of cluster=
    survey_strata: SurveyStrata | None  # None unless the rows are a survey
    notes: tuple[str, ...]  # notes on the data, printed in summaries
    _dropped: DroppedRows
    _source: DesignInputs
    _response: Node
    _offsets: tuple[Node, ...]
    _rows: RowIndexer
    _fixed: ColumnSpec
    _grouping_terms: tuple[Node, ...]  # strata() and random terms, as written
    _strata: Grouping | None
    _random: tuple[RandomEffectsSpec, ...]
    _updated_rhs: str | None = None  # R's update() keeps the old labels in the formula's text
    imputations: tuple[Design, ...] = ()  # set only in an ImputedDesign

    def __repr__(self) -> str:
        return f"<Design {self.formula}, {format_row_count(len(self.response))}>"

    def __getstate__(self) -> dict[str, Any]:
        frame = self._source.frame.prune_columns(self._nodes)
        return vars(self) | {"_source": replace(self._source, frame=frame, warned=set())}

    def __copy__(self) -> Design:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Design:
        return self

    @property
    def _nodes(self) -> list[Node]:
        """The expressions in the formula and the row-wise arguments."""
        nodes = (argument.node for argument in self._source.arguments.values())
        return [*self.spec.iter_nodes(), *filter(None, nodes)]

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms in R's order, excluding the intercept, offsets, strata and random terms."""
        return self._fixed.terms

    @property
    def intercept(self) -> bool:
        return self._fixed.intercept

    @property
    def strata(self) -> Groups | None:
        """The combinations of all the variables in strata(), with R's labels."""
        return self._strata.groups if self._strata else None

    @property
    def random(self) -> tuple[RandomTerm, ...]:
        """The random terms in formula order. Each access rebuilds their columns."""
        terms = []
        for spec in self._random:
            matrix = spec.columns.build_matrix(self._rows, len(self.response), without=None)
            terms.append(spec.build_term(spec.grouping.groups.codes, matrix.values))
        return tuple(terms)

    @property
    def features(self) -> frozenset[str]:
        """The keys of `_FEATURES` that the design uses."""
        is_survival = self.response_kind == "survival"
        present = {"survival": is_survival, "strata": self._strata, "random": self._random}
        return frozenset(n for n in _FEATURES if present.get(n) or n in self._source.arguments)

    def validate_features(self, model: str, supported: Collection[str] = ()) -> None:
        """Raise CmcError if `features` is not a subset of `supported`; `model` is e.g. "glm()"."""
        for name, (description, remedy) in _FEATURES.items():
            if name not in supported and name in self.features:
                raise CmcError(f"{model} does not take {description}; {remedy}")

    @property
    def spec(self) -> DesignSpec:
        """The specification that encodes new rows as columns."""
        return DesignSpec(
            self.formula,
            self._response,
            self.response_kind,
            self.response_levels,
            self._fixed,
            tuple(self._source.list_offsets(self._offsets)),
            self._strata,
            self._random,
            self._source.frame,
        )

    @property
    def categories(self) -> Groups:
        """The ordered distinct values of a categorical or integer response."""
        if self.response_levels is None and self.response_kind != "whole":
            raise CmcError(
                f"the response {self.response_label} must be a factor or integers; to discretize "
                "it, use cut()"
            )
        levels = self.response_levels or ()
        vector = Vector(self.response, "factor" if levels else "number", levels)
        return Grouping.from_vectors(self.response_label, [vector], slice(None)).groups

    @property
    def has_response_order(self) -> bool:
        """Whether the response has an ordering other than the default sort of its labels."""
        vector = self._source.frame.get_variable(self._response)
        return vector.kind != "text" and has_meaningful_order(vector)

    @property
    def empty_response_levels(self) -> tuple[str, ...]:
        """The declared levels of a factor response that occur in no row in use."""
        if self.response_kind not in ("factor", "ordered"):
            return ()
        present = set(self.categories.levels)
        declared = self._source.frame.get_variable(self._response).levels
        return tuple(level for level in declared if level not in present)

    def compute_mean_survey_weight(self) -> float:
        """Compute the mean over ``subset``, including rows dropped for missing values."""
        inputs, frame = self._source, self._source.frame
        assert inputs.survey_weights is not None
        weights = inputs.survey_weights.to_numeric(frame)
        is_counted = np.isfinite(weights) & (weights >= 0)
        if inputs.subset and (mask := inputs.subset.to_vector(frame)).kind == "logical":
            is_counted &= ~mask.is_missing()
        return float(weights[inputs.subset_indexer][is_counted[inputs.subset_indexer]].mean())

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for missing values."""
        return self._dropped.count

    @property
    def dropped_note(self) -> str | None:
        """The entry of `notes` that reports the dropped rows and their causes."""
        return self._dropped.note and f"{self._dropped.note}."

    def validate_missing_fraction(self) -> None:
        """Raise CmcError if predictors are missing in over half of the rows with a response."""
        if self._dropped.excess_message:
            raise CmcError(self._dropped.excess_message)

    @property
    def response_label(self) -> str:
        return self._response.text

    @property
    def event(self) -> str | None:
        """The success event, such as "y being 'yes'", if the response has named levels."""
        if self.response_levels is None or self.response_levels == ("FALSE", "TRUE"):
            return None
        first, *others = self.response_levels
        level = repr(others[0]) if len(others) == 1 else f"other than {first!r}"
        return f"{self.response_label} being {level}"

    @property
    def baselines(self) -> dict[str, str]:
        """The reference level of each factor whose contrasts have one."""
        return self._fixed.baselines

    @cached_property
    def formula(self) -> str:
        """The expanded formula, in valid R syntax."""
        right = " + ".join([self._fixed_text, *format_grouping_terms(self._grouping_terms)])
        return f"{self.response_label} ~ {right}"

    @property
    def _fixed_text(self) -> str:
        products = (term.nodes for term in self.terms)
        return self._updated_rhs or format_rhs(products, self._offsets, self.intercept)

    @cached_property
    def index(self) -> pd.Index:
        """The index labels of the rows in use."""
        return self._source.frame.table.index[self._rows]

    @property
    def n_input_rows(self) -> int:
        """The number of rows in the input data, including those not in use."""
        return self._source.frame.n_rows

    @property
    def positions(self) -> np.ndarray:
        """The integer positions of the rows in use in the input data."""
        return np.arange(self._source.frame.n_rows)[self._rows]

    @property
    def arguments(self) -> dict[str, str]:
        """The text of each row-wise argument that is set, such as weights and offset."""
        arguments = self._source.arguments.items()
        return {name: arg.node.text if arg.node else "<array>" for name, arg in arguments}

    @property
    def offset_labels(self) -> list[str]:
        """The text of each offset: offset() terms first, then offset= and exposure=."""
        labels = [self.arguments["offset"]] if self._source.offset else []
        labels += [f"log({self.arguments['exposure']})"] if self._source.exposure else []
        return [node.text.removeprefix("offset(")[:-1] for node in self._offsets] + labels

    @property
    def data(self) -> pd.DataFrame:
        """The rows in use, with all input columns (after unpickling, only the used columns)."""
        return self._source.frame.get_original_table().iloc[self._rows].copy()

    def get_column(self, name: str) -> pd.Series:
        """Return input column `name` on the rows in use."""
        return self._source.frame.get_series(name).iloc[self._rows].copy()

    def attach_data(self, data: Any) -> Design:
        """Return a copy with the additional columns of `data`, which must have the same rows."""
        frame = self._source.frame
        names = dict.fromkeys(name for node in self._nodes for name in frame.find_columns(node))
        merged = frame.merge_columns(data, self._rows, names)
        return replace(self, _source=replace(self._source, frame=merged))

    @property
    def padded_data(self) -> pd.DataFrame:
        """`data` on the rows that `pad_dropped_rows` returns."""
        return self._source.frame.get_original_table().iloc[self._padded_rows].copy()

    def pad_dropped_rows[ByRow: (pd.Series, pd.DataFrame)](self, table: ByRow) -> ByRow:
        """Insert NaN rows in `table` for the dropped rows, if na_action is "exclude"."""
        if (padded_rows := self._padded_rows) is self._rows:
            return table
        is_used = np.isin(np.arange(self.n_input_rows)[padded_rows], self.positions)
        padded = table.reset_index(drop=True).reindex(np.where(is_used, is_used.cumsum() - 1, -1))
        return padded.set_axis(self._source.frame.table.index[padded_rows])

    @property
    def _padded_rows(self) -> RowIndexer:
        return self._source.subset_indexer if self._source.pads_dropped else self._rows

    def get_dummy_levels(self, label: str) -> Groups | None:
        """Return the groups of `label` if it is a dummy-coded factor in no interaction."""
        containing = [term for term in self.terms if label in term.variables]
        if [term.label for term in containing] != [label]:
            return None
        variable = self._fixed.variables[label]
        if not (variable.vector.levels and variable.has_dummies):
            return None
        codes = variable.vector.values[self._rows].astype(np.intp)
        return Groups(label, variable.vector.levels, codes)

    def build_matrix(self, without: str | None = None) -> ModelMatrix:
        """Build the model matrix as R does, omitting the columns of the factor `without`."""
        return self._fixed.build_matrix(self._rows, len(self.response), without)

    def build_blocks(self, without: str | None = None) -> BlockMatrix:
        """Build the column blocks of all submodels, dummy-coded regardless of contrasts.

        The block of a spline that spans a linear term omits one column, and requires that term.
        """
        return self._fixed.build_blocks(self._rows, len(self.response), without)

    def encode_new_data(self, newdata: Any, unseen: str = "error") -> NewData:
        """Encode `newdata` as the fitted rows were; see `DesignSpec.encode_new_data`."""
        return self.spec.encode_new_data(newdata, unseen)

    def select_terms(self, labels: Iterable[str]) -> Design:
        """Return the design of terms `labels` on the same rows; a label may lower a degree."""
        selected, variables = {}, dict(self._fixed.variables)
        for label in labels:
            index, degree = self._lookup.indices.get(label) or (self.find_term(label), None)
            selected[index] = self.terms[index]
            if degree is not None:
                node = self.terms[index].build_poly_call(degree)
                variables[label] = Variable(label, self._source.frame.get_variable(node))
                selected[index] = make_term((node,), frozenset(), variables[label].vector.names)
        terms = tuple(selected[index] for index in sorted(selected))
        ordered = {label: variables[label] for term in terms for label in term.variables}
        return replace(self, _fixed=ColumnSpec(terms, self.intercept, ordered), _updated_rhs=None)

    def take_rows(self, positions: ArrayLike, name: str = "these rows") -> Design:
        """Return the design of rows `positions`, keeping the fitted knots and scaling.

        Unused factor levels are dropped, because an absent reference level would silently change
        the meaning of the other coefficients. A note lists them, and refers to the rows as `name`.
        Strata, clusters and groups are renumbered.
        """
        indices = np.asarray(positions)
        rows, clusters = self.positions[indices], tuple(g.take_rows(indices) for g in self.clusters)
        units = clusters[0].codes if clusters else np.arange(len(rows))
        subset = replace(
            self,
            response=self.response[indices],
            weights=self.weights[indices],
            offset=self.offset[indices],
            survey_weights=None if self.survey_weights is None else self.survey_weights[indices],
            clusters=clusters,
            survey_strata=self.survey_strata and self.survey_strata.take_rows(indices, units),
            _rows=rows,
            _source=replace(self._source, subset_rows=rows),
            _fixed=self._fixed.restrict_levels(rows),
            _strata=self._strata and self._strata.take_rows(indices),
            _random=tuple(
                RandomEffectsSpec(
                    old.label, old.columns.restrict_levels(rows), old.grouping.take_rows(indices)
                )
                for old in self._random
            ),
        )
        descriptions = [
            _describe_dropped_levels(old, new, subset.baselines.get(label))
            for label, old in self._fixed.variables.items()
            if (new := subset._fixed.variables[label]) is not old
        ]
        if not descriptions:
            return subset
        note = f"Some factor levels are absent from {name}, and have no coefficients there: "
        return replace(subset, notes=(*self.notes, f"{note}{'; '.join(descriptions)}."))

    @property
    def weight_type(self) -> str | None:
        """The declared interpretation of the weights, as set by ``freq_weights=``."""
        return self._source.weight_type

    def declare_weight_type(self, weight_type: str | None) -> Design:
        """Return the design with `weight_type` set, unless None. Changing weights= resets it."""
        if weight_type is None:
            return self
        return replace(self, _source=replace(self._source, weight_type=weight_type))

    def replace_weights(self, weights: Floats) -> Design:
        """Return a copy with prior `weights` on the rows in use; `update_formula` keeps them."""
        all_weights = np.zeros(self._source.frame.n_rows)
        all_weights[self._rows] = weights
        inputs = replace(self._source, split_weights=all_weights)
        return replace(self, weights=weights, _source=inputs)

    def update_formula(self, formula: str, same_rows: bool = False, **changes: Any) -> Design:
        """Return the design of `formula`, in which "." expands to each side of the current one.

        `changes` may replace the data or any of `arguments`. If `same_rows`, the rows in use are
        retained (intersected with any new subset), a missing value in a new variable is an error,
        and new data go through `attach_data`.
        """
        if same_rows and "data" in changes:
            merged = self.attach_data(changes.pop("data"))
            return merged.update_formula(formula, same_rows, **changes)
        left, right = parse_formula(formula)
        if self.response_kind == "survival":
            right, changes = move_cluster_terms(right, changes, self.arguments.get("cluster"))
        inputs = self._source.replace_arguments(**changes)
        response, right, fixed_text = self._substitute_formula(left, right, inputs)
        if not same_rows:
            return replace(assemble_design(inputs, response, right), _updated_rhs=fixed_text)
        rows = None if isinstance(self._rows, slice) else self._rows
        if "subset" in changes and inputs.subset_rows is not None:
            rows = inputs.subset_rows if rows is None else rows[np.isin(rows, inputs.subset_rows)]
        hint = "the rows in use would change, so drop those rows from the data first"
        restricted = replace(inputs, subset_rows=rows, na_error_hint=hint)
        design = replace(assemble_design(restricted, response, right), _updated_rhs=fixed_text)
        if "subset" in changes:
            return replace(design, _source=replace(inputs, subset_rows=rows))
        if changes.keys().isdisjoint(SURVEY_ARGUMENTS):  # a holdout may have collapsed strata
            design = replace(design, survey_strata=self.survey_strata)
        return replace(design, notes=self.notes, _dropped=self._dropped, _source=inputs)

    def expand_scope(self, formula: str) -> tuple[Term, ...]:
        """Expand `formula`, such as "~ .^2 + z", into terms; "." expands to the current terms."""
        expansion = expand_terms(self._substitute_formula(*parse_formula(formula), self._source)[1])
        return tuple(
            build_term(nodes, self._source.frame.get_variable) for nodes in expansion.terms
        )

    def describe_non_term(self, name: str) -> str | None:
        """Return the role of `name`, such as "an offset", if it is a fixed part of every model."""
        if self._lookup.find_index(name) is not None:
            return None
        if self.intercept and name.strip() in ("1", "(Intercept)"):
            return "the intercept"
        spellings = {make_name_node(name).text}
        with suppress(CmcError):
            spellings.add(parse_expression(name).strip_parentheses().text)
        for node in self._grouping_terms:
            if node.text in spellings:
                return "a random term" if is_random_term(node) else "a stratification"
        offsets = (text for label in self.offset_labels for text in (label, f"offset({label})"))
        return None if spellings.isdisjoint(offsets) else "an offset"

    def find_term(self, name: str) -> int:
        """Return the index of term `name`, ignoring whitespace and the order of its variables."""
        if not isinstance(name, str):
            raise CmcError(f"a term name must be a string such as 'x' or 'a:b', not {name!r}")
        if (index := self._lookup.find_index(name)) is not None:
            return index
        if role := self.describe_non_term(name):
            raise CmcError(
                f"{name} is {role}, which is in every model and is not a term; omit it here"
            )
        raise self._lookup.build_error(name)

    @cached_property
    def _lookup(self) -> TermLookup:
        return TermLookup(self.terms)

    def _substitute_formula(
        self, left: Node | None, right: Node, inputs: DesignInputs
    ) -> tuple[Node, Node, str]:
        """Expand "."; return the response, the right side and the text of its terms and offsets."""
        response = self._response if left is None else left.substitute_dot(self._response)
        original_rhs = right
        # "." includes the grouping terms, but they are excluded from its interactions.
        if self._grouping_terms and any(node.kind == "dot" for node in right.walk_tree()):
            grouping = format_grouping_terms(self._grouping_terms)
            right = parse_expression(" + ".join([*grouping, right.text]))
        expansion = expand_terms(right.substitute_dot(parse_expression(self._fixed_text)), response)
        inputs.check_names(expansion.removed)
        inputs.warn_once(find_redundant_powers(original_rhs))
        fixed = format_rhs(expansion.terms, expansion.offsets, expansion.intercept)
        text = " + ".join([fixed, *format_grouping_terms(expansion.grouping_terms)])
        return response, parse_expression(text), fixed


def _describe_dropped_levels(old: Variable, new: Variable, baseline: str | None) -> str:
    """Describe the levels of `old` that are absent from `new`, and the effect on the coding."""
    remaining = new.vector.levels
    text = f"{old.label} lacks {format_items([v for v in old.vector.levels if v not in remaining])}"
    if len(remaining) == 1:
        return f"{text}, so the results are for {remaining[0]!r} alone"
    if old.vector.contrast and not new.vector.contrast:
        text += ", and so takes the default contrasts"
    return text if baseline is None else f"{text} (its baseline is {baseline!r})"


def assemble_design(inputs: DesignInputs, response: Node, right: Node) -> Design:
    """Evaluate the formula `response` ~ `right` on `inputs`."""
    model = ModelFrame(inputs, response, right)
    vector, kind = model.build_response()
    frame, rows, survey_weights = inputs.frame, model.rows, inputs.survey_weights
    clusters, survey_strata = model.build_clusters()
    return Design(
        response=vector.values,
        response_kind=kind,
        response_levels=vector.levels if vector.is_categorical else None,
        weights=model.build_weights(inputs.weights) if inputs.weights else np.ones(model.n_rows),
        offset=model.build_offset(),
        survey_weights=model.build_weights(survey_weights) if survey_weights else None,
        clusters=clusters,
        survey_strata=survey_strata,
        notes=model.collect_notes(),
        _dropped=model.dropped,
        _source=inputs,
        _response=response,
        _offsets=model.expansion.offsets,
        _rows=rows,
        _fixed=model.fixed,
        _grouping_terms=model.expansion.grouping_terms,
        _strata=Grouping.from_strata(model.strata, frame, rows) if model.strata else None,
        _random=tuple(model.iter_random_effects()),
    )
