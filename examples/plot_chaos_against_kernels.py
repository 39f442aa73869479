"""
The price of more kernels
=========================

The Rademacher chaos complexity measures how well the best of the candidate kernels can follow
random labels. It is the price of learning the kernel in the paper's bounds.

More widths of one Gaussian, within a fixed range, soon cost nothing: neighbouring widths are
nearly the same kernel. Gaussians on independent columns keep adding to it, but slowly: each
doubling of their number adds only a little.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl.bounds import chaos_complexity

X = np.random.default_rng(0).normal(size=(100, 256))
squares = (X[:, None, :] - X[None, :, :]) ** 2  # shape (rows, rows, columns)
counts = 2 ** np.arange(9)


def widths(count):
    """The middles of equal parts of the range from 1/64 to 64, on a log scale."""
    return np.geomspace(1 / 64, 64, 2 * count + 1)[1::2]


banks = {
    "one width, on more columns": lambda count: np.exp(-squares[:, :, :count]),
    "more widths, on one column": lambda count: np.exp(-squares[:, :, :1] * widths(count)),
}

figure, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
for label, bank in banks.items():
    chaos = [chaos_complexity(bank(count), n_draws=1000) for count in counts]
    errors = [2 * estimate.stderr for estimate in chaos]
    ax.errorbar(counts, [float(c) for c in chaos], errors, marker="o", markersize=4, label=label)
ax.set_xscale("log", base=2)
ax.set_xticks(counts, counts)
ax.set(xlabel="Kernels", ylabel="Chaos complexity (± 2 standard errors)", ylim=(0, None))
ax.legend()
plt.show()
