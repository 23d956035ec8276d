"""Taking turns to write rows that several processes map.

Claims of rows keep two writes apart. A POSIX lock keeps a worker's whole write apart from a save.
"""

import fcntl
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from wholestore.bindings.rows import CLAIMS_BYTES, RowClaims, Turns
from wholestore.bindings.section import Section
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.errors import DeadlineError, InvalidValueError
from wholestore.memory.placement import Placement
from wholestore.memory.segment_file import SegmentFile, SegmentPath, share_descriptors

_FIRST_PAUSE, _LONGEST_PAUSE = 20e-6, 1e-3
_TO_THE_END = 0  # as the length of a lock
_BYTES_OF_PART = 4 << 20  # which take longer to cross a bus than their launches and a wait do


class LockFile(SegmentFile):
    """A file with a POSIX lock for each table, which the kernel frees if its holder dies.

    Such a lock belongs to a process and ends as any of its descriptors of the file is closed. So a
    process has one of these objects for a file, and its threads take turns at it.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self.threads = Section()
        _by_inode[self.path.inode] = self

    @functools.cached_property
    def claims(self) -> RowClaims:
        """In a job's file, which begins with them."""
        return RowClaims(self.fileno(), False)

    @classmethod
    def at(cls, path: SegmentPath) -> "LockFile":
        return _by_inode.get(path.inode) or cls.adopt(path.open())


_by_inode: "weakref.WeakValueDictionary[int, LockFile]" = weakref.WeakValueDictionary()
_by_job: "weakref.WeakKeyDictionary[Job, weakref.ref[LockFile]]" = weakref.WeakKeyDictionary()


class LockPath(NamedTuple):
    """What a worker needs to open a table's lock."""

    file: SegmentPath
    table: int
    timeout: float


class TableLock:
    def __init__(self, file: LockFile, table: int, timeout: float) -> None:
        self._file, self._path = file, LockPath(file.path, table, timeout)
        self._byte = CLAIMS_BYTES + table
        self._forks_before, self._was_passed_on = _forks, False

    @classmethod
    def create(cls, job: Job, operation: str) -> "TableLock":
        """Collective, on one host. A job's tables share one file, since open files are few."""

        def accept(rank: int, descriptor: int) -> None:
            made.append(LockFile(descriptor))
            made[0].claims = RowClaims(descriptor, False)  # here, where a failure is voted on

        known = _by_job.get(job)
        with job.vote(operation) as vote:
            file = known() if known else None
            lacking = vote.greatest(file is None)
            made = [LockFile.create("locks")] if job.rank == 0 else []
            if made:
                made[0].claims = RowClaims(made[0].fileno(), True)
        if lacking.value[0]:
            own = made[0].fileno() if made else None
            if job.size > 1:
                share_descriptors(job, operation, own, accept)
            file = made[0]
            _by_job[job] = weakref.ref(file)
        assert file is not None
        return cls(file, job.tables_made, job.channel.timeout)

    @classmethod
    def open(cls, path: LockPath) -> "TableLock":
        return cls(LockFile.at(path.file), path.table, path.timeout)

    @property
    def may_have_workers(self) -> bool:
        return self._was_passed_on or _forks != self._forks_before

    def turns(self, first_id: int, ranks: int) -> Turns:
        return Turns(self._file.claims, self._path.table, first_id, ranks, self._path.timeout)

    def for_worker(self) -> LockPath:
        self._was_passed_on = True
        return self._path

    def note_workers_write(self) -> None:
        """In the table's byte of the file, for good."""
        os.pwrite(self._file.path.descriptor, b"\1", self._byte)

    @property
    def worker_has_written(self) -> bool:
        return os.pread(self._file.path.descriptor, 1, self._byte) == b"\1"

    def apart_from_saves(self, work: Callable[[], None]) -> None:
        with self._file.threads("a worker's write"):
            try:
                self._take(1, self._byte)
                work()
            finally:
                fcntl.lockf(self._file.path.descriptor, fcntl.LOCK_UN, 1, self._byte)

    @contextmanager
    def of_all_tables(self, operation: str) -> Iterator[None]:
        """Holds the locks of all the job's tables."""
        with self._file.threads(operation):
            try:
                self._take(_TO_THE_END, 0)
                yield
            finally:
                fcntl.lockf(self._file.path.descriptor, fcntl.LOCK_UN)

    def _take(self, length: int, start: int) -> None:
        pause, deadline = _FIRST_PAUSE, time.monotonic() + self._path.timeout
        while True:
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
                return
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"another process has been writing to the table, or saving, for "
                    f"{self._path.timeout:g} s; it may be suspended"
                )
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))


