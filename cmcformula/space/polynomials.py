"""Exact products of generating functions, as coefficient lists in ascending order of power."""

from collections.abc import Mapping, Sequence
from operator import add

import numpy as np

Polynomial = Sequence[int]


def multiply_powers(factors: Mapping[tuple[int, ...], int], degree: int) -> list[int]:
    """Return the product of nonzero polynomials raised to their exponents, up to `degree`."""
    shift = 0
    repeated, single = [], []
    for factor, exponent in factors.items():
        min_power = next(power for power, coefficient in enumerate(factor) if coefficient)
        shift += min_power * exponent
        if exponent >= len(factor) - min_power:
            repeated.append((factor[min_power:], exponent))
        else:
            single += [factor[min_power:]] * exponent
    if shift > degree:
        return []
    product = _multiply_by_recurrence(repeated, degree - shift)
    for part in single:
        product = _multiply_polynomials(product, part)[: degree - shift + 1]
    return [0] * shift + product


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> list[int]:
    return np.convolve(np.array(left, dtype=object), np.array(right, dtype=object)).tolist()


def _multiply_by_recurrence(factors: list[tuple[tuple[int, ...], int]], degree: int) -> list[int]:
    """Compute the product Q of P^e from D Q' = N Q, where N / D is the sum of e P' / P.

    This is a linear recurrence for the coefficients, whose order is independent of the exponents.
    """
    # `numerator` stores x N, which aligns its powers with those of D.
    denominator, numerator, product = [1], [0], [1]
    for factor, exponent in factors:
        derivative = [exponent * power * coefficient for power, coefficient in enumerate(factor)]
        added = _multiply_polynomials(denominator, derivative)
        numerator = list(map(add, _multiply_polynomials(numerator, factor), added, strict=True))
        denominator = _multiply_polynomials(denominator, factor)
        product[0] *= factor[0] ** exponent
    steps = [(j, numerator[j], d) for j, d in enumerate(denominator) if j and (d or numerator[j])]
    max_degree = sum((len(factor) - 1) * exponent for factor, exponent in factors)
    for k in range(1, min(degree, max_degree) + 1):
        total = sum([(n - (k - j) * d) * product[k - j] for j, n, d in steps if j <= k])
        product.append(total // (k * denominator[0]))
    return product
