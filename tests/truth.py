"""Generated tables whose truth is known, and how far a model's predictions are from it.

A table has a shape (what its columns are like), a signal (a function of them) and a target (how y
is drawn around the signal). Losses are expectations under the true distribution of y on new rows,
so the noise of a test sample does not hide a fault.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax, xlogy
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import skmkl

N_NEW = 1000
SHAPES = (
    "plain", "few distinct rows", "ties", "copies", "collinear", "rounded twins", "wide",
    "heavy tails", "mostly zero", "gaps", "levels", "sorted", "grouped", "text",
)  # fmt: skip
SIGNALS = {
    "none": lambda Z: np.zeros(len(Z)),
    "linear": lambda Z: Z @ np.cos(np.arange(Z.shape[1])),
    "curves": lambda Z: np.sin(2 * Z[:, 0]) + np.abs(Z[:, 1]) + 0.5 * Z[:, -1],
    "product": lambda Z: Z[:, 0] * Z[:, 1] + 0.5 * Z[:, -1],
    "steps": lambda Z: 1.0 * (Z[:, 0] > 0.3) + (Z[:, 1] < -0.5) + (Z[:, -1] > 0),
}
NUMBERS = "normal", "unequal noise", "heavy tails", "skewed", "mostly zero"
CLASSES = "two classes", "rare class", "four classes"
TIMES = "times", "tied times"
TARGETS = *NUMBERS, "counts", *CLASSES, *TIMES
HORIZONS = np.array([1.0, 2.0, 4.0])  # the times at which survival curves are compared


@dataclass
class Table:
    """Training rows, and new rows with the truth about them.

    `truth` is each new row's mean, its classes' probabilities, or its survival at `HORIZONS`.
    """

    description: str
    target: str
    X: pd.DataFrame
    y: np.ndarray
    groups: np.ndarray | None
    new_X: pd.DataFrame
    new_y: np.ndarray
    truth: np.ndarray
    noise_variance: float

    def first(self, n_rows):
        groups = None if self.groups is None else self.groups[:n_rows]
        return Table(**vars(self) | {"X": self.X[:n_rows], "y": self.y[:n_rows], "groups": groups})


def _columns(shape, n_rows, n_train, rng):
    """Return the table, the numbers that its signal reads, and each row's group or None."""
    width = min(int(1.5 * n_train), 400) if shape == "wide" else int(rng.integers(2, 9))
    Z = rng.normal(size=(n_rows, width))
    groups = None
    if shape == "few distinct rows":
        Z = rng.integers(-1, 2, size=(n_rows, min(width, 3))).astype(float)
    elif shape == "ties":
        Z = Z.round()
    elif shape == "collinear":
        Z = Z[:, :1] + 0.3 * Z
    elif shape == "mostly zero":
        Z *= rng.random(Z.shape) < 0.15
    elif shape == "grouped":
        groups = np.arange(n_rows) // 5
        Z = Z[groups] + 0.1 * rng.normal(size=Z.shape)
    X = pd.DataFrame(Z).add_prefix("x")
    if shape == "collinear":
        X["total"] = X.sum(axis=1)
    elif shape == "rounded twins":
        X = X.join((1.19 * X).round(2).add_suffix(" gross"))
    elif shape == "heavy tails":
        X = np.sinh(3 * X)
    elif shape == "gaps":
        X = X.mask(rng.random(Z.shape) < 0.1)
    elif shape == "levels":
        levels = rng.integers(rng.choice([3, 12, 60]), size=n_rows)
        X["level"] = [f"kind {k}" for k in levels]
        Z = np.c_[Z, rng.normal(size=60)[levels]]
    elif shape == "text":
        vocabulary = np.array(["".join(word) for word in rng.choice(list("aeioubdgkm"), (50, 6))])
        words = rng.integers(50, size=(n_rows, 8))
        X["note"] = [" ".join(own) for own in vocabulary[words]]
        Z = np.c_[Z, 2.0 * (words < 3).any(axis=1) - 1]
    return X, Z, groups


