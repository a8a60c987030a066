"""Linear mixed models, by maximum likelihood and REML.

With V = I + ZΛΛ'Z', the coefficients and the residual variance have closed forms at any theta, and
-2 loglik is n ln(RSS) + ln|V| plus a constant, where RSS is the penalised residual sum of squares.
One pass reduces the data to a within-cell triangular factor, which is independent of theta, and a
few between-cell rows per cell. Sums of squares under V are computed from the residuals and the
effects u, because subtracting cross-products suffers cancellation when a variance is large.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
lazy from scipy import optimize

from cmcformula.errors import CmcError
from cmcformula.likelihoods.mixed.fitting.optimise import LocalMinimum, MixedObjectiveFunction
from cmcformula.likelihoods.mixed.fitting.scan import VarianceScan
from cmcformula.likelihoods.mixed.fitting.solution import MixedSolution
from cmcformula.likelihoods.mixed.random_effects.elimination import (
    FactorisedSystem,
    multiply_block_vectors,
    multiply_blocks,
)
from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure, RandomTermArrays
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, find_independent_columns

# The maximum ratio of a random effect's variance to that of an average level's mean residual.
# Beyond it, the residuals are below the rounding error.
MAX_RATIO = 1e16


class LinearMixedFitter:
    """Fits a linear mixed model to any linearly independent subset of the columns of `x`.

    `y` has any offset subtracted, and `weights` are positive.
    """

    def __init__(
        self, x: Floats, y: Floats, weights: Floats, terms: Sequence[RandomTermArrays]
    ) -> None:
        self.structure = structure = RandomStructure(terms)
        self.n, self.response_index = len(y), x.shape[1]
        self._mean_weight = float(weights.mean())
        scale = np.sqrt(weights[structure.order] / self._mean_weight)
        self._log_weights = 2 * float(np.log(scale).sum())
        data = np.vstack([x.T, y])[:, structure.order] * scale
        self.z, self.between = _project_within_cells(structure, structure.z * scale, data)
        self.within = compute_r_factor([data.T])
        self.ols_factor = compute_r_factor([np.vstack([self.within, _flatten_cells(self.between)])])
        products = multiply_block_vectors(self.z.swapaxes(0, 1), self.between)
        self.z_products = structure.layout.sum_by_effect(products)
        self.information = np.maximum((self.z**2).sum(axis=(0, 2)) / structure.n_levels, 1e-8)

    def minimise_loss(
        self, columns: Ints, warm_start: bool = True, reml: bool = False
    ) -> LocalMinimum:
        """Minimise -2 loglik over theta. `warm_start` starts from the full model's theta."""
        if self.structure.width == 1:
            return self.scalar_fitter.minimise_loss(columns, reml)
        if not warm_start:
            return _LinearMixedObjective(self, columns, reml).minimise_multistart()
        start = self.structure.move_off_boundary(self.full_fit.point, self.information)
        return _LinearMixedObjective(self, columns, reml, self.scan).minimise_multistart(start)

    def profile_coefficient(self, solution: MixedSolution, j: int, value: float) -> float:
        """Return the minimum loss of the full model with coefficient `j` fixed at `value`."""
        model, others = copy.copy(self), np.delete(np.arange(self.response_index), j)
        transform = np.eye(self.response_index + 1)
        transform[j, -1] = -value
        model.within, model.ols_factor = self.within @ transform, self.ols_factor @ transform
        model.between = np.tensordot(transform.T, self.between, 1)
        model.z_products = transform.T @ self.z_products
        if self.structure.width == 1:
            return ScalarVarianceFitter(model).minimise_loss(others, False).value
        start = self.structure.move_off_boundary(solution.theta, self.information)
        return _LinearMixedObjective(model, others, False).minimise_locally(start).value

    def compute_loss_at(self, covariances: Sequence[Floats], sigma: float) -> float:
        """Return -2 loglik with no fixed-effect columns, at `covariances` and `sigma`."""
        variance = sigma**2 / self._mean_weight
        theta = self.structure.to_theta([c / variance for c in covariances])
        factor, logdet = self.whiten_columns(theta)
        constant = self.n * np.log(2 * np.pi * variance) - self._log_weights
        return float(factor[0, 0] ** 2 / variance + logdet + constant)

    def fit_columns(
        self, columns: Ints, reml: bool = False, warm_start: bool = False
    ) -> MixedSolution:
        """Fit `columns` and compute all estimates. `warm_start` starts from the full model."""
        minimum, structure = self.minimise_loss(columns, warm_start, reml), self.structure
        theta = minimum.point
        if structure.width > 1:
            theta = _LinearMixedObjective(self, columns, reml).refine_optimum(minimum)
        system, u, residuals = self._eliminate_effects(theta, np.append(columns, -1))
        factor = np.linalg.qr(residuals, "r")
        inverse = np.linalg.inv(factor[:-1, :-1])
        coef = inverse @ factor[:-1, -1]
        variance = factor[-1, -1] ** 2 / (self.n - reml * len(columns))
        modes = np.append(-coef, 1) @ u
        log_pivots = 2 * np.log(np.abs(factor.diagonal()))
        return MixedSolution(
            loss=float(self.compute_profiled_loss(log_pivots, system.logdet, reml)),
            coef=coef,
            cov=variance * inverse @ inverse.T,
            factor=factor[:-1, :-1] * np.sqrt(self._mean_weight),
            sigma=float(np.sqrt(variance * self._mean_weight)),
            theta=theta,
            components=structure.compute_components(theta, system, modes, variance),
            is_singular=structure.is_singular(theta),
            converged=minimum.converged,
        )

    def compute_profiled_loss(
        self, log_pivots: Floats, logdet: Floats | float, reml: bool = False
    ) -> Floats:
        """Return -2 loglik from ln|V| and the whitened columns' log squared pivots, RSS last."""
        df = self.n - reml * (log_pivots.shape[-1] - 1)
        loss = df * (log_pivots[..., -1] + 1 + np.log(2 * np.pi / df)) + logdet - self._log_weights
        return loss + log_pivots[..., :-1].sum(axis=-1) if reml else loss

    def factorise_system(self, theta: Floats) -> tuple[FactorisedSystem, Floats]:
        """Return the factorised random-effects system, and each cell's ZΛ."""
        z = self.structure.build_lambda(theta).T @ self.z
        return self.structure.layout.factorise_system(multiply_blocks(z.swapaxes(0, 1), z)), z

    def whiten_columns(self, theta: Floats) -> tuple[Floats, float]:
        """Return the triangular factor of all columns and the response under V, and ln|V|."""
        if self.structure.width == 1:
            return self.scalar_fitter.whiten_columns(theta[0] ** 2)
        system, _, residuals = self._eliminate_effects(theta, slice(None))
        return compute_r_factor([residuals]), system.logdet

    def _eliminate_effects(
        self, theta: Floats, columns: Ints | slice
    ) -> tuple[FactorisedSystem, Floats, Floats]:
        """Return the system, and the effects u and penalised residuals of each of `columns`."""
        structure, (system, z) = self.structure, self.factorise_system(theta)
        u = system.solve_system(structure.apply_lambda_transpose(theta, self.z_products[columns]))
        fitted = multiply_block_vectors(z, structure.layout.gather_by_cell(u))
        between = _flatten_cells(self.between[columns] - fitted)
        return system, u, np.vstack([self.within[:, columns], between, u.T])

    def differentiate_logdet(self, theta: Floats) -> tuple[float, Floats]:
        """Return ln|V| and its gradient in the variance ratios, for a diagonal, nonsingular Λ."""
        system, z = self.factorise_system(theta)
        traces = (z * multiply_blocks(z, system.compute_inverse_blocks())).sum(axis=(0, 2))
        return system.logdet, traces / theta**2

    def compute_max_weights(self) -> Floats:
        """Return the maximum weight of any level, for each column of Z."""
        layout = self.structure.layout
        weights = layout.sum_by_effect((self.z**2).sum(axis=0))
        return np.array([max(weights[segment].max(), 1.0) for segment in layout.segments])

    def build_orthonormaliser(self, columns: Ints) -> tuple[Floats, Floats]:
        """Return the matrix that orthonormalises `columns` and then the response, and the log
        squared pivots of their triangular factor."""
        indices = np.append(columns, self.response_index)
        factor = np.triu(lapack.dgeqrf(self.ols_factor[:, indices])[0][: len(indices)])
        if len(factor) < len(indices) or abs(factor[-1, -1]) <= 1e-13 * abs(factor[:, -1]).max():
            raise CmcError(
                "the fixed terms fit the response exactly, which leaves no variance to estimate; "
                "use fewer terms, and check whether one was computed from the response"
            )
        weights = np.zeros((self.response_index + 1, len(indices)))
        weights[indices] = lapack.dtrtri(factor)[0]
        return weights, 2 * np.log(np.abs(factor.diagonal()))

    @cached_property
    def independent_columns(self) -> Ints:
        """The columns that are not aliased with earlier ones."""
        return np.flatnonzero(find_independent_columns(self.ols_factor[:, :-1]))

    @cached_property
    def full_fit(self) -> LocalMinimum:
        return self.minimise_loss(self.independent_columns, warm_start=False)

    @cached_property
    def scan(self) -> VarianceScan:
        return self.build_scan(self.full_fit.point)

    def build_scan(self, theta: Floats) -> VarianceScan:
        return VarianceScan(self.structure, theta, self.information, self.whiten_columns)

    @cached_property
    def scalar_fitter(self) -> ScalarVarianceFitter:
        return ScalarVarianceFitter(self)


