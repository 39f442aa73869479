"""Every loss, with and without an intercept, against models that solve the same problem."""

import numpy as np
import pytest
from helpers import LOSSES, blobs, mixed_stack, recomputed_gap
from pytest import approx
from scipy.optimize import minimize
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.svm import LinearSVC

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl.kernels import RBF, Linear


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("C", "p", "n_classes"), [(1, 1, 2), (100, 1, 2), (0.05, 2, 3)])
def test_gap(loss, fit_intercept, C, p, n_classes):
    X, y = blobs(80, n_classes)
    stack, weights = mixed_stack(X), np.random.default_rng(0).integers(0, 4, 80)
    model = MultiKernelSVC(
        "precomputed", loss=loss, fit_intercept=fit_intercept, C=C, p=p, tol=1e-6
    )
    assert recomputed_gap(model.fit(stack, y, weights), stack, y, weights) <= 1e-6
    assert fit_intercept or not model.intercept_.any()


def test_squared_error_is_kernel_ridge():
    X, y = blobs()
    ours = MultiKernelSVC([RBF(0.3)], loss="squared_error", C=2, scaling=None, fit_intercept=False)
    theirs = KernelRidge(alpha=1 / 4, kernel="rbf", gamma=0.3).fit(X, 2 * y - 1)
    np.testing.assert_allclose(ours.fit(X, y).decision_function(X), theirs.predict(X), atol=1e-8)


@pytest.mark.parametrize("rank", [None, 10])
@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        ("squared_hinge", LinearSVC(C=2, fit_intercept=False, tol=1e-12, dual=False)),
        ("logistic", LogisticRegression(C=2, tol=1e-12)),
        ("logistic", LogisticRegression(C=2, tol=1e-12, fit_intercept=False)),
        ("squared_error", RidgeClassifier(alpha=1 / 4)),
    ],
)
def test_linear_models(loss, theirs, rank):
    X, y = blobs()
    options = {"fit_intercept": theirs.fit_intercept, "approximation_rank": rank, "tol": 1e-11}
    ours = MultiKernelSVC([Linear()], loss=loss, C=2, scaling=None, **options).fit(X, y)
    np.testing.assert_allclose(
        ours.decision_function(X), theirs.fit(X, y).decision_function(X), atol=1e-4
    )
    if loss == "logistic":
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("power", [1, 1.02, 1.2, 2, 3, 6])
def test_power_hinge_against_a_general_optimiser(power):
    X, y = blobs()
    signs = 2 * y - 1

    def primal(w):
        return w[1:] @ w[1:] / 2 + (np.maximum(1 - signs * (X @ w[1:] + w[0]), 0) ** power).sum()

    model = MultiKernelSVC([Linear()], loss="power_hinge", loss_power=power, scaling=None, tol=1e-6)
    model.fit(X, y)
    ours = np.r_[model.intercept_, model.dual_coef_[0] @ X[model.support_]]
    assert primal(ours) == approx(model.objective_)
    assert minimize(primal, ours, method="Powell").fun >= model.objective_ * (1 - 1e-6)


@pytest.mark.parametrize("estimator", [MultiKernelSVC(), GaussianWidthSVC(C=1.0)])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_argmax_of_probabilities_is_the_prediction(estimator, n_classes, multi_class):
    X, y = blobs(90, n_classes)
    model = estimator.set_params(loss="logistic", multi_class=multi_class).fit(X, y)
    probabilities = model.predict_proba(3 * X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), model.predict(3 * X))


def test_probabilities_exist_only_where_they_mean_something():
    assert not hasattr(MultiKernelSVC(), "predict_proba")
    assert hasattr(MultiKernelSVC(loss="logistic").fit(*blobs(45, 3)), "predict_proba")
