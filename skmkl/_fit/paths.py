"""Searches along a path of warm-started fits."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .solve import Fit

# Candidates need only be ranked.
SEARCH_TOL = 1e-2


def warm_path(
    fit_from: Callable[[Any, Fit | None], Fit], values: Iterable, start: Fit | None = None
) -> Iterator[Fit]:
    """The fit at each value, started from the one before it, and only when it is asked for."""
    for value in values:
        start = fit_from(value, start)
        yield start


def _feels_C(fit: Fit) -> bool:
    """Whether a larger C would change the fit. It would not if no coefficient is at its bound."""
    pressed = (np.abs(x.coef) >= p.cost for p, x in zip(fit.problems, fit.points, strict=True))
    return fit.problems[0].smooth or any(map(np.any, pressed))


def climb(
    fits: Iterable[Fit], error: Callable[[Fit], float], at_least: int = 0
) -> tuple[Fit, float]:
    """The best of fits at rising C, and its error. Two in a row that are no better end the climb.

    That rule waits for `at_least` fits.
    """
    best, least, rises = None, np.inf, 0
    for count, fit in enumerate(fits, 1):
        value = error(fit)
        if best is None or value < least:
            best, least, rises = fit, value, 0
        else:
            rises += 1
        if (rises >= 2 and count >= at_least) or not _feels_C(fit):
            break
    assert best is not None
    return best, least
