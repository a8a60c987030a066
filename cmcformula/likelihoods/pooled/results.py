"""The per-row results and printouts of a pooled fit."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula import NewData
from cmcformula.inference.assumptions import AssumptionTest, pool_assumption_tests
from cmcformula.likelihoods.interfaces.diagnostics import Diagnostics
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter, format_statistics
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import Block, Preformatted, Table
from cmcformula.report.formatting.numbers import format_coefficient_table, format_numbers
from cmcformula.report.summaries.fit_summary import append_note

if TYPE_CHECKING:
    from cmcformula.likelihoods.pooled.fitted import PooledFitted  # noqa: F401

_LABELS = {
    "sigma": "Residual standard error",
    "r_squared": "R-squared",
    "concordance": "Concordance",
}


def _raise_not_pooled(call: str, reason: str) -> NoReturn:
    raise CmcError(
        f"{call} is not defined for a pooled fit: {reason}; use fit.imputations[i].{call}"
    )


class PooledDiagnostics(Diagnostics["PooledFitted"]):
    @property
    def residual_types(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.model.imputations[0].diagnostics.residual_types

    @property
    def caption(self) -> str:  # type: ignore[override]
        caption = self.model.imputations[0].diagnostics.caption
        return caption and f"{caption} They are for the first imputation alone."

    def compute_fitted_values(self) -> Floats | pd.DataFrame:
        """Transform each row's mean linear predictor, as ``predict`` does."""
        model, design = self.model, self.model.design
        prediction: Any = model.likelihood.make_prediction_model()
        rows = NewData(model.matrix.values, design.offset, design.index, random=design.random)
        if "response" in prediction.types:
            values = prediction.predict(model.parameters, rows, "response", False)
        elif "lp" in prediction.types:
            values = prediction.predict(model.parameters, rows, "lp", False, "sample")
        else:
            return super().compute_fitted_values()
        return values if values.ndim > 1 else values.to_numpy()

    def compute_residuals(self, kind: str) -> Floats:
        reason = "averaging over the imputations would shrink the residuals of incomplete rows"
        _raise_not_pooled("residuals()", reason)

    def draw_quantile_residuals(self, rng: np.random.Generator) -> Floats:
        return self.compute_residuals("quantile")

    def iterate_responses(self, rng: np.random.Generator) -> Iterator[Any]:
        _raise_not_pooled("simulate()", "each imputation has different predictors")

    def run_assumption_tests(self) -> list[AssumptionTest]:
        by_imputation = (
            model.diagnostics.run_assumption_tests() for model in self.model.imputations
        )
        return [pool_assumption_tests(tests) for tests in zip(*by_imputation, strict=False)]

    def compute_influence(self) -> Mapping[str, Floats]:
        _raise_not_pooled("augment()", "each imputation has different rows and residuals")

    def to_statsmodels(self) -> Any:
        _raise_not_pooled("to_statsmodels()", "a results object holds one data set")

    def plot_diagnostics(self, axes: Any) -> Any:
        """Draw the first imputation's diagnostics, and state that in each title."""
        panels = self.model.imputations[0].diagnostics.plot_diagnostics(axes)
        suffix = f"\n(imputation 1 of {len(self.model.imputations)})"
        for ax in np.ravel(panels):
            ax.set_title(ax.get_title("left") + suffix, loc="left")
        return panels


class PooledFormatter(SummaryFormatter["PooledFitted"]):
    def get_call_arguments(self) -> dict[str, str]:
        models = self.model.imputations
        return {"data": f"<{len(models)} imputations>"} | models[0].formatter.get_call_arguments()

    def format_coefficients(self, title: str) -> Block:
        layout = self.model.layout
        if not layout.is_displayed.any():
            return super().format_coefficients(title)
        tidy = self.model.inference.build_coefficient_table()[layout.is_displayed]
        if aliased := int(tidy["estimate"].isna().sum()):
            title += f" ({aliased} not defined because of singularities)"
        header = ["Estimate", "Std. Error", "fmi", "df", "t value", "Pr(>|t|)"]
        columns = [tidy["estimate"], tidy["std_error"], tidy["fmi"].round(3), tidy["df"].round(1)]
        columns += [tidy["statistic"], tidy["p_value"]]
        names = layout.displayed_names
        table = format_coefficient_table(header, names, columns, "eenntp", title=title)
        return append_note(table, layout.omission_note)

    def format_summary(self) -> list[Block]:
        return self._frame_blocks(
            *self._format_variances(), self.format_coefficients("Coefficients")
        )

    def format_selected_model(self, title: str) -> list[Block]:
        errors = Preformatted("\n".join(self._describe_errors(has_fmi=False)))
        return [self.format_coefficients(title), *self._format_variances(), errors]

    def _format_variances(self) -> list[Block]:
        if "varcorr" not in self.model.extensions:
            return []
        table = self.model.varcorr()
        names = (", ".join(pair.dropna()) for _, pair in table[["var1", "var2"]].iterrows())
        numbers = (format_numbers(table[name], 4) for name in ("vcov", "sdcor"))
        rows = list(zip(table["grp"], names, *numbers, strict=True))
        header = ["Groups", "Name", "Variance or covariance", "Std.Dev. or Corr"]
        return [Table(header, rows, "llrr", "Random effects (means over the imputations)")]

    def _describe_errors(self, has_fmi: bool = True) -> list[str]:
        count = len(self.model.imputations)
        legend = "; fmi is the fraction of missing information" * has_fmi
        lines = [f"Pooled over {count} imputations by Rubin's rules{legend}."]
        if self.model.obs.robust:
            estimator = SandwichEstimator(self.model.likelihood)
            kind = "design-based" if estimator.is_survey else "robust (sandwich)"
            lines.append(f"In each, errors are {kind}, from {estimator.format_cluster_counts()}.")
        return lines

    def _collect_statistics(self) -> dict[str, float]:
        values = {
            name: getattr(self.model, name) for name in self.model.extensions if name in _LABELS
        }
        is_mixed = "varcorr" in self.model.extensions
        return {} if is_mixed else values

    def format_footer(self) -> list[str]:
        model = self.model
        statistics = {_LABELS[name]: value for name, value in self._collect_statistics().items()}
        if model.statistics.theta is not None:
            statistics["Theta"] = model.statistics.theta
        statistics["Mean deviance"] = model.estimate.deviance
        count = f"{model.likelihood.nobs:,} {model.likelihood.wording.unit}s"
        return [
            *self._describe_errors(),
            f"{count}    {format_statistics(statistics)}",
            *self._format_dropped_rows(),
            "There is no AIC, since each imputation's likelihood counts imputed values as data.",
        ]

    def build_glance_row(self) -> dict[str, Any]:
        count = {"n_imputations": len(self.model.imputations)}
        return self._collect_statistics() | super().build_glance_row() | count
