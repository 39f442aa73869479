"""The Rademacher chaos complexity (Definition 2 of Ying and Campbell)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln

from .._gram import Gram, StoredSource
from .._persistence import stored
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .._utils.parameters import check_number
from .._utils.resources import Resources, require_memory
from ._checks import check_grams

MIN_DRAWS, MAX_DRAWS = 24, 2000
# "auto" spends this many operations on the draws of a small problem, and fewer on a larger one.
_BUDGET = 4e8
_MAX_ENUMERATED = 2**15
# Small tiles skip more of the lower triangle, and large ones need fewer calls.
_SMALL_TILE, _LARGE_TILE, _MANY_ROWS = 100, 160, 2048
_N_TASKS = 8


@stored("estimate")
class Estimate(float):
    """A float with a standard error, `stderr`, which is 0 if the value is exact."""

    stderr: float = 0.0


@dataclass(frozen=True, eq=False)
class Draws:
    """The chaos U_m of each kernel under shared signs, and sums from the same pass."""

    values: Array  # (n_draws, n_kernels)
    imbalance: Array  # each draw's sum of signs
    n_rows: int
    exact: bool  # whether the draws are all the sign patterns
    second_moments: Array  # E U_m^2
    row_means: Array

    def complexity(self, p: float, scales: Any = 1.0) -> Estimate:
        """E max(|U+|_q, |U-|_q), for the kernels divided by their scales."""
        values, q = self.values / scales, conjugate(p)
        suprema = np.maximum(p_norm(np.maximum(values, 0), q), p_norm(np.maximum(-values, 0), q))
        if self.exact:
            return Estimate(suprema.mean())
        # The constant kernel's |U| has a known mean, and explains most of a wide kernel's.
        n, lost = self.n_rows, 1
        control = np.abs(self.imbalance**2 - n) / (2 * n)
        if len(suprema) >= MIN_DRAWS and np.ptp(control) > 0:
            ones = np.arange(n + 1)
            chances = np.exp(
                gammaln(n + 1) - gammaln(ones + 1) - gammaln(n - ones + 1) - n * np.log(2)
            )
            slope = np.cov(suprema, control)[0, 1] / control.var(ddof=1)
            suprema, lost = (
                suprema - slope * (control - chances @ np.abs((2 * ones - n) ** 2 - n) / (2 * n)),
                2,
            )
        estimate = Estimate(max(suprema.mean(), 0.0))
        estimate.stderr = float(suprema.std(ddof=lost) / np.sqrt(len(suprema)))
        return estimate


def check_draws(count: int, n_rows: int, n_kernels: float) -> None:
    """Refuse more draws than the memory holds."""
    count = min(count, 2 ** min(n_rows - 1, 62))
    require_memory(16 * count * (n_rows + 4 * n_kernels), f"n_draws={count:,}", "Lower n_draws.")


def _signs(
    n_rows: int, n_kernels: float, n_draws: int | str, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Their number is fixed before any is drawn, as the chaos bound requires."""
    affordable = _BUDGET / (n_kernels * (n_rows**2 + 200)) / max(1, n_rows / 500)
    patterns = 2 ** min(n_rows - 1, 62)  # opposite signs give the same chaos
    count = int(np.clip(affordable, MIN_DRAWS, MAX_DRAWS)) if n_draws == "auto" else int(n_draws)
    if patterns <= max(count, min(affordable, _MAX_ENUMERATED) if n_draws == "auto" else 0):
        return 1.0 - 2 * ((np.arange(patterns)[:, None] >> np.arange(n_rows)) & 1), True
    check_draws(count, n_rows, n_kernels)
    signs = 1 - 2 * rng.integers(2, size=(count, n_rows), dtype=np.int8)
    return np.asfortranarray(signs).astype(np.float64), False  # the tiles read them by row


