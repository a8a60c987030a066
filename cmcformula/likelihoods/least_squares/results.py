"""The results of least squares: a gaussian ``glm``, and the conventions of R's ``lm``."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from cmcformula.arguments import validate_option
from cmcformula.likelihoods.fitted import Components
from cmcformula.likelihoods.glm.results.diagnostics import GlmDiagnostics
from cmcformula.likelihoods.glm.results.fitted import GlmFitted
from cmcformula.likelihoods.glm.results.formatter import GlmFormatter
from cmcformula.likelihoods.glm.results.inference import GlmInference
from cmcformula.likelihoods.interfaces.inference import Columns, build_comparison_table
from cmcformula.numerics.linalg import Floats, compute_r_factor
from cmcformula.report.document import Block, Preformatted
from cmcformula.report.formatting.anova_table import AnovaTable, build_anova_table
from cmcformula.report.formatting.numbers import format_number, format_p_values

_TITLE = "Analysis of Variance Table"


class FStatistic(NamedTuple):
    """The joint test of all the terms."""

    value: float
    numdf: int
    dendf: int
    p_value: float


class LeastSquaresFitted(GlmFitted):
    """A gaussian ``glm`` that also has the statistics of ``summary.lm``."""

    extensions = ("r_squared", "adj_r_squared", "sigma", "f_statistic")

    @property
    def sigma(self) -> float:
        return float(np.sqrt(self.estimate.dispersion))

    @property
    def r_squared(self) -> float:
        """The fraction of the null deviance that the terms explain."""
        if not self.statistics.size:
            return 0.0
        return 1 - self.estimate.deviance / (self.null_deviance or np.nan)

    @property
    def adj_r_squared(self) -> float:
        statistics = self.statistics
        return 1 - (1 - self.r_squared) * statistics.df_null / (statistics.df_residual or np.nan)

    @property
    def f_statistic(self) -> FStatistic:
        size, df = self.statistics.size, self.statistics.df_residual
        decrease = max(self.null_deviance - self.estimate.deviance, 0)
        with np.errstate(all="ignore"):
            value = float(np.divide(decrease / (size or np.nan), self.estimate.dispersion))
        return FStatistic(value, size, df, float(special.fdtrc(size, df, value)))


class LmInference(GlmInference):
    interval_methods = ("t", "wald")

    def extract_aic(self, k: float) -> float:
        n, estimate = self.model.obs.n, self.model.estimate
        with np.errstate(divide="ignore"):
            return float(n * np.log(estimate.deviance / n) + k * estimate.rank)

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        """Tabulate sequential sums of squares. A term that is entirely aliased has no row."""
        model, obs, has_test = self.model, self.model.obs, _resolve_test(test, "F") == "F"
        effects = compute_r_factor([model.x, obs.y - obs.offset], obs.weights)[:, -1]
        assign, residual_df = model.matrix.assign[model.is_estimable], model.statistics.df_residual
        terms, df = np.unique(assign[assign >= 0], return_counts=True)
        squares = [np.sum(effects[: len(assign)][assign == term] ** 2) for term in terms]
        table = {"Df": np.r_[df, residual_df], "Sum Sq": np.r_[squares, model.estimate.deviance]}
        with np.errstate(all="ignore"):
            table["Mean Sq"] = table["Sum Sq"] / table["Df"]
            ratio = np.r_[table["Mean Sq"][:-1] / model.estimate.dispersion, np.nan]
        if has_test:
            table |= {"F value": ratio, "Pr(>F)": special.fdtrc(table["Df"], residual_df, ratio)}
        rows = [*(model.layout.term_labels[term] for term in terms), "Residuals"]
        heading = f"{_TITLE}\n\nResponse: {model.design.response_label}"
        return build_anova_table(table, rows, heading)

    def compare_models(self, others: Sequence[GlmFitted], test: str | None) -> AnovaTable:
        table = super().compare_models(others, _resolve_test(test, "F", "Chisq", "LRT", "Cp"))
        names = {"Resid. Df": "Res.Df", "Resid. Dev": "RSS", "Deviance": "Sum of Sq"}
        columns = {names.get(name, name): table[name].to_numpy() for name in table.columns}
        return build_comparison_table(_TITLE, [self.model, *others], columns)

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        test = _resolve_test(test, "F", "Chisq", "LRT")
        table = super().test_single_terms(kind, matrices, test, k)
        df, rss = table.pop("Df"), table.pop("Deviance")
        table.pop("scaled dev.", None)
        return {"Df": df, "Sum of Sq": np.r_[np.nan, np.abs(rss[1:] - rss[0])], "RSS": rss} | table


def _resolve_test(test: str | None, *tests: str) -> str:
    test = validate_option("test", "none" if test is None else test, ("auto", *tests, "none"))
    return "F" if test == "auto" else test


class LmDiagnostics(GlmDiagnostics):
    residual_types = ("working", "response", "deviance", "pearson", "partial", "quantile")


class LmFormatter(GlmFormatter):
    model: LeastSquaresFitted

    def get_call_arguments(self) -> dict[str, str]:
        return {}

    def format_brief(self) -> list[Block]:
        return [self.format_call(), self.format_estimates()]

    def format_summary(self) -> list[Block]:
        obs = self.model.obs
        title = "Weighted " * bool(np.ptp(obs.weights)) + "Residuals"
        if self.model.statistics.df_residual:
            residuals = self._format_residuals(title, is_lm=True)
        else:
            text = f"ALL {obs.n} residuals are 0: no residual degrees of freedom!"
            residuals = Preformatted(text, title)
        return self._frame_blocks(residuals, self.format_coefficients("Coefficients"))

    def format_footer(self) -> list[str]:
        model, test = self.model, self.model.f_statistic
        sigma = format_number(float(f"{model.sigma:.4g}"), na="NaN")
        lines = [f"Residual standard error: {sigma} on {test.dendf} degrees of freedom"]
        lines += self._format_dropped_rows()
        if not test.numdf:
            return lines
        values = model.r_squared, model.adj_r_squared, test.value
        r_squared, adjusted, ratio = (f"{value:.4g}".replace("nan", "NaN") for value in values)
        return [
            *lines,
            f"Multiple R-squared:  {r_squared},    Adjusted R-squared:  {adjusted}",
            f"F-statistic: {ratio} on {test.numdf} and {test.dendf} DF,  "
            f"p-value: {format_p_values([test.p_value], 4)[0]}",
        ]

    def build_glance_row(self) -> dict[str, Any]:
        row = {name: getattr(self.model, name) for name in ("r_squared", "adj_r_squared", "sigma")}
        test = self.model.f_statistic
        row |= {"statistic": test.value, "p_value": test.p_value, "df": test.numdf}
        return row | self._build_likelihood_columns()


class LmFitted(LeastSquaresFitted):
    components = Components(LmInference, LmDiagnostics, LmFormatter)
