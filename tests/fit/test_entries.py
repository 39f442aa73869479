"""The entries of `kernels`: their names, columns and nested parameters."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, gaussians, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small_tables import TABLE, X, decisions, shared_letters, svc, y

from skmkl import AutoKernelClassifier, MultiKernelSVC
from skmkl.inspection import association_test
from skmkl.kernels import RBF, GaussianBank, Linear, Lookup, PerFeature, Transformed


def test_names():
    kernels = [RBF(0.1), "linear", ("bank", GaussianBank([1, 2])), ("off", "drop"), RBF(0.5)]
    model = svc(kernels).fit(X, y)
    assert list(model.kernel_names_) == ["rbf-1", "linear", "bank[0]", "bank[1]", "rbf-2"]
    weights = model.kernel_weights_
    shares = {"rbf-1": weights[0], "linear": weights[1], "bank": weights[2:4].sum()}
    assert model.view_weights_ == pytest.approx(shares | {"rbf-2": weights[4]})
    assert list(model.view_importances_) == ["rbf-1", "linear", "bank", "rbf-2"]
    assert sum(model.view_importances_.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ([("a", "rbf"), ("a", "linear")], "2 kernels are named 'a'"),
        ([("C", "rbf")], "'C' clashes"),
        ([("a__b", "rbf")], "'a__b' clashes"),
        ("gaussian", "'gaussian' is not a kernel.*'rbf'"),
        (None, "None is not a kernel"),
        ([(RBF(), [0, 1])], r"\(name, kernel, columns\)"),
        (["rbf", "precomputed"], "Lookup"),
        ([("v", "rbf", [])], "'v'.*no columns"),
        ([("v", "rbf", make_column_selector("^z"))], "'v'.*no columns"),
        ([("v", "rbf", ["a", "z"])], "'v'.*no column 'z'"),
        ([("v", "rbf", [5])], "'v'.*positions below 5"),
        ([("v", "rbf", [0.0])], "'v'.*not a column"),
        ([("v", "rbf", True)], "'v'.*not a column"),
        ([("v", "rbf", [True, False])], "'v'.*mask needs 5"),
    ],
)
def test_bad_entries(kernels, message):
    with pytest.raises(ValueError, match=message):
        svc(kernels).fit(TABLE, y)


@pytest.mark.parametrize(
    "columns",
    [
        [3, 1],
        (0, -1),
        np.array([1, 2]),
        range(2),
        slice(1, None, 2),
        slice(-2, None),
        [True, False, True, False, False],
        np.arange(5) > 2,
        ["d", "a"],
        pd.Index(["b", "c"]),
        slice("b", "d"),
        slice(None, "b"),
        make_column_selector("[ae]"),
        lambda table: [table.shape[1] - 1],
    ],
)
def test_columns_are_those_of_column_transformer(columns):
    like = list(columns) if isinstance(columns, range | tuple) else columns
    chosen = ColumnTransformer([("v", "passthrough", like)]).fit_transform(TABLE)
    tables = [TABLE]
    if not isinstance(columns, make_column_selector):
        tables.append(pl.DataFrame(X, list("abcde")))
        if "'" not in str(columns):
            tables += [X, sparse.csc_matrix(X)]
    for table in tables:
        model = svc([("v", "linear", columns)], scaling=None).fit(table, y)
        assert_allclose(model.kernel_(table), chosen @ chosen.T, atol=1e-12)


@pytest.mark.parametrize(("table", "column"), [(TABLE, "c"), (X, 2), (sparse.csr_matrix(X), -3)])
def test_one_column_without_a_list(table, column):
    found = decisions(svc([("v", "auto", column)]), table)
    assert_allclose(found, decisions(svc(), X[:, [2]]), atol=1e-9)


def test_nested_parameters_in_a_search():
    def entries(gamma=0.1, second="linear", length=1.0):
        third = ("process", Matern(length), [4])
        return [("near", RBF(gamma), [0, 1]), ("far", second, [2, 3]), third]

    kernels = [("near", "rbf", [0, 1]), *entries()[1:]]
    grid = {"near__gamma": [0.01, 5.0], "far": ["drop", "poly"], "process__length_scale": [0.2]}
    options = {"cv": 2, "scoring": lambda model, X, y: model.decision_function(X) @ y}
    results = GridSearchCV(svc(kernels, p=2), grid, **options).fit(X, y).cv_results_
    for point, score in zip(results["params"], results["mean_test_score"], strict=True):
        model = svc(entries(point["near__gamma"], point["far"], 0.2), p=2)
        assert score == cross_val_score(model, X, y, **options).mean()
    assert len(set(results["mean_test_score"])) == 4
    assert kernels == [("near", "rbf", [0, 1]), *entries()[1:]]


def test_get_and_set_params():
    model = svc(["rbf", "rbf", ("v", Transformed(StandardScaler(), "poly"), [0])])
    kernels = model.kernels
    assert model.set_params(**model.get_params()).kernels is kernels
    changes = {"rbf-2__gamma": 3, "v__kernel__degree": 2, "v__transformer__with_std": False}
    model.set_params(**changes, **{"rbf-1": "linear"})
    assert changes.items() <= clone(model).get_params().items()
    assert list(model.fit(X, y).kernel_names_) == ["rbf-1", "rbf-2", "v"]
    assert kernels[2][1].kernel == "poly" and kernels[2][1].transformer.with_std
    for name in ("w__gamma", "v__gamma"):
        with pytest.raises(ValueError, match="Invalid parameter"):
            model.set_params(**{name: 1})
    with pytest.raises(ValueError, match="'f' has no parameters"):
        svc([("f", shared_letters)]).set_params(f__gamma=1)


def test_a_dropped_view_is_not_read():
    model = svc([("kept", "auto", ["a", "b"]), ("gone", "drop", ["c", "nowhere"])])
    assert_allclose(decisions(model, TABLE.assign(c=np.nan)), decisions(svc(), X[:, :2]), atol=1e-9)


def test_named_precomputed_groups():
    stack = mixed_stack(X)
    kept = stack[:, :, [3, 0, 1]]
    stack[:, :, 2] = np.nan
    model = svc([("dot", "precomputed", -1), ("x", "drop", 2), ("rbf", "precomputed", slice(2))])
    assert_allclose(decisions(model, stack), decisions(svc("precomputed"), kept), atol=1e-6)
    assert list(model.kernel_names_) == ["dot", "rbf[0]", "rbf[1]"]
    found, expected = cross_val_score(model, stack, y), cross_val_score(svc("precomputed"), kept, y)
    assert_array_equal(found, expected)
    masked = np.ma.masked_array(stack)
    masked[3, 5, 1] = np.ma.masked
    for call in (model.predict, lambda stack: model.fit(stack, y)):
        for holed in (masked, masked.filled(np.nan)):
            with pytest.raises(ValueError, match=r"'rbf\[1\]' contains NaN"):
                call(holed)


@pytest.mark.parametrize(
    ("convert", "copies"), [(np.ascontiguousarray, 0), (np.asfortranarray, 1), (np.float32, 1)]
)
def test_precomputed_input_is_copied_at_most_once(convert, copies):
    rows, labels = blobs(400)
    stack = gaussians(rows, rows, np.geomspace(0.01, 3, 30))
    given, model = convert(stack), svc("precomputed").fit(stack, labels)
    for call in (lambda: model.fit(given, labels), lambda: model.predict(given)):
        tracemalloc.start()
        try:
            call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < (copies + 0.5) * stack.nbytes
    assert len(pickle.dumps(model)) < 8 * 400**2 / 10


@pytest.mark.parametrize("columns", [["a"], "a", slice("a", "b"), make_column_selector("a")])
def test_names_on_an_array_point_to_set_output(columns):
    with pytest.raises(ValueError, match=r"'v'.*set_output\(transform=\"pandas\"\)"):
        make_pipeline(StandardScaler(), svc([("v", "rbf", columns)])).fit(TABLE, y)


def test_per_feature_members_are_the_columns_in_order():
    bank = svc([("x", PerFeature("linear"))], tol=1e-8).fit(TABLE, y)
    entries = svc([(name, "linear", [name]) for name in TABLE], tol=1e-8).fit(TABLE, y)
    assert_allclose(bank.kernel_weights_, entries.kernel_weights_, atol=1e-4)
    assert list(bank.view_importances_) == ["x"]
    assert list(entries.view_importances_) == list("abcde")


ROWS = np.random.default_rng(0).normal(size=(60, 3))
LABELS = ROWS[:, 0] > 0
GRAM = ROWS @ ROWS.T


def test_a_dict_may_hold_kernel_objects():
    kernels = {
        "own": RBF(0.1),
        "process": Matern(),
        "function": lambda A, B: A @ B.T,
        "pairwise": partial(rbf_kernel, gamma=2.0),
    }
    given = MultiKernelSVC(kernels | {"selected": lambda X, k=1: [k]}, p=2).fit(ROWS, LABELS)
    listed = MultiKernelSVC([*kernels.items(), ("selected", "auto", [1])], p=2).fit(ROWS, LABELS)
    np.testing.assert_array_equal(given.decision_function(ROWS), listed.decision_function(ROWS))
    views = {"line": Linear(), "first": [0]}
    assert clone(AutoKernelClassifier(views)).fit(ROWS, LABELS).score(ROWS, LABELS) > 0.95
    assert sorted(association_test(ROWS, LABELS, views).significant) == ["first", "line"]


@pytest.mark.parametrize(
    ("views", "remedy"),
    [
        ({"a": "rbf"}, "list of entries"),
        ({"a": (RBF(), [0])}, "list of entries"),
        ({"a": "precomputed"}, "list of entries"),
        ({"a": GRAM}, r"Lookup\(matrix\)"),
        ([["rbf", "linear"]], "side by side"),
    ],
)
def test_a_kernel_in_the_wrong_place_is_refused_with_a_remedy(views, remedy):
    for cls in MultiKernelSVC, AutoKernelClassifier:
        with pytest.raises(ValueError, match=remedy):
            cls(views).fit(ROWS, LABELS)
    with pytest.raises(ValueError, match=remedy):
        association_test(ROWS, LABELS, views)


def test_names_of_kernels_may_still_name_columns_and_entries():
    table = pd.DataFrame(ROWS, columns=["text", "b", "c"])
    assert MultiKernelSVC({"a": "text"}).fit(table, LABELS).score(table, LABELS) > 0.9
    model = MultiKernelSVC(["rbf"]).set_params(rbf="linear").fit(ROWS, LABELS)
    assert model.kernel_names_.tolist() == ["rbf"] and model.get_params()["rbf"] == "linear"


@pytest.mark.parametrize("views", ["precomputed", [("a", "precomputed", [0])]])
def test_a_precomputed_view_gets_a_remedy_that_works(views):
    with pytest.raises(ValueError, match=r"Lookup\(matrix\)"):
        AutoKernelClassifier(views).fit(GRAM[:, :, None], LABELS)
    with pytest.raises(ValueError, match=r"Lookup\(matrix\)"):
        association_test(GRAM[:, :, None], LABELS, views)
    ids, remedy = np.arange(60)[:, None], [("a", Lookup(GRAM), 0)]
    model = AutoKernelClassifier(remedy).fit(ids[:40], LABELS[:40])
    assert model.score(ids[40:], LABELS[40:]) >= 0.9
    assert association_test(ids, LABELS, remedy).significant == ["a"]
