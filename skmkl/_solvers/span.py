"""Spans on exact kernels: how a solution would move if one row were left out.

Newton's linear systems, I + W^1/2 K W^1/2, for several diagonals W on one kernel K.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from scipy.linalg import LinAlgError, blas, cho_solve, lapack

from .._data.hashing import row_keys
from .._gram import Gram
from .._gram.points import best_levels, level_choices
from .._gram.preconditioner import CHUNK_ROWS, pivoted_whitening
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced, inner, inverse_factor
from .._utils.limits import LIMITS
from .block import factor
from .problem import Problem


class Preconditioner(Protocol):
    def prepare(self, rates: Array) -> None:
        """Take the rows of `rates` as the diagonals W."""

    def solve(self, sides: Array, which: Array) -> Array:
        """An approximate solution for each row of `sides`, in the system that `which` names."""


class Cholesky:
    """The systems' own factors."""

    def __init__(self, gram: Gram, weights: Array) -> None:
        self.matrix = gram.combine(weights, np.arange(gram.n_rows))

    def prepare(self, rates: Array) -> None:
        self.lowers = [factor(self.matrix * root * root[:, None], 1.0) for root in np.sqrt(rates)]

    def solve(self, sides: Array, which: Array) -> Array:
        out = np.empty_like(sides)
        for k in np.unique(which):
            some = which == k
            out[some] = cho_solve((self.lowers[k], True), sides[some].T, check_finite=False).T
        return out


def nystrom_features(gram: Gram, weights: Array, rank: int) -> Array:
    """F of at most `rank` rows, such that F'F is K on evenly spread landmarks, and below it."""
    landmarks = evenly_spaced(gram.n_rows, rank)
    block = gram.combine(weights, landmarks, np.arange(gram.n_rows))
    whitening, chosen = pivoted_whitening(block[:, landmarks])
    return gram.resources.product(whitening, block[chosen])


class Nystrom:
    """The systems of K's Nystrom approximation plus its residual diagonal, by Woodbury."""

    def __init__(self, gram: Gram, weights: Array, rank: int) -> None:
        self.features = nystrom_features(gram, weights, rank)
        explained = np.einsum("ij,ij->j", self.features, self.features)
        self.residual = np.maximum(weights @ gram.diagonals - explained, 0)
        self.resources, self.shape = gram.resources, self.features.shape

    def _moments(self, part: slice, masses: Array) -> Array:
        weighted = self.features[:, part] * np.sqrt(masses[part])
        return weighted @ weighted.T

    def _pull(self, vectors: Array) -> Array:
        return self.resources.product(vectors, self.features.T)

    def _push(self, reduced: Array) -> Array:
        return self.resources.product(reduced, self.features)

    def prepare(self, rates: Array) -> None:
        self.shrink = 1 / (1 + rates * self.residual)
        self.scale = np.sqrt(rates) * self.shrink

        def invert(masses: Array) -> Array:
            total: Any = 0.0
            for parts in chunks(len(every), 64):  # few results are alive at once
                moments = partial(self._moments, masses=masses)
                total += np.sum(self.resources.in_threads(moments, every[parts], work), axis=0)
            root = lapack.dtrtri(factor(total, 1.0), lower=True)[0]
            return root.T @ root

        rank, n_rows = self.shape
        every, work = chunks(n_rows, CHUNK_ROWS), len(rates) * n_rows * rank**2 / 100
        each = list(rates * self.shrink)
        self.inverses = self.resources.in_threads(invert, each, work)

    def solve(self, sides: Array, which: Array) -> Array:
        scale = self.scale[which]
        reduced = self._pull(scale * sides)
        for k in np.unique(which):
            reduced[which == k] = reduced[which == k] @ self.inverses[k]
        return self.shrink[which] * sides - scale * self._push(reduced)


class SharedNystrom(Nystrom):
    """The same from a Gram's `sketch`, which covers all its source's points and serves many fits.

    The rows of one point share their residual, so Nystrom's systems are those of the points, whose
    rates are the sums of their rows'. On differences between such rows, a system is the identity.
    """

    def __init__(self, gram: Gram, weights: Array, rank: int) -> None:
        self.sketch = gram.sketch(weights, rank)
        self.shape, self.residual = self.sketch.shape, self.sketch.residual
        self.points, self.resources = gram.rows, gram.resources

    def _moments(self, part: slice, masses: Array) -> Array:
        return self.sketch.moments(part, masses)

    def _totals(self, vectors: Array) -> Array:
        return np.array([np.bincount(self.points, one, self.shape[1]) for one in vectors])

    def _pull(self, vectors: Array) -> Array:
        return self.sketch.pull(vectors)

    def _push(self, reduced: Array) -> Array:
        return self.sketch.push(reduced)

    def prepare(self, rates: Array) -> None:
        totals = self._totals(rates)
        self.shares = np.sqrt(rates / np.maximum(totals.take(self.points, axis=1), 1e-300))
        super().prepare(totals)

    def solve(self, sides: Array, which: Array) -> Array:
        shares = self.shares[which]
        totals = self._totals(shares * sides)
        differences = sides - shares * totals.take(self.points, axis=1)
        return differences + shares * super().solve(totals, which).take(self.points, axis=1)


