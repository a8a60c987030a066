"""Elementary functions for row formulas: numpy's on arrays, and branch-free ones on scalars.

The compiler cannot vectorise libm's exp and log. These versions vectorise, are about four times
faster, and agree with libm to within 2 ulp.
"""

import math
from typing import Any

import numpy as np

from cmcformula.kernels.decorators import inline, with_array_form

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LOG2_E = 1 / math.log(2)
# Adding this to a small number rounds it to an integer, stored in the low mantissa bits.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_ROUNDING_SHIFT_BITS = int(np.float64(_ROUNDING_SHIFT).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(14))
_LOG1P_COEFFICIENTS = tuple((-1) ** power / (power + 1) for power in range(10))
_EXPM1_COEFFICIENTS = _EXP_COEFFICIENTS[1:11]
_ATANH_COEFFICIENTS = tuple(2 / (2 * power + 1) for power in range(10))


@with_array_form(np.where)
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


@inline
def maximum(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


@inline
def minimum(a: Any, b: Any) -> Any:
    return where(a > b, b, a)


@inline
def clip(x: Any, low: Any, high: Any) -> Any:
    upper_clipped = minimum(x, high)
    return where(upper_clipped < low, low, upper_clipped)


@with_array_form(np.exp)
def exp(x: Any) -> Any:
    # Returns e^x for |x| <= 700.
    scale, series = _split_exp(x)
    return scale * series + scale


@inline
def _split_exp(x: Any) -> Any:
    """Return 2^k and e^r - 1, where x = k ln 2 + r. The compiler merges calls with the same x."""
    rounded = x * _LOG2_E + _ROUNDING_SHIFT
    power = rounded - _ROUNDING_SHIFT
    r = x - power * _LN2_HIGH - power * _LN2_LOW
    r2, c = r * r, _EXP_COEFFICIENTS
    r4 = r2 * r2
    low = c[2] + c[3] * r + (c[4] + c[5] * r) * r2
    middle = c[6] + c[7] * r + (c[8] + c[9] * r) * r2
    high = c[10] + c[11] * r + (c[12] + c[13] * r) * r2
    scale = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return scale, r + r2 * (low + r4 * (middle + r4 * high))


@with_array_form(np.log)
def log(x: Any) -> Any:
    # Returns ln x for a positive normal number.
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    power = np.int64(exponent + _ROUNDING_SHIFT_BITS).view(np.float64) - _ROUNDING_SHIFT
    return _assemble_log(power, (mantissa - 1.0) / (mantissa + 1.0))


@inline
def _assemble_log(power: Any, s: Any) -> Any:
    """Return ln(2^power (1 + s) / (1 - s)) for |s| < 0.172."""
    z, c = s * s, _ATANH_COEFFICIENTS
    z2 = z * z
    z4 = z2 * z2
    low = c[1] + c[2] * z + (c[3] + c[4] * z) * z2
    high = c[5] + c[6] * z + (c[7] + c[8] * z) * z2 + c[9] * z4
    return power * _LN2_HIGH + (s * (c[0] + z * (low + z4 * high)) + power * _LN2_LOW)


@with_array_form(np.exp)
def saturating_exp(x: Any) -> Any:
    # Returns e^x. The compiled form clips x to [-700, 700].
    return exp(clip(x, -700.0, 700.0))


@with_array_form(np.expm1)
def saturating_expm1(x: Any) -> Any:
    # Returns e^x - 1. The compiled form clips x to [-700, 700].
    scale, series = _split_exp(clip(x, -700.0, 700.0))
    return scale * series + (scale - 1.0)


@with_array_form(np.log1p)
def log1p(x: Any) -> Any:
    # Returns ln(1 + x) for 0 <= x <= 1.
    power = where(x > math.sqrt(2.0) - 1.0, 1.0, 0.0)
    return _assemble_log(power, (x - power) / (x + 2.0 + power))


def _refine_expm1_array(scale: Any, x: Any, estimate: Any) -> Any:
    result, indices = np.array(estimate), np.flatnonzero(np.abs(x) < 1 / 8)
    result.put(indices, np.take(scale, indices) * np.expm1(np.take(x, indices)))
    return result


@with_array_form(_refine_expm1_array)
def refine_expm1(scale: Any, x: Any, estimate: Any) -> Any:
    # Returns scale (e^x - 1), given an `estimate` that suffers cancellation only for x near 0.
    return where(abs(x) < 1 / 8, scale * _sum_series(x, _EXPM1_COEFFICIENTS), estimate)


def _refine_log1p_array(x: Any, estimate: Any) -> Any:
    result, indices = np.array(estimate), np.flatnonzero(np.abs(x) < 1 / 32)
    result.put(indices, np.log1p(np.take(x, indices)))
    return result


@with_array_form(_refine_log1p_array)
def refine_log1p(x: Any, estimate: Any) -> Any:
    # Returns ln(1 + x), given an `estimate` that suffers cancellation only for x near 0.
    return where(abs(x) < 1 / 32, _sum_series(x, _LOG1P_COEFFICIENTS), estimate)


@inline
def _sum_series(x: Any, c: Any) -> Any:
    """Return c[0] x + c[1] x^2 + ... + c[9] x^10."""
    high = c[5] + x * (c[6] + x * (c[7] + x * (c[8] + x * c[9])))
    return x * (c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * (c[4] + x * high)))))
