"""A regression's targets without their units, and without their wild values."""

from dataclasses import replace

import numpy as np

from ..._fit.rows import Rows
from ..._fit.tasks import Regression
from ..._utils.arrays import Array
from ...kernels._table.targets import without_wild_values
from .calibration import Rescaling

_LARGEST = 1e120


def _wild_warnings(given: Array, tamed: Array) -> tuple[Warning, ...]:
    distances = np.abs(given / 2 - tamed / 2)
    if not distances.any():
        return ()
    row, target = np.unravel_index(distances.argmax(), distances.shape)
    message = (
        f"{np.count_nonzero(distances):,} of the targets, such as {given[row, target]:.9g}, lie "
        f"far beyond the others, which range from {tamed[:, target].min():.6g} to "
        f"{tamed[:, target].max():.6g}. They were moved into that range. If they are real, fit "
        "their logarithm or another transform, with TransformedTargetRegressor."
    )
    return (UserWarning(message),)


def standardised(
    task: Regression, rows: Rows
) -> tuple[Regression, Rows, Rescaling, tuple[Warning, ...]]:
    """The task and rows with targets of about unit spread; the map back; and any warning."""
    live = rows.weights > 0
    given, weights = task.columns(rows.y[live]), rows.weights[live]
    tamed = np.column_stack([without_wild_values(column, weights) for column in given.T])
    low, high = tamed.min(axis=0), tamed.max(axis=0)
    if max(high.max(), -low.min()) > _LARGEST:
        raise ValueError(
            f"y has values beyond {_LARGEST:g}, whose squared errors would overflow. Divide it by "
            "a constant."
        )
    centres, units = low / 2 + high / 2, np.where(low < high, high / 2 - low / 2, 1.0)
    scaled = (tamed - centres) / units
    variances = np.average((scaled - weights @ scaled / weights.sum()) ** 2, 0, weights)
    # The spreads are rounded, so that the order of the sums above changes nothing.
    spreads = 2 ** (np.round(4 * np.log2(np.where(variances > 1e-30, variances, 1))) / 8)
    y = np.zeros_like(rows.y)
    if task.targets is None:
        y[live] = (scaled / spreads)[:, 0]
    else:
        distinct, codes = np.unique(scaled / spreads, axis=0, return_inverse=True)
        task, y[live] = replace(task, targets=distinct), codes.ravel()
    to_units = Rescaling(units * spreads, centres)
    task = replace(task, units=to_units.factors)
    return task, replace(rows, y=y), to_units, _wild_warnings(given, tamed)
