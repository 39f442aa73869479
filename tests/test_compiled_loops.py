"""Every compiled loop, on input so small that it also runs uncompiled, where coverage sees it."""

import numpy as np
import pytest
from helpers import LOSSES, blobs, gaussians, mixed_stack, recomputed_gap
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.svm import SVR

from skmkl import MultiKernelSVC, MultiKernelSVR
from skmkl._data.table import Table
from skmkl._gram import Gram, KernelSource, StoredSource
from skmkl._gram.held import StoredFeatures, add_block_products, pack_differences, packed_length
from skmkl._gram.points import Partition, sum_within
from skmkl._utils.resources import Resources
from skmkl.kernels import RBF, GaussianBank, Kernel, Spectrum, TableBank, WeightedDegree
from skmkl.kernels._distances import squared_euclidean
from skmkl.kernels._kernel import FitContext
from skmkl.kernels._table.coding import FOR_NUMBERS, TableCoding
from skmkl.kernels._table.examples import Examples
from skmkl.kernels._table.interactions import Bins, Interactions
from skmkl.kernels._table.metric_kernels import FurtherLaplacian
from skmkl.kernels._table.process import Logs, Objective, Process, Segments

GAMMAS = [0.1, 0.2, 0.8, 0.9, 300.0, 600.0]


@pytest.mark.parametrize("stored", [False, True])
def test_every_question_to_a_gram(set_limits, stored):
    set_limits(small_stack=0)
    X, rng = blobs(52)[0], np.random.default_rng(0)
    gram = Gram.of(KernelSource(GaussianBank(GAMMAS).fit(X), X, 52, Resources()))
    gram, stack = gram.for_repeated_use() if stored else gram, gaussians(X, X, GAMMAS)
    assert isinstance(gram.source, StoredSource) == stored
    for rows, kernels in [
        (np.r_[3, 3, 9, 20, 1], np.arange(6)),
        (np.arange(51)[::-1], np.array([2, 1])),
    ]:
        scales, coef = rng.uniform(1, 2, len(kernels)), rng.normal(size=len(rows))
        view = gram.take(rows).select(kernels).divided(scales)
        view = view.for_repeated_use() if stored else view
        expected, some = stack[np.ix_(rows, rows, kernels)] / scales, np.arange(4)
        for ours, theirs in [
            (view.products(coef), np.einsum("ijm,j->mi", expected, coef)),
            (view.norms(coef), np.einsum("i,ijm,j->m", coef, expected, coef)),
            (view.combine(scales, some), expected[:4, :4] @ scales),
            (view.combine(scales, some, some + 1), expected[:4, 1:5] @ scales),
            (view.block(some, some + 1), np.moveaxis(expected[:4, 1:5], -1, 0)),
            (view.diagonals, np.einsum("iim->mi", expected)),
        ]:
            np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.parametrize("rows_per_call", [1, 3, 6, 100])
