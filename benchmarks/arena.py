"""TabArena's tables, with nothing tuned: our error, time and place among its published methods.

    python benchmarks/arena.py --data-dir FOLDER

TabArena (Erickson et al., 2025) is a public benchmark. Its Lite protocol trains on two thirds of a
table and tests on the first fold. The error is 1 - AUC for two classes, the log loss for more, and
the RMSE for numbers.

FOLDER/arena holds index.csv, with each table's `name`, `tabarena_name` and `task`; a NAME.csv.gz of
the features, `fold` and `label`; and published.csv, with the columns `name`, `method`, `error` and
`train_seconds`. Without --data-dir the tables and their folds come from OpenML, and the places need
--published, a file of that form whose names are TabArena's.
"""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, geometric_mean, show, warm_up
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from skmkl import AutoKernelClassifier, AutoKernelRegressor

OPENML_SUITE = "tabarena-v0.1"
REFERENCE = "CAT default"
# The abbreviations of the boosters in TabArena's results.
BOOSTERS = "CAT", "GBM", "XGB", "EBM", "PB"


def from_folder(options):
    """Each table's name, task, rows, targets, and the mask of its test rows."""
    folder = options.data_dir / "arena"
    for row in pd.read_csv(folder / "index.csv").itertuples():
        if options.sets is None or row.name in options.sets:
            X = pd.read_csv(folder / f"{row.name}.csv.gz")
            y, folds = X.pop("label").to_numpy(), X.pop("fold").to_numpy()
            yield row.name, row.task == "regression", X, y, folds == options.fold


def from_openml(options):
    """The same for TabArena's own suite, whose tasks have the folds. It needs `openml`."""
    import openml

    for task_id in openml.study.get_suite(OPENML_SUITE).tasks:
        task = openml.tasks.get_task(task_id)
        data = task.get_dataset()
        if options.sets is None or data.name in options.sets:
            X, y, *_ = data.get_data(target=task.target_name)
            test = task.get_train_test_split_indices(fold=options.fold, repeat=0)[1]
            is_regression = task.task_type == "Supervised Regression"
            yield data.name, is_regression, X, y.to_numpy(), np.isin(np.arange(len(y)), test)


def measure(is_regression, X, y, is_test, threads):
    """The error on the test rows, and the processor's seconds to fit and to predict."""
    y = y.astype(float) if is_regression else np.unique(y, return_inverse=True)[1]
    model = (AutoKernelRegressor if is_regression else AutoKernelClassifier)(n_jobs=threads)
    started = time.process_time()
    model.fit(X[~is_test], y[~is_test])
    fitted = time.process_time()
    output = (model.predict if is_regression else model.predict_proba)(X[is_test])
    seconds = {"fit, s": fitted - started, "predict, s": time.process_time() - fitted}
    if is_regression:
        error = root_mean_squared_error(y[is_test], output)
    elif output.shape[1] == 2:
        error = 1 - roc_auc_score(y[is_test], output[:, 1])
    else:
        error = log_loss(y[is_test], output, labels=model.classes_)
    return {"rows": len(y), "error": error} | seconds


def compare(ours, published):
    """Print our place on each table, and beside the methods that were published on all of them."""
    errors = published.pivot(index="name", columns="method", values="error").reindex(ours.index)
    seconds = published.pivot(index="name", columns="method", values="train_seconds")
    ours["over CatBoost's"] = ours["error"] / errors[REFERENCE]
    ours["place"] = 1 + errors.lt(ours["error"], axis=0).sum(axis=1)
    ours["of"] = 1 + errors.count(axis=1)
    show(ours.astype({"rows": int}), 3)

    errors["skmkl"], seconds["skmkl"] = ours["error"], ours["fit, s"]
    complete = errors.dropna(axis=1)
    # A method is compared with the other published ones, and never with itself or with skmkl.
    others = {name: errors.drop(columns=list({name, "skmkl"})) for name in complete}
    summary = pd.DataFrame(
        {
            "over CatBoost's": complete.div(errors[REFERENCE], axis=0).apply(geometric_mean),
            "beats": {
                name: (rest.gt(errors[name], axis=0).sum(axis=1) / rest.count(axis=1)).mean()
                for name, rest in others.items()
            },
            "fit, s": seconds.loc[ours.index, complete.columns].apply(geometric_mean),
        }
    ).sort_values("over CatBoost's")
    summary["place"] = np.arange(1, len(summary) + 1)
    is_shown = summary.index.str.startswith(BOOSTERS) | (
        summary["place"] <= summary.at["skmkl", "place"]
    )
    print(f"\nThe {len(summary)} methods that have every table: those ahead of skmkl, and boosters")
    show(summary[is_shown], 3)


def main():
    options = arguments(
        __doc__,
        sets={"nargs": "+", "help": "the tables' names; by default, all"},
        fold={"type": int, "default": 0, "help": "only fold 0 has published results"},
        threads={"type": int, "default": 1},
        published={"type": Path, "help": "the published errors; by default, those in --data-dir"},
    )
    warnings.simplefilter("ignore", UserWarning)
    warm_up(3000)
    rows = {}
    for name, *table in (from_openml if options.data_dir is None else from_folder)(options):
        rows[name] = measure(*table, options.threads)
        if options.quick and len(rows) == 2:
            break
    if not rows:
        raise SystemExit("--sets names none of the tables.")
    ours, published = pd.DataFrame(rows).T, options.published
    if published is None and options.data_dir is not None:
        published = options.data_dir / "arena" / "published.csv"
    if published is None or options.fold != 0:
        show(ours, 4)
    else:
        compare(ours, pd.read_csv(published))


if __name__ == "__main__":
    main()
