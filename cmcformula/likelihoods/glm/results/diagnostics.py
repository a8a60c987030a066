"""The residuals, influence measures and warnings of a GLM, with or without random effects."""

from collections.abc import Iterator
from functools import cached_property
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cmcformula.errors import (
    AliasingWarning,
    BoundaryWarning,
    CmcError,
    DispersionWarning,
    PerfectFitWarning,
    ResponseWarning,
)
from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.families import distributions
from cmcformula.likelihoods.glm.families.case_weights import has_integer_counts, split_weights
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.results import assumptions, fit_warnings
from cmcformula.likelihoods.glm.results.count_tests import CountSample
from cmcformula.likelihoods.glm.results.simulated_responses import iterate_glm_responses
from cmcformula.likelihoods.glm.results.to_statsmodels import to_statsmodels
from cmcformula.likelihoods.interfaces.diagnostics import Diagnostics, WarningMessages
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.quantile_residuals import (
    TailProbabilities,
    list_plotted_cases,
    make_fixed_generator,
)
from cmcformula.likelihoods.rounded_copies import project_rounded_copies
from cmcformula.numerics.linalg import Floats, solve_upper
from cmcformula.report.plots import fit

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.results.fitted import GlmFitted  # noqa: F401


class FamilyDiagnostics[M: Fitted](Diagnostics[M]):
    """Diagnostics that follow from a family, fitted means and leverages."""

    @property
    def _predictions(self) -> tuple[Family, Floats, Floats]:
        """The family, eta and mu."""
        raise NotImplementedError

    def _compute_leverage(self) -> Floats:
        raise NotImplementedError

    def _draw_linear_predictor(self, rng: np.random.Generator) -> Floats:
        """Return eta, with any random effects drawn from their distribution given the data."""
        return self._predictions[1]

    def _iterate_null_samples(self) -> Iterator[CountSample]:
        """Yield the simulated samples that calibrate the tests of counts, if they need any."""
        return iter(())

    def _get_overdispersion_remedy(self) -> str:
        name = self._predictions[0].name
        return f"use family='quasi{name}'" + " or 'negative_binomial'" * (name == "poisson")

    @property
    def _has_quantile_panels(self) -> bool:
        return distributions.is_discrete(self._predictions[0]) and has_integer_counts(self.model)

    @property
    def caption(self) -> str:  # type: ignore[override]
        kind = "Randomised quantile residuals" if self._has_quantile_panels else "Residuals"
        condition = ", given each group's effects" * bool(self.model.design.random)
        return f"{kind} of the chosen model{condition}. The three most extreme rows are named."

    def compute_fitted_values(self) -> Floats:
        return self._predictions[2]

    @np.errstate(all="ignore")
    def compute_residuals(self, kind: str) -> Floats:
        obs, (family, eta, mu) = self.model.obs, self._predictions
        if kind == "response":
            return obs.y - mu
        if kind == "working":
            return family.compute_working_values(obs, eta, mu)[0]
        if kind == "pearson":
            unit = (obs.y - mu) / np.sqrt(family.variance(mu))
        else:
            unit = np.sign(obs.y - mu) * np.sqrt(family.compute_unit_deviance(obs.y, mu))
        return np.where(obs.weights > 0, unit * np.sqrt(obs.weights), 0.0)

    def draw_quantile_residuals(self, rng: np.random.Generator) -> Floats:
        model, family = self.model, self._predictions[0]
        if not distributions.has_distribution(family):
            remedy = "it needs a distribution function; use type='deviance' or 'pearson'"
            raise_unsupported(model.likelihood, "a quantile residual", remedy)
        if distributions.is_discrete(family) and not has_integer_counts(model):
            raise CmcError(
                "quantile residuals need integer counts; pass a proportion's trials as weights, "
                "or use type='deviance'"
            )
        residuals = self._compute_tails(self._draw_linear_predictor(rng)).draw_residuals(rng)
        return np.where(model.obs.weights > 0, residuals, np.nan)

    def _compute_tails(self, eta: Floats) -> TailProbabilities:
        model, family, (frequencies, sizes) = (
            self.model,
            self._predictions[0],
            split_weights(self.model),
        )
        # The estimated dispersion has the mean of any survey weights as a factor.
        dispersion = model.statistics.dispersion / frequencies[frequencies > 0].mean()
        mu = family.link.linkinv(eta)
        return distributions.compute_tail_probabilities(family, model.obs.y, mu, sizes, dispersion)

    def iterate_responses(self, rng: np.random.Generator) -> Iterator[Any]:
        family, _, mu = self._predictions
        return iterate_glm_responses(self.model, family, repeat(mu), rng)

    def run_assumption_tests(self) -> list[AssumptionTest]:
        model, (family, _, mu) = self.model, self._predictions
        if not assumptions.has_count_assumptions(model, family):
            return []
        frequencies, sizes = split_weights(model)
        is_binomial, hat = family.distribution == "binomial", self._influence["hat"]
        sample = CountSample.from_rows(model.obs.y, mu, sizes, is_binomial, hat, frequencies)
        samples, remedy = [sample, *self._iterate_null_samples()], self._get_overdispersion_remedy()
        return list(assumptions.iterate_count_tests(model, family, samples, remedy))

    @cached_property
    def _influence(self) -> dict[str, Floats]:
        """R's ``hatvalues``, ``rstandard``, ``influence()$sigma`` and ``cooks.distance``."""
        hat, statistics = self._compute_leverage(), self.model.statistics
        hat[hat > 1 - 1e-12] = 1
        deviance, pearson = self.compute_residuals("deviance"), self.compute_residuals("pearson")
        with np.errstate(all="ignore"):
            complement = np.where(hat < 1, 1 - hat, np.nan)
            scale = np.sqrt(statistics.dispersion * complement)
            deleted_deviance = deviance @ deviance - np.nan_to_num(deviance**2 / complement)
            cooks_distance = (pearson / scale) ** 2 * hat / (complement * self.model.estimate.rank)
            return {
                "hat": hat,
                "std_deviance": deviance / scale,
                "std_pearson": pearson / scale,
                "sigma": np.sqrt(deleted_deviance / (statistics.df_residual - 1)),
                "cooks_distance": cooks_distance,
            }

    def compute_influence(self) -> dict[str, Floats]:
        return {
            ".resid": self.compute_residuals(self.residual_types[0]),
            ".std_resid": self._influence["std_deviance"],
            ".hat": self._influence["hat"],
            ".sigma": self._influence["sigma"],
            ".cooksd": self._influence["cooks_distance"],
        }

    def plot_diagnostics(self, axes: Any) -> Any:
        model, eta = self.model, self._predictions[1]
        columns = {"linear_predictor": eta, "pearson": self.compute_residuals("pearson")}
        rows = pd.DataFrame(columns | self._influence, model.design.index)
        cases = None
        if self._has_quantile_panels:
            eta = self._draw_linear_predictor(rng := make_fixed_generator())
            indices = list_plotted_cases(split_weights(model).frequencies)
            residuals = self._compute_tails(eta).draw_residuals(rng, indices)
            cases = pd.DataFrame(
                {"linear_predictor": eta[indices], "quantile": residuals}, rows.index[indices]
            )
        return fit.plot_diagnostics(rows[model.obs.weights > 0], model.estimate.rank, axes, cases)


