"""The memory that a fit may use.

`Resources` carries the user's `cache_size`, and `require_memory` refuses what cannot fit.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from .parameters import check_number

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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


@dataclass(frozen=True)
class Resources:
    """The megabytes of kernel values that a fit may hold."""

    cache_size: float = 1000

    def check(self) -> None:
        """Refuse a bad `cache_size`."""
        check_number("cache_size", self.cache_size, "(0, inf]")

    @property
    def capacity(self) -> float:
        """The number of float64 values that fit in `cache_size`, or in half the memory if less."""
        return min(self.cache_size * 2**20, total_memory() / 2) / 8
