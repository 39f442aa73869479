"""The kernel score test: do rows that are alike in a view have residuals that are alike?

With r the residuals of the targets and K the view's kernel, both less what the covariates explain,
the statistic is the quadratic form ``sum_ij K_ij <r_i, r_j>``. Its null distribution is that of
independent errors whose variance may follow the covariates. `ScoreTest` computes the statistic, and
approximates that distribution from the moments of the errors and the eigenvalues of the kernel.

`Adjustment` holds what the covariates explain, as an orthonormal basis of functions of them. It
starts with their linear effects. Curves, steps and products join it by forward selection: first
those that are correlated with the targets, and then with a view. A confounder has to shape both,
so it is missed only if it is faint in both.

The false positive rates in the comments are at the level 0.05 unless stated, and come from
simulated studies of about 100 rows that are hard for the step in question.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth
from scipy.optimize import brentq, minimize
from scipy.special import chdtrc, ndtr
from scipy.stats import rankdata

from .._data.targets import Outcomes
from .._solvers.cox import RiskSets
from .._utils.arrays import Array, evenly_spaced

# A test needs this many rows beyond those that the covariates' linear effects use up.
MIN_FREEDOM = 8
# This many of a kernel's eigenvalues are computed, by this many steps of subspace iteration.
_N_EIGENVALUES = 16
_N_ITERATIONS = 3
# Functions of the covariates are also adjusted for if they predict one of this many principal
# components of the view. If a confounder has only a weak effect on the target, that lowers the
# false positive rate from 35% to 2%.
_N_COMPONENTS = 6
# The smoothed variance of a pair's product of errors is at least this share of the average pair's.
_MIN_PAIR_VARIANCE = 0.01
# Beyond this many standard deviations the tail is also found by a saddlepoint. Three moments alone
# make p-values near 1e-5 five times too small, and that matters among a thousand views.
_TAIL_START = 2.0
# A smaller skewness is raised to this, at which the distribution is as good as normal.
_MIN_SKEWNESS = 1e-3
# What is left of a kernel or a target is rounding error, if it is this small beside the whole.
_ROUNDING = 1e-9
_TINY = float(np.finfo(float).tiny)

# A term joins the basis when its squared t statistic is above this. At 10, noise got in often
# enough to move one p-value in ten by 0.07.
_MIN_EVIDENCE = 15.0
# The basis takes at most this share of the rows' degrees of freedom.
_MAX_BASIS_SHARE = 0.7
# There are about this many candidate products or steps at most. One numeric covariate gets at most
# these numbers of steps, bends and waves: see `_candidates`.
_MAX_OF_A_KIND = 1500
_MAX_STEPS = 128
_N_BENDS = 9
_N_WAVES = 6
# A direction this short, beside its length before a projection, is rounding error.
_BASIS_ROUNDING = 1e-7


class ScoreTest:
    """Tests views' kernels against the targets of one set of rows, given the covariates.

    All that depends only on the targets and the covariates is computed once, here, and `p_value`
    then tests each view. `is_possible` is False if the covariates explain the targets entirely, or
    leave too few rows. No view can be tested then.
    """

    def __init__(self, targets: Array | Outcomes, adjustment: "Adjustment") -> None:
        """Adjust the targets for the covariates, and estimate the moments of their errors.

        `targets` has a column for each class or numeric target. Survival outcomes are first
        replaced by their martingale residuals. `adjustment` holds a basis of the covariates' linear
        effects on the same rows, and some candidate nonlinear terms. The candidates that predict
        the targets, or the size of their errors, are added to the basis.

        To allow for heteroscedastic errors e, ``pair_scales[i, j]`` estimates the standard
        deviation of <e_i, e_j> from the covariates of rows i and j, relative to an average pair.
        """
        has_rows = adjustment.freedom >= MIN_FREEDOM
        if isinstance(targets, Outcomes):
            targets, adjustment = _martingale_residuals(targets, adjustment)
        # Scale each column to at most 1, so that a fixed threshold can tell its residuals from
        # rounding error. Drop the columns that the covariates explain entirely, and scale the
        # others to a residual variance of 1, so that they count equally.
        targets = targets / np.maximum(np.abs(targets).max(axis=0), _TINY)
        adjustment = adjustment.extended_for(targets)
        scales = _residuals(targets, adjustment.basis).std(axis=0)
        varies = scales > _ROUNDING
        self.targets = targets[:, varies] / scales[varies]
        self.is_possible = has_rows and varies.any()
        if not self.is_possible:
            return
        # Also adjust for the terms that predict the size of the errors. That lowers the false
        # positive rate from 12% to 3%.
        sizes = np.linalg.norm(_errors(self.targets, adjustment.basis), axis=1, keepdims=True)
        self.adjustment = adjustment.extended_for(sizes)
        basis = self.adjustment.basis
        errors = _errors(self.targets, basis)
        errors /= np.sqrt((errors**2).sum(axis=1).mean())
        self.moments = _ErrorMoments(errors)
        # The variance of <e_i, e_j>, for the errors of two rows, is estimated by its square,
        # smoothed by a regression on both rows' covariates. Where the noise depends on the
        # covariates, this lowers the false positive rate from 19% to 3%.
        variances = basis @ (basis.T @ (errors @ errors.T) ** 2 @ basis) @ basis.T
        self.pair_scales = np.sqrt(np.maximum(variances / variances.mean(), _MIN_PAIR_VARIANCE))

    def p_value(self, grams: list[Array]) -> float | None:
        """Return the p-value of one view, from the Grams of its kernels on the test's rows.

        The covariates are projected out of each Gram, in place. Each kernel is then tested, and the
        p-values are combined by Simes' rule. The result is None if the covariates explain all the
        Grams, so that nothing is left to test.
        """
        basis = self.adjustment.basis
        unexplained = []
        for gram in grams:
            # What the projection leaves of a Gram is rounding error, if its norm is below this
            # floor.
            floor = _ROUNDING * np.linalg.norm(gram)
            if np.linalg.norm(_project(gram, basis)) > floor:
                unexplained.append((gram, floor))
        if not unexplained:
            return None
        # A nonlinear function of the covariates that affects the view can be a confounder, even if
        # its effect on the targets is too weak to detect. So the candidate terms that predict the
        # view's principal components are projected out too.
        if self.adjustment.candidates.size:
            components = np.hstack([_principal_components(gram) for gram, _ in unexplained])
            basis = self.adjustment.extended_for(components).basis
        if (added := basis[:, self.adjustment.basis.shape[1] :]).size:
            unexplained = [(_project(gram, added), floor) for gram, floor in unexplained]
        p_values = np.sort([self._test(gram, basis, floor) for gram, floor in unexplained])
        # Simes' rule, min_k(p_(k) * m / k) for m sorted p-values, suits positively correlated tests
        # such as those of one view's kernels.
        return float(np.min(p_values * len(p_values) / np.arange(1, len(p_values) + 1)))

    def _test(self, form: Array, basis: Array, floor: float) -> float:
        """Return the p-value of one kernel K, from the statistic ``sum_ij K_ij <r_i, r_j>``.

        `basis` has orthonormal columns B, which span the functions of the covariates to adjust for.
        With the projection R = I - B B', the residuals are ``r = R @ self.targets``. `form` is R K
        R, and is overwritten. A norm of `form` below `floor` is rounding error, and gives a p-value
        of 1.

        The statistic is standardised by its null mean and variance, for independent errors. The
        p-value is the tail of a chi-squared distribution with the same skewness. Far in the tail, a
        saddlepoint approximation is used if it gives a larger p-value.
        """
        freedom = len(form) - basis.shape[1]
        # Subtract a multiple of R to make the trace 0. For errors of equal variance, the statistic
        # then has mean 0, whatever that variance is.
        shift = form.trace() / freedom
        form += (shift * basis) @ basis.T
        np.fill_diagonal(form, form.diagonal() - shift)
        residuals = _residuals(self.targets, basis)
        # This estimates the variance of a row's error, summed over the targets.
        noise = np.sum(residuals**2) / freedom
        if np.linalg.norm(form) <= floor or noise <= _ROUNDING:
            return 1.0
        # If the form's diagonal and the errors' variance both depend on the covariates, the null
        # mean is not 0. So subtract the contribution of the part of the diagonal that the
        # covariates explain. That lowers the false positive rate from 8% to 3%.
        diagonal = _residuals(form.diagonal(), basis)
        mean = (form.diagonal() - diagonal) @ (_errors(self.targets, basis) ** 2).sum(axis=1)
        statistic = (np.vdot(residuals, form @ residuals) - mean) / noise

        # Compute the null variance twice: for errors of equal variance, and then with each pair (i,
        # j) scaled by `pair_scales`, the relative standard deviation of <e_i, e_j> given the
        # covariates.
        np.fill_diagonal(form, diagonal)
        pooled_variance = self.moments.variance(form)
        form *= self.pair_scales
        variance = self.moments.variance(form)
        if not variance > 0:
            return 1.0
        # `pair_scales` can underestimate the noise of low-noise rows. Without the pooled variance
        # as a floor, a view that varies only among those rows gave 0.3% of p-values below 0.001.
        z = statistic / np.sqrt(max(variance, pooled_variance))
        values, counts = _spectrum(form)
        skewness = self.moments.third_cumulant(form, counts @ values**3) / variance**1.5
        p = _pearson_tail(z, skewness)
        if z > _TAIL_START:
            # For normal errors the form is a weighted sum of chi-squared variables. The weights are
            # its eigenvalues times those of the errors' covariance.
            weights = np.outer(values, self.moments.spectrum)
            p = max(p, _saddlepoint_tail(z, weights.ravel(), counts.repeat(weights.shape[1])))
        return max(p, _TINY)


def _residuals(values: Array, basis: Array) -> Array:
    """Return the least-squares residuals of `values` on the orthonormal columns of `basis`."""
    return values - basis @ (basis.T @ values)


def _errors(targets: Array, basis: Array) -> Array:
    """Estimate the targets' errors, as residuals on an orthonormal `basis` / sqrt(1 - leverage).

    A residual's variance is only 1 - leverage times that of the error, and the division corrects
    for this. Where the noise depends on the covariates, the correction lowers the test's false
    positive rate from 5% to 3%.
    """
    leverages = np.minimum((basis**2).sum(axis=1, keepdims=True), 1 - 1e-6)
    return _residuals(targets, basis) / np.sqrt(1 - leverages)


def _project(gram: Array, basis: Array) -> Array:
    """Project the orthonormal columns B of `basis` out of a Gram K, in place, and return it.

    The result is R K R, where R = I - B B'. It is computed as K - B H' - H B', with H = K B - B (B'
    K B) / 2, so that only one matrix product has a result as large as K.
    """
    half = gram @ basis
    half -= basis @ (basis.T @ half) / 2
    gram -= np.hstack([basis, half]) @ np.hstack([half, basis]).T
    return gram


def _leading_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Estimate a symmetric matrix's eigenvalues of largest absolute value, and their vectors.

    They are found by subspace iteration from a fixed random start, and sorted by decreasing
    absolute value. scikit-learn's `randomized_range_finder` would take twice as long on 100 rows.
    That matters because this runs up to four times for each view, and there may be thousands of
    views.
    """
    images = matrix @ np.random.default_rng(0).normal(size=(len(matrix), _N_EIGENVALUES))
    for _ in range(_N_ITERATIONS):
        basis = np.linalg.qr(images)[0]
        images = matrix @ basis
    values, rotation = np.linalg.eigh(basis.T @ images)
    order = np.argsort(-np.abs(values))
    return values[order], basis @ rotation[:, order]


