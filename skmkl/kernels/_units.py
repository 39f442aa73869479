"""Whether a distance serves the targets better once each column is divided by its spread.

Columns in mixed units need that, or the widest decides every distance. Pixels and word counts share
a unit, and lose by it. So the held-out error of nearest neighbours decides.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._data.hashing import row_keys
from .._utils.arrays import Array
from ._distances import squared_euclidean
from ._table.examples import check_targets, numeric_targets
from ._widths import index_length

# Spreads within this ratio are not worth a comparison, so standardised columns cost nothing.
_LIKE_SPREADS = 3.0
# So many rows are compared, in about two milliseconds. Fewer than the least can show nothing.
_MAX_ROWS, _MIN_ROWS = 256, 16
# A lattice width's index is below 8,200 in size, since it stands for a float. That leaves 1.6e-4
# of the widths' prior unused, and columns that are divided take their share from there.
_DIVISION_NATS = 9.0
# Kernels that keep the given units warn only of a loss that is both clear and large.
_EVIDENCE_TO_WARN, _GAIN_TO_WARN = 3.0, 0.2


class Division(NamedTuple):
    """A division of the leading columns by powers of two, and what it gains."""

    octaves: Array
    gain: float  # the share of the held-out error that it removes
    evidence: float  # that gain, in standard errors

    @property
    def factors(self) -> Array:
        return 2.0**-self.octaves

    @property
    def description_length(self) -> float:
        return _DIVISION_NATS + index_length(self.octaves)


def rescaled(X: Any, factors: Array) -> Any:
    """Return a copy of a dense or CSR matrix, with its leading columns multiplied by factors."""
    factors = np.r_[factors, np.ones(X.shape[1] - len(factors))]
    if not sparse.issparse(X):
        return X * factors
    X = X.copy()
    X.data *= factors[X.indices]
    return X


def try_division(
    X: Any, variances: Array, n_numbers: int, y: Any, weights: Array | None
) -> Division | None:
    """Compare the columns as they are with the first `n_numbers` brought to a spread near 1.

    The other columns indicate levels. The result is None if there is nothing to compare.
    """
    spreads = np.sqrt(variances[:n_numbers])
    sizes = np.r_[spreads[spreads > 0], np.ones(int(n_numbers < X.shape[1]))]
    if y is None or not len(sizes) or not _LIKE_SPREADS * sizes.min() < sizes.max() < np.inf:
        return None
    rows, targets = _some_rows(X, y, np.ones(X.shape[0]) if weights is None else weights)
    if len(targets) < _MIN_ROWS:
        return None
    # The first rounding keeps a spread such as sqrt(2) from falling either way by chance.
    octaves = np.round(np.round(np.log2(np.where(spreads > 0, spreads, 1)), 9))
    errors = _neighbour_errors(rows, targets)
    gains = errors - _neighbour_errors(rescaled(rows, 2.0**-octaves), targets)
    if not gains.sum() > 0:
        return None
    standard_error = gains.std() / np.sqrt(len(gains)) + np.finfo(float).tiny
    return Division(octaves, gains.sum() / errors.sum(), gains.mean() / standard_error)


def unit_cautions(division: Division | None) -> tuple[str, ...]:
    """Return the warning of a kernel that cannot divide the columns, if that costs it much."""
    if division is None or division.evidence < _EVIDENCE_TO_WARN or division.gain < _GAIN_TO_WARN:
        return ()
    return (
        "The features have unequal scales, and the widest decide every distance: on scaled "
        f"columns, nearest neighbours have {division.gain:.0%} less error. Put a StandardScaler on "
        'the numeric columns, or use the kernel "auto" or "table" of MultiKernelSVC or '
        "MultiKernelSVR, which take any units.",
    )


def _some_rows(X: Any, y: Any, weights: Array) -> tuple[Any, Array]:
    """Draw distinct rows by their hashes, and return them with their mean targets."""
    live = np.flatnonzero(weights)
    _, first, inverse = np.unique(row_keys(X)[live], return_index=True, return_inverse=True)
    is_drawn = inverse < _MAX_ROWS
    rows, inverse = live[is_drawn], inverse[is_drawn]
    targets = numeric_targets(check_targets(y, len(weights))[rows], weights[rows])
    sums = np.zeros((inverse.max() + 1, targets.shape[1]))
    np.add.at(sums, inverse, weights[rows, None] * targets)
    return X[live[first[:_MAX_ROWS]]], sums / np.bincount(inverse, weights[rows])[:, None]


def _neighbour_errors(rows: Any, targets: Array) -> Array:
    """Return each row's squared error, when the mean of its sqrt(n) nearest others predicts it."""
    distances = squared_euclidean(rows, rows)
    np.fill_diagonal(distances, np.inf)
    last = int(np.sqrt(len(targets))) - 1
    radii = np.partition(distances, last, axis=1)[:, last]
    is_near = distances <= radii[:, None] * (1 + 1e-9)  # ties all count, whatever their rounding
    predictions = is_near @ targets / is_near.sum(axis=1, keepdims=True)
    return ((targets - predictions) ** 2).sum(axis=1)
