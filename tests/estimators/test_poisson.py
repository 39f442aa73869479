"""The Poisson loss, against scikit-learn's and against its dual written out."""

import numpy as np
import pytest
from helpers import mixed_stack
from numpy.testing import assert_allclose
from scipy.special import xlogy
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

from skmkl import AutoKernelRegressor, MultiKernelSVR

RNG = np.random.default_rng(0)
X = RNG.normal(size=(700, 3))
MEANS = np.exp(X[:, 0] + np.sin(2 * X[:, 1]))
Y = RNG.poisson(MEANS)
MODELS = [AutoKernelRegressor(loss="poisson"), MultiKernelSVR(loss="poisson")]


@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"approximation_rank": 5}])
def test_a_linear_kernel_is_scikit_learns_model_with_exposure(options):
    exposure = RNG.uniform(0.5, 3, 200)
    rates = Y[:200] / exposure
    model = MultiKernelSVR("linear", loss="poisson", C=0.1, scaling=None, tol=1e-9, **options)
    oracle = PoissonRegressor(
        alpha=1 / (0.1 * exposure.sum()), fit_intercept=model.fit_intercept, tol=1e-10
    )
    found, expected = (one.fit(X[:200], rates, exposure).predict(X) for one in (model, oracle))
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "rank"), [(1e3, None), (1e9, None), (1e3, 5), (1e9, 5), (1e30, 5)]
)
def test_large_counts_are_reached_without_an_intercept(size, rank):
    rows = np.c_[X[:200], np.ones(200)]
    means = size * np.exp(X[:200, 0])
    model = MultiKernelSVR(
        "linear", loss="poisson", C=1, fit_intercept=False, tol=1e-6, approximation_rank=rank
    )
    assert_allclose(model.fit(rows, means).predict(rows), means, rtol=1e-2)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("C", [0.01, 1, 100])
def test_the_gap_against_the_dual_written_out(p, C):
    stack, y = mixed_stack(X[:60]), Y[:60]
    model = MultiKernelSVR("precomputed", loss="poisson", C=C, p=p, tol=1e-5).fit(stack, y)
    coef = np.bincount(model.support_, model.dual_coef_[0], 60)
    norms = coef @ np.einsum("ijm,j->im", stack / model.kernel_scales_, coef)
    deviance = 30 * mean_poisson_deviance(y, model.predict(stack))
    primal, means = model.kernel_weights_ @ norms / 2 + C * deviance, y - coef / C
    largest = norms.max() if p == 1 else np.linalg.norm(norms)
    dual = C * (means - xlogy(means, means) + xlogy(y, y) - y).sum() - largest / 2
    assert (
        means.min() >= 0
        and abs(coef.sum()) < 1e-9 * C
        and primal == pytest.approx(model.objective_)
    )
    assert 0 <= (primal - dual) / primal <= 1.01e-5


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_counts_in_any_unit_keep_their_total(model, unit):
    model.fit(X[:300], unit * Y[:300])
    assert model.predict(X[:300]).sum() == pytest.approx(unit * Y[:300].sum())
    assert model.predict(10 * X).min() > 0 and model.dual_gap_ <= 1e-3
    found, best = (
        mean_poisson_deviance(Y[300:], m) for m in (model.predict(X[300:]) / unit, MEANS[300:])
    )
    assert found < 1.4 * best


def test_a_long_tail_keeps_its_total():
    costs = np.where(np.arange(300) == 7, 2000, Y[:300])
    assert MODELS[0].fit(X[:300], costs).predict(X[:300]).sum() == pytest.approx(costs.sum())


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_bad_targets(model):
    for y, message in [
        (Y - 1, "zero or more.*-1"),
        (0 * Y, "some positive"),
        (np.c_[Y, Y], "Several"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, y)


@pytest.mark.parametrize("model", MODELS)
def test_one_positive_amount_stays_in_every_fold(model):
    rows, amounts = np.random.default_rng(0).normal(size=(12, 50)), np.eye(12)[3]
    assert model.fit(rows, amounts).predict(rows).sum() == pytest.approx(1)
