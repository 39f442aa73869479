"""The multiple kernel classifier."""

from dataclasses import replace
from typing import Any

from .._fit.fit import SearchResult
from .._fit.sample import Rows, build_sample
from .._fit.tasks import Classification, Params
from .._persistence import stored
from .._selection.choose_c import pairs_are_too_small, search_svc
from .._utils.parameters import check_option
from .base import KernelClassifier
from .docs import documented


@stored("svc")
@documented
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
        Of more than 3,072 rows the search sees 2,048. The guarantee stays valid.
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

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        C: float | str = 1.0,
        p: float = 1.0,
        l1_ratio: float | None = None,
        kernel_weighting: str = "margin",
        easymkl_lambda: float = 0.1,
        scaling: str | None = "auto",
        missing: str = "error",
        loss: str = "hinge",
        loss_power: float = 1.5,
        max_norm: float | None = None,
        fit_intercept: bool = True,
        solver: str = "auto",
        positive: bool = True,
        multi_class: str = "auto",
        share_weights: bool = True,
        class_weight: dict | str | None = None,
        bound: str | None = "tightest",
        delta: float = 0.05,
        n_draws: int | str = "auto",
        cache_size: float = 1000,
        approximation_rank: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 200,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.kernels = kernels
        self.C = C
        self.p = p
        self.l1_ratio = l1_ratio
        self.kernel_weighting = kernel_weighting
        self.easymkl_lambda = easymkl_lambda
        self.scaling = scaling
        self.missing = missing
        self.loss = loss
        self.loss_power = loss_power
        self.max_norm = max_norm
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.positive = positive
        self.multi_class = multi_class
        self.share_weights = share_weights
        self.class_weight = class_weight
        self.bound = bound
        self.delta = delta
        self.n_draws = n_draws
        self.cache_size = cache_size
        self.approximation_rank = approximation_rank
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _params(self) -> Params:
        params = super()._params()
        params.weighting.require("loss", self.loss, ("hinge", "squared_hinge"))
        check_option("multi_class", self.multi_class, ("auto", "ovo", "ovr"))
        return params

    @property
    def _first_multi_class(self) -> str:
        return "ovo" if self.multi_class == "auto" else self.multi_class

    def _search(self, params: Params, task: Classification, rows: Rows) -> SearchResult:
        sample = build_sample(params, task, rows)
        if not (self.multi_class == "auto" and pairs_are_too_small(sample)):
            return search_svc(params, task, sample)
        result = search_svc(params, replace(task, multi_class="ovr"), sample)
        # Without a bound here, that of one-vs-one need not share its delta with this choice.
        obstacle = (
            'multi_class="auto" chose one-vs-rest from these rows, and the proofs need that choice '
            'to be made beforehand. Pass multi_class="ovr".'
        )
        return replace(result, obstacle=obstacle)
