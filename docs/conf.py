"""Builds the manual: sphinx-build -W docs build/manual."""

import re
import shutil
from pathlib import Path

import pyro_invariance

project = "pyro_invariance"
release = pyro_invariance.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
smartquotes_action = "D"  # dashes only: quoted settings are code
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["summaries.css"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # the tests run the tutorials

add_module_names = False
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator, _MetadataRequester, Module, BaseException, tuple",
    "exclude-members": "score, set_score_request, set_fit_request, set_predict_request, "
    "fit_dataset, read, joint, of, intervened_graph",
}
# These keep an entry of several names, such as "coef_, intercept_", as it is written.
napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

# Sphinx reads only what lies under docs/.
DOCS = Path(__file__).parent
shutil.rmtree(DOCS / "tutorials", ignore_errors=True)
shutil.copytree(DOCS.parent / "tutorials", DOCS / "tutorials")


def adapt_page(app, name, source):
    """The pages are written for a git host. Point their links at the tutorials' copies, and add the navigation."""
    source[0] = source[0].replace("](../tutorials/", "](tutorials/")
    if name == "index":
        for section in source[0].split("\n## ")[1:]:
            pages = "\n".join(re.findall(r"^- \[.*?\]\((.*?)\)", section, re.MULTILINE))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", adapt_page)
