"""Putting the modules behind some callables in `eval()` mode for a while."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch

_DEPTH = 4  # as in a partial of a function that uses a list of modules


@contextmanager
def evaluating(callables: Iterable[object]) -> Iterator[None]:
    """Afterwards each module has its own mode again, which may differ from its parent's."""
    roots = list(dict.fromkeys(_modules_behind(callables, _DEPTH)))
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        # Parents come before their children, whose modes they overwrite.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _modules_behind(values: Iterable[object], depth: int) -> Iterator[torch.nn.Module]:
    for value in values:
        if isinstance(value, torch.nn.Module):
            yield value
        elif depth:
            yield from _modules_behind(_used_by(value), depth - 1)


def _used_by(value: object) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        used = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                used.append(cell.cell_contents)
        return *used, *map(value.__globals__.get, value.__code__.co_names)
    if isinstance(value, list | tuple | dict):
        return filter(callable, value.values() if isinstance(value, dict) else value)
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return filter(callable, getattr(value, "__dict__", {}).values())
