"""The results that ordinal and multinomial models share."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cmcformula.errors import ResponseWarning
from cmcformula.formula import NewData
from cmcformula.likelihoods.categorical.likelihood import CategoricalEstimate
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.diagnostics import (
    Diagnostics,
    WarningMessages,
    describe_infinite_coefficients,
    validate_unit_frequencies,
)
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter
from cmcformula.likelihoods.interfaces.inference import (
    Inference,
    build_comparison_table,
    compute_decreases,
    compute_p_values,
    is_test_requested,
)
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.quantile_residuals import (
    TailProbabilities,
    list_plotted_cases,
    make_fixed_generator,
)
from cmcformula.numerics.linalg import Floats
from cmcformula.numerics.separation import find_separating_terms
from cmcformula.report.formatting.anova_table import AnovaTable
from cmcformula.report.formatting.numbers import format_fixed, format_number
from cmcformula.report.plots.fit import plot_category_diagnostics

type CategoricalFitted = Fitted[Any, CategoricalEstimate]


class CategoricalInference(Inference[CategoricalFitted]):
    _anova_title: ClassVar[str]

    def compute_covariance_root(self) -> Floats:
        return self.model.estimate.root

    def _get_anova_df(self, model: Fitted) -> float:
        return model.statistics.df_residual

    def compare_models(self, others: Sequence[Fitted], test: str | None) -> AnovaTable:
        """Compare the models in order of increasing rank, as R does."""
        models = sorted((self.model, *others), key=lambda model: model.estimate.rank)
        df, deviance = np.array([(self._get_anova_df(m), m.estimate.deviance) for m in models]).T
        table = {"Resid. df": df, "Resid. Dev": deviance}
        if is_test_requested(test):
            table |= {"Df": compute_decreases(df).round(), "LR stat.": compute_decreases(deviance)}
            table["Pr(Chi)"] = compute_p_values(table["Df"], table["LR stat."])
        title = f"Likelihood ratio tests of {self._anova_title}"
        return build_comparison_table(title, models, table)


class CategoricalDiagnostics(Diagnostics[CategoricalFitted]):
    residual_types = ("response", "quantile")
    caption = "Randomised quantile residuals of the chosen model, with the categories in order."

    def compute_fitted_values(self) -> pd.DataFrame:
        model = self.model
        rows = NewData(model.matrix.values, model.design.offset, model.design.index)
        prediction = model.likelihood.make_prediction_model()
        return prediction.predict(model.parameters, rows, "probs", False)

    def compute_residuals(self, kind: str) -> pd.DataFrame:
        obs = self.model.obs
        return (obs.y[:, None] == np.arange(len(obs.levels))) - self.compute_fitted_values()

    def _compute_tails(self, probabilities: Floats) -> TailProbabilities:
        signs = np.sign(np.arange(probabilities.shape[1]) - self.model.obs.y[:, None])
        return TailProbabilities(*(np.vecdot(probabilities, signs == k) for k in (-1, 0, 1)))

    def draw_quantile_residuals(self, rng: np.random.Generator) -> Floats:
        residuals = self._compute_tails(self.compute_fitted_values().to_numpy()).draw_residuals(rng)
        return np.where(self.model.obs.weights > 0, residuals, np.nan)

    def plot_diagnostics(self, axes: Any) -> Any:
        model, probabilities = self.model, self.compute_fitted_values().to_numpy()
        indices = list_plotted_cases(model.obs.weights)
        residuals = self._compute_tails(probabilities).draw_residuals(
            make_fixed_generator(), indices
        )
        expected = probabilities[indices] @ np.arange(1, len(model.obs.levels) + 1)
        index = model.design.index[indices]
        return plot_category_diagnostics(
            pd.Series(expected, index), pd.Series(residuals, index), axes
        )

    def iterate_responses(self, rng: np.random.Generator) -> Iterator[pd.Categorical]:
        obs, is_ordered = self.model.obs, self.model.likelihood.make_prediction_model().is_ordered
        validate_unit_frequencies(obs.weights)
        cumulative = self.compute_fitted_values().to_numpy().cumsum(axis=1)[:, :-1]
        while True:
            codes = (rng.random((len(cumulative), 1)) >= cumulative).sum(axis=1)
            yield pd.Categorical.from_codes(codes, list(obs.classes), is_ordered)

    def collect_warnings(self) -> WarningMessages:
        messages, design, obs = super().collect_warnings(), self.model.design, self.model.obs
        unweighted = [level for level in design.categories.levels if level not in obs.levels]
        if empty := [*design.empty_response_levels, *unweighted]:
            messages[ResponseWarning] = (
                f"Empty levels of {design.response_label}: {format_names(map(repr, empty))}. No "
                "row in use has them, so the model omits them and never predicts them."
            )
        return messages

    def _describe_separation(self) -> str:
        model, layout, estimate = self.model, self.model.layout, self.model.estimate

        def preserves_separation(terms: list[int]) -> bool:
            x = model.matrix.values[:, np.isin(layout.assign, terms)]
            return bool(model.likelihood.fit(x).separated == estimate.separated)

        candidates, cost = layout.term_indices[estimate.infinite], model.obs.n * len(layout.names)
        terms = find_separating_terms(candidates, cost / 2, preserves_separation)
        names, count = format_names(layout.term_labels[t] for t in terms), estimate.separated_rows
        kind = "Complete" if estimate.deviance <= 0 else "Quasi-complete"
        rows = "1 row has" if count == 1 else f"{count} rows have"
        cause = f"{kind} separation by {names}: {rows} a fitted probability of 0 for some levels."
        return describe_infinite_coefficients(cause)


class CategoricalFormatter(SummaryFormatter[CategoricalFitted]):
    def get_call_arguments(self) -> dict[str, str]:
        return {}

    def format_footer(self) -> list[str]:
        statistics = {"Residual Deviance": self.model.estimate.deviance, "AIC": self._aic}
        lines = [
            f"{name}: {max(format_number(value), *format_fixed([value], 2), key=len)}"
            for name, value in statistics.items()
        ]
        return [*lines, *map(str.strip, self._format_dropped_rows())]
