"""`MultiKernelSVC`. Its `fit` shows the stages of a fit, which the other estimators repeat."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from .._fit.fit import SearchResult, export_model, solve_sample
from .._fit.sample import Sample, build_sample
from .._guarantees import bound_attributes
from .._persistence import stored
from .._selection.choose_c import AutoC, choose_auto_C
from .._utils.arrays import evenly_spaced
from .._utils.parameters import check_option
from .base import KernelClassifier, read_C
from .docs import documented

# This is why a fit has no bound if "auto" chose one-vs-rest. Since only one-vs-one then ever gets a
# bound, that bound need not share its delta with another.
_CHOSE_ONE_VS_REST = (
    'multi_class="auto" chose one-vs-rest from these rows, and the proofs need that choice to be '
    'made beforehand. Pass multi_class="ovr".'
)
# The kernels' effective rank is measured on this many rows, and cannot exceed that number. So
# classes of half as many rows or more always keep one-vs-one, which is the quicker for large
# classes.
_RANK_ROWS = 128
# Beyond `_MANY_ROWS` rows, one-vs-rest can take 8 times as long. It is then chosen only for unequal
# classes, where it gains up to 12 points of accuracy. Classes are unequal if the size of a row's
# class, averaged over the rows, is at least `_UNEQUAL` times the mean class size.
_MANY_ROWS, _UNEQUAL = 1000, 1.1


@stored("svc")
@documented
@dataclass(eq=False, repr=False)
class MultiKernelSVC(KernelClassifier):
    """A support vector classifier that learns its kernel, as a weighted sum of candidates.

    One convex problem gives the weights and the classifier. Each fit certifies how close it is
    to the optimum, and bounds its own error rate.

    Parameters
    ----------
    $kernels
    C : float or "auto", default=1.0
        The weight of the loss against the squared norm, as in scikit-learn's SVMs. "auto" chooses
        it by an estimate of the leave-one-out error, or of the log loss if `loss` is "logistic".
        With more than 3,072 rows, the search uses 2,048 of them. The guarantee stays valid.
    $p
    $l1_ratio
    kernel_weighting : {"margin", "uniform", "alignment", "easymkl"}, default="margin"
        "margin" learns the weights with the classifier. The others fix them first: equal, of
        greatest centred alignment with the labels, or by EasyMKL. `p` then sets their norm.
    easymkl_lambda : float, default=0.1
        EasyMKL's regularisation, from 0 to 1. Unused with other weightings.
    $scaling
    $missing
    $loss
    $max_norm
    $fit_intercept
    solver : {"auto", "newton", "qcqp", "sdp"}, default="auto"
        "newton" is the fast one, and what "auto" means unless `positive` is False. "qcqp" (up to
        1,000 rows) and "sdp" (up to 250) hand the whole programme to cvxopt. They cover the hinge
        and the squared hinge at p = 1; "sdp" needs two classes or separate weights.
    positive : bool, default=True
        False allows negative weights that sum to 1 while the kernel stays positive
        semi-definite on the training rows. It needs "sdp", and variance or trace scaling.
    multi_class : {"auto", "ovo", "ovr"}, default="auto"
        One-vs-one or one-vs-rest. "auto" is one-vs-one, unless a pair of classes has fewer rows
        than the kernels have directions; see :ref:`multi_class`. Unused with two classes.
    $classes
    $bound
    $resources

    Attributes
    ----------
    C_ : float
        The C of the fit.
    $classifier_attributes
    $attributes

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import MultiKernelSVC
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> model = MultiKernelSVC().fit(X[:200], y[:200])
    >>> model.dual_gap_ <= model.tol, model.score(X[200:], y[200:]) > 0.9
    (True, True)
    """

    kernels: Any = "auto"
    _: KW_ONLY
    C: float | str = 1.0
    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    easymkl_lambda: float = 0.1
    scaling: str | None = "auto"
    missing: str = "error"
    loss: str = "hinge"
    loss_power: float = 1.5
    max_norm: float | None = None
    fit_intercept: bool = True
    solver: str = "auto"
    positive: bool = True
    multi_class: str = "auto"
    share_weights: bool = True
    class_weight: dict | str | None = None
    bound: str | None = "tightest"
    delta: float = 0.05
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MultiKernelSVC":
        """Learn the kernel and the classifier.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        # 1. Check the parameters, and read the rows. The task holds the loss and the classes.
        params = self._read_params()
        params.weighting.require("loss", self.loss, ("hinge", "squared_hinge"))
        check_option("multi_class", self.multi_class, ("auto", "ovo", "ovr"))
        scheme = "ovo" if self.multi_class == "auto" else self.multi_class
        rows, task = self._read_labelled_rows(
            params, X, y, sample_weight, C=read_C(self.C), multi_class=scheme
        )

        with self._fitting(params, task, rows) as params:
            # 2. Fit the kernels to the rows, merge identical rows, and build the Gram.
            sample = build_sample(params, task, rows)

            # 3. Choose what was left at "auto". The search for C makes rough fits of the sample.
            obstacle = None
            if self.multi_class == "auto" and _pairs_are_too_small(sample):
                task = replace(task, multi_class="ovr")
                obstacle = _CHOSE_ONE_VS_REST
            is_C_auto = task.C is None and task.max_norm is None
            chosen = choose_auto_C(task, sample) if is_C_auto else AutoC(task)

            # 4. Solve for the kernel weights and the classifier, to a certified duality gap.
            fit = solve_sample(params, chosen.task, sample, chosen.start)
            result = SearchResult(fit, obstacle=obstacle, optimism=chosen.optimism)

            # 5. Bound the error rate, and estimate it, from the training rows.
            bounds = bound_attributes(result, self._bound_params)

            # 6. Keep the support vectors and the fitted attributes, and let go of the Gram.
            fitted = export_model(result) | bounds

        # The estimator changes only in the last line, so a fit that fails leaves it as it was.
        return self._become_fitted(fitted, result)


