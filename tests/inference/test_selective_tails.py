"""Tail probabilities and truncated distributions far from the mean."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from cmcformula.inference.selective import (
    TruncatedEstimates,
    compute_log_tail,
    find_excluded_intervals,
)


def build_estimates(near, far, region_df=1, residual_df=np.inf):
    excluded = [(np.array(near, dtype=float), np.array(far, dtype=float))]
    return TruncatedEstimates.from_intervals(
        excluded, np.array([region_df]), np.array([residual_df])
    )


@pytest.mark.parametrize("df", [1, 3, 232])
@pytest.mark.parametrize("residual_df", [np.inf, 5000.0])
@pytest.mark.parametrize("radius", [30.0, 60.0, 300.0])
def test_log_tail_equals_integrated_density(df, residual_df, radius):
    frozen = stats.chi2(df) if residual_df == np.inf else stats.f(df, residual_df, scale=df)
    origin = frozen.logpdf(radius**2)
    area = integrate.quad(lambda x: np.exp(frozen.logpdf(radius**2 + x) - origin), 0, 2000)[0]
    with np.errstate(all="ignore"):
        actual = compute_log_tail(np.array([radius]), df, residual_df)
    assert_allclose(actual, origin + np.log(area), atol=1e-3)


@pytest.mark.parametrize("statistic", [0.3, -2.0, 9.0, 37.0])
def test_without_selection_results_are_ordinary(statistic):
    estimates = build_estimates([], [])
    expected = 2 * special.ndtr(-abs(statistic))
    assert_allclose(estimates.compute_p_values(np.array([statistic])), expected, rtol=1e-5)
    assert_allclose(estimates.compute_limits(0.9).ravel(), stats.norm.interval(0.9), atol=1e-6)


def test_truncation_far_from_zero_leaves_simultaneous_p_value():
    # Only values above 36.99 standard errors are selected, and 37 is observed.
    actual = build_estimates([-0.01], [-np.inf], 5).compute_p_values(np.array([37.0]))
    assert_allclose(actual, 10 * stats.chi2.sf(37**2, 5), rtol=1e-5)
    assert 0 < actual < 1e-290


def test_excluded_intervals_of_convex_linear_and_concave_quadratics():
    margin, slope, curvature = np.array([[3, -2, 1], [4, 1, 0], [3, 1, -1], [1, 0, 1.0]]).T
    actual = np.column_stack(find_excluded_intervals(margin, slope, curvature))
    assert_allclose(actual, [[0, 1, 3], [1, -2, -np.inf], [2, -1, -np.inf], [2, 3, np.inf]])
