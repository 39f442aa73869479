"""What the regressors share: predictions through the loss's link."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from .._data.distributed import in_one_order
from .._data.tables import n_rows
from .._solvers.losses import REGRESSION_LOSSES
from .._utils.arrays import Array
from .base import KernelEstimator


def _predictions(loss: str, scores: Array) -> Array:
    values = REGRESSION_LOSSES[loss].inverse_link(scores)
    return values[:, 0] if values.shape[1] == 1 else values


class KernelRegressor(RegressorMixin, KernelEstimator):
    """A kernel estimator with one problem for each target."""

    loss = "squared_error"

    @property
    def _score_name(self) -> str:
        return REGRESSION_LOSSES[self._model.loss].score_name

    def __sklearn_tags__(self) -> Any:
        tags, loss = super().__sklearn_tags__(), REGRESSION_LOSSES.get(str(self.loss))
        tags.target_tags.multi_output = loss is not None and loss.takes_several_targets
        tags.target_tags.positive_only = loss is not None and loss.needs_non_negative_targets
        return tags

    def _has_seen(self, X: Any, y: Any = None) -> bool | None:
        """Tell whether these rows overlap the training rows. An older model cannot tell."""
        X, sketch = self._read(X), self._model.row_sketch
        return None if sketch is None else sketch.overlaps(X, np.zeros(n_rows(X), dtype=np.intp))

    def predict(self, X: Any) -> Array:
        """Predict the rows' targets.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        check_is_fitted(self)
        return self._scores(X, partial(_predictions, self._model.loss))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the R² on some rows. Lazy rows and targets are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))
