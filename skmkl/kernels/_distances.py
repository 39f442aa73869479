"""Distances between two sets of rows, and compiled loops over their exponentials.

The first half computes distances between dense or sparse rows. The second computes
``exp(-gamma * distances)`` for several gammas at once, where most kernels spend their time. It
visits the distances in pieces that stay in the first-level cache, and a gamma that is a power of
two times the one before it comes from squaring, with no new exponential.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import sparse
from scipy.spatial.distance import cdist

from .._data.containers import Matrix
from .._utils.arrays import Array, chunks
from .._utils.compiled import compiled, helper

# |a|^2 + |b|^2 - 2 a.b has lost five digits when it is this small beside its terms.
_CANCELLATION = 1e-5
# Up to this many columns, taking differences is quicker than a matrix product.
_FEW_COLUMNS = 24


def dense(X: Any) -> Array:
    """Return a sparse matrix as an array, and anything else as it is."""
    return X.toarray() if sparse.issparse(X) else X


def squared_norms(X: Any) -> Array:
    """Return each row's dot product with itself, for a dense or sparse matrix."""
    return X.multiply(X).sum(axis=1) if sparse.issparse(X) else np.einsum("ij,ij->i", X, X)


def inverse_lengths(squared_lengths: Array) -> Array:
    """Return the factors that normalise rows. A row of length 0 gets 0, and stays at the origin."""
    return 1 / np.sqrt(np.where(squared_lengths > 0, squared_lengths, np.inf))


@compiled
def _dots_to_distances(dots: Array, left: Array, right: Array) -> int:
    """Turn dot products a.b into squared distances |a|^2 + |b|^2 - 2 a.b, in place.

    `left` and `right` are the squared norms of the two sets of rows. An entry that cancellation has
    spoilt becomes -1, for the caller to compute again. The result is the number of those.
    """
    n_spoilt = 0
    for i in range(len(left)):
        row, norm = dots[i], left[i]
        for j in range(len(right)):
            size = norm + right[j]
            distance = size - 2 * row[j]
            lost = distance < _CANCELLATION * size
            row[j] = -1.0 if lost else distance
            n_spoilt += lost
    return n_spoilt


@compiled
def _from_differences(A: Array, columns: Array, out: Array) -> None:
    """Add the squared distance between A[i] and B[j] to out[i, j], where `columns` is B.T.

    Four columns are taken in each sweep along a row of `out`, which spares loads and stores. The
    second loop takes the columns that are left over.
    """
    n_columns = len(columns)
    for i in range(len(A)):
        row = out[i]
        for k in range(0, n_columns - 3, 4):
            a0, a1, a2, a3 = A[i, k], A[i, k + 1], A[i, k + 2], A[i, k + 3]
            b0, b1, b2, b3 = columns[k], columns[k + 1], columns[k + 2], columns[k + 3]
            for j in range(len(row)):
                d0, d1, d2, d3 = a0 - b0[j], a1 - b1[j], a2 - b2[j], a3 - b3[j]
                row[j] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
        for k in range(n_columns - n_columns % 4, n_columns):
            a0, b0 = A[i, k], columns[k]
            for j in range(len(row)):
                row[j] += (a0 - b0[j]) * (a0 - b0[j])


def squared_euclidean(A: Matrix, B: Matrix) -> Array:
    """Return squared distances that stay precise however far the rows are from the origin.

    Rows of few columns are subtracted directly. Otherwise the distances come from a matrix product,
    and only the pairs that lost precision in it are subtracted. The shape is (len(A), len(B)).
    """
    if sparse.issparse(A) or sparse.issparse(B):
        left, right = A, B = sparse.csr_array(A), sparse.csr_array(B)
    elif A.shape[1] <= _FEW_COLUMNS:
        distances = np.zeros((len(A), len(B)))
        _from_differences(np.array(A, order="C"), np.array(B.T, order="C"), distances)
        return distances
    else:
        centre = A.mean(axis=0)
        left, right = A - centre, B - centre
    distances = np.ascontiguousarray(dense(left @ right.T))
    if _dots_to_distances(distances, squared_norms(left), squared_norms(right)):
        rows, columns = np.divmod(np.flatnonzero(distances < 0), B.shape[0])
        for chunk in chunks(len(rows), 2**22 / A.shape[1]):
            i, j = rows[chunk], columns[chunk]
            distances[i, j] = squared_norms(A[i] - B[j])
    return distances


def _narrowed(rows: Matrix) -> sparse.csr_matrix:
    """Copy the rows for scikit-learn, which needs 32-bit indices and sorts them in place."""
    X = sparse.csr_matrix(rows)
    return sparse.csr_matrix((X.data, X.indices, X.indptr), shape=X.shape, copy=True)


