"""Hierarchy clauses: each term requires its margins and lower powers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from math import prod

from cmcformula.formula import Term
from cmcformula.formula.design.powers import count_powers
from cmcformula.space.rules import Clause

# A set of (variable, power) pairs.
type Monomial = frozenset[tuple[str, int]]
type Literals = Mapping[Monomial, Sequence[int]]


def has_hierarchy(terms: Sequence[Term]) -> bool:
    """Return whether any term, except a poly() main effect, has a total degree above 1."""
    return any(not term.degree and count_powers(term.nodes).total() > 1 for term in terms)


def build_hierarchy_clauses(
    terms: Sequence[Term], literals: Sequence[Sequence[int]], hierarchy: str
) -> Iterator[Clause]:
    """Yield the clauses of `hierarchy`. `literals` has one per term, or per searched degree."""
    label_sets = [frozenset((label, 1) for label in term.variables) for term in terms]
    by_labels = {monomial: lits[-1:] for monomial, lits in zip(label_sets, literals, strict=True)}
    monomials = [frozenset(count_powers(term.nodes).items()) for term in terms]
    by_powers: dict[Monomial, list[int]] = {}
    for monomial, lits in zip(monomials, literals, strict=True):
        by_powers.setdefault(monomial, []).append(lits[-1])
    # A monomial that is no term maps to a poly() term's lower degree.
    for term, lits in zip(terms, literals, strict=True):
        for degree, literal in enumerate(lits[:-1], (term.degree or 0) - len(lits) + 1):
            lower = frozenset(count_powers([term.build_poly_call(degree)]).items())
            by_powers.setdefault(lower, [literal])
    for term, labels, monomial, lits in zip(terms, label_sets, monomials, literals, strict=True):
        if term.degree:
            continue  # a poly() term contains its lower powers
        # Removing only factors gives the margins that the term's columns always span.
        required = _find_lower_terms(labels, term.factors, by_labels) if term.factors else []
        variables = {name for name, _ in monomial}
        if hierarchy == "strong":
            required += _find_lower_terms(monomial, variables, by_powers)
        elif hierarchy == "weak":
            required += _find_lower_terms(monomial, (), by_powers)
            margins = [m for power in monomial for m in by_powers.get(monomial - {power}, ())]
            if margins and set(margins).isdisjoint(required):
                yield -lits[0], *sorted(margins)
        yield from ((-lits[0], literal) for literal in sorted(set(required)))


def _find_lower_terms(monomial: Monomial, removable: Collection[str], index: Literals) -> list[int]:
    """Return the literals of the divisors of `monomial` that omit only `removable` variables.

    If all immediate divisors are in `index`, return only those, which imply the others.
    """
    max_powers = dict(monomial)
    ranges = [range(name not in removable, power + 1) for name, power in max_powers.items()]

    def build_monomial(powers: Sequence[int]) -> Monomial:
        return frozenset(pair for pair in zip(max_powers, powers, strict=True) if pair[1])

    parents = [
        build_monomial([power - (name == lowered) for name, power in max_powers.items()])
        for lowered in max_powers
        if max_powers[lowered] > 1 or lowered in removable
    ]
    if all(parent in index or not parent for parent in parents):
        lower = parents
    elif prod(powers.stop - powers.start for powers in ranges) <= len(index):
        lower = list(map(build_monomial, product(*ranges)))
    else:
        retained = max_powers.keys() - removable
        lower = [
            other
            for other in index
            if all(power <= max_powers.get(name, 0) for name, power in other)
            and retained <= dict(other).keys()
        ]
    return [literal for other in lower if other != monomial for literal in index.get(other, ())]
