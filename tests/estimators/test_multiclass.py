"""Several classes, for every classifier."""

import pickle

import numpy as np
import pytest
from every_estimator import CLASSIFIERS, X3, X, make, scores, y, y3
from helpers import blobs, gaussians, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.svm import SVC

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, Transformed

pytestmark = [pytest.mark.filterwarnings("ignore:The best width"), pytest.mark.no_cover]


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
    if getattr(model, "multi_class", "ovr") == "ovo":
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


def clusters(n_classes, size, distance):
    labels = np.arange(n_classes * size) % n_classes
    noise = np.random.default_rng(0).normal(size=(len(labels), n_classes))
    return noise + distance * np.eye(n_classes)[labels], labels


@pytest.mark.parametrize("share_weights", [True, False])
@pytest.mark.parametrize("precomputed", [False, True])
def test_many_classes_are_scored_by_the_formula(share_weights, precomputed):
    rows, labels = clusters(22, 3, 4)
    stack, kernels = gaussians(rows, rows, [0.003, 0.03]), [RBF(0.003), RBF(0.03)]
    model = MultiKernelSVC("precomputed" if precomputed else kernels, p=2, bound=None, tol=0.1)
    given = stack if precomputed else rows
    before = pickle.dumps(model.set_params(share_weights=share_weights).fit(given, labels))
    weights = model.problem_kernel_weights_ / model.kernel_scales_
    pairs = np.einsum("isk,pk,ps->ip", stack[:, model.support_], weights, model.dual_coef_)
    expected = model._model.link.decision_function(pairs + model.intercept_)
    assert_allclose(model.decision_function(given), expected, atol=1e-9)
    assert_allclose(model.decision_function(given[:1]), expected[:1], atol=1e-9)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_a_hopeless_sum_of_bounds_is_cut_short(set_limits, multi_class):
    model = MultiKernelSVC([RBF(0.05)], multi_class=multi_class)
    short = model.fit(*clusters(11, 6, 3)).bounds_
    set_limits(few_classes=11)
    whole = model.fit(*clusters(11, 6, 3)).bounds_
    assert "problems counted as 1" in short.terms["pac_bayes"] and np.isnan(short.corollary_4)
    assert "problems counted as 1" not in whole.terms["pac_bayes"] and whole.corollary_4 > 1
    assert short.generalization_bound == whole.generalization_bound == 1
    assert short.span == whole.span and "add up to more than 1" in short.reason
    assert pickle.loads(pickle.dumps(short)).at(0.5).unclipped > 1


def test_a_sum_of_bounds_that_stays_below_1_is_completed(set_limits):
    model = MultiKernelSVC([RBF(0.002)], C=0.1, scaling="variance")
    whole = model.fit(*clusters(4, 150, 40)).generalization_bound_
    set_limits(few_classes=2)
    assert model.fit(*clusters(4, 150, 40)).generalization_bound_ == whole < 1


def test_the_span_of_many_pairs_is_the_true_leave_one_out_error():
    """For the squared error on one kernel the span is exact."""
    rows, labels = clusters(4, 6, 1.5)
    model = MultiKernelSVC([RBF(0.2)], loss="squared_error", scaling=None, tol=1e-9)
    guesses = cross_val_predict(clone(model).set_params(bound=None), rows, labels, cv=LeaveOneOut())
    assert int(24 * model.fit(rows, labels).bounds_.span) == np.sum(guesses != labels) > 0


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_an_ID_for_each_row_is_refused(cls, kind):
    with pytest.raises(ValueError, match="5,000 classes in 5,000 rows.*ID"):
        make(cls).fit(np.arange(5000.0)[:, None], np.arange(5000).astype(kind))


