"""The progress bar. A carriage return redraws a line in a terminal and in a notebook alike."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from .parameters import check_number

Report = Callable[[int, float], None]
_WIDTH = 24
_SECONDS_BETWEEN_FRAMES = 0.5


class _Bar:
    """How far the gap has fallen from 1 to `tol`, on a log scale; the time; and the stage."""

    def __init__(self, tol: float) -> None:
        self.tol, self.started = tol, time.perf_counter()
        self.n_iter, self.gap = 0, np.inf
        self.stage, self.n_fits = "reading the rows", 0
        self.stream, self.lock = sys.stderr, threading.Lock()

    def report(self, n_iter: int, gap: float) -> None:
        self.n_iter, self.gap = n_iter, gap
        self.draw()

    def draw(self) -> None:
        gap, tol = self.gap, self.tol
        done = 1.0 if gap <= tol else np.log(np.fmin(gap, 1.0)) / np.log(min(tol, 0.5))
        bar = ("#" * int(_WIDTH * done)).ljust(_WIDTH, ".")
        seconds = time.perf_counter() - self.started
        with self.lock:
            self.stream.write(
                f"\r[{bar}] step {self.n_iter:3d}  gap {gap:7.1e}  tol {tol:.0e}  {seconds:6.1f} s"
                f"  {self.stage:<26}"
            )
            self.stream.flush()


_current: ContextVar[_Bar | None] = ContextVar("progress_bar", default=None)


def show_stage(name: str) -> None:
    """Say what the fit is doing now, if it has a bar."""
    if (bar := _current.get()) is not None:
        bar.stage = name
        bar.draw()


def show_solving() -> None:
    """A search solves many times, and the count shows that it is moving."""
    if (bar := _current.get()) is not None:
        bar.n_fits += 1
        show_stage(f"solving (fit {bar.n_fits})")


@contextmanager
def progress_bar(verbose: int, tol: float) -> Iterator[Report | None]:
    """A callback for the solver. The line is redrawn in between, so that the clock keeps going."""
    if not isinstance(verbose, bool):
        check_number("verbose", verbose, "[0, inf)", integer=True)
    if not verbose:
        yield None
        return
    bar, finished = _Bar(tol), threading.Event()

    def keep_drawing() -> None:
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            bar.draw()

    bar.draw()
    token, clock = _current.set(bar), threading.Thread(target=keep_drawing, daemon=True)
    clock.start()
    try:
        yield bar.report
    finally:
        finished.set()
        clock.join()
        _current.reset(token)
        bar.stream.write("\n")
