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
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced, inner
from .._utils.limits import LIMITS
from .._utils.symmetric import inverse_factor
from .._utils.threads import in_threads, matrix_product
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
# Rows are split into neighbourhoods in a space of this many coordinates.
_N_COORDINATES = 32


def weight_responses(solution: Solution, p: float) -> list[Array]:
    """Return, for each problem, a matrix V that accounts for the kernel weights in its spans.

    Learned weights would change if a row were left out. To first order, the scores then change as
    they would at fixed weights under the kernel K + V'V. Let theta_m be the weights, of p-norm 1,
    and a the dual coefficients. With u_m = K_m a, s_m = a'u_m and the scores f = sum_m theta_m u_m,

        V'V = 2 c (sum_m theta_m / s_m u_m u_m' - f f' / f'a),    c = 1 / (p - 1)

    So V has the row sqrt(2 c theta_m s_m) (u_m / s_m - f / f'a) for each kernel that has weight. c
    is capped at `_MAX_SENSITIVITY`, since first order is no guide near p = 1. V has no rows if the
    weights would not change, or if the iterate has no `parts`, which are the theta_m u_m.
    """
    weights = solution.weights[solution.weights != 0]
    norms = total_norms(solution.problems, solution.iterates)[solution.weights != 0]
    moves = (weights > 0) & (weights * norms > 0)
    sensitivity = min(1 / max(p - 1, 1e-9), _MAX_SENSITIVITY)
    responses = []
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if sensitivity > 0 and moves.sum() > 1 and iterate.parts is not None:
            # These are theta_m s_m. The norms are summed over all the problems that share the
            # weights, so they are divided by this problem's factor in that sum.
            parts, shares = iterate.parts[moves], (weights * norms)[moves, None] / problem.emphasis
            deviations = parts / shares - parts.sum(axis=0) / shares.sum()
            response = np.sqrt(2 * sensitivity * shares) * deviations
        responses.append(response)
    return responses


def dual_spans(
    gram: Gram, problem: Problem, coef: Array, weights: Array, response: Array
) -> tuple[Array, bool]:
    """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

    Let K be the combined kernel plus V'V, where V = `response` accounts for the change in the
    kernel weights. Let A be K + D on the free rows, whose coefficients are at no bound. The
    diagonal D is the curvature of the loss's conjugate; where that is 0, A gets a small jitter. The
    spans are

        1 / (A^-1)_ii - D_i       for a free row i
        K_ii - k_i' A^-1 k_i      for a row i at a bound; k_i is K between it and the free rows

    An intercept adds a row and a column of ones to A, and a 1 to k_i. If the free rows are too many
    to factor, they are split into neighbourhoods, each with its own A. The second result is True if
    there was no such split, so that the spans are exact.
    """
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

    def profiles(rows: Array) -> Array:
        """Return the rows' kernel values against a few of them."""
        return kernel(rows, rows[evenly_spaced(len(rows), _N_COORDINATES)])

    for rows in _neighbourhoods(profiles, np.flatnonzero(coef), free, limit):
        inside, bounded = rows[free[rows]], rows[~free[rows]]
        if len(inside) < 2:
            spans[rows] = _spans_without_free_rows(gram, weights, problem.fit_intercept)[rows]
            continue
        system = kernel(inside)
        jitter = 0.0 if problem.smooth else _JITTER * (system.diagonal().mean() - system.mean())
        inverse = inverse_cholesky(system, curvatures[inside] + jitter)
        # `inverse` is L^-1 for L L' = A. Bordering A by ones takes a term of rank 1 from its
        # inverse, and `pivots` is the diagonal of what is left.
        ones = inverse.sum(axis=1)
        border = problem.fit_intercept / (ones @ ones)
        pivots = inner(inverse.T, inverse.T) - (border**0.5 * ones @ inverse) ** 2
        spans[inside] = 1 / np.maximum(pivots, 1e-150) - curvatures[inside]
        for chunk in chunks(len(bounded), 1024):
            # The columns are the k_i, and then L^-1 k_i.
            k = kernel(bounded[chunk], inside).T
            k = blas.dtrmm(1.0, inverse, k, lower=True, overwrite_b=True)
            spans[bounded[chunk]] -= inner(k.T, k.T) - border * (1 - ones @ k) ** 2
    return spans, is_exact


def _spans_without_free_rows(gram: Gram, weights: Array, fit_intercept: bool) -> Array:
    """Return leave-one-out spans for the case that fewer than two dual coefficients are free.

    A span is a row's squared distance in feature space from the affine hull of the other free rows.
    With none to use, the mean of all the other rows takes the hull's place. Without an intercept,
    the origin does.
    """
    diagonal, n_rows = weights @ gram.diagonals, gram.n_rows
    if not fit_intercept or n_rows < 2:
        return diagonal
    products, norms = gram.centres()
    # A row is n / (n - 1) times as far from the mean of the others as from the mean of all.
    return (diagonal - 2 * weights @ products + weights @ norms) * (n_rows / (n_rows - 1)) ** 2


