"""One rank's place among the others, and the collective steps that all operations are made of."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any, Protocol

import torch.distributed as dist

from wholestore.bindings.section import Section
from wholestore.comm.background import Background
from wholestore.comm.channel import Channel
from wholestore.comm.connection import Connection
from wholestore.comm.groups import Groups
from wholestore.comm.hosts import Hosts, Peer
from wholestore.comm.saver import Saver
from wholestore.comm.transport import Transport
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.device.select import cpu_runtime
from wholestore.errors import Explaining, explained


class OpenTable(Protocol):
    def close(self) -> None: ...
    def leave_to_parent(self) -> None: ...
    def memory_in_use(self) -> list[Callable[[], object]]: ...


class UnusedGradients(Protocol):
    def forget(self) -> None: ...


class Job:
    """lifecycle.py closes it, and puts its ranks in step again after a failure."""

    barriers = 0  # of any job in this process, since each may make other ranks' writes visible

    def __init__(
        self,
        channel: Channel,
        runtime: Runtime,
        peers: Sequence[Peer],
        groups: Groups,
        store: dist.Store,
    ) -> None:
        self.rank, self.size, self.hosts = channel.rank, channel.size, channel.hosts
        self.runtime, self.peers, self.groups, self.store = runtime, peers, groups, store
        self.background = Background(channel, runtime, groups, store)
        self.key_lock = Section()  # held from finding a key's slot to using it
        self.saver, self._callers = Saver(channel), channel
        self.tables: weakref.WeakSet[OpenTable] = weakref.WeakSet()
        self.gradients: weakref.WeakSet[UnusedGradients] = weakref.WeakSet()
        self.splits: dict[str, tuple[Job, list[int]]] = {}  # each with its ranks here
        # The same on every rank, so they name things.
        self.tables_made = self.splits_made = self.last_reconnection = self.users_barriers = 0

    @classmethod
    def for_worker(cls, rank: int, peers: Sequence[Peer]) -> "Job":
        """Stands for a rank's job in another process, which can make only one-sided calls."""
        channel = Channel(rank, Hosts([peer.host for peer in peers], rank), 1)
        return cls(channel, cpu_runtime(), peers, Groups(channel, None), dist.HashStore())

    @property
    def connection(self) -> Connection:
        """That of the calling thread."""
        return self.background.here.connection

    @property
    def channel(self) -> Channel:
        return self.background.here.connection.channel

    @property
    def transport(self) -> Transport:
        return self.background.here.connection.transport

    def section(self, operation: str) -> AbstractContextManager[None, None]:
        """Around a whole collective call, write or save, so that no two of them interleave.

        Another thread waits its turn, and a signal handler that interrupts one is refused.
        Prefetch takes turns only on its own channel, since the caller may be waiting for it.
        """
        here = self.background.here
        channel = here.connection.channel
        if here.inside and channel is self._callers:
            return nullcontext()
        return channel.section(operation)

    def moving_keys(self, operation: str, moves: bool = True) -> AbstractContextManager[None, None]:
        """Within a section, from before the first vote of a call that may move keys.

        Ranks read each other's keys without asking. Once that vote is over, none is doing so.
        """
        return self.key_lock(operation) if moves else nullcontext()

    def close_tables(self) -> None:
        """A kept traceback, as in a notebook, must not keep their memory through our frames."""
        memories = [memory for table in self.tables for memory in table.memory_in_use()]
        for table in list(self.tables):
            table.close()
        if any(memory() is not None for memory in memories):
            _clear_our_finished_frames()

    def vote(self, operation: str) -> Vote:
        return Vote(self.channel, operation)

    def vote_if(self, operation: str, collective: bool) -> AbstractContextManager[Any]:
        """Local work, whose failure reaches the other ranks only within a collective."""
        return self.vote(operation) if collective else Explaining(operation)

    @contextmanager
    def publishing(self, operation: str) -> Iterator[Vote]:
        """A vote after which every rank sees all writes, those of the block too."""
        try:
            with self.vote(operation) as vote:
                yield vote
                self.runtime.synchronize()
                self.runtime.release_dropped()
        finally:
            Job.barriers += 1

    def publish(self, operation: str, waits: bool) -> None:
        """Follows writes that all ranks have agreed on. With `waits`, until all have made them."""
        if waits:
            with self.publishing(operation):
                return
        self.publish_alone(operation, waits=True)

    def publish_alone(self, operation: str, waits: bool) -> None:
        """Follows writes that only this rank reads. With `waits`, until its GPU has made them."""
        Job.barriers += 1
        try:  # here and below, `Explaining` would cost more than the block
            if waits:
                self.runtime.synchronize()
            self.runtime.release_dropped()
        except Exception as error:
            raise explained(operation, error)  # noqa: B904

    def barrier(self, operation: str) -> None:
        with self.section(operation), self.publishing(operation):
            pass
        self.raise_deferred()

    def raise_deferred(self) -> None:
        """Raises for a bad id that a kernel has met. Only the rank that passed it knows."""
        if not self.background.here.inside:  # whose results may never be looked at
            try:
                self.runtime.backend.raise_deferred()
            except Exception as error:
                raise explained("an earlier call on the GPU", error)  # noqa: B904


def sections_of(operation: str, jobs: Sequence[Job]) -> AbstractContextManager[object]:
    """For a call on the tables of any number of jobs."""
    return jobs[0].section(operation) if len(jobs) == 1 else _several_sections(operation, jobs)


@contextmanager
def _several_sections(operation: str, jobs: Sequence[Job]) -> Iterator[None]:
    with ExitStack() as sections:
        for job in sorted(jobs, key=id):  # in one order for all threads
            sections.enter_context(job.section(operation))
        yield


def _clear_our_finished_frames() -> None:
    for frame in gc.get_objects():
        if type(frame) is not FrameType or frame.f_code.co_flags & inspect.CO_GENERATOR:
            continue
        if str(frame.f_globals.get("__name__")).startswith("wholestore."):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