class WriteLocks:
    """One table's. `lock` is None where no other process reaches its rows."""

    def __init__(self, job: Job, placement: Placement, lock: TableLock | None) -> None:
        self._runtime, self._ranks, self._channel = job.runtime, job.size, job.channel
        self.table_lock, self.on_gpu = lock, isinstance(job.runtime, CudaRuntime)
        self._rank, self._gpus = job.rank, len({peer.gpu for peer in job.peers} - {None})
        # A GPU would have to be waited for, with all others standing by.
        self.adds_one_sidedly = self._gpus <= 1
        self.has_company = job.size > 1 or job.channel.in_worker
        self._on_host = placement.location == "cpu"
        self._stream: object = None

    def turns(self, first_id: int) -> Turns | None:
        """For the CPU's writes to rows whose ids begin there."""
        lock = None if self.on_gpu else self.table_lock
        return None if lock is None else lock.turns(first_id, self._ranks)

    @property
    def workers_lock(self) -> TableLock | None:
        """In a worker, which holds it for any write, since a save cannot see that write coming."""
        return self.table_lock if self._channel.in_worker else None

    @property
    def may_have_workers(self) -> bool:
        return self._on_host and self.table_lock is not None and self.table_lock.may_have_workers

    def add_on_gpu(self, add: Callable[[], None]) -> None:
        """A kernel can claim no rows. So the host claims all, and waits for it."""
        takes_turns = self.adds_one_sidedly and (self.has_company or self.may_have_workers)
        runtime, lock = self._runtime, self.table_lock if takes_turns else None
        if runtime.capturing():
            if lock is not None and self.has_company:
                raise InvalidValueError(
                    "a CUDA graph cannot hold the lock under which ranks take turns to add; call "
                    "it outside the graph"
                )
            return add()
        self._stream = runtime.order_after(self._stream)  # which may be another thread's
        return add() if lock is None else self._claimed(lock, add)

    def scatter_on_gpu(self, scatter: Callable[[int, int], None], size: int) -> None:
        """Of `size` bytes, beside other processes. Ranks begin at different parts of the rows.

        A CUDA graph runs without the host, and so claims nothing.
        """
        if (lock := self.table_lock) is None or size == 0 or self._runtime.capturing():
            return scatter(0, 1)
        # The stream may hold a collective, whose other ranks must not wait for our claim.
        self._runtime.synchronize()
        parts = max(1, min(self._gpus, size // _BYTES_OF_PART))
        for turn in range(parts):
            part = (self._rank + turn) % parts
            self._claimed(lock, functools.partial(scatter, part, parts), part, parts)

    def write_through_views(self, write: Callable[[], None]) -> None:
        """In turn with all other writes. The caller has waited for the stream."""
        if (lock := self.table_lock) is None:
            return write()
        claimed = functools.partial(self._claimed, lock, write)
        return lock.apart_from_saves(claimed) if self.workers_lock else claimed()

    def _claimed(
        self, lock: TableLock, write: Callable[[], None], part: int = 0, parts: int = 1
    ) -> None:
        def write_and_wait() -> None:
            try:
                write()
            finally:
                self._runtime.synchronize()

        lock.turns(0, self._ranks).with_rows(write_and_wait, part, parts)


def _count_fork() -> None:
    global _forks
    _forks += 1


_forks = 0
os.register_at_fork(before=_count_fork)
