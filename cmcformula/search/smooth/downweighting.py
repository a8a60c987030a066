"""Downweighting of high-leverage rows. Any factors in (0, 1] give valid dual bounds."""

import numpy as np

from cmcformula.kernels.decorators import kernel, register_loop_form
from cmcformula.kernels.dense import copy, fill, multiply, sum_values
from cmcformula.kernels.elementary import clip
from cmcformula.kernels.structs import Indices, Matrix, Struct, Vector

# If a row's leverage / mean leverage exceeds _OUTLIER_RATIO, downweight rows to _TARGET_RATIO.
_OUTLIER_RATIO, _TARGET_RATIO = 4.0, 2.0
# Leverage below this has a negligible effect on the bounds.
_NEGLIGIBLE_LEVERAGE = 0.01
# Per-worker cache limits: the factor count (rows * depths), and the number of cached depths.
_MAX_CACHED_FACTORS, _MAX_CACHED_DEPTHS = 2_000_000, 20


@kernel
def choose_leverage_cap(max_leverage: float, mean_leverage: float) -> float:
    """Return the leverage to which loss terms should be downweighted, or 0 for no downweighting."""
    has_outlier = max_leverage > max(_OUTLIER_RATIO * mean_leverage, _NEGLIGIBLE_LEVERAGE)
    return _compute_cap(mean_leverage) if has_outlier else 0.0


@kernel
def _compute_cap(mean_leverage: float) -> float:
    return max(_TARGET_RATIO * mean_leverage, 0.5 * _NEGLIGIBLE_LEVERAGE)


def downweight_rows(leverage: Vector, cap: float, h: Vector, c: Vector) -> None:
    """Scale down the curvature `h` and decay rate `c` of each row with leverage > `cap`."""
    omega = np.sqrt(cap / np.maximum(leverage, cap))
    h *= omega
    c *= omega


@register_loop_form(downweight_rows)
def _downweight_rows(leverage: Vector, cap: float, h: Vector, c: Vector) -> None:
    for i in range(len(h)):
        omega = np.sqrt(cap / (leverage[i] if leverage[i] > cap else cap))
        h[i], c[i] = h[i] * omega, c[i] * omega


class DownweightCache(Struct):
    """The row factors computed at the last few fits on the path from the root.

    A node's factors are the initial values for its descendants, which saves them one iteration.
    """

    n_free: Indices  # by level: the free column count, decreasing; terminated by 0
    factors: Matrix
    active_factors: Vector  # at the current point; active_factors[0] == 0 if none are applied


def allocate_downweights(n_rows: int) -> DownweightCache:
    depths = int(np.clip(_MAX_CACHED_FACTORS // n_rows, 1, _MAX_CACHED_DEPTHS))
    n_free = np.zeros(depths + 1, np.int64)
    return DownweightCache(n_free, np.empty((depths, n_rows)), np.zeros(n_rows))


@kernel
def _count_ancestors(cache: DownweightCache, n_free: int) -> int:
    count = 0
    while count < len(cache.factors) and cache.n_free[count] >= n_free:
        count += 1
    return count


@kernel
def reset_downweights(cache: DownweightCache) -> None:
    """Mark the factors as not applied, after the curvatures have been recomputed."""
    cache.active_factors[0] = 0.0


@kernel
def apply_cached_downweights(cache: DownweightCache, n_free: int, h: Vector, c: Vector) -> bool:
    """Apply the factors of the nearest cached ancestor; return False if there is none."""
    level = _count_ancestors(cache, n_free) - 1
    if level >= 0:
        copy(cache.factors[level], cache.active_factors)
        multiply(cache.active_factors, h)
        multiply(cache.active_factors, c)
    return level >= 0


@kernel
def update_downweights(
    cache: DownweightCache, n_free: int, max_leverage: float, leverage: Vector, h: Vector
) -> float:
    """Cache the factors for the node's descendants, and return the node's leverage cap."""
    factors = cache.active_factors
    is_downweighted = factors[0] > 0
    if not is_downweighted:
        fill(factors, 1.0)
    mean_leverage = _compute_mean_leverage(leverage, factors, h)
    level = min(_count_ancestors(cache, n_free + 1), len(cache.factors) - 1)
    _update_factors(leverage, _compute_cap(mean_leverage), factors, cache.factors[level])
    cache.n_free[level], cache.n_free[level + 1] = n_free, 0
    # A second round of downweighting has twice the threshold, to justify its cost.
    return choose_leverage_cap(max_leverage / (1 + is_downweighted), mean_leverage)


def _compute_mean_leverage(leverage: Vector, factors: Vector, weights: Vector) -> float:
    return float((leverage / factors**2) @ weights / weights.sum())


@register_loop_form(_compute_mean_leverage)
def _compute_mean_leverage_by_row(leverage: Vector, factors: Vector, weights: Vector) -> float:
    mean = 0.0
    for i in range(len(leverage)):
        mean += leverage[i] / (factors[i] * factors[i]) * weights[i]
    return mean / sum_values(weights)


def _update_factors(leverage: Vector, cap: float, factors: Vector, out: Vector) -> None:
    """Write to `out` the `factors` that bring each row's `leverage` to `cap`, other rows fixed."""
    out[:] = np.clip(factors * np.sqrt(cap / (leverage + 1e-300)), 1e-100, 1.0)


@register_loop_form(_update_factors)
def _update_factors_by_row(leverage: Vector, cap: float, factors: Vector, out: Vector) -> None:
    for i in range(len(out)):
        out[i] = clip(factors[i] * np.sqrt(cap / (leverage[i] + 1e-300)), 1e-100, 1.0)
