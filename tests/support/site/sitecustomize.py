"""Puts each Python process that ci/simulated.sh starts on the simulated GPU."""

import gc
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path


def route_operators(torch):
    importlib.import_module("simulated_gpu.operators").install()
    freeze(torch)


def freeze(library):
    """As quick_start/sitecustomize.py does, which this file hides."""
    gc.freeze()


def choose_backend(cuda):
    cuda.CUDA_LIBRARY = cuda.CudaRuntime.library = Path(os.environ["WHOLESTORE_SIMULATOR_BACKEND"])


AFTER_IMPORT = {
    "torch": route_operators,
    "wholestore.device.cuda": choose_backend,
    "torch_geometric": freeze,
}


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name not in AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), AFTER_IMPORT[name](module))
        return spec


sys.meta_path.insert(0, Finder())
