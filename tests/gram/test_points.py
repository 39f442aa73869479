"""Tables with few distinct points or many levels, on each kind of Gram and across each limit."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skmkl import AutoKernelClassifier, AutoKernelRegressor, AutoKernelSurvival, MultiKernelSVR
from skmkl._gram.points import row_lottery, weighted_lottery
from skmkl.kernels import RBF, TableBank

RIDGE = {"loss": "squared_error", "C": 10.0, "p": 2, "scaling": "variance", "bound": None}


@pytest.fixture(autouse=True)
def small_limits(set_limits):
    set_limits(
        max_exact_rows=100,
        kernel_rows=700,
        kernel_rows_for_cells=700,
        max_cell_size=48,
        pilot_rows=700,
        search_rows=400,
        relevance_steps=(12, 12),
        relevance_batch_rows=200,
    )
    with dask.config.set(scheduler="synchronous"):
        yield


def six_points(n_rows=1500):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.integers(2, size=n_rows), "b": rng.integers(3, size=n_rows)})
    return X, (X["a"] + (X["b"] == 1)).to_numpy(), rng


def means_at_points(X, y):
    return pd.Series(y).groupby([X[name] for name in X]).transform("mean").to_numpy()


def slopes(n_rows, seed, n_levels=60):
    """Each level has its own slope."""
    rng = np.random.default_rng(seed)
    level, x = rng.integers(n_levels, size=n_rows), rng.normal(size=n_rows)
    f = np.cos(2.4 * level) * x
    X = pd.DataFrame({"level": pd.Categorical(level, range(n_levels)), "x": x})
    return X, f + 0.2 * rng.normal(size=n_rows)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("kind", ["cells", "sampled cells", "landmarks"])
def test_few_points_get_their_own_means(kind, is_lazy, set_limits):
    if kind == "sampled cells":
        set_limits(max_rows_in_cells=4)
    X, f, rng = six_points()
    y = f + rng.normal(size=len(f))
    model = AutoKernelRegressor(approximation_rank=10 if kind == "landmarks" else "auto")
    model.fit(dd.from_pandas(X, npartitions=2) if is_lazy else X, y)
    assert_allclose(model.predict(X), means_at_points(X, y), atol=0.1)
    assert model.predict(X).mean() == pytest.approx(y.mean(), abs=1e-3)
    assert len(X.iloc[model.support_].drop_duplicates()) == len(model.support_)
    assert len(model.support_) == (4 if kind == "sampled cells" else 6)


@pytest.mark.parametrize("rank", ["auto", 10])
def test_few_points_with_amounts_and_classes(rank):
    X, f, rng = six_points()
    amounts, labels = rng.exponential(np.exp(f)), rng.random(len(f)) < 0.2 + 0.3 * f
    found = AutoKernelRegressor(loss="poisson", approximation_rank=rank).fit(X, amounts).predict(X)
    assert_allclose(found, means_at_points(X, amounts), rtol=0.15)
    assert found.sum() == pytest.approx(amounts.sum(), rel=1e-3)
    model = AutoKernelClassifier(approximation_rank=rank).fit(X, labels)
    assert_allclose(model.predict_proba(X)[:, 1], means_at_points(X, labels), atol=0.07)


def test_few_points_with_times():
    X, f, rng = six_points()
    y = np.rec.fromarrays([np.ones(len(f), bool), rng.exponential(np.exp(-f))], names="event,time")
    found = AutoKernelSurvival().fit(X, y).predict_survival(X, [0.3])[:, 0]
    assert_allclose(found, means_at_points(X, y["time"] > 0.3), atol=0.07)


@pytest.mark.parametrize("kernel", [TableBank(), RBF(gamma=50.0)], ids=["table", "RBF"])
def test_a_view_of_tied_points_predicts_what_it_fitted_and_favours_no_sign(kernel, fits):
    """The landmarks cannot tell most IDs apart, and the rows of an ID differ in the other view."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(200, size=600), "x": rng.integers(3, size=600)})
    y = np.cos(2.4 * X["id"].to_numpy()) + rng.normal(size=600)
    if isinstance(kernel, TableBank):
        X["id"] = X["id"].astype("category")
    views = [("id", kernel, ["id"]), ("x", RBF(gamma=1.0), ["x"])]
    model = MultiKernelSVR(views, approximation_rank="auto", random_state=0, tol=1e-6, **RIDGE)
    found = model.fit(X, y).predict(X)
    fitted = fits[0].scores()[0][fits[0].sample.inverse] + model.intercept_
    assert_allclose(found, fitted, atol=2e-3)
    assert_allclose(model.predict(X[7:8]), found[7:8], atol=1e-6)
    assert_allclose(model.fit(X[::-1], -y[::-1]).predict(X), -found, atol=5e-3)


