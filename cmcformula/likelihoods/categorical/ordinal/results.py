"""The results of an ordinal fit, with polr's printouts and intervals."""

from functools import partial
from itertools import compress

import numpy as np

from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.categorical.ordinal.proportionality import run_proportional_odds_test
from cmcformula.likelihoods.categorical.results import (
    CategoricalDiagnostics,
    CategoricalFormatter,
    CategoricalInference,
)
from cmcformula.likelihoods.fitted import Components, Fitted
from cmcformula.likelihoods.glm.results.intervals import solve_profile_limit
from cmcformula.likelihoods.interfaces.inference import compute_critical_value
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import Block, Paragraph, Preformatted
from cmcformula.report.formatting.numbers import format_coefficient_table, format_numbers
from cmcformula.report.summaries.fit_summary import format_named_values


class OrdinalInference(CategoricalInference):
    interval_methods = ("profile", "wald")
    _anova_title = "ordinal regression models"

    def compute_intervals(self, level: float, method: str) -> Floats:
        """Compute limits at `level`. Thresholds get Wald limits, as R does not profile them."""
        limits = super().compute_intervals(level, "wald")
        if method != "profile":
            return limits
        model, estimate, is_estimable = self.model, self.model.estimate, self.model.is_estimable
        objective, origin, source = model.likelihood.build_problem(model.matrix.values)
        n, indices = objective.n_parameters, source[is_estimable]
        optimum, cov = np.zeros(n), np.zeros((n, n))
        optimum[indices] = (estimate.coef - origin)[is_estimable]
        cov[np.ix_(indices, indices)] = self.covariance[np.ix_(is_estimable, is_estimable)]
        cutoff, scale = compute_critical_value(level), model.likelihood.loss_scale

        def compute_root(j: int, value: float) -> float:
            starts = [b + (value - b[j]) * (np.arange(n) == j) for b in (optimum, 0 * optimum)]
            starts.append(optimum + (value - optimum[j]) * cov[j] / cov[j, j])
            start = min(starts, key=lambda b: np.nan_to_num(objective.compute_loss(b), nan=np.inf))
            deviance = objective.maximise_likelihood(start, j).loss * scale
            return float(np.sqrt(np.clip(deviance - estimate.deviance, 0, 1e12)))

        for index in np.flatnonzero(is_estimable & model.layout.is_term_coefficient).tolist():
            j, step = source[index], 1.1 * cutoff * self.std_errors[index]
            if estimate.infinite[index]:
                column = model.matrix.values[:, model.layout.coefficients[index].column]
                step = max(abs(optimum[j]) / 8, 1 / np.abs(column).max())
            solve = partial(solve_profile_limit, partial(compute_root, j), optimum[j])
            limits[index] = solve(-step, cutoff), solve(step, cutoff)
        return limits


class OrdinalDiagnostics(CategoricalDiagnostics):
    def run_assumption_tests(self) -> list[AssumptionTest]:
        is_testable = self.model.statistics.size and len(self.model.obs.levels) > 2
        return [run_proportional_odds_test(self.model)] if is_testable else []


class OrdinalFormatter(CategoricalFormatter):
    def get_call_arguments(self) -> dict[str, str]:
        link = self.model.likelihood.link
        return {} if link == "logit" else {"method": f'"{link}"'}

    def _format_block(self, title: str, is_slope: bool, is_brief: bool = False) -> Block:
        """Format the slopes or the thresholds; unless `is_brief`, with standard errors."""
        model, mask = self.model, self.model.layout.is_term_coefficient == is_slope
        if not (names := list(compress(model.layout.names, mask))):
            return Paragraph("No coefficients")
        if is_brief:
            cells = format_numbers(model.estimate.coef[mask])
            return Preformatted(format_named_values(names, cells), title)
        table = model.inference.build_coefficient_table()[mask]
        table, digits = (table, 4) if is_slope else (table.round(4), 9)
        columns = [table[name] for name in ("estimate", "std_error", "statistic")]
        header = ["Value", "Std. Error", "t value"]
        return format_coefficient_table(header, names, columns, "nnn", digits=digits, title=title)

    def format_summary(self) -> list[Block]:
        slopes = self._format_block("Coefficients", True)
        return self._frame_blocks(slopes, self._format_block("Intercepts", False))

    def format_brief(self) -> list[Block]:
        slopes = self._format_block("Coefficients", True, is_brief=True)
        return self._frame_blocks(slopes, self._format_block("Intercepts", False, is_brief=True))


class OrdinalFitted(Fitted):
    components = Components(OrdinalInference, OrdinalDiagnostics, OrdinalFormatter)