class Systems:
    """B z + mu W^1/2 1 = side, one for each row of `rates`, with W^1/2 z summing to 0.

    Without an intercept mu is 0, and the sum is free. Equal rows of `rates` share their factors.
    """

    def __init__(
        self,
        multiply: Callable[[Array], Array],
        preconditioner: Preconditioner,
        rates: Array,
        fit_intercept: bool,
    ) -> None:
        self.multiply, self.preconditioner = multiply, preconditioner
        first, self.which = distinct_rows(rates)
        self.roots = np.sqrt(rates[first])
        preconditioner.prepare(rates[first])
        self.border = np.zeros_like(self.roots)
        self.solved_border = self.border
        if fit_intercept:
            self.solved_border = preconditioner.solve(self.roots, np.arange(len(first)))
            self.border = self.solved_border / inner(self.solved_border, self.roots)[:, None]

    def precondition(self, sides: Array, which: Array) -> tuple[Array, Array]:
        """The preconditioner's z and mu. `sides` loses mu's term, in place."""
        level = inner(sides, self.border[which])
        sides -= level[:, None] * self.roots[which]
        solved = self.preconditioner.solve(sides, which)
        drift = inner(solved, self.roots[which])  # rounding's
        return solved - drift[:, None] * self.border[which], level

    def solve(
        self,
        sides: Array,
        which: Array,
        goals: Array,
        max_steps: int,
        coupling: Callable[[Array], Array] | None = None,
    ) -> tuple[Array, Array, Array, Array]:
        """Conjugate gradients, until each residual's square is within its goal.

        One pass over the kernel serves all the sides. Returns W^1/2 z, its product with K, mu, and
        the residuals' squares. A loss's `coupling` joins K in the system.
        """
        moves, images = np.zeros_like(sides), np.zeros_like(sides)
        residuals, live, roots = sides.copy(), np.arange(len(sides)), self.roots[which]
        directions, levels = self.precondition(residuals, which)
        energies, left = inner(residuals, directions), inner(residuals, residuals)
        for _ in range(max_steps):
            move = roots * directions
            image = self.multiply(move)
            change = directions + roots * (image if coupling is None else image + coupling(move))
            curves = inner(directions, change)
            lengths = np.divide(energies, curves, out=np.zeros(len(live)), where=curves > 0)
            some = live if len(live) < len(sides) else slice(None)
            moves[some] += lengths[:, None] * move
            images[some] += lengths[:, None] * image
            residuals -= lengths[:, None] * change
            level = inner(residuals, self.border[which])
            residuals -= level[:, None] * roots
            levels[live] += level
            left[live] = inner(residuals, residuals)
            going = (left[live] > goals[live]) & (lengths > 0)
            if not going.any():
                break
            if not going.all():
                live, which, energies = live[going], which[going], energies[going]
                residuals, directions, roots = residuals[going], directions[going], roots[going]
            solved = self.precondition(residuals, which)[0]
            energies, previous = inner(residuals, solved), energies
            directions = solved + (energies / previous)[:, None] * directions
        return moves, images, levels, left


_MAX_SENSITIVITY = 10.0
_MAX_RANK = 500
_TRIAL_ROWS = 512  # on which two ways to cut the rows into neighbourhoods are compared


@dataclass(frozen=True, eq=False)
class EffectiveKernel:
    """K_theta + response' response: the second term is how the weights would follow."""

    gram: Gram
    weights: Array
    response: Array

    def block(self, rows: Array, columns: Array | None = None) -> Array:
        values = self.gram.combine(self.weights, rows, columns)
        if len(self.response):
            values += (
                self.response[:, rows].T @ self.response[:, rows if columns is None else columns]
            )
        return values

    def diagonal(self) -> Array:
        return self.weights @ self.gram.diagonals + (self.response**2).sum(axis=0)


def weight_response(parts: Array, weights: Array, norms: Array, p: float) -> Array:
    """V with V'V = 2/(p-1) (sum_m theta_m/s_m u_m u_m' - g g'/g'a), from the parts theta_m u_m."""
    masses = weights * norms
    kept = (weights > 0) & (norms > 0)
    if kept.sum() < 2:
        return np.zeros((0, parts.shape[1]))
    parts, masses = parts[kept], masses[kept, None]
    sensitivity = min(1 / max(p - 1, 1e-9), _MAX_SENSITIVITY)
    return np.sqrt(2 * sensitivity * masses) * (parts / masses - parts.sum(axis=0) / masses.sum())


