"""Draws from the approximate posterior of a regression, for all chains at once.

Arrays have the chain on the first axis and the row on the last. A model has one linear predictor,
or one for each category but the first, and `eta` has shape (chains, linear predictors, rows).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cmcformula.imputation.responses import CategoryResponse, WorkingResponse
from cmcformula.inference.covariance import sum_by_group
from cmcformula.numerics.linalg import Floats, Ints

_MAX_ITERATIONS = 30
_MAX_ETA_STEP = 3.0
# On the mean squared change of eta in units of a row's information, and on that of log variances.
_STEP_TOLERANCE, _VARIANCE_TOLERANCE = 0.02, 0.05
_MAX_PRIOR_VARIANCE = 25.0
_INITIAL_EFFECT_VARIANCE = 0.25


class GroupEffects(NamedTuple):
    """Independent normal effects of each of the `columns`, for each group."""

    codes: Ints
    group_count: int
    columns: Floats  # shape (chains, effects, rows)
    fixed_variance: float | None = None

    def take_rows(self, rows: Ints) -> GroupEffects:
        return self._replace(codes=self.codes[rows], columns=self.columns[..., rows])


class CoefficientDraw(NamedTuple):
    """Coefficients of shape (chains, linear predictors, columns), and any group effects."""

    fixed: Floats
    by_group: Floats | None  # shape (chains, groups, linear predictors, effects)

    def compute_eta(self, x: Floats, effects: GroupEffects | None) -> Floats:
        eta = self.fixed @ x
        if effects is None or self.by_group is None:
            return eta
        return eta + np.einsum("cnlq,cqn->cln", self.by_group[:, effects.codes], effects.columns)


def compute_prior_variance(observation_count: Floats | float, column_count: int) -> Floats:
    """Return the prior variance of standardized coefficients.

    It is weak with a few observations for each column. With fewer it falls to the value at which
    the whole linear predictor has variance 1/2, so that a saturated model is not overfitted.
    """
    ratio = np.maximum(np.divide(observation_count, column_count), 1)
    return np.minimum(ratio**4 / (2 * column_count), _MAX_PRIOR_VARIANCE)


@dataclass
class PosteriorSampler:
    """Fits by penalized iteratively reweighted least squares, starting from the previous fit."""

    eta: Floats = field(default_factory=lambda: np.zeros(0))
    residual_df: Floats = field(default_factory=lambda: np.zeros(0))
    effect_variance: Floats = field(default_factory=lambda: np.zeros(0))

    def draw_coefficients(
        self,
        response: WorkingResponse,
        x: Floats,
        prior_variance: Floats,
        effects: GroupEffects | None,
        rng: np.random.Generator,
    ) -> CoefficientDraw:
        """Draw from the normal approximation at the posterior mode, and leave the mode in `eta`.

        `prior_variance` has shape (linear predictors, columns).
        """
        eta = response.initialize_eta(len(x)) if not self.eta.size else self.eta
        if effects:
            shape = len(x), eta.shape[1] * effects.columns.shape[1]
            if self.effect_variance.shape != shape:
                initial = effects.fixed_variance or _INITIAL_EFFECT_VARIANCE
                self.effect_variance = np.full(shape, initial)
        if self.eta.size and response.is_linear:
            response.update_dispersion(eta, self.residual_df)
        for _ in range(_MAX_ITERATIONS):
            score, weights = response.compute_derivatives(eta)
            system = _NormalEquations(x, weights, score + _multiply(weights, eta), prior_variance)
            if effects:
                system.eliminate_groups(effects, self.effect_variance)
            step = system.solve_mode().compute_eta(x, effects) - eta
            step_size = (step * _multiply(weights, step)).sum(axis=1).mean(axis=-1).max()
            if not response.is_linear:
                step /= np.maximum(np.abs(step).max(axis=(1, 2), keepdims=True) / _MAX_ETA_STEP, 1)
            eta = eta + step
            change = response.update_dispersion(eta, residual_df := x.shape[-1] - system.df)
            if effects and not effects.fixed_variance:
                variance = system.estimate_effect_variance(response.dispersion)
                change = max(change, np.abs(np.log(variance / self.effect_variance)).mean())
                self.effect_variance = variance
            is_converged = step_size < _STEP_TOLERANCE or (response.is_linear and not effects)
            if is_converged and change < _VARIANCE_TOLERANCE:
                break
        self.eta, self.residual_df = eta, residual_df
        return system.draw_coefficients(response.draw_scale(residual_df, rng), rng)


def _multiply(weights: Floats, values: Floats) -> Floats:
    return (weights * values[:, None]).sum(axis=2)


def sum_groups(values: Floats, codes: Ints, group_count: int) -> Floats:
    """Sum the last axis of `values` by group."""
    sums = np.zeros((group_count, values.size // len(codes)))
    sums[: codes.max() + 1] = sum_by_group(codes, values.reshape(-1, len(codes)).T)
    return sums.T.reshape(*values.shape[:-1], group_count)


def average_groups(values: Floats, codes: Ints) -> Floats:
    counts = np.bincount(codes)
    return sum_groups(values, codes, len(counts)) / np.maximum(counts, 1)


class _NormalEquations:
    """One weighted least-squares step. Group effects are eliminated by a Schur complement."""

    def __init__(self, x: Floats, weights: Floats, targets: Floats, prior_variance: Floats) -> None:
        self.x, self.weights, self.targets = x, weights, targets
        (chain_count, count, _), width = targets.shape, x.shape[1]
        blocks = np.empty((chain_count, count, width, count, width))
        for j, k in zip(*np.triu_indices(count), strict=True):
            blocks[:, j, :, k] = blocks[:, k, :, j] = (x * weights[:, j, k, None]) @ x.mT
        self.precision = blocks.reshape(chain_count, count * width, -1)
        self.prior_precision = 1 / prior_variance.ravel()
        self.right_side = (targets @ x.mT).reshape(chain_count, -1, 1)
        self.group_covariance: Floats | None = None

    def eliminate_groups(self, effects: GroupEffects, variance: Floats) -> None:
        (codes, group_count, z, _), size = effects, variance.shape[1]

        def sum_products(subscripts: str, *operands: Floats) -> Floats:
            sums = sum_groups(np.einsum(subscripts, *operands), codes, group_count)
            return np.moveaxis(sums, -1, 1).reshape(len(z), group_count, size, -1)

        weighted = np.einsum("cjkn,cqn->cjqkn", self.weights, z)
        cross = sum_products("cjqkn,cpn->cjqkpn", weighted, self.x)
        information = sum_products("cjqkn,crn->cjqkrn", weighted, z)
        self.variance = variance
        self.group_covariance = np.linalg.inv(information + np.eye(size) / variance[:, None, None])
        self.group_slopes = self.group_covariance @ cross
        self.group_base = self.group_covariance @ sum_products("cjn,cqn->cjqn", self.targets, z)
        cross = cross.reshape(len(z), group_count * size, -1)
        self.precision -= cross.mT @ self.group_slopes.reshape(cross.shape)
        self.right_side -= cross.mT @ self.group_base.reshape(len(z), -1, 1)

    def solve_mode(self) -> CoefficientDraw:
        precision = self.precision + np.diag(self.prior_precision)
        self.root = np.linalg.inv(np.linalg.cholesky(precision)).mT
        self.mode = self.root @ (self.root.mT @ self.right_side)
        self.df = (1 - (self.root**2).sum(axis=-1) * self.prior_precision).sum(axis=-1)
        if self.group_covariance is not None:
            variances = np.diagonal(self.group_covariance, axis1=2, axis2=3)
            variances = variances + ((self.group_slopes @ self.root[:, None]) ** 2).sum(axis=-1)
            self.effect_df = (1 - variances / self.variance[:, None]).sum(axis=1)
            self.df += self.effect_df.sum(axis=-1)
        return self._build_draw(self.mode, 0)

    def estimate_effect_variance(self, dispersion: Floats) -> Floats:
        """Take a Fellner-Schall step, with one prior degree of freedom to keep it positive."""
        squares = (self._compute_effects(self.mode)[..., 0] ** 2).sum(axis=1)
        return (squares + _INITIAL_EFFECT_VARIANCE * dispersion[:, None]) / (self.effect_df + 1)

    def draw_coefficients(self, scale: Floats, rng: np.random.Generator) -> CoefficientDraw:
        """Draw with the standard deviations of each chain multiplied by its `scale`."""
        fixed = self.mode + scale[:, None, None] * self.root @ rng.standard_normal(self.mode.shape)
        if self.group_covariance is None:
            return self._build_draw(fixed, 0)
        root = scale[:, None, None, None] * np.linalg.cholesky(self.group_covariance)
        return self._build_draw(fixed, root @ rng.standard_normal(self.group_base.shape))

    def _compute_effects(self, fixed: Floats) -> Floats:
        return self.group_base - self.group_slopes @ fixed[:, None]

    def _build_draw(self, fixed: Floats, noise: Floats | float) -> CoefficientDraw:
        (chain_count, count, _), effects = self.targets.shape, None
        if self.group_covariance is not None:
            effects = self._compute_effects(fixed) + noise
            effects = effects.reshape(*effects.shape[:2], count, -1)
        return CoefficientDraw(fixed.reshape(chain_count, count, -1), effects)


def draw_discriminant(response: CategoryResponse, x: Floats, rng: np.random.Generator) -> Floats:
    """Draw multinomial coefficients by linear discriminant analysis on a Bayesian bootstrap.

    Its cost is linear in the number of categories. The first column of `x` is the intercept.
    """
    weights = rng.exponential(size=(len(x), 1, x.shape[-1]))
    x = x[:, 1:] - (centre := x[:, 1:].mean(axis=-1, keepdims=True))
    totals = (response.counts * weights).sum(axis=-1, keepdims=True)
    # Two prior observations shrink each mean, and one for each column the covariance.
    means = (response.counts * weights) @ x.mT / (totals + 2)
    residuals, width = x - means.mT @ response.counts, x.shape[1]
    scatter = (residuals * weights) @ residuals.mT + width * np.eye(width) / 4
    slopes = np.linalg.solve(scatter / (x.shape[-1] + width), means.mT).mT
    intercepts = np.log(totals + 0.1) - (slopes * (means / 2 + centre.mT)).sum(-1, keepdims=True)
    coefficients = np.concatenate([intercepts, slopes], axis=-1)
    return coefficients[:, 1:] - coefficients[:, :1]
