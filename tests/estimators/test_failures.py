"""Threads, refits, and failed and interrupted fits."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from every_estimator import with_bounds as make
from helpers import AUTO, ESTIMATORS, blobs, scores_of
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from threadpoolctl import threadpool_info

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF

pytestmark = pytest.mark.filterwarnings("ignore:The best width")
X, y = blobs(40)
OTHER = blobs(45, n_classes=3, seed=1, n_features=4)


def test_fits_from_several_threads():
    kernels = ["auto", RBF(), ("pair", "linear", [0, 1])]

    def fit(task):
        cls, (rows, labels) = task
        own = {name: kernels for name in ("kernels", "views") if name in cls().get_params()}
        model = make(cls, **own).fit(rows, labels)
        return np.append(scores_of(model)(rows), getattr(model, "chaos_complexity_", 0))

    tasks = [(cls, data) for cls in ESTIMATORS for data in ((X, y), OTHER)]
    expected = [fit(task) for task in tasks]
    limits = [pool["num_threads"] for pool in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(fit, tasks), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-9)
    assert [pool["num_threads"] for pool in threadpool_info()] == limits


def test_one_model_predicts_from_several_threads():
    model = MultiKernelSVC(bound=None).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model.decision_function, np.split(X, 20)))
    assert_allclose(np.concatenate(found), model.decision_function(X), atol=1e-12)


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt, UserWarning])
def test_a_failed_fit_changes_nothing(cls, failure, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    table, (rows, labels) = pd.DataFrame(X, columns=list("abcde")), OTHER
    settings = {"bound": None}
    if cls in AUTO:  # "table" takes gaps
        settings["views"] = "rbf"
    fitted, fresh = make(cls, **settings).fit(table, y), make(cls, **settings)
    before, state = scores_of(fitted)(table), dict(vars(fitted))
    if failure is KeyboardInterrupt:  # after the solver, while the model is being made
        monkeypatch.setattr("skmkl._fit.fit._view_variances", interrupt)
    elif failure is UserWarning:  # a warning at the very end that is made an error
        monkeypatch.setattr("skmkl._estimators.base.data_warnings", lambda *_: [UserWarning()])
    else:  # an error before the solver
        rows = rows * [1, 1, 1, np.nan]
    for model in (fitted, fresh):
        with warnings.catch_warnings(), pytest.raises(failure):
            warnings.simplefilter("error")
            model.fit(rows, labels)
    assert vars(fitted).keys() == state.keys()
    assert all(getattr(fitted, name) is value for name, value in state.items())
    assert_array_equal(scores_of(fitted)(table), before)
    assert vars(fresh).keys() == fresh.get_params(deep=False).keys()
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def test_an_interrupt_in_a_kernel_is_not_disguised():
    def kernel(A, B):
        raise KeyboardInterrupt

    limits = [pool["num_threads"] for pool in threadpool_info()]
    with pytest.raises(KeyboardInterrupt):
        MultiKernelSVC([kernel]).fit(X, y)
    assert [pool["num_threads"] for pool in threadpool_info()] == limits


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_a_refit_keeps_nothing_of_the_last(cls):
    model = make(cls).fit(pd.DataFrame(X, columns=list("abcde")), y)
    fresh = make(cls, bound=None).fit(*OTHER)
    assert vars(model.set_params(**fresh.get_params()).fit(*OTHER)).keys() == vars(fresh).keys()
    assert_array_equal(scores_of(model)(OTHER[0]), scores_of(fresh)(OTHER[0]))
