"""Linear algebra for kernels: each operation as a numpy one-liner, and as loops for numba.

BLAS calls from numba allocate, and cost more than the arithmetic at these sizes.
"""

import math

import numpy as np
from scipy.linalg import lapack

from cmcformula.kernels.decorators import kernel, register_loop_form
from cmcformula.numerics.linalg import Floats, Ints

# `rank_scores` sorts by a float32 key whose low byte holds the index.
MAX_RANKED = 256
RANKING_ERROR = 2.0**-14
_ALMOST_ONE = 1 - 1e-8


def fill(out: np.ndarray, value: float) -> None:
    out[:] = value


@register_loop_form(fill)
def _fill(out: np.ndarray, value: float) -> None:
    for i in range(len(out)):
        out[i] = value


def copy(source: Floats, out: Floats) -> None:
    out[:] = source


@register_loop_form(copy)
def _copy(source: Floats, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = source[i]


def scale(source: Floats, factor: float, out: Floats) -> None:
    out[:] = source * factor


@register_loop_form(scale)
def _scale(source: Floats, factor: float, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = source[i] * factor


def multiply(factors: Floats, out: Floats) -> None:
    out *= factors


@register_loop_form(multiply)
def _multiply(factors: Floats, out: Floats) -> None:
    for i in range(len(out)):
        out[i] *= factors[i]


def dot(a: Floats, b: Floats) -> float:
    return a.dot(b)


@register_loop_form(dot)
def _dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


def sum_weighted_squares(a: Floats, weights: Floats) -> float:
    return (a * a).dot(weights[: len(a)])


@register_loop_form(sum_weighted_squares)
def _sum_weighted_squares(a: Floats, weights: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * a[i] * weights[i]
    return total


def sum_values(a: Floats) -> float:
    return a.sum()


@register_loop_form(sum_values)
def _sum_values(a: Floats) -> float:
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


def find_max_product(a: Floats, b: Floats) -> float:
    """Return max |a * b|."""
    return np.abs(a * b[: len(a)]).max(initial=0.0)


@register_loop_form(find_max_product)
def _find_max_product(a: Floats, b: Floats) -> float:
    # Non-negative floats have the order of their bit patterns, and an integer maximum vectorises.
    bits = 0
    for i in range(len(a)):
        bits = max(bits, np.float64(abs(a[i] * b[i])).view(np.int64))  # type: ignore[assignment]
    return np.int64(bits).view(np.float64)


def count_values_below(a: Floats, threshold: float) -> int:
    return int(np.count_nonzero(a < threshold))


@register_loop_form(count_values_below)
def _count_values_below(a: Floats, threshold: float) -> int:
    count = 0
    for i in range(len(a)):
        count += a[i] < threshold
    return count


def multiply_matvec(matrix: Floats, vector: Floats, out: Floats) -> None:
    """Set `out` to matrix[:len(out), :len(vector)] @ vector."""
    out[:] = matrix[: len(out), : len(vector)] @ vector


@register_loop_form(multiply_matvec)
def _multiply_matvec(matrix: Floats, vector: Floats, out: Floats) -> None:
    for j in range(len(out)):
        out[j] = dot(vector, matrix[j])


def add_rows(matrix: Floats, rows: Ints, weights: Floats, start: int, out: Floats) -> None:
    """Add the weighted sum of `rows` of `matrix`, from column `start` on, to `out`."""
    out += weights @ matrix[rows[: len(weights)], start : start + len(out)]


@register_loop_form(add_rows)
def _add_rows(matrix: Floats, rows: Ints, weights: Floats, start: int, out: Floats) -> None:
    unrolled_count = len(weights) // 4 * 4
    for j in range(0, unrolled_count, 4):
        a, b = matrix[rows[j], start:], matrix[rows[j + 1], start:]
        c, d = matrix[rows[j + 2], start:], matrix[rows[j + 3], start:]
        wa, wb, wc, wd = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        for i in range(len(out)):
            out[i] += wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]
    for j in range(unrolled_count, len(weights)):
        a, wa = matrix[rows[j], start:], weights[j]
        for i in range(len(out)):
            out[i] += wa * a[i]


def transpose(matrix: Floats, rows: int, columns: int, out: Floats) -> None:
    out[:columns, :rows] = matrix[:rows, :columns].T


@register_loop_form(transpose)
def _transpose(matrix: Floats, rows: int, columns: int, out: Floats) -> None:
    for a in range(rows):
        for c in range(columns):
            out[c, a] = matrix[a, c]


def multiply_sparse(
    weights: Floats, rows: int, inner: int, matrix: Floats, columns: int, out: Floats
) -> None:
    """Set `out` to weights @ matrix, where `weights` is mostly zero."""
    out[:rows, :columns] = weights[:rows, :inner] @ matrix[:inner, :columns]


@register_loop_form(multiply_sparse)
def _multiply_sparse(
    weights: Floats, rows: int, inner: int, matrix: Floats, columns: int, out: Floats
) -> None:
    for a in range(rows):
        target = out[a, :columns]
        fill(target, 0.0)
        for j in range(inner):
            weight, source = weights[a, j], matrix[j]
            if weight != 0:
                for c in range(columns):
                    target[c] += weight * source[c]


@kernel
def orthonormalise_rows(matrix: Floats, rows: int, columns: int, transform: Floats) -> None:
    """Orthonormalise independent rows of `matrix` in place; write the row map to `transform`."""
    for a in range(rows):
        row, weights = matrix[a, :columns], transform[a, :rows]
        fill(weights, 0.0)
        weights[a] = 1.0
        for _ in range(2):
            for j in range(a):
                projection = dot(row, matrix[j, :columns])
                if projection != 0:
                    add_multiple(matrix[j], -projection, row)
                    add_multiple(transform[j], -projection, weights)
        reciprocal = 1 / math.sqrt(max(dot(row, row), 1e-300))
        scale(row, reciprocal, row)
        scale(weights, reciprocal, weights)


def add_multiple(source: Floats, factor: float, out: Floats) -> None:
    out += factor * source[: len(out)]


@register_loop_form(add_multiple)
def _add_multiple(source: Floats, factor: float, out: Floats) -> None:
    for i in range(len(out)):
        out[i] += factor * source[i]


def add_outer_rows(lower: Floats, start: int, k: int, out: Floats) -> None:
    """Add the outer products of rows `start` to `k` - 1 of a lower triangular matrix to `out`."""
    out[:k, :k] += lower[start:k, :k].T @ lower[start:k, :k]


@register_loop_form(add_outer_rows)
def _add_outer_rows(lower: Floats, start: int, k: int, out: Floats) -> None:
    for j in range(start, k):
        add_outer(out, lower[j, : j + 1], 1.0)


def invert_cholesky(matrix: Floats, k: int, out: Floats) -> bool:
    """Set `out` to lower triangular T with T'T = inv(`matrix`); False if not positive definite."""
    factor, failed = lapack.dpotrf(matrix[:k, :k], lower=True)
    if k and not failed:
        out[:k, :k] = lapack.dtrtri(factor, lower=True)[0]
    return not failed and bool(np.isfinite(factor).all())


@register_loop_form(invert_cholesky)
def _invert_cholesky(matrix: Floats, k: int, out: Floats) -> bool:
    for j in range(k):
        row = out[j]
        for m in range(j):
            row[m] = (matrix[j, m] - dot(row[:m], out[m])) * out[m, m]
        pivot = matrix[j, j] - dot(row[:j], row)
        if not 0 < pivot < math.inf:
            return False
        row[j] = 1 / math.sqrt(pivot)
    for j in range(k):
        row = out[j]
        for m in range(j):
            weight, earlier_row = -row[m] * row[j], out[m]
            row[m] = 0.0
            for i in range(m + 1):
                row[i] += weight * earlier_row[i]
        fill(row[j + 1 : k], 0.0)
    return True


def compute_covariance_rows(
    inverse: Floats, order: Ints, m: int, workspace: Floats, out: Floats
) -> None:
    """Write the first `m` rows of T'T to `out`; T is lower triangular `inverse`[:, `order`]."""
    ordered = inverse[: len(order), order]
    out[:m, : min(len(order), out.shape[1])] = ordered[:, :m].T @ ordered[:, : out.shape[1]]


@register_loop_form(compute_covariance_rows)
def _compute_covariance_rows(
    inverse: Floats, order: Ints, m: int, workspace: Floats, out: Floats
) -> None:
    k = len(order)
    for a in range(m):
        fill(workspace[:k], 0.0)
        for j in range(order[a], k):
            weight, row = inverse[j, order[a]], inverse[j]
            for i in range(j + 1):
                workspace[i] += weight * row[i]
        for c in range(min(k, out.shape[1])):
            out[a, c] = workspace[order[c]]


def eliminate_column(
    cov: Floats, j: int, reciprocal: float, retained: Ints, m: int, workspace: Floats, out: Floats
) -> None:
    """Write cov - reciprocal * outer(cov[j], cov[j]) at rows retained[:m], columns `retained`."""
    pivot = cov[j, retained]
    out[:m, : len(retained)] = cov[retained[:m, None], retained] - pivot[:m, None] * (
        pivot * reciprocal
    )


@register_loop_form(eliminate_column)
def _eliminate_column(
    cov: Floats, j: int, reciprocal: float, retained: Ints, m: int, workspace: Floats, out: Floats
) -> None:
    pivot = cov[j]
    for c in range(len(retained)):
        workspace[c] = pivot[np.uint64(retained[c])]
    for a in range(m):
        source, target, weight = cov[retained[a]], out[a], workspace[a] * reciprocal
        for c in range(len(retained)):
            target[c] = source[np.uint64(retained[c])] - weight * workspace[c]


def rank_scores(scores: Floats, keys: Ints, ranks: Ints) -> None:
    """Write distinct 0-based `ranks` of `scores` >= 0, exact up to a relative RANKING_ERROR."""
    ranks[np.argsort(scores, kind="stable")] = np.arange(len(scores))


@register_loop_form(rank_scores)
def _rank_scores(scores: Floats, keys: Ints, ranks: Ints) -> None:
    # Counting smaller keys takes m^2 comparisons, but they are branch-free and vectorise by 8.
    m = len(scores)
    padded = (m + 7) // 8 * 8
    for j in range(m):
        keys[j] = np.float32(scores[j]).view(np.int32) & ~(MAX_RANKED - 1) | j
    for j in range(padded):
        keys[j], ranks[j] = keys[j] if j < m else 2**31 - 1, 0
    for j in range(0, padded, 8):
        a, b, c, d = keys[j], keys[j + 1], keys[j + 2], keys[j + 3]
        e, f, g, h = keys[j + 4], keys[j + 5], keys[j + 6], keys[j + 7]
        for i in range(padded):
            key = keys[i]
            ranks[i] += (
                (a < key) + (b < key) + (c < key) + (d < key)
                + (e < key) + (f < key) + (g < key) + (h < key)
            )  # fmt: skip


def add_outer(matrix: Floats, vector: Floats, weight: float) -> None:
    m = len(vector)
    matrix[:m, :m] += np.outer(vector, vector * weight)


@register_loop_form(add_outer)
def _add_outer(matrix: Floats, vector: Floats, weight: float) -> None:
    for a in range(len(vector)):
        row, factor = matrix[a], vector[a] * weight
        for c in range(len(vector)):
            row[c] += factor * vector[c]


def has_improving_pair(
    products: Floats, scales: Floats, gains: Floats, scale_i: float, gain_i: float, threshold: float
) -> bool:
    """Return whether column i and another column could explain a sum of squares > `threshold`.

    `products` are inner products with column i; `scales` convert them to correlations, and are 0
    for columns to skip; `gains` are the response's coordinates along each normalised column.
    """
    rho = products * scales * scale_i
    remaining = threshold - gain_i * gain_i
    return bool(((gains - rho * gain_i) ** 2 > remaining * (_ALMOST_ONE - rho * rho)).any())


@register_loop_form(has_improving_pair)
def _has_improving_pair(
    products: Floats, scales: Floats, gains: Floats, scale_i: float, gain_i: float, threshold: float
) -> bool:
    remaining, count = threshold - gain_i * gain_i, 0
    for j in range(len(products)):
        rho = products[j] * scales[j] * scale_i
        count += (gains[j] - rho * gain_i) ** 2 > remaining * (_ALMOST_ONE - rho * rho)
    return count > 0


def sweep_column(gram: Floats, j: int, workspace: Floats, out: Floats) -> None:
    """Write the lower triangle of `gram` after projecting column j out of the other columns."""
    pivot = np.concatenate([gram[j, :j], gram[j:, j]])
    out[:] = gram - np.outer(pivot, pivot / (gram[j, j] if gram[j, j] > 0 else np.nan))


@register_loop_form(sweep_column)
def _sweep_column(gram: Floats, j: int, workspace: Floats, out: Floats) -> None:
    p, reciprocal = len(gram), 1 / gram[j, j] if gram[j, j] > 0 else math.nan
    for a in range(p):
        workspace[a] = gram[max(a, j), min(a, j)]
    for a in range(p):
        source, target, weight = gram[a], out[a], workspace[a] * reciprocal
        for c in range(min(a // 4 * 4 + 4, p)):
            target[c] = source[c] - weight * workspace[c]


def count_improving_pairs(gram: Floats, columns: Ints, threshold: float, workspace: Floats) -> int:
    """Count the pairs of `columns` that explain a sum of squares >= `threshold` of the last column.

    Requires that no single one of `columns` does.
    """
    ordered = np.sort(columns)
    cross = gram[-1, ordered]
    margin = threshold * gram[np.ix_(ordered, ordered)] - np.outer(cross, cross)
    return int(np.tril(margin**2 >= np.outer(np.diag(margin), np.diag(margin)), -1).sum())


@register_loop_form(count_improving_pairs)
def _count_improving_pairs(gram: Floats, columns: Ints, threshold: float, workspace: Floats) -> int:
    # A pair explains less iff its 2 x 2 block of threshold * G - cc' is positive definite.
    cross, diagonal, count = gram[len(gram) - 1], workspace, 0
    fill(diagonal[: len(gram)], math.inf)
    for a in columns:
        diagonal[a] = threshold * gram[a, a] - cross[a] * cross[a]
    for a in columns:
        row, cross_a, diagonal_a = gram[a], cross[a], diagonal[a]
        for c in range(a):
            entry = threshold * row[c] - cross_a * cross[c]
            count += entry * entry >= diagonal_a * diagonal[c]
    return count
