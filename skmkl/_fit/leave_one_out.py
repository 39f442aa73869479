"""A fit's scores on its training rows, with and without each row."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from .._gram import FeatureSource
from .._solvers.certificate import total_norms
from .._utils.arrays import Array
from ..bounds._span import leave_one_out_shifts, span_estimate, weight_response
from .classes import Contests
from .solve import Fit

SHARPNESS = 8.0


def training_scores(fit: Fit) -> Array:
    """Each problem's f, without its intercept, on every distinct row."""
    gram = fit.scaled.gram
    scores = np.zeros((len(fit.problems), gram.n_rows))
    for row, problem, point, owner in zip(
        scores, fit.problems, fit.points, fit.owners, strict=True
    ):
        others = np.setdiff1d(np.arange(gram.n_rows), problem.rows, assume_unique=True)
        row[problem.rows] = point.scores
        if not (len(others) and owner.weights.any()):
            continue
        if isinstance(gram.source, FeatureSource):
            row[others] = gram.source.forward(gram.kernels, gram.rows[others], point.state.w).sum(
                axis=0
            )
        else:
            row[others] = gram.apply(owner.weights, problem.rows, point.coef, others)
    return scores


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """The span estimate, and each weighted row's leave-one-out margin and share of the weight."""

    estimate: float
    exact: bool
    margins: Array
    shares: Array

    @property
    def smoothed(self) -> float:
        """The estimate with a soft threshold: less noisy, for ranking many close candidates."""
        return float(self.shares @ expit(-SHARPNESS * self.margins))


def _shifts(fit: Fit) -> Iterator[tuple[Array, bool]]:
    """For each problem, how far its rows' scores fall without them, and whether that is exact."""
    recipe = fit.recipe
    p = recipe.p if recipe.l1_ratio is None else 2 - recipe.l1_ratio
    for solution in fit.solutions:
        used = solution.weights != 0
        norms = total_norms(solution.problems, solution.points)[used]
        for problem, point in zip(solution.problems, solution.points, strict=True):
            response = np.zeros((0, len(problem.rows)))
            if fit.learns_weights and point.parts is not None:
                response = weight_response(
                    point.parts, solution.weights[used], norms / problem.importance, p
                )
            yield leave_one_out_shifts(fit.scaled.gram, problem, point, solution.weights, response)


def leave_one_out_rmse(fit: Fit) -> float:
    """The span estimate of a regression's root mean squared error."""
    (problem,), (point,), (shifts, _) = fit.problems, fit.points, next(_shifts(fit))
    residuals = problem.target - (point.scores + fit.intercepts[0] - shifts)
    return float(np.sqrt(np.average(residuals**2, weights=problem.cost)))


def leave_one_out(fit: Fit, contests: Contests, scores: Array | None = None) -> LeaveOneOut:
    """A classifier's estimate. `scores` are the `training_scores`, if the caller has them."""
    sample, exact = fit.scaled.sample, True
    scores = (training_scores(fit) if scores is None else scores) + fit.intercepts[:, None]
    for row, problem, (shifts, whole) in zip(scores, fit.problems, _shifts(fit), strict=True):
        row[problem.rows] -= shifts
        exact = exact and whole
    rows = np.flatnonzero(sample.weights)
    y, scores, shares = sample.y[rows], scores[:, rows], sample.weights[rows] / sample.weights.sum()
    labels = np.array([contests.labels(k, y) for k in range(len(scores))])
    margins = np.where(labels != 0, labels * scores, np.inf).min(axis=0)  # the closest contest
    wrong = margins <= 0 if len(scores) == 1 else contests.decide(scores.T).argmax(axis=1) != y
    return LeaveOneOut(span_estimate(wrong, margins, shares), exact, margins, shares)