def stacked_spans(kernels: Array, free: Array, curvatures: Array, loss: Problem) -> Array:
    """Return the leave-one-out spans of many problems that have equally many support vectors.

    This is `dual_spans`, vectorised. `kernels` has the shape (n_problems, n_support, n_support),
    and holds each problem's kernel K on its support vectors. `free` marks the coefficients that are
    at no bound, at least two in each problem, and `curvatures` holds the curvature D of the loss's
    conjugate. With A = K + D on the free rows, plus a small jitter, the spans are

        1 / (A^-1)_ii - D_i       for a free row i
        K_ii - k_i' A^-1 k_i      for a row i at a bound; k_i is K between it and the free rows

    An intercept adds a row and a column of ones to A, and a 1 to k_i.
    """
    diagonals, n_free = np.einsum("kii->ki", kernels), free.sum(axis=1)
    # So that all the systems have one size, a bounded row's place is filled by the identity.
    columns = kernels * free[:, :, None]
    systems = columns * free[:, None, :]
    variances = (diagonals * free).sum(axis=1) / n_free - systems.sum(axis=(1, 2)) / n_free**2
    jitters = 1e-13 * diagonals.max(axis=1) + (0.0 if loss.smooth else _JITTER * variances)
    np.einsum("kii->ki", systems)[:] += np.where(free, curvatures + jitters[:, None], 1)
    # These are L^-1, for L L' = A.
    inverses = np.linalg.inv(np.linalg.cholesky(systems))
    ones = np.einsum("kij,kj->ki", inverses, free)
    borders = loss.fit_intercept / inner(ones, ones)[:, None]
    # Column i is L^-1 times the i-th unit vector for a free row, and times k_i for another.
    whitened = np.where(free[:, None, :], inverses, inverses @ columns)
    squares = np.einsum("kij,kij->kj", whitened, whitened)
    means = (ones[:, None] @ whitened)[:, 0]
    if_free = 1 / np.maximum(squares - borders * means**2, 1e-150) - curvatures
    return np.where(free, if_free, diagonals - squares + borders * (1 - means) ** 2)


def smooth_spans(
    gram: Gram, weights: Array, curvatures: Array, responses: list[Array], fit_intercept: bool
) -> Spans:
    """Return leave-one-out spans for problems on the same rows, whose coefficients are all free.

    Row i's span is 1 / (A^-1)_ii - D_i, for A = K + V'V + D. K is the combined kernel. V is the
    problem's entry in `responses`, which accounts for the change in the kernel weights. The
    diagonal D is its row of `curvatures`: the inverse of the loss's second derivatives. Problems of
    equal D share their factorisation.

    On many rows, K is approximated by F'F for Nystrom features F, plus the blocks of K - F'F within
    neighbourhoods of rows. A is then block diagonal plus low rank, and is cheap to invert. The
    second result is True if K was not approximated.
    """
    n_rows = gram.n_rows
    is_exact = n_rows <= LIMITS.max_exact_span_rows
    features, neighbourhoods = np.zeros((0, n_rows)), [np.arange(n_rows)]
    if not is_exact:
        features = gram.nystrom_features(weights, int(min(5 * np.sqrt(n_rows), _MAX_RANK)))
        neighbourhoods = _best_neighbourhoods(gram, weights, features)
    is_in_range = curvatures.min() > 1e-15 and curvatures.max() < 1e30  # that of single precision
    may_round = is_in_range and n_rows > LIMITS.span_neighbours

    def residual(rows: Array) -> Array:
        """Return K - F'F on some rows: the combined kernel less its Nystrom approximation."""
        block = gram.combine(weights, rows)
        if not is_exact:
            block -= features[:, rows].T @ features[:, rows]
        # Single precision is quicker, and will do where its rounding is far below D.
        is_small = block.diagonal().max() * np.sqrt(len(rows)) < 1e4 * curvatures.min()
        return block.astype(np.float32) if may_round and is_small else block

    first, system_of = distinct_rows(curvatures)
    work = 4 * len(first) * n_rows * len(neighbourhoods[0])
    blocks = in_threads(residual, neighbourhoods, work)
    pivots = np.empty(curvatures.shape)

    def fill_pivots(system: int) -> None:
        """Write the diagonal of A^-1 to `pivots`, for the problems that have one D.

        A is a block diagonal matrix B, plus a term r r' for each row r of `rhs`: the features, a
        row of ones for the intercept, and the problem's responses. `solved` starts as rhs B^-1, and
        `diagonal` as that of B^-1. Both are then corrected for those terms.
        """
        members, ones = np.flatnonzero(system_of == system), np.ones((int(fit_intercept), n_rows))
        rhs = np.vstack([features, ones, *(responses[k] for k in members)])
        solved, diagonal = np.empty_like(rhs), np.empty(n_rows)

        def solve_within(k: int) -> None:
            """Invert neighbourhood k's block, and fill in its rows of `diagonal` and `solved`."""
            rows = neighbourhoods[k]
            inverse = inverse_cholesky(blocks[k], curvatures[first[system], rows])
            diagonal[rows] = inner(inverse.T, inverse.T)
            solved[:, rows] = rhs[:, rows].astype(inverse.dtype) @ inverse.T @ inverse

        in_threads(solve_within, range(len(blocks)), work)
        # Woodbury's identity adds the features. The intercept is one more, with no penalty.
        if end := len(features) + len(ones):
            penalties = np.r_[np.ones(len(features)), np.zeros(len(ones))]
            inverse = inverse_cholesky(matrix_product(solved[:end], rhs[:end].T), penalties)
            whitened = matrix_product(inverse, solved[:end])
            diagonal -= inner(whitened.T, whitened.T)
            solved[end:] -= (rhs[end:] @ whitened.T) @ whitened
        # It then adds each problem's own V'V.
        for k in members:
            start, end = end, end + len(responses[k])
            values, vectors = np.linalg.eigh(solved[start:end] @ rhs[start:end].T)
            squares = (vectors.T @ solved[start:end]) ** 2
            pivots[k] = diagonal - 1 / (1 + np.maximum(values, 0)) @ squares

    in_threads(fill_pivots, range(len(first)), work)
    return list(1 / np.maximum(pivots, 1e-150) - curvatures), is_exact


