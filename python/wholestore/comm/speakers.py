"""The connections between the ranks that speak for their hosts.

They are plain TCP. A message through gloo takes several times as long, and its wait cannot be
interrupted.
"""

import select
import socket
import struct
import time
from collections.abc import Sequence

from wholestore.comm.deadlines import Waits
from wholestore.comm.listener import Address, Listener
from wholestore.errors import CommunicationError

_LENGTH = struct.Struct("q")
_READ_BYTES = 2**16


class Speakers:
    """`own` is this host's place among the `addresses`. A wait spins for `spin` seconds first."""

    def __init__(self, waits: Waits, own: int, addresses: Sequence[Address], spin: float) -> None:
        self.distances = [2**power for power in range((len(addresses) - 1).bit_length())]
        self._waits, self._spin = waits, spin
        self._targets = {d: addresses[(own + d) % len(addresses)] for d in self.distances}
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[int, socket.socket] = {}
        self._unread = {distance: bytearray() for distance in self.distances}

    def connect(self, listener: Listener) -> None:
        self._outgoing = {distance: target.connect() for distance, target in self._targets.items()}
        ungreeted = dict(self._targets)

        def connected() -> bool:
            for distance, target in list(ungreeted.items()):
                try:
                    self._outgoing[distance].send(target.greeting(distance, 0))
                    del ungreeted[distance]
                except BlockingIOError:
                    pass
                except OSError as error:
                    raise CommunicationError(
                        f"init: could not reach another host at {target.host}: {error.strerror}. "
                        "If that is not its address, set GLOO_SOCKET_IFNAME to the interface"
                    ) from error
            self._incoming |= {distance: its for its, distance, _ in listener.arrivals()}
            return not ungreeted and len(self._incoming) == len(self.distances)

        self._waits.poll("init", connected)

    def swap(self, operation: str, distance: int, message: bytes, timeout: float | None) -> bytes:
        """Sends to the host so many places on, and receives from the one as many places back."""
        outgoing, incoming = self._outgoing[distance], self._incoming[distance]
        unsent, unread = memoryview(_LENGTH.pack(len(message)) + message), self._unread[distance]

        def advance() -> bool:
            nonlocal unsent
            if unsent:
                unsent = unsent[_send(outgoing, unsent) :]
            if not _message_end(unread):
                unread.extend(_receive(incoming))
            return not unsent and _message_end(unread) > 0

        def finished(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not advance():
                if (now := time.monotonic()) > deadline:
                    return False
                if now > spin_until:
                    ready = select.poll()
                    if unsent:
                        ready.register(outgoing, select.POLLOUT)
                    if not _message_end(unread):
                        ready.register(incoming, select.POLLIN)
                    ready.poll(1000 * (deadline - now))
            return True

        spin_until = time.monotonic() + self._spin
        self._waits.until(operation, finished, timeout)
        received = bytes(unread[_LENGTH.size : (end := _message_end(unread))])
        del unread[:end]
        return received

    def close(self) -> None:
        for connection in (*self._outgoing.values(), *self._incoming.values()):
            connection.close()


def _message_end(unread: bytearray) -> int:
    """Of the first message, or 0 until all of that has come."""
    if len(unread) < _LENGTH.size:
        return 0
    end: int = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
    return end if len(unread) >= end else 0


def _send(connection: socket.socket, data: memoryview) -> int:
    try:
        return connection.send(data)
    except BlockingIOError:
        return 0
    except OSError as error:
        raise ConnectionError from error


def _receive(connection: socket.socket) -> bytes:
    try:
        data = connection.recv(_READ_BYTES)
    except BlockingIOError:
        return b""
    except OSError as error:
        raise ConnectionError from error
    if not data:
        raise ConnectionError
    return data
