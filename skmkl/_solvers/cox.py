"""Cox's partial likelihood: a loss that joins the rows through their risk sets.

A coefficient is a = cost * event - m, where m is the row's expected count. With D_k the events at
the k-th event time and B_k = -sum(a) over its risk set, the conjugate has a closed form:

    g(a) = sum_i cost_i entr(m_i / cost_i) + sum_k [entr(B_k) + entr(D_k) - entr(B_k + D_k)]

where entr(x) = -x log(x). It needs m >= 0, B >= 0 and sum(a) = 0.

`RiskSets` takes sums over the rows that are still at risk at each event time, in linear time after
one sort. `Cox` is the loss.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import entr

from .._utils.arrays import Array, inner
from .problem import Multiply, Problem, Values


class RiskSets:
    """The rows at risk at each event time. Tied events share one set, as in Breslow's likelihood.

    A row is at risk until its own time, that time included, so each set holds all the later ones.
    `events` is a mask of the rows that were not censored, and all the `weights` must be positive.
    `deaths` is the events' weight at each event time. Methods that take `scores` read them as log
    relative hazards.
    """

    def __init__(self, times: Array, events: Array, weights: Array) -> None:
        """Index the rows by the risk sets that they are in, for sums in linear time.

        `events` marks the rows that were not censored. `deaths` is the events' total weight at each
        distinct event time, and `_sizes` is the number of rows at risk then.
        """
        self.events = events
        self.weights = weights
        self.event_times = np.unique(times[events])
        # A row is in the risk sets of this many event times, the first ones.
        self.n_sets = self.event_times.searchsorted(times, side="right")
        self.deaths = self.by_last_set(weights * events)
        self._latest_first = np.argsort(-self.n_sets, kind="stable")
        self._sizes = self.sums(np.ones(len(times))).astype(np.intp)

    def by_last_set(self, values: Array) -> Array:
        """Return, for each event time, the sum of `values` over the rows last at risk then.

        Those are the rows whose own time is at or after it, and before the next event time.
        """
        return np.bincount(self.n_sets, values, len(self.event_times) + 1)[1:]

    def sums(self, values: Array) -> Array:
        """Return, for each event time, the sum over the rows at risk."""
        return self.by_last_set(values)[::-1].cumsum()[::-1]

    def at_rows(self, values: Array, before_first: float = 0.0) -> Array:
        """Return, for each row, the value of the last event time at which it is at risk.

        `values` has an entry for each event time. A row that is censored before the first event is
        in no risk set, and gets `before_first`.
        """
        return np.concatenate([[before_first], values])[self.n_sets]

    def log_totals(self, scores: Array) -> Array:
        """Return log(sum of weight * exp(score) over the rows at risk), for each event time."""
        # With the latest rows first, each risk set is a prefix, so one running sum gives them all.
        terms = (np.log(self.weights) + scores)[self._latest_first]
        return np.logaddexp.accumulate(terms)[self._sizes - 1]

    def _log_steps(self, scores: Array) -> Array:
        """Return the log of Breslow's baseline hazard increment at each event time.

        The increment is the events' total weight, over the sum of weight * exp(score) at risk.
        """
        return np.log(self.deaths) - self.log_totals(scores)

    def expected(self, scores: Array) -> Array:
        """Return each row's expected number of events: its cumulative hazard at its own time."""
        log_hazards = np.logaddexp.accumulate(self._log_steps(scores))
        return np.exp(scores + self.at_rows(log_hazards, -np.inf))

    def martingale_residuals(self, scores: Array) -> Array:
        """Return each row's number of events, less the expected one."""
        return self.events - self.expected(scores)

    def losses(self, scores: Array) -> Array:
        """Return each row's term of minus the log partial likelihood, up to a constant.

        An event's term is -weight * (score + log h), where h is Breslow's baseline hazard increment
        at its time. A censored row's term is 0. The usual formula omits h's numerator, the total
        weight of the tied events. Including it keeps the sum at least 0, and makes it scale in
        proportion to the weights.
        """
        return -self.weights * self.events * (scores + self.at_rows(self._log_steps(scores)))


# A row that is censored before the first event expects no count. This floor keeps it out of
# Newton's systems without a division by zero.
_LEAST_COUNT = 1e-14
# Where the scores all but decide the order of events, the B of `Cox._carried` tends to 0 and the
# conjugate's curvature has no limit. Newton's systems add this share of the time's events to B. The
# gap is computed without it.
_LEAST_CARRIED = 1e-3


