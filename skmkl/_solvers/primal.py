"""The inner solver on explicit features: Newton's method in the primal.

The function is f = Phi w, where Phi holds the Gram's features. The solver works with u, which is w
in units where |f| = |u|. The dual's proximal term is, in the primal, a rounding of the loss's kink
over a narrow band, so every loss is smooth here. Only the rows in that band, or a sample of them,
enter the Hessian. Throughout, a are the dual coefficients, and `rates` are the rounded loss's
second derivatives on each row.
Features are seldom stored, so a pass over the rows is the main cost. Each step makes two: Phi' a
where the coefficients changed, and Phi w to move the scores. The problems take their steps
together, and share those passes.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from .._gram import FeatureGram, Gram
from .._utils.arrays import Array, evenly_spaced, inner
from .._utils.limits import LIMITS
from .._utils.resources import require_memory
from .problem import Accuracy, Iterate, Problem, Spans, Values, sampled_curvature
from .smo import jittered_cholesky

# A solve takes at most this many Newton steps.
_MAX_STEPS = 100
# The spans are computed for this many support vectors.
_SPAN_ROWS = 2048
# The Hessian has this many rows for each feature. Its eigenvalues are then right to about a half.
_ROWS_PER_FEATURE = 12

_Proximal = tuple[Values, Values]
"""The centre and the ridge of a problem's proximal term."""


@dataclass(frozen=True, eq=False)
class _HessianRows:
    """The rows that a Hessian is computed from, and the sums over them that need no kernel weights.

    Phi is the matrix of their features, for the `kernels` that had weight.
    """

    gram: FeatureGram  # the view of these rows
    kernels: Array  # positions in the Gram
    rates: Array  # the loss's second derivative on each row, times the rows that it stands for
    moments: Array | None  # [Phi, 1]' diag(rates) [Phi, 1]; None with fewer rows than features


class _State(NamedTuple):
    """What the solver needs of an iterate, beside its `feature_coef`.

    Phi is the matrix of the rows' features, and a are the dual coefficients.
    """

    projection: Array  # Phi' a, over the features of every kernel
    rates: Array  # the loss's second derivative on each row
    intercept: float
    hessian_rows: _HessianRows | None  # the last Hessian's, if they may serve again


class _Hessian:
    """The primal objective's Hessian I + Z'Z, factored so that Newton's steps can be solved.

    Z has a row for each of the `rows`: its features times `scales`, times the root of the loss's
    second derivative there. The scales turn the solver's variables into the features' coefficients.
    Subtracting the features' weighted `mean` eliminates the intercept. With fewer rows than
    features, Z is kept and I + ZZ' is factored instead.
    """

    def __init__(self, rows: _HessianRows, scales: Array, fit_intercept: bool) -> None:
        """Factor I + Z'Z, or I + ZZ' if Z has fewer rows than columns (`rows.moments` is None).

        Row i of Z is sqrt(rate_i) * (scales * features_i - mean), where rate_i is the loss's second
        derivative. `mean` is the rate-weighted mean of the scaled features, or 0 with no intercept.
        """
        self.rows = rows
        self.scales = scales
        self.Z: Array | None = None
        total = max(rows.rates.sum(), 1e-300)
        if rows.moments is None:
            features = rows.gram.select(rows.kernels).features() * scales
            self.mean = fit_intercept * (rows.rates @ features) / total
            self.Z = (features - self.mean) * np.sqrt(rows.rates)[:, None]
            products = self.Z @ self.Z.T
        else:
            # The moments' last row is that of a constant feature, and so holds the features' sums.
            self.mean = fit_intercept * rows.moments[-1, :-1] * scales / total
            products = rows.moments[:-1, :-1] * scales * scales[:, None]
            products -= np.outer(self.mean, self.mean * total)
        self.lower = jittered_cholesky(products, 1.0)

    def solve(self, rhs: Array) -> Array:
        """Multiply a vector, or a matrix's columns, by the inverse of the Hessian I + Z'Z."""
        if self.Z is None:
            return cho_solve((self.lower, True), rhs, check_finite=False)
        # The factor is that of I + ZZ', so this is Woodbury's identity.
        return rhs - self.Z.T @ cho_solve((self.lower, True), self.Z @ rhs, check_finite=False)


