from .terms import (
    Predictor,  # noqa: F401 MOVED
)
