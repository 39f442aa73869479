"""Linear algebra in single precision."""

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from .arrays import Array

_SMALL_MATRIX = 128


def inverse_factor(matrix: Array) -> Array:
    """The inverse of the upper Cholesky factor, from the upper triangle of a matrix.

    Halving puts the work into matrix products, which are twice as quick as LAPACK's routines.
    """
    if len(matrix) <= _SMALL_MATRIX:
        factor, failed = lapack.spotrf(matrix)
        if failed:
            raise LinAlgError("The matrix is singular to float32's precision.")
        return lapack.strtri(factor, overwrite_c=True)[0]
    half = len(matrix) // 2
    top = inverse_factor(matrix[:half, :half])
    corner = blas.strmm(1.0, top, matrix[:half, half:], trans_a=True)
    bottom = inverse_factor(blas.ssyrk(-1.0, corner, 1.0, matrix[half:, half:], trans=True))
    corner = blas.strmm(-1.0, top, corner, overwrite_b=True)
    out = np.zeros(matrix.shape, dtype=np.float32, order="F")
    out[:half, :half] = top
    out[:half, half:] = blas.strmm(1.0, bottom, corner, side=1, overwrite_b=True)
    out[half:, half:] = bottom
    return out
