"""Spans on exact kernels: how far each row's score would move if the row were left out.

Suppose that the other support vectors stay as they are, free or bounded. Without row i, its score
then falls by a_i S_i, where S_i is its span (Vapnik and Chapelle). For a free row

    S_i = 1 / [(K + D)^-1]_ii - D_i

with K the kernel on the free rows, bordered by ones if there is an intercept, and D minus the
second derivative of the loss's conjugate. For a bounded row, S_i is its squared distance from the
span of the free ones. If the kernel weights were learned, they would move too. To first order that
adds V'V to K, where V is the weights' response.

`dual_spans` and `stacked_spans` serve the dual solver, and `smooth_spans` the smooth one. Beyond
`LIMITS.max_exact_span_rows` free rows, spans are approximated within neighbourhoods.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from .._data.hashing import row_keys
from .._gram import Gram, best_levels, level_choices
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced, inner, inverse_factor
from .._utils.limits import LIMITS
from .problem import Problem, Solution, Spans, Values, total_norms
from .smo import jittered_cholesky

# The weights' response grows as 1 / (p - 1), but first order is no guide near p = 1.
_MAX_SENSITIVITY = 10.0
# Under a piecewise linear loss D is 0, so this share of the kernel's variance keeps K invertible.
_JITTER = 1e-6
# The most Nystrom features that join the neighbourhoods of `smooth_spans`.
_MAX_RANK = 500
# Two ways to cut the rows into neighbourhoods are compared on this many rows.
_TRIAL_ROWS = 512


def weight_responses(solution: Solution, p: float) -> list[Array]:
    """Return each problem's V, of shape (n_used_kernels, n_rows), for weights in a p-norm ball.

    With u_m = K_m a, s_m = a' u_m and f = K_theta a,

        V'V = 2 / (p - 1) * (sum_m theta_m / s_m u_m u_m' - f f' / f'a).

    V has no rows where the weights would not move, or where the iterates have no `parts`.
    """
    masses = solution.weights * total_norms(solution.problems, solution.iterates)
    masses, weights = masses[solution.weights != 0], solution.weights[solution.weights != 0]
    moves = (weights > 0) & (masses > 0)
    sensitivity = min(1 / max(p - 1, 1e-9), _MAX_SENSITIVITY)
    responses = []
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if sensitivity > 0 and moves.sum() > 1 and iterate.parts is not None:
            parts, shares = iterate.parts[moves], masses[moves, None] / problem.importance
            deviations = parts / shares - parts.sum(axis=0) / shares.sum()
            response = np.sqrt(2 * sensitivity * shares) * deviations
        responses.append(response)
    return responses


def dual_spans(
    gram: Gram, problem: Problem, coef: Array, weights: Array, response: Array
) -> tuple[Array, bool]:
    """Return one problem's spans, and whether they are exact: computed from all the free rows."""
    gram = gram.take(problem.rows)

    def kernel(rows: Array, columns: Array | None = None) -> Array:
        """Return a block of K + V'V."""
        values = gram.combine(weights, rows, columns)
        if len(response):
            values += response[:, rows].T @ response[:, rows if columns is None else columns]
        return values

    free, curvatures = problem.free(coef), problem.curvature(coef)
    spans = weights @ gram.diagonals + (response**2).sum(axis=0)
    is_exact = bool(np.count_nonzero(free) <= LIMITS.max_exact_span_rows)
    limit = LIMITS.max_exact_span_rows // (1 if is_exact else 2)
    for rows in _neighbourhoods(kernel, np.flatnonzero(coef), free, limit):
        inside, bounded = rows[free[rows]], rows[~free[rows]]
        if len(inside) < 2:
            spans[rows] = _spans_without_free_rows(gram, weights, problem.fit_intercept)[rows]
            continue
        system = kernel(inside)
        jitter = 0.0 if problem.smooth else _JITTER * (system.diagonal().mean() - system.mean())
        inverse = inverse_cholesky(system, curvatures[inside] + jitter)
        # Bordering the system by ones takes a term of rank 1 from its inverse.
        ones = inverse.sum(axis=1)
        border = problem.fit_intercept / (ones @ ones)
        pivots = inner(inverse.T, inverse.T) - (border**0.5 * ones @ inverse) ** 2
        spans[inside] = 1 / np.maximum(pivots, 1e-150) - curvatures[inside]
        for chunk in chunks(len(bounded), 1024):
            sides = kernel(bounded[chunk], inside).T
            sides = blas.dtrmm(1.0, inverse, sides, lower=True, overwrite_b=True)
            spans[bounded[chunk]] -= inner(sides.T, sides.T) - border * (1 - ones @ sides) ** 2
    return spans, is_exact


