"""The interface between a model class and resampling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.aliasing import find_undetermined_rows
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


@dataclass(frozen=True)
class FoldScorer[L: Likelihood = Any]:
    """Describes how the rows of `likelihood` are resampled, and scores held-out rows.

    The defaults support the bootstrap and holdout. Cross-validation also requires
    `compute_deviance`. Return a subclass from `Likelihood.make_fold_scorer`.
    """

    #: Whether `frequency_weights` count copies of a whole group, not cases within the group.
    weights_repeat_groups: ClassVar[bool] = False

    #: The bound `Likelihood`.
    likelihood: L

    @property
    def frequency_weights(self) -> Floats | None:
        """Each row's number of cases; None if the weights are precisions, trials or exposures."""
        return None

    @property
    def can_be_unbounded(self) -> bool:
        """False if no model of these rows has infinite coefficients, which skips that check."""
        return True

    @property
    def stratification_values(self) -> Floats | None:
        """Each row's stratum for stratified random folds, or None for unstratified folds."""
        y = self.likelihood.obs.y
        return y if y.ndim == 1 and np.isin(y, (0, 1)).all() else None

    @property
    def outcome(self) -> Outcome:
        """The predicted quantity, with its accuracy scores. Effect plots also draw it."""
        return Outcome(self.likelihood.obs)

    def fix_nuisance_parameters(self, get_full_estimate: Callable[[], Any]) -> Likelihood:
        """Return the likelihood, with nuisance parameters fixed, that scores all held-out rows."""
        return self.likelihood

    def fix_level_effects(self, estimate: Any) -> Likelihood:
        """Return the likelihood whose offset includes any absorbed effects of `estimate`."""
        return self.likelihood

    def compute_deviance(self, x: Floats, estimate: Any) -> float:
        """Compute the deviance of these rows at an `estimate` from other rows."""
        remedy = "its make_fold_scorer must return a FoldScorer that defines compute_deviance"
        raise_unsupported(self.likelihood, "cross-validation", remedy)

    def compute_held_out_deviance(
        self, x: Floats, estimate: Any, training: Mask, scored: Mask
    ) -> float:
        """Compute the increase in deviance when the `scored` rows join the `training` rows.

        For a partial likelihood this is Verweij and van Houwelingen's cross-validated deviance.
        """
        combined = self._compute_subset_deviance(x, estimate, training | scored)
        return combined - self._compute_subset_deviance(x, estimate, training)

    def _compute_subset_deviance(self, x: Floats, estimate: Any, rows: Mask) -> float:
        scorer = take_rows(self.likelihood, rows).make_fold_scorer()
        return scorer.compute_deviance(x[rows], estimate)

    def find_predictable_rows(self, x: Floats, estimate: Any, training: Mask, rows: Mask) -> Mask:
        """Return the `rows` whose predictions are estimable from the `training` rows."""
        rows = rows.copy()
        if np.isnan(estimate.coef).any():
            weights = self.likelihood.obs.weights[training]
            rows[rows] = ~find_undetermined_rows(x[training], weights, x[rows])
        return rows
