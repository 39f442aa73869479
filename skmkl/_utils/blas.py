"""The limit on OpenBLAS's threads."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _pools() -> ThreadpoolController:
    """The copies of OpenBLAS that keep their own threads, whose number is process-wide."""
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


def _sizes() -> list[int]:
    return [pool["num_threads"] for pool in _pools().info()]


def _lift(limit: Any, before: list[int]) -> bool:
    """Give the pools their earlier sizes, unless another thread's limit is in force."""
    if set(_sizes()) != {1}:
        return False
    with limit:
        pass  # lifts the limit, and gives up control
    return _sizes() == before


class _BlasLimit:
    """One thread in each pool while any fit is running.

    The wheels of numpy and scipy each bring an OpenBLAS whose idle threads spin, and a fit
    alternates short calls to both. The first fit to start sets the limit, and the last to end
    lifts it. They may run in different threads, and from version 3.8 threadpoolctl ignores all
    but the thread that last set a limit, until that thread leaves a `with` block.

    If another thread enters such a block during a fit, it will put back the size that it found: 1.
    A fit that ends before that leaves a thread behind, which waits for it and then lifts the limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def _lift_later(self, limit: Any, before: list[int]) -> None:
        for count in itertools.count(1):
            time.sleep(min(0.001 * count, 1))
            with self._lock:
                if self._users == 0 and _lift(limit, before):
                    return

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                before = _sizes()
                self._saved = _pools().limit(limits=1), before
                with _pools().limit(limits=1):
                    pass  # gives up control, and keeps the limit
                self._changed = _sizes() != before
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0 and self._changed and not _lift(*self._saved):
                    threading.Thread(target=self._lift_later, args=self._saved, daemon=True).start()


single_threaded_blas = _BlasLimit()
