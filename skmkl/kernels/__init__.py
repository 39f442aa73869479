"""Kernels, and banks of kernels."""

from ._base import Kernel
from ._dot import Linear, Polynomial
from ._foreign import Lookup
from ._gaussian_bank import GaussianBank
from ._radial import RBF, Chi2, Laplacian
from ._sequences import Spectrum, WeightedDegree
from ._table import TableBank
from ._text import Text
from ._transformed import Transformed
from ._wrappers import PerFeature, register

register(Linear, Polynomial, RBF, Laplacian, Chi2, GaussianBank, Spectrum, Text, WeightedDegree)
register(auto=GaussianBank, table=TableBank, poly=Polynomial, weighted_degree=WeightedDegree)

__all__ = [
    "RBF",
    "Chi2",
    "GaussianBank",
    "Kernel",
    "Laplacian",
    "Linear",
    "Lookup",
    "PerFeature",
    "Polynomial",
    "Spectrum",
    "TableBank",
    "Text",
    "Transformed",
    "WeightedDegree",
]
