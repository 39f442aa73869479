"""The Gram contract, on every source, against plain numpy."""

import numpy as np
import pytest
from helpers import blobs, gaussians
from numpy.testing import assert_allclose

from skmkl._fit.sample import Rows, fit_kernels
from skmkl._fit.tasks import NoveltyDetection, Params
from skmkl._gram import KernelSource, SolvedFunction, StoredSource, make_gram
from skmkl._gram.cell_source import CellSource
from skmkl._gram.landmarks import FeatureSource
from skmkl._utils.resources import Resources
from skmkl.kernels import GaussianBank

X, y = blobs(30)
GAMMAS, RANK = [0.2, 0.7, 1.5], 12
EXACT = np.dstack([gaussians(X, X, GAMMAS), X @ X.T])
SOURCES = {
    "stored": (StoredSource, {"rank": None, "store": True}),
    "on demand": (KernelSource, {"rank": None, "store": False}),
    "low rank": (FeatureSource, {"rank": RANK}),
    "held features": (FeatureSource, {"rank": RANK}),
    "cells": (CellSource, {"rank": "auto"}),
}


def nystrom(landmarks):
    values = EXACT.copy()
    for m in range(len(GAMMAS)):  # the linear kernel keeps its exact features
        side = EXACT[:, landmarks, m]
        values[:, :, m] = side @ np.linalg.solve(side[landmarks], side.T)
    return values


def with_cells(training):
    layout = training.gram.source.components[0][2].layout
    landmarks = (X[:, None] == layout.landmarks).all(axis=2).argmax(axis=0)
    together = np.zeros((30, 30, 1))
    for partition in layout.partitions:
        assert sorted(np.concatenate(partition.cells)) == list(range(30))
        for cell in partition.cells:
            assert len(cell) <= RANK
            together[np.ix_(training.first[cell], training.first[cell])] += 1 / 2
    return together * EXACT + (1 - together) * nystrom(landmarks)


def precision(gram, in_double):
    return 2e-6 if gram.solver_family == "products" else in_double


@pytest.fixture(params=SOURCES)
def source(request, set_limits):
    """A Gram, the values that it should hold, and the exact kernels' values."""
    set_limits(max_cell_size=RANK, max_held_features=10**6 * (request.param == "held features"))
    kind, options = SOURCES[request.param]
    params = Params([GaussianBank(GAMMAS), "linear"])
    kernel = fit_kernels(params, NoveltyDetection(), Rows(X, y, np.ones(30), None)).kernel
    training = make_gram(kernel, X, y, np.ones(30), seed=0, resources=Resources(), **options)
    assert type(training.gram.source) is kind
    values = nystrom(training.gram.source.landmarks) if kind is FeatureSource else EXACT
    values = with_cells(training) if kind is CellSource else values
    places = np.ix_(training.first, training.first)
    return training.gram, values[places], EXACT[places]


@pytest.fixture(params=range(3))
def case(request, source):
    """A scaled view on some rows, which repeat, and on some kernels in any order."""
    gram, values, exact = source
    rng = np.random.default_rng(request.param)
    rows, kernels = rng.integers(30, size=14), rng.permutation(4)[: 2 + request.param]
    scales, places = rng.uniform(1, 3, len(kernels)), np.ix_(rows, rows, kernels)
    view = gram.take(rows).select(kernels).divided(scales)
    return view, values[places] / scales, exact[places] / scales, rng


def test_blocks(case):
    gram, values, _, _ = case
    block = gram.block(np.array([3, 1]), slice(2, 9))
    assert_allclose(block, np.moveaxis(values[[3, 1], 2:9], -1, 0), atol=precision(gram, 1e-9))
    block[:] = 0  # it is the caller's own
    assert_allclose(
        gram.block(slice(None), slice(None)), np.moveaxis(values, -1, 0), atol=precision(gram, 1e-9)
    )


def test_a_view_may_have_no_kernels(case):
    gram, coef = case[0].select(np.arange(0)), np.ones(14)
    assert gram.products(coef).shape == gram.diagonals.shape == (0, 14)
    assert gram.norms(coef).shape == (0,)


def test_products_and_norms(case):
    gram, values, _, rng = case
    coef = rng.normal(size=(2, 14)) * (rng.random(14) < 0.7)
    assert_allclose(
        gram.products(coef), np.einsum("ijm,vj->vmi", values, coef), atol=precision(gram, 1e-8)
    )
    assert_allclose(gram.norms(coef[0]), coef[0] @ (coef[0] @ values), atol=precision(gram, 1e-8))
    assert not gram.products(np.zeros(14)).any() and not gram.norms(np.zeros(14)).any()


def test_combinations(case):
    gram, values, _, rng = case
    weights = rng.random(gram.n_kernels) * (np.arange(gram.n_kernels) > 0)
    rows, columns, total = np.array([5, 0, 7]), np.arange(4, 9), values @ weights
    assert_allclose(
        gram.combine(weights, rows), total[np.ix_(rows, rows)], atol=precision(gram, 1e-9)
    )
    assert_allclose(
        gram.combine(weights, rows, columns),
        total[np.ix_(rows, columns)],
        atol=precision(gram, 1e-9),
    )
    assert not gram.combine(0 * weights, rows).any()


@pytest.mark.parametrize("n_functions", [1, 3])
def test_the_scores_of_solved_functions(case, n_functions):
    gram, values, _, rng = case
    rows, columns, functions, expected = np.array([5, 0, 7]), np.arange(4, 9), [], []
    for _ in range(n_functions):
        weights = rng.random(gram.n_kernels) * (np.arange(gram.n_kernels) > 0)
        coef, w = rng.random(3), None
        if gram.solver_family == "features":
            w = gram.take(rows).rmatvec(coef[None])[0] * (weights * gram.factors)[gram.owners]
        functions.append(SolvedFunction(weights, rows, coef, None, None, w))
        expected.append(coef @ (values @ weights)[np.ix_(rows, columns)])
    assert_allclose(gram.scores(functions, columns), expected, atol=precision(gram, 1e-9))


def test_stored_copies(case):
    gram, values, _, _ = case
    if (stack := gram.source.to_stack(gram.kernels, gram.rows)) is not None:
        assert_allclose(stack * gram.factors, values, atol=1e-9)
    block = gram.for_repeated_use().block(slice(None), slice(None))
    assert_allclose(block, np.moveaxis(values, -1, 0), atol=precision(gram, 1e-9))


def test_what_the_bounds_read_is_exact(case):
    gram, _, exact, _ = case
    assert_allclose(gram.diagonals, np.einsum("iim->mi", exact), atol=1e-9)
    sample = gram.for_estimates()
    expected = np.moveaxis(exact[np.ix_(sample.rows, sample.rows)], -1, 0)
    assert len(sample.rows) and (len(sample.rows) == 14 or gram.solver_family == "features")
    assert_allclose(sample.gram.block(slice(None), slice(None)), expected, atol=1e-9)


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "cells"], indirect=True)
def test_centres_are_means_of_training_features(source):
    """No bound covers cells, so nothing reads their centres."""
    gram, _, exact = source
    products, norms = gram.centres()
    shares = np.linalg.solve(exact[:, :, 2], products[2])
    assert shares.min() > -1e-9 and shares.sum() == pytest.approx(1)
    assert_allclose(products, (shares @ exact).T, atol=1e-8)
    assert_allclose(norms, products @ shares, atol=1e-8)
