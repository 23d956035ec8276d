"""A weight while it is a plain copy of its rows, for the time of an optimizer's step.

Only the thread that steps sees the copy. Any other waits for the step, and then finds the table.
"""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from wholestore import _torch
from wholestore.bindings.section import refuse_handler
from wholestore.comm.job import Job, sections_of
from wholestore.nn.weights.weight import Weight
from wholestore.table.front.whole_tensor import WholeTensor

_USE = "a use of a weight"


class _Swap(NamedTuple):
    weight: torch.Tensor
    copy: torch.Tensor
    job: Job
    thread: int


_swaps: dict[int, _Swap] = {}  # by the weight's identity


def lend(weight: Weight, copy: torch.Tensor) -> None:
    """The two swap their contents. Hold the job's section until `give_back`."""
    _swaps[id(weight)] = _Swap(weight, copy, weight.trained.table.job, threading.get_ident())
    _torch.set_class(copy, _Lent)
    copy.__dict__ = vars(weight)
    _torch.swap(weight, copy)


def give_back(weight: torch.Tensor) -> None:
    """It may be repeated, as after Ctrl-C here or in `lend`."""
    if (swap := _swaps.get(id(weight))) is not None:
        if type(weight) is _Lent:
            _torch.swap(weight, swap.copy)
        _torch.set_class(swap.copy, torch.nn.Parameter)
        swap.copy.__dict__ = {}
        del _swaps[id(weight)]


def lent_by_this_thread() -> list[torch.Tensor]:
    thread = threading.get_ident()
    return [swap.weight for swap in list(_swaps.values()) if swap.thread == thread]


def _after_steps() -> AbstractContextManager[object]:
    return sections_of(_USE, list({swap.job for swap in list(_swaps.values())}))


def _weights_or_torchs(name: str) -> Any:
    def get(lent: torch.Tensor) -> Any:
        if lent_by_this_thread():
            return getattr(torch.Tensor, name).__get__(lent)
        with _after_steps():
            return getattr(lent, name)

    return property(get)


class _ForOtherThreads(Weight):
    """`isinstance` would ignore Weight itself if the step had just made that the real type."""


class _Lent(torch.nn.Parameter):
    __class__: Any = property(lambda _: _Lent if lent_by_this_thread() else _ForOtherThreads)
    gather, topk, view, clone = map(_weights_or_torchs, ["gather", "topk", "view", "clone"])
    scatter, scatter_add = map(_weights_or_torchs, ["scatter", "scatter_add"])

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if lent_by_this_thread():
            return _torch.without_torch_function(func, args, kwargs or {})
        with _after_steps():
            return func(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if not lent_by_this_thread():
            with _after_steps():
                return getattr(self, name)
        if hasattr(Weight, name) or hasattr(WholeTensor, name):
            refuse_handler(_USE)
        raise AttributeError(f"during an optimizer's step, a weight has no attribute {name!r}")


def _give_back_in_child() -> None:
    """Another thread's step never ends there."""
    for swap in list(_swaps.values()):
        if swap.thread != threading.get_ident():
            give_back(swap.weight)


os.register_at_fork(after_in_child=_give_back_in_child)
