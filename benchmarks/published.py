"""Reproduce the tables of Lanckriet et al., SimpleMKL, and Gönen and Alpaydın."""

import numpy as np
from common import binary, each_binary, multi_view, run, show, splits, table
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedShuffleSplit
from sklearn.preprocessing import StandardScaler, scale

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, GaussianBank, Linear, PerFeature, Polynomial

CS = (0.01, 0.1, 1, 10, 100)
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


def _gonen_row(X, y, views, train, test):
    """C is chosen on folds of the training rows, whose models are then scored on the test rows.

    There are 30 folds, or 5 x 2 from 1,000 rows up.
    """
    X = StandardScaler().fit(X[train]).transform(X)
    fitted, scored = (_linear_stack(X[rows], X[train], views) for rows in (train, test))
    count, repeats = (30, 1) if len(train) < 1000 else (2, 5)
    splitter = RepeatedStratifiedKFold(n_splits=count, n_repeats=repeats, random_state=0)
    folds = list(splitter.split(fitted, y[train]))

    def tuned(kernels="precomputed", **settings):
        results = np.zeros((len(CS), 2))
        for part, rest in folds:
            blocks = (
                fitted[np.ix_(part, part)],
                fitted[np.ix_(rest, part)],
                scored.take(part, axis=1),
            )
            for row, C in zip(results, CS, strict=True):
                model = MultiKernelSVC(kernels, C=C, scaling=None, bound=None, **settings)
                model.fit(blocks[0], y[train][part])
                row += model.score(blocks[1], y[train][rest]), model.score(blocks[2], y[test])
        return tuple(100 * results[results[:, 0].argmax()] / len(folds))

    results = {
        "best view": max(tuned([("view", "precomputed", [m])]) for m in range(len(views))),
        "mean kernel": tuned(kernel_weighting="uniform"),
        "p = 1": tuned(),
        "p = 2": tuned(p=2),
    }
    return {name: accuracy for name, (_, accuracy) in results.items()}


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
        rows[name] = _gonen_row(X, y, views, train, test)
        rows[f"{name}, published"] = dict(zip(rows[name], expected, strict=True))
        if options.quick:
            break
    show(rows)


if __name__ == "__main__":
    run(__doc__, {"lanckriet": lanckriet, "simplemkl": simplemkl, "gonen": gonen})
