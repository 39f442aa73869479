"""The estimators: parameters and docstrings. Each runs a search, and copies its model's fields."""
