"""AutoKernelSurvival against scikit-survival's ridge Cox model and survival forest."""

import numpy as np
import pandas as pd
from common import Unavailable, geometric_mean, run, show, timed, view_columns
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmkl import AutoKernelSurvival
from skmkl.inspection import association_test, view_significance


def outcomes(events, times):
    return np.array(list(zip(events, times, strict=True)), [("event", bool), ("time", float)])


def cohorts(options):
    """Each one's table and outcomes. Defaults were chosen on every other one."""
    if options.data_dir is None:
        raise Unavailable("Skipped: the cohorts need --data-dir.")
    AutoKernelSurvival().fit(*generated(200, 4, np.random.default_rng(0)))  # loads the loops
    folder = options.data_dir / "survival"
    index = pd.read_csv(folder / "index.csv")
    for name in index["name"][: 2 if options.quick else None]:
        frame = pd.read_csv(folder / f"{name}.csv.gz")
        yield frame.iloc[:, 2:], outcomes(frame["event"], frame["time"])


def splits(X, y):
    """Stratified by event: 70% and at most 700 rows to train, and at most 2,000 to test."""
    n_train = min(int(0.7 * len(y)), 700)
    n_test = min(len(y) - n_train, 2000)
    for seed in range(1 if n_test >= 900 else 2 if n_test >= 250 else 3):
        yield train_test_split(
            X, y, train_size=n_train, test_size=n_test, stratify=y["event"], random_state=seed
        )


def ours(X):
    has_views = all("__" in name for name in X.columns)
    return AutoKernelSurvival(view_columns(X) if has_views else None)


def coded(model):
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    coding = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=levels
    )
    return make_pipeline(coding, model)


def forest(X):
    from sksurv.ensemble import RandomSurvivalForest

    return coded(RandomSurvivalForest(100, min_samples_leaf=10, random_state=0))


def ridge_cox(X):
    from sksurv.linear_model import CoxPHSurvivalAnalysis

    grid = {"coxphsurvivalanalysis__alpha": 4.0 ** np.arange(6)}
    return GridSearchCV(coded(CoxPHSurvivalAnalysis()), grid, cv=3)


def figures(make, X, y):
    """The mean concordance, integrated Brier score and seconds of a fit."""
    from sksurv.metrics import concordance_index_censored, integrated_brier_score

    found = []
    for X_train, X_test, train, test in splits(X, y):
        model, seconds = timed(make(X).fit, X_train, train)
        model = getattr(model, "best_estimator_", model)
        risks = model.predict(X_test)
        times = np.unique(np.quantile(test["time"][test["event"]], np.linspace(0.1, 0.8, 15)))
        curves = np.array([curve(times) for curve in model.predict_survival_function(X_test)])
        concordance = concordance_index_censored(test["event"], test["time"], risks)[0]
        found.append([concordance, integrated_brier_score(y, test, curves, times), seconds])
    return np.mean(found, axis=0)


def peers(options):
    """All three models, fitted side by side."""
    makers = {"skmkl": ours, "ridge Cox": ridge_cox, "forest": forest}
    found = np.array(
        [[figures(make, X, y) for make in makers.values()] for X, y in cohorts(options)]
    )
    rows = {
        name: {
            "concordance": found[:, k, 0].mean(),
            "Brier over Cox's": geometric_mean(found[:, k, 1] / found[:, 1, 1]),
            "seconds": geometric_mean(found[:, k, 2]),
        }
        for k, name in enumerate(makers)
    }
    show(rows, 4)


def generated(n_rows, n_columns, rng):
    X = rng.normal(size=(n_rows, n_columns))
    risks = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] / 2
    times, ends = rng.exponential(np.exp(-risks)), rng.exponential(2, n_rows)
    return X, outcomes(times < ends, np.minimum(times, ends))


def shuffled(options):
    """Shuffled outcomes, with 80 rows and 200 columns: nothing must be found."""
    rng, views = np.random.default_rng(0), {"a": range(100), "b": range(100, 200)}
    scores, p_values = [], {"association_test": [], "p_alone": [], "p_added": []}
    for study in range(1 if options.quick else 300):
        X, y = generated(280, 200, rng)
        y = rng.permutation(y)
        p_values["association_test"] += association_test(X[:80], y[:80], views).p_values.values()
        if study % 10 == 0:
            model = AutoKernelSurvival(views)
            scores.append(model.fit(X[:80], y[:80]).score(X[80:], y[80:]))
            result = view_significance(model, X[:80], y[:80], cv=3)
            p_values["p_alone"] += result.p_alone.values()
            p_values["p_added"] += result.p_added.values()
    print(f"Held-out concordance: {np.mean(scores):.3f}")
    show({name: {"below 0.05": np.mean(np.less(p, 0.05))} for name, p in p_values.items()}, 3)


if __name__ == "__main__":
    run(__doc__, {"peers": peers, "shuffled": shuffled})
