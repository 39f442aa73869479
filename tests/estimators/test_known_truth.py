"""Whether the models are any good, on a few of the tables that benchmarks/known_truth.py sweeps."""

import dask.dataframe as dd
import numpy as np
import pytest
import truth
from scipy.stats import gmean

import skmkl
from skmkl._validation.held_out import HeldOutScores

pytestmark = [pytest.mark.no_cover, pytest.mark.filterwarnings("error::UserWarning")]
ONE_OF_EACH_TASK = "normal", "counts", "two classes", "tied times"
CELLS = {"max_exact_rows": 50, "max_cell_size": 64}
# For each kind of Gram: the estimator's parameters, and the limits that are lowered to reach it.
GRAMS = {
    "on demand": ({"cache_size": 0.01}, {}),
    "landmarks": ({"approximation_rank": 100}, {}),
    "cells": ({}, CELLS),
    "sampled cells": ({}, CELLS | {"max_rows_in_cells": 500}),
}
# For each limit on the rows: a value that makes the fit change its method above 300 rows.
THRESHOLDS = {
    "the search's sample": {"search_rows": 200},
    "approximate spans": {"max_exact_span_rows": 300},
    "cells": {"max_exact_rows": 300, "max_cell_size": 64},
    "the pilot's sample": CELLS | {"pilot_rows": 300},
    "sampled cells": CELLS | {"max_rows_in_cells": 300},
}


@pytest.fixture
def lower(set_limits):
    """Lower some limits. The search among neighbours gets few steps, which saves most of a fit."""
    set_limits(relevance_steps=(24, 24))

    return lambda limits: set_limits(**limits)


def assert_sound(table, model):
    """The model is no worse than a constant, keeps the mean or the curve, and covers its share."""
    found = truth.measure(table, model)
    assert found["loss"] <= 1.05 * found["constant"], table.description
    limit = 0.07 if table.target in truth.TIMES else 0.01
    if table.target in truth.CLASSES:
        # Landmarks and cells calibrate on a fifth of the rows, so allow two of its standard errors.
        limit = 0.025 if model.approximation_rank_ is None else (len(table.y) / 5) ** -0.5
    assert found["shift"] <= limit, table.description
    assert found.get("coverage", 0.9) >= 0.83, table.description
    return found


@pytest.mark.parametrize("seed, shape", list(enumerate(truth.SHAPES)))
def test_each_shape_of_table_is_learned_as_well_as_by_ridge_and_boosting(seed, shape):
    ratios = []
    for offset, signal in enumerate(["linear", "curves", "product", "steps"]):
        target = ONE_OF_EACH_TASK[(seed + offset) % 4]
        table = truth.make_table(seed, 250, shape, signal, target)
        found = assert_sound(table, truth.fit_auto(table))
        ratios.append(found["loss"] / min(truth.peer_losses(table).values()))
    assert gmean(ratios) <= 1.03


@pytest.mark.parametrize("seed, target", list(enumerate(truth.TARGETS)))
def test_each_kind_of_target_gets_near_the_truth(seed, target):
    table = truth.make_table(seed, 400, "plain", "curves", target)
    found = assert_sound(table, truth.fit_auto(table))
    assert found["loss"] <= 1.25 * found["truth"]


@pytest.mark.parametrize("shape", truth.SHAPES)
def test_noise_gives_a_constant(shape):
    for seed, target in enumerate(["heavy tails", "four classes"]):
        table = truth.make_table(seed, 200, shape, "none", target)
        assert_sound(table, truth.fit_auto(table))


@pytest.mark.parametrize("gram", GRAMS)
@pytest.mark.parametrize("seed, target", list(enumerate(ONE_OF_EACH_TASK)))
def test_each_kind_of_gram_gives_about_the_exact_loss(gram, seed, target, lower):
    shape = ["few distinct rows", "ties", "levels", "sorted"][(seed + list(GRAMS).index(gram)) % 4]
    table = truth.make_table(seed, 800, shape, "curves", target)
    exact = truth.measure(table, truth.fit_auto(table))["loss"]
    parameters, limits = GRAMS[gram]
    lower(limits)
    assert assert_sound(table, truth.fit_auto(table, **parameters))["loss"] <= 1.08 * exact


def test_a_dask_table_gives_about_the_exact_loss(lower):
    table = truth.make_table(0, 300, "few distinct rows", "steps", "normal")
    exact = truth.measure(table, truth.fit_auto(table))["loss"]
    lower(CELLS)
    model = skmkl.AutoKernelRegressor().fit(dd.from_pandas(table.X, npartitions=3), table.y)
    assert assert_sound(table, model)["loss"] <= 1.03 * exact


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_one_row_beyond_a_threshold_moves_the_loss_little(threshold, lower):
    lower(THRESHOLDS[threshold])
    ratios = []
    for seed, shape in enumerate(["plain", "levels", "gaps", "collinear"]):
        table = truth.make_table(seed, 301, shape, "curves", ONE_OF_EACH_TASK[seed])
        below, above = (truth.fit_auto(own) for own in (table.first(300), table))
        ratios.append(assert_sound(table, above)["loss"] / assert_sound(table, below)["loss"])
    assert gmean(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", ["MultiKernelSVC", "GaussianWidthSVC", "MultiKernelSVR"])
def test_the_papers_estimators_beat_a_constant(name):
    target = "normal" if name == "MultiKernelSVR" else "two classes"
    for seed, shape in enumerate(["few distinct rows", "copies", "rounded twins", "sorted"]):
        found = truth.measure_svm(truth.make_table(seed, 200, shape, "curves", target), name)
        assert found["loss"] < 0.9 * found["constant"]


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_leaving_out_one_of_a_points_rows_agrees_with_refitting(loss, fits):
    """One Newton step was far too kind to a point's only positive row, and so to a large C."""
    rng = np.random.default_rng(0)
    X, y = rng.integers(3, size=(45, 2)), (rng.random(45) < 0.25).astype(int)
    cls = skmkl.MultiKernelSVC if loss == "logistic" else skmkl.MultiKernelSVR
    model = cls(skmkl.kernels.RBF(1.0), loss=loss, C=50, scaling=None, bound=None, tol=1e-8)
    model.fit(X, y)
    fitted = fits[-1]
    scores = HeldOutScores.by_span(fitted, np.bincount(fitted.sample.inverse)).scores[:, 0]
    for merged, row in enumerate(fitted.sample.training.first):
        model.fit(np.delete(X, row, axis=0), np.delete(y, row))
        refitted = model.view_contributions(X[[row]]).sum() + model.intercept_[0]
        assert scores[merged] == pytest.approx(refitted, abs=0.25)
