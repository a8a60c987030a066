"""Profile one coefficient by Newton steps that reuse the information matrix at the estimate.

Such a step needs no new cross-products. One or two are enough where the likelihood is nearly
quadratic, as it is on tall data.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from cmcformula.likelihoods.glm.fitting.problem import TrialPoint
from cmcformula.numerics.linalg import Floats, solve_upper
from cmcformula.numerics.newton import STRICT_OPTIONS, NewtonStep, minimize_loss

_NEWTON_OPTIONS = replace(STRICT_OPTIONS, tolerance=0.0, loss_offset=0.0, max_iterations=12)
# The maximum predicted decrease at convergence (dispersion 1). It is subtracted from the deviance.
_CONVERGENCE_TOLERANCE = 1e-8
# If a linear predictor changes by this much, the reused information predicts that decrease poorly.
_MAX_SHIFT = 5.0


class ProfilePath:
    """Profiles coefficient `index` from `centre`, whose information has the triangular `factor`."""

    def __init__(self, centre: TrialPoint, factor: Floats, dispersion: float, index: int) -> None:
        self.centre, self.factor, self.index = centre, factor, index
        self.min_decrease = max(_CONVERGENCE_TOLERANCE * dispersion, 1e-14 * centre.deviance)
        self.normal = solve_upper(factor, np.eye(1, len(factor), index)[0], transposed=True)
        self._tangent = solve_upper(factor, self.normal) / (self.normal @ self.normal)
        # Maps each solved shift to (solution - tangent approximation) / shift^2.
        self._corrections: dict[float, Floats] = {}

    def extrapolate_coef(self, shift: float) -> Floats:
        return self.centre.coef + shift * self._tangent

    @np.errstate(all="ignore")
    def compute_deviance(self, shift: float) -> float | None:
        """Compute the profile deviance at `shift`; None if the steps do not converge."""
        nearest = sorted(self._corrections, key=lambda known: abs(known - shift))[:3]
        curvature = sum(
            self._corrections[a] * math.prod((shift - b) / (a - b) for b in nearest if b != a)
            for a in nearest
        )
        evaluate, line = partial(_ConstrainedIterate, self), self.extrapolate_coef(shift)
        point = minimize_loss(evaluate, evaluate(line + shift**2 * curvature), _NEWTON_OPTIONS).last
        eta_shift = np.abs(point.eta - self.centre.eta).max()
        if not (point.predicted_decrease < self.min_decrease and eta_shift < _MAX_SHIFT):
            return None
        if shift:
            self._corrections[shift] = (point.coef + point.direction - line) / shift**2
        return point.deviance - point.predicted_decrease


class _ConstrainedIterate(TrialPoint):
    def __init__(self, path: ProfilePath, coef: Floats) -> None:
        super().__init__(path.centre.problem, coef)
        self.path, self.predicted_decrease = path, np.inf

    def compute_step(self, damping: float, /) -> NewtonStep:
        path, normal = self.path, self.path.normal
        gradient = self.problem.x.rmatvec(self.problem.obs.weights * next(self.derivatives))
        rotated = solve_upper(path.factor, gradient, transposed=True)
        rotated -= normal * (normal @ rotated) / (normal @ normal)
        self.direction = -solve_upper(path.factor, rotated)
        self.predicted_decrease = decrease = float(rotated @ rotated)
        self.direction[path.index] = 0
        return NewtonStep(self.direction, 0.0 if decrease < path.min_decrease else decrease)
