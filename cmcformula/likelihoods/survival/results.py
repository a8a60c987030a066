"""The results that Cox and conditional logistic models share, as R's survival reports them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.formula import NewData
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.diagnostics import (
    Diagnostics,
    describe_aliasing,
    describe_infinite_coefficients,
)
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter
from cmcformula.likelihoods.interfaces.inference import Inference
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.survival.concordance import compute_concordance
from cmcformula.likelihoods.survival.fitter import GraphEstimate
from cmcformula.likelihoods.survival.likelihood import Conditional
from cmcformula.numerics.linalg import Floats
from cmcformula.numerics.separation import find_separating_terms
from cmcformula.report.document import Block, Preformatted, Table
from cmcformula.report.formatting.anova_table import AnovaTable, build_anova_table
from cmcformula.report.formatting.numbers import (
    format_coefficient_table,
    format_number,
    format_numbers,
    format_p_values,
)
from cmcformula.report.summaries.fit_summary import append_note


class ConditionalFitted[L: Conditional](Fitted[L, GraphEstimate]):
    extensions: tuple[str, ...] = ("concordance", "concordance_se")

    @cached_property
    def estimable_part(self) -> tuple[Floats, Floats]:
        """The columns that are not aliased, and their coefficients."""
        return self.likelihood.select_estimable(self.matrix.values, self.estimate)

    @cached_property
    def eta(self) -> Floats:
        """The linear predictor, up to a constant in each block and without the offset."""
        x, coef = self.estimable_part
        return self.likelihood.shift_columns(x) @ coef

    @cached_property
    def _concordance(self) -> list[float]:
        # Matched sets are not clusters: each row contributes separately to the error.
        clusters = self.obs.cluster_codes if self.design.response_kind == "survival" else ()
        return compute_concordance(self.obs, self.eta + self.obs.offset, clusters).tolist()

    @property
    def concordance(self) -> float:
        """The fraction of comparable pairs in which the event has the higher risk."""
        return self._concordance[0]

    @property
    def concordance_se(self) -> float:
        return self._concordance[1]


class ConditionalInference[M: ConditionalFitted](Inference[M]):
    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        table = super().test_sequential_terms(test)
        return self._relabel_table(table, ["Terms added sequentially (first to last)"])

    def compare_models(self, others: Sequence[M], test: str | None) -> AnovaTable:
        models = self.model, *others
        formulas = (m.formula_text.removeprefix(m.design.response_label) for m in models)
        lines = [f" Model {number}:{formula}" for number, formula in enumerate(formulas, 1)]
        return self._relabel_table(super().compare_models(others, test), lines)

    def _relabel_table(self, table: AnovaTable, lines: list[str]) -> AnovaTable:
        name, response = self.model.likelihood.name, self.model.design.response_label
        subtitle = f" {name[0].upper()}{name[1:]} model: response is {response}"
        columns = {str(key).replace("(>Chi)", "(>|Chi|)"): v.to_numpy() for key, v in table.items()}
        heading = "\n".join(["Analysis of Deviance Table", subtitle, *lines])
        return build_anova_table(columns, table.index, heading)


class ConditionalDiagnostics[M: ConditionalFitted](Diagnostics[M]):
    residual_types: tuple[str, ...] = ("martingale", "deviance")
    # The first sentence of the separation warning, with the field {terms}.
    _separation_template: ClassVar[str]

    def _get_block_name(self) -> str:
        """Return the name that messages use for a block of rows that are compared."""
        return "risk set" if self.model.design.strata is None else "stratum"

    def _predict_lp(self, reference: str) -> Floats:
        model = self.model
        rows = NewData(model.matrix.values, model.obs.offset, model.design.index, model.obs.strata)
        predict = model.likelihood.make_prediction_model().predict
        return predict(model.parameters, rows, "lp", False, reference).to_numpy()

    def compute_fitted_values(self) -> Floats:
        """Compute the linear predictor relative to the sample means, as R's ``fitted.coxph``."""
        return self._predict_lp("sample")

    def compute_residuals(self, kind: str) -> Floats:
        status = self.model.obs.y[:, -1]
        expected = self.model.likelihood.compute_expected_events(self.model.eta)
        if kind == "martingale":
            return status - expected
        half_deviance = np.maximum(expected - status - special.xlogy(status, expected), 0)
        return np.sign(status - expected) * np.sqrt(2 * half_deviance)

    def compute_influence(self) -> Mapping[str, Floats]:
        return {".resid": self.compute_residuals("martingale")}

    def _build_residual_points(self) -> pd.DataFrame:
        """Tabulate the linear predictor and deviance residual of each row in the likelihood."""
        columns = {"lp": self._predict_lp("strata"), "deviance": self.compute_residuals("deviance")}
        table = pd.DataFrame(columns, self.model.design.index)
        return table[(self.model.likelihood.blocks >= 0) & np.isfinite(table["deviance"])]

    def _describe_aliasing(self) -> str:
        model, aliased, block = self.model, ~self.model.is_estimable, self._get_block_name()
        x = model.matrix.values[:, model.design.intercept + np.flatnonzero(aliased)]
        find_independent = model.likelihood.find_independent_columns
        is_varying = np.array([find_independent(column[:, None])[0] for column in x.T])
        names, notes = np.array(model.layout.names, dtype=object)[aliased], []
        if constant := format_names(names[~is_varying]):
            notes.append(
                f"Constant within every {block}: {constant}. Rows are compared only within a "
                f"{block}, so such a column has no coefficient (NaN). Remove it, or use it in an "
                "interaction."
            )
        if varying := format_names(names[is_varying]):
            notes.append(describe_aliasing(varying, f"Within each {block}, each"))
        return " ".join(notes)

    def _describe_separation(self) -> str:
        model = self.model
        limit, assign = model.estimate.limit, model.layout.term_indices[model.is_estimable]
        assert limit is not None
        is_infinite = limit.find_null_space(np.ones(len(assign), dtype=bool)).any(axis=1)
        count_all_edges = cache(lambda: limit.count_separated_edges(is_infinite))

        def preserves_separation(terms: list[int]) -> bool:
            columns = is_infinite & np.isin(assign, terms)
            return bool(limit.count_separated_edges(columns) >= count_all_edges())

        cost = limit.constraints.size
        terms = find_separating_terms(assign[is_infinite], cost, preserves_separation)
        names = format_names(model.layout.term_labels[term] for term in terms)
        cause = self._separation_template.format(terms=names)
        return describe_infinite_coefficients(cause, "likelihood")


