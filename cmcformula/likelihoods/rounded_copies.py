"""Columns that are linear combinations of earlier ones up to the rounding of stored data.

A float32 copy of a column differs from it by about 3e-8, far above `linalg.ALIAS_TOLERANCE`. A
larger tolerance would also alias the raw powers of a year, so such a relation is instead made
exact in the matrix. Fits, counts and the search then agree on the rank at their usual tolerance.
"""

import numpy as np

from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    Ints,
    compute_r_factor,
    find_independent_columns,
)

# The rank tolerance of R's lm and lme4, relative to the norm of the uncentred column.
_LM_TOLERANCE = 1e-7
# The square root of coxph's toler.chol, relative to the norm of the centred column.
COX_TOLERANCE = float(np.finfo(float).eps ** 0.375)
# `_screen_columns` factorises at least _SCREEN_ROW_COUNT rows, and flags a column whose relative
# residual is below _SCREEN_TOLERANCE.
_SCREEN_ROW_COUNT, _SCREEN_TOLERANCE = 500, 1e-4
# A smooth function of columns with smallest singular value s has a residual of order s^2 or more.
# A residual below this multiple of s^2 is therefore not curvature, as in the powers of a year.
_MAX_CURVATURE_RATIO = 0.01
# Columns that share an outlier are close in norm, but differ by more than this in other rows.
_MAX_ROW_ERROR = 1e-4
_MAX_EXACT_FLOAT32_INTEGER = 2**24


def project_rounded_copies(
    x: Floats, is_used: Mask, strata: Codes | None, centred_tolerance: float = 0.0
) -> Floats:
    """Return `x` with each rounded copy replaced by its projection, or `x` itself if none is.

    Only the rows in `is_used` are read or changed. Relations hold up to a constant in each of the
    `strata`, which is None for a model with no intercept. A residual under `centred_tolerance`
    times the centred column's norm also counts as rounding.
    """
    rows = np.flatnonzero(is_used)
    is_wide = x.shape[1] >= len(rows)
    if x.shape[1] < 2 or len(rows) < 3 or not (is_wide or _screen_columns(x, rows, strata)):
        return x
    values, strata = x[rows], None if strata is None else strata[rows]
    norms = np.linalg.norm(values, axis=0)
    norms[norms == 0] = 1
    centred = _centre_columns(values, strata) / norms
    factor, projected, column = centred.copy() if is_wide else compute_r_factor([centred]), x, -1
    candidates = _find_near_duplicates(factor) if is_wide else _find_candidates(factor)
    while len(candidates := candidates[candidates > column]):
        column = int(candidates[0])
        if is_wide and _has_exact_integers(values[:, [column]]):
            continue  # rare indicators are often exact duplicates
        support = _find_support(factor, column, centred_tolerance)
        if not len(support) or _has_exact_integers(values[:, [*support, column]]):
            continue
        coef = np.linalg.lstsq(factor[:, support], factor[:, column])[0]
        residual = centred[:, column] - centred[:, support] @ coef
        involved = [*support, column]
        magnitude = np.abs(values[:, involved]) @ (np.abs(np.r_[coef, 1]) / norms[involved])
        magnitude += np.median(magnitude[magnitude > 0])
        if (np.abs(residual) <= _MAX_ROW_ERROR * magnitude).all():
            projected = x.copy(order="K") if projected is x else projected
            projected[rows, column] -= residual * norms[column]
            centred[:, column] -= residual
            factor[:, column] = factor[:, support] @ coef
            candidates = candidates if is_wide else _find_candidates(factor)
    return projected


def _centre_columns(x: Floats, strata: Codes | None) -> Floats:
    if strata is None:
        return x
    if not strata.any():
        return x - x.mean(axis=0)
    counts = np.bincount(strata)[strata]
    return x - np.column_stack([np.bincount(strata, each)[strata] / counts for each in x.T])


