"""Keeps the largest imports out of garbage collections, in each process that a test starts.

Going through their objects, during the import and again at the exit, takes a fifth of a short
program's time.
"""

import gc
import importlib.abc
import importlib.machinery
import sys


def import_frozen(execute, module):
    enabled = gc.isenabled()
    gc.disable()
    try:
        execute(module)
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "torch_geometric"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: import_frozen(execute, module)
        return spec


sys.meta_path.insert(0, Finder())
