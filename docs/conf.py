"""Build from the repository's root: sphinx-build -W -c docs . _build/html"""

from importlib import metadata

project = "cmcformula"
release = metadata.version(project)

root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "docs/*.md", "vignettes/*.md"]

extensions = ["myst_nb", "sphinx.ext.autodoc", "numpydoc"]
html_theme = "furo"

default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
myst_heading_anchors = 3

nb_execution_mode = "force"
nb_execution_in_temp = True  # some vignettes write a report
nb_execution_raise_on_error = True
nb_execution_timeout = 300  # a cell may have to compile the search
nb_merge_streams = True
