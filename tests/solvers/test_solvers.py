"""The three solvers, against each other, against SVC, and against their own certificate."""

import numpy as np
import pytest
from helpers import blobs, cancer, gaussians, mixed_stack, recomputed_gap
from pytest import approx
from scipy.optimize import minimize
from sklearn.svm import SVC

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, GaussianBank, Linear, PerFeature


def fit(stack, y, sample_weight=None, **options):
    return MultiKernelSVC("precomputed", **{"bound": None, **options}).fit(stack, y, sample_weight)


@pytest.mark.parametrize("p", [1, 1.01, 4 / 3, 2, 50, np.inf])
@pytest.mark.parametrize("C", [0.01, 1, 100])
@pytest.mark.parametrize("tol", [1e-3, 1e-6])
def test_gap_from_public_attributes(p, C, tol):
    X, y = blobs(90)
    stack = mixed_stack(X)
    model = fit(stack, y, p=p, C=C, tol=tol)
    assert model.dual_gap_ <= tol
    assert recomputed_gap(model, stack, y) == approx(model.dual_gap_, abs=1e-9)
    assert np.linalg.norm(model.kernel_weights_, p) == approx(1)


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize("scaling", [None, "variance"])
def test_rank_one_kernels_at_large_C(p, scaling):
    X, y = cancer(150)
    model = MultiKernelSVC(
        [PerFeature(Linear())], C=100, p=p, scaling=scaling, tol=1e-6, bound=None
    )
    assert recomputed_gap(model.fit(X, y), X[:, None] * X[None], y) <= 1e-6


@pytest.mark.parametrize("cache_size", [1000, 0.5])
@pytest.mark.parametrize("l1_ratio", [None, 0.9])
def test_screening_certifies_all_the_kernels(cache_size, l1_ratio):
    X, y = blobs(70)
    gammas = np.geomspace(1e-3, 30, 150)
    options = {"scaling": "variance", "tol": 1e-6, "bound": None, "cache_size": cache_size}
    model = MultiKernelSVC([GaussianBank(gammas)], l1_ratio=l1_ratio, **options).fit(X, y)
    assert model.dual_gap_ <= 1e-6
    if l1_ratio is None:
        assert recomputed_gap(model, gaussians(X, X, gammas), y) <= 1e-6


@pytest.mark.parametrize("C", [0.1, 10])
def test_one_kernel_reproduces_svc(C):
    X, y = cancer(200)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    options = {"C": C, "class_weight": {0: 2.0}, "tol": 1e-8}
    ours = MultiKernelSVC([RBF(0.05)], scaling=None, **options).fit(X, y, weights)
    theirs = SVC(gamma=0.05, **options).fit(X, y, weights)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    assert list(ours.support_) == sorted(theirs.support_)


def test_one_vs_one_reproduces_svc():
    X, y = blobs(120, 4)
    ours = MultiKernelSVC([RBF(0.2)], scaling=None, tol=1e-8).fit(X, y)
    theirs = SVC(gamma=0.2, tol=1e-8).fit(X, y)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    np.testing.assert_allclose(ours.intercept_, -theirs.intercept_, atol=1e-4)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("C", [1, 100])
def test_solvers_agree(loss, fit_intercept, C):
    X, y = blobs(40)
    stack, weights = mixed_stack(X), np.random.default_rng(0).integers(0, 4, 40)
    options = {"loss": loss, "fit_intercept": fit_intercept, "C": C, "tol": 1e-6}
    models = [fit(stack, y, weights, solver=s, **options) for s in ("newton", "qcqp", "sdp")]
    for model in models:
        assert recomputed_gap(model, stack, y, weights) <= 1e-6
        assert model.objective_ == approx(models[0].objective_, rel=2e-6)
        np.testing.assert_allclose(model.kernel_weights_, models[0].kernel_weights_, atol=5e-3)


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
@pytest.mark.parametrize(("solver", "share"), [("qcqp", True), ("qcqp", False), ("sdp", False)])
def test_solvers_agree_on_three_classes(multi_class, solver, share):
    X, y = blobs(45, 3)
    stack, options = (
        mixed_stack(X),
        {"multi_class": multi_class, "share_weights": share, "tol": 1e-5},
    )
    newton, other = fit(stack, y, **options), fit(stack, y, solver=solver, **options)
    assert max(recomputed_gap(model, stack, y) for model in (newton, other)) <= 1e-5
    assert other.objective_ == approx(newton.objective_, rel=2e-5)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("scaling", ["trace", "auto"])
def test_signed_weights(loss, scaling):
    X, y = blobs(40)
    stack = gaussians(X, X, [0.03, 0.1, 0.3, 1, 3])
    signed = fit(stack, y, positive=False, loss=loss, scaling=scaling, tol=1e-5)
    plain = fit(stack, y, loss=loss, scaling=scaling, tol=1e-6)
    assert (signed.solver_, signed.kernel_weights_.sum()) == ("sdp", approx(1))
    assert signed.kernel_weights_.min() < -1e-3 and signed.dual_gap_ <= 1e-5
    assert np.linalg.eigvalsh(signed.kernel_(stack))[0] > -1e-8
    assert signed.objective_ < plain.objective_


