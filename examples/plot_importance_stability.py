"""
How stable the importances are
==============================

An importance is an estimate, and moves with the rows. Here each dot is one training fold of the
breast cancer data, whose 30 columns form three views; a fourth view is noise.

The "worst" measurements lead in every fold, and the noise stays near zero. The shares themselves
move from fold to fold. Folds share most of their rows, so a fresh sample would move them more.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import RepeatedStratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import MultiKernelSVC

rng = np.random.default_rng(0)
X, y = load_breast_cancer(return_X_y=True)
X = np.hstack([X, rng.normal(size=(len(y), 10))])
names = ["mean", "error", "worst", "noise"]
views = [(name, "auto", slice(10 * k, 10 * k + 10)) for k, name in enumerate(names)]

folds = cross_validate(
    make_pipeline(StandardScaler(), MultiKernelSVC(views, bound=None)),
    X,
    y,
    cv=RepeatedStratifiedKFold(n_splits=5, n_repeats=4, random_state=0),
    return_estimator=True,
)

figure, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
for row, name in enumerate(names):
    shares = [pipeline[-1].view_importances_[name] for pipeline in folds["estimator"]]
    ax.scatter(shares, row + rng.uniform(-0.2, 0.2, len(shares)), s=20, alpha=0.7)
ax.set_yticks(range(len(names)), names)
ax.set(xlabel="Importance, in each of 20 training folds", xlim=(-0.02, 1.02), ylim=(3.5, -0.5))
plt.show()
