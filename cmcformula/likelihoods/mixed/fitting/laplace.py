"""Binomial and Poisson mixed models, by Laplace's approximation.

The loss is the deviance at the conditional modes u, plus u'u, plus ln|I + Λ'Z'WZΛ|. As in lme4, W
is the expected information. The gradient is exact: one additional solve accounts for the dependence
of the determinant on the modes.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.likelihoods.glm.families import deviance, losses
from cmcformula.likelihoods.glm.families.links import Link
from cmcformula.likelihoods.mixed.fitting.optimise import LocalMinimum, MixedObjectiveFunction
from cmcformula.likelihoods.mixed.fitting.scan import VarianceScan
from cmcformula.likelihoods.mixed.fitting.solution import MixedSolution
from cmcformula.likelihoods.mixed.random_effects.elimination import (
    FactorisedSystem,
    multiply_blocks,
)
from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure
from cmcformula.likelihoods.mixed.rows import MixedRows
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, find_independent_columns

LINKS = frozendict(binomial=("logit", "probit", "cloglog"), poisson=("log",))
_OUTCOMES = np.array([[1.0], [0.0]])
_MAX_STEPS = 200
_LARGE_SD, _EXTREME_SD = 1.5, 4.0  # standard deviations of the effects, on the link scale
_MIN_WEIGHT = 1e-12  # keeps Newton steps finite under separation


class _RowDerivatives(NamedTuple):
    """The conditional -2 loglik, and each row's score and information with respect to eta."""

    loss: float
    score: Floats
    observed: Floats
    expected: Floats
    expected_slope: Floats


class _ConditionalModes(NamedTuple):
    u: Floats
    rows: _RowDerivatives
    system: FactorisedSystem  # weighted by the observed information
    blocks: Floats


class _FullLaplaceFit(NamedTuple):
    """The full model's fit, and the working linear mixed model at its optimum."""

    minimum: LocalMinimum
    u: Floats
    factor: Floats  # triangular factor of the whitened columns and of Xβ
    information: Floats
    scan: VarianceScan


