"""`MultiKernelOneClassSVM`, and how it chooses the width and threshold for "auto" kernels.

Narrow kernels rank novel rows best, but each training row then lifts its own score, so that new
normal rows fall outside the region. The threshold therefore comes from held-out folds. The
kernels are the narrowest at which a training row that stands alone is still outside.
"""

from bisect import bisect_left
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import betaincinv
from sklearn.base import OutlierMixin

from .._data.containers import n_rows
from .._fit.fit import Fit, Rescaling, SearchResult, export_model, solve_sample
from .._fit.sample import Rows, build_sample
from .._fit.tasks import NoveltyDetection, Params
from .._guarantees import bound_attributes
from .._persistence import stored
from .._utils.arrays import Array, distribution, evenly_spaced, quantiles
from .._utils.parameters import check_option
from .._validation.draws import count_draws
from .._validation.held_out import HeldOutScores, make_folds
from ..kernels._numeric import NoveltyBank
from .base import KernelEstimator, first_column
from .docs import documented

# The candidates for `NoveltyBank.sharpness`, from the narrowest kernels to the widest.
_SHARPNESSES = 2.0 ** np.arange(3, -2, -0.5)
# The solved offset must be this many times the largest contribution of a row to its own score,
# since the held-out threshold can be lower than the offset by that contribution.
_CLEARANCE = 2.0
# More rows would allow narrower kernels, which gain little and make every row a support vector.
_SHARPNESS_ROWS = 1000
# The share of new rows that are flagged is to exceed _EXCESS * nu with probability _RISK at most.
_EXCESS, _RISK = 1.4, 0.05
# No more of the folds are fitted once about this many held-out rows lie below the threshold.
_N_FOLDS, _ENOUGH_FLAGGED = 5, 200
# Below this share of its greatest possible size, the objective is taken to be 0.
_VANISHING = 1e-8


