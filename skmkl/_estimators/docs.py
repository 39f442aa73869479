"""The descriptions of parameters and attributes that several estimators' docstrings share.

A line ``$name`` in the docstring of a `documented` class is replaced by the text of that name.
"""

import re
from typing import TypeVar

from .._solvers.losses import CLASSIFICATION_LOSSES

T = TypeVar("T", bound=type)
_LOSSES = ", ".join(f'"{name}"' for name in CLASSIFICATION_LOSSES)
_CLASSES = """share_weights : bool, default=True
        Whether the binary problems learn one kernel jointly, or one each.
    class_weight : dict or "balanced", default=None
        A factor for each class, which multiplies the sample weights of its rows."""
_CACHE_SIZE = """cache_size : float, default=1000
        The megabytes of kernel values to hold. Any further values are computed when needed."""
_N_JOBS = """n_jobs : int, default=None
        The number of threads. None takes the physical cores that the process is allowed, and obeys
        OMP_NUM_THREADS and joblib's workers. -1 takes all. No result depends on it."""
_KERNELS = """kernel_names_, kernel_views_ : ndarray of shape (n_kernels,)
        Each kernel's name, and the name of its view.
    kernel_labels_ : ndarray of shape (n_kernels,)
        A readable label for each kernel, with its width or its column.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the mean absolute contributions to the scores. It describes this
        one fit, and is computed when first read. See :ref:`sources`."""
_NAMES_IN = """feature_names_in_ : ndarray of shape (n_features,)
        The columns' names, if X was a table."""

