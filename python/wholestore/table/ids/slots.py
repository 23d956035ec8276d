"""One rank's keys, each with a slot in any number of columns. The slots in use have no gaps."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from wholestore.bindings.key_group import KeyGroup
from wholestore.bindings.key_ledger import KeyLedger
from wholestore.bindings.rows import fill_normal
from wholestore.checks import MAX_IDS
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, as_bytes
from wholestore.errors import InvalidValueError
from wholestore.memory.growing import GrowingRows
from wholestore.memory.row_format import BYTES, RowFormat, element_of
from wholestore.memory.rows import Rows
from wholestore.table.ids.directory import BUCKET, Directory, Index, buckets_for
from wholestore.table.sources.cache import Cache

NUMBER = RowFormat(torch.int64, ())

_BUFFER_BYTES = 4 * 2**20


class SlotColumn(GrowingRows):
    """A new row is normal with the `deviation`, or else full of the `value`."""

    deviation = value = 0.0

    def reset(self, slots: torch.Tensor, keys: torch.Tensor, seed: int) -> None:
        """Gives those slots the rows of new keys."""
        runtime, dtype = self.runtime, self.row.dtype
        narrow = self.deviation and element_of(dtype) == BYTES
        for first in range(0, len(slots), step := _BUFFER_BYTES // (self.row.size + 1) + 1):
            part = slots[first : first + step]
            rows = runtime.empty((len(part), *self.row.shape), torch.float32 if narrow else dtype)
            if self.deviation:
                view = Rows.of(runtime, rows).view
                view.row_ids = keys[first : first + step]
                fill_normal(runtime.backend, view, seed, 0, self.deviation)
            else:
                rows.fill_(self.value) if self.value else as_bytes(rows).zero_()
            self.rows.scatter(part, rows, assume_unique=True)

    def native(self) -> tuple[object, int, int, int, float, int]:
        element = element_of(self.row.dtype)
        deviation = 0 if element == BYTES else self.deviation  # such rows are only ever written
        return self, self.block.address, self.row.size, element, deviation, self._pattern

    @functools.cached_property
    def _pattern(self) -> int:
        if not self.value:
            return 0
        dtype = self.row.dtype
        values = torch.full((8 // dtype.itemsize,), self.value, dtype=dtype, device=CPU)
        return int(values.view(torch.int64)) % 2**64


class Follower(Protocol):
    """Keeps rows by key that lie in no column."""

    def follow(self, change: "KeyTurnover") -> None: ...


class KeyTurnover(NamedTuple):
    """This rank's keys that have lost their rows, and those that have got one."""

    dropped: torch.Tensor
    added: torch.Tensor
    blank: object  # the column or follower in which the new rows begin as zeros, if any


