"""The kernel score test: do rows that are alike in a view have residuals that are alike?

With r the residuals of the targets and K the view's kernel, both less what the covariates explain,
the statistic is the sum over i and j of K_ij <r_i, r_j>. Its null distribution is that of
independent errors whose variance may follow the covariates.

What Cox's model on the covariates leaves of survival outcomes.

What the covariates explain, as an orthonormal basis of functions of them.

The basis starts with the covariates' linear effects. Curves, steps and products join it by forward
selection: first those that the targets follow, and then those that a view follows. A confounder
has to shape both, so it is missed only if it is faint in both.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import chdtrc, ndtr
from scipy.stats import rankdata

from .._data.targets import Outcomes
from .._solvers.cox import RiskSets
from .._utils.arrays import Array, evenly_spaced

# A term joins when its squared t statistic is above this. At 10, noise got in often enough to move
# one p-value in ten by 0.07.
_ENTRY = 15.0
# The basis leaves at least this share of the rows' degrees of freedom to the test.
_LEAST_FREEDOM = 0.3
_MAX_STEPS, _MAX_KNOTS, _N_WAVES = 128, 9, 6
# The most candidates of each kind: steps, curves, and products.
_MAX_OF_A_KIND = 1500
# A direction this short, beside its length before a projection, is rounding.
_BASIS_ROUNDING = 1e-7


def residuals(values: Array, basis: Array) -> Array:
    return values - basis @ (basis.T @ values)


def _standardised(values: Array) -> Array:
    """The columns that vary, with mean 0 and variance 1."""
    values = values[:, (values != values[0]).any(axis=0)]
    values = values / np.abs(values).max(axis=0)  # or the squares could overflow
    values = values - values.mean(axis=0)
    return values / values.std(axis=0)


def _steps(values: Array, count: int) -> Array:
    cuts = np.quantile(values, np.linspace(0.04, 0.96, count), method="lower")
    return values[:, None] > np.unique(cuts)


def _curves(values: Array, ranks: Array) -> Array:
    """Powers, bends and waves in one standardised number. `ranks` run from 0 to 1."""
    knots = np.unique(np.quantile(values, np.linspace(0.1, 0.9, _MAX_KNOTS)))
    angles = np.pi * np.outer(ranks, np.arange(1, _N_WAVES + 1))
    bends = np.maximum(values[:, None] - knots, 0)
    return np.column_stack([values**2, values**3, ranks, bends, np.cos(angles), np.sin(angles)])


def _products(factors: Array) -> Array:
    left, right = np.triu_indices(factors.shape[1], 1)
    some = evenly_spaced(len(left), _MAX_OF_A_KIND)
    return factors[:, left[some]] * factors[:, right[some]]


def _candidates(numbers: Array, indicators: Array) -> Array:
    """The terms that may join the basis. Both arguments are standardised."""
    ranks = rankdata(numbers, axis=0) / (len(numbers) + 1)
    terms = [_products(np.hstack([numbers, indicators])), _products(ranks - 0.5)]
    n_steps = int(np.clip(_MAX_OF_A_KIND / max(numbers.shape[1], 1), 3, _MAX_STEPS))
    for values, own_ranks in zip(numbers.T, ranks.T, strict=True):
        if len(np.unique(values)) > 2:
            terms += [_steps(values, n_steps), _curves(values, own_ranks)]
    return _standardised(np.hstack(terms)) / np.sqrt(len(numbers))


@dataclass(frozen=True, eq=False)
class Adjustment:
    """`basis` spans what is adjusted for. `candidates` have it projected out."""

    basis: Array
    candidates: Array

    @classmethod
    def linear(cls, numbers: Array, indicators: Array) -> "Adjustment":
        """For a constant, and for the linear effects of these columns."""
        numbers, indicators = _standardised(numbers), _standardised(indicators)
        design = np.column_stack([np.ones(len(numbers)), numbers, indicators])
        vectors, lengths, _ = np.linalg.svd(design, full_matrices=False)
        basis = vectors[:, lengths > _BASIS_ROUNDING * lengths[0]]
        return cls(basis, residuals(_candidates(numbers, indicators), basis))

    @cached_property
    def _squares(self) -> Array:
        return np.einsum("ij,ij->j", self.candidates, self.candidates)

    def following(self, responses: Array) -> "Adjustment":
        """This adjustment, with the terms that any of the responses follows."""
        basis = self.basis_for(responses)
        return Adjustment(basis, residuals(self.candidates, basis[:, self.basis.shape[1] :]))

    def basis_for(self, responses: Array) -> Array:
        """The basis, with the terms that any of the responses follows."""
        basis, n_rows = self.basis, len(self.basis)
        floors = _BASIS_ROUNDING**2 * (responses**2).sum(axis=0) + np.finfo(float).tiny
        responses = residuals(responses, basis)
        overlaps, squares = self.candidates.T @ responses, self._squares
        while overlaps.size and basis.shape[1] < (1 - _LEAST_FREEDOM) * n_rows:
            variances = (responses**2).sum(axis=0) / (n_rows - basis.shape[1]) + floors
            evidence = (overlaps**2 / variances).max(axis=1) / (squares + _BASIS_ROUNDING)
            best = evidence.argmax()
            if evidence[best] < _ENTRY:
                break
            term = residuals(self.candidates[:, best], basis)
            term /= np.linalg.norm(term)
            along, explained = self.candidates.T @ term, term @ responses
            overlaps = overlaps - np.outer(along, explained)
            squares = np.maximum(squares - along**2, 0)
            responses = responses - np.outer(term, explained)
            basis = np.column_stack([basis, term])
        return basis


def martingale_residuals(outcomes: Outcomes, adjustment: Adjustment) -> tuple[Array, Adjustment]:
    """Each row's event less its expected count, as a column; and the terms that the model has.

    A standard normal prior on each term's effect keeps it finite where a level has no event.
    """
    n_rows = len(outcomes.times)
    if not outcomes.events.any():
        return np.zeros((n_rows, 1)), adjustment
    sets = RiskSets(outcomes.times, outcomes.events, np.ones(n_rows))
    adjustment = adjustment.following(sets.martingale_residuals(np.zeros(n_rows))[:, None])
    terms = adjustment.basis * np.sqrt(n_rows)

    def objective(effects: Array) -> tuple[float, Array]:
        scores = terms @ effects
        value = sets.losses(scores).sum() + effects @ effects / 2
        return value, effects - sets.martingale_residuals(scores) @ terms

    effects = minimize(objective, np.zeros(terms.shape[1]), jac=True, method="L-BFGS-B").x
    return sets.martingale_residuals(terms @ effects)[:, None], adjustment


# So many of a kernel's eigenvalues are computed, by so many steps of subspace iteration.
_N_EIGENVALUES, _N_ITERATIONS = 16, 3
# The adjustment follows so many of a view's principal components.
_N_COMPONENTS = 6
# The smoothed covariance of two rows' errors is at least this share of the average pair's.
_LEAST_COVARIANCE = 0.01
# What is left of a kernel or a target is rounding, if it is this small beside the whole.
_ROUNDING = 1e-9
# The tail starts so many standard deviations above the mean.
_TAIL = 2.0


def _leading_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Approximately, the eigenvalues that are largest in size, largest first; and their vectors."""
    images = matrix @ np.random.default_rng(0).normal(size=(len(matrix), _N_EIGENVALUES))
    for _ in range(_N_ITERATIONS):
        vectors = np.linalg.qr(images)[0]
        images = matrix @ vectors
    values, rotation = np.linalg.eigh(vectors.T @ images)
    order = np.argsort(-np.abs(values))
    return values[order], vectors @ rotation[:, order]


