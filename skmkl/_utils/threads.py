"""The threads that a fit or a prediction uses.

`use_cores` opens a block in which the work may use several cores. Within it, `in_threads` maps a
function over some items, and the other functions here build on that. Outside such a block they all
run in the calling thread.

No result may depend on the number of threads. So the callers cut their work into the same pieces
on every machine, and OpenBLAS, whose rounding does depend on its threads, is held to one.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count
from joblib.parallel import get_active_backend
from sklearn import get_config, set_config
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController

from .arrays import Array, chunks
from .limits import LIMITS
from .parameters import check_number

T = TypeVar("T")
_cpu_count = cache(cpu_count)


def check_n_jobs(n_jobs: int | None) -> None:
    """Refuse a bad `n_jobs`."""
    check_number("n_jobs", n_jobs, "(-inf, inf)", integer=True, also=[None])
    if n_jobs == 0:
        raise ValueError("n_jobs must not be 0. Use 1 for one core, or -1 for all.")


def count_threads(n_jobs: int | None) -> int:
    """Return the number of threads that `n_jobs` stands for, here and now.

    A number means what it does in joblib, and so does one that `parallel_config` has set. None
    means the physical cores within the process's affinity and its container's quota, or fewer if
    OMP_NUM_THREADS says so. joblib sets that in the processes that it starts. Any other
    worker of joblib shares the cores with its fellows, and so gets one thread.
    """
    backend, configured = get_active_backend()
    if n_jobs := n_jobs or (None if backend.nesting_level else configured):
        return max(min(n_jobs if n_jobs > 0 else _cpu_count() + 1 + n_jobs, _cpu_count()), 1)
    # The variable may list a number for each level of nesting.
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits = [int(limit)] if limit.isdecimal() and int(limit) else [1] * bool(backend.nesting_level)
    # OpenMP itself knows of the limits that threadpoolctl sets.
    return min([_cpu_count(only_physical_cores=True), *limits, *_thread_counts(_openmp())])


@cache
def _openmp() -> ThreadpoolController:
    """Return a controller of the loaded OpenMP libraries, of which scikit-learn brings one."""
    return ThreadpoolController().select(user_api="openmp")


class _Map:
    """One call of `in_threads`: its items, and how far the threads have come with them."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence) -> None:
        self.function, self.items = function, items
        self.context, self.float_errors = copy_context(), np.geterr()
        self.results: list = [None] * len(items)
        self.errors: dict[int, BaseException] = {}
        self.n_started = self.n_finished = 0

    @property
    def is_open(self) -> bool:
        """Whether another item may be started. After a failure, none is."""
        return self.n_started < len(self.items) and not self.errors

    def run(self, position: int) -> None:
        """Compute one item under the caller's settings, and record its result or its error."""
        try:
            with np.errstate(**self.float_errors):
                result = self.context.copy().run(self.function, self.items[position])
            self.results[position] = result
        except BaseException as error:
            self.errors[position] = error


