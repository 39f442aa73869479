"""Seeded combinations of estimators, parameters and hard data, and what may go wrong with one."""

import pickle
import re
import traceback
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.preprocessing import StandardScaler

import skmkl
from skmkl._utils.limits import Limits
from skmkl.kernels import PerFeature, Transformed

CLASSIFIERS = ["MultiKernelSVC"] * 3 + ["MultiKernelSVCCV", "GaussianWidthSVC"]
CLASSIFIERS += ["AutoKernelClassifier"] * 2
OTHERS = ["MultiKernelSVR", "AutoKernelRegressor"] * 2 + [
    "AutoKernelSurvival",
    "MultiKernelOneClassSVM",
]
# Parameters whose names are no plain words. A message may name only those that the user can set.
PARAMETERS = {
    name
    for cls in set(CLASSIFIERS + OTHERS)
    for name in getattr(skmkl, cls)().get_params()
    if "_" in name or name in ("C", "tol", "nu", "epsilon")
}

FEATURES = {
    "plain": lambda X, rng: X,
    "tiny": lambda X, rng: X * 1e-12,
    "huge": lambda X, rng: X * 1e12,
    "offset": lambda X, rng: X + 1e9,
    "unequal": lambda X, rng: X * 10.0 ** rng.integers(-6, 7, X.shape[1]),
    "heavy tails": lambda X, rng: X / np.abs(rng.normal(size=X.shape)) ** 2,
    "one wild cell": lambda X, rng: np.where(np.arange(X.size).reshape(X.shape) == 0, 1e9, X),
    "constant": lambda X, rng: np.ones_like(X),
    "one constant column": lambda X, rng: X * (np.arange(X.shape[1]) > 0),
    "binary": lambda X, rng: (X > 0).astype(float),
    "three points": lambda X, rng: X[np.arange(len(X)) % 3],
    "collinear": lambda X, rng: X[:, :1] * np.arange(1, X.shape[1] + 1),
    "gaps": lambda X, rng: np.where(rng.random(X.shape) < 0.2, np.nan, X),
    "absent view": lambda X, rng: np.where(np.arange(X.shape[1]) == 0, _some_gaps(X, rng), X),
}
TARGETS = {
    "plain": lambda y: y,
    "tiny": lambda y: y * 1e-9,
    "prices": lambda y: 2e5 * np.exp(y / 2),
    "offset": lambda y: y + 1e9,
    "one wild": lambda y: np.where(np.arange(len(y)) == 1, 999999999, y),
    "constant": lambda y: np.full(len(y), 3.0),
    "mostly zero": lambda y: np.where(y > np.quantile(y, 0.9), y, 0),
    "several": lambda y: np.c_[y, 1e4 * y[::-1], np.zeros(len(y))],
}
OUTCOMES = {
    "censored": lambda t: (np.arange(len(t)) % 3 > 0, t),
    "all events": lambda t: (t > 0, 1e9 * t),
    "tied": lambda t: (np.arange(len(t)) % 3 > 0, np.floor(t)),
    "one time": lambda t: (np.arange(len(t)) % 3 > 0, 0 * t),
    "first event only": lambda t: (t == t.min(), t),
    "last event only": lambda t: (t == t.max(), t),
}


def _some_gaps(X, rng):
    return np.where(rng.random((len(X), 1)) < 0.3, np.nan, X)


def _parameters(name, width, pick):
    views = {"first": [0], "rest": list(range(width))[1:] or [0]}
    kernels = pick(
        "auto", "auto", "table", "linear", views, ["rbf", "linear", "poly"], ["laplacian", "auto"],
        PerFeature("rbf"), Transformed(StandardScaler()),
    )  # fmt: skip
    losses = ["logistic", "squared_hinge", "power_hinge"]
    choices = {
        "kernels": [kernels] * 4,
        "views": [views],
        "C": [1e-4, 0.1, 100, 1e5, "auto"],
        "Cs": [[0.1, 10], 3],
        "cv": [2, "span"],
        "p": [1.01, 1.5, 2, np.inf],
        "l1_ratio": [None, None, 0.5],
        "kernel_weighting": ["margin", "uniform", "alignment", "easymkl"],
        "scaling": ["variance", "trace", "tail", None],
        "missing": ["predict_view", "ignore_view"],
        "loss": losses if name in CLASSIFIERS else ["squared_error", "poisson"],
        "loss_power": [1.05, 3],
        "epsilon": [0, "auto"],
        "nu": [0.01, 0.1, 1],
        "family": ["mixture", "per_feature", "covariance"],
        "max_norm": [None, None, 0.1, 30],
        "fit_intercept": [False],
        "multi_class": ["ovr"],
        "share_weights": [False],
        "class_weight": ["balanced"],
        "approximation_rank": [1, 15],
        "cache_size": [0.01],
        "n_jobs": [2],
    }
    own = getattr(skmkl, name)().get_params(deep=False)
    chosen = {key: pick(*choices[key]) for key in choices if key in own and pick(0, 0, 1)}
    if "kernels" in own:
        chosen["kernels"] = kernels
    return chosen | ({"n_draws": 24} if "n_draws" in own else {})


