"""Expands the right side of a formula into terms, in R's order and with R's labels."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import comb

from formulaic.parser import DefaultOperatorResolver
from formulaic.parser.types import Factor, OrderedSet
from formulaic.parser.types import Term as Product

from cmcformula.errors import CmcError
from cmcformula.formula.parsing.syntax import (
    Node,
    make_branch_node,
    make_name_node,
    parse_expression,
)

MAX_TERMS = 50_000
# Multiplying two sums forms every pair of their terms, even if most are duplicates.
_MAX_PAIRS = 10 * MAX_TERMS
_TERM_OPERATORS = {"+", "-", "*", "/", ":", "%in%", "^"}
_OPERATORS = {op.symbol: op for op in DefaultOperatorResolver().operators if op.arity == 2}
_STRATA_OPTIONS = {"na.group", "shortlabel", "sep"}


@dataclass(frozen=True, slots=True)
class Term:
    """One term of an expanded formula.

    Attributes
    ----------
    label : str
        R's label, such as ``a:log(x)``.
    variables : tuple of str
        The labels of the variables that it multiplies.
    factors : frozenset of str
        The categorical subset of `variables`.
    degree : int or None
        d if the term is exactly ``poly(x, d)``.
    """

    label: str
    variables: tuple[str, ...]
    factors: frozenset[str]
    degree: int | None
    nodes: tuple[Node, ...] = field(repr=False, compare=False)

    def format_at_degree(self, degree: int) -> str:
        """Return the label of this polynomial term at `degree`."""
        return self.label if degree == self.degree else self.build_poly_call(degree).text

    def build_poly_call(self, degree: int) -> Node:
        call = self.nodes[0]
        operands = list(call.operands)
        named = (i for i, tag in enumerate(call.tags) if tag and "degree".startswith(tag))
        operands[next(named, 1)] = parse_expression(str(degree))
        return make_branch_node("call", operands, call.tags, "poly")


def make_term(nodes: tuple[Node, ...], factors: frozenset[str], names: Sequence[str]) -> Term:
    """Build the product of `nodes`; `names` are the column names of ``nodes[0]``."""
    variables = tuple([node.text for node in nodes])
    is_polynomial = len(nodes) == 1 and not factors and is_simple_polynomial(nodes[0])
    # The columns of a polynomial in several variables are named 1.0, 2.0 and so on.
    degree = len(names) if is_polynomial and names and all(map(str.isdigit, names)) else None
    return Term(":".join(variables), variables, factors, degree, nodes)


def is_simple_polynomial(call: Node) -> bool:
    if not call.is_call("poly") or call.tags[0]:
        return False
    unnamed_count = call.tags.count("")
    return unnamed_count == 1 or (
        unnamed_count == 2 and not call.tags[1] and call.operands[1].kind == "number"
    )


@dataclass(frozen=True)
class TermExpansion:
    terms: list[tuple[Node, ...]]
    variables: list[Node]  # of `terms`, in order of first appearance
    offsets: tuple[Node, ...]
    grouping_terms: tuple[Node, ...]  # strata() and random terms, unexpanded
    intercept: bool
    has_response: bool  # whether the response was a term; it is removed from `terms`
    dot_variables: list[Node]  # the variables in use that only "." added
    removed: list[Node]  # the variables that the formula names but no term contains


def expand_terms(
    right: Node, response: Node | None = None, dot: Sequence[str] = ()
) -> TermExpansion:
    """Expand `right`, in which "." expands to the columns `dot`."""
    expander = _TermExpander(response, dot)
    expander.bound_term_count(right)
    products = expander.expand_node(right, is_added=True)
    nodes = expander.variables
    indices = {label: i for i, label in enumerate(nodes)}
    used = {factor.expr for product in products for factor in product.factors}
    offsets = {label for label, node in nodes.items() if node.is_call("offset")}
    grouping = {label for label, node in nodes.items() if is_grouping_term(node)}
    terms = []
    for product in sorted(products, key=lambda product: len(product.factors)):
        labels = sorted([factor.expr for factor in product.factors], key=indices.__getitem__)
        term = tuple([nodes[label] for label in labels])
        if len(term) > 1 and not grouping.isdisjoint(labels):
            raise CmcError(
                f"{format_rhs([term], (), True)} is not a term: strata and random terms cannot be "
                "in interactions. For a slope in each stratum write x:factor(g) + strata(g), and "
                "for a random slope (x | g)"
            )
        if grouping.isdisjoint(labels) and offsets.isdisjoint(labels):
            terms.append(term)
    predictors = [term for term in terms if len(term) > 1 or term[0] is not response]
    in_terms = {node.text for term in predictors for node in term}

    def select_nodes(labels: set[str]) -> list[Node]:
        return [node for label, node in nodes.items() if label in labels]

    return TermExpansion(
        predictors,
        select_nodes(in_terms),
        tuple(select_nodes(offsets & used)),
        tuple(select_nodes(grouping & used)),
        expander.intercept,
        len(predictors) < len(terms),
        select_nodes(in_terms - expander.explicit_labels),
        [node for node in select_nodes(nodes.keys() - used - grouping) if node is not response],
    )


def is_random_term(node: Node) -> bool:
    return node.kind == "infix" and node.tags[0] in ("|", "||")


def is_grouping_term(node: Node) -> bool:
    """Return whether `node` is strata() or a random term."""
    return node.is_call("strata") or is_random_term(node)


def find_grouping_columns(right: Node) -> set[str]:
    """Return the columns used by strata() and by the grouping factors of random terms."""
    nodes = filter(is_grouping_term, _iter_leaves(right))
    groupings = (node.operands[-1] if is_random_term(node) else node for node in nodes)
    return {name for node in groupings for name in node.iter_names()}


def format_grouping_terms(grouping: Iterable[Node]) -> list[str]:
    return [format_rhs([[node]], (), True) for node in grouping]


def format_rhs(terms: Iterable[Sequence[Node]], offsets: Iterable[Node], intercept: bool) -> str:
    """Format an expanded right side as R's update() does."""
    parts = [
        ":".join(f"({n.text})" if n.kind in ("prefix", "infix") else n.text for n in nodes)
        for nodes in terms
    ]
    text = " + ".join([*parts, *(node.text for node in offsets)])
    return (text or "1") if intercept else f"{text} - 1" if text else "0"


