"""A selector's results as DataFrames."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.criteria import CMC, PenalizedCriterion
from cmcformula.criteria.least_squares import compute_fit_statistics
from cmcformula.errors import TimeLimitWarning, emit_warning, get_unproven_category
from cmcformula.models.results.overview import compute_size_statistics
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import WIDTH, Paragraph, Summary
from cmcformula.report.formatting.annotated import AnnotatedFrame
from cmcformula.report.formatting.terms import build_terms_column
from cmcformula.report.summaries.selection_summary import ChoiceRow, SizeRow, format_model
from cmcformula.selection import Selector
from cmcformula.selection.ranking import RankedModels
from cmcformula.space import ModelSpace

_UNTRUNCATED = {"display.max_columns": None, "display.max_colwidth": None, "display.width": WIDTH}
# Seconds after the time limit during which a table's models may still be refitted.
_GRACE_SECONDS = 0.5


class ModelTable(AnnotatedFrame):
    """A DataFrame that prints the `terms` column in full, where pandas would truncate it.

    Operations on it return a base DataFrame.
    """

    def _format_footer(self) -> str:
        return ""

    def _get_displayed(self) -> Any:
        return pd.DataFrame(self)

    def __repr__(self) -> str:
        with pd.option_context(_UNTRUNCATED):
            return "\n\n".join(filter(None, [repr(self._get_displayed()), self._format_footer()]))

    def _repr_html_(self) -> str | None:
        # MathJax would parse a pair of dollar signs in a name as TeX.
        with pd.option_context(_UNTRUNCATED | {"display.html.use_mathjax": False}):
            table, footer = self._get_displayed()._repr_html_(), self._format_footer()
        return table + Summary([Paragraph(footer)]).to_html() if table and footer else table


def _compute_max_alpha(selector: Selector, lr: Floats) -> Floats:
    if CMC().get_unavailable_reason(selector.dimensions):
        return np.full(len(lr), np.nan)
    return np.where(lr == 0, 1.0, CMC().get_reference(selector.dimensions).compute_p_value(lr))


def build_ml_set_frame(selector: Selector, rows: Sequence[SizeRow]) -> pd.DataFrame:
    def get_column(name: str) -> np.ndarray:
        return np.array([getattr(row, name) for row in rows])

    index, by_size = pd.Index(get_column("size"), name="size"), selector.counts.by_size
    # A count by columns can be 0 for a size that is attainable only through aliasing.
    counts = [sum(by_size[row.size : row.size + 1]) or 1 for row in rows]
    deviance, loglik = compute_size_statistics(selector, index.tolist())
    columns = {
        "terms": build_terms_column(row.terms for row in rows),
        "deviance": deviance,
        "loglik": loglik,
        "lr": get_column("lr"),
        "max_alpha": _compute_max_alpha(selector, get_column("lr")),
        "aic": get_column("aic"),
        "bic": get_column("bic"),
        "n_models": pd.Series(counts, index, dtype=np.int64 if sum(counts) < 2**63 else object),
        "proven": get_column("proven"),
        "lr_bound": get_column("lr_bound"),
    }
    if selector.selection_loss.traits.is_rss:
        statistics = compute_fit_statistics(selector.ml_set)
        columns |= {name: values[index] for name, values in statistics.items()}
    return ModelTable(columns, index)


def build_selections_frame(rows: Sequence[ChoiceRow]) -> pd.DataFrame:
    sizes = [row.size for row in rows]
    columns = {
        "size": pd.array(sizes, dtype="Int64") if None in sizes else np.array(sizes, dtype=int),
        "terms": build_terms_column(row.terms for row in rows),
        "value": np.array([row.value for row in rows], dtype=float),
        "proven": np.array([row.proven and row.size is not None for row in rows], dtype=bool),
    }
    return ModelTable(columns, pd.Index([row.label for row in rows], name="criterion"))


def _build_model_columns(
    selector: Selector, ranked: RankedModels, time_limit: float | None
) -> dict[str, Any]:
    """Build `deviance`, `loglik` and `lr`. After the timeout, values that need a refit are NaN."""
    scale, started = selector.dimensions.scale, time.perf_counter()
    known = scale.compute_deviance(ranked.loss), scale.compute_loglik(ranked.loss)
    table = np.array([np.full(len(ranked), np.nan) if row is None else row for row in known])
    deadline = np.inf if time_limit is None else started + time_limit + _GRACE_SECONDS
    for index in range(len(ranked)) if any(row is None for row in known) else ():
        if index and time.perf_counter() > deadline:
            emit_warning(
                f"Each model's deviance requires a refit, and time_limit allowed only the first "
                f"{index:,}; the others are NaN. Raise time_limit to compute them all.",
                TimeLimitWarning,
            )
            break
        table[:, [index]] = selector.compute_statistics(ranked.units[[index]], ranked.loss[[index]])
    return {"deviance": table[0], "loglik": table[1], "lr": scale.compute_lr(ranked.loss)}


def _build_term_columns(space: ModelSpace, ranked: RankedModels) -> dict[str, Any]:
    return {"size": ranked.size, "terms": build_terms_column(space.list_model_labels(ranked.units))}


def build_ranking_columns(
    selector: Selector,
    ranked: RankedModels,
    criterion: PenalizedCriterion,
    time_limit: float | None,
) -> dict[str, Any]:
    """Build the columns of `Selection.top`, from `k` on. `time_limit` is for refits."""
    values = criterion.to_reported_values(ranked.value, selector.dimensions)
    has_weights = criterion.has_weights
    weights = ranked.weights if has_weights else np.full(len(ranked), np.nan)
    columns = {"k": selector.dimensions.count_parameters(ranked.size)}
    columns |= _build_model_columns(selector, ranked, time_limit)
    columns.setdefault(criterion.format_label().partition("(")[0].lower(), values)
    return columns | {
        "value": values,
        "delta": ranked.delta if has_weights else np.abs(values - values[0]),
        "weight": weights,
        "cumulative_weight": weights.cumsum(),
        "proven": ranked.is_complete and selector.is_space_final,
    }


def warn_if_penalty_unproven(
    selector: Selector, criterion: PenalizedCriterion, subject: str
) -> bool:
    """Warn and return True if more search may change the penalty. `subject` ends in its verb."""
    if is_unproven := not (selector.is_space_final and selector.is_penalty_final(criterion)):
        cause = f"penalty of {selector.format_label(criterion)}"
        emit_warning(
            f"The {cause if selector.is_space_final else 'choice of confounders'} depends on an "
            f"incomplete search, so {subject} not proven. Call resume(time_limit) to continue.",
            get_unproven_category(selector.timed_out),
        )
    return is_unproven


class RankingTable(ModelTable):
    """A DataFrame of models, best first. The attribute `criterion` is the ranking's label."""

    _metadata = ["criterion"]  # noqa: RUF012

    def _format_footer(self) -> str:
        return f"Ranked by {self.criterion}."

    def _get_displayed(self) -> Any:
        """Omit `value`, which repeats the column that is named after the criterion."""
        return self.drop(columns="value", errors="ignore")


