# isort: skip_file
from ._numeric import GaussianBank  # noqa: F401 MOVED
from ._numeric import MetricGaussian  # noqa: F401 MOVED
from ._numeric import NoveltyBank  # noqa: F401 MOVED
