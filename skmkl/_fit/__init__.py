"""The one fit. Start at `fit.fit`, which takes parameters, a task and rows."""
