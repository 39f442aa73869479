from .columns import feature_importances  # noqa: F401 MOVED
