"""The one reader of rows: arrays, sparse matrices, lists, tables and stacks of Grams."""
