"""Resolves user-supplied term names to term indices."""

from collections.abc import Sequence

from cmcformula.errors import CmcError, suggest_name
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.parsing.syntax import make_name_node, parse_expression
from cmcformula.formula.parsing.terms import Term, expand_terms


class TermLookup:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        # Label -> (term index, degree); the degree is None except for a truncated polynomial.
        self.indices: dict[str, tuple[int, int | None]] = {
            term.format_at_degree(degree): (index, degree)
            for index, term in enumerate(terms)
            for degree in range(1, term.degree or 0)
        }
        self.indices |= {term.label: (index, None) for index, term in enumerate(terms)}

    def find_index(self, name: str) -> int | None:
        """Return the index of term `name`, ignoring whitespace and variable order; else None."""
        for label in (name, make_name_node(name).text):
            if label in self.indices and self.indices[label][1] is None:
                return self.indices[label][0]
        try:
            expansion = expand_terms(parse_expression(name))
        except CmcError:
            return None
        parsed = [{node.text for node in nodes} for nodes in expansion.terms]
        return next((i for i, t in enumerate(self._terms) if parsed == [set(t.variables)]), None)

    def build_error(self, name: str) -> CmcError:
        """Build the error for the unknown term `name`, with a suggested correction."""
        labels = [term.label for term in self._terms]
        enclosing = [
            t.label for t in self._terms if len(t.nodes) == 1 and name in t.nodes[0].iter_names()
        ]
        hint = f"; did you mean {enclosing[0]!r}?" if enclosing else suggest_name(name, labels)
        hint = hint or f"; its terms are {format_items(labels, 8)}"
        return CmcError(f"no term {name!r} in the formula{hint}")
