"""Tell a regression's real gain over a constant from a gain that came by luck.

Under heavy-tailed noise, two extreme targets that happen to be neighbours predict each other, and
that one coincidence can decide the held-out loss. On a small table any noise can do the same.
"""

import numpy as np

from .._fit.tasks import Regression
from .._utils.arrays import Array
from .._validation.held_out import HeldOut

# Of 360 generated tables of 30 to 250 rows, with normal and heavy-tailed noise, the C of least
# held-out loss left 23 more than 5% worse than a constant. Discounting the two luckiest rows leaves
# 7. Asking also for a gain of six rows' loss leaves none, and costs 2% where a signal is faint.
_N_LUCKY = 2
_LEAST_ROWS_GAINED = 6


def _draw_shares(held_out: HeldOut) -> Array:
    """Return the share of the held-out weight that one draw of each entry has."""
    one_draw = (held_out.sample.weights / held_out.draws)[held_out.rows]
    return np.minimum(one_draw, held_out.weights) / held_out.weights.sum()


def loss_without_luck(held_out: HeldOut) -> Array:
    """Return each target's mean loss, with the rows that gain most scored as by a constant."""
    task = held_out.fits[0].task
    assert isinstance(task, Regression)
    loss, targets = task.loss_type, task.columns(held_out.y)
    shares = held_out.weights / held_out.weights.sum()
    losses = loss.criterion(targets, held_out.scores)
    gains = loss.criterion(targets, loss.link(shares @ targets)) - losses
    gains = np.maximum(gains, 0) * _draw_shares(held_out)[:, None]
    return shares @ losses + np.sort(gains, axis=0)[-_N_LUCKY:].sum(axis=0)


def beats_constant(losses: Array, constant: HeldOut) -> Array:
    """Tell for each target whether its loss is clearly below the constant's on the same rows."""
    one_row = np.average(_draw_shares(constant), weights=constant.weights)
    return constant.loss() - losses > _LEAST_ROWS_GAINED * one_row * losses