def find_redundant_powers(right: Node) -> Iterator[str]:
    """Yield a warning for each ^ whose base has a single variable, where it has no effect."""
    node = right.strip_parentheses()
    if not is_operation(node):
        return
    if node.tags == ("^",) and _read_exponent(node) > 1:
        variables = {leaf.text for leaf in _iter_leaves(node.operands[0]) if leaf.kind != "number"}
        if len(variables) == 1 and variables != {"."}:
            yield (
                f"{node.text} means only {variables.pop()}, as in R, where ^ crosses terms; "
                f"for the power write I({node.text})"
            )
    for operand in node.operands:
        yield from find_redundant_powers(operand)


def _iter_leaves(node: Node) -> Iterator[Node]:
    """Yield the operands of `node` that are not themselves formula operations."""
    node = node.strip_parentheses()
    if is_operation(node):
        for operand in node.operands:
            yield from _iter_leaves(operand)
    else:
        yield node


def is_operation(node: Node) -> bool:
    return node.kind in ("prefix", "infix") and _TERM_OPERATORS.issuperset(node.tags)


def _iter_signed_operands(node: Node) -> Iterable[tuple[str, Node]]:
    signs = node.tags if node.kind == "prefix" else ("+", *node.tags)
    return zip(signs, node.operands, strict=True)


def _read_exponent(node: Node) -> int:
    exponent = node.operands[1].strip_parentheses()
    if exponent.kind != "number" or exponent.value < 1 or not exponent.value.is_integer():
        raise CmcError(
            f"in {node.text}, ^ crosses terms and requires an integer; for arithmetic write "
            f"I({node.text})"
        )
    return int(exponent.value)