def _spans_without_free_rows(gram: Gram, weights: Array, fit_intercept: bool) -> Array:
    """Return each row's squared distance from the others' mean; or, with no intercept, from 0."""
    diagonal, n_rows = weights @ gram.diagonals, gram.n_rows
    if not fit_intercept or n_rows < 2:
        return diagonal
    products, norms = gram.centres()
    return (diagonal - 2 * weights @ products + weights @ norms) * (n_rows / (n_rows - 1)) ** 2


def stacked_spans(kernels: Array, free: Array, curvatures: Array, loss: Problem) -> Array:
    """Return the spans of problems that have equally many support vectors, two or more free.

    `kernels` holds each problem's K + V'V on those, and the other arrays have a row for each
    problem. A bounded row's place in a linear system is filled by the identity.
    """
    diagonals, n_free = np.einsum("kii->ki", kernels), free.sum(axis=1)
    sides = kernels * free[:, :, None]
    systems = sides * free[:, None, :]
    variances = (diagonals * free).sum(axis=1) / n_free - systems.sum(axis=(1, 2)) / n_free**2
    jitters = 1e-13 * diagonals.max(axis=1) + (0.0 if loss.smooth else _JITTER * variances)
    np.einsum("kii->ki", systems)[:] += np.where(free, curvatures + jitters[:, None], 1)
    inverses = np.linalg.inv(np.linalg.cholesky(systems))
    ones = np.einsum("kij,kj->ki", inverses, free)
    borders = loss.fit_intercept / inner(ones, ones)[:, None]
    whitened = np.where(free[:, None, :], inverses, inverses @ sides)
    squares = np.einsum("kij,kij->kj", whitened, whitened)
    means = (ones[:, None] @ whitened)[:, 0]
    if_free = 1 / np.maximum(squares - borders * means**2, 1e-150) - curvatures
    return np.where(free, if_free, diagonals - squares + borders * (1 - means) ** 2)


def smooth_spans(
    gram: Gram, weights: Array, curvatures: Array, responses: list[Array], fit_intercept: bool
) -> Spans:
    """Return the spans of problems that have the same rows, all of them free.

    `curvatures` has a row D for each problem, and equal rows share their factorisation. On many
    rows, K is replaced by its Nystrom approximation plus the residual within each neighbourhood.
    """
    n_rows, resources = gram.n_rows, gram.resources
    is_exact = n_rows <= LIMITS.max_exact_span_rows
    features, neighbourhoods = np.zeros((0, n_rows)), [np.arange(n_rows)]
    if not is_exact:
        features = gram.nystrom_features(weights, int(min(5 * np.sqrt(n_rows), _MAX_RANK)))
        neighbourhoods = _best_neighbourhoods(gram, weights, features)
    is_in_range = curvatures.min() > 1e-15 and curvatures.max() < 1e30  # that of single precision
    may_round = is_in_range and n_rows > LIMITS.span_neighbours

    def residual(rows: Array) -> Array:
        """Return what the features leave of K, on one neighbourhood."""
        block = gram.combine(weights, rows)
        if not is_exact:
            block -= features[:, rows].T @ features[:, rows]
        # Single precision is quicker, and will do where its rounding is far below D.
        is_small = block.diagonal().max() * np.sqrt(len(rows)) < 1e4 * curvatures.min()
        return block.astype(np.float32) if may_round and is_small else block

    first, which = distinct_rows(curvatures)
    work = 4 * len(first) * n_rows * len(neighbourhoods[0])
    blocks = resources.in_threads(residual, neighbourhoods, work)
    pivots = np.empty(curvatures.shape)

    def fill_pivots(system: int) -> None:
        """Compute the diagonal of the inverse, for the problems that have one D."""
        members, ones = np.flatnonzero(which == system), np.ones((int(fit_intercept), n_rows))
        sides = np.vstack([features, ones, *(responses[k] for k in members)])
        solved, diagonal = np.empty_like(sides), np.empty(n_rows)

        def solve_within(k: int) -> None:
            rows = neighbourhoods[k]
            inverse = inverse_cholesky(blocks[k], curvatures[first[system], rows])
            diagonal[rows] = inner(inverse.T, inverse.T)
            solved[:, rows] = sides[:, rows].astype(inverse.dtype) @ inverse.T @ inverse

        resources.in_threads(solve_within, range(len(blocks)), work)
        # Woodbury's identity adds the features. The intercept is one more, with no penalty.
        if end := len(features) + len(ones):
            penalties = np.r_[np.ones(len(features)), np.zeros(len(ones))]
            inverse = inverse_cholesky(resources.product(solved[:end], sides[:end].T), penalties)
            whitened = resources.product(inverse, solved[:end])
            diagonal -= inner(whitened.T, whitened.T)
            solved[end:] -= (sides[end:] @ whitened.T) @ whitened
        # It then adds each problem's own V'V.
        for k in members:
            start, end = end, end + len(responses[k])
            values, vectors = np.linalg.eigh(solved[start:end] @ sides[start:end].T)
            squares = (vectors.T @ solved[start:end]) ** 2
            pivots[k] = diagonal - 1 / (1 + np.maximum(values, 0)) @ squares

    resources.in_threads(fill_pivots, range(len(first)), work)
    return list(1 / np.maximum(pivots, 1e-150) - curvatures), is_exact


