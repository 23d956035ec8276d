"""Mapping the growing rows of the other ranks of a host."""

import os
from collections.abc import Sequence
from typing import Any, Self

from wholestore.bindings.memory import Region
from wholestore.comm.job import Job
from wholestore.comm.vote import Outcome
from wholestore.device.cpu import Runtime
from wholestore.memory.growing import AddressRange, GrowingRows, short_of_files
from wholestore.memory.segment_file import SegmentPath, share_descriptors
from wholestore.memory.storage import MemoryBlock

FileRange = tuple[SegmentPath, int]  # a CPU rank's one file, and how many of its bytes to map


class NeighboursRows(AddressRange):
    whole: FileRange | None = None

    @classmethod
    def open(cls, runtime: Runtime, whole: FileRange | None) -> Self:
        """In a worker."""
        rows = cls(runtime, "cpu")
        if whole is not None:
            descriptor = whole[0].open()
            try:
                rows.map(descriptor, whole[0], whole[1], 0, whole[1])
            finally:
                os.close(descriptor)
        return rows

    def map(
        self, descriptor: int, path: Sequence[int], reserved: int, offset: int, size: int
    ) -> None:
        """Takes the fields of an `AddedSegment`, which may come again after a failure."""
        region = self._new_region(reserved) if offset == 0 else self.block.memory
        assert isinstance(region, Region)
        if offset == 0 or offset >= self._mapped:
            region.import_segment(offset, size, descriptor)
            self._mapped: int = offset + size
        self.block = self._block_of(region, self._mapped)
        self.whole = (SegmentPath(*path), reserved) if size == reserved else None


class SharedRows:
    """Every rank's growing rows of one kind, on one host."""

    def __init__(self, job: Job, location: str, own: GrowingRows) -> None:
        self.own, self._rank = own, job.rank
        self.neighbours = [NeighboursRows(job.runtime, location) for _ in range(job.size)]

    def blocks(self) -> list[MemoryBlock]:
        blocks = [rows.block for rows in self.neighbours]
        blocks[self._rank] = self.own.block
        return blocks

    def for_worker(self) -> list[FileRange | None]:
        if any(rows.whole is None and len(rows.block.raw) for rows in self.neighbours):
            raise short_of_files()
        files = [rows.whole for rows in self.neighbours]
        files[self._rank] = (self.own.file.path, self.own.reserved) if self.own.file else None
        return files


def open_in_worker(job: Job, files: Sequence[FileRange | None]) -> list[MemoryBlock]:
    return [NeighboursRows.open(job.runtime, whole).block for whole in files]


def share_growth(job: Job, operation: str, arrays: Sequence[SharedRows | None]) -> None:
    """Collective. Maps what the others have added to theirs. None stands for closed rows."""
    own = [(n, growth) for n, rows in enumerate(arrays) if rows for growth in rows.own.unshared]
    with job.vote(operation) as vote:
        told: Outcome[list[Any]] = vote.share(
            [(n, growth.file.path, *growth[:3]) for n, growth in own]
        )
    for turn in range(max(map(len, told.value))):

        def accept(rank: int, descriptor: int, turn: int = turn) -> None:
            number, *growth = told.value[rank][turn]
            if rows := arrays[number]:
                rows.neighbours[rank].map(descriptor, *growth)

        descriptor = own[turn][1].file.fileno() if turn < len(own) else None
        share_descriptors(job, operation, descriptor, accept)
    for rows in filter(None, arrays):
        rows.own.unshared = []
