# isort: skip_file
from ._absent import Absence  # noqa: F401 MOVED
from ._absent import ImputedSums  # noqa: F401 MOVED
from ._absent import MeanImputed  # noqa: F401 MOVED
