"""Allocating a table's memory across the ranks of a job."""

import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from wholestore.bindings.constants import HUGE_PAGE, TALLY_SHAPE
from wholestore.bindings.memory import Borrowed, Memory, Region, commit
from wholestore.checks import size_text
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, export, make_room
from wholestore.errors import OutOfMemoryError
from wholestore.memory.memory_check import require_memory
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.segment_file import SegmentFile, SegmentPath, share_descriptors
from wholestore.memory.table_lock import TableLock

_COMMIT_STEP = 256 * 2**20
_FILL_STEP = 4 * HUGE_PAGE  # so that the zeros which Linux has just written are still in the cache

# Fills a buffer with the bytes of a rank's rows from an offset on. Several threads call it at once.
Contents = Callable[[int, memoryview], None]


class Segment(NamedTuple):
    region: int
    offset: int
    size: int


@dataclass(frozen=True)
class Layout:
    region_sizes: list[int]
    segments: list[Segment]  # by rank; one of size 0 does not exist


def plan_layout(
    memory_type: str, partition: Partition, row_bytes: int, gpu_granule: int | None
) -> Layout:
    """`gpu_granule` is None for host memory."""
    unit = gpu_granule or mmap.PAGESIZE
    if memory_type != "continuous":
        sizes = [_round_up(count * row_bytes, unit) for count in partition.counts]
        return Layout(sizes, [Segment(rank, 0, size) for rank, size in enumerate(sizes)])

    # Segments meet at the granule boundary after a shard's end, so a row may straddle two.
    total = _round_up(partition.rows * row_bytes, unit)
    granule = gpu_granule or HUGE_PAGE
    bounds = [min(_round_up(start * row_bytes, granule), total) for start in partition.starts]
    segments = [Segment(0, first, end - first) for first, end in itertools.pairwise(bounds)]
    return Layout([total], segments)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class MemoryBlock:
    """Bytes in one address range. Their memory lives at least as long as this does."""

    memory: Memory | None
    offset: int
    raw: torch.Tensor
    address: int  # where the rank's backend sees them, which for a GPU may differ from `raw`

    def part(self, first: int, end: int) -> "MemoryBlock":
        """A part, whose tensor has a storage of just that size."""
        return _block(
            self.memory, self.offset + first, end - first, self.raw.device, self.address + first
        )


class Segments(NamedTuple):
    """What another process needs to map a host table."""

    layout: Layout
    paths: list[SegmentPath | None]  # by rank
    read_only: bool


@dataclass(frozen=True)
class Storage:
    own: MemoryBlock  # this rank's rows
    blocks: list[MemoryBlock]  # what this rank maps: all rows, or each neighbour's, or only its own
    starts: torch.Tensor  # the partition, on the rank's device
    origins: torch.Tensor | None  # with a block for each neighbour, TableView's array of that name
    counters: torch.Tensor  # a Tally's, on the rank's device
    file: SegmentFile | None = None  # this rank's segment of a mapped host table
    segments: Segments | None = None  # of a mapped host table
    read_only: bool = False  # a write to it would end the process
    lock: TableLock | None = None  # for writes to a mapped table


def allocate(
    job: Job,
    operation: str,
    placement: Placement,
    partition: Partition,
    row_bytes: int,
    contents: Contents | None = None,
) -> Storage:
    """Collective. After a barrier the rows read as zeros, or on the host as their `contents`."""
    layout = plan_layout(placement.memory_type, partition, row_bytes, placement.gpu_granule)
    allocation = _Allocation(job, placement, layout)
    own = layout.segments[job.rank]
    first, end = (row * row_bytes for row in partition.range_of(job.rank))
    # So many bytes of a rank's rows lie in the segments before its own.
    lead = min(own.offset, end) - first if placement.memory_type == "continuous" else 0
    for_workers = placement.for_workers and placement.mapped and allocation.on_host
    # What RMM can give depends on its pool, so there the attempt is the check.
    require_memory(job, operation, placement.location, 0 if allocation.from_rmm else own.size)
    lock = TableLock.create(job, operation) if placement.mapped else None
    with ExitStack() as cleanup:
        cleanup.callback(job.runtime.release_dropped)
        cleanup.callback(allocation.hand_over)
        with job.vote(operation) as vote:
            descriptor, path = allocation.create(own, cleanup), None
            if descriptor is not None and allocation.on_host:
                allocation.commit(own, descriptor, contents, range(lead, end - first))
            if for_workers and descriptor is not None:
                path = allocation.keep_open(descriptor)
            shared = vote.share(path)
        paths = [path and SegmentPath(*path) for path in shared.value]
        if placement.shared and job.hosts.most_ranks > 1:
            share_descriptors(job, operation, descriptor, allocation.map_peer)
        segments = Segments(layout, paths, False) if for_workers else None
        with job.vote(operation):
            # In no variable, through which another rank's failure would keep the memory.
            return _begun(allocation.describe(partition, row_bytes, segments), lock, contents, lead)


