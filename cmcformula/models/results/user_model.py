"""A user-specified model, fitted to a selection's rows and compared with its choices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cmcformula.criteria import AIC, BIC, CMC
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.fitting import fit_selection_model
from cmcformula.models.results.fit import Fit, emit_fit_warnings
from cmcformula.models.results.provenance import SelectionProvenance
from cmcformula.models.results.refits import Refits
from cmcformula.selection import Selector
from cmcformula.space import ModelSpace
from cmcformula.space.logic import is_consistent


def fit_user_model(refits: Refits, region: CMC, terms: Any) -> Fit:
    """Fit the model with `terms`, adding a note that compares it with the selected models."""
    selector, space = refits.selector, refits.selector.space
    units = _resolve_units(refits.design, space, terms)
    design = (refits.holdout or refits.design).select_terms(space.get_labels(units))
    model = fit_selection_model(selector.selection_loss, design, refits.kept_terms)
    margins = (column for unit in units for column in space.margins[space.term_index[unit]])
    columns = sorted({*space.get_columns(units), *margins})
    size = selector.sizes.compute_rank(columns)
    rows = "rows held out of the selection" if refits.holdout else "selection's rows"
    sentences = [
        f"This is your own model, fitted to the {rows}.",
        "The constraints do not admit it." * (not _is_admissible(selector, units, size)),
    ]
    has_kept_terms = all(u in units for u in space.find_forced_units() if space.names[u])
    if has_kept_terms or not selector.selection_loss.traits.requires_kept_terms:
        loss = selector.compute_loss(columns, None if refits.holdout else model.estimate)
        if refits.holdout:
            sentences.append("What follows is measured on the rows that selected.")
        sentences += _describe_comparison(selector, region, size, loss)
    provenance = SelectionProvenance(comparison=" ".join(filter(None, sentences)))
    known = list(map(str, refits.full_warnings))
    return emit_fit_warnings(Fit(model, provenance=provenance), known)


def _resolve_units(design: Design, space: ModelSpace, terms: Any) -> list[int]:
    """Return the units of `terms`; for a polynomial, up to the degree specified."""
    names = list(terms) if np.iterable(terms) and not isinstance(terms, str) else [terms]
    if not all(isinstance(name, str) for name in names):
        raise CmcError(f"terms must be a list of the formula's terms, such as ['a'], not {terms!r}")
    degrees = {"".join(name.split()): unit for unit, name in enumerate(space.names) if name}
    units: set[int] = set()
    for name in (name for name in names if not design.describe_non_term(name)):
        last = degrees.get("".join(name.split()))
        term = design.find_term(name) if last is None else space.term_index[last]
        first = space.term_index.index(term)
        stop = first + space.term_index.count(term) if last is None else last + 1
        units.update(range(first, stop))
    return sorted(units | {linear for linear, curve in space.curves if curve in units})


def _is_admissible(selector: Selector, units: list[int], size: int) -> bool:
    term_units = (unit for unit, term in enumerate(selector.space.term_index) if term >= 0)
    literals = [unit + 1 if unit in units else -unit - 1 for unit in term_units]
    return is_consistent(selector.rules, literals, size)


def _describe_comparison(selector: Selector, region: CMC, size: int, loss: float) -> Iterator[str]:
    """Describe how a model with `size` and `loss` compares with the choices of CMC, AIC and BIC."""
    ml_set, dimensions = selector.ml_set, selector.dimensions
    scale, wording = dimensions.scale, selector.selection_loss.wording
    if not region.get_unavailable_reason(dimensions):
        lr, cutoff = float(scale.compute_lr(loss)), region.compute_cutoff(dimensions)
        side = "inside" if lr <= cutoff else "outside"
        yield (
            f"Its {wording.statistic_heading} of {lr:.3f} is {side} CMC's region, whose "
            f"cutoff at alpha = {region.compute_alpha(dimensions):g} is {cutoff:.3f}."
        )
        if size < len(ml_set.loss) and np.isfinite(ml_set.loss[size]):
            best = "best" if ml_set.proven[size] else "best found"
            yield f"The {best} of its size, {size}, has {ml_set.lr[size]:.3f}."
    for criterion, penalty in ((AIC(), 2), (BIC(), np.log(dimensions.n))):
        if (choice := selector.choose_model(criterion)).size is not None:
            score = scale.compute_excess(loss) + penalty * dimensions.count_parameters(size)
            gap = round(float(score - criterion.compute_scores(ml_set)[choice.size]), 2)
            side = "below" if gap < 0 else "above"
            label = selector.format_label(criterion)
            yield f"Its {label} is {abs(gap):.2f} {side} that of {label}'s choice."
