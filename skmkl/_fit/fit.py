"""Solve a task on a sample, and turn the solution into a model.

`solve_sample` learns the kernel weights and the functions, and returns a `Fit`, which still holds
the training rows and their Gram. A `SearchResult` adds whatever was chosen on those rows to reach
that fit. `export_model` keeps of it only what predictions and the fitted attributes need.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._data.containers import take_rows
from .._data.hashing import RowSketch
from .._data.levels import expecting_gaps
from .._data.schema import TableSchema
from .._gram import Export, Gram, SolvedFunction
from .._gram.scaling import ROUNDING
from .._model.absent import ViewImputer, max_anchors
from .._model.hazard import fit_baseline
from .._model.model import Cube, Link, Model, Multiclass, RegressionLink
from .._model.quantiles import QuantileModel, Residuals
from .._model.views import LearnedKernel, Views
from .._solvers.problem import Iterate, Problem, Settings, Solution
from .._solvers.solve import solve_groups, takes_indefinite
from .._utils.arrays import Array, evenly_spaced
from .._utils.progress import show_gap, show_solving, show_stage
from ..bounds._complexity import Estimate
from ..kernels._bank import Joined
from .sample import Rows, Sample
from .tasks import Classification, Params, Regression, Survival, Task

# With more problems than this, it is quicker to score them all at once from shared kernel values.
_FEW_PROBLEMS = 3
# A fit gives at most this many warnings about the data.
_MAX_CAUTIONS = 8


def solve_sample(
    params: Params, task: Task, sample: Sample, start: "Fit | Array | None" = None
) -> "Fit":
    """Learn the kernel weights and each problem's function, to a certified duality gap.

    `start` is a warm start: either a fit of the same rows, or an array of kernel weights. The array
    has a column for each non-constant kernel, and one row, or one for each group of problems that
    share their weights. A start with a different number of such kernels is ignored.
    """
    show_solving()
    problems = task.problems(sample.y, sample.weights)
    groups = [problems] if task.share_weights else [[problem] for problem in problems]
    gram, indefinite = sample.scaled.gram, sample.scaled.indefinite
    if indefinite.any() and not takes_indefinite(gram, problems[0], params.weighting):
        raise ValueError(indefinite_message(sample.views, indefinite))
    settings = Settings(params.tol, params.max_iter, show_gap)
    starts = start.solutions if isinstance(start, Fit) else start
    solutions = solve_groups(
        gram, groups, params.weighting, settings, starts, C=task.cost_factor, max_norm=task.max_norm
    )
    return Fit(params, task, sample, solutions, sample.scaled.scales)


def indefinite_message(views: Views, indefinite: Array) -> str:
    """Return the text of the error or warning about the kernels in the mask `indefinite`."""
    names = [views.kernel_names[m] for m in np.flatnonzero(indefinite)[:5]]
    return (
        f"Kernel {', '.join(map(repr, names))} is not positive semi-definite, so neither the "
        "optimum nor the error rate can be certified. Replace the kernel, or clip its Gram's "
        "negative eigenvalues."
    )


def data_warnings(cautions: tuple[str, ...]) -> list[Warning]:
    """Turn `cautions`, the kernels' messages about suspicious training data, into warnings.

    Only the first `_MAX_CAUTIONS` are kept, and the last of those says how many were omitted.
    """
    texts = list(cautions[:_MAX_CAUTIONS])
    if len(cautions) > _MAX_CAUTIONS:
        texts[-1] += f" ({len(cautions) - _MAX_CAUTIONS} more such warnings are not shown.)"
    return [UserWarning(text) for text in texts]


@dataclass(frozen=True, eq=False)
class Fit:
    """The solved problems of a sample, which still has its training rows and their Gram.

    A `Solution` is one set of kernel weights with the problems that share it. So there is one
    solution for all the problems, or one for each.
    """

    params: Params
    task: Task
    sample: Sample
    solutions: list[Solution]
    scales: Array  # What each kernel was divided by.

    @property
    def usable(self) -> Array:
        """The positions of the non-constant kernels, which are the only ones that a solver sees."""
        return self.sample.scaled.usable

    @cached_property
    def gram(self) -> Gram:
        """The Gram that was solved on: the non-constant kernels, divided by their scales."""
        return self.sample.gram.divided(self.scales).select(self.usable)

    @cached_property
    def problems(self) -> list[Problem]:
        """The problems of all the solutions."""
        return [problem for solution in self.solutions for problem in solution.problems]

    @cached_property
    def iterates(self) -> list[Iterate]:
        """Each problem's final coefficients and scores."""
        return [iterate for solution in self.solutions for iterate in solution.iterates]

    @cached_property
    def intercepts(self) -> Array:
        """Each problem's intercept."""
        return np.array([b for solution in self.solutions for b in solution.intercepts])

    @cached_property
    def weights(self) -> Array:
        """The kernel weights, of shape (n_problems, n_kernels). Constant kernels have 0."""
        weights = np.zeros((len(self.problems), len(self.scales)))
        weights[:, self.usable] = [s.weights for s in self.solutions for _ in s.problems]
        return weights

    @property
    def starting_weights(self) -> Array:
        """The first problem's weights of the non-constant kernels, as a row to start a fit from."""
        return self.weights[:1, self.usable]

    @cached_property
    def functions(self) -> list[SolvedFunction]:
        """Each problem's score function without its intercept, for a Gram to evaluate."""
        solved = zip(self.weights[:, self.usable], self.problems, self.iterates, strict=True)
        return [
            SolvedFunction(weights, problem.rows, it.coef, it.norms, it.parts, it.feature_coef)
            for weights, problem, it in solved
        ]

    def scores(self) -> Array:
        """Return each problem's scores on every distinct row, without its intercept.

        The shape is (n_problems, n_distinct_rows). The solver has scored the rows of each problem.
        The others, such as those of a third class or of a held-out fold, are scored here.
        """
        everyone = np.arange(self.gram.n_rows)
        if len(self.problems) > _FEW_PROBLEMS and len(self.problems[0].rows) < len(everyone):
            return self.gram.scores(self.functions, everyone)
        scores = np.zeros((len(self.problems), len(everyone)))
        for row, function, iterate in zip(scores, self.functions, self.iterates, strict=True):
            row[function.rows] = iterate.scores
            if len(function.rows) < len(everyone) and function.weights.any():
                others = np.setdiff1d(everyone, function.rows, assume_unique=True)
                row[others] = self.gram.scores([function], others)[0]
        return scores

    @cached_property
    def multiclass(self) -> Multiclass:
        """How the classes are split into the binary problems. Only a classifier's fit has this."""
        assert isinstance(self.task, Classification)
        return self.task.multiclass(self.sample.y, self.sample.weights)

    @cached_property
    def indefinite(self) -> Array:
        """A mask of the kernels that have been shown not to be positive semi-definite.

        The evidence is a negative eigenvalue in a small block, found when the kernels were scaled,
        or a value of a' K a for some problem's coefficients a that is too negative to be rounding.
        """
        mask = self.sample.scaled.indefinite.copy()
        traces = (self.sample.scaled.moments.traces / self.scales)[self.usable]
        for iterate in self.iterates:
            rounding = 10 * ROUNDING * traces * (iterate.coef @ iterate.coef)
            mask[self.usable] |= iterate.norms < -rounding
        return mask

    @property
    def C(self) -> float:
        """The task's C or, with `max_norm`, the equivalent C of the first problem.

        The solver meets `max_norm` by rescaling each row's cost, which is C * weight. So the
        equivalent C is (sum of the costs) / (sum of the weights).
        """
        if self.task.max_norm is None:
            return self.task.cost_factor
        problem = self.problems[0]
        return float(problem.cost.sum() / self.sample.weights[problem.rows].sum())

    @property
    def objective(self) -> float:
        """The primal value, summed over the problems."""
        return sum(solution.objective for solution in self.solutions)

    @property
    def gap(self) -> float:
        """The largest relative duality gap. It certifies nothing if a kernel is indefinite."""
        return np.inf if self.indefinite.any() else max(s.gap for s in self.solutions)

    @property
    def n_iter(self) -> int:
        """The most steps that any solution took."""
        return max(solution.n_iter for solution in self.solutions)

    def without_products(self) -> "Fit":
        """Return the fit without each kernel's scores, which a start with cells does not need."""
        return self._with_iterates(lambda _, iterate: replace(iterate, parts=None, state=None))

    def padded_to(self, rows: Array) -> "Fit":
        """Extend this fit's dual coefficients with zeros, to warm-start a fit on more rows.

        For example, a fit that held out a fold can start the fit of all the rows. `rows` are the
        new problems' rows, as positions in the same Gram. The scores and the problems are not
        extended, so the result is valid only as a warm start.
        """

        def padded(problem: Problem, at: Iterate) -> Iterate:
            return replace(at, coef=np.bincount(problem.rows, at.coef, self.gram.n_rows)[rows])

        return self._with_iterates(padded)

    def _with_iterates(self, change: Callable[[Problem, Iterate], Iterate]) -> "Fit":
        """Return the fit with each problem's iterate replaced by ``change(problem, iterate)``."""
        solutions = [
            replace(one, iterates=list(map(change, one.problems, one.iterates)))
            for one in self.solutions
        ]
        return replace(self, solutions=solutions)

    def on_kernels(self, kept: Array, params: Params, sample: Sample) -> "Fit":
        """Return the same solution on a sample whose bank has only some of this fit's kernels.

        `kept` are their positions in this fit's bank, and include every kernel that has weight.
        This drops the unused kernels from a model without solving again.
        """
        positions = self.usable.searchsorted(kept[sample.scaled.usable])
        solutions = [solution.on_kernels(positions) for solution in self.solutions]
        return Fit(params, self.task, sample, solutions, self.scales[kept])


