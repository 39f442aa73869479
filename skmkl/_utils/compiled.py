"""How loops are compiled."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

# Sums may be reordered, which lets them vectorise. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}


class compiled:
    """Compile a function on first use, so that importing the package does not import numba.

    The code is kept between processes wherever a cache folder is writable. A compiled function
    may call others of its own module, and no more: numba's cache watches one file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _dispatcher(self) -> Callable[..., Any]:
        from numba import njit

        namespace = self._function.__globals__
        for name in self._function.__code__.co_names:
            if isinstance(callee := namespace.get(name), compiled):
                namespace[name] = callee._dispatcher
        try:
            return njit(cache=True, **_OPTIONS)(self._function)
        except RuntimeError:
            return njit(**_OPTIONS)(self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatcher(*arguments)
