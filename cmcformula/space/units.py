"""Compilation of a design and its constraints into units and clauses.

A model spans the column blocks of its terms, regardless of its other terms. A block is therefore
assigned to the term that all other terms spanning it require. If no such term exists
(``0 + a + b``, ``x:a + x:b``), it is a hidden unit, included if and only if a spanning term is.
A spline beside its linear term (``x + ns(x, 3)``) has only its nonlinear columns, and requires that
term, whose label a model with the spline omits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula import BlockMatrix, Design
from cmcformula.space.constraints import Constraints
from cmcformula.space.correlation import find_correlated_pairs
from cmcformula.space.hierarchy import build_hierarchy_clauses, has_hierarchy
from cmcformula.space.logic import Assignment
from cmcformula.space.rules import CardinalityLimit, Clause, Rules

_HIERARCHY_DESCRIPTIONS = {
    "strong": "strong hierarchy (a term needs its margins and lower powers)",
    "weak": "weak hierarchy (an interaction needs one of its immediate margins)",
    "none": "no hierarchy (a term needs only the margins that it spans anyway)",
}
_MAX_LISTED_NAMES, _MAX_LISTED_PAIRS = 12, 6
# The literals for (a term is included at any degree, it is included at the named degree).
type TermLiterals = tuple[int, int]


@dataclass(frozen=True)
class ModelSpace:
    """The admissible models of a formula, excluding properties that depend on the data."""

    rules: Rules  # with the user's max_size
    columns: tuple[tuple[int, ...], ...]  # each unit's column indices in the block matrix
    term_index: tuple[int, ...]  # the index of each unit's term; -1 if the unit is hidden
    names: tuple[str, ...]  # for each unit, its term's label if it is the term's last included unit
    margins: tuple[tuple[int, ...], ...]  # for each term, the columns of other units that it spans
    intercept: bool
    descriptions: tuple[str, ...]  # the text of each active constraint, for summaries
    curves: tuple[tuple[int, int], ...] = ()  # (a linear term's unit, its spline's first unit)

    def get_labels(self, units: NDArray[np.bool_] | Sequence[int]) -> tuple[str, ...]:
        """Return the term labels of a model, given as a unit mask or ascending unit indices."""
        indices = _to_unit_indices(units)
        spanned = {linear for linear, curve in self.curves if curve in indices}
        by_term = {self.term_index[u]: self.names[u] for u in indices if u not in spanned}
        by_term.pop(-1, None)
        return tuple(by_term.values())

    def mask_spanned_units(self, models: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the unit masks `models` without each linear term whose spline is included."""
        masked = models.copy()
        for linear, curve in self.curves:
            masked[..., linear] &= ~models[..., curve]
        return masked

    def list_model_labels(self, models: NDArray[np.bool_]) -> list[tuple[str, ...]]:
        """Return the term labels for each row of `models`, a matrix of unit masks."""
        term_index = np.array(self.term_index, dtype=int)
        is_labelled = self.mask_spanned_units(models) & (term_index >= 0)
        is_labelled[:, :-1] &= ~(models[:, 1:] & (term_index[1:] == term_index[:-1]))
        names = tuple(np.array(self.names, dtype=object)[np.nonzero(is_labelled)[1]])
        ends = is_labelled.sum(axis=1).cumsum().tolist()
        return [names[start:end] for start, end in pairwise([0, *ends])]

    def get_columns(self, units: NDArray[np.bool_] | Sequence[int]) -> list[int]:
        """Return the sorted column indices of a model."""
        return sorted(column for unit in _to_unit_indices(units) for column in self.columns[unit])

    def find_forced_units(self) -> list[int]:
        """Return the units that propagation includes: those in `keep` and their requirements."""
        return Assignment(self.rules.clauses).list_included_units()


def _to_unit_indices(units: NDArray[np.bool_] | Sequence[int]) -> Sequence[int]:
    return np.flatnonzero(units).tolist() if isinstance(units, np.ndarray) else units


class _CompiledConstraint(NamedTuple):
    description: str
    clauses: Sequence[Clause]
    limits: Sequence[CardinalityLimit] = ()


