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
from skmkl.inspection import MetricDisplay

X = np.random.default_rng(0).normal(size=(3_300, 12))
y = X[:, 0] * X[:, 1] > 0

single = GaussianWidthSVC().fit(X[:300], y[:300])
per_feature = GaussianWidthSVC(family="per_feature").fit(X[:300], y[:300])

display = MetricDisplay.from_estimator(per_feature)
errors = [1 - model.score(X[300:], y[300:]) for model in (single, per_feature)]
display.figure_.suptitle(
    f"Test error: {errors[0]:.1%} with one width, {errors[1]:.1%} with one each"
)
plt.show()
