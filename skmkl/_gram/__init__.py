"""Stored, on-demand and low-rank Grams behind one interface."""

from .factory import TrainingGram, make_gram, max_kernel_rows, max_pairwise_rows, merge
from .functions import Function as SolvedFunction
from .gram import CombinedKernel, FeatureGram, Gram
from .landmarks import FeatureSource
from .points import best_levels, level_choices, row_lottery
from .preconditioner import Sketch
from .predictors import Expansion as Export
from .predictors import Predictor, combined
from .sources import KernelSource, StoredSource

__all__ = [
    "CombinedKernel",
    "Export",
    "FeatureGram",
    "FeatureSource",
    "Gram",
    "KernelSource",
    "Predictor",
    "Sketch",
    "SolvedFunction",
    "StoredSource",
    "TrainingGram",
    "best_levels",
    "combined",
    "level_choices",
    "make_gram",
    "max_kernel_rows",
    "max_pairwise_rows",
    "merge",
    "row_lottery",
]
