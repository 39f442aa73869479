"""The kernel machine at fixed weights on features: Newton's method in the primal.

The dual's proximal term is, in the primal, a rounding of the loss's kink over a narrow band, so
every loss is smooth here. Only rows in that band, or a sample of them, enter the Hessian. Each
step reads all the rows once to move the scores, and again where the coefficients changed.
Several problems take their steps together, and share those passes.

The features that primal machines read: held in memory if they are few.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from .._gram import FeatureSource, Gram
from .._gram.functions import FeatureExpansion
from .._gram.landmarks import FeatureMap, LocalBlocks
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.resources import require_memory
from .block import factor
from .problem import Accuracy, Iterate, Problem


class HeldFeatures:
    """The passes of a `FeatureSource`, over a stored Phi. Kernels come in the Gram's order."""

    def __init__(self, source: FeatureSource, kernels: Array, rows: Array) -> None:
        self.rows, self.sizes = np.unique(rows), source.map.sizes
        self.owner = np.repeat(kernels, self.sizes[kernels])
        self.values = source.features(kernels, self.rows)

    def features(self, kernels: Array, rows: Array) -> Array:
        values = self.values[self.rows.searchsorted(rows)]
        is_read = np.isin(self.owner, kernels)
        return values if is_read.all() else values[:, is_read]

    def scores(self, kernels: Array, rows: Array, w: Array) -> Array:
        return w @ self.features(kernels, rows).T

    def pulls(self, kernels: Array, rows: Array, coef: Array) -> Array:
        return coef @ self.features(kernels, rows)

    def forward(self, kernels: Array, rows: Array, w: Array) -> Array:
        terms = self.features(kernels, rows) * w
        parts = np.split(terms, np.cumsum(self.sizes[kernels])[:-1], axis=1)
        return np.array([part.sum(axis=1) for part in parts])


Passes = FeatureSource | HeldFeatures


def passes_over(gram: Gram) -> Passes:
    source = gram.source
    assert isinstance(source, FeatureSource)
    size = gram.n_rows * source.map.sizes[gram.kernels].sum()
    if isinstance(source.blocks, LocalBlocks) and 0 < size <= min(
        LIMITS.max_held_features, gram.room / 4
    ):
        return HeldFeatures(source, gram.kernels, gram.rows)
    return source


_MAX_STEPS = 100
_SPAN_ROWS = 2048
# Rows in the Hessian for each feature. Its eigenvalues are then right to about a half.
_SAMPLE_RATIO = 12

_SCORES, _PULL = "scores", "pull"
Steps = Generator[tuple[str, Array], Array, Iterate]
"""A computation that stops for each pass over the rows. It asks for Phi w, or for Phi' a."""


@dataclass(frozen=True, eq=False)
class Curvature:
    """Some of a source's rows with their rates, and the second moments of some kernels' features.

    The moments cost as much as ten passes over these rows, and do not depend on the weights.
    """

    features: FeatureMap
    kernels: Array
    rows: Array
    rates: Array
    moments: Array | None  # None if the rows are fewer than the features

    def times(self, factor: float) -> "Curvature":
        assert self.moments is not None
        return replace(self, rates=factor * self.rates, moments=factor * self.moments)


@dataclass(frozen=True, eq=False)
class Primal:
    """Vectors over the features of every kernel, before the Gram's factors are applied."""

    w: Array  # f = Phi w
    pull: Array  # Phi' a
    rates: Array  # -da/df on each row
    intercept: float = 0.0
    curvature: Curvature | None = None  # the last, if it may serve again

    def __rmul__(self, factor: float) -> "Primal":
        """The state of a multiple of the function."""
        return replace(self, w=factor * self.w)


class Hessian:
    """I + Z'Z, factored on its smaller side. Z holds weighted, centred features of some rows."""

    def __init__(self, passes: Passes, curvature: Curvature, scales: Array, centred: bool) -> None:
        rows, rates, moments = curvature.rows, curvature.rates, curvature.moments
        self.scales, self.curvature, size = scales, curvature, len(scales)
        self.Z: Array | None = None
        self.mean = np.zeros(size)
        if moments is None:
            Z = np.zeros((0, size))
            if len(rows):
                Z = passes.features(curvature.kernels, rows) * scales
            if centred and len(rows):
                self.mean = rates @ Z / rates.sum()
            self.Z = (Z - self.mean) * np.sqrt(rates)[:, None]
            self.lower = factor(self.Z @ self.Z.T, 1.0) if len(rows) else np.zeros((0, 0))
            return
        inner = moments[:-1, :-1] * scales * scales[:, None]
        if centred:
            self.mean = moments[-1, :-1] * scales / moments[-1, -1]
            inner -= np.outer(self.mean, self.mean * moments[-1, -1])
        self.lower = factor(inner, 1.0)

    def solve(self, sides: Array) -> Array:
        if self.Z is None:
            return cho_solve((self.lower, True), sides, check_finite=False)
        if not len(self.Z):
            return sides
        return sides - self.Z.T @ cho_solve((self.lower, True), self.Z @ sides, check_finite=False)


