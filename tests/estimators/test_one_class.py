"""MultiKernelOneClassSVM."""

import numpy as np
import pytest
from helpers import blobs, mixed_stack
from pytest import approx
from sklearn.svm import OneClassSVM

from skmkl import MultiKernelOneClassSVM
from skmkl.kernels import RBF

X = blobs(80)[0]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 80)


@pytest.mark.parametrize("nu", [0.05, 0.5])
@pytest.mark.parametrize("rank", [None, 80])
def test_one_kernel_reproduces_one_class_svm(nu, rank):
    ours = MultiKernelOneClassSVM([RBF(0.2)], nu=nu, tol=1e-9, approximation_rank=rank)
    theirs = OneClassSVM(gamma=0.2, nu=nu, tol=1e-9).fit(X, sample_weight=WEIGHTS)
    ours.fit(X, sample_weight=WEIGHTS)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=2e-4)
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X), atol=2e-4)


def norms_of(model, stack):
    rows, coef = model.support_, model.dual_coef_[0]
    return np.einsum("i,ijm,j->m", coef, stack[np.ix_(rows, rows)], coef) / model.kernel_scales_


@pytest.mark.parametrize("nu", [0.1, 1.0])
def test_one_class_gap_and_share_of_outliers(nu):
    stack = mixed_stack(X)
    model = MultiKernelOneClassSVM("precomputed", nu=nu, tol=1e-6).fit(stack)
    norms, scores = norms_of(model, stack), model.decision_function(stack)
    primal = (
        model.kernel_weights_ @ norms / 2 + np.maximum(-scores, 0).sum() - nu * 80 * model.offset_
    )
    assert primal == approx(-np.linalg.norm(norms) / 2, rel=1e-6)
    assert model.dual_coef_.sum() == approx(nu * 80) and (scores < 0).mean() <= nu


def test_default_one_class_sees_the_gap_between_clusters():
    rows = np.random.default_rng(0).normal(scale=0.3, size=(200, 2)) + np.tile(
        [[-3, 0], [3, 0]], (100, 1)
    )
    model = MultiKernelOneClassSVM(nu=0.1).fit(rows)
    assert list(model.predict([[-3, 0], [0, 0], [3, 0], [0, 5]])) == [1, -1, 1, -1]
