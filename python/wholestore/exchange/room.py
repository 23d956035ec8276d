"""Memory that an owner sets aside before a vote, for its work on what arrives after it."""

import math
from collections.abc import Sequence

import torch

from wholestore.bindings.constants import SUMMARY_FIRST_OWNER
from wholestore.bindings.optimizer import owners_workspace, with_allocator
from wholestore.device.cpu import Runtime
from wholestore.exchange.owners import Owners

_ALIGNMENT = 256
_BYTES_FOR_AN_ID = 8 + 8 + 4 + 4 + 4  # itself, and its entries in a route's arrays
_ARRAYS = 9  # those, the route's summary, two workspaces, and the last entry of its `starts`


class Room(Runtime):
    """Stands for the runtime while an owner routes and updates, so that neither can fail."""

    def __init__(self, owners: Owners, ids: int, width: int, tables: int) -> None:
        """For so many ids of a stack of so many tables."""
        runtime = owners.runtime
        size = owners_workspace(runtime.backend, ids, owners.partition.rows, width, tables)
        size += ids * _BYTES_FOR_AN_ID + 8 * (SUMMARY_FIRST_OWNER + owners.job.size)
        # Apart from this object, or the backend would close a cycle that keeps the memory.
        self._bytes = _Bytes(runtime.scratch(size + _ARRAYS * _ALIGNMENT))
        self.device, self.backend = runtime.device, with_allocator(runtime.backend, self._bytes.cut)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._bytes.cut(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class _Bytes:
    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self._used = memory, 0

    def cut(self, size: int) -> torch.Tensor:
        first = self._used
        if first + size > len(self._memory):  # a library's sort may want more for fewer ids
            return self._memory.new_empty(size)
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._memory[first : first + size]
