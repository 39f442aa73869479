"""A model's kernels, as a user sees them: grouped into named views, labelled, and as `kernel_`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._data.containers import advice_on_gaps, as_list, is_frame, is_list_like
from .._data.schema import ListSchema, Schema, TableSchema
from .._gram import combined
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from ..kernels import Kernel, PerFeature
from ..kernels._absent import Absence, MeanImputed
from ..kernels._bank import Joined, StackBank, Wrapper

# `LearnedKernel` keeps about this many bytes of single rows that it has prepared.
_RECENT_BYTES = 2**25


@stored("views")
@dataclass(frozen=True, eq=False)
class Views:
    """One bank of all a model's kernels, and the views that they belong to."""

    kernel: Joined | StackBank  # It is a `StackBank` if the kernels were precomputed.
    view_names: list[str]
    view_of: Array  # It has each kernel's view, as a position. A view's kernels are consecutive.

    @classmethod
    def of(cls, kernel: Joined | StackBank, names: list[str], sizes: list[int]) -> "Views":
        """Group a bank's kernels, in their order, into views of these names and sizes."""
        return cls(kernel, names, np.repeat(np.arange(len(names)), sizes))

    @property
    def kernel_names(self) -> list[str]:
        """Each kernel's name: its view's name, indexed as in "a[0]" if the view has several."""
        return member_names(self.view_names, np.bincount(self.view_of))

    @property
    def are_mean_imputed(self) -> bool:
        """Whether a row that lacks a view is placed at that view's mean in feature space.

        With missing="ignore_view" this holds for every view, so checking the first is enough. With
        missing="predict_view" it may hold for only some views, and the answer is unreliable.
        Callers detect that setting from `Model.imputer`.
        """
        kernel = self.kernel
        return isinstance(kernel, Joined) and isinstance(kernel.parts_[0].kernel, MeanImputed)

    @property
    def tells_absence(self) -> Array:
        """A mask of the kernels that read only whether a row lacks their view."""
        mask = np.zeros(len(self.view_of), dtype=bool)
        for part in self.kernel.parts_ if isinstance(self.kernel, Joined) else ():
            mask[part.positions] = isinstance(part.kernel, Absence)
        return mask

    def kernels_other_than(self, kind: type) -> Array:
        """Return the positions of the kernels whose part of the bank is not of this class."""
        assert isinstance(self.kernel, Joined)
        is_kept = np.array([not isinstance(part.kernel, kind) for part in self.kernel.parts_])
        return np.flatnonzero(is_kept[self.kernel.owner_])

    def select(self, kept: Array) -> "Views":
        """Return the views with only the kernels at these ascending positions.

        They must make whole parts of the bank, and include a kernel of each view.
        """
        assert isinstance(self.kernel, Joined)
        parts = [
            replace(part, positions=kept.searchsorted(part.positions))
            for part in self.kernel.parts_
            if part.positions[0] in kept
        ]
        return Views(Joined().join(parts), self.view_names, self.view_of[kept])

    def shares(self, values: Array) -> dict[str, float]:
        """Return ``values / values.sum()`` as a dict by view name, given one value for each view.

        The shares are all 0 if the sum is not positive.
        """
        shares = values / values.sum() if values.sum() > 0 else np.zeros(len(values))
        return dict(zip(self.view_names, shares.tolist(), strict=True))


def member_names(view_names: list[str], sizes: list[int] | Array) -> list[str]:
    """Return a name for each kernel, given the views' names and their numbers of kernels.

    The only kernel of a view "a" is named "a". Several are named "a[0]", "a[1]" and so on.
    """
    return [
        name if size == 1 else f"{name}[{member}]"
        for name, size in zip(view_names, sizes, strict=True)
        for member in range(size)
    ]


