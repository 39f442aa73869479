"""Quantiles, counts, adaptive intervals and sets, beside their peers.

    python benchmarks/uncertainty.py --data-dir FOLDER

The quantiles and intervals are measured on the regression sets of tables.py, with its splits.
"""

import warnings

import numpy as np
import pandas as pd
import peers
from common import geometric_mean, run, show, table, table_index, timed
from scipy.stats import norm
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from tables import catboost, splits, warm_up

from skmkl import AutoKernelClassifier, AutoKernelRegressor, CertifiedClassifier, CertifiedRegressor

LEVELS = [0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95]
COUNTS = ["counts/medical_costs", "large/survey_incomes"]
COUNTS += [f"tables/{name}" for name in ("doctor_visits", "bikeshare", "hotel_rates")]


def real_splits(options, tasks):
    index = table_index(options)
    for row in index[index["task"].isin(tasks)][: 2 if options.quick else None].itertuples():
        (X, y), regression = table(f"tables/{row.name}", options), row.task == "regression"
        y = y.astype(float) if regression else np.unique(y, return_inverse=True)[1]
        for _, train, test in splits(y, regression, 1000):
            yield row, X.iloc[train], y[train], X.iloc[test], y[test]


def summarise(records, ratios):
    frame = pd.DataFrame(records).groupby("set", sort=False).mean()
    frame.loc["geometric mean"] = frame[ratios].apply(geometric_mean)
    show(frame, 3)


def pinball(y, found):
    return np.mean([mean_pinball_loss(y, found[:, k], alpha=a) for k, a in enumerate(LEVELS)])


def quantiles(options):
    """the pinball loss over a quantile forest's and a constant width's, and the central 90%"""
    warm_up(True)
    records = []
    for row, A, a, B, b in real_splits(options, ["regression"]):
        model = AutoKernelRegressor().fit(A, a)
        found, seconds = timed(model.predict_quantiles, B, LEVELS)
        constant = model.predict(B)[:, None] + np.quantile(
            model._model.link.noise.residuals, LEVELS
        )
        loss = pinball(b, found)
        records.append(
            {
                "set": row.name,
                "over the forest": loss / b.std() / row.forest_pinball,
                "over constant": loss / pinball(b, constant),
                "coverage": np.mean((found[:, 0] <= b) & (b <= found[:, -1])),
                "seconds": seconds,
            }
        )
    summarise(records, ["over the forest", "over constant"])


def counts(options):
    """the Poisson deviance over CatBoost's, and the predicted total over the real one"""
    records = []
    for name in COUNTS:
        X, y = table(name, options)
        train, test = np.split(np.random.default_rng(0).permutation(len(y))[:4000], [1000])
        model = AutoKernelRegressor(loss="poisson").fit(X.iloc[train], y[train])
        peer, filled = catboost(name, X, True, 1)
        unit = y[train].mean()  # CatBoost starts from a mean of 1
        peer.set_params(loss_function="Poisson").fit(filled.iloc[train], y[train] / unit)
        ours = mean_poisson_deviance(y[test], model.predict(X.iloc[test]))
        theirs = mean_poisson_deviance(y[test], unit * peer.predict(filled.iloc[test]))
        total = model.predict(X.iloc[train]).sum() / y[train].sum()
        records.append({"set": name, "deviance": ours / theirs, "total": total})
    summarise(records, ["deviance"])


