"""Conversion of a selector's results to the records used by summaries, tables and plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cmcformula.criteria import AIC, BIC, CMC, Criterion
from cmcformula.formula import Design
from cmcformula.likelihoods.cases import get_frequency_weights
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.numerics.linalg import Floats
from cmcformula.report.summaries.sample import Sample
from cmcformula.report.summaries.selection_summary import (
    ChoiceRow,
    OptimalityGap,
    SelectionOverview,
    SizeRow,
    format_count,
)
from cmcformula.selection import Selector


def build_overview(
    call: str, design: Design, selector: Selector, primary: Criterion
) -> SelectionOverview:
    """Collect a selection's results for display. `primary` selects ``Selection.model``."""
    space, dimensions, terms = selector.space, selector.dimensions, design.terms
    rows = {c: build_choice_row(selector, c) for c in {primary, *selector.criteria}}
    constraints = list(space.descriptions)
    if (max_size := selector.rules.max_size) is not None:
        default = ", the default when the full model leaves no residual degrees of freedom"
        constraints.append(f"size at most {max_size}{default * (space.rules.max_size is None)}")
    return SelectionOverview(
        call=call,
        sample=count_sample(selector.likelihood, design),
        df=dimensions.df,
        full_size=dimensions.r,
        terms=tuple(term.label for term in terms),
        degrees={
            name: (terms[term].label, degree + 1 - space.term_index[unit:].count(term))
            for unit, (term, name) in enumerate(zip(space.term_index, space.names, strict=True))
            if term >= 0 and name != terms[term].label and (degree := terms[term].degree)
        },
        model_count_text=format_model_count(selector),
        wording=selector.selection_loss.wording,
        constraints="; ".join(constraints),
        sizes=_build_size_rows(selector),
        choices=[rows[criterion] for criterion in selector.criteria],
        primary=rows[primary],
        timed_out=selector.timed_out,
        stopped_early=selector.search.stopped_early,
        remaining_time=selector.search.estimate_remaining_time() if selector.timed_out else np.nan,
    )


def count_sample(likelihood: Likelihood, design: Design) -> Sample:
    """Compute the sample sizes of `design`, to which `likelihood` must be bound."""
    obs, frequencies = likelihood.obs, get_frequency_weights(likelihood)
    is_start_stop = design.response_kind == "survival" and design.response.shape[1] == 3
    has_repeats = frequencies is not None and frequencies.sum() != obs.n
    return Sample(
        row_count=obs.n,
        nobs=likelihood.nobs,
        unit=likelihood.wording.unit,
        row_unit="(start, stop] interval" if is_start_stop else "observation",
        total_weight=float(np.asarray(frequencies).sum()) if has_repeats else None,
        group_count=0 if obs.groups is None else len(np.unique(obs.groups[obs.weights > 0])),
    )


def format_model_count(selector: Selector) -> str:
    counts = selector.counts
    return "at most " * counts.is_upper_bound + format_count(counts.total, "admissible model")


def _build_size_rows(selector: Selector) -> list[SizeRow]:
    """Build a row for each size that has a model, or is not yet proven infeasible."""
    ml_set, counts = selector.ml_set, selector.counts.by_size
    has_model, proven = np.isfinite(ml_set.loss), ml_set.proven.tolist()
    sizes = [
        k
        for k, found in enumerate(has_model)
        if found or (not proven[k] and any(counts[k : k + 1]))
    ]
    units = selector.search.units
    statistics = [ml_set.lr, AIC().compute_values(ml_set), BIC().compute_values(ml_set)]
    lr, aic, bic = np.where(has_model, statistics, np.nan).tolist()
    lr_bound = selector.dimensions.scale.compute_lr(ml_set.bound)
    bounds = np.where(np.isneginf(ml_set.bound), -np.inf, lr_bound).tolist()
    terms = {k: selector.space.get_labels(units[k]) for k in sizes if has_model[k]}
    return [SizeRow(k, terms.get(k), lr[k], aic[k], bic[k], proven[k], bounds[k]) for k in sizes]


def compute_size_statistics(selector: Selector, sizes: Sequence[int]) -> Floats:
    """Compute the ML set's deviances and log-likelihoods at `sizes`; NaN if it has no model."""
    loss, statistics = selector.ml_set.loss[sizes], np.full((2, len(sizes)), np.nan)
    has_model = np.isfinite(loss)
    units = selector.search.units[sizes][has_model]
    statistics[:, has_model] = selector.compute_statistics(units, loss[has_model])
    return statistics


def build_choice_row(selector: Selector, criterion: Criterion) -> ChoiceRow:
    """Build the record of a criterion's choice, including the region of a CMC."""
    choice, dimensions = selector.choose_model(criterion), selector.dimensions
    region: dict[str, Any] = {}
    if isinstance(criterion, CMC):
        region = {"region": criterion.region, "gamma": criterion.gamma}
        if not criterion.get_unavailable_reason(dimensions):
            region["alpha"] = criterion.compute_alpha(dimensions)
            region["cutoff"] = criterion.compute_cutoff(dimensions)
            reference = criterion.get_reference(dimensions)
            region["denominator"] = reference.denominator
            region["multiplier"] = reference.multiplier if criterion.gamma is None else 1.0
    if not choice.proven and selector.ml_set.is_bounded:
        at_bounds = selector.resolve_constant(criterion).select_at_bounds(selector.ml_set)
        seconds = (
            selector.search.estimate_remaining_time(criterion) if selector.timed_out else np.nan
        )
        region["gap"] = OptimalityGap(at_bounds.size, at_bounds.value, seconds)
    size = choice.size
    terms = None if size is None else selector.space.get_labels(selector.search.units[size])
    label = selector.format_label(criterion)
    return ChoiceRow(label, size, terms, choice.value, choice.proven, choice.reason, **region)
