"""The structure of a table: a block of rows for each term of a treatment-coded model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cmcformula.formula import Design, Term
from cmcformula.formula.design.level_coding import ColumnKey, ColumnPart, list_column_parts
from cmcformula.formula.design.reference_grid import find_input_columns
from cmcformula.likelihoods.fitted import Fitted


class TableRow(NamedTuple):
    """The `parts` of a row's column. A nonempty `status` is the reason that it has no estimate."""

    parts: tuple[ColumnPart, ...]
    status: str = ""

    @property
    def key(self) -> ColumnKey:
        return frozenset(self.parts)


@dataclass(frozen=True)
class TermBlock:
    """One term, or several that form one curve, such as ``x + I(x^2)``.

    `variables` names a curve of several terms by its data column. `conditions` has the level ("0"
    for a number) of each variable that interacts with the block, at which its estimates apply.
    """

    terms: tuple[Term, ...]
    variables: tuple[str, ...]
    rows: tuple[TableRow, ...]
    conditions: Mapping[str, str]

    @property
    def label(self) -> str:
        return " + ".join(term.label for term in self.terms)

    @property
    def is_tested(self) -> bool:
        return self.rows[0].status not in ("omitted", "varies")

    def list_crude_terms(self, design: Design) -> tuple[str, ...]:
        """List the block's terms, the interactions that contain them, and all their margins."""
        own = [set(term.variables) for term in self.terms]
        containing = [
            set(t.variables) for t in design.terms if any(v <= {*t.variables} for v in own)
        ]
        return tuple(t.label for t in design.terms if any({*t.variables} <= v for v in containing))


def build_blocks(model: Fitted) -> list[TermBlock]:
    """Group the terms of `model` into blocks, in the order of the formula."""
    design, layout, fixed = model.design, model.layout, model.design.spec.fixed
    curves, parts = _find_curves(model), defaultdict(list)
    for term_index, column_parts in zip(
        fixed.assign.tolist(), list_column_parts(fixed), strict=True
    ):
        parts[term_index].append(column_parts)
    groups: dict[frozenset[str], list[int]] = defaultdict(list)
    for index, term in enumerate(design.terms):
        groups[frozenset(curves.get(name, name) for name in term.variables)].append(index)
    blocks, omitted = [], set(layout.term_indices[~layout.is_displayed].tolist())
    for indices in groups.values():
        term, columns = design.terms[indices[0]], parts[indices[0]]
        # In x:a + x:b, the slope of x in each level of a applies at the reference level of b.
        compared = {
            part.variable
            for part in (columns[0] if columns else ())
            if part.is_reduced or not fixed.variables[part.variable].vector.levels
        } or set(term.variables)
        modifiers = {
            part.variable: fixed.variables[part.variable].baseline or "0"
            for index, other in enumerate(design.terms)
            if compared <= set(other.variables) and index not in indices and parts[index]
            for part in parts[index][0]
            if part.variable not in term.variables
        }
        if fixed.variables[term.variables[0]].vector.levels and len(term.variables) == 1:
            variable = fixed.variables[term.label]
            rows = [
                TableRow(
                    (ColumnPart(term.label, level, True),),
                    "reference" * (level == variable.baseline),
                )
                for level in variable.vector.levels
            ]
        else:
            rows = [TableRow(column) for column in columns] or [TableRow((), "aliased")]
        if indices[0] in omitted:
            rows = [TableRow((), "omitted")]
        elif not curves.keys().isdisjoint(modifiers):
            rows, modifiers = [TableRow(row.parts, "varies") for row in rows], {}
        if not curves.keys().isdisjoint(term.variables) and rows[0].status != "omitted":
            rows = [TableRow((), rows[0].status or "nonlinear")]
        variables = (
            curves.get(name, name) if len(indices) > 1 else name for name in term.variables
        )
        terms = tuple(design.terms[index] for index in indices)
        blocks.append(TermBlock(terms, tuple(variables), tuple(rows), modifiers))
    return blocks


def _find_curves(model: Fitted) -> dict[str, str]:
    """Map each numeric variable whose coefficients have no separate meaning to its curve's name.

    Those are bases of several columns, and main effects that are functions of one data column.
    """
    design, spec, curves = model.design, model.design.spec, {}
    estimable = set(model.layout.term_indices[model.is_estimable].tolist())
    inputs = {
        term.label: names[0]
        for index, term in enumerate(design.terms)
        if len(term.variables) == 1 and not term.factors and index in estimable
        if len(names := find_input_columns(spec.frame, term.nodes[0])) == 1
    }
    counts = Counter(inputs.values())
    for label, variable in spec.fixed.variables.items():
        if label in inputs and counts[inputs[label]] > 1:
            curves[label] = inputs[label]
        elif variable.vector.names and np.isnan(compute_basis_slope(design, label)):
            curves[label] = label
    return curves


def find_indicators(design: Design) -> set[str]:
    """Find the numeric variables whose values are all 0 or 1, in every imputation."""
    if design.imputations:
        return set.intersection(*map(find_indicators, design.imputations))
    vectors = {label: v.vector for label, v in design.spec.fixed.variables.items()}
    numbers = {label: v.values for label, v in vectors.items() if not (v.levels or v.names)}
    rows = design.positions
    return {label for label, values in numbers.items() if np.isin(values[rows], (0, 1)).all()}


def compute_basis_slope(design: Design, label: str) -> float:
    """Compute the change in a linear basis, such as ``poly(x, 1)``, per unit of its data column.

    The result is NaN for any other basis.
    """
    spec, rows = design.spec, design.positions
    basis, names = (
        spec.fixed.variables[label].vector,
        spec.frame.find_columns(spec.fixed.nodes[label]),
    )
    if basis.width > 1 or len(names) != 1:
        return np.nan
    x, y = spec.frame.get_column(names[0]).values[rows], basis.values.ravel()[rows]
    low, high = x.argmin(), x.argmax()
    slope = (y[high] - y[low]) / (x[high] - x[low] or np.nan)
    is_linear = np.abs(y - y[low] - slope * (x - x[low])).max() <= 1e-8 * np.ptp(y)
    return float(slope) if is_linear else np.nan
