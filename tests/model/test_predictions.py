"""Decisions, probabilities and the learned kernel, against their formulas."""

import pickle

import numpy as np
import pytest
from helpers import blobs, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import KernelPCA
from sklearn.metrics import pairwise_kernels
from sklearn.svm import SVC
from small_tables import X3, X, svc, y, y3

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, Linear

MIXED = [RBF(0.05), RBF(0.5), Linear(), ("first", "linear", [0])]


@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize("options", [{}, {"p": 2, "loss": "logistic"}, {"scaling": "tail"}])
def test_the_decision_formula(precomputed, options):
    rows, labels = np.r_[X, X[:5]], np.r_[y, y[:5]]
    stack = mixed_stack(X3, rows)
    model = svc("precomputed" if precomputed else MIXED, **options)
    model.fit(mixed_stack(rows) if precomputed else rows, labels, np.arange(45) % 3)
    gram = stack @ (model.kernel_weights_ / model.kernel_scales_)
    expected = gram[:, model.support_] @ model.dual_coef_[0] + model.intercept_[0]
    assert_allclose(model.decision_function(stack if precomputed else X3), expected, atol=1e-10)
    assert_array_equal(model.predict(stack if precomputed else X3), expected > 0)
    assert_allclose(model.kernel_(stack) if precomputed else model.kernel_(X3, rows), gram)


def test_one_vs_one_decisions_are_the_votes():
    rows, labels = blobs(60, n_classes=4)
    model = svc([RBF(0.3)], scaling=None, tol=1e-8).fit(rows, labels)
    expected = SVC(gamma=0.3, tol=1e-8).fit(rows, labels).decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


@pytest.mark.parametrize("labels", [y3, y3 == 1])
def test_probabilities_follow_the_decisions(labels):
    model = svc(loss="logistic", multi_class="ovr").fit(X3, labels)
    odds = 1 / (1 + np.exp(-model.decision_function(X)))
    odds = np.c_[1 - odds, odds] if odds.ndim == 1 else odds
    assert_allclose(model.predict_proba(X), odds / odds.sum(axis=1, keepdims=True))
    assert not hasattr(svc(), "predict_proba")


def test_the_learned_kernel_serves_other_estimators():
    model = svc(MIXED, p=2, tol=1e-8).fit(X, y)
    kernel = pickle.loads(pickle.dumps(model.kernel_))
    found = SVC(kernel=kernel, tol=1e-8).fit(X, y).decision_function(X3)
    assert_allclose(found, model.decision_function(X3), atol=2e-3)
    gram = mixed_stack(X[:12]) @ (model.kernel_weights_ / model.kernel_scales_)
    expected = KernelPCA(2, kernel="precomputed").fit_transform(gram)
    assert_allclose(KernelPCA(2, kernel=kernel).fit_transform(X[:12]), expected, atol=1e-9)
    with pytest.raises(ValueError, match="X has 4 features, but kernel_ is expecting 5"):
        kernel(X[:, :4])


def test_the_learned_kernel_prepares_a_single_row_once(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(12, 4))
    kernel = MultiKernelSVC("table").fit(rows, np.arange(12) % 2).kernel_
    expected, reads, read = kernel(rows), [], kernel._prepare
    monkeypatch.setattr(type(kernel), "_prepare", lambda self, X: reads.append(X) or read(X))
    np.testing.assert_allclose(pairwise_kernels(rows, metric=kernel), expected, atol=1e-6)
    assert len(reads) == 12 and b"_recent" not in pickle.dumps(kernel)


@pytest.mark.parametrize(
    "kernels, X", [("auto", [[1, 2], [1]]), ("precomputed", [[[1, 2], [1]], [[1, 2], [3, 4]]])]
)
def test_ragged_lists_are_refused_by_name(kernels, X):
    with pytest.raises(ValueError, match="unequal lengths, from 1 to 2"):
        MultiKernelSVC(kernels).fit(X, [0, 1])


def test_a_new_intercept_moves_the_scores_and_survives_a_pickle():
    model = svc(MIXED).fit(X, y)
    before = model.decision_function(X)
    model.intercept_ = model.intercept_ + 0.5
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(X), before + 0.5)
