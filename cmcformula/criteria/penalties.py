"""Criteria that minimise -2 loglik plus a penalty on the size k.

Kept columns are not under selection: from EBIC on, k, p and r are counted from the smallest
admissible model.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from cmcformula.arguments import is_number, validate_integer
from cmcformula.criteria.criterion import Choice, Criterion, MLSet, ProblemDimensions
from cmcformula.errors import CmcError
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class PenalizedScorer:
    """A model's score is its excess -2 loglik on `scale`, plus the penalty of its size."""

    scale: LossScale
    penalty: Floats

    def to_score(self, loss: Floats, size: Any = slice(None)) -> Floats:
        """Return the scores of losses at `size`. By default, `loss` has one entry per size."""
        return self.scale.compute_excess(loss) + self.penalty[size]

    def to_loss(self, score: Floats | float, size: Any = slice(None)) -> Floats:
        """Invert `to_score`, returning -inf for sizes with an infinite penalty."""
        penalty = self.penalty[size]
        allowed = np.isfinite(penalty)
        excess = score - np.where(allowed, penalty, 0.0)
        return self.scale.invert_excess(np.where(allowed, excess, -np.inf))


@dataclass(frozen=True)
class PenalizedCriterion(Criterion):
    """A criterion that minimises -2 loglik (for a quasi family, lr) plus a penalty."""

    # Whether exp(-delta / 2) is a valid model weight, where delta is a difference of values.
    has_weights: ClassVar[bool] = True

    @abstractmethod
    def compute_penalty(self, ml_set: MLSet) -> Floats:
        """Return the penalty of each size, or inf for an excluded size."""

    def format_label(self, prefix: str = "") -> str:
        changed = ", ".join(
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        )
        return prefix + type(self).__name__ + (f"({changed})" if changed else "")

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        return dims.scale.penalty_unavailable_reason

    def build_scorer(self, ml_set: MLSet) -> PenalizedScorer:
        """Build a scorer that omits the likelihood's constant (infinite for fractional counts)."""
        return PenalizedScorer(ml_set.dimensions.scale, self.compute_penalty(ml_set))

    def to_reported_values(self, scores: Floats, dims: ProblemDimensions) -> Floats:
        """Convert internal `scores` to the criterion's reported values."""
        return dims.scale.full_neg2_loglik + scores

    def compute_scores(self, ml_set: MLSet) -> Floats:
        """Return the score of each size, or inf where no model can be selected."""
        return self.build_scorer(ml_set).to_score(ml_set.loss)

    def compute_values(self, ml_set: MLSet) -> Floats:
        return self.to_reported_values(self.compute_scores(ml_set), ml_set.dimensions)

    def select_incumbent(self, ml_set: MLSet) -> Choice:
        scores = self.compute_scores(ml_set)
        size = int(np.argmin(scores))
        if not np.isfinite(scores[size]):
            return Choice(None, reason="its penalty is infinite for every model")
        return Choice(size, float(self.to_reported_values(scores[size], ml_set.dimensions)))

    def compute_cutoff_bounds(self, ml_set: MLSet) -> Floats:
        scorer = self.build_scorer(ml_set)
        scores = scorer.to_score(ml_set.loss)
        best = int(np.argmin(scores))
        bounds = scorer.to_loss(scores[best])
        if np.isfinite(scores[best]):
            bounds[best] = np.inf
        return bounds


@dataclass(frozen=True)
class AIC(PenalizedCriterion):
    """Akaike's (1973) criterion, as R's ``AIC``: the penalty is 2q.

    q counts the size, the intercept and any dispersion. Use it for prediction; it keeps some
    inactive terms however large the sample is.
    """

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        return 2 * ml_set.dimensions.count_parameters(ml_set.sizes)


@dataclass(frozen=True)
class BIC(PenalizedCriterion):
    """Schwarz's (1978) criterion, as R's ``BIC``: the penalty is q ln n.

    q counts the size, the intercept and any dispersion. Use it to identify the active terms when
    there are far fewer columns than rows.
    """

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        return math.log(ml_set.dimensions.n) * ml_set.dimensions.count_parameters(ml_set.sizes)


@dataclass(frozen=True)
class AICc(PenalizedCriterion):
    """Hurvich and Tsai's (1989) corrected AIC: the penalty is 2q + 2q(q + 1) / (n - q - 1).

    Use it in place of AIC when there are few rows for each parameter. A model with q >= n - 1 is
    never chosen.
    """

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        q = ml_set.dimensions.count_parameters(ml_set.sizes)
        residual_df = ml_set.dimensions.n - q - 1
        correction = 2 * q * (q + 1) / np.maximum(residual_df, 1)
        return np.where(residual_df > 0, 2 * q + correction, np.inf)