def build_space(design: Design, matrix: BlockMatrix, constraints: Constraints) -> ModelSpace:
    """Compile the constraints into clauses and limits; raise CmcError if unknown or infeasible."""
    layout = _UnitLayout(design, matrix, constraints)
    compiled = list(_compile_inclusions(layout, constraints))
    inclusions, _ = layout.merge_constraints(compiled)
    exclusions = list(_compile_exclusions(layout, constraints, inclusions))
    compiled += exclusions
    descriptions = [constraint.description for constraint in compiled]
    clauses, limits = layout.merge_constraints(compiled)
    # Without exclusion constraints the full model is feasible, so there is no conflict.
    if exclusions:
        _validate_feasibility(layout, compiled)
        if excluded := _find_excluded_terms(layout, Assignment(clauses, limits)):
            descriptions.append(f"so {layout.format_terms(excluded)} can never enter")
    is_term = tuple(unit + 1 in layout.first_literals for unit in range(len(layout.columns)))
    return ModelSpace(
        Rules(len(layout.columns), clauses, is_term, constraints.max_size, limits),
        tuple(map(tuple, layout.columns)),
        tuple(layout.term_index),
        tuple(layout.names),
        tuple(map(tuple, layout.margins)),
        design.intercept,
        tuple(descriptions),
        tuple((linear - 1, curve - 1) for curve, linear in layout.linear_literals.items()),
    )


class _UnitLayout:
    """The units of a design and their structural clauses. Units are identified by literal."""

    def __init__(self, design: Design, matrix: BlockMatrix, constraints: Constraints) -> None:
        self.design, self.matrix, terms = design, matrix, design.terms
        self.columns: list[list[int]] = []
        self.term_index: list[int] = []
        self.names: list[str] = []
        self.clauses: list[Clause] = []
        self.literals: list[list[int]] = [[] for _ in terms]
        self.margins: list[list[int]] = [[] for _ in terms]
        self._lower_degrees: dict[str, TermLiterals] = {}

        owned: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for block in matrix.blocks:
            owners = self._find_owners(block.terms)
            owned[owners] += block.columns
            for index in block.terms:
                self.margins[index] += block.columns if owners != (index,) else ()
        grouped = {design.find_term(name) for names in constraints.groups for name in names}
        interacting = {name for term in terms if len(term.variables) > 1 for name in term.variables}
        linear_terms = {curve.term: curve.linear for curve in design.spec.fixed.curves}
        for index, term in enumerate(terms):
            columns = owned.pop((index,), [])
            if term.degree and index not in grouped and term.variables[0] not in interacting:
                for degree in range(1 + (index in linear_terms), term.degree):
                    label = term.format_at_degree(degree)
                    literal = self._add_unit([columns.pop(0)], index, label)
                    self._lower_degrees["".join(label.split())] = self.literals[index][0], literal
                    self.clauses.append((-(literal + 1), literal))
            self._add_unit(columns, index, term.label)
        self.terms: list[TermLiterals] = [(units[0], units[-1]) for units in self.literals]
        self.first_literals = {first for first, _ in self.terms}
        # The literal of the linear term, by the first literal of each spline that spans one.
        self.linear_literals = {self.terms[c][0]: self.terms[x][0] for c, x in linear_terms.items()}
        self.clauses += [(-curve, linear) for curve, linear in self.linear_literals.items()]
        for owners, columns in owned.items():
            hidden, spanning = self._add_unit(columns, -1, ""), [self.terms[i][0] for i in owners]
            self.clauses += [*((-literal, hidden) for literal in spanning), (-hidden, *spanning)]

    def _find_owners(self, spanning: tuple[int, ...]) -> tuple[int, ...]:
        if len(spanning) == 1:
            return spanning
        terms = self.design.terms
        lowest = min(spanning, key=lambda index: len(terms[index].variables))
        variables = set(terms[lowest].variables)
        others = (n for n in spanning if not variables.issubset(terms[n].variables))
        return tuple(sorted((lowest, *others)))

    def _add_unit(self, columns: list[int], term: int, name: str) -> int:
        self.columns.append(columns)
        self.term_index.append(term)
        self.names.append(name)
        if term >= 0:
            self.literals[term].append(len(self.columns))
        return len(self.columns)

    def find_literals(self, names: Iterable[str]) -> list[TermLiterals]:
        pairs = (
            self._lower_degrees.get("".join(name.split()))
            or self.terms[self.design.find_term(name)]
            for name in names
        )
        return list(dict.fromkeys(pairs))

    def find_required_literals(self, names: Iterable[str]) -> list[TermLiterals]:
        """Call `find_literals`, skipping offsets and other non-terms, which every model has."""
        return self.find_literals(name for name in names if not self.design.describe_non_term(name))

    def find_distinct_literals(self, pairs: Iterable[TermLiterals]) -> list[int]:
        """Return the first literals of `pairs`. A spline and its linear term count as one term."""
        literals = dict.fromkeys(literal for literal, _ in pairs)
        return [each for each in literals if self.linear_literals.get(each) not in literals]

    def format_terms(self, pairs: Sequence[TermLiterals], last_separator: str = " and ") -> str:
        """Join labels for a sentence, abbreviating more than _MAX_LISTED_NAMES with an ellipsis."""
        names = [self.names[literal - 1] for _, literal in pairs]
        if len(names) > _MAX_LISTED_NAMES:
            return f"{', '.join(names[:3])}, ..., {names[-1]} ({len(names):,} terms)"
        return last_separator.join(filter(None, (", ".join(names[:-1]), names[-1])))

    def merge_constraints(
        self, compiled: Sequence[_CompiledConstraint]
    ) -> tuple[tuple[Clause, ...], tuple[CardinalityLimit, ...]]:
        clauses = dict.fromkeys([*self.clauses, *(c for item in compiled for c in item.clauses)])
        limits = dict.fromkeys(limit for item in compiled for limit in item.limits)
        return tuple(clause for clause in clauses if -clause[0] not in clause), tuple(limits)


