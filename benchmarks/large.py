"""Large raw tables, with nothing tuned: the AutoKernel pair against CatBoost and LightGBM.

    python benchmarks/large.py --data-dir FOLDER

FOLDER/large holds index.csv, which names each set, its task and its column of dates, and a shuffled
NAME.csv.gz for each. The last min(10,000, n / 5) rows test, and the others train. The loss is the
log loss, or the RMSE. Every method has its defaults, and all the cores. Run `million` and `dask`
alone, so that the peak memory is their own.
"""

import pickle
import resource
import time
import warnings
from argparse import Namespace
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from arena import from_folder
from common import (
    Unavailable,
    best_time,
    generated_table,
    geometric_mean,
    run,
    show,
    table,
    timed,
    warm_up,
)
from sklearn.metrics import log_loss, root_mean_squared_error

import skmkl

N_PARTITIONS = 20


def text_columns(X):
    return list(X.select_dtypes(exclude="number").columns)


def auto_kernel(X, task):
    estimator = skmkl.AutoKernelRegressor if task == "regression" else skmkl.AutoKernelClassifier
    return estimator(), X


def with_dates_as_numbers(X):
    """The boosters get each date as a number, an hour, a weekday and a day of the year."""
    for name in X.select_dtypes("datetime"):
        dates = X[name].dt
        parts = {"hour": dates.hour, "weekday": dates.day_of_week, "day": dates.day_of_year}
        X = X.assign(**{f"{name}_{part}": values for part, values in parts.items()})
        X[name] = X[name].astype("int64")
    return X


def catboost(X, task):
    from catboost import CatBoostClassifier, CatBoostRegressor

    X = with_dates_as_numbers(X)
    levels = text_columns(X)
    estimator = CatBoostRegressor if task == "regression" else CatBoostClassifier
    model = estimator(
        cat_features=levels,
        verbose=0,
        allow_writing_files=False,
        **({"one_hot_max_size": 16} if task == "multiclass" else {}),
    )
    return model, X.fillna(dict.fromkeys(levels, "missing"))


class StoppedEarly:
    """A LightGBM model that stops after 30 rounds without gain on the last 12% of its rows."""

    def __init__(self, model):
        self.model = model

    def fit(self, X, y):
        from lightgbm import early_stopping

        end = int(0.88 * len(y))
        stop = early_stopping(30, verbose=False)
        self.model.fit(X[:end], y[:end], eval_set=[(X[end:], y[end:])], callbacks=[stop])

    def __getattr__(self, name):
        return getattr(self.model, name)


def lightgbm(X, task):
    from lightgbm import LGBMClassifier, LGBMRegressor

    X = with_dates_as_numbers(X)
    model = (LGBMRegressor if task == "regression" else LGBMClassifier)(
        n_estimators=2000,
        num_leaves=63,
        learning_rate=0.05,
        colsample_bytree=0.7,
        subsample=0.8,
        subsample_freq=1,
        random_state=0,
        verbose=-1,
    )
    return StoppedEarly(model), X.astype(dict.fromkeys(text_columns(X), "category"))


# Each gives a new model, and the table in the form that the model demands.
METHODS = {"skmkl": auto_kernel, "catboost": catboost, "lightgbm": lightgbm}


def real_tables(options):
    """Each set's name, task, columns and targets."""
    if options.data_dir is None:
        raise Unavailable("Skipped: the large tables need --data-dir.")
    index = pd.read_csv(options.data_dir / "large" / "index.csv")
    if options.sets is not None:
        index = index[index["name"].isin(options.sets)]
    for row in (index[:1] if options.quick else index).itertuples():
        X, y = table(f"large/{row.name}", options)
        if isinstance(row.dates, str):
            X = X.astype({row.dates: "datetime64[s]"})
        y = y.astype(float) if row.task == "regression" else np.unique(y, return_inverse=True)[1]
        yield row.name, row.task, X, y


