"""Fit a bound likelihood to a design, and choose the components of the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ImputedDesign
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.absorption.results import fit_absorbed_model
from cmcformula.likelihoods.glm.absorption.solver import AbsorbingSolver
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.pooled.fitted import PooledFitted
from cmcformula.likelihoods.pooled.selection_loss import PooledLoss
from cmcformula.likelihoods.wald.formatter import use_wald_inference
from cmcformula.likelihoods.wald.selection_loss import choose_selection_loss
from cmcformula.numerics.linalg import Floats


def fit_model(
    likelihood: Likelihood,
    design: Design,
    formula_text: str | None = None,
    start: ArrayLike | None = None,
) -> Fitted:
    """Fit the formula of `design`. `formula_text` replaces the expanded formula in printouts."""
    if design.imputations:
        return PooledFitted(likelihood, design, fit_model, formula_text=formula_text, start=start)
    matrix = design.build_matrix()
    x = likelihood.project_rounded_copies(matrix.values, design.intercept)
    coef = None if start is None else _validate_start(start, likelihood, design)
    model = likelihood.make_fitted(design, matrix._replace(values=x), likelihood.fit(x, coef))
    model.formula_text = formula_text or design.formula
    if likelihood.obs.robust:
        use_wald_inference(model)
    return model


def build_selection_loss(
    likelihood: Likelihood, design: Design, keep: Sequence[str]
) -> SelectionLoss:
    """Return the loss of a selection on `design`, to which `likelihood` is bound."""
    if isinstance(design, ImputedDesign):
        return PooledLoss.from_design(likelihood, design)
    return choose_selection_loss(likelihood, design, keep)


def drop_spanned_terms(design: Design) -> Design:
    """Return a selection's full model: `design` without each linear term that its spline spans."""
    if not (spanned := {curve.linear for curve in design.spec.fixed.curves}):
        return design
    return design.select_terms(t.label for i, t in enumerate(design.terms) if i not in spanned)


def fit_full_model(loss: SelectionLoss, design: Design) -> Fitted:
    """Fit the `design` that a selection's `loss` is bound to, with that loss's solver."""
    design = drop_spanned_terms(design)
    if isinstance(loss.solver, AbsorbingSolver):
        return fit_absorbed_model(loss.solver, design)
    return fit_model(loss.likelihood, design)


def fit_selection_model(loss: SelectionLoss, design: Design, kept_terms: tuple[str, ...]) -> Fitted:
    """Fit the formula of `design` with the likelihood and solver of a selection."""
    likelihood, solver = bind_design(loss.likelihood, design), loss.solver
    if isinstance(solver, AbsorbingSolver) and any(t.label == solver.term for t in design.terms):
        model = fit_absorbed_model(solver.from_design(likelihood, design, solver.term), design)
    else:
        model = fit_model(likelihood, design)
    model.layout = replace(model.layout, kept_terms=kept_terms)
    return model


def _validate_start(start: ArrayLike, likelihood: Likelihood, design: Design) -> Floats:
    names = [c.label for c in likelihood.coefficients(design.spec.fixed.names, design.intercept)]
    with suppress(ValueError):  # numpy raises it for a ragged list
        values = np.asarray(start)
        is_valid = values.dtype.kind in "fiu" and values.shape == (len(names),)
        if is_valid and not np.isinf(values).any():
            return values.astype(float)
    raise CmcError(f"start must contain {len(names)} finite numbers, for {', '.join(names)}")
