"""view_significance: false findings on shuffled labels, true ones on real views, and its cost."""

import time

import numpy as np
from common import multi_view, run, show, with_noise
from sklearn.feature_selection import SelectKBest
from sklearn.preprocessing import scale

from skmkl import AutoKernelClassifier, AutoKernelRegressor, MultiKernelSVC, MultiKernelSVR
from skmkl.inspection import view_significance
from skmkl.kernels import Transformed


def entries(views, kernel="auto"):
    return [(name, kernel, columns) for name, columns in views.items()]


def equal_views(n_views, width):
    return {f"view {k}": list(range(k * width, (k + 1) * width)) for k in range(n_views)}


def null_case(name, rng):
    """An estimator, rows, targets that are independent of the rows, and groups."""
    views, X, y = equal_views(4, 5), rng.normal(size=(100, 20)), rng.permutation(100) % 2
    model, groups = MultiKernelSVC(entries(views)), None
    if name == "wide":
        X, model = rng.normal(size=(100, 1200)), MultiKernelSVC(entries(equal_views(4, 300)))
    elif name == "selected columns":
        selector = Transformed(SelectKBest(k=2), "linear")
        X = rng.normal(size=(100, 1200))
        model = MultiKernelSVC(entries(equal_views(4, 300), selector))
    elif name == "rare class":
        y = rng.permutation(100) < 7
    elif name == "rare class, rare flags":
        X, y = 1.0 * (X > 1.5), rng.permutation(100) < 10
        model = MultiKernelSVC(entries(equal_views(4, 1), "linear"), class_weight="balanced")
    elif name == "three classes":
        y = np.digitize(rng.permutation(100), [10, 40])
    elif name == "regression":
        y, model = rng.lognormal(size=100), MultiKernelSVR(entries(views), C=1.0)
    elif name.startswith("groups"):
        groups = np.repeat(np.arange(28), rng.integers(1, 9, 28))
        X = X[groups] + 0.2 * rng.normal(size=(len(groups), 20))
        y = y[groups] if name == "groups" else rng.random(len(groups)) < 0.1 + 0.8 * y[groups]
    elif name == "AutoKernelClassifier":
        model = AutoKernelClassifier(views)
    return model, X, y, groups


NULL_CASES = [
    "plain",
    "wide",
    "selected columns",
    "rare class",
    "rare class, rare flags",
    "three classes",
    "regression",
    "groups",
    "groups, mixed labels",
    "AutoKernelClassifier",
]


def shares_below(results):
    """The percentage of p-values below 0.05 and 0.01, and of studies with an adjusted one."""
    row = {"p-values of each kind": sum(len(result.p_alone) for result in results)}
    for test in ("alone", "added"):
        p = np.array([[*getattr(result, f"p_{test}").values()] for result in results])
        found = [bool(getattr(result, f"significant_{test}")) for result in results]
        row[f"{test} < 0.05"], row[f"{test} < 0.01"] = (
            100 * (p < 0.05).mean(),
            100 * (p < 0.01).mean(),
        )
        row[f"any {test}, Holm"] = 100 * np.mean(found)
    return row


def shuffled(options):
    """Percentages of false findings, on labels that are independent of the rows."""
    rows, everything = {}, []
    for name in options.cases:
        results = []
        for seed in range(3 if options.quick else options.studies):
            model, X, y, groups = null_case(name, np.random.default_rng([seed, *name.encode()]))
            results.append(view_significance(model, X, y, groups=groups, random_state=seed))
        rows[name] = shares_below(results)
        everything += results
    show(rows | {"all": shares_below(everything)}, 1)


def noise(options):
    """Percentages of studies in which a view is found to add: signal, noise or a copy."""
    views, rows = {"signal": [0, 1, 2], "copy": [3, 4, 5], "noise": list(range(6, 56))}, {}
    cases = {
        "MultiKernelSVC": (lambda v: MultiKernelSVC(entries(v)), True),
        "MultiKernelSVC, C=100": (lambda v: MultiKernelSVC(entries(v), C=100.0), True),
        "MultiKernelSVR, C=10": (lambda v: MultiKernelSVR(entries(v), C=10.0), False),
        "AutoKernelRegressor": (AutoKernelRegressor, False),
    }
    for name, (make, has_classes) in cases.items():
        found = []
        for seed in range(2 if options.quick else options.studies):
            rng = np.random.default_rng(seed)
            X = rng.normal(size=(200, 56))
            X[:, 3:6] = X[:, :3]
            y = X[:, 0] + X[:, 1] ** 2 - 1 + 1.5 * rng.normal(size=200)
            y = y > 0 if has_classes else y
            pair = view_significance(make({v: views[v] for v in ("signal", "noise")}), X, y)
            twins = view_significance(make({v: views[v] for v in ("signal", "copy")}), X, y)
            found.append([pair.p_added["signal"], pair.p_added["noise"], twins.p_added["copy"]])
        shares = 100 * (np.array(found) < 0.05).mean(axis=0)
        rows[name] = dict(zip(["signal", "noise", "copy"], shares, strict=True))
    show(rows, 0)


def tcga(options):
    """breast_tcga's three views, and 200 columns of noise."""
    X, y, views = multi_view("breast_tcga", options)
    X, more = with_noise(scale(X), [200])
    views["noise"] = more["noise0"]
    for model in (MultiKernelSVC(entries(views)), AutoKernelClassifier(views)):
        started = time.process_time()
        print(view_significance(model, X, y))
        print(f"{type(model).__name__}: {time.process_time() - started:.1f} CPU seconds\n")


def many(options):
    """Three planted sets among 300 overlapping sets of 20 columns, on 200 rows."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 2000)), rng.permutation(200) % 2
    sets = {f"set {k}": rng.choice(2000, 20, replace=False) for k in range(300)}
    for name in ("set 0", "set 1", "set 2"):
        X[:, sets[name]] += 0.4 * y[:, None]
    sets = dict(list(sets.items())[:30]) if options.quick else sets
    started = time.process_time()
    result = view_significance(MultiKernelSVC(entries(sets)), X, y)
    print(f"{time.process_time() - started:.0f} CPU seconds")
    planted = np.concatenate([sets[f"set {k}"] for k in range(3)])
    shared = {name: int(np.isin(sets[name], planted).sum()) for name in result.significant_alone}
    print("Alone, with their planted columns:", shared, "\nAdded:", result.significant_added)


if __name__ == "__main__":
    run(
        __doc__,
        {"shuffled": shuffled, "noise": noise, "tcga": tcga, "many": many},
        cases={"nargs": "+", "choices": NULL_CASES, "default": NULL_CASES},
        studies={"type": int, "default": 25, "help": "data sets drawn for each case"},
    )
