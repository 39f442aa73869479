"""Write the current format's pickles, and the lists of stored fields and of public names.

Run it when the format version rises, or a class or a public name is added. Pickles that exist are
never rewritten: they stand for the models that users have saved.
"""

import inspect
import json
import pickle
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import skmkl
from skmkl._persistence import CLASSES, DEFERRED_MODULES, FORMAT_VERSION
from skmkl._utils.limits import Limits
from skmkl.kernels import Chi2, Lookup, PerFeature, Spectrum, WeightedDegree

HERE = Path(__file__).parent


def cases():
    """A model, and its rows, for each estimator and each kind of object that a model holds."""
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(24, 3)), np.arange(24) % 3
    X[:, 0] += y
    holes = np.where((np.arange(24) % 5 == 0)[:, None] & [False, False, True], np.nan, X)
    ids, words = np.c_[X, np.arange(24)], ["".join(rng.choice(list("ACGT"), 9)) for _ in y]
    levels = np.c_[holes.astype(object), np.array(["low", "mid", "high"], dtype=object)[y]]
    features = [0, 1, 2]
    mixed = [
        ("chi2", Chi2(), features),
        ("each", PerFeature("laplacian"), features),
        ("poly", "poly", features),
        ("known", Lookup(X @ X.T), [3]),
    ]
    views = [("a", "auto", [0, 1]), ("b", "rbf", [2])]
    notes = np.c_[X.astype(object), [f"{'abc'[k]} note {i}" for i, k in enumerate(y)]]
    text = [("numbers", "table", features), ("note", "text", 3)]
    # The target is a function of the first two columns together, and of neither alone.
    crossed = np.c_[np.arange(24) // 3 % 3, (np.arange(24) // 3 + y) % 3, holes[:, 2]]
    adaptive = skmkl.CertifiedRegressor(skmkl.AutoKernelRegressor(), coverage=0.3, adaptive=True)
    return y, {
        "svc": (skmkl.MultiKernelSVC(), X),
        "svc_kernels": (skmkl.MultiKernelSVC(mixed, p=2, multi_class="ovr"), ids),
        "svc_missing": (skmkl.MultiKernelSVC(views, p=2, missing="ignore_view"), holes),
        "svc_sequences": (skmkl.MultiKernelSVC([Spectrum(2), WeightedDegree()], p=2), words),
        "svc_precomputed": (skmkl.MultiKernelSVC("precomputed"), X[:, None] * X),
        "svc_low_rank": (skmkl.MultiKernelSVC(["rbf", "linear"], p=2, approximation_rank=6), X),
        "svc_cv": (skmkl.MultiKernelSVCCV(Cs=[1], cv=2), X),
        "gaussian_width": (skmkl.GaussianWidthSVC(C=1, family="per_feature"), X),
        "svr": (skmkl.MultiKernelSVR(), X),
        "one_class": (skmkl.MultiKernelOneClassSVM(), X),
        "svc_predict_view": (skmkl.MultiKernelSVC(views, p=2, missing="predict_view"), holes),
        "auto_classifier": (skmkl.AutoKernelClassifier({"a": [0, 1], "b": [2]}), holes),
        "auto_levels": (skmkl.AutoKernelClassifier(), levels),
        "auto_regressor": (skmkl.AutoKernelRegressor(approximation_rank=6), holes),
        "certified_classifier": (skmkl.CertifiedClassifier(skmkl.MultiKernelSVC()), X),
        "certified_regressor": (skmkl.CertifiedRegressor(skmkl.MultiKernelSVR(), coverage=0.3), X),
        "auto_poisson": (skmkl.AutoKernelRegressor(loss="poisson"), X),
        "auto_survival": (skmkl.AutoKernelSurvival(), X),
        "certified_adaptive": (adaptive, X),
        "certified_sets": (skmkl.CertifiedClassifier(skmkl.AutoKernelClassifier()), X),
        "svc_text": (skmkl.MultiKernelSVC(text, p=2), notes),
        "auto_cells": (skmkl.AutoKernelRegressor(), holes),
        "auto_sampled_cells": (skmkl.AutoKernelRegressor({"a": [0, 1], "b": [2]}), crossed),
    }


def fit(name, model, X, y):
    if name == "auto_survival":
        y = np.rec.fromarrays([y > 0, 3.0 - y], names=["event", "time"])
    if name.endswith("cells"):  # as if the table were large
        with Limits(max_exact_rows=10, max_rows_in_cells=30).in_force():
            return model.fit(X, y)
    return model.fit(X, y)


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [repr(p.default)])
        for p in parameters
    ]


def public_api():
    """Each public callable's parameters, and each estimator's fitted attributes."""
    api = {}
    for module in skmkl, skmkl.bounds, skmkl.inspection, skmkl.kernels, skmkl.metrics:
        for name in module.__all__:
            if callable(item := getattr(module, name)) and name != "BoundReport":
                api[f"{module.__name__}.{name}"] = _signature(item)
            for method, member in (
                inspect.getmembers(item, callable) if inspect.isclass(item) else ()
            ):
                ours = (getattr(member, "__module__", None) or "").startswith("skmkl")
                if ours and not method.startswith("_"):
                    api[f"{module.__name__}.{name}.{method}"] = _signature(member)
    return api


def fitted_attributes(model):
    return [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]


def declared_fields(cls):
    """Return the parameters, the annotated attributes, and those that the docstring lists."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("skmkl")]
    annotated = {name for base in ours for name in inspect.get_annotations(base)}
    headings = re.findall(r"^ *([\w, ]+_) : ", cls.__doc__ or "", flags=re.MULTILINE)
    listed = {name for heading in headings for name in heading.split(", ")}
    return set(inspect.signature(cls.__init__).parameters) | annotated | listed


def stored_fields():
    """Return the fields that each tag's class declares."""
    for module in DEFERRED_MODULES:
        import_module(module)
    return {tag: sorted(declared_fields(cls)) for tag, cls in sorted(CLASSES.items())}


def _write_lines(path, items):
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in items.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    folder, (y, models) = HERE / f"v{FORMAT_VERSION}", cases()
    folder.mkdir(exist_ok=True)
    for name, (model, X) in models.items():
        if not (path := folder / f"{name}.pkl").exists():
            fit(name, model, X, y)
            rows = X if isinstance(X, list) else X.tolist()
            expected = {
                "rows": rows[:8],
                "decisions": getattr(model, "decision_function", model.predict)(X[:8]).tolist(),
                "attributes": fitted_attributes(model),
                "bound": float(model.bounds_.at(0.01).pac_bayes)
                if isinstance(getattr(model, "bounds_", None), skmkl.bounds.BoundReport)
                else None,
            }
            path.write_bytes(pickle.dumps(model, protocol=4))
            path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
    subprocess.run([sys.executable, HERE / "parts.py"], check=True)
    _write_lines(HERE / "fields.json", stored_fields())
    _write_lines(HERE.parent / "public_api.json", public_api())


if __name__ == "__main__":
    main()
