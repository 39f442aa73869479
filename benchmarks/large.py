"""Large raw tables, with nothing tuned: the AutoKernel pair against CatBoost and LightGBM.

    python benchmarks/large.py --data-dir FOLDER --results large.csv

FOLDER/large holds index.csv, which names each set, its task and its column of dates, and a shuffled
NAME.csv.gz for each. The last min(10,000, n / 5) rows test, and the others train. The loss is the
log loss, or the RMSE over the spread of the test targets. Times are for fitting and predicting, on
--threads threads, but `clock`, `dask` and skmkl's `million` use all the cores. The
boosters need many minutes in all, so keep --results.
"""

import pickle
import resource
import time
import warnings
from argparse import Namespace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from arena import from_folder
from common import Unavailable, best_time, geometric_mean, run, show, table, timed
from tables import generated_table, measure, save_result, saved_results, text_columns
from threadpoolctl import threadpool_limits

import skmkl

KEY = ["set", "method", "rows", "threads", "seed"]
N_PARTITIONS = 20
CURVE_ROWS = [1000, 2000, 4000, 8000, 16_000, 32_000, 64_000]


def auto_kernel(X, task, threads, seed):
    estimator = skmkl.AutoKernelRegressor if task == "regression" else skmkl.AutoKernelClassifier
    return estimator(n_jobs=threads, random_state=seed), X


def with_dates_as_numbers(X):
    """The boosters get each date as a number, an hour, a weekday and a day of the year."""
    for name in X.select_dtypes("datetime"):
        dates = X[name].dt
        parts = {"hour": dates.hour, "weekday": dates.day_of_week, "day": dates.day_of_year}
        X = X.assign(**{f"{name}_{part}": values for part, values in parts.items()})
        X[name] = X[name].astype("int64")
    return X


