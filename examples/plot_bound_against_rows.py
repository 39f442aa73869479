"""
The bound as the rows grow
==========================

``generalization_bound_`` is computed from the training rows alone. With probability 0.95 the true
error rate is below it, if the rows are independent, and the kernels and preprocessing were fixed
before seeing them, as they are here.

The bound stays above the error on fresh rows, and approaches it as the rows grow. The span
estimate is much closer, and guarantees nothing. A small ``C`` keeps the bound low.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl import MultiKernelSVC

rng = np.random.default_rng(0)


def draw(n):
    """Two noisy, concentric rings."""
    y, angle = rng.integers(2, size=n), rng.uniform(0, 2 * np.pi, n)
    X = np.c_[np.cos(angle), np.sin(angle)] * (1 + y[:, None])
    return X + rng.normal(scale=0.3, size=X.shape), y


X_test, y_test = draw(10_000)
sizes = [100, 200, 400, 800, 1600, 3200]
models = [MultiKernelSVC(C=0.1, scaling="variance").fit(*draw(n)) for n in sizes]

figure, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
bound = "bound (probability 0.95; independent rows, fixed kernels)"
ax.semilogx(sizes, [model.generalization_bound_ for model in models], "o-", label=bound)
ax.plot(sizes, [model.bounds_.span for model in models], "s--", label="span estimate")
ax.plot(sizes, [1 - model.score(X_test, y_test) for model in models], "k.-", label="test error")
ax.set_xticks(sizes, sizes)
ax.minorticks_off()
ax.set(xlabel="Training rows", ylabel="Error rate", ylim=(0, 1.2 * ax.get_ylim()[1]))
ax.legend()
plt.show()
