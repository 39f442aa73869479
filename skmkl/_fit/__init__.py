"""The steps of the one fit: read the input, build the kernels, solve, and describe the result."""