@dataclass(frozen=True)
class HQ(PenalizedCriterion):
    """Hannan and Quinn's (1979) criterion: the penalty is 2q ln ln n.

    It is the slowest-growing consistent penalty. Use it as a compromise between AIC and BIC.
    """

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        if dims.n < 3:
            return "it requires at least 3 observations"
        return super().get_unavailable_reason(dims)

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        dims = ml_set.dimensions
        return 2 * math.log(math.log(dims.n)) * dims.count_parameters(ml_set.sizes)


@dataclass(frozen=True)
class EBIC(PenalizedCriterion):
    """Chen and Chen's (2012) extended BIC: the penalty is BIC's plus 2 gamma k ln p.

    Use it when the number of columns p is near or above the number of rows, where BIC selects too
    many.

    Parameters
    ----------
    gamma
        From 0, which gives BIC, to 1.
    p
        The number of columns before any screening, if the formula has only those that passed it.
    """

    gamma: float = 1
    p: int | None = None

    def __post_init__(self) -> None:
        if not (is_number(self.gamma) and 0 <= self.gamma <= 1):
            raise CmcError(f"EBIC's gamma must be a number from 0 to 1, not {self.gamma!r}")
        object.__setattr__(self, "gamma", np.asarray(self.gamma).item())  # no NumPy repr in labels
        if self.p is not None:
            object.__setattr__(self, "p", validate_integer("EBIC's p", self.p, minimum=1))

    def get_unavailable_reason(self, dims: ProblemDimensions) -> str:
        if self.p is not None and self.p < dims.n_columns:
            return (
                f"p is the number of columns before screening, so it must be at least the "
                f"{dims.n_columns:,} of the formula"
            )
        return super().get_unavailable_reason(dims)

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        dims = ml_set.dimensions
        extra = 2 * self.gamma * math.log(max((self.p or dims.n_columns) - dims.k0, 1))
        return BIC().compute_penalty(ml_set) + extra * ml_set.selected_sizes


@dataclass(frozen=True)
class ScaledPenalty(PenalizedCriterion):
    """A penalty of 2c times a measure of the model's complexity."""

    c: float | str = 2

    def __post_init__(self) -> None:
        if isinstance(self.c, str) and self.c in ("theory", "cv"):
            return
        if isinstance(self.c, str) or not (is_number(self.c) and self.c > 0):
            raise CmcError(f"c must be a positive number, 'theory' or 'cv', not {self.c!r}")
        object.__setattr__(self, "c", np.asarray(self.c).item())  # no NumPy repr in labels

    @abstractmethod
    def compute_complexity(self, k: Floats, dims: ProblemDimensions) -> Floats:
        """Return the penalty of each size at c = 1/2, given its `k` columns under selection."""

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        return 2 * float(self.c) * self.compute_complexity(ml_set.selected_sizes, ml_set.dimensions)


@dataclass(frozen=True)
class RIC(ScaledPenalty):
    """Foster and George's (1994) risk inflation criterion: the penalty is 2c k ln p.

    Use it when very few of many columns are active; it keeps too few when many are.

    Parameters
    ----------
    c
        A positive number, ``"theory"`` or ``"cv"``; see `Minimax`.
    """

    c: float | str = 1

    def compute_complexity(self, k: Floats, dims: ProblemDimensions) -> Floats:
        return k * math.log(dims.n_candidates)


@dataclass(frozen=True)
class Minimax(ScaledPenalty):
    """Abramovich and Grinshtein's nonlinear penalty: 2c k ln(pe / k), and 2c r at the full size r.

    The marginal penalty decreases with k, so it adapts to both sparse and dense true models. Use it
    for prediction from many columns when the number of active columns is unknown.

    Parameters
    ----------
    c
        The default is a practical value, for which no theorem is claimed. ``"theory"`` takes the
        constant of their risk bound, 16 U / L, where U / L is the ratio of the largest fitted
        variance to the smallest; it selects very little at ordinary sample sizes. ``"cv"`` chooses
        c by 10-fold cross-validation, with the search repeated in each fold.

    References
    ----------
    Abramovich, F. and Grinshtein, V. Model selection and minimax estimation in generalized linear
    models.
    """

    def compute_complexity(self, k: Floats, dims: ProblemDimensions) -> Floats:
        per_column = 1 + np.log(dims.n_candidates / np.maximum(k, 1))
        return k * np.where(k < dims.r - dims.k0, per_column, 1.0)


