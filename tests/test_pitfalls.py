"""Inputs that break other libraries, and bad input, for every estimator to which they apply."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import ESTIMATORS, blobs, gaussians, mixed_stack, scores_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import sigmoid_kernel
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict
from sklearn.svm import SVC

from skmkl import MultiKernelOneClassSVM, MultiKernelSVC, MultiKernelSVCCV
from skmkl.kernels import RBF, Chi2, Linear, Lookup

pytestmark = pytest.mark.filterwarnings("ignore:The best width")

CHEAP = {
    "MultiKernelSVCCV": {"Cs": [1.0], "ps": [1.0], "cv": 2},
    "GaussianWidthSVC": {"C": 1.0},
}
CLASSIFIERS = [cls for cls in ESTIMATORS if is_classifier(cls())]
SUPERVISED = [cls for cls in ESTIMATORS if cls is not MultiKernelOneClassSVM]
WITH_KERNELS = [cls for cls in ESTIMATORS if "kernels" in cls().get_params()]
X, y = blobs(40)
X3, y3 = blobs(45, n_classes=3)
NAMES = list("abcde")


def make(cls, kernels=None, **parameters):
    """An estimator with quick settings, and no bounds unless they are asked for."""
    parameters |= {} if kernels is None else {"kernels": kernels}
    return cls(**{"bound": None, **CHEAP.get(cls.__name__, {}), **parameters})


def scores(model, X):
    return scores_of(model)(X)


def held_out_scores(model, X, y, cv):
    """scikit-learn takes a decision function that comes with labels for a classifier's."""
    y = y if type(model) in SUPERVISED else None
    return cross_val_predict(model, X, y, cv=cv, method=scores_of(model).__name__)


def assert_finite_fit(model, X, y):
    model.set_params(bound="chaos").fit(X, y)
    assert np.isfinite(scores(model, X)).all()
    assert np.isfinite([model.objective_, model.chaos_complexity_, *model.kernel_weights_]).all()
    assert model.dual_gap_ <= model.tol
    assert 0 <= getattr(model, "generalization_bound_", 0) <= 1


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


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_estimators_share_nothing(cls):
    rows, labels, weights = X.copy(), y.copy(), np.linspace(1, 2, 40)
    first = cls().fit(rows, labels, sample_weight=weights)
    before = scores(first, X)
    assert_array_equal(rows, X)
    assert_array_equal(labels, y)
    assert_array_equal(weights, np.linspace(1, 2, 40))
    make(cls).fit(3 * X3, y3)
    rows[:] = 0
    assert_array_equal(scores(first, X), before)
    assert first.get_params() == cls().get_params()


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_kernel_objects_and_stacks_are_unchanged(cls):
    kernels, stack = [("a", RBF(), [0, 1]), Linear()], mixed_stack(X)
    before = pickle.dumps(kernels)
    make(cls, kernels).fit(X, y).set_params(a__gamma=2.0)
    assert pickle.dumps(kernels) == before
    assert_finite_fit(make(cls, "precomputed"), stack, y)
    assert_array_equal(stack, mixed_stack(X))


@pytest.mark.parametrize(
    ("cls", "kernels"),
    [(cls, None) for cls in ESTIMATORS] + [(cls, "precomputed") for cls in WITH_KERNELS],
)
def test_leave_one_out_equals_a_loop(cls, kernels):
    model, labels = make(cls, kernels), y[:10]
    data = mixed_stack(X[:10]) if kernels else X[:10]
    expected = []
    for i in range(10):
        rest = np.delete(np.arange(10), i)
        seen = data[:, rest] if kernels else data
        expected.append(scores(clone(model).fit(seen[rest], labels[rest]), seen[[i]])[0])
    assert_allclose(held_out_scores(model, data, labels, LeaveOneOut()), expected, atol=1e-9)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_wrong_layouts_of_grams_show_the_remedy(cls):
    stack, remedy = mixed_stack(X), r"np\.stack\(grams, axis=-1\)"
    fitted = make(cls, "precomputed").fit(stack, y)
    for wrong in (list(np.moveaxis(stack, -1, 0)), np.moveaxis(stack, -1, 0)):
        with pytest.raises(ValueError, match=remedy):
            make(cls, "precomputed").fit(wrong, y)
        with pytest.raises(ValueError, match=remedy):
            fitted.predict(wrong)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_wrong_shapes_of_grams_show_both_shapes(cls):
    model, stack = make(cls, "precomputed"), mixed_stack(X)
    with pytest.raises(ValueError, match=r"\(40, 30, 4\); wanted \(40, 40"):
        model.fit(stack[:, :30], y)
    with pytest.raises(ValueError, match=r"\(40, 40\), \(30, 30\).*\(n_samples, n_train"):
        model.fit([stack[:, :, 0], stack[:30, :30, 0]], y)
    with pytest.raises(ValueError, match=r"\(5, 5, 4\); wanted \(5, 40, n_kernels\)"):
        model.fit(stack, y).predict(stack[:5, :5])
    with pytest.raises(ValueError, match=r"\(5, 40, 3\); wanted \(5, 40, 4\)"):
        model.predict(stack[:5, :, :3])
    if cls in SUPERVISED:
        with pytest.raises(ValueError, match=r"\(40, 40, 4\); wanted \(30, 30"):
            model.fit(stack, y[:30])


