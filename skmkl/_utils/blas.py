"""The limit on OpenBLAS's threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _pools() -> ThreadpoolController:
    """The copies of OpenBLAS that keep their own threads, whose number is process-wide."""
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


class _BlasLimit:
    """One thread in each pool while any fit is running.

    The wheels of numpy and scipy each bring an OpenBLAS whose idle threads spin, and a fit
    alternates short calls to both. The first fit to start sets the limit, and the last to end
    lifts it. They may run in different threads, and from version 3.8 threadpoolctl ignores all
    but the thread that last set a limit, until that thread leaves a `with` block.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._limit = _pools().limit(limits=1)
                with _pools().limit(limits=1):
                    pass  # gives up control, and keeps the limit
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    with self._limit:
                        pass  # lifts the limit, and gives up control


single_threaded_blas = _BlasLimit()
