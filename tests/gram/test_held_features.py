"""A few rows' features are held in memory, and many are computed again in each pass."""

import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose

from skmkl import MultiKernelSVC
from skmkl._gram.landmarks import LocalRows
from skmkl.kernels import RBF

KERNELS = [RBF(0.05), "linear", RBF(2.0)]


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {}),
        (2, {"loss": "logistic", "p": 2, "fit_intercept": False}),
        (4, {"loss": "logistic", "multi_class": "ovr"}),
        (4, {}),
        (3, {"share_weights": False}),
    ],
)
def test_both_ways_reach_one_optimum(n_classes, options, set_limits):
    X, y = blobs(150, n_classes)
    weights = np.arange(150) % 3
    model = MultiKernelSVC(KERNELS, approximation_rank=15, tol=1e-7, n_draws=24, **options)
    model.fit(X, y, weights)
    held = model.objective_, model.decision_function(X), model.bounds_.span
    set_limits(max_held_features=0)
    model.fit(X, y, weights)
    assert model.objective_ == pytest.approx(held[0], rel=2e-7)
    assert_allclose(model.decision_function(X), held[1], atol=1e-3)
    assert model.bounds_.span == pytest.approx(held[2], abs=1e-3)


def test_held_features_spare_the_passes_unless_the_cache_is_too_small(monkeypatch):
    passes = []
    for name in "map", "sum":
        run = getattr(LocalRows, name)
        monkeypatch.setattr(LocalRows, name, lambda *a, run=run: passes.append(1) or run(*a))
    model = MultiKernelSVC(KERNELS, approximation_rank=15, bound=None)
    model.fit(*blobs(150))
    n_held = len(passes)
    model.set_params(cache_size=0.01).fit(*blobs(150))
    assert len(passes) - n_held > 4 * n_held
