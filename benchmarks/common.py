"""Data, baselines, timing and output that the benchmarks share."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import AutoKernelClassifier

OPENML_IDS = {
    "abalone": 183,
    "breast_cancer_wisconsin": 15,
    "german": 31,
    "heart": 53,
    "ionosphere": 59,
    "liver": 8,
    "magic": 1120,
    "phoneme": 1489,
    "pima": 37,
    "promoters": 164,
    "sonar": 40,
    "spambase": 44,
    "splice_statlog": 40670,
    "vehicle": 54,
}
# The defaults were chosen on the first group, and only checked on the second.
STUDIED = ["sonar", "ionosphere", "pima", "liver", "heart", "phoneme"]
CONFIRMED = [
    "wpbc",
    "german_numeric",
    "breast_cancer_wisconsin",
    "spambase",
    "splice_statlog",
    "magic",
]
BINARY = STUDIED + CONFIRMED


class Unavailable(Exception):
    """A data set that OpenML does not hold in this form."""


def arguments(description, parts=None, **extra):
    """Parse the command line. `parts` maps the names of a benchmark's parts to functions."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, help="folder of NAME.csv.gz; else OpenML")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller runs")
    if parts:
        parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    for name, options in extra.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **options)
    for text in ("The best width", ".*unequal scales"):
        warnings.filterwarnings("ignore", text)
    return parser.parse_args()


def run(description, parts, **extra):
    """Run the parts that the command line asks for."""
    options = arguments(description, parts, **extra)
    for name in options.only:
        print(f"\n== {name}: {parts[name].__doc__}", flush=True)
        try:
            parts[name](options)
        except Unavailable as error:
            print(error)


def table(name, options):
    """Features and labels. A file has a header row, and its last column is the label."""
    if options.data_dir is not None:
        frame = pd.read_csv(options.data_dir / f"{name}.csv.gz")
        return frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()
    if name not in OPENML_IDS or options.quick:  # A quick run needs no network.
        raise Unavailable(f"Skipped: {name} needs --data-dir.")
    frame = fetch_openml(data_id=OPENML_IDS[name], as_frame=True)
    X, y = frame.data, frame.target
    if name == "liver":  # the literature's label is the selector, which OpenML sets aside
        raise Unavailable("Skipped: liver needs --data-dir.")
    if name == "promoters":
        X = X.astype(str).sum(axis=1).str.upper().to_frame("sequence")
    complete = X.notna().all(axis=1)
    return X[complete], y[complete].to_numpy(dtype=float if name == "abalone" else str)


def table_index(options):
    """The raw tables' names, tasks and sizes. They lie in the data folder's own folder "tables"."""
    if options.data_dir is None:
        raise Unavailable("Skipped: the raw tables need --data-dir.")
    return pd.read_csv(options.data_dir / "tables" / "index.csv")


def binary(name, options):
    """Floats, and labels of 0 and 1. The splice task is boundary or not."""
    X, y = table(name, options)
    labels, counts = np.unique(y, return_counts=True)
    return X.to_numpy(dtype=float), (y == labels[counts.argmax()]).astype(int)


def each_binary(options, names=BINARY):
    for name in names[:2] if options.quick else names:
        try:
            yield name, *binary(name, options)
        except Unavailable as error:
            print(error)


def splits(X, y, n_splits=5, max_train=800, share=0.7, standardise=True):
    """Stratified splits, with the features standardised on each training part."""
    n_train = min(int(share * len(y)), max_train)
    n_test = min(len(y) - n_train, 3000)
    splitter = StratifiedShuffleSplit(
        n_splits, train_size=n_train, test_size=n_test, random_state=0
    )
    for train, test in splitter.split(X, y):
        A, B = X[train], X[test]
        if standardise:
            scaler = StandardScaler().fit(A)
            A, B = scaler.transform(A), scaler.transform(B)
        yield A, y[train], B, y[test]


def tuned_svc(n_features):
    """The baseline: 24 points, 5 folds."""
    grid = {"C": [0.1, 1, 10, 100], "gamma": 4.0 ** np.arange(-3, 3) / n_features}
    return GridSearchCV(SVC(), grid)


def generated_table(n_rows, seed=0):
    """14 numbers in many units, 5 categories and a flag, with 5% of gaps in every third column."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n_rows, 14))
    codes = [rng.integers(count, size=n_rows) for count in (3, 5, 10, 30, 100)]
    effects = [np.cos(2.4 * code) for code in codes]
    flag = rng.random(n_rows) < 0.3
    score = Z[:, 0] + np.sin(2 * Z[:, 1]) + Z[:, 2] * Z[:, 3] + np.abs(Z[:, 4]) - 0.8
    score += (Z[:, 5] > 0.5) * Z[:, 6] + effects[1] + 0.5 * effects[3] + effects[0] * Z[:, 7] * flag
    X = pd.DataFrame(
        {f"x{j}": np.exp(z) * 10.0**j if j % 2 else z for j, z in enumerate(Z.T)}
        | {f"c{j}": np.char.add("level ", code.astype(str)) for j, code in enumerate(codes)}
        | {"flag": flag.astype(float)}
    )
    for name in X.columns[::3]:
        X[name] = X[name].mask(rng.random(n_rows) < 0.05)
    return X, (1.5 * score + rng.logistic(size=n_rows) > 0).astype(int)


def warm_up(n_rows):
    """Load the compiled loops that a table of this size needs, so that no timing includes that."""
    X, y = generated_table(n_rows)
    AutoKernelClassifier().fit(X, y).predict(X[:10])


def timed(function, *arguments):
    """The function's result, and its seconds."""
    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started


def best_time(function, repeats):
    """The least of several timings, after one call that pays for any compilation."""
    function()
    return min(timed(function)[1] for _ in range(repeats))


def geometric_mean(values):
    return float(np.exp(np.log(values).mean()))


def show(rows, decimals=2):
    """Print a dict of rows, or a table."""
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows).T
    print(frame.to_string(float_format=lambda value: f"{value:.{decimals}f}"), flush=True)


def view_columns(frame):
    """The positions of each view's columns, which are named VIEW__k."""
    views = {}
    for position, name in enumerate(frame.columns):
        views.setdefault(name.split("__")[0], []).append(position)
    return views


def with_noise(X, widths, seed=0):
    """X beside views of pure noise, and the columns of each view."""
    noise = np.random.default_rng(seed).normal(size=(len(X), sum(widths)))
    ends = np.cumsum([X.shape[1], *widths])
    views = {f"noise{k}": list(range(ends[k], ends[k + 1])) for k in range(len(widths))}
    return np.hstack([X, noise]), {"real": list(range(X.shape[1])), **views}


def multi_view(name, options):
    """Features, labels and views. The two large tasks are binary, as in Gönen and Alpaydın."""
    if name == "heart":
        X, y = binary(name, options)
        X, views = with_noise(X, [10, 50, 200])
        return X, y, views
    files = {"protein_fold": ["_train", "_test"], "breast_tcga": ["_train"], "mfeat": [""]}[name]
    frames, labels = zip(*(table(name + suffix, options) for suffix in files), strict=True)
    y = np.concatenate(labels)
    y = y if name == "breast_tcga" else y <= (15 if name == "protein_fold" else 4)
    return pd.concat(frames).to_numpy(dtype=float), y, view_columns(frames[0])
