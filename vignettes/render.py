"""Execute vignettes and write them, with their output, to rendered/ as Markdown.

python vignettes/render.py [getting-started ...]
"""

import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
from nbclient import NotebookClient
from nbconvert import MarkdownExporter

SOURCE_DIRECTORY = Path(__file__).parent
OUTPUT_DIRECTORY = SOURCE_DIRECTORY / "rendered"

# Prefer text/plain tables: some Markdown viewers display the CSS in pandas' HTML as text.
EXPORT_CONFIG = {"NbConvertBase": {"display_data_priority": ["image/png", "text/plain"]}}
# Group 1 is the warning message, without the temporary file name and the source line.
WARNING_PATTERN = re.compile(r"^\S+:\d+: (\w+Warning: .*\n)  .*\n", re.MULTILINE)


def render_vignette(name: str) -> None:
    notebook = jupytext.read(SOURCE_DIRECTORY / f"{name}.md")
    # A vignette writes its report to the working directory.
    with TemporaryDirectory() as working_directory:
        NotebookClient(notebook, coalesce_streams=True).execute(cwd=working_directory)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = cell.source.replace("](../", "](../../")
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                # Strip the whitespace left by a cleared progress bar.
                output.text = WARNING_PATTERN.sub(r"\1", output.text).strip()

    text, resources = MarkdownExporter(EXPORT_CONFIG).from_notebook_node(
        notebook, {"unique_key": name}
    )
    for stale_image in OUTPUT_DIRECTORY.glob(f"{name}_*.png"):
        stale_image.unlink()
    for image_name, content in resources["outputs"].items():
        (OUTPUT_DIRECTORY / image_name).write_bytes(content)
    text = re.sub(r"\n{3,}(?!def )", "\n\n", re.sub(r" +$", "", text, flags=re.MULTILINE))
    header = f"<!-- Written by render.py from ../{name}.md. Edit that file. -->\n\n"
    (OUTPUT_DIRECTORY / f"{name}.md").write_text(header + text.strip() + "\n", encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in SOURCE_DIRECTORY.glob("*.md")):
        render_vignette(name)
