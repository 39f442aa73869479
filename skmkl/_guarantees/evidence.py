from . import rows_to_estimate_on  # noqa: F401 MOVED
