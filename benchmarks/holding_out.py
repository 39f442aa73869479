"""How the AutoKernel pair holds rows out, and what its guards against overfitting earn.

    python benchmarks/holding_out.py --data-dir FOLDER

The sets, the splits and the losses are those of tables.py.
"""

import warnings
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import geometric_mean, run, show, table, table_index
from sklearn.datasets import load_iris, load_wine, make_blobs
from sklearn.metrics import log_loss
from tables import measure, splits

from skmkl import AutoKernelClassifier, AutoKernelRegressor

RELEVANCES, CALIBRATION = "skmkl.kernels._table.relevances.", "skmkl._selection.calibration."
# The values that turn each guard off.
GUARDS = {
    "tempered likelihood": {RELEVANCES + "_TEMPERING": 0.0},
    "noise floor": {RELEVANCES + "_HIGHEST_FLOOR": 0.0},
    "calibration priors": {CALIBRATION + "_PRIOR_SCALES": (100.0, 100.0, 100.0)},
}


def real_sets(options, tasks):
    index = table_index(options)
    index = index[index["task"].isin(tasks)][: 2 if options.quick else None]
    for name, task in zip(index["name"], index["task"], strict=True):
        X, y = table(f"tables/{name}", options)
        regression = task == "regression"
        y = y.astype(float) if regression else np.unique(y, return_inverse=True)[1]
        yield name, X, y, regression


class WithArguments:
    """An estimator whose `fit` gets more arguments."""

    def __init__(self, model, **arguments):
        self.fit = lambda X, y: model.fit(X, y, **arguments)
        self.predict, self.predict_proba = model.predict, getattr(model, "predict_proba", None)


def repeated_rows(options):
    """The loss with weights, copies and groups, over that of 300 plain rows."""
    rows = {}
    for name, X, y, regression in real_sets(options, ["binary", "multiclass", "regression"]):
        cls = AutoKernelRegressor if regression else AutoKernelClassifier
        _, train, test = next(splits(y, regression, 300))
        rng = np.random.default_rng(0)
        # Five visits of each subject. Columns of many values vary by 5% of their spread.
        subjects = np.repeat(np.arange(len(train)), 5)
        visits = X.iloc[train[subjects]].copy()
        for column in X.select_dtypes("number").loc[:, lambda part: part.nunique() > 30]:
            visits[column] = visits[column] + rng.normal(0, 0.05 * X[column].std(), len(visits))
        positions = len(X) + np.arange(len(visits))
        X, y = pd.concat([X, visits]), np.r_[y, y[train[subjects]]]
        weights = rng.integers(1, 20, len(train))
        cases = {
            "plain": (cls(), train),
            "weights 1 to 19": (WithArguments(cls(), sample_weight=weights), train),
            "8 copies": (cls(), np.repeat(train, 8)),
            "5 visits, groups": (WithArguments(cls(), groups=subjects), positions),
            "5 visits, no groups": (cls(), positions),
        }
        losses = {
            case: measure(model, X, y, own, test, regression)["loss"]
            for case, (model, own) in cases.items()
        }
        rows[name] = {case: loss / losses["plain"] for case, loss in losses.items()}
    frame = pd.DataFrame(rows).T.drop(columns="plain")
    frame.loc["geometric mean"] = frame.apply(geometric_mean)
    show(frame, 3)


def small_tables():
    """The kind of each table, its training rows and its test rows."""
    for seed in range(6):
        rng = np.random.default_rng(seed)
        blobs = make_blobs(340, 5, centers=2, cluster_std=2.5, random_state=seed)
        for X, y in load_iris(return_X_y=True), load_wine(return_X_y=True), blobs:
            train, test = np.split(rng.permutation(len(y)), [40 if seed % 2 else 100])
            yield "separable", X[train], y[train], X[test], y[test]
        for n, width in (40, 3), (80, 300), (200, 10), (500, 20):
            X, y = rng.normal(size=(n + 1000, width)), np.arange(n + 1000) % 4 == 0
            yield "noise", X[:n], y[:n], X[n:], y[n:]


def losses_of_classifier(options):
    losses = {}
    for name, X, y, _ in real_sets(options, ["binary", "multiclass"]):
        for size in 200, 1000:
            found = [
                measure(AutoKernelClassifier(), X, y, train, test, False)["loss"]
                for _, train, test in splits(y, False, size)
            ]
            losses[f"{size} rows", name] = np.mean(found)
    for k, (kind, A, a, B, b) in enumerate(small_tables()):
        losses[kind, k] = log_loss(b, AutoKernelClassifier().fit(A, a).predict_proba(B))
    return pd.Series(losses)


def guards(options):
    """The log loss with each guard off, over that with all on: geometric mean, and worst."""
    plain, rows = losses_of_classifier(options), {}
    for name, values in GUARDS.items():
        with ExitStack() as stack:
            for target, value in values.items():
                stack.enter_context(patch(target, value))
            ratios = losses_of_classifier(options) / plain
        rows[name] = ratios.groupby(level=0).agg([geometric_mean, "max"]).stack()
    show(rows, 3)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run(__doc__, {part.__name__: part for part in (repeated_rows, guards)})