class ScalarVarianceFitter:
    """Fits a single variance ratio, which scales a group's row by 1 / sqrt(1 + ratio * size).

    Groups of equal size are pooled, so the cost of a fit is independent of the row count.
    """

    def __init__(self, model: LinearMixedFitter) -> None:
        self._model, between = model, _flatten_cells(model.between)
        sizes = model.z[0, 0] ** 2
        # Round the sizes, since sums of equal weights differ by rounding error.
        rounded = np.round(np.log(sizes + 1e-300), 13)
        _, first, size_index, self._counts = np.unique(rounded, True, True, True)
        self.sizes = sizes[first]
        pooled = np.flatnonzero(self._counts > between.shape[1])
        is_unpooled = ~np.isin(size_index, pooled)
        pools = [compute_r_factor([between[size_index == size]]) for size in pooled]
        self._between = np.vstack([between[is_unpooled], *pools])
        pool_sizes = np.repeat(self.sizes[pooled], between.shape[1])
        self._row_sizes = np.append(sizes[is_unpooled], pool_sizes)
        # The likelihood varies on the scale of ln(1 + ratio * size). The grid is coarser at ratios
        # where every group's row is negligible.
        limit = np.log(1e3 * self.sizes.max() / np.median(sizes[sizes > 0]))
        logs = np.append(np.arange(0, limit, 0.25), np.arange(limit, np.log(MAX_RATIO), 1.5))
        self._ratios = np.expm1(logs) / self.sizes.max()

    def whiten_columns(self, ratio: float) -> tuple[Floats, float]:
        """Return the triangular factor of all whitened columns and the response, and ln|V|."""
        between = self._between / np.sqrt(1 + ratio * self._row_sizes)[:, None]
        factor = compute_r_factor([np.vstack([self._model.within, between])])
        return factor, float(np.log1p(ratio * self.sizes) @ self._counts)

    def minimise_loss(self, columns: Ints, reml: bool) -> LocalMinimum:
        """Return the lowest of the local minima that the grid of ratios brackets."""
        weights, log_pivots = self._model.build_orthonormaliser(columns)
        within, between = self._model.within @ weights, self._between @ weights
        gram, df = within.T @ within, self._model.n - reml * len(columns)

        def evaluate_profile(ratios: Floats) -> tuple[Floats, Floats]:
            shrink = 1 / (1 + np.multiply.outer(ratios, self._row_sizes))
            grams = gram + np.array([(between.T * row) @ between for row in shrink])
            factors = np.array([lapack.dpotrf(matrix)[0] for matrix in grams])
            inverses = np.array([lapack.dtrtri(factor)[0] for factor in factors])
            decreases = df * (inverses[:, :, -1] @ between.T) ** 2
            if reml:
                decreases += np.array([((between @ m[:, :-1]) ** 2).sum(axis=1) for m in inverses])
            pivots = log_pivots + 2 * np.log(factors.diagonal(axis1=1, axis2=2))
            scaled_sizes = np.multiply.outer(ratios, self.sizes)
            logdets = np.log1p(scaled_sizes) @ self._counts
            logdet_slopes = self.sizes / (1 + scaled_sizes) @ self._counts
            slopes = logdet_slopes - (decreases * shrink**2) @ self._row_sizes
            return self._model.compute_profiled_loss(pivots, logdets, reml), slopes

        def compute_slope(ratio: float) -> float:
            return evaluate_profile(np.array([ratio]))[1][0]

        with np.errstate(all="ignore"):
            values, slopes = evaluate_profile(self._ratios)
            ratios = [0.0] if slopes[0] >= 0 else []
            for i in np.flatnonzero((slopes[:-1] < 0) & (slopes[1:] >= 0)):
                low, high = self._ratios[i : i + 2]
                ratios.append(optimize.brentq(compute_slope, low, high, xtol=1e-12 * high))
            # Without a bracket, the likelihood is unbounded as the residual variance tends to 0.
            candidates = np.array(ratios) if ratios else self._ratios[[np.nanargmin(values)]]
            values = evaluate_profile(candidates)[0]
        best = np.argmin(values)
        theta = np.sqrt(candidates[[best]])
        return LocalMinimum(float(values[best]), theta, bool(ratios), np.zeros(1))


