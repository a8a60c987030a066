"""The default `criterion` of each Selection method."""

from dataclasses import dataclass, replace
from typing import Any, Self

from cmcformula.arguments import validate_fraction
from cmcformula.criteria import (
    BIC,
    CMC,
    Criterion,
    PenalizedCriterion,
    resolve_criteria,
    resolve_criterion,
)
from cmcformula.criteria.criterion import ProblemDimensions
from cmcformula.errors import emit_warning


@dataclass(frozen=True)
class DefaultCriteria:
    """The `alpha` and `criteria` of a call to ``cmc``. `is_explicit` is False for criteria=None."""

    alpha: float
    criteria: tuple[Criterion, ...]
    is_explicit: bool

    @classmethod
    def from_arguments(cls, alpha: Any, criteria: Any) -> Self:
        """Validate the arguments, and warn if none of `criteria` uses a non-default `alpha`."""
        alpha = validate_fraction("alpha", alpha)
        defaults = cls(alpha, resolve_criteria(criteria, alpha), criteria is not None)
        if alpha != CMC().alpha and CMC(alpha) not in (defaults.primary, *defaults.criteria):
            emit_warning(
                f"alpha={alpha:g} is the level of 'cmc', which is not in criteria, so the model is "
                f"chosen by {defaults.primary.format_label()}. For CMC's model, put 'cmc' first in "
                "criteria, or call select('cmc')."
            )
        return defaults

    @property
    def primary(self) -> Criterion:
        """The criterion of ``Selection.model``."""
        return next(iter(self.criteria), CMC(self.alpha))

    @property
    def region(self) -> CMC:
        """The likelihood ratio region at the level of the first CMC, or else at `alpha`."""
        first = next((c for c in self.criteria if isinstance(c, CMC)), CMC(self.alpha))
        return replace(first, region="lr")

    def resolve_criterion(self, criterion: Any) -> Criterion:
        """Resolve the argument `criterion`; None means the primary criterion."""
        return self.primary if criterion is None else resolve_criterion(criterion, self.alpha)

    def resolve_ranking(
        self, criterion: Any, dimensions: ProblemDimensions, needs_weights: bool
    ) -> Criterion:
        """Resolve `criterion`; None means the first of `criteria` that can weight models.

        The fallbacks are the first that can rank models (unless `needs_weights`), then BIC.
        """
        if criterion is not None:
            return self.resolve_criterion(criterion)
        candidates = self.criteria if self.is_explicit else ()
        ranking = [
            c
            for c in candidates
            if isinstance(c, PenalizedCriterion) and not c.get_unavailable_reason(dimensions)
        ]
        weighting = [c for c in ranking if c.has_weights]
        return next(iter(weighting if weighting or needs_weights else ranking), BIC())
