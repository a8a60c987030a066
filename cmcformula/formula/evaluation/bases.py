"""Polynomial and spline bases. `state` stores the fitted parameters for prediction."""

from itertools import product
from math import comb
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula.coding.polynomials import OrthogonalPolynomials
from cmcformula.formula.coding.vectors import (
    FALSE,
    Vector,
    broadcast_values,
    make_constant,
    make_matrix,
)
from cmcformula.numerics.linalg import Floats

type TransformState = dict[Any, Any]
_MAX_DEGREE = 30
_MAX_COLUMNS = 1000
_CUBIC = make_constant(3)


def get_observed_values(x: Vector) -> Floats:
    """Return the non-missing values of `x`; raise if there are none or any is infinite."""
    values = x.to_numeric()[~x.is_missing()]
    if not len(values) or np.isinf(values).any():
        raise CmcError("the values are infinite or all missing; correct them or exclude those rows")
    return values


def evaluate_poly(
    accepts_positional_degree: bool,
    /,
    state: TransformState,
    x: Vector,
    *others: Vector,
    degree: Vector | None = None,
    raw: Vector = FALSE,
) -> Vector:
    if accepts_positional_degree and degree is None and len(others) == 1:
        length = len(others[0].values)
        if state.setdefault("by position", length == 1 or length != len(x.values)):
            degree, others = others[0], ()
    max_degree = 1 if degree is None else degree.to_int("the degree", 1, _MAX_DEGREE)
    columns = broadcast_values(*(column for v in (x, *others) for column in v.to_columns()))
    if comb(max_degree + len(columns), max_degree) > _MAX_COLUMNS or len(columns) > 10:
        raise CmcError(f"the polynomial has over {_MAX_COLUMNS} columns or 10 variables")
    bases = [
        column[:, None] ** np.arange(1, max_degree + 1)
        if raw.to_bool("raw")
        else _build_orthogonal_basis(state.setdefault(i, {}), column, max_degree)
        for i, column in enumerate(columns)
    ]
    if len(bases) == 1:
        return make_matrix(bases[0])
    grid = product(range(max_degree + 1), repeat=len(bases))
    powers = [reverse[::-1] for reverse in grid if 0 < sum(reverse) <= max_degree]
    products = [
        np.prod([basis[:, j - 1] for basis, j in zip(bases, power, strict=True) if j], axis=0)
        for power in powers
    ]
    return make_matrix(np.column_stack(products), (".".join(map(str, power)) for power in powers))


def _build_orthogonal_basis(state: TransformState, x: Floats, degree: int) -> Floats:
    if not state:
        values = get_observed_values(Vector(x))
        if (n_distinct := len(np.unique(values))) <= degree:
            raise CmcError(f"the degree must be below the number of distinct values, {n_distinct}")
        state["basis"] = OrthogonalPolynomials.from_values(values, degree)
    return state["basis"].evaluate_basis(x)


def evaluate_bs(
    state: TransformState,
    x: Vector,
    df: Vector | None = None,
    knots: Vector | None = None,
    degree: Vector = _CUBIC,
    intercept: Vector = FALSE,
    boundary_knots: Vector | None = None,
) -> Vector:
    order, first = degree.to_int("degree", 1, _MAX_DEGREE), int(not intercept.to_bool("intercept"))
    if is_fitting := not state:
        state.update(_choose_knots(x, df, knots, boundary_knots, order + 1 - first))
    values, (low, high) = x.to_numeric(), state["ends"]
    if not is_fitting and ((values < low) | (values > high)).any():
        emit_warning(
            f"bs() is extrapolated beyond its boundary knots, {low:g} and {high:g}; ns() is safer"
        )
    return make_matrix(_build_b_splines(state, order)(values)[:, first:])


def evaluate_ns(
    state: TransformState,
    x: Vector,
    df: Vector | None = None,
    knots: Vector | None = None,
    intercept: Vector = FALSE,
    boundary_knots: Vector | None = None,
) -> Vector:
    first = int(not intercept.to_bool("intercept"))
    if not state:
        state.update(_choose_knots(x, df, knots, boundary_knots, 2 - first))
    spline, ends, values = _build_b_splines(state, 3), state["ends"], x.to_numeric()
    clipped = np.clip(values, *ends)
    basis = spline(clipped) + (values - clipped)[:, None] * spline(clipped, nu=1)
    # Natural splines are the null space of the second derivative at both boundary knots.
    rotation = np.linalg.qr(spline(ends, nu=2)[:, first:].T, mode="complete").Q
    return make_matrix(basis[:, first:] @ rotation[:, 2:])


def _choose_knots(
    x: Vector, df: Vector | None, knots: Vector | None, boundary: Vector | None, min_df: int
) -> TransformState:
    values = get_observed_values(x)
    ends = np.array([values.min(), values.max()])
    if boundary is not None:
        ends = np.sort(get_observed_values(boundary))
    values = values[(values >= ends[0]) & (values <= ends[-1])]
    if len(ends) != 2 or ends[0] == ends[1] or not len(values):
        raise CmcError("a spline needs two different boundary knots with data between them")
    if knots is not None:
        inner = np.sort(get_observed_values(knots))
    else:
        width = min_df if df is None else df.to_int("df", min_df, _MAX_COLUMNS)
        inner = np.quantile(values, np.linspace(0, 1, width - min_df + 2)[1:-1])
    if len(inner) > _MAX_COLUMNS or ((inner < ends[0]) | (inner > ends[1])).any():
        raise CmcError(
            f"the knots, at most {_MAX_COLUMNS}, must lie between {ends[0]:g} and {ends[1]:g}"
        )
    # Ties can put a quantile knot on the boundary, where it does not enlarge the span.
    return {"ends": ends, "inner": inner[(inner > ends[0]) & (inner < ends[1])]}


def _build_b_splines(state: TransformState, degree: int) -> Any:
    knots = np.sort(np.r_[np.repeat(state["ends"], degree + 1), state["inner"]])
    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)