def test_signed_optimum_against_a_scan():
    X, y = blobs(30)
    stack, values = gaussians(X, X, [0.1, 2.0]), []
    signed = fit(stack, y, positive=False, scaling="trace", tol=1e-6)
    for weight in np.linspace(-1, 1.2, 221):
        gram = stack @ [weight, 1 - weight]
        if np.linalg.eigvalsh(gram)[0] >= 0:
            svm = SVC(kernel="precomputed", tol=1e-9).fit(gram, y)
            coef, rows = svm.dual_coef_[0], svm.support_
            values.append(np.abs(coef).sum() - coef @ gram[np.ix_(rows, rows)] @ coef / 2)
    assert min(values) * (1 - 2e-3) <= signed.objective_ <= min(values) * (1 + 2e-6)


def test_signed_weights_on_repeated_and_singular_kernels():
    X, y = blobs(30)
    stack = mixed_stack(X)[:, :, [2, 2, 3]]
    assert fit(stack, y, positive=False).objective_ <= fit(stack, y).objective_ * 1.001


@pytest.mark.parametrize("ratio", [0, 0.3, 0.9, 1])
def test_elastic_net_against_a_general_optimiser(ratio):
    X, y = blobs()
    stack = mixed_stack(X)
    model = fit(stack, y, l1_ratio=ratio, tol=1e-7)
    theta, rows, coef = model.kernel_weights_, model.support_, model.dual_coef_[0]
    assert ratio * theta.sum() + (1 - ratio) * theta @ theta == approx(1)
    norms = np.einsum("i,ijm,j->m", coef, stack[np.ix_(rows, rows)], coef) / model.kernel_scales_
    rim = {"type": "eq", "fun": lambda t: ratio * t.sum() + (1 - ratio) * t @ t - 1}
    best = minimize(
        lambda t: -t @ norms, np.full(4, 0.3), bounds=[(0, 1)] * 4, constraints=rim, tol=1e-12
    )
    assert np.abs(coef).sum() + best.fun / 2 == approx(model.objective_, rel=1e-6)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_small_cache_and_threads_change_nothing(loss, set_limits):
    set_limits(worth_threads=0)
    X, y = blobs(300)
    options = {"tol": 1e-6, "loss": loss, "scaling": "variance", "kernels": ["auto", "linear"]}
    stored = MultiKernelSVC(**options).fit(X, y)
    lean = MultiKernelSVC(cache_size=0.1, n_jobs=2, **options).fit(X, y)
    assert lean.objective_ == approx(stored.objective_, rel=2e-6)
    np.testing.assert_allclose(lean.decision_function(X), stored.decision_function(X), atol=5e-3)
    assert lean.chaos_complexity_ == approx(stored.chaos_complexity_)
    assert lean.bounds_.span == approx(stored.bounds_.span, abs=0.04)


def test_krylov_hessian_converges_as_fast_as_the_factored_one(set_limits):
    X, y = blobs(150)
    factored = MultiKernelSVC(tol=1e-6, bound=None).fit(X, y)
    set_limits(max_factored_rows=5)
    assert MultiKernelSVC(tol=1e-6, bound=None).fit(X, y).n_iter_ <= factored.n_iter_ + 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "qcqp", "p": 2}, "p=2"),
        ({"solver": "sdp", "loss": "logistic"}, "logistic"),
        ({"solver": "newton", "positive": False}, "positive=False"),
        ({"positive": False, "scaling": None}, "scaling"),
        ({"solver": "sdp"}, "share_weights"),
    ],
)
def test_conflicts_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        MultiKernelSVC(**options).fit(*blobs(30, 3))


@pytest.mark.parametrize("count", [6, 120])
def test_a_thinned_start_reaches_the_same_optimum(count, set_limits):
    X, y = blobs(200)
    model = MultiKernelSVC([GaussianBank(np.geomspace(0.01, 3, count))], tol=1e-6, bound=None)
    plain = model.fit(X, y).objective_
    set_limits(many_rows=50)
    assert model.fit(X, y).objective_ == approx(plain, rel=2e-6)


@pytest.mark.parametrize("C", [1, 1000])
def test_separable_rank_one_kernels_do_not_make_the_weights_cycle(C):
    y = np.arange(45) % 3
    X = 3 * np.eye(3)[y] + 0.3 * np.random.default_rng(0).normal(size=(45, 3))
    model = MultiKernelSVC([PerFeature(Linear())], C=C, tol=1e-6).fit(X, y == 0)
    assert recomputed_gap(model, X[:, None] * X[None], y == 0) <= 1e-6


def test_the_tail_of_many_rows_comes_from_a_sample(set_limits):
    X, y = blobs(900)
    whole = MultiKernelSVC(bound=None).fit(X, y).kernel_scales_
    set_limits(tail_rows=220)
    np.testing.assert_allclose(
        MultiKernelSVC(bound=None).fit(X, y).kernel_scales_, whole, rtol=0.35
    )
