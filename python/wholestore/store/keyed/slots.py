"""One rank's keys, each with a slot in any number of columns. The slots in use have no gaps."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from wholestore.device.cpu import Runtime
from wholestore.device.host import as_bytes
from wholestore.errors import BackendError, InvalidValueError
from wholestore.memory.growing import GrowingRows
from wholestore.memory.row_format import RowFormat
from wholestore.store.keyed.directory import BUCKET, Directory, Index, buckets_for

NUMBER = RowFormat(torch.int64, ())

_BUFFER_BYTES = 4 * 2**20

# Fills new rows, given their keys.
Initial = Callable[[torch.Tensor, torch.Tensor], object]


def zeros(rows: torch.Tensor, keys: torch.Tensor) -> None:
    as_bytes(rows).zero_()


class Column(GrowingRows):
    """Rows pass through a `buffer`, so that changing them allocates nothing."""

    initial: Initial

    def buffer(self, count: int) -> torch.Tensor:
        count = min(count, _BUFFER_BYTES // max(1, self.row.size))
        return self.runtime.empty((max(1, count), *self.row.shape), self.row.dtype)

    def reset(
        self, slots: torch.Tensor, keys: torch.Tensor, initial: Initial, buffer: torch.Tensor
    ) -> None:
        for first in range(0, len(slots), step := len(buffer)):
            part = slots[first : first + step]
            initial(rows := buffer[: len(part)], keys[first : first + step])
            self.rows.scatter(part, rows, assume_unique=True)

    def move(self, sources: torch.Tensor, targets: torch.Tensor, buffer: torch.Tensor) -> None:
        for first in range(0, len(sources), step := len(buffer)):
            part = targets[first : first + step]
            self.rows.gather(sources[first : first + step], rows := buffer[: len(part)])
            self.rows.scatter(part, rows, assume_unique=True)


class Change(NamedTuple):
    """All that it takes to add some keys and drop others. The last rows move into the gaps."""

    size: int  # afterwards
    added: torch.Tensor
    slots: torch.Tensor  # of those
    erased: torch.Tensor  # the keys that are dropped or move
    moved: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor
    buffers: dict[Column, torch.Tensor]


class KeySlots:
    """Keys to add, and slots to drop, are distinct and int64. A `shared` index can be mapped."""

    def __init__(self, runtime: Runtime, most: int, shared: bool = False) -> None:
        self.runtime, self.most, self.count = runtime, most, 0
        self.changes = self.moves = 0  # the latter counts those that give a slot to another key
        self._columns: weakref.WeakSet[Column] = weakref.WeakSet()
        self._keys = self.column("device", NUMBER, torch.Tensor.copy_)
        self.buckets = GrowingRows(runtime, "device", BUCKET, shared)
        self.index, self._damaged = Index(self.buckets.block, 0), False
        self.directory = Directory(runtime, [self.index])

    @property
    def keys(self) -> torch.Tensor:
        """By slot, without a copy."""
        return self._keys.tensor[: self.count]

    def column(
        self, location: str, row: RowFormat, initial: Initial, shared: bool = False
    ) -> Column:
        """It follows the keys for as long as the caller keeps it. Those so far get zeros."""
        column = Column(self.runtime, location, row, shared)
        column.initial = initial
        column.reserve(self.count)
        self._columns.add(column)
        self.changes += 1
        return column

    def reset(self, column: Column) -> None:
        """Gives every key its initial row."""
        slots = self._numbers(0, self.count)
        column.reset(slots, self.keys, column.initial, column.buffer(self.count))

    def find(self, keys: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Each key's slot, or -1. `slots` may be `keys`."""
        self.check_intact()
        return self.directory.find(keys, slots)

    def reserve(self, count: int) -> None:
        if count > self.most:
            raise InvalidValueError(f"a rank holds at most {self.most} keys; use more ranks")
        self.changes += count > self.count  # since a column may move as it grows
        for column in self._columns:
            column.reserve(count)
        if count > self.index.room:
            self.buckets.reserve(buckets_for(count))
            self._completing(self._build_index, lambda: None)

    def prepare(self, dropped: torch.Tensor, added: torch.Tensor) -> Change:
        """It takes all the memory, and changes no key."""
        size, none = self.count - len(dropped) + len(added), dropped[:0]
        self.reserve(size)
        if size >= self.count:
            gaps = self._numbers(self.count, size)
            gaps, sources = torch.cat([dropped, gaps]) if len(dropped) else gaps, none
        else:
            stays = torch.ones(self.count - size, dtype=torch.bool, device=dropped.device)
            stays[dropped[dropped >= size] - size] = False
            gaps, sources = dropped[dropped < size], self._numbers(size, self.count)[stays]
        moved = self.keys[sources] if len(sources) else none
        erased = torch.cat([self.keys[dropped], moved]) if len(dropped) else none
        buffers = {each: each.buffer(max(len(added), len(sources))) for each in self._columns}
        slots, targets = gaps[: len(added)], gaps[len(added) :]
        return Change(size, added, slots, erased, moved, sources, targets, buffers)

    def apply(self, change: Change, blank: Column | None = None) -> None:
        """New rows are zeros in `blank`, and initial ones in any other column."""

        def write_rows() -> None:
            for column, buffer in change.buffers.items():
                column.move(change.sources, change.targets, buffer)
                initial = zeros if column is blank else column.initial
                column.reset(change.slots, change.added, initial, buffer)
            self.count = change.size

        def all_of_it() -> None:
            index = self.index.native(self.runtime)
            index.erase(change.erased)
            write_rows()
            index.insert(change.added, change.slots)
            index.insert(change.moved, change.targets)

        if len(change.added) or len(change.erased):
            self.moves += bool(len(change.erased))
            self._completing(all_of_it, write_rows)

    def add(self, keys: torch.Tensor) -> None:
        self.apply(self.prepare(keys[:0], keys))

    def drop(self, slots: torch.Tensor) -> None:
        if len(slots):
            self.apply(self.prepare(slots, slots[:0]))

    def check_intact(self) -> None:
        if self._damaged:
            raise BackendError(
                "an earlier call failed while it moved this table's rows; create the table "
                "again, and load a checkpoint"
            )

    def _completing(self, change: Callable[[], None], write_rows: Callable[[], None]) -> None:
        """Once begun it is completed, as after Ctrl-C, since half of it would mix up rows."""
        self.changes += 1
        try:
            self._damaged = True
            change()
            self._damaged = False
        except BaseException:
            write_rows()
            self._build_index()
            self._damaged = False
            raise

    def _numbers(self, first: int, end: int) -> torch.Tensor:
        return torch.arange(first, end, device=self.runtime.device)

    def _build_index(self) -> None:
        index = Index(self.buckets.block, len(self.buckets.tensor))
        self.buckets.tensor.zero_()
        index.native(self.runtime).insert(self.keys, None)
        self.index, self.directory = index, Directory(self.runtime, [index])
        self.runtime.release_dropped()
