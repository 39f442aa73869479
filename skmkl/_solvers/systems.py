"""Newton's linear systems, I + W^1/2 K W^1/2, for several diagonals W on one kernel K."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from scipy.linalg import cho_solve, lapack

from .._gram import Gram
from .._gram.sketch import CHUNK_ROWS, pivoted_whitening
from .._utils.arrays import Array, chunks, distinct_rows, inner, spread
from .block import factor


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
    landmarks = spread(gram.n_rows, rank)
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
