"""The QCQP and the SDP of Lanckriet et al. (2004), each solved whole by cvxopt.

Cone programmes, handed to cvxopt. No other module imports it, and only when it is needed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from .._gram import Gram
from .._utils.arrays import Array
from .._utils.resources import TooLargeError
from .dual import iterate_at
from .newton import descend
from .problem import Problem, Settings, Solution
from .weight_sets import Fixed, WeightSet, certify, relative_gap, total_norms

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


# Rows, and entries of the constraint matrix. A fit at either limit takes minutes.
QCQP_LIMITS = (1000, 3e7)
SDP_LIMITS = (250, 3e7)
# A point whose gap is above the first is not rounded. Polishing aims at the second.
_NEARLY_SOLVED, _POLISHED_GAP, _POLISH_STEPS = 0.1, 1e-5, 12


def check_size(solver: str, sizes: list[int], n_kernels: int) -> None:
    """Refuse a programme that cvxopt would take too long over. `sizes` are its problems' rows."""
    (max_rows, max_entries), n_rows = QCQP_LIMITS if solver == "qcqp" else SDP_LIMITS, sum(sizes)
    if n_rows <= max_rows and n_rows**2 * n_kernels <= max_entries:
        return
    rows, remedy = f"{n_rows:,} rows", 'Use solver="newton", with positive=True'
    if len(sizes) > 1:
        rows = f"{len(sizes)} binary problems, whose rows add up to {n_rows:,},"
        remedy += "; or share_weights=False, which solves them one at a time"
    raise TooLargeError(
        f'solver="{solver}" has a limit of {max_rows:,} rows, and of {max_entries:,.0f} for '
        f"rows^2 * kernels; this fit has {rows} and {n_kernels:,} kernels. {remedy}."
    )


def _root(matrix: Array) -> Array:
    """A factor R of least height with R'R = matrix, by Cholesky's method with pivoting."""
    upper, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-13 * matrix.diagonal().max())
    return np.triu(upper)[:rank, np.argsort(pivots)]


def _block_diagonal(blocks: list[Array]) -> sparse.sparray:
    return sparse.block_diag([sparse.coo_array(block) for block in blocks])


def _whole(gram: Gram, problem: Problem) -> Array:
    """The problem's Grams, centred if there is an intercept: that changes no a'Ka."""
    stack = gram.block(problem.rows, problem.rows)
    if problem.fit_intercept:
        stack -= stack.mean(axis=1, keepdims=True)
        stack -= stack.mean(axis=2, keepdims=True)
    return stack


def _square_cone(vector: sparse.sparray, limit: sparse.sparray) -> tuple[sparse.sparray, Array]:
    """|vector x|^2 <= 2 limit x, as a second-order cone."""
    G = -sparse.vstack([limit, limit, vector])
    return G, np.r_[0.5, -0.5, np.zeros(vector.shape[0])]


def _columns(block: Array | sparse.sparray, start: int, width: int) -> sparse.sparray:
    """A block placed at a column of a wider matrix."""
    block = sparse.coo_array(block)
    return sparse.coo_array((block.data, (block.row, block.col + start)), (block.shape[0], width))


def _certified(
    gram: Gram, problems: list[Problem], weight_set: WeightSet, weights: Array, coefs: list[Array]
) -> Solution:
    weights, iterates = weight_set.normalise(weights), []
    for problem, coef in zip(problems, coefs, strict=True):
        coef = problem.feasible(coef)
        iterates.append(iterate_at(gram.take(problem.rows).products(coef), weights, coef))
    return certify(problems, iterates, weights, weight_set)


def _rounded(gram: Gram, interior: Solution, weight_set: WeightSet) -> Solution:
    """An interior point is never on a bound, so every row would be a support vector.

    At the optimum, either a variable is on its bound or its constraint has no slack. So of each
    such pair, the smaller one is taken to be zero.
    """
    problems, weights, coefs = interior.problems, interior.weights, []
    for problem, iterate, b in zip(problems, interior.iterates, interior.intercepts, strict=True):
        slack = problem.target * (iterate.scores + b) - 1
        sizes, limits = np.abs(iterate.coef), np.abs(np.sum(problem.box, axis=0))
        top = sizes.max()
        sizes = np.where(sizes < top * slack, 0, sizes)
        coefs.append(problem.target * np.where(limits - sizes < -top * slack, limits, sizes))
    if weight_set.sparse:
        norms = total_norms(problems, interior.iterates)
        weights = np.where(weights * norms.max() < norms.max() - norms, 0, weights)
    return _certified(
        gram, problems, weight_set, weights if weights.any() else interior.weights, coefs
    )


