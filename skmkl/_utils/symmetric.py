"""Factors and products of symmetric matrices, which several threads can compute at once.

scipy's wrappers of BLAS and LAPACK hold Python's global lock, and copy any block of a matrix. So
the same routines are called here through scipy's Cython interface, in place and without the lock.

The matrices are in float32 or float64, and in Fortran's order. A symmetric one is given by its
upper triangle. The transpose of a matrix in C's order is in Fortran's, with the triangles swapped.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, cython_blas, cython_lapack

from .arrays import Array
from .compiled import compiled

# `_invert_factor` leaves a matrix of up to this many rows to LAPACK.
_SMALL_MATRIX = 150
# `mirror` copies this many rows at a time, whose pieces stay in the processor's cache.
_MIRRORED_ROWS = 32


@cache
def _routine(library: str, name: str) -> Any:
    """Return a routine of BLAS or LAPACK, as a function of pointers."""
    from numba.extending import get_cython_function_address

    return ctypes.CFUNCTYPE(None)(get_cython_function_address(library, name))


def _call(library: Any, name: str, *arguments: Any) -> None:
    """Call a routine in its matrices' precision. Each matrix also gives its leading dimension."""
    dtype = next(one.dtype for one in arguments if isinstance(one, np.ndarray))
    prefix, real = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}[dtype.char]
    pointers: list[Any] = []
    for one in arguments:
        if isinstance(one, np.ndarray):
            if one.dtype != dtype or not one[:, :1].flags.f_contiguous:
                raise ValueError("The matrices must be of one type, and in Fortran's order.")
            step = max(one.strides[1] // dtype.itemsize, len(one), 1)
            pointers += [ctypes.c_void_p(one.ctypes.data), ctypes.byref(ctypes.c_int(step))]
        elif isinstance(one, int | float):
            pointers.append(ctypes.byref(ctypes.c_int(one) if isinstance(one, int) else real(one)))
        else:
            pointers.append(one)
    _routine(library.__name__, prefix + name)(*pointers)


def _lapack(name: str, matrix: Array) -> None:
    """Apply one of LAPACK's routines for an upper triangle, in place."""
    options, failed = (b"U", b"N") if name == "trtri" else (b"U",), ctypes.c_int()
    _call(cython_lapack, name, *options, len(matrix), matrix, ctypes.byref(failed))
    if failed.value:
        raise LinAlgError(f"The matrix is singular to the precision of {matrix.dtype}.")


def add_square(matrix: Array, factor: float, rows: Array) -> None:
    """Add ``factor * rows.T @ rows`` to a symmetric matrix. `rows` is in C's order."""
    _call(cython_blas, "syrk", b"U", b"N", *rows.T.shape, float(factor), rows.T, 1.0, matrix)


def add_cross_products(matrix: Array, left: Array, right: Array) -> None:
    """Add ``left.T @ right + right.T @ left`` to a symmetric matrix."""
    left, right = (np.asfortranarray(rows.T, matrix.dtype) for rows in (left, right))
    _call(cython_blas, "syr2k", b"U", b"N", *left.shape, 1.0, left, right, 1.0, matrix)


def inverse_factor(matrix: Array) -> Array:
    """Return the inverse of the upper triangular U for which matrix = U'U, or raise a LinAlgError.

    The inverse of the matrix is then `result @ result.T`.
    """
    out = np.array(matrix, order="F")
    _invert_factor(out)
    _call(cython_lapack, "laset", b"L", len(out) - 1, len(out) - 1, 0.0, 0.0, out[1:])
    return out


def inverse(matrix: Array) -> Array:
    """Return the whole inverse of a positive definite matrix, or raise a LinAlgError."""
    out = np.array(matrix, order="F")
    _invert_factor(out)
    _lapack("lauum", out)
    mirror(out)
    return out


def _invert_factor(matrix: Array) -> None:
    """Replace the upper triangle of a matrix U'U by the inverse of U.

    The matrix is split into blocks, and the function recurs on the two diagonal ones. That puts the
    work into matrix products, which are twice as quick as LAPACK's routines:

        matrix = [A  B]    U = [R  S]    inverse of U = [inv(R)  -inv(R) S inv(T)]
                 [B' D]        [0  T]                   [0        inv(T)         ]

    Here R'R = A, S = inv(R)' B, and T'T = D - S'S.
    """
    if len(matrix) <= _SMALL_MATRIX:
        _lapack("potrf", matrix)
        _lapack("trtri", matrix)
        return
    half = len(matrix) // 2
    top, corner, bottom = matrix[:half, :half], matrix[:half, half:], matrix[half:, half:]
    _invert_factor(top)
    _call(cython_blas, "trmm", b"L", b"U", b"T", b"N", *corner.shape, 1.0, top, corner)
    _call(cython_blas, "syrk", b"U", b"T", len(bottom), half, -1.0, corner, 1.0, bottom)
    _invert_factor(bottom)
    _call(cython_blas, "trmm", b"L", b"U", b"N", b"N", *corner.shape, -1.0, top, corner)
    _call(cython_blas, "trmm", b"R", b"U", b"N", b"N", *corner.shape, 1.0, bottom, corner)


@compiled
def mirror(matrix: Array) -> None:
    """Copy the upper triangle of a square matrix, in either order, onto its lower one."""
    for top in range(0, len(matrix), _MIRRORED_ROWS):
        stop = min(top + _MIRRORED_ROWS, len(matrix))
        for j in range(top, len(matrix)):
            row = matrix[j]
            for i in range(top, min(stop, j)):
                row[i] = matrix[i, j]
