"""Memory and threads."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from joblib import cpu_count, effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed

from .parameters import check_number

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Starting a pool takes about 10 ms, the time of this many kernel values.
_WORTH_THREADS = 2e7


class TooLargeError(MemoryError, ValueError):
    """The input is beyond a size limit, and nothing was allocated for it."""


@cache
def total_memory() -> float:
    """The bytes that this process may use: the machine's, or its container's if fewer."""
    limits = [float("inf")]
    with suppress(AttributeError, OSError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(n_bytes: float, purpose: str, remedy: str) -> None:
    """Refuse an allocation that the machine cannot hold."""
    if n_bytes > 0.8 * total_memory():
        raise TooLargeError(
            f"{purpose} needs about {n_bytes / 1e9:,.1f} GB of memory, and the limit is "
            f"{0.8 * total_memory() / 1e9:,.1f} GB, four fifths of this machine's. {remedy}"
        )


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
        if work < _WORTH_THREADS or len(items) < 2:
            return [function(item) for item in items]
        n_threads = min(effective_n_jobs(self.n_jobs), cpu_count())
        parallel = Parallel(n_threads, require="sharedmem")
        return parallel(delayed(function)(item) for item in items)

    def on_backend(self, function: Callable[..., Any], calls: Sequence[tuple]) -> list:
        """Run independent calls on joblib's active backend, which may be a cluster."""
        if len(calls) < 2:
            return [function(*call) for call in calls]
        parallel = Parallel(self.n_jobs, prefer="threads")
        return parallel(delayed(function)(*call) for call in calls)
