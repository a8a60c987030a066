"""Rubin's rules, which combine the estimates from m imputed data sets.

U is the mean of the m covariances, B the sample covariance of the m estimates, and
T = U + (1 + 1/m) B the total covariance of their mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cmcformula.inference.covariance import Sandwich
from cmcformula.numerics.linalg import Floats, Ints, compress_root, compute_r_factor, solve_upper

# mice's lower bound on the fraction of the total variance that is between imputations.
_MIN_BETWEEN_FRACTION = 1e-4


class PooledTest(NamedTuple):
    """An F test on `df` and `denominator_df` degrees of freedom."""

    statistic: float
    df: int
    denominator_df: float
    p_value: float


class RubinPool(NamedTuple):
    """The mean `coef` of the estimates, and roots L (L L' is the matrix) of U and of T - U.

    `between_root` has one column for each imputation, proportional to its deviation from `coef`.
    """

    coef: Floats
    within_root: Floats
    between_root: Floats

    @classmethod
    def from_estimates(cls, coefs: Sequence[Floats], roots: Sequence[Floats]) -> RubinPool:
        """Pool the estimates `coefs`, given a root of the covariance of each."""
        count, mean = len(coefs), np.mean(coefs, axis=0)
        between = (np.array(coefs) - mean).T * np.sqrt((1 + 1 / count) / (count - 1))
        return cls(mean, compress_root(np.hstack(roots)) / np.sqrt(count), between)

    @property
    def imputation_count(self) -> int:
        return self.between_root.shape[1]

    def compute_total_root(self) -> Floats:
        return compress_root(np.hstack([self.within_root, self.between_root]))

    def apply_contrasts(self, contrasts: Floats) -> RubinPool:
        """Return the pool of the linear combinations in the rows of `contrasts`."""
        used = contrasts.any(axis=0)  # an unused coefficient may have an infinite variance
        return RubinPool(*(contrasts[:, used] @ values[used] for values in self))

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_df_and_fmi(self, complete_df: float) -> tuple[Floats, Floats]:
        """Compute each coefficient's Barnard-Rubin df and fraction of missing information."""
        within, between = (np.vecdot(root, root) for root in self[1:])
        fraction = between / (within + between)
        df = compute_barnard_rubin_df(fraction, self.imputation_count, complete_df)
        return df, fraction + (1 - fraction) * 2 / (df + 3)

    def test_coefficients(self, complete_df: float) -> PooledTest:
        """Test that all the coefficients are 0, by Li, Raghunathan and Rubin's (1991) D1.

        D1 replaces T by (1 + r) U, for the mean relative increase in variance r, so it needs no
        estimate of the whole of B. The statistic is NaN if U is singular.
        """
        df = len(self.coef)
        if not df or (whitened := self._whiten_by_within()) is None:
            return PooledTest(np.nan, df, np.nan, np.nan)
        increase = float(np.sum(whitened[1] ** 2)) / df
        statistic = float(whitened[0] @ whitened[0]) / df / (1 + increase)
        denominator = _compute_test_df(increase, df, self.imputation_count, complete_df)
        p_value = float(special.fdtrc(df, denominator, statistic))
        return PooledTest(statistic, df, denominator, p_value)

    def estimate_wald_inflation(self) -> float:
        """Estimate E[W] / k for the Wald statistic W under T of these k coefficients, if all are 0.

        B has rank at most m - 1, so T is too small in the null space of B. E[W] is
        tr(T^-1 (U + (1 + 1/m) E[B])). One imputation's deviation from the others is independent of
        their T, so leaving each out in turn estimates tr(T^-1 E[B]) under any pattern of missing
        information.
        """
        if not len(self.coef) or (whitened := self._whiten_by_within()) is None:
            return 1.0
        # U is now the identity. The rotation leaves at most m dimensions in which B is not 0.
        count, between = self.imputation_count, compute_r_factor([whitened[1]])
        identity, total = np.eye(len(between)), between @ between.T
        trace = np.trace(np.linalg.inv(identity + total)) + len(self.coef) - len(between)
        for deviation in between.T:
            others = total - np.outer(deviation, deviation) * count / (count - 1)
            others *= (count - 1) / (count - 2) if count > 2 else 0
            trace += deviation @ np.linalg.solve(identity + others, deviation)
        return float(trace) / len(self.coef)

    def _whiten_by_within(self) -> tuple[Floats, Floats] | None:
        """Return `coef` and `between_root` in coordinates where U = I; None if U is singular."""
        factor, scales = compress_root(self.within_root).T, np.hypot.reduce(self.within_root, 1)
        if len(factor) < len(self.coef) or not (np.abs(factor.diagonal()) > 1e-8 * scales).all():
            return None
        whitened = solve_upper(factor, np.c_[self.coef, self.between_root], transposed=True)
        return whitened[:, 0], whitened[:, 1:]


def compute_barnard_rubin_df(fraction: Floats, count: int, complete_df: float) -> Floats:
    """Compute Barnard and Rubin's (1999) df, where `fraction` of T is between imputations."""
    fraction = np.maximum(fraction, _MIN_BETWEEN_FRACTION)
    observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - fraction)
    return 1 / (fraction**2 / (count - 1) + 1 / observed_df)