class LaplaceFitter:
    """Fits a binomial or Poisson mixed model to any subset of the columns of `x`.

    `obs.weights` are positive, and `saturated` is the saturated log likelihood. A parameter vector
    (`point`) is theta followed by the coefficients.
    """

    def __init__(self, x: Floats, obs: MixedRows, link: Link, saturated: float) -> None:
        self.structure = RandomStructure(obs.terms)
        order = self.structure.order
        self.x = np.ascontiguousarray(x[order].T)
        self.y, self.weights, self.offset = obs.y[order], obs.weights[order], obs.offset[order]
        self.link, self.n_theta, self.constant = link, self.structure.n_theta, -2 * saturated
        factor = compute_r_factor([x], obs.weights)
        self.independent_columns = np.flatnonzero(find_independent_columns(factor))
        self._saturated_term = deviance.compute_saturated_term(self.y, link.name != "log")

    def minimise_loss(self, columns: Ints) -> LocalMinimum:
        """Minimise -2 loglik, starting from the full model's fit projected onto `columns`."""
        full, objective = self.full_fit, _LaplaceObjective(self, columns)
        if not full.minimum.converged or objective.has_large_effects(full.minimum.point):
            return objective.minimise_multistart()
        return objective.minimise_from_full_fit(full)

    def is_unimodal(self, n_forced: int) -> bool:
        """Return whether the full model and the first `n_forced` columns each show one maximum.

        Otherwise a submodel's likelihood may exceed that of its parent's fit. If theta is large,
        restarts from multiples of it test for a spurious maximum of the Laplace approximation.
        """
        models = self.independent_columns, np.arange(n_forced)
        minima = self.full_fit.minimum, self.minimise_loss(models[1])
        if not all(minimum.is_unique for minimum in minima):
            return False
        sizes = [np.linalg.norm(minimum.point[: self.n_theta]) for minimum in minima]
        if max(sizes) < _LARGE_SD:
            return True
        for columns, minimum, size in zip(models, minima, sizes, strict=True):
            for target in (_EXTREME_SD / 2, 4 * _EXTREME_SD) if size > _LARGE_SD / 2 else ():
                start = minimum.point * target / size
                other = _LaplaceObjective(self, columns).minimise_locally(start, [minimum])
                if other.converged and abs(other.value - minimum.value) > 1e-5:
                    return False
        return True

    def profile_coefficient(self, solution: MixedSolution, j: int, value: float) -> float:
        """Return the minimum loss of the full model with coefficient `j` fixed at `value`."""
        model, others = copy.copy(self), np.delete(np.arange(len(self.x)), j)
        model.offset = self.offset + value * self.x[j]
        shift = solution.cov[:, j] / solution.cov[j, j] * (value - solution.coef[j])
        information = self.compute_information(self.initial_values[1])
        theta = self.structure.move_off_boundary(solution.theta, information)
        start = np.append(theta, (solution.coef + shift)[others])
        minimum = _LaplaceObjective(model, others).minimise_locally(start)
        if not minimum.converged:
            minimum = _LaplaceObjective(model, others).minimise_multistart()
        return minimum.value

    @np.errstate(all="ignore")
    def compute_loss_at(self, covariances: Sequence[Floats], sigma: float) -> float:
        """Return the loss with no fixed-effect columns, at the given `covariances`."""
        return _LaplaceObjective(self, np.arange(0))(self.structure.to_theta(covariances))[0]

    def refit_effects(self, y: Floats, theta: Floats) -> tuple[Floats, Floats] | None:
        """Return eta and the leverages at the conditional modes for the response `y`, with no
        fixed-effect columns; None on failure. The arrays are in the order of `structure`."""
        model, structure, lam = copy.copy(self), self.structure, self.structure.build_lambda(theta)
        model.y, model._saturated_term = (
            y,
            deviance.compute_saturated_term(y, self.link.name != "log"),
        )
        if (modes := _LaplaceObjective(model, np.arange(0)).find_modes(theta)) is None:
            return None
        system = structure.factorise_system(lam, modes.rows.expected)[0]
        variances = structure.compute_effect_variances(lam, system.compute_inverse_blocks())
        return self.offset + structure.apply_z_lambda(lam, modes.u), variances * modes.rows.expected

    def fit_columns(self, columns: Ints, warm_start: bool = False) -> MixedSolution:
        """Fit `columns` and compute all estimates. `warm_start` starts from the full model."""
        objective, n_theta = _LaplaceObjective(self, columns), self.n_theta
        minimum = self.minimise_loss(columns) if warm_start else objective.minimise_multistart()
        point = objective.refine_optimum(minimum)
        with np.errstate(all="ignore"):
            basis = objective.build_preconditioner(point)
            hessian = objective.estimate_hessian(point, basis) / 2
            loss, modes = objective(point)[0], objective.require_modes(point)
        structure, theta, weights = self.structure, point[:n_theta], modes.rows.expected
        system = structure.factorise_system(structure.build_lambda(theta), weights)[0]
        return MixedSolution(
            loss=loss,
            coef=point[n_theta:],
            cov=_compute_covariance(hessian, basis[n_theta:, n_theta:]),
            factor=structure.whiten_columns(self.x[columns], theta, weights)[0],
            sigma=1.0,
            theta=theta,
            components=structure.compute_components(theta, system, modes.u, 1.0),
            is_singular=structure.is_singular(theta),
            converged=minimum.converged,
        )

    @np.errstate(all="ignore")
    def evaluate_rows(self, eta: Floats) -> _RowDerivatives:
        """Return the conditional loss at `eta`, excluding `constant`, and its derivatives."""
        y, weights, saturated = self.y, self.weights, self._saturated_term
        if self.link.name == "log":
            mu = np.exp(eta)
            loss, g, h, _ = losses.assemble_poisson_loss(y, mu, mu - y, eta - saturated)
            observed = expected = slope = weights * h
        elif self.link.name == "logit":
            loss, g, h, p_max = losses.compute_logit_loss(y, saturated, eta, np.exp(-np.abs(eta)))
            observed = expected = weights * h
            slope = expected * np.copysign(2 * p_max - 1, -eta)
        else:
            # The loss and its derivatives for a success and for a failure.
            parts = deviance.compute_binomial_loss(self.link, _OUTCOMES, saturated, eta)
            loss, g, h = (y * success + (1 - y) * failure for success, failure in parts)
            _, (a1, b1), (a2, b2) = parts
            observed, expected = weights * h, -weights * a1 * b1
            slope = -weights * (a2 * b1 + a1 * b2)
        return _RowDerivatives(2 * float(weights @ loss), -weights * g, observed, expected, slope)

    def compute_information(self, weights: Floats) -> Floats:
        """Return the mean information per level, for each column of Z."""
        return np.maximum(self.structure.z**2 @ weights / self.structure.n_levels, 1e-8)

    @cached_property
    def initial_values(self) -> tuple[Floats, Floats]:
        """The initial linear predictor, computed from the response, and its working weights."""
        if self.link.name == "log":
            eta = np.log(self.y + 0.5 * min(self.y.mean(), 1) + 1e-8)
        else:
            eta = self.link.linkfun((self.weights * self.y + 0.5) / (self.weights + 1))
        return eta, self.evaluate_rows(eta).expected

    @cached_property
    def full_fit(self) -> _FullLaplaceFit:
        objective = _LaplaceObjective(self, self.independent_columns)
        minimum = objective.minimise_multistart()
        theta, coef = np.split(minimum.point, [self.n_theta])
        modes = objective.require_modes(minimum.point)
        weights = modes.rows.expected + _MIN_WEIGHT
        columns = np.vstack([self.x, coef @ self.x[self.independent_columns]])
        factor = self.structure.whiten_columns(columns, theta, weights)[0]
        scan = objective.build_scan(minimum.point)
        return _FullLaplaceFit(minimum, modes.u, factor, self.compute_information(weights), scan)


