"""The QCQP and the SDP of Lanckriet et al. (2004), each solved whole by cvxopt.

`_qcqp` and `_sdp` write the programmes in the cone form that `_solve_cone` takes. `solve` then
rounds cvxopt's interior point to its bounds, and certifies it as for any other solver. No other
module imports cvxopt, and this one only when it is needed.
"""

import math
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from .._gram import Gram
from .._utils.arrays import Array
from .._utils.resources import TooLargeError
from .newton import Fixed, descend
from .problem import (
    JointProblem,
    Problem,
    Settings,
    Solution,
    Start,
    WeightSet,
    certify,
    iterate_at,
    relative_gap,
    total_norms,
)

# The most rows, and the most entries of the constraint matrix. A fit at a limit takes minutes.
_MAX_ROWS = {"qcqp": 1000, "sdp": 250}
_MAX_ENTRIES = 3e7
# A point whose gap is above this is too poor to be rounded.
_NEARLY_SOLVED = 0.1
# Newton's method polishes a rounded point to this gap, in at most this many steps.
_POLISHED_GAP, _POLISH_STEPS = 1e-5, 12
# Asked for more precision than it can reach, cvxopt wanders off. It is then asked for the next.
_PRECISIONS = (1e-8, 1e-6, 1e-4)
# cvxopt takes at most this many steps at each precision.
_MAX_STEPS = 40

Matrix: TypeAlias = Array | sparse.sparray
Constraint = tuple[Matrix, Array]
"""A pair (G, h), which says that h - G x lies in some cone."""


def check_size(solver: str, sizes: list[int], n_kernels: int) -> None:
    """Refuse a programme that cvxopt would take too long over. `sizes` are its problems' rows."""
    if solver == "sdp" and len(sizes) > 1:
        raise ValueError(
            'solver="sdp" (and positive=False) covers two classes, or separate weights. Pass '
            'share_weights=False, or use solver="qcqp" or "newton".'
        )
    n_rows = sum(sizes)
    if n_rows <= _MAX_ROWS[solver] and n_rows**2 * n_kernels <= _MAX_ENTRIES:
        return
    rows, remedy = f"{n_rows:,} rows", 'Use solver="newton", with positive=True'
    if len(sizes) > 1:
        rows = f"{len(sizes)} binary problems, whose rows add up to {n_rows:,},"
        remedy += "; or share_weights=False, which solves them one at a time"
    raise TooLargeError(
        f'solver="{solver}" has a limit of {_MAX_ROWS[solver]:,} rows, and of {_MAX_ENTRIES:,.0f} '
        f"for rows^2 * kernels; this fit has {rows} and {n_kernels:,} kernels. {remedy}."
    )