class _LinearMixedObjective(MixedObjectiveFunction):
    """-2 loglik of `columns` as a function of theta. `scan` is an optional precomputed scan."""

    def __init__(
        self, model: LinearMixedFitter, columns: Ints, reml: bool, scan: VarianceScan | None = None
    ) -> None:
        self._model, self.structure, self._scan = model, model.structure, scan
        self._columns, self._reml = columns, reml
        self._weights, self._log_pivots = model.build_orthonormaliser(columns)
        self._totals, self._df = self._weights.T @ model.z_products, model.n - reml * len(columns)

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        model, structure = self._model, self.structure
        system, z = model.factorise_system(point)
        rhs = structure.apply_lambda_transpose(point, self._totals)
        u = system.solve_system(rhs)
        # ML needs only the RSS, whose error is of second order in that of the coefficients.
        # The cheaper normal equations are therefore accurate enough for them.
        combination = np.eye(len(rhs))
        if not self._reml and len(rhs) > 1:
            gram = combination - rhs @ u.T
            combination = np.append(-lapack.dgesv(gram[:-1, :-1], gram[:-1, -1])[2], 1)[None]
        weights, u = combination @ self._weights.T, combination @ u
        within, effects = model.within @ weights.T, structure.layout.gather_by_cell(u)
        shape = -1, *model.between.shape[1:]
        residuals = (weights @ _flatten_cells(model.between).T).reshape(shape)
        residuals -= multiply_block_vectors(z, effects)
        gram = within.T @ within + _flatten_cells(residuals).T @ _flatten_cells(residuals) + u @ u.T
        factor, info = lapack.dpotrf(gram)
        log_pivots = self._log_pivots[-len(factor) :] + 2 * np.log(factor.diagonal())
        value = float(model.compute_profiled_loss(log_pivots, system.logdet, self._reml))
        if info or not np.isfinite(value):
            return np.inf, np.zeros_like(point)
        directions = lapack.dtrtri(factor)[0]
        directions[:, -1] *= np.sqrt(self._df)
        scores = (directions @ directions.T @ _flatten_cells(residuals).T).reshape(residuals.shape)
        d_z = multiply_blocks(z, system.compute_inverse_blocks())
        d_z -= np.einsum("dic,dkc->ikc", scores, effects)
        return value, 2 * (model.z @ d_z.mT).sum(axis=0)[structure.theta_indices]

    def find_candidate_starts(self, point: Floats) -> Floats:
        scan = self._scan or self._model.build_scan(point)
        return scan.find_candidate_starts(self._columns, lambda rss: self._df * np.log(rss), point)

    def build_preconditioner(self, point: Floats) -> Floats:
        return np.diag(self.structure.estimate_curvature(point, self._model.information) ** -0.5)

    def generate_starts(self) -> Iterator[Floats]:
        std_error = self._model.information**-0.5
        return self.structure.generate_starts(2 * std_error, std_error / 4, 12 * std_error)


def _project_within_cells(
    structure: RandomStructure, z: Floats, data: Floats
) -> tuple[Floats, Floats]:
    """Return the coordinates of `z` and `data` in an orthonormal basis of `z` within each cell.

    `data` is overwritten with its residuals from that projection.
    """
    basis: list[Floats] = []
    for column in z:
        residual = column.copy()
        for vector in 2 * basis:
            residual -= vector * structure.repeat_by_row(structure.sum_by_cell(vector * residual))
        square = structure.sum_by_cell(residual**2)
        is_new = square > 1e-24 * structure.sum_by_cell(column**2)
        if is_new.any() or not basis:
            scale = is_new / np.sqrt(np.where(is_new, square, 1))
            basis.append(residual * structure.repeat_by_row(scale))
    between = np.stack([structure.sum_by_cell(data * vector) for vector in basis], axis=1)
    for j, vector in enumerate(basis):
        data -= vector * structure.repeat_by_row(between[:, j])
    return np.array([structure.sum_by_cell(z * vector) for vector in basis]), between


def _flatten_cells(cells: Floats) -> Floats:
    """Reshape (columns, components, cells) to a matrix of shape (components * cells, columns)."""
    return cells.reshape(len(cells), -1).T
