from .levels import OneHotEncoding  # noqa: F401 MOVED
