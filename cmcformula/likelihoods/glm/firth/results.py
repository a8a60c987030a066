"""The results of a Firth fit: penalized profile intervals and likelihood ratio tests."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.errors import CmcError
from cmcformula.inference.wald import ColumnOrdering
from cmcformula.likelihoods.fitted import Components, Fitted
from cmcformula.likelihoods.glm.firth.fitter import FirthPoint, FirthProblem
from cmcformula.likelihoods.glm.fitting.problem import GlmProblem
from cmcformula.likelihoods.glm.results.diagnostics import GlmDiagnostics
from cmcformula.likelihoods.glm.results.fitted import GlmFitted
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter, format_statistics
from cmcformula.likelihoods.interfaces.inference import (
    Columns,
    compute_critical_value,
    compute_p_values,
    is_test_requested,
)
from cmcformula.likelihoods.nested_models import NestedPairInference, is_nested
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.numbers import format_number, format_p_values


class FirthInference(NestedPairInference["FirthFitted"]):
    """Every test constrains coefficients of the larger model, and uses that model's penalty."""

    interval_methods = ("profile", "wald")
    _title = "Penalized likelihood ratio tests"

    def _locate_optimum(self, x: Floats, coef: Floats) -> tuple[FirthProblem, FirthPoint]:
        obs = self.model.obs
        x = x if obs.weights.all() else x[obs.weights > 0]
        problem = FirthProblem(
            GlmProblem.from_rows(x, obs.drop_zero_weights(), self.model.family)[0]
        )
        return problem, problem.evaluate_at(problem.factor @ coef)

    @cached_property
    def _optimum(self) -> tuple[FirthProblem, FirthPoint]:
        return self._locate_optimum(self.model.x, self.model.estimate.coef[self.model.is_estimable])

    def compute_ratio(self, mask: Mask) -> float:
        """Compute the penalized likelihood ratio of the estimable coefficients in `mask`."""
        problem, optimum = self._optimum
        return problem.compute_profile(optimum, mask)

    @cached_property
    def _signed_roots(self) -> Floats:
        roots, masks = np.sign(self.model.estimate.coef), np.eye(self.model.estimate.rank) > 0
        roots[self.model.is_estimable] *= np.sqrt([*map(self.compute_ratio, masks)])
        return roots

    def compute_covariance_root(self) -> Floats:
        return self.model.estimate.root

    def build_coefficient_table(
        self, exponentiate: bool = False, level: float | None = None
    ) -> pd.DataFrame:
        """The statistic is the signed root of the penalized likelihood ratio."""
        table, roots = super().build_coefficient_table(exponentiate, level), self._signed_roots
        return table.assign(statistic=roots, p_value=2 * special.ndtr(-np.abs(roots)))

    def compute_intervals(self, level: float, method: str) -> Floats:
        if method == "profile":
            return self.compute_profile_intervals(level, self.model.is_estimable)
        return super().compute_intervals(level, method)

    def compute_profile_intervals(self, level: float, mask: Mask) -> Floats:
        """Profile the estimable coefficients in `mask`; the others' limits are NaN."""
        (problem, optimum), root = self._optimum, compute_critical_value(level)
        limits = np.full((len(mask), 2), np.nan)
        for index, row in enumerate(np.flatnonzero(self.model.is_estimable)):
            if mask[row]:
                limits[row] = [problem.solve_limit(optimum, index, r) for r in (-root, root)]
        return limits

    def compute_information_criterion(self, penalty: float) -> float:
        """Return NaN, because the estimate does not maximise the likelihood."""
        return np.nan

    def validate_stepwise_support(self) -> None:
        raise CmcError(
            "step uses AIC, which a Firth fit does not have; select with firth=False, and then "
            "use update(firth=True)"
        )

    def _validate_nesting(self, smaller: Fitted, larger: Fitted) -> None:
        if not is_nested(smaller, larger, self.model.likelihood):
            raise CmcError(
                "with firth=True, anova needs nested models with the same rows, weights and "
                "offsets, because it tests the coefficients that one adds to the other"
            )

    def _test_pairs(self, pairs: Iterable[Sequence[Floats]], test: str | None) -> Columns:
        has_test, rows = is_test_requested(test), [(np.nan, np.nan)]
        for smaller, larger in pairs:
            both, width = np.hstack([smaller, larger]), smaller.shape[1]
            factor = self.model.likelihood.factor(both, False)[:, :-1]
            basis = np.array(ColumnOrdering.from_factor(factor, range(width)).basis, dtype=int)
            if not (is_tested := basis >= width).any():
                rows.append((0, np.nan))
                continue
            x, start = both[:, basis], None
            if larger is self.model.matrix.values:
                target = factor[:, width:] @ np.nan_to_num(self.model.estimate.coef)
                start = np.linalg.lstsq(factor[:, basis], target)[0]
            problem, optimum = self._locate_optimum(x, self.model.likelihood.fit(x, start).coef)
            rows.append((is_tested.sum(), problem.compute_profile(optimum, is_tested)))
        df, ratio = np.array(rows).T
        table = {"Df": df, "Chisq": ratio}
        return table | ({"Pr(>Chi)": compute_p_values(df, ratio)} if has_test else {})


class FirthDiagnostics(GlmDiagnostics):
    def compute_residuals(self, kind: str) -> Floats:
        # A saturated Firth fit has nonzero residuals, which GlmDiagnostics would set to zero.
        return super(GlmDiagnostics, self).compute_residuals(kind)

    def to_statsmodels(self) -> Any:
        raise CmcError("to_statsmodels is not defined with firth=True, which statsmodels lacks")


class FirthFormatter(SummaryFormatter["FirthFitted"]):
    def get_call_arguments(self) -> dict[str, str]:
        return {"family": "binomial", "firth": "TRUE"}

    def format_footer(self) -> list[str]:
        model, is_tested = (
            self.model,
            self.model.layout.is_term_coefficient[self.model.is_estimable],
        )
        statistics = {"Deviance": model.estimate.deviance, "Null deviance": model.null_deviance}
        lines = [
            "Firth's penalized likelihood; z is the signed root of the penalized likelihood ratio",
            f"{model.obs.n:,} observations    {format_statistics(statistics)}",
            *self._format_dropped_rows(),
        ]
        if not (df := int(is_tested.sum())):
            return lines
        ratio = FirthInference(model).compute_ratio(is_tested)
        p_text = format_p_values([special.chdtrc(df, ratio)])[0]
        test = f"{format_number(ratio, 4)} on {df} df, p-value: {p_text}"
        return [*lines, f"Penalized likelihood ratio test of all terms: {test}"]


class FirthFitted(GlmFitted):
    components = Components(FirthInference, FirthDiagnostics, FirthFormatter)
    extensions, firth = ("firth",), True

    @cached_property
    def null_deviance(self) -> float:
        return self.likelihood.fit(self.matrix.values[:, : self.design.intercept]).deviance
