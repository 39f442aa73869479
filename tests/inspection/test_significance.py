"""view_significance, and its report."""

import pickle
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import gaussians
from joblib import parallel_config
from pytest import approx
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import (
    AutoKernelRegressor,
    CertifiedClassifier,
    GaussianWidthSVC,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl.inspection import view_significance
from skmkl.kernels import RBF, Transformed

pytestmark = pytest.mark.no_cover

X = np.random.default_rng(2).normal(size=(140, 4))
X[:, 3] = X[:, 1]
TARGET = X[:, 0] + X[:, 1]
y = np.where(TARGET > 0, "yes", "no")
VIEWS = [(name, "rbf", [k]) for k, name in enumerate(["own", "shared", "noise", "copy"])]
MODEL = MultiKernelSVC(VIEWS, p=2.0)


@pytest.fixture(scope="module")
def result():
    return view_significance(MODEL, X, y)


def assert_finds_the_truth(result):
    assert set(result.significant_alone) == {"own", "shared", "copy"}
    assert result.significant_added == ["own"]


def test_a_copy_predicts_alone_and_adds_nothing(result):
    assert_finds_the_truth(result)
    assert result.score_added["copy"] == approx(0, abs=0.02)
    for name, (low, high) in result.interval_alone.items():
        assert 0 <= low < result.score_alone[name] < high <= 1
    assert not hasattr(MODEL, "classes_") and MODEL.bound == "tightest"


def test_the_scores_are_those_of_plain_refits():
    train, test = np.arange(80), np.arange(80, 140)
    found = view_significance(MODEL, X, y, cv=[(train, test)])

    def auc(views):
        model = MultiKernelSVC(views, p=2.0).fit(X[train], y[train])
        return roc_auc_score(y[test], model.decision_function(X[test]))

    assert found.score_alone["own"] == approx(auc(VIEWS[:1]))
    assert found.score_added["own"] == approx(auc(VIEWS) - auc(VIEWS[1:]))


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), MODEL),
        CalibratedClassifierCV(MODEL, cv=2),
        CertifiedClassifier(MODEL, holdout=5),
        GridSearchCV(make_pipeline(MODEL), {"multikernelsvc__C": [1.0]}, cv=2),
        MultiKernelSVC([*VIEWS, ("gone", "drop")]),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_wrappers(estimator):
    assert_finds_the_truth(view_significance(estimator, X, y, cv=2))


def test_a_frozen_model_is_refitted_and_a_frozen_step_is_named():
    frozen = FrozenEstimator(MultiKernelSVC(VIEWS[:3]).fit(X, y))
    plain = view_significance(frozen.estimator, X, y, cv=1)
    assert view_significance(make_pipeline(frozen), X, y, cv=1) == plain
    step = FrozenEstimator(StandardScaler().fit(X))
    with pytest.warns(UserWarning, match="frozen StandardScaler"):
        assert view_significance(make_pipeline(step, frozen), X, y, cv=1).notes


def test_regression_and_several_classes():
    found = view_significance(MultiKernelSVR(VIEWS, C=1.0), X, TARGET, cv=2)
    assert_finds_the_truth(found)
    assert found.chance == 0 and found.score_alone["own"] == approx(0.7, abs=0.15)
    classes = np.digitize(TARGET, [-0.7, 0.7])
    classes[0] = 7
    found = view_significance(MODEL, X, classes, cv=2)
    assert_finds_the_truth(found)
    assert "classes [7] have too few rows" in found.notes[0]


def test_a_table_with_a_dict_of_views():
    table = pd.DataFrame({"a": X[:70, 0], "b": np.where(X[:70, 2] > 0, "u", None)})
    model = AutoKernelRegressor({"number": ["a"], "level": ["b"]})
    assert view_significance(model, table, X[:70, 0], cv=1).significant_added == ["number"]


def test_any_name_will_do_in_a_dict():
    found = view_significance(MultiKernelSVC({"C": [0], "a__b": [1], 3: [2]}), X, y, cv=2)
    assert set(found.significant_added) == {"C", "a__b"} and "3" in found.p_alone


def test_noise_that_acts_as_a_ridge_raises_the_score_and_is_no_finding():
    views = [("signal", RBF(60.0), [0]), ("noise", RBF(0.1), slice(1, 51))]
    model = MultiKernelSVR(views, C=1e4, kernel_weighting="uniform", loss="squared_error")
    found = [
        view_significance(model, rows, rows[:, 0] + rows[:, 51], cv=2)
        for rows in np.random.default_rng(0).normal(size=(8, 200, 52))
    ]
    assert np.mean([each.score_added["noise"] for each in found]) > 0.1
    assert np.median([each.p_added["noise"] for each in found]) > 0.25


def test_precomputed_stacks():
    stack = np.dstack([gaussians(X[:, [k]], X[:, [k]], [0.5]) for k in range(4)])
    named = [(name, "precomputed", positions) for name, _, positions in VIEWS]
    found = view_significance(MultiKernelSVC(named), stack, y, cv=2)
    assert_finds_the_truth(found)
    plain = view_significance(MultiKernelSVC("precomputed"), stack, y, cv=2)
    assert list(plain.p_added) == [f"precomputed[{k}]" for k in range(4)]
    assert list(plain.p_added.values()) == approx(list(found.p_added.values()))


