"""Hybrid intervals and p-values after a selection (Andrews, Kitagawa and McCloskey; McCloskey).

An estimate is moved by t standard errors, so that t = 0 is observed. The selection is unchanged
while ``margin + 2 slope t + curvature t^2 >= 0`` for every rival model. At level 1 - a, a mean is
rejected if it is over K standard errors from the estimate, where K is Scheffé's constant at
a / 10, or else if the estimate is in a tail of probability g = 0.9 a / (1 - a / 10) of its
distribution, truncated to those t and to within K of the mean. Probabilities are in log space.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from cmcformula.numerics.linalg import Bools, Floats, Ints

# The fraction of the error rate that is spent on the simultaneous interval.
_SIMULTANEOUS_FRACTION = 0.1
_LIMIT_ITERATIONS, _P_VALUE_ITERATIONS = 26, 34
# The width of the bracket of log K for a p-value.
_LOG_RADIUS_RANGE = 25.0
# Below this probability, a tail is computed from its asymptotic expansion.
_MIN_TAIL = 1e-290


def compute_log_tail(radius: Floats, df: Any, residual_df: Any) -> Floats:
    """Compute log P(R > `radius`), where R^2 is df F(df, `residual_df`), or chi-squared(df) if
    `residual_df` is all infinite. The result does not underflow."""
    x, a, b = np.square(radius), residual_df / 2, df / 2
    is_known = np.isinf(residual_df).all()
    if np.isscalar(df) and df == 1:
        tail = 2 * (special.ndtr(-radius) if is_known else special.stdtr(residual_df, -radius))
    else:
        tail = special.chdtrc(df, x) if is_known else special.fdtrc(df, residual_df, x / df)
    if tail.min(initial=1) > _MIN_TAIL:
        return np.log(tail)
    # The first convergent of the continued fraction of the incomplete gamma or beta function.
    if is_known:
        expansion = b * np.log(x / 2) - x / 2 - special.gammaln(b) - np.log(x / 2 + 1 - b)
    else:
        log_power = -a * np.log1p(x / residual_df) - b * np.log1p(residual_df / x)
        denominator = a - a * (a + b) / (a + 1) / (1 + x / residual_df)
        expansion = log_power - special.betaln(a, b) - np.log(denominator)
    return np.where(tail > _MIN_TAIL, np.log(tail), expansion)


def compute_radius(tail: float, df: Any, residual_df: Any) -> Floats:
    """Invert `compute_log_tail`, for the probability `tail`."""
    if np.isinf(residual_df).all():
        return np.sqrt(special.chdtri(df, tail))
    return np.sqrt(residual_df * (1 / special.betaincinv(residual_df / 2, df / 2, tail) - 1))


@np.errstate(all="ignore")
def find_excluded_intervals(
    margin: Floats, slope: Floats, curvature: Floats
) -> tuple[Ints, Floats, Floats]:
    """Return each interval of t where a quadratic with a positive `margin` is negative: the index
    of the quadratic, the endpoint nearer to 0, and the other endpoint."""
    discriminant = slope**2 - curvature * margin
    index = np.flatnonzero((discriminant > 0) & (margin > 0))
    slope, curvature = slope[index], curvature[index]
    pivot = -slope - np.copysign(np.sqrt(discriminant[index]), slope)
    near, other, is_concave = margin[index] / pivot, pivot / curvature, curvature < 0
    far = np.where(curvature > 0, other, near * np.inf)
    # A concave quadratic is negative on both sides.
    other = other[is_concave]
    index = np.concat([index, index[is_concave]])
    return index, np.concat([near, other]), np.concat([far, other * np.inf])


def find_allowed_intervals(near: Floats, far: Floats) -> Floats:
    """Return the (start, end) rows of the t >= 0 that are outside all the excluded intervals."""
    is_positive = near > 0
    near, far = near[is_positive], far[is_positive]
    order = near.argsort()
    pieces = np.empty((len(near) + 1, 2))
    pieces[0, 0], pieces[1:, 0] = 0, np.maximum.accumulate(far[order])
    pieces[:-1, 1], pieces[-1, 1] = near[order], np.inf
    return pieces[pieces[:, 0] < pieces[:, 1]]


@dataclass(frozen=True)
class TruncatedEstimates:
    """The distributions of several estimates, given the t at which the selection is unchanged.

    Piece i of those t is from ``bounds[0, i]`` to ``bounds[1, i]``, for the estimate ``rows[i]``.
    Each estimate has a group of pieces below 0 and then one above; `starts` indexes the groups. It
    has a t distribution on `residual_df`, and its K is for `region_df` dimensions.
    """

    bounds: Floats
    rows: Ints
    starts: Ints
    region_df: Ints
    residual_df: Floats

    @classmethod
    def from_intervals(
        cls, excluded: Sequence[tuple[Floats, Floats]], region_df: Ints, residual_df: Floats
    ) -> Self:
        """Create it from the endpoints of each estimate's `find_excluded_intervals`."""
        groups = []
        for near, far in excluded:
            groups += [
                -find_allowed_intervals(-near, -far)[:, ::-1],
                find_allowed_intervals(near, far),
            ]
        counts = np.array([len(group) for group in groups])
        rows = np.repeat(np.arange(len(groups)) // 2, counts)
        return cls(np.concat(groups).T, rows, counts.cumsum() - counts, region_df, residual_df)

    def _sum_log_odds(self, log_tails: Floats) -> Floats:
        """Return the log odds of t > 0, from the log tail probabilities at each piece's ends."""
        log_mass = log_tails[0] + np.log(-np.expm1(np.minimum(log_tails[1] - log_tails[0], 0)))
        sums = np.logaddexp.reduceat(log_mass, self.starts, axis=-1)
        return sums[..., 1::2] - sums[..., ::2]

    def _compute_log_odds(self, mean: Floats, radius: Floats) -> Floats:
        """Return the log odds of t > 0 within `radius` of each row of `mean`."""
        outer_tails = compute_log_tail(radius, 1, self.residual_df)[self.rows]
        radius, mean = radius[self.rows], mean[:, self.rows]
        ends = np.minimum(np.maximum(self.bounds[:, None] - mean, -radius), radius)
        # Reflect each piece into the upper tail, where its probability is accurate.
        ends = np.where(ends[0] + ends[1] < 0, -ends[::-1], ends)
        log_tails, inner = outer_tails + np.zeros_like(ends), np.nonzero(np.abs(ends) < radius)
        inner_df = self.residual_df[self.rows[inner[-1]]]
        log_tails[inner] = compute_log_tail(np.abs(ends[inner]), 1, inner_df)
        log_tails -= np.log(2)
        return self._sum_log_odds(np.where(ends < 0, np.log1p(-np.exp(log_tails)), log_tails))

    @np.errstate(all="ignore")
    def compute_limits(self, level: float) -> Floats:
        """Return the lower and the upper limits, in standard errors from the estimates."""
        simultaneous = (1 - level) * _SIMULTANEOUS_FRACTION
        radius = compute_radius(simultaneous, self.region_df, self.residual_df)
        tail = (1 - level - simultaneous) / (1 - simultaneous) / 2
        target, high = special.logit(tail) * np.array([[1], [-1]]), np.array([radius, radius])

        def is_below(mean: Floats) -> Bools:
            return self._compute_log_odds(mean, radius) < target

        return _bisect_boundary(is_below, -high, high, _LIMIT_ITERATIONS)

    @np.errstate(all="ignore")
    def compute_p_values(self, statistic: Floats) -> Floats:
        """Return the smallest 1 - level at which the intervals exclude a mean of 0.

        `statistic` is each estimate divided by its standard error.
        """

        def compute_log_p(radius: Floats) -> Floats:
            log_odds = self._compute_log_odds(-statistic[None], radius)[0]
            return np.log(2) + special.log_expit(-np.abs(log_odds))

        return self._solve_p_values(compute_log_p, np.abs(statistic))

    @np.errstate(all="ignore")
    def compute_joint_p_values(self, norm: Floats, df: Ints) -> Floats:
        """Test that `df` coefficients are 0. `norm` is the root of their Wald statistic, and t is
        added to it. Given their direction, it has a truncated chi distribution."""
        bounds, rows = np.maximum(self.bounds + norm[self.rows], 0), self.rows

        def compute_log_p(radius: Floats) -> Floats:
            ends = np.minimum(bounds, radius[rows])
            log_tails = compute_log_tail(ends, df[rows], self.residual_df[rows])
            return special.log_expit(self._sum_log_odds(log_tails))

        return self._solve_p_values(compute_log_p, norm)

    def _solve_p_values(self, compute_log_p: Callable[[Floats], Floats], norm: Floats) -> Floats:
        """Find the largest K that rejects, and return its error rate. `compute_log_p` maps K to
        the conditional p-values."""
        fraction, degrees = _SIMULTANEOUS_FRACTION, (self.region_df, self.residual_df)

        def is_rejected(log_radius: Floats) -> Bools:
            log_tail = compute_log_tail(radius := np.exp(log_radius), *degrees)
            log_level = log_tail + np.log(1 / fraction - 1) - np.log1p(-np.exp(log_tail))
            return compute_log_p(radius) <= log_level

        low = np.log(np.maximum(norm, compute_radius(fraction, *degrees)))
        solution = _bisect_boundary(is_rejected, low, low + _LOG_RADIUS_RANGE, _P_VALUE_ITERATIONS)
        log_tail = compute_log_tail(np.exp(solution), *degrees)
        return np.minimum(np.exp(log_tail - np.log(fraction)), 1)


def _bisect_boundary(
    is_below: Callable[[Floats], Bools], low: Floats, high: Floats, iterations: int
) -> Floats:
    step = high - low
    for _ in range(iterations):
        step = step / 2
        low = low + step * is_below(low + step)
    return low + step / 2
