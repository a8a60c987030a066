"""Assembly of the rows, counts, estimates and footnotes of `make_table`."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_flag, validate_fraction, validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.formula.design.level_coding import recode_to_reference
from cmcformula.likelihoods.coefficient_groups import choose_interval_method, refit_design
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.outcomes import OrderedCategories
from cmcformula.models.tables.blocks import TableRow, build_blocks
from cmcformula.models.tables.counts import count_by_row
from cmcformula.models.tables.estimates import (
    ContrastInference,
    RowEstimator,
    SelectedRowEstimator,
    tabulate_estimates,
)
from cmcformula.models.tables.labels import TableLabels
from cmcformula.report.formatting.publication_table import PublicationTable, TableStyle
from cmcformula.report.plots.canvas import Canvas
from cmcformula.report.plots.fit import plot_coefficients

_LIMIT_COLUMNS = ["estimate", "conf_low", "conf_high"]
_INTERVAL_NAMES = {"profile": "profile likelihood", "wald": "Wald"}
_STATUS_NOTES = {
    "nonlinear": "A nonlinear term has no single estimate; its effect plot shows the curve.",
    "varies": "The effect of a term marked 'varies' depends on a nonlinear term.",
    "separated": "A row marked 'separated' has no finite estimate.",
    "aliased": "The data do not determine a row marked 'aliased'.",
}


class TableBuilder:
    """Tabulates `model`, with the selection's intervals and tests if `adjusted` is given.

    `candidates` is the design whose variables `labels` and `scale` may name.
    """

    def __init__(
        self,
        model: Fitted,
        adjusted: ContrastInference | None = None,
        candidates: Design | None = None,
        *,
        scale: Any = None,
        labels: Any = None,
        level: float = 0.95,
        exponentiate: bool | None = None,
        method: str | None = None,
    ) -> None:
        self._level = validate_fraction("level", level)
        method = choose_interval_method(model) if method is None else method
        self._method = validate_option("method", method, model.inference.interval_methods)
        design = recode_to_reference(model.design, model.obs.weights > 0)
        self._labels = TableLabels(design, candidates or design, labels, scale)
        self._model = model = model if design is model.design else refit_design(model, design)
        if adjusted and model.estimate.unbounded and model is not adjusted.model:
            # One separated level makes every polynomial or sum contrast of its factor infinite.
            adjusted = adjusted.replace_model(model)
        self._adjusted = adjusted
        self._selection_note = adjusted.note if adjusted else ""
        name = model.formatter.ratio_name
        self._is_ratio = (
            bool(name) if exponentiate is None else validate_flag("exponentiate", exponentiate)
        )
        self._outcome = model.likelihood.make_fold_scorer().outcome
        is_identity = getattr(getattr(self._outcome, "link", None), "name", "") == "identity"
        linear_name = "Difference" if is_identity else "Coefficient"
        self._measure = (name or "exp(coefficient)") if self._is_ratio else linear_name
        self._blocks = build_blocks(model)
        slopes = (c for c in model.layout.coefficients if c.column is not None)
        self._y_levels = list(dict.fromkeys(c.y_level for c in slopes)) or [None]
        self._rows = [(block, row) for block in self._blocks for row in block.rows]
        self._estimator = (
            SelectedRowEstimator(model, self._level, adjusted)
            if adjusted
            else RowEstimator(model, self._level, self._method)
        )

    @classmethod
    def from_selection(
        cls, adjusted: ContrastInference, candidates: Design, **options: Any
    ) -> Self:
        """Tabulate a chosen model. One that is fitted to held-out rows has its own inference."""
        builder = cls(
            adjusted.model, adjusted if adjusted.is_adjusted else None, candidates, **options
        )
        builder._selection_note = builder._selection_note or adjusted.note
        return builder

    @cached_property
    def _estimates(self) -> pd.DataFrame:
        return self._tabulate_estimates([self._estimator] * len(self._blocks))

    def _tabulate_estimates(self, estimators: Sequence[RowEstimator]) -> pd.DataFrame:
        table = tabulate_estimates(estimators, self._blocks, self._y_levels)
        multipliers = [self._labels.compute_multiplier(row) for _, row in self._rows]
        table[_LIMIT_COLUMNS] = self._convert_values(
            table[_LIMIT_COLUMNS].to_numpy(), np.array(multipliers * len(self._y_levels))
        )
        return table

    @np.errstate(over="ignore")
    def _convert_values(self, values: Any, multipliers: Any) -> Any:
        """Convert rows of (estimate, low, high) from coefficients to the displayed measure."""
        values = (
            np.where(multipliers[:, None] < 0, values[:, [0, 2, 1]], values) * multipliers[:, None]
        )
        return np.exp(values) if self._is_ratio else values

    def plot_estimates(self, ax: Canvas, uses_labels: bool = False) -> Any:
        """Draw the rows but the references, named as coefficients unless `uses_labels`."""
        estimator, labels, records, multipliers = self._estimator, self._labels, [], []
        for y_level, (block, row) in product(self._y_levels, self._rows):
            if row.status in ("reference", "omitted"):
                continue
            multipliers.append(labels.compute_multiplier(row))
            name = estimator.get_coefficient_name(row, y_level)
            if uses_labels or not name or multipliers[-1] != 1:
                name = ": ".join(
                    filter(None, (y_level, labels.format_block(block), labels.format_row(row)))
                )
            records.append((name, *estimator.read_row(row, y_level)))
        if not records:
            raise CmcError("the model has no terms, so there are no coefficients to plot")
        table = pd.DataFrame(records, columns=["term", *_LIMIT_COLUMNS, "status"])
        values = table[_LIMIT_COLUMNS].to_numpy(dtype=float)
        table[_LIMIT_COLUMNS] = self._convert_values(values, np.array(multipliers))
        name = "Coefficient" if self._measure == "Difference" and not uses_labels else self._measure
        axes = plot_coefficients(table, name, self._level, self._is_ratio, ax)
        if self._adjusted:
            axes.set_xlabel(f"{axes.get_xlabel()} after selection")
        return axes

    def build_table(self, crude: bool = False, notes: Sequence[str] = ()) -> PublicationTable:
        """Build the table, with a column of unadjusted fits if `crude`, and further `notes`."""
        model, labels, rows = self._model, self._labels, [row for _, row in self._rows]
        texts = [(b.label, labels.format_block(b), labels.format_row(row)) for b, row in self._rows]
        names = pd.DataFrame(texts, columns=["term", "label", "level"])
        counts = [count_by_row(model, [*rows, TableRow(())], y) for y in self._y_levels]
        parts = [
            names.assign(**({} if y is None else {"y_level": y})).join(amounts)
            for y, amounts in zip(self._y_levels, counts, strict=True)
        ]
        data, crude_estimators = pd.concat(parts, ignore_index=True).join(self._estimates), []
        if validate_flag("crude", crude):
            fit_terms = cache(self._fit_crude_model)
            crude_estimators = [fit_terms(b.list_crude_terms(model.design)) for b in self._blocks]
            data = data.join(self._tabulate_estimates(crude_estimators).add_prefix("crude_"))
        totals = counts[0].iloc[-1].drop(["events"] * (self._y_levels != [None]), errors="ignore")
        is_rating = "exposure" in totals and self._is_ratio
        style = TableStyle(
            self._measure,
            self._is_ratio,
            self._level,
            is_rating,
            model.design.response_label,
            next(iter(self._outcome.levels), ""),
            "Cases" if model.likelihood.wording.unit == "case" else "Events",
        )
        footnotes = [
            *self._describe_model(data, is_rating),
            *self._describe_inference(crude_estimators),
            *notes,
            *map(str, model.warnings),
        ]
        return PublicationTable(data, totals, style, footnotes)

    def _fit_crude_model(self, terms: tuple[str, ...]) -> RowEstimator:
        model = self._model
        if terms != model.layout.term_labels:
            model = refit_design(model, model.design.select_terms(terms))
        return RowEstimator(model, self._level, self._method)

    def _describe_model(self, data: pd.DataFrame, is_rating: bool) -> Iterator[str]:
        model, design, outcome = self._model, self._model.design, self._outcome
        event = model.likelihood.make_prediction_model().get_event_label(design)
        subject = f", for the probability of {event}" if event else ""
        yield f"From {model.likelihood.wording.model}{subject}."
        if isinstance(outcome, OrderedCategories):
            yield f"Effects are towards the higher categories of {' < '.join(outcome.levels)}."
        if is_rating:
            yield from self._describe_base_rate(data)
        if any(
            len(row.parts) > 1 and all(p.is_reduced or not p.level for p in row.parts)
            for _, row in self._rows
        ):
            verb = "multiplies" if self._is_ratio else "adds to"
            yield f"An interaction's estimate {verb} those of its margins."
        statuses = set(data.filter(like="status").to_numpy().ravel())
        yield from (note for status, note in _STATUS_NOTES.items() if status in statuses)
        yield from model.layout.omission_note.splitlines()
        if imputations := model.imputations:
            yield f"Estimates are pooled, and counts averaged, over {len(imputations)} imputations."
        if design.survey_weights is not None:
            yield "Counts are not weighted."
        if design.response_kind == "survival" and design.response.shape[1] == 3:
            yield "N counts (start, stop] intervals."

    def _describe_base_rate(self, data: pd.DataFrame) -> Iterator[str]:
        """State the rate that the ratios multiply, if the table has every other factor of it."""
        model, row = self._model, TableRow(())
        if data["status"].isin(["nonlinear", "varies", "omitted"]).any():
            return
        parts = [part for _, each in self._rows for part in each.parts]
        variables = model.design.spec.fixed.variables
        vectors = [variables[part.variable].vector for part in parts]
        if any(vector.names for vector in vectors) or not model.formatter.ratio_name:
            return
        estimate, *_, status = self._estimator.read_row(row, None)
        if not status:
            zeros = ["numeric variables"] * any(not vector.levels for vector in vectors)
            zeros += ["other offsets"] * (len(model.design.offset_labels) > 1)
            zeros += ["random effects"] * bool(model.design.random)
            suffix = f", with {' and '.join(zeros)} at 0" * bool(zeros)
            rate = f"{np.exp(estimate):.4g} per unit of exposure"
            yield f"Base rate: {rate}, at the base levels{suffix}."

    def _describe_inference(self, crude_estimators: Sequence[RowEstimator]) -> Iterator[str]:
        if not self._blocks:
            return
        estimators = [*crude_estimators, *[self._estimator] * (not self._adjusted)]
        tests = " or ".join(dict.fromkeys(name for e in estimators for name in e.test_names))
        kind = _INTERVAL_NAMES.get(self._method, self._method)
        kind = f"penalized {kind}" if "penalized" in tests else kind
        if robust := self._model.obs.robust:
            kind = f"{'design-based' if robust.is_survey else 'robust'} {kind}"
        sources = f"{kind} intervals" + f", and p-values are from {tests} tests" * bool(tests)
        if not self._adjusted:
            yield f"Intervals are {sources}."
        yield from filter(None, [self._selection_note])
        if self._adjusted and crude_estimators:
            yield f"Crude intervals are {sources}; these do not account for the selection."
        yield (
            "Each p-value tests its whole term"
            + ", over all categories" * (len(self._y_levels) > 1)
            + "."
        )
        if crude_estimators:
            yield "A crude fit has one term, with any interactions and margins, on the same rows."
        if not all(estimator.model.estimate.converged for estimator in crude_estimators):
            yield "Some crude fits did not converge."
