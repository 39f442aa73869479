# ruff: noqa: I001
from . import CLASSIFIER_BOUNDS  # noqa: F401 MOVED
from . import BoundParams  # noqa: F401 MOVED
from . import bound_attributes  # noqa: F401 MOVED
from . import report_bounds  # noqa: F401 MOVED
