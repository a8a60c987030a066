"""Parses lme4's random terms, and expands a/b and || into simple terms."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cmcformula.errors import CmcError
from cmcformula.formula.parsing.syntax import Node, make_branch_node, parse_expression
from cmcformula.formula.parsing.terms import (
    TermExpansion,
    expand_terms,
    format_rhs,
    is_operation,
    is_random_term,
)


class RandomTermSpec(NamedTuple):
    """A random term: the effects `left` vary over the level combinations of `factors`."""

    label: str
    left: TermExpansion
    group: str
    factors: tuple[Node, ...]


def expand_random_terms(nodes: Iterable[Node]) -> list[RandomTermSpec]:
    specs = (
        RandomTermSpec(
            f"{left.text} | {group.text}",
            expand_terms(left),
            group.text,
            tuple(_iter_group_factors(group, node)),
        )
        for node in nodes
        for left in _expand_left_side(node)
        for group in _expand_nesting(node.operands[-1])
    )
    return list({spec.label: spec for spec in specs}.values())


def _expand_left_side(term: Node) -> list[Node]:
    left = term.operands[0]
    has_dot = any(node.kind == "dot" for node in term.walk_tree())
    lhs = None if has_dot or len(term.operands) > 2 else expand_terms(left)
    if not lhs or lhs.offsets or lhs.grouping_terms or not (lhs.terms or lhs.intercept):
        raise CmcError(
            f"({term.text}) is not a random term; it takes an intercept or named slopes, one |, "
            "and a grouping factor, as in (1 | g) or (x | g)"
        )
    if term.tags == ("|",):
        return [left]
    slopes = (f"0 + {format_rhs([slope], (), True)}" for slope in lhs.terms)
    return [parse_expression(text) for text in (*["1"] * lhs.intercept, *slopes)]


def _expand_nesting(group: Node) -> list[Node]:
    """Expand the nested grouping a/b to [b:a, a]."""
    if (inner := group.strip_parentheses()).kind != "infix" or set(inner.tags) != {"/"}:
        return [inner]
    levels = [inner.operands[0]]
    for nested in inner.operands[1:]:
        pair = [
            make_branch_node("group", [n]) if n.kind == "infix" else n for n in (nested, levels[0])
        ]
        levels.insert(0, make_branch_node("infix", pair, [":"]))
    return levels


def _iter_group_factors(group: Node, term: Node) -> Iterator[Node]:
    node = group.strip_parentheses()
    if node.kind == "infix" and node.tags[0] == ":":
        for operand in node.operands:
            yield from _iter_group_factors(operand, term)
    elif is_operation(node) or is_random_term(node) or not any(node.iter_names()):
        raise CmcError(
            f"in ({term.text}), the groups must be a variable, a:b or a/b; for crossed factors "
            "write (1 | a) + (1 | b), and for a logical 'or' write I(a | b)"
        )
    else:
        yield node
