"""A thread that works ahead of the caller, with a gloo group of its own for collectives."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from wholestore.comm.agreement import Agreement
from wholestore.comm.channel import Channel
from wholestore.comm.transport import Transport
from wholestore.errors import MismatchError

Result = TypeVar("Result")

_GRACE_SECONDS = 2  # for work that is under way, since a group can be freed only when it is idle


class _Here(threading.local):
    inside = False


class Background:
    """Work runs in the order of its submission, so collectives meet as the callers' would."""

    def __init__(self, callers: Transport, store: dist.Store) -> None:
        self.transport: Transport | None = None
        self.here = _Here()
        self._callers, self._store, self._process = callers, store, os.getpid()
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._series = 0

    def takes(self, collective: bool) -> bool:
        """NCCL calls keep their order beside DDP's only if they come from the caller's thread."""
        if self._callers.channel.closed or self._process != os.getpid():
            return False
        return not collective or self.transport is not None

    def connect(self, operation: str) -> None:
        """Collective. Prepares for collective work, where that can be done without NCCL."""
        callers, main = self._callers, self._callers.channel
        if self.transport is None and callers.device_group is None:
            with Agreement(main, operation):
                channel = Channel(main.rank, main.size, main.timeout)
                channel.connect(dist.PrefixStore("background", self._store))
            self.transport = Transport(channel, callers.runtime, None)
            self.transport.loop_back = callers.loop_back

    def new_series(self) -> int:
        self._series += 1
        return self._series

    def meet(self, operation: str, series: int) -> None:
        """Opens collective work. What a rank has left of a series that others gave up, it drops."""
        assert self.transport is not None
        while True:
            with Agreement(self.transport.channel, operation) as call:
                call.numbers[:, 0] = series
            theirs = call.numbers[:, 0]
            if theirs.max() > series:
                raise MismatchError(
                    f"{operation}: rank {theirs.argmax()} has left this epoch for another; with a "
                    "collective graph or table, every rank must take the same batches"
                )
            if theirs.min() == series:
                return

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        if self._thread is None:
            # A daemon, since Python would wait for another thread before it finalizes the job.
            self._thread = threading.Thread(target=self._serve, name="wholestore", daemon=True)
            self._thread.start()
        future: Future[Result] = Future()
        self._queue.put((future, work))
        return future

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and self._process == os.getpid():
            self._queue.put(None)
            thread.join(_GRACE_SECONDS)
            if self.transport is not None:
                self.transport.channel.closed = True  # which ends its wait
            thread.join()
        if self.transport is not None:
            self.transport.channel.close()

    def _serve(self) -> None:
        self.here.inside = True
        self._callers.runtime.activate()
        while (task := self._queue.get()) is not None:
            settle(*task)
            del task  # or its result would live until the next one comes


def settle(future: Future[Result], work: Callable[[], Result]) -> Future[Result]:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
    return future
