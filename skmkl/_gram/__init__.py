"""The kernel values of a fit, and the functions that are built from them.

`training.make_gram` turns fitted kernels and training rows into a `Gram`, through which the solvers
and the bounds read all kernel values. After the fit, `TrainingGram.export` turns the solved
functions into a `Predictor`, which scores new rows.

- `gram`: the `Gram`, and the forms in which iterative solvers hold a combined kernel.
- `sources`: exact kernel values, stored or computed on demand.
- `landmarks`: the Nystrom approximation, on local or Dask rows.
- `cells` and `points`: landmarks plus exact blocks within cells of similar rows.
- `scaling`: the checks and the scales of the kernels.
- `terms` and `by_column`: the fitted function, and its split among the columns.

These words mean the same in all the files:

- A bank is made of *parts*, each of which is one fitted `Kernel` object on its columns. A part's
  *members* are the kernels K_m that it computes, such as Gaussians of several widths.
- *Prepared* rows are what a kernel's `prepare` returns, and what its other methods read.
- A *point* is a row without its target, so rows that differ only in their targets are one point.
- The *statistics* of a function sum_i coef[i] K(x_i, .) are a vector that determines it, and whose
  length does not grow with the rows x_i. For a kernel with features F they are coef @ F. They are
  linear in `coef`, so those of several blocks of rows add up.
- `work` is a rough cost, in computed kernel values, which decides whether threads are worth using.
"""

from .cell_source import CellGram as CellGram
from .gram import CombinedKernel as CombinedKernel
from .gram import Gram as Gram
from .gram import SolvedFunction as SolvedFunction
from .gram import max_pairwise_rows as max_pairwise_rows
from .held import Sketch as Sketch
from .held import in_precision as in_precision
from .landmarks import FeatureGram as FeatureGram
from .points import best_levels as best_levels
from .points import level_choices as level_choices
from .points import point_totals as point_totals
from .points import row_lottery as row_lottery
from .sources import KernelRows as KernelRows
from .sources import KernelSource as KernelSource
from .sources import StoredSource as StoredSource
from .sources import table_features as table_features
from .terms import Predictor as Predictor
from .terms import combined as combined
from .training import Export as Export
from .training import TrainingGram as TrainingGram
from .training import make_gram as make_gram
from .training import max_kernel_rows as max_kernel_rows
from .training import merge as merge
