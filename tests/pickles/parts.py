"""Write the pickles that the estimators of `make.py` lack: rare kernels, raw tables and reports.

Together the two scripts cover every stored tag. Each pickle is saved with its rows and with what
the writing release made of them. Pickles that exist are never rewritten.
"""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.preprocessing import StandardScaler

import skmkl
from skmkl import inspection
from skmkl._persistence import FORMAT_VERSION
from skmkl._utils.limits import Limits
from skmkl.kernels import RBF, Kernel, Transformed

HERE = Path(__file__).parent
_METHODS = "decision_function", "predict", "predict_proba", "predict_quantiles"
_FIGURES = "chaos_complexity_", "generalization_bound_", "kernel_weights_", "intercept_"


def _models(rng):
    """Fitted models, each with some rows to predict."""
    n = 80
    X, k = rng.normal(size=(n, 3)), np.arange(n) % 2
    X[:, 0] += 2 * k
    target = X[:, 0] + 0.1 * rng.normal(size=n)
    words = np.array(["Die Straße ist sehr gut", "the STRASSE was rather poor"])[k]
    long_texts = [" ".join(map(str, rng.integers(10**5, size=60))) for _ in range(n)]
    notes = {
        "note": [f"{own} {i}" for i, own in enumerate(words)],
        "essay": [f"{own} " * 20 + text for own, text in zip(words, long_texts, strict=True)],
    }
    raw = {
        "size": X[:, 0].tolist(),
        "twin": (1.19 * X[:, 0]).round(2).tolist(),
        "day": [f"2024-0{1 + i % 2}-1{i % 7}" for i in range(n)],
        "dose": ["?" if i == 3 else str(i % 4) for i in range(n)],
        "sex": np.array(["male", "female", "Male"])[np.arange(n) % 3].tolist(),
        "mail": [f"user{i // 2 if i < 6 else i}@example.org" for i in range(n)],
    }
    rare = (rng.random((n, 300)) < 0.02) * (1.0 + k[:, None])
    kernels = [RBF(0.1), RBF(1.0), Transformed(StandardScaler()), Matern(), laplacian_kernel]
    booleans = skmkl.AutoKernelClassifier(class_weight={False: 2, True: 1})
    tied = np.rec.fromarrays([np.arange(n) % 4 > 0, np.ceil(np.exp(-X[:, 0]))], names="event,time")
    cases = {
        "foreign_kernels": (skmkl.MultiKernelSVC(kernels, p=2), X, k),
        "many_classes": (skmkl.MultiKernelSVC(n_draws=8), X, np.arange(n) % 12),
        "boolean_labels": (booleans, X, k > 0),
        "sparse_table": (skmkl.AutoKernelClassifier(), sparse.csr_array(rare), k),
        "text_table": (skmkl.AutoKernelClassifier(), notes, k),
        "raw_table": (skmkl.AutoKernelRegressor(), raw, target + k),
        "raw_table_svc": (skmkl.MultiKernelSVC(), {c: raw[c] for c in ("size", "sex", "mail")}, k),
        "mostly_zero": (skmkl.AutoKernelRegressor(), X, np.maximum(target - 2, 0)),
        "tied_times": (skmkl.AutoKernelSurvival(), X, tied),
    }
    for name, (model, rows, y) in cases.items():
        model.fit(read_rows(rows), y)
        if isinstance(rows, dict):
            yield name, model, {column: cells[:8] for column, cells in rows.items()}
        else:
            yield name, model, (rows.toarray() if sparse.issparse(rows) else rows)[:8].tolist()


