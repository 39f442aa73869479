"""The inner solver for dense losses: Newton's method, with conjugate gradients for each step.

Under the logistic, squared, Poisson and Cox losses every row is a support vector, and SMO crawls.
With W the loss's second derivative on each row, a Newton step solves I + W^1/2 K W^1/2 instead, for
all the problems on these rows at once. The steps see only a surrogate of K: in single precision,
and perhaps at slightly older weights. The products K_m a are then computed exactly. They give the
certificate, and correct the surrogate's scores for the next steps.

`SmoothSolver` takes the steps, and `Systems` solves their linear systems, with one of the
preconditioners at the end of the file. Throughout, `rates` are W's diagonal, and `rhs` holds a
right-hand side in each row.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import cho_solve

from .._gram import CellGram, CombinedKernel, Gram, Sketch, in_precision, point_totals
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced, inner
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from .problem import (
    Accuracy,
    DualPoint,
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
"""A function of (rhs, system_of) that roughly solves row i of `rhs` in system `system_of[i]`."""

Prepare = Callable[[Array], Preconditioner]
"""A function that makes the preconditioner of some systems I + W^1/2 K W^1/2, from each one's W."""

# The most passes over the exact kernels in a solve, Newton steps between two passes, steps of
# conjugate gradients in a Newton step, and halvings of its length.
_MAX_ROUNDS, _MAX_NEWTON_STEPS, _MAX_CG_STEPS, _MAX_HALVINGS = 12, 60, 100, 30
# Up to this many rows are always factored, and at fixed weights are solved to the last digit.
_FEW_ROWS = 160
# The surrogate serves while no weight has moved by more than this share, which saves 10% to 15%.
_MAX_DRIFT = 0.2
# A rough fit with cells still solves its coefficients to this gap, so that its scores can be
# compared with another fit's.
_GAP_OF_GOOD_SCORES = 5e-3
# The least and the greatest rank of the sketch of a Gram with cells. On a regression, the second
# halves the steps of conjugate gradients that the first needs.
_SKETCH_RANKS = 64, 256
# With more linear systems than this, each of which is factored, a sketch gets a lower rank. With
# 40 classes that lowers a fit's peak memory by 5%, and costs no time.
_FEW_SYSTEMS = 4
# The Hessian in the weights is estimated from this many problems.
_N_SAMPLED = 24
# Its vectors are preconditioned in batches of about this many values, which bounds the memory.
_VALUES_AT_ONCE = 2**20


