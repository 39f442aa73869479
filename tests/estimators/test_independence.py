"""Estimators share nothing, and change nothing that they are given."""

import pickle

import numpy as np
import pytest
from every_estimator import (
    WITH_KERNELS,
    X3,
    X,
    assert_finite_fit,
    held_out_scores,
    make,
    scores,
    y,
    y3,
)
from helpers import ESTIMATORS, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut

from skmkl.kernels import RBF, Linear

pytestmark = [pytest.mark.filterwarnings("ignore:The best width"), pytest.mark.no_cover]


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_estimators_share_nothing(cls):
    rows, labels, weights = X.copy(), y.copy(), np.linspace(1, 2, 40)
    first = cls().fit(rows, labels, sample_weight=weights)
    before = scores(first, X)
    assert_array_equal(rows, X)
    assert_array_equal(labels, y)
    assert_array_equal(weights, np.linspace(1, 2, 40))
    make(cls).fit(3 * X3, y3)
    rows[:] = 0
    assert_array_equal(scores(first, X), before)
    assert first.get_params() == cls().get_params()


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_kernel_objects_and_stacks_are_unchanged(cls):
    kernels, stack = [("a", RBF(), [0, 1]), Linear()], mixed_stack(X)
    before = pickle.dumps(kernels)
    make(cls, kernels).fit(X, y).set_params(a__gamma=2.0)
    assert pickle.dumps(kernels) == before
    assert_finite_fit(make(cls, "precomputed"), stack, y)
    assert_array_equal(stack, mixed_stack(X))


@pytest.mark.parametrize(
    ("cls", "kernels"),
    [(cls, None) for cls in ESTIMATORS] + [(cls, "precomputed") for cls in WITH_KERNELS],
)
def test_leave_one_out_equals_a_loop(cls, kernels):
    model, labels = make(cls, kernels), y[:10]
    data = mixed_stack(X[:10]) if kernels else X[:10]
    expected = []
    for i in range(10):
        rest = np.delete(np.arange(10), i)
        seen = data[:, rest] if kernels else data
        expected.append(scores(clone(model).fit(seen[rest], labels[rest]), seen[[i]])[0])
    assert_allclose(held_out_scores(model, data, labels, LeaveOneOut()), expected, atol=1e-9)
