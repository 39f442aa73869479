"""The choice of the machine that solves one problem at fixed kernel weights."""

from .._gram import FeatureSource, Gram
from .dual_machine import DualMachine
from .primal_machine import PrimalMachine

Machine = DualMachine | PrimalMachine


def machine_for(gram: Gram) -> type[Machine]:
    return PrimalMachine if isinstance(gram.source, FeatureSource) else DualMachine