def n_test_rows(y):
    return min(10_000, len(y) // 5)


def arena_tables(options):
    """The tables of TabArena that have over 10,000 rows, with their test rows last."""
    options = Namespace(**vars(options) | {"fold": 0})
    for name, is_regression, X, y, is_test in from_folder(options):
        if len(y) > 10_000 and not options.quick:
            order = np.argsort(is_test, kind="stable")
            y = y.astype(float) if is_regression else np.unique(y, return_inverse=True)[1]
            task = "regression" if is_regression else "binary"
            yield name, task, X.iloc[order], y[order], np.count_nonzero(~is_test)


def measure(model, X, y, train, test, task):
    """Return the seconds to fit, the loss on the test rows, and the milliseconds for one row."""
    seconds = timed(model.fit, X[train], y[train])[1]
    predict = model.predict if task == "regression" else model.predict_proba
    loss = root_mean_squared_error
    if task != "regression":
        loss = partial(log_loss, labels=np.unique(y[train]))
    is_known = np.isin(y[test], y[train]) | (task == "regression")
    return {
        "seconds": seconds,
        "loss": loss(y[test][is_known], predict(X[test][is_known])),
        "one row, ms": 1000 * best_time(partial(predict, X[-1:]), 20),
    }


def clock(options):
    """all the methods side by side, on each whole training set and on 4,000 of its rows"""
    sets = [(*one, len(one[3]) - n_test_rows(one[3])) for one in real_tables(options)]
    sets += arena_tables(options)
    warm_up(9000)
    for most in [1000] if options.quick else [None, 4000]:
        rows = {}
        for name, task, X, y, n_train in sets:
            train, test = slice(most or n_train), slice(n_train, None)
            rows[name] = {("rows", ""): len(y[train])}
            for method in options.methods:
                figures = measure(*METHODS[method](X, task), y, train, test, task)
                rows[name] |= {(key, method): value for key, value in figures.items()}
            model = auto_kernel(X, task)[0].set_params(n_jobs=1)
            rows[name]["seconds", "one thread"] = timed(model.fit, X[train], y[train])[1]
        found = pd.DataFrame(rows).T.sort_index(axis=1)
        found.loc["geometric mean"] = found.apply(geometric_mean)
        show(found, 3)


class CriticalPath:
    """Stands in for the threads' map, runs the items in turn, and adds up what they would save."""

    saved = 0.0  # The seconds that would be saved with a core for every item.

    def __call__(self, function, items):
        before, results, paths, started = self.saved, [], [], time.perf_counter()
        for item in items:
            self.saved = 0.0
            result, seconds = timed(function, item)
            results.append(result)
            paths.append(seconds - self.saved)
        self.saved = before + time.perf_counter() - started - max(paths)
        return results


def cores(options):
    """the serial share of a fit of generated rows, and the gains that Amdahl's law then gives"""
    rows = {}
    warm_up(100 if options.quick else 9000)
    for size in [1000] if options.quick else [4000, 30_000]:
        with patch("skmkl._utils.threads._Team.map", CriticalPath()) as path:
            seconds = timed(skmkl.AutoKernelClassifier(n_jobs=2).fit, *generated_table(size))[1]
        serial = 1 - path.saved / seconds
        gains = {f"{count} cores": 1 / (serial + (1 - serial) / count) for count in (2, 8, 32)}
        rows[f"{size:,} rows"] = {"seconds": seconds, "serial": serial} | gains
    show(rows, 2)


def million(options):
    """generated rows of 20 mixed columns with gaps, at each of --sizes, and 20,000 test rows"""
    rows = {}
    warm_up(100 if options.quick else 9000)
    for size in [1000] if options.quick else options.sizes:
        X, y = generated_table(size + 20_000)
        model = skmkl.AutoKernelClassifier()
        rows[f"{size:,} rows"] = measure(model, X, y, slice(size), slice(size, None), "binary") | {
            "peak GB": peak_gigabytes(),
            "pickle MB": len(pickle.dumps(model)) / 1e6,
        }
    show(rows, 4)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def labelled_partition(seed, n_rows):
    X, y = generated_table(n_rows, seed)
    return X.assign(label=y)


def dask(options):
    """--dask-rows generated rows, which are made on a cluster of two workers and stay there."""
    import dask.dataframe as dd
    from dask.distributed import Client

    size = 1000 if options.quick else options.dask_rows
    X, y = generated_table(20_000)
    warm_up(100 if options.quick else 9000)
    processes = not options.quick
    with Client(n_workers=2, threads_per_worker=1, processes=processes, dashboard_address=None):
        seeds, meta = range(1, N_PARTITIONS + 1), labelled_partition(0, 100)[:0]
        frame = dd.from_map(labelled_partition, seeds, n_rows=size // N_PARTITIONS, meta=meta)
        frame = frame.persist()
        model = skmkl.AutoKernelClassifier(verbose=not options.quick)
        seconds = timed(model.fit, frame.drop(columns="label"), frame["label"])[1]
    figures = {
        "loss": -np.log(model.predict_proba(X)[np.arange(len(y)), y]).mean(),
        "seconds": seconds,
        "client's peak GB": peak_gigabytes(),
        "pickle MB": len(pickle.dumps(model)) / 1e6,
    }
    show({f"{size:,} rows": figures}, 4)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(targets, such as|never saw|eval_set)")
    run(
        __doc__,
        {part.__name__: part for part in (clock, cores, million, dask)},
        sizes={"nargs": "+", "type": int, "default": [100_000, 1_000_000]},
        sets={"nargs": "+", "help": "names in index.csv; by default, all"},
        methods={"nargs": "+", "choices": list(METHODS), "default": list(METHODS)},
        dask_rows={"type": int, "default": 5_000_000},
    )
