"""The printouts of a fitted model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cmcformula.likelihoods.interfaces.component import Component
from cmcformula.likelihoods.messages import format_family
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import Block, Preformatted
from cmcformula.report.formatting.numbers import format_number, format_numbers, round_small_to_zero
from cmcformula.report.summaries import fit_summary

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted


class SummaryFormatter[M: Fitted = Any](Component[M]):
    """By default, the call, the coefficients, and a footer with the log-likelihood and AIC."""

    def format_summary(self) -> list[Block]:
        """Format R's ``summary``, without the notes."""
        return self._frame_blocks(self.format_coefficients("Coefficients"))

    def format_brief(self) -> list[Block]:
        """Format R's ``print``, without the notes."""
        return self._frame_blocks(self.format_estimates())

    def _frame_blocks(self, *blocks: Block) -> list[Block]:
        return [self.format_call(), *blocks, Preformatted("\n".join(self.format_footer()))]

    def format_selected_model(self, title: str) -> list[Block]:
        """Format the chosen model for a selection's summary."""
        return [self.format_coefficients(title)]

    def get_call_arguments(self) -> dict[str, str]:
        """Return the printed arguments between the formula and the design's arguments."""
        return {"family": format_family(self.model.likelihood)}

    def format_call(self) -> Block:
        """Format the call that fits the model."""
        model = self.model
        arguments = {"formula": model.formula_text} | self.get_call_arguments()
        text = ", ".join(f"{k} = {v}" for k, v in {**arguments, **model.design.arguments}.items())
        return Preformatted(f"{model.likelihood.wording.function}({text})", "Call")

    def format_coefficients(self, title: str) -> Block:
        """Format the displayed coefficients with their standard errors and tests."""
        layout, inference = self.model.layout, self.model.inference
        table = inference.build_coefficient_table()[layout.is_displayed]
        letter = "z" if self._has_p_values and inference.test_df is None else "t"
        table = table if self._has_p_values else table.drop(columns="p_value")
        block = fit_summary.build_coefficient_block(layout.displayed_names, table, letter, title)
        return fit_summary.append_note(block, layout.omission_note)

    @property
    def _has_p_values(self) -> bool:
        return True

    def format_estimates(self, title: str = "Coefficients") -> Block:
        """Format the displayed coefficients without standard errors."""
        layout = self.model.layout
        coef = self.model.estimate.coef[layout.is_displayed]
        block = fit_summary.build_estimate_block(layout.displayed_names, coef, title)
        return fit_summary.append_note(block, layout.omission_note)

    def format_footer(self) -> list[str]:
        """Format the lines after the coefficient table: log-likelihood, AIC and dropped rows."""
        line = format_statistics({"Log-likelihood": self.model.estimate.loglik, "AIC": self._aic})
        return [line, *self._format_dropped_rows()]

    def _format_dropped_rows(self) -> list[str]:
        return fit_summary.format_dropped_rows(self.model.design.n_dropped)

    @property
    def _aic(self) -> float:
        return self.model.inference.compute_information_criterion(2)

    @property
    def ratio_name(self) -> str:
        """The name of exp(coefficient); "" if not a ratio, as when an intercept is removed."""
        likelihood = self.model.likelihood
        has_baseline = self.model.design.intercept or not likelihood.coefficients([""], True)
        return likelihood.wording.ratio * has_baseline

    def build_glance_row(self) -> dict[str, Any]:
        """Build the row of `Fit.glance`."""
        model = self.model
        row = {"null_deviance": model.null_deviance, "df_null": model.statistics.df_null}
        return row | self._build_likelihood_columns()

    def _build_likelihood_columns(self) -> dict[str, Any]:
        model, nobs = self.model, self.model.likelihood.nobs
        return {
            "loglik": model.estimate.loglik,
            "aic": self._aic,
            "bic": model.inference.compute_information_criterion(float(np.log(nobs))),
            "deviance": model.estimate.deviance,
            "df_residual": model.statistics.df_residual,
            "nobs": nobs,
        }


def format_statistics(statistics: Mapping[str, float]) -> str:
    return "    ".join(f"{name}: {format_number(value, 5)}" for name, value in statistics.items())


def format_quartiles(residuals: Floats, title: str) -> Block:
    cells = format_numbers(round_small_to_zero(np.quantile(residuals, np.arange(5) / 4), 5), 4)
    names = ["Min", "1Q", "Median", "3Q", "Max"]
    return Preformatted(fit_summary.format_named_values(names, cells), title)
