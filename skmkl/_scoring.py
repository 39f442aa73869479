"""Model selection from what a fit knows of itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ._data.tables import n_rows
from ._guarantees.families import GUARANTEES
from ._persistence import stored
from ._utils.arrays import Array
from ._utils.parameters import check_number, check_option
from .bounds import holdout_bound

_CRITERIA = ("span", "generalization", *GUARANTEES, "holdout")
# A search takes its first candidate when scores are not finite, so "no bound" must be a number.
_WORST = 1e30


def _final_step(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """The estimator at the end of any pipelines, and X as it reaches it."""
    while isinstance(estimator, Pipeline):
        if X is not None and len(estimator) > 1:
            X = estimator[:-1].transform(X)
        estimator = estimator[-1]
    return estimator, X


@stored("bound_scorer")
class BoundScorer:
    """A scorer that reads a classifier's estimate of its error, or a bound on it.

    The score is minus that figure, unclipped, so greater is better. All criteria but "holdout"
    read the fit and ignore the rows given: any `cv` works, and :class:`FullSampleSplit` is
    cheapest.

    Parameters
    ----------
    criterion : str, default="span"
        "span" estimates the leave-one-out error, and selects about as well as cross-validation.
        "generalization" (the estimator's own `bound`), "chaos" and "pac_bayes" are guarantees
        from the training rows; they favour too small a C. "holdout" is the guarantee from the
        rows given, which must not be training rows; it ignores sample weights.
    delta : float, default=None
        The probability that a guarantee fails; by default, the estimator's. Unused by "span".
    n_candidates : int, default=1
        The number of candidates in the search. It divides `delta`, so that the winner's bound is
        still true. Candidates that differ only in C, and share an integer `random_state`, count
        as one, except for "holdout". Unused by "span".

    Notes
    -----
    The guarantees assume independent rows, and kernels and preprocessing fixed before seeing
    them.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skmkl import BoundScorer, FullSampleSplit, MultiKernelSVC
    >>> X, y = make_moons(200, noise=0.2, random_state=0)
    >>> search = GridSearchCV(
    ...     MultiKernelSVC(), {"C": [1e-4, 1.0]}, scoring=BoundScorer(), cv=FullSampleSplit()
    ... )
    >>> search.fit(X, y).best_params_
    {'C': 1.0}
    """

    def __init__(
        self, criterion: str = "span", *, delta: float | None = None, n_candidates: int = 1
    ) -> None:
        check_option("criterion", criterion, _CRITERIA)
        check_number("delta", delta, "(0, 1)", also=[None])
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True)
        self.criterion, self.delta, self.n_candidates = criterion, delta, n_candidates

    def __repr__(self) -> str:
        delta = "" if self.delta is None else f", delta={self.delta!r}"
        count = "" if self.n_candidates == 1 else f", n_candidates={self.n_candidates!r}"
        return f"BoundScorer(criterion={self.criterion!r}{delta}{count})"

    @property
    def reads_bounds(self) -> bool:
        """Whether the estimator must have been fitted with a `bound`."""
        return self.criterion != "holdout"

    def _accept_sample_weight(self) -> bool:
        return True  # scikit-learn asks; the weights that count are the fit's

    def __call__(
        self, estimator: Any, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> float:
        """Score a fitted classifier, or a Pipeline that ends in one."""
        if self.criterion == "holdout":
            return -self._holdout(*_final_step(estimator, X), y)
        model, _ = _final_step(estimator)
        if not hasattr(model, "bounds_"):
            if hasattr(model, "was_trained_on") and model.bound is not None:
                raise NotFittedError(
                    f"{self!r} needs a fitted {type(model).__name__}. Call fit first."
                )
            raise ValueError(
                f"{type(model).__name__} has no bound for {self!r} to read. Use a skmkl classifier "
                "whose `bound` is not None, or a Pipeline that ends in one."
            )
        report = model.bounds_
        if self.criterion == "span":
            return -report.span
        report = report.at(self.delta, self.n_candidates)
        own = self.criterion == "generalization"
        return -float(np.fmin(report.unclipped if own else report.value(self.criterion), _WORST))

    def _holdout(self, model: Any, X: Any, y: Any) -> float:
        if not hasattr(model, "was_trained_on"):
            raise ValueError(
                f"{type(model).__name__} has no bound for {self!r}: it cannot tell held-out "
                "rows from its own. Use a skmkl classifier, or skmkl.bounds.holdout_bound on "
                "the predictions."
            )
        check_is_fitted(model)
        if X is None or y is None:
            raise ValueError(f"{self!r} needs held-out rows and their labels: scorer(model, X, y).")
        predictions = model.predict(X)
        if model.was_trained_on(X, y):
            raise ValueError(
                f"{self!r} was given training rows, on which the held-out bound is false. Use a cv "
                'that holds rows out, or criterion="generalization".'
            )
        delta = model.delta if self.delta is None else self.delta
        return holdout_bound(y, predictions, delta=delta, n_candidates=self.n_candidates)


@stored("full_sample_split")
class FullSampleSplit(BaseCrossValidator):
    """One split, whose training and test parts are both all the rows.

    It is for :class:`BoundScorer`. An ordinary scorer would measure the *training* error on it,
    and choose the candidate that overfits most.

    Examples
    --------
    >>> from skmkl import FullSampleSplit
    >>> list(FullSampleSplit().split([[0], [1]]))
    [(array([0, 1]), array([0, 1]))]
    """

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Yield the one pair of training and test positions."""
        yield np.arange(n_rows(X)), np.arange(n_rows(X))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return 1."""
        return 1
