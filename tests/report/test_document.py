"""Every output format renders the same text, including special characters."""

import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from cmcformula.report.document import Paragraph, Preformatted, Summary, Table

SPECIAL_STRINGS = [
    "<script>alert(1)</script>",
    "a|b",
    "50%_of_$x$",
    "*b* **c** `d` ~~e~~",
    "[link](x) &amp; #1",
    "[0,5)",
    "back\\slash^2{}",
    "- dash",
    "1. first",
    "# title",
    "007",
    "1e5",
    "caf\N{LATIN SMALL LETTER E WITH ACUTE}",
    "\N{GREEK SMALL LETTER BETA} \N{GREATER-THAN OR EQUAL TO} 2",
]


class TextCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.by_tag, self.tag = {}, None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tag = tag

    def handle_data(self, data):
        if data.strip():
            self.by_tag.setdefault(self.tag, []).append(data.strip())


@pytest.fixture
def special_summary():
    table = Table(
        SPECIAL_STRINGS[:2], [[name, name] for name in SPECIAL_STRINGS], "lw", title="t<1>"
    )
    return Summary([table, *map(Paragraph, SPECIAL_STRINGS), Preformatted("``` <b>\n  x_1 $")])


@pytest.mark.parametrize("markup", ["html", "markdown"])
def test_markup_characters_are_escaped(special_summary, markup):
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    html = (
        special_summary.to_html()
        if markup == "html"
        else markdown.render(special_summary.to_markdown())
    )
    texts = TextCollector(html).by_tag
    assert texts.pop("th") == SPECIAL_STRINGS[:2]
    assert texts.pop("td") == [name for name in SPECIAL_STRINGS for _ in range(2)]
    assert texts.pop("p") == SPECIAL_STRINGS
    assert sorted(texts.values()) == [["``` <b>\n  x_1 $"], ["t<1>"]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_without_packages_or_overfull_boxes(special_summary, tmp_path):
    model = " + ".join(f"x_{i}" for i in range(60))
    long_table = Table(["Size", "Model"], [[str(i), model[: 8 * i]] for i in range(61)], "rw")
    body = Summary(
        [*special_summary.blocks, long_table, Preformatted(model, title="Call")]
    ).to_latex()
    source = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "s.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "s.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout


def test_text_preserves_cells_and_wraps_at_line_width():
    model = " + ".join(f"variable{i}" for i in range(60))
    lines = str(Summary([Table(["n", "Model", ""], [["0.500", model, "<"]], "rwl")])).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[1].startswith("0.500  variable0")
    assert lines[1].endswith("<")
    assert " ".join(line[7:].removesuffix("<").strip() for line in lines[1:]) == model


def test_a_table_without_rows_renders_its_header():
    summary = Summary([Table(["Term", "Share"], [], "lr")])
    for text in (str(summary), summary.to_markdown(), summary.to_latex(), summary.to_html()):
        assert "Share" in text


def test_control_characters_are_escaped_in_every_format():
    name = "a\tb\x1bc" + "".join(map(chr, [*range(32), *range(127, 160), 0x202E, 0xFEFF]))
    table = Table([name], [[name]], "l", title=name, note=name)
    summary = Summary([table, Paragraph(name), Preformatted(name, name)])
    for text in (str(summary), summary.to_markdown(), summary.to_latex(), summary.to_html()):
        assert text.replace("\n", "").isprintable()
    assert r"a b\textbackslash{}x1bc" in summary.to_latex()
