"""skmkl.metrics against closed forms and cvxopt."""

import numpy as np
import pytest
from cvxopt import matrix, solvers
from helpers import blobs, gaussians
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from skmkl.metrics import alignment, margin, radius

X, y = blobs(30)
SIGNS = 2.0 * y - 1
GRAMS = {
    "wide": gaussians(X, X, [0.1])[:, :, 0],
    "narrow": gaussians(X, X, [3.0])[:, :, 0],
    "cubic": (X @ X.T + 1) ** 3,
    "linear": (X + 4 * SIGNS[:, None]) @ (X + 4 * SIGNS[:, None]).T,
}


def minimum(quadratic, linear, groups):
    """min a'Qa + c'a over a >= 0 that sums to 1 within each group."""
    n, options = len(linear), {"show_progress": False, "abstol": 1e-11, "reltol": 1e-10}
    parts = 2 * quadratic, linear, -np.eye(n), np.zeros(n), 1.0 * groups, np.ones(len(groups))
    return solvers.qp(*map(matrix, parts), options=options)["primal objective"]


@pytest.mark.parametrize("gram", GRAMS.values(), ids=GRAMS)
def test_margin_and_radius_equal_cvxopts(gram):
    squared_gap = minimum(gram * np.outer(SIGNS, SIGNS), np.zeros(30), np.array([y == 0, y == 1]))
    assert_allclose(margin(gram, np.array(["no", "yes"])[y]), np.sqrt(squared_gap) / 2, rtol=1e-4)
    squared_radius = -minimum(gram, -gram.diagonal(), np.ones((1, 30)))
    assert_allclose(radius(gram), np.sqrt(squared_radius), rtol=1e-6)


@pytest.mark.parametrize("size", [1e-100, 1.0, 1e100])
def test_orthonormal_rows(size):
    gram, labels = size**2 * np.eye(10), np.arange(10) < 2
    assert_allclose(radius(gram), size * np.sqrt(1 - 1 / 10), rtol=1e-7)
    assert_allclose(margin(gram, labels), size * np.sqrt(1 / 2 + 1 / 8) / 2, rtol=1e-6)
    assert_allclose(alignment(gram, labels, centered=False), 1 / np.sqrt(10))
    assert_allclose(alignment(gram, labels), 1 / 3)


def test_degenerate_rows():
    constant = np.full((30, 30), 0.1)
    assert radius(constant) == radius([[2.0]]) == margin(constant, y) == 0
    assert alignment(constant, y) == alignment(0 * constant, y, centered=False) == 0
    assert alignment(constant + 1e-17 * GRAMS["wide"], y) == 0
    assert margin(np.outer(X[:, 0], X[:, 0]), y) < 1e-4


@pytest.mark.parametrize("centered", [False, True])
def test_alignment_is_a_cosine(centered):
    H = np.eye(30) - centered / 30
    labels = np.arange(30) % 3
    for other, ideal in [(labels, 2.0 * (labels[:, None] == labels) - 1), (GRAMS["cubic"],) * 2]:
        A, B = H @ GRAMS["wide"] @ H, H @ ideal @ H
        expected = np.trace(A @ B) / np.sqrt(np.trace(A @ A) * np.trace(B @ B))
        assert_allclose(alignment(GRAMS["wide"], other, centered=centered), expected)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (radius, [X], "square"),
        (radius, [np.full((2, 2), np.nan)], "NaN|finite"),
        (radius, [cdist(X, X)], "not positive semi-definite"),
        (radius, [np.tanh(X @ X.T)], "not positive semi-definite"),
        (radius, [np.triu(GRAMS["wide"])], "not symmetric"),
        (margin, [GRAMS["wide"], y[:5]], r"\(5,\); wanted \(30,\)"),
        (margin, [GRAMS["wide"], np.arange(30) % 3], "3 classes"),
        (margin, [GRAMS["wide"], np.where(y, 1, np.nan)], "NaN"),
        (alignment, [GRAMS["wide"], X[:, 0]], r"np\.outer"),
        (alignment, [GRAMS["wide"], np.eye(3)], r"\(3, 3\); wanted \(30, 30\)"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