def _tile_sums(
    gram: Gram, signs: Array, tiles: list[tuple[slice, slice]]
) -> tuple[Array, Array, Array]:
    """Some tiles' share of sum_{i<j} e_i e_j K_ij, of sum_{i<j} K_ij^2, and of the row sums.

    `signs` has a row for each row of the Gram.
    """
    n_draws = signs.shape[1]
    forms, squares = np.zeros((gram.n_kernels, n_draws)), np.zeros(gram.n_kernels)
    sums = np.zeros((gram.n_kernels, gram.n_rows))
    for top, side in tiles:
        left, right = signs[top], signs[side]
        share = 0.5 if top == side else 1.0
        for kernels, part in gram.batches(len(left) * max(len(right), n_draws)):
            block = part.block(top, side)
            sums[kernels, top] += block @ np.ones(len(right))
            if top == side:
                np.einsum("kii->ki", block)[:] = 0
            else:
                sums[kernels, side] += np.ones(len(left)) @ block
            flat = block.reshape(len(block), 1, -1)
            squares[kernels] += share * (flat @ flat.transpose(0, 2, 1)).ravel()
            images = (block.reshape(-1, len(right)) @ right).reshape(len(block), *left.shape)
            forms[kernels] += share * np.einsum("kit,it->kt", images, left)
    return forms, squares, sums


def draw_chaos(
    gram: Gram, n_draws: int | str, rng: np.random.Generator, n_sharing: float = 1
) -> Draws:
    """One pass over the upper triangle, in bounded memory, on joblib's active backend.

    `n_sharing` such passes share the budget of "auto".
    """
    n = gram.n_rows
    signs, exact = _signs(n, gram.n_kernels * n_sharing, n_draws, rng)
    tiles = gram.tiles(_SMALL_TILE if n < _MANY_ROWS else _LARGE_TILE)
    n_tasks = _N_TASKS if n >= 8 * 128 and gram.n_kernels * n < 1e6 else 1
    by_row = np.ascontiguousarray(signs.T)
    calls = [(gram, by_row, tiles[part]) for part in chunks(len(tiles), -(-len(tiles) // n_tasks))]
    forms, squares, sums = map(sum, zip(*gram.resources.on_backend(_tile_sums, calls), strict=True))
    return Draws(
        np.transpose(forms) / n,
        signs.sum(axis=1),
        n,
        exact,
        np.divide(squares, n**2),
        np.divide(sums, n),
    )


def chaos_complexity(
    grams: Any, *, p: float = 1.0, n_draws: int | str = "auto", random_state: Any = 0
) -> Estimate:
    r"""Estimate the Rademacher chaos complexity of a class of kernels (Definition 2).

    It is :math:`E \sup_K |\sum_{i<j} \varepsilon_i \varepsilon_j K(x_i, x_j)| / n` over the
    non-negative combinations of the kernels whose weights have p-norm 1. Where the sign
    patterns are few, they are all enumerated and the value is exact.

    Parameters
    ----------
    grams : array-like of shape (n, n, n_kernels), or a list of Grams, or one Gram
        The candidate kernels on the rows.
    p : float, default=1.0
        The norm of the weights. 1 is the convex hull.
    n_draws : int or "auto", default="auto"
        The number of sign patterns. "auto" takes from 24 to 2,000, by their cost.
    random_state : int, Generator or None, default=0
        The seed of the signs.

    Returns
    -------
    float
        The estimate. Its attribute ``stderr`` is the standard error.

    Examples
    --------
    >>> import numpy as np
    >>> chaos = chaos_complexity(np.ones((3, 3)))
    >>> round(chaos, 4), chaos.stderr
    (0.5, 0.0)
    """
    check_number("p", p, "[1, inf]")
    check_number("n_draws", n_draws, "[2, inf)", integer=True, also=["auto"])
    stack = np.ascontiguousarray(np.moveaxis(check_grams(grams), 0, -1))
    gram = Gram.of(StoredSource(stack, Resources()))
    return draw_chaos(gram, n_draws, np.random.default_rng(random_state)).complexity(p)
