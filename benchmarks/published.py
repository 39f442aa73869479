"""Reproduce the tables of Lanckriet et al., SimpleMKL, and Gönen and Alpaydın."""

import numpy as np
from common import binary, each_binary, multi_view, run, show, splits, table
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.preprocessing import StandardScaler, scale

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, GaussianBank, Linear, PerFeature, Polynomial

SIGMAS = np.array([0.5, 1, 2, 5, 7, 10, 12, 15, 17, 20])
SIMPLEMKL_BANK = [
    GaussianBank(1 / (2 * SIGMAS**2)),
    Linear(),
    Polynomial(2, gamma=1.0),
    Polynomial(3, gamma=1.0),
]
SIMPLEMKL_KERNELS = SIMPLEMKL_BANK + [PerFeature(kernel) for kernel in SIMPLEMKL_BANK]


def lanckriet(options):
    """three kernels of unit diagonal whose weights sum to 3, C = 1, 80/20 splits"""
    published = {
        "heart": [21.446, 84.6, 0.01, 2.60, 0.39],
        "breast_cancer_wisconsin": [33.689, 94.4, 0.65, 2.35, 0],
    }
    kernels = [Polynomial(2, gamma=1.0, normalize=True), RBF(1.0), Linear(normalize=True)]
    # Weights that sum to 3 at C = 1 are weights that sum to 1 at C = 3, with 3 times the objective.
    model, rows = MultiKernelSVC(kernels, C=3, scaling=None, tol=1e-5, bound=None), {}
    for name, expected in published.items():
        X, y = binary(name, options)
        X, results = scale(X) if name == "heart" else X, []
        count = 5 if options.quick else 210
        for A, a, B, b in splits(X, y, count, len(y), share=0.8, standardise=False):
            model.fit(A, a)
            results.append(
                [model.objective_ / 3, 100 * model.score(B, b), *3 * model.kernel_weights_]
            )
        columns = ["objective", "accuracy", "polynomial", "Gaussian", "linear"]
        rows[name] = dict(zip(columns, np.mean(results, axis=0), strict=True))
        rows[f"{name}, published"] = dict(zip(columns, expected, strict=True))
    show(rows)


def simplemkl(options):
    """13 kernels on all the features and on each, of trace 1, C = 100, 70/30 splits"""
    published = {
        "liver": (65.9, 11.2),
        "pima": (76.5, 14.7),
        "ionosphere": (91.5, 23.6),
        "wpbc": (76.7, 15.8),
        "sonar": (80.6, 36.7),
    }
    rows = {}
    for name, X, y in each_binary(options, list(published)):
        results = []
        for A, a, B, b in splits(X, y, 2 if options.quick else 20):
            # "trace" gives a trace of n, which C makes up for.
            model = MultiKernelSVC(SIMPLEMKL_KERNELS, C=100 / len(a), scaling="trace", bound=None)
            weights = model.fit(A, a).kernel_weights_
            results.append([len(weights), 100 * model.score(B, b), np.count_nonzero(weights)])
        columns = ["kernels", "accuracy", "kept", "published accuracy", "published kept"]
        rows[name] = dict(zip(columns, [*np.mean(results, axis=0), *published[name]], strict=True))
    show(rows, 1)


def _linear_stack(A, B, views):
    kernel = Linear(normalize=True)
    return np.stack([kernel(A[:, columns], B[:, columns]) for columns in views.values()], axis=-1)


def _gonen_row(X, y, views, train, test, seed):
    """As in the paper: C by 5 x 2 folds, then the mean test accuracy of the ten half-size fits."""
    X = StandardScaler().fit(X[train]).transform(X)
    fitted, scored = (
        _linear_stack(X[train], X[train], views),
        _linear_stack(X[test], X[train], views),
    )
    halves = list(
        StratifiedShuffleSplit(10, test_size=0.5, random_state=seed).split(fitted, y[train])
    )

    def tuned(kernels="precomputed", **settings):
        model = MultiKernelSVC(kernels, scaling=None, bound=None, **settings)
        search = GridSearchCV(model, {"C": [0.01, 0.1, 1, 10, 100]}, cv=halves).fit(
            fitted, y[train]
        )
        whole = search.score(scored, y[test])
        model.set_params(**search.best_params_)
        parts = [
            model.fit(fitted[np.ix_(half, half)], y[train][half]).score(scored[:, half], y[test])
            for half, _ in halves
        ]
        return search.best_score_, 100 * np.mean(parts), 100 * whole

    results = {
        "best view": max(tuned([("view", "precomputed", [m])]) for m in range(len(views))),
        "mean kernel": tuned(kernel_weighting="uniform"),
        "p = 1": tuned(),
        "p = 2": tuned(p=2),
    }
    return [{name: values[k] for name, values in results.items()} for k in (1, 2)]


def gonen(options):
    """one linear kernel of unit diagonal for each view, C by cross-validation"""
    published = {
        "protein_fold": [78.37, 83.57, 85.96, 85.02],
        "mfeat": [94.99, 97.67, 97.51, 97.81],
    }
    rows = {}
    for name, expected in published.items():
        X, y, views = multi_view(name, options)
        if name == "protein_fold":  # it has a fixed test set
            count = len(table("protein_fold_train", options)[1])
            train, test = np.arange(count), np.arange(count, len(y))
        else:
            train, test = next(
                StratifiedShuffleSplit(1, test_size=1 / 3, random_state=0).split(X, y)
            )
        rows[f"{name}, half fits"], rows[f"{name}, whole fit"] = _gonen_row(
            X, y, views, train, test, 0
        )
        rows[f"{name}, published"] = dict(zip(rows[f"{name}, whole fit"], expected, strict=True))
        if options.quick:
            break
    show(rows)


if __name__ == "__main__":
    run(__doc__, {"lanckriet": lanckriet, "simplemkl": simplemkl, "gonen": gonen})
