"""Memory and threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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

from .arrays import Array, chunks
from .limits import LIMITS
from .parameters import check_number

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_in_worker = ContextVar("in_worker", default=False)
_cpu_count = cache(cpu_count)


class TooLargeError(MemoryError, ValueError):
    """The input is beyond a size limit, and nothing was allocated for it."""


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control groups and of their parents, which psutil does not read."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):
                    yield int((_CGROUP_ROOT / controllers / folder / file).read_text())


@cache
def total_memory() -> float:
    """The bytes that this process may use: the machine's, or fewer under a limit."""
    limits, process = [psutil.virtual_memory().total, *_cgroup_limits()], psutil.Process()
    if psutil.LINUX and (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:  # ulimit -v
        limits.append(max(addresses - process.memory_info().vms, 1))
    return min(limits)


def require_memory(n_bytes: float, purpose: str, remedy: str) -> None:
    """Refuse an allocation that the machine cannot hold."""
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
    """What a fit may use: megabytes of kernel values, and workers."""

    cache_size: float = 1000
    n_jobs: int | None = None

    def check(self) -> None:
        check_number("cache_size", self.cache_size, "(0, inf]")
        check_number("n_jobs", self.n_jobs, "(-inf, inf)", integer=True, also=[None])
        if self.n_jobs == 0:
            raise ValueError("n_jobs must not be 0. Use 1 for one core, or -1 for all.")

    @property
    def capacity(self) -> float:
        """How many float64 values the cache holds."""
        return min(self.cache_size * 2**20, total_memory() / 2) / 8

    def in_threads(self, function: Callable[[Any], Any], items: Sequence, work: float) -> list:
        """Map over items that share memory; `work` counts the kernel values touched."""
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
        """left @ right, cut along the rows of `right` or its columns, whichever are more."""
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
        """Run independent calls on joblib's active backend, which may be a cluster."""
        if len(calls) < 2:
            return [function(*call) for call in calls]
        parallel = Parallel(self.n_jobs, prefer="threads")
        return parallel(delayed(function)(*call) for call in calls)
