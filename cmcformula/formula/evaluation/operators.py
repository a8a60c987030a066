"""R's operators inside expressions, with R's treatment of missing values."""

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import Vector, broadcast_values, make_logical, unify_levels
from cmcformula.formula.evaluation.data import to_dates

MAX_SEQUENCE = 10_000_000

_ARITHMETIC = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power},
    **{"%%": np.mod, "%/%": np.floor_divide},
}
_COMPARISONS = {
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal},
    **{">": np.greater, ">=": np.greater_equal},
}


def apply_prefix(operator: str, operand: Vector) -> Vector:
    values = operand.to_numeric()
    if operator == "!":
        return make_logical(values == 0, np.isnan(values))
    if operator == "~":
        raise CmcError("~ belongs between the response and the terms; write ! for 'not'")
    return Vector(-values if operator == "-" else values)


def apply_infix(operator: str, left: Vector, right: Vector) -> Vector:
    if operator in _COMPARISONS:
        a, b = broadcast_values(*_to_comparable(left, right, ordering=operator not in ("==", "!=")))
        return make_logical(_COMPARISONS[operator](a, b), np.isnan(a) | np.isnan(b))
    if operator == "%in%":
        a, b = _to_comparable(left, right, ordering=False)
        return make_logical(np.isin(a, b) | (np.isnan(a) & np.isnan(b).any()))
    if operator == ":":
        start, stop = left.to_scalar("the start of a range"), right.to_scalar("the end of a range")
        return make_sequence(start, stop, 1 if stop >= start else -1)
    a, b = broadcast_values(left.to_numeric(), right.to_numeric())
    if operator in _ARITHMETIC:
        values = _ARITHMETIC[operator](a, b)
        dates = [operand for operand in (left, right) if operand.kind == "date"]
        is_date = operator in "+-" and len(dates) == 1
        return dates[0].copy_type(values) if is_date else Vector(values)
    unknown = np.isnan(a) | np.isnan(b)
    if operator == "&":
        false = (a == 0) | (b == 0)
        return make_logical(~false, unknown & ~false)
    if operator == "|":
        true = (np.abs(a) > 0) | (np.abs(b) > 0)
        return make_logical(true, unknown & ~true)
    raise CmcError(f"{operator} does not work on columns; use & for 'and' and | for 'or'")


def make_sequence(start: float, stop: float, step: float) -> Vector:
    # The tolerance includes an end point that rounding error would exclude.
    steps = (stop - start) / step + 1e-10 if step else -1
    if not 0 <= steps < MAX_SEQUENCE:
        raise CmcError(f"a sequence must reach its end within {MAX_SEQUENCE:,} steps")
    values = start + step * np.arange(int(steps) + 1, dtype=float)
    return Vector(np.clip(values, min(start, stop), max(start, stop)))


def _to_comparable(left: Vector, right: Vector, ordering: bool) -> list[np.ndarray]:
    """Return numeric arrays whose comparison is equivalent to that of `left` and `right`."""
    operands = [left, right]
    if not (left.is_labelled or right.is_labelled):
        return [operand.to_numeric() for operand in operands]
    if "date" in (left.kind, right.kind):
        return [to_dates(operand).values for operand in operands]
    if not (left.is_labelled and right.is_labelled):
        for operand in operands:
            operand.validate_text("the column")
    if ordering and (levels := next((s.levels for s in operands if s.kind == "ordered"), None)):
        operands = [operand.to_factor() for operand in operands]
        if not all(set(operand.find_used_levels()) <= set(levels) for operand in operands):
            raise CmcError(f"the ordered factor can be compared only with {format_items(levels)}")
        return [operand.recode_levels(levels).values for operand in operands]
    if ordering and not left.kind == right.kind == "text":
        raise CmcError("these labels have no order; use ==, %in% or an ordered factor")
    return [operand.values for operand in unify_levels(operands)]