def test_too_many_pairs_are_refused():
    with pytest.raises(MemoryError, match='10,000 classes.*multi_class="ovr"'):
        MultiKernelSVC().fit(np.arange(30000.0)[:, None], np.arange(30000) // 3)


def unequal_classes(n_columns, scale=1):
    """Twelve classes of 4 to 26 rows each, times `scale`; and 30 new rows of each."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, n_columns)) * 3 / np.sqrt(n_columns)
    parts = np.repeat(np.arange(12), scale * np.arange(4, 28, 2)), np.repeat(np.arange(12), 30)
    return [(centres[part] + rng.normal(size=(len(part), n_columns)), part) for part in parts]


@pytest.mark.parametrize("form", ["rows", "views", "stack"])
def test_small_classes_in_many_dimensions_are_split_against_the_rest(form):
    (rows, labels), (new, new_labels) = unequal_classes(300)
    gram, new_gram = (gaussians(each, rows, [1 / 300]) for each in (rows, new))
    reference = SVC(kernel="precomputed", C=100).fit(gram[:, :, 0], labels)
    model = MultiKernelSVC()
    if form == "views":
        model.set_params(kernels={f"view{k}": range(k, 300, 3) for k in range(3)})
    elif form == "stack":
        model, rows, new = MultiKernelSVC("precomputed"), gram, new_gram
    score = model.fit(rows, labels).score(new, new_labels)
    assert len(model.problems_) == 12
    assert score > reference.score(new_gram[:, :, 0], new_labels)
    assert score > clone(model).set_params(multi_class="ovo").fit(rows, labels).score(
        new, new_labels
    )
    assert model.generalization_bound_ == 1 and 'multi_class="ovr"' in model.bounds_.reason


@pytest.mark.parametrize(
    ("n_columns", "scale", "n_problems"), [(30, 1, 66), (90, 1, 12), (2000, 4, 66)]
)
@pytest.mark.parametrize("rank", [None, 50])
def test_pairs_are_kept_while_they_have_more_rows_than_directions(
    n_columns, scale, n_problems, rank
):
    (rows, labels), _ = unequal_classes(n_columns, scale)
    model = MultiKernelSVC(approximation_rank=rank, bound=None)
    assert len(model.fit(rows, labels).problems_) == n_problems


@pytest.mark.parametrize("cache_size", [1000, 1])
def test_a_batch_of_classes_against_the_rest_agrees_with_libsvm(cache_size):
    rows, labels = clusters(6, 15, 2)
    model = MultiKernelSVC([RBF(0.1)], scaling=None, multi_class="ovr", tol=1e-8, bound=None)
    scores = model.set_params(cache_size=cache_size).fit(rows, labels).decision_function(rows)
    for label in range(6):
        reference = SVC(gamma=0.1, tol=1e-8).fit(rows, labels == label)
        assert_allclose(scores[:, label], reference.decision_function(rows), atol=1e-3)


@pytest.mark.parametrize(
    ("n_rows", "cycle", "n_problems"),
    [(1000, 20, 20), (1001, 20, 190), (1001, 22, 190), (1001, 24, 20)],
)
def test_many_rows_of_equal_classes_keep_the_quicker_pairs(n_rows, cycle, n_problems):
    labels = np.arange(n_rows) % cycle % 20  # a longer cycle doubles the first classes
    model = MultiKernelSVC("precomputed", bound=None).fit(np.eye(n_rows), labels)
    assert len(model.problems_) == n_problems


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_classes_that_share_one_block_reach_the_optimum_of_the_cone_programme(loss):
    rows, labels = clusters(5, 14, 1.5)
    model = MultiKernelSVC([RBF(0.3), RBF(3.0)], loss=loss, multi_class="ovr", tol=1e-6, bound=None)
    reference = clone(model).set_params(solver="qcqp").fit(rows, labels)
    assert_allclose(model.fit(rows, labels).objective_, reference.objective_, rtol=1e-5)


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_a_search_by_folds_starts_each_problems_own_weights(multi_class):
    X, y = blobs(90, 3)
    kernels = [Transformed(SelectKBest(k=3))]  # It learns from the labels, so it needs folds.
    model = MultiKernelSVC(kernels, C="auto", multi_class=multi_class, share_weights=False)
    searched = clone(model).fit(X, y)
    direct = model.set_params(C=searched.C_).fit(X, y)
    assert searched.objective_ == pytest.approx(direct.objective_, rel=2e-3)
