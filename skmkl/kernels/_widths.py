"""The scales that kernels take from the training rows: widths, and the units of the columns.

The bounds hold for kernels that were fixed before the rows were seen, or were chosen from a
countable set at a penalty, their *description length*. So a gamma is rounded to the *lattice* of
powers of 2^(1/8), and a column is divided only by a power of two. An *octave* is a factor of 2.

Columns in mixed units need such a division, or the widest decides every distance. Pixels and word
counts share a unit, and lose by it. `compare_units` lets the error of nearest neighbours decide.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._data.containers import Matrix
from .._data.hashing import row_keys
from .._utils.arrays import Array
from ._distances import squared_euclidean
from ._table.examples import check_targets, group_means, numeric_targets

STEPS_PER_OCTAVE = 8


def lattice_index(gamma: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """Return the whole number i for which 2**(i / steps) is nearest to gamma, or to each gamma.

    Gammas are rounded to these powers, so that a bound can cover the choice among them.
    """
    return np.round(steps * np.log2(gamma))


def lattice_width(index: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """Return 2**(index / steps), computed so that widths an octave apart differ by exactly 2."""
    octaves, rest = np.divmod(index, steps)
    return np.ldexp(2.0 ** (rest / steps), np.asarray(octaves, dtype=int))


def index_length(index: Any) -> float:
    """Return the penalty in nats that a bound adds for choosing this integer, or these integers.

    It is minus the log of the prior ``1 / (1.5 (|i| + 1) (|i| + 2))``, which sums to 1 over all the
    integers i and favours the small ones.
    """
    size = np.abs(index)
    return float(np.log(1.5 * (size + 1) * (size + 2)).sum())


def rounded_width(typical_distance: float) -> tuple[float, float]:
    """Return the gamma for this typical distance between rows, and the bounds' penalty for it.

    The gamma is the power of 2^(1/8) nearest to 1 / typical_distance, or 1 if the distance is 0.
    Rounding makes the possible gammas countable, so a union bound can cover the choice among them.
    """
    index = lattice_index(1 / typical_distance) if typical_distance > 1e-300 else 0.0
    return float(lattice_width(index)), index_length(index)


# Standard deviations within this ratio are not compared, so standardised columns cost no time.
_LIKE_SCALES = 3.0
# Units are compared on so many rows. Fewer would show nothing, and the most take two milliseconds.
_MIN_ROWS, _MAX_ROWS = 16, 256
# The bounds' penalty for dividing the columns at all. A gamma is a float, so its lattice index is
# below 8,200 in size. That leaves 1.6e-4 of `index_length`'s prior unused, which is over exp(-9).
# So dividing is covered at no cost to the models that do not divide.
_DIVISION_NATS = 9.0
# Kernels that keep the given units warn only if dividing would remove this many standard errors,
# and this share, of the neighbours' error.
_EVIDENCE_TO_WARN, _GAIN_TO_WARN = 3.0, 0.2


class Division(NamedTuple):
    """A division of the numeric columns by powers of two, and what neighbours gain by it."""

    octaves: Array = np.zeros(0)  # each column's exponent
    gain: float = 0.0  # the share of the held-out error that it removes
    evidence: float = 0.0  # that gain, in standard errors
    description_length: float = 0.0  # the penalty in the bounds for choosing it

    @property
    def cautions(self) -> tuple[str, ...]:
        """A warning for a kernel that keeps the columns' units, if rescaling would clearly help."""
        if self.evidence < _EVIDENCE_TO_WARN or self.gain < _GAIN_TO_WARN:
            return ()
        return (
            "The features have unequal scales, and the widest decide every distance: on scaled "
            f"columns, nearest neighbours have {self.gain:.0%} less error. Put a StandardScaler on "
            'the numeric columns, or use the kernel "auto" or "table" of MultiKernelSVC or '
            "MultiKernelSVR, which take any units.",
        )


def compare_units(X: Matrix, variances: Array, y: Any, weights: Array | None) -> Division:
    """Measure whether dividing each numeric column by about its standard deviation would help.

    The divisors are powers of two. The gain is the fall in the leave-one-out error of nearest
    neighbours on y, in a sample of the rows. The numeric columns come first in X, and have these
    `variances`. Any others are one-hot indicators. The result is an empty `Division` if there is no
    y, if the scales are already alike, if the rows are too few, or if nothing is gained.
    """
    deviations = np.sqrt(variances)
    # Indicators are never divided, and count as one more column of scale 1.
    scales = np.r_[deviations[deviations > 0], np.ones(int(len(variances) < X.shape[1]))]
    if y is None or not len(scales) or not _LIKE_SCALES * scales.min() < scales.max() < np.inf:
        return Division()
    rows, targets = _sample_rows(X, y, np.ones(X.shape[0]) if weights is None else weights)
    if len(targets) < _MIN_ROWS:
        return Division()
    # The first rounding keeps a deviation such as sqrt(2) from falling either way by chance.
    octaves = np.round(np.round(np.log2(np.where(deviations > 0, deviations, 1)), 9))
    errors = _neighbour_errors(rows, targets)
    gains = errors - _neighbour_errors(rescaled(rows, 2.0**-octaves), targets)
    if not gains.sum() > 0:
        return Division()
    standard_error = gains.std() / np.sqrt(len(gains)) + np.finfo(float).tiny
    length = _DIVISION_NATS + index_length(octaves)
    return Division(octaves, gains.sum() / errors.sum(), gains.mean() / standard_error, length)


def rescaled(X: Matrix, factors: Array) -> Matrix:
    """Return a copy of a matrix, with its leading columns multiplied by the factors."""
    factors = np.r_[factors, np.ones(X.shape[1] - len(factors))]
    if not sparse.issparse(X):
        return X * factors
    copy: Any = X.copy()
    copy.data *= factors[copy.indices]
    return copy


def _sample_rows(X: Matrix, y: Any, weights: Array) -> tuple[Matrix, Array]:
    """Return at most `_MAX_ROWS` distinct rows, each with the mean target of the rows equal to it.

    Those with the lowest hashes are taken, so neither the rows' order nor repeats change the
    sample.
    """
    kept = np.flatnonzero(weights)
    _, firsts, inverse = np.unique(row_keys(X)[kept], return_index=True, return_inverse=True)
    is_sampled = inverse < _MAX_ROWS
    rows = kept[is_sampled]
    targets = numeric_targets(check_targets(y, len(weights))[rows], weights[rows])
    return X[kept[firsts[:_MAX_ROWS]]], group_means(targets, inverse[is_sampled], weights[rows])


def _neighbour_errors(rows: Matrix, targets: Array) -> Array:
    """Return each row's leave-one-out squared error, under sqrt(n)-nearest-neighbour regression."""
    distances = squared_euclidean(rows, rows)
    np.fill_diagonal(distances, np.inf)
    last = int(np.sqrt(len(targets))) - 1
    radii = np.partition(distances, last, axis=1)[:, last]
    is_near = distances <= radii[:, None] * (1 + 1e-9)  # ties all count, whatever their rounding
    predictions = is_near @ targets / is_near.sum(axis=1, keepdims=True)
    return ((targets - predictions) ** 2).sum(axis=1)
