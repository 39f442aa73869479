"""The draw, and what the wrappers pass to and from the estimator inside."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import chisquare
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from skmkl import CertifiedClassifier, CertifiedRegressor, MultiKernelSVC, MultiKernelSVCCV
from skmkl._certified.split import draw_split

X, y = make_classification(120, 5, random_state=0)
GROUPS, WEIGHTS = np.arange(120) // 4, np.linspace(0.1, 3, 120)
NAMES = list("abcde")


class Recorder(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, groups=None, sample_weight=None, option=None):
        self.X_, self.groups_, self.weights_, self.option_ = X, groups, sample_weight, option
        self.classes_ = np.unique(y)
        return self

    def predict(self, X, label=0):
        return np.full(X.shape[0], label)


def kept(model, values):
    return np.delete(values, model.holdout_, axis=0)


@pytest.mark.filterwarnings("ignore:The intervals are infinite")
@parametrize_with_checks(
    [
        CertifiedClassifier(LogisticRegression()),
        CertifiedClassifier(SVC(kernel="precomputed")),
        CertifiedRegressor(Ridge(alpha=0.01)),
    ],
    expected_failed_checks=lambda estimator: {
        f"check_sample_weight_equivalence_on_{kind}_data": "Repeating a row changes the draw."
        for kind in ("dense", "sparse")
    },
)
def test_common_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", [CertifiedClassifier(GaussianNB()), CertifiedRegressor(Ridge())])
def test_column_names(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


@pytest.mark.parametrize(
    ("n_rows", "holdout", "size"),
    [(100, "auto", 25), (20_000, "auto", 2000), (2, "auto", 1), (100, 0.07, 7), (100, 1, 1)],
)
def test_size_of_the_draw(n_rows, holdout, size):
    split = draw_split(np.arange(n_rows), False, holdout, 0)
    assert len(split.holdout) == size
    assert sorted([*split.train, *split.holdout]) == list(range(n_rows))


@pytest.mark.parametrize("groups", [None, ["a", "b", "b", "b", "c", "d"]])
def test_every_subset_is_equally_likely(groups):
    labels = np.arange(6) if groups is None else groups
    subsets = [str(draw_split(labels, groups is not None, 2, seed).holdout) for seed in range(900)]
    counts = np.unique(subsets, return_counts=True)[1]
    assert len(counts) == (15 if groups is None else 6)
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"holdout": 120}, {}, "none is left to fit on"),
        ({"holdout": 30}, {"groups": GROUPS}, "30 groups, and there are 30"),
        ({"holdout": 1.0}, {}, "holdout"),
        ({"holdout": 0}, {}, "holdout"),
        ({"holdout": True}, {}, "holdout"),
        ({"holdout": "half"}, {}, "holdout"),
        ({"delta": 0}, {}, "delta"),
        ({"estimator": Ridge()}, {}, "CertifiedRegressor"),
        ({"estimator": GaussianNB}, {}, "Pass an instance"),
        ({"estimator": None}, {}, "needs an estimator"),
        ({"estimator": StandardScaler()}, {}, "has no predict"),
        ({"estimator": GridSearchCV(SVC(), {}, cv=[(np.arange(99), [119])])}, {}, "row positions"),
        ({}, {"groups": np.zeros(120)}, "single group"),
        ({}, {"groups": GROUPS[1:]}, "one group label"),
        ({}, {"groups": np.r_[np.nan, GROUPS[1:]]}, "missing labels"),
        ({}, {"groups": [None, *"ab" * 59, "c"]}, "missing labels"),
        ({}, {"sample_weight": np.ones(90)}, "a weight for every row"),
        ({}, {"X": X[:1], "y": y[:1]}, "at least 2"),
        ({}, {"X": X[1:]}, "119 rows"),
        ({}, {"X": "text"}, "one item for each row"),
        ({}, {"X": pl.DataFrame(X).lazy()}, "collect"),
        ({}, {"X": np.full_like(X, np.nan)}, "NaN"),
        ({}, {"y": np.c_[y, y]}, "one target"),
        ({}, {"y": [None, *"ab" * 59, "a"]}, "Drop the rows that have no target"),
        ({}, {"y": np.ma.masked_equal(y, 0)}, "masked"),
        ({}, {"y": X[:, 0]}, "continuous"),
    ],
)
def test_a_failed_fit_names_its_cause_and_changes_nothing(settings, arguments, message):
    model = CertifiedClassifier(GaussianNB()).fit(X, y)
    before = dict(vars(model))
    vars(model).update(settings)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | arguments)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is before[name] for name in before if name not in settings)


def test_groups_and_weights_are_passed_by_keyword():
    with pytest.raises(TypeError, match="positional"):
        CertifiedClassifier(GaussianNB()).fit(X, y, WEIGHTS)


@pytest.mark.parametrize("model", [CertifiedClassifier(GaussianNB()), CertifiedRegressor(Ridge())])
@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csr_array])
def test_a_sparse_y_is_refused(model, convert):
    with pytest.raises((TypeError, ValueError), match="[Ss]parse"):
        model.fit(X, convert(y[:, None]))
    assert not hasattr(model, "estimator_")


def test_regressor_refuses_bad_settings():
    with pytest.raises(ValueError, match="coverage"):
        CertifiedRegressor(Ridge(), coverage=90).fit(X, y)
    with pytest.raises(ValueError, match="CertifiedClassifier"):
        CertifiedRegressor(GaussianNB()).fit(X, y)
    with pytest.raises(NotFittedError):
        CertifiedRegressor(Ridge()).predict_interval(X)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        sparse.coo_matrix,
        sparse.csc_array,
        lambda X: pd.DataFrame(X, columns=NAMES, index=np.arange(len(X))[::-1] // 2),
        lambda X: pl.DataFrame(X, schema=NAMES),
        lambda X: pa.table(dict(zip(NAMES, X.T, strict=True))),
    ],
)
def test_containers_of_rows(convert):
    expected = CertifiedClassifier(LogisticRegression()).fit(X, y)
    model = CertifiedClassifier(LogisticRegression()).fit(convert(X), y)
    assert model.bounds_ == expected.bounds_ and model.n_features_in_ == 5
    assert_allclose(model.predict_proba(convert(X)), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.array, pd.Series, pl.Series, pa.array, lambda v: pa.chunked_array([v])],
)
def test_containers_of_labels_groups_and_weights(convert):
    labels, groups = np.array(["no", "yes"])[y].tolist(), [f"g{g}" for g in GROUPS]
    expected = CertifiedClassifier(GaussianNB()).fit(
        X, labels, groups=groups, sample_weight=WEIGHTS
    )
    model = CertifiedClassifier(GaussianNB())
    model.fit(X, convert(labels), groups=convert(groups), sample_weight=convert(WEIGHTS.tolist()))
    assert model.bounds_ == expected.bounds_
    assert_array_equal(model.estimator_.theta_, expected.estimator_.theta_)


@pytest.mark.parametrize("convert", [list, tuple, pd.Series, pl.Series])
def test_texts(convert):
    texts = convert([f"{['bad', 'good'][label]} film {k}" for k, label in enumerate(y)])
    model = CertifiedClassifier(make_pipeline(CountVectorizer(), MultinomialNB())).fit(texts, y)
    assert model.generalization_bound_ == pytest.approx(1 - 0.05 ** (1 / 30))


def test_dask_arrays_stay_lazy():
    da = pytest.importorskip("dask.array")
    rows = da.from_array(X, chunks=(50, 5))
    filtered = rows[rows[:, 0] < np.inf]
    model = CertifiedClassifier(Recorder()).fit(filtered, da.from_array(y))
    assert isinstance(model.estimator_.X_, da.Array) and np.isnan(filtered.shape[0])
    assert_array_equal(model.estimator_.X_.compute(), kept(model, X))


def test_intervals_for_a_dask_array_are_lazy():
    da = pytest.importorskip("dask.array")

    class FirstColumn(Ridge):
        def predict(self, X):
            return X[:, 0]

    model = CertifiedRegressor(FirstColumn()).fit(X, y)
    assert_array_equal(
        model.predict_interval(da.from_array(X)).compute(), model.predict_interval(X)
    )


def test_a_refit_forgets_column_names():
    model = CertifiedClassifier(GaussianNB()).fit(pd.DataFrame(X, columns=NAMES), y)
    assert model.feature_names_in_.tolist() == NAMES
    assert not hasattr(model.fit(X, y), "feature_names_in_")


def test_methods_attributes_and_tags_follow_the_estimator():
    methods = ["predict_proba", "predict_log_proba", "decision_function", "score_samples"]
    for inner in SVC(), GaussianNB(), LogisticRegression():
        model = CertifiedClassifier(inner)
        offered = [name for name in methods if hasattr(inner, name)]
        assert [name for name in methods if hasattr(model, name)] == offered
        model.fit(X, y)
        assert [name for name in methods if hasattr(model, name)] == offered
        for name in offered:
            assert_array_equal(getattr(model, name)(X), getattr(model.estimator_, name)(X))
        assert model.score(X, y, WEIGHTS) == model.estimator_.score(X, y, WEIGHTS)
        assert not hasattr(inner, "classes_") and not hasattr(model, "feature_importances_")
    model = CertifiedClassifier(DecisionTreeClassifier()).fit(X, y)
    assert_array_equal(model.feature_importances_, model.estimator_.feature_importances_)
    assert get_tags(model).input_tags.allow_nan and not get_tags(model).classifier_tags.multi_label


def test_arguments_are_cut_to_the_training_rows():
    model = CertifiedClassifier(Recorder())
    model.fit(X, y, groups=GROUPS, sample_weight=WEIGHTS, option=[1, 2])
    assert_array_equal(model.estimator_.groups_, kept(model, GROUPS))
    assert_array_equal(model.estimator_.weights_, kept(model, WEIGHTS))
    assert model.estimator_.option_ == [1, 2] and model.predict(X, label=1).all()
    assert "unweighted" in model.bounds_.notes[-1]


def test_groups_reach_whatever_takes_them():
    model = CertifiedClassifier(make_pipeline(StandardScaler(), Recorder())).fit(
        X, y, groups=GROUPS
    )
    assert_array_equal(model.estimator_[-1].groups_, kept(model, GROUPS))
    search = GridSearchCV(GaussianNB(), {}, cv=GroupKFold(2))  # which fails without groups
    for inner in (
        search,
        make_pipeline(StandardScaler(), search),
        MultiKernelSVCCV("linear", Cs=1, ps=[1], cv=GroupKFold(2), bound=None),
    ):
        assert CertifiedClassifier(inner).fit(X, y, groups=GROUPS).bounds_.n_groups == 8
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CertifiedClassifier(GridSearchCV(GaussianNB(), {}, cv=2)).fit(X, y, groups=GROUPS)


@config_context(enable_metadata_routing=True)
def test_metadata_routing():
    inner = (
        Recorder().set_fit_request(groups=False, sample_weight="w").set_predict_request(label=True)
    )
    model = CertifiedClassifier(inner.set_score_request(sample_weight=True))
    model.fit(X, y, groups=GROUPS, w=WEIGHTS)
    assert model.estimator_.groups_ is None and model.predict(X, label=1).all()
    assert_array_equal(model.estimator_.weights_, kept(model, WEIGHTS))
    assert model.score(X, y, WEIGHTS) == pytest.approx(np.average(y == 0, weights=WEIGHTS))
    with pytest.raises(ValueError, match="set_fit_request"):
        CertifiedClassifier(Recorder().set_fit_request(sample_weight=None)).fit(
            X, y, sample_weight=WEIGHTS
        )

    model = CertifiedClassifier(GridSearchCV(GaussianNB(), {}, cv=GroupKFold(2)))
    outer = cross_validate(
        model, X, y, cv=GroupKFold(3), params={"groups": GROUPS}, return_estimator=True
    )
    assert [fitted.bounds_.n_groups for fitted in outer["estimator"]] == [5, 5, 5]


def test_a_search_around_the_wrapper():
    search = GridSearchCV(CertifiedClassifier(SVC()), {"estimator__C": [1e-4, 1]}, cv=2)
    assert search.fit(X, y, sample_weight=WEIGHTS).best_estimator_.estimator_.C == 1


def test_a_precomputed_gram_gives_the_model_of_the_features(monkeypatch):
    monkeypatch.setattr("skmkl._certified.wrapper.mixed_seed", lambda seed, *rows: seed)
    gram, expected = X @ X.T, CertifiedClassifier(SVC(kernel="linear"))
    model = CertifiedClassifier(SVC(kernel="precomputed")).fit(gram, y)
    assert model.bounds_.recall == expected.fit(X, y).bounds_.recall
    assert_allclose(model.decision_function(gram[:7]), expected.decision_function(X[:7]))
    assert_array_equal(cross_val_score(model, gram, y), cross_val_score(expected, X, y))
    assert model.n_features_in_ == 120
    with pytest.raises(ValueError, match="90 features.*expecting 120"):
        model.predict(gram[:, :90])
    with pytest.raises(ValueError, match="square"):
        model.fit(X, y)


def test_a_stack_of_grams():
    stack = np.stack([X @ X.T, (1 + X @ X.T) ** 2], axis=-1)
    inner = MultiKernelSVC("precomputed", bound=None)
    model = CertifiedClassifier(inner).fit(stack, y)
    train = kept(model, np.arange(120))
    inner.fit(stack[train][:, train], y[train])
    assert_array_equal(
        model.decision_function(stack[:9]), inner.decision_function(stack[:9, train])
    )
    assert model.view_importances_ == inner.view_importances_
    search = GridSearchCV(model, {"estimator__C": [0.1, 1]}, cv=2, error_score="raise")
    assert search.fit(stack, y).score(stack, y) > 0.8
    model = CertifiedClassifier(GridSearchCV(inner, {"C": [0.1, 1]}, cv=2)).fit(stack, y)
    assert model.score(stack, y) > 0.8