def _begun(
    storage: Storage, lock: TableLock | None, contents: Contents | None, lead: int
) -> Storage:
    """With its lock, and the first `lead` bytes of its contents."""
    if contents is not None and lead > 0:
        contents(0, storage.own.raw[:lead].numpy().data)
    return replace(storage, lock=lock)


def map_sealed(
    job: Job, placement: Placement, partition: Partition, row_bytes: int, descriptor: int | None
) -> Storage:
    """A continuous host table, all in one segment that another process has sealed."""
    layout = plan_layout("continuous", Partition.even(partition.rows, 1), row_bytes, None)
    allocation, path = _Allocation(job, placement, layout, read_only=True), None
    try:
        if descriptor is not None:
            path = allocation.keep_open(descriptor)
            allocation.map_peer(0, descriptor)
        return allocation.describe(partition, row_bytes, Segments(layout, [path], True))
    finally:
        allocation.hand_over()


def map_in_worker(
    job: Job,
    placement: Placement,
    partition: Partition,
    row_bytes: int,
    segments: Segments,
    lock: TableLock | None,
) -> Storage:
    allocation = _Allocation(job, placement, segments.layout, segments.read_only)
    for rank, path in enumerate(segments.paths):
        if path is not None:
            descriptor = path.open()
            try:
                allocation.map_peer(rank, descriptor)
            finally:
                os.close(descriptor)
    return replace(allocation.describe(partition, row_bytes, segments), lock=lock)