@dataclass(frozen=True, eq=False, kw_only=True)
class Cox(Problem):
    """Minus the log partial likelihood. The target is 1 for an event, and 0 for a censored time.

    A `stacked` problem of this loss has only one member.
    """

    exits: Array  # when each row leaves, by its event or by censoring

    dense = True

    @cached_property
    def risk_sets(self) -> RiskSets:
        return RiskSets(self.exits, self.target.ravel() > 0, self.cost.ravel())

    @cached_property
    def sign(self) -> Array:
        """1 for an event, and -1 for a censored row."""
        return 2 * self.target - 1

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """The bounds of a dual coefficient, cost * (event - expected events), for expected >= 0."""
        return np.full(self.cost.shape, -np.inf), self.cost * self.target

    def take(self, positions: Array) -> Problem:
        return replace(super().take(positions), exits=self.exits[positions])  # type: ignore[call-arg]

    def _counts(self, coef: Array) -> Array:
        """Return each row's expected number of events, times its cost, for some dual coefficients.

        A coefficient is the row's cost times its observed less its expected number of events.
        """
        return np.maximum(self.cost * self.target - coef, 0)

    def _carried(self, coef: Array) -> Array:
        """Return B_k = -(sum of the dual coefficients over the risk set), for each event time k.

        A coefficient is cost * (observed - expected events). From time k on, Breslow's estimate
        makes a risk set's expected and observed events equal. So B_k is the number of events that
        its rows were expected to have before time k. It is 0 at the first event time, and is
        clipped below at 0, since the loss's conjugate takes its logarithm.
        """
        carried = np.maximum(-self.risk_sets.sums(coef.ravel()), 0)
        carried[0] = 0
        return carried

    def row_losses(self, scores: Array) -> Array:
        return self.risk_sets.losses(scores.ravel()).reshape(scores.shape)

    def row_duals(self, coef: Array) -> Array:
        """Return each row's share of the loss's concave conjugate, for the dual value.

        A row's `cost` is C times its weight. With entr(x) = -x log(x), a row has the term
        cost * entr(e), where e is the number of events that the coefficients expect of the row. An
        event time has the term entr(carried) + entr(deaths) - entr(carried + deaths). `deaths` is
        its events' total cost, and `carried` is minus the sum of the dual coefficients over its
        risk set. That term is shared among the time's events, in proportion to their costs.
        """
        sets, carried = self.risk_sets, self._carried(coef)
        per_event = (entr(carried) + entr(sets.deaths) - entr(carried + sets.deaths)) / sets.deaths
        per_row = entr(self._counts(coef) / self.cost)
        return self.cost * (per_row + self.target * sets.at_rows(per_event))

    def prox(self, scores: Array, centre: Values = 0.0, ridge: Values = 0.0) -> tuple[Array, Array]:
        """Return minus the loss's gradient in the scores, and cost * expected events for each row.

        The second is the diagonal term of the loss's Hessian, and `coupling` accounts for the terms
        between rows. The loss is smooth, so the proximal term's `centre` and `ridge` are ignored.
        """
        counts = self.cost * self.risk_sets.expected(scores.ravel())
        return self.cost * self.target - counts, counts

    def curvature(self, coef: Array) -> Array:
        """Return the diagonal term of the conjugate's curvature: 1 / (cost * expected events)."""
        return 1 / np.maximum(self._counts(coef), _LEAST_COUNT * self.cost)

    def coupling(self, coef: Array) -> Multiply:
        """Return a function that multiplies by the part of the dual's curvature that joins rows.

        The conjugate has a term for each event time, which depends on the coefficients only through
        their sum B over the risk set. Its curvature is v = D / (B (B + D)), where D is the events'
        total cost. So the matrix is the sum over the times of v r r', where r marks the rows at
        risk. This is the covariance of a random walk: that of the log cumulative hazard's errors.
        """
        sets, carried = self.risk_sets, self._carried(coef)
        variances = sets.deaths / (carried + sets.deaths) / (carried + _LEAST_CARRIED * sets.deaths)
        variances[0] = 0

        def multiply(vectors: Array) -> Array:
            """Multiply each vector by sum_k variances_k r_k r_k', where r_k marks risk set k."""
            return np.array([sets.at_rows((variances * sets.sums(v)).cumsum()) for v in vectors])

        return multiply

    def curvature_along(self, shift: Array, scores: Array, rates: Array) -> float:
        """Return the second derivative of loss(scores + t * shift) in t, for a line search.

        It is the shift's variance within each risk set, where rows count by their hazards, summed
        over the events. `rates` are the rows' expected events from `prox`, so `rates @ shift^2` is
        the sum of the mean squares.
        """
        # A constant changes no variance, and a positive shift can be averaged in logarithms.
        sets, positive = self.risk_sets, shift - shift.min() + 1e-300
        means = np.exp(sets.log_totals(scores + np.log(positive)) - sets.log_totals(scores))
        return max(rates @ positive**2 - sets.deaths @ means**2, 0.0)

    def balance(self, scores: Array, centre: Values, ridge: Values, start: float = 0.0) -> float:
        """Return the intercept `start` unchanged, since Cox's loss does not depend on it."""
        return start

    def best_intercepts(self, scores: Array) -> Array:
        """Return the intercept that makes the weighted mean score 0. Any gives the same loss."""
        return -inner(self.cost, scores) / self.cost.sum(axis=1)

    def feasible(self, coef: Array) -> Array:
        """Return nearby dual coefficients at which the conjugate is finite, and which sum to 0.

        A coefficient is cost * (observed - expected events). The conjugate is finite if no expected
        count is negative, and no B_k is, where B_k is minus the coefficients' sum over the risk set
        of event time k.
        """
        sets, observed = self.risk_sets, self.cost * self.target
        # A row that is in no risk set has no expected events. The other rows' counts are scaled to
        # the observed total, so that the coefficients sum to 0.
        counts = (self._counts(coef) + _LEAST_COUNT * self.cost) * (sets.n_sets > 0)
        counts *= observed.sum() / counts.sum()
        # Negative B are raised to 0. The rows that are last at risk at time k are then rescaled to
        # the total that these B imply: that time's events, plus B_k - B_(k+1).
        carried = self._carried(observed - counts)
        totals = np.maximum(sets.deaths + carried - np.r_[carried[1:], 0], 0)
        return observed - counts * sets.at_rows(totals / sets.by_last_set(counts))
