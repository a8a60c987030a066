"""Normalizes a term to a monomial: x:I(x * z) is x^2 z.

Affine transforms are ignored, so (x - 5)^2 / 100 and scale(x)^2 are both x^2. An expression that
is not a monomial, such as log(x) or x + z, is treated as a separate variable.
"""

from collections import Counter
from collections.abc import Iterable

from cmcformula.formula.evaluation.summaries import STATISTICS
from cmcformula.formula.parsing.syntax import Node
from cmcformula.formula.parsing.terms import is_simple_polynomial

type Powers = Counter[str]

_AFFINE_FUNCTIONS = ("I", "scale", "center")


def count_powers(nodes: Iterable[Node]) -> Powers:
    """Return each variable's exponent in the product of `nodes`; poly() counts as its degree."""
    total: Powers = Counter()
    for node in nodes:
        total.update(_count_node_powers(node) or [node.text])
    return total


def _count_node_powers(node: Node) -> Powers:
    node = node.strip_parentheses()
    if _is_constant(node):
        return Counter()
    if node.kind == "call" and node.operands and node.tags[0] in ("", "x"):
        return _count_call_powers(node)
    if node.kind == "prefix" and node.tags[0] in "+-":
        return _count_node_powers(node.operands[0])
    if node.kind == "infix":
        varying = [operand for operand in node.operands if not _is_constant(operand)]
        if node.tags[0] in "+-" and len(varying) == 1:
            return _count_node_powers(varying[0])
        operations = zip(node.tags, node.operands[1:], strict=True)
        if all(tag == "*" or (tag == "/" and _is_constant(operand)) for tag, operand in operations):
            return count_powers(varying)
        if node.tags == ("^",):
            return _apply_exponent(node, node.operands[1])
    return Counter([node.text])


def _count_call_powers(call: Node) -> Powers:
    if call.value in _AFFINE_FUNCTIONS:
        return _count_node_powers(call.operands[0])
    if call.value == "square":
        return count_powers([call.operands[0]] * 2)
    if call.value == "power" and len(call.operands) == 2:
        return _apply_exponent(call, call.operands[1])
    if is_simple_polynomial(call):
        arguments = zip(call.tags[1:], call.operands[1:], strict=True)
        degree = next((node for tag, node in arguments if "degree".startswith(tag)), None)
        return _apply_exponent(call, degree) if degree else _count_node_powers(call.operands[0])
    return Counter([call.text])


def _apply_exponent(node: Node, exponent: Node) -> Powers:
    """Return the powers of the first operand of `node` raised to `exponent`."""
    exponent = exponent.strip_parentheses()
    if exponent.kind != "number" or exponent.value < 1 or not exponent.value.is_integer():
        return Counter([node.text])
    base = _count_node_powers(node.operands[0])
    return Counter({name: power * int(exponent.value) for name, power in base.items()})


def _is_constant(node: Node) -> bool:
    if node.kind == "call" and node.value in (*STATISTICS, "quantile", "np.std", "np.var"):
        return True
    return node.kind != "name" and all(map(_is_constant, node.operands))
