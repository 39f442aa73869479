"""The text kernel, and the kernels for texts and trends that a table bank adds."""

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
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.preprocessing import FunctionTransformer

from skmkl import AutoKernelClassifier, AutoKernelRegressor, MultiKernelSVC, MultiKernelSVR
from skmkl._utils.arrays import largest
from skmkl.kernels import PerFeature, TableBank, Text, Transformed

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


def documents(n, length, vocabulary, separator=" "):
    """Random words. In half of the documents, one of them is the vocabulary's first."""
    words, has_word = RNG.choice(vocabulary[1:], (n, length)), RNG.random(n) < 0.5
    words[has_word, RNG.integers(length, size=has_word.sum())] = vocabulary[0]
    return [separator.join(own) for own in words], has_word


LETTERS = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (600, 6))
WORDS = ["".join(letters) for letters in LETTERS]
CHARACTERS = [chr(0x4E00 + k) for k in range(600)]


def test_documents_have_the_cosine_of_scikit_learns_vectors_of_words():
    old, new = [*documents(30, 80, WORDS[:99])[0], ""], documents(10, 80, WORDS[:99])[0]
    oracle = TfidfVectorizer(sublinear_tf=True).fit(old)
    expected = (oracle.transform(new) @ oracle.transform(old).T).toarray()
    assert_allclose(Text().fit(old)(new, old), expected, atol=1e-6)


def test_short_strings_forgive_misspellings_and_fade_into_documents():
    kernel = Text().fit(["engineer", "nurse"])
    right, wrong = kernel(["enginer"], ["engineer", "nurse"])[0]
    assert right > 0.6 and wrong < 0.1
    text = documents(1, 80, WORDS)[0][0][:398]
    shorter, longer = text + ".", text + "..."
    assert Text().fit([shorter, longer])([shorter], [longer]) > 0.999


@pytest.mark.parametrize(
    ("one", "other"),
    [("Straße", "STRASSE"), ("οδος", "ΟΔΟΣ"), ("ﬁne", "FINE"), ("end. " * 99, "End " * 150)],
    ids=["German", "Greek", "ligature", "punctuation"],
)
def test_spellings_of_one_word_are_equal(one, other):
    assert Text().fit([one, "x"])([one], [other]) == pytest.approx(1)


def test_long_text_without_spaces_is_compared_by_its_runs():
    thai = ["".join(map(chr, RNG.integers(0xE01, 0xE2F, 500))) for _ in range(2)]
    half, none = Text().fit(thai)([thai[0][:450] + "ก" * 50], thai)[0]
    assert half > 0.9 and none < 0.05


@pytest.mark.parametrize(
    ("length", "vocabulary", "separator"),
    [(60, WORDS, " "), (300, WORDS, " "), (30, CHARACTERS, "")],
    ids=["60 words", "300 words", "Chinese"],
)
def test_one_deciding_word_is_found_as_by_tf_idf(length, vocabulary, separator):
    texts, y = documents(700, length, vocabulary, separator)
    vectors = TfidfVectorizer(analyzer="word" if separator else "char").fit_transform(texts)
    oracle = RidgeCV(np.logspace(-2, 2)).fit(vectors[:400], y[:400]).predict(vectors[400:])
    X = pd.DataFrame({"text": texts})
    scores = AutoKernelClassifier().fit(X[:400], y[:400]).decision_function(X[400:])
    assert roc_auc_score(y[400:], scores) > max(roc_auc_score(y[400:], oracle) - 0.04, 0.7)


@pytest.mark.parametrize(
    ("strong", "views"),
    [("number", None), ("flag", None), ("number", {"note": ["text"], "size": ["x"]})],
)
def test_a_word_is_found_beside_a_strong_column(strong, views):
    texts, has_word = documents(500, 4, WORDS[:100])
    x = RNG.normal(size=500) if strong == "number" else 2.0 * RNG.integers(2, size=500)
    X, truth = pd.DataFrame({"text": texts, "x": x}), 10 * x + has_word
    model = AutoKernelRegressor(views).fit(X[:300], truth[:300] + RNG.normal(0, 0.1, 300))
    assert root_mean_squared_error(truth[300:], model.predict(X[300:])) < 0.2  # 0.5 without it