class GlmDiagnostics(FamilyDiagnostics["GlmFitted"]):
    residual_types = ("deviance", "pearson", "working", "response", "partial", "quantile")

    @property
    def _predictions(self) -> tuple[Family, Floats, Floats]:
        estimate = self.model.estimate
        return estimate.family, estimate.eta, estimate.mu

    def _compute_leverage(self) -> Floats:
        estimate = self.model.estimate
        whitened = solve_upper(estimate.factor, self.model.x.T, transposed=True)
        return estimate.working_weights * np.einsum("ij,ij->j", whitened, whitened)

    def compute_residuals(self, kind: str) -> Floats:
        if kind == "deviance" and self.model.statistics.df_residual <= 0:
            return np.zeros(len(self.model.obs.y))
        return super().compute_residuals(kind)

    def to_statsmodels(self) -> Any:
        return to_statsmodels(self.model)

    def collect_warnings(self) -> WarningMessages:
        model, messages = self.model, super().collect_warnings()
        if not model.likelihood.aliases_rounded_copies and (copies := self._find_rounded_copies()):
            messages[AliasingWarning] = (
                f"{messages[AliasingWarning]} Nearly aliased columns: {format_names(copies)}. Each "
                "is a linear combination of earlier columns up to rounding, as a float32 copy is. "
                "Like R's glm, the fit estimates a coefficient from that rounding error, which "
                "inflates the others; remove these columns from the formula."
            ).strip()
        if model.estimate.on_boundary:
            messages[BoundaryWarning] = (
                f"The maximum lies on the boundary: under the {model.family.link.name} link some "
                "fitted means are at the end of their range. The estimates are valid, but standard "
                "errors and Wald tests are not reliable there; use profile intervals, or another "
                "link."
            )
        df, remedy = model.statistics.df_residual, self._get_overdispersion_remedy()
        return messages | {
            ResponseWarning: fit_warnings.describe_response_problem(model),
            PerfectFitWarning: fit_warnings.describe_perfect_fit(model),
            DispersionWarning: fit_warnings.describe_overdispersion(model, df, remedy),
        }

    def _find_rounded_copies(self) -> list[str]:
        """Find the columns that are linear combinations of earlier ones, up to rounding."""
        model, x = self.model, self.model.matrix.values
        strata = np.zeros(len(x), np.intp) if model.design.intercept else None
        if (projected := project_rounded_copies(x, model.obs.weights > 0, strata)) is x:
            return []
        return list(compress(model.layout.names, (projected != x).any(axis=0)))

    def _describe_separation(self) -> str:
        return fit_warnings.describe_separation(self.model, self.model.estimate)

    def _describe_nonconvergence(self, remedy: str = "") -> str:
        return super()._describe_nonconvergence("Check for outliers, or try another link.")
