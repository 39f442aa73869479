"""The certified wrappers and their reports, from formats 1 to 3."""

import math

from . import State, converts


@converts("certified_classifier", before=4)
def _classifier(state: State) -> State:
    return {"_sets": None, "_row_sketch": None} | state


@converts("certified_regressor", before=4)
def _regressor(state: State) -> State:
    return {"adaptive": False, "_least_target": -math.inf, "_row_sketch": None} | state


@converts("holdout_report", "interval_report", before=4)
def _report(state: State) -> State:
    return {"n_copies": 0, "unmet": ()} | state
