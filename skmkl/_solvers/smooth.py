"""The inner solver for dense losses: Newton's method, with conjugate gradients for each step.

Under the logistic, squared, Poisson and Cox losses every row is a support vector, and SMO crawls.
With W the loss's second derivative on each row, a Newton step solves I + W^1/2 K W^1/2 instead, for
all the problems on these rows at once. The steps see only a surrogate of K: in single precision,
and perhaps at slightly older weights. The products K_m a are then computed exactly. They give the
certificate, and correct the surrogate's scores for the next steps.

`SmoothSolver` takes the steps, and `Systems` solves their linear systems, with one of the
preconditioners at the end of the file. A "side" is a right-hand side, and "rates" are W's diagonal.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.linalg import cho_solve

from .._gram import CombinedKernel, Gram, Sketch
from .._utils.arrays import Array, distinct_rows, evenly_spaced, inner
from .._utils.limits import LIMITS
from .problem import (
    Accuracy,
    Iterate,
    Multiply,
    Problem,
    Spans,
    iterate_at,
    sampled_curvature,
    stacked,
)
from .smo import jittered_cholesky
from .spans import inverse_cholesky, smooth_spans

Preconditioner = Callable[[Array, Array], Array]
"""A function of (sides, which) that roughly solves each side, in the system that `which` names."""

Prepare = Callable[[Array], Preconditioner]
"""A function that makes the preconditioner of some systems, from a row of rates for each."""

# The most passes over the exact kernels in a solve, Newton steps between two passes, steps of
# conjugate gradients in a Newton step, and halvings of its length.
_MAX_ROUNDS, _MAX_NEWTON_STEPS, _MAX_CG_STEPS, _MAX_HALVINGS = 12, 60, 100, 30
# A Newton step's conjugate gradients may leave this share of the squared residual.
_FORCING = 0.01
# Up to this many rows are always factored, and at fixed weights are solved to the last digit.
_FEW_ROWS = 160
# The surrogate serves while no weight has moved by more than this share, which saves 10% to 15%.
_MAX_DRIFT = 0.2
# The Hessian in the weights is estimated from this many problems.
_N_SAMPLED = 24


class SmoothSolver:
    """The `InnerSolver` for problems that have one dense loss and the same rows.

    It holds at most `capacity` kernel values. An iterate's state is its products K_m a, or None
    before the first solve. Arrays have a row for each problem.
    """

    _multiply: Multiply  # the surrogate's product
    _prepare: Prepare  # and its preconditioner

    def __init__(self, gram: Gram, problems: list[Problem], capacity: float) -> None:
        self.gram = gram.take(problems[0].rows)
        self.problems = problems
        self.capacity = capacity
        self.stack = stacked(problems)
        self.n_systems = len(problems)
        if self.stack.constant_curvature:  # Problems of equal costs then have the same system.
            self.n_systems = len(distinct_rows(self.stack.cost)[0])
        # A careful surrogate is in double precision, and is factored if there is room.
        self._is_careful = False
        self._has_sparse_weights = False
        self._weights: Array | None = None  # those of the surrogate
        self._systems: Systems | None = None

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        zeros = np.zeros(self.gram.n_rows)
        return [Iterate(zeros if x is None else x.coef, zeros, 0.0, weights) for x in warm]

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        """Do nothing, since these losses are smooth."""

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        """Take rounds of Newton steps on the surrogate, each followed by exact products."""
        # The solve ends at the relative gap `needed`, which is about the square of the violation of
        # the optimality conditions.
        needed = max(accuracy.slope**2 if accuracy.strict else accuracy.share, 1e-15)
        # A pass over the exact kernels costs many steps on the surrogate, so those `aim` lower.
        aim = min(needed / 10, 1e-3, (20 * accuracy.slope) ** 2 if accuracy.sparse else 1)
        aim = 1e-20 if self.gram.n_rows <= _FEW_ROWS and accuracy.strict else max(aim, 1e-16)
        self._has_sparse_weights = accuracy.sparse
        coef = np.array([iterate.coef for iterate in iterates])
        if is_first := iterates[0].state is None:
            coef, products = self._exact_products(self._first_round(weights, coef, aim))
        else:
            products = np.array([iterate.state for iterate in iterates])
        last_gap = np.inf
        for n_rounds in range(is_first, _MAX_ROUNDS + 1):
            scores = weights @ products
            intercepts = self._intercepts(scores)
            primal = self._primal(coef, scores, intercepts)
            values = self.stack.row_duals(coef).sum(axis=1) - inner(coef, scores) / 2
            slacks = np.maximum(primal - values, 0)
            gap = (slacks / np.maximum(primal, 1e-300)).max()
            # A small move of the weights hardly shows in the gap, but it does change a' K_m a.
            if n_rounds == 0:
                aim = min(aim, max(gap / 100, 1e-16))
            if gap <= (needed if n_rounds else aim) or n_rounds == _MAX_ROUNDS:
                break
            # A slow round first gets a surrogate at these very weights, and then a careful one.
            is_slow = gap > last_gap / 4
            if is_slow and self._weights is weights:
                if not self._is_careful:
                    self._is_careful, self._weights = True, None
                elif gap > last_gap / 1.1:
                    break
            self._update_surrogate(weights, 0.0 if is_slow or self._is_careful else _MAX_DRIFT)
            coef, products = self._exact_products(self._newton(coef, scores, intercepts, aim))
            last_gap = gap
        return list(map(iterate_at, products, [weights] * len(coef), coef, values, slacks))

    def _first_round(self, weights: Array, coef: Array, aim: float) -> Array:
        """Take Newton steps from a warm start, whose scores only the surrogate has given so far."""
        self._update_surrogate(weights, 0.0)
        coef = coef - self.stack.fit_intercept * coef.mean(axis=1, keepdims=True)
        scores = self._multiply(coef) if coef.any() else coef
        return self._newton(coef, scores, self._intercepts(scores), aim)

    def _newton(self, coef: Array, scores: Array, intercepts: Array, aim: float) -> Array:
        """Return coefficients whose gap on the surrogate is about `aim`, in relative terms."""
        stack = self.stack
        values = self._primal(coef, scores, intercepts)
        for _ in range(_MAX_NEWTON_STEPS):
            # At the optimum the coefficients are `wanted`: minus the loss's slopes at the scores.
            wanted, rates = stack.prox(scores + intercepts)
            if not stack.constant_curvature:  # Far from the optimum, a flat loss is no guide.
                rates = np.maximum(rates, np.abs(wanted - coef) / 4 + 1e-30 * stack.cost)
            sides = (wanted - coef) / np.sqrt(rates)
            squares, goals = inner(sides, sides), 2 * aim * values  # These are twice the gaps.
            if (coupling := stack.coupling(wanted)) is not None:
                coupled = coupling(wanted - coef)
                sides += np.sqrt(rates) * coupled
                squares += inner(wanted - coef, coupled)
            if (squares <= goals).all():
                break
            live = squares > goals / 4
            goals = np.maximum(goals / 2, 0 if stack.constant_curvature else _FORCING * squares)
            systems = self._systems_at(rates)
            systems.coupling = coupling
            sides[~live] = 0
            *steps, errors = systems.solve(
                self._multiply, sides, systems.which, goals, _MAX_CG_STEPS
            )
            if stack.constant_curvature:
                return coef + steps[0]
            # Halve each problem's step until its objective rises by no more than the errors.
            ceilings = values * (1 + 1e-7) + np.minimum(errors, goals) / 2
            lengths = np.ones((len(coef), 1))
            for _ in range(_MAX_HALVINGS):
                point = zip((coef, scores, intercepts), steps, strict=True)
                trial = [current + lengths * step for current, step in point]
                values = self._primal(*trial)
                if (values <= ceilings).all():
                    break
                lengths[~(values <= ceilings)] /= 2
            coef, scores, intercepts = trial
            if lengths[live].max() < 1e-4 or ((errors > 4 * goals).any() and not self._is_careful):
                break
        return coef

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        self._update_surrogate(weights, _MAX_DRIFT)
        coef = np.array([iterate.coef for iterate in iterates])
        systems = self._systems or self._systems_at(1 / self.stack.curvature(coef))
        # Without the correction, sparse weights take up to twice as many steps.
        multiply = self._multiply if self._has_sparse_weights and not self._is_factored else None

        def root(k: int) -> Array:
            return systems.hessian_root(k, iterates[k].state[kernels], multiply)

        return sampled_curvature(self.problems, iterates, _N_SAMPLED, root)

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        # The curvature is that at the scores. A rough solve can leave a coefficient at its limit,
        # where its own curvature is so large that rounding would decide its span.
        scores = np.array([iterate.scores for iterate in iterates])
        curvatures = self.stack.curvature(self.stack.prox(scores + self._intercepts(scores))[0])
        gram = self.gram.exact_kernels()
        return smooth_spans(gram, weights, curvatures, responses, self.stack.fit_intercept)

    def _update_surrogate(self, weights: Array, max_drift: float) -> None:
        """Make the surrogate's product and preconditioner, unless those at hand are near enough."""
        known = self._weights
        if known is not None and (np.abs(weights - known) <= max_drift * known + 1e-12).all():
            return
        self._weights = weights
        # The old surrogate's memory is freed before the new one is made.
        self._systems = self._multiply = self._prepare = None  # type: ignore[assignment]
        gram, n_rows = self.gram, self.gram.n_rows
        can_factor = (self.n_systems + 3) * n_rows**2 <= self.capacity
        can_factor &= n_rows <= LIMITS.max_factored_rows
        # A factorisation costs as much as n_rows / 6 products, of which a solve takes about ten.
        is_cheap = self.n_systems * n_rows <= 60 * len(self.problems) or n_rows <= _FEW_ROWS
        if (can_factor and is_cheap) or not self._single_precision_will_do(weights):
            self._is_careful = True
        self._is_factored = self._is_careful and can_factor
        if self._is_factored:
            matrix = gram.combine(weights, np.arange(n_rows))
            self._multiply = lambda vectors: vectors @ matrix
            self._prepare = partial(_by_cholesky, matrix)
            return
        sketch = gram.low_rank(weights, self.n_systems, self.capacity)
        room = self.capacity - 2 * sketch.shape[0] * n_rows
        dtype = np.float64 if self._is_careful else np.float32
        self._multiply = CombinedKernel(gram, weights, dtype, room).multiply
        self._prepare = partial(_by_woodbury, sketch)

    def _single_precision_will_do(self, weights: Array) -> bool:
        """Tell whether rounding K to float32 moves Newton's systems by much less than 1."""
        mean = self.gram.combine(weights, evenly_spaced(self.gram.n_rows, 16)).mean()
        size = np.abs(weights @ self.gram.diagonals - mean).max()
        return 1e-20 < size < 1e20 and size * self.stack.cost.max() * self.gram.n_rows**0.5 < 1e6

    def _systems_at(self, rates: Array) -> "Systems":
        """Return the surrogate's systems at these rates. Those of a quadratic loss never change."""
        if self._systems is None or not self.stack.constant_curvature:
            self._systems = Systems(self._prepare, rates, self.stack.fit_intercept)
        return self._systems

    def _exact_products(self, coef: Array) -> tuple[Array, Array]:
        """Return the nearest feasible coefficients, and their products with each kernel."""
        coef = np.array([p.feasible(row) for p, row in zip(self.problems, coef, strict=True)])
        return coef, self.gram.products(coef)

    def _intercepts(self, scores: Array) -> Array:
        """Return the best intercepts, as a column."""
        return self.stack.best_intercepts(scores)[:, None]

    def _primal(self, coef: Array, scores: Array, intercepts: Array) -> Array:
        """Return each problem's primal objective, where the scores are K a."""
        return inner(coef, scores) / 2 + self.stack.row_losses(scores + intercepts).sum(axis=1)


