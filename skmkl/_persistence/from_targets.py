"""Convert the survival curves and the quantiles of formats 1 to 3."""

import numpy as np

from . import State, converts


@converts("baseline_hazard", before=4)
def _baseline_hazard(state: State) -> State:
    """Scores were not corrected for ties, and times were compared exactly."""
    margins = np.zeros(len(state["event_times"]))
    return state | {"margins": margins, "knots": np.zeros(1), "corrections": np.zeros(1)}


@converts("spread", before=4)
def _spread(state: State) -> State:
    """Rows counted as independent, and there were no atoms, no blurred ranks and no tree."""
    return state | {
        "groups": np.arange(len(state["weights"])),
        "atoms": np.full(state["residuals"].shape, np.nan),
        "rank_blur": 0.0,
        "table_parts": np.zeros(0, dtype=np.intp),
    }