@pytest.mark.parametrize("cls", WITH_KERNELS)
@pytest.mark.parametrize(
    "gram",
    [X @ X.T + np.triu(np.ones((40, 40))), cdist(X, X), sigmoid_kernel(X, gamma=1.0)],
    ids=["asymmetric", "distances", "sigmoid"],
)
def test_what_is_no_kernel_is_named_and_not_certified(cls, gram):
    kernels = [("good", "precomputed", 0), ("bad", "precomputed", 1)]
    model, stack = make(cls, kernels, bound="chaos"), np.stack([X @ X.T, gram], axis=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises((ValueError, UserWarning), match="'bad'") as caught:
            model.fit(stack, y)
    if caught.type is UserWarning:
        with pytest.warns(UserWarning, match="'bad'"):
            model.fit(stack, y)
        assert not model.dual_gap_ <= model.tol
        assert getattr(model, "generalization_bound_", 1) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_singular_and_float32_grams_pass_quietly(cls):
    assert_finite_fit(make(cls, "precomputed"), mixed_stack(X).astype(np.float32), y)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_a_loud_noise_kernel_changes_nothing(cls):
    noise = np.random.default_rng(0).normal(size=(40, 8))
    stack = np.dstack([gaussians(X, X, [0.1, 0.5]), noise @ noise.T])
    loud = stack * [1, 1, 1000]
    plain, model = make(cls, "precomputed").fit(stack, y), make(cls, "precomputed").fit(loud, y)
    assert_allclose(model.kernel_weights_, plain.kernel_weights_, atol=1e-6)
    assert_allclose(scores(model, loud), scores(plain, stack), atol=1e-6)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_identical_kernels_share_the_weight(cls):
    model = make(cls, ["rbf", "rbf"], **({"ps": [2]} if cls is MultiKernelSVCCV else {"p": 2}))
    assert_allclose(model.fit(X, y).kernel_weights_, [0.7071, 0.7071], atol=1e-4)


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (np.c_[X, np.full(40, 0.1)], y),
        (np.r_[X[:20], X[:20]], np.r_[y[:20], 1 - y[:20]]),
        (X, np.r_[y[:-1], 2]),
        (X, np.r_[np.zeros(39, int), 1]),
        (np.ones((40, 2)), y),
    ],
    ids=["constant column", "opposite twins", "third class of one", "class of one", "one point"],
)
def test_degenerate_data_gives_a_finite_fit(cls, rows, labels):
    assert_finite_fit(make(cls), rows, labels)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_constant_kernels_are_set_aside(cls):
    stack = np.dstack([np.full((40, 40), 0.3), mixed_stack(X), np.zeros((40, 40))])
    model = make(cls, "precomputed").fit(stack, y)
    assert model.kernel_weights_[[0, -1]].tolist() == [0, 0]
    assert model.kernel_scales_[[0, -1]].tolist() == [1, 1]
    without = make(cls, "precomputed").fit(mixed_stack(X), y)
    assert_allclose(scores(model, stack), scores(without, mixed_stack(X)), atol=1e-6)


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_histograms(cls):
    counts = np.maximum(np.round(2 * X), 0)
    counts[0], counts[:, 1] = 0, 0
    model = make(cls, [Chi2(), Chi2(0.5)])
    assert_finite_fit(model, counts, y)
    counts[3, 2] = -1
    for call in (model.predict, lambda rows: model.fit(rows, y)):
        with pytest.raises(ValueError, match=r"'chi2-1'.*\[2\] have negative"):
            call(counts)


