"""Everything that a fitted estimator stores. It holds no Gram, and knows nothing of fitting."""

from .model import Model, Multiclass
from .views import LearnedKernel, Views

__all__ = ["LearnedKernel", "Model", "Multiclass", "Views"]