def _principal_components(gram: Array) -> Array:
    """Return a centred Gram's leading eigenvectors as columns, except those of eigenvalue ~0."""
    values, vectors = _leading_eigenpairs(gram)
    return vectors[:, np.flatnonzero(values[:_N_COMPONENTS] > _ROUNDING * values[0])]


def _spectrum(form: Array) -> tuple[Array, Array]:
    """Return a symmetric matrix's eigenvalues and their multiplicities, approximately.

    Only the leading eigenvalues are computed, and each has multiplicity 1. The rest are represented
    by one positive value, the smallest absolute value among those computed. Its multiplicity, which
    may be fractional, makes the sum of squared eigenvalues equal the squared Frobenius norm. For
    the quadratic form in this matrix, that gives a slightly heavier tail, and so a conservative
    p-value.
    """
    values, _ = _leading_eigenpairs(form)
    rest = max(np.vdot(form, form) - values @ values, 0)
    smallest = max(abs(values[-1]), _ROUNDING * abs(values[0]))
    return np.append(values, smallest), np.append(np.ones(len(values)), rest / smallest**2)


def _pearson_tail(z: float, skewness: float) -> float:
    """Return P(Z > z) for a standardised chi-squared variable of this skewness.

    This is ``scipy.stats.pearson3.sf``, whose overhead would add a tenth to a small view's test.
    """
    # With k degrees of freedom, the mean is k, the variance 2 k and the skewness sqrt(8 / k).
    freedom = 8 / max(skewness, _MIN_SKEWNESS) ** 2
    return float(chdtrc(freedom, max(freedom + z * np.sqrt(2 * freedom), 0)))


