"""The scale of a pooled Wald statistic, which is inflated if there are too few imputations."""

from dataclasses import replace

from numpy.typing import ArrayLike

from cmcformula.likelihoods.interfaces.scale import LossScale, ReferenceDistribution
from cmcformula.likelihoods.wald.selection_loss import WaldScale
from cmcformula.numerics.linalg import Floats

# The inflation is corrected if it would raise the error rate of CMC at _ALPHA above _MAX_RATE.
_ALPHA, _MAX_RATE = 0.1, 0.2


def choose_multiplier(inflation: float, n_tested: int, region_df: int) -> float:
    """Return 1 if chi-squared(`region_df`) is adequate for a statistic that is `inflation` times
    chi-squared(`n_tested`), and otherwise `inflation`."""
    cutoff = ReferenceDistribution(region_df).compute_cutoff(_ALPHA)
    rate = ReferenceDistribution(n_tested).compute_p_value(cutoff / inflation)
    return inflation if rate > _MAX_RATE else 1.0


class PooledScale(WaldScale):
    """The Wald scale `base` of one imputation, with cutoffs and penalties times `multiplier`."""

    def __init__(self, base: LossScale, count: int, multiplier: float) -> None:
        super().__init__(0.0)
        self._base, self._count, self._multiplier = base, count, multiplier
        self.residual_df = base.residual_df

    @property
    def dispersion(self) -> float:
        return self._base.dispersion

    @property
    def notes(self) -> list[str]:
        note = (
            "Wald is the statistic of the dropped coefficients in the full model, under Rubin's "
            f"total covariance over {self._count} imputations. The penalized criteria add their "
            "penalties to it. Deviances are means over the imputations."
        )
        if self._multiplier == 1:
            return [note, *self._base.notes]
        correction = (
            f"{self._count} imputations are too few to estimate the covariance of this many "
            f"coefficients, which inflates Wald by a factor of about {self._multiplier:.2f}. So "
            "CMC's cutoffs are multiplied by that factor, and the penalized criteria divide Wald "
            "by it. More imputations would give the selection more power."
        )
        return [note, *self._base.notes, correction]

    def make_reference(self, df: int) -> ReferenceDistribution:
        return replace(self._base.make_reference(df), multiplier=self._multiplier)

    def compute_excess(self, loss: ArrayLike) -> Floats:
        return self._base.compute_excess(loss) / self._multiplier

    def _invert_excess(self, excess: Floats) -> Floats:
        return self._base.invert_excess(excess * self._multiplier)

    def _compute_lr(self, loss: ArrayLike) -> Floats:
        return self._base.compute_lr(loss)

    def invert_lr(self, lr: float) -> float:
        return self._base.invert_lr(lr)
