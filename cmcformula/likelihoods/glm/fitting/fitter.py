"""The GLM fitter. It returns R's result where R finds the maximum, and otherwise the maximum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.links import EPS, MIN_LOG_MEAN
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.fisher import run_fisher_scoring
from cmcformula.likelihoods.glm.fitting.newton import TINY, find_boundary_sides, maximize_likelihood
from cmcformula.likelihoods.glm.fitting.problem import (
    GlmEstimate,
    GlmOptimum,
    GlmProblem,
    TrialPoint,
)
from cmcformula.likelihoods.glm.fitting.separation import (
    NEGLIGIBLE_SCORE,
    build_recession_constraints,
)
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)
from cmcformula.numerics.newton import GLM_FIT_OPTIONS
from cmcformula.numerics.separation import ReducedFit, Reduction, Separation, fit_limit
from cmcformula.numerics.sparse_matrix import HybridMatrix

# Within this distance of 0 or 1, a probability is too imprecise to compute the deviance from.
_SATURATION_TOLERANCE = 1e-6


def solve_problem(problem: GlmProblem, start: Floats | None) -> GlmEstimate:
    """Fit independent columns. If there are several local maxima, return the best one found."""
    scoring, backtracked = run_fisher_scoring(problem, start)
    best = _continue_with_newton(problem, scoring, start)
    if problem.family.is_convex:
        return best
    if backtracked:
        # R's non-monotone steps can reach a better local maximum.
        scoring = run_fisher_scoring(problem, start, GLM_FIT_OPTIONS)[0]
        r_fit = _continue_with_newton(problem, scoring, start)
        slack = problem.compute_slack(best.deviance)
        if r_fit.deviance - best.deviance < (slack if r_fit.converged else -slack):
            best = r_fit
    if start is not None or best.separation:
        return best
    # R's start can lead to a local maximum; a constant mean often leads to a different one.
    known = best if best.converged and not best.on_boundary else None
    other = maximize_likelihood(problem, None, known)
    is_better = other.deviance < best.deviance - 50 * problem.compute_slack(best.deviance)
    return _build_estimate(problem, other, 0) if other.converged and is_better else best


@np.errstate(all="ignore")
def fit_glm(
    x: Floats,
    obs: Observations,
    family: Family,
    start: Floats | None = None,
    solver: Callable[[GlmProblem, Floats | None], GlmEstimate] = solve_problem,
) -> GlmEstimate:
    """Fit a GLM by maximum likelihood, like R's ``glm.fit``.

    `start` holds optional starting coefficients, with 0 or NaN for unknown ones. No warning is
    emitted: the estimate records any problem. Raises CmcError only if no coefficients give valid
    means. A family with an unknown theta needs a `solver` that estimates it.
    """
    active, rows = obs.drop_zero_weights(), obs.weights > 0
    problem, groups = GlmProblem.from_rows(x if active is obs else x[rows], active, family)
    keep = find_independent_columns(problem.x.compute_factor(problem.obs.weights))
    if not keep.all():
        problem = replace(problem, x=HybridMatrix(problem.x.values[:, keep]))
    best = solver(problem, None if start is None else np.nan_to_num(start[keep]))
    best = _remove_clipping(problem, best)
    family, separation, rank = best.family, best.separation, problem.x.p

    row_index = slice(None) if groups is None else groups
    eta, mu, weights = best.eta[row_index], best.mu[row_index], best.working_weights[row_index]
    if groups is not None:
        weights = weights * (active.weights / problem.obs.weights[groups])
    dispersion = 1.0
    if problem.family.has_t_tests:
        pearson = float(weights @ family.compute_working_values(active, eta, mu)[0] ** 2)
        dispersion = pearson / (obs.n - rank) if obs.n > rank else np.nan
    if active is not obs:
        eta = x @ _scatter_values(best.coef, keep, 0.0) + obs.offset
        mu, weights = family.link.linkinv(eta), _scatter_values(weights, rows, 0.0)
    if separation:
        separation = Separation(
            _scatter_values(separation.rows[row_index], rows, False),
            _scatter_values(separation.direction, keep, 0.0),
            _scatter_values(separation.columns, keep, False),
        )
    coef, iterations = _scatter_values(best.coef, keep, np.nan), best.iterations if rank else 0
    loglik = float(family.compute_loglik(active, best.deviance))
    best = replace(best, coef=coef, eta=eta, mu=mu, working_weights=weights, separation=separation)
    return replace(best, loglik=loglik, dispersion=dispersion, iterations=iterations)


def _scatter_values(values: np.ndarray, mask: Mask, fill: float) -> np.ndarray:
    scattered = np.full(len(mask), fill)
    scattered[mask] = values
    return scattered


def _continue_with_newton(
    problem: GlmProblem, scoring: GlmEstimate | None, start: Floats | None
) -> GlmEstimate:
    """Continue from the last scoring iterate to the maximum, or to its limit under separation."""
    if scoring and (problem.family.is_least_squares or _is_interior_maximum(problem, scoring)):
        return scoring if scoring.converged else replace(scoring, converged=True)
    guess, start = (scoring.coef, scoring.coef) if scoring else (None, start)
    constraints = build_recession_constraints(problem.x, problem.obs, problem.family, guess)
    limit = fit_limit(constraints, guess, partial(_fit_reduced, problem, start))
    best = replace(limit.result, coef=limit.coef)
    if scoring and scoring.deviance - best.deviance <= problem.compute_slack(best.deviance):
        estimate = replace(scoring, deviance=best.deviance, converged=best.converged)
    else:
        estimate = _build_estimate(problem, best, scoring.iterations if scoring else 0)
    return replace(estimate, separation=limit.separation, on_boundary=best.on_boundary)


def _build_estimate(problem: GlmProblem, best: GlmOptimum, earlier_iterations: int) -> GlmEstimate:
    x, obs, family = problem.x, problem.obs, problem.family
    eta, (lower, upper) = x.matvec(best.coef) + obs.offset, family.eta_range
    # At a boundary optimum, rounding error can put eta just outside the domain.
    eta = np.minimum(np.where(eta > lower, eta, lower + EPS * np.abs(eta).max()), upper - EPS)
    mu = family.link.linkinv(eta)
    weights = family.compute_working_values(obs, eta, mu)[1]
    best = replace(best, iterations=earlier_iterations + best.iterations)
    return GlmEstimate(family, eta, mu, x.compute_factor(weights), weights, **vars(best))


def _is_interior_maximum(problem: GlmProblem, scoring: GlmEstimate) -> bool:
    """Return whether another scoring step is negligible, in the deviance and in each row's eta."""
    if not scoring.converged:
        return False
    x, obs, family = problem.x, problem.obs, problem.family
    residuals, weights = family.compute_working_values(obs, scoring.eta, scoring.mu)
    score = weights * residuals
    rotated = solve_upper(scoring.factor, x.rmatvec(score), transposed=True)
    is_stationary = rotated @ rotated <= problem.compute_slack(scoring.deviance)
    if not is_stationary or _is_clipped(obs, family, scoring):
        return False
    eta_step = x.matvec(solve_upper(scoring.factor, rotated))
    if family.is_gaussian and (obs.y <= 0).any():
        return bool(np.abs(eta_step * family.link.mu_eta(scoring.eta) / scoring.mu).max() < 0.01)
    can_separate = problem.recession_signs != 0
    can_diverge = can_separate | (find_boundary_sides(problem) != 0)
    if (can_diverge & (np.abs(eta_step) > 0.01 * np.abs(residuals))).any():
        return False
    # Rows with negligible scores can be ignored if the other rows determine every coefficient.
    has_score = ~can_separate | (np.abs(score) > NEGLIGIBLE_SCORE * np.abs(score).max())
    return bool(has_score.all()) or problem.has_full_rank(has_score)


