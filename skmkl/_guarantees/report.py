# ruff: noqa: I001
from types import SimpleNamespace

from ..bounds._fit_report import GUARANTEES, TITLES
from . import CLASSIFIER_BOUNDS  # noqa: F401 MOVED
from . import BoundParams  # noqa: F401 MOVED
from . import bound_attributes  # noqa: F401 MOVED
from . import report_bounds  # noqa: F401 MOVED

FAMILIES = {
    name: SimpleNamespace(label=SimpleNamespace(title=title, is_guarantee=name in GUARANTEES))
    for name, title in TITLES.items()
}
