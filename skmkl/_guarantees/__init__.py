"""The bounds and estimates of a fit. `families.py` lists the bounds; `report.py` gathers them."""
