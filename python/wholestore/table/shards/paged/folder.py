"""A rank's working files, in a folder that only one job may use.

Each rank keeps a lock on a file beside its files. The kernel drops it with its holder, which is how
the next job tells what a killed one has left.
"""

import fcntl
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from wholestore.errors import FileError
from wholestore.table.shards.disk_files import direct_block

_LOCK = re.compile(r"working-([0-9a-f]{16})-[0-9a-f]{16}\.lock")

_locks: weakref.WeakSet[FileIO] = weakref.WeakSet()


class WorkingFolder:
    """It goes, with all its files, when it is dropped or the process ends."""

    def __init__(self, parent: Path, job_name: str) -> None:
        self.path = parent / f"working-{job_name}-{secrets.token_hex(8)}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            lock = _locked(self.path.with_suffix(".lock"))
            remove = when_dropped(self, _remove, self.path, lock)
            try:
                _clear_out(parent, job_name)
                self.path.mkdir()
                self.direct_block = direct_block(self.path)
            except BaseException:
                remove()
                raise
        except OSError as error:
            if isinstance(error, FileError):
                raise
            raise FileError(f"{error.filename or parent}: {error.strerror}") from None


def when_dropped(thing: object, action: Callable[..., None], *args: object) -> Callable[[], object]:
    """`weakref.finalize`, but not in a forked process, whose parent still needs the files."""
    maker = os.getpid()
    return weakref.finalize(thing, lambda: action(*args) if os.getpid() == maker else None)


def _locked(path: Path) -> FileIO:
    """Another rank may take the new file for a killed job's, in the moment before it is locked."""
    while True:
        _locks.add(file := FileIO(path, "a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            return file  # the file system has no locks, and so others remove nothing
        if os.fstat(file.fileno()).st_nlink and path.exists():
            return file
        file.close()


def _clear_out(parent: Path, job_name: str) -> None:
    for path in parent.iterdir():
        if (found := _LOCK.fullmatch(path.name)) is None or found[1] == job_name:
            continue
        try:
            with FileIO(path, "r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # as this job's other ranks may
                _remove(path.with_suffix(""), lock)
        except FileNotFoundError:
            continue
        except BlockingIOError:
            raise FileError(
                f"{parent}: another job is using it; give each its own folder"
            ) from None
        except OSError as error:
            raise FileError(
                f"{parent}: it holds another job's files, whose lock cannot be tested "
                f"({error.strerror}); if that job has ended, remove {path.stem}*"
            ) from None


def _remove(folder: Path, lock: FileIO) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with lock:
        if not folder.exists():
            folder.with_suffix(".lock").unlink(missing_ok=True)


def _close_in_child() -> None:
    """A forked worker would otherwise keep the locks after their holder's death."""
    for file in list(_locks):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
