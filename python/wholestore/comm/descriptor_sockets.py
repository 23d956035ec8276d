"""Passing a descriptor to another rank of the host.

Ranks push their descriptors and serve no requests, so a stranger that connects gets nothing.
"""

import os
import secrets
import socket
import struct
from collections.abc import Iterator
from typing import Self

from wholestore.errors import BackendError

_RANK = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")


class DescriptorListener:
    def __init__(self) -> None:
        self.name = f"\0wholestore-{secrets.token_hex(16)}"  # abstract, so it leaves no file behind
        self._socket = _new_socket()
        self._socket.bind(self.name)
        self._socket.listen(socket.SOMAXCONN)

    def arrivals(self) -> Iterator[tuple[int, int]]:
        """Each rank and descriptor that has been sent by now. The caller closes the descriptor."""
        while True:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            with connection:
                if not is_own_user(connection):
                    continue
                connection.setblocking(False)
                try:
                    message, descriptors, _, _ = socket.recv_fds(connection, _RANK.size, 1)
                except OSError:  # not a rank, since theirs have arrived
                    continue
            if len(message) != _RANK.size:
                for descriptor in descriptors:
                    os.close(descriptor)
            elif not descriptors:
                raise BackendError("too many open files; raise the limit with `ulimit -n`")
            else:
                os.set_inheritable(descriptors[0], False)
                yield _RANK.unpack(message)[0], descriptors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()


def send_descriptor(name: str, rank: int, descriptor: int) -> None:
    """Never waits. The receiver must look only once it knows that this has returned."""
    with _new_socket() as connection:
        connection.connect(name)
        if not is_own_user(connection):
            raise BackendError("a peer's descriptor socket belongs to another user")
        socket.send_fds(connection, [_RANK.pack(rank)], [descriptor])


def is_own_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def _new_socket() -> socket.socket:
    new = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    new.setblocking(False)
    return new
