"""Intervals with guaranteed coverage around any regressor's predictions."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from .._data.tables import is_distributed
from .._data.targets import checked_targets
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_number
from ..bounds._holdout_report import IntervalReport, allowed_misses, trials_needed
from .split import AUTO_LIMIT, AUTO_SHARE, Split
from .wrapper import HoldoutMixin


@stored("certified_regressor")
class CertifiedRegressor(HoldoutMixin, RegressorMixin, BaseEstimator):
    """Any regressor, with intervals whose coverage is guaranteed by held-out rows.

    It sets rows aside at random, fits the estimator on the rest, and takes a radius from that
    model's residuals on them. With probability ``1 - delta``, a share `coverage` or more of new
    targets lie within the radius of their predictions. There is no refit. See :ref:`certified`.

    Parameters
    ----------
    estimator : regressor
        Any regressor, Pipeline or search, for one target. It is cloned.
    coverage : float, default=0.9
        The share of new targets that the intervals must contain.
    holdout : "auto", float or int, default="auto"
        The share or the number of rows to set aside; of groups, if `fit` is given groups.
        "auto" is a quarter, and at most 2,000. The default `coverage` and `delta` need 29.
    delta : float, default=0.05
        The probability that the guarantee fails.
    random_state : int, RandomState or None, default=0
        Seeds the draw of the held-out rows. Do not pick it for the figure that it gives.

    Attributes
    ----------
    estimator_ : regressor
        The model fitted without the held-out rows.
    holdout_ : ndarray
        The positions of the held-out rows, in increasing order.
    radius_ : float
        Half the width of every interval. If too few rows were held out it is infinite, and
        `fit` warns and says how many are needed.
    bounds_ : skmkl.bounds.IntervalReport
        The report.
    n_features_in_ : int
        The number of columns in `fit`, if the estimator counts them.
    feature_names_in_ : ndarray
        Their names, if the estimator keeps them.

    See Also
    --------
    CertifiedClassifier : The same for classification.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import RidgeCV
    >>> from skmkl import CertifiedRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = CertifiedRegressor(RidgeCV(), coverage=0.8).fit(X, y)
    >>> model.predict_interval(X[:3]).shape
    (3, 2)
    >>> model.bounds_.coverage >= 0.8
    True
    """

    def __init__(
        self,
        estimator: Any,
        *,
        coverage: float = 0.9,
        holdout: float | str = "auto",
        delta: float = 0.05,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.coverage = coverage
        self.holdout = holdout
        self.delta = delta
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("coverage", self.coverage, "(0, 1)")

    def _check_targets(self, y: Array) -> Array:
        return checked_targets(y, np.float64)

    def _certify(self, y: Array, predicted: Any, split: Split, **common: Any) -> list[str]:
        grouped = split.n_groups is not None
        sizes = np.bincount(split.units)
        allowed = allowed_misses(len(sizes), self.coverage, self.delta, grouped)
        reason: str | None
        if allowed is None:
            self.radius_, reason = np.inf, self._shortage(len(sizes), grouped)
        else:
            centres = np.asarray(predicted, dtype=float).reshape(len(split.holdout))
            residuals = _residuals(y[split.holdout], centres)
            self.radius_ = _radius(residuals, 1 / sizes[split.units], allowed)
            reason = None if np.isfinite(self.radius_) else _NOT_FINITE
        self.bounds_ = IntervalReport(
            radius=self.radius_, allowed=allowed or 0.0, reason=reason, **common
        )
        return [f"The intervals are infinite. {reason}"] if reason else []

    def _shortage(self, n_held: int, grouped: bool) -> str:
        noun = "groups" if grouped else "rows"
        needed = trials_needed(self.coverage, self.delta)
        remedy = f"Pass holdout={needed} with more {noun} than that"
        if needed <= AUTO_LIMIT:
            remedy += f', or {round(needed / AUTO_SHARE):,} {noun} with holdout="auto"'
        return (
            f"A coverage of {self.coverage:g} at delta={self.delta:g} needs at least {needed:,} "
            f"held-out {noun}, and this fit had {n_held:,}. {remedy}; or lower coverage."
        )

    def predict_interval(self, X: Any, **params: Any) -> Any:
        """Predict an interval for each row.

        The coverage is over new rows as a whole. It is not promised for each row, or for a
        part of the population.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        **params : dict
            Passed to the estimator's `predict`.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper ends: the predictions, less and plus `radius_`.
        """
        centres = self.predict(X, **params)
        if not is_distributed(centres):
            centres = np.asarray(centres)
        return centres.astype(float).reshape(-1, 1) + np.array([-self.radius_, self.radius_])


_NOT_FINITE = (
    "Too many of the predictions for the held-out rows are NaN or infinite. Use an estimator "
    "that predicts a number for every row."
)


def _residuals(y: Array, centres: Array) -> Array:
    """For each row, a radius whose interval holds the target in floating point too."""
    residuals = np.where(np.isfinite(centres), np.abs(y - centres), np.inf)
    # With tied targets, an end that is rounded inwards could lose a large share of the rows.
    with np.errstate(invalid="ignore"):
        short = (centres - residuals > y) | (centres + residuals < y)
    return np.where(short, np.nextafter(residuals, np.inf), residuals)


def _radius(residuals: Array, weights: Array, allowed: float) -> float:
    """The smallest residual such that the larger ones weigh at most `allowed` in all."""
    order = np.argsort(-residuals)
    n_outside = np.searchsorted(np.cumsum(weights[order]), allowed, side="right")
    return float(residuals[order[n_outside]])
