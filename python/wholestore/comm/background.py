"""Work ahead of the caller, whose collectives never queue behind the caller's or DDP's."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from wholestore.comm.channel import Channel
from wholestore.comm.connection import Connection
from wholestore.comm.groups import Groups
from wholestore.comm.vote import Vote
from wholestore.comm.work_thread import Result, WorkThread, run_into
from wholestore.device.cpu import Runtime
from wholestore.errors import MismatchError

_GRACE_SECONDS = 2  # for work that is under way, since a group can be freed only when it is idle


class _Here(threading.local):
    def __init__(self, connection: Connection) -> None:
        self.connection, self.inside = connection, False


class Background:
    """Work runs in the order of its submission, so collectives meet as the callers' would.

    It has a thread and a channel of its own. But NCCL calls keep their order beside DDP's only if
    they come from the caller's thread, so those stay there, with an NCCL communicator of their own
    where NCCL allows it.
    """

    def __init__(
        self, callers: Channel, runtime: Runtime, groups: Groups, store: dist.Store
    ) -> None:
        self.here = _Here(Connection.over(callers, runtime, groups.device))
        self.connection: Connection | None = None
        self._callers, self._runtime, self._groups, self._store = callers, runtime, groups, store
        self._thread, self._process = WorkThread(runtime.activate), os.getpid()
        self._series = 0
        self._one_sided: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    def connect(self, operation: str) -> None:
        """Collective. Prepares for collective work."""
        if self.connection is not None:
            return
        channel, store = self._callers, dist.PrefixStore("background", self._store)
        group = self._groups.another_for_device(operation, self._runtime, store)
        with Vote(self._callers, operation):
            if group is None:
                channel = Channel(channel.rank, channel.hosts, channel.timeout)
                channel.connect(store, spins=False)  # the caller's thread needs the core
        self.connection = Connection.over(channel, self._runtime, group)

    def new_series(self) -> int:
        """For the collective work of one epoch."""
        self._series += 1
        return self._series

    def submit(
        self, operation: str, work: Callable[[], Result], series: int | None
    ) -> Future[Result]:
        """`series` is None for one-sided work."""
        if self._callers.closed or self._process != os.getpid():
            return run_into(Future(), work)
        on_thread = series is None or self._own_channel() is not None
        task = functools.partial(self._run, operation, work, series, on_thread)
        future: Future[Result] = (
            self._thread.submit(task) if on_thread else run_into(Future(), task)
        )
        if series is None:
            self._one_sided.add(future)
        return future

    def finish_reads(self) -> None:
        """Puts the caller after the work so far. Other ranks may never join the collective part."""
        if self._one_sided and not self.here.inside:
            wait([f for f in self._one_sided if not f.done()], self._callers.timeout)
        self._runtime.before_write()

    def give_up(self, reason: str) -> None:
        if channel := self._own_channel():
            channel.give_up(reason)

    def close(self) -> None:
        channel = self._own_channel()

        def end_wait() -> None:
            if channel is not None:
                channel.waits.closed = True

        if self._process == os.getpid():
            self._thread.stop(_GRACE_SECONDS, end_wait)
        if channel is not None:
            channel.close()
        # These would keep the groups' sockets and threads for as long as the communicator lives.
        self.connection, self.here = None, _Here(Connection.unusable(self._callers, self._runtime))
        self._store = dist.HashStore()

    def _own_channel(self) -> Channel | None:
        channel = self.connection and self.connection.channel
        return None if channel is self._callers else channel or None

    def _run(
        self, operation: str, work: Callable[[], Result], series: int | None, on_thread: bool
    ) -> Result:
        here, before = self.here, self.here.connection
        here.inside = on_thread
        if series is not None and self.connection is not None:
            here.connection = self.connection
        try:
            if series is not None and on_thread:
                self._meet(operation, series)
            return work()
        finally:
            here.connection = before

    def _meet(self, operation: str, series: int) -> None:
        """Opens collective work. What a rank has left of a series that others gave up, it drops."""
        channel = self.here.connection.channel
        while True:
            with Vote(channel, operation) as vote:
                extremes = vote.greatest(series * channel.size + channel.rank, -series)
            (newest, its_rank), oldest = divmod(extremes.value[0], channel.size), -extremes.value[1]
            if newest > series:
                raise MismatchError(
                    f"{operation}: rank {its_rank} has left this epoch for another; with a "
                    "collective graph or table, every rank must take the same batches"
                )
            if oldest == series:
                return