def _screen_columns(x: Floats, rows: Ints, strata: Codes | None) -> bool:
    """Return False if a sample of the `rows` excludes any rounded copy."""
    step = max(len(rows) // max(_SCREEN_ROW_COUNT, 4 * x.shape[1]), 1)
    if strata is not None and strata.any():
        sample = _centre_columns(x[rows], strata[rows])[::step]
    else:
        sample = _centre_columns(x[rows[::step]], None if strata is None else strata[rows[::step]])
    norms = np.linalg.norm(sample, axis=0)
    residuals = np.abs(compute_r_factor([sample]).diagonal())
    for column in np.flatnonzero(residuals <= _SCREEN_TOLERANCE * norms[: len(residuals)]):
        # The intercept and the dummies of rare levels are exactly dependent in most samples.
        is_exact = residuals[column] <= 1e-13 * norms[column]
        if not (is_exact and _has_exact_integers(x[:, [column]])):
            return True
    return False


def _find_candidates(factor: Floats) -> Ints:
    """Return the columns that are independent at `ALIAS_TOLERANCE` but not at `COX_TOLERANCE`."""
    norms = np.ones(factor.shape[1])
    is_independent = find_independent_columns(factor, norms * COX_TOLERANCE / ALIAS_TOLERANCE)
    return np.flatnonzero(find_independent_columns(factor, norms) & ~is_independent)


def _find_near_duplicates(x: Floats) -> Ints:
    """Return the later column of each nearly parallel pair, the only test used for a wide `x`."""
    lengths = np.linalg.norm(x, axis=0)
    directions = x / np.where(lengths > 0, lengths, 1)
    order = np.argsort(np.abs(np.random.default_rng(0).normal(size=len(x)) @ directions))
    cosines = np.abs(np.vecdot(directions.T[order[1:]], directions.T[order[:-1]]))
    return np.unique(np.maximum(order[1:], order[:-1])[1 - cosines < _SCREEN_TOLERANCE**2])


def _find_support(factor: Floats, column: int, centred_tolerance: float) -> Ints:
    """Return a minimal set of earlier columns that span `column` up to rounding, or none."""
    target, no_support = factor[:, column], np.zeros(0, np.intp)
    spread = float(np.linalg.norm(target))

    def is_within_tolerance(support: list[int]) -> bool:
        coef = np.linalg.lstsq(factor[:, support], target)[0]
        tolerance = max(_LM_TOLERANCE * np.abs(coef).max(initial=1), centred_tolerance * spread)
        return bool(np.linalg.norm(target - factor[:, support] @ coef) <= tolerance)

    # Forward selection. Exactly aliased columns qualify too, so that a pair is found as a pair.
    remainder, support = factor[:, : column + 1].copy(), list[int]()
    while not is_within_tolerance(support):
        lengths = np.linalg.norm(remainder[:, :-1], axis=0)
        lengths[lengths <= _LM_TOLERANCE] = np.inf
        if np.isinf(lengths).all():
            return no_support
        gains = np.abs(remainder[:, -1] @ remainder[:, :-1]) / lengths
        best = int(np.argmax(np.where(np.isinf(lengths), -1, gains)))
        direction = remainder[:, best] / lengths[best]
        remainder -= np.outer(direction, direction @ remainder)
        support.append(best)
    for index in support.copy():
        others = [other for other in support if other != index]
        support = others if is_within_tolerance(others) else support
    if not support:
        return no_support
    conditioning = min(np.linalg.svdvals(factor[:, support])[-1], spread)
    residual = np.linalg.svdvals(factor[:, [*support, column]])[-1]
    return np.array(support) if residual <= _MAX_CURVATURE_RATIO * conditioning**2 else no_support


def _has_exact_integers(x: Floats) -> bool:
    """Return whether all values are integers, and no column has large ones rounded to float32."""
    if (x != np.rint(x)).any():
        return False
    large = x[:, np.abs(x).max(axis=0) > _MAX_EXACT_FLOAT32_INTEGER]
    with np.errstate(over="ignore"):
        return not (large == large.astype(np.float32)).all(axis=0).any()