def _pick(rng, *values):
    return values[rng.integers(len(values))]


def _hard_data(rng, name):
    """X, y, the weights, the signal behind y, and a description, for an estimator of this name."""
    pick = partial(_pick, rng)
    n, width = pick(4, 12, 40, 40, 120), pick(1, 3, 3, 8, 50)
    X = rng.normal(size=(n, width))
    signal = X[:, 0] + pick(0, 0.5, 100) * rng.normal(size=n)
    if name in CLASSIFIERS:
        target = pick("two", "two", "four", "one rare row")
        cuts = {"two": [0.5], "four": [0.25, 0.5, 0.75], "one rare row": [1 - 0.5 / n]}[target]
        y = np.digitize(signal, np.quantile(signal, cuts))
    elif name == "AutoKernelSurvival":
        target = pick(*OUTCOMES)
        y = np.rec.fromarrays(
            OUTCOMES[target](np.exp(-np.arcsinh(signal))), names=["event", "time"]
        )
    else:
        target = pick(*TARGETS)
        y = TARGETS[target](signal)
    features, container = pick("plain", *FEATURES), pick("array", "array", "table", "sparse")
    X = FEATURES[features](X, rng)
    if container == "table":
        X = pd.DataFrame(X).add_prefix("x")
    elif container == "sparse":
        X = sparse.csr_array(X)
    spread = 10.0 ** rng.uniform(-4, 4, n)
    weights = pick(None, None, None, rng.integers(0, 3, n), spread, np.full(n, 1e-6))
    weighted = "no" if weights is None else f"{weights.min():.0e} to {weights.max():.0e}"
    data = f"{n} x {width} {features} {container}, {target} y, {weighted} weights"
    return X, y, weights, signal, data


def _within_range(y, model):
    return np.maximum(y, 0) if getattr(model, "loss", None) == "poisson" else y