def kernel_labels(views: Views, schema: Schema) -> list[str]:
    """Return `kernel_labels_`: each kernel's view, and what sets it apart, such as its width.

    `schema` gives the columns' names, for kernels that read one column each. Precomputed kernels
    have only their names.
    """
    labels = views.kernel_names
    if not isinstance(views.kernel, Joined):
        return labels
    columns = (schema.labels or range(schema.width)) if isinstance(schema, TableSchema) else []
    names = [label if isinstance(label, str) else f"column {label}" for label in columns]
    for part in views.kernel.parts_:
        read = names if part.columns is None else [names[k] for k in np.atleast_1d(part.columns)]
        for position, detail in zip(part.positions, _details(part.kernel, read), strict=True):
            view = views.view_names[views.view_of[position]]
            labels[position] = f"{view}: {detail}" if detail else view
    return labels


def _details(kernel: Kernel, columns: list[str] | None) -> list[str]:
    """Return a short description of each member of the bank `kernel`, such as its width.

    For a `PerFeature` bank, the description starts with the name of the member's column. `columns`
    has the names of the bank's input columns, or is None if they are unknown, as they are after a
    transformer that makes new columns.
    """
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


@stored("learned_kernel")
@dataclass(eq=False)
class LearnedKernel(WithoutCaches):
    """The learned kernel, ``sum_m kernel_weights_[m] / kernel_scales_[m] * K_m``.

    Call it on two sets of rows, or on one set for its Gram. A vector of numbers is one row, and two
    such vectors give a number. If the model was fitted on precomputed kernels, call it on one
    stack.
    """

    _bank: Joined | StackBank
    _weights: Array  # These are the kernel weights, divided by the kernels' scales.
    _schema: Schema

    def __call__(self, A: Any, B: Any = None) -> Any:
        """Return the kernel between the rows of A and those of B, which is A by default."""
        if isinstance(self._bank, StackBank):
            if B is not None:
                raise ValueError("This kernel combines one precomputed stack: call kernel_(stack).")
            return self._bank.contract(np.asarray(self._schema.read(A, None)), self._weights)
        left = self._prepared(A)
        right = left if B is None else self._prepared(B)
        out = np.empty((len(left), len(right)))
        for chunk in chunks(len(left), 2**17 / len(right)):
            out[chunk] = combined(self._bank, left[chunk], right, self._weights)
        return out[0, 0] if self._is_one_row(A) and self._is_one_row(B) else out

    def __repr__(self) -> str:
        return f"LearnedKernel({np.count_nonzero(self._weights)} of {len(self._weights)} kernels)"

    def _is_one_row(self, X: Any) -> bool:
        """Tell whether X is a flat vector that stands for one row.

        If the model was fitted on a list of objects, such as strings, a flat list is many rows.
        """
        takes_vectors = not isinstance(self._schema, ListSchema)
        return takes_vectors and not is_frame(X) and is_list_like(X) and np.ndim(X) == 1

    @cached_property
    def _recent(self) -> dict[bytes, Any]:
        """A cache of prepared single rows, keyed by the bytes of their values.

        Estimators such as `KernelPCA` call a kernel on one pair of rows at a time, so each row
        would otherwise be prepared many times.
        """
        return {}

    def _prepared(self, X: Any) -> Any:
        """Check and prepare the rows X for the kernels, with a cache if X is one vector of floats.

        The cache serves callers that evaluate the kernel on one pair of rows at a time.
        """
        if not (isinstance(X, np.ndarray) and X.dtype.kind == "f" and self._is_one_row(X)):
            return self._prepare(X)
        key = X.astype(np.float64).tobytes()
        if (prepared := self._recent.get(key)) is None:
            # Each entry is taken to need 4 kB for its Python objects, beside its numbers.
            if len(self._recent) * (len(key) + 4096) > _RECENT_BYTES:
                self._recent.clear()
            prepared = self._recent[key] = self._prepare(X)
        return prepared

    def _prepare(self, X: Any) -> Any:
        """Check a user's rows, or one row or string, and prepare them for the bank."""
        X = [as_list(X)] if self._is_one_row(X) else [X] if isinstance(X, str) else X
        schema = self._schema
        # An error about missing values suggests changing the `missing` parameter only if the model
        # has views and does not already accept absent ones.
        refuses = (
            isinstance(schema, TableSchema) and schema.views and not schema.views_may_be_absent
        )
        with advice_on_gaps("error" if refuses else None):
            return self._bank.prepare(schema.read(X, None))
