"""Kernel weights chosen before the classifier, by a criterion other than its margin."""

import numpy as np
from scipy.optimize import nnls

from .._gram import Gram
from .._gram.alignment import centred_inner_products
from .._utils.arrays import Array, spread
from .losses import SquaredHinge
from .newton import at_fixed_weights
from .problem import Problem
from .records import Settings

WEIGHTINGS = ("margin", "uniform", "alignment", "easymkl")


def alignment_weights(gram: Gram, problems: list[Problem]) -> Array:
    """The non-negative weights of greatest centred alignment (Cortes, Mohri and Rostamizadeh)."""
    inner, fit = np.zeros((gram.n_kernels, gram.n_kernels)), np.zeros(gram.n_kernels)
    for problem in problems:
        problem = problem.take(spread(len(problem.rows), gram.max_pairwise_rows))
        shares = problem.cost / problem.cost.sum()
        parts = centred_inner_products(gram.take(problem.rows), shares, problem.target)
        inner, fit = inner + parts[0], fit + parts[1]
    sizes = np.sqrt(np.maximum(inner.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(inner / np.outer(sizes, sizes))
    roots = np.sqrt(np.maximum(values, 0) + 1e-12)
    solution = nnls(
        roots[:, None] * vectors.T, vectors.T @ (fit / sizes) / roots, maxiter=50 * len(fit)
    )
    return solution[0] / sizes


def nearest_points(gram: Gram, weights: Array, problem: Problem, ridge: Array) -> Array:
    """y * gamma for the distributions gamma on each class of least gamma' (YKY + ridge) gamma.

    Up to a factor they are the coefficients of a squared-hinge SVM.
    """
    svm = SquaredHinge(problem.rows, problem.target, 0.5 / ridge)
    coef = at_fixed_weights(gram, [svm], weights, Settings(tol=1e-8)).iterates[0].coef
    return coef / (np.abs(coef).sum() / 2)


def easymkl_weights(gram: Gram, problems: list[Problem], regularization: float, C: float) -> Array:
    """EasyMKL (Aiolli and Donini): each kernel's share of the distance between the classes."""
    mean, weights = np.full(gram.n_kernels, 1 / gram.n_kernels), np.zeros(gram.n_kernels)
    ratio = np.clip(regularization / max(1 - regularization, 1e-9), 1e-6, None)
    for problem in problems:
        coef = nearest_points(gram, mean, problem, ratio * C / problem.cost)
        distances = np.maximum(gram.take(problem.rows).norms(coef), 0)
        weights += distances / max(distances.sum(), 1e-300)
    return weights
