"""On labels that are noise, no figure may claim to have learned anything."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectFromModel, SelectKBest, VarianceThreshold, f_classif
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler, TargetEncoder

from skmkl import (
    BoundScorer,
    CertifiedClassifier,
    FullSampleSplit,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVCCV,
)
from skmkl._validation.held_out import shuffled
from skmkl.kernels import Kernel, Linear, PerFeature, Transformed

pytestmark = pytest.mark.no_cover


def noise(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)), np.arange(n) % 2


class Picky(Kernel):
    """A user's kernel that selects columns by y."""

    positive_definite = True

    def fit(self, X, y=None, sample_weight=None):
        self.columns_ = np.argsort(-f_classif(X, y)[0])[:20]
        return self

    def evaluate(self, A, B):
        return A[:, self.columns_] @ B[:, self.columns_].T


class Priced(Picky):
    description_length = 20 * np.log(2000)


class Declared(Picky):
    uses_labels = True


class PricedAndDeclared(Priced):
    uses_labels = True


class Innocent(Linear):
    uses_labels = False

    def fit(self, X, y=None, sample_weight=None):
        return super().fit(X)


class Doubled(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class Chooser(Doubled):
    def fit(self, X, y):
        self.columns_ = np.argsort(-f_classif(X, y)[0])[:20]
        return self

    def transform(self, X):
        return X[:, self.columns_]


GENE_SETS = [(f"set {k}", "linear", list(range(5 * k, 5 * k + 5))) for k in range(100)]


@pytest.mark.parametrize(
    "model, width",
    [
        (MultiKernelSVC(PerFeature("linear")), 300),
        (MultiKernelSVC(GENE_SETS), 500),
        (MultiKernelSVC(GENE_SETS, p=2, kernel_weighting="alignment"), 500),
        (GaussianWidthSVC(family="per_feature", C=1.0), 150),
        (MultiKernelSVC(Transformed(SelectKBest(k=20))), 2000),
        (MultiKernelSVC(Transformed(Chooser())), 2000),
        (MultiKernelSVC(Picky()), 2000),
        (MultiKernelSVC(Priced(), approximation_rank=30), 2000),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_the_estimate_comes_from_folds_where_the_span_is_unsound(model, width):
    report = model.fit(*noise(100, width)).bounds_
    assert report.span_method == "folds" and "refits on folds" in repr(report)
    assert 0.35 < report.span < 0.7
    assert report.generalization_bound > 0.5


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC(),
        MultiKernelSVC(GENE_SETS, p=2),
        MultiKernelSVC(GENE_SETS, kernel_weighting="uniform"),
        MultiKernelSVC(Transformed(StandardScaler())),
        MultiKernelSVC(Innocent()),
    ],
)
def test_the_span_stays_where_it_is_sound(model):
    report = model.fit(*noise(100, 500)).bounds_
    assert report.span_method == "span" and report.span > 0.35


def test_the_estimate_by_folds_is_the_error_of_refits():
    X, y = make_moons(90, noise=0.4, random_state=0)
    model = MultiKernelSVC(Transformed(SelectKBest(k=1), "rbf"), tol=1e-2)
    report = model.fit(X, y).bounds_
    loo = np.mean(
        [
            MultiKernelSVC("rbf", bound=None)
            .fit(np.delete(X, i, 0)[:, [1]], np.delete(y, i))
            .predict(X[[i]][:, [1]])[0]
            != y[i]
            for i in range(90)
        ]
    )
    assert report.span == pytest.approx(loo, abs=0.06)
    order = np.random.default_rng(0).permutation(90)
    assert model.fit(X[order], y[order]).bounds_.span == pytest.approx(report.span, abs=1e-6)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 99))
@settings(max_examples=50, deadline=None, derandomize=True)
def test_folds_are_even_within_each_class(labels, seed):
    y = np.array(labels)
    folds = np.argsort(shuffled(y, seed)) % 5
    for rows in [y >= 0, *(y == label for label in set(labels))]:
        assert np.ptp(np.bincount(folds[rows], minlength=5)) <= 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")
def test_the_only_row_of_a_class_counts_as_wrong():
    model = MultiKernelSVC(Transformed(Chooser())).fit(noise(8, 30)[0], np.arange(8) == 0)
    assert 1 / 8 <= model.bounds_.span < 2 / 8


@pytest.mark.parametrize(
    "kernel, cv", [(Priced(), 5), (Picky(), "span"), (PerFeature("linear"), "span")]
)
def test_a_search_finds_nothing_in_noise(kernel, cv):
    search = MultiKernelSVCCV(kernel, Cs=[1.0], cv=cv, bound=None).fit(*noise(100, 400))
    assert search.best_score_ < 0.65


