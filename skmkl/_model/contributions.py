from .columns import feature_contributions  # noqa: F401 MOVED
