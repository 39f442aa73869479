"""The losses and their solvers. `solve.solve_groups` is the way in.

A fit poses one `Problem` for each binary problem or target (`problem.py`, `losses.py`, `cox.py`).
Problems that share their kernel weights are solved together, by Newton's method on the weights
(`newton.py`) or as one cone programme (`lanckriet.py`). At each step, Newton's method has an
`InnerSolver` solve the problems at fixed weights:

    dual.py      SMO (`smo.py`) on exact kernels, for one problem or a batch of small ones
    smooth.py    Newton's method with conjugate gradients, where every row is a support vector
    primal.py    Newton's method on the features of landmarks

`many_ridges.py` is a shortcut for many regressions with separate weights. `problem.certify` judges
every solver by its duality gap, and `spans.py` tells how a solution would move without a row.
"""
