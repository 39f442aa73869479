"""BoundScorer and FullSampleSplit."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, gaussians, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import beta
from sklearn import config_context
from sklearn.base import clone
from sklearn.decomposition import PCA, KernelPCA
from sklearn.exceptions import NotFittedError
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import (
    BoundScorer,
    CertifiedClassifier,
    CertifiedRegressor,
    FullSampleSplit,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVCCV,
    MultiKernelSVR,
)

X, y = blobs(90)
TRAIN, TEST = slice(60), slice(60, None)
CRITERIA = ["span", "generalization", "chaos", "pac_bayes", "support"]
HOLDOUT = BoundScorer("holdout")


def svc(**parameters):
    return MultiKernelSVC(**{"kernels": ["rbf", "linear"], **parameters})


def figure(model, criterion):
    """What the criterion names, from a model that was fitted at the wanted delta."""
    return getattr(model.bounds_, "unclipped" if criterion == "generalization" else criterion)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_criteria_read_the_fit(criterion):
    model, scorer = svc().fit(X, y), BoundScorer(criterion)
    assert scorer(model, X, y) == scorer(model, None, None) == -figure(model, criterion)
    assert type(scorer(model, X, y)) is float
    stricter = pickle.loads(pickle.dumps(BoundScorer(criterion, delta=0.02, n_candidates=4)))
    assert_allclose(stricter(model, X, y), -figure(svc(delta=0.005).fit(X, y), criterion))
    assert (stricter(model, X, y) < scorer(model, X, y)) == (criterion != "span")


def test_guarantees_are_unclipped_and_finite():
    model = svc(bound="chaos").fit(X[:30], y[:30])
    assert model.generalization_bound_ == 1 < -BoundScorer("generalization")(model, X, y)
    unpenalised = GaussianWidthSVC(family="covariance", C=1.0, gamma_range=(0.01, 1.0)).fit(X, y)
    assert -np.inf < BoundScorer("chaos")(unpenalised, X, y) < BoundScorer("chaos")(model, X, y)


@pytest.mark.parametrize(
    ("options", "delta"), [({}, 0.1), ({"delta": 0.02, "n_candidates": 4}, 0.005)]
)
def test_holdout_is_the_binomial_limit(options, delta):
    model = make_pipeline(StandardScaler(), svc(bound=None, delta=0.1)).fit(X[TRAIN], y[TRAIN])
    errors = (model.predict(X[TEST]) != y[TEST]).sum()
    expected = beta.ppf(1 - delta, errors + 1, 30 - errors)
    assert_allclose(BoundScorer("holdout", **options)(model, X[TEST], y[TEST]), -expected)


@pytest.mark.parametrize(
    "cv", [FullSampleSplit(), None, ShuffleSplit(1, test_size=0.5, random_state=0)]
)
def test_searches_over_pipelines_with_any_cv(cv):
    def pipeline(C=1.0):
        return make_pipeline("passthrough", make_pipeline(StandardScaler(), svc(C=C)))

    name, rows, labels = "pipeline__multikernelsvc__C", X[:40], y[:40]
    search = GridSearchCV(pipeline(), {name: [1e-4, 1.0]}, scoring=BoundScorer(), cv=cv)
    assert search.fit(rows, labels).best_params_ == {name: 1.0}
    if cv is not None:
        train, test = next(cv.split(rows))
        model = pipeline().fit(rows[train], labels[train])
        error = 1 - model.score(rows[test], labels[test])
        is_full = isinstance(cv, FullSampleSplit)
        assert_allclose(search.best_score_, -model[-1][-1].bounds_.span if is_full else -error)


@pytest.mark.parametrize("routing", [False, True])
def test_multi_metric_searches_with_weights(routing):
    weights, scoring = 1.0 + np.arange(90) % 3, {name: BoundScorer(name) for name in CRITERIA}
    with config_context(enable_metadata_routing=routing):
        model = svc().set_fit_request(sample_weight=True) if routing else svc()
        search = GridSearchCV(model, {"C": [0.3]}, scoring=scoring, refit="span")
        search.set_params(cv=FullSampleSplit()).fit(X, y, sample_weight=weights)
    expected = svc(C=0.3).fit(X, y, weights)
    for name in CRITERIA:
        assert search.cv_results_[f"mean_test_{name}"][0] == -figure(expected, name)


@pytest.mark.no_cover
def test_searches_in_other_processes():
    scoring = {"span": BoundScorer(), "holdout": HOLDOUT, "accuracy": "accuracy"}
    search = GridSearchCV(svc(), {"C": [1.0]}, scoring=scoring, refit=False, cv=2)
    serial, parallel = (search.set_params(n_jobs=n).fit(X, y).cv_results_ for n in (1, 2))
    for name in scoring:
        assert_allclose(parallel[f"mean_test_{name}"], serial[f"mean_test_{name}"], equal_nan=False)


@pytest.mark.parametrize("criterion", ["span", "holdout"])
def test_the_cv_estimator_takes_the_scorer(criterion):
    options = {"cv": KFold(2), "scoring": BoundScorer(criterion)}
    model = MultiKernelSVCCV("precomputed", Cs=[1.0], ps=[1.0], tol=1e-7, **options)
    expected = cross_val_score(
        MultiKernelSVC("precomputed", tol=1e-7), mixed_stack(X), y, **options
    )
    assert_allclose(model.fit(mixed_stack(X), y).best_score_, expected.mean(), atol=1e-3)


def table(rows):
    return pd.DataFrame({"x": rows[:, 0], "id": (rows[:, 1] * 1e17).astype(int), "sign": "+"})


def words(rows):
    return [[f"{value:.1f}" for value in row] for row in rows]


@pytest.mark.filterwarnings("ignore:.*unequal scales")
@pytest.mark.parametrize(
    ("model", "convert"),
    [
        (svc(bound=None), np.array),
        (svc(bound=None), lambda rows: sparse.csr_matrix(np.pad(rows, [(0, 0), (0, 300)]))),
        (svc(bound=None), lambda rows: rows + 1e4),
        (svc(bound=None, kernels="auto"), table),
        (svc(bound=None, kernels="spectrum"), words),
        (svc(bound=None, kernels="precomputed"), lambda rows: mixed_stack(rows, X[TRAIN])),
        (make_pipeline(PCA(3, svd_solver="full"), svc(bound=None)), np.array),
        (make_pipeline(KernelPCA(4, kernel="rbf"), svc(bound=None)), np.array),
    ],
    ids=["array", "sparse", "offset", "table", "list", "stack", "PCA", "KernelPCA"],
)
def test_holdout_is_refused_on_training_rows(model, convert):
    model = pickle.loads(pickle.dumps(model.fit(convert(X[TRAIN]), y[TRAIN])))
    shuffled = np.random.default_rng(0).permutation(60)
    for rows in (np.arange(60), shuffled, shuffled[:6], np.arange(90), np.arange(45, 90)):
        with pytest.raises(ValueError, match="training rows"):
            HOLDOUT(model, convert(X[rows]), y[rows])
    assert -1 <= HOLDOUT(model, convert(X[TEST]), y[TEST]) < 0


def test_holdout_recognises_more_rows_than_the_sketch_holds():
    rows, labels = blobs(1200)
    model = svc(kernels="linear", C=0.01, bound=None).fit(rows[:1000], labels[:1000])
    assert model.was_trained_on(rows[500:550], labels[500:550])
    assert not model.was_trained_on(rows[1000:], labels[1000:])


@pytest.mark.parametrize("n_points", [4, 30, 100, 1000])
def test_holdout_accepts_honest_rows_that_repeat(n_points):
    points, labels = blobs(1000)
    for seed in range(8):
        train, test = np.split(np.random.default_rng(seed).integers(n_points, size=2040), [40])
        model = svc(kernels="rbf", bound=None).fit(points[train], labels[train])
        for rows in (test[:1], test[:10], test[:40], test):
            assert not model.was_trained_on(points[rows], labels[rows])
        assert model.was_trained_on(points[train[::-1]], labels[train[::-1]])


@pytest.mark.parametrize("gammas", [[0.1, 1.0], [1e6]], ids=["smooth", "identity"])
def test_holdout_accepts_honest_folds_of_stacks(gammas):
    rows = np.round(X)
    model, cv = (
        svc(kernels="precomputed", bound=None),
        ShuffleSplit(3, test_size=0.7, random_state=0),
    )
    scores = cross_val_score(
        model, gaussians(rows, rows, gammas), y, scoring=HOLDOUT, cv=cv, error_score="raise"
    )
    assert ((scores >= -1) & (scores < 0)).all()


def test_what_has_no_bound_gets_a_clear_error():
    for model in (SVC(), MultiKernelSVR(), make_pipeline(StandardScaler(), SVC())):
        for scorer in (BoundScorer(), HOLDOUT):
            with pytest.raises(ValueError, match="SV[CR] has no bound"):
                scorer(model.fit(X, y), X, y)
    with pytest.raises(ValueError, match="`bound` is not None"):
        BoundScorer()(svc(bound=None).fit(X, y), X, y)
    with pytest.raises(ValueError, match="needs held-out rows"):
        HOLDOUT(svc(bound=None).fit(X, y))
    for scorer in (BoundScorer(), HOLDOUT):
        with pytest.raises(NotFittedError):
            scorer(svc(), X, y)


@pytest.mark.parametrize("options", [{"criterion": "best"}, {"delta": 1}, {"n_candidates": 0}])
def test_bad_parameters(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        BoundScorer(**options)


def test_reprs():
    assert repr(BoundScorer()) == "BoundScorer(criterion='span')"
    text = "BoundScorer(criterion='chaos', delta=0.1, n_candidates=3)"
    assert repr(BoundScorer("chaos", delta=0.1, n_candidates=3)) == text
    assert repr(FullSampleSplit()) == "FullSampleSplit()"


@pytest.mark.parametrize("rows", [X, sparse.csr_matrix(X), words(X), mixed_stack(X), table(X)])
def test_full_sample_split(rows):
    assert_array_equal(list(FullSampleSplit().split(rows)), [[np.arange(90)] * 2])
    assert FullSampleSplit().get_n_splits() == 1


def _rare_class(n_rows, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random(n_rows) < 0.1).astype(int)
    return rng.normal(size=(n_rows, 3)) + labels[:, None], labels


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_balanced_estimate_is_that_of_leave_one_out_and_of_unseen_rows(class_weight):
    (rows, labels), (new, new_labels) = _rare_class(150, 0), _rare_class(500, 1)
    model = MultiKernelSVC("rbf", C=1.0, class_weight=class_weight).fit(rows, labels)
    plain = clone(model).set_params(bound=None)
    left_out = cross_val_predict(plain, rows, labels, cv=LeaveOneOut())
    scorer = BoundScorer("balanced")
    expected = balanced_accuracy_score(labels, left_out) - 1
    assert scorer(model, rows, labels) == pytest.approx(expected, abs=0.04)
    expected = balanced_accuracy_score(new_labels, model.predict(new)) - 1
    assert scorer(model, new, new_labels) == pytest.approx(expected)


def test_a_balanced_search_weighs_a_rare_class_and_finds_nothing_in_noise():
    rows, labels = _rare_class(400, 0)
    scorer, grid = BoundScorer("balanced"), {"class_weight": [None, "balanced"]}
    search = GridSearchCV(MultiKernelSVC(), grid, scoring=scorer, cv=FullSampleSplit())
    assert search.fit(rows, labels).best_params_ == {"class_weight": "balanced"}
    noise = np.random.default_rng(0).normal(size=(400, 600))
    assert search.fit(noise, labels).best_score_ < -0.42
    certified = CertifiedClassifier(MultiKernelSVC()).fit(rows, labels)
    held = certified.holdout_
    expected = balanced_accuracy_score(labels[held], certified.predict(rows[held])) - 1
    assert scorer(certified, rows, labels) == pytest.approx(expected)


def test_every_report_makes_a_row_of_a_table_and_a_wrapper_shows_its_own():
    rows, labels = _rare_class(200, 0)
    models = MultiKernelSVC(), CertifiedClassifier(MultiKernelSVC())
    fit, held = (model.fit(rows, labels).bounds_ for model in models)
    assert fit.to_dict()["span"] == fit.span and fit.to_dict()["chaos"] == fit.chaos
    assert fit.to_dict()["terms[chaos][complexity]"] == fit.terms["chaos"]["complexity"]
    assert held.to_dict()["recall[1]"] == held.recall[1]
    intervals = CertifiedRegressor(MultiKernelSVR()).fit(rows, rows[:, 0]).bounds_
    assert intervals.to_dict()["radius"] == intervals.radius
    assert json.loads(json.dumps([fit.to_dict(), held.to_dict()]))[1]["n_samples"] == 50
    for html in models[1]._repr_html_(), models[1]._repr_mimebundle_()["text/html"]:
        assert held._repr_html_() in html and "MultiKernelSVC" in html
    assert "With probability" not in clone(models[1])._repr_html_()
