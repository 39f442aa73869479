"""The searches behind GaussianWidthSVC, one for each family."""
