"""Multiple kernel learning for scikit-learn."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import _persistence, bounds, kernels, metrics
from ._data.joining import join_views
from ._data.schema import restrict_views
from ._estimators.auto import AutoKernelClassifier, AutoKernelRegressor, AutoKernelSurvival
from ._estimators.gaussian_width import GaussianWidthSVC
from ._estimators.one_class import MultiKernelOneClassSVM
from ._estimators.svc import MultiKernelSVC
from ._estimators.svc_cv import MultiKernelSVCCV
from ._estimators.svr import MultiKernelSVR
from ._persistence import conversions, format_1  # noqa: F401 (conversions registers itself)

# These are imported on first use, because a process that only predicts seldom needs them.
_DEFERRED = {
    "CertifiedClassifier": "skmkl._certified",
    "CertifiedRegressor": "skmkl._certified",
    "BoundScorer": "skmkl._scorer",
    "FullSampleSplit": "skmkl._scorer",
    "inspection": "skmkl.inspection",
}

if TYPE_CHECKING:
    from . import inspection
    from ._certified import CertifiedClassifier, CertifiedRegressor
    from ._scorer import BoundScorer, FullSampleSplit
else:

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _import_module(_DEFERRED[name])
        return module if name == "inspection" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFERRED} - {"TYPE_CHECKING"})


_persistence.DEFERRED_MODULES.extend(_DEFERRED.values())
format_1.install()

__version__ = "0.2.0"

__all__ = [
    "AutoKernelClassifier",
    "AutoKernelRegressor",
    "AutoKernelSurvival",
    "BoundScorer",
    "CertifiedClassifier",
    "CertifiedRegressor",
    "FullSampleSplit",
    "GaussianWidthSVC",
    "MultiKernelOneClassSVM",
    "MultiKernelSVC",
    "MultiKernelSVCCV",
    "MultiKernelSVR",
    "bounds",
    "inspection",
    "join_views",
    "kernels",
    "metrics",
    "restrict_views",
]
