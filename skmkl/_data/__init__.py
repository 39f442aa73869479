"""Reading what users pass: X, the targets, the weights and the groups.

containers
    What may hold X, in memory or in Dask, and how to take rows and columns from it.
schema
    Reading X in fit, checking that new rows have the same columns, and finding columns by name.
table
    `Table`, the one reader of X's values.
written, levels
    What a column of text holds: numbers, times or levels.
targets
    Reading y, the weights and the groups, and pairing them with the rows of X.
hashing
    A key for each row, and the sketch by which a model recognises its training rows.
joining
    The public `join_views`.
"""
