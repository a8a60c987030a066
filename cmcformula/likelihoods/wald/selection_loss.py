"""Selection by Wald statistics, from the full model's estimate and covariance."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.inference.covariance import Sandwich
from cmcformula.inference.wald import ColumnOrdering, GroupedWaldStatistic
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.interfaces.scale import LossScale, ReferenceDistribution
from cmcformula.likelihoods.interfaces.selection_loss import LossTraits, SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.sandwich import SandwichEstimator, has_finite_tail, take_tested
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording
from cmcformula.search import LeastSquaresObjective, NestedObjective, Objective

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


def choose_selection_loss(
    likelihood: Likelihood, design: Design | None = None, keep: Sequence[str] = ()
) -> SelectionLoss:
    """Return the robust Wald loss if ``likelihood.obs.robust`` is set, or else the class's loss."""
    assert not (design and design.imputations), "use fitting.build_selection_loss"
    loss = likelihood.make_selection_loss(design, keep)
    return SandwichLoss(loss.likelihood, loss.solver) if likelihood.obs.robust else loss


def validate_full_estimate(
    likelihood: Any, x: Floats, estimate: Any, n_tested: int, subject: str
) -> None:
    """Raise CmcError unless the last `n_tested` columns of `x` have valid Wald tests."""
    if not has_finite_tail(likelihood, estimate, x.shape[1], n_tested):
        cause = "has infinite coefficients (separation); merge sparse levels or drop the terms"
    elif not estimate.converged or getattr(estimate, "on_boundary", False):
        cause = "has no interior maximum that could be found; try another link"
    elif isinstance(estimate, GlmEstimate) and not (
        estimate.deviance > likelihood.family.compute_rounding_level(likelihood.obs)
    ):
        cause = "fits perfectly; check whether a predictor was computed from the response"
    else:
        return
    raise CmcError(f"{subject} uses the full model's Wald tests, but it {cause}")


@dataclass(frozen=True)
class WaldLoss(SelectionLoss, ABC):
    """The Wald statistic of the coefficients that a model drops from the full model.

    A subclass supplies only `estimate_full_model`: the search fits no submodel.
    """

    _kept_columns: tuple[int, ...] = ()
    _region_df: int = 0
    _singular_remedy = "Drop a term, or name it in keep="

    @abstractmethod
    def estimate_full_model(
        self, fitter: SubmodelFitter, columns: Sequence[int], n_tested: int
    ) -> tuple[Floats, Sandwich]:
        """Return the full model's coefficients and their covariance, as `Likelihood.coefficients`
        orders those of any intercept and `columns`. The columns are a basis of ``fitter.x``, whose
        last `n_tested` can be dropped.
        """

    @property
    def traits(self) -> LossTraits:
        return LossTraits(is_wald=True, requires_kept_terms=True)

    def bind_constraints(self, kept_columns: Sequence[int], region_df: int) -> Self:
        return replace(self, _kept_columns=tuple(kept_columns), _region_df=region_df)

    def _estimate_ordered(self, fitter: SubmodelFitter) -> tuple[ColumnOrdering, Floats, Sandwich]:
        """Return the `ColumnOrdering` (kept columns first), full estimate and its `Sandwich`."""
        kept, start = fitter.get_column_indices(self._kept_columns), int(fitter.intercept)
        ordering = ColumnOrdering.from_factor(fitter.factor[:, :-1], kept)
        columns = [index - start for index in ordering.basis[start:]]
        return ordering, *self.estimate_full_model(fitter, columns, ordering.n_tested)

    def uses_one_way_sum(self, fitter: SubmodelFitter) -> bool:
        """Return whether the sum of the one-way covariances replaces the multi-way covariance."""
        if self.likelihood.obs.crossed_clusters is None:
            return False
        coef, covariance = take_tested(self.likelihood, *self._estimate_ordered(fitter))
        return covariance.uses_one_way_sum(len(coef))

    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        ordering, coef, covariance = self._estimate_ordered(fitter)
        coef, covariance = take_tested(self.likelihood, ordering, coef, covariance)
        if (whitener := covariance.compute_whitener(len(coef))) is None:
            raise CmcError(
                "the robust covariance of the coefficients under selection is singular, so they "
                f"have no Wald statistics. {self._singular_remedy}"
            )
        if len(coef) > ordering.n_tested:
            statistic = GroupedWaldStatistic(ordering, whitener[0], coef, fitter.intercept)
            return NestedObjective(
                fitter.factor, fitter.intercept, self.likelihood.obs.n, statistic
            )
        factor = ordering.build_least_squares_factor(*whitener, coef)
        return LeastSquaresObjective(factor, fitter.intercept, self.likelihood.obs.n)

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        return WaldScale(0.0)

    def check_region(self, region: str) -> None:
        """Accept every `region`, since all three coincide."""


