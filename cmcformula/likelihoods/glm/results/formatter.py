"""The printouts of R's ``summary.glm`` and ``print.glm``."""

from typing import TYPE_CHECKING

from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter, format_quartiles
from cmcformula.report.document import Block, Paragraph, Preformatted
from cmcformula.report.formatting.numbers import (
    format_number,
    format_numbers,
    round_significant,
    round_small_to_zero,
)
from cmcformula.report.summaries.fit_summary import format_named_values

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.results.fitted import GlmFitted

_MAX_DISPLAYED_RESIDUALS = 100


class GlmFormatter(SummaryFormatter["GlmFitted"]):
    def get_call_arguments(self) -> dict[str, str]:
        family = self.model.family
        is_default = family.name != "tweedie" and family == resolve_family(family.name)
        return {"family": family.name if is_default else str(family)}

    def format_summary(self) -> list[Block]:
        model, family = self.model, format_family_label(self.model)
        dispersion = format_number(model.estimate.dispersion, na="NaN")
        deviances = format_numbers([model.null_deviance, model.estimate.deviance], 5, na="NaN")
        dfs = [str(model.statistics.df_null), str(model.statistics.df_residual)]
        width, df_width = max(map(len, deviances)), max(map(len, dfs))
        lines = [
            f"{name:>8} deviance: {deviance:>{width}}  on {df:>{df_width}}  degrees of freedom"
            for name, deviance, df in zip(("Null", "Residual"), deviances, dfs, strict=True)
        ]
        lines += [*self._format_dropped_rows(), f"AIC: {format_number(self._aic, 5)}"]
        return [
            self.format_call(),
            self._format_residuals("Deviance Residuals"),
            self.format_coefficients("Coefficients"),
            Paragraph(f"(Dispersion parameter for {family} family taken to be {dispersion})"),
            Preformatted("\n".join(lines)),
            Paragraph(f"Number of Fisher Scoring iterations: {model.estimate.iterations}"),
        ]

    def format_footer(self) -> list[str]:
        _, df_residual, df_null, *_ = self.model.statistics
        values = self.model.null_deviance, self.model.estimate.deviance, self._aic
        null, residual, aic = (format_number(round_significant(value, 4)) for value in values)
        return [
            f"Degrees of Freedom: {df_null} Total (i.e. Null);  {df_residual} Residual",
            *self._format_dropped_rows(),
            f"Null Deviance:     {null}",
            f"Residual Deviance: {residual}    AIC: {aic}",
        ]

    def _format_residuals(self, title: str, is_lm: bool = False) -> Block:
        """Format the residuals or their quartiles. If `is_lm`, include rows of zero weight."""
        model = self.model
        is_shown = (model.obs.weights > 0) | is_lm
        residuals = model.diagnostics.compute_residuals("deviance")[is_shown]
        if model.statistics.df_residual > 5 or len(residuals) > _MAX_DISPLAYED_RESIDUALS:
            return format_quartiles(residuals, title)
        cells = format_numbers(residuals if is_lm else round_small_to_zero(residuals, 5), 4)
        names = list(map(str, model.design.index[is_shown]))
        return Preformatted(format_named_values(names, cells), title)


def format_family_label(model: GlmFitted) -> str:
    """Format the family as R prints it."""
    if (theta := model.estimate.theta) is not None:
        return f"Negative Binomial({format_number(round(theta, 4), 15)})"
    return "Tweedie" if model.family.name == "tweedie" else model.family.name