def _project(kernel: Array, basis: Array) -> Array:
    """In place, R K R, where R takes the residuals from an orthonormal basis."""
    half = kernel @ basis
    half -= basis @ (basis.T @ half) / 2
    kernel -= np.hstack([basis, half]) @ np.hstack([half, basis]).T
    return kernel


def _leverages(basis: Array) -> Array:
    return np.minimum((basis**2).sum(axis=1), 1 - 1e-6)


def _errors(targets: Array, basis: Array) -> Array:
    """The residuals, enlarged by what their own rows' leverage took from them."""
    return residuals(targets, basis) / np.sqrt(1 - _leverages(basis))[:, None]


@dataclass(frozen=True, eq=False)
class _Moments:
    """Of one row's error e, scaled so that m = |e|^2 has mean 1. S is the covariance of e."""

    spectrum: Array  # the eigenvalues of S
    variance: float  # of m
    third: float  # the third central moment of m
    mixed: float  # the covariance of m with e'Se
    lopsided: float  # |E[m e]|^2
    skew: float  # E[<e, f>^3], for an independent copy f

    @classmethod
    def of(cls, errors: Array) -> "_Moments":
        covariance = errors.T @ errors / len(errors)
        excess = (errors**2).sum(axis=1) - 1
        return cls(
            spectrum=np.linalg.eigvalsh(covariance),
            variance=np.mean(excess**2),
            third=np.mean(excess**3),
            mixed=np.mean(excess * ((errors @ covariance) * errors).sum(axis=1)),
            lopsided=np.sum((excess @ errors / len(errors)) ** 2),
            skew=_sum_of_cubes(errors @ errors.T) / len(errors) ** 2,
        )

    def form_variance(self, diagonal: Array, off_diagonal_squares: float) -> float:
        """The variance of the quadratic form."""
        pairs = 2 * np.sum(self.spectrum**2) * off_diagonal_squares
        return float(pairs + self.variance * diagonal @ diagonal)

    def form_third_cumulant(self, form: Array, trace_of_cube: float) -> float:
        """The third cumulant of the quadratic form, by which rows its terms have in common."""
        diagonal = form.diagonal()
        cubes = np.sum(diagonal**3)
        own_and_pairs = diagonal @ np.einsum("ij,ij->i", form, form) - cubes
        triangles = trace_of_cube - 3 * own_and_pairs - cubes
        return float(
            8 * np.sum(self.spectrum**3) * triangles
            + 4 * self.skew * (_sum_of_cubes(form) - cubes)
            + 6 * self.lopsided * (diagonal @ form @ diagonal - cubes)
            + 12 * self.mixed * own_and_pairs
            + self.third * cubes
        )


