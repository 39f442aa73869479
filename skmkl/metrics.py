"""Measures of one Gram matrix: its alignment with another, its hard margin, and its radius."""

from typing import Any

import numpy as np

from ._data.targets import label_codes
from ._gram import Gram, StoredSource
from ._gram.scaling import check_kernels, find_indefinite, measure
from ._solvers.losses import Hinge, OneClass
from ._solvers.newton import at_fixed_weights
from ._solvers.problem import Settings
from ._solvers.solve import nearest_points
from ._utils.arrays import Array
from ._utils.parameters import check_finite_array
from ._utils.resources import Resources

__all__ = ["alignment", "margin", "radius"]


def _square(values: Any, name: str) -> Array:
    """Return a square matrix of finite floats, or refuse the values."""
    remedy = "Pass a square Gram matrix."
    matrix = check_finite_array(name, values, 2, remedy)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} has shape {matrix.shape}. {remedy}")
    return matrix


def _labels(y: Any, n_rows: int) -> tuple[Array, int]:
    """Check that y has a label for each row. Return codes 0, 1, ..., and the number of classes."""
    if np.shape(y) != (n_rows,):
        raise ValueError(f"y has shape {np.shape(y)}; wanted ({n_rows},), one for each row.")
    classes, codes = label_codes(np.asarray(y))
    return codes, len(classes)


def _centred(matrix: Array) -> Array:
    """Centre a Gram in feature space: return H K H, where H = I - 11' / n."""
    matrix = matrix - matrix.mean(axis=0)
    return matrix - matrix.mean(axis=1, keepdims=True)


def _direction(matrix: Array, centered: bool) -> Array:
    """Centre a Gram if asked, and scale it to a Frobenius norm of 1, ready for taking a cosine.

    Return zeros if only rounding error is left, as when a constant matrix is centred.
    """
    matrix = matrix / (np.abs(matrix).max() or 1.0)  # Its squares then cannot overflow.
    matrix = _centred(matrix) if centered else matrix
    size = np.linalg.norm(matrix)
    return matrix / size if size > 1e-15 * len(matrix) else 0 * matrix


def _unit_gram(matrix: Array) -> tuple[Gram, float]:
    """Validate a Gram matrix, and return it centred and scaled to variance 1, and its variance.

    The matrix must be symmetric and positive semi-definite. Its variance is the rows' mean squared
    distance from their mean in feature space. The scaling makes the solvers' tolerances mean the
    same for any kernel. A constant kernel has the variance 0, and is only centred.
    """
    gram = Gram.of(StoredSource(np.ascontiguousarray(matrix)[:, :, None], Resources()))
    moments = measure(gram, np.ones(len(matrix)), probe_symmetry=True)
    check_kernels(gram, moments, lambda: ["gram"])
    if find_indefinite(gram).any():
        raise ValueError("gram is not positive semi-definite. Clip its negative eigenvalues.")
    variance = 0.0 if moments.constant[0] else float(moments.variances[0])
    stack = np.ascontiguousarray(_centred(matrix) / (variance or 1.0))[:, :, None]
    return Gram.of(StoredSource(stack, Resources())), variance


def alignment(gram: Any, other: Any, *, centered: bool = True) -> float:
    """Compute the cosine between a Gram and another, or the ideal Gram of some labels.

    Parameters
    ----------
    gram : array-like of shape (n, n)
        A Gram matrix.
    other : array-like of shape (n, n) or (n,)
        Another Gram, or class labels. Their ideal Gram is +1 within a class, and -1 between
        classes. For real-valued targets y, pass ``np.outer(y, y)``.
    centered : bool, default=True
        Whether to centre both in feature space first.

    Returns
    -------
    float
        At most 1; 0 if either matrix is zero, or is constant and centred.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl.metrics import alignment
    >>> round(alignment(np.eye(4), ["a", "a", "b", "b"], centered=False), 3)
    0.5
    """
    left = _square(gram, "gram")
    if np.ndim(other) == 1:
        codes, _ = _labels(other, len(left))
        if np.asarray(other).dtype.kind == "f" and np.any(np.mod(other, 1) != 0):
            raise ValueError("The labels are continuous. For real targets, pass np.outer(y, y).")
        right = np.where(codes[:, None] == codes, 1.0, -1.0)
    elif (right := _square(other, "other")).shape != left.shape:
        raise ValueError(f"other has shape {right.shape}; wanted {left.shape}, as gram has.")
    return float(np.clip(np.vdot(_direction(left, centered), _direction(right, centered)), -1, 1))


def margin(gram: Any, y: Any) -> float:
    """Compute the hard margin: half the distance between two classes' convex hulls.

    Parameters
    ----------
    gram : array-like of shape (n, n)
        A Gram matrix.
    y : array-like of shape (n,)
        Labels of two classes.

    Returns
    -------
    float
        The distance in feature space from the best separating hyperplane to the nearest row;
        0, to about 1e-4 of the rows' standard deviation, if the classes overlap.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl.metrics import margin
    >>> x = np.array([[0.0], [1.0], [4.0]])
    >>> round(margin(x @ x.T, [0, 0, 1]), 4)
    1.5
    """
    unit, variance = _unit_gram(_square(gram, "gram"))
    codes, n_classes = _labels(y, unit.n_rows)
    if n_classes != 2:
        raise ValueError(f"y has {n_classes} classes. A margin is between two: select their rows.")
    problem = Hinge(np.arange(len(codes)), 2.0 * codes - 1, np.ones(len(codes)))
    # coef' K coef is the squared distance between the hulls. The ridge keeps the problem solvable
    # if they overlap.
    coef = nearest_points(unit, np.ones(1), problem, ridge=1e-8 * problem.cost)
    return float(np.sqrt(variance * max(unit.norms(coef)[0], 0)) / 2)


def radius(gram: Any) -> float:
    """Compute the radius of the smallest ball that holds the rows in feature space.

    Parameters
    ----------
    gram : array-like of shape (n, n)
        A Gram matrix.

    Returns
    -------
    float
        The radius.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl.metrics import radius
    >>> x = np.array([[0.0], [1.0], [4.0]])
    >>> round(radius(x @ x.T), 4)
    2.0
    """
    unit, variance = _unit_gram(_square(gram, "gram"))
    ones = np.ones(unit.n_rows)
    # The squared radius is the maximum of a' diag(K) - a' K a over weights a >= 0 that sum to 1.
    # Half of that is the dual of a one-class SVM, whose upper limit of 2 on each a_i never binds.
    problem = OneClass(np.arange(unit.n_rows), unit.diagonals[0] / 2, 2 * ones, total=1.0)
    solution = at_fixed_weights(unit, [problem], np.ones(1), Settings(tol=1e-9))
    return float(np.sqrt(2 * variance * max(solution.objective, 0)))
