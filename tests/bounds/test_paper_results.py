"""The results of the paper and the notes, against values worked by hand or by enumeration."""

import inspect
import itertools
import math

import numpy as np
import pytest
from pytest import approx

from skmkl import bounds

DELTA = 2 * math.exp(-4)  # sqrt(ln(2 / delta)) = 2
MARGINS = np.repeat([-1.0, 0.5, 1.0, 3.0], 25)


def all_signs(n):
    return np.array(list(itertools.product([-1.0, 1.0], repeat=n)))


def exact_chaos(grams):
    n = grams.shape[1]
    signs = all_signs(n)
    forms = np.einsum("ti,mij,tj->tm", signs, np.triu(grams, 1), signs)
    return np.abs(forms).max(axis=1).mean() / n


def gaussian_grams(gammas, seed, n=7):
    X = np.random.default_rng(seed).normal(size=(n, 2))
    return np.exp(-np.multiply.outer(gammas, ((X[:, None] - X) ** 2).sum(axis=2)))


def test_regularization_from_C():
    assert bounds.regularization_from_C(5.0, 10) == approx(0.01)
    assert bounds.regularization_from_C(5.0, 10, loss="logistic") == approx(0.01 / math.log(2))


@pytest.mark.parametrize(
    "loss, function",
    [
        ("hinge", lambda z: np.maximum(1 - z, 0)),
        ("squared_hinge", lambda z: np.maximum(1 - z, 0) ** 2),
        ("power_hinge", lambda z: np.maximum(1 - z, 0) ** 1.5),
        ("squared_error", lambda z: (1 - z) ** 2),
        ("logistic", lambda z: np.log2(1 + np.exp(-z))),
    ],
)
def test_loss_constants(loss, function):
    z = np.linspace(-3, 3, 60_001)
    expected = function(z).max(), np.abs(np.diff(function(z)) / np.diff(z)).max()
    assert bounds.loss_constants(1.5, 0.25, loss=loss) == approx(expected, rel=1e-4)


def test_loss_constants_do_not_overflow():
    expected = (1e4 / math.log(2), 1 / math.log(2))
    assert bounds.loss_constants(1.0, 1e-8, loss="logistic") == approx(expected)
    assert bounds.loss_constants(1.0, 1e-8, loss="power_hinge", loss_power=500)[0] == math.inf


def test_generalization_gap_bound():
    # t = 6: the hinge has M = 7 and L = 1, and the squared hinge M = 49 and L = 14.
    arguments = (100, 2.0, 3.0, 0.25)
    assert bounds.generalization_gap_bound(*arguments, delta=DELTA) == approx(1.6 + 2.4 + 4.2 + 0.2)
    squared = bounds.generalization_gap_bound(*arguments, loss="squared_hinge", delta=DELTA)
    assert squared == approx(14 * 4.0 + 29.4 + 0.2)


def test_excess_risk_bound():
    bound = bounds.excess_risk_bound(100, 2.0, 3.0, 0.25, 0.5, delta=DELTA)
    assert bound == approx(3.2 + 4.8 + 6 * 7 * 0.2 + 0.4 + 0.5)


def test_margin_bound():
    assert bounds.margin_bound(MARGINS, 2.0, 3.0, 0.25, delta=DELTA) == approx(0.375 + 4.0 + 0.8)
    wide = bounds.margin_bound(MARGINS, 2.0, 3.0, 0.25, delta=DELTA, margin=2.0)
    assert wide == approx(0.5625 + 2.0 + 0.8)


def test_margin_bound_does_not_vanish_at_fixed_C():
    for n in (10, 1000, 100_000):
        regularization = bounds.regularization_from_C(1 / 32, n)
        assert bounds.margin_bound(np.ones(n), 0.0, 1.0, regularization) > 1


def test_trace_chaos_bound():
    assert bounds.trace_chaos_bound([1.0, 4.0]) == 5.0
    for seed in range(5):
        X = np.random.default_rng(seed).normal(size=(7, 2))
        assert exact_chaos((X @ X.T)[None]) <= bounds.trace_chaos_bound((X**2).sum(axis=1))


def test_single_kernel_margin_bound():
    bound = bounds.single_kernel_margin_bound(MARGINS, np.full(100, 4.0), 3.0, 0.25, delta=DELTA)
    assert bound == approx(0.375 + 8 * 20 / (100 * 0.5) + 2.4 + 0.8)


