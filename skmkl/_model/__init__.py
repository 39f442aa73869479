"""Everything that a fitted estimator stores. It holds no Gram, and knows nothing of fitting."""

from .model import Multiclass  # noqa: F401 MOVED