@dataclass(frozen=True)
class Structural(ScaledPenalty):
    """A penalty for constrained spaces, after Abramovich and Grinshtein: 2c (k + ln M(k)).

    M(k) is the largest number of admissible models of any size up to k, so the penalty reflects
    the constrained search space and is monotone in k. Use it when hierarchy, order or groups
    exclude many subsets.

    Parameters
    ----------
    c
        A positive number, ``"theory"`` or ``"cv"``; see `Minimax`.
    """

    def compute_complexity(self, k: Floats, dims: ProblemDimensions) -> Floats:
        logs = dims.counts.log_counts[: len(k)]
        return k + np.maximum.accumulate(np.pad(logs, (0, len(k) - len(logs))))


@dataclass(frozen=True)
class Bridge(PenalizedCriterion):
    """Ding, Tarokh and Yang's (2018) bridge criterion.

    The penalty is 2 n^(1/3) (1 + 1/2 + ... + 1/k), as in the authors' software, over sizes up to
    AIC's choice. It behaves like BIC when a small model is true and like AIC when none is. Use it
    when it is unknown which case holds.
    """

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        return self._build_capped_scorer(AIC().select_incumbent(ml_set).size or 0, ml_set).penalty

    def _build_capped_scorer(self, max_size: int, ml_set: MLSet) -> PenalizedScorer:
        k, dims = ml_set.selected_sizes, ml_set.dimensions
        harmonic = np.cumsum(np.where(k > 0, 1 / np.maximum(k, 1), 0.0))
        penalty = 2 * dims.n ** (1 / 3) * harmonic
        return PenalizedScorer(dims.scale, np.where(ml_set.sizes <= max_size, penalty, np.inf))

    def compute_cutoff_bounds(self, ml_set: MLSet) -> Floats:
        aic_bounds = AIC().compute_cutoff_bounds(ml_set)
        return np.maximum(super().compute_cutoff_bounds(ml_set), aic_bounds)

    def select_at_bounds(self, ml_set: MLSet) -> Choice:
        scores = self._build_capped_scorer(len(ml_set.loss), ml_set).to_score(ml_set.bound)
        values = self.to_reported_values(scores, ml_set.dimensions)
        return Choice(int(scores.argmin()), float(values.min()))

    def is_choice_proven(self, ml_set: MLSet) -> bool:
        """Check that any size AIC can still select is >= the choice and admits no better model."""
        size = self.select_incumbent(ml_set).size
        if size is None or not ml_set.proven[size]:
            return False
        is_improvable = ml_set.find_improvable_sizes(AIC().compute_cutoff_bounds(ml_set))
        aic_sizes = [AIC().select_incumbent(ml_set).size or 0, *np.flatnonzero(is_improvable)]
        scorer = self._build_capped_scorer(np.max(aic_sizes), ml_set)
        is_competing = ml_set.bound < scorer.to_loss(scorer.to_score(ml_set.loss)[size])
        is_competing[size] = False
        return bool(np.min(aic_sizes) >= size and not is_competing.any())


@dataclass(frozen=True, eq=False)
class Penalty(PenalizedCriterion):
    """A user-defined penalty: minimise -2 loglik + f(k).

    Parameters
    ----------
    f
        Takes the size minus any kept columns, as an int, and returns a number; ``inf`` excludes the
        size. It is called only for sizes that have an admissible model.
    name
        The criterion's label in tables.

    Examples
    --------
    >>> Penalty(lambda k: 3 * k, name="3k").format_label()
    '3k'
    """

    f: Callable[[int], float]
    name: str = "Penalty"

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise CmcError(
                f"Penalty takes a function of the size, such as lambda k: 3 * k, not {self.f!r}"
            )
        if not isinstance(self.name, str):
            raise CmcError(f"Penalty's name must be a string, such as '3k', not {self.name!r}")

    def format_label(self, prefix: str = "") -> str:
        return prefix * (self.name == "Penalty") + self.name

    def compute_penalty(self, ml_set: MLSet) -> Floats:
        counts, k0 = ml_set.dimensions.counts.by_size, ml_set.dimensions.k0
        penalties = np.full_like(ml_set.loss, np.inf)
        for size, loss in enumerate(ml_set.loss[k0:], k0):
            if np.isfinite(loss) or any(counts[size : size + 1]):
                penalties[size] = self._evaluate_penalty(size - k0)
        return penalties

    def _evaluate_penalty(self, size: int) -> float:
        try:
            value = self.f(size)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise CmcError(
                f"the penalty failed at size {size} ({error}); it must take one argument, the "
                "size, and return a number or inf for every size from 0 up"
            ) from error
        if not (is_number(value) or (isinstance(value, Real) and value in (np.inf, False, True))):
            raise CmcError(f"the penalty of size {size} is {value!r}; it must be a number or inf")
        return float(value)
