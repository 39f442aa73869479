"""What BoundScorer makes of the rows that it is given."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import beta
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import make_moons
from sklearn.decomposition import PCA
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, learning_curve
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skmkl import BoundScorer, CertifiedClassifier, FullSampleSplit, MultiKernelSVC
from skmkl.kernels import Transformed

X, y = make_moons(120, noise=0.2, random_state=0)
X_NEW, Y_NEW = make_moons(200, noise=0.2, random_state=1)
GUARANTEE = BoundScorer("generalization")


def svc(**options):
    return MultiKernelSVC(n_draws=2, **options)


def search(estimator, grid):
    return GridSearchCV(estimator, grid, scoring=BoundScorer(), cv=FullSampleSplit())


def noise(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)), np.arange(n) % 2


def limit(model, rows, labels):
    errors = (model.predict(rows) != labels).sum()
    return beta.ppf(0.95, errors + 1, len(labels) - errors)


class Interpolator(BaseEstimator):
    """Adds rows between those of class 1, as SMOTE does."""

    def fit_resample(self, X, y):
        ends = np.random.default_rng(0).choice(np.flatnonzero(y), (2, (y == 0).sum()))
        return np.r_[X, X[ends].mean(axis=0)], np.r_[y, y[ends[0]]]


class Dropper(BaseEstimator):
    """Keeps a random half of the rows, and says which."""

    def fit_resample(self, X, y):
        self.sample_indices_ = np.random.default_rng(0).permutation(len(y))[: len(y) // 2]
        return X[self.sample_indices_], y[self.sample_indices_]


class Resampling(Pipeline):
    """A Pipeline whose first step is a resampler, as in imbalanced-learn."""

    def fit(self, X, y):
        Pipeline(self.steps[1:]).fit(*self.steps[0][1].fit_resample(X, y))
        return self

    def predict(self, X):
        return Pipeline(self.steps[1:]).predict(X)

    def __getitem__(self, index):
        return self.steps[index][1]


@pytest.mark.parametrize(
    "model",
    [
        search(svc(), {"C": [0.1, 1]}),
        search(make_pipeline(StandardScaler(), svc()), {}),
        search(CertifiedClassifier(DecisionTreeClassifier(random_state=0)), {}),
    ],
)
def test_a_search_scores_unseen_rows_by_their_error(model):
    model.fit(X, y)
    is_wrong = model.predict(X_NEW) != Y_NEW
    assert model.score(X, y) == model.best_score_
    assert model.score(X_NEW, Y_NEW) == approx(-is_wrong.mean())
    assert model.score(X_NEW, 1 - Y_NEW) == approx(is_wrong.mean() - 1)
    assert model.score(X, 1 - y) < -0.8
    weights = np.arange(200.0)
    assert BoundScorer()(model, X_NEW, Y_NEW, weights) == approx(-weights @ is_wrong / 19_900)


def test_the_tools_of_scikit_learn_get_the_error():
    model = search(svc(), {"C": [1]})
    accuracies = cross_val_score(model, X, y, cv=2, scoring="accuracy")
    assert cross_val_score(model, X, y, cv=2) == approx(accuracies - 1)
    curve = learning_curve(svc(), X, y, cv=2, train_sizes=[1.0], scoring=BoundScorer())
    assert curve[2][0] == approx(accuracies - 1)
    model.fit(X, y)
    ours, theirs = (
        permutation_importance(model, X_NEW, Y_NEW, scoring=scoring, n_repeats=1, random_state=0)
        for scoring in (None, "accuracy")
    )
    assert ours.importances == approx(theirs.importances) and ours.importances.min() > 0.05


def test_labels_in_another_order_are_refused():
    model = svc().fit(pd.DataFrame(X), y)
    with pytest.raises(ValueError, match="another order"):
        BoundScorer()(model, pd.DataFrame(X_NEW), pd.Series(Y_NEW)[::-1])


@pytest.mark.parametrize("steps", [[], [("pca", PCA(10, svd_solver="randomized", random_state=0))]])
@pytest.mark.parametrize("resampler", [Interpolator(), Dropper()])
def test_a_resampler_has_read_the_labels(resampler, steps):
    (rows, _), (new, _) = noise(160, 40), noise(1000, 40, seed=1)
    labels, new_labels = np.arange(160) % 4 == 0, np.arange(1000) % 4 == 0
    model = clone(Resampling([("resampler", resampler), *steps, ("svc", svc(C=10))]))
    model.fit(rows, labels)
    error = np.mean(model.predict(new) != new_labels)
    assert BoundScorer()(model, rows, labels) == approx(-error, abs=0.08)
    assert BoundScorer()(model, new, new_labels) == approx(-error)
    assert GUARANTEE(model, new, new_labels) == approx(-limit(model, new, new_labels))
    with pytest.raises(ValueError, match=type(resampler).__name__):
        GUARANTEE(model, rows, labels)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), svc()),
        make_pipeline(StandardScaler(), PCA(5, svd_solver="randomized", random_state=0), svc()),
        make_pipeline(PCA(5, svd_solver="randomized", random_state=0), CertifiedClassifier(svc())),
        svc(kernels=Transformed(StandardScaler())),
    ],
)
def test_a_step_that_saw_the_rows_needs_held_out_ones_for_a_guarantee(model):
    """The new rows have the training rows' labels, in the same order."""
    (rows, labels), (new, _) = noise(100, 60), noise(100, 60, seed=1)
    model.fit(rows, labels)
    assert GUARANTEE(model, new, labels) == approx(-limit(model, new, labels))
    for given in (rows, labels), ():
        with pytest.raises(ValueError, match="(StandardScaler|PCA).*CertifiedClassifier"):
            GUARANTEE(model, *given)
    assert BoundScorer()(model, rows, labels) == BoundScorer()(model) < -0.3
    assert -10 < BoundScorer("pac_bayes")(model, rows, labels) < -0.5


