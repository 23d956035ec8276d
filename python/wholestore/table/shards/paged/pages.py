"""One rank's rows of a table and of its optimizer's state: in a log, and some of them in memory."""

import itertools
import os
import secrets
import shutil
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from wholestore.bindings.pager import BYTES_PER_FRAME, Pager
from wholestore.bindings.section import Section
from wholestore.checks import size_text
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, host_empty
from wholestore.device.select import cpu_runtime
from wholestore.errors import FileError, InvalidTypeError, InvalidValueError, OutOfMemoryError
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.table.shards import disk_files
from wholestore.table.shards.paged.base import Base
from wholestore.table.shards.paged.folder import WorkingFolder, when_dropped
from wholestore.table.shards.paged.frames import Frames

_BASE_BYTES = 4 * 2**20  # are filled at a time
_PREFETCHED_ROWS = 4096  # at a time, since a call that lacks a row waits for them
_MOST_HINTS = 64

_tags = itertools.count()


class PagedColumn:
    """The table's rows, or one state of its optimizer. Records know it by its `tag`."""

    def __init__(self, runtime: Runtime, row: RowFormat, base: Base) -> None:
        self.row, self.base, self.tag = row, base, next(_tags)
        self.rows = Rows.at(runtime, row, 0, 0, None)  # by frame; its view changes


class Wanted(NamedTuple):
    """Slots below `limit` on the host. An id is `first` plus its slot, unless there are `keys`."""

    slots: torch.Tensor
    keys: torch.Tensor | None
    first: int
    limit: int
    skips: int


class SealedRun(NamedTuple):
    path: str
    records: int
    fields: list[tuple[int, int]]  # the tag and the bytes of each column in a record
    live: bytes  # a bit for each record


class SealedRuns:
    """All written rows as they were at one moment. The files stay until `release`."""

    def __init__(self, pages: "Pages", pager: Pager) -> None:
        self.runs, self._pages = list(map(SealedRun._make, pager.seal())), pages
        pager.add_keepers(1)
        self.release = weakref.finalize(self, pager.add_keepers, -1)


