"""Finds the splines and polynomials whose variable is also offered as a linear term."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cmcformula.formula.coding.encoding import Variable
from cmcformula.formula.design.powers import count_powers
from cmcformula.formula.parsing.terms import Term
from cmcformula.numerics.linalg import Floats

_TOLERANCE = 1e-8


class Curve(NamedTuple):
    """The term at index `term`, such as ns(x, 3), spans that at `linear`, x, given an intercept.

    With x, all its columns but `redundant_column` are a basis of the same space.
    """

    term: int
    linear: int
    redundant_column: int


def find_curves(terms: Sequence[Term], variables: Mapping[str, Variable]) -> Iterator[Curve]:
    """Yield the curves of a formula that has an intercept."""
    bases = [i for i, term in enumerate(terms) if variables[term.variables[0]].vector.width > 1]
    linear_terms = {
        frozenset(count_powers(term.nodes).items()): index
        for index, term in reversed(list(enumerate(terms if bases else ())))
        if len(term.nodes) == 1 and not term.factors and index not in bases
    }
    for index in bases:
        node, *others = terms[index].nodes
        linear = linear_terms.get(frozenset(count_powers(node.operands[:1]).items()))
        if linear is not None and not others:
            basis, x = (variables[terms[i].label].vector.values for i in (index, linear))
            if (column := _find_redundant_column(basis, x)) is not None:
                yield Curve(index, linear, column)


def _find_redundant_column(basis: Floats, x: Floats) -> int | None:
    """Return the last column in the expansion of `x` in `basis`; None if it is not spanned."""
    table = np.column_stack([basis, x])
    table = table[np.isfinite(table).all(axis=1)]
    table -= table.mean(axis=0)
    if not (norms := np.linalg.norm(table, axis=0)).all():
        return None
    table /= norms
    coef = np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
    if np.linalg.norm(table[:, :-1] @ coef - table[:, -1]) > _TOLERANCE:
        return None
    return int(np.flatnonzero(np.abs(coef) > 1e-3 * np.abs(coef).max())[-1])
