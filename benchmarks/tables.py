"""Raw tables, with nothing tuned: the AutoKernel pair against boosted trees and a forest.

    python benchmarks/tables.py --data-dir FOLDER --results tables.csv

FOLDER/tables holds index.csv, which names each set and its task, and a NAME.csv.gz for each. A set
is split into min(--rows, 0.7 n) training rows and at most 3,000 test rows: once, or twice below 900
test rows, or three times below 250. Above 1,000, --rows leaves out the sets that have fewer. The
loss is the log loss, or the RMSE over the spread of the test targets. Times are for fitting and
predicting, on --threads threads. CatBoost needs many minutes in all, so keep --results.
"""

import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import Unavailable, geometric_mean, run, show, table, table_index, timed
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import shuffle
from threadpoolctl import threadpool_limits

import skmkl

SMALLEST_PROBABILITY = 1e-4
KEY = ["set", "method", "rows", "threads", "seed"]


def text_columns(X):
    return list(X.select_dtypes(exclude="number").columns)


def auto_kernel(name, X, regression, threads):
    estimator = skmkl.AutoKernelRegressor if regression else skmkl.AutoKernelClassifier
    return estimator(n_jobs=threads), X


def catboost(name, X, regression, threads):
    from catboost import CatBoostClassifier, CatBoostRegressor

    levels = text_columns(X)
    # On soybean the default coding of levels runs for minutes.
    options = {"one_hot_max_size": 16} if name == "soybean" else {}
    estimator = CatBoostRegressor if regression else CatBoostClassifier
    model = estimator(
        cat_features=levels, thread_count=threads, verbose=0, allow_writing_files=False, **options
    )
    return model, X.fillna(dict.fromkeys(levels, "missing"))


def boosting(name, X, regression, threads):
    estimator = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
    return estimator(random_state=0), X.astype(dict.fromkeys(text_columns(X), "category"))


def forest(name, X, regression, threads):
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    coding = make_column_transformer(
        (one_hot, make_column_selector(dtype_exclude="number")), remainder="passthrough"
    )
    estimator = RandomForestRegressor if regression else RandomForestClassifier
    return make_pipeline(coding, estimator(300, n_jobs=threads, random_state=0)), X


# Each gives a new model, and the table in the form that the model demands.
METHODS = {"skmkl": auto_kernel, "catboost": catboost, "boosting": boosting, "forest": forest}


def splits(y, regression, max_train):
    """The seed of each split, and the positions of its training and test rows."""
    n_train = min(max_train, int(0.7 * len(y)))
    n_test = min(3000, len(y) - n_train)
    n_splits = 3 if n_test < 250 else 2 if n_test < 900 else 1
    for seed in range(n_splits):
        train, test = train_test_split(
            np.arange(len(y)),
            train_size=n_train,
            random_state=seed,
            stratify=None if regression else y,
        )
        yield seed, train, test[:n_test]


def measure(model, X, y, train, test, regression):
    def fit_and_predict():
        model.fit(X.iloc[train], y[train])
        return (model.predict if regression else model.predict_proba)(X.iloc[test])

    started = time.process_time()
    output, seconds = timed(fit_and_predict)
    times = {"seconds": seconds, "cpu": time.process_time() - started}
    truth = y[test]
    if regression:
        rmse = np.sqrt(np.mean((output - truth) ** 2))
        return {"error": np.nan, "loss": rmse / truth.std(), **times}
    probabilities = np.maximum(output, SMALLEST_PROBABILITY)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return {
        "error": np.mean(output.argmax(axis=1) != truth),
        "loss": -np.log(probabilities[np.arange(len(truth)), truth]).mean(),
        **times,
    }


def save_result(path, record):
    if path is not None:
        pd.DataFrame([record]).to_csv(path, mode="a", header=not path.exists(), index=False)


def saved_results(path):
    if path is None or not path.exists():
        return {}
    return {tuple(row[k] for k in KEY): row for row in pd.read_csv(path).to_dict("records")}


