"""The time of a prediction, on one thread, against CatBoost's. Models have 1,000 training rows."""

import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import Unavailable, best_time, geometric_mean, run, show, table, table_index, timed
from tables import METHODS, splits
from threadpoolctl import threadpool_limits

FIRST_PREDICTION = """
import pickle, sys
model, method, X = pickle.load(open(sys.argv[1], "rb"))
getattr(model, method)(X)
"""
BATCH = """
import pickle, sys, timeit, warnings, skmkl, threadpoolctl
warnings.simplefilter("ignore")
name, method, X, y, batch = pickle.load(open(sys.argv[1], "rb"))
predict = getattr(getattr(skmkl, name)().fit(X, y), method)
threadpoolctl.threadpool_limits(1)
print(min(timeit.repeat(lambda: predict(batch), number=1, repeat=6)))
"""


def python(code, data, folder=None):
    """Run code on some pickled data in a new process. Returns its output, and its seconds."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(data))
        command = [sys.executable, "-c", code, file.name]
        return timed(lambda: subprocess.check_output(command, cwd=folder))


def tasks(options, libraries):
    """For each set: its name, the method to time, the labels, and each library's model and rows."""
    warnings.simplefilter("ignore")
    index = table_index(options).query("task != 'multiview'")
    for _, entry in (index[::4] if options.quick else index).iterrows():
        X, y = table(f"tables/{entry['name']}", options)
        regression = entry["task"] == "regression"
        y = y.astype(float) if regression else np.unique(y, return_inverse=True)[1]
        _, train, test = next(splits(y, regression, 1000))
        fitted = []
        for library in libraries:
            model, rows = METHODS[library](entry["name"], X, regression, 1)
            model.fit(rows.iloc[train], y[train])
            fitted.append((model, rows.iloc[train], rows.iloc[np.resize(test, 3000)]))
        yield entry["name"], "predict" if regression else "predict_proba", y[train], fitted


def one_row(predict, batch):
    """The median milliseconds."""
    singles = [batch.iloc[[k]] for k in range(100)]
    return 1e3 * np.median([timed(predict, row)[1] for row in singles])


def in_two_views(model, X, y):
    """The same estimator, fitted with each half of the columns as a view."""
    first, second = np.array_split(X.columns.to_numpy(), 2)
    return type(model)({"first": list(first), "second": list(second)}).fit(X, y)


def times(model, method, batch, **options):
    def predict(rows):
        return getattr(model, method)(rows, **options)

    return {
        "one row, ms": one_row(predict, batch),
        "3,000 rows, ms": 1e3 * best_time(lambda: predict(batch), 5),
        "new process, s": min(
            python(FIRST_PREDICTION, (model, method, batch.iloc[[0]]))[1] for _ in range(2)
        ),
    }


def show_with_mean(rows):
    frame = pd.DataFrame(rows).T
    frame.loc["geometric mean"] = frame.apply(geometric_mean)
    show(frame)


def latency(options):
    """One row from a DataFrame, a batch, and from a new process to its first prediction."""
    rows = {}
    for name, method, y, fitted in tasks(options, ["skmkl", "catboost"]):
        (ours, X, batch), (theirs, _, their_batch) = fitted
        with threadpool_limits(1):
            row = times(ours, method, batch)
            peer = times(theirs, method, their_batch, thread_count=1)
            row["two views, ms"] = one_row(getattr(in_two_views(ours, X, y), method), batch)
        peer["two views, ms"] = peer["one row, ms"]
        row |= {f"{key.rpartition(',')[0]} / CatBoost": row[key] / peer[key] for key in peer}
        rows[name] = row
    show_with_mean(rows)


def batches(options):
    """3,000 rows beside the --earlier release. Each is fitted and timed in a process of its own."""
    if options.earlier is None:
        raise Unavailable("Skipped: it needs --earlier.")
    rows = {}
    for name, method, y, [(ours, X, batch)] in tasks(options, ["skmkl"]):
        data = type(ours).__name__, method, X, y, batch
        now, earlier = (1e3 * float(python(BATCH, data, at)[0]) for at in (None, options.earlier))
        rows[name] = {"ms": now, "earlier, ms": earlier, "ratio": now / earlier}
    show_with_mean(rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, batches)}
    run(__doc__, parts, earlier={"type": Path, "help": "an earlier checkout"})
