"""The QCQP and the SDP of Lanckriet et al. (2004), each solved whole by cvxopt.

`_qcqp` and `_sdp` write the programmes in the cone form that `_solve_cone` takes. `solve` then
rounds cvxopt's interior point to its bounds, and certifies it as for any other solver. No other
module imports cvxopt, and this one only when it is needed.

The cone form is needed because cvxopt's nonlinear solver, `cpl`, stops far from the QCQP's optimum
on banks of many kernels.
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
    """Refuse a programme that is too large for cvxopt, or an SDP of several binary problems.

    `sizes` holds the number of rows of each problem that shares the kernel weights.
    """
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
    """Solve the "qcqp" or the "sdp" with cvxopt, and then round and polish the solution.

    cvxopt returns an interior point, whose dual coefficients are near their bounds but never on
    them. Rounding puts them there. If the duality gap is then too large, a few steps of the
    "newton" solver polish the point. That is needed because `certify`'s gap is linear in the
    point's error, while cvxopt's is quadratic: an objective that is right to 1e-8 may come with a
    gap of 1e-4. If the result misses the tolerance and is worse than cvxopt's point, that point is
    returned.

    `positive` says whether the kernel weights must be at least 0. The `start` is ignored.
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
            # Any feasible coefficients give a dual value, and cvxopt's may give the best. A value
            # at fixed weights says nothing of the other weights, so signed ones must use cvxopt's.
            dual = max(best.dual, interior.dual) if positive else interior.dual
            best = replace(best, dual=dual, gap=relative_gap(best.objective, dual))
        if best.gap > max(settings.tol, interior.gap):
            best = interior
    settings.report(n_iter, best.gap)
    return replace(best, n_iter=max(n_iter, 1))


def _rounded(joint: JointProblem, interior: Solution) -> Solution:
    """Snap an interior-point solution to its bounds, or every row would be a support vector.

    By complementary slackness, one quantity of each of these pairs is 0 at the optimum. So the
    smaller of the two is taken to be 0:

        |a_i|                       margin_i - 1
        (bound on |a_i|) - |a_i|    1 - margin_i
        the weight of kernel K_m    1 - a' K_m a / max_j a' K_j a

    Here a are the dual coefficients. The margins' terms are multiplied by max|a| for the
    comparison.
    """
    problems, weights, coefs = joint.problems, interior.weights, []
    for problem, iterate, b in zip(problems, interior.iterates, interior.intercepts, strict=True):
        # One end of each box is 0, so the sum of its ends is the other.
        sizes, limits = np.abs(iterate.coef), np.abs(np.sum(problem.box, axis=0))
        slacks = sizes.max() * (problem.target * (iterate.scores + b) - 1)  # in the units of a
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
    """Solve the dual at p = 1, as a quadratically constrained programme over all the problems.

    With a the n dual coefficients, y the labels and K_m the kernels, the programme is

        minimise      t + u - y'a
        subject to    a' K_m a <= 2 t                   for each kernel
                      sum_i quadratic_i a_i^2 <= 2 u    only for the squared hinge; otherwise u = 0
                      a lies in its box, and with an intercept each problem's a sums to 0

    cvxopt's variables are x = (a, t, u). The problems' coefficients lie end to end, so K_m has a
    block for each problem. The Lagrange multipliers of the kernels' constraints are the kernel
    weights. Return the certified solution at cvxopt's point, and its number of steps.
    """
    gram, problems, _ = joint
    smooth, sizes = problems[0].smooth, [len(problem.rows) for problem in problems]
    n, n_vars = sum(sizes), sum(sizes) + 1 + smooth
    # Each row's terms are multiplied by its problem's factor in the joint objective.
    shares = np.repeat([p.emphasis for p in problems], sizes)
    shares /= shares.max()
    stacks = [_centred_stack(gram, problem) for problem in problems]
    cones = []
    # With R'R = K_m, a kernel's constraint is |R a|^2 <= 2 t, which is a second-order cone.
    for m in range(gram.n_kernels):
        root = _block_diagonal([_root(stack[m]) for stack in stacks]) @ sparse.diags(shares**0.5)
        cones.append(_square_cone(root, 0, n, n_vars))
    if smooth:
        root = sparse.diags(np.sqrt(shares * np.concatenate([p.quadratic for p in problems])))
        cones.append(_square_cone(root, 0, n + 1, n_vars))
    lower, upper = (np.concatenate([p.box[side] for p in problems]) for side in (0, 1))
    # The box is a <= upper and -a <= -lower, without the limits that are infinite.
    limits, identity = np.r_[upper, -lower], sparse.eye(n, n_vars, format="csr")
    finite = np.flatnonzero(np.isfinite(limits))
    sums = _columns(_block_diagonal([np.ones((1, size)) for size in sizes]), 0, n_vars)
    cost = np.r_[-shares * np.concatenate([p.target for p in problems]), np.ones(1 + smooth)]
    box = sparse.vstack([identity, -identity], format="csr")[finite], limits[finite]
    equalities = (sums, np.zeros(len(sizes))) if problems[0].fit_intercept else ()
    x, multipliers, n_iter = _solve_cone(cost, {"l": [box], "q": cones}, max_iter, equalities)
    # The box's multipliers come first, and then a vector z for each cone. As t enters a cone's
    # first two entries, z[0] + z[1] is the multiplier of a' K_m a / 2 <= t.
    weights = np.array([max(z[0] + z[1], 1e-300) for z in multipliers[1 : 1 + gram.n_kernels]])
    return _certified(joint, weights, np.split(x[:n], np.cumsum(sizes)[:-1])), n_iter


