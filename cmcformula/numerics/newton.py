"""Newton's method with a line search, for any class of model.

A model supplies `evaluate`, which maps coefficients to a `NewtonIterate`. `compute_step` is called
only on accepted iterates, so derivatives should be computed lazily. A loss is on the scale of
-2 loglik, and is infinite or NaN outside the model's domain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from cmcformula.numerics.linalg import Floats

_MIN_STEP_LENGTH, _MAX_STEP_LENGTH = 1e-24, 64.0
# In a Hessian with a unit diagonal, an eigenvalue below this is dominated by rounding error.
_MIN_CURVATURE = 1e-13


class NewtonStep(NamedTuple):
    """A proposed change of the coefficients.

    Attributes
    ----------
    predicted_decrease
        The decrease in the loss that the quadratic model predicts for the full `direction`.
    max_fraction
        The fraction of `direction` to try first.
    blocks_convergence
        Whether the iterate is known not to be optimal, however small `predicted_decrease` is.
    can_backtrack
        Whether a fraction of `direction` is a valid step.
    """

    direction: Floats
    predicted_decrease: float
    max_fraction: float = 1.0
    blocks_convergence: bool = False
    can_backtrack: bool = True


class NewtonIterate(Protocol):
    @property
    def coef(self) -> Floats: ...

    @property
    def loss(self) -> float: ...

    def compute_step(self, damping: float, /) -> NewtonStep:
        """Return the next step. `damping`, from 0 to `NewtonOptions.damping`, regularises it."""


@dataclass(frozen=True)
class NewtonOptions:
    """The step acceptance rule and the stopping criterion.

    Attributes
    ----------
    acceptance
        "finite" accepts any finite loss and "monotone" any that does not increase; as in R, both
        stop on a small change. "armijo" requires a sufficient decrease, and stops on a small
        predicted decrease.
    tolerance, loss_offset
        A change is small if it is at most tolerance * (abs(loss) + loss_offset).
    damping
        The initial damping, which decays as full steps succeed and is 0 at convergence.
    """

    acceptance: Literal["finite", "monotone", "armijo"]
    tolerance: float
    loss_offset: float
    max_iterations: int
    damping: float = 0.0

    def compute_loss_scale(self, loss: float) -> float:
        return abs(loss) + self.loss_offset


GLM_FIT_OPTIONS = NewtonOptions("finite", 1e-8, 0.1, 25)
COXPH_OPTIONS = NewtonOptions("monotone", 1e-9, 0.0, 20)
STRICT_OPTIONS = NewtonOptions("armijo", 1e-12, 0.1, 400)


class NewtonResult[P](NamedTuple):
    """The `last` and `previous` accepted iterates, and the `best` one after the start.

    `backtracked` is whether the line search shortened any step.
    """

    last: P
    previous: P
    best: P
    iterations: int
    converged: bool
    backtracked: bool


@np.errstate(all="ignore")
def minimize_loss[P: NewtonIterate](
    evaluate: Callable[[Floats], P], start: P, options: NewtonOptions
) -> NewtonResult[P]:
    """Minimise the loss from `start`. If its loss is not finite, return it as unconverged."""
    point = previous = best = start
    iterations, damping, converged, backtracked = 0, options.damping, False, False
    while np.isfinite(point.loss) and iterations < options.max_iterations:
        iterations += 1
        step, max_loss = point.compute_step(damping), point.loss
        scale = options.compute_loss_scale(point.loss)
        if options.acceptance == "armijo":
            # Rounding error can stall the line search just above the tolerance.
            converged = (
                step.predicted_decrease <= 1e-7 * scale + 1e-3 * options.loss_offset
                and not step.blocks_convergence
            )
            tolerance = options.tolerance * scale
            if not step.max_fraction * step.predicted_decrease > tolerance:
                if damping:
                    damping = 0.0
                    continue
                if not (step.blocks_convergence or step.predicted_decrease > tolerance):
                    break
                max_loss += tolerance  # the step is required, but its decrease is negligible
        length, trial = _run_line_search(evaluate, point.coef, step, max_loss, options)
        backtracked |= length < 1
        if trial is None:
            break
        previous, point = point, trial
        best = point if best is start or point.loss <= best.loss else best
        damping = damping / 10 if length >= 1 else min(100 * damping + 1e-6, options.damping)
        max_change = options.tolerance * options.compute_loss_scale(point.loss)
        if options.acceptance != "armijo" and abs(point.loss - previous.loss) <= max_change:
            converged = True
            break
    return NewtonResult(point, previous, best, iterations, bool(converged), backtracked)


def _run_line_search[P: NewtonIterate](
    evaluate: Callable[[Floats], P],
    coef: Floats,
    step: NewtonStep,
    max_loss: float,
    options: NewtonOptions,
) -> tuple[float, P | None]:
    """Halve the step until `options` accepts it, or double it while the loss decreases."""
    fraction, is_armijo = step.max_fraction, options.acceptance == "armijo"
    scale = options.compute_loss_scale(max_loss)
    if is_armijo and fraction * step.predicted_decrease > 1e3 * scale:
        fraction = 1e3 * scale / step.predicted_decrease  # the curvature is nearly zero
    direction, decrease = fraction * step.direction, fraction * step.predicted_decrease
    max_increase = np.inf if options.acceptance == "finite" else options.tolerance * scale
    length, trial = 1.0, evaluate(coef + direction)
    if not step.can_backtrack:
        return length, trial if np.isfinite(trial.loss) else None
    while not (
        -np.inf < trial.loss - max_loss < (-0.1 * length * decrease if is_armijo else max_increase)
    ):
        length /= 2
        is_stalled = length < _MIN_STEP_LENGTH or (coef + length * direction == coef).all()
        if is_stalled or not np.isfinite(direction).all():
            return length, None
        trial = evaluate(coef + length * direction)
    # An actual decrease above the predicted `decrease` means that the step is too short.
    while is_armijo and 1 <= length < _MAX_STEP_LENGTH and trial.loss - max_loss < -1.2 * decrease:
        longer = evaluate(coef + 2 * length * direction)
        if not -np.inf < longer.loss < trial.loss:
            break
        length, trial = 2 * length, longer
    return length, trial


def compute_newton_step(gradient: Floats, hessian: Floats) -> NewtonStep:
    """Return the Newton step, computed on the Hessian scaled to a unit diagonal.

    Eigenvalues are replaced by their absolute values, with a minimum of `_MIN_CURVATURE`.
    """
    if not (gradient.size and np.isfinite(hessian).all()):
        return NewtonStep(np.zeros_like(gradient), np.nan if gradient.size else 0.0)
    scales = np.sqrt(np.abs(hessian.diagonal()))
    scales[scales < 1e-75] = 1e-75
    scaled, slope = hessian / scales / scales[:, None], gradient / scales
    factor, failed = lapack.dpotrf(scaled)
    if not failed and factor.diagonal().min() ** 2 > 1e3 * _MIN_CURVATURE:
        direction = lapack.dpotrs(factor, slope)[0]
    else:
        values, vectors = np.linalg.eigh(scaled)
        direction = vectors @ (slope @ vectors / np.maximum(np.abs(values), _MIN_CURVATURE))
    return NewtonStep(-direction / scales, float(slope @ direction) / 2)