class Budget:
    """The tables of one `Disk`. Each may hold as many rows as the others, or all its own."""

    def __init__(self, folder: WorkingFolder, memory: int) -> None:
        self.folder, self.memory = folder, memory
        self.members: weakref.WeakSet[Pages] = weakref.WeakSet()
        self.reader = ThreadPoolExecutor(1, "wholestore-disk")
        self.others: weakref.WeakSet[PagedColumn] = weakref.WeakSet()  # beside each member's first

    @property
    def sharers(self) -> int:
        return len(self.members) + len(self.others)

    def frames_for(self, pages: "Pages") -> int:
        members = sorted(self.members, key=lambda each: each.most_rows)
        memory, cost = self.memory, sum(each.frame_bytes for each in members)
        for each in members:
            if each.most_rows * cost > memory:
                return min(pages.most_rows, memory // cost)
            memory, cost = memory - each.most_rows * each.frame_bytes, cost - each.frame_bytes
        return pages.most_rows

    def divide_anew(self) -> None:
        for each in list(self.members):
            each.give_up_excess()


class Pages:
    """A call holds `_using` while it uses frames, and `_loading` while it changes what they hold.

    Prefetch takes only the second, so a call whose rows are resident never waits for the disk.
    """

    def __init__(
        self, runtime: Runtime, budget: Budget, most_rows: int, first: PagedColumn
    ) -> None:
        self._runtime, self._budget, self.most_rows = runtime, budget, most_rows
        self._first, self._others = first, weakref.WeakSet[PagedColumn]()
        self._frames: Frames | None = None
        self._sharers, self._has_dead_records, self._maker = 0, False, os.getpid()
        self._using, self._loading = Section(), threading.RLock()
        self._urgent = threading.Lock()  # held by a call that waits for rows, so that it goes next
        self._hints: deque[np.ndarray] = deque(maxlen=_MOST_HINTS)
        name = secrets.token_hex(8)  # by which a checkpoint knows the files that it already has
        try:
            (folder := budget.folder.path / name).mkdir()
        except OSError as error:
            raise FileError(f"{folder}: {error.strerror}") from None
        self._remove_files = when_dropped(self, _remove, folder, budget)
        block = budget.folder.direct_block
        self._pager = Pager(folder / f"{name}-", block, disk_files.USES_IO_URING)
        budget.members.add(self)

    @property
    def frame_bytes(self) -> int:
        return BYTES_PER_FRAME + sum(each.row.size for each in (self._first, *self._others))

    def is_first(self, column: PagedColumn) -> bool:
        return column is self._first

    def counts(self) -> dict[str, int]:
        """`LogCounts`, of row_log.hpp."""
        with self._alone():
            return self._pager.counts()

    # As something that its job holds.

    def close(self) -> None:
        """So that a kept traceback holds no files and no share, and keeps no later job out."""
        if os.getpid() != self._maker or not hasattr(self, "_budget"):
            return
        with self._alone():
            self._hints.clear()
            self._arrange(None)
            self._remove_files()
            self._budget.members.discard(self)
            del self._budget

    def leave_to_parent(self) -> None:
        pass

    def memory_in_use(self) -> list[Callable[[], object]]:
        return []

    # Using rows.

    def room(self) -> int:
        """For how many rows at once."""
        with self._using("gather"):
            return self._arranged().count

    @contextmanager
    def holding(self, wanted: Wanted, writes: bool) -> Iterator[torch.Tensor]:
        """The frame of each slot, on the rank's device."""
        pager, runtime = self._pager, self._runtime
        with self._using("gather"):
            count = self._arranged().count
            if writes and self._has_dead_records:
                with self._loading:
                    pager.clean()
                    self._has_dead_records = False
            frames = host_empty(wanted.slots.shape, torch.int64)
            try:
                if (missing := pager.hold(*wanted, frames, writes)) is not None:
                    with self._urgent:
                        if needed := self._load(missing, needed=True):
                            raise self._too_many(needed, count)
                    pager.hold(*wanted, frames, writes)
                yield runtime.upload(frames)
            finally:
                if isinstance(runtime, CudaRuntime):  # before the frames get other rows
                    runtime.synchronize()
                pager.release()

    def prefetch(self, ids: torch.Tensor) -> None:
        """For int64 ids on the host, which it keeps."""
        if len(ids) and self.room() > 1:
            self._hints.append(ids.numpy())
            self._budget.reader.submit(_follow_hint, weakref.ref(self))

    def follow_hint(self) -> None:
        """It leaves half of the frames alone, and any error to the call that needs the row."""
        with suppress(Exception):
            ids, frames = np.unique(self._hints.popleft()), self._frames
            ids, frames = ids[: frames.count // 2 if frames else 0], None
            for start in range(0, len(ids), _PREFETCHED_ROWS):
                with self._urgent:
                    pass
                self._load(ids[start : start + _PREFETCHED_ROWS], needed=False)

    def _load(self, ids: np.ndarray, needed: bool) -> int:
        with self._loading:
            if too_many := self._pager.load(ids, needed):
                return too_many
            unwritten, places = map(torch.from_numpy, self._pager.unwritten())
            row, step = self._first.row, _BASE_BYTES // max(1, self._first.row.size) + 1
            for start in range(0, len(unwritten), step):
                assert self._frames is not None
                part, frames = unwritten[start : start + step], self._frames
                self._first.base.read(part, rows := host_empty((len(part), *row.shape), row.dtype))
                on_host = Rows.at(cpu_runtime(), row, frames.count, frames.addresses[0], frames)
                on_host.scatter(places[start : start + step], rows, assume_unique=True)
            self._pager.publish(needed)
        return 0

    def _too_many(self, needed: int, count: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"it needs {needed:,} rows of a table on disk at once, which take "
            f"{size_text(needed * self.frame_bytes)} with their state, but that table's share of "
            f"Disk(memory={self._budget.memory}) holds {count:,}; raise `memory`, or use smaller "
            "batches"
        )

    # Changing what there is.

    def add(self, column: PagedColumn) -> None:
        with self._alone():
            self._vacate()
            self._others.add(column)
            self._budget.others.add(column)
        self._budget.divide_anew()

    def drop(self, column: PagedColumn) -> None:
        """Its share of memory is free at once, whatever still refers to it."""
        self._others.discard(column)
        self._budget.others.discard(column)

    def renew(self, column: PagedColumn, base: Base) -> None:
        """Every row of the column is as `base` has it from now on."""
        with self._alone():
            self._vacate(keeps_rows=len(self._others) > 0)
            column.base, column.tag = base, next(_tags)
            self._arrange(None)
            self._has_dead_records = True

    def flush(self) -> None:
        with self._alone():
            self._vacate()

    def adopt(self, column: PagedColumn, draft: PagedColumn) -> None:
        """The draft's rows become the column's. After `flush` it needs no disk, and cannot fail."""
        with self._alone():
            self.drop(draft)
            column.tag = draft.tag
            self._arrange(None)

    def forget(self, ids: torch.Tensor) -> None:
        """Their rows and state are as if they had never been written."""
        with self._alone():
            self._pager.forget(ids)
            self._has_dead_records = True

    def written_ids(self, column: PagedColumn) -> torch.Tensor:
        """Ascending."""
        with self._alone():
            self._write_back()
            return torch.from_numpy(np.sort(self._pager.ids_with(column.tag)))

    def seal(self) -> SealedRuns:
        """It writes what has changed, and reads nothing."""
        with self._alone():
            self._write_back()
            return SealedRuns(self, self._pager)

    def give_up_excess(self) -> None:
        with self._alone():
            share = self._budget.frames_for(self) * self.frame_bytes
            if (frames := self._frames) and frames.count * frames.frame_bytes > share:
                self._vacate()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._refuse_worker()
        with self._using("a change to a table on disk"), self._loading:
            yield

    def _refuse_worker(self) -> None:
        if os.getpid() != self._maker:
            raise InvalidTypeError(
                "a worker process cannot use a table on a Disk, since only its rank knows where "
                "the rows lie; use no workers"
            )

    def _arranged(self) -> Frames:
        """Memory is taken at the first use, and again once a table or a state gives some back."""
        self._refuse_worker()
        if self._runtime.capturing():
            raise InvalidValueError("a CUDA graph cannot read from a disk; gather before it")
        if self._frames is None or self._budget.sharers < self._sharers:
            with self._loading:
                sharers, count = self._budget.sharers, self._budget.frames_for(self)
                if self._frames is None or self._frames.count < count:
                    self._vacate()
                    self._arrange(count)
                self._sharers = sharers
        assert self._frames is not None
        return self._frames

    def _write_back(self) -> None:
        self._has_dead_records = True
        self._pager.write_back()

    def _vacate(self, keeps_rows: bool = True) -> None:
        if self._frames is not None:
            if keeps_rows:
                self._write_back()
            self._arrange(None)
            self._runtime.release_dropped()

    def _arrange(self, count: int | None) -> None:
        """Frames for the columns that are still in use, or with None no frames."""
        columns = [self._first, *sorted(self._others, key=lambda column: column.tag)]
        formats = [column.row for column in columns]
        frames = None if count is None else Frames(self._runtime, count, formats)
        described = [
            (column.tag, column.row.size, frames.addresses[place] if frames else 0, initial)
            for place, column in enumerate(columns)
            for initial in [_initial_row(column) if place else None]
        ]
        self._frames = None  # which stands if Ctrl-C comes between the next lines
        self._pager.arrange(described, frames.ids if frames else 0, count or 0, frames)
        for place, column in enumerate(columns):
            empty = Rows.at(self._runtime, column.row, 0, 0, None)
            column.rows.view = (frames.rows[place] if frames else empty).view
        self._frames = frames


def _initial_row(column: PagedColumn) -> torch.Tensor:
    """With a spare element, so that a row of no bytes has an address too."""
    count, row = column.row.size // column.row.dtype.itemsize + 1, column.row
    return torch.full((count,), column.base.value, dtype=row.dtype, device=CPU)


def _follow_hint(pages: "weakref.ref[Pages]") -> None:
    if (alive := pages()) is not None:
        alive.follow_hint()


def _remove(folder: Path, budget: Budget) -> None:
    """The budget lives until then, and with it the lock."""
    shutil.rmtree(folder, ignore_errors=True)