class Known(BaseEstimator):
    """Its rows are another model's outputs. MAPIE tries a model on zeros, which no table is."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return X[:, 0] if X.shape[1] == 1 else X.argmax(axis=1)

    def predict_proba(self, X):
        return X


def intervals(options):
    """adaptive intervals: their width over the constant ones' and MAPIE's, and their coverage"""
    records = []
    for row, A, a, B, b in real_splits(options, ["regression"]):
        model = CertifiedRegressor(AutoKernelRegressor(), adaptive=True).fit(A, a)
        held = A.iloc[model.holdout_], a[model.holdout_]
        constant = CertifiedRegressor(FrozenEstimator(model.estimator_), holdout="all").fit(*held)
        low, high = model.predict_interval(B).T
        is_inside, width = (low <= b) & (b <= high), np.mean(high - low)
        fifths = np.array_split(is_inside[np.argsort(model.predict(B))], 5)
        record = {"set": row.name, "over constant": width / (2 * constant.radius_)}
        record |= {"coverage": is_inside.mean(), "worst fifth": min(map(np.mean, fifths))}
        if peers.installed("mapie"):
            from mapie.regression import SplitConformalRegressor

            peer = SplitConformalRegressor(Known().fit(A, a), 0.9)
            peer.conformalize(model.predict(held[0])[:, None], held[1])
            record["over MAPIE"] = width / np.ptp(peer.predict_interval(np.zeros((1, 1)))[1])
        records.append(record)
    summarise(records, [key for key in record if key.startswith("over")])


def sets(options):
    """sets of labels: their coverage and size, and MAPIE's, which hold only on average"""
    records = []
    for row, A, a, B, b in real_splits(options, ["multiclass"]):
        model = CertifiedClassifier(AutoKernelClassifier()).fit(A, a)
        found = {"": model.predict_set(B)}
        if peers.installed("mapie") and len(model.classes_) == a.max() + 1:
            from mapie.classification import SplitConformalClassifier

            peer = SplitConformalClassifier(Known().fit(A, a), 0.9)
            peer.conformalize(model.predict_proba(A.iloc[model.holdout_]), a[model.holdout_])
            found["MAPIE's "] = peer.predict_set(model.predict_proba(B))[1][:, :, 0]
        record = {"set": row.name}
        for name, own in found.items():
            record[f"{name}coverage"] = own[b[:, None] == model.classes_].sum() / len(b)
            record[f"{name}size"] = own.sum(axis=1).mean()
        records.append(record)
    summarise(records, [key for key in record if key.endswith("size")])


class RoughQuantiles(DummyRegressor):
    """For y = x * noise, quantiles whose spread is wrong, but follows the row."""

    def predict_quantiles(self, X, quantiles):
        return np.sqrt(X) * norm.ppf(quantiles)


def one_trial(seed):
    """Whether each new statement is false, on a distribution whose true figures are known."""
    rng, sizes = np.random.default_rng(seed), np.array([1.0, 2.0, 4.0])
    part = rng.integers(3, size=600)
    X, y = sizes[part, None], sizes[part] * rng.normal(size=600)
    model = CertifiedRegressor(RoughQuantiles(), adaptive=True, random_state=seed)
    report = model.fit(X, y, subgroups=part).bounds_
    covered = np.diff(norm.cdf(model.predict_interval(sizes[:, None]) / sizes[:, None]))[:, 0]
    false = {"adaptive intervals": covered.mean() < report.coverage}
    false["their subgroups"] = (covered < list(report.subgroups.values())).any()

    grid = np.linspace(-2, 2, 201)[:, None]
    chances, places = norm.cdf(grid[:, 0]), rng.integers(201, size=600)
    X, y, sides = grid[places], rng.random(600) < chances[places], np.arange(201) // 67
    frozen = FrozenEstimator(LogisticRegression().fit(X[:400], y[:400]))
    model = CertifiedClassifier(frozen, holdout="all")
    report = model.fit(X[400:], y[400:], subgroups=sides[places[400:]]).bounds_
    errors = np.where(model.predict(grid), 1 - chances, chances)
    false['holdout="all"'] = errors.mean() > report.generalization_bound
    limits = list(report.subgroups.values())
    false["its subgroups"] = (np.bincount(sides, errors) / 67 > limits).any()
    inside = (model.predict_set(grid) * np.c_[1 - chances, chances]).sum(axis=1)
    return false | {"sets": inside.mean() < 0.9}


def trials(options):
    """the percentage of simulated trials in which each statement is false; 5 are allowed"""
    found = pd.DataFrame(map(one_trial, range(100 if options.quick else 2000)))
    show({"false": 100 * found.mean()})


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run(__doc__, {part.__name__: part for part in (quantiles, counts, intervals, sets, trials)})