class PrimalSolver:
    """The `InnerSolver` for a Gram of explicit features Phi, whose functions are f = Phi w.

    Methods that take `k` work on the problem at that position.
    """

    def __init__(self, gram: Gram, problems: list[Problem]) -> None:
        self.gram = cast(FeatureGram, gram)
        self.problems = problems
        self.owners = self.gram.owners  # each feature's kernel
        self.proximal: list[_Proximal] = [(0.0, 0.0)] * len(problems)
        self._hessians: dict[int, _Hessian] = {}  # each problem's last, from the last solve
        self._last_weights: Array | None = None

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        """Return iterates that have the warm functions' feature coefficients w, or else w = 0.

        The warm functions may have been fitted on other rows. So their scores are computed again,
        and the dual coefficients start at 0. The penalty and norms are placeholders until the first
        solve.
        """
        no_function = np.zeros(len(self.owners))
        w: list[Any] = [no_function if x is None else x.feature_coef for x in warm]
        iterates = []
        for x, (k, scores) in zip(warm, self._matvec(dict(enumerate(w))).items(), strict=True):
            zeros = np.zeros(len(scores))
            state = _State(no_function, zeros, 0.0, None if x is None else x.state.hessian_rows)
            iterates.append(Iterate(zeros, scores, 0.0, weights, state=state, feature_coef=w[k]))
        return iterates

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        """Smooth each loss's kink, by a proximal term centred on these dual coefficients.

        Without the term, a coefficient a jumps from one bound to the other as its row's score
        passes the kink. With -ridge (a - centre)^2 / 2 in the dual, it moves linearly over a band
        of scores, of width ridge * (the range of a). A width of h costs a relative duality gap of
        about h^2, so the ridge is set for h = scale * sqrt(gap), in units of a typical score. The
        root is clipped to [1e-4, 0.5]. A loss with no kink gets no ridge.
        """
        for k, (problem, iterate) in enumerate(zip(self.problems, iterates, strict=True)):
            band = problem.unit * np.clip(np.sqrt(gap), 1e-4, 0.5) * problem.kinked
            # A coefficient's range is taken as used * cost. At a large C the coefficients stay far
            # below their bound, the cost, so `used` is small.
            used = (np.abs(iterate.coef) / problem.cost).max() or 1.0
            self.proximal[k] = iterate.coef, scale * band / (used * problem.cost) if band else 0.0

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        """Solve the problems in lockstep, so that they share each pass over the features Phi.

        Each problem's `_newton` is a generator, which yields a vector and is sent its product with
        Phi or Phi'. Every generator alternates between the two, so one call of `_matvec` or
        `_rmatvec` answers them all. A generator that ends returns its problem's iterate.
        """
        self._hessians, self._last_weights = {}, weights
        runs = [self._newton(k, weights, iterate, accuracy) for k, iterate in enumerate(iterates)]
        solved = list(iterates)
        answers: dict[int, Any] = dict.fromkeys(range(len(runs)))
        passes = cycle([self._matvec, self._rmatvec])
        while answers:
            requests = {}
            for k, answer in answers.items():
                try:
                    requests[k] = runs[k].send(answer)
                except StopIteration as end:
                    solved[k] = end.value
            answers = next(passes)(requests) if requests else {}
        return solved

    def _matvec(self, vectors: dict[int, Array]) -> dict[int, Array]:
        """Return the scores Phi w on each problem's rows, from one pass over the features Phi.

        `vectors` maps the positions of some problems to their w, and the result has the same keys.
        """
        is_needed = np.zeros(self.gram.n_rows, dtype=bool)
        for k in vectors:
            is_needed[self.problems[k].rows] = True
        # A Gram caches the features that it has gathered, so a new one is taken only to skip rows.
        gram = self.gram if is_needed.all() else self.gram.take(np.flatnonzero(is_needed))
        scores = gram.matvec(np.array([*vectors.values()]))
        places = np.cumsum(is_needed) - 1
        return {k: scores[i, places[self.problems[k].rows]] for i, k in enumerate(vectors)}

    def _rmatvec(self, vectors: dict[int, Array]) -> dict[int, Array]:
        """Return Phi' a for some problems' row coefficients a, from one pass over the features Phi.

        `vectors` maps the positions of those problems to their a, and the result has the same keys.
        """
        coef = [np.bincount(self.problems[k].rows, vectors[k], self.gram.n_rows) for k in vectors]
        return dict(zip(vectors, self.gram.rmatvec(np.array(coef)), strict=True))

    def _newton(
        self, k: int, weights: Array, iterate: Iterate, accuracy: Accuracy
    ) -> Generator[Array, Array, Iterate]:
        """Minimise |u|^2 / 2 + loss(Phi w + intercept) for problem k, by Newton's method.

        Phi holds the features, and w = scales * u are their coefficients, where `scales` are the
        square roots of the kernels' weights (see `_scales`). The dual coefficients a are minus the
        loss's slopes at the scores, and `rates` are its second derivatives. With
        `projection` = Phi' a, the gradient is u - scales * projection.

        This is a generator, so that `solve` can share the passes over Phi among the problems. It
        alternately yields a vector w, to be sent Phi w, and a change da of a, to be sent Phi' da.
        It returns the solved iterate.
        """
        problem, (centre, ridge) = self.problems[k], self.proximal[k]
        active, scales = weights[self.owners] > 0, self._scales(weights)
        coef, w = iterate.coef, np.asarray(iterate.feature_coef)
        projection, _, intercept, earlier = iterate.state
        scores = iterate.scores - (yield w * ~active)  # Kernels may have lost their weight.
        w, u = w * active, w[active] / scales
        intercept = problem.balance(scores, centre, ridge, intercept)
        # For the momentum, `previous` holds the last gradient and its product with the last step.
        direction, previous = np.zeros(len(u)), None
        last_gap = np.inf
        for n_steps in range(_MAX_STEPS):
            wanted, rates = problem.prox(scores + intercept, centre, ridge)
            wanted = problem.feasible(wanted)
            projection = projection + (yield wanted - coef)
            coef, dual_u = wanted, scales * projection[active]  # a, and the u that it implies
            gradient = u - dual_u
            gap = gradient @ gradient / 2  # This is the duality gap, with the proximal term.
            dual = (problem.row_duals(coef) - ridge * (coef - centre) ** 2 / 2).sum()
            dual -= dual_u @ dual_u / 2
            # The error of the gradient in the kernel weights is about sqrt(gap). So to return
            # without taking a step, the gap must be a hundred times smaller than otherwise.
            share = max(accuracy.share if n_steps else accuracy.share / 100, 1e-17)
            is_stuck = abs(gap - last_gap) <= 1e-9 * gap  # Rounding has swallowed the last step.
            if gap <= share * abs(dual) + 1e-25 or is_stuck or n_steps == _MAX_STEPS - 1:
                break
            # A Hessian serves for as long as each step cuts the gap to a fifth.
            if n_steps == 0 or gap > 0.2 * last_gap:
                self._hessians.pop(k, None)  # This frees its memory first.
                self._hessians[k] = self._hessian(k, weights, rates, None if n_steps else earlier)
                earlier = self._hessians[k].rows
                # A new Hessian resets the momentum, unless the loss couples the rows, as Cox's
                # does. The Hessian omits that coupling, and the momentum makes up for it.
                previous = None if problem.coupling(coef) is None else previous
            last_gap = gap
            step = -self._hessians[k].solve(gradient)
            # Polak and Ribiere's momentum makes up for a sampled or stale Hessian, and saves about
            # 10%.
            momentum = 0.0 if previous is None else step @ (gradient - previous[0]) / previous[1]
            previous = gradient, step @ gradient
            direction = step + max(momentum, 0) * direction
            direction = direction if direction @ gradient < 0 else step
            move = np.bincount(np.flatnonzero(active), scales * direction, len(w))
            shift = yield move
            slope, curve = float(u @ direction), float(direction @ direction)
            length, change = self._line_search(k, scores + intercept, shift, slope, curve)
            u, w = u + length * direction, w + length * move
            scores, intercept = scores + length * shift, intercept + change
        # Each kernel's a' K_m a is the squared length of its features' part of Phi' a.
        norms = np.bincount(self.owners, projection**2, len(weights)) * self.gram.factors
        # Under a `dense` loss every row is a support vector, so the Hessian's rows stay relevant.
        # Keeping their second moments for the next Hessian saves a fifth of the time.
        is_reusable = problem.dense and earlier is not None and earlier.moments is not None
        state = _State(projection, rates, intercept, earlier if is_reusable else None)
        return Iterate(coef, scores, u @ u / 2, norms, None, dual + gap, gap, state, w)

    def _line_search(
        self, k: int, scores: Array, shift: Array, slope: float, curve: float
    ) -> tuple[float, float]:
        """Return the step length that minimises problem k's objective, and the intercept's change.

        At length 1 the step adds `shift` to the `scores`, which include the intercept. `slope` and
        `curve` are the first two derivatives of the regulariser |f|^2 / 2 along the step. `rise` is
        the whole objective's derivative, with the intercept re-optimised at each length. Newton's
        method, safeguarded by bisection, reduces |rise| to 2% of its value at length 0.
        """
        problem, proximal = self.problems[k], self.proximal[k]
        # Some losses limit how far a step may move a score. The intercept absorbs a common move.
        reach = np.ptp(shift) if problem.fit_intercept else np.abs(shift).max()
        longest = problem.longest_step / reach if reach > 0 else np.inf
        low, high = 0.0, np.inf
        length, intercept = min(1.0, longest), 0.0
        first_slope = abs(slope - problem.prox(scores, *proximal)[0] @ shift)
        for _ in range(40):
            moved = scores + length * shift
            intercept = problem.balance(moved, *proximal, intercept)
            coef, rates = problem.prox(moved + intercept, *proximal)
            rise = slope + length * curve - coef @ shift
            if abs(rise) <= 0.02 * first_slope or (rise < 0 and length == longest):
                return length, intercept
            low, high = (length, high) if rise < 0 else (low, length)
            length -= rise / (curve + problem.curvature_along(shift, moved, rates))
            if not low < length < high:
                length = (low + high) / 2 if high < np.inf else 2 * low
            length = min(length, longest)
        # No length met the test. Any beyond `low` might raise the objective, and start a cycle.
        return low, problem.balance(scores + low * shift, *proximal)

    def _scales(self, weights: Array) -> Array:
        """Return sqrt(weight * factor) for each feature of the kernels whose weight is positive.

        `gram.factors` holds each kernel's own scale factor, and `owners` each feature's kernel.
        Multiplying a kernel by a number multiplies its features by the square root. So the solver's
        variables u give the unscaled features the coefficients w = scales * u, and |f| = |u|.
        """
        return np.sqrt(weights * self.gram.factors)[self.owners[weights[self.owners] > 0]]

    def _hessian(
        self, k: int, weights: Array, rates: Array, earlier: _HessianRows | None
    ) -> _Hessian:
        """Factor problem k's primal Hessian, estimated from a sample of the rows with loss'' > 0.

        `rates` holds loss'' for each row. The costly part is the second moments,
        sum_i rate_i phi_i phi_i' over the sample's feature vectors phi_i, which take as long as ten
        passes over those rows. So the `earlier` Hessian's moments are reused, rescaled to the new
        sum of rates, if they are of the same features and of at least half as many rows.
        """
        kernels, scales = np.flatnonzero(weights), self._scales(weights)
        positions, rates = _sample_rows(rates, len(scales))
        n_bytes = 48 * len(scales) * min(len(scales), len(positions))
        purpose = f"Newton's method on {len(scales):,} features"
        require_memory(n_bytes, purpose, "Lower approximation_rank, or use fewer kernels.")
        gram = self.gram.take(self.problems[k].rows[positions])
        if len(positions) < len(scales):  # `_Hessian` then works on the rows, with no moments.
            rows = _HessianRows(gram, kernels, rates, None)
        elif (
            earlier is not None
            and earlier.gram.has_features_of(gram)
            and np.array_equal(earlier.kernels, kernels)
            and earlier.gram.n_rows >= gram.n_rows / 2
        ):
            growth = rates.sum() / earlier.rates.sum()
            rows = replace(earlier, rates=growth * earlier.rates, moments=growth * earlier.moments)
        else:
            rows = _HessianRows(gram, kernels, rates, gram.select(kernels).second_moments(rates))
        return _Hessian(rows, scales, self.problems[k].fit_intercept)

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        """Return an R such that R'R is about the objective's Hessian in these kernels' weights.

        Each problem's last Hessian in the features serves again, if it is at the same weights.
        """

        def root(k: int) -> Array:
            """Return an R whose R'R is problem k's Hessian in the weights, U' (W^-1 + K)^-1 U.

            The diagonal W holds the loss's second derivatives, `rates`, and K is the combined
            kernel. U has a column K_m a for each of the kernels K_m, where a are the dual
            coefficients. All three are restricted to the rows sampled for the primal `hessian`,
            I + Z'Z. Its factorisation can be reused because ZZ' = W^1/2 K W^1/2. With an intercept,
            the columns of U and Z are centred.
            """
            state = iterates[k].state
            hessian = self._hessians.get(k) if weights is self._last_weights else None
            hessian = hessian or self._hessian(k, weights, state.rates, state.hessian_rows)
            gram, rates = hessian.rows.gram, hessian.rows.rates
            if gram.n_rows < 2:
                return np.zeros((0, len(kernels)))
            w = (state.projection * self.gram.factors[self.owners])[np.isin(self.owners, kernels)]
            U = gram.select(kernels).kernel_scores(w).T
            U -= self.problems[k].fit_intercept * (rates @ U) / rates.sum()
            # With few rows, I + ZZ' itself was factored.
            if hessian.Z is not None:
                return solve_triangular(hessian.lower, U * np.sqrt(rates)[:, None], lower=True)
            # By Woodbury's identity, the result is U'WU - P'(I + Z'Z)^-1 P, for P = Z' W^1/2 U.
            projections = gram.select(hessian.rows.kernels).rmatvec(rates * U.T) * hessian.scales
            explained = solve_triangular(hessian.lower, projections.T, lower=True)
            values, vectors = np.linalg.eigh((U.T * rates) @ U - explained.T @ explained)
            return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T

        return sampled_curvature(self.problems, iterates, len(self.problems), root)

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

        These spans ignore the change in the kernel weights (`responses`), so the result's flag of
        exactness is False. Call `centre_on` first, with the solution's duality gap, to set how much
        a kink in the loss is smoothed.
        """
        return [self._spans(k, weights, iterate) for k, iterate in enumerate(iterates)], False

    def _spans(self, k: int, weights: Array, iterate: Iterate) -> Array:
        """Return how far each row's score would fall without the row, per unit of its coefficient.

        Let H be problem k's Hessian, phi a row's scaled and centred features, and `rate` the loss's
        second derivative there. The row's leverage is h = phi' H^-1 phi, plus a term for the
        intercept. Taking the row out of H gives the span h / (1 - rate * h). That is computed for a
        sample of the support vectors, and the other rows get its median.
        """
        problem, rates = self.problems[k], iterate.state.rates
        nonzero = np.flatnonzero(iterate.coef)
        if not len(nonzero):
            return np.zeros(len(rates))
        if problem.kinked:
            # The last solve smoothed the kink by an amount that depends on the solver's path. So
            # the rows in the smoothed band get the second derivative for the ridge that `centre_on`
            # has set from the final gap.
            rates = (rates > 0) / (problem.curvature(iterate.coef) + self.proximal[k][1])
        sample = nonzero[evenly_spaced(len(nonzero), _SPAN_ROWS)]
        # The span is sensitive to errors in H where rate * h is near 1. So if the rows are few
        # enough to need no sampling, H is computed afresh at the solution.
        is_exact = np.count_nonzero(rates) <= _max_hessian_rows(len(self._scales(weights)))
        hessian = self._hessian(k, weights, rates, None if is_exact else iterate.state.hessian_rows)
        features = self.gram.select(hessian.rows.kernels).take(problem.rows[sample]).features()
        features = features * hessian.scales - hessian.mean
        leverages = inner(features, hessian.solve(features.T).T)
        leverages += 1 / rates.sum() if problem.fit_intercept and rates.any() else 0.0
        sampled = leverages / np.maximum(1 - rates[sample] * leverages, 1e-9 if is_exact else 1e-3)
        spans = np.full(len(rates), np.median(sampled))
        spans[sample] = sampled
        return spans


def _max_hessian_rows(n_features: int) -> int:
    """Return the most rows that a Hessian is computed from."""
    return max(_ROWS_PER_FEATURE * n_features, LIMITS.min_hessian_rows)


def _sample_rows(rates: Array, n_features: int) -> tuple[Array, Array]:
    """Choose the rows that a Hessian is computed from, and return them with their weights in it.

    `rates` are the loss's second derivatives, which are the rows' weights in the exact Hessian. If
    too many are positive, the rows are drawn by systematic sampling, with probabilities in
    proportion to their rates. Each draw has the weight sum(rates) / n_picks, which preserves the
    total. If all the rates are 0, the first row is returned, so that the result is not empty.
    """
    rows = np.flatnonzero(rates) if rates.any() else np.arange(1)
    n_picks = _max_hessian_rows(n_features)
    if len(rows) <= n_picks:
        return rows, rates[rows]
    totals = np.cumsum(rates[rows])
    step = totals[-1] / n_picks
    picks = totals.searchsorted((np.arange(n_picks) + 0.5) * step)
    picks, repeats = np.unique(picks, return_counts=True)
    return rows[picks], repeats * step
