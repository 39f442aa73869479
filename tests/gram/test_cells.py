"""Fits with landmarks and cells, on tables that are made large by shrinking the limits."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from sklearn.preprocessing import TargetEncoder

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    GaussianWidthSVC,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl._gram.by_column import Expansion, Splitter
from skmkl._gram.landmarks import RemoteRows
from skmkl._gram.points import Partition
from skmkl.kernels import RBF, TableBank, Transformed
from skmkl.kernels._absent import MeanImputed
from skmkl.kernels._kernel import FitContext

VIEWS = {"place": ["east", "north"], "shop": ["shop", "noise"]}


@pytest.fixture(autouse=True)
def small_limits(set_limits):
    set_limits(
        max_exact_rows=100,
        max_cell_size=48,
        feature_chunk_rows=200,
        values_per_product=10_000,
        pilot_rows=700,
        search_rows=200,
        relevance_steps=(12, 12),
        relevance_batch_rows=200,
    )


def shops(n, seed):
    """Fine structure in two numbers, and more levels than landmarks."""
    rng = np.random.default_rng(seed)
    Z, shop = rng.uniform(-2, 2, (n, 3)), rng.integers(100, size=n)
    table = pd.DataFrame(Z, columns=["east", "north", "noise"])
    table["shop"] = np.char.add("s", shop.astype(str))
    f = 2 * np.sin(3 * Z[:, 0]) * np.sin(3 * Z[:, 1]) + np.cos(2.4 * shop)
    return table, f + 0.1 * rng.normal(size=n)


(TABLE, F), (NEW, NEW_F) = shops(900, 0), shops(500, 1)


def metric_kernels(bank, X, y=None):
    """Fit the bank, and return the part that has its four kernels of distances."""
    return bank._fit_parts(X, FitContext(y))[0]


@pytest.fixture
def without_threads():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("is_imputed", [False, True])
def test_the_additive_and_linear_sums_are_exact(is_imputed):
    table, new = TABLE[:200].round(1), NEW[:50].assign(east=3 * NEW["east"][:50])
    bank = MeanImputed(TableBank()) if is_imputed else TableBank()
    table.iloc[::7], new.iloc[::9] = np.nan, np.nan
    bank = metric_kernels(bank, table, F[:200])
    rows, coef = bank.prepare(table), np.random.default_rng(0).normal(size=(3, 200))
    sums = bank._exact_sums(rows)
    function = sums.function(sums.statistics(coef))
    for found, other in (function(None), table), (function(bank.prepare(new)), new):
        expected = np.einsum("vi,ijm->vmj", coef, bank(table, other)[:, :, 2:])
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("n_places", [1, 3, 1000])
def test_a_partition_finds_its_own_points_however_many_are_tied(n_places):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n_places, 3)).astype(np.float32)[np.arange(1000) % n_places]
    offsets = 1e-6 * rng.random(1000)
    partition = Partition.of(points, offsets, rng.normal(size=(11, 3)), 8)
    assert [len(cell) for cell in partition.cells] == pytest.approx([1000 / 12] * 12, abs=1.5)
    for k, cell in enumerate(partition.cells):
        assert (partition.find(points[cell], offsets[cell]) == k).all()


@pytest.mark.parametrize(
    ("cache_size", "limit"), [(1000, 600), (0.5, 600), (0.01, 600), (1000, 250), (0.01, 250)]
)
def test_the_gap_certifies_the_problem_on_the_gram_and_predictions_use_it(
    cache_size, limit, fits, set_limits
):
    set_limits(max_rows_in_cells=limit)
    options = {"loss": "squared_error", "C": 3.0, "p": 2, "tol": 1e-5, "cache_size": cache_size}
    model = MultiKernelSVR("table", approximation_rank="auto", **options).fit(TABLE[:600], F[:600])
    (fit,) = fits
    assert fit.gram.source.n_cached <= fit.gram.resources.capacity
    grams, coef, y = fit.gram.block(slice(None), slice(None)), fit.iterates[0].coef, fit.sample.y
    assert np.linalg.eigvalsh(grams).min() > -1e-4
    f, norms = model.kernel_weights_ @ (grams @ coef) + model.intercept_, grams @ coef @ coef
    primal = model.kernel_weights_ @ norms / 2 + 3 * ((y - f) ** 2).sum()
    dual = coef @ y - coef @ coef / 12 - np.linalg.norm(norms) / 2
    assert 0 <= (primal - dual) / primal < 2e-5 and model.dual_gap_ <= 1e-5
    kept = model.support_
    assert len(kept) == limit
    assert_allclose(model.predict(TABLE.iloc[kept]), f[fit.sample.inverse[kept]], atol=1e-3)


def test_beyond_the_limit_the_other_rows_have_the_landmarks_and_the_exact_sums(fits, set_limits):
    set_limits(max_rows_in_cells=150, pass_chunk_rows=100)
    options = {"loss": "squared_error", "C": 1.0, "approximation_rank": "auto"}
    MultiKernelSVR("table", **options).fit(TABLE[:300], F[:300])
    source = fits[0].gram.source
    everyone, kernels, cells = np.arange(300), np.arange(4), source.cells[0][2]
    expected = source.exact.block(kernels, everyone, everyone)
    at = cells.layout.at_landmarks(source.exact.data.part(0))
    inverse = np.linalg.inv(cells.layout.at_landmarks(cells.layout.landmarks))
    together = np.zeros((300, 300))
    for cell in cells.cells:
        together[np.ix_(cell, cell)] += 0.5
    expected[:2] = together * expected[:2] + (1 - together) * (at @ inverse @ at.transpose(0, 2, 1))
    found = source.block(kernels, everyone, everyone)
    assert_allclose(found[[0, 1, 3]], expected[[0, 1, 3]], atol=1e-5)
    assert_allclose(found[2], expected[2], atol=0.05 * expected[2].max())  # between the knots
    assert_allclose(found[2, :150], expected[2, :150], atol=1e-5)


def test_beyond_the_limit_more_rows_make_a_better_model_of_the_same_size(set_limits):
    set_limits(max_rows_in_cells=200)
    set_limits(residual_rows=50)
    set_limits(pilot_rows=2000, kernel_rows_for_cells=1000)
    set_limits(level_trial_rows=15)  # a small share of those with cells
    table, _ = shops(4000, 2)
    effects = np.cos(2.4 * np.arange(100))
    f, new_f = (effects[one["shop"].str[1:].astype(int)] + one["east"] for one in (table, NEW))
    y = f + np.random.default_rng(0).normal(0, 0.7, 4000)
    few, many = (AutoKernelRegressor().fit(table[:n], y[:n]) for n in (1000, 4000))
    assert len(few.support_) == len(many.support_) == 200
    assert len(pickle.dumps(many)) < 1.05 * len(pickle.dumps(few))
    assert 1 - many.score(NEW, new_f) < 0.5 * (1 - few.score(NEW, new_f))
    assert_allclose(pickle.loads(pickle.dumps(many)).predict(NEW), many.predict(NEW))
    parts = np.asarray(many.feature_contributions(NEW)).reshape(len(NEW), -1)
    assert np.corrcoef(parts[:, 3], new_f - NEW["east"])[0, 1] > 0.97
    assert np.corrcoef(parts[:, 0], NEW["east"])[0, 1] > 0.98


def test_statistics_are_split_by_column_as_their_rows_are():
    table = TABLE[:200].copy()
    table.iloc[::7] = np.nan
    bank = metric_kernels(MeanImputed(TableBank()), table, F[:200])
    rows, new, rng = bank.prepare(table), bank.prepare(NEW[:9]), np.random.default_rng(0)
    f = Expansion(bank, rows, rng.random((2, 4)) * [0, 0, 1, 1], rng.normal(size=(2, 200)))
    sums = bank._exact_sums(rows).compact()
    statistics = sum(sums.statistics(f.coef[:, k::2], rows[k::2]) for k in range(2))
    values = f.weights[:, 2:, None] * sums.function(statistics)(new)
    assert_allclose(values, f.member_scores(new)[:, 2:], atol=1e-6)
    splitter = Splitter(new, new, 4)
    found = splitter.exact_sums(bank, sums, statistics, f.weights)
    assert_allclose(found, splitter.expansion(f), atol=1e-6)


def test_absent_rows_stay_positive_semi_definite_beside_interpolated_ones():
    X = np.random.default_rng(0).normal(size=(100, 1))
    X[::4] = np.nan
    bank = metric_kernels(MeanImputed(TableBank()), X)
    rows = bank.prepare(X)
    sums = bank._exact_sums(rows[:6]).compact()  # the other rows fall between its knots
    grams = sums.function(sums.statistics(np.eye(100), rows))(rows)
    for gram in grams.transpose(1, 0, 2):
        assert_allclose(gram, gram.T, atol=1e-6)
        assert_allclose(gram[0], gram[~np.isnan(X[:, 0])].mean(axis=0), atol=1e-6)
        assert np.linalg.eigvalsh(gram).min() > -1e-5


def test_few_knots_lose_little_of_the_additive_kernel():
    X = np.random.default_rng(0).lognormal(size=(50_000, 1))
    bank = metric_kernels(TableBank(), X)
    rows = bank.prepare(X)
    sums, some = bank._exact_sums(rows).compact(), rows[:300]
    assert len(sums.knots[0]) < 17_000
    exact = bank.stack(some, some, np.array([2]))[0]
    lost = exact - sums.function(sums.statistics(np.eye(300), some))(some)[:, 0]
    assert np.linalg.eigvalsh(lost).min() > -1e-6 and lost.trace() < 1e-4 * exact.trace()


def test_cells_keep_what_landmarks_lose(set_limits):
    set_limits(relevance_steps=(24, 80), relevance_batch_rows=1000)
    model = AutoKernelRegressor().fit(TABLE, F)
    plain = AutoKernelRegressor(approximation_rank=48).fit(TABLE, F)
    assert model.approximation_rank_ == 48 and model.dual_gap_ <= 1e-3
    assert 1 - model.score(NEW, NEW_F) < (1 - plain.score(NEW, NEW_F)) / 2.5
    importances = dict(zip(TABLE, model.feature_importances_, strict=True))
    assert importances.pop("noise") < 0.06 < 0.15 < min(importances.values())
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.predict(NEW[:1]), model.predict(NEW)[:1])
    assert model.kernel_(NEW[:3], TABLE[:4]).shape == (3, 4)


@pytest.mark.parametrize(("limit", "least_score"), [(2000, 0.8), (800, 0.6)])
def test_views_absent_views_weights_groups_and_several_targets(limit, least_score, set_limits):
    set_limits(max_rows_in_cells=limit)
    table, new = TABLE.copy(), NEW.copy()
    table.loc[::20, VIEWS["shop"]], new.loc[::20, VIEWS["shop"]] = np.nan, np.nan
    weights, groups = np.arange(900) % 3, np.arange(900) // 2
    model = AutoKernelRegressor(VIEWS, n_jobs=2).fit(table, np.c_[F, -5 * F], weights, groups)
    assert model.score(new, np.c_[NEW_F, -5 * NEW_F]) > least_score
    assert_allclose(model.view_contributions(new).sum(1) + model.intercept_, model.predict(new))
    assert model.view_importances_["place"] > model.view_importances_["shop"] > 0.15


def test_several_classes_and_noise():
    y, new_y = np.digitize(F, [-0.5, 0.5]), np.digitize(NEW_F, [-0.5, 0.5])
    assert log_loss(new_y, AutoKernelClassifier().fit(TABLE, y).predict_proba(NEW)) < 0.9 * np.log(
        3
    )
    # Equal rows abound here. Their cells must not follow their labels.
    levels, noise = TABLE[["shop"]].assign(other=TABLE["noise"].round()), np.arange(900) % 2
    found = AutoKernelClassifier().fit(levels, noise).predict_proba(levels)
    assert np.abs(found - 0.5).mean() < 0.08


def test_a_dask_table_gives_the_local_model():
    local = AutoKernelRegressor(VIEWS).fit(TABLE, F)
    lazy = dd.from_pandas(TABLE, npartitions=3)
    assert_allclose(
        AutoKernelRegressor(VIEWS).fit(lazy, F).predict(NEW), local.predict(NEW), atol=1e-4
    )
    assert_allclose(local.predict(lazy).compute(), local.predict(TABLE))


@pytest.mark.usefixtures("without_threads")
def test_beyond_the_limit_dask_gives_the_local_gram_and_the_other_rows_stay_there(
    fits, monkeypatch, set_limits
):
    set_limits(max_rows_in_cells=400)
    lazy = dd.from_pandas(TABLE[:400], npartitions=2)
    local, remote = (AutoKernelRegressor(VIEWS).fit(X, F[:400]) for X in (TABLE[:400], lazy))
    assert remote.score(NEW, NEW_F) == pytest.approx(local.score(NEW, NEW_F), abs=1e-3)
    here, there = (fit.gram for fit in fits)
    assert len(remote.support_) == len(there.source.kept) == 200  # two views share the limit
    assert isinstance(there.source.exact, RemoteRows)
    coef, some, weights = np.sin(np.arange(400.0)), np.arange(9), np.ones(here.n_kernels)
    fetched, fetch = [], RemoteRows.fetch
    monkeypatch.setattr(
        RemoteRows, "fetch", lambda self, rows: fetched.append(len(rows)) or fetch(self, rows)
    )
    for question in (
        lambda gram: gram.products(coef),
        lambda gram: gram.diagonals,
        lambda gram: gram.exact_kernels().take(some).products(coef[some]),
        lambda gram: gram.exact_kernels().block(slice(None), some),
        lambda gram: gram.exact_kernels().combine(weights, np.arange(400), some),
        lambda gram: gram.exact_kernels().combine(weights, some),
    ):
        assert_allclose(question(there), question(here), atol=1e-4)
    assert max(fetched) < 400


@pytest.mark.filterwarnings("ignore:The best width")
@pytest.mark.parametrize("cls", [MultiKernelSVC, GaussianWidthSVC])
def test_other_estimators_take_cells_with_a_dense_loss(cls):
    X, y = TABLE.iloc[:300, :2], np.digitize(TABLE["east"][:300], [-1, 1])
    model = cls(loss="logistic", C="auto", approximation_rank="auto").fit(X, y)
    assert model.score(X, y) > 0.9 and model.bounds_.span < 0.15
    assert model.generalization_bound_ == 1 and "cells" in model.bounds_.reason


@pytest.mark.parametrize("cls", [MultiKernelSVC, MultiKernelSVR, MultiKernelOneClassSVM])
def test_other_losses_say_what_to_do(cls):
    with pytest.raises(ValueError, match="needs the logistic loss.*number of landmarks"):
        cls(approximation_rank="auto").fit(TABLE.iloc[:50, :2], F[:50] > 0)


@pytest.mark.parametrize("n_kernel_rows", [2000, 500])
def test_a_cross_fitted_view_does_not_see_its_own_labels(n_kernel_rows, set_limits):
    set_limits(kernel_rows_for_cells=n_kernel_rows)
    table = TABLE.assign(id=np.arange(900))
    encoded = Transformed(TargetEncoder(target_type="continuous"), "linear")
    views = [("rest", "table", list(TABLE)), ("id", encoded, ["id"])]
    model = AutoKernelRegressor(views).fit(table, F)
    assert model.view_importances_["id"] < 0.02
    assert model.score(NEW.assign(id=-1), NEW_F) > 0.5


def test_the_gap_of_screened_kernels_is_against_all_of_them(fits):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 110))
    views = [(f"view{k}", RBF(0.5), [k]) for k in range(110)]
    options = {"loss": "logistic", "approximation_rank": "auto", "C": 0.03, "tol": 0.01}
    model = MultiKernelSVC(views, bound=None, **options).fit(X, X[:, 1] > 0)
    (problem,), (iterate,) = fits[0].problems, fits[0].iterates
    coef = problem.feasible(iterate.coef)
    dual = problem.row_duals(coef).sum() - fits[0].gram.norms(coef).max() / 2
    assert model.dual_gap_ == pytest.approx(1 - dual / model.objective_, abs=1e-5)
    assert model.kernel_weights_.argmax() == 1
