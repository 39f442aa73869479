"""What a fitted model keeps in order to score new rows. These classes are pickled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _persistence
from .._data.errors import abridged
from .._data.tables import as_list, as_table, is_frame
from .._gram import FeatureSource
from .._gram.low_rank import evaluate_expansions
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from ..kernels._joined import Bundle, Joined
from .inputs import restore_absent_views
from .precomputed import PrecomputedViews, as_stack, check_shape
from .solve import Fit
from .views import FeatureViews, Views


def _weight_groups(weights: Array) -> list[tuple[Array, Array]]:
    """Problems with equal weights, which share one combined kernel."""
    if (weights == weights[0]).all():
        return [(np.arange(len(weights)), weights[0])]
    return [(np.array([k]), row) for k, row in enumerate(weights)]


def _combined(kernel: Joined, A: Bundle, B: Bundle, weights: Array) -> Array:
    used, out = np.flatnonzero(weights), np.zeros((len(A), len(B)))
    for some in chunks(len(used), 32):
        out += kernel.combine(A, B, used[some], weights[used[some]])
    return out


@dataclass
class SupportVectors:
    """f = sum_i coef_i K_theta(x_i, .), in tiles, with the weighted kernels only."""

    kernel: Joined
    support: Bundle
    weights: Array  # (n_problems, n_kernels), divided by the scales
    coef: Array

    def scores(self, X: Any, resources: Resources) -> Array:
        data = self.kernel.prepare(X)
        out = np.zeros((len(data), len(self.coef)))
        height = max(96, 2**15 // len(data))

        def fill(part: slice) -> None:
            for problems, weights in _weight_groups(self.weights):
                coef = self.coef[problems]
                rows = np.flatnonzero(coef.any(axis=0))
                for some in (rows[piece] for piece in chunks(len(rows), height)):
                    block = _combined(self.kernel, self.support[some], data[part], weights)
                    out[part, problems] += (coef[:, some] @ block).T

        resources.in_threads(fill, chunks(len(data), 512), 2 * len(data) * len(self.support))
        return out


def _contract(views: PrecomputedViews, stack: Array, weights: Array) -> Array:
    """sum_m weights[m] * stack[:, :, m], refusing NaN in any kernel of the model."""
    used = (
        stack
        if np.array_equal(views.positions, np.arange(views.depth))
        else stack[:, :, views.positions]
    )
    with np.errstate(invalid="ignore", over="ignore"):
        if not np.isfinite(used.sum()):
            name = views.kernel_names[np.isfinite(used).all(axis=(0, 1)).argmin()]
            raise ValueError(
                f"Kernel {name!r} contains NaN or infinity. Compute it on complete rows."
            )
    return used @ weights


@dataclass
class StackColumns:
    """The same sum, read from a precomputed stack."""

    views: PrecomputedViews
    support: Array
    weights: Array
    coef: Array

    def scores(self, X: Array, resources: Resources) -> Array:
        check_shape(X, len(X), self.views.n_train, self.views.depth)
        out = np.empty((len(X), len(self.coef)))
        for part in chunks(len(X), 2**21 / X[0].size):
            for problems, weights in _weight_groups(self.weights):
                block = _contract(self.views, X[part], weights)[:, self.support]
                out[part, problems] = block @ self.coef[problems].T
        return out


@dataclass
class Expansions:
    """Each kernel's own function, over the landmarks or its exact features."""

    kernel: Joined
    landmarks: Bundle
    is_exact: Array
    functions: list[tuple[Array, list[Array]]]  # for each problem: its kernels, their expansions

    def on_prepared(self, data: Bundle) -> Array:
        parts = [
            evaluate_expansions(
                self.kernel, self.landmarks, data, used, self.is_exact[used], vectors
            )
            for used, vectors in self.functions
        ]
        return np.column_stack([part.sum(axis=0) for part in parts])

    def scores(self, X: Any, resources: Resources) -> Array:
        data = self.kernel.prepare(X)
        blocks = [data[part] for part in chunks(len(data), 8192)]
        return np.vstack(
            resources.in_threads(self.on_prepared, blocks, len(data) * len(self.landmarks))
        )


Predictor = SupportVectors | StackColumns | Expansions