def _sum_of_cubes(matrix: Array) -> float:
    return float(np.vdot(matrix * matrix, matrix))


class ScoreTest:
    """Tests of kernels against the targets of one set of rows. `targets` has a column or more."""

    def __init__(self, targets: Array, adjustment: Adjustment) -> None:
        targets = targets / np.maximum(np.abs(targets).max(axis=0), np.finfo(float).tiny)
        adjustment = adjustment.following(targets)
        spreads = residuals(targets, adjustment.basis).std(axis=0)
        varies = spreads > _ROUNDING
        self.targets = targets[:, varies] / spreads[varies]
        self.is_possible = bool(varies.any())
        if not self.is_possible:
            return
        sizes = (_errors(self.targets, adjustment.basis) ** 2).sum(axis=1, keepdims=True)
        self.adjustment = adjustment.following(np.sqrt(sizes))
        basis = self.adjustment.basis
        errors = _errors(self.targets, basis)
        errors /= np.sqrt((errors**2).sum(axis=1).mean())
        self.moments = _Moments.of(errors)
        # How much each pair's product of errors varies: its square, smoothed over the covariates.
        covariances = basis @ (basis.T @ (errors @ errors.T) ** 2 @ basis) @ basis.T
        self.pair_spreads = np.sqrt(np.maximum(covariances / covariances.mean(), _LEAST_COVARIANCE))

    def p_values(self, kernels: list[Array]) -> list[float]:
        """One for each kernel that the covariates do not explain. The kernels are overwritten."""
        known, left, followed = self.adjustment.basis, [], []
        for kernel in kernels:
            size = float(np.linalg.norm(kernel))
            if np.linalg.norm(_project(kernel, known)) > _ROUNDING * size:
                left.append((kernel, size))
        if self.adjustment.candidates.size:
            for kernel, _ in left:
                values, vectors = _leading_eigenpairs(kernel)
                is_real = values[:_N_COMPONENTS] > _ROUNDING * values[0]
                followed.append(vectors[:, :_N_COMPONENTS][:, is_real])
        basis = self.adjustment.basis_for(np.hstack(followed)) if followed else known
        found = []
        for kernel, size in left:
            if basis.shape[1] > known.shape[1]:
                _project(kernel, basis[:, known.shape[1] :])
            found.append(self._p_value(kernel, basis, size))
        return found

    def _p_value(self, form: Array, basis: Array, size: float) -> float:
        """`form` is R K R, and `size` the norm of K."""
        n_rows, freedom = len(form), len(form) - basis.shape[1]
        # Less a multiple of R, the form has trace 0. The errors' common size then drops out.
        level = form.trace() / freedom
        form += (level * basis) @ basis.T
        form.flat[:: n_rows + 1] -= level
        left = residuals(self.targets, basis)
        noise = np.sum(left**2) / freedom
        total_squares = float(np.vdot(form, form))
        if total_squares <= (_ROUNDING * size) ** 2 or noise <= _ROUNDING:
            return 1.0
        # Where a view's spread and the errors' both follow the covariates, the mean is not 0.
        own = residuals(form.diagonal(), basis)
        sizes = (_errors(self.targets, basis) ** 2).sum(axis=1)
        statistic = (np.vdot(left, form @ left) - (form.diagonal() - own) @ sizes) / noise

        pooled = self.moments.form_variance(own, total_squares - np.sum(form.diagonal() ** 2))
        form.flat[:: n_rows + 1] = own
        form *= self.pair_spreads
        own, total_squares = form.diagonal(), float(np.vdot(form, form))
        variance = self.moments.form_variance(own, total_squares - own @ own)
        if not variance > 0:
            return 1.0
        weights, counts = _spectrum(form, total_squares)
        third = self.moments.form_third_cumulant(form, counts @ weights**3)
        z = statistic / np.sqrt(max(variance, pooled))
        p = _pearson_tail(z, third / variance**1.5)
        if z > _TAIL:
            spectrum = self.moments.spectrum
            weights, counts = np.outer(weights, spectrum).ravel(), counts.repeat(len(spectrum))
            p = max(p, _saddlepoint_tail(z, weights, counts))
        return max(p, float(np.finfo(float).tiny))


