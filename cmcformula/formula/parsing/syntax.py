"""Parses R expressions into syntax trees whose nodes store their text as R deparses it.

The grammar yields a flat sequence of operands and operators, which precedence climbing then groups.
Operators of equal precedence share one node, so a sum of thousands of terms is a shallow tree.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

from lark import Lark, Token, Transformer, UnexpectedInput

from cmcformula.errors import CmcError

MAX_DEPTH = 100

_GRAMMAR = r"""
?expression: _operand ((INFIX | SIGN | TILDE) _operand)*
_operand: (SIGN | NOT | TILDE)* _atom
_atom: name | quoted | number | string | call | group
name: NAME
quoted: QUOTED
number: NUMBER
string: STRING
call: NAME "(" _arguments? ")" | BRACE expression "}" | BRACKET _arguments? "]"
group: "(" expression ")"
_arguments: _argument ("," _argument)*
_argument: expression | keyword
keyword: (NAME | QUOTED | STRING) "=" expression

NUMBER.2: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?L?/
NAME: /([^\W\d]|\.)[\w.\u0300-\u036f\u0900-\u0dff]*(::[\w.]+)?/
QUOTED: /`(\\.|[^`\\])*`/s
STRING: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'/s
INFIX.2: /%in%|%%|%\/%|\*\*|\/\/|[<>=!]=|&&?|\|\|?|[*\/^:<>]/
SIGN: /[-+]/
NOT: "!"
TILDE: "~"
BRACE: "{"
BRACKET: "["
%ignore /\s+|#[^\n]*/
"""

_PRECEDENCE = {
    operator: level
    for level, operators in enumerate(
        ["~", "| ||", "& &&", "!", "== != < <= > >=", "+ -", "* /", "%in% %% %/%", ":", "sign", "^"]
    )
    for operator in operators.split()
}
_UNSPACED_OPERATORS = {"/", "^", ":", "%%", "%/%"}
_CONSTANTS = {"TRUE", "FALSE", "NA", "NaN", "Inf", "NULL"}
_R_SPELLING = {
    **{"**": "^", "//": "%/%", "True": "TRUE", "False": "FALSE", "None": "NULL"},
    **{"np.pi": "pi", "np.inf": "Inf", "np.nan": "NaN"},
}
_NUMPY_TO_R = {
    **{"where": "ifelse", "minimum": "pmin", "maximum": "pmax", "isnan": "is.na"},
    **{"ceil": "ceiling", "absolute": "abs", "arcsin": "asin", "arccos": "acos", "arctan": "atan"},
    **{"arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh"},
    # These two functions use the denominator n, whereas R's sd and var use n - 1.
    **{"std": "np.std", "var": "np.var"},
}
_RESERVED = {
    *_CONSTANTS,
    *_R_SPELLING,
    *(".", "if", "else", "repeat", "while", "function", "for", "in", "next", "break"),
}
_SYNTACTIC_NAME = re.compile(r"([^\W\d_]|\.(?!\d))[\w.]*")
_PACKAGE_PREFIX = re.compile(r"^(base|stats|splines|MASS|survival)::")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_HINTS = {
    "": "check for an unclosed parenthesis or a trailing operator",
    "$": "write a column's bare name, without the data frame",
    "[": "indexing is not supported; choose rows with subset=",
    "=": "write == to compare",
    "%": "the operators between percent signs are %in%, %% and %/%",
}

type NodeKind = Literal[
    "name", "dot", "constant", "number", "string", "call", "group", "prefix", "infix"
]


@dataclass(frozen=True, slots=True)
class Node:
    """A syntax tree node. `text` is R's deparsed form, which also serves as the label."""

    kind: NodeKind
    text: str
    value: Any = None  # a name, a literal's value or a function's name
    operands: tuple[Node, ...] = ()
    tags: tuple[str, ...] = ()  # the operators, or a call's argument names ("" where unnamed)
    depth: int = 0

    @property
    def arguments(self) -> list[tuple[str, Node]]:
        """The (name, expression) pairs of a call."""
        return list(zip(self.tags, self.operands, strict=True))

    def is_call(self, function: str) -> bool:
        return self.kind == "call" and self.value == function

    def strip_parentheses(self) -> Node:
        return self.operands[0].strip_parentheses() if self.kind == "group" else self

    def iter_names(self) -> Iterator[str]:
        return (node.value for node in self.walk_tree() if node.kind == "name")

    def walk_tree(self) -> Iterator[Node]:
        """Yield this node and its descendants in pre-order."""
        yield self
        for operand in self.operands:
            yield from operand.walk_tree()

    def substitute_dot(self, replacement: Node) -> Node:
        """Return the expression with each "." replaced by `replacement`."""
        if self.kind == "dot":
            return replacement
        if not self.operands:
            return self
        if self.kind in ("prefix", "infix") and replacement.kind in ("prefix", "infix"):
            replacement = make_branch_node("group", [replacement])
        operands = [operand.substitute_dot(replacement) for operand in self.operands]
        return make_branch_node(self.kind, operands, self.tags, self.value)


def make_name_node(name: str) -> Node:
    is_syntactic = _SYNTACTIC_NAME.fullmatch(name) and name not in _RESERVED
    return Node("name", name if is_syntactic else _quote_text(name, "`"), name)