class _LaplaceObjective(MixedObjectiveFunction):
    """The loss as a function of theta and the coefficients of some of the columns."""

    def __init__(self, model: LaplaceFitter, columns: Ints) -> None:
        self._model, self.structure, self._columns = model, model.structure, columns
        self._x, self._min_loss = model.x[columns], np.inf
        self._u = np.zeros(self.structure.layout.size)
        self._scan: VarianceScan | None = None
        self._cached: tuple[Floats, Floats] | None = None  # a point and its preconditioner
        self._recent: dict[bytes, _ConditionalModes] = {}
        self._visited: dict[bytes, Floats] = {}

    def minimise_from_full_fit(self, full: _FullLaplaceFit) -> LocalMinimum:
        """Minimise with the starting point, modes, preconditioner and scan of the `full` fit."""
        factor = np.linalg.qr(full.factor[:, [*self._columns, -1]], "r")[: len(self._columns)]
        inverse = np.linalg.inv(factor[:, :-1])
        theta = full.minimum.point[: self.structure.n_theta]
        theta = self.structure.move_off_boundary(theta, full.information)
        start = np.append(theta, inverse @ factor[:, -1])
        self._cached = start, self._assemble_basis(theta, full.information, inverse)
        self._u, self._scan = full.u, full.scan
        return self.minimise_multistart(start)

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        model, structure, modes = self._model, self.structure, self.find_modes(point)
        if modes is None:
            return np.inf, np.zeros_like(point)
        rows, lam = modes.rows, structure.build_lambda(point[: model.n_theta])
        system, blocks = modes.system, modes.blocks
        if rows.expected is not rows.observed:
            system, blocks = self.structure.factorise_system(lam, rows.expected)
        value = rows.loss + float(modes.u @ modes.u) + system.logdet + model.constant
        inverse = system.compute_inverse_blocks()
        d_logdet = structure.compute_effect_variances(lam, inverse) * rows.expected_slope
        shift = modes.system.solve_system(structure.apply_z_lambda_transpose(lam, d_logdet))
        d_eta = d_logdet - 2 * rows.score - rows.observed * structure.apply_z_lambda(lam, shift)
        u, shift = map(structure.layout.gather_by_cell, (modes.u, shift))
        direct = 2 * multiply_blocks(blocks, inverse).sum(axis=-1)
        d_lam = structure.apply_z_transpose(d_eta) @ u.T
        d_lam += structure.apply_z_transpose(rows.score) @ shift.T + direct
        gradient = np.append(d_lam[structure.theta_indices], self._x @ d_eta)
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (np.inf, 0 * point)

    @np.errstate(all="ignore")
    def find_modes(self, point: Floats) -> _ConditionalModes | None:
        """Find the conditional modes by warm-started Newton iteration; return None on failure."""
        if (key := point.tobytes()) in self._recent:
            return self._recent[key]
        model, structure = self._model, self.structure
        lam = structure.build_lambda(point[: model.n_theta])
        fixed = point[model.n_theta :] @ self._x + model.offset

        def evaluate_modes(u: Floats) -> tuple[float, _RowDerivatives]:
            rows = model.evaluate_rows(fixed + structure.apply_z_lambda(lam, u))
            return rows.loss + float(u @ u), rows

        u, lam_max = self._visited.get(key, self._u), np.abs(lam).max()
        value, rows = evaluate_modes(u)
        for _ in range(_MAX_STEPS):
            system, blocks = structure.factorise_system(lam, rows.observed)
            step = system.solve_system(structure.apply_z_lambda_transpose(lam, rows.score) - u)
            length = np.abs(step).max()
            if not np.isfinite(value + length + system.logdet):
                break
            # The determinant is not stationary in u, so the modes need a tight tolerance.
            if length < 1e-11 * (1 + np.abs(u).max()):
                self._recent = {key: _ConditionalModes(u, rows, system, blocks)}
                # Warm-start only from points whose loss is near the minimum so far.
                if value + system.logdet < self._min_loss + 10:
                    self._u, self._min_loss = u, value + system.logdet
                    self._visited[key] = u
                return self._recent[key]
            step, size = step / max(length * lam_max / 8, 1), min(length * lam_max, 8)
            # Halve the step until the loss does not increase, or until rounding error dominates.
            while not ((trial := evaluate_modes(u + step))[0] <= value or size < 1e-3):
                step, size = step / 2, size / 2
            u, (value, rows) = u + step, trial
        return None

    def require_modes(self, point: Floats) -> _ConditionalModes:
        """Return the conditional modes at `point`, or raise CmcError if they diverge."""
        if (modes := self.find_modes(point)) is None:
            raise CmcError(
                "the random effects cannot be computed, because the linear predictor overflows; "
                "check the offset for extreme values: it must be on the link scale"
            )
        return modes

    def build_preconditioner(self, point: Floats) -> Floats:
        if self._cached is not None and self._cached[0] is point:
            return self._cached[1]
        model, theta, modes = self._model, point[: self._model.n_theta], self.find_modes(point)
        weights = model.initial_values[1] if modes is None else modes.rows.expected + _MIN_WEIGHT
        inverse = np.linalg.inv(self.structure.whiten_columns(self._x, theta, weights)[0])
        return self._assemble_basis(theta, model.compute_information(weights), inverse)

    def _assemble_basis(self, theta: Floats, information: Floats, inverse: Floats) -> Floats:
        curvature = self.structure.estimate_curvature(theta, information)
        basis = np.diag(np.append(curvature**-0.5, np.zeros(len(inverse))))
        basis[len(theta) :, len(theta) :] = inverse / np.sqrt(2)
        return basis

    def generate_starts(self) -> Iterator[Floats]:
        std_error = self._model.compute_information(self._model.initial_values[1]) ** -0.5
        ones = np.ones(self.structure.width)
        thetas = self.structure.generate_starts(ones, np.minimum(std_error, ones) / 4, 2.5 * ones)
        return map(self._restart_from_theta, thetas)

    def _restart_from_theta(self, theta: Floats) -> Floats:
        """Return a starting point for `theta`, and reset the modes, which depend on theta."""
        self._u, self._min_loss = np.zeros_like(self._u), np.inf
        model, (eta, weights) = self._model, self._model.initial_values
        response = eta + model.evaluate_rows(eta).score / weights - model.offset
        factor = self.structure.whiten_columns(np.vstack([self._x, response]), theta, weights)[0]
        return np.append(theta, np.linalg.solve(factor[:-1, :-1], factor[:-1, -1]))

    def build_scan(self, point: Floats) -> VarianceScan:
        """Build the variance scan of the working linear mixed model at `point`."""
        model, structure, modes = self._model, self.structure, self.require_modes(point)
        theta, coef = np.split(point, [model.n_theta])
        weights = modes.rows.expected + _MIN_WEIGHT
        effects = structure.apply_z_lambda(structure.build_lambda(theta), modes.u)
        columns = np.vstack([model.x, coef @ self._x + effects + modes.rows.score / weights])
        whiten = partial(structure.whiten_columns, columns, weights=weights)
        return VarianceScan(structure, theta, model.compute_information(weights), whiten)

    def find_candidate_starts(self, point: Floats) -> Iterator[Floats]:
        scan = self._scan or self.build_scan(point)
        theta = point[: self._model.n_theta]
        thetas = scan.find_candidate_starts(self._columns, lambda rss: rss, theta)
        return map(self._restart_from_theta, thetas)

    def has_large_effects(self, point: Floats) -> bool:
        """Test whether theta is large enough for the approximation to have spurious maxima.

        Groups with only successes or only zeros then have negligible weight in the determinant.
        """
        return bool(np.linalg.norm(point[: self._model.n_theta]) > _EXTREME_SD)


def _compute_covariance(hessian: Floats, basis: Floats) -> Floats:
    """Return the coefficients' block of the inverse Hessian, allowing for theta's uncertainty.

    If the Hessian is not positive definite, theta is treated as known, as in lme4.
    """
    n_theta = len(hessian) - len(basis)
    if np.isfinite(hessian).all():
        coupling = hessian[n_theta:, :n_theta]
        inverse = np.linalg.pinv(hessian[:n_theta, :n_theta], 1e-7)
        schur = hessian[n_theta:, n_theta:] - coupling @ inverse @ coupling.T
        if (np.linalg.eigvalsh(schur) > 0).all():
            return basis @ np.linalg.solve(schur, basis.T)
    return 2 * basis @ basis.T
