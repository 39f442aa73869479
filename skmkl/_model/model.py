"""A fitted model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._data.cautions import expecting_gaps
from .._data.distributed import map_rows
from .._data.fingerprints import RowSketch
from .._data.opened import Selections
from .._data.schema import Schema
from .._data.tables import is_distributed, n_rows
from .._gram.predictors import Predictor
from .._persistence import stored
from .._persistence.plain import PlainState
from .._utils.arrays import Array
from .._utils.blas import single_threaded_blas
from .._utils.resources import Resources
from ..kernels._joined import Joined
from .absent import ViewImputer, absent_views, warn_of_absent_views
from .hazard import BaselineHazard
from .multiclass import Multiclass
from .spread import Spread
from .views import Views


@stored("model")
@dataclass(frozen=True, eq=False)
class Model(PlainState):
    """What scores new rows, and `attributes`, which an estimator shows as its own."""

    schema: Schema
    views: Views
    predictor: Predictor
    attributes: dict[str, Any]
    multiclass: Multiclass | None = None
    row_sketch: RowSketch | None = None
    imputer: ViewImputer | None = None
    resolution: float = 0.0  # the standard error of a constant score, from the training rows
    loss: str = "squared_error"  # whose link turns the scores of a regression into predictions
    spread: Spread | None = None
    baseline: BaselineHazard | None = None

    def scores(
        self, X: Any, intercepts: Array, finish: Callable[[Array], Array], n_jobs: int | None
    ) -> Any:
        """`finish` of each problem's f on rows that the schema has read; lazy for Dask."""
        compute = partial(self._finished_scores, intercepts, finish)
        return on_rows(compute, X, lambda: finish(intercepts[None]), n_jobs)

    def contributions(self, X: Any, intercepts: Array, n_jobs: int | None) -> Any:
        """Each view's part of each problem's f, shape (n_rows, n_views, n_problems)."""
        shape = 1, len(self.views.view_names), len(intercepts)
        return on_rows(partial(self._contributions, intercepts), X, lambda: np.zeros(shape), n_jobs)

    def quantiles(
        self, X: Any, intercepts: Array, link: Callable, levels: Array, n_jobs: int | None
    ) -> Any:
        """Shape (n_rows, n_levels, n_targets). `link` turns scores into predictions."""
        compute = partial(self._quantiles, intercepts, link, levels)
        return on_rows(compute, X, lambda: np.zeros((1, len(levels), len(intercepts))), n_jobs)

    def _quantiles(
        self, intercepts: Array, link: Callable, levels: Array, resources: Resources, X: Any
    ) -> Array:
        assert self.spread is not None
        if (absent := self._absent(X)) is None:
            data = self.views.kernel.prepare(X)
            centres = link(self.predictor.scores(data, resources) + intercepts)
            return self.spread.quantiles(data, centres, np.zeros(centres.shape), levels)
        parts, variances = self._imputed(X, absent, intercepts, resources)
        scores = parts.sum(axis=1) + intercepts
        variances = (link(scores + np.sqrt(variances)) - link(scores)) ** 2
        with expecting_gaps():
            data = self.views.kernel.prepare(X)
        return self.spread.quantiles(data, link(scores), variances, levels)

    def _absent(self, X: Any) -> Array | None:
        """Which rows lack which views, if any do and the model has to predict their parts."""
        if not (self.imputer or self.views.are_mean_imputed):
            return None
        absent = absent_views(self.views, X)
        ignored = None if self.imputer else self.attributes["view_importances_"]
        warn_of_absent_views(self.views, absent, ignored)
        return absent if self.imputer and absent.any() else None

    def raw_scores(self, intercepts: Array, resources: Resources, X: Any) -> Array:
        """Each problem's f, on rows in memory."""
        kernel = self.views.kernel
        # The search for absent views and the kernels then read the table once.
        table = Selections(X, kernel.selections) if isinstance(kernel, Joined) else X
        if (absent := self._absent(table)) is None:
            return self.predictor.scores(kernel.prepare(table), resources) + intercepts
        return self._imputed(X, absent, intercepts, resources)[0].sum(axis=1) + intercepts

    def _finished_scores(
        self, intercepts: Array, finish: Callable, resources: Resources, X: Any
    ) -> Array:
        return finish(self.raw_scores(intercepts, resources, X))

    def _contributions(self, intercepts: Array, resources: Resources, X: Any) -> Array:
        if (absent := self._absent(X)) is not None:
            return self._imputed(X, absent, intercepts, resources)[0]
        data, views = self.views.kernel.prepare(X), range(len(self.views.view_names))
        parts = [
            self.predictor.only(self.views.view_of == v).scores(data, resources) for v in views
        ]
        return np.stack(parts, axis=1)

    def _imputed(
        self, X: Any, absent: Array, intercepts: Array, resources: Resources
    ) -> tuple[Array, Array]:
        assert self.imputer is not None
        return self.imputer.contributions(
            self.views, self.predictor, X, absent, intercepts, resources
        )


def on_rows(
    compute: Callable[[Resources, Any], Array],
    X: Any,
    make_example: Callable[[], Array],
    n_jobs: int | None,
) -> Any:
    """`compute` on the rows, or lazily on each chunk. The example is a result for one row."""
    if is_distributed(X):
        return map_rows(partial(compute, Resources(n_jobs=1)), X, make_example())
    # OpenBLAS starts no thread for one row, and the limit would take a tenth of its time.
    with single_threaded_blas() if n_rows(X) > 1 else nullcontext():
        return compute(Resources(n_jobs=n_jobs), X)