class SmoothSolver:
    """The `InnerSolver` for problems on the same rows, all of which are support vectors.

    Its Newton steps use a surrogate of the combined kernel: a copy that may be in single precision,
    and at slightly older weights. It holds at most `capacity` kernel values. An iterate's state is
    the products K_m a of each kernel with its coefficients, or None before the first solve. Arrays
    have a row for each problem.
    """

    _forcing = 0.01  # the share of the squared residual that a Newton step's system may keep
    _is_factored = False  # whether the surrogate's systems are solved exactly
    _multiply: Multiply  # multiplies by the surrogate
    _prepare: Prepare  # makes preconditioners for the surrogate's systems

    def __init__(self, gram: Gram, problems: list[Problem], capacity: float) -> None:
        self.gram = gram.take(problems[0].rows)
        self.problems = problems
        self.capacity = capacity
        self.stack = stacked(problems)
        self.n_systems = len(problems)  # the number of distinct linear systems in a Newton step
        if self.stack.constant_curvature:  # Problems of equal costs then have the same system.
            self.n_systems = len(distinct_rows(self.stack.cost)[0])
        # A careful surrogate is in double precision, and is factored if there is room.
        self._is_careful = False
        self._has_sparse_weights = False
        self._weights: Array | None = None  # those of the surrogate
        self._systems: Systems | None = None

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        """Return iterates that hold the warm dual coefficients, or zeros where there are none.

        Their other fields are placeholders, which the first solve computes.
        """
        zeros = np.zeros(self.gram.n_rows)
        return [Iterate(zeros if x is None else x.coef, zeros, 0.0, weights) for x in warm]

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        """Do nothing: a proximal term is needed only to smooth a loss that has a kink."""

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        """Solve the problems at fixed kernel weights, by iterative refinement.

        Each round takes Newton steps on the surrogate, which is a cheap approximation of the
        combined kernel. It then multiplies the new dual coefficients by each exact kernel. That
        gives the true scores and duality gap, and the next round starts from those scores.
        """
        needed, aim, least_fall = self._gaps(accuracy)
        self._has_sparse_weights = accuracy.sparse
        if is_first := iterates[0].state is None:
            iterates = self._first_round(weights, np.array([x.coef for x in iterates]), aim)
        last_gap = np.inf
        for n_rounds in range(is_first, _MAX_ROUNDS + 1):
            coef = np.array([iterate.coef for iterate in iterates])
            scores = np.array([weights @ iterate.state for iterate in iterates])
            intercepts = self._intercepts(scores)
            primal = self._primal(coef, scores, intercepts)
            feasible, norms = map(np.array, zip(*(x.dual_point for x in iterates), strict=True))
            values = self.stack.row_duals(feasible).sum(axis=1) - norms @ weights / 2
            slacks = np.maximum(primal - values, 0)
            gap = (slacks / np.maximum(primal, 1e-300)).max()
            # A small move of the weights hardly shows in the gap, but it does change the gradient
            # in the weights. So the gap that the iterates came with must fall too.
            if n_rounds == 0:
                aim = min(aim, max(gap / least_fall, 1e-16))
            if gap <= (needed if n_rounds else aim) or n_rounds == _MAX_ROUNDS:
                break
            # After a slow round, the surrogate is rebuilt at the current weights. If it was already
            # at those, it is rebuilt in double precision (`_is_careful`). If that hardly helps
            # either, the solve ends.
            is_slow = gap > last_gap / 4
            if is_slow and self._weights is weights:
                if not self._is_careful:
                    self._is_careful, self._weights = True, None
                elif gap > last_gap / 1.1:
                    break
            self._update_surrogate(weights, 0.0 if is_slow or self._is_careful else _MAX_DRIFT)
            aim /= 2 if n_rounds else 1  # The last aim has proved too high.
            iterates = self._with_products(self._newton(coef, scores, intercepts, aim))
            last_gap = gap
        return [
            replace(iterate_at(x.state, weights, x.coef, value, slack), witness=x.witness)
            for x, value, slack in zip(iterates, values, slacks, strict=True)
        ]

    def _gaps(self, accuracy: Accuracy) -> tuple[float, float, float]:
        """Return the relative gap that ends a solve, the steps' lower aim, and its least fall."""
        # For a smooth loss, the gap is about the square of `accuracy.slope`, the violation of the
        # optimality conditions.
        needed = max(accuracy.slope**2 if accuracy.strict else accuracy.share, 1e-15)
        # A pass over the exact kernels costs many steps on the surrogate, so the steps aim at a
        # lower gap. Sparse kernel weights need a lower one still, since the gap in those weights is
        # first order in the violation.
        aim = min(needed / 10, 1e-3, (20 * accuracy.slope) ** 2 if accuracy.sparse else 1)
        aim = 1e-20 if self.gram.n_rows <= _FEW_ROWS and accuracy.strict else max(aim, 1e-16)
        return needed, aim, 100

    def _first_round(self, weights: Array, coef: Array, aim: float) -> list[Iterate]:
        """Return the iterates after Newton steps from `coef`, to a relative gap of `aim`.

        The starting scores K a come from the surrogate (the approximate combined kernel), which
        saves a pass over the exact kernels. With an intercept, the coefficients a are first
        centred, since they must sum to 0.
        """
        self._update_surrogate(weights, 0.0)
        coef = coef - self.stack.fit_intercept * coef.mean(axis=1, keepdims=True)
        scores = self._multiply(coef) if coef.any() else coef
        return self._with_products(self._newton(coef, scores, self._intercepts(scores), aim))

    def _newton(self, coef: Array, scores: Array, intercepts: Array, aim: float) -> Array:
        """Take Newton steps on the surrogate kernel K, to a relative duality gap of about `aim`.

        At the optimum the coefficients a equal `wanted`, which is minus the loss's slope at the
        scores. With W the loss's second derivatives, `rates`, the steps of a and the intercept b
        solve

            (W^-1 + K) da + db = W^-1 (wanted - a)

        `Systems` solves this after multiplying it by W^1/2. Cox's loss adds its `coupling` to W^-1.
        The `scores` are K a without the `intercepts`, and every array has a row for each problem.
        Return the new coefficients.
        """
        stack = self.stack
        values = self._primal(coef, scores, intercepts)
        if stack.constant_curvature:
            # The one step must aim at a share of the optimum, to which the dual is much nearer.
            duals = stack.row_duals(coef).sum(axis=1) - inner(coef, scores) / 2
            values = np.where(duals > 0, np.minimum(duals, values), values)
        for _ in range(_MAX_NEWTON_STEPS):
            wanted, rates = stack.prox(scores + intercepts)
            # Far from the optimum the loss may be nearly flat, and a step would be huge. So W is
            # raised where the coefficient is far from the wanted one.
            if not stack.constant_curvature:
                rates = np.maximum(rates, np.abs(wanted - coef) / 4 + 1e-30 * stack.cost)
            rhs = (wanted - coef) / np.sqrt(rates)
            # To second order, `squares` is twice each problem's duality gap. `goals` is twice the
            # gap that it aims at.
            squares, goals = inner(rhs, rhs), 2 * aim * values
            if (coupling := stack.coupling(wanted)) is not None:
                coupled = coupling(wanted - coef)
                rhs += np.sqrt(rates) * coupled
                squares += inner(wanted - coef, coupled)
            if (squares <= goals).all():
                break
            # Only the problems marked in `left`, which are not yet well within their goals, take a
            # step. Their systems are solved only roughly (inexact Newton), unless the loss is
            # quadratic: one accurate step then ends the solve.
            left = squares > goals / 4
            forcing = 0 if stack.constant_curvature else self._forcing
            goals = np.maximum(goals / 2, forcing * squares)
            systems = self._systems_at(rates)
            systems.coupling = coupling
            rhs[~left] = 0
            # The steps are those of the coefficients, the scores and the intercepts.
            *steps, errors = systems.solve(
                self._multiply, rhs, systems.system_of, goals, _MAX_CG_STEPS, smooths=True
            )
            if stack.constant_curvature:
                return coef + steps[0]
            # Halve each problem's step until its objective rises by no more than rounding and the
            # system's residual can explain.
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
            # Stop if the steps vanish, or if conjugate gradients fail in single precision.
            if lengths[left].max() < 1e-4 or ((errors > 4 * goals).any() and not self._is_careful):
                break
        return coef

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        """Return an R such that R'R is about the objective's Hessian in these kernels' weights.

        The Hessian needs the same linear systems as a Newton step on the dual coefficients. So the
        last step's systems are reused, unless a weight has since changed by more than the fraction
        `_MAX_DRIFT`. At most `_N_SAMPLED` of the problems are used.
        """
        self._update_surrogate(weights, _MAX_DRIFT)
        coef = np.array([iterate.coef for iterate in iterates])
        systems = self._systems or self._systems_at(1 / self.stack.curvature(coef))
        # `hessian_root` takes the preconditioner for the systems' inverse, and corrects the error
        # only if it is given `multiply`. Without the correction, sparse weights take up to twice as
        # many steps. A Cholesky factor is exact, and needs none.
        multiply = self._multiply if self._has_sparse_weights and not self._is_factored else None

        used = kernels if len(kernels) < len(weights) else slice(None)  # A slice saves a copy.

        def root(k: int) -> Array:
            return systems.hessian_root(k, iterates[k].state[used], multiply)

        return sampled_curvature(self.problems, iterates, _N_SAMPLED, root)

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

        The result is as for `smooth_spans`. The `responses` account for the change that the kernel
        weights would make too.
        """
        # The curvature of the loss's conjugate is evaluated at a = -loss'(score), and not at the
        # iterates' own coefficients. A rough solve can leave one of those at the end of its range,
        # where the curvature is so large that rounding would decide the span.
        scores = np.array([iterate.scores for iterate in iterates])
        curvatures = self.stack.curvature(self.stack.prox(scores + self._intercepts(scores))[0])
        gram = self.gram.exact_kernels()
        return smooth_spans(gram, weights, curvatures, responses, self.stack.fit_intercept)

    def _update_surrogate(self, weights: Array, max_drift: float) -> None:
        """Build the surrogate: the copy of the combined kernel that Newton's steps multiply by.

        The current one is kept if no weight has changed by more than the fraction `max_drift`. A
        new one is in float32, unless `_is_careful` is set. That is set here if a factorisation is
        cheap or float32 is too coarse, and by `solve` if it stalls. In float64 the Newton systems
        are solved by Cholesky factorisation, if there is room. In every other case they are solved
        by conjugate gradients, with a low-rank sketch as the preconditioner.
        """
        known = self._weights
        if known is not None and (np.abs(weights - known) <= max_drift * known + 1e-12).all():
            return
        self._weights = weights
        # The old surrogate's memory is freed before the new one is made.
        self._systems = self._multiply = self._prepare = None  # type: ignore[assignment]
        gram, n_rows = self.gram, self.gram.n_rows
        # There must be room for each system's factor, the matrix and its working copies.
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
        sketch = gram.low_rank(weights, _affordable_rank(n_rows, self.capacity))
        room = self.capacity - 2 * sketch.shape[0] * n_rows
        dtype = np.float64 if self._is_careful else np.float32
        self._multiply = CombinedKernel(gram, weights, dtype, room).multiply
        self._prepare = partial(_by_woodbury, sketch)

    def _single_precision_will_do(self, weights: Array) -> bool:
        """Tell whether the combined kernel K may be rounded to float32 for Newton's steps.

        The steps solve systems in I + W^1/2 K W^1/2, where the diagonal W holds the loss's second
        derivatives. Let `size` be the largest |K_ii - mean(K)|. Rounding changes each entry by
        about 1e-7 * size, and so the n x n system by about 1e-7 * size * sqrt(max(W) sum(W)) in
        norm. That must be below 0.1, to be small beside I, and `size` must be in float32's range.
        """
        mean = self.gram.combine(weights, evenly_spaced(self.gram.n_rows, 16)).mean()
        size = np.abs(weights @ self.gram.diagonals - mean).max()
        n_largest = self.stack.cost.sum(axis=1).max() / self.stack.cost.max()  # sum(W) / max(W)
        return 1e-20 < size < min(1e20, 1e6 / (self.stack.largest_rate() * n_largest**0.5))

    def _systems_at(self, rates: Array) -> "Systems":
        """Return the systems I + W^1/2 K W^1/2 of a Newton step, with a W in each row of `rates`.

        W is the diagonal of the loss's second derivatives. For a quadratic loss it is constant, so
        the systems are cached until the approximate kernel K is rebuilt.
        """
        if self._systems is None or not self.stack.constant_curvature:
            self._systems = Systems(self._prepare, rates, self.stack.fit_intercept)
        return self._systems

    def _feasible(self, coef: Array) -> Array:
        """Return nearby dual coefficients that meet each problem's constraints."""
        return np.array([p.feasible(row) for p, row in zip(self.problems, coef, strict=True)])

    def _with_products(self, coef: Array) -> list[Iterate]:
        """Make the dual coefficients a feasible, and return unfinished iterates that hold K_m a."""
        coef = self._feasible(coef)
        return list(map(_unfinished, coef, self.gram.products(coef)))

    def _intercepts(self, scores: Array) -> Array:
        """Return the intercept that minimises each problem's loss at these scores, as a column."""
        return self.stack.best_intercepts(scores)[:, None]

    def _primal(self, coef: Array, scores: Array, intercepts: Array) -> Array:
        """Return each problem's |f|^2 / 2 + loss. The scores are f = K a, so |f|^2 is a'f."""
        return inner(coef, scores) / 2 + self.stack.row_losses(scores + intercepts).sum(axis=1)


