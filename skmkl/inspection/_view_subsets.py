"""Copies of an estimator that keep only some of its views, however deeply it is wrapped."""

from collections.abc import Mapping, Sequence
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from .._data.errors import abridged
from .._data.selection import as_selection
from .._estimators.base import KernelEstimator
from .._fit import entries
from .._model.views import member_names


def _parts(estimator: Any) -> dict[str, Any]:
    """The estimator and those within it, by the prefix of their parameters."""
    inner = {f"{name}__": value for name, value in estimator.get_params().items()}
    return {"": estimator} | {
        prefix: value
        for prefix, value in inner.items()
        if hasattr(value, "get_params") and not isinstance(value, type)
    }


def _thawed(estimator: Any) -> Any:
    """A clone in which the kernel machine is not frozen: it must be fitted on every fold."""
    if isinstance(estimator, FrozenEstimator):
        return _thawed(estimator.estimator)
    estimator = clone(estimator)
    for prefix, part in _parts(estimator).items():
        if isinstance(part, FrozenEstimator):
            inner = _thawed(part)
            if any(isinstance(each, KernelEstimator) for each in _parts(inner).values()):
                estimator.set_params(**{prefix.removesuffix("__"): inner})
    return estimator


def _searched_parameters(parts: dict[str, Any]) -> list[str]:
    names = []
    for prefix, part in parts.items():
        grids = getattr(part, "param_grid", None) or getattr(part, "param_distributions", [])
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            names += [f"{prefix}estimator__{name}" for name in grid]
    return names


def _view_entries(kernels: Any, depth: int) -> list[entries.Entry]:
    """An entry for each view. Each kernel of an undivided stack is one."""
    live = entries.live_entries(kernels)
    if len(live) == 1 and live[0].name == "precomputed" and live[0].columns is None:
        names = member_names([live[0].name], [depth])
        return [entries.Entry(name, "precomputed", [k]) for k, name in enumerate(names)]
    return live


class ViewSubsets:
    """The views of the one kernel machine in an estimator. `depth` counts precomputed kernels."""

    def __init__(self, estimator: Any, depth: int) -> None:
        self.estimator = _thawed(estimator)
        parts = _parts(self.estimator)
        machines = {key: part for key, part in parts.items() if isinstance(part, KernelEstimator)}
        if len(machines) != 1:
            raise ValueError(
                "view_significance needs one skmkl estimator, alone or in a Pipeline or wrapper; "
                f"this {type(estimator).__name__} holds {len(machines)}."
            )
        ((prefix, machine),) = machines.items()
        own = machine.get_params(deep=False)
        parameter = next((name for name in ("views", "kernels") if name in own), None)
        if parameter is None:
            raise ValueError(
                f"{type(machine).__name__} has no views. Use an estimator that takes them, such as "
                "MultiKernelSVC({'name': columns, ...})."
            )
        self._key = prefix + parameter
        entries.check(machine.kernels, reserved=own)
        self._entries = _view_entries(machine.kernels, depth)
        self.names = [entry.name for entry in self._entries]
        searched = _searched_parameters(parts)
        self._refuse_search_over_views(searched, prefix)
        if "bound" in own and "cv" not in own and not searched:  # a search may score by the bound
            machine.set_params(bound=None)

    def _refuse_search_over_views(self, searched: list[str], prefix: str) -> None:
        views = tuple(f"{key}__" for key in (self._key, *(prefix + name for name in self.names)))
        for name in searched:
            if f"{name}__".startswith(views) or prefix.startswith(f"{name}__"):
                raise ValueError(
                    f"The search sets {name.removeprefix('estimator__')!r}, but view_significance "
                    "chooses each fit's views. Take that out of the grid, and fix its value."
                )

    def positions(self, covariates: Any) -> tuple[int, ...]:
        """Those of the views that are named as covariates."""
        names = [] if covariates is None else list(as_selection(covariates))
        if unknown := [name for name in names if name not in self.names]:
            raise ValueError(
                f"covariates must be names of views, and {abridged(unknown)} are not among "
                f"{abridged(self.names)}. Make a view of those columns, and pass its name."
            )
        if set(names) == set(self.names):
            raise ValueError("Every view is a covariate. Leave at least one to be tested.")
        return tuple(k for k, name in enumerate(self.names) if name in names)

    def keeping(self, views: Sequence[int]) -> Any:
        """An unfitted copy with the views at these positions."""
        kept = entries.SomeViews(tuple(self._entries[k]) for k in views)
        return clone(self.estimator).set_params(**{self._key: kept})
