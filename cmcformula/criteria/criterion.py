"""The criterion interface: its inputs, its result and its optimality proof."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.numerics.linalg import Floats
from cmcformula.space import ModelCounts


@dataclass(frozen=True)
class ProblemDimensions:
    """The dimensions of a selection problem, in the notation of the literature.

    `n` is the likelihood's `nobs`, `p` the full model's column count without the intercept, `r` its
    size and `rank` its rank. `k0` is the size of the smallest admissible model, whose columns are
    not under selection. `is_saturated` is True if the full model is saturated.
    """

    n: float
    p: int
    r: int
    rank: int
    k0: int
    is_saturated: bool
    selection_loss: SelectionLoss
    scale: LossScale
    counts: ModelCounts

    @property
    def has_intercept(self) -> bool:
        return self.rank > self.r

    @cached_property
    def df(self) -> int:
        """The number of coefficients under selection, plus one for any intercept."""
        return self.selection_loss.count_region_df(self.r - self.k0, self.has_intercept)

    @property
    def n_columns(self) -> int:
        """`r`, which excludes aliased columns, or `p` if the full model is saturated."""
        return self.p if self.is_saturated else self.r

    @property
    def n_candidates(self) -> int:
        """The p of the penalty formulas: the number of columns under selection."""
        return max(self.n_columns - self.k0, 1)

    def count_parameters(self, size: NDArray[Any] | int) -> Floats:
        """Count the parameters as R's AIC does: coefficients and nuisance parameters."""
        return self.selection_loss.count_parameters(size, self.has_intercept)


@dataclass(frozen=True)
class MLSet:
    """The incumbent model of each size, as arrays indexed by size.

    `loss` is infinite where there is no incumbent, and `bound` is a lower bound on the loss.
    `distances` returns each model's Wald distance from the full model at dispersion 1, or None if
    the full model has no finite estimate.
    """

    dimensions: ProblemDimensions
    loss: Floats
    bound: Floats
    proven: NDArray[np.bool_]
    distances: Callable[[], Floats | None]

    @cached_property
    def sizes(self) -> Floats:
        return np.arange(len(self.loss), dtype=float)

    @cached_property
    def selected_sizes(self) -> Floats:
        """The k of the penalty formulas: each size minus `k0`."""
        return np.maximum(self.sizes - self.dimensions.k0, 0)

    @cached_property
    def lr(self) -> Floats:
        return self.dimensions.scale.compute_lr(self.loss)

    @property
    def is_bounded(self) -> bool:
        """Whether no `bound` is -inf, so no model can improve on the full model and change `lr`."""
        return not np.isneginf(self.bound).any()

    def find_improvable_sizes(self, cutoff_bounds: Floats) -> NDArray[np.bool_]:
        """Return the mask of unproven sizes whose lower bound is below `cutoff_bounds`."""
        return ~self.proven & (self.bound < cutoff_bounds)

    @cached_property
    def wald(self) -> Floats:
        distances = self.distances()
        if distances is None:
            return np.full_like(self.loss, np.nan)
        return distances / self.dimensions.scale.dispersion


@dataclass(frozen=True)
class Choice:
    """The size that a criterion selects, or None with a `reason`.

    `proven` is True if no further search could change the result.
    """

    size: int | None
    value: float = np.nan
    proven: bool = True
    reason: str = ""


class Criterion(ABC):
    """A rule that chooses one model from the maximum likelihood set."""

    @abstractmethod
    def format_label(self, prefix: str = "") -> str:
        """Return the criterion's name in tables. Penalized criteria prepend `prefix`."""

    @abstractmethod
    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        """Return why the criterion is undefined for any search result, or "" if it is defined."""

    @abstractmethod
    def select_incumbent(self, ml_set: MLSet) -> Choice:
        """Select among the incumbents, without checking optimality."""

    @abstractmethod
    def compute_cutoff_bounds(self, ml_set: MLSet) -> Floats:
        """Return, by size, the loss below which a new model would change the choice."""

    def validate_loss(self, selection_loss: SelectionLoss) -> None:  # noqa: B027
        """Raise CmcError if the criterion does not support `selection_loss`."""

    def choose_model(self, ml_set: MLSet) -> Choice:
        """Return the choice, marked as proven if the bounds exclude every competing model."""
        if reason := self.get_unavailable_reason(ml_set.dimensions):
            return Choice(None, reason=reason)
        choice = self.select_incumbent(ml_set)
        if ml_set.proven.all() or (ml_set.is_bounded and self.is_choice_proven(ml_set)):
            return choice
        return replace(choice, proven=False)

    def select_at_bounds(self, ml_set: MLSet) -> Choice:
        """Return the best-case choice, in which each size attains its lower bound."""
        return self.select_incumbent(replace(ml_set, loss=ml_set.bound))

    def is_choice_proven(self, ml_set: MLSet) -> bool:
        return not ml_set.find_improvable_sizes(self.compute_cutoff_bounds(ml_set)).any()
