"""The Gram contract, on every source, against plain numpy."""

import numpy as np
import pytest
from helpers import blobs, gaussians
from numpy.testing import assert_allclose

from skmkl._fit.entries import parse
from skmkl._fit.sample import Rows, fit_views
from skmkl._fit.tasks import Params
from skmkl._gram import FeatureSource, KernelSource, StoredSource
from skmkl._gram.cells import CellSource
from skmkl._gram.factory import make_gram
from skmkl._utils.resources import Resources
from skmkl.kernels import GaussianBank

X, y = blobs(30)
GAMMAS, RANK = [0.2, 0.7, 1.5], 12
EXACT = np.dstack([gaussians(X, X, GAMMAS), X @ X.T])
SOURCES = {
    "stored": (StoredSource, {"rank": None, "store": True}),
    "on demand": (KernelSource, {"rank": None, "store": False}),
    "low rank": (FeatureSource, {"rank": RANK}),
    "cells": (CellSource, {"rank": "auto"}),
}


def nystrom(landmarks):
    values = EXACT.copy()
    for m in range(len(GAMMAS)):  # the linear kernel keeps its exact features
        side = EXACT[:, landmarks, m]
        values[:, :, m] = side @ np.linalg.solve(side[landmarks], side.T)
    return values


def with_cells(training):
    layout = training.gram.source.cells[0].layout
    landmarks = (X[:, None] == layout.landmarks).all(axis=2).argmax(axis=0)
    together = np.zeros((30, 30, 1))
    for partition in layout.partitions:
        assert sorted(np.concatenate(partition.cells)) == list(range(30))
        for cell in partition.cells:
            assert len(cell) <= RANK
            together[np.ix_(training.first[cell], training.first[cell])] += 1 / 2
    return together * EXACT + (1 - together) * nystrom(landmarks)


def precision(gram, in_double):
    return 2e-6 if gram.only_multiplies else in_double


@pytest.fixture(params=SOURCES)
def source(request, set_limits):
    """A Gram, the values that it should hold, and the exact kernels' values."""
    set_limits(max_cell_size=RANK)
    kind, options = SOURCES[request.param]
    entries = parse([GaussianBank(GAMMAS), "linear"])
    kernel = fit_views(Params(), entries, Rows(X, y, np.ones(30), None), y, None, X).kernel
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
    rows, columns, coef, total = (
        np.array([5, 0, 7]),
        np.arange(4, 9),
        rng.random(3),
        values @ weights,
    )
    assert_allclose(
        gram.combine(weights, rows), total[np.ix_(rows, rows)], atol=precision(gram, 1e-9)
    )
    assert_allclose(
        gram.combine(weights, rows, columns),
        total[np.ix_(rows, columns)],
        atol=precision(gram, 1e-9),
    )
    assert_allclose(
        gram.apply(weights, rows, coef, columns),
        coef @ total[np.ix_(rows, columns)],
        atol=precision(gram, 1e-9),
    )
    assert not gram.combine(0 * weights, rows).any()


def test_stored_copies(case):
    gram, values, _, _ = case
    assert_allclose(
        gram.source.fill(gram.kernels, gram.rows) * gram.factors, values, atol=precision(gram, 1e-9)
    )
    block = gram.for_repeated_use().block(slice(None), slice(None))
    assert_allclose(block, np.moveaxis(values, -1, 0), atol=precision(gram, 1e-9))


def test_what_the_bounds_read_is_exact(case):
    gram, _, exact, _ = case
    assert_allclose(gram.diagonals, np.einsum("iim->mi", exact), atol=1e-9)
    sample = gram.exact_sample()
    expected = np.moveaxis(exact[np.ix_(sample.rows, sample.rows)], -1, 0)
    assert len(sample.rows) and (len(sample.rows) == 14 or not gram.is_exact)
    assert_allclose(sample.gram.block(slice(None), slice(None)), expected, atol=1e-9)


def test_centres_are_means_of_training_features(source):
    gram, _, exact = source
    products, norms = gram.centres()
    shares = np.linalg.solve(exact[:, :, 2], products[2])
    assert shares.min() > -1e-9 and shares.sum() == pytest.approx(1)
    assert_allclose(products, (shares @ exact).T, atol=1e-8)
    assert_allclose(norms, products @ shares, atol=1e-8)
