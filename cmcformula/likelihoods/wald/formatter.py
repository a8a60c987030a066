"""The printouts of a model with a sandwich covariance."""

from functools import partial

import numpy as np
from scipy import special

from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter, format_statistics
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.wald.cluster_checks import ClusterChecks
from cmcformula.likelihoods.wald.inference import WaldInference
from cmcformula.report.document import Block, Preformatted
from cmcformula.report.formatting.numbers import format_number, format_p_values


def use_wald_inference(model: Fitted, inference: type[WaldInference] = WaldInference) -> None:
    """Replace the inference and formatter of `model` with ones that use a sandwich covariance."""
    call_arguments = model.formatter.get_call_arguments()
    if model.obs.robust.is_explicit:
        call_arguments["robust"] = "TRUE"
    formatter = partial(WaldFormatter, call_arguments=call_arguments)
    model.components = model.components._replace(inference=inference, formatter=formatter)
    model.extensions = tuple(name for name in model.extensions if name != "f_statistic")


class WaldFormatter(SummaryFormatter):
    """Prints only the statistics that are valid for dependent rows."""

    def __init__(self, model: Fitted, call_arguments: dict[str, str]) -> None:
        super().__init__(model)
        self._call_arguments = call_arguments

    def get_call_arguments(self) -> dict[str, str]:
        return self._call_arguments

    def format_selected_model(self, title: str) -> list[Block]:
        return [self.format_coefficients(title), Preformatted("\n".join(self._describe_errors()))]

    def format_footer(self) -> list[str]:
        model = self.model
        statistics = {"Deviance": model.estimate.deviance, "Null deviance": model.null_deviance}
        if "r_squared" in model.extensions:
            statistics = {"Residual standard error": model.sigma, "R-squared": model.r_squared}
        if model.statistics.theta is not None:
            statistics["Theta"] = model.statistics.theta
        count = f"{model.likelihood.nobs:,} {model.likelihood.wording.unit}s"
        lines = [*self._describe_errors(), f"{count}    {format_statistics(statistics)}"]
        return lines + self._format_dropped_rows() + self._format_overall_test()

    def _describe_errors(self) -> list[str]:
        model, estimator = self.model, self.model.inference.estimator
        kind = "Design-based" if estimator.is_survey else "Robust (sandwich)"
        line = f"{kind} standard errors, from {estimator.format_cluster_counts()}"
        line += f"; t tests on {model.inference.test_df} df" * (model.inference.test_df is not None)
        terms = ClusterChecks(model).cluster_effects
        if effects := format_names(model.layout.term_labels[term] for term in terms):
            return [line, f"Errors of the intercept and {effects} (nested) have no meaning."]
        return [line]

    def _format_overall_test(self) -> list[str]:
        inference, nuisance = self.model.inference, ClusterChecks(self.model).nuisance_terms
        solver, x, assign = inference.get_solver_columns()
        null_x = x[:, np.isin(assign, [-1, *nuisance])]
        df, wald = inference.estimator.test_nested_models(null_x, x, solver)
        if np.isnan(wald):
            return []
        if (test_df := inference.test_df) is None:
            test = f"chi-squared = {format_number(wald, 4)} on {df}"
            p_value = special.chdtrc(df, wald)
        else:
            test = f"F = {format_number(wald / df, 4)} on {df} and {test_df}"
            p_value = special.fdtrc(df, test_df, wald / df)
        terms, p_text = "other " * bool(nuisance) + "terms", format_p_values([p_value], 4)[0]
        return [f"Robust Wald test of all {terms}: {test} df, p-value: {p_text}"]
