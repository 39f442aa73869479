"""Views as a dict, the views' contributions, and the importances of columns and for classes."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    GaussianWidthSVC,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVCCV,
    MultiKernelSVR,
    restrict_views,
)
from skmkl.kernels import RBF, GaussianBank, PerFeature, Transformed

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(200, 6)), columns=list("abcdef"))
X = TABLE.to_numpy()
SIGNAL = 2 * X[:, 1] - X[:, 4]
Y = (SIGNAL > 0).astype(int)
VIEWS = {"left": ["a", "b", "c"], "right": ["c", "d", "e", "f"]}
POSITIONS = {"left": [0, 1, 2], "right": [2, 3, 4, 5]}


@pytest.mark.parametrize(
    "model",
    [MultiKernelSVC(), MultiKernelSVCCV(Cs=[1], cv=2), MultiKernelSVR(), MultiKernelOneClassSVM()],
)
def test_a_dict_is_a_list_of_auto_views(model):
    listed = clone(model).set_params(kernels=[(name, "auto", VIEWS[name]) for name in VIEWS])
    given = clone(model).set_params(kernels=VIEWS).fit(TABLE, Y)
    assert given.view_importances_ == listed.fit(TABLE, Y).view_importances_
    assert given.kernels == VIEWS


@pytest.mark.parametrize("cls", [MultiKernelSVC, AutoKernelClassifier])
def test_a_dict_takes_any_name_and_sets_and_single_columns(cls):
    views = {"C": {"b", "a"}, "GO__0001": "e", 7: pd.Index(["f"]), "n_jobs": np.array(["c"])}
    assert list(cls(views).fit(TABLE, Y).view_importances_) == ["C", "GO__0001", "7", "n_jobs"]


@pytest.mark.parametrize("table", [TABLE, pl.from_pandas(TABLE)])
def test_absent_columns_are_listed_in_one_error_and_can_be_skipped(table):
    views = {"one": ["b", "x1"], "two": {"x2", "e", "x1"}, "gone": ["x3"], "whole": slice(0, 2)}
    with pytest.raises(ValueError, match="'one', 'two', 'gone'.*'x1', 'x2', 'x3'.*restrict_views"):
        MultiKernelSVC(views).fit(table, Y)
    kept = restrict_views(views, table)
    assert kept == {"one": ["b"], "two": ["e"], "whole": slice(0, 2)}
    assert MultiKernelSVC(kept).fit(table, Y).score(table, Y) > 0.9
    entries = ["linear", ("one", "rbf", ["b", "x1"]), ("gone", "rbf", "x3")]
    assert restrict_views(entries, table) == ["linear", ("one", "rbf", ["b"])]
    with pytest.raises(ValueError, match="no names"):
        restrict_views(views, X)


def test_a_kernel_given_by_name_takes_nested_parameters():
    assert MultiKernelSVC("rbf").set_params(kernels__gamma=1).kernels.gamma == 1
    with pytest.raises(ValueError, match="name__gamma"):
        MultiKernelSVC(["rbf"]).set_params(kernels__gamma=1)


def test_a_contribution_is_the_views_kernel_expansion():
    views = [("one", RBF(0.3), [0, 1]), ("two", RBF(0.2), [0, 1]), ("three", "linear", [4])]
    model = MultiKernelSVC(views, p=2).fit(X, Y)
    rows, support = X[:7] + 0.1, X[model.support_]
    grams = [rbf_kernel(rows[:, :2], support[:, :2], gamma=gamma) for gamma in (0.3, 0.2)]
    grams.append(np.outer(rows[:, 4], support[:, 4]))
    factors = model.kernel_weights_ / model.kernel_scales_
    expected = np.einsum("k,kij,pj->ikp", factors, grams, model.dual_coef_)
    np.testing.assert_allclose(model.view_contributions(rows), expected, atol=1e-9)


@pytest.mark.parametrize(
    "model, y, method",
    [
        (
            MultiKernelSVC(POSITIONS, multi_class="ovr"),
            np.digitize(SIGNAL, [-1, 1]),
            "decision_function",
        ),
        (MultiKernelSVC(POSITIONS, approximation_rank=20), Y, "decision_function"),
        (MultiKernelSVR(POSITIONS), SIGNAL, "predict"),
        (MultiKernelOneClassSVM(POSITIONS), None, "decision_function"),
        (AutoKernelClassifier(POSITIONS), Y, "decision_function"),
        (AutoKernelRegressor(POSITIONS), 1e4 * SIGNAL + 5e6, "predict"),
    ],
)
def test_contributions_add_up_to_the_score(model, y, method):
    parts = model.fit(X, y).view_contributions(X[:20])
    assert parts.shape == (20, 2, len(model.intercept_))
    total = (parts.sum(axis=1) + model.intercept_).squeeze()
    np.testing.assert_allclose(total, getattr(model, method)(X[:20]), rtol=1e-9, atol=1e-9)


def test_contributions_of_stacks_and_of_dask_arrays_with_an_empty_chunk():
    stack = X[:, None, [1, 4]] * X[:, [1, 4]]
    model = MultiKernelSVC("precomputed", p=2).fit(stack, Y)
    total = model.view_contributions(stack).sum(axis=1) + model.intercept_
    np.testing.assert_allclose(total[:, 0], model.decision_function(stack), atol=1e-9)
    assert model.kernel_labels_.tolist() == ["precomputed[0]", "precomputed[1]"]
    assert not hasattr(model, "feature_importances_")
    model, lazy = MultiKernelSVC(POSITIONS).fit(X, Y), da.from_array(X, ((90, 0, 110), 6))
    np.testing.assert_allclose(
        model.view_contributions(lazy).compute(), model.view_contributions(X)
    )
    np.testing.assert_array_equal(model.predict(lazy).compute(), model.predict(X))


@pytest.mark.parametrize(
    "model", [MultiKernelSVC(p=2), MultiKernelSVC(multi_class="ovr"), AutoKernelClassifier()]
)
def test_each_class_has_its_own_importances(model):
    labels = np.array(["u", "v", "w", "z"])[np.arange(200) % 4]
    rows = X + 4 * np.c_[labels == "u", labels == "v", labels == "w", np.zeros((200, 3))]
    views = {"of u": [0], "of v": [1], "of w": [2], "noise": [3]}
    model.set_params(**{"views" if "views" in vars(model) else "kernels": views}).fit(rows, labels)
    for label in "uvw":
        shares = model.class_view_importances_[label]
        assert max(shares, key=shares.get) == f"of {label}"
        assert sum(shares.values()) == pytest.approx(1)


def test_linear_importances_are_slopes_times_mean_deviations():
    rows = X * [1, 2, 1, 1, 0.5, 1]
    model = MultiKernelSVR("linear", loss="squared_error", C=100).fit(rows, SIGNAL)
    expected = np.array([0, 2, 0, 0, 1, 0]) * np.abs(X - X.mean(axis=0)).mean(axis=0)
    np.testing.assert_allclose(model.feature_importances_, expected / expected.sum(), atol=5e-3)


def test_importances_are_the_mean_absolute_contributions():
    model = MultiKernelSVC(p=2).fit(X, Y)
    expected = np.abs(model.feature_contributions(X[model.support_])[:, :-1, 0]).mean(axis=0)
    np.testing.assert_allclose(model.feature_importances_, expected / expected.sum(), atol=1e-2)
    from_sparse = MultiKernelSVC(p=2).fit(sparse.csr_array(X), Y).feature_importances_
    np.testing.assert_allclose(from_sparse, model.feature_importances_, atol=1e-2)


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC("rbf"),
        MultiKernelSVC("laplacian"),
        MultiKernelSVC("table"),
        MultiKernelSVC(VIEWS),
        MultiKernelSVC(PerFeature("auto")),
        MultiKernelSVC([RBF(0.1), RBF(0.3), "linear"], p=2, approximation_rank=40),
        MultiKernelSVC(Transformed(StandardScaler(), "linear")),
        MultiKernelSVC(VIEWS, missing="ignore_view"),
        MultiKernelSVC([(name, "laplacian", [name]) for name in TABLE]),
        GaussianWidthSVC(C=1, family="per_feature"),
        GaussianWidthSVC(C=1, family="covariance"),
        AutoKernelClassifier(VIEWS),
    ],
    ids=repr,
)
def test_importances_select_the_columns_that_matter(model):
    if "bound" in vars(model):
        model.set_params(bound=None)
    selector = SelectFromModel(model, threshold=-np.inf, max_features=2).fit(TABLE, Y)
    assert selector.get_feature_names_out().tolist() == ["b", "e"]
    importances = pickle.loads(pickle.dumps(selector.estimator_)).feature_importances_
    assert importances.sum() == pytest.approx(1) and importances.min() >= 0


@pytest.mark.parametrize("model", [MultiKernelSVR("linear"), AutoKernelRegressor()])
def test_correlated_columns_that_carry_the_model_together_show_their_share(model):
    copies = X[:, :1] + 0.3 * np.random.default_rng(1).normal(size=(200, 10))
    model.fit(np.c_[copies, X[:, 1:]], X[:, 0] + X[:, 1])
    assert model.feature_importances_[:10].sum() == pytest.approx(0.5, abs=0.07)
    assert model.feature_importances_[10] == pytest.approx(0.5, abs=0.07)


def test_a_view_that_only_memorises_rows_earns_its_columns_little():
    views = [("real", "linear", [1, 4]), ("noise", RBF(50.0), [0, 2, 3])]
    y = SIGNAL + 2 * np.random.default_rng(1).normal(size=200)
    model = MultiKernelSVR(views, p=2, C=1, loss="squared_error").fit(X, y)
    deviations = model.view_contributions(X)[:, :, 0].std(axis=0)
    assert deviations[1] > deviations[0] / 2
    assert model.feature_importances_[[0, 2, 3]].max() < 0.05


def test_the_importances_of_many_problems_come_from_some_of_them():
    labels = np.digitize(X[:, 1], np.quantile(X[:, 1], np.arange(1, 10) / 10))
    model = MultiKernelSVC("linear", C=1.0, bound=None).fit(X, labels)
    assert len(model.problems_) == 45 and model.feature_importances_[1] > 0.5


def test_the_importances_of_many_targets_follow_those_that_vary_most():
    targets = np.tile(X[:, :1], 40)
    targets[:, 2] = 400 * X[:, 1]
    model = MultiKernelSVR("linear", loss="squared_error", C=10).fit(X, targets)
    assert model.feature_importances_[1] == pytest.approx(400 / 439, abs=0.03)


def test_a_categorys_levels_count_for_their_column():
    table = pd.DataFrame({"kind": np.array(["p", "q"])[Y], "x": X[:, 0], "y": X[:, 2]})
    assert MultiKernelSVC().fit(table, Y).feature_importances_[0] > 0.5


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC(),
        MultiKernelSVC("linear"),
        MultiKernelSVC(PerFeature("linear"), p=2),
        MultiKernelSVC("table", bound=None),
        AutoKernelClassifier(),
        AutoKernelRegressor(),
    ],
)
def test_no_column_stands_out_on_shuffled_labels(model):
    rows = np.random.default_rng(1).normal(size=(60, 200))
    assert model.fit(rows, np.arange(60) % 2).feature_importances_.max() < 0.2


@pytest.mark.parametrize("kernel", ["poly", Transformed(PCA(2))])
def test_a_kernel_that_mixes_its_columns_has_no_importances(kernel):
    with pytest.raises(AttributeError, match="permutation_importance"):
        _ = MultiKernelSVC(kernel).fit(X, Y).feature_importances_
    with pytest.raises(NotFittedError):
        _ = MultiKernelSVC(kernel).feature_importances_


def test_labels_name_widths_and_columns():
    views = [
        ("bank", GaussianBank([0.5, 2]), ["a"]),
        ("each", PerFeature("rbf"), ["e", "b"]),
        ("banks", Transformed(StandardScaler(), PerFeature(GaussianBank([1, 3]))), ["f"]),
        ("plain", "linear"),
    ]
    labels = ["bank: gamma=0.5", "bank: gamma=2", "each: e", "each: b"]
    labels += ["banks: f, gamma=1", "banks: f, gamma=3", "plain"]
    assert MultiKernelSVC(views, bound=None).fit(TABLE, Y).kernel_labels_.tolist() == labels
    by_position = MultiKernelSVC([("each", PerFeature("linear"), [4, 1])]).fit(X, Y)
    assert by_position.kernel_labels_.tolist() == ["each: column 4", "each: column 1"]


def test_many_table_views_keep_equal_relevances_and_show_the_planted_one():
    rows = np.random.default_rng(2).normal(size=(80, 160))
    views = {f"set {k}": range(4 * k, 4 * k + 4) for k in range(40)}
    model = AutoKernelClassifier(views).fit(rows, rows[:, 28:32].sum(axis=1) > 0)
    assert max(model.view_importances_, key=model.view_importances_.get) == "set 7"
    assert not model._model.views.kernel.uses_labels
