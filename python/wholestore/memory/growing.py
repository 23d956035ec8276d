"""Rows of one rank that grow, as memory joins a reserved address range."""

import mmap
import os
import resource
from typing import NamedTuple

import torch

from wholestore.bindings import memory_files
from wholestore.bindings.constants import HUGE_PAGE
from wholestore.bindings.memory import Region
from wholestore.checks import MAX_IDS, size_text
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, export, make_room, typed
from wholestore.errors import InvalidValueError, OutOfMemoryError
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.memory.segment_file import SegmentFile
from wholestore.memory.storage import MemoryBlock, commit_in_steps

# Addresses for each byte. Rows that outgrow theirs are copied, unless they lie in one file.
_ADDRESSES, _ADDRESSES_OF_A_FILE = 64, 8
_MOST_COPIED = 1 / 16  # of the rank's memory; a larger range is made large enough for all of it


class AddedSegment(NamedTuple):
    """A segment for other processes to map. One at the offset 0 begins a new address range."""

    reserved: int
    offset: int
    size: int
    file: SegmentFile


class AddressRange:
    """What a rank sees of growing rows, its own or a neighbour's.

    The location "device" is the rank's own, whichever that is.
    """

    def __init__(self, runtime: Runtime, location: str) -> None:
        self.runtime, self.gpu = runtime, runtime if isinstance(runtime, CudaRuntime) else None
        self.on_host = location == "cpu" or self.gpu is None
        self.device = CPU if self.on_host else runtime.device
        self.block = MemoryBlock(None, 0, torch.empty(0, dtype=torch.uint8, device=self.device), 0)

    def _new_region(self, size: int) -> Region:
        return Region(None if self.on_host or self.gpu is None else self.gpu.backend, size)

    def _block_of(self, region: Region, size: int) -> MemoryBlock:
        """Its first bytes, which a GPU can then reach."""
        address, raw = region.address, export(region, 0, size, self.device)
        if self.gpu is not None and region is not self.block.memory:
            self.gpu.retain([region], None)
        if self.gpu is not None and self.on_host:
            self.gpu.backend.synchronize()
            address = region.pin(self.gpu.backend, False, size)
        return MemoryBlock(region, 0, raw, address)