def _sample_size(n_features: int) -> int:
    """The most rows that a Hessian is computed from."""
    return max(_SAMPLE_RATIO * n_features, LIMITS.min_hessian_rows)


class PrimalMachine:
    """Solves one problem, held near a centre by a proximal term, at any weights."""

    needs_smoothing = True
    screens_kernels = False
    takes_indefinite = False

    def __init__(self, gram: Gram, problem: Problem, passes: Passes | None = None) -> None:
        assert isinstance(gram.source, FeatureSource)
        self.gram, self.source, self.problem = gram, gram.source, problem
        self.passes = passes or gram.source
        self.kernels, self.factors, self.rows = gram.kernels, gram.factors, gram.rows[problem.rows]
        self.owner = np.repeat(np.arange(gram.n_kernels), self.source.map.sizes[gram.kernels])
        self._hessian: tuple[Array, Hessian] | None = None

    def start(self, weights: Array, warm: Iterate | None) -> Steps:
        """A warm start may come from other rows: only its function is used."""
        zeros, w = np.zeros(len(self.rows)), np.zeros(len(self.owner))
        state = Primal(w, np.zeros(len(w)), zeros)
        if warm is not None:
            state = replace(state, w=warm.state.w, curvature=warm.state.curvature)
        scores = yield _SCORES, state.w
        return Iterate(zeros, scores, 0.0, np.zeros(len(weights)), state=state)

    def ridge(self, iterate: Iterate, weights: Array, gap: float) -> Any:
        """Rounding the kink over a band of width h costs a relative gap of about h^2."""
        if not self.problem.kinked:
            return 0.0
        used = (np.abs(iterate.coef) / self.problem.cost).max() or 1.0  # below 1 at a hard margin
        return self.problem.unit * np.clip(np.sqrt(gap), 1e-4, 0.5) / (used * self.problem.cost)

    def _sample(self, rates: Array, n_features: int) -> tuple[Array, Array]:
        """Rows in proportion to their curvature, and weights that keep the sum unbiased."""
        rows, count = np.flatnonzero(rates), _sample_size(n_features)
        if len(rows) <= count:
            return rows, rates[rows]
        mass = np.cumsum(rates[rows])
        picks = mass.searchsorted(evenly_spaced(2 * count, count) * (mass[-1] / (2 * count)))
        picks, times = np.unique(picks, return_counts=True)
        return rows[picks], times * (mass[-1] / count)

    def hessian(self, weights: Array, rates: Array, earlier: Curvature | None) -> Hessian:
        """From the `earlier` curvature, if that is of these features and of enough rows."""
        source, active = self.source, weights > 0
        scales = np.sqrt(weights * self.factors)[self.owner][active[self.owner]]
        positions, shares = self._sample(rates, size := len(scales))
        kernels, rows, self._hessian = self.kernels[active], self.rows[positions], None
        require_memory(
            48 * size * min(size, len(rows)),
            f"Newton's method on {size:,} features",
            "Lower approximation_rank, or use fewer kernels.",
        )
        if len(rows) < size or not len(rows):
            curvature = Curvature(source.map, kernels, rows, shares, None)
        elif (
            earlier is not None
            and earlier.features is source.map
            and np.array_equal(earlier.kernels, kernels)
            and len(earlier.rows) >= len(rows) / 2
        ):
            curvature = earlier.times(shares.sum() / earlier.rates.sum())
        else:
            moments = source.second_moments(kernels, rows, shares)
            curvature = Curvature(source.map, kernels, rows, shares, moments)
        self._hessian = weights, Hessian(self.passes, curvature, scales, self.problem.fit_intercept)
        return self._hessian[1]

    def _spans_of(self, weights: Array, state: Primal, rows: Array) -> Array:
        """h / (1 - rate h) for some rows, with h = phi' H^-1 phi and H the primal's Hessian.

        Where a row largely sets its own score, that needs the exact Hessian at the solution.
        """
        rates, n_features = state.rates, int(np.count_nonzero(weights[self.owner]))
        is_whole = np.count_nonzero(rates) <= _sample_size(n_features)
        hessian = self.hessian(weights, rates, None if is_whole else state.curvature)
        self._hessian = None
        features = self.passes.features(self.kernels[weights > 0], self.rows[rows])
        features = features * hessian.scales - hessian.mean
        of_intercept = 1 / rates.sum() if self.problem.fit_intercept and rates.any() else 0.0
        leverages = np.einsum("ij,ji->i", features, hessian.solve(features.T)) + of_intercept
        return leverages / np.maximum(1 - rates[rows] * leverages, 1e-9 if is_whole else 1e-3)

    def _line_search(
        self,
        scores: Array,
        shift: Array,
        intercept: float,
        slope: float,
        curve: float,
        proximal: tuple[Array, Any],
    ) -> tuple[float, float]:
        """The best step along a direction, with the best intercept: the root of a rising slope."""
        problem = self.problem
        reach = np.ptp(shift) if problem.fit_intercept else np.abs(shift).max()
        longest = problem.longest_step / reach if reach > 0 else np.inf
        low, high, length = 0.0, np.inf, min(1.0, longest)
        first = abs(slope - problem.prox(scores + intercept, *proximal)[0] @ shift)
        for _ in range(40):
            intercept = problem.balance(scores + length * shift, *proximal, intercept)
            coef, rates = problem.prox(scores + length * shift + intercept, *proximal)
            rise = slope + length * curve - coef @ shift
            if abs(rise) <= 0.02 * first or (rise < 0 and length == longest):
                break
            low, high = (length, high) if rise < 0 else (low, length)
            of_loss = problem.curvature_along(shift, scores + length * shift, rates)
            length -= rise / (curve + of_loss)
            if not low < length < high:
                length = (low + high) / 2 if high < np.inf else 2 * low
            length = min(length, longest)
        return length, intercept

    def solve(
        self, weights: Array, iterate: Iterate, centre: Array, ridge: Any, accuracy: Accuracy
    ) -> Steps:
        problem, proximal, self._hessian = self.problem, (centre, ridge), None
        scales = np.sqrt(weights * self.factors)[self.owner]
        active = scales > 0
        scales, w, scores = scales[active], iterate.state.w, iterate.scores
        if w[~active].any():
            scores, w = scores - (yield _SCORES, w * ~active), w * active
        u, coef, pull = w[active] / scales, iterate.coef, iterate.state.pull  # |f| = |u|
        intercept = problem.balance(scores, *proximal, iterate.state.intercept)
        hessian, direction, previous, progress = None, np.zeros(len(u)), None, np.inf
        kept = iterate.state.curvature
        for count in range(_MAX_STEPS):
            response, rates = problem.prox(scores + intercept, *proximal)
            response = problem.feasible(response)
            pull = pull + (yield _PULL, response - coef)
            coef = response
            gradient = u - scales * pull[active]
            left = gradient @ gradient / 2  # the duality gap of the proximal problem
            dual = problem.dual_value(coef) - np.sum(ridge * (coef - centre) ** 2) / 2
            dual -= np.sum((scales * pull[active]) ** 2) / 2
            # The gradient in the weights is only as good as the root of this gap.
            share = accuracy.share if count else accuracy.share / 100
            if left <= max(share, 1e-17) * abs(dual) + 1e-25 or count == _MAX_STEPS - 1:
                break
            if abs(left - progress) <= 1e-9 * left:  # rounding swallowed the last step
                break
            if hessian is None or left > 0.2 * progress:
                hessian = self.hessian(weights, rates, kept if hessian is None else None)
                kept = hessian.curvature
                # Even a fresh Hessian leaves out a loss's coupling, which the momentum has learned.
                previous = None if problem.coupling(coef) is None else previous
            progress, step = left, -hessian.solve(gradient)
            # Polak and Ribiere's term makes up for a sampled or stale Hessian.
            momentum = 0.0 if previous is None else step @ (gradient - previous[0]) / previous[1]
            direction, previous = step + max(momentum, 0) * direction, (gradient, step @ gradient)
            if direction @ gradient >= 0:
                direction = step
            move = np.zeros(len(w))
            move[active] = scales * direction
            shift = yield _SCORES, move
            length, intercept = self._line_search(
                scores,
                shift,
                intercept,
                float(u @ direction),
                float(direction @ direction),
                proximal,
            )
            u, w, scores = u + length * direction, w + length * move, scores + length * shift
        norms = np.bincount(self.owner, pull**2, len(weights)) * self.factors
        lasts = problem.dense and kept is not None and kept.moments is not None
        state = Primal(w, pull, rates, intercept, kept if lasts else None)
        return Iterate(coef, scores, u @ u / 2, norms, value=dual + left, slack=left, state=state)

    def curvature(self, iterate: Iterate, weights: Array, ridge: Any, kernels: Array) -> Array:
        """R with R'R = U' (D^-1 + Phi Theta Phi')^-1 U, by Woodbury's identity."""
        if self._hessian is not None and self._hessian[0] is weights:  # the last solve's will do
            hessian = self._hessian[1]
        else:
            hessian = self.hessian(weights, iterate.state.rates, iterate.state.curvature)
        active, scales = weights > 0, hessian.scales
        rows, rates = hessian.curvature.rows, hessian.curvature.rates
        if len(rows) < 2:
            return np.zeros((0, len(kernels)))
        pulls = (iterate.state.pull * self.factors[self.owner])[np.isin(self.owner, kernels)]
        U = self.passes.forward(self.kernels[kernels], rows, pulls).T
        if self.problem.fit_intercept:
            U -= rates @ U / rates.sum()
        if hessian.Z is not None:
            return solve_triangular(hessian.lower, U * np.sqrt(rates)[:, None], lower=True)
        seen = self.passes.pulls(self.kernels[active], rows, rates * U.T) * scales
        explained = solve_triangular(hessian.lower, seen.T, lower=True)
        values, vectors = np.linalg.eigh((U.T * rates) @ U - explained.T @ explained)
        return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T

    def function(self, iterate: Iterate, weights: Array) -> FeatureExpansion:
        w = iterate.state.w if len(weights) else np.zeros(0)
        return FeatureExpansion(self.gram, weights, self.problem.rows, iterate.coef, self.source, w)

    def spans(self, iterate: Iterate, weights: Array, response: Array) -> tuple[Array, bool]:
        """From the leverage of a sample of support vectors; the others get the sample's median."""
        support, spans = np.flatnonzero(iterate.coef), np.zeros(len(iterate.coef))
        if len(support):
            rows = support[evenly_spaced(len(support), _SPAN_ROWS)]
            sampled = self._spans_of(weights, iterate.state, rows)
            spans[:], spans[rows] = np.median(sampled), sampled
        return spans, False


