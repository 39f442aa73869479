"""Balanced accuracy under class_weight="balanced", beside a balanced SVC.

The sets are the tables of --data-dir whose commonest class is at least three times the rarest.
"""

import numpy as np
import pandas as pd
from common import run, show, table, table_index
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from tables import splits

from skmkl import MultiKernelSVC

MODELS = {
    "SVC": SVC(class_weight="balanced"),
    "default": MultiKernelSVC(class_weight="balanced", bound=None),
    "tail": MultiKernelSVC(class_weight="balanced", scaling="tail", bound=None),
    "C=auto": MultiKernelSVC(class_weight="balanced", C="auto", bound=None),
}


def coding():
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (levels, make_column_selector(dtype_exclude="number")),
    )


def imbalanced_sets(options):
    index = table_index(options)
    names = index.name[index.task.isin(["binary", "multiclass"])]
    for name in names[:2] if options.quick else names:
        X, y = table(f"tables/{name}", options)
        counts = np.unique(y, return_counts=True)[1]
        if counts.max() >= 3 * counts.min():
            yield f"{name}, {counts.max() / counts.min():.0f}:1", X, y


def balanced(options):
    """percent; at most 1,000 training rows, imputed, standardised and one-hot encoded"""
    rows = {}
    for name, X, y in imbalanced_sets(options):
        scores = []
        for _, train, test in splits(y, False, 1000):
            coder = coding().fit(X.iloc[train])
            A, B = coder.transform(X.iloc[train]), coder.transform(X.iloc[test])
            guesses = (model.fit(A, y[train]).predict(B) for model in MODELS.values())
            scores.append([100 * balanced_accuracy_score(y[test], guess) for guess in guesses])
        rows[name] = dict(zip(MODELS, np.mean(scores, axis=0), strict=True))
    show(rows | {"mean": pd.DataFrame(rows).mean(axis=1).to_dict()}, 1)


if __name__ == "__main__":
    run(__doc__, {"balanced": balanced})
