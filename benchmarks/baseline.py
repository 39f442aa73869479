"""Loss, time and memory on each of the solver's paths, in two commits side by side.

    python benchmarks/baseline.py OLD [NEW] [--results baseline.csv]

OLD and NEW name commits; without NEW, the working tree is measured. Each commit runs in a process
of its own, on one thread, and the two take turns. The data are generated. The loss is measured on
2,000 new rows, the time is the least processor time of --repeats fits or predictions, and the
memory is the peak of what one fit allocates.
"""

import argparse
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_poisson_deviance, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).resolve().parents[1]
N_TEST = 2000
VIEWS = {"first": ["x0", "x1", "x2", "x3"], "second": ["x4", "x5", "x6", "x7", "level"]}
# For each path: the estimator, its parameters, the form of X, the kind of y, and the training rows.
PATHS = {
    "stored": ("MultiKernelSVC", {}, "numbers", "two", 1000),
    "stored, p=2": ("MultiKernelSVC", {"p": 2}, "numbers", "two", 1000),
    "on demand": ("MultiKernelSVC", {"cache_size": 5}, "numbers", "two", 2500),
    "precomputed": ("MultiKernelSVC", {"kernels": "precomputed"}, "grams", "two", 600),
    "batched classes": ("MultiKernelSVC", {}, "numbers", "ten", 1000),
    "smooth loss": ("MultiKernelSVC", {"loss": "logistic"}, "numbers", "two", 1000),
    "landmarks, hinge": ("MultiKernelSVC", {"approximation_rank": 100}, "numbers", "two", 8000),
    "qcqp": ("MultiKernelSVC", {"solver": "qcqp"}, "numbers", "two", 150),
    "sdp": ("MultiKernelSVC", {"solver": "sdp"}, "numbers", "two", 50),
    "search over C": ("MultiKernelSVCCV", {}, "numbers", "two", 400),
    "one width": ("GaussianWidthSVC", {}, "numbers", "two", 600),
    "a width each": ("GaussianWidthSVC", {"family": "per_feature"}, "numbers", "two", 400),
    "epsilon": ("MultiKernelSVR", {}, "numbers", "number", 1000),
    "one class": ("MultiKernelOneClassSVM", {}, "numbers", "none", 1000),
    "table, classes": ("AutoKernelClassifier", {}, "table", "two", 1000),
    "table, ten classes": ("AutoKernelClassifier", {}, "table", "ten", 600),
    "table, numbers": ("AutoKernelRegressor", {}, "table", "number", 1000),
    "table, 4,000 rows": ("AutoKernelRegressor", {}, "table", "number", 4000),
    "many ridges": ("AutoKernelRegressor", {}, "table", "several", 500),
    "counts": ("AutoKernelRegressor", {"loss": "poisson"}, "table", "count", 1000),
    "survival": ("AutoKernelSurvival", {}, "table", "time", 700),
    "text": ("AutoKernelRegressor", {}, "text", "number", 600),
    "absent views": ("AutoKernelClassifier", {"views": VIEWS}, "absent", "two", 600),
    "landmarks": ("AutoKernelClassifier", {"approximation_rank": 200}, "table", "two", 10_000),
    "cells": ("AutoKernelRegressor", {}, "table", "number", 12_000),
    "certified": ("CertifiedClassifier", {}, "table", "two", 1000),
}


def make_rows(form, n_rows, n_train, rng):
    """Return X in this form, and the signal that the targets follow."""
    Z = rng.normal(size=(n_rows, 8))
    signal = Z[:, 0] + np.sin(2 * Z[:, 1]) + Z[:, 2] * Z[:, 3] + np.abs(Z[:, 4]) - 0.8
    if form == "numbers":
        return Z, signal
    if form == "grams":
        return np.stack([rbf_kernel(Z, Z[:n_train], g) for g in (0.03, 0.1, 0.3)], -1), signal
    levels = rng.integers(10, size=n_rows)
    signal += np.cos(2.4 * levels)
    X = pd.DataFrame(Z).add_prefix("x").assign(level=[f"level {k}" for k in levels])
    X["x0"] = np.exp(X["x0"])
    X["x5"] = X["x5"].mask(rng.random(n_rows) < 0.05)
    if form == "text":
        vocabulary = ["".join(word) for word in rng.choice(list("abcdefghij"), (40, 6))]
        words = rng.integers(40, size=(n_rows, 8))
        X["note"] = [" ".join(vocabulary[k] for k in own) for own in words]
        signal += 2 * (words < 2).any(axis=1)
    if form == "absent":
        X.loc[rng.random(n_rows) < 0.2, VIEWS["second"]] = np.nan
    return X, signal