def build_ranking_table(
    space: ModelSpace, ranked: RankedModels, columns: dict[str, Any], criterion_label: str
) -> RankingTable:
    table = RankingTable(_build_term_columns(space, ranked) | columns)
    table.criterion = criterion_label
    return table


class ConfidenceSet(ModelTable):
    """A DataFrame of the minimal models in a confidence region, smallest first.

    Attributes
    ----------
    common_terms : tuple of str
        The terms in all of these models, and hence in every admissible model in the region. A
        polynomial appears at its minimum degree over the models.
    alpha, cutoff : float
        The region's level, and its largest likelihood ratio.
    """

    _metadata = ["common_terms", "alpha", "cutoff"]  # noqa: RUF012

    def _format_footer(self) -> str:
        common = format_model(self.common_terms) if self.common_terms else "none"
        return f"Minimal models with lr <= {self.cutoff:.4g}. Terms common to all: {common}"


def build_confidence_frame(
    selector: Selector, ranked: RankedModels, criterion: CMC, time_limit: float | None
) -> ConfidenceSet:
    columns = _build_model_columns(selector, ranked, time_limit)
    columns["max_alpha"] = _compute_max_alpha(selector, columns["lr"])
    columns["proven"] = ranked.is_complete and selector.is_space_final
    frame = ConfidenceSet(_build_term_columns(selector.space, ranked) | columns)
    common = np.logical_and(ranked.units.all(axis=0), len(frame) > 0)
    frame.common_terms = selector.space.get_labels(common)
    frame.alpha = criterion.compute_alpha(selector.dimensions)
    frame.cutoff = criterion.compute_cutoff(selector.dimensions)
    return frame
