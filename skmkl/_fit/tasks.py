"""What is to be learned. Each task has its own parameters, and turns rows into problems.

The parameters that a fit has whatever its task.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import check_random_state

from .._data.targets import Outcomes, require_events
from .._gram.factory import Source, kind_of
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
from .._utils.parameters import check_flag, check_number, check_option, pick
from .._utils.progress import Report
from .._utils.resources import Resources
from .entries import live_entries

# Each view needs its own cells. If their rows sum to more than the first number, the cells would be
# small, so a fit stays exact up to the second.
_CROWDED_CELL_ROWS, _MAX_ROWS_WITHOUT_CELLS = 270_000, 16_000
_FEW_TABLES = 16


@dataclass(frozen=True)
class Params:
    """The kernels, how they are weighed, and when to stop."""

    kernels: Any = "auto"
    scaling: str | None = "auto"
    missing: str = "error"
    approximation_rank: int | str | None = None
    weighting: Weighting = Weighting()
    tol: float = 1e-3
    max_iter: int = 200
    resources: Resources = Resources()
    seed: int = 0
    with_companions: bool = False  # whether a table bank brings its `_companions`
    # Whether table banks keep equal relevances. None leaves that to the numbers of views and rows.
    equal_relevances: bool | None = None
    max_cell_size: int | None = None  # for a search, whose cells may be smaller
    report: Report | None = None

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> "Params":
        """The checked record of an estimator's parameters."""
        params = pick(
            cls,
            parameters,
            weighting=pick(Weighting, parameters),
            resources=pick(Resources, parameters),
            seed=draw_seed(parameters["random_state"]),
            report=None,
        )
        params._check()
        return params

    @property
    def gram_kind(self) -> type[Source]:
        """For what must be known before there is a Gram: `is_exact` and `max_pairwise_rows`."""
        return kind_of(self.approximation_rank)

    @property
    def has_many_tables(self) -> bool:
        """Whether the "table" views are so many that perhaps only a few of them hold a signal."""
        return sum(entry.is_table for entry in live_entries(self.kernels)) > _FEW_TABLES

    def for_rows(self, n_rows: int) -> "Params":
        """The rank stays "auto" only if these rows are to get cells."""
        if self.approximation_rank != "auto":
            return self
        are_crowded = n_rows * len(live_entries(self.kernels)) > _CROWDED_CELL_ROWS
        limit = _MAX_ROWS_WITHOUT_CELLS if are_crowded else LIMITS.max_exact_rows
        return self if n_rows > limit else replace(self, approximation_rank=None)

    def with_p(self, p: float) -> "Params":
        return replace(self, weighting=replace(self.weighting, p=p))

    def _check(self) -> None:
        rank = self.approximation_rank
        check_option("scaling", self.scaling, SCALINGS)
        check_option("missing", self.missing, ("error", "predict_view", "ignore_view"))
        check_number("approximation_rank", rank, "[1, inf)", integer=True, also=["auto", None])
        check_number("tol", self.tol, "(0, inf)")
        check_number("max_iter", self.max_iter, "[1, inf)", integer=True)
        self.resources.check()
        self.weighting.check()
        self.weighting.require("approximation_rank", rank, (None,))
        if not self.weighting.positive and self.scaling not in ("auto", "variance", "trace"):
            raise ValueError(
                'positive=False needs scaling="variance" or "trace", without which signed '
                f"weights can grow without limit; got scaling={self.scaling!r}."
            )


def draw_seed(random_state: Any) -> int:
    if not isinstance(random_state, np.random.RandomState):
        check_number("random_state", random_state, "[0, 4294967295]", integer=True, also=[None])
    return int(check_random_state(random_state).randint(2**31 - 1))


T = TypeVar("T", bound="Supervised")
# Classes whose weights differ by less than this, as they do by chance, count as equal.
_LEAST_EMPHASIS = 1.5