def _compile_inclusions(
    layout: _UnitLayout, constraints: Constraints
) -> Iterator[_CompiledConstraint]:
    """Yield the inclusion constraints. Each of their clauses has at most one negative literal."""
    terms, hierarchy = layout.design.terms, constraints.hierarchy
    clauses = list(build_hierarchy_clauses(terms, layout.literals, hierarchy))
    if clauses or has_hierarchy(terms):
        yield _CompiledConstraint(_HIERARCHY_DESCRIPTIONS[hierarchy], clauses)
    for curve, linear in layout.linear_literals.items():
        name, basis = layout.names[linear - 1], terms[layout.term_index[curve - 1]].label
        yield _CompiledConstraint(f"{name} is absent, linear or curved as {basis}", [])
    if forced := layout.find_required_literals(constraints.keep):
        text = f"keep {layout.format_terms(forced)} in every model"
        yield _CompiledConstraint(text, [(literal,) for _, literal in forced])
    for group in map(layout.find_literals, constraints.groups):
        if len(group) > 1:
            cycle = pairwise([*group, group[0]])
            text = f"group {layout.format_terms(group)} as all or none"
            yield _CompiledConstraint(text, [(-first, second) for (first, _), (_, second) in cycle])
    if isinstance(ordered := constraints.ordered, bool):
        chains = [layout.terms] * ordered
    else:
        chains = list(map(layout.find_literals, ordered))
        for names, chain in zip(ordered, chains, strict=True):
            if len(chain) < len(names):
                raise CmcError(f"ordered lists a term twice in {list(names)}; list each term once")
    for chain in chains:
        if len(chain) > 1:
            text = f"ordered entry of {layout.format_terms(chain, ', ')}, each after the one before"
            steps = [(-later, earlier) for (_, earlier), (later, _) in pairwise(chain)]
            yield _CompiledConstraint(text, steps)
    for name, names in constraints.requires:
        if required := layout.find_required_literals(names):
            [term] = layout.find_literals([name])
            text = f"{layout.format_terms([term])} requires {layout.format_terms(required)}"
            yield _CompiledConstraint(text, [(-term[0], literal) for _, literal in required])


def _compile_exclusions(
    layout: _UnitLayout, constraints: Constraints, inclusions: Sequence[Clause]
) -> Iterator[_CompiledConstraint]:
    """Yield the exclusion constraints: exclusive, at_most, max_terms and max_correlation."""
    for members in map(layout.find_literals, constraints.exclusive):
        if len(members) > 1:
            text = f"exclusive choice of at most one of {layout.format_terms(members)}"
            pairs = combinations(layout.find_distinct_literals(members), 2)
            yield _CompiledConstraint(text, [(-first, -second) for first, second in pairs])
    for max_count, names in constraints.at_most:
        if limited := layout.find_literals(names):
            text = f"at most {max_count} of {layout.format_terms(limited)}"
            yield _compile_limit(text, max_count, set(layout.find_distinct_literals(limited)))
    if constraints.max_terms is None and constraints.max_correlation is None:
        return
    # Find the terms that `inclusions` imply; propagation is complete for such clauses.
    state = Assignment(inclusions)
    forced = layout.first_literals & state.true_literals
    if state.branch_on_positive_clause():
        forced |= {lit for lit in layout.first_literals - forced if not state.probe_literal(-lit)}
    if (count := constraints.max_terms) is not None:
        text = f"at most {count} term{'s' * (count != 1)}{' besides those kept' * bool(forced)}"
        yield _compile_limit(text, count, set(layout.find_distinct_literals(layout.terms)) - forced)
    if (limit := constraints.max_correlation) is not None:
        yield _compile_max_correlation(layout, limit, inclusions, forced)


