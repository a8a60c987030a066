"""The functions available in formulas, with R's names and arguments.

A function whose first parameter is `state` is a stateful transform. Each call in the formula gets
a separate dict, where it stores the parameters computed from the fitted data for reuse on new data.
Every state key needs a case in `serialization._get_codec`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import (
    FALSE,
    LOGICAL_LEVELS,
    NA,
    Vector,
    broadcast_values,
    make_constant,
    make_logical,
    make_matrix,
    make_string,
    unify_levels,
)
from cmcformula.formula.evaluation import bases, factors, summaries
from cmcformula.formula.evaluation.data import to_dates
from cmcformula.formula.evaluation.operators import MAX_SEQUENCE, apply_infix, make_sequence
from cmcformula.formula.evaluation.survival import evaluate_surv
from cmcformula.formula.evaluation.timezones import compute_local_days
from cmcformula.numerics.linalg import Floats

_ZERO = make_constant(0)
_LOGARITHMS = {2.0: np.log2, 10.0: np.log10}


def _apply_elementwise(function: Callable[[Floats], Floats], /, x: Vector) -> Vector:
    return Vector(function(x.to_numeric()))


def _evaluate_log(x: Vector, base: Vector | None = None) -> Vector:
    if base is None:
        return Vector(np.log(x.to_numeric()))
    # A ratio of natural logarithms would put log(1000, 10) just below 3.
    if base.values.size == 1 and (exact := _LOGARITHMS.get(base.to_numeric().item())):
        return Vector(exact(x.to_numeric()))
    return apply_infix("/", _evaluate_log(x), _evaluate_log(base))


def _evaluate_round(x: Vector, digits: Vector = _ZERO) -> Vector:
    n_digits = digits.to_int("digits", -15, 15)
    values, unit = x.to_numeric(), 10.0**n_digits
    if n_digits <= 0:
        return Vector(np.round(values, n_digits))
    # As in R, choose the nearer candidate in floating point, and round ties to even.
    steps = np.floor(values * unit)
    below, above = steps / unit, np.ceil(values * unit) / unit
    down, up = values - below, above - values
    return Vector(np.where((down < up) | ((down == up) & (steps % 2 == 0)), below, above))


def _evaluate_extremum(
    keep_nan: np.ufunc, ignore_nan: np.ufunc, /, x: Vector, *others: Vector, na_rm: Vector = FALSE
) -> Vector:
    columns = broadcast_values(*(vector.to_numeric() for vector in (x, *others)))
    return Vector((ignore_nan if na_rm.to_bool("na.rm") else keep_nan).reduce(columns))


def _evaluate_clip(x: Vector, a_min: Vector, a_max: Vector) -> Vector:
    values, low, high = broadcast_values(x.to_numeric(), a_min.to_numeric(), a_max.to_numeric())
    return Vector(np.clip(values, low, high))


def _coerce_to_common_type(*vectors: Vector) -> list[Vector]:
    """Convert `vectors` to a common type: text if any has labels, numeric if the kinds differ."""
    if any(vector.is_labelled for vector in vectors):
        return unify_levels(vectors)
    if len({vector.kind for vector in vectors}) == 1 and not any(v.names for v in vectors):
        return list(vectors)
    return [Vector(vector.to_numeric()) for vector in vectors]


def _evaluate_ifelse(test: Vector, yes: Vector, no: Vector) -> Vector:
    for branch, other in ((yes, no), (no, yes)):
        if other.kind == "number":
            branch.validate_text("the column")
    yes, no = _coerce_to_common_type(yes, no)
    condition, a, b = broadcast_values(test.to_numeric(), yes.values, no.values)
    return yes.copy_type(np.where(np.isnan(condition), np.nan, np.where(condition, a, b)))


def _concatenate_vectors(x: Vector, *others: Vector) -> Vector:
    parts = _coerce_to_common_type(x, *others)
    return replace(parts[0], values=np.concatenate([part.values for part in parts]))


def _evaluate_seq(
    from_: Vector, to: Vector, by: Vector | None = None, length_out: Vector | None = None
) -> Vector:
    start, stop = from_.to_scalar("from"), to.to_scalar("to")
    if length_out is not None:
        return Vector(np.linspace(start, stop, length_out.to_int("length.out", 1, MAX_SEQUENCE)))
    if by is None:
        return apply_infix(":", from_, to)
    return make_sequence(start, stop, by.to_scalar("by"))


def bind_columns(named: list[tuple[str, Vector]]) -> Vector:
    if not named:
        raise CmcError("at least one column is required")
    columns = broadcast_values(*(vector.to_numeric() for _, vector in named))
    # R leaves computed columns unnamed, which gives several coefficients the same name.
    names = (name or i + 1 for i, (name, _) in enumerate(named))
    return make_matrix(np.column_stack(columns), names)


def _is_na(x: Vector) -> Vector:
    x.validate_text("the column")
    return make_logical(x.is_missing())


def _to_numeric(x: Vector) -> Vector:
    if x.kind != "text":
        return Vector(x.values + 1 if x.is_labelled else x.to_numeric())
    numbers = pd.to_numeric(pd.Series(x.levels, dtype=object).str.strip(), errors="coerce")
    unparsed = [x.levels[i] for i in np.flatnonzero(numbers.isna())]
    if unparsed and len(unparsed) == len(x.levels):
        raise CmcError(
            f"{format_items(unparsed, 3)} are not numbers; "
            "for level numbers write as.numeric(factor(x))"
        )
    if unparsed:
        emit_warning(
            f"as.numeric() cannot read {format_items(unparsed)}, so those values are missing"
        )
    return Vector(x.map_levels(numbers))


def _to_logical(x: Vector) -> Vector:
    if not x.is_labelled:
        return make_logical(x.to_numeric() != 0, x.is_missing())
    codes = {"TRUE": 1.0, "T": 1.0, "FALSE": 0.0, "F": 0.0}
    values = x.map_levels(codes.get(level.upper(), np.nan) for level in x.levels)
    return Vector(values, "logical", LOGICAL_LEVELS)


def _to_date(x: Vector) -> Vector:
    days = compute_local_days(x) if x.kind == "date" else to_dates(x).values
    return Vector(np.floor(days), "date")


def _to_vector(x: Vector) -> Vector:
    if x.is_labelled:
        return unify_levels([x])[0]
    return x if x.kind == "logical" else Vector(x.to_numeric())


def _reverse_vector(x: Vector) -> Vector:
    return replace(x, values=x.values[::-1] if x.is_labelled else x.to_numeric()[::-1], names=())


def _compute_row_sums(x: Vector, na_rm: Vector = FALSE) -> Vector:
    return Vector((np.nansum if na_rm.to_bool("na.rm") else np.sum)(x.to_columns(), axis=0))


def _compute_row_means(x: Vector, na_rm: Vector = FALSE) -> Vector:
    return Vector(_compute_row_sums(x, na_rm).values / np.sum(~np.isnan(x.to_columns()), axis=0))


_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_ELEMENTWISE: dict[str, Callable[[Floats], Floats]] = {
    **{name: getattr(np, name) for name in ("log1p", "log2", "log10", "exp", "expm1", "sqrt")},
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "trunc", "square", "cbrt")},
    **{name: getattr(np, name) for name in _TRIGONOMETRIC},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _TRIGONOMETRIC},
    **{"ceiling": np.ceil, "gamma": special.gamma, "lgamma": special.gammaln},
    **{"plogis": special.expit, "qlogis": special.logit},
    **{"pnorm": special.ndtr, "qnorm": special.ndtri},
}
_SUMMARIES: dict[str, summaries.Statistic] = {
    **summaries.STATISTICS,
    "range": lambda values: np.array([values.min(), values.max()]),
    **{"np.var": np.var, "np.std": np.std},
}
FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{name: partial(_apply_elementwise, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(summaries.evaluate_summary, summary) for name, summary in _SUMMARIES.items()},
    **dict.fromkeys(("I", "offset"), lambda x: x),
    "log": _evaluate_log,
    "power": partial(apply_infix, "^"),
    "round": _evaluate_round,
    "pmin": partial(_evaluate_extremum, np.minimum, np.fmin),
    "pmax": partial(_evaluate_extremum, np.maximum, np.fmax),
    "clip": _evaluate_clip,
    "ifelse": _evaluate_ifelse,
    "is.na": _is_na,
    "c": _concatenate_vectors,
    "seq": _evaluate_seq,
    **dict.fromkeys(("as.numeric", "as.double", "unclass"), _to_numeric),
    "as.integer": lambda x: Vector(np.trunc(_to_numeric(x).values)),
    "as.logical": _to_logical,
    "as.character": lambda x: unify_levels([x])[0],
    "as.Date": _to_date,
    "as.vector": _to_vector,
    "rev": _reverse_vector,
    "rowSums": _compute_row_sums,
    "rowMeans": _compute_row_means,
    "scale": summaries.standardize_column,
    "center": lambda state, x: summaries.standardize_column(state, x, scale=FALSE),
    "quantile": summaries.evaluate_quantile,
    "unique": summaries.evaluate_unique,
    "rank": summaries.evaluate_rank,
    "factor": factors.make_factor,
    "droplevels": lambda state, x, exclude=NA: factors.make_factor(state, x, exclude=exclude),
    "as.factor": factors.coerce_to_factor,
    **dict.fromkeys(("ordered", "as.ordered"), factors.make_ordered),
    "relevel": factors.relevel_factor,
    "reorder": factors.reorder_levels,
    "levels": factors.get_levels,
    "paste": factors.paste_strings,
    "paste0": lambda x, *others: factors.paste_strings(x, *others, sep=make_string("")),
    "addNA": factors.add_na_level,
    "interaction": factors.cross_factors,
    "cut": factors.cut_intervals,
    "poly": partial(bases.evaluate_poly, True),
    "polym": partial(bases.evaluate_poly, False),
    "bs": bases.evaluate_bs,
    "ns": bases.evaluate_ns,
    "Surv": evaluate_surv,
}

# Error hints for common functions that are unsupported, or unsupported inside an expression.
UNSUPPORTED_HINTS = {
    **dict.fromkeys(("s", "te", "lo", "rcs", "pspline"), "for a smooth term write ns(x, df)"),
    **dict.fromkeys(("lag", "lead", "diff"), "make the column first, with pandas' shift or diff"),
    **dict.fromkeys(("ave", "cumsum"), "make the column first, with pandas' groupby or cumsum"),
    **dict.fromkeys(("Error", "frailty"), "random effects are written as in (1 | g)"),
    "strata": "strata() must be a separate term on the right side, outside any other call",
    "cluster": "cluster(id) must be a separate term in a Cox formula; elsewhere use cluster=",
    "tt": "split the follow-up into rows, and write Surv(start, stop, event)",
}
