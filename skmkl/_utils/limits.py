"""The sizes at which a fit changes its method, takes a sample, or cuts its work into pieces.

The package reads them from `LIMITS`. A test reaches the methods for large tables with a few
hundred rows, by putting a record of lower limits in force.

The manual's glossary defines the terms. A *cell* here is a group of similar rows of a large table,
within which the kernel is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Limits:
    """The size limits. The defaults are those that users get."""

    # Above this many rows, cells are quicker than the exact kernels and about as accurate.
    max_exact_rows: int = 8000
    # A cell has at most this many rows, and fewer if the default cache would not hold them.
    max_cell_size: int = 512
    # The default cache holds the smallest cells of the table kernel for this many rows. In a larger
    # table, only a sample of the rows is put in cells.
    max_rows_in_cells: int = 1_000_000
    # This many distinct rows are used to judge whether cells should follow a column's categories.
    level_trial_rows: int = 1024

    # With landmarks or Dask data, the kernels are fitted on this many rows.
    kernel_rows: int = 10_000
    # Cells can model each category apart, so their kernels are fitted on more rows, to see the rare
    # categories.
    kernel_rows_for_cells: int = 100_000
    # A search for C or for widths samples this many rows, if there are over 1.5 times as many.
    search_rows: int = 2048
    # With cells, quick pilot fits of this many rows choose C.
    pilot_rows: int = 16_000
    # A large table is split into k folds, of which only one is held out. This is the range of k.
    one_fold_among: tuple[int, int] = (5, 50)
    # The eigenvalues for scaling="tail" are estimated on this many rows.
    tail_rows: int = 2048
    # The chaos complexity is estimated on this many rows.
    estimate_rows: int = 2048
    # A regressor keeps this many held-out residuals for its quantiles, at a cost of O(rows**3).
    residual_rows: int = 1500
    # A table's distances are learned in this range of steps, with more for a larger table.
    relevance_steps: tuple[int, int] = (24, 80)
    # Each step takes at most this many rows, and costs their cube.
    relevance_batch_rows: int = 1000

    # Spans are exact up to this many free support vectors, which are those whose coefficients are
    # not at a bound. Beyond that they are approximated.
    max_exact_span_rows: int = 1500
    # An approximate span is computed among this many neighbouring rows.
    span_neighbours: int = 400
    # Beyond this many rows a factorisation takes about a second, so SMO works without one.
    max_factored_rows: int = 3000
    # A problem of more rows than this is first solved on a fraction of them.
    many_rows: int = 6000
    # The kernel weights of more problems than this are first learned from a fraction of them.
    many_problems: int = 300
    # Problems with up to this many support vectors solve their linear systems in one batch.
    max_stacked_rows: int = 80
    # The primal solver estimates its Hessian from at least this many rows.
    min_hessian_rows: int = 4096
    # Up to this many values of the landmarks' features are held in memory, to save the calls that
    # would recompute them.
    max_held_features: int = 2**20

    # With more classes than this, the problems' bounds are computed only until their sum is too
    # large to say anything.
    few_classes: int = 10
    # In a sparse table with more columns than this, the columns that are seldom filled stay sparse.
    max_densified_columns: int = 256
    # The trend kernel, which is linear, reads at most this many columns, the most relevant ones.
    max_trend_columns: int = 2000
    # The trend kernel imputes missing values from the other columns, if it has at most this many.
    max_imputed_columns: int = 1000
    # An interaction of columns must raise the log-likelihood by this much to be kept. The best of a
    # few thousand gains less by chance.
    least_interaction_gain: float = 8.0
    # `association_test` takes more rows than this in blocks, so that its cost stays linear.
    association_rows: int = 2000

    # Work on fewer kernel values than this is not worth the cost of waking a thread.
    worth_threads: float = 4e5
    # Precomputed Grams with fewer values than this in all are read whole, which saves compiling the
    # loops that read parts of them.
    small_stack: float = 4e6
    # A compiled call reads at most this many values, so that Ctrl-C takes effect promptly.
    values_per_call: float = 8e6
    # One call computes the landmark features of this many rows.
    feature_chunk_rows: int = 2048
    # One call multiplies with about this many stored features, or values within cells.
    values_per_product: int = 2**20
    # A pass that sums over the rows, or scores them, without cells takes this many at a time.
    pass_chunk_rows: int = 16_384
    # The table kernel computes its Gram in tiles of this many entries, which stay in the
    # processor's cache.
    table_tile_pairs: int = 96 * 512
    # Such a tile has this many columns, so that a few of its rows stay in the first-level cache.
    table_tile_width: int = 512
    # The table kernel predicts in tiles of this many pairs of a new row and a support vector, which
    # stay in the second-level cache.
    predict_tile_pairs: int = 2**15
    # Such a tile has at most this many support vectors.
    predict_tile_support: int = 1024

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Apply these limits to every fit in this process, in any thread, until the block ends."""
        before = dict(vars(LIMITS))
        vars(LIMITS).update(vars(self))
        try:
            yield
        finally:
            vars(LIMITS).update(before)


LIMITS = Limits()