def _neighbourhoods(
    kernel: EffectiveKernel, rows: Array, free: Array, limit: int, levels: Array | None = None
) -> Iterator[Array]:
    """The rows, halved along a long axis in feature space until each part has few free ones.

    If the rows have `levels`, those are put in order first, so that few of them are cut.
    """
    if np.count_nonzero(free[rows]) <= limit:
        yield rows
        return
    pivots = rows[evenly_spaced(len(rows), 32)]
    profiles = kernel.block(rows, pivots)
    profiles -= profiles.mean(axis=0)
    order = rows[np.argsort(profiles @ np.linalg.eigh(profiles.T @ profiles)[1][:, -1])]
    if levels is not None:
        order = order[np.argsort(levels[order], kind="stable")]
    for half in np.array_split(order, 2):
        yield from _neighbourhoods(kernel, np.sort(half), free, limit, levels)


def _best_neighbourhoods(gram: Gram, weights: Array, features: Array) -> list[Array]:
    """Cut all the rows, by a column's levels first if that keeps more of what `features` lose."""
    everyone, trial = np.arange(gram.n_rows), evenly_spaced(gram.n_rows, _TRIAL_ROWS)
    kernel = EffectiveKernel(gram, weights, np.zeros((0, gram.n_rows)))
    cut = partial(
        _neighbourhoods, kernel, everyone, np.ones(gram.n_rows, bool), LIMITS.span_neighbours
    )
    columns = gram.table_features(trial)
    if not (choices := level_choices(columns)):
        return list(cut())
    squares = (gram.combine(weights, trial) - features[:, trial].T @ features[:, trial]) ** 2
    np.fill_diagonal(squares, 0)

    def kept(parts: list[Array]) -> float:
        masks = (np.isin(trial, rows) for rows in parts)
        return sum(squares[np.ix_(mask, mask)].sum() for mask in masks)

    levels = row_keys(gram.table_features(everyone)[:, best_levels(columns, choices, squares)])
    return max(list(cut()), list(cut(levels)), key=kept)


def _spans_without_free_rows(gram: Gram, problem: Problem, weights: Array) -> Array:
    """The squared distance to the mean of the other rows, or with no intercept, to the origin."""
    diagonal, count = weights @ gram.diagonals, gram.n_rows
    if not problem.fit_intercept or count < 2:
        return diagonal
    means = weights @ gram.products(np.full(count, 1 / count))
    return (diagonal - 2 * means + means.mean()) * (count / (count - 1)) ** 2


def exact_spans(
    gram: Gram, problem: Problem, coef: Array, weights: Array, response: Array
) -> tuple[Array, bool]:
    """S_i for every support vector, and whether all the free vectors were used for each."""
    kernel = EffectiveKernel(gram, weights, response)
    free, diagonal = problem.free(coef), kernel.diagonal()
    spans, curvature = diagonal.copy(), np.zeros(len(coef)) + problem.curvature(coef)
    exact = np.count_nonzero(free) <= LIMITS.max_exact_span_rows
    limit = LIMITS.max_exact_span_rows if exact else LIMITS.max_exact_span_rows // 2
    for rows in _neighbourhoods(kernel, np.flatnonzero(coef), free, limit):
        inside, bounded = rows[free[rows]], rows[~free[rows]]
        if len(inside) < 2:
            spans[rows] = _spans_without_free_rows(gram, problem, weights)[rows]
            continue
        system = kernel.block(inside)
        jitter = 0.0 if problem.smooth else 1e-6 * (system.diagonal().mean() - system.mean())
        inverse, _ = lapack.dtrtri(
            factor(system, curvature[inside] + jitter), lower=True, overwrite_c=True
        )
        ones = inverse.sum(axis=1)
        border = problem.fit_intercept / (ones @ ones)
        pivots = np.einsum("ij,ij->j", inverse, inverse) - (border**0.5 * ones @ inverse) ** 2
        spans[inside] = 1 / np.maximum(pivots, 1e-150) - curvature[inside]
        for part in chunks(len(bounded), 1024):
            some = bounded[part]
            sides = blas.dtrmm(
                1.0, inverse, kernel.block(some, inside).T, lower=True, overwrite_b=True
            )
            spans[some] -= np.einsum("ij,ij->j", sides, sides) - border * (1 - ones @ sides) ** 2
    return spans, bool(exact)


