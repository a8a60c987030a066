"""Joint estimation of the coefficients and theta, like ``MASS::glm.nb``."""

from dataclasses import replace
from functools import partial

from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm, solve_problem
from cmcformula.likelihoods.glm.fitting.newton import refine_optimum
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate, GlmProblem
from cmcformula.likelihoods.negative_binomial.theta import ThetaLikelihood, maximize_profile
from cmcformula.numerics.linalg import Floats


def fit_with_theta(
    x: Floats,
    obs: Observations,
    family: Family,
    start: Floats | None = None,
    near: float | None = None,
) -> GlmEstimate:
    """Fit as `fit_glm` does, with theta estimated.

    If `near` is given, theta is the local maximum reached from that value, which is faster but may
    not be the global maximum.
    """
    return fit_glm(x, obs, family, start, partial(_solve_with_theta, near=near))


def _solve_with_theta(problem: GlmProblem, start: Floats | None, near: float | None) -> GlmEstimate:
    counts = ThetaLikelihood(problem.obs)

    def refit(theta: float, last: GlmEstimate | None) -> tuple[float, Floats, GlmEstimate]:
        coef = start if last is None else None if last.separation else last.coef
        fit = solve_problem(replace(problem, family=replace(problem.family, theta=theta)), coef)
        return fit.deviance, fit.mu, fit

    tolerance = 1e-12 * problem.deviance_offset
    best, converged = maximize_profile(counts, refit, near or counts.max_theta, tolerance)
    if near is None:
        # The profile can have maxima both near the Poisson limit (R's start) and at small theta.
        if problem.family.is_convex and not best.fit.separation:
            start = best.fit.coef
        other, other_converged = maximize_profile(counts, refit, 0.1, tolerance, known=best.theta)
        if other.loss < best.loss - 2e-8:
            best, converged = other, other_converged
    fit = best.fit
    if not (fit.separation or fit.on_boundary or best.theta == counts.max_theta):
        # R's extra alternations converge the coefficients beyond the IRLS tolerance.
        problem = replace(problem, family=fit.family)
        fit = solve_problem(problem, refine_optimum(problem, fit.coef))
    return fit if converged else replace(fit, converged=False)