def test_entropy_integral():
    # The points 0, 1 and 4 on a line: two balls below radius 4, and three below radius 1.
    grams = np.multiply.outer([2.0, 8.0, 8.0], np.ones((2, 2)))
    expected = 3 * math.log(2) + math.log(3)
    assert bounds.entropy_integral(grams) == approx(expected)
    assert bounds.entropy_chaos_bound(grams, constant=3.0) == approx(3 * expected)
    assert bounds.entropy_integral([np.eye(3)]) == 0
    assert bounds.entropy_integral([[[1.0]]]) == 0


@pytest.mark.parametrize("seed", range(3))
def test_entropy_integral_is_near_that_of_the_smallest_covers(seed):
    grams = gaussian_grams(4.0 ** np.arange(-2, 3), seed)
    points = np.vstack([np.zeros(49), np.triu(grams, 1).reshape(5, 49)]) / 7
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    radii = [
        min(distances[list(c)].min(axis=0).max() for c in itertools.combinations(range(6), k))
        for k in range(1, 7)
    ]
    least = -np.diff(radii) @ np.log(np.arange(2, 7))
    assert least <= bounds.entropy_integral(grams) <= 2 * least


def test_log_covering_number_bound():
    assert bounds.log_covering_number_bound(2.0, 3, 2.0, 2) == approx(math.log(1 + 81 * math.e**2))
    assert bounds.log_covering_number_bound(1.0, 100, 1.0, 10_000) == approx(10_000)


def test_pseudo_dimension_chaos_bound():
    bound = bounds.pseudo_dimension_chaos_bound(10, 2.0, 5, constant=2.0)
    assert bound == approx(90 * math.log(200 * math.e))


def test_gaussian_chaos_bound():
    assert bounds.gaussian_chaos_bound(10, constant=2.0) == approx(8 * math.log(200 * math.e))


def test_gaussian_excess_risk_bound():
    bound = bounds.gaussian_excess_risk_bound(100, 0.25, 0.5, constant=2.0, delta=DELTA)
    assert bound == approx(2 * (math.sqrt(math.log(100)) / 5 + 3 * 0.2) + 0.5)


def test_srebro_ben_david_bound():
    # a = 36, and a margin equal to gamma is not below it.
    inside = 32 * math.log(64e6 * 36 * math.e) + 256 * 36 * math.log(12_800 * 36) + 4
    bound = bounds.srebro_ben_david_bound(MARGINS, 2, 3.0, 0.25, delta=math.exp(-4))
    assert bound == approx(0.5 + math.sqrt(inside) / 10)
    assert bounds.srebro_ben_david_bound([0.0], 1, 0.0, 1.0, delta=math.exp(-4)) == approx(3.0)


def test_ying_zhou_bound():
    # lambda sqrt(n) = 25, where the printed sqrt(n lambda) is 50.
    bound = bounds.ying_zhou_bound(10_000, 2.0, 3.0, 0.25, delta=DELTA)
    assert bound == approx(4 * 2 / 5 + 4 * 3 / 5 + 7 * 0.02 + 0.02)


def test_separable_schedule_and_rates():
    assert bounds.separable_regularization(32, 1.0) == approx(1 / 8)
    assert bounds.separable_regularization(1000, math.inf) == approx(0.1)
    rate = bounds.separable_rate(32, 1.0, constant=3.0, delta=DELTA)
    assert rate == approx(3 * math.sqrt(math.log(32) + 4) / 2)
    assert bounds.ying_zhou_rate(1024, 1.0, constant=3.0) == approx(1.5 * math.sqrt(math.log(1024)))


@pytest.mark.parametrize("exponent", [0.1, 1.0, 7.0])
def test_separable_schedule_balances_the_two_errors(exponent):
    regularization = bounds.separable_regularization(500, exponent)
    assert (500 * regularization) ** -0.5 == approx(regularization ** (exponent / (2 + exponent)))


def test_sobolev_schedule_and_rate():
    assert bounds.sobolev_regularization(1024, 2.0, 2) == approx(1 / 8)
    rate = bounds.sobolev_rate(1024, 2.0, 2, constant=3.0, delta=DELTA)
    assert rate == approx(3 * (math.log(1024) + 4) ** 0.25 / 2)


