"""The search of the AutoKernel pair: the rank, C, and the scale of the scores."""
