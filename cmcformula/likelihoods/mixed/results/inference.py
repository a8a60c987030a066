"""The intervals and tables of lme4. Profiles and comparisons use maximum likelihood, not REML."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.results.intervals import solve_profile_limit
from cmcformula.likelihoods.interfaces.inference import (
    Columns,
    Inference,
    build_comparison_table,
    compute_critical_value,
    compute_decreases,
    compute_p_values,
    count_fitted_parameters,
    is_test_requested,
)
from cmcformula.likelihoods.mixed.results.satterthwaite import Satterthwaite
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.anova_table import AnovaTable, build_anova_table

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted


class MixedInference(Inference["MixedFitted"]):
    interval_methods = ("profile", "wald")

    @property
    def _ml_model(self) -> MixedFitted:
        return self._ml_refit if self.model.reml else self.model

    @cached_property
    def _ml_refit(self) -> MixedFitted:
        model, likelihood = self.model, replace(self.model.likelihood, reml=False)
        estimate = likelihood.fit(model.matrix.values)
        refit = likelihood.make_fitted(model.design, model.matrix, estimate)
        refit.formula_text = model.formula_text
        return refit

    @cached_property
    def _satterthwaite(self) -> Satterthwaite:
        return Satterthwaite.from_model(self.model)

    def compute_contrast_df(self, contrasts: Floats) -> Floats:
        """Compute Satterthwaite's df for each row of `contrasts`; infinite for a GLMM."""
        if not self.model.likelihood.is_linear:
            return np.full(len(contrasts), np.inf)
        return self._satterthwaite.compute_df(contrasts)

    def build_coefficient_table(
        self, exponentiate: bool = False, level: float | None = None
    ) -> pd.DataFrame:
        """Omit a linear model's p-values, as lme4 does: its t values have no known distribution."""
        table = super().build_coefficient_table(exponentiate, level)
        return table.assign(p_value=np.nan) if self.model.likelihood.is_linear else table

    def compute_intervals(self, level: float, method: str) -> Floats:
        if method != "profile":
            return super().compute_intervals(level, method)
        model, solution = self.model, self._ml_model.estimate.solution
        x, cutoff = model.matrix.values[:, model.is_estimable], compute_critical_value(level)
        fitter = model.likelihood.make_fitter(x)

        def compute_root(j: int, value: float) -> float:
            return np.sqrt(max(fitter.profile_coefficient(solution, j, value) - solution.loss, 0))

        limits = np.full((len(model.is_estimable), 2), np.nan)
        for j, index in enumerate(np.flatnonzero(model.is_estimable)):
            centre, step = solution.coef[j], 1.1 * cutoff * np.sqrt(solution.cov[j, j])
            if model.estimate.unbounded:
                step = min(step, max(abs(centre) / 8, 1 / np.abs(x[:, j]).max()))
            profile = partial(compute_root, j)
            limits[index] = [solve_profile_limit(profile, centre, s, cutoff) for s in (-step, step)]
        return limits

    def extract_aic(self, k: float) -> float:
        return self._ml_model.inference.compute_information_criterion(k)

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        """Tabulate sums of squares at the fitted variances. An explicit `test` refits instead."""
        if test != "auto" and is_test_requested(test):
            return Inference(self._ml_model).test_sequential_terms(test)
        model, solution = self.model, self.model.estimate.solution
        assign = model.matrix.assign[model.is_estimable]
        squares = pd.Series((solution.factor @ solution.coef) ** 2).groupby(assign)
        sums, counts = (part.drop(-1, errors="ignore") for part in (squares.sum(), squares.size()))
        table = {"npar": counts, "Sum Sq": sums, "Mean Sq": sums / counts}
        table["F value"] = table["Mean Sq"] / model.statistics.dispersion
        columns = {name: values.to_numpy() for name, values in table.items()}
        labels = [model.layout.term_labels[index] for index in sums.index]
        return build_anova_table(columns, labels, "Analysis of Variance Table")

    def is_comparable_with(self, other: Fitted) -> bool:
        """Accept a GLM or mixed model of the same family, fitted without a penalty."""
        is_same = getattr(other.likelihood, "family", None) == self.model.likelihood.family
        return is_same and not (other.obs.robust or "firth" in other.extensions)

    def compare_models(self, others: Sequence[Fitted], test: str | None) -> AnovaTable:
        """Compare the models in order of increasing parameter count."""
        inferences = (model.inference for model in (self.model, *others))
        models = [i._ml_model if isinstance(i, MixedInference) else i.model for i in inferences]
        models.sort(key=count_fitted_parameters)
        rows = [(count_fitted_parameters(model), model.estimate.loglik) for model in models]
        count, loglik = np.array(rows).T
        deviance = -2 * loglik
        table = {
            "npar": count,
            "AIC": deviance + 2 * count,
            "BIC": deviance + np.log(self.model.obs.n) * count,
            "logLik": loglik,
            "deviance": deviance,
            "Chisq": np.maximum(compute_decreases(deviance), 0),
            "Df": -compute_decreases(count),
        }
        if is_test_requested(test):
            table["Pr(>Chisq)"] = compute_p_values(table["Df"], table["Chisq"])
        return build_comparison_table("Models fitted by maximum likelihood", models, table)

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        return Inference(self._ml_model).test_single_terms(kind, matrices, test, k)
