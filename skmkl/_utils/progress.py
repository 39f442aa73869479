"""The progress bar of a fit.

`progress_bar` opens a bar for the calling thread, and any layer of the fit writes to it through
the `show_` functions. They do nothing where no bar is open.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from .parameters import check_number
from .threads import setting

_LAYOUT = "[{bar}] {desc}  {elapsed_s:5.1f} s{postfix:<25}"
_SECONDS_BETWEEN_FRAMES = 0.5


@dataclass
class _Progress:
    """An open bar, the duality gap `tol` at which it is full, and the number of solves so far."""

    bar: tqdm
    tol: float
    n_solves: int = 0


_progress: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextmanager
def progress_bar(verbose: int, tol: float) -> Iterator[None]:
    """Show a bar during the block, if `verbose` is set. It is full when the duality gap is `tol`.

    A thread redraws it, so that its clock keeps running through a long step of the fit.
    """
    if not isinstance(verbose, bool):
        check_number("verbose", verbose, "[0, inf)", integer=True)
    if not verbose:
        yield
        return

    def keep_the_clock_running() -> None:
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            bar.refresh()

    finished = threading.Event()
    clock = threading.Thread(target=keep_the_clock_running, daemon=True)
    with tqdm(total=1, bar_format=_LAYOUT, ascii=".#", postfix="reading the rows") as bar:
        clock.start()
        try:
            with setting(_progress, _Progress(bar, tol)):
                show_gap(0, np.inf)
                yield
        finally:
            finished.set()
            clock.join(_SECONDS_BETWEEN_FRAMES)  # Ctrl-C may have left tqdm's lock taken.


def show_stage(name: str) -> None:
    """Show the name of the fit's current stage beside the progress bar, if one is open."""
    if (progress := _progress.get()) is not None:
        progress.bar.set_postfix_str(name)


def show_solving() -> None:
    """Show on the progress bar that another solve has begun, with the count of solves so far."""
    if (progress := _progress.get()) is not None:
        progress.n_solves += 1
        show_stage(f"solving (fit {progress.n_solves})")


def show_gap(n_iter: int, gap: float) -> None:
    """Show the solver's iteration and duality gap, and fill the bar to log(gap) / log(tol)."""
    if (progress := _progress.get()) is not None:
        bar, tol = progress.bar, progress.tol
        # A gap of 1 or more, or NaN, leaves the bar empty. The 0.5 keeps the divisor from being 0.
        bar.n = 1.0 if gap <= tol else np.log(np.fmin(gap, 1.0)) / np.log(min(tol, 0.5))
        bar.set_description_str(f"step {n_iter:3d}  gap {gap:7.1e}  tol {tol:.0e}")
