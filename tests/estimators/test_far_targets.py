"""The squared error estimates the mean of the targets as given, however far some of them lie."""

import numpy as np
import pytest
from pytest import approx

from skmkl import AutoKernelRegressor, MultiKernelSVR

pytestmark = [pytest.mark.no_cover, pytest.mark.filterwarnings("error")]


def flagged_table(n_rows, n_flagged, seed):
    """Return rows whose last column is a rare flag, and their noisy and true unflagged targets."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(n_rows, 3)), np.arange(n_rows) < n_flagged]
    means = 600 + 200 * X[:, 0]
    return X, means + 50 * rng.normal(size=n_rows), means


@pytest.mark.parametrize(
    "n_rows, n_flagged, jump, loss",
    [(750, 6, 5e4, "squared_error"), (400, 3, -5e4, "squared_error"), (400, 4, 5e4, "poisson")],
)
def test_rare_flagged_rows_get_their_own_mean(n_rows, n_flagged, jump, loss):
    X, y, _ = flagged_table(n_rows, n_flagged, 0)
    y = np.maximum(y, 0) + jump * X[:, 3]
    model = AutoKernelRegressor(loss=loss).fit(X, y)
    new, _, means = flagged_table(1000, 500, 1)
    found = model.predict(new)
    assert found[:500].mean() == approx(600 + jump, rel=0.02)
    assert np.sqrt(np.mean((found - means)[500:] ** 2)) < 50
    assert model.predict(X).sum() == approx(y.sum(), rel=1e-6)


NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "Student's": lambda rng, size: rng.standard_t(2, size),
    "lognormal": lambda rng, size: rng.lognormal(0, 2, size),
}


@pytest.mark.filterwarnings("ignore:.*lie far beyond")
@pytest.mark.parametrize("noise", NOISES)
def test_on_noise_it_is_hardly_worse_than_a_constant(noise):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        n_rows = [60, 150][seed % 2]
        X, y = rng.normal(size=(n_rows + 1000, 5)), NOISES[noise](rng, n_rows + 1000)
        found = AutoKernelRegressor().fit(X[:n_rows], y[:n_rows]).predict(X[n_rows:])
        errors = [np.mean((own - y[n_rows:]) ** 2) for own in (found, y[:n_rows].mean())]
        assert errors[0] < 1.05 * errors[1]


def test_a_small_effect_beside_a_strong_trend_is_learned():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=1300), rng.random(1300) < 0.5]
    means = 10 * X[:, 0] + X[:, 1]
    model = AutoKernelRegressor().fit(X[:300], means[:300] + 0.1 * rng.normal(size=300))
    assert np.sqrt(np.mean((model.predict(X[300:]) - means[300:]) ** 2)) < 0.1


def test_a_clear_signal_is_learned_from_very_few_rows():
    X = np.arange(8.0)[:, None]
    assert AutoKernelRegressor().fit(X, 3 * X[:, 0]).score(X + 0.5, 3 * X[:, 0] + 1.5) > 0.99


def test_a_wild_target_that_nothing_predicts_warns_and_spares_the_other_targets():
    X, y, means = flagged_table(200, 0, 2)
    spoilt = np.r_[999_999_999, y[1:]]
    with pytest.warns(UserWarning, match="1 of the targets lie far.*count in full"):
        found = AutoKernelRegressor().fit(X, np.c_[y, spoilt]).predict(X)
    assert found[:, 1] == approx(spoilt.mean(), rel=0.1)
    assert np.sqrt(np.mean((found[:, 0] - means) ** 2)) < 50


def test_the_epsilon_insensitive_loss_learns_its_relevances_in_spite_of_a_wild_target():
    X, y, _ = flagged_table(200, 0, 2)
    model = MultiKernelSVR("table").fit(X, np.r_[999_999_999, y[1:]])
    assert model.feature_importances_[0] > 0.8


def test_large_groups_of_near_copies_are_not_memorised():
    rng = np.random.default_rng(2)
    groups = np.repeat(np.arange(90), 100)
    X = rng.normal(size=(90, 4))[groups] + 0.1 * rng.normal(size=(9000, 4))
    y = X[:, 0] + X[:, 2] + rng.normal(size=90)[groups] + 0.5 * rng.normal(size=9000)
    new = rng.normal(size=(1000, 4))
    found = AutoKernelRegressor().fit(X, y, groups=groups).predict(new)
    assert np.sqrt(np.mean((found - new[:, 0] - new[:, 2]) ** 2)) < 0.7
