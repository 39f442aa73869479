"""A fitted model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._data.fingerprints import RowSketch
from .._data.schema import Schema
from .._data.tables import is_distributed
from .._gram.predictors import Predictor
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.blas import single_threaded_blas
from .._utils.resources import Resources
from .multiclass import Multiclass
from .views import Views


@stored("model")
@dataclass(frozen=True, eq=False)
class Model:
    """What scores new rows, and `attributes`, which an estimator shows as its own."""

    schema: Schema
    views: Views
    predictor: Predictor
    attributes: dict[str, Any]
    multiclass: Multiclass | None = None
    row_sketch: RowSketch | None = None

    def scores(
        self, X: Any, intercepts: Array, finish: Callable[[Array], Array], n_jobs: int | None
    ) -> Any:
        """`finish` of each problem's f on rows that the schema has read; lazy for a Dask array."""
        score = partial(_finished_scores, self.predictor, intercepts, finish)
        if is_distributed(X):
            example = finish(intercepts[None])
            return X.map_blocks(
                partial(score, Resources(n_jobs=1)),
                drop_axis=[1] if example.ndim == 1 else [],
                chunks=(X.chunks[0], *example.shape[1:]),
                meta=example[:0],
            )
        with single_threaded_blas():
            return score(Resources(n_jobs=n_jobs), X)


def _finished_scores(
    predictor: Predictor, intercepts: Array, finish: Callable, resources: Resources, X: Any
) -> Array:
    return finish(predictor.scores(X, resources) + intercepts)
