# isort: skip_file
from ._numeric import Linear  # noqa: F401 MOVED
