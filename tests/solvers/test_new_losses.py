"""A new loss is one class, listed once. These follow the three recipes at the top of losses.py."""

from functools import cached_property

import numpy as np
import pytest
from helpers import blobs
from scipy.optimize import minimize
from scipy.special import entr, huber

from skmkl import MultiKernelSVC, MultiKernelSVR
from skmkl._solvers import losses


def pinball(y, f):
    return np.maximum(0.8 * (y - f), -0.2 * (y - f))


class Pinball(losses.PiecewiseLinear, losses.RegressionLoss):
    """It has a kink, with unequal slopes, and estimates the quantile at 0.8."""

    criterion = staticmethod(pinball)

    @cached_property
    def box(self):
        return -0.2 * self.cost, 0.8 * self.cost

    @staticmethod
    def C_units(targets):
        return targets.std(), targets.std()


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
    monkeypatch.setitem(losses.REGRESSION_LOSSES, "pinball", Pinball)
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


@pytest.mark.parametrize("rank", [None, 10])
def test_a_kinked_loss_reaches_the_minimum_of_its_quadratic_programme(rank):
    X, _ = blobs(30)
    y = X[:, 0] + np.sin(3 * X[:, 1])
    model = MultiKernelSVR(
        ["linear"], loss="pinball", C=2, scaling=None, tol=1e-7, approximation_rank=rank
    )

    def slacks(x):
        """x holds the intercept, five slopes, and an upper limit of each row's loss."""
        residuals = y - X @ x[1:6] - x[0]
        return np.r_[x[6:] - 0.8 * residuals, x[6:] + 0.2 * residuals]

    best = minimize(
        lambda x: x[1:6] @ x[1:6] / 2 + 2 * x[6:].sum(),
        np.zeros(36),
        constraints={"type": "ineq", "fun": slacks},
        tol=1e-10,
    )
    assert model.fit(X, y).objective_ == pytest.approx(best.fun, rel=1e-5)


def test_a_quantile_is_learned_with_its_C():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (2300, 1))
    y = 100 * (np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=len(X)))
    model = MultiKernelSVR(loss="pinball", C="auto").fit(X[:300], y[:300])
    predicted, true = model.predict(X[300:]), 100 * (np.sin(2 * X[300:, 0]) + 0.3 * 0.8416)
    assert model.dual_gap_ <= model.tol
    assert np.mean(y[300:] <= predicted) == pytest.approx(0.8, abs=0.06)
    assert pinball(y[300:], predicted).mean() < 1.1 * pinball(y[300:], true).mean()