class LearnedKernel:
    """The learned kernel, ``sum_m kernel_weights_[m] / kernel_scales_[m] * K_m``.

    Call it on two sets of rows, or on one for their Gram. A vector of numbers is one row, and two
    such give a number. If the model was fitted on precomputed kernels, call it on one stack.
    """

    def __init__(self, views: Views, weights: Array, layout: Any) -> None:
        self._views, self._weights, self._columns = views, weights, layout
        self._on_lists = layout == "list"

    def __repr__(self) -> str:
        return f"LearnedKernel({np.count_nonzero(self._weights)} of {len(self._weights)} kernels)"

    def __getstate__(self) -> dict[str, Any]:
        return _persistence.stamp(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_persistence.migrate(state))

    def _prepare(self, X: Any, views: FeatureViews) -> Bundle:
        if self._on_lists:
            return views.kernel.prepare(as_list([X] if isinstance(X, str) else X))
        X = as_table([list(X)] if np.ndim(X) == 1 else X)
        known = self._columns
        if is_frame(X) and isinstance(known, list):
            X = restore_absent_views(X, known, views, views.imputes)
            if (seen := list(X.columns)) != known:
                lacking = set(known) - set(seen)
                absent = [label for label in known if label in lacking]
                raise ValueError(
                    f"The kernel was learned on columns {abridged(known)}; got {abridged(seen)}. "
                    + (
                        f"It also needs {abridged(absent)}."
                        if absent
                        else "Select those, in order."
                    )
                )
        elif X.shape[1] != (count := len(known) if isinstance(known, list) else known):
            raise ValueError(f"The kernel was learned on columns {count}; got {X.shape[1]}.")
        return views.kernel.prepare(X)

    def __call__(self, A: Any, B: Any = None) -> Any:
        if isinstance(self._views, PrecomputedViews):
            if B is not None:
                raise ValueError("This kernel combines one precomputed stack: call kernel_(stack).")
            stack = as_stack(A)
            check_shape(stack, len(stack), stack.shape[1], self._views.depth)
            return _contract(self._views, stack, self._weights)
        assert isinstance(self._views, FeatureViews)
        left = self._prepare(A, self._views)
        right = left if B is None else self._prepare(B, self._views)
        out = np.empty((len(left), len(right)))
        for part in chunks(len(left), 2**17 / len(right)):
            out[part] = _combined(self._views.kernel, left[part], right, self._weights)
        single = B is not None and not self._on_lists and np.ndim(A) == np.ndim(B) == 1
        return out[0, 0] if single else out


def _on_landmarks(fit: Fit, source: FeatureSource, weights: Array) -> tuple[Predictor, Array]:
    """The predictor, and the coefficients of K_theta that match its scores on the landmarks."""
    features, kernels, functions = source.map, fit.scaled.gram.kernels, []
    for point, solution in zip(fit.points, fit.owners, strict=True):
        vectors = source.split(kernels, point.state.w) if len(kernels) else []
        used = np.flatnonzero(solution.weights)
        functions.append(
            (kernels[used], [features.expansion(kernels[k], vectors[k]) for k in used])
        )
    landmarks = features.landmarks
    predictor = Expansions(features.kernel, landmarks, features.is_exact, functions)
    scores, coef = predictor.on_prepared(landmarks), np.zeros((len(weights), len(landmarks)))
    for problems, row in _weight_groups(weights):
        inner = _combined(features.kernel, landmarks, landmarks, row)
        coef[problems] = (np.linalg.pinv(inner, 1e-13, hermitian=True) @ scores[:, problems]).T
    return predictor, coef


def make_predictor(fit: Fit) -> tuple[Predictor, Array, Array]:
    """The predictor, the support's positions among the rows as given, and its coefficients."""
    sample, weights = fit.scaled.sample, fit.weights / fit.scaled.scales
    if isinstance(sample.gram.source, FeatureSource):
        assert sample.landmarks is not None
        predictor, coef = _on_landmarks(fit, sample.gram.source, weights)
        return predictor, sample.landmarks, coef
    merged = np.zeros((len(weights), len(sample.y)))
    for row, problem, point in zip(merged, fit.problems, fit.points, strict=True):
        row[problem.rows] = point.coef
    # A merged row's coefficient goes back to its copies, in proportion to their weights.
    support = np.flatnonzero(
        np.abs(merged).sum(axis=0).astype(bool)[sample.inverse] & (sample.row_weights > 0)
    )
    origins = sample.inverse[support]
    coef = merged[:, origins] * (sample.row_weights[support] / sample.weights[origins])
    if isinstance(sample.views, PrecomputedViews):
        return StackColumns(sample.views, support, weights, coef), support, coef
    assert isinstance(sample.views, FeatureViews)
    kernel = sample.views.kernel
    rows = sample.data[support].detached(np.unique(kernel.owner_[weights.any(axis=0)]).tolist())
    return SupportVectors(kernel, rows, weights, coef), support, coef
