"""Row groupings: strata, clusters, and the grouping factors of random terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.encoding import RowIndexer
from cmcformula.formula.coding.matching import validate_unseen_groups
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import Positions
from cmcformula.formula.parsing.syntax import Node
from cmcformula.numerics.linalg import Floats


class Groups(NamedTuple):
    """A partition of the rows: `codes` indexes `levels`, and every level occurs."""

    name: str
    levels: tuple[str, ...]
    codes: Positions

    def take_rows(self, positions: RowIndexer) -> Groups:
        """Return the groups of rows `positions`, dropping unused levels and renumbering."""
        present, codes = np.unique(self.codes[positions], return_inverse=True)
        return Groups(self.name, tuple(self.levels[i] for i in present.tolist()), codes)


class RandomTerm(NamedTuple):
    """One of lme4's random terms, such as ``x | g``, once ``/`` and ``||`` are expanded."""

    label: str  # the term without parentheses
    group: str  # its grouping factor, such as "b:a"
    levels: tuple[str, ...]  # the groups among the fitted rows
    codes: Positions  # each row's index into `levels`; -1 for a new row's unseen or missing group
    values: Floats  # one column per random effect
    names: tuple[str, ...]  # the column names, such as ("(Intercept)", "x")


@dataclass(frozen=True, eq=False)
class Grouping:
    """The observed level combinations of `nodes`; the first variable varies slowest."""

    nodes: tuple[Node, ...]
    levels: tuple[tuple[str, ...], ...]  # the level labels of each variable
    cells: Positions  # shape (n_groups, n_variables); indices into `levels`
    groups: Groups

    @classmethod
    def from_vectors(
        cls, name: str, vectors: Sequence[Vector], rows: RowIndexer, nodes: Sequence[Node] = ()
    ) -> Grouping:
        """Cross `vectors`, which must not be missing in `rows`, with lme4's labels."""
        factors = [vector.to_factor() for vector in vectors]
        parts = [factor.values[rows].astype(np.intp) for factor in factors]
        codes = np.zeros_like(parts[0])
        for part, factor in zip(parts, factors, strict=True):
            crossed = codes * len(factor.levels) + part
            _, first, codes = np.unique(crossed, return_index=True, return_inverse=True)
        cells, levels = np.column_stack(parts)[first], tuple(factor.levels for factor in factors)
        groups = Groups(name, _join_labels(levels, cells, ":"), codes)
        return cls(tuple(nodes), levels, cells, groups)

    @classmethod
    def from_strata(
        cls, calls: Sequence[Node], frame: EvaluationFrame, rows: RowIndexer
    ) -> Grouping:
        """Cross all strata() `calls` of a formula, with the labels of R's survival package."""
        factors, level_names = [], []
        for call in calls:
            _validate_strata(call)
            vectors = [frame.get_variable(node) for node in call.operands]
            is_short = all(vector.is_labelled for vector in vectors) and not any(call.tags)
            for index, (tag, node) in enumerate(zip(call.tags, call.operands, strict=True)):
                factor = vectors[index].to_factor()
                names = [v if is_short else f"{tag or node.text}={v}" for v in factor.levels]
                width = max(map(len, names)) if index and not is_short else 0
                factors.append(factor)
                level_names.append([name.ljust(width) for name in names])
        name, nodes = " + ".join(call.text for call in calls), [*call.operands for call in calls]
        grouping = cls.from_vectors(name, factors, rows, nodes)
        labels = _join_labels(level_names, grouping.cells, ", ")
        return replace(grouping, groups=grouping.groups._replace(levels=labels))

    def take_rows(self, positions: RowIndexer) -> Grouping:
        cells = self.cells[np.unique(self.groups.codes[positions])]
        return replace(self, cells=cells, groups=self.groups.take_rows(positions))

    def encode_new_rows(self, frame: EvaluationFrame) -> Positions:
        """Return each new row's group index, or -1 if the group is unseen or missing."""
        codes = []
        for node, levels in zip(self.nodes, self.levels, strict=True):
            labels = frame.get_variable(node).to_factor()
            validate_unseen_groups(labels, levels, node.text)
            codes.append(np.nan_to_num(labels.recode_levels(levels).values, nan=-1).astype(np.intp))
        fitted = pd.MultiIndex.from_arrays(list(self.cells.T))
        return fitted.get_indexer(pd.MultiIndex.from_arrays(codes))


def _validate_strata(call: Node) -> None:
    """Reject ``strata(a + b)`` and ``strata(a * b)``, which would be arithmetic on the labels."""
    for node in call.operands:
        is_combination = node.kind == "infix" and {"+", "*"}.issuperset(node.tags)
        if is_combination and all(operand.kind == "name" for operand in node.operands):
            raise CmcError(
                f"in {call.text}, {node.text} would be arithmetic on the labels. Write "
                f"strata({', '.join(operand.text for operand in node.operands)}) for a stratum for "
                f"each combination; if the arithmetic is intended, write I({node.text})"
            )


def _join_labels(names: Sequence[Sequence[str]], cells: Positions, sep: str) -> tuple[str, ...]:
    columns = ([labels[i] for i in cells[:, j].tolist()] for j, labels in enumerate(names))
    return tuple(map(sep.join, zip(*columns, strict=True)))


@dataclass(frozen=True, eq=False)
class RandomEffectsSpec:
    """The column specification and grouping factor of a random term."""

    label: str
    columns: ColumnSpec
    grouping: Grouping

    def build_term(self, codes: Positions, values: Floats) -> RandomTerm:
        name, levels, _ = self.grouping.groups
        return RandomTerm(self.label, name, levels, codes, values, self.columns.names)
