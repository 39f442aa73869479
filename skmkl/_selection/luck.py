"""Tell a regression's real gain over a constant from a gain that came by luck.

Under heavy-tailed noise, two extreme targets that happen to be neighbours predict each other, and
that one coincidence can decide the held-out loss. On a small table any noise can do the same.
"""

import numpy as np

from .._fit.tasks import Regression
from .._utils.arrays import Array
from .._validation.held_out import HeldOut

# Of 360 generated tables of 30 to 250 rows, with normal and heavy-tailed noise, the C of least
# held-out loss left 23 more than 5% above a constant's squared error. With this test none is.
# It costs 4% of the squared error where a signal is faint for the number of rows.
_N_LUCKY = 2
_LEAST_ROWS_GAINED = 8


def beats_constant(held_out: HeldOut, constant: HeldOut) -> Array:
    """Tell for each target whether its held-out loss is clearly below a constant's.

    The rows that gain most do not count, and the others must gain the loss of several rows. Both
    arguments hold out the same rows.
    """
    task = held_out.fits[0].task
    assert isinstance(task, Regression)
    targets, criterion = task.columns(held_out.y), task.loss_type.criterion
    gains = criterion(targets, constant.scores) - criterion(targets, held_out.scores)
    # A merged row may stand for many draws, of which only one is taken for lucky.
    one_draw = (held_out.sample.weights / held_out.draws)[held_out.rows]
    one_draw = np.minimum(one_draw, held_out.weights) / held_out.weights.sum()
    lucky = np.sort(np.maximum(gains, 0) * one_draw[:, None], axis=0)[-_N_LUCKY:]
    losses = held_out.loss() + lucky.sum(axis=0)
    one_row = held_out.loss() * np.average(one_draw, weights=held_out.weights)
    return constant.loss() - losses > _LEAST_ROWS_GAINED * one_row