class _Team:
    """A calling thread and its helpers, which share the items of all their maps.

    A map may be started within an item of another. An executor cannot serve that: a thread that
    waits for its own map must work on the inner ones meanwhile, or its core would stand idle.
    """

    def __init__(self, n_jobs: int | None) -> None:
        self.n_helpers = count_threads(n_jobs) - 1
        # joblib's settings belong to the calling thread, so they are read here for all.
        self.backend, configured = get_active_backend(prefer="threads")
        self.n_jobs = n_jobs or configured
        self.helpers: list[threading.Thread] = []
        self.maps: list[_Map] = []  # from the oldest to the newest
        self.changed = threading.Condition()
        self.turn = threading.RLock()  # See `taking_turns`.
        self.end: BaseException | None = None  # Once it is set, `in_threads` raises it.

    def map(self, function: Callable[[Any], T], items: Sequence) -> list[T]:
        """Share the items with the helpers, which start when they are first needed."""
        own = _Map(function, items)
        with self.changed:
            own.n_started = 1
            self.maps.append(own)
            self.changed.notify_all()
            while len(self.helpers) < min(self.n_helpers, len(items) - 2 + len(self.maps)):
                self.helpers.append(threading.Thread(target=self._help, args=[get_config()]))
                self.helpers[-1].start()
        self._run(own, 0)
        self._work(own)
        with self.changed:
            self.maps.remove(own)
        if own.errors or self.end:
            raise self.end or own.errors[min(own.errors)]
        return own.results

    def _help(self, config: dict[str, Any]) -> None:
        """Work in a new thread, under the caller's configuration of scikit-learn."""
        set_config(**config)
        self._work(None)

    def _work(self, own: _Map | None) -> None:
        """Compute items until the `own` map is finished or, without one, until the team ends."""
        while (started := self._start_item(own)) is not None:
            self._run(*started)
            del started  # An idle thread must not keep the map's arrays alive.

    def _start_item(self, own: _Map | None) -> tuple[_Map, int] | None:
        """Wait for an item of the oldest open map, or for the end of this thread's work.

        A thread that has a map of its own leaves the older ones alone, since their items are long.
        """
        with self.changed:
            while (own.is_open or own.n_finished < own.n_started) if own else not self.end:
                newer = self.maps[self.maps.index(own) if own else 0 :]
                if chosen := next((one for one in newer if one.is_open), None):
                    chosen.n_started += 1
                    return chosen, chosen.n_started - 1
                del newer
                self.changed.wait()
        return None

    def _run(self, one: _Map, position: int) -> None:
        """Compute an item that this thread has started. Ctrl-C ends the whole team's work."""
        one.run(position)
        with self.changed:
            one.n_finished += 1
            if isinstance(error := one.errors.get(position), KeyboardInterrupt):
                self.end = error
            if not one.is_open:
                self.changed.notify_all()

    def close(self) -> None:
        """End the helpers, and wait for them. Any that is at work stops at its next map."""
        with self.changed:
            self.end = self.end or CancelledError()
            self.changed.notify_all()
        for helper in self.helpers:
            helper.join()


