"""Profile likelihood intervals.

R profiles each coefficient on a grid and interpolates. The same grid and spline reproduce its
values. Where the interpolated limit is inaccurate, as near separation, root finding replaces it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import special
lazy from scipy.interpolate import make_interp_spline
lazy from scipy.optimize import brentq

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmProblem, TrialPoint
from cmcformula.likelihoods.glm.results.profile_path import ProfilePath
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.results.fitted import GlmFitted

type Profile = Callable[[float], float]

_GRID_STEPS = 9
# The interpolated limit is accepted if its signed root deviance is this close to the target.
_INTERPOLATION_ERROR = 0.01
_MAX_DOUBLINGS = 14
_INFEASIBLE_VALUE = 1e6


def compute_profile_intervals(model: GlmFitted, level: float) -> Floats:
    """Compute the lower and upper limit of each coefficient; NaN if it is aliased."""
    estimate, limits = model.estimate, np.full((len(model.is_estimable), 2), np.nan)
    cutoff, tail = special.ndtri((1 + level) / 2), (1 - level) / 8
    if model.family.name in ("binomial", "poisson"):
        max_root = special.ndtri(1 - tail)
    else:
        # R's degrees of freedom include aliased columns; the grid affects the fifth digit.
        max_root = special.stdtrit(max(model.obs.n - len(model.is_estimable), 1), 1 - tail)
    if np.isnan(estimate.dispersion):
        return limits
    optimum, obs = None, model.obs.drop_zero_weights()
    if not (estimate.separation or estimate.on_boundary or model.family.is_least_squares):
        x = model.x if obs is model.obs else model.x[model.obs.weights > 0]
        with np.errstate(all="ignore"):
            problem = GlmProblem.from_rows(x, obs, estimate.family)[0]
            optimum = TrialPoint(problem, estimate.coef[model.is_estimable])
    for j in np.flatnonzero(model.is_estimable).tolist():
        centre, error = estimate.coef[j], model.inference.std_errors[j]
        if model.family.is_least_squares or error == 0:
            limits[j] = centre - cutoff * error, centre + cutoff * error
            continue
        profile, step = _make_profile(model, j, optimum), error
        if estimate.separation and estimate.separation.columns[j]:
            step = max(abs(centre) / 8, 1 / np.abs(model.matrix.values[:, j]).max())
        else:
            limits[j] = _interpolate_limits(profile, centre, error, max_root, cutoff)
        for side, sign in enumerate((-1, 1)):
            limit = limits[j, side]
            if np.isnan(limit) or abs(profile(limit) - sign * cutoff) > _INTERPOLATION_ERROR:
                limits[j, side] = solve_profile_limit(profile, centre, sign * step, cutoff)
    return limits


def _make_profile(model: GlmFitted, j: int, centre: TrialPoint | None) -> Profile:
    """Return the signed root of the scaled deviance increase, as a function of coefficient `j`."""
    estimate, x = model.estimate, model.matrix.values
    is_free = model.is_estimable & (np.arange(len(model.is_estimable)) != j)
    index = int(model.is_estimable[:j].sum())
    path = ProfilePath(centre, estimate.factor, estimate.dispersion, index) if centre else None

    def compute_root(value: float) -> float:
        shift = value - estimate.coef[j]
        if not path or (deviance := path.compute_deviance(shift)) is None:
            start = np.delete(path.extrapolate_coef(shift), index) if path else None
            obs = replace(model.obs, offset=model.obs.offset + value * x[:, j])
            try:
                deviance = fit_glm(x[:, is_free], obs, estimate.family, start).deviance
            except CmcError:
                return float(np.copysign(_INFEASIBLE_VALUE, shift))
        increase = deviance - estimate.deviance
        return float(np.copysign(np.sqrt(max(increase, 0) / estimate.dispersion), shift))

    return compute_root


def _interpolate_limits(
    profile: Profile, centre: float, error: float, max_root: float, cutoff: float
) -> Floats:
    if not np.isfinite(max_root * error):
        return np.full(2, np.nan)
    points = {0.0: 0.0}
    for sign in (-1, 1):
        for step in sign * max_root / 5 * np.arange(1, _GRID_STEPS + 1):
            points[step] = profile(centre + step * error)
            if abs(points[step]) >= max_root:
                break
    steps, roots = np.array(sorted(points.items())).T
    if len(steps) < 4:
        return np.full(2, np.nan)
    grid = np.linspace(steps[0], steps[-1], 3 * len(steps))
    # In R's "fmm" spline, each end has the third derivative of a cubic on four knots.
    cubics = (np.polyfit(steps[end], roots[end], 3) for end in (slice(4), slice(-4, None)))
    curve = make_interp_spline(steps, roots, bc_type=[[(3, 6 * c[0])] for c in cubics])(grid)
    return centre + error * np.interp([-cutoff, cutoff], curve, grid, np.nan, np.nan)


def solve_profile_limit(profile: Profile, centre: float, step: float, cutoff: float) -> float:
    """Solve abs(profile(value)) = `cutoff`, from `centre` in the direction of `step`."""

    def compute_excess(steps: float) -> float:
        return abs(profile(centre + steps * step)) - cutoff if steps else -cutoff

    inside = 0.0
    for outside in 2.0 ** np.arange(_MAX_DOUBLINGS):
        if compute_excess(outside) > 0:
            return centre + step * brentq(compute_excess, inside, outside, xtol=1e-7)
        inside = outside
    return float(np.copysign(np.inf, step))
