"""Test accuracy and time of the defaults, beside grid searches."""

import numpy as np
import pandas as pd
import peers
from common import (
    CONFIRMED,
    STUDIED,
    binary,
    each_binary,
    geometric_mean,
    multi_view,
    run,
    show,
    splits,
    table,
    timed,
    tuned_svc,
    with_noise,
)
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import (
    load_diabetes,
    make_friedman1,
    make_friedman2,
    make_friedman3,
    make_moons,
)
from sklearn.model_selection import GridSearchCV, ShuffleSplit, StratifiedKFold, cross_val_score
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVR

from skmkl import GaussianWidthSVC, MultiKernelSVC, MultiKernelSVCCV, MultiKernelSVR
from skmkl.kernels import GaussianBank, Spectrum, WeightedDegree


def compare(models, parts):
    """Each model's mean score in percent, and mean seconds to fit, on the same splits."""
    results = []
    for A, a, B, b in parts:
        fits = {name: timed(clone(model).fit, A, a) for name, model in models.items()}
        results.append([[100 * fit.score(B, b), seconds] for fit, seconds in fits.values()])
    return (dict(zip(models, values, strict=True)) for values in np.mean(results, axis=0).T)


def n_splits(options):
    return 1 if options.quick else 5


def auto_views(views, **settings):
    return MultiKernelSVC([(name, "auto", columns) for name, columns in views.items()], **settings)


def one_view(options):
    """the binary sets, standardised, at most 800 training rows; bounds included"""
    MultiKernelSVC().fit(*make_moons(300, noise=0.2))
    GaussianWidthSVC().fit(*make_moons(300, noise=0.2))
    accuracy, seconds = {}, {}
    for name, X, y in each_binary(options):
        models = {
            "grid SVC": tuned_svc(X.shape[1]),
            "default": MultiKernelSVC(),
            "variance": MultiKernelSVC(scaling="variance"),
            "width": GaussianWidthSVC(),
            "CV": MultiKernelSVCCV(),
        }
        label = f"{name}, {min(int(0.7 * len(y)), 800)}"
        accuracy[label], seconds[label] = compare(models, splits(X, y, n_splits(options)))
    accuracy, seconds = pd.DataFrame(accuracy).T, pd.DataFrame(seconds).T
    names = accuracy.index.str.split(",").str[0]
    groups = {"studied": names.isin(STUDIED), "confirmed": names.isin(CONFIRMED)}
    means = {group: accuracy[rows].mean() for group, rows in groups.items()} | {
        "all": accuracy.mean()
    }
    show(pd.concat([accuracy, pd.DataFrame(means).T]))
    gains = seconds.rdiv(seconds["grid SVC"], axis=0)
    large = gains[gains.index.str.endswith(", 800")]
    print("Times faster than the grid search:")
    summary = {
        "geometric mean": gains.apply(geometric_mean),
        "of total time": seconds.sum().iloc[0] / seconds.sum(),
    }
    summary |= {"at 800 rows": large.apply(geometric_mean)} if len(large) else {}
    show(pd.concat([gains, pd.DataFrame(summary).T]), 1)


def path(options):
    """MultiKernelSVCCV beside the same search through GridSearchCV: seconds, one split"""
    ours, rows = MultiKernelSVCCV(), {}
    grid = {"C": ours.Cs, "p": ours.ps}
    models = {
        "path": ours,
        "GridSearchCV": GridSearchCV(MultiKernelSVC(), grid),
        "GridSearchCV, bound=None": GridSearchCV(MultiKernelSVC(bound=None), grid),
    }
    MultiKernelSVC().fit(*make_moons(300, noise=0.2))
    for name, X, y in each_binary(options, ["sonar", "pima", "spambase"]):
        _, rows[name] = compare(models, splits(X, y, 1))
    show(rows)


def views(options):
    """one "auto" entry for each view"""
    rows = {}
    for name in ("heart", "breast_tcga", "protein_fold", "mfeat")[: 1 if options.quick else None]:
        X, y, columns = multi_view(name, options)
        models = {
            "grid SVC": tuned_svc(X.shape[1]),
            "mean kernel": auto_views(
                columns, kernel_weighting="uniform", scaling=None, bound=None
            ),
            "scaled mean": auto_views(columns, kernel_weighting="uniform", bound=None),
            "tail": auto_views(columns, scaling="tail", bound=None),
            "default": auto_views(columns, bound=None),
        }
        rows[name], _ = compare(models, splits(X, y, n_splits(options)))
    show(
        pd.concat([pd.DataFrame(rows).T, pd.DataFrame({"mean": pd.DataFrame(rows).mean(axis=1)}).T])
    )