_team: ContextVar[_Team | None] = ContextVar("team", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value during the block. The items of `in_threads` see it too."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def use_cores(n_jobs: int | None) -> Iterator[None]:
    """Let the work in this block use `n_jobs` threads. An inner block shares the outer one's.

    The threads end with the block, so the process can safely fork afterwards.
    """
    if _team.get() is not None:
        yield
        return
    team = _Team(n_jobs)
    with setting(_team, team), _single_threaded_blas(), closing(team):
        yield


def in_threads(function: Callable[[Any], T], items: Sequence, work: float) -> list[T]:
    """Return `[function(item) for item in items]`, in threads if the work is large enough.

    `work` is the total cost of the calls, in units of the time to compute one kernel value. The
    calling thread takes the first item, and `function` may itself call `in_threads`.
    """
    team = _team.get()
    if team is not None and team.end:
        raise team.end
    if team is None or not team.n_helpers or work <= LIMITS.worth_threads or len(items) < 2:
        return [function(item) for item in items]
    return team.map(function, items)


def taking_turns() -> AbstractContextManager:
    """Return a context that one thread is in at a time, for a stretch of short calls to numpy.

    Two threads in such stretches would pass Python's lock back and forth at every call, and each
    would take longer than both do in turn. The stretch must not call `in_threads`.
    """
    team = _team.get()
    return nullcontext() if team is None else team.turn


def side_by_side(*functions: Callable[[], Any], work: float) -> list:
    """Call functions that take no argument, in threads, and return their results in order."""
    return in_threads(lambda function: function(), functions, work)


# A sum is split into this many partial sums, whatever the number of threads.
N_SHARES = 8


def sum_in_threads(function: Callable[[T], Array], items: Sequence[T], work: float) -> Array:
    """Return sum(map(function, items)), computed in threads, with few results in memory at once.

    There must be at least one item. `work` is as for `in_threads`.
    """

    def share(first: int) -> Array:
        results = map(function, items[first::N_SHARES])
        return sum(results, next(results))

    first, *rest = in_threads(share, range(min(N_SHARES, len(items))), work)
    return sum(rest, first)


def matrix_product(left: Array, right: Array) -> Array:
    """Return `left @ right`. A large one is cut along the longer axis of `right`, for threads."""
    # In units of one kernel value, reading an entry of `right` counts as 1/10, and each
    # multiplication as 1/100.
    work = right.size * (10 + len(left)) / 100
    if work < LIMITS.worth_threads:
        return left @ right
    parts = chunks(max(right.shape), max(right.shape) / N_SHARES + 1)
    if len(right) > right.shape[1]:
        return sum_in_threads(lambda k: left[:, k] @ right[k], parts, work)
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    in_threads(lambda k: np.matmul(left, right[:, k], out=out[:, k]), parts, work)
    return out


def on_backend(function: Callable[..., T], calls: Sequence[tuple], work: float) -> list[T]:
    """Return `[function(*call) for call in calls]`, computed on joblib's active backend.

    That may be processes or a cluster, if the user has chosen so. Otherwise it is `in_threads`.
    """
    team = _team.get()
    if team is None or len(calls) < 2 or getattr(team.backend, "uses_threads", False):
        return in_threads(lambda call: function(*call), calls, work)
    return Parallel(team.n_jobs, team.backend)(delayed(function)(*call) for call in calls)


# This is how often `_SharedLimit` tries again to give OpenBLAS its threads back.
_SECONDS_BETWEEN_TRIES = 0.1


@cache
def _pools(has_cvxopt: bool) -> ThreadpoolController:
    """Return a controller of the loaded OpenBLAS libraries that keep their own pools of threads.

    Finding them is slow, so the result is cached. Importing cvxopt loads another OpenBLAS, so
    `has_cvxopt` serves only as the cache's key, to force a new search after that import.
    """
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


def _thread_counts(pools: ThreadpoolController) -> list[int]:
    """Return the number of threads that each of these libraries may use now."""
    return [pool["num_threads"] for pool in pools.info()]


class _SharedLimit:
    """A context in which OpenBLAS has one thread. Fits in several threads may share it.

    The wheels of numpy and scipy each bring an OpenBLAS whose idle threads spin, and a fit
    alternates short calls to both. Their number of threads is process-wide, so `with
    threadpool_limits(1)` is not enough: each block restores the number that it found, and of two
    blocks that overlap in different threads, the second finds 1. If it ends last, the process is
    left with one thread for good. So here the first fit to start sets the limit, and the last to
    end lifts it.

    From version 3.8, threadpoolctl obeys only the thread that last set a limit, until that thread
    leaves a `with` block. That is the reason for the two empty blocks: leaving one lets other
    threads set limits again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_fits = 0

    def _try_to_lift(self, pools: ThreadpoolController, limit: Any, before: list[int]) -> bool:
        """Try to restore OpenBLAS's thread counts after a fit, and tell whether that worked.

        `limit` is the threadpoolctl object with which the first fit limited OpenBLAS to one thread,
        and `before` lists each library's count before that. Nothing is done while a fit is running,
        or while a count other than 1 shows that another thread has set a limit of its own.
        """
        if self._n_fits or set(_thread_counts(pools)) != {1}:
            return False
        # Leaving the block restores the numbers that `limit` found.
        with limit:
            pass
        return _thread_counts(pools) == before

    def _lift_later(self, pools: ThreadpoolController, limit: Any, before: list[int]) -> None:
        """Keep trying to restore OpenBLAS's thread counts. This runs in a background thread.

        Restoring fails while another thread is inside a threadpoolctl block, and nothing signals
        the end of that block, so this polls. The arguments are those of `_try_to_lift`.
        """
        lifted = False
        while not lifted:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            with self._lock:
                lifted = self._try_to_lift(pools, limit, before)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Hold OpenBLAS to one thread until this block, and any that overlap it, have ended."""
        with self._lock:
            if self._n_fits == 0:
                pools = _pools("cvxopt" in sys.modules)
                before = _thread_counts(pools)
                self._saved = pools, pools.limit(limits=1), before
                # This block finds 1 and so restores 1. Leaving it frees the limit for other
                # threads.
                with pools.limit(limits=1):
                    pass
                # There is nothing to restore if the limit was 1 already, or was not obeyed.
                self._changed = _thread_counts(pools) != before
            self._n_fits += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_fits -= 1
                if self._n_fits == 0 and self._changed and not self._try_to_lift(*self._saved):
                    threading.Thread(target=self._lift_later, args=self._saved, daemon=True).start()


_single_threaded_blas = _SharedLimit()