class Rescaling(NamedTuple):
    """An affine map for each problem: model score = factor * solver's score + shift."""

    factors: Array
    shifts: Array


@dataclass(frozen=True, eq=False)
class SearchResult:
    """A final fit, and what was chosen on the training rows to reach it."""

    fit: Fit
    attributes: dict[str, Any] = field(default_factory=dict)  # Such as `p_`, for the estimator.

    # These are for the bounds, and for the estimate of the error.
    description_length: float = 0.0  # The penalty, in nats, that the bounds add for the choice.
    obstacle: str | None = None  # The reason why no bound covers the choice, if none does.
    chaos: Estimate | None = None  # The complexity of the class of kernels that was searched.
    optimism: float = 0.0  # About how far the choice has lowered the span estimate.
    # Where the optimism cannot be estimated, this repeats the whole search on a fold.
    repeat: Callable[[Rows], Fit] | None = None
    # Each row's group, if only the search's splitter was given groups, and not its `Rows`.
    groups: Array | None = None
    notes: tuple[str, ...] = ()

    # These change the model.
    rescaling: Rescaling | None = None  # A calibration, a threshold, or the targets' units.
    residuals: Residuals | None = None  # Held-out residuals, for a regressor's quantiles.
    cube: Cube | None = None  # The way back from the cube root of a skewed target.

    warnings: tuple[Warning, ...] = ()