class MatrixFreeSolver(SmoothSolver):
    """The smooth solver for a Gram that is read only through products, as one with cells is."""

    def _update_surrogate(self, weights: Array, max_drift: float) -> None:
        """Let the Gram be its own surrogate. The first preconditioner serves at any weights."""
        gram = self.gram
        if self._weights is None:
            sketch = gram.low_rank(weights, self.n_systems, self.capacity)
            self._prepare = partial(_by_points, sketch)
        self._weights = weights
        self._is_factored = False
        self._multiply = lambda vectors: weights @ gram.products(vectors)


def iterative_root(
    gram: Gram, weights: Array, diagonal: Array, products: Array, fit_intercept: bool
) -> Array:
    """Return `Systems.hessian_root` for K + diag(diagonal), where that is too large to factor."""
    # The floor keeps the system within single precision, whose rounding is then far below the
    # accuracy that a Hessian needs.
    rates = 1 / np.maximum(diagonal, 1e-6 * np.abs(weights @ gram.diagonals).mean())
    prepare = partial(_by_woodbury, gram.low_rank(weights, 1, gram.room))
    multiply = CombinedKernel(gram, weights, np.float32, gram.room / 4).multiply
    return Systems(prepare, rates[None], fit_intercept).hessian_root(0, products, multiply)


