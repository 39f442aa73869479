"""What must not change a fit, on data and settings that hypothesis draws."""

import numpy as np
import pytest
from every_estimator import CLASSIFIERS, WITH_KERNELS, WITH_TOL, taken_by
from helpers import ESTIMATORS, blobs, gaussians, mixed_stack, recomputed_gap, scores_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

from skmkl import AutoKernelRegressor, GaussianWidthSVC, MultiKernelOneClassSVM, MultiKernelSVCCV

pytestmark = [pytest.mark.filterwarnings("ignore:The best width"), pytest.mark.no_cover]

CHOICES = {
    "p": [1.0, 1.5, 2.0, np.inf],
    "nu": [0.15, 0.45],
    "multi_class": ["ovo", "ovr"],
    "share_weights": [True, False],
    "fit_intercept": [True, False],
}
quickly = settings(
    max_examples=5, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)


def draw_case(data, cls, **fixed):
    """An estimator, rows, labels, and a generator for whatever else is to be random."""
    known, seed = cls().get_params(), data.draw(st.integers(0, 10_000), label="seed")
    options = {name: st.sampled_from(values) for name, values in CHOICES.items() if name in known}
    C = st.sampled_from([0.1, 1.0, 10.0])
    if cls is MultiKernelSVCCV:  # folds depend on the rows' order, and the span does not
        options |= {"Cs": st.tuples(C), "ps": st.just([1.0, 2.0]), "cv": st.just("span")}
    elif "C" in known:
        options["C"] = C
    if is_classifier(cls()):
        options["loss"] = st.sampled_from(["hinge", "squared_hinge", "logistic"])
    elif cls is AutoKernelRegressor:
        options["loss"] = st.sampled_from(["squared_error", "poisson"])
    elif "loss" in known:
        options["loss"] = st.sampled_from(["epsilon_insensitive", "squared_error"])
    drawn = data.draw(st.fixed_dictionaries(options), label="options")
    model = cls(**taken_by(cls, {"bound": None} | drawn | fixed))
    X, y = blobs(data.draw(st.integers(30, 45)), data.draw(st.integers(2, 3)), seed)
    return model, X, y, np.random.default_rng(seed)


def assert_same_function(model, rows, other, other_rows, tolerance):
    expected = scores_of(model)(rows)
    assert_allclose(other.objective_, model.objective_, rtol=2 * getattr(model, "tol", 1e-9))
    assert_allclose(scores_of(other)(other_rows), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("cls", ESTIMATORS)
@quickly
@given(st.data())
def test_row_order(cls, data):
    model, X, y, rng = draw_case(data, cls)
    order = rng.permutation(len(y))
    assert_same_function(model.fit(X, y), X, clone(model).fit(X[order], y[order]), X, 1e-9)


@pytest.mark.parametrize("cls", WITH_KERNELS)
@quickly
@given(st.data())
def test_kernel_order_and_scale(cls, data):
    model, X, y, rng = draw_case(data, cls, kernels="precomputed", tol=1e-7)
    stack, order = mixed_stack(X), data.draw(st.permutations(range(4)))
    changed = stack[:, :, order] * 10 ** rng.uniform(-6, 6, size=4)
    other = clone(model).fit(changed, y)
    assert_same_function(model.fit(stack, y), stack, other, changed, 5e-3)
    assert_allclose(other.kernel_weights_, model.kernel_weights_[order], atol=1e-2)


@pytest.mark.parametrize("cls", CLASSIFIERS)
@quickly
@given(st.data())
def test_label_names(cls, data):
    model, X, y, rng = draw_case(data, cls, tol=1e-6)
    names = np.array(data.draw(st.permutations(["ant", "bee", "cat"])))
    other, new = clone(model).fit(X, names[y]), X + rng.normal(size=X.shape) / 3
    assert_allclose(other.objective_, model.fit(X, y).objective_, rtol=2e-6)
    assert_array_equal(other.predict(new), names[model.predict(new)])


@pytest.mark.parametrize("cls", ESTIMATORS)
@quickly
@given(st.data())
def test_weights_are_repeated_rows(cls, data):
    model, X, y, rng = draw_case(data, cls)
    repeats = rng.integers(0, 4, size=len(y))
    repeated = clone(model).fit(np.repeat(X, repeats, axis=0), np.repeat(y, repeats))
    assert_same_function(model.fit(X, y, sample_weight=repeats), X, repeated, X, 1e-7)


def gap_without_classes(model, stack, y, weights):
    """The relative duality gap of a regression or a one-class fit, from its public attributes."""
    coef = np.zeros(len(y))
    coef[model.support_] = model.dual_coef_[0]
    products = np.einsum("ijm,j->im", stack / model.kernel_scales_, coef)
    norms, theta = np.maximum(coef @ products, 0), model.kernel_weights_
    f = products @ theta + model.intercept_[0]
    if isinstance(model, MultiKernelOneClassSVM):
        assert_allclose(coef.sum(), model.nu * weights.sum())
        assert coef.min() >= 0 and (coef <= weights * (1 + 1e-12)).all()
        loss, gain = weights @ np.maximum(-f, 0) + model.intercept_[0] * coef.sum(), 0
    elif model.loss == "squared_error":
        loss, gain = model.C * weights @ (y - f) ** 2, coef @ (y - coef / (4 * model.C * weights))
    else:
        assert (np.abs(coef) <= model.C * weights * (1 + 1e-12)).all()
        loss = model.C * weights @ np.maximum(np.abs(y - f) - model.epsilon_, 0)
        gain = coef @ y - model.epsilon_ * np.abs(coef).sum()
    q = np.inf if model.p == 1 else 1 if model.p == np.inf else model.p / (model.p - 1)
    primal = theta @ norms / 2 + loss
    return (primal - gain + np.linalg.norm(norms, q) / 2) / abs(primal)


@pytest.mark.parametrize("cls", WITH_TOL)
@settings(quickly, max_examples=10)
@given(st.data())
def test_the_gap_is_within_tol(cls, data):
    fixed = {"kernels": "precomputed"} if cls in WITH_KERNELS else {}
    fixed |= {"ps": [1.0]} if cls is MultiKernelSVCCV else {}
    tol = data.draw(st.sampled_from([1e-2, 1e-4, 1e-6]))
    model, X, y, rng = draw_case(data, cls, tol=tol, **fixed)
    stack, weights = mixed_stack(X), rng.uniform(0.5, 2, size=len(y))
    model.fit(stack if fixed else X, y, sample_weight=weights)
    stack = gaussians(X, X, [model.gamma_]) if cls is GaussianWidthSVC else stack
    gap = (recomputed_gap if cls in CLASSIFIERS else gap_without_classes)(model, stack, y, weights)
    assert -1e-9 <= gap <= tol
    assert model.dual_gap_ <= tol
