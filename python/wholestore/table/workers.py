"""Keeping a resize, or a frozen table's load, away from worker processes, which pass no gate."""

import fcntl
import itertools
import os
import weakref
from typing import NamedTuple

from wholestore.errors import BackendError
from wholestore.memory.segment_file import SegmentPath
from wholestore.memory.table_lock import LockFile

_COUNT_BYTES = 8

_offsets = itertools.count(0, _COUNT_BYTES)
_all: "weakref.WeakSet[Workers]" = weakref.WeakSet()
_held: list[LockFile] = []


class Ticket(NamedTuple):
    """What a worker is started with."""

    file: SegmentPath
    offset: int
    changes: bytes

    def redeem(self) -> None:
        """In a worker, before it first reads."""
        _held.append(file := LockFile.at(self.file))
        fcntl.lockf(file, fcntl.LOCK_SH, _COUNT_BYTES, self.offset)
        if os.pread(file.fileno(), _COUNT_BYTES, self.offset) != self.changes:
            fcntl.lockf(file, fcntl.LOCK_UN, _COUNT_BYTES, self.offset)
            raise BackendError(
                "the table was resized or loaded after this worker began; start a new worker"
            )


class Workers:
    """One table's. It has a count of such changes in a file, which a worker locks for life."""

    def __init__(self) -> None:
        self._file: LockFile | None = None  # one for all tables, from the first worker on
        self._offset, self._changes = next(_offsets), 0
        _all.add(self)

    def ticket(self) -> Ticket:
        if self._file is None:
            files = (each._file for each in list(_all) if each._file)  # noqa: SLF001
            self._file = next(files, None) or LockFile.create("workers")
            self._write_count()
        return Ticket(self._file.path, self._offset, self._changes.to_bytes(_COUNT_BYTES))

    def are_reading(self) -> bool:
        if self._file is None:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, _COUNT_BYTES, self._offset)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, _COUNT_BYTES, self._offset)
        return False

    def shut_out(self) -> None:
        """Before a change. A worker that has yet to read then raises when it does."""
        self._changes += 1
        self._write_count()
        if self.are_reading():
            raise BackendError("a worker process has begun to use the table; end it first")

    def _write_count(self) -> None:
        if self._file is not None:
            os.pwrite(self._file.fileno(), self._changes.to_bytes(_COUNT_BYTES), self._offset)


def _before_fork() -> None:
    for workers in list(_all):
        workers.ticket()


os.register_at_fork(before=_before_fork)
