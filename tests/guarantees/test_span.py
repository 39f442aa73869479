"""The span estimate, against leaving rows out one by one."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import LOSSES, blobs
from pytest import approx
from scipy.special import expit
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl._data.schema import TableSchema
from skmkl._fit.sample import Rows, build_sample
from skmkl._fit.tasks import Classification, Params
from skmkl._validation.error import optimism_of_choice
from skmkl.kernels import RBF

pytestmark = pytest.mark.no_cover


def single(**options):
    return MultiKernelSVC([RBF(0.3)], **{"scaling": None, "tol": 1e-8, **options})


def left_out(model, X, y, method="predict"):
    return cross_val_predict(
        clone(model).set_params(bound=None), X, y, cv=LeaveOneOut(), method=method
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("rank", [None, 50])
def test_exact_for_the_squared_error(fit_intercept, rank):
    X, y = blobs(50)
    model = single(loss="squared_error", fit_intercept=fit_intercept)
    margins = (2 * y - 1) * left_out(model, X, y, "decision_function")
    expected = (margins <= 0).mean() + expit(-5 * margins).mean() / 50
    assert model.set_params(approximation_rank=rank).fit(X, y).bounds_.span == approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_close_on_average_for_every_loss(loss):
    misses = []
    for n_classes, multi_class in [(2, "ovo"), (3, "ovo"), (3, "ovr")]:
        X, y = blobs(48, n_classes)
        model = single(loss=loss, multi_class=multi_class, C=3, tol=1e-4)
        misses.append(model.fit(X, y).bounds_.span - (left_out(model, X, y) != y).mean())
    assert np.abs(misses).mean() < 2 / 48


@pytest.mark.parametrize("p", [1, 2])
def test_close_when_the_weights_respond(p):
    X, y = blobs(60)
    model = MultiKernelSVC([RBF(0.05), RBF(0.5), "linear"], p=p)
    assert model.fit(X, y).bounds_.span == approx((left_out(model, X, y) != y).mean(), abs=3.2 / 60)


def test_twins_do_not_flatter_it():
    X, y = blobs(50)
    twice = single(C=5).fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert twice.bounds_.span == approx(single(C=10).fit(X, y).bounds_.span)


def test_neighbourhoods_approximate_it_and_say_so(set_limits):
    X, y = blobs(500)
    model = MultiKernelSVC([RBF(2.0)], C=10)
    exact = model.fit(X, y).bounds_
    set_limits(max_exact_span_rows=200)
    rough = model.fit(X, y).bounds_
    assert (exact.span_is_approximate, rough.span_is_approximate) == (False, True)
    assert rough.span == approx(exact.span, abs=0.04) and "approximated" in str(rough)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_rows_that_are_all_at_their_bound_do_not_flatter_it(fit_intercept):
    X, y = blobs(40)[0], np.arange(40) % 2
    model = MultiKernelSVC([RBF(30.0)], scaling=None, C=0.01, fit_intercept=fit_intercept).fit(X, y)
    assert (np.abs(model.dual_coef_) == 0.01).all()
    assert model.bounds_.span > 0.35


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("rank", [None, 30])
@pytest.mark.parametrize(("loss", "C"), [("hinge", 0.01), ("hinge", 100), ("logistic", 100)])
def test_a_kernel_that_only_memorises_finds_nothing_in_noise(
    n_classes, fit_intercept, rank, loss, C
):
    X, y = np.random.default_rng(0).normal(size=(60, 100)), np.arange(60) % n_classes
    options = {"fit_intercept": fit_intercept, "approximation_rank": rank, "n_draws": 2}
    model = MultiKernelSVC([RBF(0.2)], loss=loss, C=C, **options).fit(X, y)
    assert model.bounds_.span > 0.85 - 1 / n_classes


def test_the_search_for_a_width_finds_nothing_in_wide_noise():
    X, y = np.random.default_rng(0).normal(size=(60, 300)), np.arange(60) % 2
    assert GaussianWidthSVC().fit(X, y).bounds_.span > 0.35


def test_the_span_of_a_chosen_width_allows_for_the_choice():
    spans = []
    for seed in range(20):
        X = np.random.default_rng(seed).normal(size=(100, 10))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best width")
            spans.append(GaussianWidthSVC(n_draws=2).fit(X, np.arange(100) % 2).bounds_.span)
    assert np.mean(spans) > 0.45


def optimism(margins, class_weights=1.0, sample_weights=1.0):
    """Return the optimism of a choice among some candidates' margins on 400 rows."""
    X, y, params = np.arange(400.0)[:, None], np.zeros(400, dtype=int), Params([RBF(1.0)])
    rows = Rows(X, y, sample_weights * np.ones(400), TableSchema(1))
    sample = build_sample(params, Classification(classes=np.arange(2)), rows, store=False)
    sample = replace(sample, row_weights=class_weights * rows.weights)
    return optimism_of_choice(list(margins[:, sample.training.first]), sample, np.ones(400))


def test_equal_candidates_have_no_optimism_and_unrelated_ones_that_of_their_minimum():
    tables = np.random.default_rng(0).choice([-1.0, 1.0], size=(20, 50, 400))
    assert optimism(tables[0, [0] * 5]) == approx(0, abs=1e-9)
    # The least of 50 errors on 200 rows is 2.25 standard errors too low, and pairs add 1.5 ** 0.5.
    found = [optimism(margins) for margins in tables]
    assert np.mean(found) == approx(2.25 * 0.5 / 200**0.5 * 1.5**0.5, rel=0.08)


def test_the_optimism_is_that_of_the_plain_error_rate():
    """Heavy rows decide the choice, but they are too few to move the error rate by much."""
    tables = np.random.default_rng(0).choice([-1.0, 1.0], size=(10, 50, 400))
    tables[:, :, 20:] = 1
    weights = np.where(np.arange(400) < 20, 19.0, 1.0)
    weighted = np.mean([optimism(margins, sample_weights=weights) for margins in tables])
    plain = np.mean([optimism(margins, class_weights=weights) for margins in tables])
    assert plain == approx(weighted / 10, rel=0.15)