def make_branch_node(
    kind: NodeKind, operands: Sequence[Node], tags: Sequence[str] = (), value: Any = None
) -> Node:
    """Build a node from `operands`, with the text that R deparses it to."""
    depth = 1 + max((operand.depth for operand in operands), default=0)
    _check_depth(depth)
    texts = [operand.text for operand in operands]
    if kind == "call":
        arguments = (
            f"{make_name_node(tag).text} = {text}" if tag else text
            for tag, text in zip(tags, texts, strict=True)
        )
        text = f"{value}({', '.join(arguments)})"
    elif kind == "group":
        text = f"({texts[0]})"
    elif kind == "prefix":
        text = tags[0] + texts[0]
    else:
        text = texts[0] + "".join(
            (tag if tag in _UNSPACED_OPERATORS else f" {tag} ") + text
            for tag, text in zip(tags, texts[1:], strict=True)
        )
    return Node(kind, text, value, tuple(operands), tuple(tags), depth)


def format_r_number(number: float) -> str:
    """Format `number` as R does: 15 significant digits, in fixed notation unless that is longer."""
    if abs(number) == float("inf"):
        return "Inf" if number > 0 else "-Inf"
    mantissa, exponent = f"{number:.14e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    decimals = max(len(mantissa.partition(".")[2]) - int(exponent), 0)
    return min(f"{number:.{decimals}f}", f"{mantissa}e{exponent}", key=len)


def deparse_node(node: Node) -> str:
    """Return text that parses back to `node` exactly; `node.text` rounds numbers to 15 digits."""
    if node.kind == "number":
        is_exact = float(node.text) == node.value < 1e308
        return node.text if is_exact else repr(node.value).replace("inf", "1e999")
    if not node.operands:
        return node.text
    operands = [replace(operand, text=deparse_node(operand)) for operand in node.operands]
    return make_branch_node(node.kind, operands, node.tags, node.value).text


@lru_cache(maxsize=256)
def parse_expression(text: str) -> Node:
    try:
        tree: Any = _get_parser().parse(text)
    except UnexpectedInput as error:
        is_truncated = getattr(getattr(error, "token", None), "type", "") == "$END"
        position = len(text) if is_truncated else error.pos_in_stream or 0
        raise _build_syntax_error(text, position) from None
    return tree


def parse_formula(text: str) -> tuple[Node | None, Node]:
    """Parse `text` into (left, right); left is None for a one-sided formula."""
    if not isinstance(text, str):
        raise CmcError(f"formula must be a string such as 'y ~ x + z', not {type(text).__name__}")
    tree = parse_expression(text)
    if tree.tags == ("~",) and tree.kind != "call":
        return tree.operands[0] if tree.kind == "infix" else None, tree.operands[-1]
    return None, tree


