"""The constrained minimum criterion."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from cmcformula.arguments import validate_fraction
from cmcformula.criteria.criterion import Choice, Criterion, MLSet, ProblemDimensions
from cmcformula.errors import CmcError, suggest_spelling
from cmcformula.likelihoods.interfaces.scale import ReferenceDistribution
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.numerics.linalg import Floats

_REGIONS = ("lr", "wald", "f")


@dataclass(frozen=True, repr=False)
class CMC(Criterion):
    """The constrained minimum criterion: the smallest model that the data do not reject.

    It chooses the smallest model of the maximum likelihood set that lies in the full model's
    confidence region, ``lr <= cutoff``. The cutoff is the 1 - alpha quantile of chi-squared on df
    degrees of freedom, where df is the full model's rank less any kept columns, the same for
    every candidate.

    Parameters
    ----------
    alpha
        The level, 0.5 by default. Tsao's advice: 0.5 balances the rates of false actives and false
        inactives; 0.8 or 0.9 misses few active terms, much as AIC does; 0.1 or less admits few
        inactive ones, much as BIC does, and suits large samples.
    gamma
        In place of `alpha`: the cutoff is ``n ** gamma``, with 0 < gamma < 1. This lets alpha fall
        as n grows, which makes the selection consistent.
    region
        ``"lr"``, the likelihood ratio region, which has the consistency proof and is the most
        accurate. ``"wald"`` uses ``(b - B)' V^-1 (b - B)``, for the model's estimate b (with zeros)
        and the full model's estimate B and covariance V. ``"f"``, for families that estimate a
        dispersion, requires ``(deviance - deviance_full) / dispersion <= df F(1 - alpha; df,
        the full model's residual degrees of freedom)``; it is exact for least squares, and so
        suits small samples.

    References
    ----------
    Tsao, M. Sparse maximum likelihood estimation for regression models.

    Examples
    --------
    >>> CMC(alpha=0.1)
    CMC(alpha=0.1)
    """

    alpha: float | None = None
    _: KW_ONLY
    gamma: float | None = None
    region: str = "lr"

    def __post_init__(self) -> None:
        if self.gamma is None:
            alpha = validate_fraction("alpha", 0.5 if self.alpha is None else self.alpha)
            object.__setattr__(self, "alpha", alpha)
        elif self.alpha is None:
            object.__setattr__(self, "gamma", validate_fraction("gamma", self.gamma))
        else:
            raise CmcError("CMC accepts either alpha or gamma, not both: gamma implies an alpha")
        region = str(self.region).lower()
        if region not in _REGIONS:
            raise CmcError(
                f"region must be 'lr', 'wald' or 'f', not {self.region!r}"
                + suggest_spelling(region, _REGIONS)
            )
        object.__setattr__(self, "region", region)

    def __repr__(self) -> str:
        level = f"alpha={self.alpha}" if self.gamma is None else f"gamma={self.gamma}"
        return f"CMC({level})" if self.region == "lr" else f"CMC({level}, region={self.region!r})"

    def format_label(self, prefix: str = "") -> str:
        return repr(self)

    def validate_loss(self, selection_loss: SelectionLoss) -> None:
        selection_loss.check_region(self.region)

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        if dims.p >= (nobs := dims.selection_loss.likelihood.nobs):
            return (
                f"the full model has {dims.p:,} predictor columns for {nobs:,} "
                f"{dims.selection_loss.wording.unit}s, so it has no confidence region"
            )
        return dims.scale.region_unavailable_reason

    def get_reference(self, dims: ProblemDimensions) -> ReferenceDistribution:
        """Return the reference distribution of the statistic."""
        reference = dims.scale.make_reference(dims.df)
        is_f = self.region == "f"
        return replace(reference, denominator=dims.scale.residual_df) if is_f else reference

    def compute_cutoff(self, dims: ProblemDimensions) -> float:
        """Return the largest value of the statistic inside the confidence region."""
        if self.alpha is None:
            return float(dims.n**self.gamma)  # type: ignore[operator]
        return self.get_reference(dims).compute_cutoff(self.alpha)

    def compute_alpha(self, dims: ProblemDimensions) -> float:
        """Return `alpha`, or the level implied by `gamma`."""
        if self.alpha is not None:
            return self.alpha
        if not dims.df:
            return 0.0
        return float(self.get_reference(dims).compute_p_value(self.compute_cutoff(dims)))

    def is_loss_based(self, dims: ProblemDimensions) -> bool:
        """Return whether the statistic is a function of the loss (for Wald: in least squares)."""
        return self.region != "wald" or dims.selection_loss.traits.is_wald

    def compute_statistic(self, ml_set: MLSet) -> Floats:
        """Return the test statistic by size, or NaN where it is undefined."""
        scale = ml_set.dimensions.scale
        if self.region == "lr" or scale.is_perfect_fit:
            return ml_set.lr
        if self.is_loss_based(ml_set.dimensions):
            return np.maximum(ml_set.loss - scale.full_loss, 0.0) / scale.dispersion
        return ml_set.wald

    def select_incumbent(self, ml_set: MLSet) -> Choice:
        statistic, cutoff = self.compute_statistic(ml_set), self.compute_cutoff(ml_set.dimensions)
        inside = np.flatnonzero(statistic <= cutoff)
        if len(inside):
            return Choice(int(inside[0]), float(statistic[inside[0]]))
        if np.isnan(statistic).all():
            reason = "the full model has no finite estimate, so Wald distances are undefined"
        else:
            description = "admissible model" if ml_set.proven.all() else "admissible model found"
            reason = (
                f"no {description} lies in the confidence region (the nearest has a statistic of "
                f"{np.nanmin(statistic):.4g}, the cutoff is {cutoff:.4g}); lower alpha, raise "
                "max_size or relax the constraints"
            )
        return Choice(None, reason=reason)

    def select_at_bounds(self, ml_set: MLSet) -> Choice:
        if self.is_loss_based(ml_set.dimensions):
            return super().select_at_bounds(ml_set)
        inside = self.compute_statistic(ml_set) <= self.compute_cutoff(ml_set.dimensions)
        return Choice(int(np.argmax(inside | ~ml_set.proven)))

    def compute_max_loss(self, dims: ProblemDimensions) -> float:
        """Return the largest loss inside the region, or inf if the region is not loss-based."""
        scale, cutoff = dims.scale, self.compute_cutoff(dims)
        if scale.is_perfect_fit:
            return scale.min_loss
        if self.region == "lr":
            return scale.invert_lr(cutoff)
        if self.is_loss_based(dims):
            return scale.full_loss + cutoff * scale.dispersion
        return np.inf

    def compute_cutoff_bounds(self, ml_set: MLSet) -> Floats:
        # The region includes its boundary, but cutoff bounds are strict.
        max_loss = np.nextafter(self.compute_max_loss(ml_set.dimensions), np.inf)
        bounds = np.full_like(ml_set.loss, max_loss)
        if (size := self.select_incumbent(ml_set).size) is not None:
            bounds[size], bounds[size + 1 :] = np.inf, -np.inf
        return bounds