def _models_of_many_rows():
    """Models with the parts that a few rows never get, each with some rows to predict."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, size=(700, 4))
    effects = np.sin(4 * X[:, 0]) * X[:, 1] + np.sin(4 * X[:, 2]) * X[:, 3]
    skewed = skmkl.AutoKernelRegressor().fit(X, (3 + effects + 0.05 * rng.normal(size=700)) ** 3)
    yield "learned_distances", skewed, X[:8].tolist()
    X = rng.integers(3, size=(400, 12))
    signs = np.where(X == 1, 1, -0.5)
    with Limits(max_exact_rows=10, max_rows_in_cells=30).in_force():
        large = skmkl.AutoKernelRegressor().fit(X, (signs[:, ::2] * signs[:, 1::2]).sum(axis=1))
    yield "interactions", large, X[:8].tolist()


def _others(rng):
    """What users save besides models."""
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    X[:, 0] += 2 * y
    views = {"a": [0], "b": [1, 2]}
    model = skmkl.MultiKernelSVC(views).fit(X, y)
    widths = skmkl.GaussianWidthSVC(C=1, bound=None).fit(X, y)
    metric = skmkl.GaussianWidthSVC(C=1, bound=None, family="per_feature").fit(X, y)
    significance = inspection.view_significance(model, X, y, cv=3)
    stability = inspection.stability(model, X, y, n_resamples=4)
    yield "learned_kernel", model.kernel_, X[:4].tolist()
    others = {
        "bounds": model.bounds_,
        "estimate": skmkl.bounds.chaos_complexity(X[:, None] * X),
        "significance": significance,
        "stability": stability,
        "association": inspection.association_test(X, y, views),
        "unfitted": [Kernel(), skmkl.BoundScorer("chaos"), skmkl.FullSampleSplit()],
    }
    displays = {
        "bound_display": inspection.BoundDisplay.from_estimator(model),
        "contribution_display": inspection.ContributionDisplay.from_estimator(model, X),
        "importance_display": inspection.ImportanceDisplay.from_estimator(model),
        "weights_display": inspection.KernelWeightsDisplay.from_estimator(model),
        "metric_display": inspection.MetricDisplay.from_estimator(metric),
        "significance_display": inspection.ViewSignificanceDisplay(significance),
        "stability_display": inspection.StabilityDisplay(stability),
        "sample_map_display": inspection.SampleMapDisplay.from_estimator(model, X, y),
        "width_display": inspection.WidthPathDisplay.from_estimator(widths),
    }
    for display in displays.values():  # matplotlib's own pickles last for one version only
        for name in [name for name in vars(display) if name.endswith("_")]:
            delattr(display, name)
    for name, part in (others | displays).items():
        yield name, part, None


def all_parts(rng):
    """List each part's name, the part, and the rows to show it."""
    return [*_models(rng), *_others(rng), *_models_of_many_rows()]


def read_rows(rows):
    return pd.DataFrame(rows) if isinstance(rows, dict) else rows


def observe(part, rows):
    """Return what a user can see of a loaded object, as named arrays of numbers."""
    rows = read_rows(rows)
    if hasattr(part, "fit"):
        seen = {name: getattr(part, name)(rows) for name in _METHODS if hasattr(part, name)}
        seen |= {name: getattr(part, name) for name in _FIGURES if hasattr(part, name)}
        if hasattr(part, "predict_survival"):
            seen["predict_survival"] = part.predict_survival(rows, [0.5, 1, 2, 5])
    elif rows is not None:
        seen = {"values": part(rows)}
    elif hasattr(part, "plot"):
        axes = np.ravel(part.plot().ax_)
        seen = {"sizes": [[len(ax.patches), len(ax.lines)] for ax in axes]}
    elif isinstance(part, skmkl.bounds.BoundReport):
        seen = {"figures": [part.span, part.support, part.corollary_4, part.at(0.01).unclipped]}
    elif isinstance(part, float):
        seen = {"figures": [part, part.stderr]}
    elif isinstance(part, list):
        seen = {"lengths": [len(repr(item)) for item in part]}
    else:
        seen = {name: list(column.values()) for name, column in part.to_dict().items()}
    return {name: np.asarray(values, dtype=float).tolist() for name, values in seen.items()}


def main():
    folder = HERE / f"parts_of_v{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    warnings.simplefilter("ignore", UserWarning)
    for name, part, rows in all_parts(rng):
        if not (path := folder / f"{name}.pkl").exists():
            path.write_bytes(pickle.dumps(part, protocol=4))
            expected = {"rows": rows, "seen": observe(part, rows)}
            path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