def solve(
    solver: str, positive: bool, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Solve the "qcqp" or the "sdp", round the result, and polish it if its gap is then too large.

    The certificate is first order in errors that cvxopt's own gap sees squared, so an objective
    that is right to 1e-8 may come with a certificate of only 1e-4. The `start` is ignored.
    """
    if solver == "qcqp":
        interior, n_iter = _qcqp(joint, settings.max_iter)
    else:
        joint, interior, n_iter = _sdp(joint, positive, settings.max_iter)
    best, goal = interior, min(settings.tol / 2, _POLISHED_GAP)
    if interior.gap < _NEARLY_SOLVED and n_iter < settings.max_iter:
        best = _rounded(joint, interior)
        if best.gap > goal:
            # Signed weights have no Newton step, so they are held fixed.
            polished = joint if positive else joint._replace(weight_set=Fixed(best.weights))
            best = descend(polished, Settings(goal, _POLISH_STEPS), best)
            # Any feasible coefficients give a dual value, and cvxopt's may give the best.
            dual = max(best.dual, interior.dual) if positive else interior.dual
            best = replace(best, dual=dual, gap=relative_gap(best.objective, dual))
        if best.gap > max(settings.tol, interior.gap):
            best = interior
    settings.report(n_iter, best.gap)
    return replace(best, n_iter=max(n_iter, 1))


def _rounded(joint: JointProblem, interior: Solution) -> Solution:
    """Move an interior point to its bounds. Otherwise every row would be a support vector.

    At the optimum, either a variable is on its bound or its constraint has no slack. So of each
    such pair, the smaller one is taken to be zero.
    """
    problems, weights, coefs = joint.problems, interior.weights, []
    for problem, iterate, b in zip(problems, interior.iterates, interior.intercepts, strict=True):
        sizes, limits = np.abs(iterate.coef), np.abs(np.sum(problem.box, axis=0))
        slacks = sizes.max() * (problem.target * (iterate.scores + b) - 1)  # in the sizes' units
        sizes = np.where(sizes < slacks, 0, sizes)
        coefs.append(problem.target * np.where(limits - sizes < -slacks, limits, sizes))
    if joint.weight_set.sparse:
        norms = total_norms(problems, interior.iterates)
        weights = np.where(weights * norms.max() < norms.max() - norms, 0, weights)
    return _certified(joint, weights if weights.any() else interior.weights, coefs)


def _certified(joint: JointProblem, weights: Array, coefs: list[Array]) -> Solution:
    """Make the weights and each problem's coefficients feasible, and compute their gap."""
    weights, iterates = joint.weight_set.normalise(weights), []
    for problem, coef in zip(joint.problems, coefs, strict=True):
        coef = problem.feasible(coef)
        iterates.append(iterate_at(joint.gram.take(problem.rows).products(coef), weights, coef))
    return certify(joint, weights, iterates)


def _qcqp(joint: JointProblem, max_iter: int) -> tuple[Solution, int]:
    """Maximise g(a) - t subject to a' K_m a <= 2 t. The multipliers are the weights.

    The variables are a, t and, for the squared hinge, a limit on its quadratic term. Return
    cvxopt's point, and its number of steps.
    """
    gram, problems, _ = joint
    smooth, sizes = problems[0].smooth, [len(problem.rows) for problem in problems]
    n, width = sum(sizes), sum(sizes) + 1 + smooth
    shares = np.repeat([p.importance for p in problems], sizes)
    shares /= shares.max()
    stacks = [_centred_stack(gram, problem) for problem in problems]
    cones = []
    for m in range(gram.n_kernels):
        root = _block_diagonal([_root(stack[m]) for stack in stacks]) @ sparse.diags(shares**0.5)
        cones.append(_square_cone(root, 0, n, width))
    if smooth:
        root = sparse.diags(np.sqrt(shares * np.concatenate([p.quadratic for p in problems])))
        cones.append(_square_cone(root, 0, n + 1, width))
    lower, upper = (np.concatenate([p.box[side] for p in problems]) for side in (0, 1))
    limits, identity = np.r_[upper, -lower], sparse.eye(n, width, format="csr")
    finite = np.flatnonzero(np.isfinite(limits))
    sums = _columns(_block_diagonal([np.ones((1, size)) for size in sizes]), 0, width)
    cost = np.r_[-shares * np.concatenate([p.target for p in problems]), np.ones(1 + smooth)]
    box = sparse.vstack([identity, -identity], format="csr")[finite], limits[finite]
    equalities = (sums, np.zeros(len(sizes))) if problems[0].fit_intercept else ()
    x, multipliers, n_iter = _solve_cone(cost, {"l": [box], "q": cones}, max_iter, equalities)
    weights = np.array([max(z[0] + z[1], 1e-300) for z in multipliers[1 : 1 + gram.n_kernels]])
    return _certified(joint, weights, np.split(x[:n], np.cumsum(sizes)[:-1])), n_iter


def _sdp(joint: JointProblem, positive: bool, max_iter: int) -> tuple[JointProblem, Solution, int]:
    """Minimise t / 2 + loss subject to [[K_theta, f], [f', t]] >= 0, which says |f|^2 <= t.

    The variables are the weights, f in a basis of the kernels' joint range, t, the slacks, and
    the intercept and a limit on the squared slacks where they apply. The multipliers of the
    margin constraints are the coefficients. Return the problem, whose weight set is a `SignedHull`
    unless `positive` is set; cvxopt's point; and its number of steps.
    """
    gram, (problem,), _ = joint
    y, n = problem.target, len(problem.rows)
    stack = gram.block(problem.rows, problem.rows)
    values, vectors = np.linalg.eigh(stack.mean(axis=0))
    kept = values > 1e-10 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    reduced, rank = whitening.T @ stack @ whitening, int(kept.sum())
    # The weights are centre + directions @ x[:free], which keeps their sum at 1.
    if positive:
        corners = np.eye(gram.n_kernels)
        centre, directions = corners[0], corners[:, 1:] - corners[:, :1]
    else:
        hull = SignedHull(reduced)
        centre, directions = hull.centre, hull.directions
        joint = joint._replace(weight_set=hull)
    free = directions.shape[1]
    # These are the positions in x. f lies between `free` and `at_t`.
    at_t, at_slacks, at_rest = free + rank, free + rank + 1, free + rank + 1 + n
    width = at_rest + problem.fit_intercept + problem.smooth

    # The matrix inequality has a term for each variable up to t, and last a constant term.
    bordered = np.zeros((free + rank + 2, rank + 1, rank + 1))
    bordered[:free, :rank, :rank] = np.tensordot(directions.T, reduced, 1)
    bordered[-1, :rank, :rank] = np.tensordot(centre, reduced, 1)
    basis = np.arange(rank)
    bordered[free + basis, basis, rank] = bordered[free + basis, rank, basis] = 1
    bordered[at_t, rank, rank] = 1
    flat = bordered.reshape(len(bordered), -1)

    # Each row's margin plus its slack is at least 1, and the slacks are at least 0.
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
        cones.append(_square_cone(np.diag(np.sqrt(2 * problem.cost)), at_slacks, width - 1, width))
    else:
        cost[at_slacks:at_rest] = problem.cost
    linear = np.vstack(rows), np.concatenate(limits)
    schur = _columns(-flat[:-1].T, 0, width), flat[-1]
    x, multipliers, n_iter = _solve_cone(cost, {"l": [linear], "q": cones, "s": [schur]}, max_iter)
    weights = centre + directions @ x[:free]
    weights = np.maximum(weights, 0) if positive else weights
    return joint, _certified(joint, weights, [y * multipliers[0][:n]]), n_iter


class SignedHull(WeightSet):
    """Weights of any sign that sum to 1 and keep the kernel positive semi-definite.

    `reduced` holds the Grams in a basis of their joint range in which their mean is the
    identity, so equal weights are strictly inside. `directions` spans the changes of the weights
    that change the kernel.
    """

    def __init__(self, reduced: Array) -> None:
        flat = reduced.reshape(len(reduced), -1)
        vectors, sizes, _ = np.linalg.svd(flat - flat.mean(axis=0), full_matrices=False)
        kept = sizes > 1e-7 * np.linalg.norm(flat)
        self.reduced = reduced
        self.centre = np.full(len(reduced), 1 / len(reduced))
        self.directions = vectors[:, kept] / sizes[kept]

    def normalise(self, weights: Array) -> Array:
        """Scale the weights to a sum of 1, and move them towards the centre until feasible."""
        weights = weights / weights.sum()
        least = min(np.linalg.eigvalsh(np.tensordot(weights, self.reduced, 1))[0], 0)
        return (weights - least * self.centre) / (1 - least)

    def support(self, norms: Array) -> float:
        """Return an upper limit of theta's, from the multiplier Z of a small SDP.

        For any Z >= 0 with <Z, K_d> = -s'd along each direction d, theta's <= s'c + <Z, K_c>, where
        s are the norms and c is the centre.
        """
        if not self.directions.size or not norms.any():
            return self.centre @ norms
        rank, scale = self.reduced.shape[1], norms.max()
        changes = self.reduced.reshape(len(norms), -1).T @ self.directions  # These are orthonormal.
        slopes, identity = norms @ self.directions / scale, np.eye(rank).ravel()
        _, (Z,), _ = _solve_cone(-slopes, {"s": [(-changes, identity)]}, _MAX_STEPS)
        Z = np.triu(Z.reshape(rank, rank))
        Z = (Z + np.triu(Z, 1).T).ravel()
        Z -= changes @ (changes.T @ Z + slopes)  # Now the equalities hold to rounding.
        values = np.linalg.eigvalsh(Z.reshape(rank, rank))
        # What is left of Z below 0 is multiplied by the largest trace that a feasible kernel needs.
        reach = np.einsum("kii->k", self.reduced).max()
        return self.centre @ norms + scale * (values.sum() - min(values[0], 0) * max(reach, rank))


def _solve_cone(
    cost: Array, cones: dict[str, list[Constraint]], max_iter: int, equalities: tuple = ()
) -> tuple[Array, list[Array], int]:
    """Minimise cost'x subject to some cones, and to A x = b if there are `equalities` (A, b).

    The cones have cvxopt's keys, in this order: "l" for linear, "q" for second-order and "s" for
    semi-definite. Return x, each constraint's multipliers, and the number of steps. The point may
    be a poor one: the caller's duality gap will tell.
    """
    from cvxopt import solvers

    blocks = [constraint for constraints in cones.values() for constraint in constraints]
    sizes = {kind: [len(h) for _, h in cones.get(kind, [])] for kind in "lqs"}
    dims = {"l": sum(sizes["l"]), "q": sizes["q"], "s": list(map(math.isqrt, sizes["s"]))}
    G = sparse.vstack([sparse.coo_array(G) for G, _ in blocks])
    G = G.toarray() if G.nnz > 0.05 * G.shape[0] * G.shape[1] else G
    h = np.concatenate([h for _, h in blocks])
    arguments = [*map(_for_cvxopt, (cost, G, h)), dims, *map(_for_cvxopt, equalities)]
    options = {"show_progress": False, "maxiters": min(int(max_iter), _MAX_STEPS), "abstol": 1e-14}
    last = None
    for precision in _PRECISIONS:
        tolerances = {"reltol": precision, "feastol": 10 * precision}
        try:
            result = solvers.conelp(*arguments, options=options | tolerances)
        except (ArithmeticError, ValueError):
            continue
        if result["x"] is not None and result["z"] is not None:
            last = result
            if result["status"] == "optimal" or result["iterations"] == max_iter < 20:
                break
    if last is None:
        raise ValueError(
            'cvxopt found no solution. Scale the kernels (scaling="variance"), lower C, or use '
            'solver="newton".'
        )
    ends = np.cumsum([len(h) for _, h in blocks])[:-1]
    return np.ravel(last["x"]), np.split(np.ravel(last["z"]), ends), last["iterations"]


def _for_cvxopt(values: Any) -> Any:
    """Convert a dense or sparse matrix, or a vector."""
    from cvxopt import matrix, spmatrix

    if not sparse.issparse(values):
        return matrix(np.array(values, dtype=np.float64))
    values = values.tocoo()
    return spmatrix(values.data.tolist(), values.row.tolist(), values.col.tolist(), values.shape)


def _centred_stack(gram: Gram, problem: Problem) -> Array:
    """Return the kernels on the problem's rows. With an intercept, centring changes no a' K a."""
    stack = gram.block(problem.rows, problem.rows)
    if problem.fit_intercept:
        stack -= stack.mean(axis=1, keepdims=True)
        stack -= stack.mean(axis=2, keepdims=True)
    return stack


def _root(matrix: Array) -> Array:
    """Return the R of least height with R'R = matrix, by Cholesky's method with pivoting."""
    upper, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-13 * matrix.diagonal().max())
    return np.triu(upper)[:rank, np.argsort(pivots)]


def _block_diagonal(blocks: list[Array]) -> sparse.sparray:
    return sparse.block_diag([sparse.coo_array(block) for block in blocks])


def _square_cone(matrix: Matrix, start: int, limit: int, width: int) -> Constraint:
    """Write |matrix v|^2 <= 2 x[limit] as a second-order cone, for the v from x[start] on.

    `width` is the length of x.
    """
    pick = _columns(np.ones((1, 1)), limit, width)
    G = -sparse.vstack([pick, pick, _columns(matrix, start, width)])
    return G, np.r_[0.5, -0.5, np.zeros(matrix.shape[0])]


def _columns(block: Matrix, start: int, width: int) -> sparse.sparray:
    """Return a matrix of `width` columns that has the block from column `start` on."""
    block = sparse.coo_array(block)
    return sparse.coo_array((block.data, (block.row, block.col + start)), (block.shape[0], width))
