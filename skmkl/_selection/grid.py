"""C and p from a grid, by folds or by the span estimate."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from .._data.hashing import scramble
from .._fit.fit import Fit, SearchResult, fit
from .._fit.sample import Rows, Sample, build_sample, subsample
from .._fit.tasks import Classification, Params
from .._utils.arrays import Array
from .._validation.draws import count_draws, first_copies, near_copy_warnings
from .._validation.error import error_estimator, optimism_of_choice, plain_weights
from .._validation.held_out import Validation, compact_subsample, rough, search_rows

Grid = list[dict[str, float]]
FoldScorer = Callable[[Rows, Array], Callable[[Fit], float]]
"""Given the rows and a fold's test positions, a function that scores a fit on them."""


def search_grid(
    params: Params,
    task: Classification,
    rows: Rows,
    grid: Grid,
    splits: list | None,
    scorer: FoldScorer,
    may_sample: bool,
    moves_copies: bool,
) -> SearchResult:
    """The fit on all the rows at the best point. Without splits, `bounds_.span` chooses it.

    With `may_sample`, a large fold trains on some of its rows, and still tests on all of its own.
    With `moves_copies`, the copies that are one draw go to the same side of each split.
    """
    sample = build_sample(params, task, rows)
    task.multiclass(sample.y, sample.weights)  # refuses a single class before any fold does
    quiet = replace(params, report=None)
    optimism = 0.0
    if splits is None:
        # All the candidates are judged in one way, and the sparsest weights decide which.
        sparsest = quiet.with_p(min(point["p"] for point in grid))
        validation = Validation.for_search(sparsest, task, sample)
        part = validation.sample
        estimate = error_estimator(sparsest, part, validation.draws)
        margins = []

        def score(fitted: Fit) -> float:
            found = estimate(fitted)
            margins.append(found.row_margins)
            return 1 - found.rate

        results = [_score_path(quiet, task, part, grid, score)]
        optimism = optimism_of_choice(margins, plain_weights(part), validation.draws, params.seed)
    else:
        if moves_copies:
            splits = _with_copies_together(splits, task, sample, params.seed)
        calls = [(quiet, task, sample, grid, split, scorer, may_sample) for split in splits]
        results = params.resources.on_backend(_score_fold, calls)
    attributes = _summarise(grid, np.array(results))
    final = fit(params.with_p(attributes["p_"]), task.at(attributes["C_"]), sample)
    n_norms = len({point["p"] for point in grid})
    warnings = near_copy_warnings(sample, len(task.classes)) if moves_copies else ()
    return SearchResult(
        final, attributes, description_length=np.log(n_norms), optimism=optimism, warnings=warnings
    )


def _with_copies_together(splits: list, task: Classification, sample: Sample, seed: int) -> list:
    """Send the rows of each draw wherever a split sends one of them, which is chosen at random.

    The choice follows the rows' weights and values, so a row of weight 2 acts as two rows would.
    """
    everyone = np.arange(len(sample.inverse))
    order = np.random.default_rng(seed).permutation(everyone)
    firsts = np.empty_like(order)
    firsts[order] = order[first_copies(sample.inverse[order], count_draws(task, sample))]
    if (firsts == everyone).all():
        return splits
    test_folds = np.full(len(everyone), -1)
    for fold, (_, test) in enumerate(splits):
        test_folds[test] = fold
    # A lottery by weight: each draw takes the fold whose rows there have the least ticket.
    _, entries = np.unique(np.c_[firsts, test_folds], axis=0, return_inverse=True)
    masses = np.bincount(entries.ravel(), sample.rows.weights)[entries.ravel()]
    salts = scramble(np.uint64(seed) + (test_folds + 1).astype(np.uint64))
    chances = (scramble(sample.training.keys.astype(np.uint64) + salts) + 1.0) / 2**64
    by_ticket = np.lexsort((-np.log(chances) / (masses + 1e-300), firsts))
    leaders = by_ticket[np.searchsorted(firsts[by_ticket], firsts)]

    def followers(part: Array) -> Array:
        return np.repeat(everyone, np.bincount(everyone[part], minlength=len(everyone))[leaders])

    return [(followers(train), followers(test)) for train, test in splits]


def _score_fold(
    params: Params,
    task: Classification,
    whole: Sample,
    grid: Grid,
    split: tuple,
    scorer: FoldScorer,
    may_sample: bool,
) -> Array:
    rows = whole.rows
    train, test = (np.arange(len(rows.y))[part] for part in split)
    weights = task.weigh(rows.y, rows.subset(train).weights)
    if len(np.unique(rows.y[weights > 0])) < 2 or not rows.weights[test].any():
        return np.array([np.full(len(grid), np.nan), np.zeros(len(grid))])
    kept = search_rows(task, whole.y, np.bincount(whole.inverse, weights)) if may_sample else None
    if kept is None:
        sample = subsample(params, task, whole, rows.subset(train))
    else:
        some = train[np.isin(whole.inverse[train], kept)]
        params, sample = rough(params), compact_subsample(params, task, whole, some)
    return _score_path(params, task, sample, grid, scorer(rows, test))


def _snake_order(grid: Grid) -> list[int]:
    """Each p sweeps C in turn up and down, so that every point follows a neighbour."""
    order = []
    for turn, p in enumerate(sorted({point["p"] for point in grid}, reverse=True)):
        row = [k for k, point in enumerate(grid) if point["p"] == p]
        order += sorted(row, key=lambda k: grid[k]["C"], reverse=turn % 2 == 1)
    return order


def _score_path(
    params: Params, task: Classification, sample: Sample, grid: Grid, score: Callable[[Fit], float]
) -> Array:
    """Each point's score, and the seconds of its fit."""
    scores, seconds, last = np.empty(len(grid)), np.empty(len(grid)), None
    for k in _snake_order(grid):
        started = time.perf_counter()
        last = fit(params.with_p(grid[k]["p"]), task.at(grid[k]["C"]), sample, start=last)
        seconds[k] = time.perf_counter() - started
        scores[k] = score(last)
    return np.array([scores, seconds])


def _summarise(grid: Grid, results: Array) -> dict[str, Any]:
    scores, times = results[:, 0], results[:, 1]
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
            "mean_fit_time": times.mean(axis=0),
        },
        "best_index_": best,
        "best_params_": grid[best],
        "best_score_": float(means[best]),
        "C_": grid[best]["C"],
        "p_": grid[best]["p"],
    }