def test_the_first_rows_of_a_lottery_are_a_fair_sample_in_any_order():
    rng = np.random.default_rng(0)
    keys, y = rng.integers(6, size=30_000).astype(np.uint64), 1.0 * (rng.random(30_000) < 0.3)
    drawn, order = row_lottery(keys, y, 0)[:10_000], rng.permutation(30_000)
    assert_allclose(np.bincount(keys[drawn].astype(int)) / 10_000, 1 / 6, atol=0.05)
    assert y[drawn].mean() == pytest.approx(y.mean(), abs=0.005)
    again = order[row_lottery(keys[order], y[order], 0)[:10_000]]
    assert_array_equal(np.c_[keys, y][again], np.c_[keys, y][drawn])


def test_a_point_leads_the_lottery_in_proportion_to_its_weight():
    keys, weights = np.array([5, 2**20, 2**40, 2**60], np.uint64), np.array([6.0, 3, 1, 0])
    firsts = [weighted_lottery(keys, weights, seed)[0] for seed in range(2000)]
    assert_allclose(np.bincount(firsts, minlength=4) / 2000, weights / 10, atol=0.03)


@pytest.mark.parametrize("form", ["levels", "one-hot", "sparse"])
def test_cells_keep_a_slope_for_each_level(form, set_limits):
    set_limits(max_cell_size=96, max_densified_columns=10)
    (X, y), (new_X, new_y) = slopes(900, 0), slopes(1000, 1)
    if form != "levels":
        X, new_X = (pd.get_dummies(own).to_numpy(float) for own in (X, new_X))
    if form == "sparse":
        X, new_X = sparse.csr_array(X), sparse.csr_array(new_X)
    exact, cells = (
        MultiKernelSVR("table", approximation_rank=rank, random_state=0, **RIDGE).fit(X, y)
        for rank in (None, "auto")
    )
    assert exact.score(new_X, new_y) > 0.5
    assert cells.score(new_X, new_y) > exact.score(new_X, new_y) - 0.04


@pytest.mark.no_cover
def test_a_slope_for_each_level_is_learned_on_both_sides_of_the_searchs_limits(set_limits):
    set_limits(span_neighbours=120, relevance_steps=(24, 80), relevance_batch_rows=1000)
    # As with 300 levels at the real limit, the kernels see every row, and a cell holds 20 levels.
    set_limits(kernel_rows_for_cells=1200, max_cell_size=240)
    (X, y), (new_X, new_y) = slopes(1200, 4, n_levels=100), slopes(1000, 5, n_levels=100)

    def error(exact_spans, search_rows, exact_rows):
        set_limits(
            max_exact_span_rows=exact_spans, search_rows=search_rows, max_exact_rows=exact_rows
        )
        return np.sqrt(1 - AutoKernelRegressor().fit(X, y).score(new_X, new_y))

    exact = error(1200, 800, 1200)
    assert exact < 0.4
    for limits in (1199, 800, 1200), (1200, 799, 1200), (1200, 800, 1199):
        assert error(*limits) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize(("n_rows", "is_sparse"), [(169, False), (170, True)])
def test_held_out_loss_and_no_count_of_rows_says_whether_few_of_many_views_count(
    n_rows, is_sparse, set_limits
):
    set_limits(max_exact_rows=1000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows + 500, 17 * 4))
    y = X[:, 0] * X[:, 1] if is_sparse else X[:, ::4].sum(axis=1)
    model = AutoKernelRegressor({f"view {k}": range(4 * k, 4 * k + 4) for k in range(17)})
    model.fit(X[:n_rows], y[:n_rows])
    assert model.score(X[n_rows:], y[n_rows:]) > (0.6 if is_sparse else 0.85)
    assert model._model.views.kernel.uses_labels != is_sparse