def catboost(X, task, threads, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    X = with_dates_as_numbers(X)
    levels = text_columns(X)
    estimator = CatBoostRegressor if task == "regression" else CatBoostClassifier
    model = estimator(
        cat_features=levels,
        thread_count=threads,
        random_seed=seed,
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


def lightgbm(X, task, threads, seed):
    from lightgbm import LGBMClassifier, LGBMRegressor

    X = with_dates_as_numbers(X)
    model = (LGBMRegressor if task == "regression" else LGBMClassifier)(
        n_estimators=2000,
        num_leaves=63,
        learning_rate=0.05,
        colsample_bytree=0.7,
        subsample=0.8,
        subsample_freq=1,
        n_jobs=threads,
        random_state=seed,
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


def many_levels(n_rows):
    """A category of 1,500 levels, each with its own effect, beside three numbers."""
    rng = np.random.default_rng(0)
    Z, codes = rng.normal(size=(n_rows, 3)), rng.integers(1500, size=n_rows)
    y = rng.normal(size=1500)[codes] + np.sin(2 * Z[:, 0]) + 0.3 * rng.normal(size=n_rows)
    return pd.DataFrame(Z).add_prefix("x").assign(level=np.char.add("c", codes.astype(str))), y


def n_test_rows(y):
    return min(10_000, len(y) // 5)


def result_of(name, task, X, y, method, n_train, seed, options, n_test=None):
    """One record, measured unless the results file has it."""
    key = name, method, n_train, options.threads, seed
    if key in (saved := saved_results(options.results)) and method not in options.again:
        return saved[key]
    model, data = METHODS[method](X, task, options.threads, seed)
    train, test = np.arange(n_train), np.arange(len(y) - (n_test or n_test_rows(y)), len(y))
    with threadpool_limits(options.threads):
        figures = measure(model, data, y, train, test, task == "regression")
    record = dict(zip(KEY, key, strict=True)) | figures
    save_result(options.results, record)
    return record


def warm_up(options):
    """Compile the loops, so that the first set's time does not include that."""
    if "skmkl" in options.methods:
        X, y = many_levels(9000)
        y = y + X["x1"].to_numpy() * X["x2"].to_numpy()
        skmkl.AutoKernelRegressor().fit(X, y).predict(X[:10])


def compare(options):
    """Every training row of each set. skmkl is fitted with each of --seeds."""
    records = []
    warm_up(options)
    for name, task, X, y in real_tables(options):
        n_train = 9000 if options.quick else len(y) - n_test_rows(y)
        for method in options.methods:
            for seed in options.seeds if method == "skmkl" else [0]:
                records.append(result_of(name, task, X, y, method, n_train, seed, options))
    groups = pd.DataFrame(records).groupby(["set", "method"], sort=False)
    losses, cpu = groups["loss"].agg(geometric_mean).unstack(), groups["cpu"].mean().unstack()
    ranges = groups["loss"].agg(lambda values: 100 * (values.max() / values.min() - 1)).unstack()
    show(pd.concat({"loss": losses, "% between seeds": ranges, "cpu": cpu}, axis=1), 4)
    print("\nTotal processor seconds\n", cpu.sum().round(1).to_string(), sep="")
    if "skmkl" in losses:
        ratios = losses.drop(index="chess_endgame", errors="ignore")
        ratios = ratios.rdiv(ratios["skmkl"], axis=0).agg(geometric_mean)
        print("\nskmkl's loss over each, without chess_endgame\n", ratios.round(3).to_string())


def arena_tables(options):
    """The tables of TabArena that have over 10,000 rows, with their test rows last."""
    options = Namespace(**vars(options) | {"fold": 0})
    for name, is_regression, X, y, is_test in from_folder(options):
        if len(y) > 10_000 and not options.quick:
            order = np.argsort(is_test, kind="stable")
            y = y.astype(float) if is_regression else np.unique(y, return_inverse=True)[1]
            task = "regression" if is_regression else "binary"
            yield name, task, X.iloc[order], y[order], np.count_nonzero(~is_test)


def clock(options):
    """Seconds to fit on all the cores, on each whole training set and on 4,000 of its rows."""
    sets = [(*one, len(one[3]) - n_test_rows(one[3])) for one in real_tables(options)]
    sets += arena_tables(options)
    warm_up(options)
    for most in [1000] if options.quick else [None, 4000]:
        rows = {}
        for name, task, X, y, n_train in sets:
            train, seconds = slice(most or n_train), {}
            for method in options.methods:
                # None is the default of skmkl and LightGBM, and -1 that of CatBoost.
                model, data = METHODS[method](X, task, -1 if method == "catboost" else None, 0)
                seconds[method] = timed(model.fit, data[train], y[train])[1]
            alone = timed(auto_kernel(X, task, 1, 0)[0].fit, X[train], y[train])[1]
            ours = seconds["skmkl"]
            ratios = {f"over {key}": ours / seconds[key] for key in seconds if key != "skmkl"}
            rows[name] = {"rows": len(y[train])} | seconds | ratios | {"gain": alone / ours}
        found = pd.DataFrame(rows).T
        found.loc["geometric mean"] = found.apply(geometric_mean)
        show(found.astype({"rows": int}), 2)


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
    """The serial share of a fit of generated rows, and the gains that Amdahl's law then gives."""
    rows = {}
    warm_up(options)
    for size in [3000] if options.quick else [4000, 30_000]:
        with patch("skmkl._utils.threads._Team.map", CriticalPath()) as path:
            seconds = timed(skmkl.AutoKernelClassifier(n_jobs=2).fit, *generated_table(size))[1]
        serial = 1 - path.saved / seconds
        gains = {f"{count} cores": 1 / (serial + (1 - serial) / count) for count in (2, 8, 32)}
        rows[f"{size:,} rows"] = {"seconds": seconds, "serial": serial} | gains
    show(rows, 2)


def plot_curves(losses, path):
    import matplotlib.pyplot as plt

    names = losses["set"].unique()
    figure, axes = plt.subplots(2, 4, figsize=(11, 5.5), layout="constrained")
    styles = {"skmkl": "C0o-", "catboost": "C1s", "lightgbm": "C2^"}
    for ax, name in zip(axes.ravel(), names, strict=False):
        for method, part in losses[losses["set"] == name].groupby("method", sort=False):
            ax.semilogx(part["rows"], part["loss"], styles[method], label=method, markersize=5)
        ax.set_title(name, fontsize="medium")
        ax.grid(alpha=0.3)
    figure.supxlabel("training rows")
    figure.supylabel("loss on the test rows")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def curve(options):
    """skmkl's loss against the number of training rows, and the boosters' on all of them."""
    records = []
    generated = "1,500 levels", "regression", *many_levels(74_000)
    for name, task, X, y in [*real_tables(options), generated]:
        most = 9000 if options.quick else len(y) - n_test_rows(y)
        sizes = [size for size in CURVE_ROWS if size < 0.8 * most]
        cases = [("skmkl", size) for size in sizes] + [(method, most) for method in options.methods]
        records += [result_of(name, task, X, y, *case, 0, options) for case in cases]
    losses = pd.DataFrame(records)
    for name, part in losses[losses["method"] == "skmkl"].groupby("set", sort=False):
        pairs = (f"{row.rows:,}: {row.loss:.4f}" for row in part.itertuples())
        print(name, *pairs, f"largest rise {part['loss'].pct_change().max():+.2%}", sep="  ")
    if options.output is not None:
        plot_curves(losses, options.output / "learning_curves.png")


def million(options):
    """Generated rows of 20 mixed columns with gaps, at each of --sizes, and 20,000 test rows."""
    rows = {}
    warm_up(options)
    for size in [20_000] if options.quick else options.sizes:
        X, y = generated_table(size + 20_000)
        for method in (method for method in options.methods if method != "skmkl"):
            record = result_of("generated", "binary", X, y, method, size, 0, options, 20_000)
            rows[f"{method}, {size:,}"] = {name: record[name] for name in ("loss", "cpu")}
        if "skmkl" in options.methods:
            model = auto_kernel(X, "binary", None, 0)[0]
            figures = measure(model, X, y, np.arange(size), np.arange(size, len(y)), False)
            rows[f"skmkl, {size:,}"] = figures | {
                "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
                "pickle MB": len(pickle.dumps(model)) / 1e6,
                "one row, ms": 1000 * best_time(lambda: model.predict(X[-1:]), 20),  # noqa: B023
            }
    show(rows, 4)


def labelled_partition(seed, n_rows):
    X, y = generated_table(n_rows, seed)
    return X.assign(label=y)


def dask(options):
    """--dask-rows generated rows, which are made on a cluster of two workers and stay there."""
    import dask.dataframe as dd
    from dask.distributed import Client

    size = 20_000 if options.quick else options.dask_rows
    X, y = generated_table(20_000)
    warm_up(options)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        seeds, meta = range(1, N_PARTITIONS + 1), labelled_partition(0, 100)[:0]
        frame = dd.from_map(labelled_partition, seeds, n_rows=size // N_PARTITIONS, meta=meta)
        frame = frame.persist()
        model = skmkl.AutoKernelClassifier(verbose=1)
        seconds = timed(model.fit, frame.drop(columns="label"), frame["label"])[1]
    figures = {
        "loss": -np.log(model.predict_proba(X)[np.arange(len(y)), y]).mean(),
        "seconds": seconds,
        "client's peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "pickle MB": len(pickle.dumps(model)) / 1e6,
    }
    show({f"{size:,} rows": figures}, 4)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(targets, such as|never saw)")
    run(
        __doc__,
        {part.__name__: part for part in (compare, clock, cores, curve, million, dask)},
        sizes={"nargs": "+", "type": int, "default": [100_000, 1_000_000]},
        sets={"nargs": "+", "help": "names in index.csv; by default, all"},
        methods={"nargs": "+", "choices": list(METHODS), "default": list(METHODS)},
        seeds={"nargs": "+", "type": int, "default": [0, 1, 2]},
        dask_rows={"type": int, "default": 5_000_000},
        threads={"type": int, "default": 1},
        results={"type": Path, "help": "a CSV file that is reused, and appended to"},
        again={"nargs": "+", "choices": list(METHODS), "default": [], "help": "measure afresh"},
        output={"type": Path, "help": "folder for learning_curves.png"},
    )
