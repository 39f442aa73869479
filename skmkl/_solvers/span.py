"""Spans on exact kernels: how a solution would move if one row were left out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from .._gram import Gram
from .._utils.arrays import Array, chunks, spread
from .block import factor
from .problem import Problem

MAX_EXACT_FREE = 1500
_MAX_SENSITIVITY = 10.0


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
    kernel: EffectiveKernel, rows: Array, free: Array, limit: int
) -> Iterator[Array]:
    """The rows, halved along a long axis in feature space until each part has few free ones."""
    if np.count_nonzero(free[rows]) <= limit:
        yield rows
        return
    pivots = rows[spread(len(rows), 32)]
    profiles = kernel.block(rows, pivots)
    profiles -= profiles.mean(axis=0)
    order = rows[np.argsort(profiles @ np.linalg.eigh(profiles.T @ profiles)[1][:, -1])]
    for half in np.array_split(order, 2):
        yield from _neighbourhoods(kernel, np.sort(half), free, limit)


def exact_spans(
    gram: Gram, problem: Problem, coef: Array, weights: Array, response: Array
) -> tuple[Array, bool]:
    """S_i for every support vector, and whether all the free vectors were used for each."""
    kernel = EffectiveKernel(gram, weights, response)
    free, diagonal = problem.free(coef), kernel.diagonal()
    spans, curvature = diagonal.copy(), np.zeros(len(coef)) + problem.curvature(coef)
    exact = np.count_nonzero(free) <= MAX_EXACT_FREE
    limit = MAX_EXACT_FREE if exact else MAX_EXACT_FREE // 2
    for rows in _neighbourhoods(kernel, np.flatnonzero(coef), free, limit):
        inside, bounded = rows[free[rows]], rows[~free[rows]]
        if len(inside) < 2:  # the squared distance to the mean feature
            means = kernel.weights @ kernel.gram.products(np.full(len(coef), 1 / len(coef)))
            spans[rows] = (kernel.weights @ kernel.gram.diagonals - 2 * means + means.mean())[rows]
            continue
        system = kernel.block(inside)
        jitter = 0.0 if problem.smooth else 1e-6 * (system.diagonal().mean() - system.mean())
        inverse, _ = lapack.dtrtri(
            factor(system, curvature[inside] + jitter), lower=True, overwrite_c=True
        )
        ones = inverse.sum(axis=1)
        border = problem.fit_intercept / (ones @ ones)
        pivots = np.einsum("ij,ij->j", inverse, inverse) - border * (ones @ inverse) ** 2
        spans[inside] = 1 / np.maximum(pivots, 1e-150) - curvature[inside]
        for part in chunks(len(bounded), 1024):
            some = bounded[part]
            sides = blas.dtrmm(
                1.0, inverse, kernel.block(some, inside).T, lower=True, overwrite_b=True
            )
            spans[some] -= np.einsum("ij,ij->j", sides, sides) - border * (1 - ones @ sides) ** 2
    return spans, bool(exact)