class MatrixFreeSolver(SmoothSolver):
    """The smooth solver for a Gram that is read only through products, as one with cells is."""

    gram: CellGram
    # Products are dearer here, so the systems are solved more roughly. That saves up to 15% of the
    # products under the logistic loss, and 7% under Poisson's.
    _forcing = 0.06

    def _gaps(self, accuracy: Accuracy) -> tuple[float, float, float]:
        """Aim at little more than is needed, since each step costs as much as an exact pass."""
        if accuracy.sparse or accuracy.strict:
            return super()._gaps(accuracy)
        needed = max(accuracy.share, min(accuracy.enough, _GAP_OF_GOOD_SCORES), 1e-15)
        return needed, needed / 1.2, 2

    def _with_products(self, coef: Array) -> list[Iterate]:
        """Keep the coefficients as they are, and make feasible ones only for the certificate.

        Among many rows, clipping a few coefficients can move all the scores far, while it hardly
        changes the dual value. Going on from the clipped ones took up to twice the products.
        """
        if self.stack.constant_curvature:  # There is nothing to clip.
            return super()._with_products(coef)
        feasible = self._feasible(coef)
        norms = inner(self.gram.products(feasible), feasible[:, None])
        witnesses = map(DualPoint, feasible, norms)
        return list(map(_unfinished, coef, self.gram.products(coef), witnesses))

    def _update_surrogate(self, weights: Array, max_drift: float) -> None:
        """Make Newton's steps multiply by the exact combined kernel at these weights.

        The base class uses a cheaper copy of that kernel, but this Gram offers only products, so
        there is nothing to copy and `max_drift` is ignored. The Gram decides whether the low-rank
        sketch for the preconditioner must be made again.
        """
        if self._weights is weights:
            return
        gram = self.gram
        # The steps that a sketch saves grow with the root of the trace of W K.
        rates = self.stack.cost.mean(axis=0) * (2 if self.stack.constant_curvature else 1 / 8)
        rank = np.clip(np.sqrt(rates.sum() * gram.mean_diagonal(weights)), *_SKETCH_RANKS)
        rank *= min(_FEW_SYSTEMS / self.n_systems, 1) ** 0.5
        if self._weights is None or not gram.has_low_rank(weights, rank):
            self._systems = self._prepare = None  # type: ignore[assignment]
            self._prepare = partial(_by_points, gram.low_rank(weights, rank), gram.rows)
        self._weights = weights
        self._multiply = partial(gram.multiply, weights)


