"""The results of a negative binomial fit, with MASS's printout and comparisons."""

import math
from collections.abc import Sequence

import numpy as np

from cmcformula.errors import DispersionWarning
from cmcformula.likelihoods.fitted import Components
from cmcformula.likelihoods.glm.results.diagnostics import GlmDiagnostics
from cmcformula.likelihoods.glm.results.fitted import GlmFitted
from cmcformula.likelihoods.glm.results.formatter import GlmFormatter
from cmcformula.likelihoods.glm.results.inference import GlmInference
from cmcformula.likelihoods.interfaces.diagnostics import WarningMessages
from cmcformula.likelihoods.interfaces.inference import (
    build_comparison_table,
    compute_decreases,
    compute_p_values,
)
from cmcformula.likelihoods.negative_binomial.theta import ThetaLikelihood
from cmcformula.report.document import Block, Preformatted
from cmcformula.report.formatting.anova_table import AnovaTable


class NegativeBinomialInference(GlmInference):
    _sequential_suffix = ", with theta held fixed"

    def compare_models(self, others: Sequence[GlmFitted], test: str | None) -> AnovaTable:
        models = sorted([self.model, *others], key=lambda model: -model.statistics.df_residual)
        rows = [(m.estimate.theta, m.statistics.df_residual, 2 * m.estimate.loglik) for m in models]
        theta, residual_df, twice_loglik = np.array(rows, dtype=float).T
        df, ratio = compute_decreases(residual_df), -compute_decreases(twice_loglik)
        columns = {"theta": theta, "Resid. df": residual_df, "2 x log-lik.": twice_loglik}
        columns |= {"df": df, "LR stat.": ratio, "Pr(Chi)": compute_p_values(df, ratio)}
        title = "Likelihood ratio tests of Negative Binomial Models"
        table = build_comparison_table(title, models, columns)
        table.digits = 7
        return table


class NegativeBinomialDiagnostics(GlmDiagnostics):
    def collect_warnings(self) -> WarningMessages:
        messages, theta = super().collect_warnings(), self.model.estimate.theta
        if theta == ThetaLikelihood(self.model.obs).max_theta:
            messages[DispersionWarning] = (
                f"The estimate of theta is infinite (shown as {theta:g}): the counts vary no "
                "more than Poisson counts do, and this is the Poisson fit. Use family='poisson'."
            )
        return messages


class NegativeBinomialFormatter(GlmFormatter):
    def format_summary(self) -> list[Block]:
        obs, estimate, theta = self.model.obs, self.model.estimate, self.model.estimate.theta
        assert theta is not None
        mu = estimate.mu[obs.weights > 0]
        error = ThetaLikelihood(obs.drop_zero_weights()).compute_std_error(mu, theta)
        decimals, cells = 0, [f"{theta:g}", "NA"]
        if error > 0:
            decimals = max(2 - math.floor(math.log10(error)), 0)
            cells = [f"{theta:.{decimals}f}", f"{error:.{decimals}f}"]
        text = (
            f"              Theta:  {cells[0]}\n"
            f"          Std. Err.:  {cells[1]}\n\n"
            f" 2 x log-likelihood:  {2 * estimate.loglik:.{max(decimals, 3)}f}"
        )
        return [*super().format_summary(), Preformatted(text)]


class NegativeBinomialFitted(GlmFitted):
    components = Components(
        NegativeBinomialInference, NegativeBinomialDiagnostics, NegativeBinomialFormatter
    )
