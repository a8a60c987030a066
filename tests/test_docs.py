"""The examples of the README, the manual and the docstrings run, and the documented names exist."""

import doctest
import functools
import importlib
import pkgutil
import re
import shlex
import subprocess
import sys

import pytest
from dask import distributed
from support.paths import PROJECT_DIRECTORY

import cmcformula

README = (PROJECT_DIRECTORY / "README.md").read_text(encoding="utf-8")


def find_code_blocks(language, text=README):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def run_in_subprocess(code, directory):
    """Run `code` in a new process with an empty kernel cache, and return its standard output."""
    assert_no_numba = "\nimport sys; assert 'numba' not in sys.modules"
    set_empty_cache = f"import os; os.environ['NUMBA_CACHE_DIR'] = {str(directory)!r}\n"
    install_clock = f"import sys; sys.path.append({str(PROJECT_DIRECTORY / 'tests')!r})\n"
    install_clock += "from support import virtual_clock; virtual_clock.install_virtual_clock()\n"
    script = set_empty_cache + install_clock + code + assert_no_numba
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    return subprocess.run(
        command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_readme_command_proves_selection_without_compiling(tmp_path):
    output = run_in_subprocess(shlex.split(find_code_blocks("sh")[0])[-1], tmp_path)
    assert "Every size is proven" in output
    assert "selfLR + ClinLR" in output


def test_readme_example_prints_documented_output_without_compiling(tmp_path):
    assert run_in_subprocess(find_code_blocks("python")[0], tmp_path) == find_code_blocks("text")[0]


def test_readme_examples_write_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks("python")), {})
    assert "selfLR" in (tmp_path / "vote.html").read_text(encoding="utf-8")


def find_files(pattern, text):
    """Return a parameter for each file that matches the glob `pattern` and contains `text`."""
    return [
        pytest.param(path, id=path.relative_to(PROJECT_DIRECTORY).as_posix())
        for path in sorted(PROJECT_DIRECTORY.glob(pattern))
        if text in path.read_text(encoding="utf-8")
    ]


@pytest.mark.parametrize("page", find_files("docs/*.md", "```python"))
def test_page_examples_run(page, tmp_path, monkeypatch):
    """Run the Python blocks of `page`, reducing only the replication counts and Dask cluster."""
    text = page.read_text(encoding="utf-8")
    examples = find_code_blocks("python", text)
    assert len(examples) == text.count("```python"), "an example is indented or not closed"
    code = re.sub(r"(bootstrap\(|for seed in range\()\d{3,}", r"\g<1>2", "\n".join(examples))
    simulate = cmcformula.simulate
    monkeypatch.setattr(
        cmcformula, "simulate", lambda *args, **options: simulate(*args, **options | {"runs": 2})
    )
    cluster_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    client = functools.partial(distributed.Client, processes=False, **cluster_options)
    monkeypatch.setattr(distributed, "Client", client)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("path", find_files("cmcformula/**/*.py", ">>> "))
def test_docstring_examples_print_their_output(path):
    module_name = ".".join(path.relative_to(PROJECT_DIRECTORY).with_suffix("").parts)
    results = doctest.testmod(importlib.import_module(module_name), verbose=False)
    assert results.failed == 0
    assert results.attempted == path.read_text(encoding="utf-8").count(">>> ")


def test_api_reference_names_are_importable():
    text = (PROJECT_DIRECTORY / "docs" / "api.md").read_text(encoding="utf-8")
    directives = re.findall(r"^\.\. (currentmodule|auto\w+):: ([\w.]+).*((?:\n +:.*)*)", text, re.M)
    assert len(directives) == len(re.findall(r"\.\. (currentmodule|auto\w+)::", text)) > 1
    for directive, name, options in directives:
        if directive == "currentmodule":
            module_name = name
            continue
        documented = pkgutil.resolve_name(name if "." in name else f"{module_name}:{name}")
        if "." not in name and module_name == "cmcformula":
            assert name in cmcformula.__all__
        fields = getattr(documented, "__dataclass_fields__", ())
        for member in re.findall(r"\w+", " ".join(re.findall(r":members:(.*)", options))):
            assert hasattr(documented, member) or member in fields, f"{name}.{member}"


def test_link_targets_exist():
    pages = [
        PROJECT_DIRECTORY / "README.md",
        *PROJECT_DIRECTORY.glob("docs/*.md"),
        *PROJECT_DIRECTORY.glob("vignettes/rendered/*.md"),
    ]
    targets = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []


@pytest.mark.parametrize(
    "source", sorted(PROJECT_DIRECTORY.glob("vignettes/*.md")), ids=lambda path: path.stem
)
def test_rendered_vignette_matches_source(source):
    rendered = (source.parent / "rendered" / source.name).read_text(encoding="utf-8")
    _, _, body = source.read_text(encoding="utf-8").split("---\n", 2)
    expected = body.replace("{code-cell} ipython3", "python").replace("](../", "](../../")
    assert set(expected.splitlines()) <= set(rendered.splitlines()), "run vignettes/render.py"