class KeySlots(KeyLedger):
    """Keys to add, and slots to drop, are distinct and int64. A `shared` index can be mapped."""

    def __init__(self, job: Job, shared: bool = False) -> None:
        super().__init__(job.size)
        self.runtime, self._rank, self._ranks = job.runtime, job.rank, job.size
        self.after_growth: Callable[[], Callable[[], None] | None] = lambda: None
        self.usage: SlotColumn | None = None
        self._columns: weakref.WeakSet[SlotColumn] = weakref.WeakSet()
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._moves_seen = 0
        self.key_column = SlotColumn(job.runtime, "device", NUMBER)
        self.buckets = GrowingRows(job.runtime, "device", BUCKET, shared, job.size - 1)
        self.index = Index(self.buckets.block, 0)
        self.directory = Directory(job.runtime, [self.index])

    @property
    def keys(self) -> torch.Tensor:
        """By slot, without a copy."""
        return self.key_column.tensor[: self.count]

    def add_column(self, column: SlotColumn) -> None:
        """It follows the keys for as long as the caller keeps it. Those so far get zeros."""
        column.reserve(self.count)
        self._columns.add(column)
        self._describe()

    def limit(self, capacity: int | None, usage: SlotColumn | None) -> None:
        """`usage` has a number for each key, if there is a capacity."""
        self.capacity, self.usage = capacity or 0, usage
        self.spare_anew()
        self._describe()

    def new_usage(self) -> SlotColumn:
        (usage := SlotColumn(self.runtime, "device", NUMBER)).reserve(self.count)
        return usage

    def watch(self, cache: Cache) -> None:
        self._caches.add(cache)
        self.watched = True

    def add_follower(self, follower: Follower) -> None:
        self._followers.add(follower)
        self.watched = self.followed = True

    def reset(self, column: SlotColumn) -> None:
        """Gives every key its initial row."""
        column.reset(torch.arange(self.count, device=self.runtime.device), self.keys, self.seed)

    def find(self, keys: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor:
        """Each key's slot, or -1. `slots` may be `keys`."""
        self.check_intact()
        return self.directory.find(keys, slots)

    def reserve(self, count: int) -> None:
        if count > MAX_IDS:
            raise InvalidValueError(f"a rank holds at most {MAX_IDS} keys; use more ranks")
        if count <= self.room:
            return
        self.check_intact()
        try:
            self.damaged = True
            for column in self._all_columns():
                column.reserve(count)
            if count > self.index.room:
                self.buckets.reserve(buckets_for(count))
            self._complete_growth()
        except BaseException:  # as after Ctrl-C, since some arrays may have moved
            self._complete_growth()
            raise

    def prepare(self, dropped: torch.Tensor, added: torch.Tensor) -> KeyGroup:
        """It takes all the memory, and changes no key."""
        self.reserve(self.count - len(dropped) + len(added))
        change = group_of(self.runtime, [self], self._rank, self._ranks)
        change.plan_exactly(torch.cat([dropped, added]), len(dropped))
        return change

    def apply(self, change: KeyGroup, blank: object = None) -> None:
        """New rows are zeros in `blank`, and initial ones in any other column."""
        change.apply(blank)

    def add(self, keys: torch.Tensor) -> None:
        self.apply(self.prepare(keys[:0], keys))

    def changed(
        self, keys: torch.Tensor | None, dropped: slice, added: slice, blank: object
    ) -> None:
        """After a change on any rank."""
        if keys is not None:
            keys = keys.view(torch.int64)
            for follower in self._followers:
                follower.follow(KeyTurnover(keys[dropped], keys[added], blank))
        # A cache in front of an exchange also holds the zeros of keys that had no row.
        if self._ranks > 1 or self.moves != self._moves_seen:
            self.expire_caches()

    def expire_caches(self) -> None:
        for cache in self._caches:
            cache.expire()
        self._moves_seen = self.moves

    def _all_columns(self) -> list[SlotColumn]:
        return [self.key_column, *self._columns, *filter(None, [self.usage])]

    def _complete_growth(self) -> None:
        if self.index.memory is not self.buckets.block:
            index = Index(self.buckets.block, len(self.buckets.tensor))
            self.buckets.tensor.zero_()
            index.insert(self.runtime, self.keys, 0)
            self.directory = Directory(self.runtime, [index])
            self.index = index
            self.runtime.release_dropped()
        self._describe()
        if (follow := self.after_growth()) is not None:
            follow()
        self.damaged = False

    def _describe(self) -> None:
        self.describe(
            self.index.memory.address,
            self.index.buckets,
            self.key_column.block.address,
            0 if self.usage is None else self.usage.block.address,
            [column.native() for column in self._columns],
            min(self.index.room, *(len(column.tensor) for column in self._all_columns())),
        )


def group_of(runtime: Runtime, stores: Sequence[KeySlots], rank: int, ranks: int) -> KeyGroup:
    upload = functools.partial(_upload, runtime) if isinstance(runtime, CudaRuntime) else None
    return KeyGroup(runtime.backend, upload, stores, rank, ranks)


def _upload(runtime: CudaRuntime, data: bytearray, out: torch.Tensor | None = None) -> torch.Tensor:
    source = torch.frombuffer(data, dtype=torch.uint8)
    if out is None:
        return runtime.upload(source)
    return out[: len(data)].copy_(runtime.staging(len(data)).copy_(source), non_blocking=True)
