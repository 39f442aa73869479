"""The kernel machines of smooth losses at fixed weights: Newton's method on the exact kernels.

With the logistic loss or the squared error every row is a support vector, and SMO crawls. Here
each Newton step is solved by conjugate gradients, for all the problems on these rows at once.
The steps see a model of the kernel: in single precision, and perhaps at slightly older weights.
The products K_m a are then computed exactly. They give the certificate, and correct the model's
scores for the next steps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._gram import Gram
from .._gram.gram import CombinedKernel
from .._utils.arrays import Array, distinct_rows, evenly_spaced, inner
from .._utils.limits import LIMITS
from .dual import iterate_at
from .problem import Accuracy, Iterate, Problem, stacked
from .span import Cholesky, Nystrom, Preconditioner, SharedNystrom, Systems, smooth_spans

_MAX_ROUNDS, _MAX_NEWTON_STEPS, _MAX_CG_STEPS, _MAX_HALVINGS = 12, 60, 100, 30
_FORCING = 0.01  # what a Newton step's system may leave of its residual's square
_ALWAYS_FACTORED = 160  # rows
_MAX_RANK = 256  # of the preconditioner of an approximated Gram
_MAX_DRIFT = 0.2  # of a weight from the model's, as a share
_CURVATURE_PROBLEMS = 24  # the weights' Hessian is estimated from so many problems


class SmoothMachine:
    """Solves problems that have one loss and the same rows, at any weights."""

    def __init__(self, gram: Gram, problems: list[Problem], capacity: float) -> None:
        self.gram, self.problems, self.capacity = gram.take(problems[0].rows), problems, capacity
        self.batch = stacked(problems)
        size = self.gram.n_rows
        n_systems = len(problems)
        if self.batch.constant_curvature:
            n_systems = len(distinct_rows(self.batch.cost)[0])
        self.n_systems = n_systems
        self.can_factor = (
            not gram.only_multiplies
            and size <= LIMITS.max_factored_rows
            and (n_systems + 3) * size**2 <= capacity
        )
        # A factorisation costs as much as size / 6 products, of which a solve takes about ten.
        cheap = n_systems * size <= 60 * len(problems) or size <= _ALWAYS_FACTORED
        self.careful = cheap and self.can_factor  # double precision, and factors if they fit
        self._weights: Array | None = None  # the model's
        self._systems: Systems | None = None
        self._rough = True  # whether the weights' Hessian may be

    def start(self, weights: Array, warm: Sequence[Iterate | None], growths: Any) -> list[Iterate]:
        """Only the coefficients are kept. They need not be feasible."""
        zeros = np.zeros(self.gram.n_rows)
        return [Iterate(zeros if x is None else x.coef, zeros, 0.0, weights) for x in warm]

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        return [0.0] * len(iterates)

    def _model(self, weights: Array, max_drift: float) -> None:
        """Hold the combined kernel and its preconditioner, unless those at hand will do."""
        known, gram = self._weights, self.gram
        if gram.only_multiplies:
            return self._model_of_products(weights)
        if known is not None and (np.abs(weights - known) <= max_drift * known + 1e-12).all():
            return
        self._weights, self._systems = weights, None
        self._multiply: Any = None  # frees the old model's memory first
        self._preconditioner: Preconditioner
        self.careful = self.careful or not single_precision_will_do(gram, weights, self.batch)
        if self.careful and self.can_factor:
            self._preconditioner = factors = Cholesky(gram, weights)
            self._multiply = lambda vectors: vectors @ factors.matrix
            return
        rank = min(3 * np.sqrt(gram.n_rows), max(self.capacity / (8 * gram.n_rows), 32))
        self._preconditioner = Nystrom(gram, weights, int(rank))
        dtype = np.float64 if self.careful else np.float32
        room = self.capacity - 2 * rank * gram.n_rows
        self._multiply = CombinedKernel(gram, weights, dtype, room).multiply

    def _model_of_products(self, weights: Array) -> None:
        """The Gram is its own model. One preconditioner serves for all the weights."""
        gram = self.gram
        if self._weights is None:
            # Each system has its own factor, whose cost is the square of the rank.
            rank = int(_MAX_RANK / self.n_systems**0.5)
            self._preconditioner = SharedNystrom(gram, weights, rank)
        self._weights, self._multiply = weights, lambda vectors: weights @ gram.products(vectors)
        if self._systems is not None:
            self._systems.multiply = self._multiply

    def _systems_at(self, rates: Array) -> Systems:
        if self._systems is None or not self.batch.constant_curvature:
            fit_intercept = self.batch.fit_intercept
            self._systems = Systems(self._multiply, self._preconditioner, rates, fit_intercept)
        return self._systems

    def _intercepts(self, scores: Array) -> Array:
        return self.batch.best_intercepts(scores)[:, None]

    def _primal(self, coef: Array, scores: Array, intercepts: Array) -> Array:
        return inner(coef, scores) / 2 + self.batch.row_losses(scores + intercepts).sum(axis=1)

    def _newton(self, coef: Array, scores: Array, intercepts: Array, share: float) -> Array:
        """Coefficients whose gap on the model is about `share` of the primal value."""
        batch, values = self.batch, self._primal(coef, scores, intercepts)
        for _ in range(_MAX_NEWTON_STEPS):
            response, rates = batch.prox(scores + intercepts, 0.0, 0.0)
            if not batch.constant_curvature:  # far from the optimum, a flat loss is no guide
                rates = np.maximum(rates, np.abs(response - coef) / 4 + 1e-30 * batch.cost)
            sides = (response - coef) / np.sqrt(rates)
            squares, goals = inner(sides, sides), 2 * share * values  # twice the gaps
            if (coupling := batch.coupling(response)) is not None:
                coupled = coupling(response - coef)
                sides += np.sqrt(rates) * coupled
                squares += inner(response - coef, coupled)
            if (squares <= goals).all():
                break
            if batch.constant_curvature and isinstance(self._preconditioner, Cholesky):
                systems = self._systems_at(rates)
                return coef + np.sqrt(rates) * systems.precondition(sides, systems.which)[0]
            live = np.flatnonzero(squares > goals / 4)
            goals = np.maximum(goals / 2, 0 if batch.constant_curvature else _FORCING * squares)
            systems = self._systems_at(rates)
            steps = np.zeros_like(coef), np.zeros_like(coef), np.zeros(len(coef))
            *solved, left = systems.solve(
                sides[live], systems.which[live], goals[live], _MAX_CG_STEPS, coupling
            )
            for step, part in zip(steps, solved, strict=True):
                step[live] = part
            if batch.constant_curvature:
                return coef + steps[0]
            ceilings, lengths = values * (1 + 1e-7), np.ones((len(coef), 1))
            ceilings[live] += np.minimum(left, goals[live]) / 2
            for _ in range(_MAX_HALVINGS):
                trial = (
                    coef + lengths * steps[0],
                    scores + lengths * steps[1],
                    intercepts + lengths * steps[2][:, None],
                )
                values = self._primal(*trial)
                if (values <= ceilings).all():
                    break
                lengths[~(values <= ceilings)] /= 2
            coef, scores, intercepts = trial
            unsolved = (left > 4 * goals[live]).any()
            if lengths[live].max() < 1e-4 or (unsolved and not self.careful):
                break
        return coef

    def _first_steps(self, weights: Array, coef: Array, share: float) -> Array:
        """From a warm start, unless it is worse than none."""
        self._model(weights, 0.0)
        if self.batch.fit_intercept:
            coef = coef - coef.mean(axis=1, keepdims=True)
        scores = self._multiply(coef) if coef.any() else coef
        intercepts, zeros = self._intercepts(scores), np.zeros_like(coef)
        if coef.any():
            cold = self._intercepts(zeros)
            kept = self._primal(coef, scores, intercepts) < self._primal(zeros, zeros, cold)
            coef, scores = coef * kept[:, None], scores * kept[:, None]
            intercepts = np.where(kept[:, None], intercepts, cold)
        return self._newton(coef, scores, intercepts, share)

    def _exactly(self, coef: Array) -> tuple[Array, Array]:
        """The nearest feasible coefficients, and their products with each kernel."""
        coef = np.array([p.feasible(row) for p, row in zip(self.problems, coef, strict=True)])
        return coef, self.gram.products(coef)

    def solve(
        self, weights: Array, iterates: list[Iterate], centres: Any, ridges: Any, accuracy: Accuracy
    ) -> list[Iterate]:
        needed = max(accuracy.slope**2 if accuracy.strict else accuracy.share, 1e-15)
        # A pass over the exact kernels costs many steps on the model, so those aim further.
        aim = min(needed / 10, 1e-3, (20 * accuracy.slope) ** 2 if accuracy.sparse else 1)
        aim = 1e-20 if self.gram.n_rows <= _ALWAYS_FACTORED and accuracy.strict else max(aim, 1e-16)
        self._rough = not accuracy.sparse
        coef, last = np.array([iterate.coef for iterate in iterates]), np.inf
        if cold := iterates[0].state is None:
            coef, products = self._exactly(self._first_steps(weights, coef, aim))
        else:
            products = np.array([iterate.state for iterate in iterates])
        for count in range(cold, _MAX_ROUNDS + 1):
            scores = weights @ products
            intercepts = self._intercepts(scores)
            primal = self._primal(coef, scores, intercepts)
            values = self.batch.row_duals(coef).sum(axis=1) - inner(coef, scores) / 2
            left = np.maximum(primal - values, 0)
            gap = (left / np.maximum(primal, 1e-300)).max()
            stalled = gap > last / 4
            if count == 0:  # a small move of the weights hardly shows in the gap, but does in a'Ka
                aim = min(aim, max(gap / 100, 1e-16))
            if gap <= (needed if count else aim) or count == _MAX_ROUNDS:
                break
            if stalled and self._weights is weights:
                if self.careful and gap > last / 1.1:
                    break
                self.careful, self._weights = True, self._weights if self.careful else None
            self._model(weights, 0.0 if stalled or self.careful else _MAX_DRIFT)
            coef, products = self._exactly(self._newton(coef, scores, intercepts, aim))
            last = gap
        return [
            iterate_at(products[k], weights, coef[k], values[k], left[k]) for k in range(len(coef))
        ]

    def curvature(
        self, iterates: list[Iterate], weights: Array, ridges: Any, kernels: Array
    ) -> Array:
        """R with R'R near the sum of U' (K + W^-1)^-1 U, projected off the intercept."""
        self._model(weights, _MAX_DRIFT)
        systems = self._systems
        if systems is None:
            curvatures = [p.curvature(x.coef) for p, x in zip(self.problems, iterates, strict=True)]
            systems = self._systems_at(1 / np.array(curvatures))
        sizes = np.array(
            [p.importance * x.penalty for p, x in zip(self.problems, iterates, strict=True)]
        )
        chosen, roots = np.argsort(sizes)[evenly_spaced(len(sizes), _CURVATURE_PROBLEMS)], []
        for k in chosen:
            root = self._root(systems, systems.which[k], iterates[k].state[kernels])
            roots.append(np.sqrt(self.problems[k].importance) * root)
        return np.vstack(roots) * np.sqrt(sizes.sum() / max(sizes[chosen].sum(), 1e-300))

    def _root(self, systems: Systems, system: int, products: Array) -> Array:
        """The preconditioner gives a first root. Sparse weights need it corrected."""
        sides, which = products * systems.roots[system], np.full(len(products), system)
        if len(sides) > sides.shape[1]:  # more kernels than rows: take a root on the smaller side
            return self._root(systems, system, np.eye(sides.shape[1])) @ products.T
        values, vectors = np.linalg.eigh(sides @ systems.precondition(sides, which)[0].T)
        kept = values > 1e-13 * max(values[-1], 0)
        root = (vectors[:, kept] * np.sqrt(values[kept])).T
        if self._rough or isinstance(self._preconditioner, Cholesky) or not kept.any():
            return root
        sides, which = (root / values[kept, None]) @ sides, which[kept]  # now of equal energy
        moves = systems.solve(sides, which, np.full(len(sides), 0.05), 3)[0]
        correction = (moves / systems.roots[system]) @ sides.T
        values, vectors = np.linalg.eigh((correction + correction.T) / 2)
        return (vectors * np.sqrt(np.maximum(values, 1e-3))).T @ root

    def spans(
        self, iterates: list[Iterate], weights: Array, responses: list[Array]
    ) -> tuple[list[Array], bool]:
        # The curvature is that at the scores. A rough solve can leave a coefficient at its limit,
        # where its own curvature is so large that rounding would decide its span.
        scores = np.array([iterate.scores for iterate in iterates])
        slopes = self.batch.prox(scores + self._intercepts(scores), 0.0, 0.0)[0]
        curvatures = [p.curvature(own) for p, own in zip(self.problems, slopes, strict=True)]
        spans, exact = smooth_spans(
            self.gram.unapproximated(),
            weights,
            np.array(curvatures),
            responses,
            self.batch.fit_intercept,
        )
        return list(spans), exact


def single_precision_will_do(gram: Gram, weights: Array, problem: Problem) -> bool:
    """Whether rounding K to float32 moves Newton's systems by much less than their identity."""
    rows = evenly_spaced(gram.n_rows, 16)
    size = np.abs(weights @ gram.diagonals - gram.combine(weights, rows).mean()).max()
    return bool(1e-20 < size < 1e20 and size * problem.cost.max() * np.sqrt(gram.n_rows) < 1e6)