def _saddlepoint_tail(z: float, weights: Array, counts: Array) -> float:
    """Return P(Q > mean(Q) + z * sd(Q)) for large z, by a saddlepoint approximation.

    Q is ``sum_k weights[k] * X_k``, for independent chi-squared variables X_k of ``counts[k]``
    degrees of freedom. Its cumulant generating function is
    ``G(t) = -counts @ log(1 - 2 * t * weights) / 2``. The saddlepoint t solves G'(t) = mean(Q) + z
    * sd(Q), and Barndorff-Nielsen's formula gives the tail from G(t) and G''(t).
    """
    # Q now has variance 1, and its mean is ``counts @ weights``.
    weights = weights / np.sqrt(2 * counts @ weights**2)
    point = z + counts @ weights

    def slope(t: float) -> float:
        """Return G'(t) less the point, which is 0 at the saddlepoint."""
        return counts @ (weights / (1 - 2 * t * weights)) - point

    # G is finite only below this t. If its slope never reaches the point, neither does Q.
    pole = (1 - 1e-12) / (2 * max(weights.max(), _ROUNDING))
    if slope(pole) <= 0:
        return 0.0
    t = brentq(slope, 0, pole)
    root = np.sqrt(2 * t * point + counts @ np.log1p(-2 * t * weights))
    curvature = 2 * counts @ (weights / (1 - 2 * t * weights)) ** 2
    return float(ndtr(-root - np.log(t * np.sqrt(curvature) / root) / root))


