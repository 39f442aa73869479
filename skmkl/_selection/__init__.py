"""Searches over C, p, widths and metrics. Each is a loop around `fit`."""