def _sdp(joint: JointProblem, positive: bool, max_iter: int) -> tuple[JointProblem, Solution, int]:
    """Solve the primal at p = 1, as a semi-definite programme on one binary problem.

    With K the weighted sum of the kernels, f the scores, b the intercept and y the labels, it is

        minimise      t / 2 + sum_i cost_i slack_i    (or slack_i^2, for the squared hinge)
        subject to    y_i (f_i + b) + slack_i >= 1,  slack_i >= 0
                      [[K, f], [f', t]] is positive semi-definite, which says f' K^-1 f <= t
                      the weights sum to 1, and are at least 0 if `positive` is set

    cvxopt's variables x are, in order: the moves of the weights, f, t, the slacks, and where they
    apply b and a limit on the squared slacks' cost. The Lagrange multipliers of the margins are the
    sizes of the dual coefficients.

    Return the joint problem, whose weight set is a `SignedHull` unless `positive` is set; the
    certified solution at cvxopt's point; and its number of steps.
    """
    gram, (problem,), _ = joint
    y, n = problem.target, len(problem.rows)
    stack = gram.block(problem.rows, problem.rows)
    # An interior point needs a K of full rank. So K and f are written in a basis of the kernels'
    # joint range, in which their mean is the identity. `reduced` holds the kernels in it.
    values, vectors = np.linalg.eigh(stack.mean(axis=0))
    kept = values > 1e-10 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    reduced, rank = whitening.T @ stack @ whitening, int(kept.sum())
    # The weights are centre + directions @ x[:n_moves], which keeps their sum at 1.
    if positive:
        corners = np.eye(gram.n_kernels)
        centre, directions = corners[0], corners[:, 1:] - corners[:, :1]
    else:
        hull = SignedHull(reduced)
        centre, directions = hull.centre, hull.directions
        joint = joint._replace(weight_set=hull)
    n_moves = directions.shape[1]
    # These are the positions in x. f lies between `n_moves` and `at_t`.
    at_t, at_slacks, at_rest = n_moves + rank, n_moves + rank + 1, n_moves + rank + 1 + n
    n_vars = at_rest + problem.fit_intercept + problem.smooth

    # [[K, f], [f', t]] is the sum of these matrices, each times one of the variables up to t. The
    # last matrix is the constant term.
    bordered = np.zeros((n_moves + rank + 2, rank + 1, rank + 1))
    bordered[:n_moves, :rank, :rank] = np.tensordot(directions.T, reduced, 1)
    bordered[-1, :rank, :rank] = np.tensordot(centre, reduced, 1)
    basis = np.arange(rank)
    bordered[n_moves + basis, basis, rank] = bordered[n_moves + basis, rank, basis] = 1
    bordered[at_t, rank, rank] = 1
    flat = bordered.reshape(len(bordered), -1)

    # Each row's margin plus its slack is at least 1, and the slacks are at least 0.
    margins = np.zeros((n, n_vars))
    margins[:, n_moves:at_t] = y[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    margins[:, at_slacks:at_rest] = np.eye(n)
    if problem.fit_intercept:
        margins[:, at_rest] = y
    rows, limits = [-margins, -np.eye(n, n_vars, at_slacks)], [-np.ones(n), np.zeros(n)]
    if positive:
        rows.append(_columns(-directions, 0, n_vars).toarray())
        limits.append(centre)
    cost, cones = np.zeros(n_vars), []
    cost[at_t] = 0.5
    if problem.smooth:
        cost[-1] = 1
        root = np.diag(np.sqrt(2 * problem.cost))
        cones.append(_square_cone(root, at_slacks, n_vars - 1, n_vars))
    else:
        cost[at_slacks:at_rest] = problem.cost
    linear = np.vstack(rows), np.concatenate(limits)
    schur = _columns(-flat[:-1].T, 0, n_vars), flat[-1]
    x, multipliers, n_iter = _solve_cone(cost, {"l": [linear], "q": cones, "s": [schur]}, max_iter)
    weights = centre + directions @ x[:n_moves]
    weights = np.maximum(weights, 0) if positive else weights
    return joint, _certified(joint, weights, [y * multipliers[0][:n]]), n_iter


class SignedHull(WeightSet):
    """Kernel weights of any sign that sum to 1 and keep the combined kernel positive semi-definite.

    `reduced` has the shape (n_kernels, rank, rank). It holds the Grams in a basis of their joint
    range in which their mean is the identity, so the equal weights, `centre`, are strictly inside.
    The columns of `directions` span the moves of the weights that keep their sum and change the
    kernel. They are scaled so that those changes of the kernel are orthonormal.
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
        # The centre's kernel is the identity, so this much of it lifts the least eigenvalue to 0.
        least = min(np.linalg.eigvalsh(np.tensordot(weights, self.reduced, 1))[0], 0)
        return (weights - least * self.centre) / (1 - least)

    def max_weighted_sum(self, norms: Array) -> float:
        """Return an upper limit of `weights @ norms` over the set, from the dual of a small SDP.

        Write K_d for the change of the kernel along a direction d of the weights, and <,> for the
        sum of two matrices' entrywise products. Take any positive semi-definite Z that has <Z, K_d>
        = -norms @ d for each d. A feasible kernel K has <Z, K> >= 0, and the centre's is the
        identity, so weights @ norms <= centre @ norms + trace(Z). cvxopt's multiplier of the
        constraint on K is the best such Z.
        """
        if not self.directions.size or not norms.any():
            return self.centre @ norms
        rank, scale = self.reduced.shape[1], norms.max()
        changes = self.reduced.reshape(len(norms), -1).T @ self.directions  # These are orthonormal.
        slopes, identity = norms @ self.directions / scale, np.eye(rank).ravel()
        _, (Z,), _ = _solve_cone(-slopes, {"s": [(-changes, identity)]}, _MAX_STEPS)
        # cvxopt defines only one triangle of a symmetric matrix.
        Z = np.triu(Z.reshape(rank, rank))
        Z = (Z + np.triu(Z, 1).T).ravel()
        Z -= changes @ (changes.T @ Z + slopes)  # Now the equalities hold to rounding.
        values = np.linalg.eigvalsh(Z.reshape(rank, rank))
        # Z may still have a slightly negative eigenvalue. To stay valid, the limit then grows by
        # that eigenvalue's absolute value, times an allowance for a feasible kernel's trace.
        reach = np.einsum("kii->k", self.reduced).max()
        return self.centre @ norms + scale * (values.sum() - min(values[0], 0) * max(reach, rank))


def _solve_cone(
    cost: Array, cones: dict[str, list[Constraint]], max_iter: int, equalities: tuple = ()
) -> tuple[Array, list[Array], int]:
    """Have cvxopt minimise cost'x subject to some cones, and to A x = b for `equalities` (A, b).

    Each constraint is a pair (G, h), and says that h - G x lies in a cone. `cones` lists them under
    cvxopt's keys, in this order: "l" for non-negative entries, "q" for second-order cones, and "s"
    for flattened semi-definite matrices. Return x, each constraint's multipliers, and the number of
    steps. The point may be a poor one: the caller's duality gap will tell.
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
            # If a small `max_iter` stopped cvxopt, it has not wandered off, and is not run again.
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
    """Convert a dense or sparse matrix, or a vector, to cvxopt's own type."""
    from cvxopt import matrix, spmatrix

    if not sparse.issparse(values):
        return matrix(np.array(values, dtype=np.float64))
    values = values.tocoo()
    return spmatrix(values.data.tolist(), values.row.tolist(), values.col.tolist(), values.shape)


def _centred_stack(gram: Gram, problem: Problem) -> Array:
    """Return the kernels on the problem's rows, with the shape (n_kernels, n_rows, n_rows).

    With an intercept they are centred. The dual coefficients a then sum to 0, so that changes no a'
    K a, and it removes a constant part that would cost precision.
    """
    stack = gram.block(problem.rows, problem.rows)
    if problem.fit_intercept:
        stack -= stack.mean(axis=1, keepdims=True)
        stack -= stack.mean(axis=2, keepdims=True)
    return stack


def _root(matrix: Array) -> Array:
    """Return an R with R'R = matrix and as few rows as its rank: a pivoted Cholesky factor."""
    upper, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-13 * matrix.diagonal().max())
    return np.triu(upper)[:rank, np.argsort(pivots)]


