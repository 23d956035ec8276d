"""`Disk`, and the shards that lie there."""

import functools
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import torch

from wholestore.checks import MAX_IDS, whole_number
from wholestore.comm.communicator import live_jobs
from wholestore.comm.job import Job
from wholestore.device.host import CPU, as_bytes, copy_into
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.memory.placement import Allocator, Place, Placement
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import NEGATIVE, Rows
from wholestore.table.ids.ids import Ids
from wholestore.table.ids.slots import KeyTurnover
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.paged.folder import WorkingFolder
from wholestore.table.shards.paged.pages import Budget, PagedColumn, Pages, Wanted
from wholestore.table.shards.shards import Shards
from wholestore.table.sources.source import CallPlan, RowSource, Write

_budgets: weakref.WeakValueDictionary[tuple[object, str], Budget] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_budgets.clear)


@dataclass(frozen=True)
class Disk(Place):
    """A `memory_location` for tables that are trained although they are larger than memory.

    Only rows that have been written take disk. The folder holds working files, which go with their
    table; `save` makes what lasts.

    Args:
        folder: On a fast local disk. It is made if need be, and only one job may use it at a time.
        memory: How many bytes of rows and optimizer state each rank holds, for all the tables
            that are given this `Disk` together. All the rows of one step must fit.

    Raises:
        InvalidTypeError: `folder` is no path, or `memory` no whole number.

    Example:
        >>> place = ws.Disk("rows", memory=2**24)
        >>> words = ws.create_embedding(comm, "auto", place, torch.float32, [10**12, 64])
        >>> words([7, 10**12 - 1]).shape
        torch.Size([2, 64])
    """

    folder: str | os.PathLike[str]
    memory: int = field(default=2**30, kw_only=True)

    def __post_init__(self) -> None:
        with Explaining("Disk"):
            if not isinstance(self.folder, str | os.PathLike):
                raise InvalidTypeError(f"folder must be a path, not {self.folder!r}")
            if not os.fspath(self.folder):
                raise InvalidValueError("folder is empty; name one")
            object.__setattr__(self, "folder", Path(self.folder).expanduser().absolute())
            object.__setattr__(self, "memory", whole_number("memory", self.memory, 1))

    def _allocator(self) -> "_DiskAllocator":
        return _DiskAllocator(Path(self.folder), self.memory)


@dataclass(frozen=True)
class _DiskAllocator:
    folder: Path
    memory: int
    name = "disk"

    def allocate(self, job: Job, operation: str, ids: Ids, row: RowFormat) -> "PagedShards":
        with ExitStack() as on_failure:
            with job.vote(operation):
                budget = self._budget_of(job)
                most = ids.slot_ranges.counts[job.rank]
                column = PagedColumn(job.runtime, row, ids.initial_rows(row))
                pages = Pages(job.runtime, budget, min(most, MAX_IDS), column)
                on_failure.callback(pages.close)
                job.tables.add(pages)
                budget.divide_anew()
            on_failure.pop_all()
        return PagedShards(job, self, ids, pages, column)

    def _budget_of(self, job: Job) -> Budget:
        # Split communicators are one job, and so are named by the one that they come from.
        store = next(iter(live_jobs()), job).store
        name = store.compare_set("disk", "", secrets.token_hex(8)).decode()
        budget = _budgets.get((self, name))
        if budget is None or not budget.folder.path.is_dir():  # or removed under older tables
            budget = _budgets[self, name] = Budget(WorkingFolder(self.folder, name), self.memory)
        return budget

    def beside(
        self, shards: "PagedShards", operation: str, ids: Ids, row: RowFormat, value: float
    ) -> "PagedShards":
        with shards.job.vote(operation):
            shards.pages.add(column := PagedColumn(shards.job.runtime, row, Base(value)))
        return PagedShards(shards.job, self, ids, shards.pages, column)


