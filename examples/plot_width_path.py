"""
Choosing a width: the span against the objective
================================================

The paper chooses a Gaussian's width by the SVM's own objective. Narrow kernels fit any labels
cheaply, so the objective falls and then stays almost flat: it hardly tells a useful width from one
that only memorises the rows.

:class:`~skmkl.GaussianWidthSVC` uses a smoothed span estimate of the leave-one-out error by
default. That rises on both sides, and picks a much wider kernel. On this data the two choices
predict about equally well.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import make_classification

from skmkl import GaussianWidthSVC
from skmkl.inspection import WidthPathDisplay

X, y = make_classification(
    5_300, n_features=20, n_informative=5, n_redundant=0, flip_y=0.1, random_state=1
)

figure, axes = plt.subplots(1, 2, figsize=(8.5, 3.6), sharex=True, layout="constrained")
for ax, criterion in zip(axes, ["span", "objective"], strict=True):
    model = GaussianWidthSVC(C=10.0, criterion=criterion).fit(X[:300], y[:300])
    WidthPathDisplay.from_estimator(model, ax=ax)
    ax.set_title(f'"{criterion}": test error {1 - model.score(X[300:], y[300:]):.1%}')
plt.show()