def _draw(target, signal, rng):
    """Return targets drawn around the signal, the truth about them, and their mean variance."""
    n_rows = len(signal)
    if target in CLASSES:
        scores = {
            "two classes": np.c_[-signal, signal],
            "rare class": np.c_[0 * signal, signal - 3],
            "four classes": np.outer(signal, [-1.5, -0.5, 0.5, 1.5]) + [-0.5, 0.5, 0.5, -0.5],
        }[target]
        truth = softmax(scores, axis=1)
        return (rng.random((n_rows, 1)) > truth.cumsum(axis=1)[:, :-1]).sum(axis=1), truth, 0.0
    rate = np.exp(np.clip(signal, -4, 4) / 2)
    if target in TIMES:
        event, censoring = rng.exponential(3 / rate), rng.exponential(8, n_rows)
        if target == "tied times":
            event, censoring = np.ceil(event), np.ceil(censoring)
        times = np.minimum(event, censoring)
        y = np.rec.fromarrays([event <= censoring, times], names=["event", "time"])
        return y, np.exp(-np.outer(rate / 3, HORIZONS)), 0.0
    if target == "counts":
        return rng.poisson(2 * rate), 2 * rate, 0.0
    if target == "skewed":
        noise = np.exp(rng.normal(size=n_rows) - 0.5)
        return 1000 * rate * noise, 1000 * rate, np.mean((1000 * rate) ** 2) * (np.e - 1)
    if target == "mostly zero":
        chance = 0.1 * rate
        y = (rng.random(n_rows) < chance) * rng.exponential(50, n_rows)
        return y, 50 * chance, np.mean(2500 * chance * (2 - chance))
    if target == "heavy tails":
        return signal + 0.5 * rng.standard_t(3, n_rows), signal, 0.75
    size = np.where(signal > 0, 1.5, 0.2) if target == "unequal noise" else np.full(n_rows, 0.5)
    return signal + size * rng.normal(size=n_rows), signal, np.mean(size**2)


