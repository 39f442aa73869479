"""The text kernel, and the kernels for texts and trends that the AutoKernel pair adds."""

import pickle
import unicodedata
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import TfidfVectorizer

from skmkl import AutoKernelClassifier, AutoKernelRegressor, MultiKernelSVC, MultiKernelSVR
from skmkl.kernels import Text

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


JOBS = {"nurse": 0, "engineer": 3, "водитель": -2, "软件工程师": 5}


def jobs(n, seed):
    """Nearly every title is new, and one of its words decides the pay."""
    rng = np.random.default_rng(seed)
    words = rng.choice(list(JOBS), n)
    titles = [f"{word} {rng.integers(10**6):x}" for word in words]
    table = pd.DataFrame({"title": titles, "age": rng.normal(size=n), "noise": rng.normal(size=n)})
    return table, np.array([JOBS[word] for word in words]) + table["age"].to_numpy()


(TABLE, PAY), (NEW, NEW_PAY) = jobs(200, 0), jobs(200, 1)


def test_the_kernel_is_the_cosine_of_scikit_learns_vectors():
    old, new = [*TABLE["title"][:50], ""], NEW["title"][:20]
    oracle = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True).fit(old)
    expected = (oracle.transform(new) @ oracle.transform(old).T).toarray()
    assert_allclose(Text().fit(old)(new, old), expected, atol=1e-6)


def test_gaps_forms_and_long_documents():
    long = " ".join(f"{number:x}" for number in range(30_000))
    kernel = Text().fit(["café", None, "", long, "\ud800"])
    assert kernel(["CAFÉ"], [unicodedata.normalize("NFD", "café")]) == pytest.approx(1)
    assert not kernel([None, np.nan, ""], ["café", "", None]).any()
    assert kernel.prepare([long]).nnz == 512 and b"caf" not in pickle.dumps(Text().fit(["café"]))
    with pytest.raises(ValueError, match="3 is not a string"):
        kernel(["a", 3])
    with pytest.raises(ValueError, match="reads one column"):
        Text().fit(TABLE)


def test_any_estimator_takes_text():
    assert (
        MultiKernelSVC("text")
        .fit(list(TABLE["title"]), PAY > 1.5)
        .score(list(NEW["title"]), NEW_PAY > 1.5)
        > 0.85
    )
    kernels = [("title", "text", "title"), ("age", "linear", ["age"])]
    assert MultiKernelSVR(kernels).fit(TABLE, PAY).score(NEW, NEW_PAY) > 0.95


@pytest.mark.parametrize("how", ["exact", "landmarks", "cells", "dask"])
@pytest.mark.parametrize("views", [None, {"job": ["title", "noise"], "person": ["age"]}])
def test_the_pair_finds_text_and_credits_its_column(how, views, monkeypatch):
    if how in ("cells", "dask"):
        monkeypatch.setattr("skmkl._fit.params.MAX_EXACT_ROWS", 100)
        monkeypatch.setattr("skmkl._gram.cell_source.MAX_SIZE", 48)
        monkeypatch.setattr("skmkl.kernels._table.relevances._NEIGHBOUR_BATCHES", (None,) * 4)
    model = AutoKernelRegressor(views, approximation_rank=60 if how == "landmarks" else "auto")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit(dd.from_pandas(TABLE, npartitions=2) if how == "dask" else TABLE, PAY)
        assert model.score(NEW, NEW_PAY) > 0.9
    assert len(model.view_importances_) == (1 if views is None else 2)
    title, age, noise = model.feature_importances_
    assert title > 0.7 and age > 0.05 and noise < 0.02


def test_random_ids_get_no_kernel_and_do_no_harm():
    ids = [f"{number:08x}" for number in RNG.integers(2**32, size=400)]
    X = pd.DataFrame({"x": RNG.normal(size=400), "id": ids})
    y = X["x"] + RNG.normal(size=400) > 0
    model = AutoKernelClassifier().fit(X[:200], y[:200])
    plain = AutoKernelClassifier().fit(X[["x"]][:200], y[:200])
    assert not any("text" in label for label in model.kernel_labels_)
    assert np.abs(model.predict_proba(X[200:]) - plain.predict_proba(X[["x"]][200:])).mean() < 0.04


def test_the_days_between_two_dates():
    ordered = pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(730, size=300), "D")
    days = RNG.integers(1, 10, 300)
    X = pd.DataFrame({"ordered": ordered, "came": ordered + pd.to_timedelta(days, "D")})
    assert AutoKernelRegressor().fit(X[:200], days[:200]).score(X[200:], days[200:]) > 0.99
    assert AutoKernelClassifier().fit(X[:200], days[:200] > 5).score(X[200:], days[200:] > 5) > 0.95


def test_a_difference_survives_gaps_and_wild_cells():
    base, y = RNG.normal(1e7, 1e5, 300), RNG.normal(size=300)
    X = np.c_[base, base + y]
    X[:200:15, 0], X[3, 1] = np.nan, 1e12
    model = AutoKernelRegressor().fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > 0.95
    wild, gap = model.predict([[1e300, 1e7], [np.nan, 1e7]])
    assert abs(wild) < 2 * np.ptp(y) and abs(gap) < 0.5


@pytest.mark.parametrize(("n", "width"), [(200, 50), (80, 200)])
def test_spectra_with_a_drifting_baseline(n, width):
    axis, y = np.linspace(0, 1, width), RNG.normal(size=n + 100)
    X = 30 * RNG.normal(size=(len(y), 3)) @ axis ** np.arange(3)[:, None]
    X += np.outer(y, np.exp(-(((axis - 0.5) / 0.05) ** 2))) + RNG.normal(0, 0.05, X.shape)
    assert AutoKernelRegressor().fit(X[:n], y[:n]).score(X[n:], y[n:]) > 0.9


def test_a_clear_trend_goes_on_for_one_range():
    t = np.arange(300.0)
    model = AutoKernelRegressor().fit(
        np.c_[t, RNG.normal(size=300)], 2 * t + RNG.normal(0, 10, 300)
    )
    assert_allclose(model.predict([[399, 0], [1e9, 0]]), [798, 1180], rtol=0.03)


def test_nearly_equal_columns_get_the_importance_that_a_swap_shows():
    X, y = load_breast_cancer(return_X_y=True)
    model, rng = AutoKernelClassifier().fit(X, y), np.random.default_rng(0)
    scores, effects = model.decision_function(X), []
    for is_moved in np.eye(30, dtype=bool):
        swapped = np.where(is_moved, rng.permutation(X), X)
        effects.append(np.mean((model.decision_function(swapped) - scores) ** 2))
    assert np.abs(model.feature_importances_ - effects / np.sum(effects)).max() < 0.1
