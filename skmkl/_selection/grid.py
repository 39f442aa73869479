"""The search of `MultiKernelSVCCV`: every pair of C and p on a user's grid, by any scorer.

Each fold fits the whole grid along one warm-started path. Without folds, a single path on all the
rows is scored by the span estimate. The estimators that pick their own values use `choose_C`.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import rankdata

from .._data.hashing import scramble
from .._fit.fit import Fit, SearchResult, solve_sample
from .._fit.sample import Rows, Sample, build_sample
from .._fit.tasks import Classification, Params
from .._gram.points import weighted_lottery
from .._utils.arrays import Array
from .._utils.threads import on_backend
from .._validation.draws import count_draws, first_copies, near_copy_warnings
from .._validation.error import error_by_folds, error_by_span, optimism_of_choice, plain_weights
from .._validation.held_out import rough, search_sample, span_is_sound

Grid = list[dict[str, float]]  # Each point of a grid has the keys "C" and "p".
# The positions of a fold's training rows, and those of its test rows.
Split = tuple[Array, Array]
# Given the rows and a fold's test positions, it returns a function that scores a fit on those.
FoldScorer = Callable[[Rows, Array], Callable[[Fit], float]]


def search_grid(
    params: Params,
    task: Classification,
    rows: Rows,
    grid: Grid,
    splits: list[Split] | None,
    scorer: FoldScorer,
    may_sample: bool,
    groups: Array | None,
) -> SearchResult:
    """Score each (C, p) of the grid, and return the fit of all the rows at the best one.

    The score is the mean of `scorer` over the `splits` or, if those are None, 1 minus the span
    estimate of the error. With `may_sample`, a large training fold is subsampled, and its test fold
    is not. `groups` has each row's group, if the splitter was given any. Otherwise the resampled
    copies of a row are moved to the same side of each split, and repeated measurements get a
    warning.
    """
    sample = build_sample(params, task, rows)
    task.multiclass(sample.y, sample.weights)  # This refuses a single class before any fold does.
    if splits is None:
        results, optimism = _score_by_span(sample, grid)
    else:
        splits = _with_copies_together(splits, sample) if groups is None else splits
        calls = [(sample, grid, split, scorer, may_sample) for split in splits]
        work = len(splits) * len(grid) * len(sample.y) ** 2
        results, optimism = on_backend(_score_fold, calls, work), 0.0
    attributes = _cv_attributes(grid, np.array(results))
    best = attributes["best_params_"]
    fit = solve_sample(params.with_p(best["p"]), task.at(best["C"]), sample)
    # The bounds hold for every C at once, so their penalty is only for the choice of p.
    nats = np.log(len({point["p"] for point in grid}))
    warnings = near_copy_warnings(sample) if groups is None else ()
    return SearchResult(fit, attributes, nats, optimism=optimism, groups=groups, warnings=warnings)


def _score_by_span(sample: Sample, grid: Grid) -> tuple[list[Array], float]:
    """Score each point of the grid by 1 minus its estimated error rate, for ``cv="span"``.

    Internal folds replace the span where it is unsound, and a large sample is subsampled. Return
    the (2, n_points) array of scores and fit times in a list, as if from a single fold, and the
    estimated selection bias of the best point's error.
    """
    searched, kept = search_sample(sample)
    draws = count_draws(sample.task, sample)[kept]
    # All the candidates must use the same estimate. The least p decides which, since the span is
    # least reliable for sparse weights.
    sparsest = sample.params.with_p(min(point["p"] for point in grid)).weighting
    estimate_error = error_by_span if span_is_sound(searched, sparsest) else error_by_folds
    margins = []

    def score(fit: Fit) -> float:
        estimate = estimate_error(fit, draws)
        margins.append(estimate.row_margins)
        return 1 - estimate.rate

    path = _score_path(sample.params, searched, grid, score)
    return [path], optimism_of_choice(margins, searched, draws, plain_weights(searched))


def _score_fold(
    whole: Sample, grid: Grid, split: Split, scorer: FoldScorer, may_sample: bool
) -> Array:
    """Fit each point of the grid on one split's training rows, and score it on its test rows.

    The result has shape (2, n_points): the scores, and the fit times in seconds. The scores are NaN
    if there is only one class to train on, or no row to test. With `may_sample`, a large training
    set is subsampled, and solved to a looser tolerance.
    """
    rows, params = whole.rows, whole.params
    train, test = (np.arange(len(rows.y))[side] for side in split)
    # A row's factor is the number of times that the split lists it for training.
    sample = whole.reweighted(np.bincount(train, minlength=len(rows.y)))
    if len(np.unique(rows.y[sample.row_weights > 0])) < 2 or not rows.weights[test].any():
        return np.array([np.full(len(grid), np.nan), np.zeros(len(grid))])
    sample = sample.refitted()
    if may_sample:
        drawn = search_sample(sample)[0]
        if drawn.rows is not sample.rows:  # A subsample's fits need only be rough.
            params, sample = rough(params), drawn
    return _score_path(params, sample, grid, scorer(rows, test))


def _score_path(params: Params, sample: Sample, grid: Grid, score: Callable[[Fit], float]) -> Array:
    """Fit each (C, p) of the grid with warm starts, and return the scores and the fit times.

    The result has shape (2, n_points), in the grid's order. The times are in seconds.
    """
    # Go from the largest p to the smallest, with C alternately rising and falling, so that every
    # fit starts from a neighbouring point of the grid.
    ps = sorted({point["p"] for point in grid}, reverse=True)
    sweep = [(-point["p"], point["C"] * (-1) ** ps.index(point["p"])) for point in grid]
    path, fit = np.empty((2, len(grid))), None
    for k in sorted(range(len(grid)), key=sweep.__getitem__):
        started = time.perf_counter()
        fit = solve_sample(params.with_p(grid[k]["p"]), sample.task.at(grid[k]["C"]), sample, fit)
        path[1, k] = time.perf_counter() - started
        path[0, k] = score(fit)
    return path


def _with_copies_together(splits: list[Split], sample: Sample) -> list[Split]:
    """Change the splits so that the copies of one observation are never on both sides.

    Otherwise a test row would be predicted by its own copy. One of each observation's copies is
    chosen as the leader, and the others go wherever a split sends it. The leader is drawn at random
    from the rows' hashes, in proportion to their weights, so a row of weight 2 acts as two rows.
    """
    # `firsts` labels each row with its observation. Identical rows that are several observations
    # are assigned to those in a shuffled order, so that their order in the table has no effect.
    everyone, seed = np.arange(len(sample.inverse)), sample.params.seed
    order = np.random.default_rng(seed).permutation(everyone)
    firsts = np.empty_like(order)
    firsts[order] = order[first_copies(sample.inverse[order], count_draws(sample.task, sample))]
    if (firsts == everyone).all():
        return splits
    test_folds = np.zeros(len(everyone), dtype=np.intp)
    for fold, (_, test) in enumerate(splits, start=1):
        test_folds[test] = fold
    # An observation's rows in one test fold share a ticket. The rows are ranked at random, with
    # probabilities in proportion to their ticket's total weight, and each observation's first row
    # in that ranking is its leader.
    tickets = np.unique(firsts * (len(splits) + 1) + test_folds, return_inverse=True)[1]
    keys = scramble(sample.training.keys.astype(np.uint64)) + scramble(test_folds.astype(np.uint64))
    ranking = weighted_lottery(
        keys, np.bincount(tickets, sample.rows.weights)[tickets] + 1e-300, seed
    )
    labels, winners = np.unique(firsts[ranking], return_index=True)
    leaders = ranking[winners[labels.searchsorted(firsts)]]

    def followers(side: Array) -> Array:
        """Return the rows whose leaders are on this side, each as often as its leader is."""
        return np.repeat(everyone, np.bincount(everyone[side], minlength=len(everyone))[leaders])

    return [(followers(train), followers(test)) for train, test in splits]


def _cv_attributes(grid: Grid, paths: Array) -> dict[str, Any]:
    """Return `cv_results_` and the best point. Ties go to the C nearest to 1, and the least p.

    `paths` has shape (n_folds, 2, n_points), with each fold's scores and then its times to fit. A
    fold with a score that is not finite is left out of the means.
    """
    scores, seconds = paths[:, 0], paths[:, 1]
    usable = np.isfinite(scores).all(axis=1)
    if not usable.any():
        raise ValueError("No fold gave finite scores. Check scoring, and use larger folds.")
    means = scores[usable].mean(axis=0)
    ranks = rankdata(-means.round(12), method="min").astype(np.int32)
    best = min(range(len(grid)), key=lambda k: (ranks[k], abs(np.log(grid[k]["C"])), grid[k]["p"]))
    return {
        "cv_results_": {
            "params": grid,
            **{f"param_{name}": np.array([point[name] for point in grid]) for name in ("C", "p")},
            **{f"split{k}_test_score": row for k, row in enumerate(scores)},
            "mean_test_score": means,
            "std_test_score": scores[usable].std(axis=0),
            "rank_test_score": ranks,
            "mean_fit_time": seconds.mean(axis=0),
        },
        "best_index_": best,
        "best_params_": grid[best],
        "best_score_": float(means[best]),
        "p_": grid[best]["p"],
    }
