"""The objectives that the search minimises over sets of columns, by the dual bounds available.

| Class | Provides | Dual bound |
|---|---|---|
| `NestedObjective` | a fit | monotonicity: no submodel has a lower loss than its parent |
| `SmoothObjective` | a fit and derivatives | Wald costs, through `smooth.certificate` |
| `LeastSquaresObjective` | a triangular factor | Wald costs, which are exact |
| `ProfiledObjective` | relaxations at fixed nuisance parameters | those of the relaxations |

A loss divided by `scale` is on the -2 loglik scale. An objective must be picklable.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from cmcformula.kernels.routine import Routine
from cmcformula.numerics.linalg import Floats, Ints
lazy from cmcformula.search.smooth.columns import ColumnView
lazy from cmcformula.search.smooth.point import EvaluationPoint


def round_to_power_of_two(number: float) -> float:
    """Return the nearest power of two, by which scaling introduces no rounding error."""
    return float(2.0 ** np.round(np.log2(number)))


@dataclass(frozen=True, eq=False)
class _ObjectiveBase:
    """A model's size is the rank of its columns of `factor`, less the intercept.

    Attributes
    ----------
    factor
        A matrix with the Gram matrix of the weighted design: the intercept, if any, and then the
        columns. Any further columns are ignored, except by `LeastSquaresObjective`.
    n_rows
        The number of rows, an upper bound on the rank of any model.
    """

    factor: Floats
    has_intercept: bool
    n_rows: int


@dataclass(frozen=True, eq=False)
class LeastSquaresObjective(_ObjectiveBase):
    """The residual sum of squares of the factor's last column."""


@dataclass(frozen=True, eq=False)
class NestedObjective(_ObjectiveBase):
    """An arbitrary loss, given by a fitting function.

    Attributes
    ----------
    fit
        Takes a model's column indices, increasing and from 0 without the intercept; they may be
        aliased. Returns its loss, which is infinite if no coefficients are valid, and whether the
        fit converged. A fit that did not converge prunes nothing, and leaves its size unproven.
    is_monotone
        Whether `fit` finds the global optimum. If False, a submodel can have a lower loss than its
        parent, so every admissible model is fitted.
    scale
        A power of two.
    """

    fit: Callable[[Sequence[int]], tuple[float, bool]]
    _: KW_ONLY
    is_monotone: bool = True
    scale: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothObjective(NestedObjective):
    """A loss that is convex in its parameters; `fit` is the fallback if the Newton kernel fails.

    The parameters are indexed with the `n_extra` extra ones first, followed by the intercept, if
    any, and each recoded column, with `stride` parameters each.

    Attributes
    ----------
    x
        The design without its intercept, on the rows that the routine evaluates.
    start
        Starting values of the extra parameters and the intercept, near optimal for the null model.
    rounding_error
        The rounding error of loss / `scale`.
    barrier_gap
        If the optimum can lie on the domain boundary: an upper bound on what a logarithmic barrier
        of weight 1 adds to the minimum of loss / `scale`.
    defers_hessian
        Whether the routine implements CURVATURE, which allows steps with a cached Hessian.
    """

    x: Floats
    start: Floats
    rounding_error: float
    n_extra: int = 0
    stride: int = 1
    barrier_gap: float = 0.0
    defers_hessian: bool = False

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        """Return one worker's kernel for loss / `scale`, with the interface in `smooth.point`.

        It accesses the recoded design through `view`, with the functions of `smooth.products`.
        """
        raise NotImplementedError

    def rescale_loss(self, full_loss: float) -> Self:
        """Return the objective with a `scale` chosen from the full model's loss."""
        return self


@dataclass(frozen=True, eq=False)
class Relaxation:
    """An objective at fixed nuisance parameters, whose loss gives a bound on the profiled loss.

    The bound is ``shift + loss``, or ``shift + log_scale * ln(loss)`` if `log_scale` is not 0.
    A model's profiled loss is at most `gap` above its bound; `gap` may be infinite.
    """

    objective: Objective
    shift: float = 0.0
    gap: float = 0.0
    log_scale: float = 0.0
    nuisance: Any = None  # opaque to the search; read by the ProfiledObjective

    def to_bound(self, loss: Any) -> Any:
        with np.errstate(divide="ignore"):
            scaled = self.log_scale * np.log(np.maximum(loss, 0)) if self.log_scale else loss
        return self.shift + scaled

    def from_bound(self, bound: Floats) -> Floats:
        """Invert `to_bound`."""
        if not self.log_scale:
            return bound - self.shift
        with np.errstate(over="ignore"):
            return np.where(bound > -np.inf, np.exp((bound - self.shift) / self.log_scale), -np.inf)


type Objective = LeastSquaresObjective | NestedObjective
# Returns a `fitters.TreeFitter` for an objective on the same columns.
type FitterFactory = Callable[[Objective], Any]


@dataclass(frozen=True, eq=False)
class ProfiledObjective(NestedObjective):
    """A loss whose nuisance parameters are profiled out separately for each model.

    For every model that can be below a cutoff bound, the loss must be at least the minimum of its
    relaxations' bounds. The relaxations are searched in reverse order, and the models with a bound
    below the cutoff are refitted.
    """

    def build_relaxations(self, fitters: FitterFactory) -> Sequence[Relaxation]:
        """Return the relaxations. A subclass can use `fitters` to choose them."""
        raise NotImplementedError

    def compute_profiled_loss(
        self, model: Ints, relaxation: Relaxation, fitters: FitterFactory
    ) -> float | None:
        """Return the loss of `model` computed with `fitters`, or None to fall back on `fit`."""
        return None
