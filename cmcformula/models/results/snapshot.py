"""The results of a selection at one stage of its search, and their summary and plots."""

from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.criteria import Criterion, PenalizedCriterion, ScaledPenalty
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.formula.design.incomplete import count_recoverable_rows
from cmcformula.models.results.adjusted import AdjustedInference
from cmcformula.models.results.adjusted_summary import format_adjusted_model
from cmcformula.models.results.kept_terms import describe_double_selection, format_kept_terms
from cmcformula.models.results.overview import compute_size_statistics
from cmcformula.models.results.refits import Refits
from cmcformula.models.results.selection_tables import build_ml_set_frame
from cmcformula.report.document import Block, Paragraph, Summary
from cmcformula.report.plots import selection as plots
from cmcformula.report.plots.canvas import Canvas
from cmcformula.report.summaries import selection_summary as layout

SELECTION_KINDS = ("ml_set", "map", "alpha", "criteria")


@dataclass(frozen=True)
class SelectionSnapshot:
    """The input of a summary, plot or report. ``overview.primary`` is `criterion`'s choice."""

    refits: Refits
    criterion: Criterion
    overview: layout.SelectionOverview

    @cached_property
    def ml_set(self) -> pd.DataFrame:
        return build_ml_set_frame(self.refits.selector, self.overview.sizes)

    @cached_property
    def adjusted(self) -> AdjustedInference | None:
        """The chosen model's intervals and tests; None if the criterion chooses no model."""
        size = self.overview.primary.size
        return None if size is None else self.refits.get_adjusted(self.criterion, size)

    def format_summary(self) -> Summary:
        refits, name = self.refits, self.overview.primary.name
        coefficients: list[Block] = []
        notes = self._collect_notes()
        if adjusted := self.adjusted:
            if refits.holdout:
                source = f"fitted to the {refits.holdout.nobs:,} observations held out"
                title = f"Coefficients of the {name} model ({source})"
                coefficients = adjusted.model.formatter.format_selected_model(title)
            else:
                coefficients = format_adjusted_model(adjusted, name)
            warnings = refits.collect_model_warnings(adjusted.model)
            notes += [f"In the {name} model: {warning}" for warning in warnings]
            notes += self._describe_recoverable_rows(adjusted.model.design)
        statistics = partial(compute_size_statistics, refits.selector)
        if description := describe_double_selection(refits.selector):
            coefficients.insert(0, Paragraph(description))
        coefficients += format_kept_terms(refits)
        formula = adjusted.model.design.formula if adjusted else ""
        blocks = layout.build_summary_blocks(self.overview, statistics, formula, coefficients)
        return Summary([*blocks, *(Paragraph(f"Note: {note}") for note in notes)])

    def _describe_recoverable_rows(self, chosen: Design) -> list[str]:
        design = (self.refits.holdout or self.refits).design
        if not design.n_dropped or design.imputations:
            return []
        count = count_recoverable_rows(design.select_terms(term.label for term in chosen.terms))
        note = (
            f"The {self.overview.primary.name} model could use {count:,} more "
            f"row{'s' * (count > 1)}, where only variables that it omits are missing. "
            "na_action='impute' keeps the rows that have missing predictors."
        )
        return [note] if count else []

    def _collect_notes(self) -> list[str]:
        design, selector, holdout = self.refits.design, self.refits.selector, self.refits.holdout
        full_notes = (f"In the full model: {note}" for note in self.refits.full_warnings)
        notes = [*design.notes, *full_notes]
        if event := selector.likelihood.make_prediction_model().get_event_label(design):
            notes.append(f"The models are for the probability of {event}.")
        if holdout:
            notes.append(
                f"The selection used {holdout.selection_nobs:,} observations. The other "
                f"{holdout.nobs:,}, set aside at random with seed={holdout.seed}, give "
                "the coefficients, so the selection does not distort their tests and intervals."
            )
        notes += selector.dimensions.scale.notes
        if selector.counts.is_upper_bound:
            notes.append("The counts m(k) are upper bounds: an exact count would take too long.")
        if selector.counts.is_by_columns:
            notes.append("With more columns than rows, m(k) counts models by columns, not by rank.")
        for criterion in selector.criteria:
            if isinstance(criterion, ScaledPenalty) and isinstance(criterion.c, str):
                constant = selector.resolve_constant(criterion).c
                notes.append(f"{selector.format_label(criterion)} has c = {constant:.4g}.")
        return notes

    def plot_selection(self, kind: str, ax: Canvas) -> Axes:
        """Draw the plot `kind`, one of SELECTION_KINDS."""
        if reason := self.get_unavailable_reason(kind):
            raise CmcError(f"the {kind!r} plot is unavailable, because {reason}")
        overview, solved = self.overview, self.ml_set[self.ml_set["terms"].notna()]
        primary = overview.primary
        if kind == "map":
            used = {overview.degrees.get(t, (t,))[0] for model in solved["terms"] for t in model}
            unused = [term for term in overview.terms if term not in used]
            return plots.plot_term_map(solved, unused, primary.size, ax)
        if kind == "alpha":
            alpha = primary.alpha if primary.region == "lr" else None
            return plots.plot_alpha_path(solved, alpha, ax)
        if kind == "criteria":
            return plots.plot_criteria(self._criterion_curves.loc[solved.index], ax)
        return plots.plot_ml_set(solved, overview, ax)

    def get_unavailable_reason(self, kind: str) -> str:
        """Return why the plot `kind` is unavailable, or "" if it is available."""
        if self.ml_set["terms"].isna().all():
            return "the search found no model within time_limit; call resume()"
        if kind == "alpha" and not (self.ml_set["max_alpha"] > 0).any():
            return "CMC selects no model at any alpha; try plot('criteria')"
        if kind == "criteria" and self._criterion_curves.empty:
            return "no penalized criterion applies; add one that does to criteria="
        return ""

    @cached_property
    def _criterion_curves(self) -> pd.DataFrame:
        selector = self.refits.selector
        curves = {
            selector.format_label(c): selector.resolve_constant(c).compute_scores(selector.ml_set)
            for c in dict.fromkeys([self.criterion, *selector.criteria])
            if isinstance(c, PenalizedCriterion) and selector.choose_model(c).size is not None
        }
        return pd.DataFrame(curves)
