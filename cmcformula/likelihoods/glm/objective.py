"""A GLM's deviance, as an objective for the search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_aligned
from cmcformula.likelihoods.glm.families.deviance import compute_saturated_term
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.kernel import derivatives, losses
from cmcformula.likelihoods.glm.kernel.outliers import downweight_outliers
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.numerics.sparse_matrix import find_duplicate_rows
from cmcformula.search.objective import NestedObjective, SmoothObjective, round_to_power_of_two
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.downweighting import allocate_downweights
from cmcformula.search.smooth.point import EvaluationPoint

_BINOMIAL_LOSSES = {
    "logit": losses.evaluate_logit,
    "probit": losses.evaluate_probit,
    "cloglog": losses.evaluate_cloglog,
}
# Above this `compute_max_scaled_range`, the tails that `losses` truncates are not negligible.
_MAX_SCALED_RANGE = 1e43


@dataclass(frozen=True, eq=False)
class GlmRows:
    """The rows with positive weight. `merged` aggregates equal predictors and offsets."""

    x: Floats
    intercept: bool
    obs: Observations
    factor: Floats
    supports_kernel: bool

    @classmethod
    def from_fitter(cls, fitter: SubmodelFitter, family: Family) -> Self:
        x, intercept, obs = fitter.x, fitter.intercept, fitter.likelihood.obs
        weighted, factor = obs.drop_zero_weights(), fitter.factor[:, : intercept + x.shape[1]]
        x, max_range = x if weighted is obs else x[obs.weights > 0], 0.0
        if family.is_convex:
            factor, max_range = downweight_outliers(factor, x, intercept, weighted, family)
        # Without an intercept, the Hessian need not reflect the curvature of non-outlying rows.
        supports_kernel = family.is_convex and max_range <= _MAX_SCALED_RANGE * intercept
        return cls(x, intercept, weighted, factor, supports_kernel)

    def build_matrix(self, columns: Sequence[int]) -> Floats:
        return np.column_stack([np.ones((len(self.x), int(self.intercept))), self.x[:, columns]])

    def fit_matrix(self, x: Floats, family: Family) -> GlmEstimate:
        return fit_glm(x, self.obs, family)

    def fit(self, family: Family, columns: Sequence[int]) -> tuple[float, bool]:
        """Return the `glm` deviance (-2 loglik if theta is estimated) and a convergence flag."""
        try:
            estimate = self.fit_matrix(self.build_matrix(columns), family)
        except CmcError:  # no coefficients give valid means
            return np.inf, True
        loss = -2 * estimate.loglik if family.estimates_theta else estimate.deviance
        return loss, estimate.converged

    def build_nested_objective(self, family: Family) -> NestedObjective:
        fit = partial(self.fit, family)
        full_loss = fit(range(self.x.shape[1]))[0] if family.estimates_dispersion else 0.0
        scale = self.compute_scale(family, full_loss)
        return NestedObjective(
            self.factor, self.intercept, self.obs.n, fit, is_monotone=family.is_convex, scale=scale
        )

    def _compute_magnitude(self, family: Family) -> float:
        """Return the magnitude of the terms that cancel in the deviance."""
        is_binomial = family.distribution == "binomial"
        sizes = 1.0 if is_binomial else np.abs(self.obs.y) ** (2 - family.power)
        return float((self.obs.weights * sizes).sum()) or 1.0

    def compute_scale(self, family: Family, full_loss: float) -> float:
        if not family.estimates_dispersion:
            return round_to_power_of_two(min(1.0, self.obs.weights.mean()))
        typical = self._compute_magnitude(family) / self.obs.n
        # A perfect fit gives no estimate of the scale of the other models' losses.
        if not family.compute_rounding_level(self.obs) < full_loss < np.inf:
            return round_to_power_of_two(typical)
        return round_to_power_of_two(min(full_loss / self.obs.n, 1e3 * typical))

    @cached_property
    def merged(self) -> tuple[Floats, Observations, Ints | None]:
        """The distinct rows, with summed weights and mean responses, and the inverse index."""
        x, obs = self.x, self.obs
        if not (duplicates := find_duplicate_rows(x, obs.offset)):
            return x, obs, None
        distinct, inverse = duplicates
        weights, y = np.bincount(inverse, obs.weights), obs.y[distinct]
        shift = np.bincount(inverse, obs.weights * (obs.y - y[inverse])) / weights
        y = np.maximum(y + shift, 0)
        return x[distinct], Observations(y, weights, obs.offset[distinct], np.ones(len(y))), inverse

    def compute_within_deviance(self, family: Family) -> float:
        """Return the deviance of the responses about the means of their merged rows."""
        (_, merged, inverse), obs = self.merged, self.obs
        if inverse is None:
            return 0.0
        differs = obs.y != (means := merged.y[inverse])
        deviances = family.compute_unit_deviance(obs.y[differs], means[differs])
        return float(obs.weights[differs] @ deviances)

    def build_objective(self, family: Family) -> GlmObjective:
        obs, magnitude = self.obs, self._compute_magnitude(family)
        scale = self.compute_scale(family, 0.0)
        # One pseudo-observation at R's starting means keeps the mean inside the domain.
        pseudo_y = family.compute_starting_means(obs).mean()
        mean = (obs.weights @ obs.y / obs.weights.mean() + pseudo_y) / (obs.n + 1)
        eta = float(family.link.linkfun(np.array([mean]))[0])
        low, high = family.eta_range
        shape = losses.FamilyConstants(
            is_binomial=family.distribution == "binomial",
            power=family.power,
            link_power=1 / family.link.power if family.link.power else 0.0,
            min_eta=low,
            max_eta=high,
            boundary_decay=_compute_boundary_exponent(family),
            typical_eta=abs(eta) or 1.0,
            typical_loss=min(1.0, magnitude / obs.weights.sum()),
        )
        barrier_gap = 100 * obs.weights.sum() * shape.typical_loss / scale
        return GlmObjective(
            self.factor, self.intercept, obs.n, partial(self.fit, family), scale=scale,
            x=self.merged[0], rounding_error=1e-15 * magnitude / scale, rows=self, family=family,
            start=np.full(int(self.intercept), eta - np.average(obs.offset, weights=obs.weights)),
            shape=shape, defers_hessian=True,
            barrier_gap=barrier_gap if np.isfinite([low, high]).any() else 0.0,
        )  # fmt: skip


@dataclass(frozen=True, eq=False, kw_only=True)
class GlmObjective(SmoothObjective):
    rows: GlmRows
    family: Family
    shape: losses.FamilyConstants

    def rescale_loss(self, full_loss: float) -> Self:
        scale = self.rows.compute_scale(self.family, full_loss)
        if 1 / 8 <= scale / self.scale <= 8:
            return self
        ratio = self.scale / scale
        rounding_error, barrier_gap = self.rounding_error * ratio, self.barrier_gap * ratio
        return replace(self, scale=scale, rounding_error=rounding_error, barrier_gap=barrier_gap)

    @cached_property
    def within_deviance(self) -> float:
        return self.rows.compute_within_deviance(self.family)

    @cached_property
    def saturated_term(self) -> Floats:
        return compute_saturated_term(self.rows.merged[1].y, self.shape.is_binomial)

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        merged = self.rows.merged[1]
        y, offset = np.ascontiguousarray(merged.y), np.ascontiguousarray(merged.offset)
        theta = np.array([self.family.theta or 1.0])
        values = (allocate_aligned(len(y)) for _ in range(6))
        weights, within = merged.weights / self.scale, self.within_deviance / self.scale
        saturated = self.saturated_term
        rows = losses.GlmRowState(self.shape, theta, point.request, y, saturated, weights, *values)
        row_losses = Routine(_get_row_kernel(self.family), rows)
        factors = allocate_downweights(len(y))
        state = derivatives.GlmKernelState(point, view, rows, offset, within, row_losses, factors)
        return Routine(derivatives.evaluate_request, state)


def _get_row_kernel(family: Family) -> Callable[[losses.GlmRowState], None]:
    if family.link.power != 0 or family.distribution == "binomial":
        return _BINOMIAL_LOSSES.get(family.link.name, losses.evaluate_bounded_link)
    if family.distribution == "negative_binomial":
        return losses.evaluate_negbin_log
    return losses.evaluate_poisson_log if family.power == 1 else losses.evaluate_power_log


def _compute_boundary_exponent(family: Family) -> float:
    """Return the decay rate c of `losses` times the distance to the domain boundary."""
    power = family.link.power
    if family.distribution == "binomial" or not power:
        return 2.0
    # The loss is a sum of two powers of eta.
    first, second = (2 - family.power) / power, (1 - family.power) / power
    nonlinear = [exponent for exponent in (first, second) if exponent not in (1, 2)]
    rates = (max(2 - exponent, (exponent - 1) * (exponent > 2)) for exponent in nonlinear)
    return max(rates, default=0.0)