def _unfinished(coef: Array, products: Array, witness: DualPoint | None = None) -> Iterate:
    """Return an iterate with only the fields that do not depend on the kernel weights."""
    return Iterate(coef, coef, 0.0, products @ coef, state=products, witness=witness)


def _affordable_rank(n_rows: int, capacity: float) -> float:
    """Return the rank of a sketch of exact kernels, which fits in an eighth of the `capacity`."""
    return min(3 * np.sqrt(n_rows), max(capacity / (8 * n_rows), 32))


def iterative_root(
    gram: Gram, weights: Array, diagonal: Array, products: Array, fit_intercept: bool
) -> Array:
    """Return an R whose R'R is about the Hessian in the kernel weights, by conjugate gradients.

    That Hessian is U' (K + diag(diagonal))^-1 U, where K is the combined kernel on the Gram's rows.
    U' is `products`, which has a row K_m a for each kernel K_m and the dual coefficients a. With an
    intercept, the inverse is restricted to vectors that sum to 0. `DualSolver` calls this when it
    has too many free coefficients for a Cholesky factorisation.
    """
    # The floor on the diagonal limits the system's condition number, so that rounding to float32
    # costs far less accuracy than a Hessian can spare.
    rates = 1 / np.maximum(diagonal, 1e-6 * np.abs(weights @ gram.diagonals).mean())
    sketch = gram.low_rank(weights, _affordable_rank(gram.n_rows, gram.room))
    prepare = partial(_by_woodbury, sketch)
    multiply = CombinedKernel(gram, weights, np.float32, gram.room / 4).multiply
    return Systems(prepare, rates[None], fit_intercept).hessian_root(0, products, multiply)


