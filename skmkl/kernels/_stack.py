"""The kernels of a precomputed stack."""

from typing import Any

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array
from ._base import Kernel


@stored("stack_bank")
class StackBank(Kernel):
    """Some positions on a stack's last axis. Nothing is known of them but their names."""

    def __init__(self, positions: Array, names: list[str]) -> None:
        self.positions = positions
        self.names = names
        self.n_kernels = len(positions)

    def prepare(self, X: Any) -> Any:
        return X

    def contract(self, stack: Array, weights: Array) -> Array:
        """sum_m weights[m] * stack[:, :, positions[m]], refusing NaN in any of the kernels."""
        everything = np.array_equal(self.positions, np.arange(stack.shape[2]))
        used = stack if everything else stack[:, :, self.positions]
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.isfinite(used.sum()):
                name = self.names[np.isfinite(used).all(axis=(0, 1)).argmin()]
                raise ValueError(
                    f"Kernel {name!r} contains NaN or infinity. Compute it on complete rows."
                )
        return used @ weights
