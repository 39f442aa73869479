"""Cone programmes, handed to cvxopt. No other module imports it, and only when it is needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.arrays import Array

_PRECISIONS = (1e-8, 1e-6, 1e-4)
_MAX_STEPS = 40


def _convert(values: Any) -> Any:
    from cvxopt import matrix, spmatrix

    if not sparse.issparse(values):
        return matrix(np.array(values, dtype=np.float64))
    values = values.tocoo()
    return spmatrix(values.data.tolist(), values.row.tolist(), values.col.tolist(), values.shape)


def solve_cone(
    cost: Array,
    *,
    linear: tuple[Any, Array] | None = None,
    second_order: Sequence[tuple[Any, Array]] = (),
    semidefinite: Sequence[tuple[Any, Array]] = (),
    equalities: tuple[Any, Array] | None = None,
    max_iter: int,
) -> tuple[Array, list[Array], int]:
    """Minimise cost'x with h - Gx in the cone of each pair (G, h), and Ax = b.

    Returns x, the multipliers of each cone in the order given, and the number of steps. The
    point may be a poor one: the caller's duality gap will tell.
    """
    from cvxopt import solvers

    blocks = [*([linear] if linear else []), *second_order, *semidefinite]
    dims = {
        "l": len(linear[1]) if linear else 0,
        "q": [len(h) for _, h in second_order],
        "s": [round(len(h) ** 0.5) for _, h in semidefinite],
    }
    G = sparse.vstack([sparse.coo_array(G) for G, _ in blocks])
    G = G.toarray() if G.nnz > 0.05 * G.shape[0] * G.shape[1] else G
    h = np.concatenate([h for _, h in blocks])
    arguments = [_convert(cost), _convert(G), _convert(h), dims, *map(_convert, equalities or ())]
    # Asked for more precision than it can reach, cvxopt wanders off; then less is asked of it.
    found = None
    for precision in _PRECISIONS:
        options: dict[str, Any] = {
            "show_progress": False,
            "maxiters": min(int(max_iter), _MAX_STEPS),
        }
        options |= {"abstol": 1e-14, "reltol": precision, "feastol": 10 * precision}
        try:
            result = solvers.conelp(*arguments, options=options)
        except (ArithmeticError, ValueError):
            continue
        if result["x"] is not None and result["z"] is not None:
            found = result
            if result["status"] == "optimal" or result["iterations"] == max_iter < 20:
                break
    if found is not None:
        ends = np.cumsum([len(h) for _, h in blocks])[:-1]
        return np.ravel(found["x"]), np.split(np.ravel(found["z"]), ends), found["iterations"]
    raise ValueError(
        'cvxopt found no solution. Scale the kernels (scaling="variance"), lower C, or use '
        'solver="newton".'
    )
