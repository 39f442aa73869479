"""How many threads a fit takes, how they share its work, and that they change no result."""

import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
from helpers import blobs
from joblib import Parallel, cpu_count, delayed, parallel_config
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from threadpoolctl import threadpool_limits

from skmkl import AutoKernelClassifier, AutoKernelRegressor, GaussianWidthSVC, MultiKernelSVC
from skmkl._utils import symmetric, threads
from skmkl._utils.threads import count_threads, in_threads, matrix_product, use_cores


@pytest.fixture
def eight_cores(monkeypatch):
    """The process seems to be allowed eight cores, whatever the machine has."""
    monkeypatch.setattr(threads, "_cpu_count", lambda only_physical_cores=False: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with threadpool_limits(8, "openmp"):
        yield


@pytest.mark.parametrize(
    ("n_jobs", "count"), [(None, 8), (1, 1), (3, 3), (99, 8), (-2, 7), (-99, 1)]
)
def test_the_number_of_threads(eight_cores, n_jobs, count):
    assert count_threads(n_jobs) == count


def test_the_default_obeys_limits_that_a_number_overrides(eight_cores, monkeypatch):
    with parallel_config(n_jobs=5):
        assert (count_threads(None), count_threads(6)) == (5, 6)
    with threadpool_limits(3):
        assert (count_threads(None), count_threads(6)) == (3, 6)
    for value, count in ("2", 2), ("4,2", 4), ("", 8), ("many", 8), ("0", 8):
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert (count_threads(None), count_threads(6)) == (count, 6)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_the_workers_of_a_parallel_search_share_the_cores(monkeypatch, backend):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    counts = Parallel(2, backend)(delayed(count_threads)(None) for _ in range(2))
    assert sum(counts) <= max(cpu_count(), 2)


def test_a_search_of_one_job_leaves_its_fits_all_the_cores(eight_cores):
    assert Parallel()(delayed(count_threads)(None) for _ in range(2)) == [8, 8]


def test_threads_keep_the_order_and_the_callers_settings(eight_cores):
    both = threading.Barrier(2, timeout=60)

    def work(k):
        both.wait()
        return k, get_config()["working_memory"], np.geterr()["under"]

    backend, config = parallel_config(prefer="processes"), config_context(working_memory=7)
    with backend, config, use_cores(2), np.errstate(under="raise"):
        assert in_threads(work, range(4), 1e9) == [(k, 7, "raise") for k in range(4)]


@pytest.mark.parametrize("n_jobs", [2, 5])
@pytest.mark.parametrize("busy", [0, 1])
def test_an_inner_map_gets_every_idle_thread_and_no_more(eight_cores, n_jobs, busy):
    everyone = threading.Barrier(n_jobs, timeout=60)

    def inner(_):
        everyone.wait()
        return threading.get_ident()

    with use_cores(n_jobs):
        found = in_threads(
            lambda k: in_threads(inner, range(4 * n_jobs * (k == busy)), 1e9), [0, 1], 1e9
        )
    assert len(set(found[busy])) == n_jobs


def test_an_error_in_any_thread_is_raised(eight_cores):
    with use_cores(3), pytest.raises(ZeroDivisionError):
        in_threads(lambda k: 1 / (k - 5), range(20), 1e9)


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_drops_the_items_that_have_not_started(eight_cores, failure):
    started = []

    def work(k):
        started.append(k)
        if k == 0:
            raise failure
        time.sleep(0.1)

    with pytest.raises(failure), use_cores(2):
        in_threads(work, range(300), 1e9)
    assert len(started) < 300


def test_an_interruption_stops_a_long_item_of_another_thread(eight_cores):
    has_started, n_steps = threading.Event(), []

    def interrupted():
        has_started.wait(60)
        raise KeyboardInterrupt

    def long():
        has_started.set()
        for _ in range(3000):
            n_steps.extend(in_threads(time.sleep, [0.01], 0))

    with pytest.raises(KeyboardInterrupt), use_cores(2):
        threads.side_by_side(interrupted, long, work=1e9)
    assert len(n_steps) < 3000


@pytest.mark.parametrize("shape", [(50, 9001), (9001, 50)])
def test_products_in_parts(shape):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(120, shape[0])), rng.normal(size=shape)
    with use_cores(2):
        np.testing.assert_allclose(matrix_product(left, right), left @ right, atol=1e-10)


