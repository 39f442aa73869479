"""The estimators. Each one's `fit` calls the stages of a fit in order; `svc.py` explains them."""
