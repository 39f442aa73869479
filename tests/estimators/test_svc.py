"""What MultiKernelSVC chooses for itself: C, and the scale of the kernels under class weights."""

import numpy as np
import pytest
from helpers import blobs, cancer, gaussians, recomputed_gap
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import make_classification, make_moons
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, PerFeature


def rare(n, seed=0):
    return make_classification(n, 10, weights=[0.95], flip_y=0.02, random_state=seed)


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "logistic"}, {"multi_class": "ovr", "p": 2}, {"approximation_rank": 20}],
)
def test_automatic_C_gives_the_fit_and_the_bound_at_that_C(options):
    X, y = blobs(90, 3)
    chosen = MultiKernelSVC(C="auto", tol=1e-7, **options).fit(X, y)
    given = clone(chosen).set_params(C=chosen.C_).fit(X, y)
    assert chosen.C == "auto" and given.C_ == chosen.C_ and chosen.dual_gap_ <= 1e-7
    assert chosen.objective_ == approx(given.objective_)
    assert chosen.bounds_.chaos == approx(given.bounds_.chaos, rel=1e-2)


def test_automatic_C_falls_with_the_noise_and_lowers_the_log_loss():
    model = MultiKernelSVC(C="auto", loss="logistic", bound=None)
    clean, noisy = (clone(model).fit(*make_moons(200, noise=s, random_state=0)) for s in (0.1, 1))
    assert clean.C_ > noisy.C_
    X, y = make_moons(1000, noise=0.1, random_state=1)
    fixed = model.set_params(C=1).fit(*make_moons(200, noise=0.1, random_state=0))
    assert log_loss(y, clean.predict_proba(X)) < log_loss(y, fixed.predict_proba(X)) / 2


def test_automatic_C_follows_the_size_of_an_unscaled_kernel():
    X, y = cancer(100)
    model = MultiKernelSVC("linear", C="auto", scaling=None, bound=None)
    assert approx(clone(model).fit(100 * X, y).C_ * 1e4) == model.fit(X, y).C_


def test_automatic_C_is_idle_in_a_ball():
    first, second = (MultiKernelSVC(C=C, max_norm=2.0).fit(*blobs()) for C in ("auto", 5.0))
    assert first.objective_ == approx(second.objective_) and approx(second.C_) == first.C_


@pytest.mark.parametrize("precomputed", [False, True])
def test_a_C_from_some_rows_is_certified_on_all(set_limits, precomputed):
    set_limits(search_rows=40)
    X, y = blobs(150)
    y[:2] = 2  # a class that an even spread would miss
    stack = gaussians(X, X, [0.05, 0.5])
    model = MultiKernelSVC("precomputed" if precomputed else [RBF(0.05), RBF(0.5)], C="auto")
    model.fit(stack if precomputed else X, y)
    assert recomputed_gap(model, stack, y) <= model.tol and model.bounds_.n_samples == 150


def test_balanced_weights_find_the_rare_class():
    ours, theirs = [], []
    for seed in range(3):
        X, y = rare(2400, seed)
        for scores, model in (ours, MultiKernelSVC(bound=None)), (theirs, SVC()):
            model.set_params(class_weight="balanced").fit(X[:400], y[:400])
            scores.append(balanced_accuracy_score(y[400:], model.predict(X[400:])))
    assert np.mean(ours) >= np.mean(theirs)


def test_class_weights_are_sample_weights_and_factors_of_C():
    X, y = rare(150)
    model, weights = MultiKernelSVC(bound=None, tol=1e-8), compute_sample_weight("balanced", y)
    expected = clone(model).set_params(class_weight="balanced").fit(X, y)
    for C in (1, 10):
        found = model.set_params(C=C).fit(X, y, weights / C).decision_function(X)
        np.testing.assert_allclose(found, expected.decision_function(X), atol=1e-3)
    named = model.set_params(scaling="tail").fit(X, y, weights)
    np.testing.assert_allclose(expected.kernel_scales_, weights.max() * named.kernel_scales_)


def test_weights_that_favour_no_class_leave_the_scales_alone():
    X, y = np.random.default_rng(0).normal(size=(120, 3)), np.arange(120) % 4 == 0
    weights = np.ones(120)
    weights[np.flatnonzero(y)[:16]] = weights[np.flatnonzero(~y)[:44]] = 2  # medians of 2 and 1
    auto, named = (
        MultiKernelSVC(scaling=s, bound=None).fit(X, y, weights) for s in ("auto", "tail")
    )
    np.testing.assert_allclose(auto.kernel_scales_, named.kernel_scales_)


def test_automatic_C_does_not_trust_the_span_of_many_sparse_weights():
    """The span would see a perfect fit of this noise, at a large C."""
    X, y = np.random.default_rng(0).normal(size=(80, 200)), np.arange(80) % 2
    model = MultiKernelSVC(PerFeature("linear"), C="auto", loss="logistic", bound=None).fit(X, y)
    new = np.random.default_rng(1).normal(size=(400, 200))
    assert log_loss(np.arange(400) % 2, model.predict_proba(new)) < 0.8
