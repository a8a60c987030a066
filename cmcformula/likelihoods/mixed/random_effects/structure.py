"""The random-effects structure of a model: its cells and its covariance parameters.

As in lme4, a term's effects in one level are Λu, where u is spherical (with the residual variance,
in a linear model) and Λ is the lower triangular relative covariance factor. *theta* lists the
entries of each term's Λ. Signs are free, so theta is unbounded and zero is a stationary point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmcformula.likelihoods.mixed.random_effects.elimination import (
    EffectLayout,
    FactorisedSystem,
    find_run_starts,
)
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor


@dataclass(frozen=True)
class RandomTermArrays:
    """One ``(columns | group)`` term: each row's zero-based level code and column values."""

    codes: Ints
    values: Floats


@dataclass(frozen=True)
class VarianceComponent:
    """The estimates for one random term, on the scale of its original columns.

    `effects` and `effect_variances` have one row for each of `levels`, the observed levels.
    """

    covariance: Floats
    levels: Ints
    effects: Floats
    effect_variances: Floats


class RandomStructure:
    """The rows, sorted into cells. Terms with the same partition share one grouping factor.

    Attributes
    ----------
    order : array
        The row permutation used by every array of this class.
    z : array, (K, rows)
        The terms' columns, orthonormalised within each term so that theta is dimensionless.
    spans : list of slice
        Each term's columns of `z`.
    theta_indices : pair of arrays
        The row and column indices in Λ of the entries of theta.
    """

    def __init__(self, terms: Sequence[RandomTermArrays]) -> None:
        by_partition: dict[bytes, list[int]] = {}
        partitions = [_renumber_levels(term.codes) for term in terms]
        for i, codes in enumerate(partitions):
            by_partition.setdefault(codes.tobytes(), []).append(i)
        factors = sorted(by_partition.values(), key=lambda members: -partitions[members[0]].max())
        keys = [partitions[members[0]] for members in factors]
        self.order = np.lexsort(keys)
        self._starts = find_run_starts([codes[self.order] for codes in keys])
        self._counts = np.diff(self._starts, append=len(self.order))
        first_rows = self.order[self._starts]
        levels = [_renumber_levels(codes[first_rows]) for codes in keys]
        widths = [sum(terms[i].values.shape[1] for i in members) for members in factors]
        self.layout, self.width = EffectLayout(levels, widths), sum(widths)

        self._codes = [term.codes[first_rows] for term in terms]
        self._values = [term.values for term in terms]
        self._to_standard = [_build_standardiser(term.values) for term in terms]
        self.spans = [slice(0)] * len(terms)
        self.z, start = np.empty((self.width, len(self.order))), 0
        is_free = np.zeros((self.width, self.width), dtype=bool)
        for i in (i for members in factors for i in members):
            self.spans[i] = span = slice(start, start + len(self._to_standard[i]))
            self.z[span] = (terms[i].values[self.order] @ self._to_standard[i]).T
            is_free[span, span], start = np.tri(len(self._to_standard[i]), dtype=bool), span.stop
        self.theta_indices = np.nonzero(is_free)
        self.n_levels, self.n_theta = self.layout.counts, int(is_free.sum())

    def build_lambda(self, theta: Floats) -> Floats:
        """Return one cell's K x K block of Λ, with a lower triangular block per term."""
        lam = np.zeros((self.width, self.width))
        lam[self.theta_indices] = theta
        return lam

    def apply_lambda_transpose(self, theta: Floats, rhs: Floats) -> Floats:
        """Return Λ' times `rhs`, whose last axis is the effects."""
        product, segments = np.zeros_like(rhs), self.layout.segments
        for i, j, entry in zip(*self.theta_indices, theta, strict=True):
            product[..., segments[j]] += entry * rhs[..., segments[i]]
        return product

    def sum_by_cell(self, rows: Floats) -> Floats:
        """Sum `rows` within each cell, along the last axis."""
        return np.add.reduceat(rows, self._starts, -1)

    def repeat_by_row(self, cells: Floats) -> Floats:
        """Repeat each cell's values once per row of the cell."""
        return cells.repeat(self._counts, -1)

    def apply_z_transpose(self, rows: Floats) -> Floats:
        """Return Z' times `rows`, by cell."""
        return self.sum_by_cell(self.z * rows[..., None, :])

    def apply_z_lambda(self, lam: Floats, u: Floats) -> Floats:
        """Return ZΛu, the random part of each row's linear predictor."""
        terms = self.z * self.repeat_by_row(lam @ self.layout.gather_by_cell(u))
        return terms[..., 0, :] if self.width == 1 else terms.sum(axis=-2)

    def apply_z_lambda_transpose(self, lam: Floats, rows: Floats) -> Floats:
        """Return Λ'Z' times `rows`, by effect."""
        return self.layout.sum_by_effect(lam.T @ self.apply_z_transpose(rows))

    @cached_property
    def _products(self) -> Floats:
        return self.z[:, None] * self.z

    def factorise_system(self, lam: Floats, weights: Floats) -> tuple[FactorisedSystem, Floats]:
        """Return the factorised system for the row `weights`, and each cell's Z'WZΛ."""
        blocks = lam.T @ self.sum_by_cell(self._products * weights)
        return self.layout.factorise_system(lam.T @ blocks.swapaxes(0, 1)), blocks

    def compute_effect_variances(self, lam: Floats, inverse: Floats) -> Floats:
        """Return the conditional variance of each row's element of Zb."""
        covariances = self.repeat_by_row(lam @ (lam @ inverse).swapaxes(0, 1))
        return (covariances * self._products).sum((0, 1))

    def _eliminate_effects(
        self, x: Floats, lam: Floats, weights: Floats
    ) -> tuple[Floats, FactorisedSystem]:
        system = self.factorise_system(lam, weights)[0]
        u = system.solve_system(self.apply_z_lambda_transpose(lam, x * weights))
        residuals = (x - self.apply_z_lambda(lam, u)) * np.sqrt(weights)
        return np.hstack([residuals, u]).T, system

    def whiten_columns(self, x: Floats, theta: Floats, weights: Floats) -> tuple[Floats, float]:
        """Return the triangular factor of `x` after eliminating the effects (RX), and ln|V|."""
        residuals, system = self._eliminate_effects(x, self.build_lambda(theta), weights)
        return compute_r_factor([residuals]), system.logdet

    def compute_leverage(self, x: Floats, theta: Floats, weights: Floats) -> Floats:
        """Return the diagonal of the hat matrix."""
        lam = self.build_lambda(theta)
        residuals, system = self._eliminate_effects(x, lam, weights)
        fixed = (np.linalg.qr(residuals)[0][: len(weights)] ** 2).sum(axis=1)
        return fixed + weights * self.compute_effect_variances(lam, system.compute_inverse_blocks())

    def to_theta(self, covariances: Sequence[Floats]) -> Floats:
        """Convert each term's covariance, on the scale of its original columns, to theta."""
        lam = np.zeros((self.width, self.width))
        for covariance, values, span in zip(covariances, self._values, self.spans, strict=True):
            transform = self.z[span] @ values[self.order] / len(self.order)
            variances, axes = np.linalg.eigh(transform @ covariance @ transform.T)
            lam[span, span] = np.linalg.qr((axes * np.sqrt(variances.clip(0))).T, "r").T
        return lam[self.theta_indices]

    def compute_components(
        self, theta: Floats, system: FactorisedSystem, u: Floats, variance: float
    ) -> tuple[VarianceComponent, ...]:
        """Return each term's covariance, conditional modes and conditional variances."""
        lam, inverse, components = self.build_lambda(theta), system.compute_inverse_blocks(), []
        for codes, transform, span in zip(self._codes, self._to_standard, self.spans, strict=True):
            scale = transform @ lam[span, span]
            levels, cells = np.unique(codes, return_index=True)
            cond_var = np.einsum("ij,jkc,ik->ci", scale, inverse[span, span][..., cells], scale)
            effects = (scale @ self.layout.gather_by_cell(u)[span, cells]).T
            covariance = variance * scale @ scale.T
            components.append(VarianceComponent(covariance, levels, effects, variance * cond_var))
        return tuple(components)

    def is_singular(self, theta: Floats) -> bool:
        """Return whether Λ has a singular value below the tolerance of lme4's isSingular."""
        return bool(np.linalg.svd(self.build_lambda(theta), compute_uv=False).min() < 1e-4)

    def snap_to_boundary(self, theta: Floats) -> Floats:
        """Set negligible singular values of Λ to zero, which an optimiser only approaches."""
        lam = self.build_lambda(theta)
        for span in self.spans:
            axes, sds, _ = np.linalg.svd(lam[span, span])
            truncated = axes * np.where(sds < 1e-3, 0, sds)
            lam[span, span] = np.linalg.qr(truncated.T, mode="r").T
        return lam[self.theta_indices]

    def move_off_boundary(self, theta: Floats, information: Floats) -> Floats:
        """Move the diagonal of Λ away from zero, a stationary point that would stall descent."""
        diagonal = self.theta_indices[0] == self.theta_indices[1]
        min_sd = np.copysign(0.3 / np.sqrt(information[self.theta_indices[0]]), theta)
        return np.where(diagonal & (np.abs(theta) < np.abs(min_sd)), min_sd, theta)

    def generate_starts(self, typical: Floats, small: Floats, large: Floats) -> Iterator[Floats]:
        """Generate starting values of theta for a multistart optimisation.

        The first three use `typical`, `small` and `large` as standard deviations. In each of the
        rest, one effect dominates, or a pair of a term's columns has a correlation near 1 or -1.
        """
        moderate = np.diag(typical)
        lambdas = [moderate, np.diag(small), np.diag(large)]
        for j in range(self.width if self.width > 1 else 0):
            lambdas.append(moderate / 10)
            lambdas[-1][j, j] = 2 * moderate[j, j]
        for i, j in zip(*self.theta_indices, strict=True):
            for sign in (1, -1) if i > j else ():
                lambdas.append(moderate.copy())
                lambdas[-1][i, [j, i]] = moderate[i, i] * np.array([sign, 0.1])
        return (lam[self.theta_indices] for lam in lambdas)

    def estimate_curvature(self, theta: Floats, information: Floats) -> Floats:
        """Approximate the Hessian diagonal of -2 loglik in theta, for preconditioning."""
        variances = (self.build_lambda(theta) ** 2).sum(axis=1)
        precision = information / (1 + information * variances)
        counts = self.n_levels
        curvature = 4 * counts * variances * precision**2 + np.sqrt(counts) * precision
        return curvature[self.theta_indices[0]]


def _renumber_levels(codes: Ints) -> Ints:
    """Renumber levels by first occurrence, so that equal partitions have equal codes."""
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _build_standardiser(values: Floats) -> Floats:
    """Return the matrix that transforms `values` to orthogonal columns of mean square 1.

    Aliased directions do not affect the fit, and are mapped to zero.
    """
    norms = np.sqrt((values**2).mean(axis=0))
    norms[norms == 0] = 1
    padded = np.vstack([values / norms, np.zeros((len(norms), len(norms)))])
    factor = np.linalg.qr(padded, mode="r") / np.sqrt(len(values))
    return np.linalg.pinv(factor, rtol=1e-10) / norms[:, None]
