"""Rows and tables that lack a whole view."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import gaussians
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from small_tables import COLOURS, TABLE, WORDS, X, decisions, svc, y

from skmkl import MultiKernelOneClassSVM, MultiKernelSVC, MultiKernelSVR
from skmkl.kernels import RBF, GaussianBank, Spectrum


def at_the_mean(gram, present, weights):
    """The Gram of the rows, once the absent ones are moved to the weighted mean of the others."""
    shares = weights * present / (weights @ present)
    mixing = np.where(present[:, None], np.eye(len(gram)), shares)
    return mixing @ gram @ mixing.T


@pytest.mark.parametrize("cls", [MultiKernelSVC, MultiKernelSVR, MultiKernelOneClassSVM])
def test_a_missing_view_sits_at_its_training_mean(cls):
    present, weights = np.arange(40) % 4 > 0, np.r_[np.linspace(1, 3, 30), np.zeros(10)]
    grams = gaussians(X[:, 2:], X[:, 2:], [0.1, 1.0]).T
    stack = np.dstack([X[:, :2] @ X[:, :2].T, *(at_the_mean(g, present, weights) for g in grams)])
    holed = np.where(present[:, None] | (np.arange(5) < 2), X, np.nan)
    kernels = [("always", "linear", [0, 1]), ("some", GaussianBank([0.1, 1.0]), [2, 3, 4])]
    options = {"p": 2, "scaling": "variance", "tol": 1e-8, "bound": None}
    model = cls(kernels, missing="ignore_view", **options).fit(holed[:30], y[:30], weights[:30])
    by_hand = cls("precomputed", **options).fit(stack[:30, :30], y[:30], weights[:30])
    method = "predict" if cls is MultiKernelSVR else "decision_function"
    expected = getattr(by_hand, method)(stack[:, :30])
    assert_allclose(model.objective_, by_hand.objective_, rtol=1e-6)
    for rows in (holed, sparse.csr_matrix(holed), pd.DataFrame(holed, dtype="Float64").to_numpy()):
        assert_allclose(getattr(model, method)(rows), expected, atol=2e-3)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_table_may_lack_a_whole_view(library):
    columns = {"a": X[:, 0], "b": X[:, 1], "colour": COLOURS.tolist(), "c": X[:, 2], "dna": WORDS}
    kernels = [("ab", "rbf", ["a", "b"]), ("mixed", "auto", ["colour", "c"])]
    kernels.append(("dna", "spectrum", "dna"))
    table = library.DataFrame(columns)
    model = svc(kernels, missing="ignore_view", p=2).fit(table, y)
    base = svc(kernels, p=2).fit(table, y)
    assert_allclose(model.decision_function(table), base.decision_function(table), atol=1e-9)
    theta, coef = model.kernel_weights_ / model.kernel_scales_, model.dual_coef_[0]
    words = Spectrum()(WORDS)[model.support_] * theta[-1]
    expected = model.decision_function(table) - coef @ words + coef @ words.mean(axis=1)
    nulls = library.DataFrame(columns | {"dna": [None] * 40})
    for rows in (table[["a", "b", "colour", "c"]], nulls):
        assert_allclose(model.decision_function(rows), expected, atol=1e-9)
    blank = library.DataFrame(columns | {"colour": [None] * 40, "c": [None] * 40})
    assert_array_equal(model.predict(table[["a", "b", "dna"]]), model.predict(blank))
    with pytest.raises(ValueError, match="(?s)missing.*- b"):
        model.predict(table[["a", "colour", "c", "dna"]])
    with pytest.raises(ValueError, match="(?s)missing.*- dna"):
        base.predict(table[["a", "b", "colour", "c"]])


@pytest.mark.parametrize("library", [pd, pl])
def test_the_learned_kernel_treats_absent_views_as_predict_does(library):
    columns, kernels = dict(zip("abc", X.T, strict=False)), [("ab", "rbf", ["a", "b"])]
    kernels.append(("c", "rbf", ["c"]))
    table, blank = library.DataFrame(columns), library.DataFrame(columns | {"c": [np.nan] * 40})
    kernel = svc(kernels, missing="ignore_view", p=2).fit(table, y).kernel_
    assert_array_equal(kernel(table[["a", "b"]], table), kernel(blank, table))
    with pytest.raises(ValueError, match="(?s)missing.*- b"):
        kernel(table[["a", "c"]])
    strict = svc(kernels).fit(table, y)
    for call in (strict.predict, strict.kernel_):
        for rows in (table[["a", "b"]], blank):
            with pytest.raises(ValueError, match='missing=.*"ignore_view"'):
                call(rows)
        with pytest.raises(ValueError) as caught:
            call(table[["a", "c"]])
        assert "ignore_view" not in str(caught.value)


def test_errors_list_few_columns():
    names = [f"gene{k}" for k in range(300)]
    table = pd.DataFrame(np.tile(X, 60), columns=names)
    model = svc([("many", "rbf", names[:-1]), ("one", "rbf", names[-1:])]).fit(table, y)
    faulty = [table[names[-1:]], table[names[200:]], table[names[::-1]], table * np.nan]
    calls = [(call, rows) for call in (model.predict, model.kernel_) for rows in faulty]
    calls.append((model.kernel_, X))
    for entry in (("v", "rbf", [names]), (RBF(), names)):
        calls.append((lambda rows, entry=entry: svc([entry]).fit(rows, y), table))
    for call, rows in calls:
        with pytest.raises(ValueError) as caught:
            call(rows)
        assert str(caught.value).count("gene") <= 24


def test_every_kind_of_null_marks_a_missing_sequence():
    model = svc("spectrum", missing="ignore_view")
    expected = decisions(model, [None, *WORDS[1:]])
    for null in (np.nan, np.float32("nan"), pd.NA):
        assert_allclose(decisions(model, [null, *WORDS[1:]]), expected, atol=1e-12)


def test_only_whole_views_may_be_missing():
    model = svc([("ab", "rbf", ["a", "b"]), ("c", "rbf", ["c"])], missing="ignore_view")
    with pytest.raises(ValueError, match=r"'ab'.*\['b'\] contain NaN"):
        model.fit(TABLE.assign(b=np.r_[np.nan, X[1:, 1]]), y)
    with pytest.raises(ValueError, match="'c'.*missing in every training row"):
        model.fit(TABLE.assign(c=np.nan), y)
