"""Precomputed stacks of shape (n_samples, n_train, n_kernels)."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from .._data.selection import ColumnFinder
from .._gram import Gram
from .._utils.arrays import Array, spread
from .._utils.resources import require_memory
from ..kernels import Kernel
from ..kernels._joined import blaming
from .entries import Entry
from .views import Views

_REMEDY = "Put the kernels on the last axis: np.stack(grams, axis=-1)."


def as_stack(X: Any) -> Array:
    """X as a C-contiguous float64 stack: itself if it is one already, or else one copy."""
    if isinstance(X, list | tuple) and len(X) and getattr(X[0], "ndim", 0) == 2:
        shapes = [np.shape(gram) for gram in X[:5]]
        raise ValueError(
            f"X is a list of Grams, of shapes {shapes}, which cross-validation cannot cut. It must "
            f"be one array of shape (n_samples, n_train, n_kernels), from Grams of equal shape. "
            f"{_REMEDY}"
        )
    if not (isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.ndim in (2, 3) and X.size):
        X = check_array(X, allow_nd=True, ensure_all_finite=False)
    if X.ndim > 3:
        raise ValueError(f"X has shape {X.shape}; wanted (n_samples, n_train, n_kernels).")
    if X.dtype != np.float64 or not X.flags.c_contiguous:
        require_memory(
            8 * X.size,
            "A float64 copy of the precomputed kernels",
            "Pass features and kernels instead.",
        )
    return np.ascontiguousarray(X, dtype=np.float64).reshape(*X.shape[:2], -1)


def check_shape(stack: Array, n_rows: int, n_train: int, depth: int | None = None) -> None:
    """Refuse a stack that is not (n_rows, n_train, depth)."""
    if stack.shape[:2] != (n_rows, n_train) or depth not in (None, stack.shape[2]):
        if not np.isfinite(stack[:64, :64]).all():
            raise ValueError(
                "The precomputed X contains NaN or infinity. Compute it on complete rows."
            )
        seen = stack.shape[:2] if stack.shape[2] == 1 else stack.shape
        raise ValueError(
            f"The precomputed X has shape {seen}; wanted ({n_rows}, {n_train}, "
            f"{depth or 'n_kernels'}): a row for each sample, and a column for each training "
            f"sample, so square in fit. {_REMEDY}"
        )


class PrecomputedViews(Views):
    """Named groups of positions on a stack's last axis. Without any, each kernel is a view."""

    def __init__(self, entries: list[Entry], stack: Array) -> None:
        _, self.n_train, self.depth = stack.shape
        if len(entries) == 1 and entries[0].columns is None and entries[0].name == "precomputed":
            self.positions = np.arange(self.depth)
            names = (
                [f"precomputed[{m}]" for m in self.positions] if self.depth > 1 else ["precomputed"]
            )
            super().__init__(Kernel(), names, [1] * self.depth)
            return
        groups = []
        for name, _, positions in entries:
            with blaming(name):
                if positions is None and len(entries) > 1:
                    raise ValueError(
                        'Give its positions on the last axis: (name, "precomputed", [0]).'
                    )
                chosen = ColumnFinder(stack[0]).find(
                    slice(None) if positions is None else positions
                )
                if chosen == ():
                    raise ValueError('Its entry selects no kernels. Check it, or use "drop".')
            groups.append(np.atleast_1d(chosen))
        self.positions = np.concatenate(groups)
        super().__init__(
            Kernel(), [entry.name for entry in entries], [len(group) for group in groups]
        )


def twin_keys(gram: Gram) -> Array:
    """For each row, the first row that is the same point in every kernel's feature space."""
    everyone, probes = np.arange(gram.n_rows), spread(gram.n_rows, 3)
    diagonals = gram.diagonals
    with np.errstate(all="ignore"):  # values that are not finite are reported later, by name
        sizes = np.abs(diagonals).max(axis=1) + 1e-300
        signature = (1 / sizes) @ (
            np.sqrt([2.0, 3.0, 5.0])[: len(probes)] @ gram.block(probes, everyone)
        )
        order = np.argsort(signature, kind="stable")
        close = np.flatnonzero(np.diff(signature[order]) <= 1e-12 * gram.n_kernels)
        keys = everyone.copy()
        for i, j in zip(order[close], order[close + 1], strict=True):
            between = gram.block(np.array([i]), np.array([j]))[:, 0, 0]
            apart = np.abs(between - diagonals[:, i]) + np.abs(between - diagonals[:, j])
            if (apart <= 1e-14 * sizes).all():
                keys[j] = keys[i]
    firsts = np.full(gram.n_rows, gram.n_rows)
    np.minimum.at(firsts, keys, everyone)
    return firsts[keys]
