"""Separation: detecting a maximum at infinity, and fitting its limit, for any class of model.

A model describes its loss terms by linear constraints, one per row of a matrix X. A row's recession
sign is the direction, -1 or 1, of its linear predictor in which its loss decreases forever,
or 0 if there is none. The data are separated if some direction of recession d has X d of that sign
or 0 in every row, and nonzero in at least one. A linear programme finds the largest such row set.

The infimum of the loss is then the minimum of the reduced model, which omits the separated rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.optimize import linprog

from cmcformula.numerics.aliasing import (
    compute_linear_relations,
    compute_null_basis,
    multiply_with_tolerance,
)
from cmcformula.numerics.linalg import Bools, Floats, Ints, find_independent_columns, solve_upper
from cmcformula.numerics.sparse_matrix import HybridMatrix

# A sum below this fraction of its terms' magnitudes has an unreliable sign.
SIGN_TOLERANCE = 1e-11
_ROUNDING_TOLERANCE = 1e-9
# The residual of an exact linear dependency in floating point, relative to its terms.
_DEPENDENCY_RESIDUAL = 1e-15
_MAX_NARROWING_COST = 200_000


class RecessionConstraints(NamedTuple):
    """The full-rank constraint matrix, each row's recession sign, and the rows that are known not
    to be separated, which include all those with sign 0."""

    x: HybridMatrix
    signs: Floats
    not_separated: Bools


@dataclass(frozen=True)
class Separation:
    """The separated `rows`; a `direction` that changes each by at least 1 and no other row; and
    the `columns` whose coefficients the other rows do not determine."""

    rows: Bools
    direction: Floats
    columns: Bools


class Reduction(NamedTuple):
    """The rows that a reduced model omits, the columns that are independent on the remaining
    rows, and the triangular factor of those rows."""

    is_removed: Bools
    is_estimable: Bools
    factor: Floats


class ReducedFit[R](NamedTuple):
    """A reduced model's `result` and its `coef`, with one entry per constraint column.

    `is_at_limit(coef)` tests whether the unreduced loss is within tolerance of the reduced minimum.
    It is tried at each of the increasing `step_lengths` along the direction of recession.
    """

    result: R
    coef: Floats
    step_lengths: Iterable[float] = (0.0,)
    is_at_limit: Callable[[Floats], bool] = lambda coef: True


class LimitFit[R](NamedTuple):
    """The reduced fit's `result`, and the last `coef` tried along the direction of recession."""

    result: R
    coef: Floats
    separation: Separation | None
    reached_limit: bool


def fit_limit[R](
    constraints: RecessionConstraints,
    guess: Floats | None,
    fit_reduced: Callable[[Separation | None, Reduction | None], ReducedFit[R]],
    is_negligible: Bools | None = None,
) -> LimitFit[R]:
    """Detect separation, fit the reduced model, and step along the direction of recession.

    The reduced model also omits the `is_negligible` rows. If no row is omitted, `fit_reduced`
    receives None as the reduction. `guess` is as in `find_separation`.
    """
    separation, reduction = find_separation(constraints, guess), None
    is_removed = np.zeros(constraints.x.n, dtype=bool) if is_negligible is None else is_negligible
    if separation:
        is_removed = is_removed | separation.rows
    if is_removed.any():
        reduction = Reduction(is_removed, *find_independent_on_rows(constraints.x, ~is_removed))
    reduced = fit_reduced(separation, reduction)
    for length in reduced.step_lengths if separation else (0.0,):
        coef = reduced.coef + length * separation.direction if separation else reduced.coef
        if reduced.is_at_limit(coef):
            return LimitFit(reduced.result, coef, separation, True)
    return LimitFit(reduced.result, coef, separation, False)


def find_separation(constraints: RecessionConstraints, guess: Floats | None) -> Separation | None:
    """Return the maximal separation, if any. `guess` is a candidate direction of recession."""
    x, signs, not_separated = constraints
    if not_separated.all() or not x.p:
        return None
    null_basis = compute_null_basis(*find_independent_on_rows(x, not_separated))
    rows = ~not_separated
    signed_rows = x.values[rows] * signs[rows, None]
    is_separated, direction = solve_recession_cone(signed_rows, null_basis, guess)
    if not is_separated.any():
        return None
    rows[~not_separated] = is_separated
    if not is_separated.all():
        null_basis = compute_null_basis(*find_independent_on_rows(x, ~rows))
    return Separation(rows, direction, np.count_nonzero(null_basis, axis=1) > 0)


