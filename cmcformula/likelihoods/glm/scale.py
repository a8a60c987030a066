"""Conversion of GLM deviances to likelihood ratios, for families that estimate a dispersion."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.numerics.linalg import Floats

_MAX_GAMMA_ITERATIONS = 40
_MAX_EXPONENT = 300.0
# The summary notes when the Pearson and log-likelihood dispersions differ by more than this factor.
_MAX_DISPERSION_RATIO = 1.5


class DispersedScale(LossScale):
    """The full model's Pearson dispersion is lazy, and needs no fit if `loss` is quadratic."""

    def __init__(
        self, loss: SelectionLoss, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> None:
        self._family, self._obs = family, obs = loss.likelihood.family, loss.likelihood.obs
        super().__init__(full_loss, min_loss=family.compute_rounding_level(obs))
        self._get_full_estimate, self.residual_df = get_full_estimate, obs.n - rank
        self._mean_square = full_loss / max(obs.n - rank, 1) if loss.traits.is_wald else None
        if rank >= obs.n:
            self.region_unavailable_reason = (
                "the full model leaves no residual degrees of freedom to estimate the dispersion"
            )

    @cached_property
    def dispersion(self) -> float:
        if self.region_unavailable_reason:
            return np.nan
        if (pearson := self._mean_square) is None:
            pearson = self._get_full_estimate().dispersion
        return float(np.maximum(pearson, self.min_loss / len(self._obs.y)))


class QuasiScale(DispersedScale):
    """The excess deviance divided by the dispersion replaces -2 loglik."""

    @property
    def penalty_unavailable_reason(self) -> str:  # type: ignore[override]
        return (
            f"the {self._family.name} family needs the full model's dispersion, and the full "
            "model leaves no residual degrees of freedom to estimate it; use fewer terms, or "
            "a family that has a likelihood"
        ) * bool(self.region_unavailable_reason)

    @property
    def full_neg2_loglik(self) -> float:
        return 0.0

    @property
    def notes(self) -> list[str]:
        return [
            "LR is the deviance less the full model's, divided by the full model's dispersion "
            f"of {self.dispersion:.4g}; the penalized criteria add their penalties to it."
        ] * (not self.region_unavailable_reason)

    def compute_loglik(self, loss: Floats) -> Floats:
        return np.full(np.shape(loss), np.nan)


class ProfiledScale(DispersedScale):
    """Each model estimates a dispersion, so -2 loglik is linear in the log of the deviance."""

    @cached_property
    def full_neg2_loglik(self) -> float:
        return float(self._compute_neg2_loglik(self.full_loss))

    def _compute_neg2_loglik(self, deviance: ArrayLike) -> Floats:
        return -2 * self._family.compute_loglik(self._obs, deviance)

    @cached_property
    def _slope(self) -> float:
        """The derivative of -2 loglik with respect to the log of the deviance."""
        return float(self._obs.n if self._family.is_gaussian else self._obs.weights.sum())

    def compute_excess(self, loss: ArrayLike) -> Floats:
        return self._slope * (np.log(np.maximum(loss, self.full_loss)) - np.log(self.full_loss))

    def _invert_excess(self, excess: Floats) -> Floats:
        return self._scale_full_loss(excess / self._slope)

    @np.errstate(over="ignore")
    def _scale_full_loss(self, log_ratio: Floats) -> Floats:
        return self.full_loss * np.exp(log_ratio)


class PearsonScale(ProfiledScale):
    """The Gamma and inverse Gaussian scale: LR is the excess deviance over Pearson's dispersion.

    That test needs only a correct variance function. Penalties are still added to R's -2 loglik,
    so `compute_lr` differs from `compute_excess`. Both increase with the deviance.
    """

    def _compute_lr(self, loss: ArrayLike) -> Floats:
        return (np.maximum(loss, self.full_loss) - self.full_loss) / self.dispersion

    def invert_lr(self, lr: float) -> float:
        return self.full_loss + lr * self.dispersion

    @property
    def notes(self) -> list[str]:
        if self.region_unavailable_reason or self.is_perfect_fit:
            return []
        notes = [
            "LR is the deviance less the full model's, divided by the full model's Pearson "
            f"dispersion of {self.dispersion:.4g}."
        ]
        implied_dispersion = self.full_loss / self._slope
        ratio = self.dispersion / implied_dispersion
        if max(ratio, 1 / ratio) > _MAX_DISPERSION_RATIO:
            notes.append(
                "AIC, BIC and the other penalized criteria use R's log-likelihood, which implies a "
                f"dispersion of {implied_dispersion:.4g}, far from Pearson's. They may select too "
                f"{'many' if ratio > 1 else 'few'} terms. CMC is unaffected, and "
                f"family='tweedie({self._family.power:g})' with the same link puts them on "
                "Pearson's scale."
            )
        return notes


class GammaScale(PearsonScale):
    """The Gamma's -2 loglik is only approximately linear in the log of the deviance."""

    def compute_excess(self, loss: ArrayLike) -> Floats:
        loss = np.maximum(loss, self.full_loss)
        is_finite = np.isfinite(loss)
        neg2_loglik = self._compute_neg2_loglik(np.where(is_finite, loss, self.full_loss))
        return np.where(is_finite, np.maximum(neg2_loglik - self.full_neg2_loglik, 0.0), np.inf)

    def _invert_excess(self, excess: Floats) -> Floats:
        # The derivative is between 1 and 2 times `_slope`, so this iteration is a contraction.
        log_ratio = excess / self._slope
        for _ in range(_MAX_GAMMA_ITERATIONS):
            step = (excess - self.compute_excess(self._scale_full_loss(log_ratio))) / self._slope
            log_ratio = np.minimum(log_ratio + step / 1.15, _MAX_EXPONENT)
            if np.all((np.abs(step) < 1e-12) | (log_ratio == _MAX_EXPONENT)):
                break
        return self._scale_full_loss(log_ratio)