class _TermExpander:
    """Expands terms with formulaic's products and R's rules for the intercept, %in% and ^."""

    def __init__(self, response: Node | None, dot: Sequence[str]) -> None:
        self.dot_columns = dot
        self.intercept = True
        # R orders the variables within an interaction by their first appearance.
        self.variables = {} if response is None else {response.text: response}
        self.explicit_labels: set[str] = set()
        self.dot_labels: list[str] = []

    def bound_term_count(self, node: Node) -> tuple[int, set[str]]:
        """Record the variables; return an upper bound on the term count, and the labels."""
        if is_random_term(node):
            raise CmcError(
                f"{node.text} is not a term: write random effects in brackets, as in x + (1 | g), "
                "and a logical 'or' inside I(). Multi-part formulas are not supported"
            )
        node = node.strip_parentheses()
        count, labels = 0, set[str]()
        if node.kind == "dot":
            columns = [make_name_node(name) for name in self.dot_columns]
            self.dot_labels = [self.variables.setdefault(n.text, n).text for n in columns]
            count, labels = len(columns), set(self.dot_labels)
        elif node.kind in ("number", "constant", "string"):
            if node.value not in (0, 1):
                raise CmcError(
                    f"{node.text} is not a term: the constants in a formula are 0 and 1. "
                    "Put arithmetic inside I(), and unusual column names in `backticks`"
                )
        elif not is_operation(node):
            self._record_variable(node)
            count, labels = 1, {node.text}
        elif node.tags[0] in "+-":
            for sign, operand in _iter_signed_operands(node):
                n_right, right_labels = self.bound_term_count(operand)
                if sign == "+":
                    count += n_right
                    labels |= right_labels
        elif node.tags[0] == "^":
            count, labels = self.bound_term_count(node.operands[0])
            # If there are over 20 orders, the first 20 already exceed MAX_TERMS.
            orders = range(1, min(_read_exponent(node), count, 20) + 1)
            sizes = [comb(count, order) for order in orders]
            pairs = count * _limit_term_count(node, sum(sizes[:-1]), labels) // 2
            count = _limit_term_count(node, sum(sizes), labels, pairs)
        else:
            if any(operand.strip_parentheses().kind == "number" for operand in node.operands):
                raise CmcError(f"{node.text} is not a term; for arithmetic write I({node.text})")
            count, labels = self.bound_term_count(node.operands[0])
            for operator, operand in zip(node.tags, node.operands[1:], strict=True):
                n_right, right_labels = self.bound_term_count(operand)
                labels |= right_labels
                pairs = {"/": n_right, "%in%": count}.get(operator, count * n_right)
                count = pairs + {"*": count + n_right, "/": count}.get(operator, 0)
                count = _limit_term_count(node, count, labels, pairs)
        return _limit_term_count(node, count, labels), labels

    def _record_variable(self, node: Node) -> None:
        if node.kind != "call" and "~" in node.tags:
            raise CmcError("a formula has one ~, between the response and the terms")
        if node.is_call("strata") and (not node.operands or _STRATA_OPTIONS & set(node.tags)):
            raise CmcError(
                f"in {node.text}: strata() takes one or more variables and no options; "
                "strata(addNA(g)) gives missing values a stratum"
            )
        self.variables.setdefault(node.text, node)
        self.explicit_labels.add(node.text)

    def expand_node(self, node: Node, is_added: bool) -> Collection[Product]:
        node = node.strip_parentheses()
        if node.kind == "dot":
            return [Product([Factor(label)]) for label in self.dot_labels]
        if node.kind == "number":
            self.intercept = (node.value == 1) == is_added
            return []
        if not is_operation(node):
            return [Product([Factor(node.text)])]
        if node.tags[0] in "+-":
            total: dict[Product, None] = {}
            for sign, operand in _iter_signed_operands(node):
                for product in self.expand_node(operand, is_added == (sign == "+")):
                    if sign == "+":
                        total[product] = None
                    else:
                        total.pop(product, None)
            return total
        left = self.expand_node(node.operands[0], is_added)
        if node.tags[0] == "^":
            crossed = left
            for _ in range(_read_exponent(node) - 1):
                before, crossed = len(crossed), _combine_terms(":", left, crossed)
                if len(crossed) == before:
                    break
            return crossed
        for operator, operand in zip(node.tags, node.operands[1:], strict=True):
            left = _combine_terms(operator, left, self.expand_node(operand, is_added))
        return left


def _limit_term_count(node: Node, count: int, labels: set[str], pairs: int = 0) -> int:
    """Cap `count` at the number of non-empty subsets of `labels`; raise if it is too large."""
    count = min(count, 2 ** min(len(labels), 64) - 1)
    if count > MAX_TERMS or pairs > _MAX_PAIRS:
        text = node.text if len(node.text) <= 60 else f"{node.text[:57]}..."
        raise CmcError(
            f"{text} expands to too many terms (the limit is {MAX_TERMS:,}); "
            "lower the order of the interactions or use fewer variables"
        )
    return count


def _combine_terms(
    operator: str, left: Collection[Product], right: Collection[Product]
) -> Collection[Product]:
    if operator == "%in%":
        operator, right = ":", [Product(factor for term in right for factor in term.factors)]
    if operator == "/" and not left:
        return right
    return _OPERATORS[operator].to_terms(OrderedSet(left), right)
