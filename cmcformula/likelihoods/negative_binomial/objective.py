"""The negative binomial with theta estimated in each model, reduced to searches at fixed thetas.

-2 loglik is S(theta) + deviance(theta), where S, the saturated part, is convex and the same for
every model, and a model's minimum deviance is concave. So between two thetas, every model's
-2 loglik is at least the smaller endpoint value, minus the gap between S and its chord. A search at
each theta of a grid, with cutoffs raised by that gap, therefore misses no model at any theta.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.objective import GlmObjective, GlmRows
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.negative_binomial.fitter import fit_with_theta
from cmcformula.likelihoods.negative_binomial.theta import (
    MIN_THETA,
    THETA_TOLERANCE,
    ThetaLikelihood,
    maximize_profile,
)
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.fitters import SmoothFitter, SubmodelFit
from cmcformula.search.objective import (
    FitterFactory,
    NestedObjective,
    ProfiledObjective,
    Relaxation,
)
from cmcformula.search.tree.state import IN, OUT

# A finer grid needs more searches, and a coarser one more refits per search. The allowed gap is the
# full model's excess loss at that theta, clipped to these limits. The upper limit grows with the
# null model's excess loss, so that large weights do not enlarge the grid.
_MIN_GAP, _WIDE_GAP = 0.2, 30.0
# Above this column count, a search costs so much more than a refit that the minimum gap is raised.
_SMALL_COLUMN_COUNT = 20


class _ThetaRows(GlmRows):
    def fit_matrix(self, x: Floats, family: Family) -> GlmEstimate:
        return (fit_with_theta if family.estimates_theta else fit_glm)(x, self.obs, family)


def build_theta_objective(fitter: SubmodelFitter) -> NestedObjective:
    # Outlier detection is insensitive to theta.
    family = fitter.likelihood.family
    rows = _ThetaRows.from_fitter(fitter, replace(family, theta=1.0))
    nested = rows.build_nested_objective(family)
    if not rows.supports_kernel:
        return nested
    return ThetaProfile(**vars(nested), rows=rows, family=family, counts=ThetaLikelihood(rows.obs))


@dataclass(frozen=True, eq=False, kw_only=True)
class ThetaProfile(ProfiledObjective):
    rows: GlmRows
    family: Family
    counts: ThetaLikelihood
    # The last fit (a warm start), the information of ln(theta), and each model's local optima.
    _cache: dict[str | bytes, Any] = field(default_factory=dict)

    @cached_property
    def _mutable_objective(self) -> GlmObjective:
        """An objective whose fitters have theta modified in place, so it has no `glm` fallback."""
        objective = self.rows.build_objective(replace(self.family, theta=1.0))
        return replace(objective, fit=_report_failed_fit)

    def _compute_deviance(
        self, fitter: SmoothFitter, model: Ints, theta: float
    ) -> tuple[float, SubmodelFit]:
        fitter.likelihood.state.rows.theta[0] = theta
        fitted = fitter.fit_model(model, self._cache.get("fit"))
        if np.isfinite(fitted.loss):
            self._cache["fit"] = fitted
        within = self.rows.compute_within_deviance(replace(self.family, theta=theta))
        return fitted.loss + within - self._mutable_objective.within_deviance, fitted

    def _compute_means(self, fitter: SmoothFitter, fitted: SubmodelFit) -> Floats:
        _, merged, inverse = self.rows.merged
        mu = self.family.link.linkinv(fitter.compute_predictor(fitted) + merged.offset)
        return mu if inverse is None else mu[inverse]

    def _profile_theta(
        self, fitter: SmoothFitter, model: Ints, theta: float
    ) -> tuple[float, float]:
        """Return the model's profiled loss and theta. The loss is infinite if the fit fails."""

        def refit(theta: float, last: None) -> tuple[float, Floats, None]:
            deviance, fitted = self._compute_deviance(fitter, model, theta)
            mu = self._compute_means(fitter, fitted) if deviance < np.inf else np.empty(0)
            return deviance, mu, None

        tolerance, information = 1e-9 * self.scale, self._cache.get("information", np.nan)
        best, converged = maximize_profile(self.counts, refit, theta, tolerance, information)
        return best.loss if converged else np.inf, best.theta

    def compute_profiled_loss(
        self, model: Ints, near: Relaxation, fitters: FitterFactory
    ) -> float | None:
        # Skip the optimisation if it would start at a cached local optimum.
        optima = self._cache.setdefault(model.tobytes(), [])
        if not any(abs(near.nuisance / theta - 1) < THETA_TOLERANCE for _, theta in optima):
            fitter = fitters(self._mutable_objective)
            optima.append(self._profile_theta(fitter, model, near.nuisance))
            if optima[-1][0] == np.inf:
                optima.pop()
                return None
        return min(optima)[0]

    def build_relaxations(
        self, fitters: FitterFactory, start: float | None = None
    ) -> list[Relaxation]:
        """Build a `Relaxation` per grid theta, ending nearest the full model's (from `start`)."""
        fitter, counts = fitters(self._mutable_objective), self.counts
        full_model = np.full_like(fitter.request.model, IN)
        min_loss, centre = self._profile_theta(fitter, full_model, start or 1.0)
        columns = range(self.rows.x.shape[1])
        if min_loss < np.inf:
            mu = self._compute_means(fitter, self._cache["fit"])
            error = counts.compute_std_error(mu, centre)
            self._cache["information"] = (centre / error) ** 2
        else:  # for example, if very large weights exhaust the kernel's precision
            full = self.rows.fit_matrix(self.rows.build_matrix(columns), self.family)
            min_loss, centre = -2 * full.loglik, full.theta or centre
        # The null model's loss bounds every model's, so thetas with a larger loss are pruned.
        max_loss = self._profile_theta(fitter, np.full_like(full_model, OUT), centre)[0]
        max_loss = (max_loss if max_loss < np.inf else self.fit([])[0]) + 1e-6 * self.scale
        saturated = cache(counts.compute_saturated_loss)
        min_gap = _MIN_GAP * self.scale * np.clip(len(columns) / _SMALL_COLUMN_COUNT, 1, 2.5) ** 2
        max_gap = max(_WIDE_GAP * self.scale, 0.01 * (max_loss - min_loss))

        @cache
        def deviance(theta: float) -> float:
            loss = self._compute_deviance(fitter, full_model, theta)[0]
            if loss < np.inf:
                return loss
            loss, converged = self.rows.fit(replace(self.family, theta=theta), columns)
            return loss if converged else 0.0

        gaps, spans = {centre: 0.0}, [(MIN_THETA, centre), (centre, counts.max_theta)]
        while spans:
            low, high = spans.pop()
            gap = self._bound_chord_gap(low, high)
            end_loss = min(deviance(theta) + saturated(theta) for theta in (low, high))
            if max(end_loss - gap, deviance(low) + saturated(high)) > max_loss:
                continue
            if gap > np.clip(end_loss - min_loss, min_gap, max_gap) and high > 1.0001 * low:
                spans += [(low, np.sqrt(low * high)), (np.sqrt(low * high), high)]
            else:
                gaps.update({theta: max(gap, gaps.get(theta, 0.0)) for theta in (low, high)})
        # Restart if the grid contains a better theta for the full model than the local optimum.
        value, best = min((deviance(theta) + saturated(theta), theta) for theta in gaps)
        if start is None and value < min_loss - 1e-6 * self.scale:
            return self.build_relaxations(fitters, best)
        return [
            Relaxation(
                self.rows.build_objective(replace(self.family, theta=float(theta))),
                saturated(theta) - gaps[theta],
                gaps[theta],
                nuisance=theta,
            )
            for theta in sorted(gaps, key=lambda theta: -abs(np.log(theta / centre)))
        ]

    def _bound_chord_gap(self, low: float, high: float) -> float:
        """Bound the distance of S below its chord, using the concavity of that distance."""
        thetas = np.linspace(low, high, 5)
        values = np.array([self.counts.compute_saturated_loss(theta) for theta in thetas])
        a, b, c = (np.linspace(values[0], values[-1], 5) - values)[1:-1]
        return max(2 * a - b, 2 * c - b, 2 * b - a, 2 * b - c, 0.0)


def _report_failed_fit(columns: Sequence[int]) -> tuple[float, bool]:
    return np.inf, False
