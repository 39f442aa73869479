"""Kernels, and banks of kernels."""

from ._bank import Lookup, PerFeature
from ._kernel import NAMED, Kernel
from ._numeric import RBF, Chi2, GaussianBank, Laplacian, Linear, Polynomial
from ._strings import Spectrum, Text, WeightedDegree
from ._table import TableBank
from ._transformed import Transformed

# A kernel that needs no argument can be given by the lower-case name of its class, or by an alias.
NAMED.update(auto=GaussianBank, table=TableBank, poly=Polynomial, weighted_degree=WeightedDegree)
for _cls in Linear, Polynomial, RBF, Laplacian, Chi2, GaussianBank, Spectrum, Text, WeightedDegree:
    NAMED[_cls.__name__.lower()] = _cls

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
