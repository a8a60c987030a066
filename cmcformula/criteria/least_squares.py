"""Criteria specific to least squares: adjusted R-squared and Mallows' Cp, as in leaps."""

from dataclasses import dataclass

import numpy as np

from cmcformula.criteria.criterion import MLSet, ProblemDimensions
from cmcformula.criteria.penalties import PenalizedCriterion, PenalizedScorer
from cmcformula.errors import CmcError
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.numerics.linalg import Floats


def _compute_total_squares(dims: ProblemDimensions) -> float:
    """Return the null model's residual sum of squares, or NaN if it is zero up to rounding."""
    obs = dims.selection_loss.likelihood.obs
    response = obs.y - obs.offset
    residuals = response - np.average(response, weights=obs.weights) * dims.has_intercept
    total = obs.weights @ residuals**2
    return float(total) if total > dims.scale.min_loss else np.nan


def compute_fit_statistics(ml_set: MLSet) -> dict[str, Floats]:
    """Return R-squared, adjusted R-squared and Cp by size, with NaN where undefined."""
    dims = ml_set.dimensions
    rss = np.where(ml_set.loss > dims.scale.min_loss, ml_set.loss, 0)
    rss_fraction = rss / _compute_total_squares(dims)
    # The null model's R-squared is set to exactly 0, to remove rounding error.
    r_squared = 1 - np.where((ml_set.sizes == 0) & np.isfinite(rss_fraction), 1, rss_fraction)
    residual_df = dims.n - dims.has_intercept - ml_set.sizes
    residual_df = np.where(residual_df > 0, residual_df, np.nan)
    adjusted = 1 - (1 - r_squared) * (dims.n - dims.has_intercept) / residual_df
    has_cp = not Cp().get_unavailable_reason(dims)
    cp = Cp().compute_values(ml_set) if has_cp else np.full_like(r_squared, np.nan)
    table = {"r_squared": r_squared, "adj_r_squared": adjusted, "cp": cp}
    return {name: np.where(np.isfinite(values), values, np.nan) for name, values in table.items()}


@dataclass(frozen=True)
class _LeastSquaresCriterion(PenalizedCriterion):
    def validate_loss(self, selection_loss: SelectionLoss) -> None:
        if not selection_loss.traits.is_rss:
            raise CmcError(
                f"{self.format_label()} compares residual sums of squares, so it is only for the "
                "gaussian family with its identity link, no random effects, no robust errors and "
                "no imputations; use 'aic'"
            )


@dataclass(frozen=True)
class AdjR2(_LeastSquaresCriterion):
    """The highest adjusted R-squared, for least squares.

    This minimises RSS / (n - rank), so the penalty is -n ln(n - rank). It includes any column whose
    t statistic exceeds 1 in magnitude, and so selects more terms than AIC.
    """

    has_weights = False

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        return "the response does not vary" * bool(np.isnan(_compute_total_squares(dims)))

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        n = ml_set.dimensions.n
        residual_df = n - ml_set.dimensions.has_intercept - ml_set.sizes
        return np.where(residual_df > 0, -n * np.log(np.maximum(residual_df, 1) / n), np.inf)

    def to_reported_values(self, scores: Floats, dims: ProblemDimensions) -> Floats:
        variance = dims.scale.invert_excess(scores) / dims.n
        return 1 - variance * (dims.n - dims.has_intercept) / _compute_total_squares(dims)


class _KnownVarianceScale(LossScale):
    dispersion = 1.0

    def __init__(self, estimated: LossScale) -> None:
        super().__init__(estimated.full_loss, min_loss=estimated.min_loss)
        self.dispersion = estimated.dispersion


@dataclass(frozen=True)
class Cp(_LeastSquaresCriterion):
    """The lowest Mallows' (1973) Cp, for least squares: RSS / s^2 - n + 2 rank.

    s^2 is the full model's residual variance. It usually selects the same model as AIC.
    """

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        reason = "the full model fits perfectly, so it gives no residual variance"
        return dims.scale.region_unavailable_reason or reason * bool(dims.scale.is_perfect_fit)

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        return 2 * (ml_set.sizes + ml_set.dimensions.has_intercept)

    def build_scorer(self, ml_set: MLSet) -> PenalizedScorer:
        scale = _KnownVarianceScale(ml_set.dimensions.scale)
        return PenalizedScorer(scale, self.compute_penalty(ml_set))

    def to_reported_values(self, scores: Floats, dims: ProblemDimensions) -> Floats:
        return scores - dims.rank