class Systems:
    """Newton's linear systems on one kernel K, with a diagonal W for each row of `rates`:

        (I + W^1/2 K W^1/2) z + mu W^1/2 1 = side,    where W^1/2 z sums to 0.

    Without an intercept, mu is 0 and the sum is free. Equal rows of `rates` share one system, and
    `which` says which that is. `prepare(rates)` makes the preconditioner of the distinct systems.
    """

    def __init__(self, prepare: Prepare, rates: Array, fit_intercept: bool) -> None:
        first, self.which = distinct_rows(rates)
        self.roots = np.sqrt(rates[first])
        self.preconditioner = prepare(rates[first])
        self.coupling: Multiply | None = None  # A loss's coupling is added to K.
        self.border = np.zeros_like(self.roots)  # Its product with a side gives mu.
        if fit_intercept:
            solved = self.preconditioner(self.roots, np.arange(len(first)))
            self.border = solved / inner(solved, self.roots)[:, None]

    def _remove_intercept(self, sides: Array, which: Array) -> Array:
        """Take the term of mu out of the sides, in place, and return mu as a column."""
        mu = inner(sides, self.border[which])[:, None]
        sides -= mu * self.roots[which]
        return mu

    def _precondition(self, sides: Array, which: Array) -> Array:
        """Return the preconditioner's z, for sides that have lost the term of mu."""
        solved = self.preconditioner(sides, which)
        # Only rounding keeps W^1/2 z from summing to 0.
        return solved - inner(solved, self.roots[which])[:, None] * self.border[which]

    def solve(
        self, multiply: Multiply, sides: Array, which: Array, goals: Array, max_steps: int
    ) -> tuple[Array, Array, Array, Array]:
        """Run conjugate gradients until each residual's square is within its goal.

        `multiply` is the product with K, and one call of it serves all the sides that are not 0.
        Return W^1/2 z, its product with K, mu as a column, and the residuals' squares.
        """
        moves, images = np.zeros_like(sides), np.zeros_like(sides)
        mu, errors = np.zeros((len(sides), 1)), np.zeros(len(sides))
        live = np.flatnonzero(sides.any(axis=1))
        residuals = sides[live]
        mu[live] = self._remove_intercept(residuals, which[live])
        directions, energies = np.zeros_like(residuals), np.ones(len(live))
        for _ in range(max_steps):
            solved, roots = self._precondition(residuals, which[live]), self.roots[which[live]]
            energies, previous = inner(residuals, solved), energies
            directions = solved + (energies / previous)[:, None] * directions
            move = roots * directions
            image = multiply(move)
            change = directions + roots * (image + self.coupling(move) if self.coupling else image)
            curves = inner(directions, change)
            lengths = np.divide(energies, curves, out=np.zeros(len(live)), where=curves > 0)
            rows = live if len(live) < len(sides) else slice(None)  # A slice saves two copies.
            moves[rows] += lengths[:, None] * move
            images[rows] += lengths[:, None] * image
            residuals -= lengths[:, None] * change
            mu[live] += self._remove_intercept(residuals, which[live])
            errors[live] = inner(residuals, residuals)
            going = (errors[live] > goals[live]) & (lengths > 0)
            if not going.any():
                break
            if not going.all():
                live, energies = live[going], energies[going]
                residuals, directions = residuals[going], directions[going]
        return moves, images, mu, errors

    def hessian_root(self, problem: int, products: Array, multiply: Multiply | None) -> Array:
        """Return R with R'R near U' (K + W^-1)^-1 U, with the intercept projected out.

        U' is `products`. The preconditioner gives a first R. If there is a `multiply`, three steps
        of conjugate gradients correct it.
        """
        n_kernels, n_rows = products.shape
        if n_kernels > n_rows:  # Take a root on the smaller side.
            return self.hessian_root(problem, np.eye(n_rows), multiply) @ products.T
        roots, which = self.roots[self.which[problem]], np.full(n_kernels, self.which[problem])
        sides = products * roots
        self._remove_intercept(sides, which)
        values, vectors = np.linalg.eigh(sides @ self._precondition(sides, which).T)
        kept = values > 1e-13 * max(values[-1], 0)
        root = (vectors[:, kept] * np.sqrt(values[kept])).T
        if multiply is None or not kept.any():
            return root
        # These sides are orthonormal in the preconditioner's inner product.
        sides = (root / values[kept, None]) @ sides
        moves = self.solve(multiply, sides, which[kept], np.full(len(sides), 0.05), 3)[0]
        correction = (moves / roots) @ sides.T
        values, vectors = np.linalg.eigh((correction + correction.T) / 2)
        return (vectors * np.sqrt(np.maximum(values, 1e-3))).T @ root