class Systems:
    """Newton's linear systems on one kernel K, with a diagonal matrix W for each row of `rates`:

        (I + W^1/2 K W^1/2) z + mu W^1/2 1 = rhs,    where W^1/2 z sums to 0.

    W holds the loss's second derivative on each row. W^1/2 z is then the step of the coefficients,
    and mu that of the intercept. Without an intercept, mu is 0 and the sum is free.

    Equal rows of `rates` share one system, and `system_of` gives each row's. `roots` holds each
    distinct system's W^1/2, and `prepare(rates)` makes their preconditioner.
    """

    def __init__(self, prepare: Prepare, rates: Array, fit_intercept: bool) -> None:
        """Build a preconditioner for each distinct row of `rates`, and its intercept's `border`."""
        first, self.system_of = distinct_rows(rates)
        self.roots = np.sqrt(rates[first])
        self.preconditioner = prepare(rates[first])
        self.coupling: Multiply | None = None  # A loss's coupling is added to K.
        # Let P be the preconditioner, and r = W^1/2 1. A system's `border` is P r / (r'P r), so
        # that mu = border @ rhs is the intercept's step for which z = P (rhs - mu r) meets the
        # constraint r'z = 0. Without an intercept it is 0.
        self.border = np.zeros_like(self.roots)
        if fit_intercept:
            solved = self.preconditioner(self.roots, np.arange(len(first)))
            self.border = solved / inner(solved, self.roots)[:, None]

    def _remove_intercept(self, rhs: Array, system_of: Array) -> Array:
        """Eliminate the intercept from Newton's systems: subtract mu * r from `rhs`, and return mu.

        A Newton step solves A z + mu r = rhs subject to r'z = 0, where z is the scaled step of the
        dual coefficients and mu is the step of the intercept. The constraint keeps the
        coefficients' sum fixed. With the preconditioner P in place of A^-1, it gives

            mu = r'P rhs / (r'P r)

        and z = P (rhs - mu r) then satisfies it. This is the projection in projected conjugate
        gradients.

        Each row of `rhs` is one right-hand side, and is changed in place. `system_of` gives its
        system's row in `self.roots`, which holds r (the square roots of the loss's second
        derivatives), and in `self.border`, which holds P r / (r'P r), or 0 without an intercept.
        The result has the shape (len(rhs), 1).
        """
        mu = inner(rhs, self.border[system_of])[:, None]
        rhs -= mu * self.roots[system_of]
        return mu

    def _precondition(self, rhs: Array, system_of: Array) -> Array:
        """Return z = P rhs for each row of `rhs`, where P approximates the inverse of its system.

        `system_of` gives each row's system. With an intercept, z must satisfy r'z = 0, where r is
        the system's row of `self.roots`, so that the dual coefficients keep their sum. The caller
        ensures that by calling `_remove_intercept` on `rhs` first.
        """
        solved = self.preconditioner(rhs, system_of)
        # Rounding leaves r'z slightly off 0. Since r'border = 1, this subtraction corrects it.
        return solved - inner(solved, self.roots[system_of])[:, None] * self.border[system_of]

    def solve(
        self,
        multiply: Multiply,
        rhs: Array,
        system_of: Array,
        goals: Array,
        max_steps: int,
        smooths: bool = False,
    ) -> tuple[Array, Array, Array, Array]:
        """Solve (I + W^1/2 K W^1/2) z + mu W^1/2 1 = rhs by preconditioned conjugate gradients.

        This is a Newton step: K is the kernel, the diagonal W holds the loss's second derivatives,
        and the intercept's step mu is such that W^1/2 z sums to 0. Without an intercept, mu is 0.
        Row i of `rhs` is solved with the W of system `system_of[i]`, until its squared residual
        norm is at most `goals[i]`. `multiply` is the product with K, and one call of it serves all
        the unsolved rows.

        The residual's norm, which is what the duality gap measures, does not fall steadily. With
        `smooths`, the result moves after each step only as far towards the new point as makes that
        norm least. This *minimal residual smoothing* saves about a fifth of the steps.
        `hessian_root` does not use it, since there it cost two real data sets 13% more products.

        Return four arrays, with a row for each right-hand side: the dual coefficients' step
        W^1/2 z, the scores' step K W^1/2 z, mu, and the squared residual norm.
        """
        moves, images = np.zeros_like(rhs), np.zeros_like(rhs)
        mu, errors = np.zeros((len(rhs), 1)), np.zeros(len(rhs))
        left = np.flatnonzero(rhs.any(axis=1))  # the rows that are not yet solved
        residuals = rhs[left]
        mu[left] = self._remove_intercept(residuals, system_of[left])
        directions, squares = np.zeros_like(residuals), np.ones(len(left))
        # The result has the residuals `least`, and lags behind the last point by these steps.
        least, lags = residuals.copy(), [np.zeros_like(x[left]) for x in (moves, images, mu)]
        for _ in range(max_steps):
            solved = self._precondition(residuals, system_of[left])
            roots = self.roots[system_of[left]]
            # This is residual' P residual, for the preconditioner P.
            squares, previous = inner(residuals, solved), squares
            directions = solved + (squares / previous)[:, None] * directions
            move = roots * directions
            image = multiply(move)
            # This is the system's matrix times the directions.
            change = directions + roots * (image + self.coupling(move) if self.coupling else image)
            curves = inner(directions, change)
            lengths = np.divide(squares, curves, out=np.zeros(len(left)), where=curves > 0)
            rows = left if len(left) < len(rhs) else slice(None)  # A slice saves two copies.
            lags[0] += lengths[:, None] * move
            lags[1] += lengths[:, None] * image
            residuals -= lengths[:, None] * change
            lags[2] += self._remove_intercept(residuals, system_of[left])
            shares = _nearest_shares(least, residuals) if smooths else np.ones((len(left), 1))
            least += shares * (residuals - least)
            for result, lag in zip((moves, images, mu), lags, strict=True):
                result[rows] += shares * lag
                lag *= 1 - shares
            errors[left] = inner(least, least)
            going = (errors[left] > goals[left]) & (lengths > 0)
            if not going.any():
                break
            if not going.all():
                left, squares = left[going], squares[going]
                residuals, directions = residuals[going], directions[going]
                least, lags = least[going], [lag[going] for lag in lags]
        return moves, images, mu, errors

    def hessian_root(self, problem: int, products: Array, multiply: Multiply | None) -> Array:
        """Return an R whose R'R is about one problem's Hessian in the kernel weights.

        That Hessian is U' (K + W^-1)^-1 U, with the intercept projected out. K is the combined
        kernel, and the diagonal W holds the loss's second derivatives. U' is `products`, which has
        a row K_m a for each kernel K_m and the dual coefficients a. Since

            (K + W^-1)^-1 = W^1/2 (I + W^1/2 K W^1/2)^-1 W^1/2

        and the preconditioner approximates the inverse on the right, it gives a first R. If
        `multiply` (the product with K) is given, up to three steps of conjugate gradients refine R.
        """
        n_kernels, n_rows = products.shape
        # With more kernels than rows, it is cheaper to take U = I, and multiply by U afterwards.
        if n_kernels > n_rows:
            return self.hessian_root(problem, np.eye(n_rows), multiply) @ products.T
        roots = self.roots[self.system_of[problem]]
        system_of = np.full(n_kernels, self.system_of[problem])
        rhs = products * roots
        batches = chunks(n_kernels, _VALUES_AT_ONCE / n_rows)
        for k in batches:
            self._remove_intercept(rhs[k], system_of[k])
        squares = [self._precondition(rhs[k], system_of[k]) @ rhs.T for k in batches]
        values, vectors = np.linalg.eigh(np.vstack(squares))
        kept = values > 1e-13 * max(values[-1], 0)
        root = (vectors[:, kept] * np.sqrt(values[kept])).T
        if multiply is None or not kept.any():
            return root
        # These right-hand sides are orthonormal in the preconditioner's inner product. So
        # `correction`, their inner products under the true inverse, would be I if the
        # preconditioner were exact.
        rhs = (root / values[kept, None]) @ rhs
        moves = self.solve(multiply, rhs, system_of[kept], np.full(len(rhs), 0.05), 3)[0]
        correction = (moves / roots) @ rhs.T
        values, vectors = np.linalg.eigh((correction + correction.T) / 2)
        return (vectors * np.sqrt(np.maximum(values, 1e-3))).T @ root


