"""MultiKernelSVCCV, against the same search through GridSearchCV."""

import numpy as np
import pytest
from helpers import blobs, mixed_stack
from pytest import approx
from sklearn import config_context
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_validate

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


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fold_that_trains_on_no_weight_counts_for_nothing():
    X, y = blobs(60, 2)
    rows = np.arange(60)
    usable, weightless = (rows[:40], rows[40:]), (rows[:10], rows[40:])
    scores = []
    for folds in [usable], [usable, weightless]:
        model = MultiKernelSVCCV(KERNELS, Cs=[1.0], cv=folds, class_weight="balanced")
        scores.append(model.fit(X, y, sample_weight=rows >= 10).best_score_)
    assert scores[0] == scores[1]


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


@pytest.mark.parametrize(
    "scoring", [["accuracy", "f1"], {"a": "f1"}, lambda model, X, y: {"a": 1.0, "b": 0.0}]
)
def test_several_metrics_are_refused(scoring):
    with pytest.raises(ValueError, match="scoring.*chosen by one"):
        MultiKernelSVCCV(scoring=scoring).fit(*blobs(30))


@pytest.mark.parametrize("request_", [False, True, "importance"])
def test_a_scorer_gets_the_weights_that_it_requests(request_):
    (X, y), rng = blobs(60), np.random.default_rng(0)
    metadata = {"sample_weight": rng.uniform(0.1, 2, 60), "groups": np.arange(60) % 7}
    metadata |= {"importance": rng.uniform(0, 2, 60).tolist()} if request_ == "importance" else {}
    with config_context(enable_metadata_routing=True):
        scorer = make_scorer(accuracy_score).set_score_request(sample_weight=request_)
        ours, theirs = both(KERNELS, GroupKFold(3), scorer)
        theirs.estimator.set_fit_request(sample_weight=True)
        assert_same(ours.fit(X, y, **metadata), theirs.fit(X, y, **metadata))
        with pytest.raises(TypeError, match="colour.*neither cv nor scoring"):
            ours.fit(X, y, colour=y)


@pytest.mark.parametrize("cv", [GroupKFold(2), "span"])
def test_groups_are_requested_if_the_splitter_needs_them(cv):
    (X, y), groups = blobs(60), np.arange(60) % 6
    model = MultiKernelSVCCV(Cs=[1], ps=[1], cv=cv)
    with config_context(enable_metadata_routing=True):
        results = cross_validate(
            model, X, y, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    for fitted in results["estimator"]:
        assert ("one group" in (fitted.bounds_.reason or "")) == (cv != "span")


@pytest.mark.parametrize("precomputed", [False, True])
def test_only_folds_given_by_their_number_train_on_a_sample(set_limits, precomputed):
    set_limits(search_rows=30)
    (X, y), seen = blobs(150), []
    X = mixed_stack(X) if precomputed else X

    def scorer(model, X, y):
        seen.append((len(model.support_), len(y)))
        return model.score(X, y)

    kernels = "precomputed" if precomputed else KERNELS
    model = MultiKernelSVCCV(kernels, Cs=[1], ps=[1], loss="logistic", scoring=scorer)
    for cv, n_trained in (3, 30), (StratifiedKFold(3), 100):
        seen.clear()
        assert len(model.set_params(cv=cv).fit(X, y).support_) == 150
        assert seen == [(n_trained, 50)] * 3 and model.best_score_ > 0.7
    assert model.set_params(cv="span", scoring=None).fit(X, y).best_score_ > 0.7


@pytest.mark.parametrize("cv", [5, StratifiedKFold(3, shuffle=True, random_state=0)])
@pytest.mark.parametrize("precomputed", [False, True])
def test_resampled_noise_scores_as_guessing_does(cv, precomputed):
    rng = np.random.default_rng(0)
    X, y, rows = rng.normal(size=(100, 5)), np.arange(100) % 2, rng.integers(100, size=400)
    X = mixed_stack(X)[np.ix_(rows, rows)] if precomputed else X[rows]
    kernels = "precomputed" if precomputed else "auto"
    model = MultiKernelSVCCV(kernels, Cs=[10], ps=[2], cv=cv, bound=None).fit(X, y[rows])
    assert 0.35 < model.best_score_ < 0.65


def test_the_copies_in_a_table_of_levels_stay_in_their_folds():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(200, 2)) * 1.0
    y = (X[:, 0] == 1) ^ (rng.random(200) < 0.1)
    ours, theirs = both(KERNELS, 4, None)
    assert_same(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("n_groups", "n_folds"), [(60, 5), (4, 4)])
def test_groups_leave_together_with_the_default_folds(n_groups, n_folds):
    rng, groups = np.random.default_rng(0), np.arange(240) % n_groups
    X = rng.normal(size=(n_groups, 20))[groups] + 0.01 * rng.normal(size=(240, 20))
    model = MultiKernelSVCCV(Cs=[10], ps=[2], bound=None).fit(X, groups % 2, groups=groups)
    assert model.best_score_ < 0.65
    assert sum(key.startswith("split") for key in model.cv_results_) == n_folds
    with pytest.raises(ValueError, match="single group"):
        model.fit(X, groups % 2, groups=0 * groups)