def manhattan(A: Matrix, B: Matrix) -> Array:
    """Return the sums of the absolute differences between two sets of rows."""
    if sparse.issparse(A) or sparse.issparse(B):
        from sklearn.metrics.pairwise import manhattan_distances

        return manhattan_distances(_narrowed(A), _narrowed(B))
    return cdist(A, B, "cityblock")


def chi_squared(A: Matrix, B: Matrix) -> Array:
    """Return the sums of (a - b)^2 / (a + b) between two sets of rows, skipping empty bins."""
    from sklearn.metrics.pairwise import additive_chi2_kernel

    return -additive_chi2_kernel(np.array(dense(A)), np.array(dense(B)))


# So many distances are processed at a time, which stay in the first-level cache.
_PIECE = 1024
# Each squaring doubles the relative error; after this many it is still near 1e-11.
_MAX_SQUARINGS = 10
# Smaller values become 0: their products would be denormal numbers, which are very slow.
_TINY = 1e-60
# The coefficients of exp(r) and of 2^r, for r near 0.
_TAYLOR = tuple(1 / math.factorial(k) for k in range(12))
_CHEBYSHEV = tuple(Chebyshev.interpolate(np.exp2, 9, [-0.5, 0.5]).convert(kind=Polynomial).coef)
_LOG_2 = math.log(2)


@helper
def _power_of_two(k: float) -> float:
    """Return 2^k for a whole k, by writing the bits of the float directly.

    Adding 2^52 leaves k + 1023, the biased exponent, in the low bits. The shift moves it into
    place.
    """
    bits = np.float64(k + (1023 + 2.0**52)).view(np.int64) << 52
    return np.int64(bits).view(np.float64)  # type: ignore


@helper
def _series(c: tuple, r: float, rest: float) -> float:
    """Return c[0] + ... + c[7] r^7 + rest r^8, by Estrin's scheme, whose steps run in parallel."""
    r2 = r * r
    r4 = r2 * r2
    low = c[0] + c[1] * r + r2 * (c[2] + c[3] * r)
    middle = c[4] + c[5] * r + r2 * (c[6] + c[7] * r)
    return low + r4 * (middle + r4 * rest)


@helper
def _exp(x: float) -> float:
    """Return exp(x) as 2^k exp(r), with |r| <= ln(2) / 2. Unlike the C library's, it vectorises.

    The two long numbers are 1 / ln(2) and ln(2). The floor on x keeps 2^k a normal float, and a
    result of `_TINY` or less becomes 0.
    """
    x = x if x > -200.0 else -200.0
    k = np.floor(x * 1.4426950408889634 + 0.5)
    r, c = x - k * 0.6931471805599453, _TAYLOR
    value = _series(c, r, c[8] + c[9] * r + r * r * (c[10] + c[11] * r)) * _power_of_two(k)
    return value if value > _TINY else 0.0


@helper
def _exp2(x: float) -> float:
    """Return 2^x to 14 digits, as 2^k 2^r with k whole and |r| <= 1/2.

    It takes a fifth less time than `_exp`, and serves predictions. Fits need `_exp`, which is exact
    near 0. 2^r is a polynomial of degree 9, and the floor on x keeps 2^k a normal float.
    """
    x = x if x > -280.0 else -280.0
    k = np.rint(x)
    r, c = x - k, _CHEBYSHEV
    return _series(c, r, c[8] + c[9] * r) * _power_of_two(k)


@compiled
def _accumulate(
    distances: Array,
    width: int,
    gammas: Array,
    factors: Array,
    strides: Array,
    values: Array,
    out: Array,
) -> None:
    """Add ``factor * exp(-gammas[k] * row)`` to a stretch of `out`, for each k and each row i.

    This one loop serves `exp_stack`, `exp_combine` and `exp_products`. All arrays are flat. The
    rows, of `width` distances each, lie end to end in `distances`, and the last may be short. The
    stretch of `out` starts at ``k * strides[0] + i * strides[1]``, and the factor is
    ``factors[k * strides[2] + i * strides[3]]``. So a 0 in the first two strides sums over the
    gammas or over the rows. `values` is scratch space for a few whole rows.
    """
    for start in range(0, len(distances), len(values)):
        piece, n_squared = distances[start : start + len(values)], 0
        for k in range(len(gammas)):
            # If this gamma is 2^s times the last, then squaring the last values s times spares the
            # exponential. `n_squared` counts the squarings since the last true exponential.
            gamma, squarings = gammas[k], 0
            for octaves in range(1, 7 if k else 0):
                doubled = abs(gamma - gammas[k - 1] * (1 << octaves)) <= 4e-16 * gamma
                if doubled and n_squared + octaves <= _MAX_SQUARINGS:
                    squarings = octaves
            n_squared = n_squared + squarings if squarings else 0
            if squarings == 0:
                for j in range(len(piece)):
                    values[j] = _exp(-gamma * piece[j])
            # Each pass squares twice, or once if only one squaring is left.
            for left in range(squarings, 0, -2):
                for j in range(len(piece)):
                    value = values[j] * values[j]
                    value = value * value if left > 1 else value
                    values[j] = value if value > _TINY else 0.0
            for first in range(0, len(piece), width):
                i, row = (start + first) // width, values[first:]
                factor = factors[k * strides[2] + i * strides[3]]
                target = out[k * strides[0] + i * strides[1] :]
                for j in range(width if first + width < len(piece) else len(piece) - first):
                    target[j] += factor * row[j]


