"""The learned kernel, as a function of rows.

A readable label for each kernel.

The kernels of a model, grouped under the names of their views.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._data.containers import advice_on_gaps, as_list, is_frame, is_list_like
from .._data.schema import ListSchema, Schema, TableSchema
from .._gram.predictors import combined
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from ..kernels import Kernel, PerFeature
from ..kernels._adapters import Absence, MeanImputed
from ..kernels._bank import Joined, StackBank, Wrapper


def member_names(view_names: list[str], sizes: list[int] | Array) -> list[str]:
    return [
        name if size == 1 else f"{name}[{member}]"
        for name, size in zip(view_names, sizes, strict=True)
        for member in range(size)
    ]


@stored("views")
@dataclass(frozen=True, eq=False)
class Views:
    """One bank of all the kernels, and the view of each. A view's kernels are consecutive."""

    kernel: Joined | StackBank
    view_names: list[str]
    view_of: Array

    @classmethod
    def of(cls, kernel: Joined | StackBank, names: list[str], sizes: list[int]) -> "Views":
        return cls(kernel, names, np.repeat(np.arange(len(names)), sizes))

    @property
    def kernel_names(self) -> list[str]:
        return member_names(self.view_names, np.bincount(self.view_of))

    @property
    def are_mean_imputed(self) -> bool:
        kernel = self.kernel
        return isinstance(kernel, Joined) and isinstance(kernel.parts_[0].kernel, MeanImputed)

    @property
    def tells_absence(self) -> Array:
        """Which kernels tell whether a row lacks their view, and read none of its values."""
        mask = np.zeros(len(self.view_of), dtype=bool)
        for part in self.kernel.parts_ if isinstance(self.kernel, Joined) else ():
            mask[part.positions] = isinstance(part.kernel, Absence)
        return mask

    def shares(self, values: Array) -> dict[str, float]:
        """Each view's share of a total; zeros if there is nothing to share."""
        shares = values / values.sum() if values.sum() > 0 else np.zeros(len(values))
        return dict(zip(self.view_names, shares.tolist(), strict=True))


def column_names(schema: Schema) -> list[str]:
    if not isinstance(schema, TableSchema):
        return []
    labels = schema.labels or range(schema.width)
    return [label if isinstance(label, str) else f"column {label}" for label in labels]


def kernel_labels(views: Views, schema: Schema) -> list[str]:
    """The view's name, and what sets the kernel apart within it."""
    labels = views.kernel_names
    if not isinstance(views.kernel, Joined):
        return labels
    names = column_names(schema)
    for part in views.kernel.parts_:
        chosen = [part.columns] if isinstance(part.columns, int) else part.columns
        own = names if chosen is None else [names[column] for column in chosen]
        for position, detail in zip(part.positions, _details(part.kernel, own), strict=True):
            view = views.view_names[views.view_of[position]]
            labels[position] = f"{view}: {detail}" if detail else view
    return labels


def _details(kernel: Kernel, columns: list[str] | None) -> list[str]:
    """`columns` names the kernel's input, if those names are known."""
    if isinstance(kernel, Wrapper):
        return _details(kernel.kernel_, columns if kernel.keeps_columns else None)
    if not isinstance(kernel, PerFeature):
        return kernel.member_labels()
    names = columns or [part.name for part in kernel.parts_]
    return [
        f"{name}, {detail}" if part.kernel.n_kernels > 1 else name
        for name, part in zip(names, kernel.parts_, strict=True)
        for detail in _details(part.kernel, None)
    ]


_RECENT_BYTES = 2**25


@stored("learned_kernel")
class LearnedKernel(WithoutCaches):
    """The learned kernel, ``sum_m kernel_weights_[m] / kernel_scales_[m] * K_m``.

    Call it on two sets of rows, or on one for their Gram. A vector of numbers is one row, and two
    such give a number. If the model was fitted on precomputed kernels, call it on one stack.
    """

    def __init__(self, bank: Joined | StackBank, weights: Array, schema: Schema) -> None:
        self._bank, self._weights, self._schema = bank, weights, schema

    def __repr__(self) -> str:
        return f"LearnedKernel({np.count_nonzero(self._weights)} of {len(self._weights)} kernels)"

    def _is_one_row(self, X: Any) -> bool:
        if isinstance(self._schema, ListSchema) or is_frame(X):
            return False
        return is_list_like(X) and np.ndim(X) == 1

    @cached_property
    def _recent(self) -> dict[bytes, Any]:
        """Single rows, prepared. KernelPCA and its kind ask for every pair of rows in turn."""
        return {}

    def _prepare(self, X: Any) -> Any:
        if not (isinstance(X, np.ndarray) and X.dtype.kind == "f" and self._is_one_row(X)):
            return self._read(X)
        key = X.astype(np.float64).tobytes()
        if (prepared := self._recent.get(key)) is None:
            if len(self._recent) * (len(key) + 4096) > _RECENT_BYTES:
                self._recent.clear()
            prepared = self._recent[key] = self._read(X)
        return prepared

    def _read(self, X: Any) -> Any:
        if self._is_one_row(X):
            X = [as_list(X)]
        schema = self._schema
        has_choice = (
            isinstance(schema, TableSchema) and schema.views and not schema.views_may_be_absent
        )
        with advice_on_gaps("error" if has_choice else None):
            return self._bank.prepare(schema.read([X] if isinstance(X, str) else X, None))

    def __call__(self, A: Any, B: Any = None) -> Any:
        if isinstance(self._bank, StackBank):
            if B is not None:
                raise ValueError("This kernel combines one precomputed stack: call kernel_(stack).")
            return self._bank.contract(np.asarray(self._schema.read(A, None)), self._weights)
        left = self._prepare(A)
        right = left if B is None else self._prepare(B)
        out = np.empty((len(left), len(right)))
        for part in chunks(len(left), 2**17 / len(right)):
            out[part] = combined(self._bank, left[part], right, self._weights)
        return out[0, 0] if self._is_one_row(A) and self._is_one_row(B) else out
