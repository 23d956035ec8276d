"""The save that goes on behind the caller, with a thread and a channel of its own."""

import atexit
import ctypes
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import torch.distributed as dist

from wholestore.comm.channel import Channel
from wholestore.comm.vote import Vote
from wholestore.comm.work_thread import WorkThread
from wholestore.errors import class_for

_log = logging.getLogger("wholestore")

# Those that are under way, or have an error that the program has not been given. They are of all
# this process's jobs, since a split communicator has a Saver of its own.
_unseen: dict["PendingSave", "_Started"] = {}
os.register_at_fork(after_in_child=_unseen.clear)


class _Started(NamedTuple):
    saver: "Saver"
    folder: str
    future: futures.Future[None]


class PendingSave:
    """A save that is under way, as `save(..., wait=False)` returns it."""

    def __init__(self, future: futures.Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        """Whether the save has ended, well or badly, so that `wait` would not block."""
        return self._future.done()

    def wait(self) -> None:
        """Returns once the checkpoint is on the disk. Any rank may call it, and more than once.

        Raises:
            WholeStoreError: The save's own error, such as a `FileError` for a full disk.
        """
        error = self._future.exception()
        _unseen.pop(self, None)
        if error is not None:
            raise error


FailedSaves = dict[PendingSave, tuple[str, BaseException]]  # each with its folder and its error


class Saver:
    """One save at a time. A slow disk holds up neither the caller's votes nor those of prefetch."""

    def __init__(self, callers: Channel) -> None:
        self.fingerprints: dict[str, Any] = {}  # of recent incremental saves, by folder
        self._callers, self._thread = callers, WorkThread()
        self._channel: Channel | None = None
        self._connections = 0

    def connect(self, store: dist.Store) -> Channel:
        """Collective. The channel for the next save, which is a new one after any failure."""
        callers, channel = self._callers, self._channel
        with Vote(callers, "save") as vote:
            usable = channel is not None and not channel.closed and channel.failure is None
            asked = vote.greatest(not usable, self._connections + 1)
        needed, number = asked.value
        if channel is None or needed:
            self._close_channel()
            self._connections = number
            with Vote(callers, "save"):
                channel = self._channel = Channel(callers.rank, callers.hosts, callers.timeout)
                channel.connect(dist.PrefixStore(f"saver/{number}", store), spins=False)
        return channel

    def start(self, folder: str, work: Callable[[], None]) -> PendingSave:
        _await_saves_before_a_child_exits(os.getpid())
        future = self._thread.submit(lambda: _run(work))
        _unseen[pending := PendingSave(future)] = _Started(self, folder, future)
        return pending

    def await_earlier(self, folder: os.PathLike[str]) -> FailedSaves:
        """Waits for this job's save, and for any to the folder. Gives those with unseen errors."""
        real = os.path.realpath(folder)
        return _failed(lambda started: started.saver is self or started.folder == real)

    def settle(self) -> None:
        """Waits, and raises the save's error unless the caller has seen it."""
        raise_unseen(self._failed())

    def close(self, after_error: bool) -> None:
        """The save is finished even after an error of the caller's, which its own must not hide."""
        try:
            failed = self._failed()
            if not threading.main_thread().is_alive():
                return  # Python ignores an error at exit, so it is left to `_fail_at_exit`
            if not after_error:
                raise_unseen(failed)
            elif failed:
                _log.warning("%s", _error_of(failed))
        finally:
            self._thread.stop(0, self._end_wait)
            self._close_channel()
            self.fingerprints = {}

    def _failed(self) -> FailedSaves:
        return _failed(lambda started: started.saver is self)

    def _end_wait(self) -> None:
        if self._channel is not None:
            self._channel.waits.closed = True

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None


def raise_failed_save(folder: os.PathLike[str]) -> None:
    """Waits for this process's background saves to the folder, and raises their unseen errors."""
    real = os.path.realpath(folder)
    failed = _failed(lambda started: started.folder == real)
    raise_unseen(failed, "Repeat this call to read what the folder holds instead")


def raise_unseen(failed: FailedSaves, remark: str = "") -> None:
    """Raises one error for the saves, which then count as seen."""
    for pending in failed:
        _unseen.pop(pending, None)
    if failed:
        raise _error_of(failed, remark)


def _failed(chosen: Callable[[_Started], bool]) -> FailedSaves:
    """Waits for the chosen saves, and forgets those that have succeeded."""
    failed = {}
    for pending, started in _unseen.copy().items():
        if chosen(started):
            if error := started.future.exception():
                failed[pending] = started.folder, error
            else:
                _unseen.pop(pending, None)
    return failed


def _error_of(failed: FailedSaves, remark: str = "") -> Exception:
    texts = [f"the background save to {path} failed: {error}" for path, error in failed.values()]
    _, first = next(iter(failed.values()))
    return class_for(first)(". ".join(filter(None, [*texts, remark])))


@atexit.register
def _fail_at_exit() -> None:
    """Python's exit handlers cannot set the status, so this takes over the calls that end it."""
    if not (failed := _failed(lambda _: True)):
        return
    print(f"wholestore: {_error_of(failed)}", file=sys.stderr)
    _unseen.clear()
    # C's exit handlers run after all of Python's.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)
    # `multiprocessing` ends a forked process without them.
    leave = os._exit
    vars(os)["_exit"] = lambda status: leave(status or 1)


@functools.cache
def _await_saves_before_a_child_exits(process: int) -> None:
    """A process that `multiprocessing` has forked runs only that module's exit handlers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _fail_at_exit, exitpriority=-1000)


def _run(work: Callable[[], None]) -> None:
    """An error is kept for the caller, and its frames must not keep the copy of the rows."""
    try:
        work()
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
