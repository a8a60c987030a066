"""The result of a test of a model's assumption, and the reference distributions of such tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cmcformula.inference.pooling import pool_chi_squared, pool_scalars

_MIN_SKEWNESS = 1e-3


class AssumptionTest(NamedTuple):
    """`statistic` is chi-squared on `df` or, if `df` is NaN, a normal deviate with `tail_count`
    tails. `estimate` is a ratio that is 1 under the assumption, or NaN. `advice` describes a
    failure and its remedy, or else why `p_value` is NaN."""

    name: str
    statistic: float
    df: float
    p_value: float
    advice: str
    estimate: float = np.nan
    tail_count: int = 1


def build_normal_test(
    name: str, deviate: float, advice: str, estimate: float, tail_count: int
) -> AssumptionTest:
    p_value = tail_count * special.ndtr(-abs(deviate) if tail_count == 2 else -deviate)
    return AssumptionTest(name, deviate, np.nan, float(p_value), advice, estimate, tail_count)


def compute_normal_deviate(total: float, variance: float, third_cumulant: float) -> float:
    """Convert a sum of mean 0 to a normal deviate, by the gamma distribution with its cumulants.

    The gamma's lower tail is too short, so a negative sum gets at most its standardised value.
    """
    if not variance > 0:
        return 0.0
    standardised = total / np.sqrt(variance)
    shape = 4 / max(third_cumulant / variance**1.5, _MIN_SKEWNESS) ** 2
    quantile = max(shape + standardised * np.sqrt(shape), 0)
    if standardised < 0:
        return float(max(special.ndtri(special.gammainc(shape, quantile)), standardised))
    if tail := special.gammaincc(shape, quantile):
        return float(-special.ndtri(tail))
    # The tail underflows, so use the signed root of the gamma's deviance.
    return float(np.sqrt(2 * (quantile - shape - shape * np.log(quantile / shape))))


@np.errstate(divide="ignore")
def pool_assumption_tests(tests: Sequence[AssumptionTest]) -> AssumptionTest:
    """Pool one test over imputations: normal deviates by Rubin's rules, and others by D2."""
    typical = sorted(tests, key=lambda test: test.statistic)[len(tests) // 2]
    if np.isnan(typical.df):
        deviates = np.array([test.statistic for test in tests])
        mean, error = pool_scalars(deviates, np.ones(len(tests)))
        estimate = float(np.mean([test.estimate for test in tests]))
        deviate = float(mean / error)
        return build_normal_test(
            typical.name, deviate, typical.advice, estimate, typical.tail_count
        )
    statistics = np.array([test.statistic for test in tests])
    statistic, p_value = pool_chi_squared(statistics, np.array(typical.df))
    return typical._replace(statistic=float(statistic), p_value=float(p_value))
