"""Precomputed Grams, right and wrong."""

import warnings

import numpy as np
import pytest
from every_estimator import (
    SUPERVISED,
    WITH_KERNELS,
    X,
    assert_finite_fit,
    held_out_scores,
    make,
    scores,
    y,
)
from helpers import gaussians, mixed_stack
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import sigmoid_kernel
from sklearn.model_selection import KFold

from skmkl.kernels import Lookup

pytestmark = pytest.mark.filterwarnings("ignore:The best width")


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_wrong_layouts_of_grams_show_the_remedy(cls):
    stack, remedy = mixed_stack(X), r"np\.stack\(grams, axis=-1\)"
    fitted = make(cls, "precomputed").fit(stack, y)
    for wrong in (list(np.moveaxis(stack, -1, 0)), np.moveaxis(stack, -1, 0)):
        with pytest.raises(ValueError, match=remedy):
            make(cls, "precomputed").fit(wrong, y)
        with pytest.raises(ValueError, match=remedy):
            fitted.predict(wrong)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_wrong_shapes_of_grams_show_both_shapes(cls):
    model, stack = make(cls, "precomputed"), mixed_stack(X)
    with pytest.raises(ValueError, match=r"\(40, 30, 4\); wanted \(40, 40"):
        model.fit(stack[:, :30], y)
    with pytest.raises(ValueError, match=r"\(40, 40\), \(30, 30\).*\(n_samples, n_train"):
        model.fit([stack[:, :, 0], stack[:30, :30, 0]], y)
    with pytest.raises(ValueError, match=r"\(5, 5, 4\); wanted \(5, 40, 4\)"):
        model.fit(stack, y).predict(stack[:5, :5])
    with pytest.raises(ValueError, match=r"\(5, 40, 3\); wanted \(5, 40, 4\)"):
        model.predict(stack[:5, :, :3])
    if cls in SUPERVISED:
        with pytest.raises(ValueError, match=r"\(40, 40, 4\); wanted \(30, 30"):
            model.fit(stack, y[:30])


@pytest.mark.parametrize("cls", WITH_KERNELS)
@pytest.mark.parametrize(
    "gram",
    [X @ X.T + np.triu(np.ones((40, 40))), cdist(X, X), sigmoid_kernel(X, gamma=1.0)],
    ids=["asymmetric", "distances", "sigmoid"],
)
def test_what_is_no_kernel_is_named_and_not_certified(cls, gram):
    kernels = [("good", "precomputed", 0), ("bad", "precomputed", 1)]
    model, stack = make(cls, kernels, bound="chaos"), np.stack([X @ X.T, gram], axis=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises((ValueError, UserWarning), match="'bad'") as caught:
            model.fit(stack, y)
    if caught.type is UserWarning:
        with pytest.warns(UserWarning, match="'bad'"):
            model.fit(stack, y)
        assert not model.dual_gap_ <= model.tol
        assert getattr(model, "generalization_bound_", 1) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_singular_and_float32_grams_pass_quietly(cls):
    assert_finite_fit(make(cls, "precomputed"), mixed_stack(X).astype(np.float32), y)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_lookup_beside_features_equals_slicing_by_hand(cls):
    gram, ids = gaussians(X[:, 2:], X[:, 2:], [0.3])[:, :, 0], np.arange(40)[::-1]
    kernels = [("known", Lookup(gram[::-1, ::-1]), 2), ("rest", "linear", [0, 1])]
    model, stack = make(cls, kernels, tol=1e-6), np.dstack([gram, X[:, :2] @ X[:, :2].T])
    found = held_out_scores(model, np.c_[X[:, :2], ids], y, KFold(2))
    for train, test in KFold(2).split(X):
        by_hand = make(cls, "precomputed", tol=1e-6).fit(stack[np.ix_(train, train)], y[train])
        assert_allclose(found[test], scores(by_hand, stack[np.ix_(test, train)]), atol=5e-3)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_too_many_rows_for_memory(cls):
    n = 2_000_000
    stack = np.broadcast_to(np.float32(1), (n, n, 3))
    with pytest.raises(MemoryError, match="GB.*limit.*Pass features"):
        make(cls, "precomputed").fit(stack, np.arange(n) % 2)
