"""The stages that every fit goes through. `MultiKernelSVC.fit` calls them in order.

1. `entries` and `tasks` hold what the user asked for: the kernels, the parameters and the loss.
2. `sample` fits the kernels to the training rows, and builds their Gram.
3. `fit` solves the task's problems on that sample, and exports the model.
"""