class _Allocation:
    def __init__(
        self, job: Job, placement: Placement, layout: Layout, read_only: bool = False
    ) -> None:
        self.read_only = read_only
        self.job, self.placement, self.layout = job, placement, layout
        self.gpu = job.runtime if isinstance(job.runtime, CudaRuntime) else None
        self.on_host = placement.location == "cpu"
        self.from_rmm = not self.on_host and not placement.shared
        self.device = CPU if self.on_host else job.runtime.device
        self.memories: dict[int, Memory] = {}
        self.companions: list[object] = []
        self.file: SegmentFile | None = None

    def create(self, segment: Segment, cleanup: ExitStack) -> int | None:
        """Makes this rank's segment, and returns its descriptor if it has one."""
        if segment.size == 0:
            return None
        descriptor = None
        if self.from_rmm:
            self._borrow_from_rmm(segment)
        else:
            descriptor = self._region(segment.region).create_segment(segment.offset, segment.size)
            cleanup.callback(os.close, descriptor)
        if not self.on_host:
            export(self.memories[segment.region], segment.offset, segment.size, self.device).zero_()
            self.job.runtime.synchronize()
        return descriptor

    def commit(
        self, segment: Segment, descriptor: int, contents: Contents | None, span: range
    ) -> None:
        """Gives a host segment its pages. It begins with that `span` of the `contents`."""
        memory = self.memories[segment.region]
        address = memory.address + segment.offset
        if contents is None:
            return commit_in_steps(descriptor, address, segment.size)
        target = export(memory, segment.offset, segment.size, CPU)[: len(span)].numpy().data

        def fill(at: int) -> None:
            commit(descriptor, at, address + at, min(_FILL_STEP, segment.size - at), 1)
            if at < len(span):
                contents(span[at], target[at : at + _FILL_STEP])

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for done in range(0, segment.size, _COMMIT_STEP):
                if done > 0:
                    make_room(segment.size - done)
                firsts = range(done, min(done + _COMMIT_STEP, segment.size), _FILL_STEP)
                run = threads.map if min(len(firsts), torch.get_num_threads()) > 1 else map
                list(run(fill, firsts))

    def keep_open(self, descriptor: int) -> SegmentPath:
        self.file = SegmentFile(descriptor)
        return self.file.path

    def map_peer(self, rank: int, descriptor: int) -> None:
        segment = self.layout.segments[rank]
        self._region(segment.region).import_segment(segment.offset, segment.size, descriptor)

    def describe(self, partition: Partition, row_bytes: int, segments: Segments | None) -> Storage:
        rank, runtime = self.job.rank, self.job.runtime
        origins = None
        if self.placement.memory_type == "continuous":
            blocks = [self._block(0, partition.rows * row_bytes)]
            own = blocks[0].part(*(row * row_bytes for row in partition.range_of(rank)))
        elif self.placement.shared and self.job.size > 1:
            counts, shifted = partition.counts, [0] * self.job.size
            near = {r: self._block(r, counts[r] * row_bytes) for r in self.job.hosts.neighbours}
            own, blocks = near[rank], list(near.values())
            for neighbour, block in near.items():
                shifted[neighbour] = block.address - partition.starts[neighbour] * row_bytes
            origins = runtime.upload(torch.tensor(shifted, dtype=torch.int64, device=CPU))
        else:
            own = self._block(rank, partition.counts[rank] * row_bytes)
            blocks = [own]
        starts = runtime.upload(torch.tensor(partition.starts, dtype=torch.int64, device=CPU))
        counters = runtime.empty(TALLY_SHAPE, torch.int64).zero_()
        self.companions += [starts, origins, counters, self.file]
        return Storage(own, blocks, starts, origins, counters, self.file, segments, self.read_only)

    def hand_over(self) -> None:
        """Lets go of the memory, which after a failure a traceback would otherwise keep."""
        if self.gpu is not None:
            self.gpu.retain(list(self.memories.values()), self.companions)
        self.memories, self.companions, self.file = {}, [], None

    def _region(self, index: int) -> Region:
        if index not in self.memories:
            driver = None if self.on_host or self.gpu is None else self.gpu.backend
            self.memories[index] = Region(driver, self.layout.region_sizes[index])
        region = self.memories[index]
        assert isinstance(region, Region)
        return region

    def _borrow_from_rmm(self, segment: Segment) -> None:
        assert self.gpu is not None
        try:
            buffer = self.gpu.private_memory(segment.size)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"asked RMM for {size_text(segment.size)}, but GPU {self.gpu.ordinal} has "
                f"{size_text(self.gpu.backend.free_bytes())} free; use memory_location='cpu', a "
                "narrower dtype or more GPUs"
            ) from error
        self.companions.append(buffer)
        self.memories[segment.region] = Borrowed(buffer.ptr)

    def _block(self, index: int, size: int) -> MemoryBlock:
        if size == 0:
            return _block(None, 0, 0, self.device, 0)
        address = self.memories[index].address
        if self.on_host and self.gpu is not None:
            address = self._region(index).pin(self.gpu.backend, self.read_only)
        return _block(self.memories[index], 0, size, self.device, address)


def _block(
    memory: Memory | None, offset: int, size: int, device: torch.device, address: int
) -> MemoryBlock:
    if memory is None or size == 0:
        return MemoryBlock(None, 0, torch.empty(0, dtype=torch.uint8, device=device), 0)
    return MemoryBlock(memory, offset, export(memory, offset, size, device), address)


def commit_in_steps(descriptor: int, address: int, size: int, start: int = 0) -> None:
    """From the file's `start` on, in steps, since another job may be taking the same memory."""
    for done in range(0, size, _COMMIT_STEP):
        if done > 0:
            make_room(size - done)
        step = min(_COMMIT_STEP, size - done)
        commit(descriptor, start + done, address + done, step, torch.get_num_threads())
