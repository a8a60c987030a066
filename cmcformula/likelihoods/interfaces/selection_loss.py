"""The interface between a model class and selection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording
from cmcformula.search import NestedObjective, Objective

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


class LossTraits(NamedTuple):
    """The properties of a `SelectionLoss` that criteria and tables depend on."""

    #: Whether a model's excess loss, divided by the dispersion, is its Wald distance.
    is_wald: bool = False
    #: Whether the loss is the weighted residual sum of squares, as R-squared and Cp require.
    is_rss: bool = False
    #: Whether `SelectionLoss.compute_variance_ratio` is 1 for every fit.
    has_constant_variance: bool = False
    #: Whether the loss is defined only for models that have all the terms of keep=.
    requires_kept_terms: bool = False


@dataclass(frozen=True)
class SelectionLoss[L: Likelihood = Any]:
    """The loss that a selection minimises on the rows of `likelihood`; by default, -2 loglik.

    Return a subclass from `Likelihood.make_selection_loss` to change the loss, to bound it more
    tightly than nesting does, or to refit submodels faster.
    """

    #: The class that fits the submodels of one design.
    fitter_class: ClassVar[type[SubmodelFitter]] = SubmodelFitter

    #: The bound `Likelihood`.
    likelihood: L
    #: How columns are represented and fitted; by default, `likelihood` receives all of them.
    solver: Solver = field(default=None)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "solver", self.solver or Solver(self.likelihood))

    @property
    def traits(self) -> LossTraits:
        """The properties of the loss that criteria and tables depend on."""
        return LossTraits()

    @property
    def wording(self) -> Wording:
        """The text that describes the selection in summaries."""
        return self.likelihood.wording

    @property
    def penalty_nobs(self) -> float:
        """The sample size in the penalties of criteria."""
        return self.likelihood.nobs

    def take_rows(self, indices: NDArray[Any], weights: Floats | None = None) -> Self:
        """Return the loss on the rows at `indices`, which may repeat, with any new `weights`."""
        likelihood = take_rows(self.likelihood, indices, weights)
        solver = replace(self.solver, likelihood=likelihood)
        return replace(self, likelihood=likelihood, solver=solver)

    def bind_constraints(self, kept_columns: Sequence[int], region_df: int) -> Self:
        """Return the loss for a selection in which every model has `kept_columns`, and CMC has
        `region_df` degrees of freedom. `build_objective` and `build_scale` are called on it."""
        return self

    def count_parameters(self, size: Any, intercept: bool) -> Any:
        """Return the parameter count of AIC for a model `size`, or for an array of sizes."""
        base, with_column = (self._count_coefficients(k, intercept) for k in (0, 1))
        return base + (with_column - base) * size + self.likelihood.extra_parameters

    def count_region_df(self, n_droppable: int, intercept: bool) -> int:
        """Return CMC's degrees of freedom: the coefficients of `n_droppable` columns, plus one if
        the null model has any coefficients."""
        added = self.count_parameters(n_droppable, intercept) - self.count_parameters(0, intercept)
        return added + bool(self._count_coefficients(0, intercept))

    def compute_residual_df(
        self, sizes: Floats, full_size: int, intercept: bool, scale: LossScale
    ) -> Floats | None:
        """Compute the df of t quantiles for these model `sizes`; None for normal quantiles."""
        return None if scale.residual_df is None else scale.residual_df + full_size - sizes

    def _count_coefficients(self, size: int, intercept: bool) -> int:
        return len(self.likelihood.coefficients([""] * (intercept + size), intercept))

    def compute_loss(self, estimate: Any) -> float:
        """Compute the loss of a fitted model."""
        return -2 * estimate.loglik

    def build_objective(self, fitter: SubmodelFitter) -> Objective:
        """Build the objective by which the search fits and bounds submodels of ``fitter.x``."""
        n, is_monotone = self.likelihood.obs.n, self.likelihood.has_one_maximum
        return NestedObjective(
            fitter.factor, fitter.intercept, n, fitter.compute_loss, is_monotone=is_monotone
        )

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        """Build the map from losses to likelihood ratios, for a full model of this `rank`."""
        return LossScale(full_loss)

    def check_region(self, region: str) -> None:
        """Raise a CmcError if this `region` of CMC is not defined."""
        if region == "f":
            remedy = "it is for GLMs that estimate a dispersion"
            raise_unsupported(self.likelihood, "region='f'", remedy)

    def compute_variance_ratio(self, estimate: Any) -> float:
        """Compute U / L of the risk bounds: the ratio of a fit's maximum and minimum variances."""
        if not self.traits.has_constant_variance:
            raise_unsupported(self.likelihood, "c='theory'", "pass a numeric c, or c='cv'")
        return 1.0
