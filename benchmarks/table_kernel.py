"""The "table" bank beside Gaussians: one view, several, rare classes, planted columns and noise."""

import warnings

import numpy as np
import pandas as pd
from common import Unavailable, each_binary, run, show, splits, table, view_columns
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from tables import measure
from tables import splits as table_splits

from skmkl import AutoKernelClassifier, MultiKernelSVC

MULTI_VIEW = [
    "breast_tcga_train",
    "protein_fold_train",
    "mfeat",
    "tables/rosmap",
    "tables/wikipedia_articles",
    "tables/msrc_v1",
]
# The rarest class has under a fifth of the rows, and under a third of an equal share.
IMBALANCED = [
    "bank_marketing",
    "iranian_churn",
    "online_shoppers",
    "sick",
    "oil_spill",
    "hiva",
    "steel_plates",
    "page_blocks",
]


def show_with_mean(rows, decimals=2):
    frame = pd.DataFrame(rows).T
    frame.loc["mean"] = frame.mean()
    show(frame, decimals)


def labelled(names, options):
    if options.data_dir is None:
        raise Unavailable("Skipped: these sets need --data-dir.")
    for name in names[:1] if options.quick else names:
        X, y = table(name, options)
        yield name.removeprefix("tables/"), X, np.unique(y, return_inverse=True)[1]


def binary(options):
    """accuracy on the twelve binary sets, with at most 800 training rows"""
    rows = {}
    for name, X, y in each_binary(options):
        scores = []
        for A, a, B, b in splits(X, y, options.splits, standardise=False):
            default = make_pipeline(StandardScaler(), MultiKernelSVC(bound=None))
            scores.append([m.fit(A, a).score(B, b) for m in (AutoKernelClassifier(), default)])
        rows[name] = dict(
            zip(["AutoKernel", "MultiKernelSVC"], 100 * np.mean(scores, 0), strict=True)
        )
    show_with_mean(rows)


def views(options):
    """a "table" bank for each view, and "auto" views that are standardised and calibrated"""
    rows = {}
    for name, X, y in labelled(MULTI_VIEW, options):
        columns = view_columns(X)
        gaussians = MultiKernelSVC([(key, "auto", own) for key, own in columns.items()], bound=None)
        calibrated = CalibratedClassifierCV(gaussians, cv=3, ensemble=False)
        models = {
            "table": AutoKernelClassifier(columns),
            "auto": make_pipeline(StandardScaler(), calibrated),
        }
        records = [
            {
                f"{key} {figure}": value
                for key, model in models.items()
                for figure, value in measure(model, X, y, train, test, False).items()
                if figure != "seconds"
            }
            for _, train, test in list(table_splits(y, False, 500))[: options.splits]
        ]
        rows[name] = pd.DataFrame(records).mean()
    show_with_mean(rows, 3)


def by_hand(model):
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    coding = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=levels
    )
    return make_pipeline(coding, model)


def balanced(options):
    """balanced accuracy with class_weight="balanced", with at most 1,000 training rows"""
    models = {
        "AutoKernel": AutoKernelClassifier(class_weight="balanced"),
        "MultiKernelSVC": by_hand(MultiKernelSVC(class_weight="balanced", bound=None)),
        "SVC": by_hand(SVC(class_weight="balanced")),
    }
    rows = {}
    for name, X, y in labelled([f"tables/{name}" for name in IMBALANCED], options):
        scores = [
            [
                balanced_accuracy_score(
                    y[test], m.fit(X.iloc[train], y[train]).predict(X.iloc[test])
                )
                for m in models.values()
            ]
            for _, train, test in table_splits(y, False, 1000)
        ]
        rows[name] = dict(zip(models, 100 * np.mean(scores, axis=0), strict=True))
    show_with_mean(rows)


def planted(options):
    """five planted columns among 100 on 1,000 rows, two of them acting only together"""
    found = []
    for seed in range(2 if options.quick else 10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1000, 100))
        score = X[:, 0] + np.sin(2 * X[:, 1]) + 1.5 * (np.abs(X[:, 2]) - 0.8) + X[:, 3] * X[:, 4]
        model = AutoKernelClassifier().fit(X, 2 * score + rng.logistic(size=1000) > 0)
        found.append(set(np.argsort(-model.feature_importances_)[:5]) == set(range(5)))
    print(f"They are the top five of feature_importances_ in {sum(found)} draws of {len(found)}.")


def noise(options):
    """labels that are independent of the columns, where the least log loss is 0.693"""
    rows = {}
    for shape in [(100, 300), (100, 10), (300, 15), (1000, 40)]:
        records = []
        for seed in range(options.splits):
            X = np.random.default_rng(seed).normal(size=(shape[0] + 2000, shape[1]))
            model = AutoKernelClassifier().fit(X[: shape[0]], np.arange(shape[0]) % 2)
            chances = model.predict_proba(X[shape[0] :])
            records.append(
                {
                    "log loss": -np.log(chances).mean(),
                    "mean distance from 0.5": np.abs(chances - 0.5).mean(),
                    "top importance over mean": model.feature_importances_.max() * shape[1],
                }
            )
        rows["{} rows, {} columns".format(*shape)] = pd.DataFrame(records).mean()
    show(rows, 3)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The least populated class")
    run(
        __doc__,
        {part.__name__: part for part in (binary, views, balanced, planted, noise)},
        splits={"type": int, "default": 3, "help": "the most splits or draws of each set"},
    )
