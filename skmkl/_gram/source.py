"""What every holder of kernel values provides."""

from collections.abc import Iterator

from .._utils.arrays import Array, chunks
from .._utils.resources import Resources


class Source:
    """The values of `n_kernels` kernels on `n_rows` rows. All arguments are index arrays."""

    n_rows: int
    n_kernels: int
    resources: Resources

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """A new array of shape (kernels, rows, columns)."""
        raise NotImplementedError

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        """Shape (kernels, rows)."""
        raise NotImplementedError

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """`coef @ K[rows, columns]` for each kernel, shape (len(coef), kernels, columns)."""
        raise NotImplementedError

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """`coef @ K[rows, rows] @ coef` for each kernel."""
        raise NotImplementedError

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        """The weighted sum of the kernels. Without columns, the symmetric matrix on the rows."""
        raise NotImplementedError

    def fill(self, kernels: Array, rows: Array) -> Array:
        """A new stack of shape (rows, rows, kernels)."""
        raise NotImplementedError

    def worth_storing(self, kernels: Array, rows: Array) -> bool:
        """Whether a compact copy would be quicker to read many times."""
        return False


def upper_tiles(n_rows: int, height: float, width: float) -> Iterator[tuple[slice, slice]]:
    """Tiles that cover the upper triangle. A tile is on the diagonal if its slices are equal."""
    for rows in chunks(n_rows, height):
        yield rows, rows
        for part in chunks(n_rows - rows.stop, width):
            yield rows, slice(rows.stop + part.start, rows.stop + part.stop)