def _compute_test_df(increase: float, df: int, count: int, complete_df: float) -> float:
    """Compute Reiter's (2007) denominator df of D1 or, outside its domain, Li, Raghunathan and
    Rubin's small-sample df with Barnard and Rubin's bound by the observed data."""
    between_df, adjusted_df = df * (count - 1), (complete_df + 1) / (complete_df + 3) * complete_df
    a = increase * between_df / max(between_df - 2, 1)
    c1, c2 = adjusted_df - 2 * (1 + a), adjusted_df - 4 * (1 + a)
    if between_df > 4 and c2 > 0:
        terms = c1 / (1 + a) ** 2 + (8 * c1 / c2 + 4) / (1 + a) + 4 / c1 + 16 * c1 / c2**2 + 8 / c2
        return 4 + c2 / (1 + a**2 * terms / (between_df - 4))
    fraction = increase / (1 + increase)
    return 1 / (2 * fraction**2 / (between_df * (1 + 1 / df)) + (1 + increase) / adjusted_df)


def pool_scalars(estimates: Floats, std_errors: Floats) -> tuple[Floats, Floats]:
    """Pool separate quantities along axis 0; return their means and total standard errors."""
    between = (1 + 1 / len(estimates)) * np.var(estimates, axis=0, ddof=1)
    return np.mean(estimates, axis=0), np.sqrt(np.mean(np.square(std_errors), axis=0) + between)


@np.errstate(divide="ignore")
def pool_chi_squared(statistics: Floats, df: Floats) -> tuple[Floats, Floats]:
    """Pool chi-squared `statistics` along axis 0, by Li, Meng, Raghunathan and Rubin's (1991) D2.

    Return `df` times its F statistic, and the p-value.
    """
    count = len(statistics)
    increase = (1 + 1 / count) * np.var(np.sqrt(statistics), axis=0, ddof=1)
    excess = statistics.mean(axis=0) / df - (count + 1) / (count - 1) * increase
    ratio = np.maximum(excess, 0) / (1 + increase)
    denominator = np.minimum(df ** (-3 / count) * (count - 1) * (1 + 1 / increase) ** 2, 1e10)
    return df * ratio, special.fdtrc(df, denominator, ratio)


def pool_sandwiches(
    coefs: Sequence[Floats], sandwiches: Sequence[Sandwich], tested: Ints
) -> Sandwich:
    """Return T as a `Sandwich` whose bread is a root of the mean of the ordinary covariances.

    The block of the `tested` coefficients is accurate even if the others are infinite.
    """
    pool = RubinPool.from_estimates(coefs, [sandwich.bread for sandwich in sandwiches])
    # With a lower triangular bread, the leading rows of a solution depend on no other row.
    order = np.r_[tested, np.setdiff1d(np.arange(len(pool.coef)), tested)].astype(int)
    lower = np.nan_to_num(compress_root(pool.within_root[order]))
    lower[np.diag_indices_from(lower)] = np.where(lower.diagonal(), lower.diagonal(), 1)

    def whiten(root: Floats) -> Floats:
        return solve_upper(lower.T, np.nan_to_num(root[order], posinf=0, neginf=0), transposed=True)

    between = whiten(pool.between_root).T
    maps = [whiten(sandwich.bread).T / np.sqrt(pool.imputation_count) for sandwich in sandwiches]

    def pool_meats(meats: Sequence[Floats]) -> Floats:
        return compute_r_factor([np.vstack([*map(np.matmul, meats, maps, strict=True), between])])

    bread, meat = lower[np.argsort(order)], pool_meats([sandwich.meat for sandwich in sandwiches])
    if sandwiches[0].multiway_meat is None:
        return Sandwich(bread, meat)
    within = sum(a.T @ s.multiway_meat @ a for a, s in zip(maps, sandwiches, strict=True))
    by_dimension = zip(*(sandwich.dimension_meats for sandwich in sandwiches), strict=True)
    return Sandwich(bread, meat, within + between.T @ between, list(map(pool_meats, by_dimension)))
