"""Whether the bounds hold, how tight they are, and how well each criterion selects."""

import warnings

import numpy as np
import pandas as pd
from common import BINARY, binary, each_binary, geometric_mean, run, show, splits, table, timed
from joblib import Parallel, delayed
from sklearn import datasets
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV, ParameterGrid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import (
    BoundScorer,
    CertifiedClassifier,
    FullSampleSplit,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVCCV,
)
from skmkl.kernels import RBF, Laplacian, PerFeature, Transformed


def _trial(seed, random_labels):
    """A random distribution and model: the bound and the test error, raw and with a scaler."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    signed, n_classes = rng.random() < 0.03, 2 if random_labels else pick(2, 2, 2, 3, 4)
    n, width = 40 if signed else pick(100, 250, 500), pick(2, 2, 5)
    shares = (
        np.ones(n_classes) if random_labels else pick(1, 1, 0.25) ** (np.arange(n_classes) == 0)
    )
    y = rng.choice(n_classes, n + 4000, p=shares / shares.sum())
    centres = rng.normal(size=(n_classes, 2, width)) * pick(1, 3, 6)
    X = (centres[y, rng.integers(2, size=len(y))] + rng.normal(size=(len(y), width))) / 3
    flipped = rng.random(len(y)) < (1 if random_labels else pick(0, 0, 0.1, 0.3))
    y = np.where(flipped, rng.integers(n_classes, size=len(y)), y)
    y[:n_classes] = np.arange(n_classes)  # every label is in classes_
    kernels = pick(
        "auto", "auto", [RBF(1.0)], ["linear", "poly", RBF(2.0)], [PerFeature(Laplacian(1.0))]
    )
    model = MultiKernelSVC(
        kernels,
        C=pick(0.01, 0.1, 0.1, 1, 10),
        p=1 if signed else pick(1, 1, 2, np.inf),
        scaling="variance" if signed else pick("auto", "variance", None),
        loss="hinge" if signed else pick("hinge", "hinge", "squared_hinge"),
        positive=not signed,
        multi_class=pick("ovo", "ovr"),
        share_weights=not signed,
        n_draws=24,
        random_state=seed,
    )
    weights = pick(None, None, (rng.random(n) < 0.7) | (np.arange(n) < n_classes))
    results = []
    for Z in X, StandardScaler().fit(X[:n]).transform(X):
        model.fit(Z[:n], y[:n], weights)
        results.append([model.generalization_bound_, 1 - model.score(Z[n:], y[n:])])
    return results


def coverage(options):
    """random distributions and models, delta = 0.05, 4,000 test rows each"""
    rows = {}
    for labels, count in ("real", options.trials or 300), ("random", 100):
        seeds = range(count // 50 if options.quick else count)
        trials = np.array(
            Parallel(1 if options.quick else -1)(
                delayed(_trial)(seed, labels == "random") for seed in seeds
            )
        )
        for name, (bound, error) in zip(
            ["raw", "with a scaler"], trials.transpose(1, 2, 0), strict=True
        ):
            rows[f"{labels} labels, {name}"] = {
                "fits": len(bound),
                "below 1": (bound < 1).sum(),
                "below 0.5": (bound < 0.5).sum(),
                "below the error": (bound < error).sum(),
                "least slack": (bound - error).min(),
                "least bound": bound.min(),
            }
    show(rows, 3)


def real_sets(options):
    for name in ["iris"] if options.quick else ["breast_cancer", "iris", "wine", "digits"]:
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    if not options.quick:
        for name in BINARY:
            if name not in ("wpbc", "breast_cancer_wisconsin"):
                yield name, *binary(name, options)
        X, y = table("vehicle", options)
        yield "vehicle", X.to_numpy(float), y


def tightness(options):
    """the default bound and the estimate beside the test error, on up to 1,000 training rows"""
    records = []
    for name, X, y in real_sets(options):
        for A, a, B, b in splits(X, y, 1 if options.quick else 3, max_train=1000):
            for model in MultiKernelSVC().fit(A, a), GaussianWidthSVC().fit(A, a):
                figures = {"bound": model.generalization_bound_, "span": model.bounds_.span}
                figures["error"] = 1 - model.score(B, b)
                records.append({"set": name, "model": type(model).__name__, **figures})
    means = pd.DataFrame(records).pivot_table(index="set", columns="model", sort=False)
    means.loc["mean"] = means.mean()
    show(means, 3)


def selection(options):
    """test accuracy when each criterion chooses C and the bank"""
    grid = {"C": [0.1, 1, 10], "kernels": ["auto", ["linear"]]}
    criteria = {
        name: BoundScorer(name, n_candidates=2)
        for name in ("span", "generalization", "pac_bayes", "chaos")
    }
    accuracy, seconds = {}, {}
    MultiKernelSVC().fit(*make_moons(300, noise=0.2))
    for name, X, y in each_binary(options):
        results, times = [], []
        for A, a, B, b in splits(X, y, 1 if options.quick else 3):
            searches = {
                "5 folds": GridSearchCV(MultiKernelSVC(bound=None), grid),
                "span": GridSearchCV(
                    MultiKernelSVC(), grid, scoring=BoundScorer(), cv=FullSampleSplit()
                ),
            }
            times.append({label: timed(search.fit, A, a)[1] for label, search in searches.items()})
            fits = [MultiKernelSVC(**point).fit(A, a) for point in ParameterGrid(grid)]
            tests = 100 * np.array([fit.score(B, b) for fit in fits])
            chosen = {
                label: np.argmax([scorer(fit) for fit in fits])
                for label, scorer in criteria.items()
            }
            chosen["corollary_4"] = np.argmin([fit.bounds_.corollary_4 for fit in fits])
            chosen = {"best": tests.argmax(), "5 folds": searches["5 folds"].best_index_} | chosen
            results.append({label: tests[k] for label, k in chosen.items()})
        accuracy[name], seconds[name] = pd.DataFrame(results).mean(), pd.DataFrame(times).mean()
    if not accuracy:
        return
    accuracy, seconds = pd.DataFrame(accuracy).T, pd.DataFrame(seconds).T
    show({"accuracy": accuracy.mean(), "regret": accuracy["best"].mean() - accuracy.mean()})
    show({"time over the span's": seconds.div(seconds["span"], axis=0).apply(geometric_mean)})


def _gene_sets(width, count, rng):
    size = min(width, 5)
    return [(f"set {k}", "linear", rng.choice(width, size, replace=False)) for k in range(count)]


def _shuffled_trial(seed):
    """A random estimator, kernel, p and Pipeline, on labels that are coin flips."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    n = pick(40, 60, 100)
    X, y = rng.normal(size=(n, int(n * pick(0.2, 1, 5, 20)))), rng.permutation(n) % 2
    step = pick(None, None, None, StandardScaler(), SelectKBest(k=8), LinearDiscriminantAnalysis())
    width = X.shape[1] if step is None else clone(step).fit_transform(X, y).shape[1]
    kernels = pick(
        "auto",
        "table",
        ["linear", "rbf", "poly"],
        RBF(1.0),
        PerFeature("linear") if width <= 500 else "linear",
        _gene_sets(width, pick(3, 10, 100), rng),
        Transformed(SelectKBest(k=min(width, 8))),
        Transformed(StandardScaler()),
    )
    p, common = pick(1, 1, 1.5, 2), {"n_draws": 24, "random_state": seed}
    model = pick(
        MultiKernelSVC(kernels, p=p, C=pick(0.1, 1, 10, "auto"), **common),
        MultiKernelSVC(kernels, p=p, loss=pick("hinge", "logistic"), **common),
        MultiKernelSVC(kernels, C=pick(0.1, 100), approximation_rank=30, **common),
        MultiKernelSVC(kernels, kernel_weighting=pick("uniform", "alignment", "easymkl"), **common),
        MultiKernelSVCCV(kernels, Cs=[0.3, 3], ps=[p], cv=pick("span", 3), **common),
        GaussianWidthSVC(
            family=pick("single", "mixture", "per_feature") if width <= 300 else "single", **common
        ),
    )
    whole = model if step is None else make_pipeline(step, model)
    whole.fit(X, y)
    figures = {"BoundScorer()": -BoundScorer()(whole, X, y)}
    if step is None:  # after a fitted step, the training rows give no guarantee
        figures["guarantee"] = model.generalization_bound_
    if not isinstance(step, SelectKBest | LinearDiscriminantAnalysis):
        figures[f"bounds_.span, by {model.bounds_.span_method}"] = model.bounds_.span
        if isinstance(model, MultiKernelSVCCV):
            figures[f"1 - best_score_, cv={model.cv}"] = 1 - model.best_score_
    unbounded = clone(model).set_params(bound=None)
    wrapped = CertifiedClassifier(
        make_pipeline(step or "passthrough", unbounded), random_state=seed
    )
    figures["certified guarantee"] = wrapped.fit(X, y).generalization_bound_
    return figures