class _ErrorMoments:
    """The moments of one row's error, which give those of the statistic under the null.

    A row's error e is a vector, with an entry for each target. It is scaled so that m = |e|^2 has
    mean 1, and S is its covariance. The statistic is ``sum_ij form[i, j] <e_i, e_j>``, over
    independent rows. With the third moments of normal errors in place of the measured ones, a rare
    class gives 0.4% of p-values below 0.001.
    """

    def __init__(self, errors: Array) -> None:
        """Estimate the moments of a row's error e that the statistic's variance and skewness need.

        `errors` has shape (n_rows, n_targets), and is scaled so that m = |e|^2 has mean 1. S is the
        covariance of e, and `spectrum` holds the eigenvalues of S.
        """
        covariance = errors.T @ errors / len(errors)  # This is S.
        excess = (errors**2).sum(axis=1) - 1  # This is m - 1.
        self.spectrum = np.linalg.eigvalsh(covariance)
        self.m_variance = np.mean(excess**2)
        self.m_third = np.mean(excess**3)
        # This is the covariance of m with e'Se.
        self.m_with_form = np.mean(excess * ((errors @ covariance) * errors).sum(axis=1))
        # This is the squared length of the covariance of m with e.
        self.m_with_error = np.sum((excess @ errors / len(errors)) ** 2)
        # This is E[<e, f>^3], where f is another row's error.
        self.pair_third = _sum_of_cubes(errors @ errors.T) / len(errors) ** 2

    def variance(self, form: Array) -> float:
        """Return the variance of ``sum_ij form[i, j] <e_i, e_j>``, for independent rows' errors e.

        `form` is symmetric, so the pairs (i, j) and (j, i) give the same term. For i != j, <e_i,
        e_j> has the variance trace(S^2), where S is the covariance of e, with eigenvalues
        `spectrum`. For i = j, it has the variance of |e|^2, which is `m_variance`.
        """
        on_diagonal = np.sum(form.diagonal() ** 2)
        off_diagonal = np.vdot(form, form) - on_diagonal
        return 2 * np.sum(self.spectrum**2) * off_diagonal + self.m_variance * on_diagonal

    def third_cumulant(self, form: Array, trace_of_cube: float) -> float:
        """Return the third cumulant of ``sum_ij form[i, j] <e_i, e_j>``, which gives its skewness.

        `trace_of_cube` is the trace of ``form @ form @ form``. Expanding the cube gives products of
        three terms <e_i, e_j>. The rows' errors e are independent with mean 0, so a product's
        expectation is 0 if any index occurs only once. The five summands below cover the index
        patterns that contribute, in this order: (ij, jk, ki), (ij, ij, ij), (ii, ij, jj), (ii, ij,
        ij) and (ii, ii, ii). Each multiplies a moment of the errors, from `__init__`, by the sum
        over that pattern of the products of entries of `form`.
        """
        diagonal = form.diagonal()
        cubes = np.sum(diagonal**3)
        diagonal_with_pairs = diagonal @ np.einsum("ij,ij->i", form, form) - cubes
        triangles = trace_of_cube - 3 * diagonal_with_pairs - cubes
        return (
            8 * np.sum(self.spectrum**3) * triangles
            + 4 * self.pair_third * (_sum_of_cubes(form) - cubes)
            + 6 * self.m_with_error * (diagonal @ form @ diagonal - cubes)
            + 12 * self.m_with_form * diagonal_with_pairs
            + self.m_third * cubes
        )