def _is_clipped(obs: Observations, family: Family, scoring: GlmEstimate) -> bool:
    """Return whether clipping or rounding of the means understates some row's deviance."""
    if family.distribution == "binomial":
        low, high = scoring.mu < _SATURATION_TOLERANCE, scoring.mu > 1 - _SATURATION_TOLERANCE
        return bool((obs.y[low] > 0).any() or (obs.y[high] < 1).any())
    return family.link.power == 0 and bool(obs.y[scoring.eta < MIN_LOG_MEAN].any())


def _remove_clipping(problem: GlmProblem, best: GlmEstimate) -> GlmEstimate:
    """Give rows with clipped means their exact weights, if they have non-negligible leverage."""
    x, obs, family = problem.x, problem.obs, best.family
    if family.distribution == "binomial":
        clipped = np.abs(obs.y - best.mu) <= 2 * EPS
    else:
        clipped = (best.eta < MIN_LOG_MEAN) & (family.link.power == 0)
    if best.separation:
        clipped &= ~best.separation.rows
    if not clipped.any():
        return best
    whitened = solve_upper(best.factor, x.values[clipped].T, transposed=True)
    if not best.working_weights[clipped] @ (whitened**2).sum(axis=0) > 1e-6:
        return best
    *_, curvature = family.make_half_deviance(obs.y)(family.link, best.eta)
    exact = obs.weights * np.abs(curvature) + TINY
    weights = np.where(clipped, exact, best.working_weights)
    return replace(best, factor=x.compute_factor(weights), working_weights=weights)


def _fit_reduced(
    problem: GlmProblem,
    start: Floats | None,
    separation: Separation | None,
    reduction: Reduction | None,
) -> ReducedFit[GlmOptimum]:
    """Fit the rows that are not separated. At the limit, the other rows add no deviance."""
    if not (separation and reduction):
        return ReducedFit(best := maximize_likelihood(problem, start), best.coef)
    (is_removed, keep, factor), coef = reduction, np.zeros(problem.x.p)
    best = GlmOptimum(coef, 0.0, 0, True)
    if not is_removed.all():
        if start is not None:
            rank, projected = keep.sum(), compute_r_factor([factor[:, keep], factor @ start])
            start = solve_upper(projected[:rank, :rank], projected[:rank, rank])
        best = maximize_likelihood(problem.take(~is_removed, keep), start)
        coef[keep] = best.coef
    separated = problem.take(is_removed, np.ones_like(keep))
    tolerance = problem.compute_slack(best.deviance) / 10
    # The direction changes each separated eta by at least 1, and an outlier's by much more.
    max_slope = np.abs(separated.x.matvec(separation.direction)).max()
    lengths = 1.5 ** np.arange(60 + np.log(max_slope) / np.log(1.5)) / max_slope
    return ReducedFit(best, coef, lengths, lambda c: TrialPoint(separated, c).deviance <= tolerance)
