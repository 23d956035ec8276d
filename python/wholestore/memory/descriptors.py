"""Passing each rank's descriptor to the other ranks of its host."""

import os
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack

from wholestore.comm.job import Job
from wholestore.errors import BackendError

# Linux counts descriptors in flight against the open-file limit, so they go a few at a time.
_PEERS_AT_ONCE = 8
_RANK = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")


def share_descriptors(
    job: Job, operation: str, own: int | None, accept: Callable[[int, int], None]
) -> None:
    """Collective. Sends `own` to every neighbour, and calls `accept(rank, descriptor)` for theirs.

    Ranks push their descriptors and serve no requests, so a stranger that connects gets nothing.
    All have sent before any receives, so no rank ever waits on a socket.
    """
    with ExitStack() as sockets:
        with job.agree(operation) as call:
            # An abstract name, which leaves no file behind.
            name = f"\0wholestore-{secrets.token_hex(16)}"
            listener = sockets.enter_context(_new_socket())
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            call.note = name, own is not None
        names, senders = zip(*call.notes, strict=True)

        place, count = job.neighbours.index(job.rank), len(job.neighbours)
        for first in range(1, job.most_neighbours, _PEERS_AT_ONCE):
            distances = range(first, min(first + _PEERS_AT_ONCE, count))
            with job.agree(operation):
                for distance in distances if own is not None else ():
                    assert own is not None
                    _send(names[job.neighbours[(place + distance) % count]], job.rank, own)
            with job.agree(operation):
                sources = (job.neighbours[place - distance] for distance in distances)
                _receive(listener, {rank for rank in sources if senders[rank]}, accept)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def is_own_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def _send(name: str, rank: int, descriptor: int) -> None:
    with _new_socket() as connection:
        connection.setblocking(False)
        connection.connect(name)
        if not is_own_user(connection):
            raise BackendError("a peer's descriptor socket belongs to another user")
        socket.send_fds(connection, [_RANK.pack(rank)], [descriptor])


def _receive(
    listener: socket.socket, missing: set[int], accept: Callable[[int, int], None]
) -> None:
    listener.setblocking(False)
    while missing:
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            raise BackendError(f"no descriptor came from ranks {sorted(missing)}") from None
        with connection, ExitStack() as received:
            if not is_own_user(connection):
                continue
            connection.setblocking(False)
            try:
                message, descriptors, _, _ = socket.recv_fds(connection, _RANK.size, 1)
            except OSError:  # not a rank, since theirs have arrived
                continue
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            rank = _RANK.unpack(message)[0] if len(message) == _RANK.size else -1
            if rank not in missing:
                continue
            if not descriptors:
                raise BackendError("too many open files; raise the limit with `ulimit -n`")
            accept(rank, descriptors[0])
            missing.remove(rank)