class GrowingRows(AddressRange):
    """They begin as zeros. `rows` is one object for good, with all that there is memory for.

    If they are `shared`, `unshared` collects what others have yet to map. A CPU rank then keeps
    them in one open file, so that its workers can map them too, unless it is short of open files.
    """

    def __init__(
        self, runtime: Runtime, location: str, row: RowFormat, shared: bool = False, peers: int = 0
    ) -> None:
        super().__init__(runtime, location)
        self.row, self.unshared, self._has_peers = row, list[AddedSegment](), shared and peers > 0
        self._file: SegmentFile | None = None
        self.reserved, self._in_one_file = 0, shared and self.gpu is None
        self._granule, physical = HUGE_PAGE, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if self.gpu is not None and not self.on_host:
            self._granule, physical = self.gpu.backend.granularity(), self.gpu.total_bytes()
        self._limit = self._rounded(min(MAX_IDS * row.size, physical))
        self.rows = Rows.at(runtime, row, 0, 0, None)
        self._tensor = self.block.raw
        self._describe(self.block, 0, [])

    @property
    def nbytes(self) -> int:
        return len(self.block.raw)

    @property
    def file(self) -> SegmentFile | None:
        """What a CPU rank's shared rows lie in, if they have any bytes."""
        if self._file is None and self.nbytes:
            raise short_of_files()
        return self._file

    @property
    def tensor(self) -> torch.Tensor:
        """As many rows as `rows`."""
        if self._tensor.is_inference():  # since they last grew, and so not to be written later
            self._tensor = typed(self.block.raw, self._tensor.shape, self.row.dtype)
        return self._tensor

    def reserve(self, count: int) -> None:
        needed, size = count * self.row.size, self.nbytes
        if needed > self._limit:
            raise OutOfMemoryError(f"{size_text(needed)} are more than this rank's memory")
        if needed > size:
            # Small steps waste little, but a GPU pins host rows anew at each, and so do its peers.
            steps = 8 if self._has_peers and not self._in_one_file else 256
            steps = 4 if self.gpu is not None and self.on_host else steps
            self._extend(min(self._rounded(max(needed, size + size // steps)), self._limit))

    def _rounded(self, size: int) -> int:
        if self.gpu is None and size < HUGE_PAGE:  # so that small tables stay small
            return max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        return max(1, -(-size // self._granule)) * self._granule

    def _extend(self, size: int) -> None:
        if 0 < self.nbytes < self._granule < size:  # memory has huge pages only if it is aligned
            self._extend(self._granule)
        if self._in_one_file and self._file is None:
            file = SegmentFile.create("wholestore")
            memory_files.forbid_shrinking(file.fileno())
            # A new descriptor is the lowest that is free.
            self._in_one_file = file.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
            self._file = file if self._in_one_file else None
        (self._extend_file if self._in_one_file else self._add_segment)(size)

    def _extend_file(self, size: int) -> None:
        region, reserved, first = self.block.memory, self.reserved, self.nbytes
        assert self._file is not None
        descriptor, unshared = self._file.fileno(), self.unshared
        if size > reserved or not isinstance(region, Region):
            region, reserved = self._reserve(size, min(_ADDRESSES_OF_A_FILE * size, self._limit))
            os.ftruncate(descriptor, max(reserved, os.fstat(descriptor).st_size))
            region.import_segment(0, reserved, descriptor)
            unshared = [AddedSegment(reserved, 0, reserved, self._file)]
        make_room(size - first)
        commit_in_steps(descriptor, region.address + first, size - first, first)
        self._describe(self._block_of(region, size), reserved, unshared)

    def _add_segment(self, size: int) -> None:
        old, reserved, unshared = self.block, self.reserved, self.unshared
        region, first = old.memory, self.nbytes
        # An interrupted growth leaves its segment, and a GPU cannot map another over that.
        if size > reserved or not isinstance(region, Region) or region.created_end != first:
            wanted = _ADDRESSES * size
            wanted = self._limit if wanted > _MOST_COPIED * self._limit else wanted
            (region, reserved), first, unshared = self._reserve(size, wanted), 0, []
        file = self._create_segment(region, first, size - first)
        if self._has_peers:
            unshared = [*unshared, AddedSegment(reserved, first, size - first, file)]
        try:
            block = self._block_of(region, size)
        except BaseException:
            if first:
                self._block_of(region, first)  # which pins the rows that there are again
            raise
        if first == 0:
            block.raw[: len(old.raw)].copy_(old.raw)
        self._describe(block, reserved, unshared)

    def _reserve(self, size: int, wanted: int) -> tuple[Region, int]:
        """Fewer addresses will do where they are limited, as by `ulimit -v`."""
        while True:
            try:
                return self._new_region(wanted), wanted
            except OutOfMemoryError:
                if wanted == size:
                    raise
                wanted = max(size, self._rounded(wanted // 4) if wanted > 4 * size else 0)

    def _create_segment(self, region: Region, offset: int, size: int) -> SegmentFile:
        if self.on_host:
            make_room(size)
            file = SegmentFile.adopt(region.create_segment(offset, size))
            commit_in_steps(file.fileno(), region.address + offset, size)
            return file
        try:
            file = SegmentFile.adopt(region.create_segment(offset, size))
        except OutOfMemoryError:
            self.runtime.release_dropped()
            torch.cuda.empty_cache()  # which the driver cannot draw on
            file = SegmentFile.adopt(region.create_segment(offset, size))
        export(region, offset, size, self.device).zero_()
        return file

    def _describe(self, block: MemoryBlock, reserved: int, unshared: list[AddedSegment]) -> None:
        row = self.row
        room = len(block.raw) // row.size if row.size else MAX_IDS
        tensor = typed(block.raw, (room, *row.shape), row.dtype)
        view = Rows.at(self.runtime, row, room, block.address, block).view
        view.on_host = self.on_host
        # With no call in between, so that Ctrl-C comes before all of it or after.
        self.block, self._tensor, self.rows.view = block, tensor, view
        self.reserved, self.unshared = reserved, unshared


def short_of_files() -> InvalidValueError:
    return InvalidValueError(
        "another process cannot map this keyed table, since half of a rank's open files were in "
        "use when it got its first keys; raise `ulimit -n` to four for each keyed table"
    )
