# ruff: noqa: I001
from .containers import DaskBlocks  # noqa: F401 MOVED
from .containers import DaskTable  # noqa: F401 MOVED
from .containers import map_rows  # noqa: F401 MOVED
from .targets import in_one_order  # noqa: F401 MOVED
from .targets import require_same_order  # noqa: F401 MOVED
