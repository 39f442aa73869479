"""The choice of C on some of the rows, and the one fit that pays for all of them."""

from collections.abc import Callable

from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.sample import Sample
from .._fit.tasks import Supervised
from .._utils.arrays import Array
from .held_out import HeldOut, held_out_scores
from .paths import first_minimum, rough

# The first few fits may all be near the constant, and differ only by chance.
N_ALWAYS_TRIED = 4


def best_C(
    params: Params, task: Supervised, part: Sample, Cs: Array, loss: Callable[[HeldOut], float]
) -> HeldOut:
    """The held-out scores of least loss, along rough fits at rising C."""
    candidates = held_out_scores(rough(params), task, part, Cs.tolist())
    return first_minimum(candidates, loss, N_ALWAYS_TRIED)[0]


def final_fit(params: Params, task: Supervised, sample: Sample, best: HeldOut) -> Fit:
    """The fit of the whole sample, started from the search's if that had the same rows."""
    is_same = best.start is not None and best.start.sample.rows is sample.rows
    return fit(params, task.at(best.C), sample, best.start if is_same else None)