def _compile_limit(text: str, max_count: int, literals: set[int]) -> _CompiledConstraint:
    if max_count == 0:
        return _CompiledConstraint(text, [(-literal,) for literal in sorted(literals)])
    units = tuple(sorted(literal - 1 for literal in literals))
    return _CompiledConstraint(text, [], [(max_count, units)] * (max_count < len(units)))


def _compile_max_correlation(
    layout: _UnitLayout, limit: float, inclusions: Sequence[Clause], forced: set[int]
) -> _CompiledConstraint:
    """Exclude each pair of terms whose canonical correlation exceeds `limit`.

    Each degree of a polynomial is tested separately. A term is first residualised on the margins
    that it spans, so that the result does not depend on the contrasts.
    """
    blocks, literals = [], []
    for units, margins in zip(layout.literals, layout.margins, strict=True):
        for degree, literal in enumerate(units, 1):
            columns = [column for unit in units[:degree] for column in layout.columns[unit - 1]]
            if linear := layout.linear_literals.get(units[0]):
                columns += layout.columns[linear - 1]
            blocks.append((margins, columns))
            literals.append((units[0], literal))
    state = Assignment([clause for clause in inclusions if len(clause) > 1])

    @cache
    def find_dependents(term: int) -> set[int]:
        return {-literal for literal in state.probe_literal(-term)}

    clauses: list[Clause] = []
    pair_labels: dict[tuple[int, int], str] = {}
    design = layout.design
    weights = design.weights if design.survey_weights is None else design.survey_weights
    values = layout.matrix.values
    if design.imputations:  # The mean matrix lacks the variance between imputations.
        values = np.vstack([each.build_blocks().values for each in design.imputations])
        weights = np.tile(weights, len(design.imputations))
    for i, j in find_correlated_pairs(values, weights, blocks, limit):
        (a, literal_a), (b, literal_b) = pair = literals[i], literals[j]
        if not (a in find_dependents(b) or b in find_dependents(a) or {a, b} <= forced):
            clauses.append((-literal_a, -literal_b))
            pair_labels.setdefault((a, b), layout.format_terms(pair, " with "))
    pairs = list(pair_labels.values())
    listing = ", ".join(pairs[:_MAX_LISTED_PAIRS])
    suffix = f" and {len(pairs) - _MAX_LISTED_PAIRS:,} more" * (len(pairs) > _MAX_LISTED_PAIRS)
    effect = f"rules out {listing}{suffix}" if pairs else "rules out no pair"
    text = f"no two terms with a correlation above {limit:g}, which {effect}"
    return _CompiledConstraint(text, clauses)


def _validate_feasibility(layout: _UnitLayout, compiled: list[_CompiledConstraint]) -> None:
    def is_feasible(constraints: list[_CompiledConstraint]) -> bool:
        state = Assignment(*layout.merge_constraints(constraints))
        return state.is_feasible and state.is_satisfiable()

    if is_feasible(compiled):
        return
    conflict = compiled
    for constraint in compiled:
        others = [other for other in conflict if other is not constraint]
        if not is_feasible(others):
            conflict = others
    raise CmcError(
        "no model is admissible, because these constraints contradict each other: "
        f"{'; '.join(constraint.description for constraint in conflict)}. Drop or relax one of them"
    )


def _find_excluded_terms(layout: _UnitLayout, state: Assignment) -> list[TermLiterals]:
    """Return the terms whose inclusion propagates to a conflict."""
    # Literals implied by a successful probe are feasible, and need not be probed.
    possible: set[int] = set()
    for literal, _ in reversed(layout.terms):
        if literal not in possible:
            possible.update(state.probe_literal(literal))
    return [term for term in layout.terms if term[0] not in possible]
