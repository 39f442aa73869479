"""Warps, further Laplacians, and the Gaussian process on which a table's distances are learned."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import log_expit, log_softmax

from skmkl import AutoKernelClassifier, AutoKernelRegressor, AutoKernelSurvival
from skmkl._data.table import Table
from skmkl.kernels import TableBank
from skmkl.kernels._kernel import FitContext
from skmkl.kernels._table import relevances
from skmkl.kernels._table.coding import FOR_NUMBERS, TableCoding
from skmkl.kernels._table.examples import Examples
from skmkl.kernels._table.metric_kernels import FurtherLaplacian, fit_metric_kernels
from skmkl.kernels._table.process import Covariance, Logs, Objective, Process, Segments


def examples(kind, n_rows, seed):
    """Weighted rows of numbers, counts, levels and gaps, with one of several kinds of target."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n_rows, 3))
    X = pd.DataFrame({"a": Z[:, 0], "b": np.exp(Z[:, 1]), "count": rng.poisson(1, n_rows)})
    X["level"] = rng.choice([*"pqr"], n_rows)
    X.loc[::7, "a"] = np.nan
    if kind == "sparse":
        rare = rng.random((n_rows, 300)) * (rng.random((n_rows, 300)) < 0.02)
        X = sparse.csr_array(np.c_[Z, rare])
    score = Z[:, 0] * Z[:, 1] + Z[:, 2]
    y = {"two": score > 0, "three": np.digitize(score, [-1, 0]), "several": Z}.get(kind)
    y = score[:, None] if y is None else y * 1
    table, weights = Table.checked(X), 1.0 + np.arange(n_rows) % 2
    coding = TableCoding(table, weights, FOR_NUMBERS)
    return table, Examples.of(coding, table, FitContext(y, weights))


def random_process(data, objective, rng):
    segments, n_dense = Segments.of(data), len(data.coding.owners)
    n_further = 2 * (data.rows.sparse is None)
    shapes = n_dense + 1, (n_further, n_dense), segments.shape, 4 + n_further, 2 + n_further, 1
    logs = Logs(*(0.4 * rng.normal(size=shape) for shape in (*shapes, 1 + data.targets.shape[1])))
    return Process(logs, segments, objective)


def covariance_by_definition(process, data):
    logs, coding, features = process.logs, data.coding, data.rows.dense.astype(float)
    warps = zip(process.segments.features, process.segments.edges, logs.warps, strict=True)
    for j, edges, slopes in warps:
        heights = np.r_[0, np.cumsum(np.diff(edges.astype(float)) * np.exp(slopes))]
        features[:, j] = np.interp(features[:, j], edges, heights) - np.interp(0, edges, heights)
    gaps = np.abs(features[:, None] - features)
    gaps = np.where(coding.is_level, 1.5 * (gaps > 0), gaps) * np.exp(logs.relevances[:-1])
    sizes = np.where(coding.is_level, 1.5, np.abs(features)) * np.exp(logs.relevances[:-1])
    further = gaps @ np.exp(logs.offsets.T) / coding.size
    if data.rows.sparse is not None:
        block = data.rows.sparse.toarray() * np.exp(logs.relevances[-1])
        gaps, sizes = np.dstack([gaps, abs(block[:, None] - block)]), np.c_[sizes, abs(block)]
    rates, units = np.exp(logs.rates), np.array([1, 1.3]) / coding.size
    d1, d2 = (units[k] * (gaps ** (k + 1)).sum(axis=2) for k in range(2))
    n1, n2 = (units[k] * (sizes ** (k + 1)).sum(axis=1) for k in range(2))
    r = np.sqrt(3 * rates[1] * d2)
    members = [np.exp(-rates[0] * d1), (1 + r) * np.exp(-r)]
    members += [(n1[:, None] + n1 - d1) / 2, (n2[:, None] + n2 - d2) / 2]
    K = np.dstack([*members, np.exp(-rates[2:] * further)]) @ np.exp(logs.amplitudes)
    return K + np.diag((np.exp(logs.noise) + process.objective.floor) / data.precisions)


