# ruff: noqa: I001
from .._unwrap import any_part_has  # noqa: F401 MOVED
from .._unwrap import frozen_parts  # noqa: F401 MOVED
from .._unwrap import group_arguments  # noqa: F401 MOVED
