"""The baseline hazard, which turns a risk score into a survival curve."""

from dataclasses import dataclass

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array

_MAX_LOG_HAZARD = 700.0  # its exponential is still finite


@stored("baseline_hazard")
@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """The cumulative hazard for a score of 0. It steps up at each training event's time.

    A time that falls short of an event time by no more than its margin is taken for that time,
    rounded. The corrections, which are interpolated between the knots, undo the shrinking of
    the scores by tied times.
    """

    event_times: Array
    margins: Array
    log_cumulative: Array
    knots: Array
    corrections: Array
    are_durations: bool

    def survival(self, times: Array, scores: Array) -> Array:
        """Return shape (n_rows, n_times), from scores of shape (n_rows, 1)."""
        n_steps = (self.event_times - self.margins).searchsorted(times, "right")
        logs = np.r_[-np.inf, self.log_cumulative][n_steps]
        scores = scores + np.interp(scores, self.knots, self.corrections)
        return np.exp(-np.exp(np.minimum(scores + logs, _MAX_LOG_HAZARD)))