def _spectrum(form: Array, total_squares: float) -> tuple[Array, Array]:
    """Eigenvalues and their multiplicities.

    Those that are not computed count as copies of the smallest that is, with the same sum of
    squares. That makes the tail a little too heavy.
    """
    values = _leading_eigenpairs(form)[0]
    rest = max(total_squares - values @ values, 0)
    smallest = max(abs(values[-1]), _ROUNDING * abs(values[0]))
    return np.r_[values, smallest], np.r_[np.ones(len(values)), rest / smallest**2]


def _pearson_tail(z: float, skewness: float) -> float:
    """P(Z > z) for a standardised chi-squared variable of this skewness, or a normal one."""
    if skewness < 1e-3:
        return float(ndtr(-z))
    freedom = 8 / skewness**2
    return float(chdtrc(freedom, max(freedom + z * np.sqrt(2 * freedom), 0)))


def _saddlepoint_tail(z: float, weights: Array, counts: Array) -> float:
    """P(Z > z) for a standardised weighted sum of chi-squared variables, for z well above 0."""
    weights = weights / np.sqrt(2 * counts @ weights**2)
    point = z + counts @ weights

    def slope(t: float) -> float:  # of the cumulant generating function, less the point
        return counts @ (weights / (1 - 2 * t * weights)) - point

    pole = (1 - 1e-12) / (2 * max(weights.max(), _ROUNDING))
    if slope(pole) <= 0:
        return 0.0
    t = brentq(slope, 0, pole)
    exponent = t * point + counts @ np.log1p(-2 * t * weights) / 2
    curvature = 2 * counts @ (weights / (1 - 2 * t * weights)) ** 2
    root = np.sqrt(2 * exponent)
    return float(ndtr(-root - np.log(t * np.sqrt(curvature) / root) / root))
