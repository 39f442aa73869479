"""Losses and solvers. `solve.solve` is the way in: a Gram and problems give a Solution."""
