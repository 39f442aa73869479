"""What a study reports: stable columns, importances, tests of views, and the balanced error.

python benchmarks/studies.py --data-dir FOLDER
"""

import warnings

import numpy as np
import pandas as pd
from common import run, show, table, view_columns
from joblib import Parallel, delayed
from scipy.special import expit
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import AutoKernelClassifier, BoundScorer, MultiKernelSVC, MultiKernelSVR
from skmkl.inspection import association_test, stability, view_significance
from skmkl.kernels import Transformed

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
MODELS = {
    "AutoKernelClassifier": AutoKernelClassifier(),
    "MultiKernelSVC": MultiKernelSVC(bound=None),
    "lasso": make_pipeline(StandardScaler(), LogisticRegression(l1_ratio=1, solver="liblinear")),
}


def study(seed):
    """200 rows of 500 columns, in blocks of ten with a correlation of 0.5. Ten are shifted by 1."""
    rng = np.random.default_rng(seed)
    y, true = np.arange(200) % 2, rng.choice(500, 10, replace=False)
    X = (np.repeat(rng.normal(size=(200, 50)), 10, axis=1) + rng.normal(size=(200, 500))) / 2**0.5
    X[:, true] += y[:, None]
    return X, y, true


def _counts(model, seed):
    X, y, true = study(seed)
    is_true = np.isin(stability(model, X, y).selected, true)
    on_noise = stability(model, X, np.random.default_rng(seed).permutation(y)).selected
    return {"found": is_true.sum(), "false": (~is_true).sum(), "shuffled labels": len(on_noise)}


def planted(options):
    """the mean numbers of true and false columns that `stability` selects"""
    seeds, rows = range(1 if options.quick else options.studies), {}
    for name in ["lasso"] if options.quick else options.models:
        counts = Parallel(1 if options.quick else -1)(
            delayed(_counts)(MODELS[name], seed) for seed in seeds
        )
        rows[name] = pd.DataFrame(counts).mean()
    show(rows)


def real_studies(options):
    for name in "breast_tcga_train", "tables/rosmap":
        X, y = table(name, options)
        yield name, X.to_numpy(float), y, AutoKernelClassifier(view_columns(X))


def shuffling(options):
    """the held-out log loss if the top half of the importance is shuffled, or as many others"""
    rows, rng = {}, np.random.default_rng(0)
    for name, X, y, model in real_studies(options):
        records = []
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
            shares = model.fit(X[train], y[train]).feature_importances_
            order = np.argsort(-shares)
            count = shares[order].cumsum().searchsorted(0.5) + 1
            record = {"columns": count, "share of the top 3": shares[order[:3]].sum()}
            others = rng.choice(order[count:], count, replace=False)
            for key, columns in {"none": [], "top half": order[:count], "others": others}.items():
                rows_of = np.tile(test, 5)
                moved = np.isin(np.arange(X.shape[1]), columns)
                changed = np.where(moved, X[rng.permutation(rows_of)], X[rows_of])
                record[key] = log_loss(y[rows_of], model.predict_proba(changed))
            records.append(record)
        rows[name] = pd.DataFrame(records).mean()
    show(rows)


def _overlaps(model, X, y, seed):
    halves = train_test_split(np.arange(len(y)), test_size=0.5, stratify=y, random_state=seed)
    stable = [set(stability(model, X[rows], y[rows]).selected) for rows in halves]
    fits = [model.fit(X[rows], y[rows])[-1].feature_importances_ for rows in halves]
    tops = [set(np.argsort(-one)[: len(own)]) for one, own in zip(fits, stable, strict=True)]
    return {
        "listed": sum(map(len, stable)) / 2,
        "stable in both": len(set.intersection(*stable)),
        "top in both": len(set.intersection(*tops)),
    }


