"""Conversions of the bounds' reports, and of what they rely on, from formats 1 to 3."""

from . import State, converts


@converts("gaussian_bank", "metric_gaussian", before=4)
def _gaussian_bank(state: State) -> State:
    """A level that was not seen in training was encoded as all zeros."""
    return state | {"_marks_new_levels": False}


@converts("bound_report", before=4)
def _bound_report(state: State) -> State:
    """Every row was counted as a draw."""
    return state | {"n_copies": 0, "errors_on_copies": 0.0}


@converts("row_sketch", before=4)
def _row_sketch(state: State) -> State:
    """The first rows were not kept, and in format 1 neither was a checksum of the labels."""
    return {"label_checksum": None} | state | {"leading": None, "leading_checksum": None}