def _sums(
    distances: Array, width: int, gammas: Array, factors: Array, strides: list, shape: tuple
) -> Array:
    """Return a new array of this shape, with weighted sums of ``exp(-gammas[k] * distances)``.

    `_accumulate` computes them. It reads the distances as rows of `width`, and `strides` says which
    of `factors` multiplies each gamma's row, and where in the result that is added. The arguments
    are converted to fixed types and layouts first, so that its loop is compiled only once.
    """
    gammas = np.array(gammas, np.float64)
    factors = np.array(factors, np.float64, order="C").ravel()
    flat, out = distances.ravel(), np.zeros(shape)
    if flat.size:
        scratch = np.empty(width * max(_PIECE // width, 1))
        _accumulate(flat, width, gammas, factors, np.array(strides), scratch, out.ravel())
    return out


def exp_stack(distances: Array, gammas: Array) -> Array:
    """Return exp(-gamma * distances) for each gamma, shape (n_gammas, *distances.shape)."""
    strides = [distances.size, _PIECE, 0, 0]
    return _sums(distances, _PIECE, gammas, np.ones(1), strides, (len(gammas), *distances.shape))


def exp_combine(distances: Array, gammas: Array, weights: Array) -> Array:
    """Return the sum of weights[k] * exp(-gammas[k] * distances)."""
    return _sums(distances, _PIECE, gammas, weights, [0, _PIECE, 1, 0], distances.shape)


def exp_products(distances: Array, gammas: Array, coef: Array) -> Array:
    """Return coef[k] @ exp(-gammas[k] * distances) for each k, without storing the exponentials.

    `coef` has shape (n_gammas, len(distances)), and the result (n_gammas, distances.shape[1]).
    """
    height, width = distances.shape
    return _sums(distances, width, gammas, coef, [width, 0, height, 1], (len(gammas), width))


@compiled
def to_laplacian(distances: Array, out: Array) -> None:
    """Write exp(-d) to the float64 vector `out`, for each of some float32 distances d."""
    for j in range(len(out)):
        out[j] = _exp(-np.float64(distances[j]))


@compiled
def to_laplacian_and_matern(first: Array, second: Array) -> None:
    """Replace each r by exp(-r) in the first vector, and by (1 + r) exp(-r) in the second.

    These are the Laplacian and the Matérn 3/2 kernel, given distances r that are scaled already.
    """
    for j in range(len(first)):
        first[j] = _exp(-first[j])
    for j in range(len(second)):
        value = _exp(-second[j])
        second[j] = (1 + second[j]) * value if value > _TINY else 0.0


@compiled
def mix_laplacian_and_matern(
    first: Array, second: Array, rates: Array, factors: Array, out: Array
) -> None:
    """Write the weighted sum of kernels that a table bank predicts with, for some pairs of rows.

    For each pair, `first` has the Manhattan distance d1, and `second` the squared Euclidean d2.
    With f the `factors` and ``r = sqrt(3 rates[1] d2)``, `out` gets

        f[0] exp(-rates[0] d1) + f[1] (1 + r) exp(-r) + f[2] d1 + f[3] d2.

    Both distances are then set to 0, so that the caller can add the next ones into the same memory.
    """
    # The exponentials are taken in base 2, so the first loop leaves r / ln(2) in `second`.
    rate, squared_rate = rates[0] / _LOG_2, 3 * rates[1] / _LOG_2**2
    laplacian, matern, of_first, of_second = factors[0], factors[1], factors[2], factors[3]
    for j in range(len(out)):
        linear = of_first * first[j] + of_second * second[j]
        out[j] = linear + laplacian * _exp2(-rate * first[j])
        first[j] = 0.0
        second[j] = np.sqrt(squared_rate * second[j])
    for j in range(len(out)):
        out[j] += (matern + matern * _LOG_2 * second[j]) * _exp2(-second[j])
        second[j] = 0.0
