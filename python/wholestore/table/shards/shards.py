"""The second part of a table: where the bytes of a slot lie."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from wholestore.bindings.constants import TALLY_SHAPE
from wholestore.bindings.rows import PartitionView, TableView, fill_normal
from wholestore.comm.job import Job
from wholestore.device.host import copy_into, typed
from wholestore.errors import InvalidTypeError
from wholestore.exchange.meter import Meter
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import BYTES, RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.memory.segment_file import SegmentFile
from wholestore.memory.storage import MemoryBlock
from wholestore.memory.table_lock import TableLock
from wholestore.memory.write_locks import WriteLocks
from wholestore.table.sources.mapped import MappedSource
from wholestore.table.sources.source import RowSource

if TYPE_CHECKING:
    from wholestore.table.shards.paged.base import Base


_DRAWN_NUMBERS = 2**23  # at a time, where they cannot be drawn in place


class Shards:
    """Without any rows, until a subclass sets `own` and `mapped`, or a `source` of its own."""

    why_read_only: str | None = None  # such as "lies on disk"
    in_memory = True  # whether `blocks` and `own_block` hold the rows
    paged = False  # whether `own` holds only some rows, at the places that `resident` gives
    starts: torch.Tensor | None = None  # of `slots`, on the rank's device

    def __init__(
        self,
        job: Job,
        placement: Placement,
        slots: Partition,
        row: RowFormat,
        counters: torch.Tensor | None = None,
        lock: TableLock | None = None,
    ) -> None:
        self.job, self.placement, self.slots, self.row = job, placement, slots, row
        self.first, self._end = slots.range_of(job.rank)
        self.direct = placement.mapped or job.size == 1  # whether this rank reaches every slot
        if counters is None:
            counters = job.runtime.empty(TALLY_SHAPE, torch.int64).zero_()
        self.counters, self.meter = counters, Meter(job, row.size, counters)
        self.locks = WriteLocks(job, placement, lock)
        self.own = Rows.at(job.runtime, row, 0, 0, None)  # this rank's, numbered from 0
        self.mapped = Rows.at(job.runtime, row, 0, 0, None)  # by slot: all, the host's, or none
        self._uncounted = Rows.at(job.runtime, row, 0, 0, None)
        self.source: RowSource = MappedSource(self.mapped, self.locks)  # by slot, if `direct`

    def own_source(self) -> RowSource:
        """By this rank's slots, numbered from 0. If `paged`, a read may fail, as a disk's does."""
        return MappedSource(self.own, self.locks, self.first)

    def resident(self, slots: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        """For changing rows in place: where this rank's slots, numbered from 0, lie in `own`.

        The optimizer's state lies at the same places. A negative slot stays negative. Entering may
        fail, so it belongs inside a vote, and the views of `own` are taken after it.
        """
        return nullcontext(slots)

    def reach(self, slots: torch.Tensor) -> tuple[Rows, torch.Tensor]:
        """Rows that hold these slots, and the place of each there. No statistics count them."""
        return (self._uncounted, slots) if self.direct else (self.own, slots - self.first)

    def store(self, slots: range | torch.Tensor, rows: torch.Tensor) -> None:
        """Writes any number of this rank's distinct slots, numbered from 0, from any device."""
        if isinstance(slots, range):
            copy_into(self.own_tensor(slots.stop)[slots.start :], rows)
        else:
            self.own.scatter(slots, self.job.runtime.upload(rows), assume_unique=True)

    def rewriting(self, operation: str) -> AbstractContextManager[object]:
        """A publishing vote, inside which every row is read and then stored once.

        Where storing can fail, no row changes unless all ranks have stored all of theirs.
        """
        return self.job.publishing(operation)

    def abandon(self) -> None:
        """Their table could not be made. Frees what others need, though a traceback keeps them."""

    def blank(self) -> object:
        """What stands for them in a change of keys."""
        return self

    def renew(self) -> None:
        """For keys: each gets the row of a new one."""
        raise NotImplementedError

    def discard(self) -> None:
        """A hint that all of this rank's rows are about to be replaced."""

    def take_over(self, base: "Base") -> bool:
        """Whether its rows have become those of the base, without being written."""
        return False

    def fill_normal(self, seed: int, deviation: float) -> None:
        """This rank's numbered rows. Each depends on the seed and its id alone."""
        runtime, row, own = self.job.runtime, self.row, range(self._end - self.first)
        dtype = torch.float32 if element_of(row.dtype) == BYTES else row.dtype
        for start in range(0, len(own), step := _DRAWN_NUMBERS // math.prod(row.shape) + 1):
            slots = own[start : start + step]
            rows = runtime.empty((len(slots), *row.shape), dtype)
            view = Rows.of(runtime, rows).view
            fill_normal(runtime.backend, view, seed, self.first + start, deviation)
            self.store(slots, rows)

    def page_in(self, ids: torch.Tensor) -> None:
        """Before a write, for keys or else this rank's slots. It raises if they do not fit."""

    def prefetch(self, ids: torch.Tensor) -> None:
        """A hint that this rank's rows with these ids, and not slots, will be needed."""

    def on_host(self, slots: torch.Tensor) -> torch.Tensor:
        """For ascending slots. Read-only shards use no GPU for it, so any thread may call it."""
        rows, places = self.reach(self.job.runtime.upload(slots))
        return rows.take(places).cpu()

    def blocks(self) -> list[MemoryBlock]:
        """The memory that this rank maps."""
        return []

    def own_block(self) -> MemoryBlock:
        raise NotImplementedError

    def own_tensor(self, count: int) -> torch.Tensor:
        """The first of this rank's stored rows, where they lie."""
        return typed(self.own_block().raw, (count, *self.row.shape), self.row.dtype)

    def overlaps(self, tensor: torch.Tensor) -> bool:
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        for block in self.blocks():
            first = block.raw.data_ptr()
            if first < end and start < first + block.raw.nbytes:
                return True
        return False

    def file(self) -> SegmentFile | None:
        """What a lone CPU rank's rows lie in, if they have any bytes."""
        return None

    def for_worker(self) -> Callable[[Job], "Shards"]:
        """What maps them in another process. It can be pickled."""
        raise self._no_workers(
            "its rows lie on a GPU" if self.placement.mapped else "reading it is collective"
        )

    def _no_workers(self, cause: str) -> InvalidTypeError:
        return InvalidTypeError(
            f"a worker process cannot use a {self.placement.memory_type} table on "
            f"{self.placement.location}, since {cause}; make it chunked or continuous on cpu, "
            "or use no workers"
        )

    def _map(self, count: int, keep: object, base: int, origins: torch.Tensor | None) -> None:
        """Points `mapped` at one address range, or with `origins` at one for each rank."""
        layout = count, self.row.size, element_of(self.row.dtype), keep, base, origins
        partition = None
        if origins is not None:
            assert self.starts is not None
            partition = PartitionView(self.starts, self.slots.even_share)
        counted, uncounted = TableView(*layout, partition), TableView(*layout, partition)
        counted.count_in(self.counters, self.first, self._end)
        counted.on_host = uncounted.on_host = self.placement.location == "cpu"
        self.mapped.view, self._uncounted.view = counted, uncounted