def test_ties_among_the_largest_go_to_the_first():
    values = RNG.integers(5, size=1000).astype(float)
    for count in (0, 1, 300, 999, 1000):
        expected = np.argsort(-values, kind="stable")[:count]
        assert sorted(largest(values, count)) == sorted(expected)


def test_gaps_forms_and_long_documents():
    long = " ".join(f"{number:x}" for number in range(30_000))
    kernel = Text().fit(["café", None, "", long, "\ud800"])
    assert kernel(["CAFÉ"], [unicodedata.normalize("NFD", "café")]) == pytest.approx(1)
    assert not kernel([None, np.nan, ""], ["café", "", None]).any()
    assert kernel.prepare([long]).nnz > 29_900 and b"caf" not in pickle.dumps(Text().fit(["café"]))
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


def test_a_bare_bank_has_the_members_that_the_estimators_use():
    bank = TableBank().fit(TABLE, PAY)
    assert bank.member_labels()[4:] == ["trend", "text of title"]
    for model in AutoKernelRegressor(), MultiKernelSVR("table"):
        model.fit(TABLE, PAY)
        assert list(model.kernel_labels_) == [f"table: {one}" for one in bank.member_labels()]
        assert model.score(NEW, NEW_PAY) > 0.9
    weights = model.kernel_weights_ / model.kernel_scales_
    assert_allclose(model.kernel_(NEW, TABLE), bank(NEW, TABLE) @ weights, atol=1e-4)
    assert TableBank().fit(TABLE).n_kernels == 4


@pytest.mark.parametrize(
    "kernel", [Transformed(FunctionTransformer(), "table"), PerFeature("table")], ids=["in", "each"]
)
def test_a_bank_inside_another_kernel_reads_text(kernel):
    model = MultiKernelSVR(kernel).fit(TABLE, PAY)
    assert any("text of title" in label for label in model.kernel_labels_)
    assert model.score(NEW, NEW_PAY) > 0.9


@pytest.mark.parametrize("how", ["exact", "landmarks", "cells", "dask"])
@pytest.mark.parametrize("views", [None, {"job": ["title", "noise"], "person": ["age"]}])
def test_the_pair_finds_text_and_credits_its_column(how, views, set_limits):
    if how in ("cells", "dask"):
        set_limits(max_exact_rows=100, max_cell_size=48, relevance_steps=(24, 24))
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
    assert abs(wild) < 0.5 and abs(gap) < 0.5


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
        effects.append(np.mean(np.abs(model.decision_function(swapped) - scores)))
    assert np.abs(model.feature_importances_ - effects / np.sum(effects)).max() < 0.1


@pytest.mark.parametrize("estimator", [AutoKernelRegressor, AutoKernelClassifier])
@pytest.mark.parametrize(("n_twins", "decimals"), [(1, 2), (10, 2), (3, 0)])
def test_the_rounding_of_a_twin_column_is_not_read(estimator, n_twins, decimals):
    x, net = RNG.normal(size=200), RNG.normal(50, 10, (200, n_twins))
    X, y = np.c_[x, net, (1.19 * net).round(decimals)], x + RNG.normal(0, 0.3, 200)
    model = estimator().fit(X, y if estimator is AutoKernelRegressor else y > 0)
    real, *twins = model.feature_contributions(X)[:, :-1].std(axis=0)
    assert max(twins) < 0.15 * real