def test_one_view_adds_what_it_has_alone():
    found = view_significance(MultiKernelSVC("rbf"), X, y, cv=1)
    assert found.score_added["rbf"] == approx(found.score_alone["rbf"] - 0.5)


def test_many_views_are_compared_with_the_leading_ones():
    rows = np.c_[X, np.random.default_rng(1).normal(size=(140, 18))]
    model = MultiKernelSVC([*VIEWS, *((f"n{k}", "linear", [k]) for k in range(4, 22))])
    found = view_significance(model, rows, y, cv=2, correction="fdr")
    assert set(found.significant_alone) == {"own", "shared", "copy"}
    assert found.p_added["own"] < 0.01 and min(found.p_added["copy"], found.p_added["shared"]) > 0.1
    assert "the 5 of most importance" in found.notes[0] and "20 leading views" in repr(found)


def test_threads_and_weights(result):
    with parallel_config(backend="threading"):
        ones = {"sample_weight": np.ones(140)}
        assert view_significance(MODEL, X, y, n_jobs=2, params=ones) == result


@pytest.mark.parametrize("routing", [False, True])
def test_groups_keep_near_copies_from_counting(routing):
    rng = np.random.default_rng(0)
    groups = np.arange(28).repeat(5)
    rows = rng.normal(size=(28, 20))[groups] + 0.05 * rng.normal(size=(140, 20))
    model = GridSearchCV(MultiKernelSVC("rbf"), {"C": [1.0]}, cv=GroupKFold(2))
    assert view_significance(model.estimator, rows, groups % 2).p_alone["rbf"] < 1e-6
    with config_context(enable_metadata_routing=routing):
        found = view_significance(model, rows, groups % 2, groups=groups.astype(str), cv=1)
    assert found.p_alone["rbf"] > 0.05 and found.n_groups == found.n_samples / 5


def test_shuffled_labels_with_selected_columns():
    rng, p = np.random.default_rng(0), []
    kernel = Transformed(SelectKBest(k=2), "linear")
    model = MultiKernelSVC([(f"v{k}", kernel, slice(100 * k, 100 * k + 100)) for k in range(2)])
    for _ in range(15):
        found = view_significance(model, rng.normal(size=(50, 200)), np.arange(50) % 2, cv=3)
        p += [*found.p_alone.values(), *found.p_added.values()]
    assert np.mean(np.array(p) < 0.05) <= 0.07 and np.mean(p) > 0.4


def test_corrections(result):
    p = dict(zip(result.p_alone, [0.01, 0.04, 0.03, 0.005], strict=True))
    holm = replace(result, p_alone=p)
    assert list(holm.p_alone_adjusted.values()) == approx([0.03, 0.06, 0.06, 0.02])
    fdr = replace(holm, correction="fdr")
    assert list(fdr.p_alone_adjusted.values()) == approx([0.02, 0.04, 0.04, 0.02])


def test_the_report_as_text_html_and_a_table(result):
    lines = repr(result).splitlines()
    assert "alone: 3 of 4" in lines[0] and lines[2].split()[0] == "own" and "*" not in lines[5]
    assert pickle.loads(pickle.dumps(result)) == result
    table = pd.DataFrame(result.to_dict())
    assert table.shape == (4, 10) and table.loc["own", "p_added"] == result.p_added["own"]
    odd = view_significance(MultiKernelSVC([("<b>R&D $5", "linear")]), X, y, cv=1)
    assert next(ElementTree.fromstring(odd._repr_html_()).iter("td")).text == "<b>R&D $5"


@pytest.mark.parametrize(
    "estimator, changes, message",
    [
        (SVC(), {}, "needs one skmkl estimator"),
        (MultiKernelSVC, {}, "needs a classifier or a regressor"),
        (MultiKernelOneClassSVM(), {}, "needs a classifier or a regressor"),
        (GaussianWidthSVC(), {}, "has no views"),
        (GridSearchCV(MODEL, {"own__gamma": [1]}), {}, "out of the grid"),
        (GridSearchCV(MODEL, [{"kernels": ["rbf"]}]), {}, "out of the grid"),
        (MultiKernelSVC([("a", "rbf", [9])]), {}, r"(?s)9.*views \['a'\]"),
        (MODEL, {"y": y[:9]}, "inconsistent numbers"),
        (MultiKernelSVR(), {"y": np.ones((9, 2))}, r"X has 140 rows.*\(9, 2\)"),
        (MultiKernelSVR(), {"y": np.full((140, 2), "NaT", "m8[h]")}, "have no target"),
        (MultiKernelSVR(), {"y": np.ma.masked_greater(X[:, :2], 1)}, "contains NaN"),
        (MODEL, {"y": np.sort(y), "cv": KFold(2)}, "nothing to rank"),
        (MODEL, {"groups": np.zeros(140)}, "nothing to rank"),
        (MODEL, {"groups": [1, 2]}, "one group label for each row"),
        (MODEL, {"alpha": 5}, "alpha must be"),
        (MODEL, {"correction": "none"}, "correction must be"),
        (MODEL, {"max_others": 0}, "max_others must be"),
    ],
)
def test_bad_input(estimator, changes, message):
    with pytest.raises(ValueError, match=message):
        view_significance(estimator, **({"X": X, "y": y} | changes))
