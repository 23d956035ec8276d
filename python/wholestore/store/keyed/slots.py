"""One rank's keys, each with a slot in any number of columns. The slots in use have no gaps."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator

import torch

from wholestore.bindings.keys import BUCKET_BYTES, BUCKET_ENTRIES, KeyIndex
from wholestore.bindings.section import Section
from wholestore.device.cpu import Runtime
from wholestore.device.host import as_bytes
from wholestore.errors import BackendError, InvalidValueError
from wholestore.memory.growing import GrowingRows
from wholestore.memory.row_format import RowFormat

NUMBER = RowFormat(torch.int64, ())

_BUCKET = RowFormat(torch.uint8, (BUCKET_BYTES,))
_LOAD_WHEN_NEW, _MOST_LOAD = 0.45, 0.64  # which bound the index to 29 bytes a key
_STEP_BYTES = 4 * 2**20

# Fills new rows, given their keys.
Initial = Callable[[torch.Tensor, torch.Tensor], object]


def zeros(rows: torch.Tensor, keys: torch.Tensor) -> None:
    as_bytes(rows).zero_()


class Column(GrowingRows):
    initial: Initial

    def reset(self, slots: torch.Tensor, keys: torch.Tensor, initial: Initial) -> None:
        for part in self.parts(len(slots)):
            rows = self.runtime.empty((len(slots[part]), *self.row.shape), self.row.dtype)
            initial(rows, keys[part])
            self.rows.scatter(slots[part], rows, assume_unique=True)

    def move(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        for part in self.parts(len(sources)):
            self.rows.scatter(targets[part], self.rows.take(sources[part]), assume_unique=True)

    def parts(self, count: int) -> Iterator[slice]:
        step = max(1, _STEP_BYTES // max(1, self.row.size))
        return (slice(first, first + step) for first in range(0, count, step))


class KeySlots:
    """Hold `lock` from finding a slot to using it. Keys to add or drop are distinct and int64."""

    def __init__(self, runtime: Runtime, most: int) -> None:
        self.runtime, self.most, self.count = runtime, most, 0
        self.lock = functools.partial(Section(), "a call on a keyed table")
        self._columns: weakref.WeakSet[Column] = weakref.WeakSet()
        self._keys = self.column("device", NUMBER, torch.Tensor.copy_)
        self._order: torch.Tensor | None = None
        self._damaged = False
        self._build_index(0)

    @property
    def keys(self) -> torch.Tensor:
        """By slot, without a copy."""
        return self._keys.tensor()[: self.count]

    @property
    def nbytes(self) -> int:
        """Of the keys and their index."""
        return self._keys.nbytes + self._buckets.nbytes

    def column(self, location: str, row: RowFormat, initial: Initial) -> Column:
        """It follows the keys for as long as the caller keeps it."""
        column = Column(self.runtime, location, row, self.most)
        column.initial = initial
        if self.count:
            column.reserve(self.count)
        if self.count and initial is not zeros:
            column.reset(self._numbers(0, self.count), self.keys, initial)
        self._columns.add(column)
        return column

    def find(self, keys: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Each key's slot, or -1. `slots` may be `keys`."""
        self.check_intact()
        slots = self.runtime.empty(keys.shape, torch.int64) if slots is None else slots
        self._index.find(keys, slots)
        return slots

    def in_key_order(self) -> torch.Tensor:
        """The slots."""
        if self._order is None:
            self._order = self.keys.argsort()
        return self._order

    def reserve(self, count: int) -> None:
        if count > self.most:
            raise InvalidValueError(f"a rank holds at most {self.most} keys; use more ranks")
        with self.lock():
            for column in self._columns:
                column.reserve(count)
            if count > self._indexable:
                self._build_index(count)

    def replace(
        self, dropped: torch.Tensor, keys: torch.Tensor, blank: Column | None = None
    ) -> torch.Tensor:
        """Drops the keys of some slots, and adds others, whose slots it returns.

        Their rows are zeros in `blank`, and initial ones in any other column.
        """
        reused, left = dropped[: len(keys)], dropped[len(keys) :]
        count = self.count + len(keys) - len(reused)
        self.reserve(count)
        slots = torch.cat([reused, self._numbers(self.count, count)])

        def fill() -> None:
            for column in self._columns:
                column.reset(slots, keys, zeros if column is blank else column.initial)

        with self.lock():
            if len(reused):
                self._change(self.keys[reused], fill, count, keys, slots)
            else:
                fill()  # which no key sees, should it fail
                self._change(keys[:0], lambda: None, count, keys, slots)
            if len(left):
                self.drop(left)
                return self.find(keys)
        return slots

    def drop(self, slots: torch.Tensor) -> None:
        """The last rows move into the gaps."""
        count, keys = self.count - len(slots), self.keys
        stays = torch.ones(len(slots), dtype=torch.bool, device=slots.device)
        stays[slots[slots >= count] - count] = False
        sources, gaps = self._numbers(count, self.count)[stays], slots[slots < count]

        def move() -> None:
            for column in self._columns:
                column.move(sources, gaps)

        with self.lock():
            self._change(keys[torch.cat([slots, sources])], move, count, keys[sources], gaps)

    def check_intact(self) -> None:
        if self._damaged:
            raise BackendError(
                "an earlier call failed while it moved this table's rows; create the table "
                "again, and load a checkpoint"
            )

    def _change(
        self,
        erased: torch.Tensor,
        write_rows: Callable[[], None],
        count: int,
        added: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        """Once begun it is completed, as after Ctrl-C, since half of it would mix up rows."""
        self._order = None
        try:
            self._index.erase(erased)
            write_rows()
            self.count = count
            self._index.insert(added, slots)
        except BaseException:
            self._damaged, self.count = True, count
            write_rows()
            self._build_index(count)
            self._damaged = False
            raise

    def _numbers(self, first: int, end: int) -> torch.Tensor:
        return torch.arange(first, end, device=self.runtime.device)

    def _build_index(self, count: int) -> None:
        size = math.ceil(max(count, 64) / _LOAD_WHEN_NEW / BUCKET_ENTRIES)
        buckets = GrowingRows(self.runtime, "device", _BUCKET, size)
        buckets.reserve(size)
        size = buckets.nbytes // BUCKET_BYTES
        index = KeyIndex(self.runtime.backend, buckets.address, size, buckets)
        index.insert(self.keys, None)
        self._index, self._buckets = index, buckets
        self._indexable = int(size * BUCKET_ENTRIES * _MOST_LOAD)
        self.runtime.release_dropped()
