"""The stages of a fit, with no estimator around them."""

import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectKBest
from sklearn.svm import SVC

from skmkl import MultiKernelSVC
from skmkl._data.schema import TableSchema
from skmkl._fit import sample as fit_sample
from skmkl._fit.fit import SearchResult, export_model, solve_sample
from skmkl._fit.sample import Rows, build_sample
from skmkl._fit.tasks import Classification, Params
from skmkl.kernels import RBF, Transformed

X, y = blobs(50)
ROWS = Rows(X, y, np.ones(50), TableSchema(5))
TASK = Classification(classes=np.arange(2), C=2.0)


def fit(params, start=None):
    return solve_sample(params, TASK, build_sample(params, TASK, ROWS), start)


def scores(fitted):
    return export_model(SearchResult(fitted))["_model"].scores(X, np.ravel, None)


def test_one_kernel_is_an_svc():
    fitted = fit(Params([RBF(0.3)], scaling=None, tol=1e-8))
    expected = SVC(C=2, gamma=0.3, tol=1e-8).fit(X, y).decision_function(X)
    assert_allclose(scores(fitted), expected, atol=1e-4)


def test_a_start_changes_the_work_and_not_the_optimum():
    params = Params(tol=1e-6)
    cold = fit(params)
    warm = solve_sample(params, TASK, cold.sample, start=cold)
    assert warm.objective == pytest.approx(cold.objective, rel=1e-5)
    assert warm.n_iter < cold.n_iter


@pytest.mark.parametrize("count", [0, 3])
def test_starting_weights_of_other_kernels_are_ignored(count):
    params = Params([RBF(0.3), "linear"])
    warm = fit(params, start=np.ones((1, count)))
    assert warm.objective == fit(params).objective


@pytest.mark.parametrize("kernels", [[RBF(0.3), "linear"], [Transformed(SelectKBest(k=2), "rbf")]])
def test_a_refit_is_the_fit_of_those_rows(kernels):
    subset = np.r_[5:40, 5:9]
    params = Params(kernels, tol=1e-8)
    whole = fit(params).sample
    factors = np.bincount(subset, minlength=len(y))
    again = solve_sample(params, TASK, whole.reweighted(factors).refitted())
    weights = factors[5:40]
    expected = MultiKernelSVC(kernels, C=2, tol=1e-8).fit(X[5:40], y[5:40], weights)
    assert_allclose(scores(again), expected.decision_function(X), atol=1e-3)


def test_a_search_and_its_final_fit_measure_the_kernels_once(monkeypatch):
    calls, scale = [], fit_sample.scale_kernels
    monkeypatch.setattr(fit_sample, "scale_kernels", lambda *a: calls.append(1) or scale(*a))
    MultiKernelSVC(C="auto", bound=None).fit(*blobs(100))
    assert len(calls) == 1
