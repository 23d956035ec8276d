"""wholestore under WholeGraph's name."""

import importlib
import pkgutil
import sys

from wholestore.compat import wholegraph as torch

# The release whose API this is. Callers compare it with others as a string.
__version__ = "26.08.00"

sys.modules[f"{__name__}.torch"] = torch
for _module in pkgutil.iter_modules(torch.__path__):
    sys.modules[f"{__name__}.torch.{_module.name}"] = importlib.import_module(
        f"{torch.__name__}.{_module.name}"
    )
importlib.import_module(f"{__name__}.binding.wholememory_binding")
