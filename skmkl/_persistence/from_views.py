"""Conversions of the Gaussian banks from formats 1 to 3."""

from . import State, converts


@converts("gaussian_bank", before=4)
def _never_rescaled(state: State) -> State:
    return state | {"rescale": False}


@converts("gaussian_bank", "metric_gaussian", before=4)
def _without_factors(state: State) -> State:
    return state | {"factors_": None} if "encoder_" in state else state
