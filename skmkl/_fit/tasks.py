"""What a fit is asked to do: the parameters that every fit has, and the task.

`Params` says which kernels there are, how they are weighed, and when the solver stops. A `Task`
holds the loss and its parameters, and turns the targets into the problems that a solver takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.utils import check_random_state

from .._data.targets import Outcomes, require_events, root_origin, without_wild_values
from .._gram.scaling import SCALINGS
from .._model.model import Multiclass
from .._solvers.cox import Cox, RiskSets
from .._solvers.losses import (
    CLASSIFICATION_LOSSES,
    REGRESSION_LOSSES,
    ClassificationLoss,
    OneClass,
    RegressionLoss,
)
from .._solvers.problem import Problem
from .._solvers.solve import Weighting
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.parameters import (
    check_count,
    check_flag,
    check_non_negative,
    check_number,
    check_option,
    check_positive,
    pick,
)
from .._utils.resources import Resources
from .._utils.threads import check_n_jobs
from .entries import Entry, live_entries

T = TypeVar("T", bound="Task")

# Each view has its own cells. If n_rows * n_views exceeds the first number, the cells would be
# small, so the fit stays exact up to the second number of rows.
_CROWDED_CELL_ROWS, _MAX_ROWS_WITHOUT_CELLS = 270_000, 16_000
# Among more "table" views than this, perhaps only a few hold a signal.
_FEW_TABLES = 16
# `Classification.emphasis` treats a ratio of weights below this as 1, since such ratios arise by
# chance. This gains no accuracy, but weights that favour no class then leave the kernels' scales
# unchanged.
_LEAST_EMPHASIS = 1.5


@dataclass(frozen=True)
class Params:
    """The parameters of a fit that do not depend on its task. Most are the estimator's own."""

    kernels: Any = "auto"
    scaling: str | None = "auto"
    missing: str = "error"
    approximation_rank: int | str | None = None
    weighting: Weighting = Weighting()
    tol: float = 1e-3
    max_iter: int = 200
    resources: Resources = Resources()
    may_sample_scales: bool = False  # Whether a sample of many rows may give the kernels' scales.
    seed: int = 0
    # Whether table banks keep equal relevances. None leaves that to the numbers of views and rows.
    equal_relevances: bool | None = None
    max_cell_size: int | None = None  # A search may ask for smaller cells than the final fit's.

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> "Params":
        """Check an estimator's parameters, given by name, and gather those that every fit has."""
        weighting = pick(Weighting, parameters)
        resources = pick(Resources, parameters)
        seed = draw_seed(parameters["random_state"])
        params = pick(cls, parameters, weighting=weighting, resources=resources, seed=seed)
        rank = params.approximation_rank
        check_option("scaling", params.scaling, SCALINGS)
        check_option("missing", params.missing, ("error", "predict_view", "ignore_view"))
        check_number("approximation_rank", rank, "[1, inf)", integer=True, also=["auto", None])
        check_positive("tol", params.tol)
        check_count("max_iter", params.max_iter)
        resources.check()
        check_n_jobs(parameters["n_jobs"])
        weighting.check()
        weighting.require("approximation_rank", rank, (None,))
        if not weighting.positive and params.scaling not in ("auto", "variance", "trace"):
            raise ValueError(
                'positive=False needs scaling="variance" or "trace", without which signed '
                f"weights can grow without limit; got scaling={params.scaling!r}."
            )
        return params

    @cached_property
    def entries(self) -> list[Entry]:
        """The views that are to be fitted."""
        return live_entries(self.kernels)

    @property
    def is_precomputed(self) -> bool:
        """Whether X is a stack of Grams. One such entry is enough, as kinds cannot be mixed."""
        return self.entries[0].is_marked("precomputed")

    @property
    def n_tables(self) -> int:
        """The number of views whose kernel reads raw tables."""
        return sum(entry.is_table for entry in self.entries)

    @property
    def has_many_tables(self) -> bool:
        """Whether there are so many "table" views that perhaps only a few hold a signal."""
        return self.n_tables > _FEW_TABLES

    def for_rows(self, n_rows: int) -> "Params":
        """Return the parameters with ``approximation_rank="auto"`` resolved for `n_rows` rows.

        It becomes None, an exact fit, if the rows are few enough. Otherwise it stays "auto", which
        from then on means the approximation by landmarks and cells.
        """
        if self.approximation_rank != "auto":
            return self
        are_crowded = n_rows * len(self.entries) > _CROWDED_CELL_ROWS
        limit = _MAX_ROWS_WITHOUT_CELLS if are_crowded else LIMITS.max_exact_rows
        return self if n_rows > limit else replace(self, approximation_rank=None)

    def with_p(self, p: float) -> "Params":
        """Return the parameters with the kernel weights constrained in this p-norm."""
        return replace(self, weighting=replace(self.weighting, p=p))