@stored("one_class_svm")
@documented
@dataclass(eq=False, repr=False)
class MultiKernelOneClassSVM(OutlierMixin, KernelEstimator):
    """A one-class SVM that learns its kernel.

    Here "auto" stands for three Laplacian kernels on standardised columns, whose width is chosen
    in the fit, and the threshold is then set for new rows. With other kernels, it is the plain
    one-class SVM's. See :ref:`novelty`.

    Parameters
    ----------
    $kernels
    nu : float, default=0.5
        At most this share of the training rows, by weight, falls outside the learned region,
        and at least this share are support vectors. If some kernel is "auto", then `nu` is also
        about the share of *new* normal rows that fall outside, or somewhat more than it.
    p : float, default=2.0
        The kernel weights are non-negative with p-norm 1. At 1 the widest kernel always wins.
    $l1_ratio
    kernel_weighting : {"margin", "uniform"}, default="margin"
        Whether to learn the weights, or keep them equal.
    scaling : {"auto", "variance", "trace", "tail"} or None, default="auto"
        As in :class:`MultiKernelSVC`, but "auto" is "trace": the others favour wide kernels,
        which this objective favours already.
    $missing
    $chaos_only
    $resources

    Attributes
    ----------
    offset_ : float
        ``decision_function = score_samples - offset_``. If some kernel is "auto", it is at most
        the offset of the solved problem, to which `objective_` and `dual_gap_` refer.
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelOneClassSVM
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> MultiKernelOneClassSVM(nu=0.1).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    _score_name = "Score of normality"

    kernels: Any = "auto"
    _: KW_ONLY
    nu: float = 0.5
    p: float = 2.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    scaling: str | None = "auto"
    missing: str = "error"
    bound: str | None = "chaos"
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "MultiKernelOneClassSVM":
        """Learn the kernel and the region.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform"))
        params = self._read_params(scaling="trace" if self.scaling == "auto" else self.scaling)
        rows, _ = self._read_rows(params, _no_targets, X, None, sample_weight)
        task = NoveltyDetection(nu=self.nu)
        with self._fitting(params, task, rows) as params:
            if any(entry.is_marked("auto") for entry in params.entries):
                sharpness = _choose_sharpness(params, task, rows)
                fit = _solve(_with_sharpness(params, sharpness), task, rows)
                # The intercept is minus the offset, so this shift multiplies the offset by the
                # factor from `_held_out_threshold`.
                shifts = fit.intercepts * (_held_out_threshold(fit, task) - 1)
                result = SearchResult(fit, rescaling=Rescaling(np.ones(1), shifts))
            else:
                result = SearchResult(_solve(params, task, rows))
                _refuse_vanishing(result.fit)
            fitted = bound_attributes(result, self._bound_params) | export_model(result)
        return self._become_fitted(fitted, result)

    @property
    def offset_(self) -> float:
        return -float(self.intercept_[0])

    def decision_function(self, X: Any) -> Array:
        """Score the rows: negative outside the learned region. The shape is (n_samples,)."""
        return self._scores(X, first_column)

    def score_samples(self, X: Any) -> Array:
        """Score the rows without the offset: the lower, the more novel."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Array:
        """Return +1 for the rows inside the learned region, and -1 for the others."""
        return self._scores(X, _inlier_signs)


def _no_targets(reader: str, y: None, X: Any) -> tuple[None, Array]:
    """Stand in for a reader of y: there are no classes, and every row gets the target 0."""
    return None, np.zeros(n_rows(X))


def _inlier_signs(scores: Array) -> Array:
    """Return +1 for each row whose score is 0 or more, and -1 for the others."""
    return np.where(scores[:, 0] >= 0, 1, -1)


def _solve(params: Params, task: NoveltyDetection, rows: Rows) -> Fit:
    """Fit the kernels to the rows, and solve the one-class SVM on them."""
    return solve_sample(params, task, build_sample(params, task, rows))


def _with_sharpness(params: Params, sharpness: float) -> Params:
    """Return the parameters with each "auto" kernel replaced by a `NoveltyBank`.

    That is three Laplacian kernels, whose gammas are proportional to `sharpness`.
    """
    kernels = [
        (entry.name, NoveltyBank(sharpness), entry.columns) if entry.is_marked("auto") else entry
        for entry in params.entries
    ]
    return replace(params, kernels=kernels)


def _choose_sharpness(params: Params, task: NoveltyDetection, rows: Rows) -> float:
    """Return the sharpness of the narrowest kernels that still flag an isolated training row.

    The sharpness multiplies the gammas of the "auto" kernels. A training row that is far from all
    the others gets only its own term as its score, which is at most weight * k(x, x). A sharpness
    passes if the solved offset is at least `_CLEARANCE` times that. Narrower kernels have lower
    offsets, so bisection finds the narrowest that passes, or else takes the widest. The trial fits
    use at most `_SHARPNESS_ROWS` rows.
    """
    sample = build_sample(_with_sharpness(params, 1.0), task, rows, store=False)
    live = np.flatnonzero(sample.weights)
    live = live[evenly_spaced(len(live), _SHARPNESS_ROWS)]
    drawn = rows.take(sample.training.first[live], sample.weights[live])
    # A few landmarks cannot approximate narrow kernels. So the clearance is raised to choose the
    # width that would suit 2 * n_landmarks rows.
    clearance = _CLEARANCE * max(1, len(live) / (2 * (sample.gram.n_landmarks or len(live))))
    # This is the mean weight of one independent observation, and so of a lone row.
    draw_weight = np.mean(sample.weights[live] / count_draws(task, sample)[live])

    def flags_lone_rows(sharpness: float) -> bool:
        exact = replace(_with_sharpness(params, sharpness), approximation_rank=None)
        fit = _solve(exact, task, drawn)
        return -fit.intercepts[0] >= clearance * draw_weight * _mean_diagonal(fit)

    return _SHARPNESSES[bisect_left(_SHARPNESSES[:-1].tolist(), True, key=flags_lone_rows)]


def _mean_diagonal(fit: Fit) -> float:
    """Return the mean of k(x, x) over the training rows, for the learned kernel."""
    diagonal = fit.weights[0, fit.usable] @ fit.gram.diagonals
    return float(np.average(diagonal, weights=fit.sample.weights))


def _held_out_threshold(fit: Fit, task: NoveltyDetection) -> float:
    """Return a factor of the offset, at most 1, so that about `nu` of new rows are flagged.

    A training row contributes to its own score, so the solved offset would flag too many new rows.
    The factor is a quantile of (held-out score without intercept) / (offset of that fold's fit).
    Its level is `nu`, or lower if the held-out rows are few; see `_safe_rank`. The kernels are
    fitted again for each fold, since a row also affects the columns' scales.
    """
    sample, draws = fit.sample, count_draws(task, fit.sample)
    ratios, weights, n_held = [], [], 0.0
    for fold in make_folds(sample, draws, None, _N_FOLDS):
        if task.nu * n_held >= _ENOUGH_FLAGGED:
            break
        refit = _solve(fit.params, task, sample.rows.reweighted(1 - fold))
        if refit.intercepts[0] < 0:  # The offset is minus the intercept, and must be positive.
            held_out = HeldOutScores.by_folds(sample, draws, [fold], [refit])
            ratios.append(1 + held_out.scores[:, 0] / -refit.intercepts[0])
            weights.append(held_out.weights)
            n_held += held_out.effective_weights.sum()
    if not ratios:
        return 1.0
    # The share is lowered a little, so that rounding cannot move the quantile to the next score.
    share = _safe_rank(n_held, task.nu) / n_held * (1 - 1e-9)
    values, masses = distribution(np.concatenate(ratios), np.concatenate(weights))
    return min(float(quantiles(values, masses, min(share, 1))), 1.0)


def _safe_rank(n_scores: float, nu: float) -> int:
    """Return the highest rank k for which the k-th lowest of n held-out scores is a safe threshold.

    The fraction of new rows below that score has the distribution Beta(k, n + 1 - k). The threshold
    is safe if P(fraction > `_EXCESS` * nu) <= `_RISK`. The rank is at most nu (n + 1), but it is at
    least 1, even if that is not safe.
    """
    ranks = np.arange(1, int(min(nu * (n_scores + 1), n_scores)) + 1)
    return max(int(np.sum(betaincinv(ranks, n_scores + 1 - ranks, 1 - _RISK) <= _EXCESS * nu)), 1)


def _refuse_vanishing(fit: Fit) -> None:
    """Raise an error if the solution is f = 0, whose scores would mean nothing.

    That happens if the origin of the feature space is among the rows. The dual value, -|f|^2 / 2,
    is compared with (sum of the coefficients)^2 * k(x, x), which is |f|^2 if all the rows are
    equal.
    """
    greatest = fit.problems[0].total ** 2 * _mean_diagonal(fit)
    if not fit.indefinite.any() and abs(fit.solutions[0].dual) < _VANISHING * greatest:
        raise ValueError(
            "These kernels cannot enclose the rows, so the scores would mean nothing. A one-class "
            "SVM separates the rows from the origin of the feature space, and here the origin lies "
            'among them, as it does for a linear kernel on centred data. Use "auto" or "rbf".'
        )
