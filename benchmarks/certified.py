"""Whether the certified wrappers' statements hold, how tight they are, and what they cost."""

import warnings

import numpy as np
import pandas as pd
from common import run, show, table, table_index
from scipy.stats import norm
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from skmkl import CertifiedClassifier, CertifiedRegressor, MultiKernelSVC

# Class c has a share PRIORS[c] of the draws, and x is normal around CENTRES[c] with variance 1.
PRIORS, CENTRES = np.array([0.7, 0.3]), np.array([-0.8, 0.8])
# A group has one label and GROUP_SIZES[label] rows, which share this much of their variance.
GROUP_SIZES, SHARED = np.array([3, 9]), 0.8
SINGLE = np.array([1, 1])


class Midpoint(ClassifierMixin, BaseEstimator):
    """A threshold halfway between two classes' means, whose true figures are normal integrals."""

    def fit(self, X, y):
        self.classes_ = np.array([0, 1])
        self.threshold_ = (X[y == 0].mean() + X[y == 1].mean()) / 2
        return self

    def predict(self, X):
        return (X[:, 0] > self.threshold_).astype(int)


def _noise(rng, groups):
    """Standard normal values, correlated within each group."""
    shared = rng.normal(size=groups.max() + 1)[groups]
    return np.sqrt(SHARED) * shared + np.sqrt(1 - SHARED) * rng.normal(size=len(groups))


def _true_figures(threshold, priors, sizes):
    """A new group's expected error rate, recalls and precisions. A row is a group of one."""
    recall = norm.cdf(np.array([1, -1]) * (threshold - CENTRES))
    shifts, weights = np.polynomial.hermite_e.hermegauss(80)
    means = CENTRES[:, None] + np.sqrt(SHARED) * shifts
    below = norm.cdf((threshold - means) / np.sqrt(1 - SHARED))
    precision = []
    for label, called in enumerate([below, 1 - below]):
        # A group's calls are all right or all wrong, so count the groups that have a call.
        has_call = priors * ((1 - (1 - called) ** sizes[:, None]) @ weights)
        precision.append(has_call[label] / has_call.sum())
    return 1 - priors @ recall, recall, np.array(precision)


def _trial(seed, n_draws, sizes, pass_groups):
    """Whether each statement is false, on one sample."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(2, n_draws, p=PRIORS)
    groups = np.repeat(np.arange(n_draws), sizes[labels])
    given, y = groups if pass_groups else None, labels[groups]
    X = (CENTRES[y] + _noise(rng, groups))[:, None]
    model = CertifiedClassifier(Midpoint(), random_state=seed).fit(X, y, groups=given)
    # Without groups the statements are about a new row, and large groups supply more of those.
    draws = (PRIORS, sizes) if pass_groups else (PRIORS * sizes / (PRIORS @ sizes), SINGLE)
    error, recall, precision = _true_figures(model.estimator_.threshold_, *draws)
    failed = {
        "error": error > model.generalization_bound_,
        "recall": (recall < list(model.bounds_.recall.values())).any(),
        "precision": (precision < list(model.bounds_.precision.values())).any(),
    }
    failed["recall or precision"] = failed["recall"] or failed["precision"]

    X = rng.normal(size=(len(groups), 1))
    model = CertifiedRegressor(LinearRegression(), random_state=seed)
    line = model.fit(X, X[:, 0] + _noise(rng, groups), groups=given).estimator_
    ends = line.intercept_ + np.array([-model.radius_, model.radius_])
    low, high = norm.cdf(ends, scale=np.hypot(1, line.coef_[0] - 1))
    return failed | {"intervals": high - low < model.coverage}


def simulation(options):
    """the share of 1,000 trials in which each statement is false, at delta = 0.05"""
    settings = {
        "200 rows": (200, SINGLE, False),
        "1,000 rows": (1000, SINGLE, False),
        "400 groups": (400, GROUP_SIZES, True),
        "400 groups, not declared": (400, GROUP_SIZES, False),
    }
    seeds = range(5 if options.quick else 1000)
    rows = {
        name: pd.DataFrame([_trial(seed, *setting) for seed in seeds]).mean()
        for name, setting in settings.items()
    }
    show(rows, 4)


def _noise_trial(seed, kind, n_levels):
    """Whether each wrapper's statement is false on 200 rows of noise, copied in some way."""
    rng = np.random.default_rng(seed)

    def features(count):
        if n_levels is None:
            return rng.normal(size=(count, 4))
        return rng.integers(2, size=(count, round(np.log2(n_levels))))

    X, labels, targets = features(200), rng.integers(2, size=200), rng.normal(size=200)
    rows = {
        "sorted": np.lexsort((targets, labels)),
        "resampled to 800": rng.integers(200, size=800),
    }.get(kind, np.repeat(np.arange(200), 4))
    X, groups = X[rows], rows if kind.endswith("groups") else None
    if kind.startswith("near"):
        X = X + 0.01 * rng.normal(size=X.shape)
    classifier = CertifiedClassifier(DecisionTreeClassifier(random_state=0))
    regressor = CertifiedRegressor(DecisionTreeRegressor(random_state=0))
    low, high = regressor.fit(X, targets[rows], groups=groups).predict_interval(features(1000)).T
    return {
        "error": classifier.fit(X, labels[rows], groups=groups).generalization_bound_ < 0.5,
        "intervals": np.mean(norm.cdf(high) - norm.cdf(low)) < regressor.coverage,
        "withheld": bool(classifier.bounds_.unmet),
    }


