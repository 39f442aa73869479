"""Entries, columns, tables, lists and missing views; and the estimator among scikit-learn's."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, gaussians, mixed_stack
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process.kernels import Matern
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils import get_tags

from skmkl import GaussianWidthSVC, MultiKernelOneClassSVM, MultiKernelSVC, MultiKernelSVR
from skmkl.kernels import RBF, GaussianBank, Linear, PerFeature, Polynomial, Spectrum, Transformed

X, y = blobs(40)
X3, y3 = blobs(45, n_classes=3)
TABLE = pd.DataFrame(X, columns=list("abcde"))
COLOURS = np.array(["red", "green", "blue"])[np.arange(40) % 3]
WORDS = [
    "".join(np.random.default_rng(i).choice(list("ACGT"), 8 + i % 5)) + ("TTT" if label else "GAG")
    for i, label in enumerate(y)
]


def svc(kernels="auto", **parameters):
    return MultiKernelSVC(kernels, **{"bound": None, **parameters})


def decisions(model, rows, labels=y):
    return model.fit(rows, labels).decision_function(rows)


def shared_letters(A, B):
    assert type(A) is type(B) is list
    return [[len(set(a) & set(b)) for b in B] for a in A]


def test_names():
    kernels = [RBF(0.1), "linear", ("bank", GaussianBank([1, 2])), ("off", "drop"), RBF(0.5)]
    model = svc(kernels).fit(X, y)
    assert list(model.kernel_names_) == ["rbf-1", "linear", "bank[0]", "bank[1]", "rbf-2"]
    weights = model.kernel_weights_
    shares = {"rbf-1": weights[0], "linear": weights[1], "bank": weights[2:4].sum()}
    assert model.view_weights_ == pytest.approx(shares | {"rbf-2": weights[4]})
    assert list(model.view_importances_) == ["rbf-1", "linear", "bank", "rbf-2"]
    assert sum(model.view_importances_.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ([("a", "rbf"), ("a", "linear")], "2 kernels are named 'a'"),
        ([("C", "rbf")], "'C' clashes"),
        ([("a__b", "rbf")], "'a__b' clashes"),
        ("gaussian", "'gaussian' is not a kernel.*'rbf'"),
        (None, "None is not a kernel"),
        ([(RBF(), [0, 1])], r"\(name, kernel, columns\)"),
        (["rbf", "precomputed"], "Lookup"),
        ([("v", "rbf", [])], "'v'.*no columns"),
        ([("v", "rbf", make_column_selector("^z"))], "'v'.*no columns"),
        ([("v", "rbf", ["a", "z"])], "'v'.*no column 'z'"),
        ([("v", "rbf", [5])], "'v'.*positions below 5"),
        ([("v", "rbf", [0.0])], "'v'.*not a column"),
        ([("v", "rbf", True)], "'v'.*not a column"),
        ([("v", "rbf", [True, False])], "'v'.*mask needs 5"),
    ],
)
def test_bad_entries(kernels, message):
    with pytest.raises(ValueError, match=message):
        svc(kernels).fit(TABLE, y)


@pytest.mark.parametrize(
    "columns",
    [
        [3, 1],
        (0, -1),
        np.array([1, 2]),
        range(2),
        slice(1, None, 2),
        slice(-2, None),
        [True, False, True, False, False],
        np.arange(5) > 2,
        ["d", "a"],
        pd.Index(["b", "c"]),
        slice("b", "d"),
        slice(None, "b"),
        make_column_selector("[ae]"),
        lambda table: [table.shape[1] - 1],
    ],
)
def test_columns_are_those_of_column_transformer(columns):
    like = list(columns) if isinstance(columns, range | tuple) else columns
    chosen = ColumnTransformer([("v", "passthrough", like)]).fit_transform(TABLE)
    tables = [TABLE]
    if not isinstance(columns, make_column_selector):
        tables.append(pl.DataFrame(X, list("abcde")))
        if "'" not in str(columns):
            tables += [X, sparse.csc_matrix(X)]
    for table in tables:
        model = svc([("v", "linear", columns)], scaling=None).fit(table, y)
        assert_allclose(model.kernel_(table), chosen @ chosen.T, atol=1e-12)


@pytest.mark.parametrize(("table", "column"), [(TABLE, "c"), (X, 2), (sparse.csr_matrix(X), -3)])
def test_one_column_without_a_list(table, column):
    found = decisions(svc([("v", "auto", column)]), table)
    assert_allclose(found, decisions(svc(), X[:, [2]]), atol=1e-9)


def test_nested_parameters_in_a_search():
    def entries(gamma=0.1, second="linear", length=1.0):
        third = ("process", Matern(length), [4])
        return [("near", RBF(gamma), [0, 1]), ("far", second, [2, 3]), third]

    kernels = [("near", "rbf", [0, 1]), *entries()[1:]]
    grid = {"near__gamma": [0.01, 5.0], "far": ["drop", "poly"], "process__length_scale": [0.2]}
    options = {"cv": 2, "scoring": lambda model, X, y: model.decision_function(X) @ y}
    results = GridSearchCV(svc(kernels, p=2), grid, **options).fit(X, y).cv_results_
    for point, score in zip(results["params"], results["mean_test_score"], strict=True):
        model = svc(entries(point["near__gamma"], point["far"], 0.2), p=2)
        assert score == cross_val_score(model, X, y, **options).mean()
    assert len(set(results["mean_test_score"])) == 4
    assert kernels == [("near", "rbf", [0, 1]), *entries()[1:]]


def test_get_and_set_params():
    model = svc(["rbf", "rbf", ("v", Transformed(StandardScaler(), "poly"), [0])])
    kernels = model.kernels
    assert model.set_params(**model.get_params()).kernels is kernels
    changes = {"rbf-2__gamma": 3, "v__kernel__degree": 2, "v__transformer__with_std": False}
    model.set_params(**changes, **{"rbf-1": "linear"})
    assert changes.items() <= clone(model).get_params().items()
    assert list(model.fit(X, y).kernel_names_) == ["rbf-1", "rbf-2", "v"]
    assert kernels[2][1].kernel == "poly" and kernels[2][1].transformer.with_std
    for name in ("w__gamma", "v__gamma"):
        with pytest.raises(ValueError, match="Invalid parameter"):
            model.set_params(**{name: 1})
    with pytest.raises(ValueError, match="'f' has no parameters"):
        svc([("f", shared_letters)]).set_params(f__gamma=1)


def test_a_dropped_view_is_not_read():
    model = svc([("kept", "auto", ["a", "b"]), ("gone", "drop", ["c", "nowhere"])])
    assert_allclose(decisions(model, TABLE.assign(c=np.nan)), decisions(svc(), X[:, :2]), atol=1e-9)


def test_named_precomputed_groups():
    stack = mixed_stack(X)
    kept = stack[:, :, [3, 0, 1]]
    stack[:, :, 2] = np.nan
    model = svc([("dot", "precomputed", -1), ("x", "drop", 2), ("rbf", "precomputed", slice(2))])
    assert_allclose(decisions(model, stack), decisions(svc("precomputed"), kept), atol=1e-6)
    assert list(model.kernel_names_) == ["dot", "rbf[0]", "rbf[1]"]
    found, expected = cross_val_score(model, stack, y), cross_val_score(svc("precomputed"), kept, y)
    assert_array_equal(found, expected)
    masked = np.ma.masked_array(stack)
    masked[3, 5, 1] = np.ma.masked
    for call in (model.predict, lambda stack: model.fit(stack, y)):
        for holed in (masked, masked.filled(np.nan)):
            with pytest.raises(ValueError, match=r"'rbf\[1\]' contains NaN"):
                call(holed)


@pytest.mark.parametrize(
    ("convert", "copies"), [(np.ascontiguousarray, 0), (np.asfortranarray, 1), (np.float32, 1)]
)
def test_precomputed_input_is_copied_at_most_once(convert, copies):
    rows, labels = blobs(400)
    stack = gaussians(rows, rows, np.geomspace(0.01, 3, 30))
    given, model = convert(stack), svc("precomputed").fit(stack, labels)
    for call in (lambda: model.fit(given, labels), lambda: model.predict(given)):
        tracemalloc.start()
        try:
            call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < (copies + 0.5) * stack.nbytes
    assert len(pickle.dumps(model)) < 8 * 400**2 / 10


def colour_tables(colours):
    columns = {"size": X[:, 0], "colour": list(colours), "big": X[:, 1] > 0}
    yield from (pd.DataFrame(columns).astype({"colour": t}) for t in (object, "string", "category"))
    for dtype in (pl.String, pl.Categorical, pl.Enum(sorted(set(colours)))):
        yield pl.DataFrame(columns).with_columns(pl.col("colour").cast(dtype))


@pytest.mark.filterwarnings("ignore:The best width")
@pytest.mark.parametrize("model", [svc(), GaussianWidthSVC(C=1.0, bound=None)])
def test_categorical_columns_are_one_hot_encoded(model):
    def encoded(colours):
        return np.c_[X[:, 0], X[:, 1] > 0, colours[:, None] == np.unique(COLOURS)]

    later = np.where(COLOURS == "red", "pink", COLOURS)[::-1]
    expected = clone(model).fit(encoded(COLOURS), y).decision_function(encoded(later))
    for table, new in zip(colour_tables(COLOURS), colour_tables(later), strict=True):
        assert_allclose(clone(model).fit(table, y).decision_function(new), expected, atol=5e-3)


def test_levels_ignore_the_global_output_setting():
    table = next(colour_tables(COLOURS))
    expected = decisions(svc(), table)
    with config_context(transform_output="pandas"):
        assert_array_equal(decisions(svc(), table), expected)


def test_categorical_columns_that_cannot_be_read():
    table = pd.DataFrame({"size": X[:, 0], "code": (np.arange(40) % 3).astype(str)})
    with pytest.raises(ValueError, match=r"\['code'\] are not numeric.*\"auto\""):
        svc("rbf").fit(table, y)
    with pytest.raises(ValueError, match=r"\['code'\] contain NaN"):
        svc().fit(table.assign(code=[None, *table.code[1:]]), y)
    model = svc().fit(table, y)
    with pytest.raises(ValueError, match=r"\['code'\] held levels"):
        model.predict(table.astype({"code": int}))
    with pytest.raises(ValueError, match=r"\['size'\] are not numeric"):
        model.predict(table.astype({"size": str}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", ["auto", "rbf"])
def test_unequal_scales_warn(kernel):
    rows = X * [1, 1, 1, 1, 1e4]
    with pytest.warns(UserWarning, match="'v'.*unequal scales.*StandardScaler"):
        svc([("v", kernel)]).fit(rows, y)
    for quiet in (Transformed(StandardScaler(), kernel), PerFeature(kernel)):
        assert svc([quiet]).fit(rows, y).score(rows, y) > 0.7


def test_unequal_scales_warn_beside_many_levels():
    table = pd.DataFrame({f"id{k}": np.arange(40).astype(str) for k in range(7)})
    with pytest.warns(UserWarning, match="StandardScaler"):
        svc().fit(table.assign(pay=1e4 * X[:, 0]), y)


@pytest.mark.filterwarnings("error")
def test_the_remedies_for_unequal_scales_work_beside_strings():
    table, numbers = TABLE.assign(e=1e4 * X[:, 4], colour=COLOURS), list("abcde")
    with pytest.warns(UserWarning, match=r"make_column_transformer\(\(StandardScaler.*separate"):
        svc().fit(table, y)
    scaler = make_column_transformer((StandardScaler(), numbers), remainder="passthrough")
    views = [("numbers", Transformed(StandardScaler()), numbers), ("levels", "auto", ["colour"])]
    for model in (make_pipeline(scaler.set_output(transform="pandas"), svc()), svc(views)):
        assert model.fit(table, y).score(table, y) > 0.7


@pytest.mark.parametrize("columns", [["a"], "a", slice("a", "b"), make_column_selector("a")])
def test_names_on_an_array_point_to_set_output(columns):
    with pytest.raises(ValueError, match=r"'v'.*set_output\(transform=\"pandas\"\)"):
        make_pipeline(StandardScaler(), svc([("v", "rbf", columns)])).fit(TABLE, y)


def test_per_feature_members_are_the_columns_in_order():
    bank = svc([("x", PerFeature("linear"))], tol=1e-8).fit(TABLE, y)
    entries = svc([(name, "linear", [name]) for name in TABLE], tol=1e-8).fit(TABLE, y)
    assert_allclose(bank.kernel_weights_, entries.kernel_weights_, atol=1e-4)
    assert list(bank.view_importances_) == ["x"]
    assert list(entries.view_importances_) == list("abcde")


def test_strings_in_a_list_or_a_column():
    model = svc([Spectrum(2), "spectrum"], p=2, tol=1e-8)
    stack = np.dstack([Spectrum(2)(WORDS), Spectrum(3)(WORDS)])
    on_stack = clone(model).set_params(kernels="precomputed")
    expected, folds = decisions(on_stack, stack), cross_val_score(on_stack, stack, y)
    for rows in (WORDS, tuple(WORDS), np.array(WORDS), pd.Series(WORDS), pl.Series(WORDS)):
        assert_allclose(decisions(model, rows), expected, atol=1e-3)
    assert_array_equal(cross_val_score(model, WORDS, y), folds)
    model.set_params(kernels=[("two", Spectrum(2), "dna"), ("three", "spectrum", ["dna"])])
    for library in (pd, pl):
        table = library.DataFrame({"other": X[:, 0], "dna": WORDS})
        assert_allclose(decisions(model, table), expected, atol=1e-3)


def test_objects_reach_a_callable_unconverted():
    sets, model = [set(word[-5:]) for word in WORDS], svc([shared_letters], tol=1e-8)
    gram = np.array(shared_letters(sets, sets))
    expected = cross_val_score(svc("precomputed", tol=1e-8), gram, y, cv=3)
    assert_array_equal(cross_val_score(model, sets, y, cv=3, error_score="raise"), expected)
    assert get_tags(model).input_tags.string
    assert not get_tags(svc([shared_letters, "rbf"])).input_tags.string


@pytest.mark.parametrize(
    "rows", ["ACGT", [], pd.DataFrame({"dna": WORDS}), np.array(WORDS)[:, None], {"ACGT": 1}]
)
def test_what_a_list_model_would_misread_is_refused(rows):
    model = svc("spectrum").fit(WORDS, y)
    with pytest.raises(ValueError, match="one item for each row"):
        model.predict(rows)
    if not isinstance(rows, str):
        with pytest.raises(ValueError, match="one item for each row"):
            model.kernel_(rows)


def test_rows_may_refer_to_themselves():
    nodes = [{"x": row} for row in X]
    for node in nodes:
        node["parent"] = node
    model = svc([lambda A, B: [[a["x"] @ b["x"] for b in B] for a in A]], tol=1e-8)
    assert_allclose(decisions(model, nodes), decisions(svc("linear", tol=1e-8), X), atol=1e-3)


def at_the_mean(gram, present, weights):
    """The Gram of the rows, once the absent ones are moved to the weighted mean of the others."""
    shares = weights * present / (weights @ present)
    mixing = np.where(present[:, None], np.eye(len(gram)), shares)
    return mixing @ gram @ mixing.T


@pytest.mark.parametrize("cls", [MultiKernelSVC, MultiKernelSVR, MultiKernelOneClassSVM])
def test_a_missing_view_sits_at_its_training_mean(cls):
    present, weights = np.arange(40) % 4 > 0, np.r_[np.linspace(1, 3, 30), np.zeros(10)]
    grams = gaussians(X[:, 2:], X[:, 2:], [0.1, 1.0]).T
    stack = np.dstack([X[:, :2] @ X[:, :2].T, *(at_the_mean(g, present, weights) for g in grams)])
    holed = np.where(present[:, None] | (np.arange(5) < 2), X, np.nan)
    kernels = [("always", "linear", [0, 1]), ("some", GaussianBank([0.1, 1.0]), [2, 3, 4])]
    options = {"p": 2, "scaling": "variance", "tol": 1e-8, "bound": None}
    model = cls(kernels, missing="ignore_view", **options).fit(holed[:30], y[:30], weights[:30])
    by_hand = cls("precomputed", **options).fit(stack[:30, :30], y[:30], weights[:30])
    method = "predict" if cls is MultiKernelSVR else "decision_function"
    expected = getattr(by_hand, method)(stack[:, :30])
    assert_allclose(model.objective_, by_hand.objective_, rtol=1e-6)
    for rows in (holed, sparse.csr_matrix(holed), pd.DataFrame(holed, dtype="Float64").to_numpy()):
        assert_allclose(getattr(model, method)(rows), expected, atol=2e-3)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_table_may_lack_a_whole_view(library):
    columns = {"a": X[:, 0], "b": X[:, 1], "colour": COLOURS.tolist(), "c": X[:, 2], "dna": WORDS}
    kernels = [("ab", "rbf", ["a", "b"]), ("mixed", "auto", ["colour", "c"])]
    kernels.append(("dna", "spectrum", "dna"))
    table = library.DataFrame(columns)
    model = svc(kernels, missing="ignore_view", p=2).fit(table, y)
    base = svc(kernels, p=2).fit(table, y)
    assert_allclose(model.decision_function(table), base.decision_function(table), atol=1e-9)
    theta, coef = model.kernel_weights_ / model.kernel_scales_, model.dual_coef_[0]
    words = Spectrum()(WORDS)[model.support_] * theta[-1]
    expected = model.decision_function(table) - coef @ words + coef @ words.mean(axis=1)
    nulls = library.DataFrame(columns | {"dna": [None] * 40})
    for rows in (table[["a", "b", "colour", "c"]], nulls):
        assert_allclose(model.decision_function(rows), expected, atol=1e-9)
    blank = library.DataFrame(columns | {"colour": [None] * 40, "c": [None] * 40})
    assert_array_equal(model.predict(table[["a", "b", "dna"]]), model.predict(blank))
    with pytest.raises(ValueError, match="(?s)missing.*- b"):
        model.predict(table[["a", "colour", "c", "dna"]])
    with pytest.raises(ValueError, match="(?s)missing.*- dna"):
        base.predict(table[["a", "b", "colour", "c"]])


@pytest.mark.parametrize("library", [pd, pl])
def test_the_learned_kernel_treats_absent_views_as_predict_does(library):
    columns, kernels = dict(zip("abc", X.T, strict=False)), [("ab", "rbf", ["a", "b"])]
    kernels.append(("c", "rbf", ["c"]))
    table, blank = library.DataFrame(columns), library.DataFrame(columns | {"c": [np.nan] * 40})
    kernel = svc(kernels, missing="ignore_view", p=2).fit(table, y).kernel_
    assert_array_equal(kernel(table[["a", "b"]], table), kernel(blank, table))
    with pytest.raises(ValueError, match=r"also needs \['b'\]"):
        kernel(table[["a", "c"]])
    strict = svc(kernels).fit(table, y)
    for call in (strict.predict, strict.kernel_):
        for rows in (table[["a", "b"]], blank):
            with pytest.raises(ValueError, match='missing="ignore_view"'):
                call(rows)
        with pytest.raises(ValueError) as caught:
            call(table[["a", "c"]])
        assert "ignore_view" not in str(caught.value)


def test_errors_list_few_columns():
    names = [f"gene{k}" for k in range(300)]
    table = pd.DataFrame(np.tile(X, 60), columns=names)
    model = svc([("many", "rbf", names[:-1]), ("one", "rbf", names[-1:])]).fit(table, y)
    faulty = [table[names[-1:]], table[names[200:]], table[names[::-1]], table * np.nan]
    calls = [(call, rows) for call in (model.predict, model.kernel_) for rows in faulty]
    calls.append((model.kernel_, X))
    for entry in (("v", "rbf", [names]), (RBF(), names)):
        calls.append((lambda rows, entry=entry: svc([entry]).fit(rows, y), table))
    for call, rows in calls:
        with pytest.raises(ValueError) as caught:
            call(rows)
        assert str(caught.value).count("gene") <= 24


def test_summaries_hold_nothing_that_sphinx_would_misread():
    for cls in (Linear, Polynomial):
        assert " . " not in cls.__doc__.splitlines()[0]
    assert "_,)" not in MultiKernelSVC.__doc__


def test_every_kind_of_null_marks_a_missing_sequence():
    model = svc("spectrum", missing="ignore_view")
    expected = decisions(model, [None, *WORDS[1:]])
    for null in (np.nan, np.float32("nan"), pd.NA):
        assert_allclose(decisions(model, [null, *WORDS[1:]]), expected, atol=1e-12)


def test_only_whole_views_may_be_missing():
    model = svc([("ab", "rbf", ["a", "b"]), ("c", "rbf", ["c"])], missing="ignore_view")
    with pytest.raises(ValueError, match=r"'ab'.*\['b'\] contain NaN"):
        model.fit(TABLE.assign(b=np.r_[np.nan, X[1:, 1]]), y)
    with pytest.raises(ValueError, match="'c'.*missing in every training row"):
        model.fit(TABLE.assign(c=np.nan), y)


MIXED = [RBF(0.05), RBF(0.5), Linear(), ("first", "linear", [0])]


@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize("options", [{}, {"p": 2, "loss": "logistic"}, {"scaling": "tail"}])
def test_the_decision_formula(precomputed, options):
    rows, labels = np.r_[X, X[:5]], np.r_[y, y[:5]]
    stack = mixed_stack(X3, rows)
    model = svc("precomputed" if precomputed else MIXED, **options)
    model.fit(mixed_stack(rows) if precomputed else rows, labels, np.arange(45) % 3)
    gram = stack @ (model.kernel_weights_ / model.kernel_scales_)
    expected = gram[:, model.support_] @ model.dual_coef_[0] + model.intercept_[0]
    assert_allclose(model.decision_function(stack if precomputed else X3), expected, atol=1e-10)
    assert_array_equal(model.predict(stack if precomputed else X3), expected > 0)
    assert_allclose(model.kernel_(stack) if precomputed else model.kernel_(X3, rows), gram)


def test_one_vs_one_decisions_are_the_votes():
    rows, labels = blobs(60, n_classes=4)
    model = svc([RBF(0.3)], scaling=None, tol=1e-8).fit(rows, labels)
    expected = SVC(gamma=0.3, tol=1e-8).fit(rows, labels).decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


@pytest.mark.parametrize("labels", [y3, y3 == 1])
def test_probabilities_follow_the_decisions(labels):
    model = svc(loss="logistic", multi_class="ovr").fit(X3, labels)
    odds = 1 / (1 + np.exp(-model.decision_function(X)))
    odds = np.c_[1 - odds, odds] if odds.ndim == 1 else odds
    assert_allclose(model.predict_proba(X), odds / odds.sum(axis=1, keepdims=True))
    assert not hasattr(svc(), "predict_proba")
    assert not hasattr(svc(loss="logistic").fit(X3, y3), "predict_proba")


def test_the_learned_kernel_serves_other_estimators():
    model = svc(MIXED, p=2, tol=1e-8).fit(X, y)
    kernel = pickle.loads(pickle.dumps(model.kernel_))
    found = SVC(kernel=kernel, tol=1e-8).fit(X, y).decision_function(X3)
    assert_allclose(found, model.decision_function(X3), atol=2e-3)
    gram = mixed_stack(X[:12]) @ (model.kernel_weights_ / model.kernel_scales_)
    expected = KernelPCA(2, kernel="precomputed").fit_transform(gram)
    assert_allclose(KernelPCA(2, kernel=kernel).fit_transform(X[:12]), expected, atol=1e-9)
    with pytest.raises(ValueError, match="learned on columns 5; got 4"):
        kernel(X[:, :4])


def test_pipeline():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), svc())
    pipeline.set_params(multikernelsvc__kernels=[("v", "rbf", ["a", "c"])])
    pipeline.set_params(multikernelsvc__v__gamma=0.7)
    expected = decisions(svc([RBF(0.7)]), X[:, [0, 2]])
    assert_allclose(decisions(pipeline, 5 * TABLE + 2), expected, atol=5e-3)
    assert "MultiKernelSVC" in pipeline._repr_html_()


def test_calibration_equals_svcs():
    ours, theirs = svc([RBF(0.3)], scaling=None, tol=1e-8), SVC(gamma=0.3, tol=1e-8)
    found, expected = (
        CalibratedClassifierCV(model, ensemble=False, cv=KFold(3)).fit(X, y).predict_proba(X3)
        for model in (ours, theirs)
    )
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("kernels", "rows"), [("auto", X3), ("precomputed", mixed_stack(X3))])
def test_one_vs_rest_classifier_equals_separate_weights(kernels, rows):
    model = svc(kernels, multi_class="ovr", share_weights=False, tol=1e-7)
    expected = decisions(model, rows, y3)
    assert_allclose(decisions(OneVsRestClassifier(model), rows, y3), expected, atol=5e-3)