def make_table(seed, n_rows=None, shape=None, signal=None, target=None):
    """Generate a table. Whatever is not given is drawn from the seed."""
    rng = np.random.default_rng(seed)
    n_rows = n_rows or int(rng.choice([100, 200, 400, 800]))
    shape = shape or str(rng.choice(SHAPES))
    signal = signal or str(rng.choice(list(SIGNALS)))
    target = target or str(rng.choice(TARGETS))
    X, Z, groups = _columns(shape, n_rows + N_NEW, n_rows, rng)
    values = SIGNALS[signal](Z)
    values = (values - values.mean()) / (values.std() or 1)
    y, truth, variance = _draw(target, values, rng)
    train = np.arange(n_rows)
    if shape == "copies":
        train = rng.integers(n_rows // 3, size=n_rows)
    elif shape == "sorted":
        train = np.argsort((y["time"] if target in TIMES else y)[:n_rows], kind="stable")
    elif shape == "grouped":  # the rows of a group share half of their targets
        shared = np.where(rng.random(n_rows) < 0.5, train // 5 * 5, train)
        y[:n_rows], groups = y[shared], groups[:n_rows]
    description = f"seed {seed}: {n_rows} x {X.shape[1]}, {shape}; signal {signal}; y {target}"
    rows = X.iloc[train].reset_index(drop=True)
    new = X[n_rows:], y[n_rows:], truth[n_rows:]
    return Table(description, target, rows, y[train], groups, *new, variance)


def loss(table, predicted):
    """Return the expected RMSE, Poisson deviance, log loss or Brier score on the new rows."""
    truth = table.truth
    if table.target in NUMBERS:
        return np.sqrt(np.mean((predicted - truth) ** 2) + table.noise_variance)
    if table.target == "counts":
        y = table.new_y
        noise = xlogy(y, y / truth) - y + truth
        return 2 * np.mean(noise + xlogy(truth, truth / predicted) - truth + predicted)
    if table.target in CLASSES:
        return -np.mean(np.sum(truth * np.log(np.maximum(predicted, 1e-4)), axis=1))
    return np.mean((predicted - truth) ** 2 + truth * (1 - truth))


def observed_survival(y):
    """Return the Kaplan-Meier estimate at `HORIZONS`."""
    times, deaths = np.unique(y["time"][y["event"]], return_counts=True)
    at_risk = len(y) - np.searchsorted(np.sort(y["time"]), times)
    return np.array([np.prod((1 - deaths / at_risk)[times <= t]) for t in HORIZONS])


def constant(table):
    """Return what the training targets predict without any column."""
    if table.target in CLASSES:
        return np.bincount(table.y, minlength=table.truth.shape[1]) / len(table.y)
    return observed_survival(table.y) if table.target in TIMES else table.y.mean()


def predict(model, table, X):
    """Return a fitted model's predictions, in the form of the table's truth."""
    if table.target in TIMES:
        return model.predict_survival(X, HORIZONS)
    if table.target in CLASSES:
        return model.predict_proba(X) @ np.eye(table.truth.shape[1])[model.classes_]
    return model.predict(X)


def fit_auto(table, **parameters):
    if table.target in NUMBERS:
        model = skmkl.AutoKernelRegressor(**parameters)
    elif table.target == "counts":
        model = skmkl.AutoKernelRegressor(loss="poisson", **parameters)
    elif table.target in CLASSES:
        model = skmkl.AutoKernelClassifier(**parameters)
    else:
        model = skmkl.AutoKernelSurvival(**parameters)
    return model.fit(table.X, table.y, groups=table.groups)


def as_numbers(table):
    """Return the training and the new rows as standardised numbers, indicators and TF-IDF."""
    steps = [
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        )
    ]
    if "level" in table.X:
        steps.append((OneHotEncoder(handle_unknown="ignore"), ["level"]))
    if "note" in table.X:
        steps.append((TfidfVectorizer(), "note"))
    coding = make_column_transformer(*steps, sparse_threshold=0).fit(table.X)
    return coding.transform(table.X), coding.transform(table.new_X)


def peer_losses(table):
    """Return the losses of a ridge model and of boosting. For times, both fit a constant hazard."""
    X, new_X = as_numbers(table)
    if table.target in NUMBERS:
        models = RidgeCV(np.logspace(-2, 5, 15)), HistGradientBoostingRegressor(random_state=0)
    elif table.target in CLASSES:
        models = (
            LogisticRegression(C=1 / X.shape[1]),
            HistGradientBoostingClassifier(random_state=0),
        )
    else:
        ridge = PoissonRegressor(alpha=X.shape[1] / len(X), max_iter=1000)
        models = ridge, HistGradientBoostingRegressor(loss="poisson", random_state=0)
    # At its default of 100 trees of 31 leaves, boosting overfits such small and noisy tables.
    models[1].set_params(max_iter=40, max_leaf_nodes=8)
    losses = {}
    for name, model in zip(["ridge", "boosting"], models, strict=True):
        if table.target in TIMES:
            event, time = table.y["event"], table.y["time"]
            time = time - 0.5 * event * (table.target == "tied times")
            rates = model.fit(X, event / time, sample_weight=time).predict(new_X)
            predicted = np.exp(-np.outer(rates, HORIZONS))
        else:
            predicted = predict(model.fit(X, table.y), table, new_X)
        losses[name] = loss(table, predicted)
    return losses


def measure(table, model):
    """Return a fitted AutoKernel model's loss, those of the truth and a constant, and two checks.

    "shift" is how far the mean prediction on the training rows is from what was observed there, in
    units of the targets' spread, or of probability. "coverage" is that of the central 90% range.
    """
    shift = np.abs(predict(model, table, table.X).mean(axis=0) - constant(table)).max()
    figures = {
        "loss": loss(table, predict(model, table, table.new_X)),
        "truth": loss(table, table.truth),
        "constant": loss(table, constant(table)),
        "shift": shift,
    }
    if table.target in (*NUMBERS, "counts"):
        lower, upper = model.predict_quantiles(table.new_X, [0.05, 0.95]).T
        figures["coverage"] = np.mean((lower <= table.new_y) & (table.new_y <= upper))
        figures["shift"] = shift / table.y.std()
    return figures


def measure_svm(table, name):
    """Return the loss of one of the papers' estimators on the table as numbers, and a constant's.

    For classes the loss is the expected error rate, since these models give no probabilities.
    """
    X, new_X = as_numbers(table)
    predicted = getattr(skmkl, name)().fit(X, table.y).predict(new_X)
    if table.target in NUMBERS:
        return {"loss": loss(table, predicted), "constant": loss(table, constant(table))}
    return {
        "loss": 1 - table.truth[np.arange(N_NEW), predicted].mean(),
        "constant": 1 - table.truth[:, constant(table).argmax()].mean(),
    }