def export_model(result: SearchResult) -> dict[str, Any]:
    """Return all that a fit adds to an estimator: its fitted attributes, and the `_model`.

    The model holds what predictions need, and no Gram. `result.rescaling`, an affine map such as a
    calibration, is applied to the coefficients and the intercepts. `objective_` and `dual_gap_`
    still describe the problem as it was solved.
    """
    show_stage("storing the model")
    fit, task, sample = result.fit, result.fit.task, result.fit.sample
    show_gap(fit.n_iter, fit.gap)  # Folds may have been solved since, but the bar ends on this fit.
    views, schema = sample.views, sample.rows.schema
    if isinstance(schema, TableSchema) and isinstance(views.kernel, Joined):
        columns = views.kernel.column_groups()
        schema = replace(schema, views=columns, views_may_be_absent=fit.params.missing != "error")
    factors, shifts = result.rescaling or Rescaling(np.ones(len(fit.problems)), np.zeros(1))
    # Multiplying a problem's scores by a factor multiplies their variances by its square.
    variances = _view_variances(fit) * (factors[:, None] / factors.max()) ** 2
    export = sample.training.export(
        fit.functions, fit.weights / fit.scales, sample.row_weights, factors, fit.usable
    )
    weights = fit.weights.mean(axis=0) if len(fit.solutions) > 1 else fit.weights[0].copy()
    attributes = {
        "support_": export.support,
        "dual_coef_": export.coef,
        "kernel_names_": np.array(views.kernel_names, dtype=object),
        "kernel_views_": np.array(views.view_names, dtype=object)[views.view_of],
        "problem_kernel_weights_": fit.weights,
        "kernel_weights_": weights,
        "kernel_scales_": fit.scales,
        "kernel_": LearnedKernel(views.kernel, weights / fit.scales, schema),
        "view_weights_": views.shares(np.bincount(views.view_of, weights)),
        "objective_": fit.objective,
        "dual_gap_": fit.gap,
        "n_iter_": fit.n_iter,
        "solver_": fit.params.weighting.chosen_solver,
        "scaling_": sample.scaling,
    }

    # The link turns scores into predictions, and the sketch is a hash that recognises the training
    # rows.
    link: Link = None
    sketch = None
    if isinstance(task, Classification):
        link, sketch = fit.multiclass, sample.rows.sketch
        attributes["C_"] = fit.C
        attributes["classes_"] = task.classes
        attributes["problems_"] = fit.multiclass.named_pairs(task.classes)
        attributes["class_view_importances_"] = {
            label: views.shares(variances[(fit.multiclass.sides == k).any(axis=0)].sum(axis=0))
            for k, label in enumerate(task.classes.tolist())
        }
    elif isinstance(task, Regression):
        attributes["C_"] = float(task.Cs[0]) if task.targets is None else task.Cs
        quantiles = _quantile_model(fit, export, result.residuals)
        link = RegressionLink(task.loss, quantiles, result.cube)
        # A search may have changed the targets' units, so the sketch leaves the targets out.
        sketch = RowSketch.of(sample.rows.X, np.zeros(len(sample.rows.y), dtype=np.intp))
    elif isinstance(task, Survival):
        attributes["C_"] = fit.C
        rows = fit.problems[0].rows
        risk_sets = task.risk_sets(sample.y[rows], sample.weights[rows])
        scores = fit.iterates[0].scores + fit.intercepts[0]
        link = fit_baseline(risk_sets, scores, task.outcomes.are_durations)

    noise = task.score_noise(sample.y, sample.weights)
    model = Model(
        schema,
        views,
        export.predictor,
        factors * fit.intercepts + shifts,
        link,
        view_importances=views.shares(variances.sum(axis=0)),
        resolution=noise / np.sqrt(np.count_nonzero(sample.weights)),
        row_sketch=sketch,
        imputer=_imputer(fit) if fit.params.missing == "predict_view" else None,
    )
    return schema.attributes() | attributes | result.attributes | {"_model": model}


