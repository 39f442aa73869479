"""The rows that a search looks at, so that only its last fit pays for all of them."""

from dataclasses import replace

import numpy as np

from .._fit.params import Params
from .._fit.sample import Sample, subsample
from .._fit.tasks import Classification, Task
from .._utils.arrays import Array, spread

SEARCH_ROWS = 2048
# A search on slightly fewer rows would save less than the last fit loses in its warm start.
_LEAST_SAVING = 1.5
_LEAST_OF_A_CLASS = 10
# Megabytes for a solver to hold all the rows of a search. With fewer it would take other steps,
# stop elsewhere within its tolerance, and break a near tie between candidates the other way.
LEAST_CACHE = 64


def search_rows(task: Task, y: Array, weights: Array) -> Array | None:
    """About `SEARCH_ROWS` of the distinct rows, of every class; None if they are not many more.

    Rows of features are in the order of their hashes, so an even spread is a random one.
    """
    live = np.flatnonzero(weights)
    if len(live) <= _LEAST_SAVING * SEARCH_ROWS:
        return None
    if not isinstance(task, Classification):
        return live[spread(len(live), SEARCH_ROWS)]
    share, kept = SEARCH_ROWS / len(live), []
    for label in np.unique(y[live]):
        own = live[y[live] == label]
        kept.append(own[spread(len(own), max(round(share * len(own)), _LEAST_OF_A_CLASS))])
    return np.sort(np.concatenate(kept))


def search_sample(params: Params, task: Task, sample: Sample) -> Sample:
    """The sample of the `search_rows`, or else of all the rows."""
    kept = search_rows(task, sample.y, sample.weights)
    if kept is None:
        return _with_room(sample)
    return compact_subsample(params, task, sample, np.flatnonzero(np.isin(sample.inverse, kept)))


def compact_subsample(params: Params, task: Task, sample: Sample, positions: Array) -> Sample:
    """A `subsample` whose Gram has no other rows."""
    return _with_room(_without_idle_rows(subsample(params, task, sample, positions)))


def restricted(sample: Sample, kept: Array) -> Sample:
    """Some of the distinct rows, under the kernels and class weights of all of them."""
    weights = sample.row_weights * np.isin(sample.inverse, kept)
    return _without_idle_rows(replace(sample, row_weights=weights))


def _with_room(sample: Sample) -> Sample:
    gram = sample.gram.with_cache_of_at_least(LEAST_CACHE).for_repeated_use()
    if gram is sample.gram:
        return sample
    return replace(sample, training=replace(sample.training, gram=gram))


def _without_idle_rows(sample: Sample) -> Sample:
    """The given rows of no weight point at some other distinct row, so it serves for no bound."""
    training, live = sample.training, np.flatnonzero(sample.weights)
    positions = np.zeros(len(sample.weights), dtype=np.intp)
    positions[live] = np.arange(len(live))
    training = replace(
        training,
        gram=training.gram.take(live),
        first=training.first[live],
        inverse=positions[training.inverse],
    )
    return replace(sample, training=training)
