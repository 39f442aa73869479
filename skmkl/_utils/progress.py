"""The progress bar. A carriage return redraws a line in a terminal and in a notebook alike."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .parameters import check_number

Report = Callable[[int, float], None]
_WIDTH = 24


@contextmanager
def progress_bar(verbose: int, tol: float) -> Iterator[Report | None]:
    """A callback that shows how far the gap has fallen from 1 to `tol`, on a log scale."""
    if not isinstance(verbose, bool):
        check_number("verbose", verbose, "[0, inf)", integer=True)
    if not verbose:
        yield None
        return
    started = time.perf_counter()

    def show(n_iter: int, gap: float) -> None:
        done = 1.0 if gap <= tol else np.log(np.fmin(gap, 1.0)) / np.log(min(tol, 0.5))
        bar = ("#" * int(_WIDTH * done)).ljust(_WIDTH, ".")
        seconds = time.perf_counter() - started
        sys.stderr.write(
            f"\r[{bar}] step {n_iter:3d}  gap {gap:7.1e}  tol {tol:.0e}  {seconds:6.1f} s"
        )
        sys.stderr.flush()

    show(0, np.inf)
    try:
        yield show
    finally:
        sys.stderr.write("\n")
