"""Multiple kernel learning for scikit-learn."""

from . import bounds, inspection, kernels, metrics
from ._gaussian_width import GaussianWidthSVC
from ._one_class import MultiKernelOneClassSVM
from ._scoring import BoundScorer, FullSampleSplit
from ._svc import MultiKernelSVC
from ._svc_cv import MultiKernelSVCCV
from ._svr import MultiKernelSVR

__version__ = "0.1.0"

__all__ = [
    "BoundScorer",
    "FullSampleSplit",
    "GaussianWidthSVC",
    "MultiKernelOneClassSVM",
    "MultiKernelSVC",
    "MultiKernelSVCCV",
    "MultiKernelSVR",
    "bounds",
    "inspection",
    "kernels",
    "metrics",
]