def _view_variances(fit: Fit) -> Array:
    """Return the variance of each view's contribution to the scores, for the views' importances.

    The shape is (n_problems, n_views), and all the values are divided by the largest. The variances
    are weighted, over each problem's training rows. Row i's own term, coef_i * k(x_i, x_i) for the
    centred kernel k, is left out of its score, so that a view gets no credit for memorising rows.
    The variance with those terms is an upper limit. Under a smooth kernel other rows cancel a large
    term, and leaving it out would credit a view of noise with the residuals.
    """
    views, weights = fit.sample.views, fit.sample.weights
    deviations = np.zeros((len(fit.problems), len(views.view_names)))  # Standard deviations.
    if len(views.view_names) == 1:  # A single view has it all, unless the model is a constant.
        return deviations + fit.weights.any()
    # Centring a kernel needs the weighted row means of its Gram. They are the same for every
    # problem that has all the rows, and may already be known from the scaling of the kernels.
    live, means = np.flatnonzero(weights), fit.sample.scaled.moments.row_means
    if means is not None:
        means = means[np.ix_(fit.usable, live)] * fit.gram.factors[:, None]
    elif sum(len(problem.rows) == len(live) for problem in fit.problems) > 1:
        means = fit.gram.take(live).products(weights[live] / weights.sum())
    for out, problem, function in zip(deviations, fit.problems, fit.functions, strict=True):
        if not function.weights.any():
            continue
        shares = problem.cost / problem.cost.sum()
        known_means = means if len(problem.rows) == len(live) else None
        parts, rows = fit.gram.parts_without_own_terms(function, shares, known_means)
        # `parts` has a row for each kernel that has weight, and those of one view are adjacent.
        view_of = views.view_of[fit.usable[function.weights != 0]]
        used_views, starts = np.unique(view_of, return_index=True)
        shares = problem.cost[rows] / problem.cost[rows].sum()
        out[used_views] = _standard_deviations(np.add.reduceat(parts, starts), shares)
        if function.parts is not None:
            whole = _standard_deviations(np.add.reduceat(function.parts[:, rows], starts), shares)
            out[used_views] = np.minimum(out[used_views], whole)
    return (deviations / (deviations.max() or 1.0)) ** 2


