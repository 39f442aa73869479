"""The limit on OpenBLAS's threads: held by a fit in any thread, and lifted by the last."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from helpers import blobs
from threadpoolctl import threadpool_info, threadpool_limits

from skmkl import MultiKernelSVC

X, y = blobs(20)


def sizes():
    pools = threadpool_info()
    return {pool["num_threads"] for pool in pools if pool.get("threading_layer") == "pthreads"}


class Spy:
    """A linear kernel that notes the pools' sizes. It waits inside its fit until told to go."""

    def __init__(self, wait=False):
        self.seen, self.entered, self.go = set(), Event(), Event()
        if not wait:
            self.go.set()

    def fit(self):
        def kernel(A, B):
            self.entered.set()
            assert self.go.wait(120)
            self.seen |= sizes()
            return A @ B.T

        return MultiKernelSVC([kernel], bound=None).fit(X, y)


@pytest.fixture(autouse=True)
def three_threads():
    """Pools of three, which no thread is in control of."""
    if not sizes():
        pytest.skip("This BLAS has no pool of its own.")

    def resize(limits):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, limits, "blas").result()

    before = max(sizes())
    resize(3)
    assert sizes() == {3}
    yield
    resize(before)


def test_a_fit_in_one_thread_leaves_the_limit_to_the_next():
    here, there = Spy(), Spy()
    here.fit()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(there.fit).result()
        assert here.seen == there.seen == {1}
        assert sizes() == {3}
        with threadpool_limits(2, "blas"):  # the worker is alive, and must not block the caller
            assert sizes() == {2}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overlapping_fits_end_in_either_order(order):
    spies, fits = [Spy(wait=True), Spy(wait=True)], []
    with ThreadPoolExecutor(2) as pool:
        for spy in spies:
            fits.append(pool.submit(spy.fit))
            assert spy.entered.wait(120)
        after = []
        for k in order:
            spies[k].go.set()
            fits[k].result()
            after.append(sizes())
    assert after == [{1}, {3}]
    assert spies[0].seen == spies[1].seen == {1}


def test_the_callers_own_limit_comes_back():
    spy = Spy()
    with threadpool_limits(2, "blas"):
        spy.fit()
        assert (spy.seen, sizes()) == ({1}, {2})
    assert sizes() == {3}


def test_a_fit_that_ends_inside_another_threads_limit():
    spy = Spy(wait=True)
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(spy.fit)
        assert spy.entered.wait(120)
        with threadpool_limits(2, "blas"):
            spy.go.set()
            fit.result()
            assert sizes() == {2}
    deadline = time.monotonic() + 60
    while sizes() != {3} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sizes() == {3}
