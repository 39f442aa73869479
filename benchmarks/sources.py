"""Studies with several sources: absent views, and finding planted gene sets."""

import warnings
from itertools import combinations

import numpy as np
import pandas as pd
from common import run, show, table, timed, view_columns
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from skmkl import AutoKernelClassifier, MultiKernelSVC

STUDIES = {"breast_tcga": "breast_tcga_train", "mfeat": "mfeat", "rosmap": "tables/rosmap"}
MODELS = {
    "MultiKernelSVC": lambda views: MultiKernelSVC(views, missing="predict_view", bound=None),
    "AutoKernelClassifier": AutoKernelClassifier,
}


def _studies(options):
    """Up to 400 standardised training rows, up to 600 test rows, and the views."""
    for name, file in STUDIES.items():
        frame, y = table(file, options)
        size = min(400, int(0.7 * len(y)))
        for seed in range(1 if options.quick or len(y) > 1000 else 3):
            A, B, a, b = train_test_split(
                frame.to_numpy(float), y, train_size=size, stratify=y, random_state=seed
            )
            scaler = StandardScaler().fit(A)
            yield (
                name,
                scaler.transform(A),
                a,
                scaler.transform(B[:600]),
                b[:600],
                view_columns(frame),
            )


def _subsets(views):
    """Every proper subset of the views, or twelve of them from the smallest to the largest."""
    subsets = [some for size in range(1, len(views)) for some in combinations(views, size)]
    chosen = np.unique(np.linspace(0, len(subsets) - 1, 12).round().astype(int))
    return [{name: views[name] for name in subsets[k]} for k in chosen]


def _only(X, views):
    kept = np.isin(np.arange(X.shape[1]), np.concatenate(list(views.values())))
    return np.where(kept, X, np.nan)


def absent(options):
    """accuracy with a subset of the views in predict, beside a refit on that subset"""
    results = []
    for name, A, a, B, b, views in _studies(options):
        ignoring = MultiKernelSVC(views, missing="ignore_view", bound=None).fit(A, a)
        for label, make in MODELS.items():
            model = make(views).fit(A, a)
            for some in _subsets(views):
                refit, rows = make(some).fit(A, a), _only(B, some)
                result = {"set": name, "model": label, "refit": 100 * refit.score(B, b)}
                result["predicted"] = 100 * model.score(rows, b)
                if label == "MultiKernelSVC":
                    result["ignored"] = 100 * ignoring.score(rows, b)
                else:
                    result["refit's log loss"] = log_loss(b, refit.predict_proba(B))
                    result["log loss"] = log_loss(b, model.predict_proba(rows))
                results.append(result)
    show(pd.DataFrame(results).groupby(["model", "set"]).mean())


def _with_gaps(X, views, rng):
    """Each row lacks each view with probability 0.3, but keeps at least one."""
    lost = rng.random((len(X), len(views))) < 0.3
    lost[np.arange(len(X)), rng.integers(len(views), size=len(X))] = False
    X = X.copy()
    for rows, columns in zip(lost.T, views.values(), strict=True):
        X[np.ix_(rows, columns)] = np.nan
    return X


def gaps(options):
    """accuracy when rows lack views at random, in fit and in predict"""
    models = MODELS | {
        "ignore_view": lambda views: MultiKernelSVC(views, missing="ignore_view", bound=None)
    }
    results, rng = [], np.random.default_rng(0)
    for name, A, a, B, b, views in _studies(options):
        holed_A, holed_B = _with_gaps(A, views, rng), _with_gaps(B, views, rng)
        for label, make in models.items():
            whole, holed = make(views).fit(A, a), make(views).fit(holed_A, a)
            scores = {
                "no gaps": whole.score(B, b),
                "in predict": whole.score(holed_B, b),
                "in fit": holed.score(B, b),
                "in both": holed.score(holed_B, b),
            }
            results.append({"set": name, "model": label} | {k: 100 * v for k, v in scores.items()})
    show(pd.DataFrame(results).groupby(["set", "model"]).mean(), 1)


def gene_sets(options):
    """3 planted sets among 300 overlapping ones, of 10 to 40 of 3,000 genes, on 200 rows"""
    results = []
    for seed in range(1 if options.quick else 5):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(200, 3000))
        views = {
            f"set {k}": rng.choice(3000, rng.integers(10, 41), replace=False) for k in range(300)
        }
        planted = list(views)[:3]
        signal = sum(X[:, views[name]].sum(axis=1) / np.sqrt(len(views[name])) for name in planted)
        y = signal + 0.5 * rng.normal(size=200) > 0
        for model in MultiKernelSVC(views, n_jobs=2), AutoKernelClassifier(views, n_jobs=2):
            seconds = timed(model.fit, X, y)[1]
            top = pd.Series(model.view_importances_).nlargest(5).index
            found = len(top.intersection(planted))
            results.append(
                {"model": type(model).__name__, "in top five": found, "seconds": seconds}
            )
    show(pd.DataFrame(results).groupby("model").agg(["min", "mean", "max"]), 1)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*lack views")
    run(__doc__, {part.__name__: part for part in (absent, gaps, gene_sets)})
