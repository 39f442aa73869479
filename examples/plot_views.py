"""
Which views matter
==================

Three views of two columns describe the same rows. Two of them carry the label, each in a shape
that no line separates. The third is noise. One fit weighs six Gaussian kernels for each view.

``view_importances_`` gives the noise almost nothing. Its share of the *weight* is larger: narrow
kernels on noise act as a ridge, which helps the fit without saying anything about new rows. Read
the importances, not the weights, to learn which sources matter.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl import MultiKernelSVC
from skmkl.inspection import KernelWeightsDisplay

rng = np.random.default_rng(0)
y = rng.integers(2, size=400)
turn, half_turn = rng.uniform(0, 2 * np.pi, len(y)), rng.uniform(0, np.pi, len(y))
sources = {
    "rings": np.c_[np.cos(turn), np.sin(turn)] * (1.3 - 0.9 * y[:, None]),
    "moons": np.c_[np.cos(half_turn) + y - 0.5, (np.sin(half_turn) - 0.2) * (1 - 2 * y)],
    "noise": rng.normal(scale=0.5, size=(len(y), 2)),
}
X = np.hstack(list(sources.values())) + rng.normal(size=(len(y), 6)) * np.repeat([0.3, 0.5, 0.4], 2)

views = [(name, "auto", [2 * k, 2 * k + 1]) for k, name in enumerate(sources)]
model = MultiKernelSVC(views, scaling="variance").fit(X, y)

figure, axes = plt.subplots(
    1, 4, figsize=(9, 2.5), width_ratios=[1, 1, 1, 1.5], layout="constrained"
)
for ax, (name, _, columns) in zip(axes[:3], views, strict=True):
    ax.scatter(*X[:, columns].T, c=np.where(y, "#e8833a", "#2a9d8f"), s=9, alpha=0.8, linewidths=0)
    ax.set_title(name)
    ax.set_axis_off()
KernelWeightsDisplay.from_estimator(model, by="view", ax=axes[3])
plt.show()
