"""The shards of a table whose keys come and go."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from wholestore.comm.job import Job
from wholestore.exchange.owners import int64_tensor
from wholestore.memory.neighbours import FileRange, SharedRows, open_in_worker
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.memory.segment_file import SegmentFile
from wholestore.memory.storage import MemoryBlock
from wholestore.table.ids.keys import slots_of_ranks
from wholestore.table.ids.slots import KeySlots, SlotColumn
from wholestore.table.shards.shards import Shards


class _ByRank(Shards):
    """Each rank has more slots than it can fill, so that growing renumbers none."""

    def __init__(self, job: Job, placement: Placement, row: RowFormat) -> None:
        super().__init__(job, placement, slots_of_ranks(job), row)
        self._blocks: Sequence[MemoryBlock] = ()

    def map_blocks(self, blocks: Sequence[MemoryBlock]) -> None:
        """Each rank's rows, wherever they lie by now."""
        if len(blocks) == len(self._blocks) and all(map(operator.is_, blocks, self._blocks)):
            return
        runtime, slots, origins = self.job.runtime, self.slots, None
        if len(blocks) > 1:
            shifts = [start * self.row.size for start in slots.starts]
            shifted = [block.address - shift for block, shift in zip(blocks, shifts, strict=False)]
            origins = runtime.upload(int64_tensor([_signed(address) for address in shifted]))
            self.starts = runtime.upload(int64_tensor(slots.starts))
            runtime.synchronize()  # for other streams
        count = len(blocks[0].raw) // self.row.size if origins is None and self.row.size else None
        base = blocks[0].address if origins is None else 0
        self._map(slots.rows if count is None else count, blocks, base, origins)
        self._blocks = blocks


class GrowingShards(_ByRank):
    """A column of a `KeySet`, which tells it to `follow` after each change."""

    def __init__(self, job: Job, placement: Placement, column: SlotColumn, keys: KeySlots) -> None:
        super().__init__(job, placement, column.row)
        self.column, self._keys = column, keys
        self.shared = SharedRows(job, placement.location, column) if self.direct else None

    def follow(self, room: int, keys: torch.Tensor) -> None:
        """A step stacks tables by the `room` of their index, which all ranks know."""
        column = self.column
        rows = min(room, len(column.tensor))
        view = Rows.at(self.job.runtime, self.row, rows, column.block.address, column.block).view
        view.on_host, view.row_ids = column.on_host, keys
        self.own.view = view
        if self.shared is not None:
            self.map_blocks(self.shared.blocks())

    def blank(self) -> object:
        return self.column

    def renew(self) -> None:
        self._keys.reset(self.column)

    def blocks(self) -> list[MemoryBlock]:
        return [self.column.block]

    def own_block(self) -> MemoryBlock:
        return self.column.block

    def file(self) -> SegmentFile | None:
        return self.column.file

    def for_worker(self) -> Callable[[Job], Shards]:
        if self.shared is None or not self.placement.mapped:
            return super().for_worker()
        return functools.partial(_in_worker, self.placement, self.row, self.shared.for_worker())


def _in_worker(
    placement: Placement, row: RowFormat, files: Sequence[FileRange | None], job: Job
) -> Shards:
    shards = _ByRank(job, placement, row)
    shards.map_blocks(open_in_worker(job, files))
    shards.in_memory = False
    return shards


def _signed(address: int) -> int:
    return (address + 2**63) % 2**64 - 2**63
