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


def unlink_inherited(app, what, name, obj, options, lines):
    """An inherited docstring, such as that of `score`, links into scikit-learn's own manual."""
    if str(getattr(obj, "__module__", "")).startswith("sklearn."):
        lines[:] = [re.sub(r":(?:ref|term):`([^`<]+?)(?: <[^`]+>)?`", r"\1", x) for x in lines]


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", unlink_inherited)
