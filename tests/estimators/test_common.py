"""scikit-learn's common checks, on every estimator that the package exports."""

import pytest
from helpers import ESTIMATORS
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from skmkl import AutoKernelRegressor, GaussianWidthSVC, MultiKernelSVC, MultiKernelSVR

pytestmark = [
    pytest.mark.filterwarnings("ignore:The best width", "ignore:.*unequal scales"),
    pytest.mark.no_cover,  # tracing doubles their time, and the other tests must cover the code
]

VARIANTS = [
    MultiKernelSVC(["linear", "rbf"], loss="logistic", multi_class="ovr", p=2),
    MultiKernelSVC("precomputed"),
    MultiKernelSVR(loss="squared_error"),
    AutoKernelRegressor(loss="poisson"),
    GaussianWidthSVC(family="mixture", C=1.0),
    # Its estimate of the error would search again in five folds. The sweep tries that.
    GaussianWidthSVC(family="per_feature", C=1.0, bound=None),
]


@parametrize_with_checks([cls() for cls in ESTIMATORS] + VARIANTS)
def test_common_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_column_names(cls):
    check_dataframe_column_names_consistency(cls.__name__, cls())
