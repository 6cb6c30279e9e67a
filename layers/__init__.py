"""The layer classes and losses. Importing this package registers them; docs/guide/layers.md describes them."""

import importlib
import pkgutil

__all__: list[str] = []

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