def _sum_of_cubes(matrix: Array) -> float:
    """Return the sum of the entries' cubes, without the slow general power of ``matrix**3``."""
    return float(np.vdot(matrix * matrix, matrix))


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The functions of the covariates that a test adjusts for, and those that may still join them.

    Each function, or term, is a column of its values on the test's rows.
    """

    basis: Array  # Its orthonormal columns span the terms that are adjusted for.
    candidates: Array  # It has a column of length 1 for each term that may join them.
    unexplained: Array  # This is the squared length of each candidate's part outside the basis.

    @classmethod
    def linear(cls, numbers: Array, indicators: Array) -> "Adjustment":
        """Return an adjustment for an intercept and the covariates' linear effects.

        `numbers` has a column for each numeric covariate, and `indicators` a 0/1 column for each
        level of the categorical ones. Nonlinear functions of them are stored as candidates, which
        `extended_for` may later add to the basis.
        """
        numbers, indicators = _standardised(numbers), _standardised(indicators)
        basis = orth(np.column_stack([np.ones(len(numbers)), numbers, indicators]), _BASIS_ROUNDING)
        candidates = _candidates(numbers, indicators)
        return cls(basis, candidates, 1 - ((basis.T @ candidates) ** 2).sum(axis=0))

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom: the number of rows minus the number of basis columns."""
        return self.basis.shape[0] - self.basis.shape[1]

    def extended_for(self, responses: Array) -> "Adjustment":
        """Return a copy whose basis also has the candidate terms that predict some response.

        `responses` has shape (n_rows, n_responses). The candidates are nonlinear functions of the
        covariates, and are added by forward selection. Each step adds the one with the largest
        squared t statistic for any response. Selection stops when that is below `_MIN_EVIDENCE`, or
        when the basis has `_MAX_BASIS_SHARE` times as many columns as rows.
        """
        basis, unexplained = self.basis, self.unexplained
        # Once a response is explained up to rounding, this floor keeps its t statistics small.
        floors = _BASIS_ROUNDING**2 * (responses**2).sum(axis=0) + _TINY
        max_terms = _MAX_BASIS_SHARE * len(basis)
        while unexplained.size and responses.size and basis.shape[1] < max_terms:
            responses = _residuals(responses, basis)
            variances = (responses**2).sum(axis=0) / (len(basis) - basis.shape[1]) + floors
            # For a candidate c and residuals r, t^2 = (c'r)^2 / (var(r) * u). Here u, in
            # `unexplained`, is the squared norm of the part of c that is orthogonal to the basis.
            overlaps = (responses.T @ self.candidates) ** 2 / variances[:, None]
            evidence = overlaps.max(axis=0) / (unexplained + _BASIS_ROUNDING)
            if evidence.max() < _MIN_EVIDENCE:
                break
            term = _residuals(self.candidates[:, evidence.argmax()], basis)
            term /= np.linalg.norm(term)
            basis = np.column_stack([basis, term])
            unexplained = unexplained - (term @ self.candidates) ** 2
        return Adjustment(basis, self.candidates, unexplained)