@pytest.mark.parametrize(
    "transformer, uses_labels",
    [
        (SelectKBest(k=2), True),
        (SelectFromModel(LogisticRegression()), True),
        (LinearDiscriminantAnalysis(), True),
        (PLSRegression(1), True),
        (make_pipeline(StandardScaler(), SelectKBest(k=2)), True),
        (make_column_transformer((SelectKBest(k=1), [0, 1]), remainder="passthrough"), True),
        (make_pipeline(StandardScaler(), VarianceThreshold()), False),
        (FrozenEstimator(SelectKBest(k=2).fit(*noise(20, 4, seed=1))), False),
    ],
)
def test_a_transformer_that_learns_from_labels_gives_a_bound_of_one(transformer, uses_labels):
    X, y = noise(300, 4)
    X[:, 0] += 6 * y
    assert Transformed(transformer).fit(X, y).uses_labels is uses_labels
    report = MultiKernelSVC(Transformed(transformer), C=0.1).fit(X, y).bounds_
    assert np.isinf(report.pac_bayes) == uses_labels
    assert (report.generalization_bound < 1) is isinstance(transformer, FrozenEstimator)
    assert not uses_labels or "labels" in report.reason and "CertifiedClassifier" in report.reason


def test_a_kernel_that_reads_the_labels_must_state_its_penalty():
    X, y = noise(60, 30)
    assert "Declared learned from" in MultiKernelSVC(Declared()).fit(X, y).bounds_.reason
    assert np.isfinite(MultiKernelSVC(PricedAndDeclared()).fit(X, y).bounds_.unclipped)
    undeclared = MultiKernelSVC(Picky()).fit(X, y).bounds_
    assert "Picky" in undeclared.unmet[0] and "uses_labels" in undeclared.reason


def test_an_unmet_condition_withholds_the_guarantee():
    X, y = make_moons(400, noise=0.1, random_state=0)
    frozen = FrozenEstimator(StandardScaler().fit(make_moons(50, random_state=1)[0]))
    for transformer in frozen, FunctionTransformer(np.tanh), Normalizer(), Doubled():
        assert MultiKernelSVC(Transformed(transformer)).fit(X, y).bounds_.unmet == ()
    model = MultiKernelSVC(Transformed(StandardScaler()), C=0.1).fit(X, y)
    report = model.bounds_
    assert model.generalization_bound_ == float(report.at(0.5)) == 1 and report.pac_bayes < 0.5
    assert "the fitted StandardScaler" in report.reason and "CertifiedClassifier" in report.reason
    assert repr(report).count("no guarantee") == 4
    assert "Not met here: the fitted StandardScaler" in repr(report).splitlines()[0]


def test_a_bound_no_better_than_guessing_points_to_the_wrapper():
    X, y = make_moons((380, 20), noise=0.1, random_state=0)
    report = MultiKernelSVC(C=0.1).fit(X, y).bounds_
    assert report.baseline == pytest.approx(0.05) and 0.05 < report.generalization_bound < 1
    assert "too loose to be useful" in repr(report) and "CertifiedClassifier" in repr(report)
    tight = MultiKernelSVC(C=0.1).fit(*make_moons(600, noise=0.1, random_state=0)).bounds_
    assert tight.generalization_bound < 0.5 and "too loose" not in repr(tight)


def test_one_huge_cell_merges_no_rows():
    X, y = noise(400, 5)
    X[0, 0] = 99999999
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the solver may not reach tol on such a Gram
        model = MultiKernelSVC("precomputed", scaling=None, max_iter=3).fit((X @ X.T)[..., None], y)
    assert model.generalization_bound_ > 0.5 and model.bounds_.span > 0.35


def test_groups_of_near_copies_give_a_bound_of_one_and_a_true_estimate():
    groups = np.arange(320) // 20
    X = noise(16, 30)[0][groups] + 0.01 * noise(320, 30)[0]
    search = MultiKernelSVCCV(Cs=[1.0], ps=[1.0], cv=GroupKFold(4))
    report = search.fit(X, groups % 2, groups=groups).bounds_
    assert report.generalization_bound == 1 and "group" in report.reason
    assert report.span > 0.25
    distinct = noise(320, 30)[0]
    assert search.fit(distinct, groups % 2, groups=np.arange(320)).bounds_.obstacle is None


