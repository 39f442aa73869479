from .newton import weight_set  # noqa: F401 MOVED
from .problem import over_more_kernels  # noqa: F401 MOVED
