"""Locks that keep jobs apart in a checkpoint's folder. The kernel drops them with their holder."""

import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from wholestore.errors import FileError

SAVING = "wholestore.lock"

_POLL_SECONDS = 0.01
_READER_TRIES = 200

_held: weakref.WeakSet[FileIO] = weakref.WeakSet()


def try_lock(path: Path, mode: str, shared: bool = False) -> FileIO | None:
    """The open file, locked until it is closed, or None if it is taken.

    Where the file system has no locks, it is never taken.
    """
    file = FileIO(path, mode)
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # each file system refuses with an errno of its own
    _held.add(file)
    return file


def reader_lock(path: Path) -> FileIO | None:
    """A save that looks for readers holds each file for a moment, also those that it keeps."""
    for _ in range(_READER_TRIES):
        if (file := try_lock(path, "r", shared=True)) is not None:
            return file
        time.sleep(_POLL_SECONDS)
    return None


@contextmanager
def sole_saver(folder: Path, patience: float) -> Iterator[None]:
    path, deadline = folder / SAVING, time.monotonic() + patience
    while (file := _lock_in_place(path)) is None:
        if time.monotonic() > deadline:
            raise FileError(
                f"another job has been saving there for {patience:g} s; give each its own folder"
            )
        time.sleep(_POLL_SECONDS)
    with file:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _lock_in_place(path: Path) -> FileIO | None:
    """The last holder may have removed the file after this process opened it."""
    if (file := try_lock(path, "a")) is not None:
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
    return None


def _close_in_child() -> None:
    """A forked worker would otherwise keep the locks after their holder's death."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
