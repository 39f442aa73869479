"""Sphinx settings. The build needs no network."""

import doctest
import re

import skmkl

project = "skmkl"
author = copyright = "The skmkl developers"
version = release = skmkl.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.doctest",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
default_role = "literal"
smartquotes = False  # quoted options are Python strings

html_theme = "furo"
html_title = f"skmkl {release}"
html_static_path = ["_static"]

autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator"}
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

doctest_default_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# Docstring examples use their own module's names, as they do under pytest.
doctest_global_setup = """
import matplotlib
matplotlib.use("Agg")
from skmkl.bounds import *
from skmkl.metrics import *
"""

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "ignore_pattern": r"quickstart\.py",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "remove_config_comments": True,
    "write_computation_times": False,
}


def skip_member(app, what, name, obj, skip, options):
    """Leave out scikit-learn's methods for metadata routing."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing", name) else None


def tidy_docstring(app, what, name, obj, options, lines):
    """Keep the docstrings plain for help(), and escape here what Sphinx would misread."""
    inherited = str(getattr(obj, "__module__", "")).startswith("sklearn.")
    for k, line in enumerate(lines):
        if inherited:  # its links point into scikit-learn's own manual
            line = re.sub(r":(?:ref|term):`([^`<]+?)(?: <[^`]+>)?`", r"\1", line)
        line = line.replace("(n_features_in_,)", r"(n_features_in\_,)")  # not a link
        lines[k] = line.replace("x . z", "x · z")  # not the end of the summary


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", tidy_docstring)
