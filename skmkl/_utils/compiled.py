"""How loops are compiled.

The first fit waits for the compiler, so compiled functions are plain loops. Their callers allocate
the results: each numpy function that is called inside has to be compiled too.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

# Sums may be reordered, which lets them vectorise. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}
_linking = threading.RLock()


class compiled:
    """Compile a function on first use, so that importing the package does not import numba.

    The code is kept between processes wherever numba's cache works. A compiled function may call
    others of its own module, and no more: the cache watches one file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _jit(self, **options: Any) -> Any:
        from numba import njit

        namespace = self._function.__globals__
        with _linking:
            for name in self._function.__code__.co_names:
                if isinstance(callee := namespace.get(name), compiled):
                    namespace[name] = callee._dispatcher
        return njit(**_OPTIONS, **options)(self._function)

    @cached_property
    def _dispatcher(self) -> Any:
        try:
            return self._jit(cache=True)
        except RuntimeError:  # no folder is writable
            return self._jit()

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._dispatcher(*arguments)
        except MemoryError:
            raise
        except Exception:  # the loops raise nothing, so the cache is damaged, or is full
            with suppress(Exception):
                self._dispatcher.recompile()  # clears its entries, for the next process
            self._dispatcher = self._jit()
            return self._dispatcher(*arguments)


class helper(compiled):
    """A function that only compiled ones call. It needs no entry from Python, and no cache."""

    @cached_property
    def _dispatcher(self) -> Any:
        return self._jit(no_cpython_wrapper=True)
