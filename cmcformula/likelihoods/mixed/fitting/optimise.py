"""Minimisation of -2 loglik, which may have several local minima, often on the boundary."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
lazy from scipy import optimize

from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure
from cmcformula.numerics.linalg import Floats

# Gradients are preconditioned so that the Hessian is near the identity: half their squared norm is
# the predicted decrease. The loose tolerance applies if rounding error stalls the line search.
_GRADIENT_TOLERANCE, _LOOSE_GRADIENT_TOLERANCE = 2e-5, 1e-3
_MAX_RESTARTS = 8
_WELL_DETERMINED_LEVELS, _WELL_DETERMINED_ROWS = 40, 200


@dataclass(frozen=True)
class LocalMinimum:
    """`std_errors` are from the BFGS inverse Hessian. `is_unique`: no other minimum was found."""

    value: float
    point: Floats
    converged: bool
    std_errors: Floats
    is_unique: bool = True


class MixedObjectiveFunction(Protocol):
    """-2 loglik of one model, as a function of a parameter vector that begins with theta."""

    structure: RandomStructure

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        """Return the value (infinite if it cannot be computed) and the gradient."""

    def build_preconditioner(self, point: Floats) -> Floats:
        """Return a basis in which the Hessian near `point` is approximately the identity."""

    def generate_starts(self) -> Iterable[Floats]:
        """Generate starting points, the most promising first."""

    def find_candidate_starts(self, point: Floats) -> Iterable[Floats]:
        """Return starting points at which a scan indicates a local minimum other than `point`."""

    def has_large_effects(self, point: Floats) -> bool:
        """Return whether a minimum at `point` may coexist with others that the scan misses."""
        return False

    @np.errstate(all="ignore")
    def minimise_locally(self, point: Floats, known: Iterable[LocalMinimum] = ()) -> LocalMinimum:
        """Minimise by BFGS from `point`, stopping early near any of the `known` minima."""
        matches: list[LocalMinimum] = []
        n_theta, to_lambda = self.structure.n_theta, self.structure.build_lambda

        def evaluate_scaled(step: Floats) -> tuple[float, Floats]:
            value, gradient = self(point + basis @ step)
            return value, gradient @ basis

        def stop_if_known(intermediate_result: optimize.OptimizeResult) -> None:
            current = to_lambda((point + basis @ intermediate_result.x)[:n_theta])
            for minimum in known:
                if minimum.converged and 0 <= intermediate_result.fun - minimum.value < 0.01:
                    target = to_lambda(minimum.point[:n_theta])
                    std_errors = to_lambda(minimum.std_errors[:n_theta])
                    margin = (np.abs(target) + std_errors) @ std_errors.T
                    difference = np.abs(current @ current.T - target @ target.T)
                    if (difference <= 0.1 * (margin + margin.T)).all():
                        matches.append(minimum)
                        raise StopIteration

        value = np.inf
        for _ in range(_MAX_RESTARTS):
            basis = self.build_preconditioner(point)
            result = optimize.minimize(
                evaluate_scaled,
                np.zeros(len(point)),
                jac=True,
                method="BFGS",
                callback=stop_if_known if known else None,
                options={"gtol": _GRADIENT_TOLERANCE, "maxiter": 100 + 10 * len(point)},
            )
            if matches:
                return matches[0]
            decrease, value, point = value - result.fun, float(result.fun), point + basis @ result.x
            # A small gradient is insufficient if the preconditioner overestimates the curvature.
            decrement = abs(result.jac @ result.hess_inv @ result.jac)
            tolerance = _GRADIENT_TOLERANCE if decrease > 1e-9 else _LOOSE_GRADIENT_TOLERANCE
            converged = bool(np.isfinite(value) and decrement < 10 * tolerance**2)
            if converged or not decrease > 1e-9:
                break
        std_errors = np.sqrt(2 * np.abs(((basis @ result.hess_inv) * basis).sum(axis=1)))
        return LocalMinimum(value, point, converged, std_errors)

    def minimise_multistart(self, start: Floats | None = None) -> LocalMinimum:
        """Return the lowest local minimum from the standard and candidate starts.

        If the variances are well determined, three starts that agree suffice; so does `start` alone
        (a neighbouring model's optimum), if the scan finds no candidate.
        """
        known = [] if start is None else [self.minimise_locally(start)]
        is_determined = known and self._is_well_determined(known[0])
        if is_determined and not (
            self.has_large_effects(known[0].point)
            or list(self.find_candidate_starts(known[0].point))
        ):
            return known[0]
        minima: list[LocalMinimum] = []
        for point in self.generate_starts():
            minima.append(self.minimise_locally(point, known + minima))
            has_three_equal = len(minima) == 3 and _has_equal_values(minima)
            if has_three_equal and self._is_well_determined(minima[0]):
                break
        if np.isfinite(_select_best(minima).value):
            for point in self.find_candidate_starts(_select_best(minima).point):
                minima.append(self.minimise_locally(point, known + minima))
        return replace(_select_best(minima), is_unique=_has_equal_values(known + minima))

    @np.errstate(all="ignore")
    def refine_optimum(self, minimum: LocalMinimum) -> Floats:
        """Refine `minimum` by a Newton step; snap it to the boundary if the loss is no higher."""
        point, n_theta = minimum.point, self.structure.n_theta
        tolerance = 1e-9 + 1e-13 * abs(minimum.value)
        basis = self.build_preconditioner(point)
        hessian = self.estimate_hessian(point, basis)
        if np.isfinite(hessian).all():
            newton = point - basis @ np.linalg.pinv(hessian, 1e-7) @ (self(point)[1] @ basis)
            point = newton if self(newton)[0] <= minimum.value + tolerance else point
        snapped = np.append(self.structure.snap_to_boundary(point[:n_theta]), point[n_theta:])
        return snapped if self(snapped)[0] <= minimum.value + tolerance else point

    def estimate_hessian(self, point: Floats, basis: Floats) -> Floats:
        """Estimate the Hessian in `basis` by central differences of the gradient."""
        h = 1e-3
        rows = [self(point + h * step)[1] - self(point - h * step)[1] for step in basis.T]
        hessian = np.array(rows) @ basis / (2 * h)
        return (hessian + hessian.T) / 2

    def _is_well_determined(self, minimum: LocalMinimum) -> bool:
        """Return whether there are many levels, or each variance is significantly above zero.

        For a single variance many rows suffice, since VarianceScan then covers its whole range.
        """
        structure = self.structure
        diagonal = np.flatnonzero(np.equal(*structure.theta_indices))
        distance = np.abs(minimum.point[diagonal]) / minimum.std_errors[diagonal]
        is_large = structure.n_levels.max() >= _WELL_DETERMINED_LEVELS
        is_large |= structure.width == 1 and len(structure.order) >= _WELL_DETERMINED_ROWS
        return minimum.converged and bool(is_large or (distance > 5).all())


def _select_best(minima: list[LocalMinimum]) -> LocalMinimum:
    return min(minima, key=lambda minimum: minimum.value - 1e-6 * minimum.converged)


def _has_equal_values(minima: list[LocalMinimum]) -> bool:
    return all(abs(minimum.value - minima[0].value) < 1e-5 for minimum in minima)