class PrimalTeam:
    """Several problems, whose passes over the rows are made together."""

    def __init__(self, gram: Gram, problems: list[Problem], passes: Passes) -> None:
        self.problems, self.members = problems, [PrimalMachine(gram, p, passes) for p in problems]
        self.passes, self.kernels = passes, gram.kernels
        rows = np.unique(np.concatenate([problem.rows for problem in problems]))
        self.rows = gram.rows[rows]
        self.places = [rows.searchsorted(problem.rows) for problem in problems]

    def _answers(self, kind: str, vectors: dict[int, Array]) -> dict[int, Array]:
        if len(vectors) == 1:  # its own rows will do
            ((k, vector),) = vectors.items()
            method = self.passes.scores if kind == _SCORES else self.passes.pulls
            return {k: method(self.kernels, self.members[k].rows, vector[None])[0]}
        if kind == _SCORES:
            scores = self.passes.scores(self.kernels, self.rows, np.array([*vectors.values()]))
            return {k: line[self.places[k]] for k, line in zip(vectors, scores, strict=True)}
        coef = np.zeros((len(vectors), len(self.rows)))
        for line, (k, vector) in zip(coef, vectors.items(), strict=True):
            line[self.places[k]] = vector
        return dict(zip(vectors, self.passes.pulls(self.kernels, self.rows, coef), strict=True))

    def _run(self, tasks: list[Steps]) -> list[Iterate]:
        results: dict[int, Iterate] = {}
        requests: dict[int, tuple[str, Array]] = {}
        answers: dict[int, Any] = dict.fromkeys(range(len(tasks)))
        while True:
            for k, answer in answers.items():
                try:
                    requests[k] = tasks[k].send(answer)
                except StopIteration as end:
                    results[k] = end.value
            if not requests:
                return [results[k] for k in range(len(tasks))]
            kind = requests[min(requests)][0]
            asking = sorted(k for k, (wanted, _) in requests.items() if wanted == kind)
            answers = self._answers(kind, {k: requests.pop(k)[1] for k in asking})

    def start(self, weights: Array, warm: list, growths: list) -> list[Iterate]:
        return self._run([m.start(weights, x) for m, x in zip(self.members, warm, strict=True)])

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        return [m.ridge(x, weights, gap) for m, x in zip(self.members, iterates, strict=True)]

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        cases = zip(self.members, iterates, centres, ridges, strict=True)
        return self._run([m.solve(weights, x, a, ridge, accuracy) for m, x, a, ridge in cases])

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        cases = zip(self.members, iterates, ridges, strict=True)
        return np.vstack(
            [m.problem.importance**0.5 * m.curvature(x, weights, r, kernels) for m, x, r in cases]
        )

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        cases = zip(self.members, iterates, responses, strict=True)
        return [m.spans(x, weights, response)[0] for m, x, response in cases], False
