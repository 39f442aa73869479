"""How the states of formats 2 and 3 become those of today's classes."""

import pkgutil
from importlib import import_module
from pathlib import Path

for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name.startswith("from_"):
        import_module(f"{__package__}.{module.name}")
