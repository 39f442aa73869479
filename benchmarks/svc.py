"""The papers' estimators at their defaults: accuracy and time, beside scikit-learn's SVC."""

from functools import partial

import numpy as np
import pandas as pd
from common import (
    best_time,
    binary,
    each_binary,
    geometric_mean,
    multi_view,
    run,
    show,
    splits,
    timed,
    tuned_svc,
)
from published import SIMPLEMKL_KERNELS
from sklearn.base import clone
from sklearn.datasets import (
    load_breast_cancer,
    make_moons,
)
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl.kernels import GaussianBank


def compare(models, parts):
    """Each model's mean score in percent, and mean seconds to fit, on the same splits."""
    results = []
    for A, a, B, b in parts:
        fits = {name: timed(clone(model).fit, A, a) for name, model in models.items()}
        results.append([[100 * fit.score(B, b), seconds] for fit, seconds in fits.values()])
    return (dict(zip(models, values, strict=True)) for values in np.mean(results, axis=0).T)


def n_splits(options):
    return 1 if options.quick else 5


def one_view(options):
    """the binary sets, standardised, with at most 800 training rows; times include the bounds"""
    GaussianWidthSVC().fit(*make_moons(300, noise=0.2))  # This loads the compiled loops.
    accuracy, seconds = {}, {}
    for name, X, y in each_binary(options):
        models = {
            "grid SVC": tuned_svc(X.shape[1]),
            "MultiKernelSVC": MultiKernelSVC(),
            "GaussianWidthSVC": GaussianWidthSVC(),
        }
        accuracy[name], seconds[name] = compare(models, splits(X, y, n_splits(options)))
    if not accuracy:
        return
    accuracy, seconds = pd.DataFrame(accuracy).T, pd.DataFrame(seconds).T
    gains = seconds.rdiv(seconds["grid SVC"], axis=0).apply(geometric_mean)
    show(pd.concat([accuracy, pd.DataFrame({"mean": accuracy.mean(), "times faster": gains}).T]))


def views(options):
    """the accuracy on sets of several views"""
    rows = {}
    for name in ("heart", "breast_tcga", "protein_fold", "mfeat")[: 1 if options.quick else None]:
        X, y, columns = multi_view(name, options)
        models = {
            "grid SVC": tuned_svc(X.shape[1]),
            "mean kernel": MultiKernelSVC(columns, kernel_weighting="uniform", bound=None),
            "MultiKernelSVC": MultiKernelSVC(columns, bound=None),
        }
        rows[name], _ = compare(models, splits(X, y, min(n_splits(options), 3), max_train=500))
    show(rows | {"mean": pd.DataFrame(rows).mean(axis=1)})


def some_rows(name, count, options):
    X, y = binary(name, options)
    rows = np.random.default_rng(0).permutation(len(y))[:count]
    return scale(X[rows]), y[rows]


def simplemkl_stack(X):
    kernels = [kernel.__sklearn_clone__().fit(X) for kernel in SIMPLEMKL_KERNELS]
    stack = np.concatenate([np.atleast_3d(kernel(X)) for kernel in kernels], axis=-1)
    return stack / np.einsum("iim->m", stack)


def problems(options):
    X, y = load_breast_cancer(return_X_y=True)
    yield "breast cancer", GaussianBank(2.0 ** np.arange(-5, 5) / 30).fit(X)(scale(X)), y, 1
    for name, count in [] if options.quick else [("liver", 241), ("sonar", 145)]:
        X, y = some_rows(name, count, options)
        yield name, simplemkl_stack(X), y, 100
    if not options.quick:
        X, y = some_rows("spambase", 2000, options)
        yield "spambase", GaussianBank(np.geomspace(2**-5, 2**4, 20) / 57).fit(X)(X), y, 1


def floor(grams, y, C):
    """One SVC on the mean kernel: it reads every Gram once, and learns no weights."""
    return SVC(kernel="precomputed", C=C).fit(grams.mean(axis=0), y)


def stored(options):
    """milliseconds on the same Grams, to a relative gap of 1e-3, with bound=None"""
    rows = {}
    for name, stack, y, C in problems(options):
        stack, grams = np.ascontiguousarray(stack), np.ascontiguousarray(np.moveaxis(stack, -1, 0))
        model = MultiKernelSVC("precomputed", C=C, scaling=None, bound=None)
        ours = 1000 * best_time(partial(model.fit, stack, y), 7)
        least = 1000 * best_time(partial(floor, grams, y, C), 7)
        rows[f"{name}, {len(grams)} x {len(y)}"] = {
            "skmkl": ours,
            "floor": least,
            "ratio": ours / least,
        }
    show(rows | {"geometric mean": pd.DataFrame(rows).T.apply(geometric_mean)}, 1)


def bounds(options):
    """milliseconds of a default fit of 1,000 rows, without and with the bounds and estimates"""
    rows, sets = {}, {"moons": make_moons(1000, noise=0.2, random_state=0)}
    for name in () if options.quick else ("phoneme", "spambase", "magic"):
        sets[name] = some_rows(name, 1000, options)
    for name, (X, y) in sets.items():
        models = {"without": MultiKernelSVC(bound=None), "with": MultiKernelSVC()}
        rows[name] = {key: 1000 * best_time(partial(models[key].fit, X, y), 5) for key in models}
    show(rows | {"geometric mean": pd.DataFrame(rows).T.apply(geometric_mean)}, 0)


if __name__ == "__main__":
    run(__doc__, {part.__name__: part for part in (one_view, views, stored, bounds)})
