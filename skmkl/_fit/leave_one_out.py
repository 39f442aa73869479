"""A fit's scores on its training rows, with and without each row."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from .._gram.functions import KernelExpansion
from .._gram.sums import KernelSums, stacked_coef
from .._solvers.certificate import total_norms
from .._solvers.machines import Machines
from .._solvers.records import Solution
from .._solvers.solve import Weighting
from .._solvers.span import weight_response
from .._utils.arrays import Array
from .result import Fit

_SHARPNESS = 8.0
_FEW_PROBLEMS = 3
# A left-out margin below this share of the row's own term is lost in the error of that term.
_RESOLUTION, _MAX_UNRESOLVED = 0.05, 0.25


def _on_parts_of_exact_kernels(fit: Fit) -> bool:
    first = fit.functions[0]
    return isinstance(first, KernelExpansion) and len(first.rows) < fit.gram.n_rows


def training_scores(fit: Fit) -> Array:
    """Each problem's f, without its intercept, on every distinct row."""
    everyone = np.arange(fit.gram.n_rows)
    if len(fit.problems) > _FEW_PROBLEMS and _on_parts_of_exact_kernels(fit):
        sums = KernelSums(fit.weights[:, fit.usable], stacked_coef(fit.functions))
        return sums.evaluate(
            lambda weights, rows, columns: fit.gram.combine(weights, rows, everyone[columns]),
            len(everyone),
            fit.gram.resources,
        )
    scores = np.zeros((len(fit.problems), len(everyone)))
    for row, function, iterate in zip(scores, fit.functions, fit.iterates, strict=True):
        row[function.rows] = iterate.scores
        if len(function.rows) < len(everyone) and function.weights.any():
            others = np.setdiff1d(everyone, function.rows, assume_unique=True)
            row[others] = function.scores(others)
    return scores


def _weight_responses(solution: Solution, weighting: Weighting) -> list[Array]:
    """For each problem, how the kernel weights would follow its coefficients."""
    used, responses = solution.weights != 0, []
    norms = total_norms(solution.problems, solution.iterates)[used]
    learned = weighting.by_margin(len(used))
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if learned and iterate.parts is not None:
            shares = norms / problem.importance
            weights = solution.weights[used]
            response = weight_response(iterate.parts, weights, shares, weighting.effective_p)
        responses.append(response)
    return responses


def leave_one_out_scores(fit: Fit, scores: Array | None = None) -> tuple[Array, bool]:
    """The span estimate of each problem's score on each distinct row, had it been left out.

    `scores` are the `training_scores`, if the caller has them. The flag says whether every span
    was computed on the whole system.
    """
    scores = (training_scores(fit) if scores is None else scores) + fit.intercepts[:, None]
    exact, lines = True, iter(scores)
    for solution in fit.solutions:
        problems, iterates, weights = solution.problems, solution.iterates, solution.weights
        spans = [np.zeros(len(problem.rows)) for problem in problems]
        if weights.any():
            responses = _weight_responses(solution, fit.params.weighting)
            spans, whole = Machines(fit.gram, problems).spans(iterates, weights, responses)
            exact = exact and whole
        for problem, iterate, span, line in zip(problems, iterates, spans, lines, strict=False):
            line[problem.rows] -= iterate.coef * np.maximum(span, 0)
    return scores, exact


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """A classifier's results on rows that it is taken not to have seen, and their shares."""

    wrong: Array
    margins: Array
    shares: Array
    exact: bool
    method: str = "span"
    is_resolved: bool = True  # whether the margins stand clear of the method's own error

    @property
    def rate(self) -> float:
        """The weighted share of errors. The smooth part is below one error, and breaks ties."""
        tie_break = self.shares @ expit(-5 * self.margins) / len(self.margins)
        return float(self.shares @ self.wrong + tie_break)

    @property
    def smoothed(self) -> float:
        """The rate with a soft threshold: less noisy, for ranking many close candidates."""
        return float(self.shares @ expit(-_SHARPNESS * self.margins))


def leave_one_out_error(fit: Fit, scores: Array | None = None) -> ErrorEstimate:
    """The span estimate of a classifier's error."""
    sample, multiclass = fit.sample, fit.multiclass
    seen = training_scores(fit) if scores is None else scores
    scores, exact = leave_one_out_scores(fit, seen)
    rows = np.flatnonzero(sample.weights)
    if len(rows) < len(sample.y):
        seen, scores = seen[:, rows], scores[:, rows]
    y, shares = sample.y[rows], sample.weights[rows] / sample.weights.sum()
    margins = multiclass.margins(scores.T, y)
    wrong = margins <= 0
    if len(scores) > 1:  # a row that wins all its problems is right, and needs no vote
        wrong[wrong] = multiclass.predict(scores[:, wrong].T) != y[wrong]
    own_terms = multiclass.margins(seen.T + fit.intercepts, y) - margins
    unresolved = shares @ (np.abs(margins) < _RESOLUTION * own_terms)
    return ErrorEstimate(wrong, margins, shares, exact, is_resolved=unresolved <= _MAX_UNRESOLVED)
