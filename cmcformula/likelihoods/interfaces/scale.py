"""Conversion between the search's losses and the -2 log-likelihood scale of the criteria."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class ReferenceDistribution:
    """The distribution of CMC's statistic: `multiplier` times chi-squared(df), or times df times
    F(df, denominator)."""

    df: int
    denominator: float | None = None
    multiplier: float = 1.0

    def compute_cutoff(self, alpha: float) -> float:
        if self.df == 0:
            return 0.0
        if self.denominator is None:
            return self.multiplier * float(special.chdtri(self.df, alpha))
        # Invert the upper tail, because 1 - alpha rounds to 1 for a tiny alpha.
        quantile = special.betaincinv(self.denominator / 2, self.df / 2, alpha)
        return self.multiplier * float(self.denominator * (1 / quantile - 1))

    def compute_p_value(self, statistic: ArrayLike) -> Floats:
        """Compute the largest alpha whose region contains a model with this `statistic`."""
        statistic = np.divide(statistic, self.multiplier)
        if self.denominator is None:
            return special.chdtrc(self.df, statistic)
        return special.fdtrc(self.df, self.denominator, np.divide(statistic, self.df or np.nan))


class LossScale:
    """The scale of a loss that is -2 loglik minus a `constant`. Other losses subclass it.

    Criteria add their penalties to `compute_excess`. Losses are clamped to at least `min_loss`, so
    that perfect fits tie instead of being ranked by their rounding errors.
    """

    #: The degrees of freedom of an estimated dispersion; None if there is none.
    residual_df: int | None = None
    #: Why CMC, or every penalized criterion, is undefined; otherwise "".
    region_unavailable_reason = penalty_unavailable_reason = ""

    def __init__(self, full_loss: float, constant: float = 0.0, min_loss: float = -np.inf) -> None:
        self.min_loss, self.is_perfect_fit = min_loss, full_loss <= min_loss
        self.full_loss, self._constant = max(full_loss, min_loss), constant

    @property
    def dispersion(self) -> float:
        """The full model's estimated dispersion, or 1 if the dispersion is known."""
        return 1.0

    @property
    def full_neg2_loglik(self) -> float:
        return self.full_loss + self._constant

    @property
    def notes(self) -> list[str]:
        """Summary notes on any statistic that is computed in a non-standard way."""
        return []

    def make_reference(self, df: int) -> ReferenceDistribution:
        """Return the reference distribution of `compute_lr`."""
        return ReferenceDistribution(df)

    def compute_excess(self, loss: ArrayLike) -> Floats:
        """Compute -2 loglik minus the full model's. It is finite even if that fits perfectly."""
        return (np.maximum(loss, self.full_loss) - self.full_loss) / self.dispersion

    def invert_excess(self, excess: ArrayLike) -> Floats:
        """Invert `compute_excess`. A negative or NaN `excess` gives -inf."""
        excess = np.asarray(excess, dtype=float)
        loss = self._invert_excess(np.where(np.isfinite(excess), np.maximum(excess, 0.0), 0.0))
        return np.where(excess >= 0, np.where(np.isinf(excess), np.inf, loss), -np.inf)

    def _invert_excess(self, excess: Floats) -> Floats:
        return self.full_loss + excess * self.dispersion

    def compute_lr(self, loss: ArrayLike) -> Floats:
        """Compute the likelihood ratio; inf for an imperfect fit if the full model is perfect."""
        if self.is_perfect_fit:
            return np.where(np.less_equal(loss, self.min_loss), 0.0, np.inf)
        return self._compute_lr(loss)

    def _compute_lr(self, loss: ArrayLike) -> Floats:
        return self.compute_excess(loss)

    def invert_lr(self, lr: float) -> float:
        """Return the loss whose likelihood ratio is `lr`. Requires ``not is_perfect_fit``."""
        return float(self.invert_excess(lr))

    def compute_loglik(self, loss: Floats) -> Floats | None:
        """Compute R's logLik from `loss`; None if that requires fitting the models."""
        return -(self.full_neg2_loglik + self.compute_excess(loss)) / 2

    def compute_deviance(self, loss: Floats) -> Floats | None:
        """Compute deviances, exactly 0 for a perfect fit; None if that requires the fits."""
        return np.where(loss > self.min_loss, loss, 0.0)
