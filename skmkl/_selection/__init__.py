"""The searches that choose a model's parameters on held-out rows.

choose_c.py          C, wherever an estimator chooses it for itself
grid.py              C and p on a user's grid, for `MultiKernelSVCCV`
width.py             one Gaussian width, for `GaussianWidthSVC`
width_families.py    its mixtures and metrics
scale.py             the scale of a skewed target, and the map from scores to predictions
calibration.py       the map from a classifier's scores to probabilities
"""
