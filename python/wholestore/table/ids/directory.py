"""Finding keys in the hash tables of one rank, or of all."""

import array
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.keys import (
    BUCKET_BYTES,
    BUCKET_ENTRIES,
    SLOTS_OF_RANK,
    find_keys,
    index_keys,
)
from wholestore.device.cpu import Runtime
from wholestore.memory.row_format import RowFormat
from wholestore.memory.storage import MemoryBlock

BUCKET = RowFormat(torch.uint8, (BUCKET_BYTES,))
NO_SHARD = bytes(40)  # in place of `Index.native`

_LOAD_WHEN_NEW, _MOST_LOAD = 0.5, 0.68  # which bound an index to 26 bytes a key


class Index(NamedTuple):
    memory: MemoryBlock
    buckets: int

    @property
    def room(self) -> int:
        """For how many keys."""
        return int(self.buckets * BUCKET_ENTRIES * _MOST_LOAD)

    def insert(self, runtime: Runtime, keys: torch.Tensor, first_slot: int) -> None:
        """Distinct int64 keys that it lacks get the slots from that one on."""
        index_keys(runtime.backend, self.memory.address, self.buckets, keys, first_slot)

    def native(self, first_slot: int, padding: int | None = None) -> bytes:
        """A KeyShard of keys.hpp."""
        fields = self.memory.address, self.buckets, first_slot, padding is not None, padding or 0
        return array.array("q", fields).tobytes()


def buckets_for(keys: int) -> int:
    return math.ceil(max(keys, 64) / _LOAD_WHEN_NEW / BUCKET_ENTRIES)


class Directory:
    """The slots of the r-th index begin at r * SLOTS_OF_RANK."""

    def __init__(self, runtime: Runtime, indexes: Sequence[Index]) -> None:
        self._runtime, self.indexes = runtime, indexes
        self._shards = None
        if any(index.buckets for index in indexes):
            self._shards = runtime.constant(self.native())

    def native(self, padding: int | None = None) -> bytes:
        indexes = enumerate(self.indexes)
        return b"".join(index.native(rank * SLOTS_OF_RANK, padding) for rank, index in indexes)

    def find(self, keys: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Each key's slot, or -1. `slots` may be `keys`."""
        slots = self._runtime.empty(keys.shape, torch.int64) if slots is None else slots
        if self._shards is None:
            return slots.fill_(-1)
        batch = keys, None, None, False, False
        find_keys(self._runtime.backend, self._shards, len(self.indexes), batch, slots)
        return slots

    def entries(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All keys and their slots, in no order. keys.hpp has the layout of a bucket."""
        keys, slots = [], []
        for rank, (memory, buckets) in enumerate(self.indexes):
            raw = memory.raw[: buckets * BUCKET_BYTES] if buckets else memory.raw.new_empty(0)
            raw = raw.view(buckets, BUCKET_BYTES)
            held = raw.view(torch.int32)[:, 2 * BUCKET_ENTRIES : 3 * BUCKET_ENTRIES]
            keys.append(raw.view(torch.int64)[:, :BUCKET_ENTRIES][used := held != 0])
            slots.append(held[used].long() + (rank * SLOTS_OF_RANK - 1))
        return self._runtime.upload(torch.cat(keys)), self._runtime.upload(torch.cat(slots))