def shuffled(options):
    """every figure on shuffled labels, with up to 20 times more columns than rows"""
    warnings.simplefilter("ignore")
    trials = pd.DataFrame(map(_shuffled_trial, range(4 if options.quick else 320)))
    summary = trials.agg(["count", "mean", "min"]).T
    show(summary.assign(**{"share below 0.5": (trials < 0.5).sum() / trials.count()}), 3)


def _dependent_rows(kind, rng):
    """Training rows of one kind, and new rows from the population that they stand for."""
    if kind.startswith("sorted"):
        X = rng.uniform(size=(4312, 2))
        y = (X[:, 1] > 0.5) ^ (rng.random(len(X)) < 0.3 * X[:, 0])
        order = np.argsort(y[:312] if "label" in kind else X[:312, 0], kind="stable")
        return X[order], y[order], X[312:], y[312:]
    width = rng.choice([5, 30])
    X, y = rng.normal(size=(100, width)), rng.integers(2, size=100)
    rows = {
        "repeated": np.arange(600) % 40,
        "resampled": rng.integers(100, size=400),
        "one class oversampled": np.r_[:100, np.repeat(np.flatnonzero(y), 8)],
        "groups of 10": np.arange(400) // 10,
        "groups of 40": np.arange(800) // 40,
    }[kind]
    jitter = rng.choice([0.01, 0.1, 0.3]) if kind.startswith("groups") else 0
    return X[rows] + jitter * rng.normal(size=(len(rows), width)), y[rows], None, None