@pytest.mark.parametrize("cls", WITH_KERNELS)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda A, B: np.full((len(A), len(B)), np.nan), "NaN"),
        (lambda A, B: np.ones(len(A)), "shape"),
        (lambda A, B: None, "shape"),
        (lambda A, B: 1j * A @ B.T, "complex"),
        (lambda A, B: {}["gone"], "gone.*KeyError"),
    ],
)
def test_a_faulty_callable_is_named(cls, function, message):
    with pytest.raises(ValueError, match=f"'mine'.*{message}"):
        make(cls, ["rbf", ("mine", function)]).fit(X, y)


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


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_lookup_beside_features_equals_slicing_by_hand(cls):
    gram, ids = gaussians(X[:, 2:], X[:, 2:], [0.3])[:, :, 0], np.arange(40)[::-1]
    kernels = [("known", Lookup(gram[::-1, ::-1]), 2), ("rest", "linear", [0, 1])]
    model, stack = make(cls, kernels, tol=1e-6), np.dstack([gram, X[:, :2] @ X[:, :2].T])
    found = held_out_scores(model, np.c_[X[:, :2], ids], y, KFold(2))
    for train, test in KFold(2).split(X):
        by_hand = make(cls, "precomputed", tol=1e-6).fit(stack[np.ix_(train, train)], y[train])
        assert_allclose(found[test], scores(by_hand, stack[np.ix_(test, train)]), atol=5e-3)


def test_pickles_decide_alike_in_a_new_process(tmp_path):
    table = pd.DataFrame(X, columns=NAMES).assign(level=np.where(X[:, 0] > 0, "up", "down"))
    tokens = [[("word", value) for value in np.round(row).tolist()] for row in X]
    cases = [(make(cls, bound="chaos").fit(table, y), table) for cls in ESTIMATORS]
    cases.append((MultiKernelSVC(["spectrum"]).fit(tokens, y), tokens))
    path = tmp_path / "models.pkl"
    path.write_bytes(pickle.dumps([(scores_of(m), rows, scores(m, rows)) for m, rows in cases]))
    code = (
        "import pickle, sys\n"
        "cases = pickle.load(open(sys.argv[1], 'rb'))\n"
        "print(sum((score(rows) == expected).all() for score, rows, expected in cases))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, path])) == len(cases)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_pickles_are_about_the_size_of_an_svc(cls):
    rows, labels = blobs(300, n_features=20)
    svc = SVC().fit(rows, labels)
    model = make(cls, bound="chaos").fit(rows, labels)
    per_vector = len(pickle.dumps(svc)) / len(svc.support_)
    assert len(pickle.dumps(model)) < 1.2 * per_vector * len(model.support_) + 16_000


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_one_step_warns_with_the_gap(cls):
    options = {"family": "mixture"} if cls not in WITH_KERNELS else {}
    with pytest.warns(ConvergenceWarning) as caught:
        model = make(cls, max_iter=1, tol=1e-9, **options).fit(X, y)
    assert any(f"gap of {model.dual_gap_:.3g}" in str(item.message) for item in caught)
    assert model.dual_gap_ > model.tol


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_labels_that_are_no_classes(cls):
    with pytest.raises(ValueError, match="Unknown label type"):
        make(cls).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="1 class"):
        make(cls).fit(X, np.zeros(40))
    with pytest.raises(ValueError, match="2 classes with positive weight"):
        make(cls).fit(X, y, sample_weight=y)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


