"""A few of the combinations that benchmarks/robustness.py runs by the thousand."""

import numpy as np
import pytest
from sweep import combination, faults, faults_with_cells, pinned

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    AutoKernelSurvival,
    CertifiedRegressor,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl.kernels import PerFeature

pytestmark = pytest.mark.no_cover
THREE, VIEWS = ["rbf", "linear", "poly"], {"first": [0], "rest": [1, 2]}
# The combinations that once failed, by their data.
FOUND = {
    "40 x 50 constant array, two y, 1e-06 to 1e-06 weights": pinned(
        114,
        MultiKernelSVC(
            C="auto",
            cache_size=0.01,
            kernels=PerFeature(),
            l1_ratio=0.5,
            multi_class="ovr",
            n_draws=24,
        ),
    ),
    "12 x 1 constant array, two y, 1e+00 to 2e+00 weights": pinned(241, AutoKernelClassifier()),
    "12 x 8 constant array, one rare row y, no weights": pinned(
        339, MultiKernelSVC(class_weight="balanced", kernels=PerFeature(), n_draws=24)
    ),
    "120 x 50 binary array, prices y, no weights": pinned(
        419,
        MultiKernelSVR(
            cache_size=0.01,
            epsilon=0,
            fit_intercept=False,
            kernel_weighting="alignment",
            kernels=THREE,
            missing="ignore_view",
            n_draws=24,
            p=np.inf,
            scaling="trace",
        ),
    ),
    "4 x 3 offset array, prices y, 5e-04 to 2e+03 weights": pinned(
        488, MultiKernelOneClassSVM(kernels=THREE, n_draws=24, scaling="tail")
    ),
    "120 x 3 constant array, four y, 1e-04 to 9e+03 weights": pinned(
        970,
        AutoKernelClassifier(
            approximation_rank=15, cache_size=0.01, class_weight="balanced", views=VIEWS
        ),
    ),
    "4 x 3 huge array, four y, 1e-04 to 2e+03 weights": pinned(
        1301,
        MultiKernelSVC(
            C=100000.0,
            approximation_rank=15,
            cache_size=0.01,
            kernels=THREE,
            n_draws=24,
            scaling=None,
        ),
    ),
    "4 x 1 binary sparse, one wild y, 0e+00 to 2e+00 weights": pinned(
        1461, MultiKernelOneClassSVM(approximation_rank=1, n_draws=24, nu=1)
    ),
    "120 x 1 offset sparse, several y, 0e+00 to 2e+00 weights": pinned(
        1915,
        MultiKernelOneClassSVM(
            cache_size=0.01, kernels=THREE, n_draws=24, n_jobs=2, scaling="tail"
        ),
    ),
    "12 x 50 constant array, one wild y, 3e-03 to 8e+03 weights": pinned(
        1251, MultiKernelSVR(epsilon=0, kernels="table", loss="poisson", n_draws=24)
    ),
    "12 x 3 gaps array, last event only y, 1e-06 to 1e-06 weights": pinned(
        1563,
        AutoKernelSurvival(cache_size=0.01, views=VIEWS),
        groups=[5, 3, 0, 3, 5, 0, 0, 4, 1, 1, 4, 1],
    ),
    "40 x 1 offset sparse, all events y, no weights": pinned(
        1701, AutoKernelSurvival(approximation_rank=15, cache_size=0.01)
    ),
    "12 x 50 huge sparse, mostly zero y, no weights": pinned(
        2209, CertifiedRegressor(AutoKernelRegressor(loss="poisson", n_jobs=2))
    ),
    "12 x 3 huge array, prices y, 3e-04 to 1e+03 weights": pinned(
        5171,
        CertifiedRegressor(
            MultiKernelSVR(
                C=100000.0,
                approximation_rank=15,
                fit_intercept=False,
                kernels=THREE,
                loss="poisson",
                n_draws=24,
                scaling=None,
            )
        ),
    ),
    "4 x 3 binary array, two y, 7e-02 to 6e+03 weights": pinned(
        11772,
        MultiKernelSVC(
            "linear",
            approximation_rank=1,
            cache_size=0.01,
            fit_intercept=False,
            missing="ignore_view",
            n_draws=24,
            share_weights=False,
        ),
    ),
}


@pytest.mark.parametrize("seed", range(60))
def test_a_hard_combination_gives_a_result_or_a_fitting_message(seed):
    assert faults(*combination(seed))[0] == []


@pytest.mark.parametrize("seed", range(8))
def test_so_does_one_with_cells(seed):
    assert faults_with_cells(seed)[0] == []


@pytest.mark.parametrize("data", FOUND)
def test_a_fault_that_the_sweep_found_stays_mended(data):
    assert FOUND[data][-1] == data
    assert faults(*FOUND[data])[0] == []
