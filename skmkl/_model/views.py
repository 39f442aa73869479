"""The kernels of a model, grouped under the names of their views."""

from dataclasses import dataclass

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array
from ..kernels._joined import Joined
from ..kernels._missing import Absence, MeanImputed
from ..kernels._stack import StackBank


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
