"""The bound from the count of support vectors, against its proof written out plainly."""

from itertools import combinations
from math import comb

import numpy as np
import pytest
from helpers import blobs, gaussians
from pytest import approx
from scipy.optimize import brentq
from scipy.stats import beta, binom
from sklearn.datasets import load_iris, make_moons
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl._guarantees import support
from skmkl._solvers.losses import Hinge
from skmkl.bounds._binomial import compression_limit
from skmkl.bounds._fit_report import GUARANTEES
from skmkl.kernels import RBF

GAMMAS = [0.25, 1.0, 4.0]
X, y = make_moons(200, noise=0.25, random_state=0)


def bank(**options):
    return MultiKernelSVC([RBF(gamma) for gamma in GAMMAS], **options)


def counted(model):
    return model.bounds_.support_bound.n_counted


@pytest.fixture
def comparisons(monkeypatch):
    """The weights t of each reference that was compared with a fit, and what was proved of it."""
    seen, compare = [], support.Reference.compare

    def record(self, t, start):
        seen.append((t, compare(self, t, start)))
        return seen[-1][1]

    monkeypatch.setattr(support.Reference, "compare", record)
    return seen


@pytest.mark.parametrize(("k", "n"), [(0, 10), (3, 20), (47, 398), (600, 1000), (49, 50)])
@pytest.mark.parametrize("nats", [1.0, 3.0, 20.0])
def test_the_limit_solves_the_binomial_form(k, n, nats):
    def excess(e):
        return binom.logsf(k, n, e) - nats - np.log(e * n) - binom.logpmf(k, n, e)

    limit = compression_limit(k, n, nats)
    assert limit == approx(brentq(excess, max(k / n, 1e-9), 1 - 1e-15), abs=1e-9)
    assert k / n < limit < compression_limit(k + 1, n, nats) <= 1


@pytest.mark.parametrize(("k", "n"), [(1, 5), (1, 200), (10, 50), (300, 1000)])
def test_the_limit_holds_for_the_rule_that_picks_the_largest(k, n):
    """A new number is among the k largest with a chance whose law is Beta(k, n - k + 1)."""
    for delta in 0.5, 0.05, 1e-6:
        assert beta.sf(compression_limit(k, n, -np.log(delta)), k, n - k + 1) <= delta


def test_the_guarantees_share_delta():
    assert sum(GUARANTEES.values()) == 1


@pytest.mark.parametrize("seed", range(10))
def test_the_least_intercept_by_enumeration(seed):
    rng = np.random.default_rng(seed)
    signs, copies = np.r_[1.0, -1, rng.choice([-1, 1], 4)], rng.integers(1, 3, 6).astype(float)
    scores, grid = rng.integers(-8, 9, 6) / 4, np.arange(-16, 17) / 4
    losses = copies @ np.maximum(1 - signs[:, None] * (scores[:, None] + grid), 0)
    expected = min(grid[losses == losses.min()], key=abs)
    assert support.least_intercept(Hinge(np.arange(6), signs, copies), scores) == expected


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {}),
        (2, {"p": 2, "C": 10}),
        (2, {"C": 1e6}),
        (2, {"solver": "qcqp"}),
        (3, {"cache_size": 0.01}),
        (4, {"tol": 0.01}),
        (3, {"multi_class": "ovr"}),
    ],
)
def test_the_count_the_distance_and_the_penalty_against_libsvm(comparisons, n_classes, options):
    rows, labels = blobs(120, n_classes, n_features=3)
    rows, labels = np.r_[rows, rows[:30]], np.r_[labels, labels[:30]]
    model = bank(**options).fit(rows, labels)
    (t, (distance, _)), used = comparisons[-1], np.flatnonzero(model.kernel_weights_)
    stack = gaussians(rows, rows, GAMMAS)[:, :, used]
    weights = (model.kernel_weights_ / model.kernel_scales_)[used]
    sides = list(combinations(range(n_classes), 2))
    if "multi_class" in options:
        sides = [(np.delete(range(n_classes), k), k) for k in range(n_classes)]
    on_margin, near_margin, distances = set(), set(), []
    for k, (negative, positive) in enumerate(sides):
        own = np.flatnonzero(np.isin(labels, negative) | (labels == positive))
        block, signs = stack[own][:, own], np.where(labels[own] == positive, 1, -1)
        svc = SVC(kernel="precomputed", tol=1e-9).fit(block @ t, signs)
        margins = signs * svc.decision_function(block @ t)
        on_margin.update(own[margins <= 1 + 1e-4] % 120)  # a copy is no further draw
        near_margin.update(own[margins <= 1.02] % 120)
        fitted, exact = np.zeros((2, len(rows)))
        fitted[model.support_], exact[own[svc.support_]] = model.dual_coef_[k], svc.dual_coef_[0]
        differences = np.outer(weights, fitted) - np.outer(t, exact)
        norms = np.sqrt(np.abs(np.einsum("mi,ijm,mj->m", differences, stack, differences)))
        distances.append(norms.sum() + abs(model.intercept_[k] - svc.intercept_[0]))
    assert len(on_margin) <= counted(model) <= len(near_margin)
    assert max(distances) - 1e-3 <= distance < min(max(distances) + 0.05, 1)

    steps = next(s for s in 2 ** np.arange(1, 13) if np.allclose(np.sin(np.pi * s * np.log2(t)), 0))
    octaves = np.abs(np.floor(np.log2(t) + 1e-9))
    choices = (
        3 * comb(3, len(t)) * 12 / 0.9**2 * np.prod(1.5 * (octaves + 1) * (octaves + 2) * steps)
    )
    choices /= binom.pmf(30, 120, 30 / 120)  # that exactly 30 of the draws have a copy
    limit = compression_limit(counted(model), 120, np.log(choices / 0.05))
    is_wrong = model.predict(rows) != labels
    assert model.bounds_.support == approx(limit + max(is_wrong.mean() - is_wrong[:120].mean(), 0))


