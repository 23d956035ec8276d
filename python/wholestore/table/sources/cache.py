"""Hot rows, kept nearer to a rank's processor than the table. cache.hpp has the policy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from wholestore.bindings.cache import CacheView
from wholestore.bindings.constants import CACHE_LAST_STAMP, CACHE_SKETCH_BYTES_PER_SET, CACHE_WAYS
from wholestore.bindings.section import Section
from wholestore.comm.job import Job
from wholestore.device.cpu import Runtime
from wholestore.device.host import CPU
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import ABSENT, ABSENT_ID, Rows
from wholestore.table.sources.source import CallPlan, RowSource, Write, afterwards
from wholestore.table.views import Views

# Counts are halved once both have passed. Longer periods find the hot set better, but later.
_IDS_PER_ROW_IN_A_PERIOD, _CALLS_IN_A_PERIOD = 32, 16


class Misses(NamedTuple):
    ids: torch.Tensor  # those of the call, with the hits absent
    wanted: torch.Tensor
    version: int


class Cache:
    """For rows below `table_rows` and outside the `near` bounds.

    `views` is given where only this rank writes the rows, so that a barrier need not expire them.
    """

    def __init__(
        self,
        runtime: Runtime,
        row: RowFormat,
        capacity: int,
        table_rows: int,
        near: list[int],
        counters: torch.Tensor,
        views: Views | None,
    ) -> None:
        ways = min(capacity, CACHE_WAYS)
        sets = capacity // ways
        self.capacity, self.near, self.frozen = sets * ways, near, False
        sizes = [sets * CACHE_SKETCH_BYTES_PER_SET, 8 * self.capacity, 8 * len(near)]
        sizes = [math.ceil(size / 256) * 256 for size in sizes]
        raw = runtime.bytes_for_any_stream(sum(sizes) + self.capacity * row.size)
        sketch, entries, bounds, rows = raw.split([*sizes, self.capacity * row.size])
        raw[: sum(sizes)].zero_()
        bounds = bounds.view(torch.int64)[: len(near)]
        bounds.copy_(torch.tensor(near, dtype=torch.int64, device=CPU))
        self.rows = Rows.at(runtime, row, self.capacity, rows.data_ptr(), raw)
        entries = entries.view(torch.int64)[: self.capacity].view(sets, ways)
        self._view = CacheView(
            runtime.backend, entries, sketch, self.rows.view, table_rows, bounds, counters
        )
        self._runtime, self._views, self._barriers = runtime, views, Job.barriers
        self._lock, self._stream = Section(), None
        self._version = self._ids_seen = self._calls_seen = 0
        self._bypassed = False

    @property
    def bypassed(self) -> bool:
        """A CUDA graph's replays would not see the rows expire."""
        return self._bypassed or self._runtime.capturing()

    def landing(self, out: torch.Tensor) -> torch.Tensor:
        """Where to gather for `out`, since rows get in as they are stored."""
        dtype = self.rows.row.dtype
        return out if out.dtype == dtype else self._runtime.empty(out.shape, dtype)

    def look_up(self, ids: torch.Tensor, rows: torch.Tensor) -> Misses:
        """Writes the hits to `rows`."""
        with self._turn():
            slots, misses = self._probe(ids, for_write=False)
            self.rows.gather(slots, rows, ABSENT)
            self._ids_seen += ids.numel()
            self._calls_seen += 1
            period = _IDS_PER_ROW_IN_A_PERIOD * self.capacity
            if self._ids_seen >= period and self._calls_seen >= _CALLS_IN_A_PERIOD:
                self._view.age(halve=True, expire=False)
                self._ids_seen = self._calls_seen = 0
        return misses

    def admit(self, misses: Misses, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Once `rows` holds the misses too. It completes `out`."""
        with self._turn():
            if misses.version == self._version:
                self._view.fill(misses.ids, misses.wanted, rows, 0)
        if rows is not out:
            out.copy_(rows)

    def offer(self, ids: torch.Tensor, rows: torch.Tensor, uses: int) -> None:
        """Current rows of int64 ids that the cache takes, as if each had been used so often."""
        with self._turn():
            if len(ids):
                self._view.fill(ids, torch.ones_like(ids, dtype=torch.int32), rows, uses)

    @contextmanager
    def writing(self, ids: torch.Tensor) -> Iterator[torch.Tensor]:
        """The slots of distinct ids, to which the block writes their new rows too."""
        with self._turn():
            self._version += 1
            try:
                yield self._probe(ids, for_write=True)[0]
            except BaseException:  # the probe has marked rows as current that never came
                self._expire()
                raise

    def expire(self) -> None:
        """Follows a write. The ids stay, and each row is read again when it is next used."""
        if self._runtime.capturing():
            self._bypassed = True  # since the graph's replays will write unseen
            return
        with self._turn():
            self._expire()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A loader's thread and stream use the cache beside the caller's."""
        with self._lock("a call on a cached table"):
            self._stream = self._runtime.order_after(self._stream)
            if self._barriers != Job.barriers:
                self._barriers = Job.barriers
                if not self.frozen and (self._views is None or self._views.take_writes()):
                    self._expire()
            if self._bypassed:
                self._expire()
            yield

    def _expire(self) -> None:
        self._version += 1
        if self._view.stamp == CACHE_LAST_STAMP:
            self._view.age(halve=False, expire=True)
        self._view.stamp = self._view.stamp % CACHE_LAST_STAMP + 1

    def _probe(self, ids: torch.Tensor, for_write: bool) -> tuple[torch.Tensor, Misses]:
        kinds = torch.int32, torch.int64, torch.int32
        slots, misses, wanted = (self._runtime.empty(ids.shape, kind) for kind in kinds)
        self._view.probe(ids, slots, misses, wanted, for_write)
        return slots, Misses(misses, wanted, self._version)


class Warmable(RowSource, Protocol):
    def warm(self, ids: torch.Tensor, uses: int, plan: CallPlan | None) -> None:
        """Reads past the cache, and offers it the rows as if each had been used so often."""


class CachedSource:
    def __init__(self, source: RowSource, cache: Cache) -> None:
        self._source, self._cache = source, cache

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        cache = self._cache
        # A cast would fill all of `out`, also the rows that are another source's.
        if cache.bypassed or (skips & ABSENT and out.dtype != cache.rows.row.dtype):
            return self._source.read(ids, out, skips, plan)
        rows = cache.landing(out)
        misses = cache.look_up(ids, rows)
        if skips & ABSENT:
            misses.ids.masked_fill_(ids == ABSENT_ID, ABSENT_ID)
        self._source.read(misses.ids, rows, skips | ABSENT, plan)
        afterwards(plan, lambda: cache.admit(misses, rows, out))

    def warm(self, ids: torch.Tensor, uses: int, plan: CallPlan | None) -> None:
        cache, row = self._cache, self._cache.rows.row
        rows = cache.rows.runtime.empty((len(ids), *row.shape), row.dtype)
        self._source.read(ids, rows, 0, plan)
        afterwards(plan, lambda: cache.offer(ids, rows, uses))

    def write(self, write: Write, plan: CallPlan | None) -> None:
        self._source.write(write, plan)
        afterwards(plan, self._cache.expire)
