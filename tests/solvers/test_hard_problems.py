"""Problems at the edges: far targets, near kinks, huge units, and indefinite kernels."""

import warnings

import numpy as np
import pytest
from helpers import blobs, gaussians
from pytest import approx
from scipy.optimize import minimize_scalar
from sklearn.datasets import make_classification
from sklearn.svm import SVR

from skmkl import MultiKernelSVC, MultiKernelSVR
from skmkl._solvers.dual import Standstill
from skmkl._solvers.losses import Poisson, PowerHinge
from skmkl._solvers.primal import PrimalSolver
from skmkl.kernels import RBF

X = blobs(150)[0]
Y = np.sin(X[:, 0]) + X[:, 1] / 2


@pytest.mark.parametrize("wild", [999_999_999, -1e18])
def test_a_wild_target_pulls_as_any_other_beyond_the_tube(wild):
    targets = np.r_[wild, Y[1:]]
    ours = MultiKernelSVR([RBF(0.2)], scaling=None, C=2, tol=1e-6).fit(X, targets)
    theirs = SVR(gamma=0.2, C=2, tol=1e-7).fit(X, np.clip(targets, -100, 100))
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-3)
    assert ours.objective_ == approx(2 * abs(wild), rel=1e-6) and ours.dual_gap_ <= 1e-6


@pytest.mark.parametrize("rank", [None, 30])
def test_a_wild_target_leaves_the_default_fit_alone(rank):
    model = MultiKernelSVR(approximation_rank=rank).fit(X, np.r_[999_999_999, Y[1:]])
    assert model.score(X[1:], Y[1:]) > 0.9


def test_a_far_target_that_a_large_C_reaches_is_not_cut_off():
    targets = np.r_[300.0, Y[1:]]
    ours = MultiKernelSVR([RBF(1.0)], scaling=None, C=1e5, tol=1e-6).fit(X, targets)
    assert ours.predict(X[:1])[0] == approx(299.9, abs=0.01)


@pytest.mark.parametrize("unit", [1e5, 1e12])
def test_large_units_leak_no_warning(unit):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert MultiKernelSVR().fit(X, unit * (Y + 5)).score(X, unit * (Y + 5)) > 0.95


def test_easymkl_on_an_indefinite_gram_warns_of_that_alone():
    stack = np.dstack([np.tanh(X @ X.T + 1), gaussians(X, X, [0.2])])
    with pytest.warns(UserWarning, match="not positive semi-definite") as caught:
        model = MultiKernelSVC("precomputed", kernel_weighting="easymkl").fit(stack, Y > 0)
    assert len(caught) == 1 and np.isfinite(model.kernel_weights_).all()


@pytest.mark.parametrize("power", [1.01, 1.3])
def test_the_power_hinges_proximal_step(power):
    signs, scores = np.array([1.0, -1, 1, -1]), np.array([0.9, 3, 2, -1.1])
    problem, centre = PowerHinge(np.arange(4), signs, np.full(4, 2.0), parameter=power), signs / 2
    for k, ours in enumerate(problem.prox(scores, centre, 0.7)[0]):

        def loss(size, k=k):
            g = size - (1 - 1 / power) * size * (size / (2 * power)) ** (1 / (power - 1))
            return size * signs[k] * scores[k] + 0.35 * (size - 0.5) ** 2 - g

        best = minimize_scalar(loss, bounds=(0, 4), options={"xatol": 1e-9}).x
        assert ours == approx(signs[k] * best, abs=1e-6)


def test_a_nearly_kinked_loss_on_features_takes_no_more_steps_than_the_hinge(monkeypatch):
    steps, search = [], PrimalSolver._line_search
    monkeypatch.setattr(PrimalSolver, "_line_search", lambda *a: steps.append(1) or search(*a))
    model = MultiKernelSVC(C=100, approximation_rank=15, loss_power=1.05, bound=None)
    model.fit(*blobs(300))
    of_hinge = len(steps)
    assert model.set_params(loss="power_hinge").fit(*blobs(300)).dual_gap_ <= model.tol
    assert len(steps) - of_hinge <= 2 * of_hinge


def test_a_power_of_one_and_a_half_does_not_crawl_at_a_hard_margin(monkeypatch):
    steps, search = [], PrimalSolver._line_search
    monkeypatch.setattr(PrimalSolver, "_line_search", lambda *a: steps.append(1) or search(*a))
    rows = make_classification(150, 30, random_state=0)
    model = MultiKernelSVC(C=3000, approximation_rank=60, bound=None).fit(*rows)
    of_hinge = len(steps)
    assert model.set_params(loss="power_hinge").fit(*rows).dual_gap_ <= model.tol
    assert len(steps) - of_hinge <= 2 * of_hinge


def test_records_in_the_last_digits_are_a_standstill():
    def is_reached(gain, fall):
        standstill = Standstill()
        return any(standstill.reached(1 + gain * k, 1 - fall * k) for k in range(20))

    assert is_reached(1e-15, 1e-12)
    assert not is_reached(1e-12, 0) and not is_reached(0, 1e-3)


def test_large_poisson_targets_are_not_solved_in_single_precision():
    """The loss's curvature is the cost times the mean, which here is up to 1e7 times the cost."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(260, 3)).round()
    y = 1e4 * np.exp(2 * (np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=260)))
    problem = Poisson(np.arange(260), y, np.full(260, 30.0))
    assert problem.largest_rate() == pytest.approx(problem.prox(np.log(y))[1].max())
    for C in (1, 30, 1000):
        model = MultiKernelSVR(["linear"], loss="poisson", C=C, max_iter=1).fit(X, y)
        assert model.dual_gap_ <= model.tol