class WaldScale(LossScale):
    """The scale of a Wald statistic, which has no log-likelihood or deviance."""

    def compute_loglik(self, loss: Floats) -> None:
        return None

    def compute_deviance(self, loss: Floats) -> None:
        return None


class _HotellingScale(WaldScale):
    """Criteria compare W (G - df) / (G - 1) for G clusters, which is df times an F statistic."""

    def __init__(self, n_clusters: int, df: int, count_text: str) -> None:
        super().__init__(0.0)
        self._n_clusters, self._df, self._count_text = n_clusters, df, count_text
        self.residual_df = n_clusters - df

    @property
    def dispersion(self) -> float:
        return (self._n_clusters - 1) / (self._n_clusters - self._df)

    @property
    def notes(self) -> list[str]:
        return [
            "Wald stands in for the likelihood ratio. It is the robust Wald statistic of the "
            "dropped coefficients in the full model, times (G - df) / (G - 1) for G = "
            f"{self._count_text} and df = {self._df}. The penalized criteria add "
            "their penalties to it, with n = G."
        ]

    def make_reference(self, df: int) -> ReferenceDistribution:
        return ReferenceDistribution(df, self.residual_df)


class _SandwichSubmodelFitter(SubmodelFitter):
    def compute_covariance_root(self, columns: Sequence[int], estimate: Any) -> Floats:
        estimator = SandwichEstimator(self.likelihood)
        return estimator.compute_sandwich(self.build_matrix(columns), estimate).root

    def compute_fold_sort_key(self) -> Floats | None:
        return getattr(self.get_full_estimate(), "eta", None)


class SandwichLoss(WaldLoss):
    """The Wald loss with the sandwich covariance that ``likelihood.obs.robust`` specifies."""

    fitter_class = _SandwichSubmodelFitter

    @cached_property
    def _estimator(self) -> SandwichEstimator:
        return SandwichEstimator(self.likelihood)

    @property
    def _singular_remedy(self) -> str:  # type: ignore[override]
        return (
            f"Some contrast depends on one {self._estimator.unit}, as when several levels each "
            "occur in only one: merge those levels, or keep= or drop the term"
        )

    @property
    def penalty_nobs(self) -> int:
        return self._estimator.n_clusters

    @property
    def wording(self) -> Wording:
        wording, counts = self.likelihood.wording, self._estimator.format_cluster_counts()
        if self._estimator.is_survey:
            errors = f"Rows had survey weights, and errors were design-based, with {counts}."
        elif self.likelihood.obs.groups is None:
            errors = "Errors were robust to heteroscedasticity (the sandwich estimator)."
        else:
            errors = f"Errors were cluster-robust (the sandwich estimator), with {counts}."
        selection = (
            "Models were compared by the robust Wald statistic of the coefficients that they drop "
            f"from the full model, times (G - df) / (G - 1) for G = {self.penalty_nobs:,}, which "
            "was also the sample size in penalties."
        )
        return replace(
            wording,
            best="the least robust Wald statistic",
            best_models="Models of least robust Wald statistic",
            statistic="scaled robust Wald statistic",
            statistic_heading="Wald",
            statistic_axis="Robust Wald statistic of the dropped terms",
            sentences=(*wording.sentences, errors, selection),
        )

    def estimate_full_model(
        self, fitter: SubmodelFitter, columns: Sequence[int], n_tested: int
    ) -> tuple[Floats, Sandwich]:
        if self.penalty_nobs <= self._region_df:
            raise CmcError(
                f"robust selection needs more {self._estimator.unit}s than its {self._region_df} "
                f"degrees of freedom, and there are {self._estimator.format_effective_count()}. "
                "Use a smaller formula, keep= some terms"
                + ", or use a random effect such as (1 | g) in place of cluster="
                * (self.likelihood.obs.groups is not None and not self._estimator.is_survey)
            )
        estimate = self.solver.fit(x := fitter.build_matrix(columns))
        validate_full_estimate(self.likelihood, x, estimate, n_tested, "robust selection")
        return estimate.coef, self._estimator.compute_sandwich(x, estimate)

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        count_text = self._estimator.format_effective_count()
        return _HotellingScale(self.penalty_nobs, self._region_df, count_text)
