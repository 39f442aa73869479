"""Compiled loops over pairs of points.

Two values of feature j differ by min(|a - b|, limits[j]). The limit is infinite for a number. The
codes of levels lie further apart than their limit, so no one-hot matrix is needed. `columns` is the
second set of points, transposed. Each sweep along a row reads `FEATURES_AT_ONCE` features.
"""

import numpy as np

from ..._utils.arrays import Array
from ..._utils.compiled import compiled

FEATURES_AT_ONCE = 4
# This many rows share each read of a column, and their results stay in the first-level cache.
_GROUP = 4


@compiled
def _difference(a: float, b: float, limit: float) -> float:
    difference = abs(a - b)
    return difference if difference < limit else limit


@compiled
def add_distances(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Add the differences to out[0], and their squares to out[1]."""
    for start in range(0, len(rows), _GROUP):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _GROUP, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                manhattan, squared = out[0, i], out[1, i]
                for k in range(len(manhattan)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    manhattan[k] += d0 + d1 + d2 + d3
                    squared[k] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@compiled
def add_gradient(rows: Array, columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """For each feature, add the sum over pairs of slopes[0] * d + slopes[1] * d^2 to `out`."""
    for start in range(0, len(rows), _GROUP):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _GROUP, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                first, second = slopes[0, i], slopes[1, i]
                s0 = s1 = s2 = s3 = np.float32(0)
                for k in range(len(first)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    s0 += d0 * (first[k] + second[k] * d0)
                    s1 += d1 * (first[k] + second[k] * d1)
                    s2 += d2 * (first[k] + second[k] * d2)
                    s3 += d3 * (first[k] + second[k] * d3)
                out[j] += s0
                out[j + 1] += s1
                out[j + 2] += s2
                out[j + 3] += s3


@compiled
def from_distances(values: Array, left: Array, right: Array, units: Array, rates: Array) -> None:
    """In place, from the two distances in values[:2], and the two sets of points' norms.

    values[:2] become what the Laplacian and the Matern decay with. values[2:] become the additive
    and the linear kernel, which are (d(a, 0) + d(b, 0) - d(a, b)) / 2 for the two distances d.
    """
    for kind in range(2):
        norms, half, rate = right[kind], units[kind] / 2, rates[kind] * units[kind]
        for i in range(values.shape[1]):
            distances, products, norm = values[kind, i], values[kind + 2, i], left[kind, i]
            for k in range(len(distances)):
                products[k] = half * (norm + norms[k] - distances[k])
                distances[k] = np.sqrt(3 * rate * distances[k]) if kind else rate * distances[k]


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
