"""`approximation_rank`, against exact fits on the same features."""

import numpy as np
import pytest
from helpers import LOSSES, blobs, gaussians
from pytest import approx
from scipy import sparse
from sklearn.datasets import make_moons
from sklearn.preprocessing import PolynomialFeatures

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, Linear, Polynomial, Transformed

GAMMAS = [0.05, 0.3, 2.0]
KERNELS = [RBF(gamma) for gamma in GAMMAS]


def nystrom(X, landmarks):
    outer, inner = gaussians(X, landmarks, GAMMAS), gaussians(landmarks, landmarks, GAMMAS)
    return np.stack(
        [outer[..., m] @ np.linalg.solve(inner[..., m], outer[..., m].T) for m in range(3)], -1
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("p", "n_classes", "fit_intercept"), [(1, 2, True), (2, 3, True), (1, 2, False)]
)
def test_it_solves_the_nystrom_problem(loss, p, n_classes, fit_intercept):
    X, y = blobs(150, n_classes)
    options = {"loss": loss, "p": p, "scaling": None, "tol": 1e-6, "fit_intercept": fit_intercept}
    model = MultiKernelSVC(KERNELS, approximation_rank=15, **options).fit(X, y)
    stack = nystrom(X, X[model.support_])
    exact = MultiKernelSVC("precomputed", bound=None, **options).fit(stack, y)
    assert model.dual_coef_.shape == (len(model.problems_), 15)
    assert model.objective_ == approx(exact.objective_, rel=2e-6)
    np.testing.assert_allclose(
        model.decision_function(X), exact.decision_function(stack), atol=1e-2
    )


def test_at_full_rank_it_is_the_exact_fit():
    X, y = blobs(60)
    exact, full = (
        MultiKernelSVC(KERNELS, approximation_rank=r, tol=1e-7).fit(X, y) for r in (None, 500)
    )
    assert full.objective_ == approx(exact.objective_, rel=1e-6)
    gram = gaussians(X, X[full.support_], GAMMAS) @ (full.kernel_weights_ / full.kernel_scales_)
    np.testing.assert_allclose(
        gram @ full.dual_coef_[0] + full.intercept_, full.decision_function(X), atol=1e-6
    )
    assert full.bounds_.pac_bayes == approx(exact.bounds_.pac_bayes, abs=1e-3)
    assert full.bounds_.chaos >= exact.bounds_.chaos


def test_the_notes_truncated_expansion_is_exact_at_any_rank():
    """(x.z)^2 + x.z has the monomials as features, with sqrt(2) on the mixed ones."""
    X, y = blobs(100)
    X = X[:, :1] * [1.0]
    expansion = Transformed(PolynomialFeatures(2, include_bias=False), Linear())
    model = MultiKernelSVC([expansion], approximation_rank=1, tol=1e-8).fit(X, y)
    exact = MultiKernelSVC([Polynomial(2, gamma=1, coef0=0.5)], tol=1e-8).fit(X, y)
    np.testing.assert_allclose(model.decision_function(X), exact.decision_function(X), atol=1e-3)


def test_wide_sparse_linear_features_are_exact():
    X = sparse.random(80, 400, 0.05, format="csr", random_state=0)
    y = np.arange(80) % 2
    exact, model = (
        MultiKernelSVC(["linear"], approximation_rank=r, tol=1e-7).fit(X, y) for r in (None, 2)
    )
    np.testing.assert_allclose(model.decision_function(X), exact.decision_function(X), atol=1e-3)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_thinned_starts_and_sampled_hessians_reach_the_same_optimum(loss, set_limits):
    X, y = make_moons(900, noise=0.3, random_state=0)
    model = MultiKernelSVC(KERNELS, loss=loss, approximation_rank=10, tol=1e-5)
    plain = model.fit(X, y).objective_
    set_limits(many_rows=200, min_hessian_rows=100)
    assert model.fit(X, y).objective_ == approx(plain, rel=2e-5)
    error = 1 - model.score(*make_moons(5000, noise=0.3, random_state=1))
    assert error < model.generalization_bound_ < 1 and model.bounds_.span == approx(error, abs=0.03)


def test_landmarks_follow_the_seed_and_not_the_order():
    X, y = blobs(100)
    landmarks = [
        {
            tuple(row)
            for row in A[
                MultiKernelSVC(approximation_rank=10, random_state=seed).fit(A, b).support_
            ]
        }
        for A, b, seed in [(X, y, 0), (X[::-1], y[::-1], 0), (X, y, 1)]
    ]
    assert landmarks[0] == landmarks[1] != landmarks[2]


def test_what_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("skmkl._utils.resources.total_memory", lambda: 2e5)
    with pytest.raises(MemoryError, match="Lower approximation_rank"):
        MultiKernelSVC(approximation_rank=100).fit(*blobs(100))


@pytest.mark.parametrize("weighting", ["alignment", "easymkl"])
def test_fixed_weightings_see_the_approximated_kernels(weighting):
    X, y = blobs(80)
    options = {"kernel_weighting": weighting, "scaling": None, "bound": None}
    model = MultiKernelSVC(KERNELS, approximation_rank=15, **options).fit(X, y)
    exact = MultiKernelSVC("precomputed", **options).fit(nystrom(X, X[model.support_]), y)
    np.testing.assert_allclose(model.kernel_weights_, exact.kernel_weights_, atol=1e-3)


@pytest.mark.parametrize(("loss", "multi_class"), [("logistic", "ovr"), ("hinge", "ovo")])
def test_classes_that_share_their_passes_reach_the_optimum_of_the_features(loss, multi_class):
    X, y = blobs(120, 4)
    options = {"loss": loss, "multi_class": multi_class, "scaling": None, "tol": 1e-6}
    model = MultiKernelSVC(KERNELS, approximation_rank=15, bound=None, **options).fit(X, y)
    stack = nystrom(X, X[model.support_])
    exact = MultiKernelSVC("precomputed", bound=None, **options).fit(stack, y)
    assert model.objective_ == approx(exact.objective_, rel=3e-6)