def find_separating_terms(
    term_indices: Ints, cost: float, preserves_separation: Callable[[list[int]], bool]
) -> list[int]:
    """Return a minimal subset of `term_indices`, the terms of the infinite coefficients.

    `preserves_separation(terms)` tests whether the same rows are separated by `terms`, which always
    include -1 (no term). It reads about `cost` entries; if that is too many, no term is dropped.
    """
    terms = sorted(set(term_indices.tolist()) - {-1})
    if cost * len(terms) <= _MAX_NARROWING_COST:
        for term in reversed(terms.copy()):
            others = [other for other in terms if other != term]
            if preserves_separation([-1, *others]):
                terms = others
    return terms


def find_independent_on_rows(x: HybridMatrix, rows: Bools) -> tuple[Bools, Floats]:
    """Return the mask of columns that are independent on `rows`, and the rows' triangular factor.

    Removing any row can take a nearly dependent column, such as a power of a year, past the
    aliasing tolerance. So a column counts as dependent only if its residual is also negligible
    relative to its residual on all rows.
    """
    factor = x.compute_factor(rows.astype(float))
    keep, norms = find_independent_columns(factor), np.linalg.norm(factor, axis=0)
    while not keep.all():
        basis = compute_linear_relations(factor, keep)
        residuals = np.linalg.norm(factor @ basis, axis=0)
        nonzero = residuals > _DEPENDENCY_RESIDUAL * (norms @ np.abs(basis))
        if nonzero.any():
            full_residuals = np.linalg.norm(x.matvec(basis[:, nonzero]), axis=0)
            nonzero[nonzero] = residuals[nonzero] > 1e-6 * full_residuals
        if not nonzero.any():
            break
        keep[np.flatnonzero(~keep)[nonzero.argmax()]] = True
    return keep, factor


def solve_recession_cone(
    x: Floats, null_basis: Floats, guess: Floats | None = None
) -> tuple[Bools, Floats]:
    """Return the largest set of rows with x @ d >= 1 subject to x @ d >= 0, and that d.

    d is in the span of `null_basis`. The projection of `guess` is tried before a linear programme.
    """
    slopes = multiply_with_tolerance(x, null_basis, SIGN_TOLERANCE)
    is_nonzero, coords = np.count_nonzero(slopes, axis=1) > 0, np.zeros(slopes.shape[1])
    if not is_nonzero.any():
        return is_nonzero, null_basis @ coords
    # Only signs matter, so rows are normalised, which removes the effect of outliers.
    scales = np.ma.median(np.ma.masked_equal(np.abs(slopes), 0), axis=0).filled(1)
    lengths = np.abs(slopes[is_nonzero] / scales).max(axis=1)
    rows = slopes[is_nonzero] / lengths[:, None]
    keep = find_independent_columns(rows)
    basis, factor = np.linalg.qr(rows[:, keep])
    targets = [np.ones(len(rows))] + ([] if guess is None else [(x @ guess)[is_nonzero] / lengths])
    is_separated = is_nonzero.copy()
    is_separated[is_nonzero], direction = _solve_orthonormal_cone(basis, targets)
    if is_separated.any():
        coords[keep] = solve_upper(factor, direction)
        coords /= (slopes[is_separated] @ coords).min()
    return is_separated, null_basis @ coords


def _solve_orthonormal_cone(basis: Floats, targets: list[Floats]) -> tuple[Bools, Floats]:
    """Solve `solve_recession_cone` for an orthonormal `basis`, first projecting the `targets`."""
    m = len(basis)
    for target in targets:
        projection = basis @ (target @ basis)
        if projection.min() > _ROUNDING_TOLERANCE * projection.max() > 0:
            return np.ones(m, dtype=bool), target @ basis

    # The dual of: maximise the sum of min(1, unit @ d) subject to unit @ d >= 0.
    unit = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    result = linprog(
        np.r_[-np.ones(m), np.zeros(m)],
        A_eq=sparse.csr_array(np.hstack([unit.T, unit.T])),
        b_eq=np.zeros(unit.shape[1]),
        bounds=np.c_[np.zeros(2 * m), np.r_[np.ones(m), np.full(m, np.inf)]],
    )
    if not result.success:
        return np.zeros(m, dtype=bool), np.zeros(basis.shape[1])
    return result.x[:m] < 0.5, -result.eqlin.marginals