def objective_by_definition(process, data):
    """The restricted likelihood, and the loss of predictions from a fit without each row."""
    K, y, link = covariance_by_definition(process, data), data.targets, process.logs.link
    contrasts = np.diff(np.eye(len(K)), axis=0)  # They do not see the mean.
    inner, z = contrasts @ K @ contrasts.T, contrasts @ y
    likelihood = np.sum(z * np.linalg.solve(inner, z)) / z.shape[1] + np.linalg.slogdet(inner)[1]
    if not process.objective.left_out:
        return process.objective.likelihood * likelihood / 2
    residuals = np.empty_like(y)
    for i in range(len(K)):
        rest = np.arange(len(K)) != i
        # A large constant in the covariance stands for the mean's flat prior.
        coef = np.linalg.solve(K[np.ix_(rest, rest)] + 1e6, y[rest])
        residuals[i] = y[i] - (K[i, rest] + 1e6) @ coef
    if data.shares is None:
        left_out = len(y) / 2 * np.log(data.precisions @ residuals**2).mean()
    else:
        odds = np.exp(link[0]) * (data.shares - residuals / data.spacings - 0.5) + link[1:]
        terms = data.shares * log_softmax(odds, axis=1)
        if odds.shape[1] == 1:
            terms = data.shares * log_expit(odds) + (1 - data.shares) * log_expit(-odds)
        left_out = -data.precisions @ terms.sum(axis=1)
    return process.objective.likelihood * likelihood / 2 + process.objective.left_out * left_out


@pytest.mark.parametrize("kind", ["two", "three", "number", "several", "sparse"])
@pytest.mark.parametrize(
    ("objective", "n_rows"), [(Objective(1, 0, 0), 300), (Objective(0.3, 0, 0.8), 50)]
)
@pytest.mark.no_cover
def test_the_gradient_is_that_of_the_definition(kind, objective, n_rows):
    data, rng = examples(kind, n_rows, 0)[1], np.random.default_rng(0)
    process = random_process(data, objective, rng)
    gradient, logs = process.gradient(data), process.logs
    for name, values in logs._asdict().items():
        step = 1e-3 * rng.normal(size=values.shape)
        moved = (logs._replace(**{name: values + sign * step}) for sign in (1, -1))
        above, below = (
            objective_by_definition(Process(one, process.segments, objective), data)
            for one in moved
        )
        found = np.sum(getattr(gradient, name) * step)
        assert found == pytest.approx((above - below) / 2, rel=0.02, abs=3e-6), name


@pytest.mark.parametrize("seed", range(5))
def test_a_warp_that_is_folded_into_the_coding_gives_the_same_covariance(seed):
    table, data = examples("number", 80, seed)
    process = random_process(data, Objective(1, 0, 0), np.random.default_rng(seed))
    coding, folded = process.folded_into(data)
    recoded = data.recoded(coding, table)
    assert_allclose(Covariance(folded, recoded).lower, Covariance(process, data).lower, atol=2e-4)
    assert_allclose(recoded.rows.dense.std(axis=0), data.rows.dense.std(axis=0), rtol=1e-4)
    # Far beyond the training rows the warped number still rises.
    new = pd.DataFrame({"a": np.sinh(np.linspace(-8, 8, 200)), "b": 1.0, "count": 0, "level": "p"})
    assert (np.diff(coding(new).dense[:, 0]) > 0).all()


def threshold(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 4))
    return X, (X[:, 0] > 0.3) * (2 + np.sin(5 * X[:, 1])) + 0.1 * rng.normal(size=n_rows)


def test_a_warp_is_steep_at_a_threshold():
    X, y = threshold(900, 0)
    learned = fit_metric_kernels(Table.checked(X), FitContext(y[:, None], np.ones(len(y))))
    probes = np.full((5, 4), 0.5)
    probes[:, 0] = 0.24, 0.36, 0.5, 0.62, 0.74
    warped, plain = (
        np.diff(c(probes).dense[:, 0]) for c in (learned.main.coding_, learned.plain_coding)
    )
    assert warped[0] > 10 * warped[2:].max()
    assert plain[0] < 2 * plain[2:].min()


@pytest.mark.parametrize(("n_rows", "is_warped"), [(200, False), (201, True)])
def test_flexibility_starts_from_nothing(n_rows, is_warped):
    (X, y), (new, _) = threshold(n_rows, 0), threshold(50, 1)
    learned = fit_metric_kernels(Table.checked(X), FitContext(y[:, None], np.ones(len(y))))
    assert (learned.main.coding_ is not learned.plain_coding) == is_warped
    # Only overwhelming evidence, such as the threshold's, bends a warp at first.
    warped, plain = learned.main.coding_(new).dense, learned.plain_coding(new).dense
    assert_allclose(warped[:, 1:], plain[:, 1:], atol=0.02)
    assert_allclose(learned.main.emphasis, 1, atol=0.25)


