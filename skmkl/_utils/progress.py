"""The progress bar of a fit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from tqdm import tqdm

from .parameters import check_number

Report = Callable[[int, float], None]
_LAYOUT = "[{bar}] {desc}  {elapsed_s:5.1f} s{postfix:<25}"
_SECONDS_BETWEEN_FRAMES = 0.5
_bar: ContextVar[tqdm | None] = ContextVar("progress_bar", default=None)
_n_solves = ContextVar("n_solves", default=0)


def show_stage(name: str) -> None:
    """Say what the fit is doing now, if it has a bar."""
    if (bar := _bar.get()) is not None:
        bar.set_postfix_str(name)


def show_solving() -> None:
    """Say that a solve has begun. A search solves many times, so the bar shows their count."""
    _n_solves.set(_n_solves.get() + 1)
    show_stage(f"solving (fit {_n_solves.get()})")


@contextmanager
def progress_bar(verbose: int, tol: float) -> Iterator[Report | None]:
    """Show a bar during the block if `verbose` is set, and yield the callback that fills it.

    The solver calls it with each step's number and duality gap. The bar fills on a logarithmic
    scale as the gap falls to `tol`.
    """
    if not isinstance(verbose, bool):
        check_number("verbose", verbose, "[0, inf)", integer=True)
    if not verbose:
        yield None
        return

    def report(n_iter: int, gap: float) -> None:
        bar.n = 1.0 if gap <= tol else np.log(np.fmin(gap, 1.0)) / np.log(min(tol, 0.5))
        bar.set_description_str(f"step {n_iter:3d}  gap {gap:7.1e}  tol {tol:.0e}")

    def keep_the_clock_running() -> None:
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            bar.refresh()

    finished = threading.Event()
    clock = threading.Thread(target=keep_the_clock_running, daemon=True)
    with tqdm(total=1, bar_format=_LAYOUT, ascii=".#", postfix="reading the rows") as bar:
        report(0, np.inf)
        _n_solves.set(0)
        token = _bar.set(bar)
        clock.start()
        try:
            yield report
        finally:
            _bar.reset(token)
            finished.set()
            clock.join(_SECONDS_BETWEEN_FRAMES)  # Ctrl-C may have left tqdm's lock taken