def _by_cholesky(matrix: Array, rates: Array) -> Preconditioner:
    """Solve the systems of this kernel matrix exactly."""
    lowers = [jittered_cholesky(matrix * root * root[:, None], 1.0) for root in np.sqrt(rates)]

    def solve(sides: Array, which: Array) -> Array:
        solved = np.empty_like(sides)
        for k in np.unique(which):
            rows = which == k
            solved[rows] = cho_solve((lowers[k], True), sides[rows].T, check_finite=False).T
        return solved

    return solve


def _by_woodbury(sketch: Sketch, rates: Array) -> Preconditioner:
    """Solve the systems of K's low-rank sketch plus its residual diagonal."""
    shrinkage = 1 / (1 + rates * sketch.residual)
    scales = np.sqrt(rates) * shrinkage

    def invert(masses: Array) -> Array:
        root = inverse_cholesky(sketch.second_moments(masses), 1.0)
        return root.T @ root

    work = rates.size * sketch.shape[0] ** 2 / 100
    inverses = sketch.resources.in_threads(invert, list(rates * shrinkage), work)

    def solve(sides: Array, which: Array) -> Array:
        reduced = sketch.rmatvec(scales[which] * sides)
        for k in np.unique(which):
            reduced[which == k] = reduced[which == k] @ inverses[k]
        return shrinkage[which] * sides - scales[which] * sketch.matvec(reduced)

    return solve


def _by_points(sketch: Sketch, rates: Array) -> Preconditioner:
    """Apply `_by_woodbury` to a sketch of distinct points, each of which may have many rows.

    The rows of one point share their residual, so the systems are those of the points, whose rates
    are the sums of their rows'. On differences between such rows, a system is the identity.
    """
    points = np.asarray(sketch.points)

    def add_up(vectors: Array) -> Array:
        return np.array([np.bincount(points, vector, sketch.shape[1]) for vector in vectors])

    point_rates = add_up(rates)
    shares = np.sqrt(rates / np.maximum(point_rates.take(points, axis=1), 1e-300))
    on_points = _by_woodbury(sketch, point_rates)

    def solve(sides: Array, which: Array) -> Array:
        totals = add_up(shares[which] * sides)
        differences = sides - shares[which] * totals.take(points, axis=1)
        return differences + shares[which] * on_points(totals, which).take(points, axis=1)

    return solve