def draw_seed(random_state: Any) -> int:
    """Check a `random_state` parameter, and return the one seed that a fit takes from it."""
    if not isinstance(random_state, np.random.RandomState):
        check_number("random_state", random_state, "[0, 4294967295]", integer=True, also=[None])
    return int(check_random_state(random_state).randint(2**31 - 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Task(ABC):
    """A loss with its parameters.

    In every method, `y` and `weights` have one entry for each of some training rows. `problems`
    is given the distinct rows of a `Sample`, and its problems refer to them by position.
    """

    C: float | None = None  # It is None until a search has chosen it.
    max_norm: float | None = None  # If this is set, it takes the place of C.
    fit_intercept: bool = True
    share_weights: bool = True  # Whether several problems learn one kernel together.

    @property
    @abstractmethod
    def loss_type(self) -> type[Problem]:
        """The class of the task's problems."""

    @abstractmethod
    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """Return the problems to solve, each on those of its rows that have weight."""

    def check(self) -> None:
        """Refuse bad parameters."""
        check_number("max_norm", self.max_norm, "(0, inf)", also=[None])
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("share_weights", self.share_weights)

    def at(self: T, C: float) -> T:
        """Return the same task with this C."""
        return replace(self, C=float(C))

    @property
    def cost_factor(self) -> float:
        """The factor of the rows' weights in the objective: C, which must have been chosen.

        With `max_norm` it is 1, and the solver rescales the costs until that constraint is met.
        """
        C = self.C if self.max_norm is None else 1.0
        assert C is not None
        return C

    def weigh(self, y: Array, weights: Array) -> Array:
        """Return the rows' weights in the loss, given their sample weights."""
        return weights

    def emphasis(self, y: Array, weights: Array) -> float:
        """Return (mean weight in the heaviest class) / (mean weight of all rows), or 1.

        A task without classes returns 1. `Sample.scale_factor` divides the kernels by this ratio,
        so that heavily weighted rows are not simply memorised.
        """
        return 1.0

    def strata(self, y: Array) -> Array:
        """Return a code for each row, such as its class. Subsamples and folds keep some of each."""
        return np.zeros(len(y), dtype=np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array | None:
        """Return the targets that kernels may learn from, such as a table kernel's relevances."""
        return y

    def score_noise(self, y: Array, weights: Array) -> float:
        """Return s such that a constant score fitted to n rows has the standard error s / sqrt(n).

        The model stores that standard error as its `resolution`. The columns' importances use it to
        discount effects that noise alone would produce. The default of 0 discounts nothing.
        """
        return 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Task):
    """Classification, as one or more binary problems. y holds positions in `classes`."""

    classes: Array
    loss: str = "hinge"
    loss_power: float = 1.5
    multi_class: str = "ovo"
    class_weight: Any = None

    @property
    def loss_type(self) -> type[ClassificationLoss]:
        return CLASSIFICATION_LOSSES[self.loss]

    def multiclass(self, y: Array, weights: Array) -> Multiclass:
        """Return the split of the classes that have weight into binary problems."""
        return Multiclass.plan(y, weights, len(self.classes), self.multi_class)

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """Return a problem for each pair of classes, or for each class against the rest."""
        multiclass = self.multiclass(y, weights)
        cost = self.cost_factor * weights
        problems = []
        for index in range(len(multiclass.pairs)):
            labels = multiclass.labels(index, y)
            # The label is 0 for a class that is not in this problem.
            rows = np.flatnonzero(labels * cost)
            problem = self.loss_type(
                rows, labels[rows], cost[rows], self.fit_intercept, parameter=self.loss_power
            )
            problems.append(problem.simplified())
        return problems

    def check(self) -> None:
        """Refuse bad parameters.

        As in scikit-learn, `class_weight` may name labels that y lacks, provided that it names
        every class of y: a fold may have lost a class.
        """
        super().check()
        check_option("loss", self.loss, CLASSIFICATION_LOSSES)
        check_number("loss_power", self.loss_power, "[1, 10]")
        check_option("multi_class", self.multi_class, ("ovo", "ovr"))
        if isinstance(self.class_weight, dict):
            labels = self.classes.tolist()
            unknown = [label for label in self.class_weight if label not in labels]
            if unknown and any(label not in self.class_weight for label in labels):
                raise ValueError(
                    f"class_weight names {unknown}, which are not among the classes {labels}."
                )
            for label, value in self.class_weight.items():
                check_non_negative(f"class_weight[{label!r}]", value)
        elif self.class_weight is not None and str(self.class_weight) != "balanced":
            raise ValueError(
                f'class_weight must be a dict, "balanced" or None; got {self.class_weight!r}.'
            )

    def weigh(self, y: Array, weights: Array) -> Array:
        """Multiply by the class weights. "balanced" gives each class the same total weight."""
        if self.class_weight is None:
            return weights
        if self.class_weight == "balanced":
            totals = np.bincount(y, weights, len(self.classes))
            n_present = np.count_nonzero(totals) or 1  # A fold may have no weight at all.
            factors = totals.sum() / n_present / np.where(totals, totals, 1)
        else:
            factors = np.array([self.class_weight.get(c, 1.0) for c in self.classes.tolist()])
        return weights * factors[y]

    def emphasis(self, y: Array, weights: Array) -> float:
        """Return (mean weight in the heaviest class) / (mean weight of all rows), or 1.

        `Sample.scale_factor` divides the kernels by this ratio, so that heavily weighted rows are
        not simply memorised. The ratio is also computed with each class's median weight in place of
        its mean, and the smaller of the two is used. A ratio below `_LEAST_EMPHASIS` becomes 1.
        """
        if self.max_norm is not None:  # The loss is then a mean, and no weight acts as a C.
            return 1.0
        y, weights = y[weights > 0], weights[weights > 0]
        labels, counts = np.unique(y, return_counts=True)
        # Neither statistic is safe alone: the median jumps between two common weights, and one
        # heavy row can dominate the mean.
        by_class = [weights[y == label] for label in labels]
        typical = np.array([[np.median(values), values.mean()] for values in by_class])
        ratio = float((typical.max(axis=0) / np.average(typical, axis=0, weights=counts)).min())
        return ratio if ratio >= _LEAST_EMPHASIS else 1.0

    def strata(self, y: Array) -> Array:
        return y

    def score_noise(self, y: Array, weights: Array) -> float:
        """Return 2: log odds near 0, fitted to n rows, have the standard error 2 / sqrt(n)."""
        return 2.0  # A fair coin has Fisher information 1/4 about its log odds.


class CubeRoot(NamedTuple):
    """The scale ``(cbrt(y - origin) - mean) / std``, on which a skewed target may be fitted."""

    origin: float
    mean: float
    std: float

    @classmethod
    def of(cls, y: Array, weights: Array) -> "CubeRoot | None":
        """Return the scale on which these targets are standardised, or None if not skewed."""
        y, weights = y[weights > 0], weights[weights > 0]
        if (origin := root_origin(y, weights)) is None:
            return None
        roots = np.cbrt(y - origin)
        mean = np.average(roots, weights=weights)
        return cls(origin, mean, np.sqrt(np.average((roots - mean) ** 2, weights=weights)))

    def __call__(self, y: Array) -> Array:
        return (np.cbrt(y - self.origin) - self.mean) / self.std

    def roots(self, scores: Array) -> Array:
        """Return the value of ``cbrt(y - origin)`` that each score on this scale stands for."""
        return self.mean + self.std * scores


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Task):
    """Regression, with one problem for each target.

    Identical rows are merged by comparing one number for each row's y. So with several targets,
    `targets` has the distinct rows of the user's y, of shape (n_distinct, n_targets), and the y
    that is passed around holds positions in it. With one target, `targets` is None and y holds the
    values. `columns` gives the values in either case.
    """

    loss: str = "epsilon_insensitive"
    epsilon: float | str = 0.1  # The estimator replaces "auto" before any problem is posed.
    targets: Array | None = None
    factors: float | Array = 1.0  # These multiply C. There is one, or one for each target.
    units: float | Array = 1.0  # A search has divided the targets by these.
    root: CubeRoot | None = None  # If this is set, the one target is fitted on its scale.

    @property
    def loss_type(self) -> type[RegressionLoss]:
        return REGRESSION_LOSSES[self.loss]

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """Return a problem for each target, with that target's C, on the rows that have weight."""
        rows, loss = np.flatnonzero(weights), self.loss_type
        targets = np.ascontiguousarray(self.columns(y[rows]).T)
        return [
            loss(rows, target, C * weights[rows], self.fit_intercept, parameter=float(self.epsilon))
            for target, C in zip(targets, self.Cs, strict=True)
        ]

    def check(self) -> None:
        super().check()
        check_option("loss", self.loss, REGRESSION_LOSSES)
        check_number("epsilon", self.epsilon, "[0, inf)", also=["auto"])
        if self.targets is not None and not self.loss_type.takes_several_targets:
            raise ValueError(
                f'y has {self.n_targets} columns. Several targets need loss="squared_error", or a '
                "MultiOutputRegressor around this estimator. For a time and an event, use "
                "AutoKernelSurvival."
            )

    def columns(self, y: Array) -> Array:
        """Return the values of the rows' targets, with shape (n_rows, n_targets).

        With several targets, y holds positions in `targets`, the distinct rows of the user's y.
        """
        values = y[:, None] if self.targets is None else self.targets[y]
        return values if self.root is None else self.root(values)

    @property
    def n_targets(self) -> int:
        """The number of targets."""
        return 1 if self.targets is None else self.targets.shape[1]

    @property
    def Cs(self) -> Array:
        """Each target's C."""
        return self.cost_factor * self.factors * np.ones(self.n_targets)

    def at_each(self, Cs: Array) -> "Regression":
        """Return the task with one C for each target. A later `at(c)` multiplies them all by c."""
        return replace(self, C=1.0, factors=Cs)

    def of_targets(self, positions: Array) -> "Regression":
        """Return the task for only the targets (the columns of the user's y) at these positions."""
        assert self.targets is not None
        factors = np.broadcast_to(self.factors, self.n_targets)[positions]
        return replace(self, targets=self.targets[:, positions], factors=factors)

    def strata(self, y: Array) -> Array:
        """Return 1 for each row with a positive target under the Poisson loss, and otherwise 0.

        Subsamples and folds then keep some positive targets. On zeros alone that loss has no
        minimum.
        """
        if not self.loss_type.needs_non_negative_targets:
            return super().strata(y)
        return np.asarray((self.columns(y) > 0).any(axis=1), dtype=np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array:
        """Return the targets for kernels to learn from, transformed to suit the loss.

        The Poisson loss takes their square roots, and the epsilon-insensitive loss clips outliers.
        """
        return self.loss_type.for_kernels(y if self.targets is None else self.targets[y], weights)

    def score_noise(self, y: Array, weights: Array) -> float:
        """Return the targets' standard deviation in the units of the score, or the least of them.

        A constant score that is fitted to n rows has a standard error of this over sqrt(n). The
        standard deviation is estimated as sqrt(pi / 2) * (mean absolute deviation), which is exact
        for normal targets. A few wild targets are left out of it, since the loss may ignore them.
        """
        targets = np.column_stack([without_wild_values(one, weights) for one in self.columns(y).T])
        shares = weights / weights.sum()
        deviations = np.abs(targets - shares @ targets)  # Their squares might overflow.
        units = self.units * self.loss_type.score_unit(targets, shares)
        return float(np.sqrt(np.pi / 2) * np.min(shares @ deviations * units))


@dataclass(frozen=True, eq=False, kw_only=True)
class Survival(Task):
    """Cox's model of censored times. y holds positions in `outcomes`, which are distinct."""

    outcomes: Outcomes
    loss_type = Cox

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """Return the one problem. A row's target is 1 if its event was seen, and 0 if censored."""
        rows = np.flatnonzero(weights)
        outcomes, cost = self.outcomes[y[rows]], self.cost_factor * weights[rows]
        return [Cox(rows, 1.0 * outcomes.events, cost, exits=outcomes.times)]

    def risk_sets(self, y: Array, weights: Array) -> RiskSets:
        """Return which of these rows are at risk at each event time."""
        outcomes = self.outcomes[y]
        return RiskSets(outcomes.times, outcomes.events, weights)

    def weigh(self, y: Array, weights: Array) -> Array:
        """Return the sample weights, after checking that the rows with weight have events."""
        require_events(self.outcomes.events[y[weights > 0]])
        return weights

    def strata(self, y: Array) -> Array:
        """Return 1 for each row whose event was seen, and 0 for each that was censored."""
        return self.outcomes.events[y].astype(np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array:
        """Return the martingale residuals, as numeric targets for kernels to learn from.

        Kernels cannot use censored times directly. The residual is event - H(time), where event is
        0 or 1, and H is the cumulative hazard if all rows have the same hazard. It is the negative
        gradient of Cox's loss at a constant score.
        """
        return self.risk_sets(y, weights).martingale_residuals(np.zeros(len(y)))

    def score_noise(self, y: Array, weights: Array) -> float:
        """Return 1 / sqrt(share of rows with an event).

        A log hazard that is fitted to n rows has a standard error of this over sqrt(n).
        """
        # Each event brings Fisher information 1, and the mean of the strata is the share of events.
        return float(np.average(self.strata(y), weights=weights) ** -0.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class NoveltyDetection(Task):
    """The one-class SVM, which has no targets. A row's cost is its weight."""

    nu: float = 0.5
    C: float | None = 1.0
    loss_type = OneClass

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """Return the one problem, whose coefficients sum to the share `nu` of the total weight."""
        rows = np.flatnonzero(weights)
        cost = weights[rows]
        return [OneClass(rows, np.zeros(len(rows)), cost, total=self.nu * cost.sum())]

    def check(self) -> None:
        check_number("nu", self.nu, "(0, 1]")

    def kernel_targets(self, y: Array, weights: Array) -> None:
        return None