CONTAINERS = {
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "float32": np.float32,
    "integer": np.int8,
    "object": lambda values: values.astype(object),
    "list": np.ndarray.tolist,
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "pandas": lambda values: pd.DataFrame(values, index=np.arange(len(values))[::-1]),
    "nullable": lambda values: pd.DataFrame(values).astype({0: "Int64", 1: "Float32"}),
    "polars": lambda values: pl.DataFrame(values, NAMES).with_columns(pl.col("a").cast(pl.Int16)),
}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_container_gives_the_result_of_float64(cls):
    whole, bits = np.round(2 * X), X > 0
    cases = [(name, whole, convert(whole)) for name, convert in CONTAINERS.items()]
    cases += [
        ("bool", 1.0 * bits, bits),
        ("boolean", 1.0 * bits, pd.DataFrame(bits, dtype="boolean")),
    ]
    for name, plain, given in cases:
        expected = scores(make(cls).fit(plain, y), plain)
        assert_allclose(scores(make(cls).fit(given, y), given), expected, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_wide_sparse_rows_give_the_dense_result(cls):
    wide = sparse.random(40, 300, density=0.1, format="csr", random_state=0)
    dense = wide.toarray()
    expected, model = scores(make(cls).fit(dense, y), dense), make(cls).fit(wide, y)
    assert_allclose(scores(model, wide), expected, atol=1e-6)
    assert_allclose(scores(model, dense), expected, atol=1e-6)


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize("library", [pd, pl])
def test_changed_columns_are_named(cls, library):
    def table(values, names=NAMES):
        return library.DataFrame(dict(zip(names, values.T, strict=True)))

    model, holed = make(cls).fit(table(X), y), X.copy()
    holed[7, 3] = np.nan
    with pytest.raises(ValueError, match=r"(?s)unseen.*- z.*missing.*- e"):
        model.predict(table(X, "abcdz"))
    with pytest.raises(ValueError, match=r"Columns \['b', 'a'\]"):
        model.predict(table(X, "bacde"))
    for call in (model.predict, lambda rows: make(cls).fit(rows, y)):
        with pytest.raises(ValueError, match=r"Columns \['d'\] contain NaN"):
            call(table(holed))


def test_other_labels_are_checked_too():
    model = make(MultiKernelSVC).fit(pd.DataFrame(X), y)
    with pytest.raises(ValueError, match=r"Columns \[9\]"):
        model.predict(pd.DataFrame(X, columns=[0, 1, 2, 3, 9]))
    gram = pd.DataFrame(X @ X.T, columns=[f"s{i}" for i in range(40)])
    with pytest.raises(ValueError, match=r"Columns \['s39', 's38'"):
        make(MultiKernelSVC, "precomputed").fit(gram, y).predict(gram.iloc[:, ::-1])


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_an_unused_column_may_hold_anything(cls):
    table = pd.DataFrame(X, columns=NAMES).assign(e=np.nan, day=pd.Timestamp(0), note=None)
    model = make(cls, [("view", "auto", NAMES[:4])]).fit(table, y)
    assert_allclose(scores(model, table), scores(make(cls).fit(X[:, :4], y), X[:, :4]), atol=1e-9)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_features_far_from_the_origin(cls):
    far = X + 1e9
    near = far - 1e9
    expected = scores(make(cls, tol=1e-7).fit(near, y), near)
    assert_allclose(scores(make(cls, tol=1e-7).fit(far, y), far), expected, atol=2e-3)


@pytest.mark.parametrize(("solver", "n"), [("qcqp", 5000), ("sdp", 1000)])
def test_too_many_rows_for_cvxopt(solver, n):
    with pytest.raises(ValueError, match=rf"(?s){solver}.*\d\d\d.*newton"):
        MultiKernelSVC("linear", solver=solver).fit(*blobs(n))


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_too_many_rows_for_memory(cls):
    n = 2_000_000
    stack = np.broadcast_to(np.float32(1), (n, n, 3))
    with pytest.raises(MemoryError, match="GB.*limit.*Pass features"):
        make(cls, "precomputed").fit(stack, np.arange(n) % 2)


BAD_PARAMETERS = {
    "C": [0, -1.0, np.nan, np.inf, "1", True, None],
    "Cs": [[], [-1], 0, "many"],
    "p": [0.5, np.nan],
    "ps": [[], [0.5], 2],
    "cv": [1],
    "nu": [0, 1.5],
    "epsilon": [-1],
    "l1_ratio": [2],
    "kernel_weighting": ["best", None],
    "easymkl_lambda": [2],
    "scaling": ["unit", ["trace"]],
    "missing": ["drop"],
    "loss": ["huber"],
    "loss_power": [0.5],
    "max_norm": [0],
    "fit_intercept": ["no"],
    "solver": ["smo"],
    "positive": [None],
    "multi_class": ["all"],
    "share_weights": ["yes"],
    "class_weight": ["even", {0: -1}, {"zero": 2}, {0: 0, 1: 0}],
    "bound": ["best", True],
    "delta": [0, 1],
    "n_draws": [0, 2.5],
    "cache_size": [0],
    "approximation_rank": [0, 1.5],
    "tol": [0],
    "max_iter": [0, -1, 1.5],
    "n_jobs": [0, 1.5],
    "verbose": [-1],
    "random_state": [-1, "seed"],
    "family": ["all"],
    "criterion": ["best"],
    "gamma_range": [(), (2, 1), (0, 1), "wide"],
    "rank": [0],
    "shrinkage": [-1],
    "kernels": [[], ["drop"]],
    "scoring": ["best"],
}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_parameter_is_checked_by_name(cls):
    for name in cls().get_params():
        for value in BAD_PARAMETERS[name]:
            with pytest.raises(ValueError, match=rf"\b{name}\b"):
                make(cls, **{name: value}).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "qcqp", "p": 2},
        {"solver": "qcqp", "loss": "logistic"},
        {"solver": "sdp", "approximation_rank": 5},
        {"solver": "newton", "positive": False},
        {"scaling": None, "positive": False},
    ],
)
def test_conflicts_name_both_parameters(options):
    with pytest.raises(ValueError) as caught:
        MultiKernelSVC(**options).fit(X, y)
    assert all(f"{name}=" in str(caught.value) for name in options)


