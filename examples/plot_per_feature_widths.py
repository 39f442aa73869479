"""
A width for each feature
========================

The label is the sign of the product of the first two columns, and the other ten are noise. Neither
real column says anything alone, and one width for all twelve lets the noise into every distance.

``family="per_feature"`` learns a ``gamma`` for each column. The two real columns get the largest,
and the test error falls.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl import GaussianWidthSVC

X = np.random.default_rng(0).normal(size=(3_300, 12))
y = X[:, 0] * X[:, 1] > 0

single = GaussianWidthSVC().fit(X[:300], y[:300])
per_feature = GaussianWidthSVC(family="per_feature").fit(X[:300], y[:300])


def describe(name, model):
    return f"{name}: test error {1 - model.score(X[300:], y[300:]):.1%}"


figure, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
ax.bar(range(12), per_feature.feature_gammas_, label=describe("a width each", per_feature))
ax.axhline(single.gamma_, color="C1", linestyle="--", label=describe("one width", single))
ax.set(xlabel="Column (0 and 1 carry the label)", ylabel="gamma", xticks=range(12))
ax.margins(y=0.3)
ax.legend()
plt.show()
