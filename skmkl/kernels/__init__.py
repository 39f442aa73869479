"""Kernels, and banks of kernels."""

from ._adapters import Transformed
from ._bank import Lookup, PerFeature, register
from ._dot_products import Linear, Polynomial, Spectrum, WeightedDegree
from ._gaussian_bank import GaussianBank
from ._kernel import Kernel
from ._stationary import RBF, Chi2, Laplacian
from ._table import TableBank
from ._text import Text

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
