from .smo import jittered_cholesky as factor  # noqa: F401 MOVED
from .smo import solve_block  # noqa: F401 MOVED
