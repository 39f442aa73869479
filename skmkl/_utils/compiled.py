"""The decorator that compiles a loop with numba.

The first fit waits for the compiler, so compiled functions are plain loops. Their callers allocate
the results: each numpy function that is called inside has to be compiled too.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pickle import UnpicklingError
from typing import Any

# Sums may be reordered, which lets them vectorise. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}
# A damaged cache or a full disk raises these before the loop starts. No loop raises them itself.
_CACHE_ERRORS = OSError, EOFError, UnpicklingError


@cache
def _njit() -> Any:
    """Import numba on first use, and return its `njit`.

    numba is also told to treat a `compiled` object as its compiled function, so that one such
    function can call another.
    """
    from numba import njit, typeof
    from numba.extending import typeof_impl

    typeof_impl.register(compiled, lambda function, _: typeof(function._callee))
    return njit


def _compile_checked(dispatcher: Any, compile: Callable[[Any], Any], signature: Any) -> Any:
    """Compile a function or load it from numba's cache, and check that it is for these types.

    The cache takes no lock, so two processes that compile different signatures at once can store
    the code of one under the name of the other. numba would run it, and misread an array of the
    same item size.

    This function replaces `dispatcher.compile`, whose original is passed as `compile`. On a
    mismatch it raises OSError, which makes `compiled.__call__` empty the cache and compile afresh.
    """
    entry_point = compile(signature)
    if signature not in dispatcher.signatures:
        raise OSError("numba's cache holds code for other types.")
    return entry_point


class compiled:
    """Apply `numba.njit(cache=True)` at the function's first call, so that importing is quick.

    A compiled function may call only those of its own module, because the cache watches one file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _jit(self, **options: Any) -> Any:
        """Return numba's wrapper of the function, with `_OPTIONS` and these further options."""
        return _njit()(self._function, **_OPTIONS, **options)

    @cached_property
    def _callee(self) -> Any:
        """The numba function that other compiled functions call. It is cached as a part of them.

        It is always inlined. Otherwise the process that compiles it would run its own copy, and
        later ones the caller's cached copy, whose sums may be in another order.
        """
        return self._jit(no_cpython_wrapper=True, forceinline=True)

    @cached_property
    def _dispatcher(self) -> Any:
        """The numba function that Python calls. It is cached on disk if a folder is writable."""
        try:
            dispatcher = self._jit(cache=True)
        except RuntimeError:  # No folder is writable.
            return self._jit()
        if dispatcher is not self._function:  # They are the same under NUMBA_DISABLE_JIT.
            dispatcher.compile = partial(_compile_checked, dispatcher, dispatcher.compile)
        return dispatcher

    def __call__(self, *arguments: Any) -> Any:
        """Run the compiled function. If its cache is unusable, compile it again without one."""
        try:
            return self._dispatcher(*arguments)
        except _CACHE_ERRORS:
            with suppress(*_CACHE_ERRORS):
                self._dispatcher.recompile()  # This empties the cache, for the next process.
            self._dispatcher = self._jit()
            return self._dispatcher(*arguments)


helper = compiled  # This name marks a function that only compiled functions call.