def agreement(options):
    """the columns that disjoint halves share: in their stable lists, and in as many top columns"""
    rows = {}
    for name, X, y, auto in real_studies(options):
        model = make_pipeline(StandardScaler(), MultiKernelSVC(auto.views, p=2, bound=None))
        records = Parallel(-1)(delayed(_overlaps)(model, X, y, seed) for seed in range(4))
        shuffled = np.random.default_rng(0).permutation(y)
        rows[name] = dict(pd.DataFrame(records).mean()) | {
            "on all rows": len(stability(model, X, y, n_jobs=-1).selected),
            "shuffled labels": len(stability(model, X, shuffled, n_jobs=-1).selected),
        }
    show(rows, 1)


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


def views(options):
    """the percentages of false findings by `view_significance`, on shuffled labels"""
    rows, everything = {}, []
    for name in NULL_CASES[: 1 if options.quick else None]:
        results = []
        for seed in range(1 if options.quick else 25):
            model, X, y, groups = null_case(name, np.random.default_rng([seed, *name.encode()]))
            results.append(view_significance(model, X, y, groups=groups, random_state=seed))
        rows[name] = shares_below(results)
        everything += results
    show(rows | {"all": shares_below(everything)}, 1)


def confounded_study(rng, confounding, log_odds, n=250):
    """An assay of five columns, and a class. Both follow age and site, unless nothing confounds."""
    age, site = rng.normal(size=n), rng.integers(3, size=n)
    shared = {"none": 0 * age, "linear": age + (site == 0), "curved": age**2 - 1 + (site == 0)}
    signal = rng.normal(size=n)
    assay = (signal + shared[confounding])[:, None] + rng.normal(size=(n, 5))
    X = pd.DataFrame(assay, columns=list("abcde")).assign(age=age, site=np.array([*"xyz"])[site])
    return X, rng.random(n) < expit(shared[confounding] + log_odds * signal)


def association(options):
    """the share of studies of 250 rows with a finding; the odds ratio is 1, or 1.8 for power"""
    rng, count, rows = np.random.default_rng(0), 8 if options.quick else 1000, {}

    def p_values(confounding, log_odds, count):
        studies = (confounded_study(rng, confounding, log_odds) for _ in range(count))
        views, covariates = {"assay": list("abcde")}, ["age", "site"]
        results = [association_test(X, y, views, covariates=covariates) for X, y in studies]
        return np.array([result.p_values["assay"] for result in results])

    for confounding in ("none", "linear", "curved"):
        null = p_values(confounding, 0, count)
        rows[confounding] = {
            "false at 0.05": np.mean(null <= 0.05),
            "false at 0.01": np.mean(null <= 0.01),
            "power": np.mean(p_values(confounding, np.log(1.8), count // 4) <= 0.05),
        }
    show(rows, 3)


def balanced(options):
    """BoundScorer("balanced") on up to 1,500 training rows, against ten-fold cross-validation"""
    rows = {}
    for name in IMBALANCED:
        X, y = table(f"tables/{name}", options)
        X = pd.get_dummies(X).astype(float)
        kept = np.random.default_rng(0).permutation(len(y))[:1500]
        X, y = StandardScaler().fit_transform(X.fillna(X.mean()))[kept], y[kept]
        for weight in None, "balanced":
            model = MultiKernelSVC(class_weight=weight)
            estimate = -BoundScorer("balanced")(model.fit(X, y), X, y)
            folds = StratifiedKFold(10, shuffle=True, random_state=0)
            model.set_params(bound=None)
            error = 1 - cross_val_score(model, X, y, cv=folds, scoring="balanced_accuracy").mean()
            rows[f"{name}, class_weight={weight}"] = {"estimate": estimate, "folds": error}
    found = pd.DataFrame(rows).T
    found["distance"] = (found["estimate"] - found["folds"]).abs()
    found.loc["mean"] = found.mean()
    show(found, 3)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The least populated class")
    run(
        __doc__,
        {
            part.__name__: part
            for part in (planted, shuffling, agreement, views, association, balanced)
        },
        studies={"type": int, "default": 50},
        models={"nargs": "+", "choices": list(MODELS), "default": list(MODELS)},
    )