_SHARED = {
    "kernels": """kernels : "auto", "precomputed", kernel, list or dict, default="auto"
        A dict maps the name of each view to its columns, which get the kernel "auto", or to a
        kernel object, which reads all the columns.
        Each item of a list is a *view*: ``kernel``, ``(name, kernel)`` or
        ``(name, kernel, columns)``, with columns as in ``ColumnTransformer``. A kernel is a
        :class:`~skmkl.kernels.Kernel` or its lower-case name, a Gaussian process kernel, a
        callable ``k(A, B)``, "auto" (six Gaussians) or "drop". "precomputed" takes X of shape
        (n_samples, n_train, n_kernels).""",
    "p": """p : float, default=1.0
        The kernel weights are non-negative with p-norm 1. With p = 1 a few kernels are selected,
        and with ``np.inf`` they are all added up.""",
    "l1_ratio": """l1_ratio : float, default=None
        If set, it replaces `p` by ``l1_ratio * sum(w) + (1 - l1_ratio) * sum(w**2) = 1``.""",
    "scaling": """scaling : {"auto", "variance", "trace", "tail"} or None, default="auto"
        What each kernel is divided by: its variance in feature space, its mean diagonal, the
        part of its variance beyond the largest ``sqrt(n)`` eigenvalues, or nothing. "auto" is
        the tail if the kernels all read the same columns and include just one bank of Gaussian
        widths. Otherwise, or with signed weights, it is the variance. If one class's rows weigh
        r times the average, "auto" also divides by r, so that those rows are not memorised.""",
    "missing": """missing : {"error", "predict_view", "ignore_view"}, default="error"
        What to do with a row whose view is wholly NaN, or a table in `predict` that lacks a
        view's columns. "predict_view" predicts that view's part of the score from the row's other
        views, and learns what the absence itself says of the target. "ignore_view" gives the view
        its training mean. See :ref:`sources_absent`.""",
    "loss": f"""loss : str, default="hinge"
        One of {_LOSSES}.
    loss_power : float, default=1.5
        The exponent of "power_hinge", from 1 to 10. Other losses ignore it.""",
    "max_norm": """max_norm : float, default=None
        If set, it replaces `C`. Each binary problem then minimises the mean loss of its score
        function f, subject to ``|f| <= max_norm``.""",
    "fit_intercept": """fit_intercept : bool, default=True
        Whether the score function f has an intercept.""",
    "classes": _CLASSES,
    "multi_class": f"""multi_class : {{"ovo", "ovr"}}, default="ovo"
        One-vs-one or one-vs-rest. It is ignored with two classes.
    {_CLASSES}""",
    "bound": """bound : {"tightest", "chaos", "pac_bayes", "support"} or None, default="tightest"
        Which guarantee `generalization_bound_` reports. None skips the bounds, the chaos
        complexity and the span estimate, and leaves their attributes unset.
    delta : float, default=0.05
        The probability that the guarantee fails.""",
    "chaos_only": """bound : "chaos" or None, default="chaos"
        None skips `chaos_complexity_`. The bounds on the error rate are for classifiers only.""",
    "resources": f"""n_draws : int or "auto", default="auto"
        The number of random sign vectors from which `chaos_complexity_` is estimated. "auto"
        takes from 24 to 2,000, depending on their cost.
    {_CACHE_SIZE}
    approximation_rank : int or "auto", default=None
        If set, each kernel is replaced by this many Nystrom features, and a linear one by its
        exact features. The fit is then linear in the rows, and takes Dask arrays. "auto" uses
        :ref:`landmarks and cells <cells>`, and needs the logistic loss or the squared error.
    tol : float, default=1e-3
        The relative duality gap to reach. A fit that ends above it warns.
    max_iter : int, default=200
        The largest number of steps on the kernel weights.
    {_N_JOBS}
    verbose : int, default=0
        Whether to show a progress bar with the stage, the time and the current gap.
    random_state : int, RandomState or None, default=0
        The seed of the chaos draws, the learned prior and the landmarks. It is fixed by default,
        so that the candidates of a search share them.""",
    "attributes": f"""{_KERNELS}
    kernel_weights_, kernel_scales_ : ndarray of shape (n_kernels,)
        The learned kernel is ``sum(kernel_weights_ / kernel_scales_ * K)``. If each problem has
        its own weights, `kernel_weights_` is their mean.
    problem_kernel_weights_ : ndarray of shape (n_problems, n_kernels)
        Each problem's weights.
    view_importances_ : dict
        Each view's share of the variance of the scores over the training rows, with each row's
        own term removed. This says which sources matter.
    view_weights_ : dict
        Each view's share of the weight. This does not measure importance: narrow kernels on noise
        act as a ridge, and can take most of the weight.
    kernel_ : callable
        The learned kernel, on two sets of rows or on one precomputed stack.
    support_ : ndarray of shape (n_support,)
        The positions in the training set of the support vectors or, with `approximation_rank`,
        of the landmarks.
    dual_coef_ : ndarray of shape (n_problems, n_support)
        Their coefficients in the scores. With `approximation_rank` each kernel has its own, and
        these are the ones with which the learned kernel gives the same scores on the landmarks.
    intercept_ : ndarray of shape (n_problems,)
        The intercepts.
    objective_ : float
        The primal value, ``|f|**2 / 2 + C * sum(loss)``, summed over the problems. With
        `max_norm`, it is the mean loss.
    dual_gap_ : float
        The largest relative duality gap of any problem. With fixed weights it is the gap of the
        SVM alone, and with `approximation_rank` that of the approximated problem. It is infinite
        if a kernel was found to be indefinite.
    n_iter_ : int
        The number of steps taken.
    solver_, scaling_ : str or None
        What "auto" chose. Its choices may improve between releases.
    chaos_complexity_ : float
        An estimate of the Rademacher chaos complexity of the unscaled candidate kernels.
    n_features_in_ : int
        The number of columns of X, unless it was a list.
    {_NAMES_IN}""",
    "views": """views : dict or list, default=None
        None is one view of all the columns. A dict maps each view's name to its columns, as in
        ``ColumnTransformer``. A list has entries as in the `kernels` of :class:`MultiKernelSVC`,
        so a view may have any kernel. A precomputed one is a :class:`~skmkl.kernels.Lookup`.""",
    "auto_resources": f"""approximation_rank : int, "auto" or None, default="auto"
        The number of Nystrom features that replace each kernel, or None for the exact kernels.
        "auto" is exact while that is quick, and then uses :ref:`landmarks and cells <cells>`.
    {_CACHE_SIZE}
    {_N_JOBS}
    verbose : int, default=0
        Whether to show progress.
    random_state : int, RandomState or None, default=0
        The seed of an approximated fit's landmarks. An exact fit draws nothing.""",
    "auto_attributes": f"""C_ : float or ndarray of shape (n_targets,)
        The C of the fit, or of each of several targets.
    approximation_rank_ : int or None
        The number of landmarks, or None if the fit was exact.
    dual_gap_ : float
        The relative duality gap of the convex problem at the learned kernels and `C_`.
    {_KERNELS}
    kernel_weights_, kernel_scales_ : ndarray of shape (n_kernels,)
        The learned kernel is ``sum(kernel_weights_ / kernel_scales_ * K)``.
    kernel_ : callable
        The learned kernel, on two sets of rows.
    view_importances_ : dict
        Each view's share of the variance of the scores.
    support_, dual_coef_, intercept_ : ndarray
        As in :class:`MultiKernelSVC`. They give the final scores, which are calibrated or in the
        targets' units. A regressor that fitted a cube root then cubes them.
    view_weights_, objective_, n_iter_, solver_, scaling_ : dict, float, int, str, str
        As in :class:`MultiKernelSVC`.
    n_features_in_ : int
        The number of columns of X.
    {_NAMES_IN}""",
    "classifier_attributes": """classes_ : ndarray of shape (n_classes,)
        The labels.
    problems_ : list of tuple
        Each binary problem's (negative, positive) classes. For one-vs-rest, the negative is a
        tuple of the rest.
    class_view_importances_ : dict
        For each label, `view_importances_` within the problems that tell that class apart.
    generalization_bound_ : float
        The true error rate is below this with probability ``1 - delta``, if the rows are
        independent, and the kernels and any preprocessing were fixed before seeing them. The proof
        does not cover a scaler fitted on the same rows. The bound is at most 1. It is 1 if the fit
        is seen to break a condition, and ``bounds_.reason`` then says which.
    bounds_ : skmkl.bounds.BoundReport
        Every bound with its terms and assumptions, and the span estimate of the error.""",
}


def documented(cls: T) -> T:
    """Replace each `$name` in a class's docstring by the shared description."""

    def shared(match: re.Match) -> str:
        indent = match[1]  # Newer Pythons strip a docstring's indentation.
        return indent + _SHARED[match[2]].replace("\n    ", f"\n{indent}")

    cls.__doc__ = re.sub(r"^( *)\$(\w+)$", shared, cls.__doc__ or "", flags=re.MULTILINE)
    return cls
