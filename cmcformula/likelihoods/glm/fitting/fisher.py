"""Fisher scoring with R's starting values and stopping rule.

R computes standard errors from the weights of the penultimate iteration, so its printed digits
can be matched only by taking the same steps.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from cmcformula.likelihoods.glm.fitting.problem import (
    GlmEstimate,
    GlmOptimum,
    GlmProblem,
    TrialPoint,
)
from cmcformula.numerics.linalg import Floats, solve_upper
from cmcformula.numerics.newton import GLM_FIT_OPTIONS, NewtonOptions, NewtonStep, minimize_loss

# R accepts a step that increases the deviance, and can then diverge.
MONOTONE_OPTIONS = replace(GLM_FIT_OPTIONS, acceptance="monotone")


def run_fisher_scoring(
    problem: GlmProblem, start: Floats | None, options: NewtonOptions = MONOTONE_OPTIONS
) -> tuple[GlmEstimate | None, bool]:
    """Return the iterate at which R stops, and whether any step was shortened.

    The iterate is None if R would require starting values. If an earlier iterate had a lower
    deviance, return that one, as unconverged.
    """
    origin = _ScoringIterate(problem, None, start)
    result = minimize_loss(partial(_ScoringIterate, problem, origin), origin, options)
    last, previous, converged = result.last, result.previous, result.converged
    if last is origin:
        return None, False
    if last.loss - result.best.loss > 2 * options.tolerance * options.compute_loss_scale(last.loss):
        last, previous, converged = result.best, result.best, False
    arrays = last.eta, last.mu, previous.factor, previous.working_values[1]
    optimum = GlmOptimum(last.coef, last.deviance, result.iterations, converged)
    return GlmEstimate(problem.family, *arrays, **vars(optimum)), result.backtracked


class _ScoringIterate(TrialPoint):
    """If `coef` is None, the iterate is R's starting means."""

    factor: Floats

    def __init__(
        self, problem: GlmProblem, origin: _ScoringIterate | None, coef: Floats | None
    ) -> None:
        self.origin, self.from_means = origin, coef is None
        eta = problem.family.link.linkfun(problem.mustart) if coef is None else None
        super().__init__(problem, np.zeros(problem.x.p) if coef is None else coef, eta)

    def compute_step(self, damping: float, /) -> NewtonStep:
        problem, (target, weights) = self.problem, self.working_values
        if self.from_means:
            target = target + self.eta - problem.obs.offset
        if self.origin and problem.family.is_least_squares:
            self.factor = self.origin.factor
            rotated = solve_upper(self.factor, problem.x.rmatvec(weights * target), transposed=True)
        else:
            self.factor, rotated = problem.x.factorize_regression(weights, target)
        # The starting means correspond to no coefficients, so the first step cannot be shortened.
        direction, decrease = solve_upper(self.factor, rotated), float(rotated @ rotated)
        return NewtonStep(direction, decrease, can_backtrack=not self.from_means)
