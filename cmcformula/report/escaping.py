"""Escaping of users' column and level names for HTML, Markdown, LaTeX and plots."""

import html
import re

_MARKDOWN_INLINE = re.compile(r"[\\`*_\[\]<>|$~^&@{}#]")
_MARKDOWN_LIST_START = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+:%](?:[ :-]|$)))")

# Control characters, and invisible bidirectional and byte order marks.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ufeff]")

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma "
    "sigma tau upsilon phi chi psi omega"
)
_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After \\ in a table, an unbraced * or [ would be parsed as its argument.
        **{character: "{" + character + "}" for character in "*[]"},
        **{
            chr(0x3B1 + index): r"\ensuremath{" + ("o" if name == "-" else "\\" + name) + "}"
            for index, name in enumerate(_GREEK.split())
        },
        "\\": r"\textbackslash{}",
        "~": r"\ensuremath{\sim}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        "\N{GREEK CAPITAL LETTER DELTA}": r"\ensuremath{\Delta}",
        "\N{LESS-THAN OR EQUAL TO}": r"\ensuremath{\leq}",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ensuremath{\geq}",
        "\N{MINUS SIGN}": r"\ensuremath{-}",
    }
)


def escape_unprintable(text: str) -> str:
    r"""Replace line breaks and tabs with spaces, and other unprintables with codes (``\x1b``)."""

    def replace_match(match: re.Match[str]) -> str:
        return " " if match[0] in "\t\n\v\f\r\x85\u2028\u2029" else ascii(match[0])[1:-1]

    return _UNPRINTABLE.sub(replace_match, text)


def escape_html(text: str) -> str:
    """Escape `text` for HTML, preserving newlines."""
    return html.escape(_escape_lines(text))


def _escape_lines(text: str) -> str:
    return "\n".join(map(escape_unprintable, text.split("\n")))


def escape_markdown(text: str) -> str:
    """Collapse `text` to one line, and escape the markup characters of any Markdown dialect."""
    escaped = _MARKDOWN_INLINE.sub(r"\\\g<0>", " ".join(escape_unprintable(text).split()))
    return _MARKDOWN_LIST_START.sub(r"\1\\", escaped)


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, using no packages."""
    return re.sub("-(?=-)", "-{}", escape_unprintable(text).translate(_LATEX))


def escape_mathtext(text: str) -> str:
    """Escape `text` for a matplotlib label, where dollar signs delimit mathtext."""
    return _escape_lines(text).replace("$", r"\$")