@pytest.mark.parametrize("other", [lambda x: 50 * x, lambda x: 5 * np.sin(2 * x)])
def test_a_small_difference_is_read_beside_twins_and_a_strong_column(other):
    x, base, net = RNG.uniform(-2, 2, 500), RNG.normal(0, 1000, 500), RNG.normal(50, 10, 500)
    difference = RNG.normal(size=500)
    X = np.c_[x, base, base + difference, net, (1.19 * net).round(3)]
    truth = other(x) + 0.3 * difference
    model = AutoKernelRegressor().fit(X[:300], truth[:300] + RNG.normal(0, 0.1, 300))
    assert root_mean_squared_error(truth[300:], model.predict(X[300:])) < 0.15
    assert model.feature_contributions(X[300:])[:, 3:5].std(axis=0).max() < 1


def linear_table(n_columns, n_slopes):
    X = RNG.normal(size=(620, n_columns))
    return X, X[:, :n_slopes] @ RNG.normal(size=n_slopes) + RNG.normal(0, 0.3, 620)


@pytest.mark.parametrize("n_columns", [58, 62, 100, 140, 200])
def test_a_linear_target_has_the_loss_of_ridge_at_any_width(n_columns):
    X, y = linear_table(n_columns, n_columns)
    ours, ridge = (
        root_mean_squared_error(y[120:], model.fit(X[:120], y[:120]).predict(X[120:]))
        for model in (AutoKernelRegressor(), RidgeCV(np.logspace(-2, 3)))
    )
    assert ours < 1.15 * ridge


@pytest.mark.parametrize("n_columns", [62, 140])
def test_a_few_slopes_among_many_columns_have_a_loss_near_the_noise(n_columns):
    X, y = linear_table(n_columns, 3)
    model = AutoKernelRegressor().fit(X[:120], y[:120])
    assert root_mean_squared_error(y[120:], model.predict(X[120:])) < 0.37


@pytest.mark.parametrize("limit", ["max_trend_columns", "max_imputed_columns"])
@pytest.mark.parametrize("value", [19, 20])
def test_the_limits_on_the_columns_make_no_step(limit, value, set_limits):
    set_limits(**{limit: value})
    X, y = linear_table(20, 15)
    model = AutoKernelRegressor().fit(X[:120], y[:120])
    X[120:, 18] = np.where(RNG.random(500) < 0.02, np.nan, X[120:, 18])
    assert root_mean_squared_error(y[120:], model.predict(X[120:])) < 0.45


TRENDS = {
    "flat for 30%": lambda t: 10 * np.minimum(t, 0.7),
    "flat for 10%": lambda t: 10 * np.minimum(t, 0.9),
    "flat until half way": lambda t: 10 * np.maximum(t, 0.5),
    "never flat": lambda t: 10 * t,
}


@pytest.mark.parametrize("shape", TRENDS)
def test_a_trend_goes_on_as_it_ended(shape):
    t, x = np.arange(390) / 300, RNG.normal(size=390)
    X, truth = np.c_[t, x], TRENDS[shape](t) + x
    y = truth[:300] + RNG.normal(0, 0.15, 300)
    for sign in (1, -1):
        model = AutoKernelRegressor().fit(sign * X[:300], y)
        assert root_mean_squared_error(truth[300:], model.predict(sign * X[300:])) < 0.3


def test_a_late_step_is_not_carried_on_as_a_slope():
    t = np.arange(390)[:, None] / 300
    y = 5.0 * (t[:300, 0] > 0.93) + RNG.normal(0, 0.15, 300)
    assert_allclose(AutoKernelRegressor().fit(t[:300], y).predict(t[300:]), 5, atol=1)


def test_the_last_wave_of_a_season_does_not_end_a_trend():
    t = np.arange(600) / 400
    y = 10 * t + 0.5 * np.sin(2 * np.pi * 5.7 * t) + RNG.normal(0, 0.1, 600)
    predictions = AutoKernelRegressor().fit(t[:400, None], y[:400]).predict(t[400:, None])
    assert predictions[-1] - predictions[100] > 1.5  # the trend adds 2.5
