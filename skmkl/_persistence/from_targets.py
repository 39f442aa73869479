"""Convert the survival curves and the quantiles of formats 1 to 3."""

import numpy as np

from . import State, converts


@converts("baseline_hazard", before=4)
def _baseline_hazard(state: State) -> State:
    """Scores were not corrected for ties, and times were compared exactly."""
    margins = np.zeros(len(state["event_times"]))
    return state | {"margins": margins, "knots": np.zeros(1), "corrections": np.zeros(1)}
