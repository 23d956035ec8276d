"""The locks of a mapped table, in a file that the job's ranks and workers share.

Claims of rows keep two one-sided writes apart. A POSIX lock keeps a worker's whole write apart from
the collective calls that claim nothing, such as a step or a save.
"""

import fcntl
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from wholestore.bindings.rows import CLAIMS_BYTES, RowClaims, Turns
from wholestore.bindings.section import Section
from wholestore.comm.job import Job
from wholestore.errors import DeadlineError, InvalidValueError
from wholestore.memory.segment_file import SegmentFile, SegmentPath, share_descriptors

_FIRST_PAUSE, _LONGEST_PAUSE = 20e-6, 1e-3
# A table has two bytes: whether a worker may have written to it, and which kind of writer it has.
_BYTES_OF_TABLE = 2
_WORKER, _CUDA_GRAPH = b"w", b"g"
_WAITING = 2**40  # so far behind a table's bytes, a rank's lock says that it is waiting for them


class LockFile(SegmentFile):
    """A file with POSIX locks, which the kernel frees if their holder dies.

    Such a lock belongs to a process and ends as any of its descriptors of the file is closed. So a
    process has one of these objects for a file, and its threads take turns at it.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self.threads = Section()
        self._sharers, self._letting_go = weakref.WeakSet[object](), threading.RLock()
        _by_inode[self.path.inode] = self

    @functools.cached_property
    def claims(self) -> RowClaims:
        """In a job's file, which begins with them."""
        return RowClaims(self.fileno(), False)

    @classmethod
    def at(cls, path: SegmentPath) -> "LockFile":
        return _by_inode.get(path.inode) or cls.adopt(path.open())

    def share(self, holder: object, places: list[range], timeout: float) -> None:
        """Keeps workers from these bytes until `unshare`. Other ranks may hold them too."""
        with self._letting_go:
            self._sharers.add(holder)
        for place in places:
            if not self._try(fcntl.LOCK_SH, place):
                _retry(functools.partial(self._share_or_say_so, place), timeout, "writing to")

    def unshare(self, holder: object) -> None:
        """The last holder unlocks for all, since the kernel does not count a process's locks."""
        with self._letting_go:
            self._sharers.discard(holder)
            if not self._sharers:
                fcntl.lockf(self.path.descriptor, fcntl.LOCK_UN)

    def alone(self, place: range, timeout: float, work: Callable[[], None]) -> None:
        """In a worker. It lets waiting ranks go first, or busy workers could starve them."""

        def take() -> bool:
            if not self._try(fcntl.LOCK_EX, place, _WAITING):
                return False
            fcntl.lockf(self.path.descriptor, fcntl.LOCK_UN)
            return self._try(fcntl.LOCK_EX, place)

        with self.threads("a worker's write"):
            try:
                _retry(take, timeout, "changing or saving")
                work()
            finally:
                fcntl.lockf(self.path.descriptor, fcntl.LOCK_UN)

    def _share_or_say_so(self, place: range) -> bool:
        self._try(fcntl.LOCK_SH, place, _WAITING)
        return self._try(fcntl.LOCK_SH, place)

    def _try(self, mode: int, place: range, offset: int = 0) -> bool:
        try:
            fcntl.lockf(self.path.descriptor, mode | fcntl.LOCK_NB, len(place), offset + place[0])
        except (BlockingIOError, PermissionError):
            return False
        return True


def _retry(succeeds: Callable[[], bool], timeout: float, doing: str) -> None:
    pause, deadline = _FIRST_PAUSE, time.monotonic() + timeout
    while not succeeds():
        if time.monotonic() > deadline:
            raise DeadlineError(
                f"another process has been {doing} the table for {timeout:g} s, and may be "
                "suspended"
            )
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))


_by_inode: "weakref.WeakValueDictionary[int, LockFile]" = weakref.WeakValueDictionary()
_by_job: "weakref.WeakKeyDictionary[Job, weakref.ref[LockFile]]" = weakref.WeakKeyDictionary()


class LockPath(NamedTuple):
    """What a worker needs to open a table's lock."""

    file: SegmentPath
    table: int
    timeout: float


class TableLock:
    def __init__(self, file: LockFile, table: int, timeout: float) -> None:
        self.file, self.timeout, self._table = file, timeout, table
        first = CLAIMS_BYTES + _BYTES_OF_TABLE * table
        self.place = range(first, first + _BYTES_OF_TABLE)
        self._starts_before = _worker_starts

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
        """Of this process's."""
        return _worker_starts != self._starts_before

    def turns(self, first_id: int, ranks: int) -> Turns:
        return Turns(self.file.claims, self._table, first_id, ranks, self.timeout)

    def for_worker(self) -> LockPath:
        _count_worker()
        return LockPath(self.file.path, self._table, self.timeout)

    def note_workers_write(self) -> None:
        """For good."""
        os.pwrite(self.file.path.descriptor, b"\1", self.place[0])

    @property
    def worker_has_written(self) -> bool:
        return os.pread(self.file.path.descriptor, 1, self.place[0]) == b"\1"

    def write_in_worker(self, write: Callable[[], None]) -> None:
        def noted() -> None:
            self._admit(_WORKER)
            self.note_workers_write()
            write()

        self.file.alone(self.place, self.timeout, noted)

    def leave_to_graph(self) -> None:
        """For a CUDA graph that reads rows and writes them back, and whose replays take no lock."""
        try:
            self.file.share(self, [self.place], self.timeout)
            self._admit(_CUDA_GRAPH)
        finally:
            self.file.unshare(self)

    def _admit(self, writer: bytes) -> None:
        known = os.pread(self.file.path.descriptor, 1, self.place[1])
        if known == writer:
            return
        if known in (_WORKER, _CUDA_GRAPH):
            raise InvalidValueError(
                "a worker process cannot write to a table that a CUDA graph trains or adds to, "
                "since the graph's replays take no lock and would lose its writes; let the rank "
                "write, or keep that table's step and scatter_add outside the graph"
            )
        os.pwrite(self.file.path.descriptor, writer, self.place[1])


def _count_worker() -> None:
    global _worker_starts
    _worker_starts += 1


_worker_starts = 0
os.register_at_fork(before=_count_worker)
