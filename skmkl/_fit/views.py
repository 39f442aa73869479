"""The entries of `kernels`, fitted to the training rows."""

from collections import defaultdict
from typing import Any

import numpy as np

from .._data.hashing import row_keys
from .._data.selection import ColumnFinder
from .._data.tables import take_columns
from .._utils.arrays import Array
from ..kernels import RBF, Kernel
from ..kernels._joined import Columns, Joined, Part, blaming
from ..kernels._missing import MeanImputed
from ..kernels._radial import Gaussians
from ..kernels._wrappers import as_kernel
from .entries import Entry


class Views:
    """The kernels' names, the view of each, and what is known of them all, in `kernel`."""

    def __init__(self, kernel: Kernel, names: list[str], sizes: list[int]) -> None:
        self.kernel, self.view_names = kernel, names
        self.view_of = np.repeat(np.arange(len(names)), sizes)

    @property
    def kernel_names(self) -> list[str]:
        return [
            name if size == 1 else f"{name}[{member}]"
            for name, size in zip(self.view_names, np.bincount(self.view_of), strict=True)
            for member in range(size)
        ]

    def shares(self, values: Array) -> dict[str, float]:
        """Each view's share of a total; zeros if there is nothing to share."""
        shares = values / values.sum() if values.sum() > 0 else np.zeros(len(values))
        return dict(zip(self.view_names, shares.tolist(), strict=True))


def _is_plain_gaussian(kernel: Any) -> bool:
    """Whether it is an RBF of a valid, fixed width. Others meet their own checks in `fit`."""
    return (
        type(kernel) is RBF
        and isinstance(kernel.gamma, float | int | np.floating | np.integer)
        and not isinstance(kernel.gamma, bool)
        and isinstance(kernel.normalize, bool)
        and bool(0 <= kernel.gamma < np.inf)
    )


def _selection(entry: Entry, X: Any) -> Columns:
    if entry.columns is None:
        return None
    with blaming(entry.name):
        columns = ColumnFinder(X).find(entry.columns)
        if columns == ():
            raise ValueError('Its entry selects no columns. Check the selection, or use "drop".')
    return columns


class FeatureViews(Views):
    """Kernels on columns of X. Gaussians on the same columns become one bank."""

    kernel: Joined

    def __init__(self, entries: list[Entry], X: Any, y: Any, weights: Array, impute: bool) -> None:
        weights_if_any = None if (weights == 1).all() else weights
        groups: dict[tuple, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            shared = _is_plain_gaussian(entry.kernel)
            groups[_selection(entry, X), None if shared else index].append(index)
        fitted, sizes = [], np.ones(len(entries), dtype=np.intp)
        for (columns, _), members in groups.items():
            first = entries[members[0]]
            with blaming(first.name, columns, X):
                if len(members) > 1:
                    kernel: Kernel = Gaussians([entries[k].kernel.gamma for k in members])
                else:
                    kernel = as_kernel(first.kernel)
                kernel = MeanImputed(kernel) if impute else kernel
                kernel.fit(take_columns(X, columns), y, weights_if_any)
            sizes[members] = kernel.n_kernels // len(members)
            fitted.append((first.name, kernel, columns, members))
        starts = np.cumsum(sizes) - sizes
        parts = [
            Part(
                name,
                kernel,
                columns,
                (starts[members, None] + np.arange(sizes[members[0]])).ravel(),
            )
            for name, kernel, columns, members in fitted
        ]
        super().__init__(Joined().join(parts), [entry.name for entry in entries], sizes.tolist())

    @property
    def imputes(self) -> bool:
        """Whether a row may lack a whole view."""
        return isinstance(self.kernel.parts_[0].kernel, MeanImputed)

    def lacks_whole_views(self, given: list, names: list) -> bool:
        """Whether the `given` column names are the training table's, less those of some views."""
        absent = set(names) - set(given)
        if not absent or not all(isinstance(name, str) for name in names):
            return False
        selections = [part.columns for part in self.kernel.parts_ if part.columns is not None]
        groups = [{names[column] for column in np.atleast_1d(columns)} for columns in selections]
        whole = set().union(*(group for group in groups if group <= absent))
        return absent == whole and given == [name for name in names if name not in absent]

    def row_keys(self, X: Any) -> Array:
        """Fingerprints of the columns that some kernel reads."""
        selections: list = [part.columns for part in self.kernel.parts_]
        if None in selections:
            return row_keys(X)
        used = np.unique(np.concatenate([np.atleast_1d(columns) for columns in selections]))
        return row_keys(take_columns(X, tuple(used.tolist())))
