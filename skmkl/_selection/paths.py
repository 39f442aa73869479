"""Paths of warm-started fits along C."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.sample import Sample
from .._fit.tasks import Supervised

T = TypeVar("T")
# Candidates need only be ranked.
SEARCH_TOL = 1e-2


def rough(params: Params) -> Params:
    """The parameters of a search's candidates."""
    return replace(params, tol=max(params.tol, SEARCH_TOL))


def path(
    params: Params, task: Supervised, sample: Sample, Cs: Iterable[float], start: Fit | None = None
) -> Iterator[Fit]:
    """The fit at each C, started from the one before it, and only when it is asked for."""
    for C in Cs:
        start = fit(params, task.at(C), sample, start)
        yield start


def while_C_matters(fits: Iterable[Fit]) -> Iterator[Fit]:
    """Fits at rising C, up to the first that a larger C would not change."""
    for fitted in fits:
        yield fitted
        if not _depends_on_C(fitted):
            return


def _depends_on_C(fitted: Fit) -> bool:
    """Whether a larger C would change the fit. It would not if no coefficient is at its bound."""
    pairs = zip(fitted.problems, fitted.iterates, strict=True)
    return any(problem.smooth or (np.abs(it.coef) >= problem.cost).any() for problem, it in pairs)


def first_minimum(
    candidates: Iterable[T], error: Callable[[T], float], at_least: int = 0
) -> tuple[T, float]:
    """The best candidate, and its error. Two in a row that are no better end the search.

    That rule waits for `at_least` candidates.
    """
    best, least, rises = None, np.inf, 0
    for count, candidate in enumerate(candidates, 1):
        value = error(candidate)
        if best is None or value < least:
            best, least, rises = candidate, value, 0
        else:
            rises += 1
        if rises >= 2 and count >= at_least:
            break
    assert best is not None
    return best, least


def climb(fits: Iterable[Fit], error: Callable[[Fit], float]) -> tuple[Fit, float]:
    """The best of fits at rising C, and its error."""
    return first_minimum(while_C_matters(fits), error)


def C_of(fitted: Fit) -> float:
    assert isinstance(fitted.task, Supervised) and fitted.task.C is not None
    return fitted.task.C


def final_C(fitted: Fit) -> float:
    """The fit's C. In a ball, the C at which the first problem has the same solution."""
    if fitted.task.max_norm is None:
        return C_of(fitted)
    problem = fitted.problems[0]
    return float(problem.cost.sum() / fitted.sample.weights[problem.rows].sum())
