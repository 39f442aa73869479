"""Imports point one way, and heavy libraries are imported only when they are needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import skmkl

ROOT = Path(skmkl.__file__).parent
LAYERS = [
    ["_utils", "_persistence"],
    ["_data"],
    ["kernels"],
    ["_gram"],
    ["_solvers"],
    ["_model"],
    ["bounds"],
    ["_fit", "metrics"],
    ["_validation"],
    ["_guarantees"],
    ["_selection"],
    ["_unwrap"],
    ["_estimators", "_certified"],
    ["_scorer", "inspection"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
MODULES = [
    path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"
]


def imports(path):
    package = ".".join(["skmkl", *path.parent.parts])
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=str)
def test_imports_point_down_and_are_public(path):
    own = path.with_suffix("").parts[0]
    for top, *rest in (name.split(".") for name in imports(path)):
        if top == "skmkl":
            assert rest[0] == own or HEIGHTS[rest[0]] < HEIGHTS[own]
        else:
            assert not any(part.startswith("_") for part in rest)
            assert top != "cvxopt" or path.name == "lanckriet.py"
            assert top != "matplotlib" or own == "inspection"


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"numba", "cvxopt", "matplotlib", "dask", "sklearn.linear_model", "sklearn.neighbors"}
    heavy |= {"sklearn.metrics", "sklearn.model_selection", "skmkl.inspection", "skmkl._certified"}
    code = f"import sys, skmkl; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_deferred_names_are_listed_and_found():
    assert set(skmkl.__all__) <= set(dir(skmkl))
    assert skmkl.__getattr__("inspection") is sys.modules["skmkl.inspection"]
    assert skmkl.BoundScorer is sys.modules["skmkl._scorer"].BoundScorer
    with pytest.raises(AttributeError, match="'skmkl' has no attribute 'Scorer'"):
        _ = skmkl.Scorer


@pytest.mark.parametrize("path", MODULES, ids=str)
def test_the_kind_of_a_gram_and_an_inner_solvers_state_stay_private(path):
    tree = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    if path.parts[0] != "_gram":
        assert "source" not in attributes
        assert "solver_family" not in attributes or path == Path("_solvers/newton.py")
    if "state" in attributes:
        assert path.parts[0] == "_solvers" and path.stem in ("dual", "smooth", "primal", "problem")