def dependent(options):
    """how often the bound from the training rows is false, on rows that repeat or are sorted"""
    kinds = ["repeated", "resampled", "one class oversampled", "groups of 10", "groups of 40"]
    models = [MultiKernelSVC(), MultiKernelSVC(C=10, loss="logistic"), GaussianWidthSVC(C=1.0)]
    warnings.simplefilter("ignore")
    rows = {}
    for kind in [*kinds, "sorted by a column", "sorted by label"]:
        bounds, errors = [], []
        for seed in range(options.trials or (1 if options.quick else 90)):
            X, y, X_new, y_new = _dependent_rows(kind, np.random.default_rng(seed))
            model = models[seed % len(models)].fit(X, y)
            bounds.append(model.generalization_bound_)
            errors.append(0.5 if X_new is None else 1 - model.score(X_new, y_new))
        rows[kind] = {
            "false": np.mean(np.less(bounds, errors)),
            "withheld or 1": np.mean(np.equal(bounds, 1)),
            "least bound": min(bounds),
        }
    show(rows, 3)


if __name__ == "__main__":
    parts = coverage, tightness, selection, shuffled, dependent
    run(
        __doc__,
        {part.__name__: part for part in parts},
        trials={"type": int, "help": "fits in each setting of coverage (300) or dependent (90)"},
    )
