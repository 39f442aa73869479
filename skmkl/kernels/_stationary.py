# isort: skip_file
from ._numeric import RBF  # noqa: F401 MOVED
from ._numeric import Gaussians  # noqa: F401 MOVED
from ._numeric import Laplacian  # noqa: F401 MOVED
from ._numeric import RadialKernel  # noqa: F401 MOVED
from ._widths import STEPS_PER_OCTAVE  # noqa: F401 MOVED
from ._widths import index_length  # noqa: F401 MOVED
from ._widths import lattice_index  # noqa: F401 MOVED
from ._widths import lattice_width  # noqa: F401 MOVED