def copied_noise(options):
    """the share of the trials in which each statement is false on copied or sorted noise"""
    warnings.filterwarnings("ignore", ".*near copies")
    kinds = ["sorted", "resampled to 800", "near copies"]
    settings = {kind: (kind, None) for kind in [*kinds, "near copies, groups"]}
    for n_levels in 128, 8:
        settings[f"resampled to 800, {n_levels:,} possible rows"] = "resampled to 800", n_levels
    seeds = range(2 if options.quick else options.trials)
    rows = {
        name: pd.DataFrame([_noise_trial(seed, *setting) for seed in seeds]).mean()
        for name, setting in settings.items()
    }
    show(rows, 3)


def _pipeline():
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (levels, make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, MultiKernelSVC(bound=None))


def _measure(X, y, seed):
    n_train = min(1000, int(0.7 * len(y)))
    # A stratified sample would not be independent draws.
    A, B, a, b = train_test_split(
        X, y, train_size=n_train, test_size=min(len(y) - n_train, 3000), random_state=seed
    )
    model = CertifiedClassifier(_pipeline()).fit(A, a)
    return {
        "rows": n_train,
        "bound": model.generalization_bound_,
        "error": 1 - model.score(B, b),
        "error, all rows": 1 - _pipeline().fit(A, a).score(B, b),
    }


def tables(options):
    """the bound beside the test error at up to 1,000 rows, with the preprocessing inside"""
    index = table_index(options)
    names = index.name[index.task.isin(["binary", "multiclass"])]
    warnings.filterwarnings("ignore", "Skipping features without any observed values")
    rows = {}
    for name in names[:2] if options.quick else names:
        X, y = table(f"tables/{name}", options)
        seeds = range(1 if options.quick else 2)
        rows[name] = pd.DataFrame([_measure(X, y, seed) for seed in seeds]).mean()
    sets = pd.DataFrame(rows).T
    sets["bound - error"] = sets["bound"] - sets["error"]
    sets["bound / error"] = sets["bound"] / sets["error"]
    sets["points lost"] = 100 * (sets["error"] - sets["error, all rows"])
    show(sets, 3)
    parts = {"all sets": sets, "sets with 1,000 rows": sets[sets["rows"] == 1000]}
    summary = {
        name: {
            "sets": len(part),
            "mean bound - error": part["bound - error"].mean(),
            "median bound / error": part["bound / error"].median(),
            "mean points lost": part["points lost"].mean(),
        }
        for name, part in parts.items()
    }
    show(summary, 3)


if __name__ == "__main__":
    run(
        __doc__,
        {part.__name__: part for part in (simulation, copied_noise, tables)},
        trials={"type": int, "default": 400, "help": "trials in each setting of copied_noise"},
    )
