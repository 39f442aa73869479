"""Everything that a fitted estimator stores. It holds no Gram, and knows nothing of fitting."""