def test_the_shares_of_delta_for_one_weight_sum_to_one():
    shares = [
        np.exp(-support._lattice_penalty(np.array([index]), 4)) for index in range(-2000, 2000)
    ]
    assert 0.99 < len(support._LATTICES) * sum(shares) <= 1


def test_a_poor_solve_only_raises_the_count(monkeypatch):
    model = bank().fit(X, y)
    monkeypatch.setattr(support, "_WANTED_SLACK", 0.5)
    assert counted(bank().fit(X, y)) >= counted(model)
    monkeypatch.setattr(support, "_WANTED_SLACK", 10.0)
    assert bank().fit(X, y).bounds_.support >= model.bounds_.support


def test_coefficients_that_are_not_feasible_prove_nothing():
    problem = Hinge(np.arange(2), np.array([1.0, -1.0]), np.ones(2))
    for coef in [1.5, -1.5], [-0.5, 0.5]:
        assert support._weight_error(problem, np.array(coef), np.ones(2), 1.0) == np.inf


@pytest.mark.parametrize("imbalance", [0, 1e-12, 1e-6, 0.01, -0.2])
@pytest.mark.parametrize("offset", [0.0, 30.0])
def test_the_gap_covers_coefficients_whose_sum_is_not_0(imbalance, offset):
    """On the points offset + 1 and offset - 1, the exact weight is 1."""
    points, signs = offset + np.array([1.0, -1.0]), np.array([1.0, -1.0])
    problem = Hinge(np.arange(2), signs, np.ones(2))
    coef = np.array([0.5 + imbalance, -0.5])
    weight = coef @ points
    margins = signs * (weight * points + support.least_intercept(problem, weight * points))
    top = points[0] ** 2
    distance = support._weight_error(problem, coef, margins, top)
    assert abs(weight - 1) <= distance < 1e-5 + 3 * np.sqrt(top) * abs(imbalance) ** 0.5


def test_kernels_with_no_limit_count_their_largest_rows():
    known = MultiKernelSVC([RBF(1.0)], scaling=None).fit(X, y)
    unknown = MultiKernelSVC("precomputed", scaling=None).fit(gaussians(X, X, [1.0]), y)
    assert counted(unknown) == counted(known) + 1


def test_separate_weights_and_no_intercept_have_a_penalty():
    rows, labels = load_iris(return_X_y=True)
    shared, apart, through_origin = (
        bank(**options).fit(scale(rows), labels).bounds_.support_bound
        for options in ({}, {"share_weights": False}, {"fit_intercept": False})
    )
    assert apart is not None and through_origin is not None
    assert apart.description_length > shared.description_length + np.log(9)
    assert through_origin.description_length > np.log(10 * 3 * 12)


@pytest.mark.parametrize("estimator", [MultiKernelSVC, GaussianWidthSVC])
def test_several_classes_get_a_bound_that_says_something(estimator):
    rows, labels = load_iris(return_X_y=True)
    report = estimator().fit(scale(rows), labels).bounds_
    assert report.support < report.generalization_bound < 0.7 and report.pac_bayes > 1


@pytest.mark.parametrize(
    ("options", "weights", "cause"),
    [
        ({"loss": "logistic"}, None, "hinge loss"),
        ({"approximation_rank": 20}, None, "exact kernels"),
        ({"class_weight": {0: 2}}, None, "equal weights"),
        ({}, np.arange(200) > 0, "equal weights"),
        ({"C": 1e-4}, None, "nearly every row"),
    ],
)
def test_where_it_cannot_apply_it_is_1_and_nothing_is_solved(monkeypatch, options, weights, cause):
    monkeypatch.delattr(support, "Reference")
    model = bank(bound="support", **options).fit(X, y, weights)
    assert model.generalization_bound_ == model.bounds_.support == 1
    assert cause in model.bounds_.reason and cause in model.bounds_.notes[0]


def test_a_class_with_no_weight_is_not_left_out_of_the_count():
    rows, labels = load_iris(return_X_y=True)
    assert bank(class_weight={2: 0}).fit(scale(rows), labels).bounds_.support == 1


def test_a_fit_far_from_its_optimum_gets_no_bound():
    report = MultiKernelSVC([RBF(1.0)], C=100, tol=5).fit(X, y).bounds_
    assert report.support == 1 and "near enough" in report.notes[0]


def test_equal_weights_are_another_C():
    doubled = bank(scaling=None).fit(X, y, np.full(len(y), 2.0))
    assert doubled.bounds_.support == approx(bank(scaling=None, C=2).fit(X, y).bounds_.support)


@pytest.mark.parametrize("C", [0.1, 1, 1e4])
@pytest.mark.parametrize("width", [2, 300])
def test_coin_flips_are_not_certified(C, width):
    rng = np.random.default_rng(0)
    model = MultiKernelSVC(C=C).fit(rng.normal(size=(150, width)), rng.integers(2, size=150))
    assert model.bounds_.support > 0.5


def test_a_bound_that_guessing_beats_says_so():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    report = MultiKernelSVC().fit(rows, rows[:, 0] > 1.3).bounds_
    assert report.baseline < report.generalization_bound < 1
    assert "too loose to be useful" in str(report).split("Assumptions")[0]
    assert "CertifiedClassifier" in str(report)
    assert "too loose" not in str(MultiKernelSVC().fit(rows, rows[:, 0] > 0).bounds_)
