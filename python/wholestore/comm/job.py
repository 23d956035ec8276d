"""What a communicator knows and owns."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

import torch.distributed as dist

from wholestore.bindings.memory import trim_buffers
from wholestore.comm.agreement import Agreement
from wholestore.comm.background import Background
from wholestore.comm.channel import Channel
from wholestore.comm.transport import Transport
from wholestore.errors import Explaining
from wholestore.runtime.select import cpu_runtime


class Peer(NamedTuple):
    host: str  # equal for ranks that can pass descriptors to each other
    gpu: str | None  # its UUID


class Closeable(Protocol):
    def close(self) -> None: ...


class Job:
    def __init__(
        self,
        transport: Transport,
        peers: list[Peer],
        group: dist.ProcessGroup,
        store: dist.Store,
        teardown: ExitStack,
        abort: Callable[[], None] | None,
    ) -> None:
        self._transport, self.peers = transport, peers
        self.background = Background(transport, store)
        self.group: dist.ProcessGroup | None = group
        self.runtime = transport.runtime
        self.rank, self.size = self.channel.rank, self.channel.size
        self.neighbours = [r for r, peer in enumerate(peers) if peer.host == peers[self.rank].host]
        self.tables: weakref.WeakSet[Closeable] = weakref.WeakSet()
        self.tables_made = 0  # the same on every rank, so it names a table
        self.keeps_descriptors = False  # of its segments, which only a server hands on
        self._teardown = teardown
        self._abort = abort  # ends NCCL at once, where `init` started it

    @property
    def transport(self) -> Transport:
        """That of the calling thread."""
        background = self.background
        return (background.here.inside and background.transport) or self._transport

    @property
    def host_transport(self) -> Transport:
        """For tensors on the host, whatever the rank's device."""
        return Transport(self.channel, cpu_runtime(), None)

    @property
    def channel(self) -> Channel:
        return self.transport.channel

    def agree(self, operation: str, timeout: float | None = None) -> Agreement:
        return Agreement(self.channel, operation, timeout)

    def step(self, operation: str, collective: bool) -> AbstractContextManager[object]:
        """Local work, whose failure reaches the other ranks only within a collective."""
        return self.agree(operation) if collective else Explaining(operation)

    def barrier(self, operation: str, timeout: float | None = None) -> None:
        with self.agree(operation, timeout):
            self.runtime.synchronize()
            self.runtime.release_dropped()
        self.raise_deferred()

    def raise_deferred(self) -> None:
        """Raises for a bad id that a kernel has met. Only the rank that passed it knows."""
        if not self.background.here.inside:  # whose results may never be looked at
            with Explaining("an earlier call on the GPU"):
                self.runtime.backend.raise_deferred()

    def close(self, after_error: bool) -> None:
        """Does every step even if one fails. `after_error` if the others may not be finalizing."""
        steps: list[Callable[[], object]] = [self.background.close, self.channel.close]
        steps.append(self.runtime.rest)
        steps += [table.close for table in self.tables]
        # NCCL's orderly end waits for the other ranks, and so may any stream with a transfer on it.
        nccl, astray = self.transport.device_group, after_error or self.channel.failure is not None
        if astray and self._abort is not None:
            steps.append(self._abort)
        if not astray or nccl is None or self._abort is not None:
            steps += [self.runtime.synchronize, self.runtime.release_dropped]
        steps += [self._teardown.close, trim_buffers, self.raise_deferred]
        self.group = self.transport.device_group = self._abort = None
        with ExitStack() as remaining:
            for step in reversed(steps):
                remaining.callback(step)