def make_targets(kind, signal, rng):
    noisy = signal + 0.5 * rng.normal(size=len(signal))
    if kind in ("two", "ten"):
        count = 2 if kind == "two" else 10
        return np.digitize(noisy, np.quantile(noisy, np.arange(1, count) / count))
    if kind == "several":
        return signal[:, None] + rng.normal(size=(len(signal), 20)) * np.linspace(0.3, 2, 20)
    if kind == "count":
        return rng.poisson(np.exp(signal / 3))
    if kind == "time":
        event, censoring = rng.exponential(np.exp(-signal / 2)), rng.exponential(2, len(signal))
        times = np.minimum(event, censoring)
        return np.rec.fromarrays([event < censoring, times], names=["event", "time"])
    return noisy


def predictions(model, X):
    methods = "predict_proba", "decision_function", "predict"
    return getattr(model, next(name for name in methods if hasattr(model, name)))(X)


def loss(model, kind, X, y):
    """Return the log loss or error rate, the RMSE, the deviance, or 1 less a rank statistic."""
    if kind in ("two", "ten") and hasattr(model, "predict_proba"):
        return log_loss(y, model.predict_proba(X))
    if kind in ("two", "ten", "time"):
        return 1 - model.score(X, y)
    if kind == "none":
        scores = np.r_[model.decision_function(X), model.decision_function(1.5 * X)]
        return 1 - roc_auc_score(np.arange(len(scores)) < len(X), scores)
    if kind == "count":
        return mean_poisson_deviance(y, model.predict(X))
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def use_package_in(folder):
    sys.path.insert(0, str(folder))
    warnings.simplefilter("ignore", UserWarning)


def measure(path, quick, with_memory):
    """Fit once in this process's commit. Tracing memory is slow, so such a fit is not timed."""
    import skmkl

    name, parameters, form, kind, n_train = PATHS[path]
    n_train = max(n_train // 10, 50) if quick else n_train
    rng = np.random.default_rng(0)
    X, signal = make_rows(form, n_train + N_TEST, n_train, rng)
    y = make_targets(kind, signal, rng)
    inner = [skmkl.AutoKernelClassifier()] if name == "CertifiedClassifier" else []
    model = getattr(skmkl, name)(*inner, **parameters)
    with threadpool_limits(1):
        if with_memory:
            tracemalloc.start()
            model.fit(X[:n_train], y[:n_train])
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return {
                "loss": loss(model, kind, X[n_train:], y[n_train:]),
                "peak MB": peak / 1e6,
                "pickle MB": len(pickle.dumps(model)) / 1e6,
                "predictions": predictions(model, X[n_train:]),
            }
        started = time.process_time()
        model.fit(X[:n_train], y[:n_train])
        fitted = time.process_time()
        predictions(model, X[n_train:])
        return {"fit s": fitted - started, "predict s": time.process_time() - fitted}


def worker_for(commit, stack):
    """Start a process that imports skmkl from this commit, or from the working tree if None."""
    folder = ROOT
    if commit is not None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive = subprocess.check_output(["git", "archive", commit, "skmkl"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    context = multiprocessing.get_context("spawn")
    return stack.enter_context(ProcessPoolExecutor(1, context, use_package_in, (folder,)))


def compare(path, workers, options):
    """Return each commit's figures on one path, and how far their predictions differ."""
    times = {side: [] for side in workers}
    for _ in range(options.repeats):
        for side, worker in workers.items():
            times[side].append(worker.submit(measure, path, options.quick, False).result())
    record, predicted = {}, []
    for side, worker in workers.items():
        figures = worker.submit(measure, path, options.quick, True).result()
        predicted.append(figures.pop("predictions"))
        figures |= pd.DataFrame(times[side]).min().to_dict()
        record |= {(side, name): value for name, value in figures.items()}
    old, new = predicted
    return record | {("both", "largest change"): np.abs(new - old).max() / np.std(old)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="the commit to compare with")
    parser.add_argument("new", nargs="?", help="another commit; by default, the working tree")
    parser.add_argument("--only", nargs="+", choices=list(PATHS), default=list(PATHS))
    parser.add_argument("--repeats", type=int, default=3, help="the first fit may compile")
    parser.add_argument("--quick", action="store_true", help="a tenth of the rows")
    parser.add_argument("--results", type=Path, help="a CSV file for every figure")
    options = parser.parse_args()
    with ExitStack() as stack:
        workers = {"old": worker_for(options.old, stack), "new": worker_for(options.new, stack)}
        records = pd.DataFrame({path: compare(path, workers, options) for path in options.only}).T
    if options.results is not None:
        records.to_csv(options.results)
    print("The new commit\n", records["new"].round(4).to_string())
    ratios = records["new"] / records["old"]
    ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    print("\nNew over old, and the largest change of a prediction over the predictions' spread")
    print(ratios.join(records["both"]).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