@pytest.mark.parametrize("count", [1, 2, 7, 12])
def test_stored_rows_in_bands_of_any_length(set_limits, count, rows_per_call):
    set_limits(values_per_call=rows_per_call * count * len(GAMMAS), small_stack=0)
    X, rng = blobs(16)[0], np.random.default_rng(count)
    stack = np.ascontiguousarray(gaussians(X, X, GAMMAS))
    rows, kernels, coef = rng.permutation(16)[:count], np.array([4, 0]), rng.normal(size=count)
    source, expected = StoredSource(stack, Resources()), stack[np.ix_(rows, rows, kernels)]
    for ours, theirs in [
        (source.to_stack(kernels, rows), expected),
        (source.norms(kernels, rows, coef), np.einsum("i,ijm,j->m", coef, expected, coef)),
        (source.combine(kernels, np.array([2.0, 3.0]), rows, None), expected @ [2, 3]),
        (source.combine(kernels, np.array([2.0, 3.0]), rows, rows), expected @ [2, 3]),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("width", [6, 40])
def test_distances_between_far_clusters(width):
    X = np.random.default_rng(0).normal(size=(8, width)) + 1e9 * (np.arange(8) % 2)[:, None]
    np.testing.assert_allclose(squared_euclidean(X, X), cdist(X, X, "sqeuclidean"), rtol=1e-10)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_smo(loss, fit_intercept):
    X, y = blobs(16)
    model = MultiKernelSVC("precomputed", loss=loss, fit_intercept=fit_intercept, tol=1e-5)
    assert recomputed_gap(model.fit(mixed_stack(X), y), mixed_stack(X), y) <= 1e-5


def test_smo_with_a_kink():
    X = blobs(16)[0]
    ours = MultiKernelSVR([RBF(0.05)], scaling=None, C=10, tol=1e-7).fit(X, X[:, 0])
    np.testing.assert_allclose(
        ours.predict(X), SVR(gamma=0.05, C=10, tol=1e-7).fit(X, X[:, 0]).predict(X), atol=1e-4
    )


def test_sequences():
    assert Spectrum(2)(["ABABC"], ["BABC"]) == 2 * 1 + 1 + 1
    assert WeightedDegree(2)(["ABCD"], ["ABXD"]) == pytest.approx(3 * 2 / 3 + 1 / 3)


def test_many_sets_of_rows_at_once():
    X, rng = blobs(12)[0], np.random.default_rng(0)
    stack, weights = gaussians(X, X, GAMMAS), rng.random(6)
    rows, starts, coef = np.r_[2:6, 9, 1, 7, 8, 0], np.array([0, 6, 6, 9]), rng.normal(size=9)
    gram = Gram.of(KernelSource(GaussianBank(GAMMAS).fit(X), X, 12, Resources()))
    blocks = [stack[np.ix_(own, own)] for own in (rows[:6], rows[6:])]
    for each in gram, gram.for_repeated_use():
        np.testing.assert_allclose(
            each.products_of_each(rows, starts, coef).T,
            np.vstack([coef[:6] @ blocks[0], coef[6:] @ blocks[1]]),
            atol=1e-11,
        )
        np.testing.assert_allclose(
            each.combine_each(weights, rows, starts),
            np.concatenate([(block @ weights).ravel() for block in blocks]),
            atol=1e-11,
        )


def test_table_distances():
    X = np.c_[blobs(12)[0], np.eye(12, 300)]
    bank = TableBank()._fit_parts(sparse.csr_array(X), FitContext(X[:, 0]))[0]
    points = bank.prepare(X)
    features = np.c_[points.dense, points.sparse.toarray()].astype(float)
    distances = cdist(features, features, "cityblock") * bank.metric_.units[0]
    np.testing.assert_allclose(bank(X)[:, :, 0], np.exp(-bank.rates_[0] * distances), atol=1e-12)
    assert bank.relevances_.argmax() == 0


def test_a_further_laplacian_and_its_gradient():
    X, y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 2
    table = Table.checked(np.c_[X.astype(object), np.array(["a", "b"], object)[y]])
    coding = TableCoding(table, np.ones(12), FOR_NUMBERS)
    kernel, rows = FurtherLaplacian.of(coding, np.array([1.0, 2, 4])), coding(table).dense
    distances = cdist(rows[:, :2] * [1, 2], rows[:, :2] * [1, 2], "cityblock") + 6 * (
        y != y[:, None]
    )
    np.testing.assert_allclose(kernel(table), np.exp(-distances / 3), atol=2e-5)

    # With offsets of 0, a further metric is the main one, so it has the Laplacian's gradient.
    data = Examples.of(coding, table, FitContext(X[:, :1], np.ones(12)))
    amplitudes = np.log([1, 1e-9, 1e-9, 1e-9, 1])
    logs = Logs(*map(np.zeros, (4, (1, 3), Segments.none().shape, 5, 3, 1, 2)))
    process = Process(logs._replace(amplitudes=amplitudes), Segments.none(), Objective(1, 0, 1))
    gradient = process.gradient(data)
    np.testing.assert_allclose(2 * gradient.offsets[0], gradient.relevances[:3], rtol=1e-3)
    assert gradient.offsets.all()


def test_a_table_models_scores_and_contributions():
    X, y = blobs(12, n_features=3)
    table = np.c_[X.astype(object), np.array(["a", "b"], object)[y]]
    model = MultiKernelSVC("table", p=2, bound=None).fit(table, y)
    expected = model.dual_coef_[0] @ model.kernel_(table)[model.support_] + model.intercept_
    np.testing.assert_allclose(model.decision_function(table), expected, atol=1e-12)
    parts = model.feature_contributions(table[:2])
    np.testing.assert_allclose(parts.sum(axis=1)[:, 0], expected[:2], atol=1e-6)


@pytest.mark.parametrize("n_vectors", [1, 2])
def test_column_sums_on_the_training_rows(n_vectors):
    X, y = blobs(12, n_features=3)
    table = np.c_[X.astype(object), np.array(["a", "b"], object)[y]]
    bank, coef = TableBank()._fit_parts(table, FitContext(None))[0], X[:, :n_vectors].T
    sums = bank._exact_sums(bank.prepare(table))
    found = sums.function(sums.statistics(coef))(None)
    expected = np.einsum("ki,ijm->kmj", coef, bank(table)[:, :, 2:])
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("n_vectors", [1, 3, 9])
@pytest.mark.parametrize(("dtype", "rounding"), [(np.float32, 1e-7), (np.int16, 0.5 / 32767)])
def test_products_with_tall_matrices(n_vectors, dtype, rounding):
    rng = np.random.default_rng(0)
    matrix, vectors = rng.random((7, 7)), rng.normal(size=(n_vectors, 7))
    features = StoredFeatures(7, 7, dtype)
    features.store(0, matrix)
    held = features.values * features.units[0]
    np.testing.assert_allclose(held, matrix, atol=rounding)
    np.testing.assert_allclose(features.rmatvec(vectors), vectors @ held, atol=1e-12)
    np.testing.assert_allclose(features.matvec(vectors), vectors @ held.T, atol=1e-12)


@pytest.mark.parametrize("n_vectors", [1, 3])
def test_products_with_packed_blocks(n_vectors):
    rng = np.random.default_rng(0)
    left, right = (half + half.swapaxes(1, 2) for half in rng.random((2, 2, 16, 16), np.float32))
    slots = rng.permutation(np.arange(-3, 29)).clip(-1).reshape(2, 16).astype(np.int32)
    matrix = np.zeros((30, 30))  # The padding goes to the last row and column.
    for places, block in zip(slots, left - right, strict=True):
        matrix[np.ix_(places, places)] = block
    vectors = rng.normal(size=(n_vectors, 29)).astype(np.float32)
    found, scratch = np.zeros_like(vectors), np.empty((2, n_vectors, 16), np.float32)
    packed = np.zeros((4, 2, packed_length(16) // 4), np.float32)
    pack_differences(left, right, packed)
    add_block_products(packed, slots, vectors, scratch, found)
    np.testing.assert_allclose(found, vectors @ matrix[:29, :29], atol=1e-5)


@pytest.mark.parametrize("n_steps", [0, 12])
def test_a_cut_turns_towards_the_largest_variance(n_steps):
    points = (np.random.default_rng(0).normal(size=(40, 3)) * [1, 5, 1] + 20).astype(np.float32)
    partition = Partition.of(points, np.zeros(40), np.ones((1, 3)), n_steps)
    axis = np.linalg.eigh(np.cov(points.T))[1][:, -1] if n_steps else np.ones(3)
    np.testing.assert_allclose(np.abs(partition.directions[0]), np.abs(axis), atol=1e-6)
    assert set(partition.cells[0]) == set(np.argsort(points @ partition.directions[0])[20:])
    labels = partition.find(points, np.zeros(40))
    assert sum_within(np.ones((40, 40), np.float32), labels) == 2 * 20**2


def test_grams_within_sets_of_rows_are_those_of_the_kernel():
    X, sets = blobs(12, n_features=3)[0], np.arange(12).reshape(3, 4)[:, ::-1]
    main = TableBank()._fit_parts(X, FitContext(None))[0]
    for kernel in main, FurtherLaplacian.of(main.coding_, np.ones(3)):
        points, members = kernel.prepare(X), np.arange(min(kernel.n_kernels, 2))
        arguments = points, sets, members, np.ones(len(members))
        expected = Kernel._within(kernel, *arguments)
        np.testing.assert_allclose(kernel._within(*arguments), expected, atol=1e-6)


def test_terms_of_interactions():
    values = np.array([[0, 1, 1, 2], [5, 5, 6, 6], [1, 0, 0, 1]], np.float32)
    bins = [Bins.of(j, j == 0, own, np.ones(4)) for j, own in enumerate(values)]
    kernel = Interactions(None, bins, [(0, 1), (0, 1, 2)], np.array([0.25, 0.75]))
    A = np.column_stack([one(own) for one, own in zip(bins, values, strict=True)]).astype(np.uint8)
    a, b, c = (one.kernel[np.ix_(own, own)] for one, own in zip(bins, A.T, strict=True))
    expected = a * b * (0.25 + 0.75 * c)
    np.testing.assert_allclose(kernel.evaluate(A, A), expected)
    sums = kernel._exact_sums(A)
    statistics = sums.statistics(np.eye(4))
    np.testing.assert_allclose(sums.function(statistics)(None)[:, 0], expected, atol=1e-12)
    np.testing.assert_allclose(sums.function(sums.statistics(np.eye(4)[:1]))(A)[0, 0], expected[0])
