"""Keeps imported modules out of garbage collections.

torch and the other libraries make a million objects that never die. A full collection, or a search
through `gc.get_objects()`, would take half a second to go through them.
"""

import gc
import sys

_MANY_MODULES = 100
_modules_frozen = 0


def freeze_all():
    global _modules_frozen
    gc.freeze()
    _modules_frozen = len(sys.modules)


def freeze_new_imports():
    """Between tests, when nothing is left that a later test expects to be collected."""
    if len(sys.modules) > _modules_frozen + _MANY_MODULES:
        gc.collect()
        freeze_all()
