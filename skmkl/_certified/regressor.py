"""Intervals with guaranteed coverage around any regressor's predictions."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._data.targets import checked_targets
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number
from ..bounds._holdout_report import IntervalReport
from .inner import any_part_has, find_model, inner_tags
from .split import Split, allowed_misses, as_floats, cutoff, shortage
from .wrapper import HoldoutMixin

# No factor can widen a range of zero. So where the two quantiles coincide, the half-width is taken
# to be this share of the training targets' standard deviation.
_POINT_WIDTH = 0.01
_NO_QUANTILES = (
    "adaptive=True needs a model with predict_quantiles(X, quantiles), and {} has none. Use "
    "AutoKernelRegressor, alone or as the last step of a Pipeline; or pass adaptive=False."
)
_NOT_FINITE = (
    "Too many of the predictions for the held-out rows are NaN or infinite, or are amounts where "
    "the target is negative. Use an estimator that can predict every row's target."
)
_NO_SPREAD = (
    "For too many of the held-out rows the two quantiles coincide and miss the target, or are NaN "
    "or infinite. Use other quantiles, or pass adaptive=False."
)


def _has_quantiles(self: "CertifiedRegressor") -> bool:
    return any_part_has(self.estimator, "predict_quantiles")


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
        The share of new targets that the intervals must contain. At the default `delta`, 0.9
        needs 29 held-out rows.
    holdout : "auto", "all", float or int, default="auto"
        The share or the number of rows to set aside; of groups, if `fit` is given groups.
        "auto" is a quarter, and at most 2,000. "all" is for a ``FrozenEstimator`` that has seen
        none of the rows: nothing is fitted, and every row counts.
    delta : float, default=0.05
        The probability that the guarantee fails.
    random_state : int, RandomState or None, default=0
        Seeds the draw of the held-out rows, together with a hash of the rows, so their order
        does no harm. Do not pick it for the figure that it gives.
    adaptive : bool, default=False
        Whether each interval follows its row. It is then the range between the two quantiles
        that hold a share `coverage`, stretched or shrunk about its middle by the factor that the
        held-out rows call for. The model needs ``predict_quantiles(X, quantiles)``, as
        :class:`AutoKernelRegressor` has; it may end a Pipeline, or be inside a search.

    Attributes
    ----------
    estimator_ : regressor
        The model fitted without the held-out rows.
    holdout_ : ndarray
        The positions of the held-out rows, in increasing order.
    radius_ : float
        Half the width of every interval; with `adaptive`, the factor on the quantiles' range. If
        too few rows were held out it is infinite, and `fit` warns and says how many are needed.
    bounds_ : skmkl.bounds.IntervalReport
        The report, with lower limits on the coverage in any `subgroups`.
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
        adaptive: bool = False,
    ) -> None:
        self.estimator = estimator
        self.coverage = coverage
        self.holdout = holdout
        self.delta = delta
        self.random_state = random_state
        self.adaptive = adaptive

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("coverage", self.coverage, "(0, 1)")
        check_flag("adaptive", self.adaptive)
        if self.adaptive and not _has_quantiles(self):
            raise ValueError(_NO_QUANTILES.format(type(self.estimator).__name__))

    def _check_targets(self, y: Array) -> Array:
        return checked_targets(y, np.float64)

    def _certify(self, X_held: Any, y: Array, split: Split, **common: Any) -> list[str]:
        levels = None
        if self.adaptive:
            tail = round((1 - float(self.coverage)) / 2, 15)  # 0.05, and not 0.04999999999999999
            levels = (tail, 1 - tail)
            self._point_width = _POINT_WIDTH * y[split.train].std() if len(split.train) else 0.0
            centres, scales = map(np.asarray, self._quantile_ranges(X_held, levels))
        else:
            centres = np.asarray(self.estimator_.predict(X_held), dtype=float)
            scales = np.ones(len(split.holdout))
        self._least_target = self._lower_limit(y[split.train])
        scores = _scores(y[split.holdout], centres.reshape(len(scales)), scales)
        scores[y[split.holdout] < self._least_target] = np.inf  # no interval reaches down to them

        grouped = split.n_groups is not None
        n_units = split.n_groups or len(scores)
        unmet = " ".join(common["unmet"])
        allowed = None if unmet else allowed_misses(n_units, self.coverage, self.delta, grouped)
        self.radius_ = cutoff(scores, split.units, allowed)
        reason, missed = None, scores > self.radius_
        if allowed is None:
            reason = unmet or shortage(n_units, grouped, self.coverage, self.delta)
        elif self.radius_ == np.inf:
            reason = _NO_SPREAD if self.adaptive else _NOT_FINITE
        elif not grouped:
            # The subgroups' proof needs exactly `allowed` misses, so ties are broken at random.
            missed[np.lexsort((split.tie_breaks, -scores))[: round(allowed)]] = True
        self.bounds_ = IntervalReport(
            radius=self.radius_,
            allowed=allowed or 0.0,
            reason=reason,
            levels=levels,
            by_subgroup=split.by_subgroup(missed),
            **common,
        )
        return [f"The intervals are infinite. {reason}"] if reason else []

    def _lower_limit(self, y_train: Array) -> float:
        """Where intervals stop: at 0 for amounts. The proof forbids a look at held-out targets."""

        def is_for_amounts(model: Any) -> bool:
            tags = inner_tags(model)
            return tags is not None and tags.target_tags.positive_only

        none_is_negative = self.adaptive and len(y_train) > 0 and y_train.min() >= 0
        return 0.0 if none_is_negative or find_model(self.estimator_, is_for_amounts) else -np.inf

    def _inner_quantiles(self, X: Any, *args: Any, **params: Any) -> Any:
        """Pipelines and searches do not pass `predict_quantiles` on, so find the model in them."""
        found = find_model(self.estimator_, lambda model: hasattr(model, "predict_quantiles"))
        if found is None:
            raise ValueError(_NO_QUANTILES.format(type(self.estimator).__name__))
        return found.model.predict_quantiles(found.transform(X), *args, **params)

    def _quantile_ranges(self, X: Any, levels: tuple[float, float], **params: Any) -> tuple:
        """The middle of each row's two quantiles, and half their distance."""
        ends = as_floats(self._inner_quantiles(X, list(levels), **params))
        if ends.shape[1:] not in ((2,), (2, 1)):
            raise ValueError(
                f"For two levels, the model's predict_quantiles returned the shape {ends.shape}. "
                "It must return (n_samples, n_quantiles)."
            )
        low, high = (ends.reshape(-1, 2) / 2).T
        with np.errstate(invalid="ignore"):
            return low + high, np.where(low == high, self._point_width, abs(high - low))

    @available_if(_has_quantiles)
    def predict_quantiles(self, X: Any, *args: Any, **params: Any) -> Any:
        """Call the estimator's `predict_quantiles`. These are estimates, with no guarantee."""
        rows = self._inner_rows(X)
        return self._inner_quantiles(rows, *args, **params)

    def predict_interval(self, X: Any, **params: Any) -> Any:
        """Predict an interval for each row.

        The coverage is over new rows as a whole. It is not promised for each row. For parts of
        the population, pass `subgroups` to `fit`.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        **params : dict
            Passed to the estimator's `predict`; with `adaptive`, to its `predict_quantiles`.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper ends: the predictions, less and plus `radius_`; or with
            `adaptive` the stretched quantiles. They stop at 0 for a model of amounts, such as one
            with the Poisson loss, and with `adaptive` wherever no training target is negative.
            If `radius_` is infinite, every interval is the whole line.
        """
        check_is_fitted(self)
        if self.bounds_.levels is None:
            centres, scales = as_floats(self.predict(X, **params)).reshape(-1), np.ones(1)
        else:
            rows = self._inner_rows(X)
            centres, scales = self._quantile_ranges(rows, self.bounds_.levels, **params)
        offsets = np.array([-self.radius_, self.radius_])
        if self.radius_ == np.inf:  # even where a prediction is NaN, or a scale is 0
            return np.zeros_like(centres)[:, None] + offsets
        return np.maximum(centres[:, None] + scales[:, None] * offsets, self._least_target)


def _scores(y: Array, centres: Array, scales: Array) -> Array:
    """For each row, a t such that ``centre ± t * scale`` holds the target in floating point too.

    With tied targets, an end that is rounded inwards could lose a large share of the rows.
    """
    with np.errstate(all="ignore"):
        residuals = np.abs(y - centres)
        is_short = (centres - residuals > y) | (centres + residuals < y)
        residuals = np.where(is_short, np.nextafter(residuals, np.inf), residuals)
        scores = np.where(residuals == 0, 0, residuals / scales)
        scores = np.where(scores * scales < residuals, np.nextafter(scores, np.inf), scores)
    return np.where(np.isfinite(centres), scores, np.inf)