def combination(seed):
    """An estimator, X, y, the other arguments of `fit`, and a description of the data."""
    rng = np.random.default_rng(seed)
    pick = partial(_pick, rng)
    name = pick(*CLASSIFIERS, *OTHERS)
    X, y, weights, signal, data = _hard_data(rng, name)
    n, width = X.shape
    model = getattr(skmkl, name)(**_parameters(name, width, pick))
    y = _within_range(y, model)
    if name not in OTHERS[-2:] and pick(*range(8)) == 0:
        wrapper = skmkl.CertifiedClassifier if name in CLASSIFIERS else skmkl.CertifiedRegressor
        model = wrapper(model)
    arguments = {"sample_weight": weights}
    if name.startswith("AutoKernel") and pick(0, 0, 1):
        arguments["groups"] = rng.integers(pick(2, n // 2), size=n)
        data += ", groups"
    if isinstance(X, pd.DataFrame) and pick(0, 1):
        words = np.char.add(np.where(signal > 0, "upper ", "löwer "), np.arange(n).astype(str))
        X["note"] = np.where(np.arange(n) % 9 == 8, "", words)
        data += ", text"
        if "kernels" in (inner := getattr(model, "estimator", model)).get_params():
            inner.kernels = [("numbers", "table", list(range(width))), ("note", "text", "note")]
    return model, X, y, arguments, data


def pinned(seed, model, **arguments):
    """A given model on a seed's data. New estimators and parameters in the sweep leave it alone."""
    rng = np.random.default_rng(seed)
    _pick(rng, *CLASSIFIERS, *OTHERS)
    inner = getattr(model, "estimator", model)
    X, y, weights, _, data = _hard_data(rng, type(inner).__name__)
    return model, X, _within_range(y, inner), {"sample_weight": weights, **arguments}, data


def _outputs(model, X):
    loaded = pickle.loads(pickle.dumps(model))
    for method in (
        "predict",
        "decision_function",
        "predict_proba",
        "view_contributions",
        "predict_quantiles",
    ):
        if hasattr(loaded, method):
            yield method, getattr(loaded, method)(X)
    if hasattr(loaded, "predict_survival"):
        yield "predict_survival", loaded.predict_survival(X, [0, 1, 1e12])
    inner = getattr(model, "estimator_", model)
    if "poly" not in repr(inner.get_params()):  # it cannot be split by column
        yield "feature_contributions", loaded.feature_contributions(X[:3])
    for name in "kernel_weights_", "feature_importances_", "generalization_bound_", "objective_":
        yield name, getattr(inner, name, 0)
    yield "view_importances_", list(inner.view_importances_.values())
    if hasattr(inner, "bounds_"):
        yield "span", inner.bounds_.span
    repr(getattr(model, "bounds_", None))


def _foreign_names(message, model):
    own = {key.rpartition("__")[2] for key in model.get_params()}
    return set(re.findall(r"\w+", message)) & PARAMETERS - own


def _expected_refusals(model, X, y, arguments):
    """What an error may say of this combination: each message, only where it has its cause."""
    inner = getattr(model, "estimator", model)
    own, is_wrapped = inner.get_params(deep=False), inner is not model
    weights = np.ones(len(y)) if arguments["sample_weight"] is None else arguments["sample_weight"]
    X = X.select_dtypes(float) if isinstance(X, pd.DataFrame) else X
    gaps = np.isnan(X.toarray() if sparse.issparse(X) else np.asarray(X))
    reads_tables = "views" in own or own.get("kernels") == "table"
    counts = np.bincount(y[weights > 0], minlength=2) if is_classifier(inner) else [len(y)] * 2
    # The wrappers hold out a quarter of the rows, or of the groups.
    n_lost = is_wrapped * (len(y) if "groups" in arguments else len(y) // 4 + 1)
    weightings = {"MultiKernelSVR": ["easymkl"], OTHERS[-1]: ["easymkl", "alignment"]}
    causes = {
        "contain NaN": gaps.any() and not reads_tables,
        "view is missing in every training row": gaps[weights > 0, 0].sum() + n_lost
        >= np.count_nonzero(weights),
        "Cannot center sparse": sparse.issparse(X) and isinstance(own.get("kernels"), Transformed),
        "kernel_weighting must be": own.get("kernel_weighting")
        in weightings.get(type(inner).__name__, []),
        "cannot enclose the rows": "nu" in own and own["kernels"] == "linear",
        "Several targets need": y.ndim == 2 and own.get("loss") != "squared_error",
        "zero or more|some positive": own.get("loss") == "poisson" and y.min() <= 0,
        "bounds one target": y.ndim == 2 and is_wrapped,
        "no event": y.dtype.names and not y["event"][weights > 0].any(),
        "1 class": sorted(counts)[-2] <= n_lost,
        "all weights are zero": np.count_nonzero(weights) <= n_lost,
        "single group": is_wrapped and "groups" in arguments and len(set(arguments["groups"])) == 1,
        "n_splits=|No fold gave": "cv" in own and min(counts) < 2 + n_lost,
    }
    return [message for message, has_cause in causes.items() if has_cause]


def faults(model, X, y, arguments, data):
    """What went wrong with one combination, and whether it was refused."""
    found, messages, refused = [], [], False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(X, y, **arguments)
            found += [f"NaN in {k}" for k, v in _outputs(model, X) if not np.isfinite(v).all()]
        except Exception as error:
            refused = True
            messages.append(str(error))
            expected = _expected_refusals(model, X, y, arguments)
            is_expected = any(re.search(message, str(error)) for message in expected)
            if not (isinstance(error, ValueError) and is_expected):
                found.append("".join(traceback.format_exception(error)[-3:]))
    for warning in caught:
        messages.append(str(warning.message))
        if issubclass(warning.category, RuntimeWarning) and "sklearn" not in warning.filename:
            found.append(f"{warning.message} at {warning.filename}:{warning.lineno}")
    for message in messages:
        if names := _foreign_names(message, model):
            found.append(f"names {sorted(names)}: {message}")
    case = f"{' '.join(repr(model).split())} on {data}"
    return [f"{case}\n    {fault}" for fault in dict.fromkeys(found)], refused


def faults_with_cells(seed):
    """`faults` of an AutoKernel estimator, under limits so low that its few rows get cells."""
    rng = np.random.default_rng(seed)
    while True:
        model, *rest = combination(int(rng.integers(2**31)))
        inner = getattr(model, "estimator", model)
        if type(inner).__name__.startswith("AutoKernel"):
            break
    inner.approximation_rank = "auto"
    limits = Limits(
        max_exact_rows=3,
        max_cell_size=8,
        max_rows_in_cells=_pick(rng, 20, 1000),
        pilot_rows=_pick(rng, 30, 1000),
        relevance_steps=(24, 24),
        least_interaction_gain=0.5,
    )
    with limits.in_force():
        return faults(model, *rest)
