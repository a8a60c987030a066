"""The data of one GLM fit, its loss at trial coefficients, and its estimate."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.glm.families.deviance import HalfDeviance
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, Ints, find_independent_columns, solve_upper
from cmcformula.numerics.newton import GLM_FIT_OPTIONS
from cmcformula.numerics.separation import Separation
from cmcformula.numerics.sparse_matrix import MIN_TALL_ROWS, HybridMatrix, find_duplicate_rows


@dataclass(frozen=True)
class GlmOptimum:
    """The final iterate of an optimiser."""

    coef: Floats
    deviance: float
    iterations: int
    converged: bool
    on_boundary: bool = False


@dataclass(frozen=True)
class GlmEstimate(Estimate):
    """A fitted GLM, as arrays. Solvers leave `loglik` and `dispersion` to `fit_glm`.

    Attributes
    ----------
    factor
        R of the QR decomposition of the estimable columns, weighted by `working_weights`.
    family
        The family that was fitted, with theta filled in if it was estimated.
    separation
        None unless some coefficients are infinite.
    on_boundary
        Whether some mean lies on the boundary of the family's domain.
    """

    family: Family
    eta: Floats
    mu: Floats
    factor: Floats
    working_weights: Floats
    dispersion: float = 1.0
    separation: Separation | None = None
    on_boundary: bool = False
    loglik: float = field(default=np.nan, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "unbounded", self.separation is not None)

    @property
    def theta(self) -> float | None:
        return self.family.theta

    @property
    def root(self) -> Floats:
        """A square root of the estimable coefficients' covariance, at a dispersion of 1."""
        return solve_upper(self.factor, np.eye(self.factor.shape[1]))


@dataclass(frozen=True, eq=False)
class GlmProblem:
    """A GLM's rows with positive weights.

    `mustart` is R's starting means. `deviance_offset` is added to the deviance in relative
    convergence tests; it is R's 0.1, scaled to the units of the response and weights.
    """

    x: HybridMatrix
    obs: Observations
    family: Family
    mustart: Floats
    deviance_offset: float

    @classmethod
    def from_rows(cls, x: Floats, obs: Observations, family: Family) -> tuple[Self, Ints | None]:
        """Return the problem and each row's index in it. Merging duplicates changes no iterate."""
        mustart, groups = family.compute_starting_means(obs), None
        deviance_offset = _compute_deviance_offset(obs, family)
        is_tall = len(x) >= MIN_TALL_ROWS
        if is_tall and (duplicates := find_duplicate_rows(x, obs.y, obs.offset, mustart)):
            representatives, groups = duplicates
            weights = np.bincount(groups, obs.weights).astype(float)
            obs = replace(obs.take(representatives), weights=weights)
            x, mustart = x.T[:, representatives].T, mustart[representatives]
        return cls(HybridMatrix(x), obs, family, mustart, deviance_offset), groups

    def take(self, rows: Mask, columns: Mask) -> Self:
        x = self.x.take(rows, columns)
        return replace(self, x=x, obs=self.obs.take(rows), mustart=self.mustart[rows])

    @cached_property
    def half_deviance(self) -> HalfDeviance:
        return self.family.make_half_deviance(self.obs.y)

    @cached_property
    def recession_signs(self) -> Floats:
        return self.family.compute_recession_signs(self.obs)

    def has_full_rank(self, rows: Mask) -> bool:
        return bool(find_independent_columns(self.x.compute_factor(rows.astype(float))).all())

    def compute_slack(self, deviance: float) -> float:
        """Return the expected bound on the excess `deviance` at `GLM_FIT_OPTIONS.tolerance`."""
        return 2 * GLM_FIT_OPTIONS.tolerance * (deviance + self.deviance_offset)


class TrialPoint:
    """Coefficients with their exact deviance, which is infinite if any mean is invalid.

    `derivatives` yields the first, then the second, derivative of each row's loss in `eta`.
    """

    def __init__(self, problem: GlmProblem, coef: Floats, eta: Floats | None = None) -> None:
        self.problem, self.coef, family = problem, coef, problem.family
        self.eta = eta = problem.x.matvec(coef) + problem.obs.offset if eta is None else eta
        self.derivatives = problem.half_deviance(family.link, eta)
        deviance = 2 * float(problem.obs.weights @ next(self.derivatives))
        lower, upper = family.eta_range
        valid = (lower == -np.inf or eta.min() > lower) and (upper == np.inf or eta.max() < upper)
        self.deviance = self.loss = deviance if valid and deviance < np.inf else np.inf

    @cached_property
    def mu(self) -> Floats:
        return self.problem.family.link.linkinv(self.eta)

    @cached_property
    def working_values(self) -> tuple[Floats, Floats]:
        return self.problem.family.compute_working_values(self.problem.obs, self.eta, self.mu)


def _compute_deviance_offset(obs: Observations, family: Family) -> float:
    if family.name == "quasibinomial":
        # For rare events, both the deviance and the dispersion scale with the event rate.
        rate = min(obs.weights @ obs.y, obs.weights @ (1 - obs.y)) / len(obs.y)
        return 0.1 * min(1.0, float(rate or obs.weights.mean()))
    if family.distribution != "power" or family.name == "poisson":
        return 0.1 * min(1.0, float(obs.weights.mean()))
    return 1e-12 * float(obs.weights @ np.abs(obs.y) ** (2 - family.power)) or 0.1
