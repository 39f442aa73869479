"""Solvers. Each takes a Gram, problems, a set of weights and settings, and returns a Solution."""
