"""Coding of every factor against a reference level, and the levels that each column represents."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from cmcformula.formula.coding.contrasts import Contrast
from cmcformula.formula.coding.encoding import Variable
from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.design.model_design import Design
from cmcformula.numerics.linalg import Bools


class ColumnPart(NamedTuple):
    """One variable's factor in a column: a `level`, a basis column's name, or "" for a number.

    `is_reduced` is True for a level that is compared with a reference level.
    """

    variable: str
    level: str
    is_reduced: bool


type ColumnKey = frozenset[ColumnPart]


def recode_to_reference(design: Design, is_used: Bools) -> Design:
    """Return an equivalent design with treatment contrasts, or `design` itself if it has them.

    The reference is the contrasts' baseline, or else the first level in the `is_used` rows. If the
    indicators of a factor replace the intercept, the intercept is restored.
    """
    fixed, rows = design.spec.fixed, design.positions[is_used]
    variables = {label: _recode_variable(v, rows) for label, v in fixed.variables.items()}
    intercept = fixed.intercept or any(len(t.factors) == len(t.variables) for t in fixed.terms)
    if intercept == fixed.intercept and variables == fixed.variables:
        return design

    def apply_coding(each: Design) -> Design:
        recoded = {
            label: Variable(label, replace(v.vector, contrast=variables[label].vector.contrast))
            for label, v in each.spec.fixed.variables.items()
        }
        return replace(each, _fixed=ColumnSpec(fixed.terms, intercept, recoded), _updated_rhs=None)

    if imputations := design.imputations:
        return replace(apply_coding(design), imputations=tuple(map(apply_coding, imputations)))
    return apply_coding(design)


def _recode_variable(variable: Variable, rows: np.ndarray) -> Variable:
    if len(variable.vector.levels) < 2:
        return variable
    contrast, used = variable.vector.contrast, variable.vector.take_rows(rows).find_used_levels()
    is_treatment = variable.has_dummies or (contrast and contrast.name == "treatment")
    if is_treatment and not (contrast and contrast.table is not None) and variable.baseline in used:
        return variable
    reference = variable.baseline if variable.baseline in used else used[0]
    return Variable(variable.label, replace(variable.vector, contrast=Contrast(base=reference)))


def list_column_parts(fixed: ColumnSpec) -> list[tuple[ColumnPart, ...]]:
    """List the parts of each column of a treatment-coded matrix. The intercept has none."""

    def list_parts(label: str, is_reduced: bool) -> list[ColumnPart]:
        variable = fixed.variables[label]
        levels = variable.vector.levels or variable.vector.names or ("",)
        reference = variable.baseline if is_reduced else None
        return [ColumnPart(label, level, is_reduced) for level in levels if level != reference]

    return [
        parts[::-1]
        for block in fixed.blocks
        for parts in product(*(list_parts(*variable) for variable in reversed(block)))
    ]
