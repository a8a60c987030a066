"""Robust errors of a likelihood whose rows have a `RobustSpec`: covariance, tests and counts."""

from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from cmcformula.inference.covariance import Sandwich, compute_sandwich_covariance, count_clusters
from cmcformula.inference.wald import ColumnOrdering, compute_wald_statistic
from cmcformula.likelihoods.estimate import Estimate, compute_covariance_root
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.rows import Codes
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


@runtime_checkable
class SupportsScores(Protocol):
    """The optional method that gives a `Likelihood` robust errors."""

    def compute_scores(self, x: Floats, estimate: Any) -> Floats:
        """Return each row's weighted contribution to the gradient of the log-likelihood, with a
        column for each estimable coefficient. `covariance` must be the inverse information."""


class SandwichEstimator:
    """The sandwich covariance of any fit of `likelihood`, for which ``obs.robust`` is set."""

    def __init__(self, likelihood: Likelihood) -> None:
        obs, family = likelihood.obs, getattr(likelihood, "family", None)
        self.likelihood, self.is_survey = likelihood, obs.robust.is_survey
        self._family = family if isinstance(family, Family) else None
        # The number of clusters with positive weight in each dimension; G is their minimum.
        self.cluster_counts = [count_clusters(codes, obs.weights) for codes in obs.cluster_codes]
        # A stratified survey has units less strata degrees of freedom, which is its G - 1.
        strata = obs.survey_strata
        self.stratum_count = count_clusters(strata.codes, obs.weights) if strata else 1
        self.n_clusters = min(self.cluster_counts) - self.stratum_count + 1
        group_unit = "sampling unit" if self.is_survey else "cluster"
        self.unit = "observation" if obs.groups is None else group_unit

    def format_cluster_counts(self) -> str:
        """Return text such as "10 and 500 crossed clusters" or "31 sampling units in 15 strata"."""
        counts = " and ".join(f"{count:,}" for count in self.cluster_counts)
        strata = f" in {self.stratum_count:,} strata" * (self.stratum_count > 1)
        return f"{counts} {'crossed ' * (len(self.cluster_counts) > 1)}{self.unit}s{strata}"

    def format_effective_count(self) -> str:
        """Return G with its unit, such as "40 clusters"."""
        if self.stratum_count == 1:
            return f"{self.n_clusters:,} {self.unit}s"
        return f"{self.n_clusters:,} ({self.unit}s less strata, plus 1)"

    def compute_test_df(self, rank: int) -> float | None:
        """Return the degrees of freedom of t tests, or None if the class uses z tests.

        `rank` counts columns, however many coefficients each has.
        """
        if self.is_survey and (self._family or getattr(self.likelihood, "has_survey_df", False)):
            return self.n_clusters - rank if self.n_clusters > rank else np.nan
        if not (self._family and self._family.has_t_tests):
            return None
        return min(self.n_clusters - 1, self.likelihood.obs.n - rank) or np.nan

    def compute_correction(self, rank: int, codes: Codes) -> float:
        """Return the small-sample factor for the cluster `codes` of rows that are not a survey."""
        obs = self.likelihood.obs
        count = count_clusters(codes, obs.weights)
        if self._family and self._family.is_least_squares:
            return count / (count - 1) * (obs.n - 1) / (obs.n - rank or np.nan)
        return count / (count - 1)

    def _scale_totals(self, rank: int, totals: Floats, codes: Codes) -> Floats:
        if strata := self.likelihood.obs.robust.strata:
            return strata.compute_deviations(totals, codes)
        return totals * np.sqrt(self.compute_correction(rank, codes))

    def compute_sandwich(self, x: Floats, estimate: Estimate) -> Sandwich:
        """Return the covariance of the estimable coefficients. A GLM's dispersion cancels."""
        likelihood = self.likelihood
        assert isinstance(likelihood, SupportsScores)
        scores = likelihood.compute_scores(x, estimate)
        if isinstance(estimate, GlmEstimate):
            bread = estimate.root
        else:
            bread = compute_covariance_root(likelihood.covariance(x, estimate))
        return self.build_sandwich(scores, bread, estimate.rank)

    def build_sandwich(self, scores: Floats, bread: Floats, rank: int) -> Sandwich:
        """Return the covariance for the row `scores` and the root `bread` of the ordinary one."""
        scale_totals = partial(self._scale_totals, rank)
        return compute_sandwich_covariance(
            scores, bread, self.likelihood.obs.cluster_codes, scale_totals
        )

    def test_nested_models(
        self, smaller: Floats, larger: Floats, solver: Solver
    ) -> tuple[int, float]:
        """Return the df and Wald statistic of the coefficients that `larger` adds to `smaller`.

        The statistic is NaN if those coefficients are infinite or their covariance is singular.
        """
        both = np.hstack([smaller, larger])
        factor = solver.factor(both, False)[:, :-1]
        ordering = ColumnOrdering.from_factor(factor, range(smaller.shape[1]))
        if not (count := ordering.n_tested):
            return 0, np.nan
        estimate = solver.fit(x := both[:, ordering.basis])
        if not has_finite_tail(self.likelihood, estimate, x.shape[1], count):
            return len(find_tested_coefficients(self.likelihood, x.shape[1], False, count)), np.nan
        sandwich = self.compute_sandwich(x, estimate)
        coef, sandwich = take_tested(self.likelihood, ordering, estimate.coef, sandwich)
        return len(coef), compute_wald_statistic(coef, sandwich)


def find_tested_coefficients(
    likelihood: Likelihood, width: int, intercept: bool, n_tested: int
) -> Codes:
    """Return the coefficient indices of the last `n_tested` of `width` columns, by column."""
    layout = likelihood.coefficients([""] * width, intercept)
    columns = np.array([-1 if each.column is None else each.column for each in layout], np.intp)
    order = np.argsort(columns, kind="stable")
    return order[columns[order] >= width - n_tested]


def take_tested(
    likelihood: Likelihood, ordering: ColumnOrdering, coef: Any, sandwich: Sandwich
) -> tuple[Any, Sandwich]:
    """Restrict an estimate of ``ordering.basis`` to the tested coefficients, in order of column."""
    width = len(ordering.basis)
    tested = find_tested_coefficients(likelihood, width, False, ordering.n_tested)
    # Index from the end, because a leading intercept may have no coefficient or no variance.
    tested -= len(likelihood.coefficients([""] * width, False))
    return coef[tested], sandwich._replace(bread=sandwich.bread[tested])


@np.errstate(all="ignore")
def compute_eta_scores(obs: Observations, estimate: GlmEstimate) -> Floats:
    """Return the derivative of each row's log-likelihood with respect to eta, at dispersion 1."""
    residuals = estimate.family.compute_working_values(obs, estimate.eta, estimate.mu)[0]
    return np.where(obs.weights > 0, residuals * estimate.working_weights, 0.0)


def has_finite_tail(likelihood: Likelihood, estimate: Estimate, width: int, count: int) -> bool:
    """Return whether the last `count` of `width` columns are known to have finite coefficients."""
    if separation := getattr(estimate, "separation", None):
        return not separation.columns[len(separation.columns) - count :].any()
    if np.any(is_infinite := getattr(estimate, "infinite", ())):
        return not np.any(is_infinite[find_tested_coefficients(likelihood, width, False, count)])
    return not (estimate.unbounded and count)