def _nearest_shares(starts: Array, ends: Array) -> Array:
    """Return a column of the t in [0, 1] for which each row of start + t (end - start) is least."""
    steps = ends - starts
    return np.clip(-inner(starts, steps) / (inner(steps, steps) + 1e-300), 0, 1)[:, None]


def _by_cholesky(matrix: Array, rates: Array) -> Preconditioner:
    """Return a function that solves (I + W^1/2 K W^1/2) z = rhs exactly, where K is `matrix`.

    Each row of `rates` is the diagonal W of one system: the loss's second derivative on each row.
    The function solves row i of `rhs` in the system `system_of[i]`.
    """
    lowers = [jittered_cholesky(matrix * root * root[:, None], 1.0) for root in np.sqrt(rates)]

    def solve(rhs: Array, system_of: Array) -> Array:
        solved = np.empty_like(rhs)
        for k in np.unique(system_of):
            rows = system_of == k
            solved[rows] = cho_solve((lowers[k], True), rhs[rows].T, check_finite=False).T
        return solved

    return solve


def _by_woodbury(sketch: Sketch, rates: Array) -> Preconditioner:
    """Return a function that roughly solves (I + W^1/2 K W^1/2) z = rhs, as a preconditioner.

    Each row of `rates` is the diagonal W of one system: the loss's second derivative on each row.
    The function solves row i of `rhs` in the system `system_of[i]`.

    The kernel K is replaced by its sketch, F F' + diag(residual), where F has few columns. With S
    the diagonal matrix `shrinkage` = 1 / (1 + W residual), Woodbury's identity gives the inverse

        S - S W^1/2 F (I + F' W S F)^-1 F' W^1/2 S

    in which only a matrix of F's rank is inverted. The sketch's `rmatvec` is F', and its `matvec`
    F.
    """
    shrinkage = 1 / (1 + rates * sketch.residual)
    scales = np.sqrt(rates) * shrinkage

    def invert(row_weights: Array) -> Array:
        """Return (I + F' diag(row_weights) F)^-1, for the sketch's features F."""
        root = inverse_cholesky(sketch.second_moments(row_weights), 1.0)
        return root.T @ root

    work = rates.size * sketch.shape[0] ** 2 / 100
    inverses = in_threads(invert, list(rates * shrinkage), work)
    dtype = sketch.precision_for(rates * shrinkage)

    def solve(rhs: Array, system_of: Array) -> Array:
        """Apply the approximate inverse of system `system_of[i]` to each row i of `rhs`."""
        factors = scales[system_of]
        reduced = in_precision(dtype, sketch.rmatvec, factors * rhs)
        for k in np.unique(system_of):
            reduced[system_of == k] = reduced[system_of == k] @ inverses[k]
        return shrinkage[system_of] * rhs - factors * in_precision(dtype, sketch.matvec, reduced)

    return solve


