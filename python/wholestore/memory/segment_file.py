"""Segments' files: passing them to the ranks of a host, and keeping them open for workers."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, Self

from wholestore.bindings import memory_files
from wholestore.comm.descriptor_sockets import DescriptorListener, send_descriptor
from wholestore.comm.job import Job
from wholestore.errors import BackendError, ClosedError

# Linux counts descriptors in flight against the open-file limit, so they go a few at a time.
_PEERS_AT_ONCE = 8


class SegmentPath(NamedTuple):
    process: int
    descriptor: int
    inode: int

    def open(self) -> int:
        """Linux lets only the same user do this."""
        cause = "it is another file by now"
        try:
            path = f"/proc/{self.process}/fd/{self.descriptor}"
            if os.readlink(path).startswith("/memfd:"):
                descriptor = os.open(path, os.O_RDWR)
                if os.fstat(descriptor).st_ino == self.inode:
                    return descriptor
                os.close(descriptor)
        except OSError as error:
            cause = error.strerror or ""
        raise ClosedError(
            f"a worker cannot open the rows that process {self.process} holds ({cause}); every "
            "rank must keep the table open until the workers have started"
        )


class SegmentFile:
    def __init__(self, descriptor: int) -> None:
        own = os.dup(descriptor)
        weakref.finalize(self, os.close, own)
        self.path = SegmentPath(os.getpid(), own, os.fstat(own).st_ino)

    @classmethod
    def adopt(cls, descriptor: int) -> Self:
        """Closes the descriptor."""
        try:
            return cls(descriptor)
        finally:
            os.close(descriptor)

    @classmethod
    def create(cls, name: str) -> Self:
        """An empty one."""
        return cls.adopt(memory_files.create(name))

    def fileno(self) -> int:
        return self.path.descriptor


def share_descriptors(
    job: Job, operation: str, own: int | None, accept: Callable[[int, int], None]
) -> None:
    """Collective. Sends `own` to every neighbour, and calls `accept(rank, descriptor)` for theirs.

    All have sent before any receives, so no rank ever waits on a socket.
    """
    neighbours, place = job.hosts.neighbours, job.hosts.place
    with ExitStack() as sockets:
        with job.vote(operation) as vote:
            listener = sockets.enter_context(DescriptorListener())
            names, senders = vote.share(listener.name), vote.share(own is not None)

        for first in range(1, job.hosts.most_ranks, _PEERS_AT_ONCE):
            distances = range(first, min(first + _PEERS_AT_ONCE, len(neighbours)))
            with job.vote(operation):
                for distance in distances:
                    if own is not None:
                        target = neighbours[(place + distance) % len(neighbours)]
                        send_descriptor(names.value[target], job.rank, own)
            with job.vote(operation):
                sources = (neighbours[place - distance] for distance in distances)
                _receive(listener, {rank for rank in sources if senders.value[rank]}, accept)


def _receive(
    listener: DescriptorListener, missing: set[int], accept: Callable[[int, int], None]
) -> None:
    for rank, descriptor in listener.arrivals():
        try:
            if rank in missing:
                accept(rank, descriptor)
                missing.remove(rank)
        finally:
            os.close(descriptor)
    if missing:
        raise BackendError(f"no descriptor came from ranks {sorted(missing)}")
