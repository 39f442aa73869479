"""What the bounds need to know of one binary classifier and its bank."""

from dataclasses import dataclass, replace

from .._utils.arrays import Array
from ._chaos import Draws


@dataclass(frozen=True, eq=False)
class Evidence:
    """Everything is on the unscaled kernels, all of them, and on all the rows, unweighted."""

    margins: Array
    intercept: float
    norms: Array  # |f_m|
    diagonals: Array  # K_m(x_i, x_i)
    centre_products: Array  # <phi_m(x_i), c_m>, c_m being a mean of training features
    centre_norms: Array  # |c_m|^2
    suprema: Array  # of K_m(x, x) over the input space
    non_negative: bool
    draws: Draws | None

    def divided(self, scales: Array) -> "Evidence":
        """The same classifier, written on the kernels K_m / scales[m]."""
        draws = self.draws and replace(
            self.draws,
            values=self.draws.values / scales,
            second_moments=self.draws.second_moments / scales**2,
        )
        return replace(
            self,
            norms=self.norms * scales**0.5,
            diagonals=self.diagonals / scales[:, None],
            centre_products=self.centre_products / scales[:, None],
            centre_norms=self.centre_norms / scales,
            suprema=self.suprema / scales,
            draws=draws,
        )
