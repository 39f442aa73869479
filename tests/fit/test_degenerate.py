"""Degenerate rows and kernels."""

import numpy as np
import pytest
from every_estimator import WITH_KERNELS, X, assert_finite_fit, make, scores, y
from helpers import ESTIMATORS, gaussians, mixed_stack
from numpy.testing import assert_allclose

from skmkl import MultiKernelSVCCV
from skmkl.kernels import Chi2

pytestmark = pytest.mark.filterwarnings("ignore:The best width")


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_a_loud_noise_kernel_changes_nothing(cls):
    noise = np.random.default_rng(0).normal(size=(40, 8))
    stack = np.dstack([gaussians(X, X, [0.1, 0.5]), noise @ noise.T])
    loud = stack * [1, 1, 1000]
    plain, model = make(cls, "precomputed").fit(stack, y), make(cls, "precomputed").fit(loud, y)
    assert_allclose(model.kernel_weights_, plain.kernel_weights_, atol=1e-6)
    assert_allclose(scores(model, loud), scores(plain, stack), atol=1e-6)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_identical_kernels_share_the_weight(cls):
    model = make(cls, ["rbf", "rbf"], **({"ps": [2]} if cls is MultiKernelSVCCV else {"p": 2}))
    assert_allclose(model.fit(X, y).kernel_weights_, [0.7071, 0.7071], atol=1e-4)


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (np.c_[X, np.full(40, 0.1)], y),
        (np.r_[X[:20], X[:20]], np.r_[y[:20], 1 - y[:20]]),
        (X, np.r_[y[:-1], 2]),
        (X, np.r_[np.zeros(39, int), 1]),
        (np.ones((40, 2)), y),
    ],
    ids=["constant column", "opposite twins", "third class of one", "class of one", "one point"],
)
def test_degenerate_data_gives_a_finite_fit(cls, rows, labels):
    assert_finite_fit(make(cls), rows, labels)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_constant_kernels_are_set_aside(cls):
    stack = np.dstack([np.full((40, 40), 0.3), mixed_stack(X), np.zeros((40, 40))])
    model = make(cls, "precomputed").fit(stack, y)
    assert model.kernel_weights_[[0, -1]].tolist() == [0, 0]
    assert model.kernel_scales_[[0, -1]].tolist() == [1, 1]
    without = make(cls, "precomputed").fit(mixed_stack(X), y)
    assert_allclose(scores(model, stack), scores(without, mixed_stack(X)), atol=1e-6)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_histograms(cls):
    counts = np.maximum(np.round(2 * X), 0)
    counts[0], counts[:, 1] = 0, 0
    model = make(cls, [Chi2(), Chi2(0.5)])
    assert_finite_fit(model, counts, y)
    counts[3, 2] = -1
    for call in (model.predict, lambda rows: model.fit(rows, y)):
        with pytest.raises(ValueError, match=r"'chi2-1'.*\[2\] have negative"):
            call(counts)


@pytest.mark.parametrize("cls", WITH_KERNELS)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda A, B: np.full((len(A), len(B)), np.nan), "NaN"),
        (lambda A, B: np.ones(len(A)), "shape"),
        (lambda A, B: None, "shape"),
        (lambda A, B: 1j * A @ B.T, "complex"),
        (lambda A, B: {}["gone"], "gone.*KeyError"),
    ],
)
def test_a_faulty_callable_is_named(cls, function, message):
    with pytest.raises(ValueError, match=f"'mine'.*{message}"):
        make(cls, ["rbf", ("mine", function)]).fit(X, y)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_features_far_from_the_origin(cls):
    far = X + 1e9
    near = far - 1e9
    expected = scores(make(cls, tol=1e-7).fit(near, y), near)
    assert_allclose(scores(make(cls, tol=1e-7).fit(far, y), far), expected, atol=2e-3)