def _finish(
    gram: Gram, interior: Solution, weight_set: WeightSet, settings: Settings, n_iter: int
) -> Solution:
    """cvxopt's point, rounded to its bounds, and polished if that leaves too large a gap.

    The certificate is of first order in errors that cvxopt's own gap sees squared, so an objective
    that is right to 1e-8 may come with a certificate of only 1e-4.
    """
    best, goal = interior, min(settings.tol / 2, _POLISHED_GAP)
    if interior.gap < _NEARLY_SOLVED and n_iter < settings.max_iter:
        best = _rounded(gram, interior, weight_set)
        if best.gap > goal:
            movable = weight_set if weight_set.sparse else Fixed(best.weights)
            best = descend(gram, best.problems, movable, Settings(goal, _POLISH_STEPS), best)
            # Any feasible coefficients give a dual value, and cvxopt's may give the best.
            dual = max(best.dual, interior.dual) if movable is weight_set else interior.dual
            best = replace(best, dual=dual, gap=relative_gap(best.objective, dual, 0.0))
        if best.gap > max(settings.tol, interior.gap):
            best = interior
    settings.report(n_iter, best.gap)
    return replace(best, n_iter=max(n_iter, 1))


def solve_qcqp(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
) -> Solution:
    """Maximise g(a) - t subject to a' K_m a <= 2 t. The multipliers are the weights.

    The variables are a, t and, for the squared hinge, a limit on its quadratic term.
    """
    smooth, sizes = problems[0].smooth, [len(problem.rows) for problem in problems]
    n, width = sum(sizes), sum(sizes) + 1 + smooth
    share = np.repeat([p.importance for p in problems], sizes)
    share /= share.max()
    stacks = [_whole(gram, problem) for problem in problems]
    cones = []
    for m in range(gram.n_kernels):
        root = _block_diagonal([_root(stack[m]) for stack in stacks]) @ sparse.diags(share**0.5)
        cones.append(_square_cone(_columns(root, 0, width), _columns(np.ones((1, 1)), n, width)))
    if smooth:
        root = sparse.diags(np.sqrt(share * np.concatenate([p.quadratic for p in problems])))
        cones.append(
            _square_cone(_columns(root, 0, width), _columns(np.ones((1, 1)), n + 1, width))
        )
    lower, upper = (np.concatenate([p.box[side] for p in problems]) for side in (0, 1))
    limits, identity = np.r_[upper, -lower], sparse.eye(n, width, format="csr")
    finite = np.flatnonzero(np.isfinite(limits))
    sums = _columns(_block_diagonal([np.ones((1, size)) for size in sizes]), 0, width)
    x, multipliers, n_iter = solve_cone(
        np.r_[-share * np.concatenate([p.target for p in problems]), np.ones(1 + smooth)],
        linear=(sparse.vstack([identity, -identity], format="csr")[finite], limits[finite]),
        second_order=cones,
        equalities=(sums, np.zeros(len(sizes))) if problems[0].fit_intercept else None,
        max_iter=settings.max_iter,
    )
    weights = np.array([max(z[0] + z[1], 1e-300) for z in multipliers[1 : 1 + gram.n_kernels]])
    coefs = np.split(x[:n], np.cumsum(sizes)[:-1])
    solution = _certified(gram, problems, weight_set, weights, coefs)
    return _finish(gram, solution, weight_set, settings, n_iter)


