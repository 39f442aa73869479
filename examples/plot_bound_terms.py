"""
The terms of the bounds
=======================

Each bound is a sum of terms, and the largest shows what holds it up. Three guarantees come from the
training rows alone, and a small ``C`` keeps them low. Held-out rows give a much tighter one. The
span *estimate* lies close to the error on those rows. The paper's Corollary 4 is far above 1.

The rows here are independent and nothing is preprocessed, so the assumptions under the plot hold.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import make_moons
from sklearn.utils import resample

from skmkl import MultiKernelSVC
from skmkl.inspection import BoundDisplay

# make_moons spaces its rows evenly. Draws with replacement from a large set are independent.
population = make_moons(200_000, noise=0.25, random_state=0)
X, y = resample(*population, n_samples=1_000, random_state=0)
X_test, y_test = resample(*population, n_samples=1_000, random_state=1)

model = MultiKernelSVC(C=0.1, scaling="variance").fit(X, y)
BoundDisplay.from_estimator(model, X_test, y_test)
plt.show()

# %%
# The same figures as a table.
model.bounds_