def _build_syntax_error(text: str, position: int) -> CmcError:
    character = text[position : position + 1]
    hint = _HINTS.get(character, "join terms with +, and put unusual column names in `backticks`")
    problem = f"unexpected {repr(character) if character else 'end of input'}; {hint}"
    if character in ('"', "'", "`"):
        problem = f"the quote {character} is not closed, or has no operator before it"
    start = max(position - 60, 0)
    excerpt = re.sub(r"\s", " ", text[start : position + 30])
    return CmcError(
        f"cannot read the formula: {problem}\n  {excerpt}\n  {'^':>{position - start + 1}}"
    )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise CmcError(
            f"the formula is nested more than {MAX_DEPTH} deep; compute the inner part as a column"
        )


def _quote_text(text: str, quote: str) -> str:
    text = text.replace("\\", "\\\\").replace(quote, "\\" + quote)
    for letter, character in _ESCAPES.items():
        text = text.replace(character, "\\" + letter)
    return quote + text + quote


def _unquote_token(token: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1], flags=re.S)


def _group_by_precedence(stack: list[Any], min_precedence: int, depth: int) -> Node:
    """Pop one expression whose operators have at least `min_precedence` from `stack`."""
    _check_depth(depth)
    left = stack.pop()
    if isinstance(left, str):
        level = _PRECEDENCE["sign" if left in "+-" else left]
        operand = _group_by_precedence(stack, level + 1, depth + 1)
        left = make_branch_node("prefix", [operand], [left])
    while stack and (level := _PRECEDENCE[stack[-1]]) >= min_precedence:
        operands, operators = [left], []
        while stack and _PRECEDENCE[stack[-1]] == level:
            operators.append(stack.pop())
            next_level = level if operators[-1] == "^" else level + 1
            operands.append(_group_by_precedence(stack, next_level, depth + 1))
        left = make_branch_node("infix", operands, operators)
        if level == _PRECEDENCE["=="] and len(operators) > 1:
            raise CmcError(f"comparisons cannot be chained, as in {left.text}; join them with &")
    return left


class _NodeTransformer(Transformer):
    def expression(self, items: list[Any]) -> Node:
        stack = [_R_SPELLING.get(i, str(i)) if isinstance(i, Token) else i for i in reversed(items)]
        return _group_by_precedence(stack, 0, 0)

    def name(self, items: list[Token]) -> Node:
        name = _R_SPELLING.get(items[0], str(items[0]))
        if name == ".":
            return Node("dot", name)
        return Node("constant", name, name) if name in _CONSTANTS else make_name_node(name)

    def quoted(self, items: list[Token]) -> Node:
        return make_name_node(_unquote_token(items[0]))

    def number(self, items: list[Token]) -> Node:
        number = float(items[0].rstrip("L"))
        return Node("number", format_r_number(number), number)

    def string(self, items: list[Token]) -> Node:
        value = _unquote_token(items[0])
        return Node("string", _quote_text(value, '"'), value)

    def keyword(self, items: list[Any]) -> tuple[str, Node]:
        return str(items[0]) if items[0].type == "NAME" else _unquote_token(items[0]), items[1]

    def call(self, items: list[Any]) -> Node:
        function = {"{": "I", "[": "c"}.get(items[0]) or _PACKAGE_PREFIX.sub("", items[0])
        tags = [item[0] if isinstance(item, tuple) else "" for item in items[1:]]
        operands = [item[1] if isinstance(item, tuple) else item for item in items[1:]]
        module, _, rest = function.partition(".")
        if module in ("np", "numpy", "math") and rest.isidentifier():
            function = _NUMPY_TO_R.get(rest, rest)
        if function == "Q" and tags == [""] and operands[0].kind == "string":
            return make_name_node(operands[0].value)
        if function == "C" and tags == [""]:
            function = "factor"
        return make_branch_node("call", operands, tags, function)

    def group(self, items: list[Node]) -> Node:
        return make_branch_node("group", items)


@cache
def _get_parser() -> Lark:
    return Lark(
        _GRAMMAR, start="expression", parser="lalr", lexer="basic", transformer=_NodeTransformer()
    )