class SignedHull(WeightSet):
    """Weights of any sign that sum to 1 and keep the kernel positive semi-definite.

    `reduced` holds the Grams in a basis of their joint range in which their mean is the
    identity, so equal weights are strictly inside. `directions` spans the changes of the weights
    that change the kernel.
    """

    def __init__(self, reduced: Array) -> None:
        count = len(reduced)
        flat = reduced.reshape(count, -1)
        vectors, sizes, _ = np.linalg.svd(flat - flat.mean(axis=0), full_matrices=False)
        kept = sizes > 1e-7 * np.linalg.norm(flat)
        self.reduced, self.centre = reduced, np.full(count, 1 / count)
        self.directions = vectors[:, kept] / sizes[kept]

    def normalise(self, weights: Array) -> Array:
        weights = weights / weights.sum()
        least = min(np.linalg.eigvalsh(np.tensordot(weights, self.reduced, 1))[0], 0)
        return (weights - least * self.centre) / (1 - least)

    def support(self, norms: Array) -> float:
        """For any Z >= 0 with <Z, K_d> = -s'd along each direction d, theta's <= s'c + <Z, K_c>."""
        if not self.directions.size or not norms.any():
            return self.centre @ norms
        rank, scale = self.reduced.shape[1], norms.max()
        changes = self.reduced.reshape(len(norms), -1).T @ self.directions  # orthonormal
        slopes, identity = norms @ self.directions / scale, np.eye(rank).ravel()
        _, (Z,), _ = solve_cone(-slopes, semidefinite=[(-changes, identity)], max_iter=100)
        Z = np.triu(Z.reshape(rank, rank))
        Z = (Z + np.triu(Z, 1).T).ravel()
        Z -= changes @ (changes.T @ Z + slopes)  # now the equalities hold to rounding
        values = np.linalg.eigvalsh(Z.reshape(rank, rank))
        # What is left of Z below 0 is priced at the largest trace that a feasible kernel needs.
        reach = np.einsum("kii->k", self.reduced).max()
        return self.centre @ norms + scale * (values.sum() - min(values[0], 0) * max(reach, rank))


def solve_sdp(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
    *,
    positive: bool = True,
) -> Solution:
    """Minimise t / 2 + loss subject to [[K_theta, f], [f', t]] >= 0, which says |f|^2 <= t.

    The variables are the weights, f in a basis of the kernels' joint range, t, the slacks, and
    the intercept and a limit on the squared slacks where they apply. The multipliers of the
    margin constraints are the coefficients.
    """
    (problem,) = problems
    y, n, count = problem.target, len(problem.rows), gram.n_kernels
    stack = gram.block(problem.rows, problem.rows)
    values, vectors = np.linalg.eigh(stack.mean(axis=0))
    kept = values > 1e-10 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    reduced, rank = whitening.T @ stack @ whitening, int(kept.sum())
    if positive:
        centre, directions = np.eye(count)[0], np.eye(count)[:, 1:] - np.eye(count)[:, :1]
    else:
        weight_set = hull = SignedHull(reduced)
        centre, directions = hull.centre, hull.directions
    free = directions.shape[1]
    at_t, at_slacks, at_rest = free + rank, free + rank + 1, free + rank + 1 + n
    width = at_rest + problem.fit_intercept + problem.smooth

    bordered = np.zeros((free + rank + 2, rank + 1, rank + 1))  # the last is the constant term
    bordered[:free, :rank, :rank] = np.tensordot(directions.T, reduced, 1)
    bordered[-1, :rank, :rank] = np.tensordot(centre, reduced, 1)
    basis = np.arange(rank)
    bordered[free + basis, basis, rank] = bordered[free + basis, rank, basis] = 1
    bordered[at_t, rank, rank] = 1
    flat = bordered.reshape(len(bordered), -1)

    margins = np.zeros((n, width))
    margins[:, free:at_t] = y[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    margins[:, at_slacks:at_rest] = np.eye(n)
    if problem.fit_intercept:
        margins[:, at_rest] = y
    rows, limits = [-margins, -np.eye(n, width, at_slacks)], [-np.ones(n), np.zeros(n)]
    if positive:
        rows.append(_columns(-directions, 0, width).toarray())
        limits.append(centre)
    cost, cones = np.zeros(width), []
    cost[at_t] = 0.5
    if problem.smooth:
        cost[-1] = 1
        root = _columns(np.diag(np.sqrt(2 * problem.cost)), at_slacks, width)
        cones.append(_square_cone(root, _columns(np.ones((1, 1)), width - 1, width)))
    else:
        cost[at_slacks:at_rest] = problem.cost
    x, multipliers, n_iter = solve_cone(
        cost,
        linear=(np.vstack(rows), np.concatenate(limits)),
        second_order=cones,
        semidefinite=[(_columns(-flat[:-1].T, 0, width), flat[-1])],
        max_iter=settings.max_iter,
    )
    weights = centre + directions @ x[:free]
    weights = np.maximum(weights, 0) if positive else weights
    coef = y * multipliers[0][:n]
    solution = _certified(gram, problems, weight_set, weights, [coef])
    return _finish(gram, solution, weight_set, settings, n_iter)
