"""The bottom layer: helpers that know nothing of kernels."""
