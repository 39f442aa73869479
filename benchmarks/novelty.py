"""Novelty detection, with each set's commonest class as normal."""

import time

import numpy as np
import pandas as pd
from common import Unavailable, run, show, table
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from skmkl import MultiKernelOneClassSVM

# "auto" was designed on every other set in the alphabet, and only checked on the rest.
SETS = """tables/arrhythmia breast_cancer_wisconsin tables/credit_approval tables/cylinder_bands
german_numeric heart tables/home_equity ionosphere tables/iranian_churn liver magic
tables/oil_spill tables/online_shoppers tables/page_blocks phoneme pima tables/qsar_biodeg
tables/segment tables/sick sonar tables/soybean spambase splice_statlog tables/steel_plates
vehicle wpbc"""


def normal_and_novel(name, options, seed):
    """At most 500 normal rows to fit; and to test, at most 1,000 normal and 1,000 novel ones."""
    X, y = table(name, options)
    X = pd.get_dummies(X).astype(float)
    X, rng = X.fillna(X.median()).to_numpy(), np.random.default_rng(seed)
    labels, counts = np.unique(y, return_counts=True)
    is_normal = y == labels[counts.argmax()]
    normal, novel = (rng.permutation(np.flatnonzero(rows)) for rows in (is_normal, ~is_normal))
    train, rest = np.split(normal, [min(500, int(0.6 * len(normal)))])
    test = np.concatenate([rest[:1000], novel[:1000]])
    X = X if options.raw else StandardScaler().fit(X[train]).transform(X)
    return X[train], X[test], is_normal[test]


def compare(names, options):
    detectors = {
        "skmkl": MultiKernelOneClassSVM(nu=options.nu),
        "OneClassSVM": OneClassSVM(nu=options.nu),
        "IsolationForest": IsolationForest(contamination=options.nu, random_state=0),
        "LOF": LocalOutlierFactor(contamination=options.nu, novelty=True),
    }
    records = []
    for name in names[:2] if options.quick else names:
        for seed in range(1 if options.quick else 3):
            try:
                train, test, is_normal = normal_and_novel(name, options, seed)
            except Unavailable as error:
                print(error)
                break
            for label, detector in detectors.items():
                started = time.process_time()
                detector.fit(train)
                seconds = time.process_time() - started
                scores = detector.decision_function(test)
                auc, flagged = roc_auc_score(is_normal, scores), np.mean(scores[is_normal] < 0)
                records.append((name.removeprefix("tables/"), label, auc, flagged, seconds))
    results = pd.DataFrame(records, columns=["set", "detector", "AUC", "flagged", "CPU seconds"])
    means = results.pivot_table(["AUC", "flagged"], "set", "detector")
    show(means, 3)
    summary = results.drop(columns="set").groupby("detector").mean()
    show(summary.assign(**{"most flagged": means["flagged"].max()}), 3)


def studied(options):
    """The sets on which "auto" was designed. `flagged` is the share of new normal rows."""
    compare(SETS.split()[::2], options)


def confirmed(options):
    """The sets that played no part in its design."""
    compare(SETS.split()[1::2], options)


if __name__ == "__main__":
    run(
        __doc__,
        {"studied": studied, "confirmed": confirmed},
        nu={"type": float, "default": 0.1, "help": "at most 0.5"},
        raw={"action": "store_true", "help": "do not standardise the columns"},
    )