def test_a_plain_search_of_a_pipeline_selects_by_the_guarantee():
    pipeline, grid = make_pipeline(StandardScaler(), svc()), {"multikernelsvc__C": [1e-5, 1]}
    found = GridSearchCV(pipeline, grid, scoring=GUARANTEE, cv=KFold(2), error_score="raise")
    assert found.fit(X, y).best_index_ == 1 and -0.3 < found.best_score_ < 0


def test_copies_of_training_rows_are_not_unseen():
    rows, labels = noise(60, 10)
    drawn = np.random.default_rng(0).integers(60, size=300)
    train, test = drawn[:200], drawn[200:]
    model = svc(C=100).fit(rows[train], labels[train])
    assert model.score(rows[test], labels[test]) > 0.9
    assert BoundScorer()(model, rows[test], labels[test]) == -model.bounds_.span < -0.3
    with pytest.raises(ValueError, match="copies of them"):
        BoundScorer("holdout")(model, rows[test], labels[test])


def test_copies_do_not_tighten_the_holdout_bound():
    model, scorer = svc().fit(X, y), BoundScorer("holdout")
    once = scorer(model, X_NEW[:40], Y_NEW[:40])
    assert scorer(model, np.tile(X_NEW[:40], (9, 1)), np.tile(Y_NEW[:40], 9)) == once


def test_new_rows_that_repeat_by_chance_are_unseen():
    rng = np.random.default_rng(0)
    rows = rng.integers(3, size=(400, 2))
    labels = (rows[:, 0] == 1) ^ (rng.random(400) < 0.1)
    model = svc().fit(rows[:200], labels[:200])
    new = rows[200:], labels[200:]
    assert BoundScorer()(model, *new) == approx(model.score(*new) - 1)
    assert BoundScorer("holdout")(model, *new) == approx(-limit(model, *new))


def test_near_copies_get_no_guarantee():
    subjects = np.arange(400) // 10
    rows = noise(40, 10)[0][subjects] + 0.01 * noise(400, 10, seed=1)[0]
    train = np.arange(400) % 10 > 0
    model = svc().fit(rows[train], subjects[train] % 2)
    for scorer in GUARANTEE, BoundScorer("holdout"):
        with pytest.raises(ValueError, match="near copies"):
            scorer(model, rows[~train], subjects[~train] % 2)
