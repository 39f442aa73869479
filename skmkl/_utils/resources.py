"""The memory and the threads that a fit may use.

`Resources` carries the user's `cache_size` and `n_jobs`, and maps work over threads or over
joblib's backend. `require_memory` refuses what cannot fit. `single_threaded_blas` keeps OpenBLAS
from competing with those threads.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import psutil
from joblib import cpu_count, effective_n_jobs
from sklearn import get_config, set_config
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController

from .arrays import Array, chunks
from .limits import LIMITS
from .parameters import check_number

# This is how often `_SharedLimit` tries again to give OpenBLAS its threads back.
_SECONDS_BETWEEN_TRIES = 0.1
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# This is True in the threads of `Resources.in_threads`, which must not start further ones.
_in_worker = ContextVar("in_worker", default=False)
_cpu_count = cache(cpu_count)


class TooLargeError(MemoryError, ValueError):
    """The input is beyond a size limit, and nothing was allocated for it."""


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's Linux control groups and their parents.

    Containers set such limits, and psutil does not read them. A group with no limit has no file, or
    the word "max" in it, and is skipped.
    """
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            # Only version 1 of control groups names its controllers.
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):
                    yield int((_CGROUP_ROOT / controllers / folder / file).read_text())


@cache
def total_memory() -> float:
    """Return the bytes that this process may use: the machine's, or fewer under a limit."""
    limits, process = [psutil.virtual_memory().total, *_cgroup_limits()], psutil.Process()
    # `ulimit -v` limits the address space, of which the process has already used some.
    if psutil.LINUX and (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(max(addresses - process.memory_info().vms, 1))
    return min(limits)


def require_memory(n_bytes: float, purpose: str, remedy: str) -> None:
    """Refuse an allocation of over 80% of the memory limit, before the system kills the process.

    `purpose` says what needs the memory, and opens the message. `remedy` ends it.
    """
    if n_bytes > 0.8 * total_memory():
        raise TooLargeError(
            f"{purpose} needs about {n_bytes / 1e9:,.1f} GB of memory, and the limit is "
            f"{0.8 * total_memory() / 1e9:,.1f} GB, four fifths of this process's. {remedy}"
        )


def _start_worker(config: dict[str, Any], float_errors: Any) -> None:
    """Give a new thread its caller's settings, which scikit-learn and numpy keep per thread."""
    set_config(**config)
    np.seterr(**float_errors)
    _in_worker.set(True)


@dataclass(frozen=True)
class Resources:
    """The megabytes of kernel values that a fit may hold, and its number of workers."""

    cache_size: float = 1000
    n_jobs: int | None = None

    def check(self) -> None:
        """Refuse a bad `cache_size` or `n_jobs`."""
        check_number("cache_size", self.cache_size, "(0, inf]")
        check_number("n_jobs", self.n_jobs, "(-inf, inf)", integer=True, also=[None])
        if self.n_jobs == 0:
            raise ValueError("n_jobs must not be 0. Use 1 for one core, or -1 for all.")

    @property
    def capacity(self) -> float:
        """The number of float64 values that fit in `cache_size`, or in half the memory if less."""
        return min(self.cache_size * 2**20, total_memory() / 2) / 8

    def in_threads(self, function: Callable[[Any], Any], items: Sequence, work: float) -> list:
        """Return `[function(item) for item in items]`, in threads if the work is large enough.

        `work` is the total cost of the calls, in units of the time to compute one kernel value. A
        call from within one of these threads starts no further ones.
        """
        if work < LIMITS.worth_threads or len(items) < 2 or _in_worker.get():
            return [function(item) for item in items]
        n_threads = min(effective_n_jobs(self.n_jobs), _cpu_count(), len(items))
        if n_threads == 1:
            return [function(item) for item in items]
        # joblib's pools wait 10 ms, which is longer than many of these maps take.
        settings = get_config(), np.geterr()
        with ThreadPoolExecutor(n_threads, initializer=_start_worker, initargs=settings) as pool:
            return list(pool.map(function, items))

    def product(self, left: Array, right: Array) -> Array:
        """Return the matrix product `left @ right`, in threads if it is large.

        A fit limits OpenBLAS to one thread, so the product is parallelised here, by cutting the
        longer axis of `right` into four pieces. The number of pieces does not depend on `n_jobs`,
        and so neither do the rounding errors.
        """
        # In units of one kernel value, reading an entry of `right` counts as 1/10, and each
        # multiplication as 1/100.
        work = right.size * (10 + len(left)) / 100
        if work < LIMITS.worth_threads:
            return left @ right
        parts = chunks(max(right.shape), max(right.shape) / 4 + 1)
        if len(right) > right.shape[1]:
            return np.sum(self.in_threads(lambda k: left[:, k] @ right[k], parts, work), axis=0)
        out = np.empty((len(left), right.shape[1]))
        self.in_threads(lambda k: np.matmul(left, right[:, k], out=out[:, k]), parts, work)
        return out

    def on_backend(self, function: Callable[..., Any], calls: Sequence[tuple]) -> list:
        """Return `[function(*call) for call in calls]`, computed on joblib's active backend.

        That is threads by default, and may be processes or a cluster if the user has chosen so.
        """
        if len(calls) < 2:
            return [function(*call) for call in calls]
        parallel = Parallel(self.n_jobs, prefer="threads")
        return parallel(delayed(function)(*call) for call in calls)


@cache
def _pools(has_cvxopt: bool) -> ThreadpoolController:
    """Return a controller of the loaded OpenBLAS libraries that keep their own pools of threads.

    Finding them is slow, so the result is cached. Importing cvxopt loads another OpenBLAS, so
    `has_cvxopt` serves only as the cache's key, to force a new search after that import.
    """
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


def _thread_counts(pools: ThreadpoolController) -> list[int]:
    """Return the number of threads that each OpenBLAS library may use now."""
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


single_threaded_blas = _SharedLimit()