def inverse_cholesky(matrix: Array, diagonal: Values) -> Array:
    """Return L^-1, where L is the lower Cholesky factor of matrix + diag(diagonal).

    A float32 matrix stays in single precision, which is quicker, unless it is singular in that.
    """
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += diagonal
    with suppress(LinAlgError):
        return inverse_factor(shifted.T).T
    lower = jittered_cholesky(np.asarray(matrix, np.float64), diagonal)
    return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]


def _neighbourhoods(
    coordinates: Callable, rows: Array, free: Array, limit: int, levels: Array | None = None
) -> Iterator[Array]:
    """Yield groups of nearby rows, each with at most `limit` that are marked in `free`.

    Spans are computed within each group, where all the rows would be too many to factor. The rows
    are halved again and again along a long axis in feature space. `coordinates(rows)` places
    them in that space. If the rows have `levels`, such as a category's, they are sorted by those
    first, and a level is cut only if it is too large for one group.
    """
    if np.count_nonzero(free[rows]) <= limit:
        yield rows
        return
    # The axis is the first principal component.
    profiles = coordinates(rows)
    profiles -= profiles.mean(axis=0)
    order = rows[np.argsort(profiles @ np.linalg.eigh(profiles.T @ profiles)[1][:, -1])]
    cut = (len(order) + 1) // 2
    if levels is not None:
        order = order[np.argsort(levels[order], kind="stable")]
        # A row that is cut off from the rest of its level would get a span that is far too large.
        starts = 1 + np.flatnonzero(np.diff(levels[order]))
        cut = starts[np.abs(starts - cut).argmin()] if len(starts) else cut
    for half in np.split(order, [cut]):
        yield from _neighbourhoods(coordinates, np.sort(half), free, limit, levels)


def _best_neighbourhoods(gram: Gram, weights: Array, features: Array) -> list[Array]:
    """Split the rows into groups, within which the spans will use the exact combined kernel K.

    Between groups they use only F'F, for the Nystrom `features` F. Two partitions are compared on a
    sample of the rows. One splits along principal axes in feature space, and the other first sorts
    by the levels of a categorical column. The winner has the larger sum of squares of K - F'F
    within its groups. Without the second partition, the spans miss the interactions of a column
    that has many levels, and a search chooses far too small a C.
    """
    rows, trial = np.arange(gram.n_rows), evenly_spaced(gram.n_rows, _TRIAL_ROWS)
    kernel, free = partial(gram.combine, weights), np.ones(gram.n_rows, dtype=bool)
    coordinates = features[:_N_COORDINATES].T.copy().__getitem__
    by_axes = list(_neighbourhoods(coordinates, rows, free, LIMITS.span_neighbours))
    columns = gram.table_features(trial)
    if not (choices := level_choices(columns)):
        return by_axes
    squares = (kernel(trial) - features[:, trial].T @ features[:, trial]) ** 2
    np.fill_diagonal(squares, 0)  # Every cut keeps the diagonal.
    levels = row_keys(gram.table_features(rows)[:, best_levels(columns, choices, squares)])
    by_levels = list(_neighbourhoods(coordinates, rows, free, LIMITS.span_neighbours, levels))

    def squares_kept(neighbourhoods: list[Array]) -> float:
        """Return the sum of (K - F'F)^2 over the sampled pairs of rows that share a group."""
        masks = (np.isin(trial, members) for members in neighbourhoods)
        return sum(squares[np.ix_(mask, mask)].sum() for mask in masks)

    return max(by_axes, by_levels, key=squares_kept)
