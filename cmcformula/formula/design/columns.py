"""ColumnSpec, which encodes terms as model matrix columns on fitted or new rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.coding import encoding
from cmcformula.formula.coding.encoding import (
    BlockMatrix,
    BlockSpec,
    ColumnBlock,
    ModelMatrix,
    RowIndexer,
    Variable,
)
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.curves import Curve, find_curves
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import Positions
from cmcformula.formula.parsing.syntax import Node
from cmcformula.formula.parsing.terms import Term, make_term
from cmcformula.numerics.linalg import Floats


def build_term(nodes: tuple[Node, ...], get_vector: Callable[[Node], Vector]) -> Term:
    factors = frozenset([node.text for node in nodes if get_vector(node).is_categorical])
    return make_term(nodes, factors, get_vector(nodes[0]).names)


@dataclass(frozen=True, eq=False)
class ColumnSpec:
    """The fixed part of a formula, or the left side of a random term."""

    terms: tuple[Term, ...]
    intercept: bool
    variables: Mapping[str, Variable]  # ordered as within an interaction

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.text: node for term in self.terms for node in term.nodes}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(*encoding.list_block_names(block, self.variables) for block in self.blocks)

    @property
    def assign(self) -> Positions:
        """The term index of each column; -1 for the intercept."""
        widths = [encoding.count_block_columns(block, self.variables) for block in self.blocks]
        return np.repeat(np.arange(-self.intercept, len(self.terms)), widths)

    @property
    def baselines(self) -> dict[str, str]:
        """The reference level of each factor whose contrasts have one."""
        reduced = (label for block in self.blocks for label, contrasts in block if contrasts)
        return {label: base for label in reduced if (base := self.variables[label].baseline)}

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        """The splines and polynomials that span another term, as ns(x, 3) spans x."""
        return tuple(find_curves(self.terms, self.variables)) if self.intercept else ()

    def restrict_levels(self, rows: RowIndexer) -> ColumnSpec:
        """Return a copy without the factor levels that are absent from `rows`."""
        variables = {label: v.restrict_levels(rows) for label, v in self.variables.items()}
        return replace(self, variables=variables)

    def build_matrix(self, rows: RowIndexer, n_rows: int, without: str | None) -> ModelMatrix:
        blocks = [block for block in self.blocks if without not in dict(block)]
        values, _ = self._encode_blocks(blocks, rows, n_rows)
        omitted = [i for i, term in enumerate(self.terms) if without in term.variables]
        is_included = ~np.isin(assign := self.assign, omitted)
        return ModelMatrix(values, tuple(compress(self.names, is_included)), assign[is_included])

    def build_blocks(self, rows: RowIndexer, n_rows: int, without: str | None) -> BlockMatrix:
        blocks = encoding.find_column_blocks(self.terms, self.intercept)
        blocks = [(block, terms) for block, terms in blocks if without not in dict(block)]
        values, widths = self._encode_blocks([b for b, _ in blocks], rows, n_rows, dummies=True)
        for curve in self.curves:
            index = [block for block, _ in blocks].index([(self.terms[curve.term].label, True)])
            values = np.delete(values, sum(widths[:index]) + curve.redundant_column, axis=1)
            values, widths[index] = np.asfortranarray(values), widths[index] - 1
        column_blocks = (
            ColumnBlock(range(end - width, end), tuple(terms))
            for (_, terms), width, end in zip(blocks, widths, accumulate(widths), strict=True)
        )
        return BlockMatrix(values, tuple(column_blocks))

    def evaluate_new_values(self, frame: EvaluationFrame, label: str) -> Floats:
        """Evaluate variable `label` on new rows; a factor is coded by its fitted levels."""
        fitted, new = self.variables[label].vector, frame.get_variable(self.nodes[label])
        if fitted.is_categorical:
            return new.to_factor().match_levels(fitted.levels, label).values
        if new.is_labelled or new.width != fitted.width:
            raise CmcError(f"{label} must give {fitted.width} numeric column(s), as when fitted")
        return new.values

    def build_new_matrix(self, frame: EvaluationFrame, rows: Positions) -> Floats:
        values = {label: self.evaluate_new_values(frame, label) for label in self.nodes}
        return encoding.encode_blocks(self.blocks, self.variables, values, rows, len(rows))[0]

    @cached_property
    def blocks(self) -> list[BlockSpec]:
        """The coding of any intercept, and then of each term."""
        indices = {label: i for i, label in enumerate(self.variables)}
        reduced = encoding.find_reduced_factors(self.terms, self.intercept)
        blocks: list[BlockSpec] = [
            [(label, label in factors) for label in sorted(term.variables, key=indices.__getitem__)]
            for term, factors in zip(self.terms, reduced, strict=True)
        ]
        return [[], *blocks] if self.intercept else blocks

    def _encode_blocks(
        self, blocks: Sequence[BlockSpec], rows: RowIndexer, n_rows: int, dummies: bool = False
    ) -> tuple[Floats, list[int]]:
        values = {label: variable.vector.values for label, variable in self.variables.items()}
        matrix, widths = encoding.encode_blocks(
            blocks, self.variables, values, rows, n_rows, dummies
        )
        owners = np.repeat(np.arange(len(blocks)), widths)
        encoding.check_magnitudes(matrix, lambda column: ":".join(dict(blocks[owners[column]])))
        return matrix, widths
