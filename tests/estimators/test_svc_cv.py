"""MultiKernelSVCCV, against the same search through GridSearchCV."""

import numpy as np
import pytest
from helpers import blobs, mixed_stack
from pytest import approx
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold

from skmkl import BoundScorer, FullSampleSplit, MultiKernelSVC, MultiKernelSVCCV
from skmkl.kernels import RBF, Transformed

KERNELS, GRID = [RBF(0.05), RBF(0.5), "linear"], {"C": [0.03, 1.0], "p": [1.0, 2.0]}


def both(kernels, cv, scoring, **options):
    options["tol"] = 1e-7
    ours = MultiKernelSVCCV(kernels, Cs=GRID["C"], ps=GRID["p"], cv=cv, scoring=scoring, **options)
    return ours, GridSearchCV(MultiKernelSVC(kernels, **options), GRID, cv=cv, scoring=scoring)


def assert_same(ours, theirs):
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key in ("split0_test_score", "mean_test_score", "std_test_score"):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=1e-3)
    assert ours.best_score_ == approx(theirs.best_score_, abs=1e-3)


@pytest.mark.parametrize(
    ("n_classes", "scoring", "options"),
    [
        (2, "roc_auc", {"class_weight": "balanced"}),
        (3, None, {"share_weights": False, "n_jobs": 2}),
        (3, "neg_log_loss", {"loss": "logistic", "multi_class": "ovr"}),
        (2, BoundScorer(), {}),
    ],
)
@pytest.mark.parametrize("precomputed", [False, True])
def test_folds(n_classes, scoring, options, precomputed):
    X, y = blobs(60, n_classes)
    X, y = mixed_stack(X) if precomputed else X, np.array(list("abc"))[y]
    ours, theirs = both(
        "precomputed" if precomputed else KERNELS, GroupKFold(3), scoring, **options
    )
    groups = np.arange(60) % 7
    assert_same(ours.fit(X, y, groups=groups), theirs.fit(X, y, groups=groups))
    refit = theirs.estimator.set_params(C=ours.C_, p=ours.p_).fit(X, y)
    np.testing.assert_allclose(ours.decision_function(X), refit.decision_function(X))


def test_a_supervised_transformer_never_sees_the_test_fold():
    X, y = np.random.default_rng(0).normal(size=(40, 300)), np.arange(40) % 2
    ours, theirs = both([Transformed(SelectKBest(k=5), "linear")], 4, None)
    assert_same(ours.fit(X, y), theirs.fit(X, y))
    assert ours.best_score_ < 0.75


def test_span():
    X, y = blobs()
    ours = both(KERNELS, "span", None)[0].fit(X, y)
    theirs = both(KERNELS, FullSampleSplit(), BoundScorer())[1].fit(X, y)
    np.testing.assert_allclose(
        ours.cv_results_["mean_test_score"] - 1, theirs.cv_results_["mean_test_score"], atol=1e-4
    )
    assert ours.best_params_ == theirs.best_params_
    assert len(MultiKernelSVCCV(Cs=3, ps=[1], scoring="span").fit(X, y).cv_results_["params"]) == 3


@pytest.mark.parametrize(
    "options",
    [{"Cs": []}, {"Cs": [0]}, {"Cs": 0}, {"ps": [0.5]}, {"cv": 1}, {"cv": "span", "scoring": "f1"}],
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        MultiKernelSVCCV(**options).fit(*blobs(20))


@pytest.mark.parametrize(
    "scoring",
    [lambda model, X, y: model.score(X, y), make_scorer(lambda y, guess: np.mean(y == guess))],
)
def test_a_scorer_that_takes_no_weights(scoring):
    X, y = blobs(40)
    model = MultiKernelSVCCV(Cs=[1], ps=[1], scoring=scoring)
    assert model.fit(X, y).best_score_ == MultiKernelSVCCV(Cs=[1], ps=[1]).fit(X, y).best_score_
    with pytest.raises(TypeError, match="scoring does not take it"):
        model.fit(X, y, sample_weight=1 + np.arange(40) % 2)
