"""Compiled loops over pairs of coded rows.

Two values of feature j differ by min(|a - b|, limits[j]). The limit is infinite for a number. For
a level it is 1, so that any two codes differ by 1 and no one-hot matrix is needed. `columns` is the
second set of rows, transposed.
"""

import numpy as np

from ..._utils.arrays import Array
from ..._utils.compiled import compiled

# This many rows share each read of a column, and their results stay in the first-level cache.
_GROUP = 4


@compiled
def add_distances(rows: Array, columns: Array, limits: Array, factors: Array, out: Array) -> None:
    """Add the weighted differences to out[0], and their weighted squares to out[1]."""
    for start in range(0, len(rows), _GROUP):
        for j in range(len(limits)):
            column = columns[j]
            limit = limits[j]
            first = factors[0, j]
            second = factors[1, j]
            for i in range(start, min(start + _GROUP, len(rows))):
                value = rows[i, j]
                manhattan = out[0, i]
                squared = out[1, i]
                for k in range(len(manhattan)):
                    difference = abs(value - column[k])
                    difference = difference if difference < limit else limit
                    manhattan[k] += first * difference
                    squared[k] += second * difference * difference


@compiled
def add_gradient(rows: Array, columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """Given a function's slopes in the two distances, add its slopes in the factors to `out`."""
    for start in range(0, len(rows), _GROUP):
        for j in range(len(limits)):
            column = columns[j]
            limit = limits[j]
            for i in range(start, min(start + _GROUP, len(rows))):
                value = rows[i, j]
                manhattan = slopes[0, i]
                squared = slopes[1, i]
                first = np.float32(0)
                second = np.float32(0)
                for k in range(len(manhattan)):
                    difference = abs(value - column[k])
                    difference = difference if difference < limit else limit
                    first += manhattan[k] * difference
                    second += squared[k] * difference * difference
                out[0, j] += first
                out[1, j] += second


@compiled
def subtract_overlaps(
    rows: Array,
    values: Array,
    starts: Array,
    stops: Array,
    other_rows: Array,
    other_values: Array,
    out: Array,
) -> None:
    """Turn sums of two sparse rows' norms into distances.

    Entry e of the first matrix shares its column with entries starts[e]:stops[e] of the other.
    """
    for entry in range(len(rows)):
        a = values[entry]
        manhattan = out[0, rows[entry]]
        squared = out[1, rows[entry]]
        for other in range(starts[entry], stops[entry]):
            b = other_values[other]
            manhattan[other_rows[other]] -= abs(a) + abs(b) - abs(a - b)
            squared[other_rows[other]] -= 2 * a * b
