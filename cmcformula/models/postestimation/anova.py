"""The model matrices for ``anova``, ``drop1`` and ``add1``. Inference computes the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cmcformula.arguments import is_number
from cmcformula.errors import CmcError
from cmcformula.formula import Design, Term
from cmcformula.likelihoods.comparability import describe_incomparability
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.messages import format_family
from cmcformula.likelihoods.pooled.inference import PooledInference
from cmcformula.models.postestimation.scopes import has_margin
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.anova_table import AnovaTable, build_anova_table


def drop1(model: Fitted, terms: Sequence[Term], test: str | None, k: float) -> AnovaTable:
    """Tabulate the refits of `model` with each of `terms` dropped."""

    def build_reduced(term: Term) -> Floats:
        if any(has_margin(other, term) for other in model.design.terms):
            # Dropping a margin from the formula leaves the span unchanged, so drop its columns.
            index = model.layout.term_labels.index(term.label)
            return model.matrix.values[:, np.asarray(model.matrix.assign) != index]
        others = [label for label in model.layout.term_labels if label != term.label]
        return _build_matrix(model, model.design.select_terms(others))

    table = model.inference.test_single_terms("deletions", map(build_reduced, terms), test, k)
    return _label_table(table, "deletions", model, terms)


def add1(model: Fitted, terms: Sequence[Term], test: str | None, k: float) -> AnovaTable:
    """Tabulate the refits of `model` with each of `terms` added."""
    added = " + ".join(f"({term.label})" for term in terms)
    larger = model.design.update_formula(f". ~ . + {added}", same_rows=True)

    def extend_design(*new_terms: Term) -> Design:
        original = (*model.layout.term_labels, *(term.label for term in new_terms))
        labels = (larger.terms[larger.find_term(label)].label for label in original)
        return larger.select_terms(labels)

    if isinstance(inference := model.inference, PooledInference):
        table = inference.test_additions(extend_design(), map(extend_design, terms), test)
    else:
        matrices = (_build_matrix(model, extend_design(term)) for term in terms)
        table = inference.test_single_terms("additions", matrices, test, k)
    return _label_table(table, "additions", model, terms)


def _build_matrix(model: Fitted, design: Design) -> Floats:
    return model.likelihood.project_rounded_copies(design.build_matrix().values, design.intercept)


def _label_table(table: Any, kind: str, model: Fitted, terms: Sequence[Term]) -> AnovaTable:
    heading = f"Single term {kind}\n\nModel:\n{model.formula_text}"
    return build_anova_table(table, ["<none>", *(term.label for term in terms)], heading)


def check_penalty(k: Any) -> None:
    if not (is_number(k) and k >= 0):
        raise CmcError(f"k must be a non-negative number, such as 2 or log(n), not {k!r}")


def _describe_mismatch(first: Fitted, other: Fitted) -> str:
    """Name the option in which the models differ; suggest AIC only if it can compare them."""
    models = first, other
    if len({model.obs.robust.is_survey if model.obs.robust else None for model in models}) > 1:
        return (
            "anova requires models with one type of standard errors; fit all with the same "
            "cluster=, robust= and survey_weights="
        )
    if len({"firth" in model.extensions for model in models}) > 1:
        return "anova cannot compare a Firth fit with an ordinary one; fit all with the same firth="
    has_aic = np.isfinite([model.inference.compute_information_criterion(2) for model in models])
    is_comparable = has_aic.all() and not describe_incomparability(first, other)
    return (
        f"anova requires models of one family, not {format_family(first.likelihood)} and "
        f"{format_family(other.likelihood)}; "
        + ("compare their aic instead" if is_comparable else "fit all with the same family")
    )


def check_comparable(first: Fitted, other: Fitted) -> None:
    if len(first.imputations) != len(other.imputations):
        raise CmcError("anova requires models that are fitted to the same list of imputations")
    if not first.inference.is_comparable_with(other):
        raise CmcError(_describe_mismatch(first, other))
    if first.obs.n != other.obs.n:
        raise CmcError(
            f"the models were fitted to different rows ({first.obs.n} and {other.obs.n}); "
            "drop the incomplete rows first, or use subset=, and fit both to the same ones"
        )
    a, b = first.obs.drop_zero_weights(), other.obs.drop_zero_weights()
    has_same_y = np.allclose(np.sort(a.y, axis=0), np.sort(b.y, axis=0), rtol=1e-10, atol=0)
    if not (has_same_y and np.allclose(np.sort(a.weights), np.sort(b.weights), rtol=1e-10, atol=0)):
        raise CmcError("anova requires models with the same response and weights, on the same rows")