@pytest.mark.parametrize("size", [1, 2, 150, 151, 333])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_symmetric_routines_agree_with_numpy(size, dtype, error):
    left, right = np.random.default_rng(0).normal(size=(2, 3, size)).astype(dtype) / size**0.5
    expected = np.eye(size) + 2 * left.T @ left + 0.1 * (left.T @ right + right.T @ left)
    matrix = np.eye(size, dtype=dtype, order="F")
    symmetric.add_square(matrix, 2, left)
    symmetric.add_square(matrix, 5, left[:0])
    symmetric.add_cross_products(matrix, left, 0.1 * right)
    root = symmetric.inverse_factor(matrix)
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(expected), atol=error)
    np.testing.assert_allclose(symmetric.inverse(matrix), np.linalg.inv(expected), atol=error)
    with pytest.raises(ValueError, match="Fortran"):
        symmetric.add_square(np.eye(size + 1, dtype=dtype), 1, np.ones((1, size + 1), dtype))


SMALL_TABLES = {"relevance_steps": (4, 6), "relevance_batch_rows": 120, "search_rows": 150}
CELLS = {"max_exact_rows": 200, "max_cell_size": 48, "pilot_rows": 300, "values_per_product": 5000}


@pytest.mark.parametrize(
    ("model", "limits"),
    [
        (MultiKernelSVC(), {}),
        (GaussianWidthSVC(), {}),
        (MultiKernelSVC(loss="logistic", approximation_rank="auto", share_weights=False), CELLS),
        (AutoKernelRegressor(), SMALL_TABLES),
        (AutoKernelRegressor(), SMALL_TABLES | CELLS),
        (AutoKernelClassifier(), SMALL_TABLES | CELLS | {"max_rows_in_cells": 300}),
    ],
)
def test_no_result_depends_on_the_number_of_threads(eight_cores, set_limits, model, limits):
    set_limits(worth_threads=0, feature_chunk_rows=64, **limits)
    X, y = make_friedman1(450 if limits else 120, 5, noise=0.5, random_state=0)
    y = y if isinstance(model, AutoKernelRegressor) else np.digitize(y, [12, 17])
    results = []
    for n_jobs in 1, 5:
        fitted = clone(model).set_params(n_jobs=n_jobs).fit(X, y)
        scores = getattr(fitted, "decision_function", fitted.predict)(X)
        bounds = [
            getattr(fitted, name, 0) for name in ("chaos_complexity_", "generalization_bound_")
        ]
        results.append(np.r_[scores.ravel(), fitted.kernel_weights_, fitted.dual_gap_, bounds])
    np.testing.assert_array_equal(*results)


def test_a_default_fit_starts_threads_and_one_row_does_not(eight_cores, set_limits, monkeypatch):
    set_limits(worth_threads=0)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))
    X, y = blobs(300)
    model = MultiKernelSVC().fit(X, y)
    assert 0 < len(started) < 8
    assert not any(thread.is_alive() for thread in started)
    started.clear()
    model.predict(X[:1])
    model.set_params(n_jobs=1).fit(X, y).predict(X)
    assert not started


def fit_again(model, X, y):
    os._exit(int(clone(model).fit(X, y).objective_ != model.objective_))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The system cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_fit_after_its_parent_has(eight_cores, set_limits):
    set_limits(worth_threads=0)
    X, y = blobs(300)
    arguments = MultiKernelSVC().fit(X, y), X, y
    child = multiprocessing.get_context("fork").Process(
        target=fit_again, args=arguments, daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