class ConditionalFormatter[M: ConditionalFitted](SummaryFormatter[M]):
    def get_call_arguments(self) -> dict[str, str]:
        return {}

    def format_coefficients(self, title: str, is_brief: bool = False) -> Block:
        layout = self.model.layout
        if not layout.is_displayed.any():
            return super().format_coefficients(title)
        tidy = self.model.inference.build_coefficient_table()[layout.is_displayed]
        with np.errstate(over="ignore"):
            columns = {"coef": tidy["estimate"], "exp(coef)": np.exp(tidy["estimate"])}
        for name, errors in self._get_error_columns().items():
            columns[name] = np.nan_to_num(errors[layout.is_displayed])
        columns |= {"z": tidy["statistic"], "p" if is_brief else "Pr(>|z|)": tidy["p_value"]}
        kinds = "e" * (len(columns) - 2) + "tp"
        table = format_coefficient_table(
            list(columns), layout.displayed_names, list(columns.values()), kinds, title=title
        )
        table = remove_significance_codes(table) if is_brief else table
        return append_note(table, layout.omission_note)

    def _get_error_columns(self) -> dict[str, Floats]:
        return {"se(coef)": self.model.inference.std_errors}

    def _format_ratios(self) -> Block:
        model, coef = self.model, self.model.estimate.coef
        limits = model.inference.compute_intervals(0.95, "wald")
        with np.errstate(over="ignore"):
            columns = np.exp(np.column_stack([coef, -coef, limits])[model.layout.is_displayed].T)
        cells = (format_numbers(column, 4) for column in columns)
        header = ["", "exp(coef)", "exp(-coef)", "lower .95", "upper .95"]
        rows = list(zip(model.layout.displayed_names, *cells, strict=True))
        return Table(header, rows, "wrrrr", gap=1)

    def _format_counts(self) -> str:
        counts = f"n= {self.model.obs.n}, number of events= {self.model.likelihood.nobs}"
        return "\n ".join([counts, *self._format_dropped_rows()])

    def _format_test(self, statistic: float, digits: int = 1, separator: str = "   ") -> str:
        df = self.model.estimate.rank
        p = format_p_values([special.chdtrc(df, statistic)], digits)[0]
        return f"{format_number(round(statistic, 2))}  on {df} df,{separator}p={p}"

    @property
    def _likelihood_ratio(self) -> float:
        return max(self.model.null_deviance - self.model.estimate.deviance, 0.0)

    def _format_concordance(self) -> str:
        values = self.model.concordance, self.model.concordance_se
        return "Concordance= {}  (se = {} )".format(*(format_number(round(v, 3)) for v in values))

    def _format_uninformative_sets(self) -> list[str]:
        return []

    def format_footer(self) -> list[str]:
        model, (x, coef) = self.model, self.model.estimable_part
        null = model.likelihood.evaluate_objective(x, 0 * coef).point
        score = compute_chi_squared(null.gradient, null.hessian)
        covariance = model.inference.covariance[np.ix_(model.is_estimable, model.is_estimable)]
        return [
            self._format_concordance(),
            f"Likelihood ratio test= {self._format_test(self._likelihood_ratio)}",
            f"Wald test            = {self._format_test(compute_chi_squared(coef, covariance))}",
            f"Score (logrank) test = {self._format_test(score)}",
        ]

    def format_selected_model(self, title: str) -> list[Block]:
        text = "\n".join([self._format_concordance(), *self._format_uninformative_sets()])
        return [self.format_coefficients(title), Preformatted(text)]

    def format_summary(self) -> list[Block]:
        if not self.model.estimate.rank:
            return self.format_brief()
        counts = "\n".join([f"  {self._format_counts()}", *self._format_uninformative_sets()])
        coefficients = self.format_coefficients("")
        return self._frame_blocks(Preformatted(counts), coefficients, self._format_ratios())

    def format_brief(self) -> list[Block]:
        if not self.model.layout.names:
            loglik = f"Null model\n  log likelihood= {format_number(self.model.estimate.loglik)}"
            return [self.format_call(), Preformatted(f"{loglik}\n  {self._format_counts()}")]
        test = f"Likelihood ratio test={self._format_test(self._likelihood_ratio, 4, ' ')}"
        footer = Preformatted(f"{test}\n{self._format_counts()}")
        return [self.format_call(), self.format_coefficients("", is_brief=True), footer]


def remove_significance_codes(table: Table) -> Table:
    if not table.note:
        return table
    rows = [row[:-1] for row in table.rows]
    return replace(table, header=table.header[:-1], rows=rows, align=table.align[:-1], note="")


def compute_chi_squared(vector: Floats, cov: Floats) -> float:
    """Compute vector' cov^-1 vector, by a pseudo-inverse after scaling to unit variances."""
    if not np.isfinite(cov).all():
        return np.nan
    scales = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1))
    scaled = vector / scales
    return float(scaled @ np.linalg.lstsq(cov / np.outer(scales, scales), scaled)[0])