def test_rademacher_bound():
    assert bounds.rademacher_bound([9.0, 16.0], 3.0) == approx(7.5)
    for seed in range(5):
        X = np.random.default_rng(seed).normal(size=(8, 3))
        exact = 3 * np.linalg.norm(all_signs(8) @ X, axis=1).mean() / 8
        assert exact <= bounds.rademacher_bound((X**2).sum(axis=1), 3.0) <= math.sqrt(2) * exact


def test_expected_rademacher_bound():
    assert bounds.expected_rademacher_bound(16, 2.0, 3.0) == approx(1.5)
    assert bounds.rademacher_bound(np.full(16, 4.0), 3.0) == approx(1.5)


def test_surrogate_loss_bound():
    options = {"constant": 2.0, "lipschitz": 5.0, "delta": math.exp(-4)}
    assert bounds.surrogate_loss_bound(0.1, 100, 2.0, 3.0, **options) == approx(0.1 + 6.0 + 0.4)


def test_width_range_by_hand():
    assert bounds.gaussian_range_chaos_bound(3.0, 3.0) == approx(math.sqrt(0.5))
    assert bounds.gaussian_range_chaos_bound(2.0, 2 * math.exp(4)) == approx(1.0)
    assert bounds.grid_allowance(12.0) == approx(1.5)
    assert bounds.grid_allowance(0.0) == 0


@pytest.mark.parametrize("seed", range(5))
def test_width_range_against_enumeration(seed):
    grams = gaussian_grams(np.exp(np.linspace(-4, 4, 161)), seed)
    chaos = exact_chaos(grams)
    assert chaos <= bounds.gaussian_range_chaos_bound(math.exp(-4), math.exp(4))
    for stride in (10, 20, 40):
        assert chaos <= exact_chaos(grams[::stride]) + bounds.grid_allowance(stride * 0.05)


def test_pac_bayes_moment_is_at_most_twice_root_n():
    """The proofs use this for every n, and its usual statement starts at 8."""
    for n in range(1, 9):
        terms = (math.comb(n, k) * k**k * (n - k) ** (n - k) for k in range(n + 1))
        assert sum(terms) / n**n <= 2 * math.sqrt(n)


REPORTS = {"BoundReport", "HoldoutReport", "IntervalReport"}
ELSEWHERE = REPORTS | {"binomial_upper_limit", "chaos_complexity", "holdout_bound"}
FUNCTIONS = [getattr(bounds, name) for name in bounds.__all__ if name not in ELSEWHERE]
VALID = {
    "margins": [1.0, 2.0],
    "diagonal": [1.0, 1.0],
    "grams": np.ones((1, 2, 2)),
    "kappa": 1.0,
    "n_samples": 10,
    "n_features": 2,
    "pseudo_dimension": 1,
    "loss": "hinge",
}
INVALID = {
    "margins": [[], [[1.0]], [1.0, np.nan], ["a"]],
    "diagonal": [[], np.eye(2), [1.0, -1.0]],
    "grams": [np.tri(2), np.ones((2, 3, 4)), np.full((1, 2, 2), np.inf)],
    "n_samples": [0, 2.5, True],
    "n_features": [0, 2.5],
    "pseudo_dimension": [0, 2.5],
    "loss": ["ramp", None],
    "loss_power": [],
    "delta": [0, 1, np.nan, "0.05"],
    "regularization": [0, -1, np.inf],
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_argument_is_checked(function):
    parameters = inspect.signature(function).parameters
    valid = {name: VALID.get(name, 0.5) for name in parameters}
    assert np.isfinite(function(**valid)).all()
    if "constant" in parameters:
        assert parameters["constant"].default is inspect.Parameter.empty
    for name in parameters:
        for value in INVALID.get(name, [-1.0, np.nan, None, "1"]):
            with pytest.raises(ValueError, match=f"^{name} "):
                function(**{**valid, name: value})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: bounds.loss_constants(1, 1, loss="power_hinge", loss_power=0.5), r"in \[1, inf"),
        (lambda: bounds.single_kernel_margin_bound([1], [1, 1], 1, 1), "same training rows"),
        (lambda: bounds.log_covering_number_bound(0.5, 2, 1, 5), "exceeds n_samples"),
        (lambda: bounds.log_covering_number_bound(1.5, 2, 1, 1), "exceeds kappa"),
        (lambda: bounds.sobolev_regularization(10, 2.5, 1), "up to 2"),
        (lambda: bounds.gaussian_range_chaos_bound(2, 1), "smaller end first"),
    ],
)
def test_arguments_outside_a_result_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
