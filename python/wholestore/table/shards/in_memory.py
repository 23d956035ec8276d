"""Shards in memory of a fixed size."""

import functools
from collections.abc import Callable

import torch

from wholestore.bindings.rows import fill_normal
from wholestore.comm.job import Job
from wholestore.device.host import typed
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import BYTES, RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.memory.segment_file import SegmentFile
from wholestore.memory.storage import MemoryBlock, Segments, Storage, map_in_worker
from wholestore.memory.table_lock import LockPath, TableLock
from wholestore.table.shards.shards import Shards


class MemoryShards(Shards):
    def __init__(
        self, job: Job, placement: Placement, slots: Partition, row: RowFormat, storage: Storage
    ) -> None:
        super().__init__(job, placement, slots, row, storage.counters, storage.lock)
        self._storage, self.starts = storage, storage.starts
        self.why_read_only = "is attached" if storage.read_only else None
        self.own = Rows.at(job.runtime, row, slots.counts[job.rank], storage.own.address, storage)
        self.own.view.on_host = placement.location == "cpu"
        if storage.origins is not None:
            self._map(slots.rows, storage, 0, storage.origins)
        else:
            self._map(slots.rows * self.direct, storage, storage.blocks[0].address, None)

    def fill_normal(self, seed: int, deviation: float) -> None:
        if element_of(self.row.dtype) == BYTES:
            return super().fill_normal(seed, deviation)
        fill_normal(self.job.runtime.backend, self.own.view, seed, self.first, deviation)

    def on_host(self, slots: torch.Tensor) -> torch.Tensor:
        rows = self._storage.blocks[0].raw.view(self.slots.rows, self.row.size)[slots]
        return typed(rows, (len(slots), *self.row.shape), self.row.dtype)

    def blocks(self) -> list[MemoryBlock]:
        return self._storage.blocks

    def own_block(self) -> MemoryBlock:
        return self._storage.own

    def file(self) -> SegmentFile | None:
        return self._storage.file

    def for_worker(self) -> Callable[[Job], Shards]:
        segments, lock = self._storage.segments, self._storage.lock
        if segments is None:
            return super().for_worker()
        layout = self.placement, self.slots, self.row
        return functools.partial(_in_worker, *layout, segments, lock.for_worker() if lock else None)


def _in_worker(
    placement: Placement,
    slots: Partition,
    row: RowFormat,
    segments: Segments,
    lock: LockPath | None,
    job: Job,
) -> Shards:
    opened = lock and TableLock.open(lock)
    storage = map_in_worker(job, placement, slots, row.size, segments, opened)
    return MemoryShards(job, placement, slots, row, storage)