def inverse_cholesky(matrix: Array, diagonal: Values) -> Array:
    """Invert the Cholesky factor of matrix + diag(diagonal), in the matrix's precision."""
    if matrix.dtype == np.float32:
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += diagonal
        with suppress(LinAlgError):
            return inverse_factor(shifted.T).T
    lower = jittered_cholesky(np.asarray(matrix, np.float64), diagonal)
    return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]


def _neighbourhoods(
    kernel: Callable, rows: Array, free: Array, limit: int, levels: Array | None = None
) -> Iterator[Array]:
    """Halve the rows along a long axis in feature space, until each part has `limit` free ones.

    `kernel(rows, columns)` gives a block. If the rows have `levels`, they are sorted by those
    first, so that few levels are cut.
    """
    if np.count_nonzero(free[rows]) <= limit:
        yield rows
        return
    profiles = kernel(rows, rows[evenly_spaced(len(rows), 32)])
    profiles -= profiles.mean(axis=0)
    order = rows[np.argsort(profiles @ np.linalg.eigh(profiles.T @ profiles)[1][:, -1])]
    if levels is not None:
        order = order[np.argsort(levels[order], kind="stable")]
    for half in np.array_split(order, 2):
        yield from _neighbourhoods(kernel, np.sort(half), free, limit, levels)


def _best_neighbourhoods(gram: Gram, weights: Array, features: Array) -> list[Array]:
    """Cut all the rows, by a column's levels first if that keeps more of what `features` lose.

    Otherwise the spans miss what a column of many levels does together with the others, and a
    search chooses far too small a C.
    """
    rows, trial = np.arange(gram.n_rows), evenly_spaced(gram.n_rows, _TRIAL_ROWS)
    kernel, free = partial(gram.combine, weights), np.ones(gram.n_rows, dtype=bool)
    by_axes = list(_neighbourhoods(kernel, rows, free, LIMITS.span_neighbours))
    columns = gram.table_features(trial)
    if not (choices := level_choices(columns)):
        return by_axes
    squares = (kernel(trial) - features[:, trial].T @ features[:, trial]) ** 2
    np.fill_diagonal(squares, 0)
    levels = row_keys(gram.table_features(rows)[:, best_levels(columns, choices, squares)])
    by_levels = list(_neighbourhoods(kernel, rows, free, LIMITS.span_neighbours, levels))

    def squares_kept(neighbourhoods: list[Array]) -> float:
        masks = (np.isin(trial, members) for members in neighbourhoods)
        return sum(squares[np.ix_(mask, mask)].sum() for mask in masks)

    return max(by_axes, by_levels, key=squares_kept)