@pytest.mark.parametrize("options", [{}, {"missing": "ignore_view"}, {"approximation_rank": 60}])
def test_a_target_encoder_is_cross_fitted(options):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=900)
    table = pd.DataFrame({"id": rng.integers(400, size=900), "x": rng.normal(2.5 * y)})
    kernels = [("id", Transformed(TargetEncoder(), "rbf"), ["id"]), ("x", "rbf", ["x"])]
    weights = np.arange(500) % 10 > 0
    model = MultiKernelSVC(kernels, **options).fit(table[:500], y[:500], sample_weight=weights)
    assert model.view_importances_["id"] < 0.15
    assert model.score(table[500:], y[500:]) > 0.84
    assert model.generalization_bound_ == 1
    assert b"_training_output" not in pickle.dumps(model)


def test_a_transformer_gets_the_labels_or_if_it_needs_numbers_their_positions():
    X, y = noise(60, 4)
    X[:, 0] += 5 * y
    labels = np.array(["no", "yes"])[y]
    weighted = SelectFromModel(LogisticRegression(class_weight={"no": 1, "yes": 3}))
    for kernel in Transformed(weighted), PerFeature(Transformed(weighted)):
        assert MultiKernelSVC(kernel, bound=None).fit(X, labels).score(X, labels) > 0.9
    assert MultiKernelSVC(Transformed(PLSRegression(1))).fit(X, labels).score(X, labels) > 0.9
    with pytest.raises(ValueError, match="n_components"):
        MultiKernelSVC(Transformed(LinearDiscriminantAnalysis(n_components=3))).fit(X, labels)


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_a_step_gets_the_weights_as_it_requests(wanted, nested):
    X, weights = np.array([[0.0], [4.0]]), np.array([3.0, 1.0])
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=wanted)
        kernel = Transformed(make_pipeline(scaler) if nested else scaler).fit(X, None, weights)
    fitted = kernel.transformer_[0] if nested else kernel.transformer_
    assert fitted.mean_ == (1.0 if wanted else 2.0)


@pytest.mark.parametrize("step", [SelectKBest(k=20), Chooser()])
def test_the_scorer_refits_a_pipeline_with_a_supervised_step(step):
    X, y = noise(200, 2000)
    pipeline = make_pipeline(step, MultiKernelSVC()).fit(X[:100], y[:100])
    assert pipeline[-1].bounds_.span < 0.25
    assert BoundScorer()(pipeline, X[:100], y[:100]) < -0.35
    assert BoundScorer()(FrozenEstimator(pipeline), X[:100], y[:100]) < -0.35
    held_out = 1 - pipeline.score(X[100:], y[100:])
    assert BoundScorer()(pipeline, X[100:], y[100:]) == pytest.approx(-held_out)
    with pytest.raises(ValueError, match="Give it the rows"):
        BoundScorer()(pipeline)


def test_the_scorer_knows_training_rows_after_cross_fitting():
    X, y = np.arange(200)[:, None], np.random.default_rng(0).integers(2, size=200)
    pipeline = make_pipeline(TargetEncoder(), MultiKernelSVC("rbf")).fit(X, y)
    assert BoundScorer()(pipeline, X, y) < -0.35
    assert BoundScorer("pac_bayes")(pipeline, X, y) < -1e9
    for criterion in "generalization", "holdout":
        with pytest.raises(ValueError, match="given training rows"):
            BoundScorer(criterion)(pipeline, X, y)


@pytest.mark.parametrize("criterion", ["span", "generalization", "pac_bayes", "holdout"])
def test_the_scorer_looks_through_stateless_steps_and_freezing(criterion):
    X, y = make_moons(200, noise=0.2, random_state=0)
    scorer = BoundScorer(criterion)
    expected = scorer(MultiKernelSVC().fit(2 * X[:100], y[:100]), 2 * X[100:], y[100:])
    pipeline = make_pipeline(Doubled(), MultiKernelSVC()).fit(X[:100], y[:100])
    assert scorer(pipeline, X[100:], y[100:]) == expected
    assert scorer(FrozenEstimator(pipeline), X[100:], y[100:]) == expected


def test_a_search_selects_among_wrapped_candidates_by_their_guarantee():
    X, y = make_moons(300, noise=0.2, random_state=0)
    search = GridSearchCV(
        CertifiedClassifier(MultiKernelSVC()),
        {"estimator__C": [1e-5, 1.0]},
        scoring=BoundScorer("generalization", n_candidates=2),
        cv=FullSampleSplit(),
    ).fit(X, y)
    best = search.best_estimator_
    assert best.estimator.C == 1.0
    assert -search.best_score_ == best.bounds_.at(n_candidates=2).generalization_bound
    assert BoundScorer("generalization")(search) == search.best_score_
    assert BoundScorer()(best) == -best.bounds_.holdout_error
    assert BoundScorer("chaos")(best) == -best.estimator_.bounds_.chaos
