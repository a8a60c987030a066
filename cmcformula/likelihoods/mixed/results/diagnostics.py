"""The diagnostics of a mixed model, conditional on the random effects."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cmcformula.errors import DispersionWarning, ResponseWarning
from cmcformula.likelihoods.estimate import compute_covariance_root
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.results import fit_warnings
from cmcformula.likelihoods.glm.results.count_tests import CountSample
from cmcformula.likelihoods.glm.results.diagnostics import FamilyDiagnostics
from cmcformula.likelihoods.glm.results.simulated_responses import iterate_glm_responses
from cmcformula.likelihoods.interfaces.diagnostics import WarningMessages
from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure
from cmcformula.likelihoods.mixed.results.null_samples import iterate_null_samples
from cmcformula.likelihoods.rows import Codes
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted  # noqa: F401


class MixedDiagnostics(FamilyDiagnostics["MixedFitted"]):
    @property
    def residual_types(self) -> tuple[str, ...]:  # type: ignore[override]
        types = ("response", "pearson", "working", "deviance")
        return (*(types if self.model.likelihood.is_linear else types[::-1]), "quantile")

    @cached_property
    def _predictions(self) -> tuple[Family, Floats, Floats]:
        model, parameters, family = self.model, self.model.parameters, self.model.likelihood.family
        eta = parameters.compute_linear_predictor(model.matrix.values) + model.obs.offset
        for term, effects in zip(model.obs.terms, parameters.extras["effects"], strict=True):
            eta += np.vecdot(term.values, effects[term.codes])
        return family, eta, family.link.linkinv(eta)

    def _build_system_inputs(self) -> tuple[RandomStructure, Codes, Floats, Floats]:
        """Return the structure, its rows' indices, their working weights, and theta."""
        model, obs = self.model, self.model.obs
        structure = RandomStructure(obs.drop_zero_weights().terms)
        rows = np.flatnonzero(obs.weights > 0)[structure.order]
        family, eta, mu = self._predictions
        weights = family.compute_working_values(obs, eta, mu)[1][rows]
        relative = [c.covariance / model.sigma**2 for c in model.estimate.solution.components]
        return structure, rows, weights, structure.to_theta(relative)

    def _compute_leverage(self) -> Floats:
        """Compute the leverages, which in a linear model are lme4's ``hatvalues``."""
        model, (structure, rows, weights, theta) = self.model, self._build_system_inputs()
        hat, x = np.zeros(len(model.obs.y)), model.matrix.values[np.ix_(rows, model.is_estimable)].T
        hat[rows] = structure.compute_leverage(x, theta, weights)
        return hat

    def _draw_linear_predictor(self, rng: np.random.Generator) -> Floats:
        """Draw the effects from Laplace's approximation to their distribution given the data.

        Residuals at one such draw are independent and have the nominal distribution
        (Waagepetersen 2006), whereas those at the conditional modes are too small.
        """
        structure, rows, weights, theta = self._build_system_inputs()
        (family, eta, _), lam = self._predictions, structure.build_lambda(theta)
        system, eta = structure.factorise_system(lam, weights)[0], eta.copy()
        above, below = (
            family.compute_working_values(self.model.obs, shifted, family.link.linkinv(shifted))[1]
            for shifted in (eta + 1e-4, eta - 1e-4)
        )
        # The slope of the weights skews the distribution, which moves its mean from the mode.
        variances = structure.compute_effect_variances(lam, system.compute_inverse_blocks())
        skew = -variances * (above - below)[rows] / 4e-4
        # `noise` has the system's matrix as its covariance, so the solution has the inverse.
        noise = structure.apply_z_lambda_transpose(lam, rng.normal(skew, np.sqrt(weights)))
        deviations = system.solve_system(noise + rng.normal(size=noise.shape))
        eta[rows] += self.model.sigma * structure.apply_z_lambda(lam, deviations)
        return eta

    def iterate_responses(self, rng: np.random.Generator) -> Iterator[Any]:
        """Draw new random effects for each response, as lme4 does by default."""
        family = self.model.likelihood.family
        return iterate_glm_responses(self.model, family, self._iterate_means(rng), rng)

    def _iterate_means(self, rng: np.random.Generator) -> Iterator[Floats]:
        model, obs = self.model, self.model.obs
        fixed = model.parameters.compute_linear_predictor(model.matrix.values) + obs.offset
        roots = [compute_covariance_root(c.covariance) for c in model.estimate.solution.components]
        while True:
            eta = fixed.copy()
            for term, root in zip(obs.terms, roots, strict=True):
                effects = rng.normal(size=(term.codes.max() + 1, len(root))) @ root.T
                eta += np.vecdot(term.values, effects[term.codes])
            yield model.likelihood.family.link.linkinv(eta)

    def _iterate_null_samples(self) -> Iterator[CountSample]:
        return iterate_null_samples(self.model)

    def _get_overdispersion_remedy(self) -> str:
        return "add (1 | row_id) to the formula, where row_id is a column that numbers the rows"

    def compute_influence(self) -> dict[str, Floats]:
        return {name: v for name, v in super().compute_influence().items() if name != ".sigma"}

    def collect_warnings(self) -> WarningMessages:
        return super().collect_warnings() | {
            ResponseWarning: fit_warnings.describe_response_problem(self.model),
            DispersionWarning: self._describe_overdispersion(),
        }

    def _describe_separation(self) -> str:
        glm_estimate = self.model.likelihood.conditional_glm.fit(self.model.matrix.values)
        return fit_warnings.describe_separation(self.model, glm_estimate)

    def _describe_overdispersion(self) -> str:
        """Test the conditional residuals for overdispersion, with df = n - trace(hat matrix)."""
        model, n, components = self.model, self.model.obs.n, self.model.estimate.solution.components
        # An observation-level random effect already models the dispersion.
        if model.likelihood.is_linear or any(len(c.effects) == n for c in components):
            return ""
        remedy = self._get_overdispersion_remedy()
        # Test at the lower bound `min_df` first, which usually avoids computing the trace.
        min_df = n - model.estimate.rank - sum(c.effects.size for c in components)
        if not fit_warnings.describe_overdispersion(model, max(min_df, 1), remedy):
            return ""
        return fit_warnings.describe_overdispersion(model, n - self._influence["hat"].sum(), remedy)

    def _describe_nonconvergence(self, remedy: str = "") -> str:
        cause = "residual variance" if self.model.likelihood.is_linear else "variation"
        return (
            "The fit did not converge, so the estimates may not maximise the likelihood. The terms "
            f"may leave no {cause} within the groups; use fewer fixed or random ones."
        )