def _standardised(values: Array) -> Array:
    """Drop the constant columns, and standardise the others to mean 0 and variance 1."""
    values = values[:, (values != values[0]).any(axis=0)]
    # Without this step, the squares in the variance could overflow.
    values = values / np.abs(values).max(axis=0)
    values = values - values.mean(axis=0)
    return values / values.std(axis=0)


def _candidates(numbers: Array, indicators: Array) -> Array:
    """Return nonlinear functions of the covariates that a test may adjust for, as unit columns.

    `numbers` has the standardised numeric covariates, and `indicators` the standardised indicators
    of the categorical ones. The functions include the pairwise products of all those columns, and
    of the numeric covariates' centred ranks. Each numeric covariate x with more than two values
    also gives step functions at its quantiles, x^2, x^3, its rank, hinges max(x - knot, 0), and
    sines and cosines of its rank.
    """
    all_ranks = rankdata(numbers, axis=0) / (len(numbers) + 1)
    terms = [_products(np.hstack([numbers, indicators])), _products(all_ranks - 0.5)]
    n_steps = int(np.clip(_MAX_OF_A_KIND / max(numbers.shape[1], 1), 3, _MAX_STEPS))
    for values, ranks in zip(numbers.T, all_ranks.T, strict=True):
        if len(np.unique(values)) > 2:
            cuts = np.unique(np.quantile(values, np.linspace(0.04, 0.96, n_steps), method="lower"))
            knots = np.unique(np.quantile(values, np.linspace(0.1, 0.9, _N_BENDS)))
            angles = np.pi * np.outer(ranks, np.arange(1, _N_WAVES + 1))
            terms += [values[:, None] > cuts, values**2, values**3, ranks]
            terms += [np.maximum(values[:, None] - knots, 0), np.cos(angles), np.sin(angles)]
    # A column of variance 1 has the length sqrt(n_rows).
    return _standardised(np.column_stack(terms)) / np.sqrt(len(numbers))


def _products(factors: Array) -> Array:
    """Return the product of each pair of columns, or of evenly spaced pairs if there are many."""
    pairs = np.array(np.triu_indices(factors.shape[1], 1))
    left, right = pairs[:, evenly_spaced(pairs.shape[1], _MAX_OF_A_KIND)]
    return factors[:, left] * factors[:, right]


def _martingale_residuals(outcomes: Outcomes, adjustment: Adjustment) -> tuple[Array, Adjustment]:
    """Return the martingale residuals of a Cox model on the covariates, and the adjustment used.

    The residuals, of shape (n_rows, 1), replace survival outcomes as the test's targets. Each is
    the row's event indicator minus its expected number of events. The model's regressors are the
    basis of `adjustment`, after adding the nonlinear candidate terms that predict the outcomes. A
    standard normal prior keeps the coefficients finite even if a category has no events.
    """
    n_rows = len(outcomes.times)
    if not outcomes.events.any():
        return np.zeros((n_rows, 1)), adjustment
    sets = RiskSets(outcomes.times, outcomes.events, np.ones(n_rows))
    adjustment = adjustment.extended_for(sets.martingale_residuals(np.zeros(n_rows))[:, None])
    # The basis has columns of length 1. The prior is meant for terms whose mean square is 1.
    terms = adjustment.basis * np.sqrt(n_rows)

    def objective(effects: Array) -> tuple[float, Array]:
        """Return minus the log posterior of the effects, and its gradient."""
        scores = terms @ effects
        value = sets.losses(scores).sum() + effects @ effects / 2
        return value, effects - sets.martingale_residuals(scores) @ terms

    effects = minimize(objective, np.zeros(terms.shape[1]), jac=True, method="L-BFGS-B").x
    return sets.martingale_residuals(terms @ effects)[:, None], adjustment
