"""A compiled graph takes only tensors, so it finds a table by the number in one."""

import itertools
import weakref
from typing import Any

import torch

from wholestore.errors import InvalidTypeError

_held: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_for(thing: object) -> torch.Tensor:
    """On the host, so that reading it never waits for a GPU. It does not keep the thing alive."""
    _held[number := next(_numbers)] = thing
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def held_by(handle: torch.Tensor) -> Any:
    return _held[int(handle)]


def refuse_export() -> None:
    """A handle means nothing in another process."""
    if torch.compiler.is_exporting():
        raise InvalidTypeError(
            "torch.export cannot record a lookup in a table; export ws.unshard(model) instead"
        )