def spoilt(values, value):
    values = values.astype(object if value is None or value is pd.NA else float)
    values.flat[2] = value
    return values


BAD_INPUT = {
    "NaN": (spoilt(X, np.nan), None, r"Columns \[2\] contain NaN"),
    "None": (spoilt(X, None), None, r"Columns \[2\] contain NaN"),
    "NA": (spoilt(X, pd.NA), None, r"Columns \[2\] contain NaN"),
    "masked": (np.ma.masked_invalid(spoilt(X, np.inf)), None, r"Columns \[2\] contain NaN"),
    "infinity": (spoilt(X, -np.inf), None, r"Columns \[2\] contain NaN, infinity"),
    "huge": (spoilt(X, 1e200), None, "too large to square"),
    "complex": (X + 1j, None, "Complex data"),
    "text": (np.full((40, 5), "a"), None, "Pass text as a DataFrame"),
    "dates": (pd.DataFrame(X).assign(day=pd.Timestamp(0)).rename(columns=str), None, "'day'"),
    "lazy": (pl.DataFrame(X).lazy(), None, r"X\.collect\(\)"),
    "stack": (mixed_stack(X), None, 'kernels="precomputed"'),
    "masked weight": (X, np.ma.masked_equal(y, 0), "sample_weight contains NaN"),
    "vector": (X[:, 0], None, "Reshape your data"),
    "no rows": (X[:0], None, "0 sample"),
    "no columns": (pd.DataFrame(X[:, :0]), None, "1 column"),
    "negative weight": (X, spoilt(y, -1), "negative values"),
    "NaN weight": (X, spoilt(y, np.nan), "sample_weight contains NaN"),
    "short weights": (X, np.ones(3), r"\(3,\); wanted \(40,\)"),
    "zero weights": (X, np.zeros(40), "non-zero"),
}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_bad_input_gets_the_same_errors(cls):
    model = make(cls)
    for rows, weights, message in BAD_INPUT.values():
        with pytest.raises(ValueError, match=message):
            model.fit(rows, y, sample_weight=weights)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(ValueError, match="X has 4 features.*expecting 5"):
        model.fit(X, y).predict(X[:, :4])


@pytest.mark.parametrize("cls", SUPERVISED)
def test_bad_targets_get_the_same_errors(cls):
    for target, message in [
        (y[:30], r"shape \(40,\); got \(30,\)"),
        (np.c_[y, y], "1d array"),
        (None, "requires y"),
        (np.ma.masked_array(y, np.arange(40) < 3), "y contains NaN"),
        (spoilt(y, np.nan), "y contains NaN"),
        (["a", "b"] * 19 + ["a", None], "y contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(cls).fit(X, target)