def _pairs_are_too_small(sample: Sample) -> bool:
    """Tell whether pairs of classes have too few rows for one-vs-one, so one-vs-rest is better.

    The test is whether the effective rank of the summed kernels exceeds the number of rows in a
    typical pair of classes. Such a pair's rows span little of the feature space. A new row is then
    unlike all of them, and the intercept decides, in favour of the larger class. One-vs-rest trains
    every problem on all the rows. It gains 10 to 34 points of accuracy on 27 protein folds, and
    near this threshold the two are about equal. Larger classes lose up to 6 points by it. Many rows
    in classes of similar size keep one-vs-one, for speed.
    """
    live = np.flatnonzero(sample.weights)
    sizes = np.bincount(sample.y[live])
    pair_size = 2 * (sizes @ sizes) / sizes.sum()  # Twice the size of the average row's class.
    if np.count_nonzero(sizes) < 3 or pair_size >= min(_RANK_ROWS, len(live)):
        return False
    if len(live) > _MANY_ROWS and pair_size < 2 * _UNEQUAL * sizes[sizes > 0].mean():
        return False
    # The rank is that of the centred sum of the kernels, each divided by its variance.
    variances, usable = sample.scaled.moments.variances, sample.scaled.usable
    weights = np.zeros(len(variances))
    weights[usable] = 1 / variances[usable]
    # Narrow Gaussians have full rank on any rows, so only the widest of each bank, which has the
    # least variance, is counted.
    for family in sample.views.kernel.families():
        weights[family[weights[family] < weights[family].max()]] = 0
    if not weights.any():
        return False
    gram = sample.gram.take(live).for_estimates().gram
    block = gram.combine(weights, evenly_spaced(gram.n_rows, _RANK_ROWS))
    block = block - block.mean(axis=0)
    block -= block.mean(axis=1, keepdims=True)
    # The effective rank is the squared sum of the eigenvalues over the sum of their squares.
    return bool(block.trace() ** 2 > pair_size * np.vdot(block, block))