def _block_diagonal(blocks: list[Array]) -> sparse.sparray:
    """Return the sparse matrix that has these dense blocks along its diagonal."""
    return sparse.block_diag([sparse.coo_array(block) for block in blocks])


def _square_cone(matrix: Matrix, start: int, limit: int, n_vars: int) -> Constraint:
    """Write |matrix v|^2 <= 2 t as a second-order cone, in cvxopt's `n_vars` variables x.

    v is the run of variables from x[start] on, and t is x[limit]. Return G and h such that h - G x
    = (t + 1/2, t - 1/2, matrix v). The cone holds the vectors whose first entry is at least the
    length of the rest, and (t + 1/2)^2 - (t - 1/2)^2 is 2 t.
    """
    pick = _columns(np.ones((1, 1)), limit, n_vars)
    G = -sparse.vstack([pick, pick, _columns(matrix, start, n_vars)])
    return G, np.r_[0.5, -0.5, np.zeros(matrix.shape[0])]


def _columns(block: Matrix, start: int, n_vars: int) -> sparse.sparray:
    """Return a matrix of `n_vars` columns that is 0 but for the block, from column `start` on."""
    block = sparse.coo_array(block)
    return sparse.coo_array((block.data, (block.row, block.col + start)), (block.shape[0], n_vars))
