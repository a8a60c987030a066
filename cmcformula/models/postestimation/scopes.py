"""The terms that ``drop1``, ``add1`` and ``step`` may change."""

from collections.abc import Iterable
from typing import Any

from cmcformula.errors import CmcError
from cmcformula.formula import Design, Term


def get_term_key(term: Term) -> frozenset[str]:
    """Return a key that ignores the order of variables, so that a:b equals b:a."""
    return frozenset(term.variables)


def has_margin(term: Term, margin: Term) -> bool:
    return get_term_key(margin) < get_term_key(term)


def find_droppable_terms(terms: Iterable[Term], lower: Iterable[Term] = ()) -> list[Term]:
    """Find the terms not in `lower` that are no other term's margin, like R's ``drop.scope``."""
    terms, fixed = list(terms), set(map(get_term_key, lower))
    free = [term for term in terms if get_term_key(term) not in fixed]
    return [term for term in free if not any(has_margin(other, term) for other in terms)]


def find_addable_terms(terms: Iterable[Term], upper: Iterable[Term]) -> list[Term]:
    """Find the absent terms of `upper` with no absent margin in `upper`, like R's ``add.scope``."""
    present = set(map(get_term_key, terms))
    absent = [term for term in upper if get_term_key(term) not in present]
    return [term for term in absent if not any(has_margin(term, other) for other in absent)]


def parse_scope(design: Design, scope: Any) -> tuple[Term, ...]:
    """Return the terms of `scope`, which is a formula, a list of labels or a Fit."""
    scope = getattr(scope, "terms", scope)
    if isinstance(scope, list | tuple) and all(isinstance(label, str) for label in scope):
        scope = " + ".join(["1", *map("({})".format, scope)])
    if not isinstance(scope, str):
        raise CmcError(
            f"scope must be a formula such as '~ . + x', or a list of terms, not {scope!r}"
        )
    return design.expand_scope(scope if "~" in scope else f"~ {scope}")


def check_term_subset(
    terms: Iterable[Term], others: Iterable[Term], subset_name: str, superset_name: str
) -> None:
    """Raise CmcError, citing `subset_name` and `superset_name`, unless `others` has all `terms`."""
    present = set(map(get_term_key, others))
    if missing := [term.label for term in terms if get_term_key(term) not in present]:
        raise CmcError(
            f"{subset_name} has terms that {superset_name} lacks: {', '.join(missing)}; add them "
            f"to {superset_name}, or remove them from {subset_name}"
        )
