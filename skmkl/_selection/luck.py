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
# A fit this near a constant, as a share of the constant's loss, can lose no more than about that.
# Allowing such fits keeps faint signals in heavy-tailed targets, such as medical costs.
_HARMLESS_SHARE = 0.05


def is_trusted(held_out: HeldOut, constant: HeldOut) -> Array:
    """Tell for each target whether the fit is clearly better than a constant, or close to one.

    To be clearly better, the rows that gain most do not count, and the others must gain the loss
    of several rows. Both arguments hold out the same rows.
    """
    task = held_out.fits[0].task
    assert isinstance(task, Regression)
    loss, targets = task.loss_type, task.columns(held_out.y)
    shares = held_out.weights / held_out.weights.sum()
    # A merged row may stand for many draws, of which only one is taken for lucky.
    one_draw = (held_out.sample.weights / held_out.draws)[held_out.rows] / held_out.weights.sum()
    one_draw = np.minimum(one_draw, shares)

    def mean_without_largest(values: Array) -> Array:
        largest = np.sort(np.maximum(values, 0) * one_draw[:, None], axis=0)[-_N_LUCKY:]
        return shares @ values - largest.sum(axis=0)

    constant_losses = loss.criterion(targets, constant.scores)
    gain = mean_without_largest(constant_losses - loss.criterion(targets, held_out.scores))
    is_better = gain > _LEAST_ROWS_GAINED * (shares @ one_draw) * held_out.loss()
    departure = shares @ loss.criterion(loss.inverse_link(constant.scores), held_out.scores)
    return is_better | (departure <= _HARMLESS_SHARE * mean_without_largest(constant_losses))