def results_of(name, regression, options):
    """One record for each method and split, measured unless the results file has it."""
    X, y = table(f"tables/{name}", options)
    y = y.astype(float) if regression else np.unique(y, return_inverse=True)[1]
    saved = saved_results(options.results)
    max_train = 200 if options.quick else options.rows
    for method in options.methods:
        for seed, train, test in splits(y, regression, max_train):
            key = (name, method, len(train), options.threads, seed)
            if key in saved and method not in options.again:
                yield saved[key]
                continue
            model, data = METHODS[method](name, X, regression, options.threads)
            with threadpool_limits(options.threads):
                figures = measure(model, data, y, train, test, regression)
            record = dict(zip(KEY, key, strict=True)) | figures
            save_result(options.results, record)
            yield record


def warm_up(regression):
    """Compile the loops, so that the first set's time does not include that."""
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)))
    y = X[0] if regression else X[0] > 0
    auto_kernel("", X, regression, 1)[0].fit(X, y).predict(X)


def summarise(means, regression):
    """Each method against CatBoost: a mean difference, and geometric means of ratios."""
    rows = {}
    for method in means["loss"]:
        ratios = means["loss", method] / means["loss", "catboost"]
        row = {
            "loss ratio": geometric_mean(ratios),
            "worst ratio": ratios.max(),
            "share of sets won": (ratios < 1).mean(),
            "time ratio": geometric_mean(means["seconds", method] / means["seconds", "catboost"]),
            "cpu ratio": geometric_mean(means["cpu", method] / means["cpu", "catboost"]),
        }
        if not regression:
            gains = means["error", "catboost"] - means["error", method]
            row["accuracy, points"] = 100 * gains.mean()
        rows[method] = row
    print("\nAgainst CatBoost")
    show(rows, 3)


def compare(options, tasks):
    index = table_index(options)
    if unknown := set(options.sets or ()) - set(index["name"]):
        raise SystemExit(f"index.csv does not list {sorted(unknown)}. Check --sets.")
    is_large_enough = index["rows"] >= (options.rows if options.rows > 1000 else 0)
    names = index["name"][index["task"].isin(tasks) & is_large_enough].tolist()
    names = [name for name in names if options.sets is None or name in options.sets]
    if not names:
        raise Unavailable("Skipped: --sets names none of these.")
    names = names[:2] if options.quick else names
    regression = tasks == ["regression"]
    if "skmkl" in options.methods:
        warm_up(regression)
    records = [record for name in names for record in results_of(name, regression, options)]
    means = pd.DataFrame(records).pivot_table(
        ["error", "loss", "seconds", "cpu"], index="set", columns="method", sort=False
    )
    show(means, 3)
    if "catboost" in options.methods:
        summarise(means, regression)


def classification(options):
    """Error rate, log loss and seconds."""
    compare(options, ["binary", "multiclass"])


def regression(options):
    """RMSE over the spread of the test targets, and seconds."""
    compare(options, ["regression"])


def compare_on(name, X, y, n_train, options):
    """One split, with the peak memory after each method."""
    train, test = np.arange(n_train), np.arange(n_train, len(y))
    rows = {}
    for method in (method for method in ("skmkl", "catboost") if method in options.methods):
        model, data = METHODS[method](name, X, False, options.threads)
        with threadpool_limits(options.threads):
            rows[f"{method}, {n_train:,} rows"] = measure(model, data, y, train, test, False) | {
                "peak GB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            }
    show(rows, 4)


def magic(options):
    """16,000 training rows of magic."""
    X, y = shuffle(*table("magic", options), random_state=0)
    warm_up(False)
    y = np.unique(y, return_inverse=True)[1]
    compare_on("magic", X, y, 2000 if options.quick else 16_000, options)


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


def generated(options):
    """Generated rows of 20 mixed columns with gaps, at each of --sizes, and 20,000 test rows."""
    warm_up(False)
    for size in [20_000] if options.quick else options.sizes:
        compare_on("generated", *generated_table(size + 20_000), size, options)


if __name__ == "__main__":
    run(
        __doc__,
        {part.__name__: part for part in (classification, regression, magic, generated)},
        sizes={"nargs": "+", "type": int, "default": [100_000, 1_000_000]},
        rows={"type": int, "default": 1000, "help": "most training rows, such as 1000 or 4000"},
        sets={"nargs": "+", "help": "names in index.csv; by default, all"},
        methods={"nargs": "+", "choices": list(METHODS), "default": list(METHODS)},
        threads={"type": int, "default": 1},
        results={"type": Path, "help": "a CSV file that is reused, and appended to"},
        again={"nargs": "+", "choices": list(METHODS), "default": [], "help": "measure afresh"},
    )
