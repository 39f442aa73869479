"""The kernel of columns that act together, and the search for them."""

import pickle
import warnings
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from skmkl import AutoKernelClassifier, AutoKernelRegressor
from skmkl.kernels import TableBank
from skmkl.kernels._absent import MeanImputed
from skmkl.kernels._kernel import FitContext
from skmkl.kernels._table.coding import FOR_NUMBERS, TableCoding
from skmkl.kernels._table.interactions import Bins, Interactions


def rules(n, seed):
    """A product of two numbers, and a rule on a number and two categories, among ten columns."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("x")
    shift, line = rng.integers(2, size=n), rng.integers(4, size=n)
    table["shift"], table["line"] = np.array(["day", "night"])[shift], np.array([*"abcd"])[line]
    f = 1.5 * table["x0"] * table["x1"] + 2 * np.sign(table["x2"]) * (-1.0) ** (shift + line)
    f += table["x3"] + np.sign(table["x2"]) * (-1.0) ** shift
    return table, f.to_numpy() + rng.logistic(size=n)


(TABLE, Y), (NEW, NEW_Y) = rules(2000, 0), rules(1000, 1)


@pytest.fixture(autouse=True)
def quick_relevances(set_limits):
    set_limits(relevance_steps=(12, 12), relevance_batch_rows=200)


def interactions(X, y, weights=None, groups=None, bank=None):
    found = (bank or TableBank())._fit_parts(X, FitContext(y, weights, groups, is_large=True))
    return next((one for one in found if isinstance(one, Interactions)), None)


def named_terms(kernel):
    names = TABLE.columns[kernel.coding.owners]
    return [{names[kernel.bins[j].feature] for j in term} for term in kernel.terms]


@pytest.mark.parametrize("y", [Y, Y > 0, np.digitize(Y, [-1, 1])])
def test_the_planted_terms_are_found_and_no_others(y):
    planted = [{"x0", "x1"}, {"x2", "shift"}, {"x2", "shift", "line"}]
    found = named_terms(interactions(TABLE, y))
    assert all(term in found for term in planted)
    assert set().union(*found) <= {"x0", "x1", "x2", "x3", "shift", "line"}


@pytest.mark.parametrize(("n_rows", "n_columns"), [(60, 200), (2000, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_give_no_term(n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    assert interactions(X, rng.permutation(X[:, 0] * X[:, 1] > 0)) is None


def six_pairs(n, seed):
    """Six rules, each on its own pair of columns: more than a few distances can learn."""
    rng = np.random.default_rng(seed)
    X = rng.integers(3, size=(n, 12))
    signs = np.where(X == 1, 1, -0.5)
    return X, 2 * (signs[:, ::2] * signs[:, 1::2]).sum(axis=1) + 0.5 * rng.normal(size=n)


@pytest.mark.parametrize("max_exact_rows", [8000, 100])
@pytest.mark.no_cover
def test_a_fit_of_any_size_gains_from_them(monkeypatch, set_limits, max_exact_rows):
    set_limits(max_exact_rows=max_exact_rows, max_cell_size=48, relevance_batch_rows=600)
    (X, y), (new, new_y) = six_pairs(1000, 0), six_pairs(1000, 1)
    model = AutoKernelClassifier().fit(X, y > 0)
    assert model.kernel_labels_[-1] == "table: interactions"
    monkeypatch.setattr(Interactions, "of", lambda *arguments: None)
    plain = AutoKernelClassifier().fit(X, y > 0)
    with_them, without = (log_loss(new_y > 0, one.predict_proba(new)) for one in (model, plain))
    assert with_them < 0.7 * without


def test_a_small_table_gets_them_only_if_held_out_rows_confirm_them(set_limits):
    set_limits(relevance_steps=(24, 24), relevance_batch_rows=600)
    assert TableBank().fit(*six_pairs(400, 0)).member_labels()[-1] == "interactions"
    # The search finds this smooth product too, but the distances already predict it.
    X = TABLE.iloc[:, :2]
    y = (X["x0"] * X["x1"]).to_numpy() + 0.1 * np.random.default_rng(0).normal(size=len(X))
    assert "interactions" not in TableBank().fit(X, y).member_labels()
    assert interactions(X, y) is not None


def test_a_large_fit_drops_them_if_its_pilots_do_better_without(set_limits):
    """Each of 100 levels has its own slope, and only the 63 commonest get a bin."""
    set_limits(max_exact_rows=100, max_cell_size=64, relevance_steps=(24, 40))
    set_limits(relevance_batch_rows=800)
    rng = np.random.default_rng(0)
    level, x, noise = rng.integers(100, size=2000), *rng.normal(size=(2, 2000))
    X = pd.DataFrame({"level": pd.Categorical(level), "x": x, "noise": noise})
    y = np.cos(2.4 * level) * x + 0.1 * rng.normal(size=2000)
    assert interactions(X[["level", "x"]], y) is not None
    model = AutoKernelRegressor({"pair": ["level", "x"], "noise": ["noise"]}).fit(
        X[:1500], y[:1500]
    )
    assert not any("interactions" in label for label in model.kernel_labels_)
    assert model.score(X[1500:], y[1500:]) > 0.85
    assert model.view_importances_["pair"] > 0.99


def test_faint_terms_get_a_small_kernel():
    X, y = six_pairs(4000, 0)
    faint = y + 10 * np.random.default_rng(1).normal(size=len(y))
    assert interactions(X, faint).emphasis < 0.5 < 0.8 < interactions(X, y).emphasis


def test_a_sum_of_curves_gives_no_term():
    X, noise = TABLE.iloc[:, :8], np.random.default_rng(0).normal(size=len(Y))
    assert interactions(X, np.sin(2 * X).sum(axis=1).to_numpy() + noise) is None


def test_near_copies_within_groups_give_no_term():
    rng, groups = np.random.default_rng(0), np.arange(2000) // 20
    X = rng.normal(size=(100, 5))[groups] + 0.01 * rng.normal(size=(2000, 5))
    y = rng.normal(size=100)[groups]
    assert interactions(X, y) is not None
    assert interactions(X, y, groups=groups) is None


def test_a_weight_counts_as_repeated_rows_in_any_order():
    weights = 1 + np.arange(len(Y)) % 2
    repeated = np.repeat(np.arange(len(Y)), weights)[::-1]
    one, other = (
        interactions(TABLE, Y, 1.0 * weights),
        interactions(TABLE.iloc[repeated], Y[repeated]),
    )
    assert_allclose(one(NEW[:9]), other(NEW[:9]), atol=1e-9)


def test_the_kernel_is_its_definition_and_its_sums_are_exact():
    kernel = interactions(TABLE, Y)
    A, B = kernel.prepare(TABLE[:300]), kernel.prepare(NEW[:300])
    each = [one.kernel[np.ix_(A[:, j], B[:, j])] for j, one in enumerate(kernel.bins)]
    products = [np.prod([each[j] for j in term], axis=0) for term in kernel.terms]
    expected = np.tensordot(kernel.variances, products, 1)
    assert_allclose(kernel.evaluate(A, B), expected, atol=1e-12)
    gram, coef = kernel.evaluate(A, A), np.random.default_rng(0).normal(size=(2, 300))
    assert np.linalg.eigvalsh(gram).min() > -1e-10
    assert_allclose(kernel.diagonal(A, np.arange(1))[0], gram.diagonal())
    assert gram.diagonal().mean() == pytest.approx(1, abs=0.1)
    sums = kernel._exact_sums(A)
    function = sums.function(sums.statistics(coef))
    assert_allclose(function(None)[:, 0], coef @ gram, atol=1e-10)
    assert_allclose(function(B)[:, 0], coef @ expected, atol=1e-10)


def test_the_split_by_column_is_shapleys_on_a_full_grid():
    grid = np.indices((3, 4, 2)).reshape(3, -1).T.astype(float)
    rng, coding = np.random.default_rng(0), TableCoding(grid, np.ones(24), FOR_NUMBERS)
    bins = [Bins.of(j, False, values, np.ones(24)) for j, values in enumerate(coding(grid).dense.T)]
    kernel = Interactions(coding, bins, [(0, 1), (1, 2), (0, 1, 2)], np.array([0.2, 0.3, 0.5]))
    A = kernel.prepare(grid)
    sums = kernel._exact_sums(A)
    statistics = sums.statistics(rng.normal(size=(1, 24)))
    f = sums.function(statistics)(A).reshape(3, 4, 2)
    expected = np.zeros((3, *f.shape))
    for j in range(3):
        others = [k for k in range(3) if k != j]
        for size, share in enumerate([1 / 3, 1 / 6, 1 / 3]):
            for hidden in combinations(others, size):
                gain = f.mean(hidden, keepdims=True) - f.mean((*hidden, j), keepdims=True)
                expected[j] += share * gain
    assert_allclose(kernel.by_column(A, statistics)[:, 0], expected.reshape(3, -1), atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*never saw")
def test_an_absent_row_and_an_unknown_level_add_nothing():
    kernel, new = interactions(TABLE, Y, bank=MeanImputed(TableBank())), NEW[:3].copy()
    new.iloc[0] = None
    new.loc[1, ["shift", "line"]] = "new"
    A = kernel.prepare(new)
    assert not kernel.evaluate(A[:1], A).any()
    parts = kernel.by_column(A, kernel._exact_sums(A).statistics(np.ones((1, 3))))[:, 0]
    assert not parts[-2:, 1].any() and parts[0, 1] != 0 and parts[-2:, 2].all()


@pytest.mark.no_cover
def test_a_large_fit_credits_their_columns(set_limits):
    set_limits(max_exact_rows=100, max_cell_size=48, relevance_batch_rows=800)
    model = AutoKernelClassifier().fit(TABLE, Y > 0)
    assert any("interactions" in label for label in model.kernel_labels_)
    importances = pd.Series(model.feature_importances_, TABLE.columns)
    least = importances[["x0", "x1", "x2", "shift", "line"]].min()
    assert least > 0.05 and importances[["x4", "x5", "x6", "x7"]].max() < least / 3
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.predict_proba(NEW[:1]), model.predict_proba(NEW)[:1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.predict(NEW.assign(line="z"))
    assert len(caught) == 1  # the table is coded once