def _by_points(sketch: Sketch, points: Array, rates: Array) -> Preconditioner:
    """Return a preconditioner like `_by_woodbury`'s, for a kernel K that has repeated rows.

    The systems are I + W^1/2 K W^1/2, with a diagonal W in each row of `rates`. The `sketch` is a
    low-rank approximation of K on the distinct points, and `points` gives each training row's
    point. Within each point's rows, a right-hand side is split in two. Its component along W^1/2 1
    is solved in the smaller system of the points, where a point's W is the sum of its rows'.
    K W^1/2 maps the remainder to 0, so the remainder is its own solution.
    """
    point_rates = point_totals(points, rates, sketch.shape[1])
    # Within each point, this is the unit vector along W^1/2.
    shares = np.sqrt(rates / np.maximum(point_rates.take(points, axis=1), 1e-300))
    on_points = _by_woodbury(sketch, point_rates)

    def solve(rhs: Array, system_of: Array) -> Array:
        """Solve for each point's component of `rhs`, and add back the remainder unchanged."""
        totals = point_totals(points, shares[system_of] * rhs, sketch.shape[1])
        differences = rhs - shares[system_of] * totals.take(points, axis=1)
        return differences + shares[system_of] * on_points(totals, system_of).take(points, axis=1)

    return solve
