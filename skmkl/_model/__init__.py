"""Everything that a fitted estimator stores. It holds no Gram, and knows nothing of fitting."""

from .learned_kernel import LearnedKernel
from .model import Model
from .multiclass import Multiclass
from .views import Views

__all__ = ["LearnedKernel", "Model", "Multiclass", "Views"]
