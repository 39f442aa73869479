"""Several classes, for every classifier."""

import numpy as np
import pytest
from every_estimator import CLASSIFIERS, X3, X, make, scores, y, y3
from helpers import blobs, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from skmkl import MultiKernelSVC

pytestmark = pytest.mark.filterwarnings("ignore:The best width")


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [(cls, {}) for cls in CLASSIFIERS]
    + [
        (MultiKernelSVC, {"kernels": ["rbf", "linear"], "solver": "qcqp"}),
        (MultiKernelSVC, {"kernels": ["rbf", "linear"], "solver": "sdp", "share_weights": False}),
    ],
)
def test_three_classes_with_string_labels(cls, options, multi_class):
    labels = np.array(["pear", "apple", "fig"])[y3]
    binary = make(cls, bound="tightest", multi_class=multi_class, **options).fit(X, y)
    model = clone(binary).fit(X3, labels)
    assert vars(model).keys() == vars(binary).keys()
    assert model.classes_.tolist() == ["apple", "fig", "pear"]
    assert_array_equal(model.predict(X3), model.classes_[model.decision_function(X3).argmax(1)])
    assert model.score(X3, labels) > 0.7
    assert model.dual_coef_.shape == (3, len(model.support_))
    assert model.problem_kernel_weights_.shape == (3, len(model.kernel_weights_))
    if multi_class == "ovo":
        assert model.problems_ == [("apple", "fig"), ("apple", "pear"), ("fig", "pear")]


@pytest.mark.parametrize(
    "options", [{"C": 0.2, "p": 2}, {"loss": "squared_hinge"}, {"fit_intercept": False}]
)
def test_parameters_reach_each_pair_of_classes(options):
    stack = mixed_stack(X3)
    model = MultiKernelSVC("precomputed", scaling=None, share_weights=False, tol=1e-6, bound=None)
    model.set_params(**options).fit(stack, y3)
    pairs = [np.flatnonzero(np.isin(y3, pair)) for pair in model.problems_]
    alone = [clone(model).fit(stack[np.ix_(rows, rows)], y3[rows]) for rows in pairs]
    assert_allclose(model.objective_, sum(fit.objective_ for fit in alone), rtol=1e-5)
    assert_allclose(model.intercept_, [fit.intercept_[0] for fit in alone], atol=1e-2)


def test_each_class_finds_its_own_view():
    marked = 3.0 * np.eye(3)[y3] + 0.3 * np.random.default_rng(0).normal(size=(45, 3))
    kernels = [(f"view{k}", "linear", [k]) for k in range(3)]
    model = MultiKernelSVC(kernels, multi_class="ovr", share_weights=False, tol=1e-6, bound=None)
    weights = model.fit(marked, y3).problem_kernel_weights_
    assert weights.argmax(axis=1).tolist() == [0, 1, 2]
    for k in range(3):
        assert_allclose(weights[k], clone(model).fit(marked, y3 == k).kernel_weights_, atol=1e-3)


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_a_class_of_weight_zero(cls, multi_class):
    rows, labels = blobs(48, n_classes=4)
    for absent in range(4):
        model, kept = make(cls, multi_class=multi_class), labels != absent
        expected = clone(model).fit(rows[kept], labels[kept])
        options = {"sample_weight": 1.0 * kept} if absent % 2 else {}
        model.set_params(class_weight=None if options else {absent: 0}).fit(rows, labels, **options)
        decisions = model.decision_function(rows)
        assert_array_equal(model.predict(rows), expected.predict(rows))
        assert_allclose(np.delete(decisions, absent, 1), scores(expected, rows), atol=1e-6)
        assert (decisions.argmin(axis=1) == absent).all()


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_labels_that_are_no_classes(cls):
    with pytest.raises(ValueError, match="Unknown label type"):
        make(cls).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="1 class"):
        make(cls).fit(X, np.zeros(40))
    with pytest.raises(ValueError, match="2 classes with positive weight"):
        make(cls).fit(X, y, sample_weight=y)