def stacked_spans(kernels: Array, free: Array, curvatures: Array, problem: Problem) -> Array:
    """`exact_spans` from a stack of effective kernels, each on one problem's support vectors.

    Each needs two free rows. A bounded row's place in the system is filled by the identity.
    """
    diagonals, counts = np.einsum("kii->ki", kernels), free.sum(axis=1)
    sides = kernels * free[:, :, None]
    systems = sides * free[:, None, :]
    variances = (diagonals * free).sum(axis=1) / counts - systems.sum(axis=(1, 2)) / counts**2
    jitters = 1e-13 * diagonals.max(axis=1) + (0.0 if problem.smooth else 1e-6 * variances)
    np.einsum("kii->ki", systems)[:] += np.where(free, curvatures + jitters[:, None], 1)
    inverses = np.linalg.inv(np.linalg.cholesky(systems))
    ones = np.einsum("kij,kj->ki", inverses, free)
    borders = problem.fit_intercept / inner(ones, ones)[:, None]
    whitened = np.where(free[:, None, :], inverses, inverses @ sides)
    squares, means = np.einsum("kij,kij->kj", whitened, whitened), (ones[:, None] @ whitened)[:, 0]
    inside = 1 / np.maximum(squares - borders * means**2, 1e-150) - curvatures
    return np.where(free, inside, diagonals - squares + borders * (1 - means) ** 2)


def _inverse_factor(matrix: Array, diagonal: Array) -> Array:
    """L^-1 for the Cholesky factor L of matrix + diag(diagonal), in the matrix's precision."""
    if matrix.dtype == np.float32:
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += diagonal
        with suppress(LinAlgError):
            return inverse_factor(shifted.T).T
    lower = factor(np.asarray(matrix, np.float64), diagonal)
    return lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]


def _woodbury(solved: Array, sides: Array) -> Array:
    """What the diagonal of A^-1 loses when A gains sides' sides. `solved` is sides @ A^-1."""
    values, vectors = np.linalg.eigh(solved @ sides.T)
    return 1 / (1 + np.maximum(values, 0)) @ (vectors.T @ solved) ** 2


def smooth_spans(
    gram: Gram, weights: Array, curvatures: Array, responses: list[Array], fit_intercept: bool
) -> tuple[Array, bool]:
    """S_i = 1 / [(K + D)^-1]_ii - D_i for problems whose rows are the same, and all free.

    `curvatures` holds each problem's D. Beyond `LIMITS.max_exact_span_rows` rows, K is its Nystrom
    approximation plus the residual within each neighbourhood.
    """
    size, everyone = gram.n_rows, np.arange(gram.n_rows)
    exact, parts, features = size <= LIMITS.max_exact_span_rows, [everyone], np.zeros((0, size))
    if not exact:
        features = nystrom_features(gram, weights, int(min(5 * np.sqrt(size), _MAX_RANK)))
        parts = _best_neighbourhoods(gram, weights, features)
    first, which = distinct_rows(curvatures)

    def residual(rows: Array) -> Array:
        block = gram.combine(weights, rows)
        if not exact:
            block -= features[:, rows].T @ features[:, rows]
        small = block.diagonal().max() * np.sqrt(len(rows)) < 1e4 * curvatures.min()
        in_range = curvatures.min() > 1e-15 and curvatures.max() < 1e30
        return (
            block.astype(np.float32)
            if small and in_range and size > LIMITS.span_neighbours
            else block
        )

    resources, work = gram.resources, 4 * len(first) * size * len(parts[0])
    blocks = resources.in_threads(residual, parts, work)
    pivots = np.empty(curvatures.shape)

    def invert(system: int) -> None:
        members, ones = np.flatnonzero(which == system), np.ones((int(fit_intercept), size))
        sides = np.vstack([features, ones, *(responses[k] for k in members)])
        solved, diagonal = np.empty_like(sides), np.empty(size)

        def within(k: int) -> None:
            rows = parts[k]
            inverse = _inverse_factor(blocks[k], curvatures[first[system], rows])
            diagonal[rows] = np.einsum("ij,ij->j", inverse, inverse)
            solved[:, rows] = sides[:, rows].astype(inverse.dtype) @ inverse.T @ inverse

        resources.in_threads(within, range(len(parts)), work)
        if shared := len(features) + len(ones):
            # Woodbury's identity. The intercept is a feature whose coefficient costs nothing.
            prior = np.r_[np.ones(len(features)), np.zeros(len(ones))]
            lower = factor(resources.product(solved[:shared], sides[:shared].T), prior)
            whitened = resources.product(lapack.dtrtri(lower, lower=True)[0], solved[:shared])
            diagonal -= np.einsum("ij,ij->j", whitened, whitened)
            solved[shared:] -= (sides[shared:] @ whitened.T) @ whitened
        for k in members:
            own = slice(shared, shared + len(responses[k]))
            shared = own.stop
            pivots[k] = diagonal - _woodbury(solved[own], sides[own])

    resources.in_threads(invert, range(len(first)), work)
    return 1 / np.maximum(pivots, 1e-150) - curvatures, exact