class Task(ABC):
    """`y` and `weights` are those of the distinct rows, except in `weigh` and `kernel_targets`."""

    share_weights: bool = True
    max_norm: float | None = None

    @abstractmethod
    def check(self) -> None:
        """Refuse bad parameters."""

    @abstractmethod
    def problems(self, y: Array, weights: Array) -> list[Problem]:
        """The problems to solve."""

    @property
    def cost_factor(self) -> float:
        """What the problems' costs are, over their rows' weights."""
        return 1.0

    @property
    def gives_log_odds(self) -> bool:
        return False

    @property
    def is_dense(self) -> bool:
        """Whether every row is a support vector, so that the solver needs only products."""
        return False

    def weigh(self, y: Array, weights: Array) -> Array:
        """The rows' weights in the loss."""
        return weights

    def emphasis(self, y: Array, weights: Array) -> float:
        """How many times the average row's weight the rows of the heaviest class have."""
        return 1.0

    def strata(self, y: Array) -> Array:
        """The kinds of row that every sample and every fold must keep, as codes."""
        return np.zeros(len(y), dtype=np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array | None:
        """The y that kernels are fitted with, for rows of positive weight."""
        return y

    def multiclass(self, y: Array, weights: Array) -> Multiclass | None:
        """How the problems' scores become classes, if they do."""
        return None

    def score_noise(self, y: Array, weights: Array) -> float:
        """The spread of one row's target about a constant, in the units of the scores."""
        return 0.0

    def attributes(self, multiclass: Any, intercepts: Array) -> dict[str, Any]:
        """The fitted attributes that only this task has."""
        return {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Supervised(Task):
    """A task with a C. That is None while a search has still to choose it."""

    C: float | None = None
    fit_intercept: bool = True

    @property
    @abstractmethod
    def loss_type(self) -> type[Problem]:
        """The class of its problems."""

    @property
    def is_dense(self) -> bool:
        return self.loss_type.dense

    def at(self: T, C: float) -> T:
        return replace(self, C=float(C))

    @property
    def cost_factor(self) -> float:
        if self.max_norm is not None:
            return 1.0
        assert self.C is not None
        return self.C


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Supervised):
    classes: Array
    loss: str = "hinge"
    loss_power: float = 1.5
    max_norm: float | None = None
    multi_class: str = "ovo"
    share_weights: bool = True
    class_weight: Any = None

    def check(self) -> None:
        check_option("loss", self.loss, CLASSIFICATION_LOSSES)
        check_number("loss_power", self.loss_power, "[1, 10]")
        check_number("max_norm", self.max_norm, "(0, inf)", also=[None])
        check_option("multi_class", self.multi_class, ("ovo", "ovr"))
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("share_weights", self.share_weights)
        if isinstance(self.class_weight, dict):
            self._check_class_weights()
        elif not (self.class_weight is None or self.is_balanced):
            raise ValueError(
                f'class_weight must be a dict, "balanced" or None; got {self.class_weight!r}.'
            )

    @property
    def loss_type(self) -> type[ClassificationLoss]:
        return CLASSIFICATION_LOSSES[self.loss]

    @property
    def gives_log_odds(self) -> bool:
        return self.loss_type.gives_log_odds

    @property
    def is_balanced(self) -> bool:
        return isinstance(self.class_weight, str) and self.class_weight == "balanced"

    def _check_class_weights(self) -> None:
        labels = self.classes.tolist()
        unknown = [label for label in self.class_weight if label not in labels]
        if unknown and any(label not in self.class_weight for label in labels):
            raise ValueError(
                f"class_weight names {unknown}, which are not among the classes {labels}."
            )
        for label, value in self.class_weight.items():
            check_number(f"class_weight[{label!r}]", value, "[0, inf)")

    def weigh(self, y: Array, weights: Array) -> Array:
        if self.class_weight is None:
            return weights
        if self.is_balanced:
            totals = np.bincount(y, weights, len(self.classes))
            n_present = max(np.count_nonzero(totals), 1)  # a fold may have no weight at all
            factors = totals.sum() / n_present / np.where(totals, totals, 1)
        else:
            factors = np.array([self.class_weight.get(c, 1.0) for c in self.classes.tolist()])
        return weights * factors[y]

    def emphasis(self, y: Array, weights: Array) -> float:
        if self.max_norm is not None:  # the loss is then a mean, and no weight acts as a C
            return 1.0
        y, weights = y[weights > 0], weights[weights > 0]
        labels, counts = np.unique(y, return_counts=True)
        # Both must agree: a median jumps between two common weights, and a mean follows one row.
        own = [weights[y == label] for label in labels]
        typical = np.array([[np.median(some), some.mean()] for some in own])
        ratio = float((typical.max(axis=0) / np.average(typical, axis=0, weights=counts)).min())
        return ratio if ratio >= _LEAST_EMPHASIS else 1.0

    def strata(self, y: Array) -> Array:
        return y

    def multiclass(self, y: Array, weights: Array) -> Multiclass:
        return Multiclass.plan(y, weights, len(self.classes), self.multi_class)

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        multiclass = self.multiclass(y, weights)
        cost, problems = self.cost_factor * weights, []
        for k in range(len(multiclass.pairs)):
            labels = multiclass.labels(k, y)
            rows = np.flatnonzero(labels * cost)
            problem = self.loss_type(
                rows, labels[rows], cost[rows], self.fit_intercept, parameter=self.loss_power
            )
            problems.append(problem.simplified())
        return problems

    def score_noise(self, y: Array, weights: Array) -> float:
        return 2.0  # a fair coin has Fisher information 1/4 about its log odds

    def attributes(self, multiclass: Multiclass, intercepts: Array) -> dict[str, Any]:
        return {"classes_": self.classes, "problems_": multiclass.named_pairs(self.classes)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Supervised):
    """With several targets, y holds positions in `targets`, which has their distinct rows."""

    loss: str = "epsilon_insensitive"
    epsilon: float | str = 0.1  # a search replaces "auto"
    share_weights: bool = True
    targets: Array | None = None
    factors: Any = 1.0  # of C: one, or one for each target
    units: Any = 1.0  # what a search has divided the targets by, and will multiply the scores by

    def check(self) -> None:
        check_option("loss", self.loss, REGRESSION_LOSSES)
        check_number("epsilon", self.epsilon, "[0, inf)", also=["auto"])
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("share_weights", self.share_weights)
        if self.targets is not None and not self.loss_type.takes_several_targets:
            raise ValueError(
                f'y has {self.n_targets} columns. Several targets need loss="squared_error", or a '
                "MultiOutputRegressor around this estimator. For a time and an event, use "
                "AutoKernelSurvival."
            )

    @property
    def loss_type(self) -> type[RegressionLoss]:
        return REGRESSION_LOSSES[self.loss]

    @property
    def n_targets(self) -> int:
        return 1 if self.targets is None else self.targets.shape[1]

    @property
    def Cs(self) -> Array:
        """Each target's C."""
        return self.cost_factor * self.factors * np.ones(self.n_targets)

    @property
    def reported_C(self) -> float | Array:
        """One number for one target, and an array for several."""
        return float(self.Cs[0]) if self.targets is None else self.Cs

    def at_each(self, Cs: Array) -> "Regression":
        return replace(self, C=1.0, factors=Cs)

    def of_targets(self, positions: Array) -> "Regression":
        """The task of some of its several targets."""
        assert self.targets is not None
        factors = self.factors[positions] if np.ndim(self.factors) else self.factors
        return replace(self, targets=self.targets[:, positions], factors=factors)

    def columns(self, y: Array) -> Array:
        """The rows' targets, with shape (n_rows, n_targets)."""
        return y[:, None] if self.targets is None else self.targets[y]

    def strata(self, y: Array) -> Array:
        """Amounts that are all zero have no fit, so the positive ones are a stratum."""
        if not self.loss_type.needs_non_negative_targets:
            return super().strata(y)
        return np.asarray((self.columns(y) > 0).any(axis=1), dtype=np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array:
        return self.loss_type.for_kernels(y if self.targets is None else self.targets[y], weights)

    def score_noise(self, y: Array, weights: Array) -> float:
        targets, shares = self.columns(y), weights / weights.sum()
        deviations = np.abs(targets - shares @ targets)  # their squares might overflow
        units = self.units * self.loss_type.score_unit(targets, shares)
        return float(np.sqrt(np.pi / 2) * np.mean(shares @ deviations * units))

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        rows, loss = np.flatnonzero(weights), self.loss_type
        targets, weights = np.ascontiguousarray(self.columns(y[rows]).T), weights[rows]
        return [
            loss(rows, target, C * weights, self.fit_intercept, parameter=float(self.epsilon))
            for target, C in zip(targets, self.Cs, strict=True)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Survival(Supervised):
    """y holds positions in `outcomes`, which are distinct."""

    outcomes: Outcomes

    def check(self) -> None:
        """It has no parameters of its own."""

    @property
    def loss_type(self) -> type[Cox]:
        return Cox

    def risk_sets(self, y: Array, weights: Array) -> RiskSets:
        outcomes = self.outcomes[y]
        return RiskSets(outcomes.times, outcomes.events, weights)

    def weigh(self, y: Array, weights: Array) -> Array:
        require_events(self.outcomes.events[y[weights > 0]])
        return weights

    def strata(self, y: Array) -> Array:
        return self.outcomes.events[y].astype(np.intp)

    def kernel_targets(self, y: Array, weights: Array) -> Array:
        """The loss's slope at equal hazards."""
        return self.risk_sets(y, weights).martingale_residuals(np.zeros(len(y)))

    def score_noise(self, y: Array, weights: Array) -> float:
        """Each event brings Fisher information 1 about a log hazard."""
        return float(np.average(self.strata(y), weights=weights) ** -0.5)

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        rows = np.flatnonzero(weights)
        outcomes, cost = self.outcomes[y[rows]], self.cost_factor * weights[rows]
        return [Cox(rows, 1.0 * outcomes.events, cost, exits=outcomes.times)]


@dataclass(frozen=True)
class NoveltyDetection(Task):
    nu: float = 0.5

    def check(self) -> None:
        check_number("nu", self.nu, "(0, 1]")

    def kernel_targets(self, y: Array, weights: Array) -> None:
        return None

    def problems(self, y: Array, weights: Array) -> list[Problem]:
        rows = np.flatnonzero(weights)
        cost = weights[rows]
        return [OneClass(rows, np.zeros(len(rows)), cost, total=self.nu * cost.sum())]

    def attributes(self, multiclass: None, intercepts: Array) -> dict[str, Any]:
        return {"offset_": -float(intercepts[0])}
