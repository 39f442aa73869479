"""MultiKernelOneClassSVM."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, mixed_stack
from pytest import approx
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.svm import OneClassSVM

from skmkl import MultiKernelOneClassSVM
from skmkl.kernels import RBF

X = blobs(80)[0]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 80)


@pytest.mark.parametrize("nu", [0.05, 0.5])
@pytest.mark.parametrize("rank", [None, 80])
def test_one_kernel_reproduces_one_class_svm(nu, rank):
    ours = MultiKernelOneClassSVM([RBF(0.2)], nu=nu, tol=1e-9, approximation_rank=rank)
    theirs = OneClassSVM(gamma=0.2, nu=nu, tol=1e-9).fit(X, sample_weight=WEIGHTS)
    ours.fit(X, sample_weight=WEIGHTS)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=2e-4)
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X), atol=2e-4)


def norms_of(model, stack):
    rows, coef = model.support_, model.dual_coef_[0]
    return np.einsum("i,ijm,j->m", coef, stack[np.ix_(rows, rows)], coef) / model.kernel_scales_


@pytest.mark.parametrize("nu", [0.1, 1.0])
def test_one_class_gap_and_share_of_outliers(nu):
    stack = mixed_stack(X)
    model = MultiKernelOneClassSVM("precomputed", nu=nu, tol=1e-6).fit(stack)
    norms, scores = norms_of(model, stack), model.decision_function(stack)
    primal = (
        model.kernel_weights_ @ norms / 2 + np.maximum(-scores, 0).sum() - nu * 80 * model.offset_
    )
    assert primal == approx(-np.linalg.norm(norms) / 2, rel=1e-6)
    assert model.dual_coef_.sum() == approx(nu * 80) and (scores < 0).mean() <= nu


def test_default_one_class_sees_the_gap_between_clusters():
    rows = np.random.default_rng(0).normal(scale=0.3, size=(200, 2)) + np.tile(
        [[-3, 0], [3, 0]], (100, 1)
    )
    model = MultiKernelOneClassSVM(nu=0.1).fit(rows)
    assert list(model.predict([[-3, 0], [0, 0], [3, 0], [0, 5]])) == [1, -1, 1, -1]


@pytest.mark.parametrize(
    "n, width, nu, rank",
    [
        (100, 60, 0.1, None),
        (80, 1000, 0.2, None),
        (300, 2, 0.2, None),
        (200, 10, 0.5, None),
        (200, 10, 0.1, 200),
        (600, 10, 0.1, 60),
        (1200, 5, 0.05, None),
    ],
)
def test_auto_keeps_nu_for_new_rows(n, width, nu, rank):
    rows = np.random.default_rng(n).standard_t(5, size=(n + 2000, width))
    model = MultiKernelOneClassSVM(nu=nu, approximation_rank=rank, bound=None).fit(rows[:n])
    flagged = np.mean(model.predict(rows[n:]) < 0)
    assert flagged < 1.5 * nu and (
        flagged > 0.3 * nu or width > n
    )  # wide rows err on the safe side
    assert np.mean(model.predict(rows[:n]) < 0) <= nu and model.dual_gap_ <= model.tol


def test_auto_keeps_nu_when_rows_repeat():
    rows = np.random.default_rng(0).poisson(1.5, size=(3000, 3))
    model = MultiKernelOneClassSVM(nu=0.1).fit(rows[:500])
    assert 0.04 < np.mean(model.predict(rows[500:]) < 0) < 0.15


@pytest.mark.parametrize("width", [2, 30])
def test_auto_flags_the_outliers_among_its_training_rows(width):
    rows = np.random.default_rng(0).normal(size=(300, width))
    rows[:6] *= 8 / np.abs(rows[:6]).mean(axis=1, keepdims=True)
    assert (MultiKernelOneClassSVM(nu=0.1).fit_predict(rows)[:6] == -1).all()


def test_auto_ranks_rows_between_clusters_better_than_one_class_svm():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(8, 4))
    rows = centres[rng.integers(8, size=600)] + 0.15 * rng.normal(size=(600, 4))
    new, is_normal = np.r_[rows[300:], 0.7 * rng.normal(size=(300, 4))], np.arange(600) < 300
    ours, theirs = (
        roc_auc_score(is_normal, model.fit(rows[:300]).score_samples(new))
        for model in (MultiKernelOneClassSVM(nu=0.1), OneClassSVM(nu=0.1))
    )
    assert ours > max(0.95, theirs + 0.1)


def test_auto_does_not_depend_on_units_or_containers():
    rows = np.where(np.random.default_rng(0).random((80, 300)) < 0.3, X[:, :1], 0)
    model = MultiKernelOneClassSVM(nu=0.3, tol=1e-8)
    expected = model.fit(rows).decision_function(rows)
    units = 2.0 ** np.arange(-20, 10).repeat(10)
    for same in (rows * units + 1, sparse.csr_array(rows), pd.DataFrame(rows)):
        assert model.fit(same).decision_function(same) == approx(expected, abs=1e-4)


def test_auto_reads_levels_and_views():
    table = pd.DataFrame({"size": X[:, 0], "weight": X[:, 1], "kind": np.where(X[:, 0] > 0, *"ab")})
    views = [("pair", "auto", ["size", "kind"]), ("weight", RBF(), ["weight"])]
    model = MultiKernelOneClassSVM(views, nu=0.2).fit(table)
    new = pd.DataFrame({"size": 1.0, "weight": 0.0, "kind": ["a", "b"]})
    usual, unusual = model.decision_function(new)
    assert usual > unusual and list(model.view_importances_) == ["pair", "weight"]


@pytest.mark.parametrize("nu", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("rank", [None, 20])
def test_a_kernel_that_cannot_enclose_the_rows_is_refused(nu, rank):
    model = MultiKernelOneClassSVM("linear", nu=nu, approximation_rank=rank)
    with pytest.raises(ValueError, match="cannot enclose the rows"):
        model.fit(X)
    assert model.fit(X + 5).dual_gap_ <= model.tol