def noise(options):
    """the importance, in percent, of a view of pure noise beside the real one"""
    rows = {}
    for name, X, y in each_binary(options, ["pima", "wpbc", "heart", "sonar"]):
        rows[name] = {}
        for width in (10, 2000):
            shares = []
            for seed, (A, a, _, _) in enumerate(splits(X, y, 2 * n_splits(options))):
                A, columns = with_noise(A, [width], seed)
                shares.append(auto_views(columns, bound=None).fit(A, a).view_importances_["noise0"])
            rows[name][f"{width} columns"] = 100 * np.mean(shares)
    show(rows, 1)


def features(options):
    """one width for each feature"""
    models = {"single": GaussianWidthSVC(), "per_feature": GaussianWidthSVC(family="per_feature")}
    accuracy, _ = compare(models, splits(*binary("splice_statlog", options), n_splits(options)))
    show({"splice_statlog": accuracy})
    found = 0
    for seed in range(10):
        X, y = make_moons(300, noise=0.2, random_state=seed)
        model = models["per_feature"].fit(with_noise(scale(X), [20], seed)[0], y)
        found += set(np.argsort(model.feature_gammas_)[-2:]) == {0, 1}
    print(f"Two moons with 20 noise columns: the real ones rank first in {found} of 10 draws")


class Himalaya(RegressorMixin, BaseEstimator):
    """Multiple-kernel ridge on the default bank."""

    def fit(self, X, y):
        self.X, self.bank, self.mean = X, GaussianBank().fit(X), y.mean()
        self.model = peers.himalaya_ridge(np.moveaxis(self.bank(X), -1, 0).copy(), y - self.mean)
        return self

    def predict(self, X):
        return self.model.predict(np.moveaxis(self.bank(X, self.X), -1, 0)) + self.mean


def regression_sets(options):
    X, y = table("abalone", options)
    yield "abalone", pd.get_dummies(X).to_numpy(dtype=float), y.astype(float)
    if not options.quick:
        yield "diabetes", *load_diabetes(return_X_y=True)
        yield "Friedman 1", *make_friedman1(3500, noise=1, random_state=0)
        yield "Friedman 2", *make_friedman2(3500, noise=125, random_state=0)
        yield "Friedman 3", *make_friedman3(3500, noise=0.1, random_state=0)


def regression(options):
    """R2, then seconds; at most 1,000 training rows, features and target standardised"""
    MultiKernelSVR().fit(*make_friedman1(300))
    scores, seconds = {}, {}
    for name, X, y in regression_sets(options):
        models = {
            "default": MultiKernelSVR(),
            "squared_error": MultiKernelSVR(loss="squared_error"),
            "C=1": MultiKernelSVR(C=1),
            "grid SVR": GridSearchCV(SVR(), tuned_svc(X.shape[1]).param_grid),
        } | ({"himalaya": Himalaya()} if peers.installed("himalaya") else {})
        count, size = (1, 300) if options.quick else (3, min(1000, int(0.7 * len(y))))
        y, parts = scale(y), []
        for train, test in ShuffleSplit(count, train_size=size, random_state=0).split(X):
            Z = StandardScaler().fit(X[train]).transform(X)
            parts.append((Z[train], y[train], Z[test], y[test]))
        scores[name], seconds[name] = compare(models, parts)
    show(pd.DataFrame(scores).T / 100, 3)
    show(seconds)


def sequences(options):
    """promoters from raw strings, 10 folds"""
    X, y = table("promoters", options)
    model = MultiKernelSVC([Spectrum(k) for k in (3, 4, 5)] + [WeightedDegree()])
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    rows = {"list": list(X.iloc[:, 0]), "table": X}
    show(
        {
            "accuracy": {
                form: 100 * cross_val_score(model, A, y, cv=folds).mean()
                for form, A in rows.items()
            }
        }
    )


if __name__ == "__main__":
    parts = [one_view, path, views, noise, features, regression, sequences]
    run(__doc__, {part.__name__: part for part in parts})