def two_rules(n_rows, seed):
    """Two rough functions, each of its own pair of columns, beside two columns of noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(n_rows, 6))
    f = (
        np.sin(4 * X[:, 0]) * X[:, 1]
        + np.sin(4 * X[:, 2]) * X[:, 3]
        + np.cos(3 * X[:, 0] * X[:, 1])
    )
    return X, f + 0.1 * rng.normal(size=n_rows)


@pytest.fixture(scope="module")
def with_further():
    X, y = two_rules(900, 0)
    model = AutoKernelRegressor().fit(X, y)
    assert has_further(model)
    return model


def has_further(model):
    labels = model.kernel_labels_
    return any("further Laplacian" in label or "short-range" in label for label in labels)


@pytest.mark.no_cover
def test_a_further_laplacian_takes_the_columns_that_the_main_one_leaves():
    X, y = two_rules(1200, 0)
    learned = fit_metric_kernels(Table.checked(X), FitContext(y[:, None], np.ones(len(y))))
    pairs = [set(np.argsort(k.metric_.steps[:6])[-2:]) for k in (learned.main, *learned.further)]
    assert {0, 1} in pairs and {2, 3} in pairs


@pytest.mark.no_cover
def test_a_short_range_finds_near_copies():
    """Each subject has an effect of its own, which only its other rows can tell."""
    rng = np.random.default_rng(0)
    subjects, effects = rng.normal(size=(400, 5)), rng.normal(size=400)
    of_row = rng.integers(400, size=2100)
    X = subjects[of_row] + 0.02 * rng.normal(size=(2100, 5))
    y = 2 * np.sin(X[:, 0]) + effects[of_row] + 0.1 * rng.normal(size=2100)
    with pytest.warns(UserWarning, match="near cop"):
        model = AutoKernelRegressor().fit(X[:1600], y[:1600])
    is_known = np.isin(of_row[1600:], of_row[:1600])
    assert np.std((model.predict(X[1600:]) - y[1600:])[is_known]) < 0.2


def test_further_laplacians_have_labels_of_their_own(monkeypatch):
    monkeypatch.setattr(relevances, "_LEAST_GAIN", -1)
    labels = TableBank().fit(*two_rules(400, 0)).member_labels()
    assert sum("Laplacian" in label for label in set(labels)) == 3


def test_a_smooth_table_keeps_no_further_laplacian():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 4))
    y = X[:, 0] + np.tanh(X[:, 1]) + 0.5 * rng.normal(size=800)
    assert TableBank().fit(X, y).member_labels()[4:] == ["trend"]


def test_predictions_and_contributions_agree_with_the_kernel(with_further):
    model, (X, _), (new, new_y) = with_further, two_rules(900, 0), two_rules(300, 1)
    assert model.score(new, new_y) > 0.8
    expected = model.kernel_(new, X[model.support_]) @ model.dual_coef_[0] + model.intercept_
    assert_allclose(model.predict(new), expected, atol=1e-8)
    assert_allclose(model.predict(new[:1]), expected[:1], atol=1e-8)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(new), expected, atol=1e-8)
    parts = model.feature_contributions(new[:40])[:, :, 0]
    assert_allclose(parts.sum(axis=1), expected[:40], atol=1e-8)
    assert parts[:, :4].std(axis=0).min() > 4 * parts[:, 4:6].std(axis=0).max()
    # Columns 2 and 3 are the further Laplacian's.
    assert model.feature_importances_[2:4].min() > 10 * model.feature_importances_[4:].max()


def test_a_further_laplacian_is_positive_definite_and_the_same_in_any_tile(set_limits):
    table, data = examples("number", 90, 0)
    kernel = FurtherLaplacian.of(data.coding, np.array([0.01, 3, 1, 0.5, 2]))
    gram = kernel(table)
    assert np.linalg.eigvalsh(gram).min() > -1e-13
    set_limits(table_tile_pairs=100)
    assert_allclose(kernel(table.data[3:10], table.data[5:]), gram[3:10, 5:], rtol=1e-14)


@pytest.mark.parametrize("path", ["absent view", "cells", "landmarks", "dask", "survival"])
@pytest.mark.no_cover
def test_every_path_keeps_and_uses_the_further_laplacian(set_limits, path):
    (X, y), (new, new_y) = two_rules(1200, 0), two_rules(300, 1)
    model = AutoKernelRegressor(approximation_rank=400 if path == "landmarks" else "auto")
    if path == "absent view":
        X, new = np.c_[X, X[:, 4]], np.c_[new, new[:, 4]]
        X[::10, :6] = new[:3, :6] = np.nan
        model.set_params(views={"rules": range(6), "noise": [6]})
    if path in ("cells", "dask"):
        set_limits(max_exact_rows=500, max_cell_size=128)
    if path == "dask":
        X = pytest.importorskip("dask.array").from_array(X, chunks=(500, -1))
    if path == "survival":
        model, y = AutoKernelSurvival(), pd.DataFrame({"time": np.exp(-y), "event": y > -1})
    model.fit(X, y)
    assert has_further(model)
    predictions = model.predict(new)
    assert np.corrcoef(predictions, new_y)[0, 1] > 0.85
    parts = model.feature_contributions(new[:6])[:, :, 0]
    assert_allclose(parts.sum(axis=1), predictions[:6], atol=1e-6)
    noise = [5] if path == "absent view" else [4, 5]  # There, column 4 and its copy cancel.
    assert model.feature_importances_[:4].min() > 3 * model.feature_importances_[noise].max()


@pytest.mark.parametrize(("limit", "n_further"), [(1799, 0), (1800, 1)])
def test_further_laplacians_take_only_the_room_that_the_cells_leave(
    set_limits, monkeypatch, limit, n_further
):
    set_limits(max_rows_in_cells=limit, relevance_steps=(2, 2))
    monkeypatch.setattr(relevances, "_LEAST_GAIN", -1)
    X, y = two_rules(1200, 0)
    context = FitContext(y[:, None], np.ones(1200), is_large=True, n_rows=1200)
    assert len(fit_metric_kernels(Table.checked(X), context).further) == n_further


def test_weights_copies_and_the_order_of_rows_and_columns_do_not_matter():
    (X, y), (new, _) = two_rules(500, 0), two_rules(20, 1)
    weights = 1 + np.arange(500) % 2
    rows = np.repeat(np.arange(500), weights)[::-1]
    expected = TableBank().fit(X, y, weights)(new)
    assert_allclose(TableBank().fit(X[rows], y[rows])(new), expected, atol=1e-9)
    assert_allclose(TableBank().fit(X[:, ::-1], y, weights)(new[:, ::-1]), expected, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.no_cover
def test_flexible_distances_find_nothing_in_shuffled_labels(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(3700, 5)), rng.permutation(3700) % 2
    probabilities = AutoKernelClassifier().fit(X[:700], y[:700]).predict_proba(X[700:])
    assert -np.log(probabilities[np.arange(3000), y[700:]]).mean() < 1.01 * np.log(2)


def test_batches_hold_more_of_a_rare_class_and_are_still_full():
    rng = np.random.default_rng(0)
    table, y = Table.checked(rng.normal(size=(5000, 2))), 1 * (np.arange(5000) < 100)
    coding = TableCoding(table, np.ones(5000), FOR_NUMBERS)
    data = Examples.of(coding, table, FitContext(y, np.ones(5000)))
    batches = relevances._Batches(data, 1.0, neighbours=False)
    rows = np.unique([batch.positions for batch in batches.draw(batches.n_steps, None)])
    assert len(rows) > 1000
    assert y[rows].sum() > 80  # Two random batches would have 21.


def test_neighbours_lie_closer_than_random_rows():
    data = examples("number", 3000, 0)[1]
    process = random_process(data, Objective(1, 0, 0), np.random.default_rng(0))

    def nearest_distance(neighbours):
        batches = relevances._Batches(data, 1.0, neighbours)
        rows = batches.draw(batches.n_steps, process)[0].rows.dense
        return np.median(np.sort(np.abs(rows[:, None] - rows).sum(axis=2))[:, 1])

    assert nearest_distance(True) < 0.8 * nearest_distance(False)
