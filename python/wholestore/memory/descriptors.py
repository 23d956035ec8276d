"""Passing each rank's segment to the other ranks of its host."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from wholestore.comm.descriptor_sockets import DescriptorListener, send_descriptor
from wholestore.comm.job import Job
from wholestore.errors import BackendError

# Linux counts descriptors in flight against the open-file limit, so they go a few at a time.
_PEERS_AT_ONCE = 8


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
