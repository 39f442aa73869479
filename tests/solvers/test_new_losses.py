"""A new loss is one class, listed once. These follow the two recipes at the top of losses.py."""

from functools import cached_property

import numpy as np
import pytest
from helpers import blobs
from scipy.optimize import minimize
from scipy.special import entr, huber

from skmkl import MultiKernelSVC, MultiKernelSVR
from skmkl._solvers import losses


class Huber(losses.RegressionLoss):
    """Its conjugate is quadratic on a box."""

    def row_losses(self, scores):
        return self.cost * huber(1.0, self.target - scores)

    @cached_property
    def quadratic(self):
        return 1 / self.cost

    @cached_property
    def box(self):
        return -self.cost, self.cost


class Exponential(losses.ClassificationLoss):
    """Its conjugate is an entropy that SMO does not know."""

    dense = True

    def row_losses(self, scores):
        return self.cost * np.exp(-self.target * scores)

    def row_duals(self, coef):
        return np.abs(coef) + self.cost * entr(np.abs(coef) / self.cost)

    def prox(self, scores, centre=0.0, ridge=0.0):
        return self.target * self.row_losses(scores), self.row_losses(scores)

    def curvature(self, coef):
        return 1 / np.maximum(np.abs(coef), 1e-14 * self.cost)

    @staticmethod
    def constants(reach, parameter):
        return np.exp(reach), np.exp(reach)


@pytest.fixture(autouse=True)
def list_the_losses(monkeypatch):
    monkeypatch.setitem(losses.REGRESSION_LOSSES, "huber", Huber)
    monkeypatch.setitem(losses.CLASSIFICATION_LOSSES, "exponential", Exponential)


@pytest.mark.parametrize("rank", [None, 10])
@pytest.mark.parametrize(
    ("estimator", "name", "loss"),
    [
        (MultiKernelSVR, "huber", lambda y, f: huber(1.0, y - f)),
        (MultiKernelSVC, "exponential", lambda y, f: np.exp(-np.sign(y) * f)),
    ],
)
def test_a_linear_fit_reaches_a_general_optimisers_minimum(estimator, name, loss, rank):
    X, labels = blobs()
    y = 4 * labels - 2
    model = estimator(["linear"], loss=name, C=2, scaling=None, tol=1e-8, approximation_rank=rank)
    best = minimize(lambda w: w[1:] @ w[1:] / 2 + 2 * loss(y, X @ w[1:] + w[0]).sum(), np.zeros(6))
    assert model.fit(X, y).objective_ == pytest.approx(best.fun, rel=1e-6)


def test_the_weights_and_C_are_learned():
    X, y = blobs(80, 4)
    classifier = MultiKernelSVC(loss="exponential", C="auto").fit(X, y)
    assert classifier.dual_gap_ <= classifier.tol and classifier.score(X, y) > 0.7
    regressor = MultiKernelSVR(loss="huber").fit(X, np.sin(X[:, 0]))
    assert regressor.dual_gap_ <= regressor.tol and regressor.score(X, np.sin(X[:, 0])) > 0.9