def _standard_deviations(values: Array, shares: Array) -> Array:
    """Return the standard deviation of each row of `values`, under weights that sum to 1."""
    centred = values - (values @ shares)[:, None]
    unit = np.abs(centred).max() or 1.0  # In this unit, squares neither overflow nor vanish.
    return unit * np.sqrt((centred / unit) ** 2 @ shares)


def _imputer(fit: Fit) -> ViewImputer:
    """Return the part of a model that predicts an absent view's contribution from the other views.

    It stores some evenly spaced training rows, the anchors. At prediction time, it regresses the
    absent views' contributions on the other views over those rows.
    """
    sample, views = fit.sample, fit.sample.views
    live = np.flatnonzero(sample.weights)
    chosen = live[evenly_spaced(len(live), max_anchors(len(views.view_names)))]
    anchors = views.kernel.prepare(take_rows(sample.rows.X, sample.training.first[chosen]))
    # The factors give the sum of each view's kernels a variance of 1.
    factors, view_of = np.zeros(len(views.view_of)), views.view_of[fit.usable]
    variances = sample.scaled.moments.variances[fit.usable]
    factors[fit.usable] = 1 / variances / np.bincount(view_of)[view_of]
    weights = sample.weights[chosen] / sample.weights[chosen].mean()
    gives_log_odds = isinstance(fit.task, Classification) and fit.task.loss_type.gives_log_odds
    return ViewImputer(anchors, weights, factors, gives_log_odds)


def _quantile_model(fit: Fit, export: Export, residuals: Residuals | None) -> QuantileModel | None:
    """Return what a regressor needs for `predict_quantiles`, or None without held-out residuals.

    It stores the held-out residuals, their rows, and a version of the learned kernel, which finds
    the rows whose noise should resemble a new row's. Precomputed kernels also give None.
    """
    kernel = fit.sample.views.kernel
    if residuals is None or not isinstance(kernel, Joined):
        return None
    if export.support_rows is not None and np.isin(residuals.rows, export.support).all():
        rows = export.support_rows[export.support.searchsorted(residuals.rows)]  # No second copy.
    else:
        with expecting_gaps():
            rows = kernel.prepare(take_rows(fit.sample.rows.X, residuals.rows))
    # A table's linear kernel gets a smaller scale when the trend is clear. That says nothing about
    # the noise, so each kernel is divided by its variance here, and not by its scale.
    variances = np.where(fit.weights[0] > 0, fit.sample.scaled.moments.variances, 1)
    weights = fit.weights[0] / (fit.weights[0].sum() or 1) / variances
    return QuantileModel.of(kernel, weights, rows, residuals)
