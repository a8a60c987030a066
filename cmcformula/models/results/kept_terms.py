"""The summary and methods text for the treatment and the kept terms."""

from dataclasses import replace
from itertools import compress

import numpy as np

from cmcformula.likelihoods.infinite_coefficients import find_infinite_coefficients
from cmcformula.models.results.refits import Refits
from cmcformula.report.document import Block
from cmcformula.report.formatting.numbers import format_coefficient_table
from cmcformula.report.summaries.selection_summary import format_model
from cmcformula.selection import Selector
from cmcformula.selection.double_selection import DoubleSelector

_LEVEL = 0.95


def describe_double_selection(selector: Selector) -> str:
    """Describe the selection for the treatment; return "" if there is no treatment."""
    if not isinstance(selector, DoubleSelector):
        return ""
    choice, stage, label = (
        selector.treatment_choice,
        selector.treatment_selector,
        selector.treatment.label,
    )
    assert choice and stage
    terms, name = selector.list_predictors(), stage.format_label(choice.criterion)
    if choice.criterion != stage.criteria[0]:
        name += (
            f" (as {stage.format_label(stage.criteria[0])} dropped terms that jointly predict it)"
        )
    return (
        f"The effect of the treatment {label} was estimated by double selection. First, {name} "
        f"selected the terms that predict {label} in {stage.likelihood.wording.model}: "
        f"{format_model(terms) if terms else 'none'}{' (not proven best)' * (not choice.proven)}. "
        f"{'Those terms and ' * bool(terms)}{label} {'were' if terms else 'was'} then kept in "
        "every model of the response."
    )


def format_kept_terms(refits: Refits) -> list[Block]:
    """Tabulate the full model's estimates and intervals for the terms that the user kept."""
    if not refits.kept_terms or refits.selector.is_saturated:
        return []
    model, design = refits.full_model, refits.design
    # A kept linear term or lower degree is part of the full model's spline or polynomial.
    space = refits.selector.space
    units = {space.names.index(name) for name in refits.kept_terms}
    units |= {curve for linear, curve in space.curves if linear in units}
    labels = {design.terms[space.term_index[unit]].label for unit in units}
    layout = replace(model.layout, kept_terms=refits.kept_terms)
    terms = [index for index, label in enumerate(layout.term_labels) if label in labels]
    if not (rows := np.isin(layout.term_indices, terms) & layout.is_displayed).any():
        return []
    inference = model.inference
    limits = inference.compute_intervals(_LEVEL, "t")[rows]
    limits[find_infinite_coefficients(model)[rows]] = np.nan
    table = format_coefficient_table(
        ["Estimate", "Std. Error", "2.5 %", "97.5 %"],
        compress(layout.names, rows),
        [model.estimate.coef[rows], inference.std_errors[rows], *limits.T],
        "eeee",
        title="Kept terms in the full model, which drops no confounder",
    )
    kept = [set(layout.terms[index].variables) for index in terms]
    others = (set(term.variables) for term in layout.terms if term.label not in labels)
    if any(variables < other for other in others for variables in kept):
        note = "A term in an interaction is estimated at 0 or the baseline of the other variables."
        table = replace(table, note=note)
    return [table]