class PagedShards(Shards):
    """One column of a rank's pages, in which a row is known by its id and not by its slot."""

    in_memory, paged = False, True

    def __init__(
        self, job: Job, place: Allocator, ids: Ids, pages: Pages, column: PagedColumn
    ) -> None:
        placement = Placement("distributed", place.name, place=place)
        super().__init__(job, placement, ids.slot_ranges, column.row)
        self.pages, self.column, self.own = pages, column, column.rows
        self._ids = ids
        self._own = self._stored_to = _PagedSource(ids, pages, column)
        self.source = _PagedSource(ids, pages, column, self.meter.count_own)
        ids.add_follower(self)

    def follow(self, change: KeyTurnover) -> None:
        """A key that comes back begins anew."""
        if len(change.dropped):
            self.pages.forget(change.dropped.cpu())
        self.column.base = self._new_rows()  # since a refresh may bring another seed
        if change.blank is self:
            for keys in change.added.split(max(1, self.pages.room())):
                zeros = self.job.runtime.empty((len(keys), *self.row.shape), self.row.dtype)
                as_bytes(zeros).zero_()
                with self.pages.holding(_by_key(keys), writes=True) as frames:
                    self.own.scatter(frames, zeros, assume_unique=True)

    def own_source(self) -> RowSource:
        return self._own

    def resident(self, slots: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        return self.pages.holding(self._own.wanted(slots, NEGATIVE), writes=True)

    def page_in(self, ids: torch.Tensor) -> None:
        wanted = _by_key(ids) if self._ids.keyed else self._own.wanted(ids, 0)
        with self.pages.holding(wanted, writes=False):
            pass

    def prefetch(self, ids: torch.Tensor) -> None:
        self.pages.prefetch(ids.to(CPU, torch.int64, copy=True).view(-1))

    def reach(self, slots: torch.Tensor) -> tuple[Rows, torch.Tensor]:
        runtime = self.job.runtime
        rows = runtime.empty((slots.numel(), *self.row.shape), self.row.dtype)
        self._own.read(slots - self.first, rows, 0, None)
        return Rows.of(runtime, rows), torch.arange(len(rows), device=rows.device).view(slots.shape)

    def store(self, slots: range | torch.Tensor, rows: torch.Tensor) -> None:
        runtime, step = self.job.runtime, max(1, min(self.pages.room(), 2**16))
        for start in range(0, len(slots), step):
            part, given = slots[start : start + step], rows[start : start + step]
            if isinstance(part, range):
                part = torch.arange(part.start, part.stop, device=runtime.device)
            values = copy_into(runtime.empty(given.shape, self.row.dtype), given)
            self._stored_to.write(Write(part, values, assume_unique=True), None)

    @contextmanager
    def rewriting(self, operation: str) -> Iterator[None]:
        """The new rows lie beside the old ones, until every rank has written all of its own."""
        draft = PagedColumn(self.job.runtime, self.row, Base())
        try:
            with self.job.publishing(operation):
                self.pages.add(draft)
                self._stored_to = _PagedSource(self._ids, self.pages, draft)
                yield
                self.pages.flush()
            self.pages.adopt(self.column, draft)
        finally:
            self._stored_to = self._own
            self.pages.drop(draft)

    def abandon(self) -> None:
        self.pages.close()

    def renew(self, base: Base | None = None) -> None:
        """This rank's rows become the base's, or by default new ones, and take no disk."""
        self.pages.renew(self.column, base or self._new_rows())

    def discard(self) -> None:
        self.renew()

    def fill_normal(self, seed: int, deviation: float) -> None:
        self.renew(Base(seed=seed, deviation=deviation))

    def take_over(self, base: Base) -> bool:
        """`renew`, unless new keys or a new optimizer's state would then begin wrongly."""
        if self._ids.keyed or not self.pages.is_first(self.column):
            return base == self.column.base
        self.renew(base)
        return True

    def _new_rows(self) -> Base:
        if not self.pages.is_first(self.column):
            return self.column.base
        return self._ids.initial_rows(self.row)

    def for_worker(self) -> NoReturn:
        raise self._no_workers("only its rank knows where the rows lie")


def _by_key(keys: torch.Tensor) -> Wanted:
    """They need not have slots."""
    return Wanted(torch.zeros(len(keys), dtype=torch.int32, device=CPU), keys.cpu(), 0, 1, 0)


def paged_shards(shards: Shards) -> PagedShards:
    assert isinstance(shards, PagedShards)
    return shards


class _PagedSource:
    """By this rank's slots, from 0. It does not refer to its shards, which so go without delay."""

    def __init__(
        self,
        ids: Ids,
        pages: Pages,
        column: PagedColumn,
        count: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._ids, self._pages, self._column, self._count = ids, pages, column, count

    def wanted(self, slots: torch.Tensor, skips: int) -> Wanted:
        listing, keys = self._ids.listing(), None
        if listing.keys is not None and listing.size:
            keys = listing.keys[slots.clamp(0, listing.size - 1)].cpu()
        return Wanted(slots.cpu(), keys, listing.first, listing.size, skips)

    def read(self, ids: torch.Tensor, out: torch.Tensor, skips: int, plan: CallPlan | None) -> None:
        for slots, rows in self._pieces(ids, out):
            with self._pages.holding(self.wanted(slots, skips), writes=False) as frames:
                self._column.rows.gather(frames, rows, skips)
        self._count(ids.numel())

    def write(self, write: Write, plan: CallPlan | None) -> None:
        if plan is not None:
            return plan.writes.append(functools.partial(self.write, write, None))
        slots, values, adds, assume_unique = write
        with self._pages.holding(self.wanted(slots, 0), writes=True) as frames:
            if adds:
                self._column.rows.add(frames, values)
            else:
                self._column.rows.scatter(frames, values, assume_unique)
        self._count(slots.numel())

    def _pieces(
        self, slots: torch.Tensor, out: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """So that a read may be larger than memory."""
        step = max(1, self._pages.room())
        if slots.numel() <= step:
            return iter([(slots, out)])
        rows = out.view(slots.numel(), *self._column.row.shape)
        return zip(slots.view(-1).split(step), rows.split(step), strict=True)
